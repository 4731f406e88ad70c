"""`python -m tools.bench.tuning`: whether the tuner's claims hold, and its budget."""

from __future__ import annotations

import contextlib
import itertools
import math
import os
import statistics
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable, Iterator
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import Any
from unittest import mock

import click
import numpy as np
import onnx

import iree_spv
from iree_spv import ops, spirv
from iree_spv.cli import common
from iree_spv.schedule.model import Axis, Factor, Role, Schedule
from iree_spv.tuning import session
from iree_spv.tuning.bench import Bench
from iree_spv.tuning.candidates import Candidates
from iree_spv.tuning.comparison import in_turns
from iree_spv.tuning.results import TuningResult
from tools.bench import layers, report
from tools.bench.networks import NETWORKS, Builder, Network

_LEAST_TURNS = 15
_TUNE_AND_SAVE = """
import sys, iree_spv
source, budget, number = sys.argv[1:]
result = iree_spv.tune(source, output=f"{source}-{number}.json", budget=float(budget))
iree_spv.compile(source).save(f"{source}-{number}-untuned")
iree_spv.compile(source, configs=result.output).save(f"{source}-{number}-tuned")
print(sum(len(it.trials) for it in result.dispatches))
"""


@click.group(help=__doc__)
@report.driver_option
@click.option("--busy", is_flag=True, help="Keep one core busy meanwhile.")
@click.pass_context
def main(context: click.Context, driver: str | None, busy: bool) -> None:
    os.environ["MESA_SHADER_CACHE_DISABLE"] = "true"
    click.echo(report.choose_device(driver).name + ", beside a busy process" * busy)
    context.obj = Path(context.with_resource(tempfile.TemporaryDirectory()))
    if busy:
        context.with_resource(_busy_process())


@contextlib.contextmanager
def _busy_process() -> Iterator[None]:
    with subprocess.Popen([sys.executable, "-c", "while True: pass"]) as process:
        try:
            yield
        finally:
            process.kill()


@main.command()
@click.option("--tries", default=100)
@click.option("--drift", default=0.0, help="Times grow by this share over each 20 samples.")
@click.pass_obj
def itself(folder: Path, tries: int, drift: float) -> None:
    """Tune a layer whose every candidate is the kernel in force, compiled anew."""
    weights = np.ones((96, 48, 1, 1), np.float32)
    layer = ops.conv2d(ops.input((1, 48, 16, 16)), weights)
    program = iree_spv.compile(layer, cache=False)
    in_force = Schedule.from_json(dict(program.dispatches[0].config))
    binary, stamps = program.dispatches[0].spirv, itertools.count(1)
    # Factors of 1 make a schedule new, and leave its kernel as it is.
    spellings = itertools.product((Role.SERIAL, Role.REGISTER), repeat=tries.bit_length())
    *outer, last = in_force.axes
    twins = (
        replace(in_force, axes=(*outer, Axis(last.loops, (*idle, *last.factors))))
        for roles in itertools.islice(spellings, tries)
        if (idle := [Factor(role, 1) for role in roles])
    )
    copies = []

    def stamped(text: str, assemble: Callable[[str], bytes] = spirv.assemble) -> bytes:
        """The header's third word names the generator. A new one gets a pipeline of its own."""
        made = assemble(text)
        copies.append(made == binary)
        return made[:8] + next(stamps).to_bytes(4, "little") + made[12:]

    installs: set[str] = set()
    samples = itertools.count()

    def warming(bench: Bench, subject: Any, method: Any, *rest: Any, ask: Any = Bench.ask) -> Any:
        found = ask(bench, subject, method, *rest)
        is_timed = method in ("time", "profile")
        return np.multiply(found, 1 + drift * (next(samples) % 20) / 19) if is_timed else found

    def note(result: TuningResult) -> None:
        installs.update(t.schedule for t in result.dispatches[0].trials if t.verdict == "installed")

    with (
        mock.patch.object(Candidates, "propose", lambda _, n, __: [*itertools.islice(twins, n)]),
        mock.patch.object(Bench, "ask", warming),
        mock.patch.object(spirv, "assemble", stamped),
        mock.patch.object(session, "CONFIRMING", math.inf),  # Each winner is confirmed at once.
    ):
        output = folder / "configs.json"
        result = iree_spv.tune(layer, output=output, budget=5 * tries, progress=note)
    note(result)
    trials = result.dispatches[0].trials
    if sum(copies) <= len(trials):
        raise click.ClickException("the candidates were not the kernel in force")
    won = sum(trial.verdict != "timed" or bool(trial.detail) for trial in trials)
    click.echo(f"of {len(trials)} tries, {won} seemed faster and {len(installs)} were installed")


@main.command()
@click.argument("requests", nargs=-1, required=True, metavar="NAME[=HxW]...")
@click.option("--budget", default=60.0)
@click.option("--seconds", default=4.0, help="Of the fresh timing.")
@click.option("--winograd", default="annotated")
@click.option("--precision", default="f32")
@common.remote_option
@click.pass_obj
def claims(
    folder: Path, /, requests: tuple[str, ...], budget: float, seconds: float, **options: Any
) -> None:
    """Tune networks; then compile each with and without the entries, and time calls in turns."""
    for number, request in enumerate(requests):
        name, _, asked = request.partition("=")
        model = NETWORKS[name].build([int(side) for side in asked.split("x") if side])
        output = folder / f"{number}.json"
        result = iree_spv.tune(model, output=output, budget=budget, **options)
        low, high = result.spread
        click.echo(
            f"{request}: {result.seconds:.1f} s, {sum(len(d.trials) for d in result.dispatches)} "
            f"tried, {result.installed} installed; claims {result.before / result.after:.3f}x "
            f"({low:.2f} to {high:.2f}), first result {result.first_result[0]:.1f} -> "
            f"{result.first_result[1]:.1f} s",
        )
        for line in result.notes:
            click.echo(f"  {line}")
        if result.installed:
            _time_afresh(model, _image_for(model), output, seconds, options)


