"""Combine the partial results of invocations that shared a reduction.

Lanes exchange theirs by shuffles where the target has them; everything else goes through shared
memory, a few invocations at a time. Afterwards each invocation holds the total.
"""

from __future__ import annotations

import math
from collections.abc import Iterator
from functools import reduce

from iree_spv.index import Index
from iree_spv.ir import expr
from iree_spv.ir.expr import Expr
from iree_spv.kernel import ir
from iree_spv.kernel.ir import Barrier, Let, Statement, Store
from iree_spv.lower.scope import Scope
from iree_spv.schedule.model import Role
from iree_spv.schedule.nest import Nest, Subloop

_RADIX = 16  # The most partial results that an invocation reads in one round, primes apart.


def spread_subloops(nest: Nest) -> list[Subloop]:
    return [d for axis in nest.reduction for d in axis.with_role(Role.SUBGROUP, Role.INVOCATION)]


def is_spread(nest: Nest) -> bool:
    return bool(spread_subloops(nest))


def combine_across_invocations(
    scope: Scope, totals: list[list[Expr]]
) -> tuple[list[Statement], list[list[Expr]]]:
    """`totals[k]` holds accumulator `k` at each unrolled point."""
    nest = scope.nest
    combiners = [form.combiner for form in scope.dispatch.reductions or ()]
    order = nest.with_role(Role.SUBGROUP) + nest.with_role(Role.INVOCATION)
    can_shuffle = nest.subgroup_size and "subgroup_shuffle" in scope.target.features
    statements: list[Statement] = []
    for subloop in reversed([subloop for subloop in order if subloop in spread_subloops(nest)]):
        stride = math.prod(inner.size for inner in order[order.index(subloop) + 1 :])
        by_shuffle = can_shuffle and subloop.role is Role.INVOCATION
        for radix in _radices(subloop.size, 2 if by_shuffle else _RADIX):
            if by_shuffle:
                parts = [[[v, ir.subgroup_shuffle_xor(v, stride)] for v in row] for row in totals]
            else:
                shared, parts = _exchange(scope, totals, stride, radix)
                statements += shared
            totals = [
                [reduce(lambda a, b: expr.apply(combiner, a, b), group) for group in row]
                for combiner, row in zip(combiners, parts, strict=True)
            ]
            statements += [Let(value) for row in totals for value in row]
            statements += [] if by_shuffle else [Barrier()]
            stride *= radix
    return statements, totals


def _exchange(
    scope: Scope, totals: list[list[Expr]], stride: int, radix: int
) -> tuple[list[Statement], list[list[list[Expr]]]]:
    """Publish each value, and read those of the `radix` invocations that lie `stride` apart."""
    size, own = scope.nest.workgroup_size, scope.nest.invocation
    first: Index = own // (stride * radix) * (stride * radix) + own % stride
    version = scope.fresh()
    statements: list[Statement] = []
    parts = []
    for number, row in enumerate(totals):
        buffer = scope.shared(f"partial{number}", row[0].dtype)
        statements += [Store(buffer, expr.position(own + k * size), v) for k, v in enumerate(row)]
        offsets = [[first + k * size + j * stride for j in range(radix)] for k in range(len(row))]
        parts.append([[ir.load(buffer, expr.position(o), 1, version) for o in g] for g in offsets])
    return [*statements, Barrier()], parts


def _radices(size: int, most: int) -> Iterator[int]:
    while size > 1:
        divisors = [d for d in range(2, size + 1) if size % d == 0]
        radix = max((d for d in divisors if d <= most), default=divisors[0])
        yield radix
        size //= radix
