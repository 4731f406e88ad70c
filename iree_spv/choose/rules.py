"""Rules: schedules by shape and target, best first. The first that the target can hold is used."""

from __future__ import annotations

import functools
from collections.abc import Iterable, Iterator
from dataclasses import replace

from iree_spv.choose import cost, cpu_rules, gpu_cost, gpu_rules, matrix_rules
from iree_spv.choose.gpu_demand import demand
from iree_spv.choose.sides import Variants, sides_of
from iree_spv.flow.dispatch import Dispatch
from iree_spv.flow.footprint import footprint_of
from iree_spv.index import ceil_div
from iree_spv.ir.graph import StructuredOp
from iree_spv.rewrites import ConvolutionShape, remaining_work
from iree_spv.schedule.model import Schedule
from iree_spv.target import Target

_TILES_PER_LAYOUT = 40
_TILES_PRICED = 12
# Per transformed element: transforming it, multiplying it, and fetching a weight.
_WINOGRAD_COSTS = {"swiftshader": (28, 1.7, 8), "lavapipe": (30, 1.1, 12), "gpu": (80, 1.1, 40)}
_CACHED_WINOGRAD_COSTS = (28, 1.4, 4)  # Products gain most from fitting an instruction cache.


def rule_schedules(dispatch: Dispatch, target: Target) -> Iterator[Schedule]:
    for schedule in _schedules(dispatch, target, 1):
        yield schedule
        if schedule.pack:  # A constant that is read over and over would grow too much if packed.
            yield replace(schedule, pack=())


def candidates(dispatch: Dispatch, target: Target) -> list[Schedule]:
    """The rules' schedules and their runners-up, for a tuner to start from."""
    return list(dict.fromkeys(_schedules(dispatch, target, _TILES_PER_LAYOUT)))


def winograd_tile(op: StructuredOp, shape: ConvolutionShape, target: Target) -> int | None:
    """The Winograd variant that pays for a convolution, if any does.

    Costs are in multiply-adds of the direct kernel. The product's cost more, since no window is
    shared and, with few tiles, each weight serves few of them. F(6,3) is left to those who ask.
    """
    prices = _CACHED_WINOGRAD_COSTS if target.instruction_cache else _WINOGRAD_COSTS[target.rules]
    transform, product, weight = prices
    pairs = shape.input_channels * shape.output_channels
    taps = 9 * remaining_work(op)  # Fewer after upsampling, where the direct kernel goes by phases.
    pixels = shape.batch * shape.height * shape.width
    # Phases have two taps a side, and share hardly more loads than a plain product.
    costs: dict[int | None, float] = {None: 0.9 * pixels * taps * pairs * product ** (taps < 9)}
    # Winograd needs the upsampled image in memory, which costs a store and a load per element.
    spreading = 2 * transform * pixels * shape.input_channels if taps < 9 else 0
    for m in (2, 4):
        tiles = shape.batch * ceil_div(shape.height, m) * ceil_div(shape.width, m)
        transforms = tiles * transform * (shape.input_channels + shape.output_channels)
        costs[m] = (m + 2) ** 2 * (pairs * (tiles * product + weight) + transforms) + spreading
    return min(costs, key=costs.__getitem__)


def estimate(dispatch: Dispatch, schedule: Schedule, target: Target) -> float:
    """A time in arbitrary units, to compare a dispatch's legal schedules."""
    if has_gpu_rules(target):
        return gpu_cost.cycles(demand(dispatch, schedule, target), target)
    counts = cost.count(footprint_of(dispatch), cost.cuts(schedule), schedule, target)
    return float(cost.run_time(counts, target))


def has_gpu_rules(target: Target) -> bool:
    """The rules for software drivers need a subgroup size; those for GPUs serve any target."""
    return target.rules == "gpu" or target.subgroup_size is None


def _schedules(dispatch: Dispatch, target: Target, per_layout: int) -> Iterator[Schedule]:
    def ranked(tiles: Iterable[Variants]) -> list[Schedule]:
        """Each tile is judged by its first variant, and only the best tiles have theirs priced."""
        price = functools.cache(lambda schedule: estimate(dispatch, schedule, target))
        firsts = [(first, rest) for rest in tiles if (first := next(rest, None))]
        firsts.sort(key=lambda pair: price(pair[0]))
        others = [it for _, rest in firsts[: max(_TILES_PRICED, per_layout)] for it in rest]
        return sorted(dict.fromkeys([*(first for first, _ in firsts), *others]), key=price)

    if sides := sides_of(dispatch):
        yield from ranked(matrix_rules.tiles(dispatch, sides, target))
    if not has_gpu_rules(target):
        yield from cpu_rules.schedules(dispatch, target, per_layout)
    elif dispatch.reductions is not None:
        yield from ranked(gpu_rules.tiles(dispatch, sides, target))
