"""The quantized ops of the domain com.microsoft, which onnxruntime's quantizer writes.

Each is its float op between a dequantization and a quantization, as their specifications say.
`rewrites.quantized` then finds the integer products and the moves of bytes.
"""

from __future__ import annotations

from collections.abc import Callable, Mapping
from functools import reduce
from typing import Any

from onnx.defs import OpSchema

from iree_spv.dtypes import DType
from iree_spv.frontend.layers import activations, algebra, lookup, movement
from iree_spv.frontend.layers.scalar import Scalar
from iree_spv.frontend.layers.value import Value, apply, cast, require, widened
from iree_spv.frontend.onnx.converters import network, quantized
from iree_spv.frontend.onnx.node import Call, converts, declare
from iree_spv.index import ceil_div
from iree_spv.ir import build, expr
from iree_spv.ir.graph import Access

_KIND = OpSchema.AttrType
_FLOATS = ["float", "float16", "bfloat16"]
_BYTES = ["uint8", "int8"]
_INTEGERS = [*_BYTES, "uint4", "int4", "uint16", "int16"]
_TYPES = {
    **dict.fromkeys(("T", "TB", "TY"), _BYTES),
    "F": ["float"],
    "I": ["int32"],
    "B": ["bool"],
    "V": [*_BYTES, "float"],
}
_RESULT = {"Y_scale": "F", "Y_zero_point?": "T"}


def _encoded(name: str, kind: str = "T") -> dict[str, str]:
    return {name: kind, f"{name}_scale": "F", f"{name}_zero_point?": kind}


def _declare(name: str, inputs: Mapping[str, str], **attributes: Any) -> str:
    return declare(f"com.microsoft.{name}", inputs, _TYPES, attributes)


_UNARY, _BINARY = _encoded("X") | _RESULT, _encoded("A") | _encoded("B") | _RESULT

for _name, _convert, _inputs in (
    ("QuantizeLinear", quantized.quantize, {"x": "F", "y_scale": "F", "y_zero_point?": "T"}),
    ("DequantizeLinear", quantized.dequantize, _encoded("x")),
):
    _types = {"T": [*_INTEGERS, "int32"], "F": ["float16", "float"]}
    converts(declare(f"com.microsoft.{_name}", _inputs, _types, {"axis": 1}))(_convert)


@converts(_declare("QLinearAdd", _BINARY), _declare("QLinearMul", _BINARY))
def arithmetic(call: Call, a: Value, *inputs: Any) -> Value:
    formula = Scalar.__add__ if call.op == "QLinearAdd" else Scalar.__mul__
    return _encode(apply(formula, _decode(a, *inputs[:2]), _decode(*inputs[2:5])), a, *inputs[5:])


@converts(_declare("QLinearSigmoid", _UNARY))
def sigmoid(call: Call, *inputs: Any) -> Value:
    return _unary(lambda x: apply(activations.sigmoid, x), *inputs)


@converts(_declare("QLinearLeakyRelu", _UNARY, alpha=0.01))
def leaky_relu(call: Call, *inputs: Any) -> Value:
    alpha = call.get("alpha")
    return _unary(lambda x: apply(lambda e: activations.leaky_relu(e, alpha), x), *inputs)


@converts(_declare("QLinearSoftmax", _UNARY, axis=-1, opset=_KIND.INT))
def softmax(call: Call, x: Value, *inputs: Any) -> Value:
    axis, opset = x.axis(call.get("axis")), call.get("opset")
    require(opset, "the attribute 'opset' is missing")
    axes = [axis] if opset >= 13 else range(axis, x.rank)
    return _unary(lambda real: algebra.softmax(real, axes), x, *inputs)


@converts(_declare("QLinearReduceMean", _UNARY, axes=_KIND.INTS, keepdims=1))
def reduce_mean(call: Call, x: Value, *inputs: Any) -> Value:
    axes = call.integers("axes") or range(x.rank)
    mean = _unary(lambda real: algebra.mean(real, axes), x, *inputs)
    return mean if call.get("keepdims") else movement.squeeze(mean, axes)


