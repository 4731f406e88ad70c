"""The epilogue: apply the fused consumers to the finished reductions, and store what is inside."""

from __future__ import annotations

from collections.abc import Sequence

from iree_spv.flow.dispatch import PART
from iree_spv.index import Index
from iree_spv.ir import expr
from iree_spv.ir.expr import Expr
from iree_spv.kernel.ir import Statement
from iree_spv.lower.combine import spread_digits
from iree_spv.lower.memory import stores
from iree_spv.lower.scope import Scope
from iree_spv.lower.template import Point, Source
from iree_spv.schedule.model import Role
from iree_spv.schedule.nest import Digit


def write_results(
    scope: Scope,
    places: Sequence[Point],
    totals: Sequence[Sequence[Expr]],
    add_initial: bool,
    digits: Sequence[Digit] | None = None,
) -> list[Statement]:
    """`totals[k]` holds accumulator `k` at each of `places`, which are points of `digits`."""
    dispatch, nest = scope.dispatch, scope.nest
    names = list(places[0])

    def source(row: Sequence[Expr]) -> Source:
        table = {tuple(p[name] for name in names): v for p, v in zip(places, row, strict=True)}
        return lambda point: table[tuple([point[name] for name in names])]

    sources = dict(zip(dispatch.running, map(source, totals), strict=True))
    joined = {
        own: expr.apply(form.combiner, accumulator.initial, own)
        for own, form, accumulator in zip(
            dispatch.running, dispatch.reductions or (), dispatch.accumulators, strict=False
        )
        if add_initial
    }
    if digits is None:
        digits = [digit for axis in nest.parallel for digit in axis.digits if digit.name in names]
    vectors = [digit for digit in digits if digit.role is Role.VECTOR]
    inside = [axis.guard for axis in nest.parallel]
    inside += [expr.within(digit.index, 1) for digit in spread_digits(nest)]
    part = {PART: next((axis.first for axis in nest.reduction if axis.step > 1), Index())}
    statements: list[Statement] = []
    for write in dispatch.writes:
        value = scope.tiled(expr.substitute([write.value], values=joined)[0])
        statements += stores(
            scope.buffer(write.slot),
            scope.place(write.offset.substitute(nest.point | part)),
            scope.template(value, sources, digits, vectors),
            scope.template(expr.all_of([*inside, scope.tiled(write.guard)]), None, digits),
            places,
            vectors,
        )
    return statements
