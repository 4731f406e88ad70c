"""Sums about a centre that an earlier reduction of the same data gives.

The data can be reduced in parts, each about its own centre, and the sums moved afterwards:

    variance   sum((x - mean)**2)  = sum over parts of  s + n * (mean of the part - mean)**2
    softmax    sum(exp(x - max))   = sum over parts of  s * exp(max of the part - max)

Here `s` is the part's own sum and `n` its length. No step subtracts two large sums.
"""

from __future__ import annotations

from dataclasses import dataclass

import numpy as np

from iree_spv.dtypes import DType
from iree_spv.flow.stage import Stage
from iree_spv.index import Index, maximum
from iree_spv.ir import expr
from iree_spv.ir.expr import Expr


@dataclass(frozen=True)
class Centred:
    first: Expr  # The accumulator of the earlier reduction.
    centre: Expr  # What the later one subtracts, which is made from that,
    data: Expr  # and what from, as a function of its loops.
    is_exponential: bool

    def about_part(self, update: Expr, steps: Index) -> Expr:
        """The later reduction's update, where both see only a part of so many steps."""
        return expr.substitute([update], values={self.centre: self._of_part(self.first, steps)})[0]

    def about_whole(self, total: Expr, first: Expr, steps: Index) -> Expr:
        """What a part adds to the whole sum, given the results of its two reductions."""
        shift = expr.apply("subf", self._of_part(first, steps), self.centre)
        if self.is_exponential:
            return expr.apply("mulf", total, expr.apply("exp", shift))
        square = expr.apply("mulf", shift, shift)
        return expr.apply("addf", total, expr.apply("mulf", self._count(steps), square))

    def _of_part(self, first: Expr, steps: Index) -> Expr:
        first = expr.convert(first, self.centre.dtype)
        if self.is_exponential:  # A part that is masked throughout must give 0, and not NaN.
            return expr.apply("maxnumf", first, lowest(first.dtype))
        # At a small run-time size, the last parts are empty.
        return expr.apply(
            "divf", first, self._count(steps if steps.is_fixed else maximum(steps, 1))
        )

    def _count(self, steps: Index) -> Expr:
        return expr.convert(expr.position(steps), self.centre.dtype)


def lowest(dtype: DType) -> Expr:
    return expr.const(np.finfo(dtype.numpy).min, dtype)


def _is_uniform(leaf: Expr) -> bool:
    """Whether it is a literal or a run-time size."""
    return leaf.op == "const" or (leaf.op == "position" and not leaf.index.terms)


def match_centred(first: Stage, second: Stage) -> Centred | None:
    """The two stages as one of the forms above, if they are."""
    forms = [
        it.reductions[0]
        for it in (first, second)
        if len(it.reductions or ()) == 1 and it.reductions
    ]
    extents = [[loop.extent for loop in it.reduction_loops] for it in (first, second)]
    if len(forms) != 2 or extents[0] != extents[1] or forms[1].combiner != "addf":
        return None
    term = forms[1].term
    is_exponential = term.op == "exp"
    is_square = term.op == "mulf" and len({second.with_operands(it) for it in term.args}) == 1
    is_square |= term.op == "powf" and term.args[1] is expr.const(2, term.dtype)
    if not (is_exponential or is_square) or term.dtype.bits < 32 or term.args[0].op != "subf":
        return None
    pairs = zip(first.reduction_loops, second.reduction_loops, strict=True)
    point = {own.name: other.index for own, other in pairs}
    (data,) = expr.substitute([first.with_operands(forms[0].term)], point)
    (total,), (minuend, centre) = first.running, term.args[0].args
    if not data.dtype.is_float or second.with_operands(minuend) is not expr.convert(
        data, term.dtype
    ):
        return None
    if is_exponential:
        fits = forms[0].combiner in ("maximumf", "maxnumf") and centre is expr.convert(
            total, term.dtype
        )
    else:
        leaves = {e for e in expr.walk([centre]) if not (e.args or _is_uniform(e))}
        fits = forms[0].combiner == "addf" and leaves == {total}
    is_only_use = total not in expr.walk([term, second.accumulators[0].initial], skip={centre})
    found = Centred(total, centre, second.with_operands(minuend), is_exponential)
    return found if fits and is_only_use else None
