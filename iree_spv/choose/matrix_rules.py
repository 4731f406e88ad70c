"""Schedules for matrix units: implicit GEMM, and halo tiles that serve all taps."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from dataclasses import replace

from iree_spv.choose.choices import Choices, blocks, every
from iree_spv.choose.sides import Loops, Sides, packable
from iree_spv.flow.dispatch import Dispatch
from iree_spv.index import ceil_div
from iree_spv.schedule.model import Role, Schedule, axis
from iree_spv.target import MatrixShape, Target

_MAX_SUBGROUPS = 8
_MAX_DEPTH = 8  # Fragments along the reduction in one tile.
_MAX_TAPS = 25  # A halo's taps are unrolled.
_MIN_USE = 1 / 8  # Of a fragment's area. Matrix units are about this much faster than the others.
# Emulated matrices are several times slower than plain code. A quantized model cannot opt out of
# them, so they get only the products of bytes that are too small for it to matter.
_MAX_EMULATED_BYTE_FLOPS = 2**23


def schedules(dispatch: Dispatch, sides: Sides, target: Target) -> Iterator[Schedule]:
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
            yield from [_smallest(sides, matrix)] * (use == 1 and not is_slow)
        elif use >= _MIN_USE:
            yield from _gathered(sides, matrix, target)
            yield from _halos(sides, matrix, target)


def _smallest(sides: Sides, matrix: MatrixShape) -> Schedule:
    """One matrix operation in the code, for drivers that expand each in line and compile slowly."""
    tile = Choices.of(sides.rows, subgroup=2, fragment=matrix.m)
    tile *= Choices.of(sides.columns, subgroup=2, fragment=matrix.n)
    depth = axis(sides.footprint.reductions, serial=max(32 // matrix.k, 1), fragment=matrix.k)
    axes = (*sides.in_result_order(tile).axes, depth)
    return Schedule(axes, packable(sides.footprint, axes), stage=sides.operands, prefetch=True)


def _gathered(sides: Sides, matrix: MatrixShape, target: Target) -> Iterator[Schedule]:
    footprint, options = sides.footprint, Schedule(stage=sides.operands, prefetch=True)
    tile = _side(sides, sides.rows, matrix.m, (1, 2, 4, 8), (1, 2, 4)) * _columns(sides, matrix)
    tile *= Choices.of(sides.batch, subgroup=(1, 4)) if sides.batch else Choices()
    choices = _with_depths(sides, tile, footprint.reductions, (2, 1, 3, 4, 5, 6, 8), matrix, target)
    yield from _variants(sides, sides.with_parts(choices, footprint.reductions, target), options)
    # With few channels, a tile holds the inner loops whole, so that no lane divides an index.
    outer, inner = footprint.reductions[:1], footprint.reductions[1:]
    unroll = ceil_div(footprint.extent(inner), matrix.k)
    if inner and footprint.extents[inner[-1]] % matrix.k and unroll <= _MAX_DEPTH:
        whole = Choices.of(inner, subgroup=1, register=unroll, fragment=matrix.k)
        yield from _variants(
            sides, _held(sides, tile, target).beside(Choices.of(outer), whole), options
        )


def _halos(sides: Sides, matrix: MatrixShape, target: Target) -> Iterator[Schedule]:
    """Fragments run along the image's rows. Each serves all the rows of outputs that meet it."""
    footprint, (image, weights) = sides.footprint, sides.operands
    if not sides.sliding or len(sides.channels) != 1 or footprint.extent(sides.taps) > _MAX_TAPS:
        return
    *heights, width = sides.sliding
    tile = _side(sides, (width,), matrix.m, *([(1,), (1, 2)] if heights else [(1, 2, 4)] * 2))
    tile *= every(_side(sides, (name,), 1, (1, 2, 4, 7, 8), (1, 2, 4, 7)) for name in heights)
    tile *= _columns(sides, matrix)
    choices = _with_depths(sides, tile, sides.channels, (1, 2, 4), matrix, target)
    # Taps along the fragment go outermost, so that a fragment's uses follow each other.
    taps = [Choices.of(name, register=footprint.extents[name]) for name in reversed(sides.taps)]
    choices = sides.with_parts(choices.beside(*taps), sides.channels, target)
    yield from _variants(sides, choices, Schedule(stage=(weights,), halo=(image,), prefetch=True))


def _side(
    sides: Sides, loops: Loops, fragment: int, subgroups: Sequence[int], unrolls: Sequence[int]
) -> Choices:
    counts, unrolled = blocks(sides.footprint.extent(loops), fragment, subgroups, unrolls)
    return Choices.of(loops, subgroup=counts, register=unrolled, fragment=fragment)


def _columns(sides: Sides, matrix: MatrixShape) -> Choices:
    return _side(sides, sides.columns, matrix.n, (1, 2, 4), range(1, 8))


def _held(sides: Sides, tile: Choices, target: Target) -> Choices:
    """The tiles of results that a workgroup can hold."""
    sums = tile.size(Role.REGISTER, Role.FRAGMENT) // target.lanes
    fits = (sums <= 0.8 * target.register_budget) & (tile.size(Role.SUBGROUP) <= _MAX_SUBGROUPS)
    return sides.in_result_order(tile[fits])


def _with_depths(
    sides: Sides,
    tile: Choices,
    loops: Loops,
    unrolls: Sequence[int],
    matrix: MatrixShape,
    target: Target,
) -> Choices:
    """With tiles of the reduction. Where the results cannot fill the device, a team of subgroups
    may share it, which needs no second dispatch."""
    both = _held(sides, tile, target) * _side(sides, loops, matrix.k, (8, 4, 2, 1), unrolls)
    team, subgroups = both.axes[-1].size(Role.SUBGROUP), both.size(Role.SUBGROUP)
    may_share = (sides.most_parts(both.axes, 2, target) > 1) | (team == subgroups)
    return both[(subgroups <= _MAX_SUBGROUPS) & ((team == 1) | may_share)]


def _variants(sides: Sides, choices: Choices, options: Schedule) -> Iterator[Schedule]:
    """Also with the epilogue in the matrices, and with weights that are not staged."""
    footprint, weights = sides.footprint, sides.operands[1]
    options = replace(options, pack=packable(footprint, choices.axes))
    yield choices.schedule(options)
    parallel = tuple(it for it in choices.axes if it.loops[0] in footprint.parallel)
    is_whole = all(footprint.extent(it.loops) % it.size(Role.FRAGMENT) == 0 for it in parallel)
    if is_whole and not footprint.pooled:
        is_alone = choices.size(Role.SUBGROUP) == Choices(parallel).size(Role.SUBGROUP)
        yield choices[is_alone].schedule(replace(options, in_matrix=True))
    if weights in options.pack:
        yield choices.schedule(replace(options, stage=tuple(set(options.stage) - {weights})))
