"""Blocks that become dispatches of several passes or regions. Their values are not exact."""

from __future__ import annotations

import math
from collections.abc import Sequence

from iree_spv.dtypes import DType
from iree_spv.frontend.layers import activations, algebra, movement
from iree_spv.frontend.layers.value import Value, apply
from tools.fuzz.builder import Builder
from tools.fuzz.makers import Made, Maker


def normalized(b: Builder) -> Made:
    """A layer, RMS, instance or group norm or a softmax, of an argument or of a product."""
    x = _new(b, [b.extent() + 1 for _ in range(b.random.randint(2, 3))], constants=0)
    if b.chance(0.4):
        x = _scaled(algebra.matmul(x, _new(b, [x.shape[-1], b.random.choice((3, 4, 8, 12))])))
    shape = x.shape
    if b.chance(0.3):  # In groups, as exporters write them.
        x = movement.reshape(x, b.factors(math.prod(shape), 2))
    axes = b.random.sample(range(x.rank), b.random.randint(1, x.rank))
    kind = b.random.choice(("layer", "layer", "rms", "softmax", "softmax", "log"))
    statistics: list[Value] = []
    if kind == "layer":
        made, *statistics = algebra.standardize(x, axes, 1)
    elif kind == "rms":
        square = algebra.mean(apply(lambda a: a * a, x), axes)
        made = apply(lambda a, s: a * (s + 1).call("rsqrt"), x, square)
    else:
        made = (algebra.softmax if kind == "softmax" else algebra.log_softmax)(_masked(b, x), axes)
    made = movement.reshape(made, shape)
    if b.chance(0.6):
        scale, shift = (_new(b, shape[-1:], 0.9) for _ in range(2))
        made = algebra.scale_and_shift(made, scale, shift, DType.f32)
    if b.chance(0.3):
        made = _scaled(algebra.matmul(made, _new(b, [shape[-1], 4])))
    return _tensors(*statistics, made)


def excited(b: Builder) -> Made:
    """Squeeze-and-excite, and the layer that reads it."""
    batch, channels, squeezed = (
        b.sometimes_open(b.random.randint(1, 3)),
        b.extent() + 1,
        b.random.randint(1, 9),
    )
    x = _new(b, [batch, b.extent() + 1, b.random.randint(1, 9), channels], constants=0)
    if b.chance(0.6):
        x = _scaled(algebra.matmul(x, _new(b, [channels, channels], 0.9)))
    gate = movement.reshape(algebra.mean(x, [1, 2]), [batch, channels])
    for outputs, activation in ((squeezed, activations.relu), (channels, activations.sigmoid)):
        weights, bias = _new(b, [gate.shape[1], outputs], 0.9), _new(b, [outputs], 0.9)
        gate = apply(activation, _scaled(algebra.matmul(gate, weights, bias)))
    made = apply(lambda a, g: a * g, x, movement.reshape(gate, [batch, 1, 1, channels]))
    made = apply(lambda a, c: a + c, x, made) if b.chance(0.3) else made
    return _tensors(algebra.matmul(made, _new(b, [channels, 5], 0.9), _new(b, [5], 0.9)))


def attended(b: Builder) -> Made:
    heads = [b.random.randint(1, 2) for _ in range(b.random.randint(0, 2))]
    queries, keys = (b.random.choice((1, 3, 8, 16, 17, 32, 37)) + k for k in (0, b.chance(0.5)))
    queries, keys = b.sometimes_open(queries), b.sometimes_open(keys)
    depth, width = (b.random.choice((1, 3, 4, 8, 16, 20)) for _ in range(2))
    q, k = _new(b, [*heads, queries, depth], 0.1), _new(b, [*heads, keys, depth], 0.1)
    turned = movement.transpose(k, [*range(len(heads)), -1, -2])
    weights = algebra.softmax(_masked(b, _scaled(algebra.matmul(q, turned))), [-1])
    if b.chance(0.3):
        weights = apply(lambda p: p.like(0).where(p.compare("ne", p), p), weights)
    bias = _new(b, [width]) if b.chance(0.2) else None
    return _tensors(algebra.matmul(weights, _new(b, [*heads, keys, width], 0.1), bias))


def recurrent(b: Builder) -> Made:
    """A step whose gates are slices of one product, and perhaps feed a second."""
    batch, hidden, count = (
        b.sometimes_open(b.random.randint(1, 3)),
        b.extent() + 1,
        b.random.randint(2, 4),
    )
    state = _new(b, [batch, hidden], constants=0)
    sums = algebra.matmul(state, _new(b, [hidden, count * hidden], 0.9), _new(b, [count * hidden]))
    first, *others = (
        apply(activations.sigmoid, _scaled(it)) for it in movement.split(sums, 1, [hidden] * count)
    )
    made = apply(lambda a, c: a * c, state, first)
    if b.chance(0.5):
        made = _scaled(algebra.matmul(made, _new(b, [hidden, hidden], 0.9)))
    for gate in others:
        made = apply(lambda a, c: a * c + c, made, gate)
    return _tensors(made)


def _new(b: Builder, shape: Sequence[int], constants: float = 0.5) -> Value:
    return Value(b.leaf(shape, DType.f32, constants))


def _scaled(x: Value) -> Value:
    return apply(lambda element: element * 0.125, x)


def _masked(b: Builder, x: Value) -> Value:
    """Few elements hidden, or so many that whole blocks and rows are."""
    if b.chance(0.5):
        return x
    mask, least = _new(b, x.shape[-b.random.randint(1, 2) :]), b.random.choice((-3, 2))
    return apply(lambda a, m: a.where(m > least, -math.inf), x, mask)


def _tensors(*values: Value) -> Made:
    return [value.tensor for value in values]


ALL: tuple[Maker, ...] = (normalized, normalized, excited, attended, attended, recurrent)
