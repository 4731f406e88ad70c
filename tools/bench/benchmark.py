"""tools/benchmark: this project beside ncnn, LiteRT and IREE, on one driver."""

from __future__ import annotations

import os
import sys
import tempfile
import time
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import click
import numpy as np

from iree_spv.cli import common
from tools.bench import contenders, layers, race, report
from tools.bench.contenders import OURS, Settings, Workload
from tools.bench.model import Model, network
from tools.bench.real_models import REAL_MODELS

FILE = click.Path(exists=True, dir_okay=False, path_type=Path)


@common.command("tools/benchmark")
@report.driver_option
@click.option("--layers", "files", type=FILE, multiple=True, help="Like tools/layers.json.")
@click.option(
    "--only", multiple=True, metavar="NAME", help="Layers or networks; * and commas work."
)
@click.option("--networks", is_flag=True, help="Five networks and two real models, not layers.")
@click.option("--model", type=FILE, help="An ONNX file of one image, instead of layers.")
@common.winograd_option
@click.option("--no-tuned", is_flag=True, help="Use the rules alone.")
@click.option("--cache", is_flag=True, help="Let a second run find the first one's caches.")
@click.option("--no-peers", is_flag=True, help="Time this project alone.")
@click.option("--compile-times", is_flag=True, help="Time the compilers instead of the calls.")
@click.option("--seconds", default=1.0, help="About how long each contender is timed on a layer.")
@click.option("--json", "json_path", metavar="FILE", help="Write every figure here.")
def main(
    driver: str | None,
    files: Sequence[Path],
    only: Sequence[str],
    networks: bool,
    model: Path | None,
    winograd: str,
    no_tuned: bool,
    cache: bool,
    no_peers: bool,
    compile_times: bool,
    seconds: float,
    json_path: str | None,
) -> None:
    """Time warm f32 calls, NumPy in to NumPy out, in turns, and check every answer.

    `ratio` is the fastest peer's median time over this project's. `error` is the largest error
    over the largest value of a float64 answer, or of onnxruntime's for a model.
    """
    if bool(files) + networks + bool(model) > 1:
        raise click.UsageError("give only one of --layers, --networks and --model")
    if not cache:
        os.environ.update(MESA_SHADER_CACHE_DISABLE="true", __GL_SHADER_DISK_CACHE="0")
    device = report.choose_device(driver)
    groups: dict[str, Sequence[Workload]]
    if networks:
        from tools.bench.networks import NETWORKS

        folder = Path(click.get_current_context().with_resource(tempfile.TemporaryDirectory()))
        wanted, for_gpu = (
            report.matching([*NETWORKS, *REAL_MODELS], only),
            device.kind != "software",
        )
        groups = {
            title: models
            for title, known in (("networks", NETWORKS), ("real_models", REAL_MODELS))
            if (models := [network(name, folder, for_gpu) for name in known if name in wanted])
        }
    else:
        groups = {"model": [Model(model)]} if model else _layers(files, only)
    settings = Settings(device.name, winograd, not no_tuned, cache=cache)
    peers = ["ncnn", "LiteRT", "cuDNN"] if model or networks else ["ncnn", "IREE"]
    names, absent = report.contenders_among([] if no_peers else peers, settings)
    result = {
        **report.describe_machine(device),
        "settings": settings,
        "absent": absent,
        "groups": {},
    }
    for title, workloads in groups.items():
        group = result["groups"][title] = {}
        if not compile_times:
            group.update(_time_calls(title, workloads, names, settings, seconds))
        if compile_times or model:
            click.echo()
            report.print_line("seconds", ["spv-compile", "IREE", "1st result"])
            group["compile_seconds"] = {
                it.name: _time_compilers(it, settings, device.target.name, "IREE" in names)
                for it in workloads
            }
    report.write_json(result, json_path)
    raced = [row for group in result["groups"].values() for row in group.get("rows", ())]
    raise click.exceptions.Exit(any(row["entries"][OURS].seconds is None for row in raced))


