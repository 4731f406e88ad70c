"""Formulas on a user's values, which check their types."""

from __future__ import annotations

from typing import Any, TypeAlias

import numpy as np

from iree_spv.dtypes import DType
from iree_spv.errors import InputError
from iree_spv.frontend import extents
from iree_spv.ir import expr, semantics
from iree_spv.ir.formula import Formula
from iree_spv.ir.formula import spell as spell
from iree_spv.sizes import Size

Operand: TypeAlias = "Scalar | float"


def type_name(dtype: DType, unsigned: bool) -> str:
    return f"u{dtype.bits}" if unsigned else str(dtype)


def numpy_type(dtype: DType, unsigned: bool) -> np.dtype[Any]:
    return dtype.unsigned_numpy if unsigned else dtype.numpy


def computing_type(dtype: DType) -> DType:
    return DType.f32 if dtype.is_float and dtype.bits < 32 else dtype


class Scalar(Formula):
    """One element of a user's tensor. Operands that do not fit together are an `InputError`."""

    def like(self, other: Operand) -> Scalar:
        """`other`, which must have this type or be a Python number or a size."""
        if not isinstance(other, Scalar):
            if not self._holds(other):
                raise InputError(f"the number {other} does not fit the type {self._type}")
            if isinstance(other, Size):
                return Scalar(extents.as_expr(other, self.dtype), self.unsigned)
            return Scalar(expr.const(other, self.dtype), self.unsigned)
        if other._type != self._type:
            raise InputError(f"operands must have one type, not {self._type} and {other._type}")
        return other

    def call(self, op: str, *others: Operand) -> Scalar:
        name = spell(op, self.dtype, self.unsigned)
        if self.dtype.is_float != (name in semantics.FLOAT_OPS):
            wanted = "an integer" if self.dtype.is_float else "a float"
            raise InputError(f"{op} needs {wanted} type, not {self._type}")
        return super().call(op, *others)

    def where(self, condition: Scalar, otherwise: Operand) -> Scalar:
        """This value where the condition holds, else the other."""
        if condition.dtype is not DType.i1:
            raise InputError(f"a condition must be boolean, not {condition._type}")
        return super().where(condition, otherwise)

    def to(self, dtype: DType, unsigned: bool = False) -> Scalar:
        """Convert as C does."""
        if dtype is DType.i1:
            return self if self.dtype is dtype else self.compare("ne", 0)
        no_sign = unsigned if self.dtype.is_float else self._has_no_sign
        return Scalar(expr.convert(self.expr, dtype, unsigned=no_sign), unsigned)

    def widened(self) -> Scalar:
        return self.to(computing_type(self.dtype), self.unsigned)

    def __abs__(self) -> Scalar:
        return self if self._has_no_sign else super().__abs__()

    def _holds(self, number: float) -> bool:
        low = 0 if self._has_no_sign else -(1 << self.dtype.bits - 1)
        return self.dtype.is_float or (
            low <= number < low + (1 << self.dtype.bits) and number % 1 == 0
        )

    @property
    def _has_no_sign(self) -> bool:
        return self.unsigned or self.dtype is DType.i1

    @property
    def _type(self) -> str:
        return type_name(self.dtype, self.unsigned)
