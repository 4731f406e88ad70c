"""Rules for GPUs. Each family proposes block shapes, and `gpu_cost` chooses among all of them.

No threshold on a footprint picks the family, so a layer's speed does not jump where one would lie.
"""

from __future__ import annotations

import math
from collections.abc import Iterator, Sequence
from dataclasses import replace

import numpy as np

from iree_spv.choose.choices import Choices, blocks, columns, every
from iree_spv.choose.sides import Loops, Sides, packable
from iree_spv.flow.dispatch import Dispatch
from iree_spv.flow.footprint import AccessPattern, Footprint, footprint_of
from iree_spv.index import ceil_div
from iree_spv.kernel.ir import VECTOR_BYTES
from iree_spv.schedule.model import Axis, Factor, Role, Schedule, axis
from iree_spv.schedule.resources import load_registers
from iree_spv.schedule.tiling import Number
from iree_spv.target import Target

_WORKGROUP = 256
_MAX_SUMS = 64  # Per invocation.
_MAX_UNROLLED = 2400  # Steps times sums: bounds the code, and the time to compile it.
_MIN_RUN = 16  # Adjacent elements that a subgroup stores at once.
_MIN_REUSE = 32  # Multiply-adds per element that a block loads.
_WORDS_PER_TAP = 16  # About what a small tile loads for one tap.
_LONG = 64  # A loop this long wastes little on an overhang.
_SHORT = 8  # A loop this short may be unrolled whole.


def schedules(dispatch: Dispatch, sides: Sides | None, target: Target) -> Iterator[Schedule]:
    """Tables of schedules, one for each family and its options."""
    footprint, has_dot = footprint_of(dispatch), _has_dot(dispatch, target)
    if footprint.pinned or not footprint.reductions:
        yield _stream(footprint, target)
        return
    if sides and not _gains_by_staging(target):
        # Narrow channels are widened in registers, so half a vector may leave room for more sums.
        for widest in sorted({4, _widest(footprint.operands)}):
            steps = _channel_steps(footprint, sides.channels, widest, has_dot, (1, 2, 4, 8))
            yield _unstaged_product(sides, steps, target)
    elif sides:
        across = _block_sides(footprint, sides.columns)
        tile = _blocks(footprint, _block_sides(footprint, sides.rows) * across, target)
        yield from _staged_product(sides, sides.in_result_order(tile), has_dot, target)
        if sides.sliding and len(sides.channels) == 1:
            yield from _halo_product(sides, across, target)
    yield from _register_tiles(footprint, has_dot, target)
    yield from _spread_reductions(footprint, target)


def _gains_by_staging(target: Target) -> bool:
    return not target.has_quirk("cached_shared_memory")


def _has_dot(dispatch: Dispatch, target: Target) -> bool:
    stored = dispatch.product.stored if dispatch.product else None
    return bool(stored and stored.itemsize == 1 and "integer_dot_product" in target.features)


def _is_whole(choices: Choices, target: Target) -> Number:
    """Whether the invocations make a workgroup of whole subgroups."""
    size = choices.size(Role.INVOCATION)
    most = min(_WORKGROUP, target.max_invocations)
    return (size % target.lanes == 0) & (size >= 64) & (size <= most)


