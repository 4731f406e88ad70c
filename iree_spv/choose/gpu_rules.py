"""Rules for GPUs. Each family proposes block shapes, and `gpu_cost` chooses among all of them.

No threshold on a footprint picks the family, so a layer's speed does not jump where one would lie.
"""

from __future__ import annotations

import itertools
import math
from collections.abc import Iterator, Sequence
from dataclasses import replace

from iree_spv.choose.gpu_demand import load_registers
from iree_spv.choose.sides import Loops, Sides, Variants, blocks, packable
from iree_spv.flow.dispatch import Dispatch
from iree_spv.flow.footprint import AccessPattern, Footprint, footprint_of
from iree_spv.index import ceil_div
from iree_spv.kernel.ir import VECTOR_BYTES
from iree_spv.schedule.model import Axis, Factor, Role, Schedule, axis
from iree_spv.target import Target

_WORKGROUP = 256
_MAX_SUMS = 64  # Per invocation.
_MAX_UNROLLED = 2400  # Steps times sums: bounds the code, and the time to compile it.
_MIN_RUN = 16  # Adjacent elements that a subgroup stores at once.
_MIN_REUSE = 32  # Multiply-adds per element that a block loads.
_WORDS_PER_TAP = 16  # About what a small tile loads for one tap.
_SHORT = 8  # A loop this short may be unrolled whole.


def tiles(dispatch: Dispatch, sides: Sides | None, target: Target) -> Iterator[Variants]:
    footprint = footprint_of(dispatch)
    if footprint.pinned or not footprint.reductions:
        yield iter([_stream(footprint, target)])
        return
    if sides:
        columns = _block_sides(footprint, sides.columns)
        for pair in _blocks(footprint, _block_sides(footprint, sides.rows), columns, target):
            yield _staged_product(
                sides, sides.in_result_order(pair), _has_dot(dispatch, target), target
            )
        quad = min(footprint.extent(sides.channels), 4)
        for tile in _halo_tiles(sides, columns, target):
            for taps in _windows(
                footprint, sides.taps, _MAX_UNROLLED // _sums(tile) // quad, target
            ):
                yield _halo_product(sides, tile, taps, target)
    yield from _register_tiles(footprint, _has_dot(dispatch, target), target)
    yield from (iter([schedule]) for schedule in _spread_reductions(footprint, target))


def _has_dot(dispatch: Dispatch, target: Target) -> bool:
    stored = dispatch.product.stored if dispatch.product else None
    return bool(stored and stored.itemsize == 1 and "integer_dot_product" in target.features)


def _is_whole(axes: Sequence[Axis], target: Target) -> bool:
    """Whether the invocations make a workgroup of whole subgroups."""
    size = math.prod(it.size(Role.INVOCATION) for it in axes)
    return size % target.lanes == 0 and 64 <= size <= min(_WORKGROUP, target.max_invocations)


