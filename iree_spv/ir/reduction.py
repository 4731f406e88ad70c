"""Recognise the reductions whose order is free."""

from __future__ import annotations

import math
from dataclasses import dataclass

from iree_spv.dtypes import DType
from iree_spv.ir import expr
from iree_spv.ir.expr import Expr


@dataclass(frozen=True)
class Reduction:
    """`accumulator = combiner(accumulator, term)`, with an associative, commutative combiner."""

    combiner: str
    term: Expr

    @property
    def identity(self) -> Expr:
        return identity(self.combiner, self.term.dtype)


def identity(combiner: str, dtype: DType) -> Expr:
    """The value that a combiner leaves its other operand unchanged with."""
    highest = (1 << dtype.bits - 1) - 1
    return expr.const((_IDENTITIES | {"minsi": highest, "maxsi": ~highest})[combiner], dtype)


def match_reduction(update: Expr, accumulator: Expr, every: tuple[Expr, ...]) -> Reduction | None:
    """The form of one accumulator's update, unless it depends on order or on `every` other."""
    match update.op, update.args:
        case "select", (guard, chosen, otherwise) if accumulator in (chosen, otherwise):
            inner = match_reduction(
                otherwise if chosen is accumulator else chosen, accumulator, every
            )
            if inner is None:
                return None
            terms = (inner.identity, inner.term)
            found = Reduction(
                inner.combiner,
                expr.select(guard, *(terms if chosen is accumulator else terms[::-1])),
            )
        case combiner, (left, right) if combiner in _IDENTITIES and accumulator in (left, right):
            found = Reduction(combiner, right if left is accumulator else left)
        case _:
            return None
    return None if any(e in every for e in expr.walk([found.term])) else found


_IDENTITIES: dict[str, float] = {
    **dict.fromkeys(("addi", "ori", "xori", "maxui", "minsi", "maxsi"), 0),
    **dict.fromkeys(("mulf", "muli"), 1),
    **dict.fromkeys(("andi", "minui"), -1),
    **dict.fromkeys(("maxnumf", "minnumf"), math.nan),
    "addf": -0.0,
    "maximumf": -math.inf,
    "minimumf": math.inf,
}
