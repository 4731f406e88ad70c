"""Arithmetic, logic, activations and casts."""

from __future__ import annotations

import math
import operator
from collections.abc import Callable
from functools import reduce

import numpy as np

from iree_spv.dtypes import DType
from iree_spv.errors import SourceError
from iree_spv.frontend.layers import activations, movement
from iree_spv.frontend.layers.scalar import Scalar
from iree_spv.frontend.layers.value import Value, apply, cast, constant, require
from iree_spv.frontend.onnx import protos
from iree_spv.frontend.onnx.node import Call, Datum, converts
from iree_spv.ir import build, expr

# Ops that are one scalar operation, folded over the inputs where there are several.
_OPERATIONS = {
    **{op: op.lower() for op in ("Add", "Sub", "Mul", "Div", "Max", "Min")},
    **{op: op.lower() for op in ("Ceil", "Floor", "Sqrt", "Exp", "Expm1", "Log", "Log1p", "Erf")},
    **{op: op.lower() for op in ("Sin", "Cos", "Tan", "Asin", "Acos", "Atan")},
    **{op: op.lower() for op in ("Sinh", "Cosh", "Tanh", "Asinh", "Acosh", "Atanh")},
    **{op: f"{op.lower()}i" for op in ("And", "Or", "Xor")},
    **{f"Bitwise{op}": f"{op.lower()}i" for op in ("And", "Or", "Xor")},
    "Sum": "add",
    "Round": "roundeven",
}


def _is_infinite(x: Scalar, negative: int, positive: int) -> Scalar:
    below, above = x.compare("eq", -math.inf), x.compare("eq", math.inf)
    return below.call("andi", bool(negative)).call("ori", above.call("andi", bool(positive)))


def _sign(x: Scalar) -> Scalar:
    return x.like(1).where(x > 0, (-x.like(1)).where(x < 0, x))


def _shrink(x: Scalar, bias: float, limit: float) -> Scalar:
    return (x - bias).where(x > limit, (x + bias).where(x < -limit, 0))


def _modulo(a: Scalar, b: Scalar, truncates: int) -> Scalar:
    rest = a.call("rem", b)
    if truncates or a.unsigned:
        return rest
    wraps = (rest < 0).compare("ne", b < 0).call("andi", rest.compare("ne", 0))
    floored = (rest + b).where(wraps, rest)
    return floored.call("copysign", b) if a.dtype.is_float else floored


def _power(base: Scalar, exponent: Scalar) -> Scalar:
    if base.dtype.is_float or not exponent.dtype.is_float:
        return base.call("pow", exponent.to(base.dtype, base.unsigned))
    # A whole exponent gives an exact result, which a float power truncated might miss by one.
    whole = exponent.compare("eq", exponent.call("trunc"))
    inexact = base.to(exponent.dtype).call("pow", exponent).to(base.dtype)
    return base.call("pow", exponent.to(base.dtype)).where(whole, inexact)


# A formula takes the elements of the inputs, then the attributes named after it.
FORMULAS: dict[str, tuple[Callable[..., Scalar], *tuple[str, ...]]] = {
    "Abs": (abs,),
    "Neg": (operator.neg,),
    "Sign": (_sign,),
    "Reciprocal": (lambda x: 1 / x,),
    "Pow": (_power,),
    "Mod": (_modulo, "fmod"),
    "Mean": (lambda *xs: reduce(operator.add, xs) / len(xs),),
    "Not": (operator.invert,),
    "BitwiseNot": (operator.invert,),
    "IsNaN": (lambda x: x.compare("ne", x),),
    "IsInf": (_is_infinite, "detect_negative", "detect_positive"),
    "Where": (lambda condition, a, b: a.where(condition, b),),
    "Relu": (activations.relu,),
    "LeakyRelu": (activations.leaky_relu, "alpha"),
    "PRelu": (activations.leaky_relu,),
    "ThresholdedRelu": (lambda x, alpha: x.where(x > alpha, 0), "alpha"),
    "Elu": (activations.elu, "alpha"),
    "Selu": (lambda x, alpha, gamma: activations.elu(x, alpha) * gamma, "alpha", "gamma"),
    "Celu": (lambda x, alpha: ((x / alpha).call("expm1") * alpha).where(x < 0, x), "alpha"),
    "Sigmoid": (activations.sigmoid,),
    "Swish": (activations.silu, "alpha"),
    "HardSigmoid": (activations.hardsigmoid, "alpha", "beta"),
    "HardSwish": (activations.hardswish,),
    "Softplus": (activations.softplus,),
    "Softsign": (activations.softsign,),
    "Mish": (activations.mish,),
    "Shrink": (_shrink, "bias", "lambd"),
}


