"""tools/gpu-check: correctness and speed on one device, as one JSON report."""

from __future__ import annotations

import dataclasses
import importlib.util
import sys
import tempfile
import time
from pathlib import Path

import click
import numpy as np

from iree_spv.cli import common
from tools import drivers
from tools.bench import contenders, layers, race, report
from tools.bench.contenders import OURS, Settings

CASES = drivers.ROOT / "tests" / "cases"
VARIANTS = (("f32", 1), ("f32", 32), ("f16", 1), ("f16", 32))


@common.command("tools/gpu-check")
@common.device_option
@report.driver_option
@common.winograd_option
@click.option("--quick", is_flag=True, help="Two cases and one small layer, to try the command.")
@click.option("--minutes", default=7.0, help="Start no further timing after this long.")
@click.option("-o", "--output", default="gpu-check.json", metavar="FILE", help="The report.")
def main(
    device: str | None, driver: str | None, winograd: str, quick: bool, minutes: float, output: str
) -> None:
    """Run the correctness cases, then time the benchmark's layers at batch 1 and 32, f32 and f16.

    ncnn is compared by whole calls, as it gives no device times. cuDNN is compared by device
    times, where PyTorch with CUDA is installed. The report is written again after every step.
    """
    deadline = time.monotonic() + 60 * minutes
    info = report.choose_device(driver, device)
    settings = Settings(info.name, winograd)
    result = {**report.describe_machine(info), "cases": {}, "layers": [], "means": {}}
    for path in sorted(CASES.glob("*.mlir"))[:: 9 if quick else 1]:
        result["cases"][path.stem] = _check_case(path, info.name)
        click.echo(f"{path.stem}: {result['cases'][path.stem]}")
        report.write_json(result, output)
    names = [OURS, *["ncnn"] * bool(importlib.util.find_spec("ncnn"))]
    names += ["cuDNN"] * bool("NVIDIA" in info.name and importlib.util.find_spec("torch"))
    small = layers.Layer("small_3x3", (8, 8), 8, 8, (1, 3), (0, 1))
    result["left_out"] = []
    with race.lineup(names, patience=30) as field:
        for dtype, batch in VARIANTS[-1:] if quick else VARIANTS:
            title, raced = f"{dtype}, batch {batch}", []
            report.print_header(title, names)
            for layer in [small] if quick else layers.load():
                if time.monotonic() > deadline:
                    result["left_out"].append(f"{layer.name}, {title}")
                    continue
                layer = dataclasses.replace(layer, batch=batch, dtype=dtype)
                entries = race.race(field, layer, settings, seconds=0.3, rounds=3 if quick else 20)
                report.print_race(layer.name, entries, layer.flops)
                raced.append(entries)
                row = {"name": layer.name, "dtype": dtype, "batch": batch, "flops": layer.flops}
                result["layers"].append({**row, "entries": entries})
                report.write_json(result, output)
            result["means"][title] = {peer: _mean(raced, peer) for peer in names[1:]}
    report.write_json(result, output)
    faults = sum(outcome != "right" for outcome in result["cases"].values())
    faults += sum(row["entries"][OURS].seconds is None for row in result["layers"])
    click.echo(f"\n{faults} faults, {len(result['left_out'])} timings left out; see {output}")
    raise click.exceptions.Exit(1 if faults else 0)


def _mean(raced: list[dict[str, race.Entry]], peer: str) -> float | None:
    clock = "device_seconds" if peer == "cuDNN" else "seconds"
    mean = race.geometric_mean(
        [race.ratio({n: it[n] for n in (OURS, peer)}, clock) for it in raced]
    )
    click.echo(f"geometric mean against {peer}: {report.figure(mean, '.2f')}")
    return mean


def _check_case(path: Path, device: str) -> str:
    """Through spv-run, so that a driver's crash costs one case."""
    command = [sys.executable, "-m", "iree_spv.cli.run", str(path), f"--device={device}"]
    with np.load(path.with_suffix(".npz")) as arrays, tempfile.TemporaryDirectory() as scratch:
        for key in sorted(arrays, key=lambda key: (len(key), key)):
            np.save(f"{scratch}/{key}.npy", arrays[key])
            flag = "--input" if key.startswith("in") else "--expected_output"
            command.append(f"{flag}=@{scratch}/{key}.npy")
        try:
            contenders.run(command)
        except contenders.Failure as error:
            return str(error)
    return "right"


if __name__ == "__main__":
    main()
