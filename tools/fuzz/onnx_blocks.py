"""The pieces of random ONNX graphs: trained layers, designed filters, and what amplifies them."""

from __future__ import annotations

from collections.abc import Callable
from random import Random
from typing import Any

import numpy as np
import onnx

from iree_spv.dtypes import Array
from tools.bench.networks import Builder

_CHANNELS = (2, 3, 4, 5, 8, 12, 16)
_MAX_SIDE = 24


class Network(Builder):
    """Also tracks each tensor's height and width."""

    def __init__(self, seed: int) -> None:
        self.choices = Random(seed)
        super().__init__(self.width())
        self.random = np.random.default_rng(seed)
        self.sides = {"image": (self.choices.randint(4, 13), self.choices.randint(4, 13))}

    def width(self) -> int:
        return self.choices.choice(_CHANNELS)

    def op(self, kind: str, *inputs: str, channels: int = 0, **attributes: Any) -> str:
        name = super().op(kind, *inputs, channels=channels, **attributes)
        self.sides[name] = self.sides[inputs[0]]
        return name

    def resized(self, name: str, side: Callable[[int], int]) -> str:
        height, width = self.sides[name]
        self.sides[name] = side(height), side(width)
        return name

    def layer(self, x: str, out: int = 0) -> str:
        activation = self.choices.choice(("relu", "silu", "prelu", None))
        return self.conv(
            x, out or self.width(), self.choices.choice((1, 3, 3, 5)), 1, 1, activation
        )


