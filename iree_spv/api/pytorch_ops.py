"""ONNX for the ops whose values PyTorch's exporter changes, as with `log(1 + x)` for `log1p`."""

from __future__ import annotations

import functools
import math
from collections.abc import Callable
from typing import Any

import torch
from onnxscript import BOOL, FLOAT
from onnxscript import opset18 as op
from onnxscript.function_libs.torch_lib.ops import core
from onnxscript.function_libs.torch_lib.tensor_typing import TFloat, TReal

_aten = torch.ops.aten


def _in_f32(formula: Callable[..., TFloat]) -> Callable[..., TFloat]:
    """Narrower floats are widened, and rounded once at the end. Doubles stay."""

    @functools.wraps(formula)
    def translate(x: TFloat, *others: TFloat) -> TFloat:
        wide = op.Cast(x, to=FLOAT.dtype) if x.dtype.bitwidth < 32 else x
        return op.CastLike(formula(wide, *(op.CastLike(it, wide) for it in others)), x)

    return translate


@_in_f32
def _log1p(x: TFloat) -> TFloat:
    near_zero = op.Mul(op.Atanh(op.Div(x, op.Add(x, 2.0))), 2.0)
    return op.Where(op.Less(op.Abs(x), 0.5), near_zero, op.Log(op.Add(x, 1.0)))


@_in_f32
def _expm1(x: TFloat) -> TFloat:
    return op.Mul(op.Tanh(op.Mul(x, 0.5)), op.Add(op.Exp(x), 1.0))


@_in_f32
def _logaddexp2(a: TFloat, b: TFloat) -> TFloat:
    total = op.Add(*(op.Exp(op.Mul(x, math.log(2))) for x in (a, b)))
    return op.Div(op.Log(total), math.log(2))


@_in_f32
def _floor_of_exact_quotient(a: TFloat, b: TFloat) -> TFloat:
    rest = op.Mod(a, b, fmod=1)
    whole = op.Round(op.Div(op.Sub(a, rest), b))
    floored = op.Where(op.Less(op.Mul(op.Sign(rest), b), 0.0), op.Sub(whole, 1.0), whole)
    return op.Where(op.Equal(b, 0.0), op.Div(a, b), floored)


def _floor_divide(a: TReal, b: TReal) -> TReal:
    if a.dtype.is_integer() or a.dtype.bitwidth == 64:  # Devices have no remainder of doubles.
        return core.aten_floor_divide(a, b)
    return _floor_of_exact_quotient(a, b)


def _divide(a: TReal, b: TReal, rounding_mode: str | None = None) -> TReal:
    """The exporter rounds the quotient first, and that of integers in f32."""
    if rounding_mode == "floor":
        return _floor_divide(a, b)
    if rounding_mode == "trunc" and a.dtype.is_integer():
        return op.Div(a, b)
    return core.aten_div_mode(a, b, rounding_mode)


def _signbit(x: TReal) -> BOOL:
    """The reciprocal shows the sign of a zero."""
    wide = op.Cast(x, to=FLOAT.dtype)
    return op.Less(op.Where(op.Equal(wide, 0.0), op.Reciprocal(wide), wide), 0.0)


def _refused(name: str) -> Callable[..., Any]:
    def refuse(x: TFloat, dim: int = 0) -> TFloat:
        raise NotImplementedError(f"its formula for {name} overflows; compute that in PyTorch")

    return refuse


TRANSLATIONS = {
    _aten.log1p.default: _log1p,
    _aten.expm1.default: _expm1,
    _aten.special_expm1.default: _expm1,
    _aten.logaddexp2.default: _logaddexp2,
    _aten.floor_divide.default: _floor_divide,
    _aten.floor_divide.Scalar: _floor_divide,
    _aten.div.Tensor_mode: _divide,
    _aten.div.Scalar_mode: _divide,
    _aten.signbit.default: _signbit,
    torch.ops.prims.signbit.default: _signbit,  # For copysign.
    _aten.logcumsumexp.default: _refused("logcumsumexp"),
    _aten.special_erfcx.default: _refused("erfcx"),
    _aten.special_log_ndtr.default: _refused("log_ndtr"),
}
