"""python -m tools.bench.sizes: what a range of sizes costs, against a compile for each size."""

from __future__ import annotations

import statistics
import time
from collections.abc import Sequence
from dataclasses import dataclass
from functools import partial
from typing import Any

import click
import numpy as np

import iree_spv
from iree_spv import Dim
from iree_spv.bundle.model import Bundle
from iree_spv.cli import common
from iree_spv.runtime import Device
from tools.bench import race, report
from tools.bench.real_models import REAL_MODELS

Shape = tuple[int, ...]

_ROUNDS = 5
_NEW_SIZES = 3  # For the cost of a first call: they lie just above the smallest that is timed.


@dataclass(frozen=True)
class Case:
    shape: tuple[int | Dim, ...]
    timed: tuple[Shape, Shape, Shape]  # The typical size, a quarter of its area, and four times it.


def _image(channels: int, height: int, width: int, step: int, most: int) -> Case:
    sides = (Dim(step, most, step=step, typical=it) for it in (height, width))
    a, b, c = ((1, channels, height * k // 2, width * k // 2) for k in (2, 1, 4))
    return Case((1, channels, *sides), (a, b, c))


CASES = {
    "denoiser": _image(9, 96, 160, 16, 512),
    "detector": _image(3, 320, 320, 32, 1280),
    "text_detector": _image(3, 320, 320, 32, 1280),
    "recogniser": Case(
        (Dim(1, 8, typical=1), 3, 48, Dim(16, 2048, typical=320)),
        ((1, 3, 48, 320), (1, 3, 48, 80), (1, 3, 48, 1280)),
    ),
}


@common.command("tools.bench.sizes")
@report.driver_option
@click.option("--only", multiple=True, metavar="NAME", help="Models; * and commas work.")
@click.option("--json", "json_path", metavar="FILE", help="Write every figure here.")
def main(driver: str | None, only: Sequence[str], json_path: str | None) -> None:
    """Time one program for a range, in turns with one compiled for each of three sizes.

    `time` and `memory` are the first's over the second's: a warm call, and the temporaries.
    """
    device = report.choose_device(driver)
    result = report.describe_machine(device)
    names = report.matching(list(CASES), only)
    report.print_line("", ["range ms", "fixed ms", "time", "memory"])
    result["models"] = found = {name: measure(name) for name in names}
    for k, title in enumerate(("typical size", "a quarter of the area", "four times the area")):
        ratios = [it["sizes"][k]["time"] for it in found.values()]
        click.echo(f"{title}: {statistics.geometric_mean(ratios):.2f}, at worst {max(ratios):.2f}")
    report.write_json(result, json_path)


def measure(name: str, device: Device | None = None) -> dict[str, Any]:
    from tools.bench.networks import NETWORKS

    case = CASES[name]
    source = REAL_MODELS[name].path if name in REAL_MODELS else NETWORKS[name].build(("h", "w"))
    rows = []
    with iree_spv.compile(source, device=device, shapes=[case.shape]) as ranged:
        ranged(_pixels(case.timed[0]))  # Some drivers compile a kernel as it is first launched.
        extra = max(_first_call_extra(ranged, case, k + 1) for k in range(_NEW_SIZES))
        for shape in case.timed:
            with iree_spv.compile(source, device=device, shapes=[shape]) as fixed:
                rows.append(row := _compare(ranged, fixed, shape))
            cells = [f"{row[key] * 1e3:.1f}" for key in ("range_seconds", "fixed_seconds")]
            cells += [f"{row[key]:.2f}" for key in ("time", "memory")]
            report.print_line(f"{name} {'x'.join(map(str, shape))}", cells)
    click.echo(f"  the first call at a new size takes {extra * 1e3:.0f} ms more than the second")
    return {"sizes": rows, "first_call_extra_seconds": extra}


def _compare(ranged: iree_spv.Program, fixed: iree_spv.Program, shape: Shape) -> dict[str, Any]:
    x = _pixels(shape)
    ours, expected = ranged(x), fixed(x)
    if not np.abs(ours - expected).max() <= race.TOLERANCES["f32"] * max(np.abs(expected).max(), 1):
        raise iree_spv.Error(f"at {shape}, the two programs disagree")
    turns = [[race.warm(partial(it, x)) for it in (ranged, fixed)] for _ in range(_ROUNDS)]
    a, b = (statistics.median(column) for column in zip(*turns, strict=True))
    memory = _temporaries(ranged._bundle.at([shape])) / _temporaries(fixed._bundle)
    c, d = (min(_device_seconds(it, x) for _ in range(_ROUNDS)) for it in (ranged, fixed))
    row = {"shape": shape, "range_seconds": a, "fixed_seconds": b, "time": a / b, "memory": memory}
    return row | {"device_time": c / d}


def _device_seconds(program: iree_spv.Program, x: Any) -> float:
    executable, arrays = program._prepare([x])
    return executable.device_seconds(arrays, 1)


def _first_call_extra(program: iree_spv.Program, case: Case, steps: int) -> float:
    *others, width = case.timed[1]
    dim = case.shape[-1]
    assert isinstance(dim, Dim)
    x, times = _pixels((*others, width + steps * dim.step)), [time.perf_counter()]
    for _ in range(2):
        program(x)
        times.append(time.perf_counter())
    return (times[1] - times[0]) - (times[2] - times[1])


def _pixels(shape: Shape) -> Any:
    return np.random.default_rng(0).standard_normal(shape, np.float32)


def _temporaries(bundle: Bundle) -> int:
    return sum(it.size_bytes for it in bundle.buffers if it.kind == "temporary")


if __name__ == "__main__":
    main()
