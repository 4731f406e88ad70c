"""python -m tools.bench.compile_time: how long the networks take to compile, beside a checkout."""

from __future__ import annotations

import statistics
import subprocess
import sys
import tempfile
import time
from collections.abc import Sequence
from pathlib import Path

import click
import onnx

import iree_spv
from iree_spv.cli import common
from tools.bench import report
from tools.bench.networks import NETWORKS

TARGETS = ("nvidia-ampere", "qualcomm-adreno")

_SCRIPT = """
import sys, time
import iree_spv, iree_spv.api.cached, iree_spv.compiler, iree_spv.frontend.onnx.reader
assert iree_spv.__file__.startswith(sys.argv[3]), f"the package is {iree_spv.__file__}"
start = time.perf_counter()
program = iree_spv.compile(sys.argv[1], target=sys.argv[2], precision="f16", cache=False)
assert program.dispatches
print(time.perf_counter() - start)
"""


@common.command("tools.bench.compile_time")
@click.argument("other", type=click.Path(exists=True, file_okay=False, path_type=Path))
@click.option("--only", multiple=True, metavar="NAME", help="Networks; * and commas work.")
@click.option("--target", "targets", multiple=True, default=TARGETS, metavar="NAME")
@click.option("--rounds", default=3, type=click.IntRange(1), help="Samples of each case.")
@click.option("--json", "json_path", metavar="FILE", help="Write every sample here.")
def main(
    other: Path, only: Sequence[str], targets: Sequence[str], rounds: int, json_path: str | None
) -> None:
    """Compile each network in f16 with no cache, in turns with the checkout in the folder OTHER.

    Each sample is a fresh process. `compile` is the call alone, and `process` adds Python's start,
    the imports and the exit. Seconds are medians, and a ratio is the median of the turns' ratios.
    """
    checkouts = (Path(iree_spv.__file__).parent.parent, other)
    found = {}
    report.print_line("", ["compile s", "other s", "ratio", "process s", "other s", "ratio"])
    with tempfile.TemporaryDirectory() as scratch:
        for it in checkouts:  # An installed package has its bytecode.
            _run(it, "-m", "compileall", "-q", "iree_spv")
        for name in report.matching(list(NETWORKS), only):
            source = Path(scratch, f"{name}.onnx")
            onnx.save(NETWORKS[name].build(NETWORKS[name].gpu_size), source)
            for target in targets:
                turns = [[sample(it, source, target) for it in checkouts] for _ in range(rounds)]
                found[f"{name} {target}"] = turns
                cells = []
                for k in range(2):
                    rows = [(ours[k], its[k], ours[k] / its[k]) for ours, its in turns]
                    cells += [f"{statistics.median(it):.2f}" for it in zip(*rows, strict=True)]
                report.print_line(f"{name} {target}", cells)
    report.write_json(found, json_path)


def sample(checkout: Path, source: Path, target: str) -> tuple[float, float]:
    """The seconds of the call, and of its process."""
    start = time.perf_counter()
    printed = _run(checkout, "-c", _SCRIPT, str(source), target, str(checkout.resolve()))
    return float(printed), time.perf_counter() - start


def _run(checkout: Path, *arguments: str) -> str:
    """Python finds the package in its working directory first."""
    command = [sys.executable, *arguments]
    done = subprocess.run(command, cwd=checkout, capture_output=True, text=True, check=False)
    if done.returncode:
        raise click.ClickException(f"Python failed in {checkout}: {done.stderr or done.stdout}")
    return done.stdout


if __name__ == "__main__":
    main()