def _image_for(model: onnx.ModelProto) -> Any:
    shape = [dim.dim_value for dim in model.graph.input[0].type.tensor_type.shape.dim]
    return np.random.default_rng(0).standard_normal(shape, np.float32)


def _time_afresh(
    model: onnx.ModelProto, image: Any, output: Path, seconds: float, options: dict[str, Any]
) -> None:
    calls, firsts = [], []
    for configs in (None, output):
        start = time.perf_counter()
        program = iree_spv.compile(model, configs=configs, cache=False, **options)
        program(image)
        firsts.append(time.perf_counter() - start)
        calls.append(partial(_seconds, partial(program, image)))
    ratios, end = [], time.perf_counter() + seconds
    for before, after in in_turns(*calls):
        ratios.append(before / after)
        if len(ratios) >= _LEAST_TURNS and time.perf_counter() > end:
            break
    click.echo(
        f"  afresh: {statistics.median(ratios):.3f}x over {len(ratios)} turns, first result "
        f"{firsts[0]:.1f} -> {firsts[1]:.1f} s"
    )


def _seconds(call: Callable[[], object]) -> float:
    start = time.perf_counter()
    call()
    return time.perf_counter() - start


@main.command()
@click.argument("checkout", type=click.Path(exists=True, file_okay=False, path_type=Path))
@click.argument("names", nargs=-1, required=True, type=click.Choice(list(NETWORKS)))
@click.option("--budget", default=60.0)
@click.option("--seconds", default=12.0, help="Of the timing.")
@click.pass_obj
def against(
    folder: Path, checkout: Path, names: tuple[str, ...], budget: float, seconds: float
) -> None:
    """Tune networks with another checkout and with this one, and time all four programs in turns.

    The two may start from different programs, so their gains alone do not say which finds more.
    """
    for name in names:
        model, tried, calls = NETWORKS[name].build([]), [], []
        onnx.save(model, source := folder / f"{name}.onnx")
        for number, root in enumerate((checkout, Path(iree_spv.__file__).parents[1])):
            words = [sys.executable, "-P", "-c", _TUNE_AND_SAVE, source, budget, number]
            settings = os.environ | {"PYTHONPATH": str(root.resolve())}
            tried.append(int(subprocess.check_output(list(map(str, words)), env=settings)))
        for ending in ("0-untuned", "0-tuned", "1-untuned", "1-tuned"):
            calls.append(partial(iree_spv.load(f"{source}-{ending}"), _image_for(model)))
            calls[-1]()
        turns, end = [], time.perf_counter() + seconds
        for order in itertools.cycle(itertools.permutations(range(len(calls)))):
            times = {number: _seconds(calls[number]) for number in order}
            turns.append([times[number] for number in range(len(calls))])
            if len(turns) >= _LEAST_TURNS and time.perf_counter() > end:
                break
        # The machine's speed drifts, so each time is taken as a share of its turn's.
        totals = np.sum(turns, axis=1, keepdims=True)
        rows = (1e3 * np.median(totals) * np.median(turns / totals, axis=0)).reshape(2, 2)
        for label, count, (before, after) in zip(("that", "this"), tried, rows, strict=True):
            figures = f"{before:.1f} -> {after:.1f} ms, {before / after:.3f}x"
            click.echo(f"{name}, {label} checkout: {count} tried, {figures}")
        lead = rows[0, 1] / rows[1, 1]
        click.echo(f"  tuned, this one is {lead:.3f}x as fast, over {len(turns)} turns")


@main.command()
@click.argument("names", nargs=-1)
@click.option("--budget", default=60.0)
@click.pass_obj
def near(folder: Path, names: tuple[str, ...], budget: float) -> None:
    """Search the benchmark's layers from the default schedule: how near the rule does that come?"""
    for layer in (it for it in layers.load(layers.MAIN) if it.name in names or not names):
        output = folder / f"{layer.name}.json"
        result = iree_spv.tune(layer.mlir(), output=output, budget=budget, from_default=True)
        found = sum((it.best or math.inf) * it.launches_before for it in result.dispatches)
        click.echo(f"{layer.name:24} {found / (result.before or math.nan):5.2f} times the rule's")


@main.command()
@click.argument("budgets", nargs=-1, required=True, type=float)
@click.option("--layers", "depth", default=3000)
@click.option("--winograd", default="annotated")
@click.pass_obj
def deep(folder: Path, budgets: tuple[float, ...], depth: int, winograd: str) -> None:
    """Time the command spv-tune, from its start to its exit, on a long chain of convolutions."""

    def chain(net: Builder) -> str:
        x = "image"
        for number in range(depth):
            x = net.conv(x, (8, 12, 16)[number % 3], (3, 1)[number % 2])
        return x

    onnx.save(Network(chain, 3, (8, 8), (8, 8)).build(), folder / "deep.onnx")
    for number, budget in enumerate(budgets):
        words = [folder / "deep.onnx", "-o", folder / f"{number}.json", f"--budget={budget}"]
        command = [sys.executable, "-m", "iree_spv.cli.tune", *words, f"--winograd={winograd}"]
        start = time.perf_counter()
        done = subprocess.run(list(map(str, command)), capture_output=True, text=True, check=True)
        click.echo(f"a budget of {budget:g} s took {time.perf_counter() - start:.1f} s:")
        click.echo("".join(f"  {line}\n" for line in done.stderr.splitlines()[-3:]), nl=False)


if __name__ == "__main__":
    main()