def _staged_product(sides: Sides, tile: Choices, has_dot: bool, target: Target) -> list[Schedule]:
    """Each invocation holds up to 8x8 outputs, as vectors with its neighbours' in between.

    Where they cannot fill the device, teams of invocations or workgroups share the reduction.
    """
    loops = sides.footprint.reductions
    sizes = (1, 2, 4, 8)
    depths = [blocks(sides.footprint.extent(loops), n, (1,), (16, 8, 32))[1] for n in sizes]
    teams, deep = np.repeat(sizes, list(map(len, depths))), np.concatenate(depths)
    steps = {"register": deep // 2, "vector": 4} if has_dot else {"register": deep}
    both = Choices.of(loops, invocation=teams, **steps) * tile
    is_alone = both.axes[0].size(Role.INVOCATION) == 1
    both = both[_is_whole(both, target) & (is_alone | (sides.most_parts(both.axes, 2, target) > 1))]
    return _staged(sides, sides.with_parts(both, loops, target), Schedule(stage=sides.operands))


def _unstaged_product(sides: Sides, steps: Choices, target: Target) -> Schedule:
    """Each invocation holds up to 4x8 outputs, with whole windows of a pool, and loads for itself.

    The taps are loops around the channels, so a row's address and guard serve all its channels.
    """
    footprint = sides.footprint

    def side(loops: Loops, unrolls: Sequence[int]) -> Choices:
        lanes, held = blocks(footprint.extent(loops), 1, (1, 2, 4, 8, 16, 32, 64), unrolls)
        vector = np.gcd(held, 4)
        return Choices.of(loops, register=held // vector, invocation=lanes, vector=vector)

    pooled = {name: footprint.pooled[name] for name in sides.rows if name in footprint.pooled}
    rows = every(side((name,), (size, 2 * size)) for name, size in pooled.items())
    tile = (rows if pooled else side(sides.rows, (1, 2, 4, 8))) * side(sides.columns, (1, 2, 4, 8))
    tile = sides.in_result_order(tile[_sums(tile) <= _MAX_SUMS // 2])
    tile *= every(Choices.of(name, serial=footprint.extents[name]) for name in sides.taps)
    tile *= steps
    tile = tile[_is_whole(tile, target) & (tile.size(Role.INVOCATION) <= _WORKGROUP // 2)]
    choices = sides.with_parts(tile, sides.channels, target)
    return choices.schedule(Schedule(pack=packable(footprint, choices.axes)))


def _blocks(footprint: Footprint, pairs: Choices, target: Target) -> Choices:
    """Small blocks are bound by memory, so they serve only where large ones cannot fill the GPU."""
    extents = [(footprint.extent(it.loops), it.tile) for it in pairs.axes]
    used = math.prod(extent / ceil_div(extent, tile) for extent, tile in extents)
    is_large = used > _MIN_REUSE * sum(it.tile for it in pairs.axes)
    is_filling = footprint.extent(footprint.parallel) / used >= 2 * target.cores
    return pairs[is_large] if np.any(is_large & is_filling & _is_whole(pairs, target)) else pairs


def _block_sides(footprint: Footprint, loops: Loops) -> Choices:
    """Along the result's fastest axis, stores fill whole sectors: aligned vectors, in runs."""
    write, extent = footprint.writes[0].offset, footprint.extent(loops)
    adjacent = [
        n for k, n in enumerate(loops) if write.stride(n) == footprint.extent(loops[k + 1 :])
    ]
    is_fastest = footprint.parallel[-1] in loops
    width = math.gcd(footprint.extent(adjacent), 4) if is_fastest else 4
    lanes, unrolls = blocks(extent, width, (1, 2, 4, 8, 12, 16, 32, 64), (4 // width, 8 // width))
    found = Choices.of(loops, register=unrolls, invocation=lanes, vector=width)
    return found[(lanes * width >= min(_MIN_RUN, extent // 2) * is_fastest) | (lanes == 1)]


def _halo_product(sides: Sides, across: Choices, target: Target) -> list[Schedule]:
    """Stage the box under the tile, a few channels at a time.

    An invocation's outputs lie along a row of the image, so that they share their windows.
    """
    footprint, (image, weights) = sides.footprint, sides.operands

    def side(name: str, unrolls: Sequence[int]) -> Choices:
        lanes, unrolled = blocks(footprint.extents[name], 1, (1, 2, 4, 8, 16, 32), unrolls)
        return Choices.of(name, invocation=lanes, register=unrolled)

    *heights, width = sides.sliding
    tile = every(side(name, (footprint.pooled.get(name, 1),)) for name in heights)
    tile *= side(width, (4, 7, 8))
    # Weights that are read one by one would fill the registers, as drivers hoist the loads.
    tile *= across[(across.size(Role.VECTOR) == 4) | (across.size(Role.INVOCATION) == 1)]
    tile = sides.in_result_order(tile[_is_whole(tile, target) & (_sums(tile) <= _MAX_SUMS)])
    channels = footprint.extent(sides.channels)
    step = {"vector": 4} if channels >= 4 else {"register": channels}
    tile *= Choices.of(sides.channels, serial=blocks(channels, 4, (1,), (2, 1, 3, 4))[1], **step)
    tile = _with_window(footprint, tile, sides.taps, _MAX_UNROLLED, target)
    choices = sides.with_parts(tile, sides.channels, target)
    return _staged(sides, choices, Schedule(stage=(weights,), halo=(image,)))


def _staged(sides: Sides, choices: Choices, options: Schedule) -> list[Schedule]:
    """Prefetching hides a load's latency, but takes registers."""
    plain = choices.schedule(replace(options, pack=packable(sides.footprint, choices.axes)))
    return [plain, replace(plain, prefetch=True)]


def _sums(tile: Choices) -> Number:
    return tile.size(Role.REGISTER, Role.VECTOR)


def _with_window(
    footprint: Footprint, tile: Choices, taps: Loops, most: int, target: Target
) -> Choices:
    """With the innermost taps unrolled, up to `most` points in all, and loops over the others.

    Less unrolling is offered where a window's operands might not fit in the registers.
    """
    steps = np.array([footprint.extent(taps[first:]) for first in range(len(taps) + 1)])
    is_small = steps * _WORDS_PER_TAP * load_registers(target) <= target.register_budget
    fits = steps <= np.maximum(most // np.broadcast_to(_sums(tile), tile.count), 1)[:, None]
    is_enough = fits & is_small
    rows, first = np.nonzero(fits & (is_enough.cumsum(axis=1) == is_enough))
    window = []
    for number, name in enumerate(taps):
        unrolled = np.where(number >= first, footprint.extents[name], 1)
        window.append(
            Choices.of(name, serial=footprint.extents[name] // unrolled, register=unrolled)
        )
    return tile[rows].beside(*window)


def _register_tiles(footprint: Footprint, has_dot: bool, target: Target) -> Iterator[Schedule]:
    """No staging: the caches serve what neighbours share. For depthwise layers, pools, and
    products with a short side. Each invocation moves whole vectors along the result's last axis."""
    runs = footprint.runs(footprint.parallel)[-3:]
    if not runs:
        return
    tile = Choices()
    for run in runs[:-1]:
        is_shared = any(
            o.loops.isdisjoint(run) or any(w.output in run for w in o.windows)
            for o in footprint.operands
        )
        unrolls = [n for n in (1, 2, 4) if n == 1 or (is_shared and n < footprint.extent(run))]
        unrolls += [footprint.extent(run)] * (is_shared and footprint.extent(run) <= _SHORT)
        tile *= Choices.of(run, register=unrolls)
    extent = footprint.extent(runs[-1])
    vector = math.gcd(extent, _widest(footprint.writes + footprint.operands))
    counts = {1, min(2, extent // vector), extent // vector if extent <= _SHORT else 1}
    tile *= Choices.of(runs[-1], register=sorted(counts), vector=vector)
    tile = tile[_sums(tile) * footprint.accumulators <= _MAX_SUMS]
    taps = tuple(
        name for name in footprint.reductions if name in {w.tap for w in footprint.windows}
    )
    channels = tuple(name for name in footprint.reductions if name not in taps)
    depth = _channel_steps(footprint, channels, _widest(footprint.operands), has_dot, (1, 8))
    tile = _with_window(footprint, tile, taps, _MAX_UNROLLED // 2 // np.min(_sums(depth)), target)
    choices = _with_lanes(footprint, tile * depth, len(runs), target)
    yield (schedule := choices.schedule(Schedule(pack=packable(footprint, choices.axes))))
    if _gains_by_staging(target) and taps and not channels and all(len(run) == 1 for run in runs):
        image = next(k for k, operand in enumerate(footprint.operands) if operand.windows)
        yield replace(schedule, halo=(image,))


def _channel_steps(
    footprint: Footprint, channels: Loops, widest: int, has_dot: bool, teams: Sequence[int]
) -> Choices:
    """A vector of channels at a time, or a few odd ones all at once. A team may share many.

    Many odd ones cannot be vectors, so a trip may take as many scalars instead.
    """
    if not channels:
        return Choices()
    extent = footprint.extent(channels)
    vector = max(math.gcd(extent, widest), 4 if has_dot else 1)
    unrolls = [extent if vector == 1 and extent <= _SHORT else 1]
    if vector < 4 and extent >= _LONG:
        teams, unrolls = (*teams, 32), [1, 4 // vector, 8 // vector]
    shared, unrolled = columns([n for n in teams if n == 1 or n * vector <= extent], unrolls)
    return Choices.of(channels, register=unrolled, invocation=shared, vector=vector)


def _with_lanes(footprint: Footprint, tile: Choices, parallel: int, target: Target) -> Choices:
    """Deal invocations out around an invocation's tile, to the `parallel` axes from the last."""
    size = min(max(_WORKGROUP // 2, target.lanes), target.max_invocations)
    rows, *limits = columns(range(tile.count), (8, 2, size), (4, size))
    axes = list((tile := tile[rows]).axes)
    left = np.maximum(size // tile.size(Role.INVOCATION), 1)
    for number, most in zip(reversed(range(parallel)), (*limits, size), strict=False):
        own = axes[number]
        count = _power_of_two(ceil_div(footprint.extent(own.loops), own.tile))
        lanes = Factor(Role.INVOCATION, np.minimum(np.minimum(left, most), count))
        left = left // lanes.size
        place = int(number == parallel - 1)  # There they lie between vectors, side by side.
        axes[number] = Axis(own.loops, (*own.factors[:place], lanes, *own.factors[place:]))
    return Choices(tuple(axes), tile.count)


def _widest(accesses: Sequence[AccessPattern]) -> int:
    """The elements in a vector of the narrowest type that is moved."""
    return max(VECTOR_BYTES // min((it.itemsize for it in accesses if it.loads), default=4), 4)


def _spread_reductions(footprint: Footprint, target: Target) -> Iterator[Schedule]:
    """Invocations, and then workgroups, share a reduction that is long for its few results."""
    parallel, loops = footprint.parallel, footprint.reductions
    outputs, steps = footprint.extent(parallel), footprint.extent(loops)
    size = min(_WORKGROUP, target.max_invocations)
    largest = max(footprint.operands, key=lambda it: footprint.extent(it.loops), default=None)
    is_along = bool(largest and (largest.can_pack or largest.offset.stride(loops[-1]) == 1))
    vector = math.gcd(footprint.extents[loops[-1]], _widest(footprint.operands)) if is_along else 1
    beside = 1 if is_along or not parallel else math.gcd(footprint.extents[parallel[-1]], 4)
    teams = [n for n in (2, 8, 32, 64, 256) if n <= size and 2 * n <= steps]
    spread, is_split = columns(teams, (0, 1))
    rows = np.minimum(size // spread, _power_of_two(ceil_div(outputs, beside)))
    trips = ceil_div(steps, spread * vector)
    wanted = np.minimum(2 * target.cores // ceil_div(outputs, rows * beside), trips // 4)
    parts = np.maximum(wanted * is_split, 1)
    in_flight = np.clip(target.register_budget // (2 * vector), 1, 8 if vector > 1 else 16)
    outer = {"workgroup": parts, "register": np.minimum(ceil_div(trips, parts), in_flight)}

    def table(across: Choices, along: Choices, kept: Number) -> Schedule:
        across = across if parallel else Choices(count=along.count)
        both = across.beside(along) if is_along else along.beside(across)
        return both[kept].schedule(Schedule(pack=packable(footprint, both.axes)))

    lanes, can_shuffle = (
        target.lanes,
        target.subgroup_size and "subgroup_shuffle" in target.features,
    )
    is_shuffled = (spread % lanes == 0) & bool(can_shuffle and is_along)
    along = Choices.of(loops, **outer, subgroup=spread // lanes, invocation=lanes, vector=vector)
    yield table(Choices.of(parallel, subgroup=rows), along, is_shuffled)
    along = Choices.of(loops, **outer, invocation=spread, vector=vector)
    yield table(Choices.of(parallel, invocation=rows, vector=beside), along, ~is_shuffled)


def _stream(footprint: Footprint, target: Target) -> Schedule:
    """Invocations go along the result, a vector each; pinned loops are unrolled."""
    pinned = [
        axis(n, register=footprint.extents[n]) for n in footprint.parallel if n in footprint.pinned
    ]
    loops = tuple(name for name in footprint.parallel if name not in footprint.pinned)
    unrolled = [axis(n, register=footprint.extents[n]) for n in footprint.reductions]
    widest = _widest(footprint.writes)
    vector = math.gcd(footprint.extents[loops[-1]], widest) if loops and not footprint.pinned else 1
    size = min(_WORKGROUP, target.max_invocations) // 2
    lanes = min(size, _power_of_two(ceil_div(footprint.extent(loops), vector)))
    along = [axis(loops, invocation=lanes, vector=vector)] if loops else []
    axes = (*pinned, *along, *unrolled)
    return Schedule(axes, packable(footprint, axes))


def _power_of_two(number: Number) -> Number:
    """The least that is not below the number."""
    return np.int64(1) << np.frexp(np.maximum(number - 1, 0))[1]
