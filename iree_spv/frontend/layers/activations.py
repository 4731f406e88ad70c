"""The activation functions, as formulas for `value.apply`. None overflows on the way."""

from __future__ import annotations

import math

from iree_spv.frontend.layers.scalar import Operand, Scalar


def relu(x: Scalar) -> Scalar:
    return x.call("max", 0)


def leaky_relu(x: Scalar, slope: Operand) -> Scalar:
    return (x * slope).where(x < 0, x)


def elu(x: Scalar, alpha: float) -> Scalar:
    return (x.call("expm1") * alpha).where(x < 0, x)


def sigmoid(x: Scalar) -> Scalar:
    return 1 / ((-x).call("exp") + 1)


def silu(x: Scalar, alpha: float = 1) -> Scalar:
    return x * sigmoid(x * alpha)


def hardsigmoid(x: Scalar, alpha: float = 1 / 6, beta: float = 0.5) -> Scalar:
    return (x * alpha + beta).clamp(0, 1)


def hardswish(x: Scalar) -> Scalar:
    return x * hardsigmoid(x)


def softplus(x: Scalar) -> Scalar:
    return relu(x) + (-abs(x)).call("exp").call("log1p")


def softsign(x: Scalar) -> Scalar:
    return x / (abs(x) + 1)


def mish(x: Scalar) -> Scalar:
    return x * softplus(x).call("tanh")


def gelu(x: Scalar) -> Scalar:
    return x * 0.5 * ((x * math.sqrt(0.5)).call("erf") + 1)


def gelu_tanh(x: Scalar) -> Scalar:
    inner = (x + x * x * x * 0.044715) * math.sqrt(2 / math.pi)
    return x * 0.5 * (inner.call("tanh") + 1)


GELU_FORMS = {"none": gelu, "tanh": gelu_tanh}
