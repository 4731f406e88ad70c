"""Rules for GPUs: staged implicit GEMM, halo tiles, spread reductions and plain streaming.

Each family proposes a few block shapes, and the cost model orders them.
"""

from __future__ import annotations

import itertools
import math
from collections.abc import Iterator, Sequence

from iree_spv.dtypes import DType
from iree_spv.flow.dispatch import Dispatch
from iree_spv.flow.footprint import Footprint, footprint
from iree_spv.index import ceil_div
from iree_spv.schedule.model import Axis, Factor, Role, Schedule, axis
from iree_spv.target import Target

Loops = tuple[str, ...]

_WORKGROUP = 256
_BLOCKS_PER_CORE = 2
_MIN_SIDE = 8  # A product with a shorter side has too little reuse to repay staging.
_MIN_RUN = 16  # Adjacent elements that a subgroup stores at once.
_MIN_STEPS_PER_PART = 128
_INVOCATIONS_PER_CORE = 512  # Fewer outputs than this, and reductions are spread as well.


def families(dispatch: Dispatch, target: Target) -> Iterator[list[Schedule]]:
    """Groups of schedules; any of an earlier group is preferred to all of a later one."""
    shape = footprint(dispatch)
    if dispatch.reductions is None:
        return
    if sides := _sides(dispatch, shape):
        yield list(_matrix_products(dispatch, shape, target, *sides))
        yield list(_staged_products(dispatch, shape, target, *sides))
    if shape.windows and not shape.pinned:
        yield list(_halo_tiles(shape, target))
    yield list(_streams(dispatch, shape, target))


def _sides(dispatch: Dispatch, shape: Footprint) -> tuple[Loops, Loops, tuple[int, ...]] | None:
    """The loops that only the first factor has, those of the second, and the two operands."""
    operands = [k for k, operand in enumerate(shape.operands) if operand.loops]
    if not dispatch.product or len(operands) != 2 or not shape.reductions:
        return None
    if (first := dispatch.product.left.plain) and first.attr == operands[1]:
        operands.reverse()
    left, right = (shape.operands[k].loops for k in operands)
    rows, columns = (
        tuple(name for name in shape.parallel if name in own - other)
        for own, other in ((left, right), (right, left))
    )
    is_wide = min(shape.extent(rows), shape.extent(columns)) >= _MIN_SIDE
    return (rows, columns, tuple(operands)) if is_wide else None


