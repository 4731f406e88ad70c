"""Schedules for matrix units: implicit GEMM, and halo tiles that serve all taps."""

from __future__ import annotations

import itertools
import math
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import replace

from iree_spv.choose.sides import Sides, Variants, blocks, packable
from iree_spv.flow.dispatch import Dispatch
from iree_spv.index import ceil_div
from iree_spv.schedule.model import Axis, Role, Schedule, axis
from iree_spv.target import MatrixShape, Target

_MAX_SUBGROUPS = 8
_MAX_DEPTH = 8  # Fragments along the reduction in one tile.
_MAX_TAPS = 25  # A halo's taps are unrolled.
_MIN_USE = 1 / 8  # Of a fragment's area. Matrix units are about this much faster than the others.
# Emulated matrices are several times slower than plain code. A quantized model cannot opt out of
# them, so they get only the products of bytes that are too small for it to matter.
_MAX_EMULATED_BYTE_FLOPS = 2**23


def tiles(dispatch: Dispatch, sides: Sides, target: Target) -> Iterator[Variants]:
    """For the largest matrices of the target, and for narrower ones that fit the columns better."""
    assert dispatch.product
    wanted = (dispatch.product.stored, dispatch.product.dtype)
    offered = [it for it in target.matrix_shapes if (it.operand, it.accumulator) == wanted]
    offered.sort(key=lambda it: -it.m * it.n * it.k)
    rows, columns = map(sides.footprint.extent, (sides.rows, sides.columns))
    narrow = [it for it in offered if -columns % it.n < -columns % offered[0].n]
    for matrix in offered[:1] + narrow[:1]:
        use = min(rows / matrix.m, 1) * min(columns / matrix.n, 1)
        if target.has_quirk("inlined_matrices"):
            is_slow = matrix.operand.itemsize == 1 and dispatch.flops > _MAX_EMULATED_BYTE_FLOPS
            yield from [iter([_smallest(sides, matrix)])] * (use == 1 and not is_slow)
        elif use >= _MIN_USE:
            yield from _gathered(sides, matrix, target)
            yield from _halos(sides, matrix, target)