@converts(*_OPERATIONS)
def operation(call: Call, *inputs: Value) -> Value:
    name = _OPERATIONS[call.op]
    if call.node.schema.max_input == 1:
        return apply(lambda x: x.call(name), *inputs)
    return apply(lambda *xs: reduce(lambda a, b: a.call(name, b), xs), *inputs)


@converts(*FORMULAS)
def formula(call: Call, *inputs: Value) -> Value:
    function, *names = FORMULAS[call.op]
    return apply(lambda *xs: function(*xs, *map(call.get, names)), *inputs)


@converts("Gelu")
def gelu(call: Call, x: Value) -> Value:
    return apply(activations.GELU_FORMS[call.choice("approximate", activations.GELU_FORMS)], x)


@converts("Clip")
def clip(call: Call, x: Value, low: Value | None = None, high: Value | None = None) -> Value:
    if call.version < 11:
        return apply(lambda element: element.clamp(call.get("min"), call.get("max")), x)
    limits = {op: movement.reshape(v, ()) for op, v in (("max", low), ("min", high)) if v}

    def clipped(element: Scalar, *bounds: Scalar) -> Scalar:
        for op, bound in zip(limits, bounds, strict=True):
            element = element.call(op, bound)
        return element

    return apply(clipped, x, *limits.values())


@converts("Cast", "CastLike")
def convert(call: Call, x: Value, like: Value | None = None) -> Value:
    call.skip("saturate", "round_mode")  # These concern 8-bit floats alone.
    like = like or protos.zero(call.get("to"))
    if not isinstance(like, protos.Nibbles):
        return cast(x, like.dtype, like.unsigned)

    def nibble(element: Scalar) -> Scalar:
        """The low four bits. ONNX leaves open how a float rounds, and onnxruntime rounds so."""
        whole = element.call("round") if element.dtype.is_float else element
        return (whole.to(DType.i32).to(DType.i8, like.unsigned) << 4) >> 4

    return like.holding(apply(nibble, x).tensor)


@converts("Identity")
def identity(call: Call, x: Datum) -> Datum:
    return x


@converts("Dropout", static=["training_mode"])
def dropout(call: Call, x: Value, *_: Value | None) -> list[Value]:
    call.skip("ratio", "seed")
    if call.array("training_mode").any():
        raise SourceError("training_mode is not supported: export the model for inference")
    kept = x if call.version < 10 else constant(np.array(True))
    return [x, kept.filled(1, x.shape)]


@converts("BitShift")
def shift(call: Call, x: Value, amounts: Value) -> Value:
    is_left = call.choice("direction", ("LEFT", "RIGHT")) == "LEFT"

    def shifted(element: Scalar, amount: Scalar) -> Scalar:
        last = element.dtype.bits - 1
        beyond = 0 if is_left or element.unsigned else element >> last
        moved = element.call("shli" if is_left else "shr", amount & last)
        return moved.where(amount.to(amount.dtype, unsigned=True) <= last, beyond)

    return apply(shifted, x, amounts)


@converts("BitCast")
def reinterpret(call: Call, x: Value) -> Value:
    like = protos.zero(call.get("to"))
    fits = x.dtype.itemsize == like.dtype.itemsize and type(x) is type(like) is Value
    require(fits, f"the bits of {x.type} cannot be read as {like.type}")
    if DType.i1 in (x.dtype, like.dtype):
        return cast(x, like.dtype, like.unsigned)
    bits = build.elementwise(lambda element: expr.cast("bitcast", element, like.dtype), x.tensor)
    return like.holding(bits)
