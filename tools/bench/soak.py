"""Shows leaks, and costs that grow faster than the work, through the public interface.

Each experiment has a process of its own. Times are processor times, those of spirv-tools and of a
software driver included, so other load on the machine changes them little.
"""

from __future__ import annotations

import gc
import multiprocessing
import resource
import sys
from collections.abc import Callable
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path
from typing import Any

import click
import numpy as np

import iree_spv
from iree_spv import ops
from iree_spv.cli.common import print_table

CHANNELS = 16
BASE = {"batch": 1, "height": 64, "layers": 4}


def resident_megabytes() -> float:
    gc.collect()
    return int(Path("/proc/self/statm").read_text().split()[1]) * resource.getpagesize() / 2**20


def seconds() -> float:
    usages = map(resource.getrusage, (resource.RUSAGE_SELF, resource.RUSAGE_CHILDREN))
    return sum(usage.ru_utime + usage.ru_stime for usage in usages)


def repeat(count: int, step: Callable[[int], None]) -> list[float]:
    """The megabytes held after each fifth of the steps."""
    held = []
    for number in range(count):
        step(number)
        if (number + 1) % (count // 5) == 0:
            held.append(resident_megabytes())
    return held


def calls(device: str | None, count: int) -> list[float]:
    program = iree_spv.compile(ops.relu(ops.input((64, 64))), device=device)
    x = np.ones((64, 64), np.float32)

    def step(number: int) -> None:
        assert np.asarray(program(x * number, on_device=number % 2 == 0))[-1, -1] == number

    return repeat(count, step)


def cycles(device: str | None, count: int) -> list[float]:
    def step(number: int) -> None:
        x, weights = np.ones((1, 257 + 2 * number), np.float32), np.array([[2], [3]], np.float32)
        program = iree_spv.compile(
            ops.matmul(weights, ops.input(x.shape)), device=device, cache=False
        )
        assert program(x)[-1, -1] == 3
        if number % 2:  # The others are left to the garbage collector.
            program.close()

    return repeat(count, step)


def network(device: str | None, batch: int, height: int, layers: int) -> list[float]:
    """Seconds to compile, for the first call and for a later one, and the most megabytes held."""
    random = np.random.default_rng(0)
    x = random.random((batch, CHANNELS, height, 64), np.float32)
    y = ops.input(x.shape)
    for _ in range(layers):
        weights = random.random((CHANNELS, CHANNELS, 3, 3), np.float32) / (4.5 * CHANNELS)
        y = ops.relu(ops.conv2d(y, weights, padding=1))
    iree_spv.compile(ops.relu(ops.input((1,))), device=device)(x[0, 0, 0, :1])  # Loads everything.
    times = [seconds()]
    program = iree_spv.compile(y, device=device)
    for _ in range(3):
        times.append(seconds())
        program(x)
    compiling, first, *later = np.diff([*times, seconds()])
    return [compiling, first, min(later), resource.getrusage(resource.RUSAGE_SELF).ru_maxrss / 1024]


def alone(experiment: Callable[..., list[float]], *arguments: Any) -> list[float]:
    with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as pool:
        return pool.submit(experiment, *arguments).result()


@click.command(help=__doc__)
@click.option("--device", help="As for spv-run.")
@click.option("--calls", "call_count", default=10_000, type=click.IntRange(5), show_default=True)
@click.option("--cycles", "cycle_count", default=500, type=click.IntRange(5), show_default=True)
def main(device: str | None, call_count: int, cycle_count: int) -> None:
    if sys.platform != "linux":
        raise click.ClickException("memory is measured on Linux only")
    rows = [
        [f"{count:,} {kind.__name__}", *(f"{held:.1f}" for held in alone(kind, device, count))]
        for kind, count in ((calls, call_count), (cycles, cycle_count))
    ]
    print_table(["MiB held after", *(f">{20 * fifth}%" for fifth in range(1, 6))], rows)
    sizes = {"base": BASE} | {f"10x {name}": BASE | {name: 10 * BASE[name]} for name in BASE}
    rows = [
        [name, *(f"{figure:.3g}" for figure in alone(network, device, *size.values()))]
        for name, size in sizes.items()
    ]
    click.echo()
    print_table(["3x3 layers", ">compile s", ">first call s", ">call s", ">peak MiB"], rows)


if __name__ == "__main__":
    main()
