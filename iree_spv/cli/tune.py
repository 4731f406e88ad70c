"""spv-tune: search launch configurations on a device."""

from __future__ import annotations

import contextlib
import math
import os
import sys
import time
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any

import click

from iree_spv.cli import common
from iree_spv.schedule.verify import MAX_UNROLLED
from iree_spv.tuning import tables
from iree_spv.tuning.report import html_report
from iree_spv.tuning.results import TuningResult


@common.command("spv-tune")
@click.argument("file", type=click.Path(path_type=Path, readable=False))
@click.option("-o", "--output", required=True, metavar="FILE.json", help="Made, or added to.")
@click.option(
    "--budget",
    type=click.FloatRange(0, min_open=True),
    default=60.0,
    metavar="SECONDS",
    help="How long to take in all; 60 by default.",
)
@common.device_option
@click.option(
    "--remote",
    multiple=True,
    callback=lambda _, __, commands: commands or None,
    metavar="COMMAND",
    help="Tune on the device of the spv-agent that this starts. Repeat it for several of one kind.",
)
@click.option("--cluster", metavar="ADDRESS", help="Tune on the devices of a Ray cluster.")
@common.source_options
@common.compiler_options
@common.patch_option
@click.option(
    "--max-error",
    type=click.FloatRange(0),
    metavar="ERROR",
    help="The relative error that --winograd=auto may add to a layer; 2e-5 in f32 by default.",
)
@click.option(
    "--max-unrolled",
    type=click.IntRange(1),
    default=MAX_UNROLLED,
    metavar="POINTS",
    help="Try no candidate that unrolls more; such kernels are slow to compile.",
)
@click.option(
    "--max-compile",
    type=click.FloatRange(0, min_open=True),
    default=math.inf,
    metavar="RATIO",
    help="Take no kernel that the driver compiles this many times as slowly as the one in force.",
)
@click.option("--from-default", is_flag=True, help="Begin at the default schedule, not the rule's.")
@click.option(
    "--report",
    type=click.Path(path_type=Path, dir_okay=False),
    metavar="FILE.html",
    help="Write a page with plots of the search.",
)
def main(file: Path, budget: float, report: Path | None, **choices: Any) -> None:
    """Search for the fastest launch configurations of FILE (.mlir or .onnx) on a device.

    Winners are written once the whole program has run faster with them. Run it again to go on
    where it stopped, and give the output to spv-compile or spv-run with --configs.
    """
    if report and not report.parent.is_dir():
        raise click.UsageError(f"there is no directory {str(report.parent)!r} for the report")
    output = os.path.realpath(choices["output"])
    others = map(os.path.realpath, (file, output, f"{output}.trials", *choices["configs"]))
    if report and os.path.realpath(report) in others:
        raise click.UsageError("the report needs a file of its own")
    began = time.monotonic()
    from iree_spv.tuning.session import Interrupted, tune

    try:
        with _progress(budget) as progress:
            left = max(budget - (time.monotonic() - began), budget / 2)  # Importing counts too.
            result = tune(file, budget=left, progress=progress, **choices)
    except Interrupted as interrupted:
        _conclude(interrupted.result, report)
        raise
    _conclude(result, report)


def _conclude(result: TuningResult, report: Path | None) -> None:
    if report:
        common.write_files({report: html_report(result).encode(errors="replace")})
    if result.before:
        common.print_table(*tables.dispatch_table(result))
    if result.convolutions:
        click.echo()
        common.print_table(*tables.winograd_table(result))
    for line in tables.conclusion(result):
        common.say(line)


@contextlib.contextmanager
def _progress(budget: float) -> Iterator[Callable[[TuningResult], None]]:
    """On a terminal, a bar of the budget. Elsewhere, a line for each improvement."""
    from rich.console import Console
    from rich.progress import BarColumn, Progress, TextColumn, TimeElapsedColumn

    columns = TimeElapsedColumn(), BarColumn(20), TextColumn("{task.description}", markup=False)
    is_terminal, gains = sys.stderr.isatty(), {"-", "1.00x"}
    # Drawing takes processor time, which a software driver would lack while it is timed.
    bar = Progress(*columns, console=Console(stderr=True), transient=True, refresh_per_second=1)
    task = bar.add_task("profiling the program", total=budget)

    def update(result: TuningResult) -> None:
        gain = tables.speedup(result.before, result.after)
        tried = sum(len(dispatch.trials) for dispatch in result.dispatches)
        times = f"{tables.milliseconds(result.before)} -> {tables.milliseconds(result.after)} ms"
        bar.update(task, completed=result.seconds, description=f"{tried} tried, {times} ({gain})")
        if not is_terminal and gain not in gains:
            gains.add(gain)
            common.say(f"{result.seconds:4.0f} s: {tried} tried, {times} ({gain})")

    with bar if is_terminal else contextlib.nullcontext():
        yield update


if __name__ == "__main__":
    main()
