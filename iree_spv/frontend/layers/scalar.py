"""Scalar expressions with a sign and with operators, so that an op's body reads as its formula."""

from __future__ import annotations

from dataclasses import dataclass
from typing import Any, TypeAlias

import numpy as np

from iree_spv.dtypes import DType
from iree_spv.errors import InputError
from iree_spv.ir import expr, semantics
from iree_spv.ir.expr import Expr

Operand: TypeAlias = "Scalar | float"

# The op for floats, for signed integers and for unsigned ones.
_SPELLINGS = {
    "add": ("addf", "addi", "addi"),
    "sub": ("subf", "subi", "subi"),
    "mul": ("mulf", "muli", "muli"),
    "div": ("divf", "divsi", "divui"),
    "rem": ("remf", "remsi", "remui"),
    "max": ("maximumf", "maxsi", "maxui"),
    "min": ("minimumf", "minsi", "minui"),
    "pow": ("powf", "ipowi", "ipowi"),
}


def spell(op: str, dtype: DType, unsigned: bool) -> str:
    """MLIR's name for an op such as "max" on a type; a name that is MLIR's already stays."""
    kind = 0 if dtype.is_float else 2 if unsigned or dtype is DType.i1 else 1
    return _SPELLINGS[op][kind] if op in _SPELLINGS else op


def type_name(dtype: DType, unsigned: bool) -> str:
    return f"u{dtype.bits}" if unsigned else str(dtype)


def numpy_type(dtype: DType, unsigned: bool) -> np.dtype[Any]:
    return dtype.unsigned_numpy if unsigned else dtype.numpy


def computing_type(dtype: DType) -> DType:
    return DType.f32 if dtype.is_float and dtype.bits < 32 else dtype


@dataclass(frozen=True)
class Scalar:
    """One element. A Python number beside it takes its type; integer `/` truncates."""

    expr: Expr
    unsigned: bool = False

    @property
    def dtype(self) -> DType:
        return self.expr.dtype

    def like(self, other: Operand) -> Scalar:
        """`other`, which must have this type or be a Python number."""
        if not isinstance(other, Scalar):
            if not self._holds(other):
                raise InputError(f"the number {other} does not fit the type {self._type}")
            return Scalar(expr.const(other, self.dtype), self.unsigned)
        if other._type != self._type:
            raise InputError(f"operands must have one type, not {self._type} and {other._type}")
        return other

    def call(self, op: str, *others: Operand) -> Scalar:
        """Apply an op of `semantics`, or one that `spell` knows."""
        name = spell(op, self.dtype, self.unsigned)
        if self.dtype.is_float != (name in semantics.FLOAT_OPS):
            wanted = "an integer" if self.dtype.is_float else "a float"
            raise InputError(f"{op} needs {wanted} type, not {self._type}")
        operands = [self.like(other).expr for other in others]
        return Scalar(expr.apply(name, self.expr, *operands), self.unsigned)

    def compare(self, relation: str, other: Operand) -> Scalar:
        """One of eq, ne, lt, le, gt and ge. With a NaN, only ne holds."""
        if self.dtype.is_float:
            prefix = "u" if relation == "ne" else "o"
        else:
            prefix = "" if relation in ("eq", "ne") else "u" if self._has_no_sign else "s"
        return Scalar(expr.compare(prefix + relation, self.expr, self.like(other).expr))

    def where(self, condition: Scalar, otherwise: Operand) -> Scalar:
        """This value where the condition holds, else the other."""
        if condition.dtype is not DType.i1:
            raise InputError(f"a condition must be boolean, not {condition._type}")
        chosen = expr.select(condition.expr, self.expr, self.like(otherwise).expr)
        return Scalar(chosen, self.unsigned)

    def to(self, dtype: DType, unsigned: bool = False) -> Scalar:
        """Convert as C does."""
        if dtype is DType.i1:
            return self if self.dtype is dtype else self.compare("ne", 0)
        no_sign = unsigned if self.dtype.is_float else self._has_no_sign
        return Scalar(expr.convert(self.expr, dtype, unsigned=no_sign), unsigned)

    def widened(self) -> Scalar:
        return self.to(computing_type(self.dtype), self.unsigned)

    def clamp(self, low: Operand, high: Operand) -> Scalar:
        return self.call("max", low).call("min", high)

    def __add__(self, other: Operand) -> Scalar:
        return self.call("add", other)

    def __sub__(self, other: Operand) -> Scalar:
        return self.call("sub", other)

    def __mul__(self, other: Operand) -> Scalar:
        return self.call("mul", other)

    def __truediv__(self, other: Operand) -> Scalar:
        return self.call("div", other)

    def __rtruediv__(self, other: float) -> Scalar:
        return self.like(other) / self

    def __neg__(self) -> Scalar:
        return self.call("negf") if self.dtype.is_float else self.like(0) - self

    def __abs__(self) -> Scalar:
        return self if self._has_no_sign else self.call("absf" if self.dtype.is_float else "absi")

    def __lt__(self, other: Operand) -> Scalar:
        return self.compare("lt", other)

    def __gt__(self, other: Operand) -> Scalar:
        return self.compare("gt", other)

    def __invert__(self) -> Scalar:
        return self.call("xori", Scalar(expr.const(-1, self.dtype), self.unsigned))

    def _holds(self, number: float) -> bool:
        low = 0 if self._has_no_sign else -(1 << self.dtype.bits - 1)
        is_in_range = low <= number < low + (1 << self.dtype.bits)
        return self.dtype.is_float or (is_in_range and number % 1 == 0)

    @property
    def _has_no_sign(self) -> bool:
        return self.unsigned or self.dtype is DType.i1

    @property
    def _type(self) -> str:
        return type_name(self.dtype, self.unsigned)
