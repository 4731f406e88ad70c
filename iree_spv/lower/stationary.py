"""A factor that stays the same through a loop over results is copied once, into a private array.

The copy is a short loop, and the products read the array at constant places. As so many loose
values, the factor would take the driver a time to compile that grows with their square.
"""

from __future__ import annotations

import math
from dataclasses import dataclass

from iree_spv.dtypes import DType
from iree_spv.flow.footprint import footprint_of
from iree_spv.index import Index, Variable
from iree_spv.ir import expr
from iree_spv.ir.expr import Expr
from iree_spv.kernel import ir
from iree_spv.kernel.ir import FlatArray, For, Statement, Store
from iree_spv.lower import swaps
from iree_spv.lower.scope import Scope
from iree_spv.lower.template import Point, Source, points
from iree_spv.schedule.model import Role
from iree_spv.schedule.nest import UNROLLED, Subloop, TiledAxis, count
from iree_spv.schedule.tiling import cuts, is_stationary


@dataclass(frozen=True)
class Stationary:
    copy: list[Statement]
    element: Source  # At the same points as the factor's own source.


def operands_of(scope: Scope) -> list[int]:
    footprint, axes = footprint_of(scope.dispatch), cuts(scope.schedule)
    if scope.totals or any(axis.is_loop for axis in scope.nest.reduction):
        return []
    return [
        number
        for number in sorted(footprint.factors)
        if is_stationary(footprint, number, axes, scope.schedule, scope.target)
        # The footprint overlooks a loop whose typical extent is 1.
        and not any(axis.with_role(Role.SERIAL) for axis in _axes(scope, number))
    ]


def copying_trips(scope: Scope, number: int) -> int:
    """Of all the loops that copy an operand; leaving one counts as a trip."""
    sizes = [it.size for it in _subloops(scope, number) if it.role is Role.REGISTER]
    return sum(math.prod(sizes[:k]) * (size + 1) for k, size in enumerate(sizes))


def keep(scope: Scope, number: int, factor: Source) -> Stationary:
    subloops, swapped = _subloops(scope, number), swaps.swapped_subloop(scope)
    size = math.prod(it.size for it in subloops)
    array = FlatArray(f"kept{scope.fresh()}", DType.f32, size, ir.Space.PRIVATE)
    scope.arrays.private.append(array)
    rolled = [it for it in subloops if it.role is Role.REGISTER]
    counters = [Variable(f"{array}.{it.name}", it.size) for it in rolled]
    start: dict[str, int | Index] = {it.name: 0 for it in scope.nest.with_role(*UNROLLED)}
    start |= {it.name: Index(((own, 1),)) for it, own in zip(rolled, counters, strict=True)}
    strides = {it.name: count(subloops).coefficient(it.name) for it in subloops}

    def place(point: Point) -> Expr:
        return expr.position(Index() + sum(point[name] * n for name, n in strides.items()))

    copy: list[Statement] = []
    for lane in points([it for it in subloops if it.role is Role.VECTOR]):
        point = start | lane
        own = swaps.in_lane_order(scope, swapped, point) if swapped else point
        copy.append(Store(array, place(point), factor(own)))
    for counter in reversed(counters):
        copy = [For(counter, Index(), 1, tuple(copy))]

    def element(point: Point) -> Expr:
        return ir.load(array, place(swaps.of_first_lane(swapped, point) if swapped else point))

    return Stationary(copy, element)


def _axes(scope: Scope, number: int) -> list[TiledAxis]:
    """In the order of use."""
    loops = scope.dispatch.operands[number].loops
    own = [axis for axis in scope.nest.parallel if not loops.isdisjoint(axis.loop_names)]
    return [*scope.nest.reduction, *own]


def _subloops(scope: Scope, number: int) -> list[Subloop]:
    return [it for axis in _axes(scope, number) for it in axis.with_role(*UNROLLED)]
