"""Scans, such as the cumulative sum, as reductions over prefixes."""

from __future__ import annotations

import math
from collections.abc import Callable
from typing import TypeAlias

from iree_spv import sizes
from iree_spv.frontend.layers import movement
from iree_spv.frontend.layers.lookup import generate
from iree_spv.frontend.layers.scalar import Scalar
from iree_spv.frontend.layers.value import Value, require
from iree_spv.index import ceil_div, maximum
from iree_spv.ir import build, expr
from iree_spv.ir.expr import Expr
from iree_spv.ir.graph import Access, Loop, StructuredOp
from iree_spv.ir.reduction import match_reduction

# `combine(earlier, later)`, on two elements of one type.
Combiner: TypeAlias = Callable[[Expr, Expr], Expr]

MAX_STEPS = 1 << 32  # Of a fold in order, whose work grows with the square of the size.
_BLOCK = 16  # Elements of which each is folded with all before it.


def is_associative(combine: Combiner, like: Value) -> bool:
    """Whether the combiner is one operation such as a sum or a maximum."""
    earlier, later = expr.arg(0, like.dtype), expr.arg(1, like.dtype)
    form = match_reduction(combine(earlier, later), earlier, (earlier,))
    return form is not None and form.term is later


def scan(x: Value, axis: int, combine: Combiner) -> Value:
    """The inclusive scan: `y[0] = x[0]` and `y[i] = combine(y[i - 1], x[i])`, in the type of `x`.

    An exclusive scan is the inclusive one of its initial value followed by `x[:-1]`.
    """
    axis = x.axis(axis)
    extent = x.shape[axis]
    if extent in (0, 1) or not x.tensor.size:
        return x
    is_short = sizes.largest(extent) <= 2 * _BLOCK
    if is_short or not is_associative(combine, x):
        require(
            is_short or x.tensor.size * extent <= MAX_STEPS,
            f"axis {axis} of {x} is too long for a scan that must run in order; "
            "combine with one associative operation, such as a sum or a maximum",
        )
        return _fold_prefixes(x, axis, combine)
    # Scan each block, then the blocks' totals, and add to each block the total before it.
    outer, inner = math.prod(x.shape[:axis]), math.prod(x.shape[axis + 1 :])
    count = ceil_div(extent, _BLOCK)
    rows = movement.reshape(x, [outer, extent, inner])
    rows = movement.pad(rows, [0] * 3, [0, count * _BLOCK - extent, 0], x.filled(0))
    blocks = _fold_prefixes(movement.reshape(rows, [outer, count, _BLOCK, inner]), 2, combine)
    earlier = movement.Span(0, count - sizes.is_fixed(count))  # A range may have just one block.
    last = movement.take(blocks, {1: earlier, 2: range(_BLOCK - 1, _BLOCK)})
    totals = scan(last, 1, combine)
    row, block, _, column = build.point(blocks.shape)
    before = movement.view(totals, blocks.shape, [row, maximum(block - 1, 0), row * 0, column])

    def joined(total: Scalar, own: Scalar) -> list[Scalar]:
        whole = expr.select(expr.within(block, 1), own.expr, combine(total.expr, own.expr))
        return [Scalar(whole, x.unsigned)]

    (result,) = generate(blocks.shape, joined, [before, blocks])
    result = movement.reshape(result, rows.shape)
    return movement.reshape(movement.take(result, {1: movement.Span(0, extent)}), x.shape)


def _fold_prefixes(x: Value, axis: int, combine: Combiner) -> Value:
    """Each element of the result folds its whole prefix, in order."""
    here = build.point(x.shape)
    step = Loop("step", sizes.maximum(x.shape[axis] - 1, 1), is_reduction=True)
    later = Access(x.tensor, (*here[:axis], step.index + 1, *here[axis + 1 :]))
    first = movement.broadcast(movement.take(x, {axis: range(1)}), x.shape)
    element, running = expr.arg(0, x.dtype), expr.arg(1, x.dtype)
    is_in_prefix = expr.within(here[axis] - step.index - 1, x.shape[axis])
    op = StructuredOp(
        "linalg.generic",
        (*build.parallel_loops(x.shape), step),
        (later,),
        (Access(first.tensor, here),),
        (expr.select(is_in_prefix, combine(running, element), running),),
    )
    return x.holding(op.result)