@converts(_declare("QLinearGlobalAveragePool", _UNARY, channels_last=0))
def global_average_pool(call: Call, x: Value, *inputs: Any) -> Value:
    axes = range(1, x.rank - 1) if call.get("channels_last") else range(2, x.rank)
    return _unary(lambda real: algebra.mean(real, axes), x, *inputs)


@converts(
    _declare(
        "QLinearAveragePool",
        _UNARY,
        auto_pad="NOTSET",
        **dict.fromkeys(("ceil_mode", "channels_last", "count_include_pad"), 0),
        **dict.fromkeys(("kernel_shape", "pads", "strides"), _KIND.INTS),
    )
)
def average_pool(call: Call, *inputs: Any) -> Value:
    def pool(x: Value) -> Value:
        if not call.get("channels_last"):
            return network.average_pool(call, x)
        first = movement.transpose(x, [0, x.rank - 1, *range(1, x.rank - 1)])
        return movement.transpose(network.average_pool(call, first), [0, *range(2, x.rank), 1])

    return _unary(pool, *inputs)


@converts(_declare("QLinearWhere", {"condition": "B"} | _BINARY))
def where(call: Call, condition: Value, a: Value, *inputs: Any) -> Value:
    chosen, otherwise = _decode(a, *inputs[:2]), _decode(*inputs[2:5])
    return _encode(apply(Scalar.where, chosen, condition, otherwise), a, *inputs[5:])


@converts(
    _declare("QLinearConcat", {"Y_scale": "F", "Y_zero_point": "T", "X*": "V"}, axis=_KIND.INT)
)
def concat(call: Call, scale: Value, zero: Value, *inputs: Value) -> Value:
    require(call.get("axis") is not None, "the attribute 'axis' is missing")
    triples = [inputs[first : first + 3] for first in range(0, len(inputs), 3)]
    fits = all([x.type for x in own] == [zero.type, "f32", zero.type] for own in triples)
    require(fits, f"each input must be a {zero.type} tensor, its scale and its zero point")
    whole = movement.concat([_decode(*triple) for triple in triples], call.get("axis"))
    return _encode(whole, zero, scale, zero)


@converts(
    _declare(
        "QGemm",
        _encoded("A") | _encoded("B", "TB") | {"C?": "I", "Y_scale?": "F", "Y_zero_point?": "TY"},
        alpha=1.0,
        transA=0,
        transB=0,
    )
)
def gemm(call: Call, a: Value, *inputs: Any) -> Value:
    given: list[Any] = [*inputs, *[None] * (8 - len(inputs))]
    a_scale, a_zero, b, b_scale, b_zero, bias, scale, zero = given
    require(a.rank == b.rank == 2, f"{a} and {b} must be matrices")
    a = movement.transpose(a, (1, 0)) if call.get("transA") else a
    b = movement.transpose(b, (1, 0)) if call.get("transB") else b
    left = quantized.centred(a, a_zero and movement.reshape(a_zero, ()))
    total = algebra.matmul(
        left, quantized.centred(b, b_zero and quantized.per_axis(b, b_zero, 1)), bias
    )
    alpha, b_scale = call.get("alpha"), quantized.per_axis(total, b_scale, 1)
    factor = apply(lambda p, q: p * alpha * q, movement.reshape(a_scale, ()), b_scale)
    scale = movement.reshape(scale or a_scale.filled(1), ())
    if zero is None:  # It alone decides the result's type, as in onnxruntime.
        return apply(lambda sum_, by, unit: sum_.to(DType.f32) * (by / unit), total, factor, scale)
    return quantized.rescaled(total, factor, scale, zero)


