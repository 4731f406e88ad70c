"""Similar dispatches, and how one's schedule becomes another's first guess."""

from __future__ import annotations

import math
from dataclasses import replace

from iree_spv.flow.dispatch import Dispatch
from iree_spv.index import ceil_div
from iree_spv.schedule.model import Axis, Factor, Role, Schedule
from iree_spv.schedule.nest import UNROLLED
from iree_spv.schedule.verify import extent
from iree_spv.tuning.moves import with_factor

_OUTER = (Role.SERIAL, Role.SUBGROUP, Role.WORKGROUP)  # Refitted in this order, after the unrolled.
_LOYALTY = 0.25  # Halving a factor is as bad as wasting 2**0.25 - 1 of the work.


def family(dispatch: Dispatch) -> tuple[object, ...]:
    """Equal for dispatches that differ only in their extents and in what is fused around them."""
    loops = tuple((x.name, x.is_reduction, x.extent > 1) for x in dispatch.loops)
    operands = tuple(operand.value.dtype for operand in dispatch.operands)
    return loops, operands, dispatch.product is None


def distance(one: Dispatch, other: Dispatch) -> float:
    """Within a family: how many doublings of extents lead from one to the other."""
    return sum(abs(math.log2(max(n, 1) / max(other.extents[x], 1))) for x, n in one.extents.items())


def carried_over(schedule: Schedule, donor: Dispatch, dispatch: Dispatch) -> Schedule:
    """The donor's schedule, with the nearest sizes that waste little on the dispatch's extents."""
    axes = [_refitted(a, extent(donor, a), extent(dispatch, a)) for a in schedule.axes]
    return replace(schedule, axes=tuple(axes))


def _refitted(axis: Axis, old: int, new: int) -> Axis:
    if old == new:
        return axis
    covered = axis.size(Role.INVOCATION, Role.FRAGMENT)
    unrolled = _snug(ceil_div(max(new, 1), covered), axis.size(*UNROLLED))
    vector = math.gcd(axis.size(Role.VECTOR), unrolled)
    if axis.has(Role.VECTOR) and not axis.has(Role.REGISTER):  # Its elements stay adjacent.
        axis = Axis(axis.loops, (*axis.factors[:-1], Factor(Role.REGISTER, 1)))
    axis = with_factor(with_factor(axis, Role.REGISTER, unrolled // vector), Role.VECTOR, vector)
    covered *= unrolled
    for role in filter(axis.has, _OUTER):
        axis = with_factor(axis, role, _snug(ceil_div(max(new, 1), covered), axis.size(role)))
        covered *= axis.size(role)
    return axis


def _snug(room: int, size: int) -> int:
    def badness(n: int) -> float:
        return math.log(ceil_div(room, n) * n / room) + _LOYALTY * abs(math.log(n / size))

    return min(range(1, min(room, size + ceil_div(size, 2)) + 1), key=badness)