def _smallest(sides: Sides, matrix: MatrixShape) -> Schedule:
    """One matrix operation in the code, for drivers that expand each in line and compile slowly."""
    tile = [
        axis(sides.rows, subgroup=2, fragment=matrix.m),
        axis(sides.columns, subgroup=2, fragment=matrix.n),
    ]
    depth = axis(sides.footprint.reductions, serial=max(32 // matrix.k, 1), fragment=matrix.k)
    axes = (*sides.in_result_order(tile), depth)
    return Schedule(axes, packable(sides.footprint, axes), stage=sides.operands, prefetch=True)


def _gathered(sides: Sides, matrix: MatrixShape, target: Target) -> Iterator[Variants]:
    rows = _side(sides, sides.rows, matrix.m, (1, 2, 4, 8), (1, 2, 4))
    groups = [[axis(sides.batch, subgroup=n)] for n in (1, 4)] if sides.batch else [[]]
    for row, column, group in itertools.product(rows, _columns(sides, matrix), groups):
        tile = sides.in_result_order([row, column, *group])
        depths = _depths(
            sides, tile, sides.footprint.reductions, (2, 1, 3, 4, 5, 6, 8), matrix, target
        )
        options = Schedule(stage=sides.operands, prefetch=True)
        yield _variants(sides, tile, depths, [], options)
        # With few channels, a tile holds the inner loops whole, so that no lane divides an index.
        outer, inner = sides.footprint.reductions[:1], sides.footprint.reductions[1:]
        unroll = ceil_div(sides.footprint.extent(inner), matrix.k)
        if inner and sides.footprint.extents[inner[-1]] % matrix.k and unroll <= _MAX_DEPTH:
            whole = _depths(sides, tile, inner, [unroll], matrix, target, may_split=False)
            yield _variants(sides, [*tile, Axis(outer)], whole, [], options)


def _halos(sides: Sides, matrix: MatrixShape, target: Target) -> Iterator[Variants]:
    """Fragments run along the image's rows. Each serves all the rows of outputs that meet it."""
    footprint, (image, weights) = sides.footprint, sides.operands
    if not sides.sliding or len(sides.channels) != 1 or footprint.extent(sides.taps) > _MAX_TAPS:
        return
    *heights, width = sides.sliding
    along = _side(sides, (width,), matrix.m, *([(1,), (1, 2)] if heights else [(1, 2, 4)] * 2))
    down = [
        [it] for name in heights for it in _side(sides, (name,), 1, (1, 2, 4, 7, 8), (1, 2, 4, 7))
    ]
    # Taps along the fragment go outermost, so that a fragment's uses follow each other.
    taps = [axis(name, register=footprint.extents[name]) for name in reversed(sides.taps)]
    for row, rows, column in itertools.product(along, down or [[]], _columns(sides, matrix)):
        tile = sides.in_result_order([*rows, row, column])
        depths = _depths(sides, tile, sides.channels, (1, 2, 4), matrix, target)
        yield _variants(
            sides, tile, depths, taps, Schedule(stage=(weights,), halo=(image,), prefetch=True)
        )


def _side(
    sides: Sides,
    loops: tuple[str, ...],
    fragment: int,
    subgroups: Sequence[int],
    unrolls: Sequence[int],
) -> list[Axis]:
    return [
        axis(loops, subgroup=count, register=unroll, fragment=fragment)
        for count, unroll in blocks(sides.footprint.extent(loops), fragment, subgroups, unrolls)
    ]


def _columns(sides: Sides, matrix: MatrixShape) -> list[Axis]:
    return _side(sides, sides.columns, matrix.n, (1, 2, 4), range(1, 8))


def _depths(
    sides: Sides,
    tile: Sequence[Axis],
    loops: tuple[str, ...],
    unrolls: Sequence[int],
    matrix: MatrixShape,
    target: Target,
    may_split: bool = True,
) -> Iterator[Axis]:
    """Tiles of the reduction. Where the results cannot fill the device, it is shared out: among a
    team of subgroups, which needs no second dispatch, or among workgroups."""
    subgroups = math.prod(it.size(Role.SUBGROUP) for it in tile)
    sums = math.prod(it.size(Role.REGISTER, Role.FRAGMENT) for it in tile) // target.lanes
    if sums > 0.8 * target.register_budget:
        return
    splits = sides.parts(tile, target) if may_split else [1]
    teams = [n for n in (8, 4, 2, 1) if n * subgroups <= _MAX_SUBGROUPS]
    teams = teams if len(splits) > 1 or (may_split and subgroups == 1) else teams[-1:]
    for (team, unroll), parts in itertools.product(
        blocks(sides.footprint.extent(loops), matrix.k, teams, unrolls), splits
    ):
        yield axis(loops, workgroup=parts, subgroup=team, register=unroll, fragment=matrix.k)


def _variants(
    sides: Sides,
    tile: Sequence[Axis],
    depths: Iterable[Axis],
    taps: Sequence[Axis],
    options: Schedule,
) -> Variants:
    """Each depth; also with the epilogue in the matrices, and with weights that are not staged."""
    weights = sides.operands[1]
    is_whole = all(sides.footprint.extent(it.loops) % it.size(Role.FRAGMENT) == 0 for it in tile)
    for depth in depths:
        axes = (*tile, depth, *taps)
        yield (schedule := replace(options, axes=axes, pack=packable(sides.footprint, axes)))
        if is_whole and depth.size(Role.SUBGROUP) == 1 and not sides.footprint.pooled:
            yield replace(schedule, in_matrix=True)
        if weights in schedule.pack:
            yield replace(schedule, stage=tuple(k for k in options.stage if k != weights))
