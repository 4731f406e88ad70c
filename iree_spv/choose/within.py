"""Schedules for a pass that one workgroup does alone, with a given size and a given tile.

`tiles` has the tile of each axis of the shared loops. The pass's other loops run whole.
"""

from __future__ import annotations

import itertools
import math
from collections.abc import Mapping, Sequence
from dataclasses import replace

from iree_spv.choose.rules import has_gpu_rules
from iree_spv.choose.sides import sides_of
from iree_spv.flow.dispatch import Dispatch
from iree_spv.flow.stage import reads
from iree_spv.index import Index, ceil_div
from iree_spv.ir import expr
from iree_spv.ir.graph import Loop
from iree_spv.kernel.ir import VECTOR_BYTES
from iree_spv.schedule.model import Axis, Factor, Role, Schedule
from iree_spv.target import MatrixShape, Target

Tiles = Mapping[tuple[str, ...], int]

_WORKGROUP = 256
_UNROLLED = 32  # Elements that an invocation has in flight.
_LANES_PER_LINE = 8  # With a vector each, so many invocations read a cache line.
_DEPTH = 64  # The steps of a product that are staged at once.


def for_region(view: Dispatch, tiles: Tiles, size: int, target: Target, root: Schedule) -> Schedule:
    """For the first pass of a region other than the root's."""
    if view.product and max(tiles.values(), default=1) > 1:
        return product(view, tiles, size, target, root.has(Role.FRAGMENT), _DEPTH)
    return spread(view, tiles, size, target)