def _staged_products(
    dispatch: Dispatch,
    shape: Footprint,
    target: Target,
    rows: Loops,
    columns: Loops,
    operands: tuple[int, ...],
) -> Iterator[Schedule]:
    """Each invocation holds 4x4 to 8x8 outputs, as vectors with its neighbours' in between."""
    is_bytes = dispatch.product and dispatch.product.stored is DType.i8
    has_dot = is_bytes and "integer_dot_product" in target.features
    for pair in itertools.product(_block_sides(shape, rows), _block_sides(shape, columns)):
        size = math.prod(side.size(Role.INVOCATION) for side in pair)
        if size in (64, 128, 192, 256) and size <= target.max_invocations:
            for depth in (16, 8):
                steps = {"register": depth // 2, "vector": 4} if has_dot else {"register": depth}
                yield from _products(shape, target, list(pair), steps, operands)


def _block_sides(shape: Footprint, loops: Loops) -> list[Axis]:
    """Along the result's fastest axis, each store must fill whole sectors: its vectors are
    aligned, and its lanes make a run of some length."""
    is_fastest = shape.parallel[-1] in loops
    offset = shape.writes[0].offset
    adjacent = [n for k, n in enumerate(loops) if offset.stride(n) == shape.extent(loops[k + 1 :])]
    width = math.gcd(shape.extent(adjacent), 4) if is_fastest else 4
    least = min(_MIN_RUN, shape.extent(loops) // 2) if is_fastest else 0
    return [
        axis(loops, register=outputs // width, invocation=lanes, vector=width)
        for lanes in (2, 4, 8, 12, 16, 32, 64)
        for outputs in (4, 8)
        if lanes * width >= least
    ]


def _matrix_products(
    dispatch: Dispatch,
    shape: Footprint,
    target: Target,
    rows: Loops,
    columns: Loops,
    operands: tuple[int, ...],
) -> Iterator[Schedule]:
    """Each subgroup holds up to 4x2 fragments."""
    wanted = (dispatch.operands[operands[0]].value.dtype, dispatch.running[0].dtype)
    offered = [m for m in target.matrix_shapes if (m.operand, m.accumulator) == wanted]
    for m in sorted(offered, key=lambda m: -m.m * m.n * m.k)[:1]:
        blocks = itertools.product((1, 2, 4), (1, 2), (1, 2, 4), (1, 2))
        # A software driver expands each matrix operation in line, and compiles that very slowly.
        is_inlined = target.has_quirk("inlined_matrices")
        for down, across, tall, wide in [(2, 2, 1, 1)] if is_inlined else blocks:
            sides = [
                axis(rows, subgroup=down, register=tall, fragment=m.m),
                axis(columns, subgroup=across, register=wide, fragment=m.n),
            ]
            role = "serial" if is_inlined else "register"
            steps = {role: max(32 // m.k, 1), "fragment": m.k}
            yield from _products(shape, target, sides, steps, operands)


def _products(
    shape: Footprint,
    target: Target,
    sides: list[Axis],
    steps: dict[str, int],
    operands: tuple[int, ...],
) -> Iterator[Schedule]:
    """One block shape, and again with a split reduction if the blocks cannot fill the device."""
    if shape.parallel[-1] in sides[0].loops:
        sides.reverse()  # Neighbouring invocations write neighbouring elements.
    batch = tuple(name for name in shape.parallel if all(name not in a.loops for a in sides))
    blocks = shape.extent(batch) * math.prod(ceil_div(shape.extent(a.loops), a.tile) for a in sides)
    most = shape.extent(shape.reductions) // _MIN_STEPS_PER_PART
    split = min(_BLOCKS_PER_CORE * target.cores // blocks, most) if blocks < target.cores else 1
    pack = tuple(
        k for k in operands if shape.operands[k].can_pack and not shape.operands[k].windows
    )
    for parts in dict.fromkeys((1, max(split, 1))):
        depth = axis(shape.reductions, workgroup=parts, **steps)
        axes = (*([Axis(batch)] if batch else []), *sides, depth)
        yield Schedule(axes, pack, stage=operands, prefetch=True)


def _halo_tiles(shape: Footprint, target: Target) -> Iterator[Schedule]:
    """Stage the box under a tile of the image; the fastest loop of the result gets the lanes."""
    image = next(k for k, operand in enumerate(shape.operands) if operand.windows)
    windows = shape.operands[image].windows
    taps = {window.tap for window in windows}
    fastest = shape.parallel[-1]
    sliding = [name for name in shape.parallel if name in {w.output for w in windows}][-2:]
    if shape.extent(taps) > 64 or all(w.stride >= shape.extents[w.tap] for w in windows):
        return
    reductions = [axis(n, register=shape.extents[n] if n in taps else 1) for n in shape.reductions]
    for lanes, spread, unroll in itertools.product((4, 8, 16), (2, 4, 8, 16), (1, 2)):
        axes = {name: axis(name, invocation=spread, register=unroll) for name in sliding}
        if fastest in sliding:
            axes[fastest] = axis(fastest, invocation=2 * lanes)
        else:
            axes[fastest] = axis(
                fastest, invocation=lanes, vector=math.gcd(shape.extents[fastest], 4)
            )
        if 32 <= math.prod(a.size(Role.INVOCATION) for a in axes.values()) <= _WORKGROUP:
            pack = tuple(k for k, o in enumerate(shape.operands) if o.can_pack and k != image)
            yield Schedule((*axes.values(), *reductions), pack, halo=(image,))


def _streams(dispatch: Dispatch, shape: Footprint, target: Target) -> Iterator[Schedule]:
    """No staging. Invocations go along the result, and along a reduction that is long for it."""
    size = min(_WORKGROUP, target.max_invocations)
    pinned = [axis(n, register=shape.extents[n]) for n in shape.parallel if n in shape.pinned]
    loops = tuple(name for name in shape.parallel if name not in shape.pinned)
    outputs, steps = shape.extent(loops), dispatch.reduction_size
    pack = tuple(k for k, o in enumerate(shape.operands) if o.can_pack and not o.windows)
    if steps >= 32 and not shape.pinned:
        yield from _spread_reduction(shape, target, size, pack)
        if outputs < target.cores * _INVOCATIONS_PER_CORE or _reduces_along_memory(shape):
            return
    unrolled = [axis(n, register=shape.extents[n]) for n in shape.reductions]
    if steps > 32 and not shape.pinned:
        unrolled = [axis(shape.reductions, register=math.gcd(steps, 4))]
    vector = math.gcd(shape.extents[loops[-1]], 4) if loops and not shape.pinned else 1
    lanes = min(size // 2, _power_of_two(ceil_div(outputs, vector)))
    along = [axis(loops, invocation=lanes, vector=vector)] if loops else []
    yield Schedule((*pinned, *along, *unrolled), pack)


def _spread_reduction(
    shape: Footprint, target: Target, size: int, pack: tuple[int, ...]
) -> Iterator[Schedule]:
    outputs, steps = shape.extent(shape.parallel), shape.extent(shape.reductions)
    lanes = target.subgroup_size if "subgroup_shuffle" in target.features else None
    is_along = _reduces_along_memory(shape)
    if is_along or outputs < 32:
        spread = min(max(_power_of_two(steps // 8), 32), size)
    elif outputs < target.cores * _INVOCATIONS_PER_CORE:
        spread = min(size // 32, _power_of_two(steps // 8))
    else:
        return
    rows = min(size // spread, _power_of_two(outputs))
    workgroups = ceil_div(outputs, rows)
    parts = max(min(_BLOCKS_PER_CORE * target.cores // workgroups, steps // (32 * spread)), 1)
    if lanes and spread % lanes == 0 and (is_along or rows == 1):
        along = axis(shape.reductions, workgroup=parts, subgroup=spread // lanes, invocation=lanes)
        beside = Axis(shape.parallel, (Factor(Role.SUBGROUP, rows),))
    else:
        along = axis(shape.reductions, workgroup=parts, invocation=spread)
        beside = axis(shape.parallel, invocation=rows)
    axes: Sequence[Axis] = (beside, along) if is_along else (along, beside)
    yield Schedule(tuple(a for a in axes if a.loops), pack)


def _reduces_along_memory(shape: Footprint) -> bool:
    largest = max(shape.operands, key=lambda o: shape.extent(o.loops), default=None)
    return bool(largest and (largest.can_pack or largest.offset.stride(shape.reductions[-1]) == 1))


def _power_of_two(number: int) -> int:
    return 1 << max(number - 1, 0).bit_length()
