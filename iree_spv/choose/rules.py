"""Rules: schedules by shape and target, best first. The first that the target can hold is used."""

from __future__ import annotations

import heapq
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import replace

import numpy as np

from iree_spv.choose import cost, cpu_rules, gpu_cost, gpu_rules, matrix_rules
from iree_spv.choose.choices import row, tables
from iree_spv.choose.sides import sides_of
from iree_spv.flow.dispatch import Dispatch
from iree_spv.index import ceil_div
from iree_spv.ir.graph import StructuredOp
from iree_spv.rewrites import ConvolutionShape, remaining_work
from iree_spv.schedule.model import Schedule
from iree_spv.schedule.resources import Resources
from iree_spv.schedule.tiling import Number, Tiling, cuts
from iree_spv.target import Target

_TILES_PER_LAYOUT = 40
# Per transformed element: transforming it, multiplying it, and fetching a weight.
_WINOGRAD_COSTS = {"swiftshader": (26, 1.0, 8), "lavapipe": (22, 1.0, 40), "gpu": (80, 1.1, 40)}
_PHASE_LOAD = 20  # On software drivers, of an input element for one tap of a phase.


def rule_schedules(dispatch: Dispatch, target: Target) -> Iterator[Schedule]:
    for schedule in _schedules(dispatch, target, None):
        yield schedule
        if schedule.pack:  # A constant that is read over and over would grow too much if packed.
            yield replace(schedule, pack=())


def candidates(dispatch: Dispatch, target: Target) -> list[Schedule]:
    """The rules' schedules and their runners-up, for a tuner to start from."""
    return list(dict.fromkeys(_schedules(dispatch, target, _TILES_PER_LAYOUT)))


def winograd_tile(op: StructuredOp, shape: ConvolutionShape, target: Target) -> int | None:
    """The Winograd variant that pays for a convolution, if any does.

    Costs are in multiply-adds of the direct kernel. With few tiles, each weight serves few
    products, and fetching it counts. F(6,3) is left to those who ask.
    """
    transform, product, weight = _WINOGRAD_COSTS[target.rules]
    pairs = shape.input_channels * shape.output_channels
    taps = 9 * remaining_work(op)  # Fewer after upsampling, where the direct kernel goes by phases.
    pixels = shape.batch * shape.height * shape.width
    # Phases have two taps a side, and share hardly more loads than a plain product.
    loads = 0 if has_gpu_rules(target) else _PHASE_LOAD * shape.input_channels
    per_tap = pairs * product + loads if taps < 9 else pairs
    costs: dict[int | None, float] = {None: 0.9 * pixels * taps * per_tap}
    # Winograd needs the upsampled image in memory, which costs a store and a load per element.
    spreading = 2 * transform * pixels * shape.input_channels if taps < 9 else 0
    for m in (2, 4):
        tiles = shape.batch * ceil_div(shape.height, m) * ceil_div(shape.width, m)
        transforms = tiles * transform * (shape.input_channels + shape.output_channels)
        costs[m] = (m + 2) ** 2 * (pairs * (tiles * product + weight) + transforms) + spreading
    return min(costs, key=costs.__getitem__)


def estimate(dispatch: Dispatch, schedule: Schedule, target: Target) -> Number:
    """A time in arbitrary units, to compare a dispatch's schedules; one for each row of a table.

    It is infinite where the kernel would exceed a limit of the target.
    """
    tiling = Tiling(dispatch.typical, schedule, target)
    resources = Resources([tiling])
    if has_gpu_rules(target):
        time = gpu_cost.cycles(resources)
    else:
        time = cost.run_time(cost.count(tiling.footprint, cuts(schedule), schedule, target), target)
    fits = (resources.shared_bytes <= target.max_shared_bytes) & ~resources.is_bloated
    return np.where(fits & (tiling.invocations <= target.max_invocations), time, np.inf)[()]


def estimates(dispatch: Dispatch, schedules: Sequence[Schedule], target: Target) -> list[float]:
    found = np.empty(len(schedules))
    for numbers, table in tables(schedules):
        found[numbers] = estimate(dispatch, table, target)
    return list(found)


def has_gpu_rules(target: Target) -> bool:
    """The rules for software drivers need a subgroup size; those for GPUs serve any target."""
    return target.rules == "gpu" or target.subgroup_size is None


def _schedules(dispatch: Dispatch, target: Target, most: int | None) -> Iterator[Schedule]:
    """With `most`, that many of each table or layout; else all of a table, and a layout's best."""
    dispatch = dispatch.typical
    if sides := sides_of(dispatch):
        yield from _ranked(dispatch, matrix_rules.schedules(dispatch, sides, target), target, most)
    if not has_gpu_rules(target):
        yield from cpu_rules.schedules(dispatch, target, most or 1)
    elif dispatch.reductions is not None:
        yield from _ranked(dispatch, gpu_rules.schedules(dispatch, sides, target), target, most)


def _ranked(
    dispatch: Dispatch, families: Iterable[Schedule], target: Target, most: int | None
) -> Iterator[Schedule]:
    """The schedules that keep the target's limits, cheapest first."""

    def priced(table: Schedule) -> Iterator[tuple[float, Schedule, int]]:
        if all(np.size(factor.size) for axis in table.axes for factor in axis.factors):
            prices = np.atleast_1d(estimate(dispatch, table, target))
            for number in np.argsort(prices, kind="stable")[: np.isfinite(prices).sum()][:most]:
                yield prices[number], table, number

    for _, table, number in heapq.merge(*map(priced, families), key=lambda it: it[0]):
        yield row(table, number)