def spread(view: Dispatch, tiles: Tiles, size: int, target: Target) -> Schedule:
    """Invocations take the tile's points first, and then lie along the memory that is read."""
    fixed = [loop for loop in view.loops if any(loop.name in loops for loops in tiles)]
    runs, itemsize = runs_along_memory(view, fixed)
    runs = [run for run in runs if run[0] not in fixed]
    runs = runs or [[loop] for loop in view.loops if loop not in fixed][:1]
    axes = []
    for loops, tile in tiles.items():
        lanes = _divisor(size, tile)
        axes.append(_tile(loops, tile, serial=ceil_div(tile, lanes), invocation=lanes))
        size //= lanes
    own: list[Axis] = []
    budget = _UNROLLED
    for number, run in reversed(list(enumerate(runs))):
        vector = 1 if own else vector_width(run[-1], itemsize)
        vector = vector if run[0].is_reduction or not view.accumulators else min(vector, 4)
        count = ceil_div(math.prod(loop.extent for loop in run), vector)
        most = power_of_two(count)
        if run[0].is_reduction:  # A team costs an exchange, so results take what they can use.
            results = math.prod(x.extent for it in runs[:number] for x in it if not x.is_reduction)
            most = min(most, max(_LANES_PER_LINE, size // power_of_two(results)))
        lanes = _divisor(size, most) if number else size
        unrolled = unroll_factor(ceil_div(count, lanes), budget // vector)
        own.insert(0, _whole(run, register=unrolled, invocation=lanes, vector=vector))
        size, budget = size // lanes, budget // (vector * unrolled)
    return in_subgroups(Schedule((*axes, *own)), target)


def product(
    view: Dispatch, tiles: Tiles, size: int, target: Target, in_fragments: bool, depth: int
) -> Schedule:
    """A matrix product whose rows are the tile, `depth` steps at a time.

    Operands are staged, unless they are local. The root holds all of its results at once.
    """
    sides, rows = sides_of(view), max(tiles, key=tiles.__getitem__, default=())
    own = [x for x in view.parallel_loops if x.extent > 1 and not any(x.name in it for it in tiles)]
    pairs = itertools.permutations((sides.rows, sides.columns)) if sides and own else ()
    is_plain = any({*rows} <= {*a} and {x.name for x in own} <= {*b} for a, b in pairs)
    if not (sides and is_plain and math.prod(tiles.values()) == tiles.get(rows)):
        return spread(view, tiles, size, target)
    height, width, is_root = tiles[rows], math.prod(x.extent for x in own), view.root.is_root
    steps, length = [x for x in view.reduction_loops if x.extent > 1], view.reduction_size
    staged = [k for k in sides.operands if not view.reads_local(view.operands[k].value)]
    matrix = square_matrix(view, target) if in_fragments and size % target.lanes == 0 else None
    # Other products than the root store their fragments as they are, and so only whole ones.
    if (
        matrix
        and height % matrix.m == 0
        and (is_root or (width % matrix.n == 0 and len(rows) == 1))
    ):
        down = math.gcd(size // target.lanes, height // matrix.m)
        across = size // target.lanes // down
        unrolled = ceil_div(width, matrix.n * across)
        axes = [
            _tile(
                rows, height, subgroup=down, register=height // matrix.m // down, fragment=matrix.m
            ),
            _whole(own, subgroup=across, register=unrolled, fragment=matrix.n),
            _whole(steps, register=ceil_div(min(length, depth), matrix.k), fragment=matrix.k),
        ]
        # Staging zeroes an overhang. The root has none, as its blocks are as long as its tile.
        staged = staged if is_root or length % axes[2].tile == 0 else list(sides.operands)
    else:
        across = _divisor(size, min(power_of_two(ceil_div(width, 4)), 16))
        # An operand that lies along the reduction is staged as it lies, and read along it.
        strides = [sides.footprint.operands[k].strides.get(steps[-1].name) for k in staged]
        vector = 1 if set(strides) == {1} else math.gcd(own[-1].extent, 4)
        staged = [] if target.has_quirk("cached_shared_memory") else staged
        unrolled = ceil_div(width if is_root else min(width, 4 * across), across * vector)
        axes = [
            _tile(
                rows, height, register=ceil_div(height, size // across), invocation=size // across
            ),
            _whole(own, register=unrolled, invocation=across, vector=vector),
            _whole(steps, serial=ceil_div(min(length, depth), 4), vector=4),
        ]
    schedule = Schedule(
        (*(Axis(it) for it in tiles if it != rows), *axes), stage=tuple(sorted(staged))
    )
    return replace(schedule, in_matrix=schedule.has(Role.FRAGMENT) and not is_root)


def square_matrix(view: Dispatch, target: Target) -> MatrixShape | None:
    """The largest square one for the product's types, so that either operand may be the first."""
    wanted = (view.product.stored, view.product.dtype) if view.product else None
    shapes = [it for it in target.matrix_shapes if (it.operand, it.accumulator) == wanted]
    return max((it for it in shapes if it.m == it.n), key=lambda it: it.m * it.k, default=None)


def runs_along_memory(view: Dispatch, shared: Sequence[Loop]) -> tuple[list[list[Loop]], int]:
    """The root's loops in the order of the largest tensor that it reads, and that one's itemsize.

    Neighbours of one kind form a run: shared loops, other parallel loops, or reductions.
    """
    loops = [loop for loop in view.loops if loop.extent > 1]
    found = [(expr.index_of(e.args[0]), e.dtype.itemsize) for e in reads(view.root.expressions)]
    found += [(write.offset, write.value.dtype.itemsize) for write in view.root.writes]
    offset, itemsize = max(
        ((offset or Index(), itemsize) for offset, itemsize in found),
        key=lambda pair: math.prod(x.extent for x in loops if x.name in pair[0].variables),
        default=(Index(), 4),
    )
    loops.sort(key=lambda loop: -(offset.stride(loop.name) or math.inf))
    runs = itertools.groupby(loops, key=lambda loop: (loop in shared, loop.is_reduction))
    return [list(run) for _, run in runs], itemsize


def in_subgroups(schedule: Schedule, target: Target) -> Schedule:
    """The same places for all invocations, but as lanes, so that teams combine by shuffles."""
    left = target.subgroup_size
    if (
        not left
        or "subgroup_shuffle" not in target.features
        or schedule.size(Role.INVOCATION) % left
    ):
        return schedule
    axes: list[Axis] = []
    for axis in reversed(schedule.axes):
        own = []
        for factor in axis.factors:
            if factor.role is Role.INVOCATION:
                lanes = math.gcd(factor.size, left)
                own += [Factor(Role.SUBGROUP, factor.size // lanes)]
                factor, left = Factor(Role.INVOCATION, lanes), left // lanes
            own += [factor] * (factor.size > 1 or factor.role is Role.WORKGROUP)
        axes.insert(0, replace(axis, factors=tuple(own)))
    return replace(schedule, axes=tuple(axes))


def largest_workgroup(target: Target) -> int:
    """A power of two. Software drivers are slow at barriers, and get a single subgroup."""
    most = min(_WORKGROUP, target.max_invocations) if has_gpu_rules(target) else target.lanes
    return power_of_two(most + 1) // 2


def vector_width(loop: Loop, itemsize: int) -> int:
    return math.gcd(loop.extent, max(VECTOR_BYTES // itemsize, 4))


def unroll_factor(trips: int, most: int) -> int:
    """All of the trips if they are few, and else a share that leaves little overhang."""
    return ceil_div(trips, ceil_div(trips, max(most, 1)))


def power_of_two(number: int) -> int:
    """The least that is no smaller."""
    return 1 << max(number - 1, 0).bit_length()


def _divisor(size: int, most: int) -> int:
    return max(n for n in range(1, min(size, most) + 1) if size % n == 0)


def factors(sizes: Mapping[str, int]) -> tuple[Factor, ...]:
    return tuple(Factor(Role(role), size) for role, size in sizes.items() if size > 1)


def _tile(loops: tuple[str, ...], tile: int, **sizes: int) -> Axis:
    axis = Axis(loops, factors(sizes))
    return axis if axis.span == tile else replace(axis, limit=tile)


def _whole(loops: Sequence[Loop], **sizes: int) -> Axis:
    alone = () if loops[0].is_reduction else (Factor(Role.WORKGROUP, 1),)
    return Axis(tuple(loop.name for loop in loops), (*alone, *factors(sizes)))
