"""Four lanes pass a shared operand round by swaps, where a broadcast takes a dozen instructions.

Each lane loads the operand for one of four steps of a sum, and then takes those steps in an order
of its own. With a swap by `m`, lane `l` is at step `l ^ m`, in the other operand too:

    swap      0  1  2  3
    lane 0    0  1  2  3
    lane 1    1  0  3  2
    lane 2    2  3  0  1
    lane 3    3  2  1  0
"""

from __future__ import annotations

from collections.abc import Sequence

from iree_spv.flow.footprint import footprint_of
from iree_spv.index import Index, as_index, pick
from iree_spv.ir.expr import Expr
from iree_spv.kernel import ir
from iree_spv.lower.scope import Scope
from iree_spv.lower.template import Point, Source
from iree_spv.schedule.model import Role
from iree_spv.schedule.nest import Subloop
from iree_spv.schedule.tiling import QUAD, can_swap

_FIRST_LANE = {ir.LANE_ID: as_index(0)}


def swapped_subloop(scope: Scope) -> Subloop | None:
    """The `register` factor of the last reduction axis, if lanes take its steps in turns."""
    for axis in scope.nest.reduction[-1:]:
        if can_swap(footprint_of(scope.dispatch), axis.loop_names, scope.schedule, scope.target):
            return next((it for it in axis.with_role(Role.REGISTER) if it.size % QUAD == 0), None)
    return None


def by_load(subloop: Subloop, steps: Sequence[Point]) -> list[Point]:
    """The steps, with each four that pass one loaded value round side by side."""

    def load(step: Point) -> list[int | Index]:
        return [n // QUAD if name == subloop.name else n for name, n in step.items()]

    return sorted(steps, key=load)


def in_lane_order(scope: Scope, subloop: Subloop, step: Point) -> Point:
    """Where each lane is, when lane 0 is at `step`."""
    number, lane = as_index(step[subloop.name]), scope.nest.lane
    if number.terms:  # The exclusive-or of two bits.
        own = number // QUAD * QUAD + (number // 2 + lane // 2) % 2 * 2 + (number + lane) % 2
    else:
        own = pick(lane, [number.constant ^ k for k in range(QUAD)])
    return {**step, subloop.name: own}


def of_first_lane(subloop: Subloop, point: Point) -> Point:
    """Undo `in_lane_order`."""
    return {**point, subloop.name: as_index(point[subloop.name]).substitute(_FIRST_LANE).constant}


def swapping(scope: Scope, subloop: Subloop, own: Source) -> Source:
    """An operand at the points of `in_lane_order`, from each lane's `own` loads."""
    lane = scope.nest.lane

    def element(point: Point) -> Expr:
        number = as_index(point[subloop.name]).substitute(_FIRST_LANE).constant
        loaded = own({**point, subloop.name: lane + number // QUAD * QUAD})
        is_same = loaded.op == "const" or number % QUAD == 0
        return loaded if is_same else ir.subgroup_shuffle_xor(loaded, number % QUAD)

    return element