@converts(
    declare(
        "com.microsoft.MatMulNBits",
        {"A": "F", "B": "U", "scales": "F", "zero_points?": "Z", "g_idx?": "I", "bias?": "F"},
        {"F": _FLOATS, "U": ["uint8"], "Z": ["uint8", *_FLOATS], "I": ["int32"]},
        dict.fromkeys(("K", "N", "block_size"), 0)
        | {"bits": 4, "accuracy_level": 0, "weight_prepacked": 0},
    )
)
def matmul_packed(
    call: Call, a: Value, packed: Value, scales: Value, *inputs: Value | None
) -> Value:
    """The weights are unpacked within the product, so they stay packed in memory."""
    zeros, order, bias = (*inputs, None, None, None)[:3]
    call.skip("accuracy_level")  # It allows less accuracy, and asks for none.
    call.choice("weight_prepacked", [0])
    require(order is None, "g_idx is not supported: quantize without reordering the rows")
    bits, (k, n, size) = call.choice("bits", (2, 4, 8)), map(call.get, ("K", "N", "block_size"))
    fits = a.shape[-1:] == (k,) and min(k, n, size) > 0 and size % 16 == 0
    require(fits, f"{a} does not fit K={k}, N={n} and block_size={size}")
    blocks, per_byte = ceil_div(k, size), 8 // bits
    steps, shape = [blocks, size // per_byte], [*a.shape[:-1], n]
    *row, column, block, byte = build.point([*shape, *steps])

    def code(stored: Scalar, number: Scalar | int) -> Scalar:
        whole = stored.to(DType.i8, unsigned=True).to(DType.i32)
        return whole.call("shr", whole.like(number) * bits).call("andi", 2**bits - 1)

    scales = movement.reshape(widened(scales), [n, blocks])
    if zeros and not zeros.dtype.is_float:
        line, place = build.point(scales.shape)
        stored = movement.reshape(zeros, [n, ceil_div(blocks, per_byte)])
        spread = movement.view(stored, scales.shape, [line, place // per_byte])
        zeros = apply(lambda both: code(both, lookup.at(place % per_byte)), spread)
    zeros = cast(zeros, scales.dtype) if zeros else scales.filled(2 ** (bits - 1), scales.shape)
    padding = [*[0] * (a.rank - 1), blocks * size - k]
    left = movement.pad(widened(a), [0] * a.rank, padding, scales.filled(0))
    accesses = [
        Access(movement.reshape(packed, [n, *steps]).tensor, (column, block, byte)),
        *(
            Access(movement.reshape(x, scales.shape).tensor, (column, block))
            for x in (scales, zeros)
        ),
        *(Access(left.tensor, (*row, block * size + byte * per_byte + j)) for j in range(per_byte)),
    ]

    def term(
        _: object, codes: Scalar, scale: Scalar, zero: Scalar, *own: Scalar
    ) -> tuple[Scalar, Scalar]:
        products = [x * (code(codes, j).to(zero.dtype) - zero) for j, x in enumerate(own)]
        return Scalar(expr.TRUE), reduce(Scalar.__add__, products) * scale

    total = lookup.fold(shape, steps, "add", term, [], accesses)
    addend = movement.reshape(bias, [n]) if bias else a.filled(-0.0)
    return apply(Scalar.__add__, total, addend, dtype=a.dtype)


def _unary(function: Callable[[Value], Value], x: Value, *parameters: Any) -> Value:
    return _encode(function(_decode(x, *parameters[:2])), x, *parameters[2:])


def _decode(x: Value, scale: Value, zero: Value | None) -> Value:
    centred = quantized.centred(x, zero and movement.reshape(zero, ()))
    return apply(lambda a, b: a.to(b.dtype) * b, centred, movement.reshape(scale, ()))


def _encode(x: Value, like: Value, scale: Value, zero: Value | None = None) -> Value:
    steps = apply(Scalar.__truediv__, x, movement.reshape(scale, ()))
    return quantized.rounded(steps, movement.reshape(zero or like.filled(0), ()))