def _depthwise(net: Network, x: str) -> str:
    stride, channels = net.choices.choice((1, 2)), net.channels[x]
    return net.resized(net.conv(x, channels, 3, stride, channels), lambda n: -(-n // stride))


def _residual(net: Network, x: str) -> str:
    return net.op("Relu", net.op("Add", net.layer(net.layer(x), net.channels[x]), x))


def _pool(net: Network, x: str) -> str:
    size, stride = net.choices.choice(((2, 2), (2, 2), (3, 3), (3, 2)))
    if min(net.sides[x]) < size:
        return x
    kind = net.choices.choice(("MaxPool", "AveragePool"))
    x = net.layer(x) if net.choices.random() < 0.7 else net.concat(net.layer(x), net.layer(x))
    ceil = net.choices.randint(0, 1)
    pooled = net.op(kind, x, kernel_shape=[size] * 2, strides=[stride] * 2, ceil_mode=ceil)
    return net.resized(pooled, lambda n: (n - size + ceil * (stride - 1)) // stride + 1)


def _decoder(net: Network, x: str) -> str:
    """Up from `x`; with a skip connection if its sides are even, by going down first."""
    if all(side % 2 == 0 for side in net.sides[x]):
        skip = net.layer(x)
        low = net.layer(net.resized(net.pool(skip), lambda n: n // 2))
        parts = [net.resized(net.enlarge(low), lambda n: 2 * n), skip]
        parts += [x] * (net.choices.random() < 0.3)
        return net.layer(net.concat(*net.choices.sample(parts, len(parts))))
    if 2 * max(net.sides[x]) > _MAX_SIDE:
        return x
    x = net.resized(net.enlarge(x), lambda n: 2 * n)
    if net.choices.random() < 0.5:
        return net.layer(x)
    x = net.op("Pad", x, net.constant([0, 0, 1, 1] * 2, np.int64), mode="reflect")
    out = net.width()
    weights = net.random.standard_normal((out, net.channels[x], 3, 3)) / net.channels[x] ** 0.5
    return net.op("Conv", x, net.constant(weights / 3), channels=out)


def _transposed(net: Network, x: str) -> str:
    size, pad, out = net.choices.choice((2, 3, 4)), net.choices.randint(0, 1), net.width()
    if 2 * max(net.sides[x]) > _MAX_SIDE or min(net.sides[x]) < 2:
        return x
    weights = (
        net.random.standard_normal((net.channels[x], out, size, size)) / net.channels[x] ** 0.5
    )
    made = net.op(
        "ConvTranspose", x, net.constant(weights), channels=out, strides=[2, 2], pads=[pad] * 4
    )
    return net.resized(made, lambda n: 2 * (n - 1) + size - 2 * pad)


def _dense(net: Network, x: str) -> str:
    parts = [x]
    for _ in range(net.choices.randint(1, 3)):
        parts.append(net.layer(net.concat(*parts) if len(parts) > 1 else x))
    whole = net.concat(*parts)
    return net.op("Tanh", whole) if net.choices.random() < 0.4 else whole


def _split(net: Network, x: str) -> str:
    parts = net.halves(net.layer(x, 2 * net.width()))
    net.sides |= dict.fromkeys(parts, net.sides[x])
    parts.append(net.op("Add", parts[1], net.layer(parts[1], net.channels[parts[1]])))
    return net.layer(net.concat(*parts[net.choices.randint(0, 1) :]))


def _normalised(net: Network, x: str) -> str:
    x = net.conv(x, net.width() + 4, activation=None)
    if min(net.sides[x]) < 3 or net.choices.random() < 0.3:
        return net.op(net.choices.choice(("Softmax", "LogSoftmax")), x, axis=1)
    if net.choices.random() < 0.5:
        return net.op("LayerNormalization", x, net.constant(np.ones(net.sides[x])), axis=2)
    scale, shift = (net.constant(net.random.uniform(0.5, 1.5, net.channels[x])) for _ in range(2))
    return net.op("InstanceNormalization", x, scale, shift)


Block = Callable[[Network, str], str]
LOCAL_BLOCKS: tuple[Block, ...] = (
    *(_depthwise, _residual, _pool, _decoder, _decoder),
    *(_transposed, _dense, _split),
)
BLOCKS: tuple[Block, ...] = (*LOCAL_BLOCKS, _normalised)


def filtered(net: Network, x: str, taps: Array, divisor: float) -> str:
    """Each channel under one filter of whole numbers, without padding, and then divided."""
    count = net.channels[x]
    total = net.op("Conv", x, net.constant(np.tile(taps, (count, 1, 1, 1))), group=count)
    return net.op("Div", total, net.constant(divisor))


def mean(net: Network, x: str) -> str:
    """Of a window whose weights add up to no power of two."""
    row = np.array(net.choices.choice(([1, 1, 1], [1, 3, 1], [2, 3, 2])))
    return filtered(net, x, np.outer(row, row), row.sum() ** 2)


def _deviation(net: Network, x: str) -> str:
    box = np.ones((3, 3))
    first, second = filtered(net, x, box, 9), filtered(net, net.op("Mul", x, x), box, 9)
    variance = net.op("Sub", second, net.op("Mul", first, first))
    if net.choices.random() < 0.5:
        variance = net.op("Add", net.op("Relu", variance), net.constant(1e-5))
    return net.op("Sqrt", variance)


def _details(net: Network, x: str) -> str:
    peaks = net.op("MaxPool", x, kernel_shape=[3, 3])
    return net.op("Mul", net.op("Sub", mean(net, x), peaks), net.constant(1e5))


def rounded(net: Network, x: str) -> str:
    kind = net.choices.choice(("Floor", "Ceil", "Round", "Cast", "constant"))
    if kind == "constant":
        magic = net.constant(1.5 * 2**23)
        return net.op("Sub", net.op("Add", x, magic), magic)
    return net.op(kind, x, **({"to": onnx.TensorProto.INT32} if kind == "Cast" else {}))


def _compared(net: Network, x: str) -> str:
    return net.op(net.choices.choice(("Equal", "Less")), mean(net, x), mean(net, x))


# Each takes an image whose sums are exact, and has one right result.
AMPLIFIERS: tuple[Block, ...] = (
    *(_deviation, _details, _compared),
    lambda net, x: rounded(net, mean(net, x)),
    lambda net, x: net.op("ArgMax", mean(net, x), axis=1),
)
