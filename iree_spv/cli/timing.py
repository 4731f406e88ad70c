"""`spv-run --benchmark`, `--profile` and `--trace`."""

from __future__ import annotations

import itertools
import json
import statistics
import time
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import TypeVar

import click

from iree_spv.api import Program
from iree_spv.bundle import patches
from iree_spv.bundle.model import DispatchCommand
from iree_spv.cli import common
from iree_spv.dtypes import Array
from iree_spv.errors import ConfigError

Sample = TypeVar("Sample")

SECONDS = 1.0


def _sample(measure: Callable[[], Sample]) -> list[Sample]:
    """Measure for about a second, but from 3 to 1,000 times."""
    end, samples = time.perf_counter() + SECONDS, [measure() for _ in range(3)]
    while time.perf_counter() < end and len(samples) < 1000:
        samples.append(measure())
    return samples


def _place(program: Program) -> str:
    return program.device.name + f" (variant {program.target})" * bool(
        program._bundle.packing or program._bundle.alternatives
    )


def _rate(flops: int, seconds: float) -> str:
    return f"{flops / seconds / 1e9:.1f}" if flops and seconds else "-"


def _runs_per_call(program: Program, arrays: Sequence[Array]) -> int:
    if (patching := program.patching) is None:
        return 1
    return patches.count(patching, patches.image_size(patching, [it.shape for it in arrays], True))


def benchmark(program: Program, arrays: Sequence[Array]) -> None:
    def call() -> float:
        start = time.perf_counter()
        program(*arrays)
        return time.perf_counter() - start

    times = _sample(call)
    median, flops = statistics.median(times), sum(it.flops for it in program.dispatches)
    flops *= _runs_per_call(program, arrays)
    click.echo(
        f"{median * 1e3:.3f} ms per call, NumPy in to NumPy out (median of {len(times)}, fastest "
        f"{min(times) * 1e3:.3f} ms), {_rate(flops, median)} GFLOP/s on {_place(program)}"
    )


def profile(program: Program, arrays: Sequence[Array], trace: str | None) -> None:
    runs = _sample(lambda: program.profile(*arrays))
    times = [statistics.median(column) for column in zip(*runs, strict=True)]
    timed, total = list(zip(program.dispatches, times, strict=True)), sum(times)
    repeats = _runs_per_call(program, arrays)

    def figures(flops: int, seconds: float) -> list[str]:
        flops *= repeats
        return [f"{seconds * 1e3:.3f}", _rate(flops, seconds), f"{seconds / (total or 1):.0%}"]

    rows = [
        [_layers(it), *figures(it.flops, seconds), it.config_source, _configuration(it)]
        for it, seconds in timed
    ]
    rows.append(["total", *figures(sum(it.flops for it, _ in timed), total), "", ""])
    click.echo(f"Device time on {_place(program)}, median of {len(runs)} runs:")
    common.print_table(["layer", ">ms", ">GFLOP/s", ">share", "source", "configuration"], rows)
    if trace:
        common.write_files({Path(trace): _trace(timed).encode()})


def _layers(dispatch: DispatchCommand) -> str:
    return " + ".join(dict.fromkeys(dispatch.layers)) or dispatch.name


def _configuration(dispatch: DispatchCommand) -> str:
    from iree_spv.schedule.model import Schedule

    try:
        return str(Schedule.from_json(dict(dispatch.config))) if dispatch.config else ""
    except ConfigError:  # A bundle may come from a compiler that knows other fields.
        return json.dumps(dict(dispatch.config))


def _trace(timed: Sequence[tuple[DispatchCommand, float]]) -> str:
    """The dispatches end to end, as Chrome's trace events, which count microseconds."""
    lengths = [max(round(seconds * 1e6), 1) for _, seconds in timed]
    events = [
        {
            **{"name": _layers(dispatch), "ph": "X", "pid": 1, "tid": 1, "ts": end - n, "dur": n},
            "args": {
                "shader": dispatch.shader.name,
                "flops": dispatch.flops,
                "workgroup_count": dispatch.workgroup_count,
                "source": dispatch.config_source,
                "configuration": dict(dispatch.config),
            },
        }
        for (dispatch, _), n, end in zip(timed, lengths, itertools.accumulate(lengths), strict=True)
    ]
    return json.dumps({"traceEvents": events, "displayTimeUnit": "ms"}, indent=1)
