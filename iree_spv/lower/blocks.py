"""Add a long f32 sum in blocks, so that its rounding errors do not pile up.

A running total that has grown far beyond its terms loses their low bits, and for equal terms
always in the same direction. With `n` terms in blocks of about `sqrt(n)`, no value takes part in
more than `2 * sqrt(n)` additions.
"""

from __future__ import annotations

import math
from collections.abc import Callable

from iree_spv.dtypes import DType
from iree_spv.index import linearize
from iree_spv.ir import expr
from iree_spv.ir.expr import Expr
from iree_spv.kernel import ir
from iree_spv.kernel.ir import Statement
from iree_spv.lower.accumulate import Accumulation
from iree_spv.lower.memory import gather
from iree_spv.lower.scope import Scope
from iree_spv.schedule.model import Role
from iree_spv.schedule.nest import UNROLLED

# Steps per accumulator, beyond which a sum is blocked. A matrix product has no registers to
# spare, and its terms have either sign, so that their errors mostly cancel.
_LONG_SUM = 256
_LONG_PRODUCT = 16384


def block_start(scope: Scope) -> Expr | None:
    """Whether a trip of the reduction's loops begins a block; None if the sum needs no blocks."""
    dispatch, axes = scope.dispatch, scope.nest.reduction
    forms = dispatch.reductions or ()
    kinds = {(form.combiner, form.term.dtype) for form in forms}
    if kinds != {("addf", DType.f32)} or scope.schedule.has(Role.FRAGMENT):
        return None
    counters = [(a.counter.index // a.step, a.trips) for a in axes if a.is_loop]
    counters += [(d.index, d.size) for a in axes for d in a.with_role(Role.SERIAL)]
    trips = math.prod(count for _, count in counters)
    unrolled = math.prod(subloop.size for axis in axes for subloop in axis.with_role(*UNROLLED))
    is_product = (
        dispatch.product and dispatch.product.left.value is not dispatch.product.right.value
    )
    if trips * unrolled <= (_LONG_PRODUCT if is_product else _LONG_SUM) or trips < 4:
        return None
    trip = linearize(*zip(*counters, strict=True))
    return expr.within(trip % (1 << math.isqrt(trips // unrolled + 4).bit_length() - 1), 1)


def started(values: list[Expr]) -> list[Expr]:
    """The running values of a blocked sum: those of the current block, then the totals."""
    return [*(_vector(lambda _: _ZERO, value) for value in values), *values]


def step(
    accumulation: Accumulation, begins: Expr, values: list[Expr]
) -> tuple[list[Statement], list[Expr]]:
    count = len(values) // 2
    blocks = [_vector(lambda x: expr.select(begins, _ZERO, x), it) for it in values[:count]]
    totals = [
        _vector(lambda x, y: expr.select(begins, expr.apply("addf", y, x), y), block, total)
        for block, total in zip(values[:count], values[count:], strict=True)
    ]
    statements, blocks = accumulation.step(blocks)
    return statements, blocks + totals


def finished(values: list[Expr]) -> list[Expr]:
    count = len(values) // 2
    return [expr.apply("addf", *pair) for pair in zip(values[count:], values[:count], strict=True)]


_ZERO = expr.const(-0.0, DType.f32)


def _vector(function: Callable[..., Expr], *values: Expr) -> Expr:
    """A scalar function, applied to each component."""
    if not values[0].shape:
        return function(*values)
    lanes = range(values[0].shape[0])
    return gather([function(*(ir.element(value, k) for value in values)) for k in lanes])