def _layers(files: Sequence[Path], only: Sequence[str]) -> dict[str, Sequence[Workload]]:
    try:
        groups = {it.stem: layers.load(it) for it in files or (layers.MAIN, layers.OTHER_FORMS)}
    except (ValueError, TypeError, KeyError) as error:
        raise click.UsageError(f"--layers takes a file like tools/layers.json: {error!r}") from None
    wanted = report.matching([layer.name for group in groups.values() for layer in group], only)
    groups = {title: [it for it in group if it.name in wanted] for title, group in groups.items()}
    return {title: group for title, group in groups.items() if group}


def _time_calls(
    title: str, workloads: Sequence[Workload], names: list[str], settings: Settings, seconds: float
) -> dict[str, Any]:
    rows: list[dict[str, Any]] = []
    report.print_header(title, names)
    for workload in workloads:
        with race.lineups(names) as fields:  # New processes, so that peak memory is the workload's.
            (entries,) = race.race(fields, [workload], settings, race.Pace(seconds, rounds=15))
        flops = workload.flops if isinstance(workload, layers.Layer) else entries[OURS].flops
        report.print_race(workload.name, entries, flops)
        ratio = race.ratio(entries)
        rows.append({"name": workload.name, "flops": flops, "ratio": ratio, "entries": entries})
        for name, entry in entries.items() if isinstance(workload, Model) else ():
            first = report.figure(entry.prepare_seconds, ".1f")
            peak = report.figure(entry.peak_bytes, ".0f", 1e-6)
            click.echo(f"  {name}: {first} s from the file to a result, {peak} MB at most")
    ratios = [row["ratio"] for row in rows if row["ratio"]]
    mean = race.geometric_mean(ratios)
    if len(ratios) > 1:
        click.echo(f"geometric mean of {len(ratios)} ratios: {mean:.2f}; lowest: {min(ratios):.2f}")
    return {"rows": rows, "geometric_mean": mean}


def _time_compilers(
    workload: Workload, settings: Settings, target: str, with_iree: bool
) -> dict[str, float | None]:
    """Whole commands in fresh processes, the best of three in turns."""
    os.environ.pop("PYTHONDONTWRITEBYTECODE", None)  # An installed package has its bytecode.
    with tempfile.TemporaryDirectory() as scratch:
        if isinstance(workload, Model):
            source, image = str(workload.path), workload.image
        else:
            source, image = f"{scratch}/layer.mlir", workload.in_layout(workload.image)
            Path(source).write_text(workload.mlir())
        np.save(f"{scratch}/x.npy", image)
        flags = [source, f"--winograd={settings.winograd}", *["--no-tuned"] * (not settings.tuned)]
        flags += ["--no-cache"] * (not settings.cache)
        flags.append(f"--shape={'x'.join(map(str, image.shape))}")
        ours, iree = [sys.executable, "-m"], contenders.program_path("iree-compile")
        files = [f"--input=@{scratch}/x.npy", f"--output=@{scratch}/y.npy"]
        commands = {
            "spv-compile": [
                *ours,
                "iree_spv.cli.compile",
                *flags,
                "--target",
                target,
                "-o",
                f"{scratch}/out",
            ],
            "iree-compile": [iree, source, *contenders.IREE_FLAGS, "-o", f"{scratch}/x.vmfb"],
            "first result": [*ours, "iree_spv.cli.run", *flags, *files],
        }
        times: dict[str, list[float]] = {name: [] for name in commands}
        for name in [*commands] * (1 if isinstance(workload, Model) else 3):
            if name == "iree-compile" and not with_iree:
                continue
            start = time.perf_counter()
            try:
                contenders.run(commands[name])
            except contenders.Failure as failure:
                common.say(f"  {name}: {failure}")
            else:
                times[name].append(time.perf_counter() - start)
    best = {name: min(samples, default=None) for name, samples in times.items()}
    report.print_line(workload.name, [report.figure(seconds, ".2f") for seconds in best.values()])
    return best


if __name__ == "__main__":
    main()
