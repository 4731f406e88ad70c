"""A sum whose literal coefficients are products of two tables, as sums of sums.

    sum over i, j of p[a, i] * q[b, j] * x[i, j]   is   sum over i of p[a, i] * t[i, b]

Results with one `b` share each `t`, so a Winograd transform takes a third of the operations.
"""

from __future__ import annotations

from collections.abc import Mapping, Sequence

from iree_spv.dtypes import DType
from iree_spv.ir import expr
from iree_spv.ir.expr import Expr
from iree_spv.kernel import ir
from iree_spv.lower.scope import Scope
from iree_spv.lower.template import Point, Source, points
from iree_spv.schedule.nest import Subloop

Term = tuple[float, Expr]


def separate(
    scope: Scope,
    operands: Mapping[Expr, Source],
    results: Sequence[Point],
    steps: Sequence[Subloop],
) -> tuple[list[Expr], list[Expr]] | None:
    """The inner sums, and what these steps add to each result. None if the sum has another form."""
    factors = _factors(scope)
    if not factors:
        return None
    outer, inner = (scope.template(scope.tiled(it)) for it in factors[:2])
    value = scope.template(scope.tiled(factors[2]), operands)
    rows: dict[object, list[Point]] = {}
    for step in points(steps):
        rows.setdefault(tuple(step.get(name) for name in outer.subloops), []).append(step)
    made: list[Expr] = []
    terms: list[list[Term]] = [[] for _ in results]
    for row in rows.values():
        for result, own in zip(results, terms, strict=True):
            places = [{**result, **step} for step in row]
            literals = [outer(places[0]), *map(inner, places)]
            if any(it.op != "const" for it in literals):
                return None
            scale, *numbers = (float(it.array) for it in literals)
            if scale and any(numbers):
                used = [(c, value(it)) for c, it in zip(numbers, places, strict=True) if c]
                made.append(_combination(used))
                own.append((scale, made[-1]))
    return made, [_combination(it) if it else expr.const(-0.0, DType.f32) for it in terms]


def _factors(scope: Scope) -> tuple[Expr, Expr, Expr] | None:
    """p, q and x of `total if p * q == 0 else total + p * q * x`."""
    accumulators, axes = scope.dispatch.accumulators, scope.nest.reduction
    if len(accumulators) != 1 or any(axis.guard is not expr.TRUE for axis in axes):
        return None
    total, update = accumulators[0].running, accumulators[0].update
    if total.dtype is not DType.f32 or update.op != "select" or update.args[2].op != "addf":
        return None
    match update.args[2].args[1]:
        case Expr(op="mulf", args=(Expr(op="mulf", args=(p, q)) as both, x)) as term:
            is_zero = expr.compare("oeq", both, expr.const(0, DType.f32))
            if update.args == (is_zero, total, expr.apply("addf", total, term)):
                return None if total in expr.walk([term]) else (p, q, x)
    return None


def _combination(terms: Sequence[Term]) -> Expr:
    """Every other term is added up apart, so that rows which differ in the sign of those, as the
    rows of a point and of its negative do, share both halves."""
    if len(terms) < 4:
        return _chain(terms)
    sign = -1 if terms[0][0] < 0 else 1
    signed = _chain([(sign * c, x) for c, x in terms[::2]])
    return expr.apply("subf" if sign < 0 else "addf", _chain(terms[1::2]), signed)


def _chain(terms: Sequence[Term]) -> Expr:
    (c, x), *rest = sorted(terms, key=lambda term: term[0] != 1)
    total = expr.apply("mulf", expr.const(c, DType.f32), x)
    for c, x in rest:
        if abs(c) == 1:
            total = expr.apply("addf" if c > 0 else "subf", total, x)
        else:
            total = ir.multiply_add(expr.const(c, DType.f32), x, total)
    return total
