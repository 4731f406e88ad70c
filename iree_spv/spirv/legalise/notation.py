"""Formulas on the device's words, and the small ones that many rules share."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Self, TypeAlias

from iree_spv.dtypes import DType
from iree_spv.ir import expr
from iree_spv.ir.expr import Expr
from iree_spv.ir.formula import Formula
from iree_spv.kernel import ir
from iree_spv.kernel.ir import element
from iree_spv.spirv import machine


class Term(Formula):
    """A formula on the device's words. Integers compare and shift unsigned."""

    __slots__ = ()

    def __init__(self, value: Expr, unsigned: bool = True) -> None:
        self.expr, self.unsigned = value, unsigned

    apply = Formula.call

    def glsl(self, name: str, *others: Operand) -> Term:
        return Term(machine.glsl(name, self.expr, *[self.like(other).expr for other in others]))

    def cast(self, op: str, dtype: DType) -> Term:
        return Term(expr.cast(op, self.expr, dtype))

    def pick(self, chosen: Operand, otherwise: Operand) -> Term:
        """`chosen if self else otherwise`; one of the two must be a Term."""
        model = chosen if isinstance(chosen, Term) else otherwise
        assert isinstance(model, Term)
        return model.like(chosen).where(self, otherwise)

    def equals(self, other: Operand) -> Term:
        return self.compare("eq", other)

    def strict(self) -> Term:
        return Term(self.expr)

    def loose(self) -> Term:
        """The same value, as the start of a formula whose last digits do not matter."""
        return _Loose(self.expr)

    def __bool__(self) -> bool:
        raise TypeError("a Term has no truth value until the kernel runs")


class _Loose(Term):
    """Its sums and products, and theirs in turn, are `relaxed`."""

    def call(self, op: str, *others: Self | float) -> Self:
        result = super().call(op, *others).expr
        is_new = result.op in ir.RELAXABLE and self.expr in result.args
        return type(self)(ir.relaxed(result) if is_new else result)


Operand: TypeAlias = Term | float


def integer(value: int) -> Term:
    return Term(expr.const(value, DType.i32))


def real(value: float) -> Term:
    return Term(expr.const(value, DType.f32))


def polynomial(x: Term, coefficients: Sequence[float]) -> Term:
    """Horner's rule; the constant term comes first."""
    result = x.like(coefficients[-1])
    for coefficient in coefficients[-2::-1]:
        result = Term(ir.multiply_add(result.expr, x.expr, x.like(coefficient).expr))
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
