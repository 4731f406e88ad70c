"""Python's operators on expressions, so that an op's body or a rewrite reads as its formula."""

from __future__ import annotations

from typing import Self

from iree_spv.dtypes import DType
from iree_spv.ir import expr
from iree_spv.ir.expr import Expr

# The operation for floats, for signed integers and for unsigned ones.
_SPELLINGS = {
    "add": ("addf", "addi", "addi"),
    "sub": ("subf", "subi", "subi"),
    "mul": ("mulf", "muli", "muli"),
    "div": ("divf", "divsi", "divui"),
    "rem": ("remf", "remsi", "remui"),
    "max": ("maximumf", "maxsi", "maxui"),
    "min": ("minimumf", "minsi", "minui"),
    "pow": ("powf", "ipowi", "ipowi"),
    "shr": ("shrsi", "shrsi", "shrui"),
    "eq": ("oeq", "eq", "eq"),
    "ne": ("une", "ne", "ne"),
    **{name: (f"o{name}", f"s{name}", f"u{name}") for name in ("lt", "le", "gt", "ge")},
}


def spell(op: str, dtype: DType, unsigned: bool) -> str:
    """MLIR's name for "max", "lt" or the like on a type; a name that is MLIR's already stays."""
    kind = 0 if dtype.is_float else 2 if unsigned or dtype is DType.i1 else 1
    return _SPELLINGS[op][kind] if op in _SPELLINGS else op


class Formula:
    """An expression and its sign. A number beside it takes its type; integer `/` truncates."""

    __slots__ = ("expr", "unsigned")

    def __init__(self, value: Expr, unsigned: bool = False) -> None:
        self.expr, self.unsigned = value, unsigned

    @property
    def dtype(self) -> DType:
        return self.expr.dtype

    def like(self, other: Self | float) -> Self:
        """`other`; a number becomes a literal of this type."""
        if isinstance(other, Formula):
            return other
        return type(self)(expr.const(other, self.expr.dtype), self.unsigned)

    def call(self, op: str, *others: Self | float) -> Self:
        """Apply an operation of `semantics`, or one that `spell` knows."""
        operands = [self.like(other).expr for other in others]
        name = spell(op, self.expr.dtype, self.unsigned)
        return type(self)(expr.apply(name, self.expr, *operands), self.unsigned)

    def compare(self, relation: str, other: Self | float) -> Self:
        """By a predicate of MLIR's, or by eq, ne, lt, le, gt or ge. With a NaN, only ne holds."""
        predicate = spell(relation, self.dtype, self.unsigned)
        return type(self)(expr.compare(predicate, self.expr, self.like(other).expr))

    def where(self, condition: Self, otherwise: Self | float) -> Self:
        """This value where the condition holds, else the other."""
        chosen = expr.select(condition.expr, self.expr, self.like(otherwise).expr)
        return type(self)(chosen, self.unsigned)

    def clamp(self, low: Self | float, high: Self | float) -> Self:
        return self.call("max", low).call("min", high)

    def __add__(self, other: Self | float) -> Self:
        return self.call("add", other)

    def __sub__(self, other: Self | float) -> Self:
        return self.call("sub", other)

    def __mul__(self, other: Self | float) -> Self:
        return self.call("mul", other)

    def __truediv__(self, other: Self | float) -> Self:
        return self.call("div", other)

    def __and__(self, other: Self | float) -> Self:
        return self.call("andi", other)

    def __or__(self, other: Self | float) -> Self:
        return self.call("ori", other)

    def __xor__(self, other: Self | float) -> Self:
        return self.call("xori", other)

    def __lshift__(self, other: Self | float) -> Self:
        return self.call("shli", other)

    def __rshift__(self, other: Self | float) -> Self:
        return self.call("shr", other)

    def __lt__(self, other: Self | float) -> Self:
        return self.compare("lt", other)

    def __le__(self, other: Self | float) -> Self:
        return self.compare("le", other)

    def __gt__(self, other: Self | float) -> Self:
        return self.compare("gt", other)

    def __ge__(self, other: Self | float) -> Self:
        return self.compare("ge", other)

    def __rsub__(self, other: float) -> Self:
        return self.like(other) - self

    def __rtruediv__(self, other: float) -> Self:
        return self.like(other) / self

    def __neg__(self) -> Self:
        return self.call("negf") if self.dtype.is_float else 0 - self

    def __abs__(self) -> Self:
        return self.call("absf" if self.dtype.is_float else "absi")

    def __invert__(self) -> Self:
        return self ^ type(self)(expr.const(-1, self.dtype), self.unsigned)
