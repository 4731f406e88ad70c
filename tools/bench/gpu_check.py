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

import iree_spv
from iree_spv.cli import common
from tools.bench import cases, kit, layers, race, report
from tools.bench.contenders import OURS, Settings, Workload
from tools.bench.model import network
from tools.bench.real_models import REAL_MODELS

# The most telling first, as time may run out. A batch of 0 stands for the networks.
GROUPS = {
    "layers_f16_32": ("f16", 32),
    "networks_f16": ("f16", 0),
    "layers_f32_32": ("f32", 32),
    "networks_f32": ("f32", 0),
    "layers_f16_1": ("f16", 1),
    "layers_f32_1": ("f32", 1),
}
NETWORKS = ("resnet50", "denoiser", "mobilenet_v2", "upscaler", "detector", *REAL_MODELS)
_SOFTWARE_PACE = race.Pace(0.3, rounds=3)
_GPU_PACE = race.Pace(0.1, rounds=5, burst=0.02)  # A GPU has no threads to wake.
_QUICK_CASES = ("f16_matrices", "exported_cnn")
_QUICK_LAYER = layers.Layer("small_3x3", (8, 8), 16, 16, (1, 3), (0, 1))


@common.command("tools/gpu-check")
@common.device_option
@common.remote_option
@report.driver_option
@common.winograd_option
@click.option("--quick", is_flag=True, help="Two cases and one small layer, to try the command.")
@click.option(
    "--only",
    multiple=True,
    metavar="NAME",
    help="cases, ranges/*, or rows: networks_f16/denoiser; * and commas work.",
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
@click.option(
    "--jobs",
    type=click.IntRange(1),
    default=max((os.cpu_count() or 1) // 2, 1),
    help="Rows that are made ready at once; fewer need less memory.",
)
@click.option("-o", "--output", default="gpu-check.json", metavar="FILE", help="The report.")
@click.option(
    "--pack", type=click.Path(path_type=Path), metavar="DIR", help="Write an offline kit instead."
)
@click.option("--python", metavar="3.N", help="The Python for which to pack; else this one.")
def main(
    device: str | None,
    remote: str | None,
    driver: str | None,
    winograd: str,
    quick: bool,
    only: Sequence[str],
    no_peers: bool,
    configs: tuple[str, ...],
    torch_device: str,
    minutes: float,
    jobs: int,
    output: str,
    pack: Path | None,
    python: str | None,
) -> None:
    """Run the correctness cases, then time ranges of sizes, and layers and networks in f16 and f32.

    ncnn is compared by whole calls, as it gives no device times. cuDNN is compared by device
    times, where PyTorch with CUDA is installed. The report is written again after every step.
    """
    if pack:
        common.refuse_others("--pack", "--python")
        kit.pack(pack, python, NETWORKS)
        return
    if python:
        raise click.UsageError("--python goes with --pack")
    if driver and remote is not None:
        raise click.UsageError("--driver is for this machine: give it or --remote, not both")
    deadline = time.monotonic() + 60 * minutes
    wanted = report.matching(["cases", *(() if quick else cases.RANGES), *_rows(quick)], only)
    if remote is None:
        info = report.choose_device(driver, device)
    else:
        info = iree_spv.open_device(device, remote=remote).info
    settings = Settings(
        info.name, winograd, configs=configs, torch_device=torch_device, remote=remote
    )
    names, absent = report.contenders_among([] if no_peers else ["ncnn", "cuDNN"], settings)
    result: dict[str, Any] = {**report.describe_machine(info), "settings": settings}
    result |= {"absent": absent, "cases": {}, "rows": [], "means": {}, "left_out": []}
    if "cases" in wanted:
        _check_cases(_QUICK_CASES if quick else cases.NAMES, settings, result)
        report.write_json(result, output)
    for name in (it for it in wanted if it in cases.RANGES):
        _time_range(name, settings, result)
        report.write_json(result, output)
    rows = [row for row in wanted if row != "cases" and row not in cases.RANGES]
    for row, flops, entries in _race_rows(rows, names, settings, info.kind, jobs, deadline):
        group, _, name = row.partition("/")
        if not any(it["name"].startswith(f"{group}/") for it in result["rows"]):
            report.print_header(group, names)
        report.print_race(name, entries, flops)
        result["rows"].append({"name": row, "flops": flops, "entries": entries})
        report.write_json(result, output)
    result["left_out"] = rows[len(result["rows"]) :]
    click.echo()
    for group in GROUPS:
        if raced := [it["entries"] for it in result["rows"] if it["name"].startswith(f"{group}/")]:
            result["means"][group] = {peer: _mean(group, raced, peer) for peer in names[1:]}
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


def _race_rows(
    rows: Sequence[str],
    names: Sequence[str],
    settings: Settings,
    kind: str,
    jobs: int,
    deadline: float,
) -> Iterator[tuple[str, int, dict[str, race.Entry]]]:
    """Each row with its operations and entries. Compiling takes longer than timing, so `jobs`
    rows are made ready side by side."""
    is_gpu = kind != "software"
    pace = _GPU_PACE if is_gpu else _SOFTWARE_PACE
    with race.lineups(names, jobs, patience=90) as fields, tempfile.TemporaryDirectory() as scratch:
        for start in range(0, len(rows), jobs):
            if time.monotonic() > deadline:
                return
            wave = rows[start : start + jobs]
            workloads = [_workload(row, Path(scratch), is_gpu) for row in wave]
            raced = race.race(fields, workloads, settings, pace)
            for row, workload, entries in zip(wave, workloads, raced, strict=True):
                yield row, getattr(workload, "flops", entries[OURS].flops), entries


def _workload(row: str, scratch: Path, is_gpu: bool) -> Workload:
    group, _, name = row.partition("/")
    dtype, batch = GROUPS[group]
    if not batch:
        return network(name, scratch, is_gpu, dtype)
    layer = next(it for it in [_QUICK_LAYER, *layers.load()] if it.name == name)
    return dataclasses.replace(layer, batch=batch, dtype=dtype)


def _check_cases(names: Sequence[str], settings: Settings, result: dict[str, Any]) -> None:
    with ThreadPoolExecutor(min(os.cpu_count() or 1, 8)) as pool:
        reports = pool.map(lambda name: cases.check(name, settings.device, settings.remote), names)
        for name, case in zip(names, reports, strict=True):
            unit = {True: ", on that unit", False: ", without that unit", None: ""}
            click.echo(f"{name}: {case['outcome']}{unit[case.get('unit_ran')]}")
            result["cases"][name] = case


def _time_range(name: str, settings: Settings, result: dict[str, Any]) -> None:
    result["cases"][name] = case = cases.check(name, settings.device, settings.remote)
    click.echo(f"{name}: {case['outcome']}")
    for size in case.get("sizes", ()):
        click.echo(
            f"  {'x'.join(map(str, size['shape']))}: {size['time']:.2f} times a fixed size's call, "
            f"{size['device_time']:.2f} times its device time"
        )


def _mean(group: str, raced: list[dict[str, race.Entry]], peer: str) -> float | None:
    clock = "device_seconds" if peer == "cuDNN" else "seconds"
    ratios = [race.ratio({name: it[name] for name in (OURS, peer)}, clock) for it in raced]
    mean = race.geometric_mean(ratios)
    kind = "device time" if peer == "cuDNN" else "whole calls"
    count = sum(ratio is not None for ratio in ratios)
    figure = report.figure(mean, ".2f")
    click.echo(f"{group}: geometric mean of {count} against {peer}, by {kind}: {figure}")
    return mean


if __name__ == "__main__":
    main()
