"""A large tile's epilogue as a short loop, each trip of which selects its rows from the sums.

Where every store branches, the stores are most of a kernel's code, and of its compile time.
"""

from __future__ import annotations

from collections.abc import Sequence

from iree_spv.flow.footprint import footprint_of
from iree_spv.index import Variable, as_index, variable
from iree_spv.ir import expr
from iree_spv.ir.expr import Expr
from iree_spv.kernel.ir import For, Statement
from iree_spv.lower.results import by_place, write_results
from iree_spv.lower.scope import Scope
from iree_spv.lower.template import Point
from iree_spv.schedule.model import Role
from iree_spv.schedule.tiling import cuts, epilogue_trips, trips_through


def trips_of(scope: Scope) -> int:
    # The totals of earlier passes have no such selection.
    if scope.totals or not scope.target.has_quirk("branching_stores"):
        return 1
    return int(epilogue_trips(footprint_of(scope.dispatch), cuts(scope.schedule), scope.target))


def write_in_trips(
    scope: Scope, places: Sequence[Point], totals: Sequence[Sequence[Expr]], add_initial: bool
) -> list[Statement]:
    """As `write_results`."""
    trips = trips_of(scope)
    subloops = [it for axis in scope.nest.parallel for it in axis.with_role(Role.REGISTER)]
    subloop = next((it for it in subloops if trips_through(it.size) == trips), None)
    if trips == 1 or subloop is None:
        return write_results(scope, places, totals, add_initial)
    counter, name = Variable(f"rows{scope.fresh()}", trips), subloop.name
    trip, rows = variable(counter.name, trips), subloop.size // trips
    firsts = [place for place in places if place[name] in range(rows)]

    def selected(sums: Sequence[Expr]) -> list[Expr]:
        at = by_place(places, sums)
        values = list(map(at, firsts))
        for k in range(1, trips):
            later = (at({**place, name: place[name] + k * rows}) for place in firsts)
            is_now = expr.within(trip - k, 1)
            values = [expr.select(is_now, *pair) for pair in zip(later, values, strict=True)]
        return values

    moving = [{**place, name: trip * rows + place[name]} for place in firsts]
    body = write_results(scope, moving, list(map(selected, totals)), add_initial)
    return [For(counter, as_index(0), 1, tuple(body))]