def _staged_product(sides: Sides, tile: Sequence[Axis], has_dot: bool, target: Target) -> Variants:
    """Each invocation holds up to 8x8 outputs, as vectors with its neighbours' in between.

    Where they cannot fill the device, teams of invocations or workgroups share the reduction.
    """
    footprint, splits = sides.footprint, sides.parts(tile, target)
    for team in (8, 4, 2, 1) if len(splits) > 1 else (1,):
        if _is_whole([*tile, axis(footprint.reductions, invocation=team)], target):
            for (_, deep), parts in itertools.product(
                blocks(footprint.extent(footprint.reductions), team, (1,), (16, 8, 32)), splits
            ):
                steps = {"register": deep // 2, "vector": 4} if has_dot else {"register": deep}
                depth = axis(footprint.reductions, workgroup=parts, invocation=team, **steps)
                axes = (depth, *tile) if team > 1 else (*tile, depth)
                yield from _staged(Schedule(axes, packable(footprint, axes), stage=sides.operands))


def _blocks(
    footprint: Footprint, rows: Sequence[Axis], columns: Sequence[Axis], target: Target
) -> list[tuple[Axis, Axis]]:
    """Small blocks are bound by memory, so they serve only where large ones cannot fill the GPU."""

    def used(side: Axis) -> float:
        return footprint.extent(side.loops) / ceil_div(footprint.extent(side.loops), side.tile)

    pairs = list(itertools.product(rows, columns))
    large = [(a, b) for a, b in pairs if used(a) * used(b) > _MIN_REUSE * (a.tile + b.tile)]
    counts = [
        footprint.extent(footprint.parallel) / (used(a) * used(b))
        for a, b in large
        if _is_whole((a, b), target)
    ]
    return large if max(counts, default=0) >= 2 * target.cores else pairs


def _block_sides(footprint: Footprint, loops: Loops) -> list[Axis]:
    """Along the result's fastest axis, stores fill whole sectors: aligned vectors, in runs."""
    write = footprint.writes[0].offset
    adjacent = [
        n for k, n in enumerate(loops) if write.stride(n) == footprint.extent(loops[k + 1 :])
    ]
    width = math.gcd(footprint.extent(adjacent), 4) if footprint.parallel[-1] in loops else 4
    unrolls = (4 // width, 8 // width)
    least = min(_MIN_RUN, footprint.extent(loops) // 2) if footprint.parallel[-1] in loops else 0
    return [
        axis(loops, register=unroll, invocation=lanes, vector=width)
        for lanes, unroll in blocks(
            footprint.extent(loops), width, (1, 2, 4, 8, 12, 16, 32, 64), unrolls
        )
        if lanes * width >= least or lanes == 1
    ]


def _halo_tiles(sides: Sides, columns: Sequence[Axis], target: Target) -> Iterator[list[Axis]]:
    """An invocation's outputs lie along a row of the image, so that they share their windows."""
    if not sides.sliding or len(sides.channels) != 1:
        return

    def choices(name: str, unrolls: Sequence[int]) -> list[Axis]:
        found = blocks(sides.footprint.extents[name], 1, (1, 2, 4, 8, 16, 32), unrolls)
        return [axis(name, invocation=count, register=unroll) for count, unroll in found]

    *heights, width = sides.sliding
    down = [choices(name, [sides.footprint.pooled.get(name, 1)]) for name in heights]
    # Weights that are read one by one would fill the registers, as drivers hoist the loads.
    columns = [it for it in columns if it.size(Role.VECTOR) == 4 or not it.has(Role.INVOCATION)]
    for tile in itertools.product(*down, choices(width, (4, 7, 8)), columns):
        if _is_whole(tile, target) and _sums(tile) <= _MAX_SUMS:
            yield sides.in_result_order(tile)


def _halo_product(
    sides: Sides, tile: Sequence[Axis], taps: Sequence[Axis], target: Target
) -> Variants:
    """Stage the box under the tile, a few channels at a time."""
    footprint, (image, weights) = sides.footprint, sides.operands
    channels = footprint.extent(sides.channels)
    step = {"vector": 4} if channels >= 4 else {"register": channels}
    for _, trips in blocks(channels, 4, (1,), (2, 1, 3, 4)):
        for parts in sides.parts(tile, target):
            axes = (
                *tile,
                axis(sides.channels, workgroup=parts, serial=trips, **step),
                *taps,
            )
            yield from _staged(
                Schedule(axes, packable(footprint, axes), stage=(weights,), halo=(image,))
            )


def _staged(schedule: Schedule) -> Variants:
    """Prefetching hides a load's latency, but takes registers."""
    yield from (schedule, replace(schedule, prefetch=True))


def _sums(tile: Sequence[Axis]) -> int:
    return math.prod(it.size(Role.REGISTER, Role.VECTOR) for it in tile)


def _windows(footprint: Footprint, taps: Loops, most: int, target: Target) -> list[list[Axis]]:
    """Ways to unroll the innermost taps, up to `most` steps, and to loop over the others.

    Less unrolling is offered where a window's operands might not fit in the registers.
    """
    found = []
    for first in range(len(taps) + 1):
        if (steps := footprint.extent(taps[first:])) <= max(most, 1):
            roles = ["serial"] * first + ["register"] * (len(taps) - first)
            pairs = zip(taps, roles, strict=True)
            found.append([axis(name, **{role: footprint.extents[name]}) for name, role in pairs])
            if steps * _WORDS_PER_TAP * load_registers(target) <= target.register_budget:
                break
    return found


def _register_tiles(footprint: Footprint, has_dot: bool, target: Target) -> Iterator[Variants]:
    """No staging: the caches serve what neighbours share. For depthwise layers, pools, and
    products with a short side. Each invocation moves whole vectors along the result's last axis."""
    runs = footprint.runs(footprint.parallel)[-3:]
    if not runs:
        return
    choices = []
    for run in runs[:-1]:
        is_shared = any(
            o.loops.isdisjoint(run) or any(w.output in run for w in o.windows)
            for o in footprint.operands
        )
        unrolls = [n for n in (1, 2, 4) if n == 1 or (is_shared and n < footprint.extent(run))]
        unrolls += [footprint.extent(run)] * (is_shared and footprint.extent(run) <= _SHORT)
        choices.append([axis(run, register=n) for n in unrolls])
    extent = footprint.extent(runs[-1])
    vector = math.gcd(extent, _widest(footprint.writes + footprint.operands))
    counts = {1, min(2, extent // vector), extent // vector if extent <= _SHORT else 1}
    choices.append([axis(runs[-1], register=n, vector=vector) for n in sorted(counts)])
    taps = tuple(
        name for name in footprint.reductions if name in {w.tap for w in footprint.windows}
    )
    depth = _channel_steps(
        footprint, tuple(n for n in footprint.reductions if n not in taps), has_dot
    )
    for tile in itertools.product(*choices):
        if _sums(tile) * footprint.accumulators <= _MAX_SUMS:
            most = _MAX_UNROLLED // 2 // _sums([*tile, depth])
            for window in _windows(footprint, taps, most, target):
                yield _register_tile(footprint, tile, window, depth, target)


def _channel_steps(footprint: Footprint, channels: Loops, has_dot: bool) -> Axis:
    """A vector of channels at a time, or a few odd ones all at once."""
    extent = footprint.extent(channels)
    vector = math.gcd(extent, _widest(footprint.operands))
    vector = max(vector, 4) if has_dot and channels else vector
    return axis(channels, register=extent if vector == 1 and extent <= _SHORT else 1, vector=vector)


def _register_tile(
    footprint: Footprint, tile: Sequence[Axis], window: Sequence[Axis], depth: Axis, target: Target
) -> Variants:
    """Deal invocations out around an invocation's tile, and along many channels too."""
    channels, vector = depth.loops, depth.size(Role.VECTOR)
    unrolled = {"register": depth.size(Role.REGISTER), "vector": vector}
    counts = [ceil_div(footprint.extent(it.loops), it.tile) for it in tile]
    for team in (1, 8) if footprint.extent(channels) >= 8 * vector else (1,):
        size = min(max(_WORKGROUP // 2, target.lanes), target.max_invocations) // team
        for lanes in _lane_counts(counts, max(size, 1)):
            outer = [
                axis(it.loops, invocation=n, register=it.tile)
                for it, n in zip(tile[:-1], lanes, strict=False)
            ]
            last = axis(
                tile[-1].loops,
                register=tile[-1].size(Role.REGISTER),
                invocation=lanes[-1],
                vector=tile[-1].size(Role.VECTOR),
            )
            axes = (
                *outer,
                last,
                *window,
                *([axis(channels, invocation=team, **unrolled)] if channels else []),
            )
            yield (schedule := Schedule(axes, packable(footprint, axes)))
            if window and not channels and all(len(it.loops) == 1 for it in axes):
                yield replace(
                    schedule, halo=(next(k for k, o in enumerate(footprint.operands) if o.windows),)
                )


def _widest(accesses: Sequence[AccessPattern]) -> int:
    """The elements in a vector of the narrowest type that is moved."""
    return max(VECTOR_BYTES // min((it.itemsize for it in accesses if it.loads), default=4), 4)


def _lane_counts(tiles: Sequence[int], size: int) -> list[tuple[int, ...]]:
    """Ways to deal `size` invocations to axes with so many tiles each, the last axis first."""
    found = []
    for first, second in itertools.product((8, 2, size), (4, size)):
        lanes, left = [], size
        for count, most in zip(reversed(tiles), (first, second, size, size), strict=False):
            lanes.append(min(left, most, _power_of_two(count)))
            left //= lanes[-1]
        found.append(tuple(reversed(lanes)))
    return list(dict.fromkeys(found))


def _spread_reductions(footprint: Footprint, target: Target) -> Iterator[Schedule]:
    """Invocations, and then workgroups, share a reduction that is long for its few results."""
    outputs, steps = footprint.extent(footprint.parallel), footprint.extent(footprint.reductions)
    lanes = target.subgroup_size if "subgroup_shuffle" in target.features else None
    size = min(_WORKGROUP, target.max_invocations)
    widest = _widest(footprint.operands)
    largest = max(footprint.operands, key=lambda it: footprint.extent(it.loops), default=None)
    is_along = bool(
        largest and (largest.can_pack or largest.offset.stride(footprint.reductions[-1]) == 1)
    )
    for spread in (2, 8, 32, 64, 256):
        if spread > size or 2 * spread > steps:
            continue
        vector = math.gcd(footprint.extents[footprint.reductions[-1]], widest) if is_along else 1
        beside = (
            1
            if is_along or not footprint.parallel
            else math.gcd(footprint.extents[footprint.parallel[-1]], 4)
        )
        rows = min(size // spread, _power_of_two(ceil_div(outputs, beside)))
        workgroups = ceil_div(outputs, rows * beside)
        trips = ceil_div(steps, spread * vector)
        for parts in sorted({1, max(min(2 * target.cores // workgroups, trips // 4), 1)}):
            unrolled = {"register": min(ceil_div(trips, parts), 8), "vector": vector}
            if lanes and spread % lanes == 0 and is_along:
                along = axis(
                    footprint.reductions,
                    workgroup=parts,
                    register=unrolled["register"],
                    subgroup=spread // lanes,
                    invocation=lanes,
                    vector=vector,
                )
                across = Axis(footprint.parallel, (Factor(Role.SUBGROUP, rows),))
            else:
                along = axis(
                    footprint.reductions,
                    workgroup=parts,
                    register=unrolled["register"],
                    invocation=spread,
                    vector=vector,
                )
                across = axis(footprint.parallel, invocation=rows, vector=beside)
            axes = tuple(a for a in ((across, along) if is_along else (along, across)) if a.loops)
            yield Schedule(axes, packable(footprint, axes))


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


def _power_of_two(number: int) -> int:
    return 1 << max(number - 1, 0).bit_length()
