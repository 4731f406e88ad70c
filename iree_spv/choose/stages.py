"""Schedules for a dispatch of several passes: the root's by rule, and the others' from the root's.

| The dispatch                           | The root's schedule                                   |
|----------------------------------------|-------------------------------------------------------|
| Sums of products in turn               | That of a single product: see `sweeps`                |
| Statistics of a row, and a map over it | Along memory, and in parts if long: see `rows`        |
| A chain of small products              | One workgroup for each point of the shared loops      |
| A large reduction before such a chain  | Likewise; the chain then follows the sum of the parts |
| Attention                              | The largest block of queries and keys that fits       |
"""

from __future__ import annotations

import math
from collections.abc import Iterator
from dataclasses import replace

from iree_spv.choose import within
from iree_spv.choose.rows import FITS_A_WORKGROUP, along_rows
from iree_spv.choose.rules import has_gpu_rules, rule_schedules
from iree_spv.choose.sweeps import rules_with_sweeps, sweep_schedule
from iree_spv.errors import ConfigError
from iree_spv.flow.attention import is_attention
from iree_spv.flow.dispatch import Dispatch
from iree_spv.flow.footprint import can_pack
from iree_spv.index import ceil_div
from iree_spv.schedule.model import Axis, Factor, Role, Schedule
from iree_spv.schedule.nest import distribute
from iree_spv.schedule.tiling import Tiling
from iree_spv.schedule.verify import verify
from iree_spv.target import Target

_MATRIX_SUBGROUPS = 4  # Each has a fragment of the queries.
# Queries by keys. Each block of keys is staged for all of the queries, and costs several barriers.
_BLOCKS = ((64, 64), (64, 32), (32, 64), (32, 32), (32, 16), (16, 64), (16, 32), (16, 16), (8, 16))
_SPREAD = (Role.SUBGROUP, Role.INVOCATION)


def rules_with_stages(dispatch: Dispatch, target: Target) -> Iterator[Schedule]:
    """Schedules of the root that suit the other passes, the best first."""
    dispatch = dispatch.typical
    if is_attention(dispatch):
        yield from _attention(dispatch, target)
    elif len(dispatch.regions) > 1:
        points = math.prod(x.extent for x in dispatch.loops if x not in dispatch.shared_loops)
        if dispatch.product or points <= FITS_A_WORKGROUP or dispatch.suffix.endswith("combine"):
            tiles: within.Tiles = {(loop.name,): 1 for loop in dispatch.shared_loops}
            yield within.spread(dispatch, tiles, within.largest_workgroup(target), target)
        else:  # A second dispatch follows in any case, and may as well add up parts.
            yield along_rows(dispatch.regions[0], target, in_parts=True)
    elif dispatch.is_one_sum:
        yield from rules_with_sweeps(dispatch, target)
    elif not dispatch.accumulators:  # A map, after its rows were cut into parts.
        yield along_rows(dispatch, target, in_parts=True)
    elif has_gpu_rules(target) and all(it.reductions is not None for it in dispatch.passes):
        yield along_rows(dispatch, target)
    else:
        yield from rule_schedules(dispatch, target)


def pass_schedules(dispatch: Dispatch, schedule: Schedule, target: Target) -> list[Schedule]:
    """A schedule for each pass, where the root has `schedule`; a ConfigError if there is none."""
    if len(dispatch.passes) == 1:
        return [schedule]
    if dispatch.is_one_sum:
        numbers = range(len(dispatch.earlier))
        return [*(sweep_schedule(dispatch.typical, k, schedule, target) for k in numbers), schedule]
    nest, found = distribute(dispatch, schedule, target), []
    shared = {loop.name for loop in dispatch.shared_loops}
    tiles = {loops: tile for loops, tile in nest.tiles.items() if loops[0] in shared}
    for region in dispatch.regions:
        lead, own = region, schedule
        if not region.has_root_of(dispatch):
            lead = region.passes[0]
            fixed = tiles | {(name,): 1 for name in dispatch.block_loops if name in lead.extents}
            own = within.for_region(lead.typical, fixed, nest.workgroup_size, target, schedule)
        for view in region.passes:
            found.append(own if view.has_root_of(lead) else _following(view, lead, own, region))
            verify(view, found[-1], target)
    return found


def _following(view: Dispatch, lead: Dispatch, schedule: Schedule, region: Dispatch) -> Schedule:
    """The lead's schedule for another pass of its region, whose own loops match the lead's.

    Each invocation keeps its place along all axes, and so has the totals that it needs.
    """
    shared = {loop.name for loop in region.shared_loops}
    old, new = ([x for x in it.loops if x.name not in shared] for it in (lead, view))
    if len(old) != len(new) or schedule.has(Role.FRAGMENT):
        raise ConfigError("the other stages cannot be tiled alike")
    names = {a.name: b for a, b in zip(old, new, strict=True)}
    named = {name for axis in schedule.axes for name in axis.loops}
    axes = []
    for axis in (*(Axis((name,)) for name in names if name not in named), *schedule.axes):
        own = [names[name] for name in axis.loops if name in names]
        if own and len(own) < len(axis.loops):
            raise ConfigError(f"{axis.name} fuses loops that all stages have with others")
        if own and not own[0].is_reduction:  # A map, which the workgroup does alone.
            factors = [it for it in axis.factors if it.role is not Role.WORKGROUP]
            factors.sort(key=lambda factor: factor.role is not Role.SERIAL)
            axis = replace(axis, factors=(Factor(Role.WORKGROUP, 1), *factors))
        elif own and not lead.accumulators:  # The few parts that a map's workgroups each combine.
            axis = Axis(axis.loops, tuple(it for it in axis.factors if it.role in _SPREAD))
        axes.append(replace(axis, loops=tuple(x.name for x in own)) if own else axis)
    pack = [k for k in schedule.pack if k < len(view.operands) and can_pack(view, k)]
    return Schedule(tuple(axes), tuple(pack), chain=schedule.chain)


def _attention(dispatch: Dispatch, target: Target) -> Iterator[Schedule]:
    """Blocks from the largest down, but for those that would leave cores or half a block idle."""
    values = [it.loops for it in dispatch.operands if not dispatch.reads_local(it.value)]
    queries = [x for x in dispatch.shared_loops if not any(x.name in loops for loops in values)]
    query = max(queries, key=lambda loop: loop.extent, default=None)
    count, size = query.extent if query else 1, within.largest_workgroup(target)
    if within.square_matrix(dispatch, target):
        size = min(size, _MATRIX_SUBGROUPS * target.lanes)
    heads = math.prod(loop.extent for loop in dispatch.shared_loops) // count
    for rows, keys in _BLOCKS:
        is_tall = rows > 16 and (rows // 2 >= count or heads * ceil_div(count, rows) < target.cores)
        if not (is_tall or (keys > 16 and keys // 2 >= dispatch.reduction_size)):
            tiles: within.Tiles = {
                (x.name,): rows if x is query else 1 for x in dispatch.shared_loops
            }
            schedule = within.product(dispatch, tiles, size, target, True, keys)
            if Tiling(dispatch, schedule, target).results <= target.register_budget // 2:
                yield schedule
