"""tools/gpu-check: correctness and speed on one device, as one JSON report."""

from __future__ import annotations

import dataclasses
import os
import tempfile
import time
from collections.abc import Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import Any

import click

from iree_spv import spirv
from iree_spv.cli import common
from tools.bench import cases, kit, layers, race, report
from tools.bench.contenders import OURS, Settings, Workload
from tools.bench.model import network

# The most telling first, as time may run out. A batch of 0 stands for the networks.
GROUPS = {
    "layers_f16_32": ("f16", 32),
    "networks_f16": ("f16", 0),
    "layers_f32_32": ("f32", 32),
    "networks_f32": ("f32", 0),
    "layers_f16_1": ("f16", 1),
    "layers_f32_1": ("f32", 1),
}
NETWORKS = ("resnet50", "denoiser", "mobilenet_v2", "upscaler", "detector")
_QUICK_CASES = ("f16_matrices", "exported_cnn")
_QUICK_LAYER = layers.Layer("small_3x3", (8, 8), 16, 16, (1, 3), (0, 1))


@common.command("tools/gpu-check")
@common.device_option
@report.driver_option
@common.winograd_option
@click.option("--quick", is_flag=True, help="Two cases and one small layer, to try the command.")
@click.option(
    "--only",
    multiple=True,
    metavar="NAME",
    help="cases, or rows: networks_f16/denoiser; * and commas work.",
)
@click.option("--no-peers", is_flag=True, help="Time this project alone.")
@click.option("--configs", multiple=True, metavar="FILE", help="Tuned launch configurations.")
@click.option(
    "--torch-device",
    type=click.Choice(["cuda", "cpu"]),
    default="cuda",
    help="cpu tries the cuDNN part without CUDA.",
)
@click.option("--minutes", default=7.0, help="Start no further timing after this long.")
@click.option("-o", "--output", default="gpu-check.json", metavar="FILE", help="The report.")
@click.option(
    "--pack", type=click.Path(path_type=Path), metavar="DIR", help="Write an offline kit instead."
)
@click.option("--python", metavar="3.N", help="The Python for which to pack; else this one.")
def main(
    device: str | None,
    driver: str | None,
    winograd: str,
    quick: bool,
    only: Sequence[str],
    no_peers: bool,
    configs: tuple[str, ...],
    torch_device: str,
    minutes: float,
    output: str,
    pack: Path | None,
    python: str | None,
) -> None:
    """Run the correctness cases, then time layers and networks in f16 and f32.

    ncnn is compared by whole calls, as it gives no device times. cuDNN is compared by device
    times, where PyTorch with CUDA is installed. The report is written again after every step.
    """
    if pack:
        kit.pack(pack, python)
        return
    if python:
        raise click.UsageError("--python goes with --pack")
    deadline = time.monotonic() + 60 * minutes
    wanted = report.matching(["cases", *_rows(quick)], only)
    info = report.choose_device(driver, device)
    settings = Settings(info.name, winograd, configs=configs, torch_device=torch_device)
    names, absent = report.contenders_among([] if no_peers else ["ncnn", "cuDNN"], settings)
    result: dict[str, Any] = {**report.describe_machine(info), "settings": settings}
    result |= {"absent": absent, "cases": {}, "rows": [], "means": {}, "left_out": []}
    if info.target.matrix_shapes and not spirv.supports_cooperative_matrix():
        result["warning"] = "these spirv-tools are too old for the device's matrix units"
        click.echo(f"warning: {result['warning']}")
    if "cases" in wanted:
        _check_cases(_QUICK_CASES if quick else cases.NAMES, info.name, result)
        report.write_json(result, output)
    with race.lineup(names, patience=90) as field, tempfile.TemporaryDirectory() as scratch:
        for group, (dtype, batch) in GROUPS.items():
            raced: list[dict[str, race.Entry]] = []
            for row in (row for row in wanted if row.startswith(f"{group}/")):
                if time.monotonic() > deadline:
                    result["left_out"].append(row)
                    continue
                if not raced:
                    report.print_header(group, names)
                name = row.partition("/")[2]
                workload = _workload(name, dtype, batch, Path(scratch), info.kind != "software")
                raced.append(entries := race.race(field, workload, settings, 0.3, rounds=3))
                flops = getattr(workload, "flops", entries[OURS].flops)
                report.print_race(name, entries, flops)
                result["rows"].append({"name": row, "flops": flops, "entries": entries})
                report.write_json(result, output)
            if raced:
                result["means"][group] = {peer: _mean(raced, peer) for peer in names[1:]}
    report.write_json(result, output)
    faults = sum(case["outcome"] != "right" for case in result["cases"].values())
    faults += sum(row["entries"][OURS].seconds is None for row in result["rows"])
    click.echo(f"\n{faults} faults, {len(result['left_out'])} timings left out; see {output}")
    raise click.exceptions.Exit(1 if faults else 0)


def _rows(quick: bool) -> Iterator[str]:
    if quick:
        yield f"layers_f16_32/{_QUICK_LAYER.name}"
        return
    for group, (_, batch) in GROUPS.items():
        for name in [layer.name for layer in layers.load()] if batch else NETWORKS:
            yield f"{group}/{name}"


def _workload(name: str, dtype: str, batch: int, scratch: Path, is_gpu: bool) -> Workload:
    if not batch:
        return network(name, scratch, is_gpu, dtype)
    layer = next(it for it in [_QUICK_LAYER, *layers.load()] if it.name == name)
    return dataclasses.replace(layer, batch=batch, dtype=dtype)


def _check_cases(names: Sequence[str], device: str, result: dict[str, Any]) -> None:
    with ThreadPoolExecutor(min(os.cpu_count() or 1, 8)) as pool:
        reports = pool.map(lambda name: cases.check(name, device), names)
        for name, case in zip(names, reports, strict=True):
            unit = {True: ", on that unit", False: ", without that unit", None: ""}
            click.echo(f"{name}: {case['outcome']}{unit[case.get('unit_ran')]}")
            result["cases"][name] = case


def _mean(raced: list[dict[str, race.Entry]], peer: str) -> float | None:
    clock = "device_seconds" if peer == "cuDNN" else "seconds"
    ratios = [race.ratio({name: it[name] for name in (OURS, peer)}, clock) for it in raced]
    mean = race.geometric_mean(ratios)
    kind = "device time" if peer == "cuDNN" else "whole calls"
    count = sum(ratio is not None for ratio in ratios)
    click.echo(f"geometric mean of {count} against {peer}, by {kind}: {report.figure(mean, '.2f')}")
    return mean


if __name__ == "__main__":
    main()
