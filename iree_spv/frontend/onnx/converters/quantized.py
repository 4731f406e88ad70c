"""Quantisation, and the products of quantised tensors, which are summed exactly in i32."""

from __future__ import annotations

import numpy as np
from onnx import TensorProto

from iree_spv.dtypes import DType
from iree_spv.frontend.layers import algebra, movement
from iree_spv.frontend.layers.scalar import Scalar
from iree_spv.frontend.layers.value import Value, apply, cast, constant, require, widened
from iree_spv.frontend.onnx import protos
from iree_spv.frontend.onnx.converters.network import conv
from iree_spv.frontend.onnx.node import Call, converts
from iree_spv.index import ceil_div
from iree_spv.ir import build


@converts("QuantizeLinear")
def quantize(call: Call, x: Value, scale: Value, zero: Value | None = None) -> Value:
    call.skip("saturate")  # It concerns 8-bit floats alone.
    code, precision = call.get("output_dtype"), call.get("precision")
    stated = protos.zero(code or TensorProto.UINT8)
    require(not zero or not code or stated.type == zero.type, "output_dtype and zero point differ")
    scale, zero = _granular(call, x, scale), _granular(call, x, zero or stated)
    dtype = protos.element_type(precision)[0] if precision else scale.dtype
    dtype = dtype if dtype.is_float else DType.f32
    return rounded(apply(Scalar.__truediv__, cast(x, dtype), cast(scale, dtype)), zero)


@converts("DequantizeLinear")
def dequantize(call: Call, x: Value, scale: Value, zero: Value | None = None) -> Value:
    code = call.get("output_dtype")
    dtype = protos.element_type(code)[0] if code else scale.dtype
    require(dtype.is_float, f"output_dtype must be a float type, not {dtype}")
    steps, scale = centred(x, zero and _granular(call, x, zero)), _granular(call, x, scale)
    return apply(lambda a, b: a.to(b.dtype) * b, steps, scale, dtype=dtype)


@converts("DynamicQuantizeLinear")
def quantize_by_range(call: Call, x: Value) -> list[Value]:
    low, high = (
        movement.reshape(algebra.reduce(x, range(x.rank), op), ()) for op in ("min", "max")
    )
    low = apply(lambda element: element.call("min", 0), low)
    width = apply(lambda a, b: b.call("max", 0) - a, low, high)
    scale = apply(lambda element: (element / 255).where(element > 0, 1), width)
    zero = rounded(apply(lambda a, b: -a / b, low, scale), constant(np.zeros((), np.uint8)))
    return [rounded(apply(Scalar.__truediv__, x, scale), zero), scale, zero]


@converts("ConvInteger")
def conv_integer(
    call: Call,
    x: Value,
    weight: Value,
    x_zero: Value | None = None,
    weight_zero: Value | None = None,
    bias: Value | None = None,
) -> Value:
    x = centred(x, x_zero and movement.reshape(x_zero, ()))
    weight = centred(weight, weight_zero and per_axis(weight, weight_zero, 0))
    return conv(call, x, weight, bias)


@converts("QLinearConv")
def quantized_conv(call: Call, x: Value, *inputs: Value) -> Value:
    x_scale, x_zero, weight, weight_scale, weight_zero, scale, zero, *bias = inputs
    total = conv_integer(call, x, weight, x_zero, weight_zero, *bias)
    x_scale, weight_scale = movement.reshape(x_scale, ()), per_axis(total, weight_scale, 1)
    return rescaled(total, apply(Scalar.__mul__, x_scale, weight_scale), scale, zero)


@converts("MatMulInteger")
def matmul_integer(
    call: Call, a: Value, b: Value, a_zero: Value | None = None, b_zero: Value | None = None
) -> Value:
    a_zero, b_zero = a_zero and _per_line(a, a_zero, -2), b_zero and _per_line(b, b_zero, -1)
    return algebra.matmul(centred(a, a_zero), centred(b, b_zero))


@converts("QLinearMatMul")
def quantized_matmul(call: Call, a: Value, *inputs: Value) -> Value:
    a_scale, a_zero, b, b_scale, b_zero, scale, zero = inputs
    total = matmul_integer(call, a, b, a_zero, b_zero)
    factor = apply(Scalar.__mul__, widened(_per_line(a, a_scale, -2)), _per_line(b, b_scale, -1))
    return rescaled(total, factor, scale, zero)


def centred(x: Value, zero: Value | None) -> Value:
    """`x - zero` in i32. `rewrites.quantized` takes a product of such back to bytes."""
    if zero is None:
        return cast(x, DType.i32)
    return apply(lambda a, b: a.to(DType.i32) - b.to(DType.i32), x, zero)


def rounded(x: Value, zero: Value) -> Value:
    """The nearest integer plus the zero point, saturated to the zero point's type."""
    require(
        not zero.dtype.is_float and zero.dtype.bits in (8, 16), f"cannot quantise to {zero.type}"
    )
    bits = 4 if isinstance(zero, protos.Nibbles) else zero.dtype.bits
    low = 0 if zero.unsigned else -(1 << bits - 1)

    def formula(element: Scalar, point: Scalar) -> Scalar:
        shifted = element.call("roundeven") + point.to(element.dtype)
        return shifted.clamp(low, low + (1 << bits) - 1).to(zero.dtype, zero.unsigned)

    return zero.holding(apply(formula, x, zero).tensor)


def rescaled(total: Value, unit: Value, scale: Value, zero: Value) -> Value:
    """An i32 sum, in steps of `unit`, quantised again."""
    scale, zero = movement.reshape(scale, ()), movement.reshape(zero, ())
    factor = apply(Scalar.__truediv__, unit, scale)
    scaled = apply(lambda a, b: a.to(b.dtype) * b, total, factor)
    require(scaled.shape == total.shape, f"the scales do not broadcast to the product {total}")
    return rounded(scaled, zero)


def per_axis(x: Value, parameter: Value, axis: int) -> Value:
    """One number, or one for each position along an axis, shaped to broadcast against `x`."""
    if parameter.tensor.size == 1:
        return movement.reshape(parameter, ())
    axis = x.axis(axis)
    fits = parameter.shape == (x.shape[axis],)
    require(fits, f"{parameter} must hold one number, or one for each along axis {axis} of {x}")
    return movement.along(parameter, axis, x.rank)


def _per_line(x: Value, parameter: Value, axis: int) -> Value:
    """As `per_axis`, for the rows or columns of matrices, which may each have their own."""
    if parameter.rank < 2 or parameter.tensor.size == 1:
        return per_axis(x, parameter, axis)
    movement.broadcast(parameter, x.shape)  # Refuses a parameter that does not fit.
    return parameter


def _granular(call: Call, x: Value, parameter: Value) -> Value:
    """A scale or zero point that is per tensor, per axis or per block, shaped to broadcast."""
    axis, block = call.get("axis", 1), call.get("block_size")
    if not block or parameter.tensor.size == 1:
        return per_axis(x, parameter, axis)
    blocks = [block if k == x.axis(axis) else 1 for k in range(x.rank)]
    shape = tuple(ceil_div(extent, size) for extent, size in zip(x.shape, blocks, strict=True))
    require(
        block > 0 and parameter.shape == shape, f"{parameter} does not fit blocks of {block} of {x}"
    )
    pairs = zip(build.point(x.shape), blocks, strict=True)
    return movement.view(parameter, x.shape, [index // size for index, size in pairs])
