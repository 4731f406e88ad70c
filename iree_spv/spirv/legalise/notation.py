"""Python's operators on expressions, so that the rules read as formulas."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass
from typing import TypeAlias

from iree_spv.dtypes import DType
from iree_spv.ir import expr
from iree_spv.ir.expr import Expr
from iree_spv.kernel.ir import element
from iree_spv.spirv import machine


@dataclass(frozen=True, eq=False)
class Term:
    """An expression. A number beside it takes its type; integers compare and shift unsigned."""

    expr: Expr

    @property
    def dtype(self) -> DType:
        return self.expr.dtype

    def like(self, other: Operand) -> Term:
        return other if isinstance(other, Term) else Term(expr.const(other, self.dtype))

    def apply(self, op: str, *others: Operand) -> Term:
        return Term(expr.apply(op, self.expr, *[self.like(other).expr for other in others]))

    def glsl(self, name: str, *others: Operand) -> Term:
        return Term(machine.glsl(name, self.expr, *[self.like(other).expr for other in others]))

    def compare(self, predicate: str, other: Operand) -> Term:
        return Term(expr.compare(predicate, self.expr, self.like(other).expr))

    def cast(self, op: str, dtype: DType) -> Term:
        return Term(expr.cast(op, self.expr, dtype))

    def pick(self, chosen: Operand, otherwise: Operand) -> Term:
        """`chosen if self else otherwise`; one of the two must be a Term."""
        model = chosen if isinstance(chosen, Term) else otherwise
        assert isinstance(model, Term)
        return Term(expr.select(self.expr, model.like(chosen).expr, model.like(otherwise).expr))

    def _arithmetic(self, stem: str, other: Operand) -> Term:
        return self.apply(stem + ("f" if self.dtype.is_float else "i"), other)

    def _relation(self, name: str, other: Operand) -> Term:
        return self.compare(("o" if self.dtype.is_float else "u") + name, other)

    def equals(self, other: Operand) -> Term:
        return self.compare("oeq" if self.dtype.is_float else "eq", other)

    def __add__(self, other: Operand) -> Term:
        return self._arithmetic("add", other)

    def __sub__(self, other: Operand) -> Term:
        return self._arithmetic("sub", other)

    def __rsub__(self, other: float) -> Term:
        return self.like(other) - self

    def __mul__(self, other: Operand) -> Term:
        return self._arithmetic("mul", other)

    def __truediv__(self, other: Operand) -> Term:
        return self.apply("divf", other)

    def __rtruediv__(self, other: float) -> Term:
        return self.like(other) / self

    def __neg__(self) -> Term:
        return self.apply("negf") if self.dtype.is_float else 0 - self

    def __abs__(self) -> Term:
        return self.apply("absf" if self.dtype.is_float else "absi")

    def __and__(self, other: Operand) -> Term:
        return self.apply("andi", other)

    def __or__(self, other: Operand) -> Term:
        return self.apply("ori", other)

    def __xor__(self, other: Operand) -> Term:
        return self.apply("xori", other)

    def __invert__(self) -> Term:
        return self ^ -1

    def __lshift__(self, other: Operand) -> Term:
        return self.apply("shli", other)

    def __rshift__(self, other: Operand) -> Term:
        return self.apply("shrui", other)

    def __lt__(self, other: Operand) -> Term:
        return self._relation("lt", other)

    def __le__(self, other: Operand) -> Term:
        return self._relation("le", other)

    def __gt__(self, other: Operand) -> Term:
        return self._relation("gt", other)

    def __ge__(self, other: Operand) -> Term:
        return self._relation("ge", other)

    def __bool__(self) -> bool:
        raise TypeError("a Term has no truth value until the kernel runs")


Operand: TypeAlias = Term | float


def integer(value: int) -> Term:
    return Term(expr.const(value, DType.i32))


def real(value: float) -> Term:
    return Term(expr.const(value, DType.f32))


def polynomial(x: Term, coefficients: Sequence[float]) -> Term:
    """Horner's rule; the constant term comes first."""
    result = x.like(coefficients[-1])
    for coefficient in coefficients[-2::-1]:
        result = result * x + coefficient
    return result


def split(value: Expr) -> list[Term]:
    """The low and high words of a native i64 or f64."""
    if value.op == "const":
        return [integer(value.attr), integer(value.attr >> 32)]
    both = expr.node("reinterpret", DType.i32, (value,), None, (2,))
    return [Term(element(both, 0)), Term(element(both, 1))]


def is_nan(x: Term) -> Term:
    return x.compare("une", x)


def sign_word(x: Term) -> Term:
    """The 32 bits that hold the sign."""
    return x.cast("bitcast", DType.i32) if x.dtype is DType.f32 else split(x.expr)[1]


def is_negative(x: Term) -> Term:
    """Whether the sign bit is set, as it is for -0.0."""
    return sign_word(x).compare("slt", 0)
