"""Random small networks as ONNX, with real-valued data, to compare with onnxruntime.

`python -m tools.fuzz.onnx_graphs A B` runs the seeds from A up to B on SwiftShader.
"""

from __future__ import annotations

import sys
import warnings
from collections.abc import Callable
from dataclasses import replace
from random import Random
from typing import Any

import numpy as np
import onnx
import onnxruntime
from onnx import helper

from iree_spv import api
from iree_spv.compiler import Options, compile_graph
from iree_spv.dtypes import Array
from iree_spv.errors import CompileWarning
from iree_spv.runtime import Device, Executable, open_device
from tools import drivers
from tools.bench.networks import Builder

_CHANNELS = (2, 3, 4, 5, 8, 12, 16)
_MAX_SIDE = 24
_TOLERANCES = {"f32": 2e-4, "f16": 1e-2}  # On the norm of the difference, over the result's.


class _Network(Builder):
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


def _depthwise(net: _Network, x: str) -> str:
    stride, channels = net.choices.choice((1, 2)), net.channels[x]
    return net.resized(net.conv(x, channels, 3, stride, channels), lambda n: -(-n // stride))


def _residual(net: _Network, x: str) -> str:
    return net.op("Relu", net.op("Add", net.layer(net.layer(x), net.channels[x]), x))


def _pool(net: _Network, x: str) -> str:
    size, stride = net.choices.choice(((2, 2), (2, 2), (3, 3), (3, 2)))
    if min(net.sides[x]) < size:
        return x
    kind = net.choices.choice(("MaxPool", "AveragePool"))
    x = net.layer(x) if net.choices.random() < 0.7 else net.concat(net.layer(x), net.layer(x))
    ceil = net.choices.randint(0, 1)
    pooled = net.op(kind, x, kernel_shape=[size] * 2, strides=[stride] * 2, ceil_mode=ceil)
    return net.resized(pooled, lambda n: (n - size + ceil * (stride - 1)) // stride + 1)


def _decoder(net: _Network, x: str) -> str:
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


def _transposed(net: _Network, x: str) -> str:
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


def _dense(net: _Network, x: str) -> str:
    parts = [x]
    for _ in range(net.choices.randint(1, 3)):
        parts.append(net.layer(net.concat(*parts) if len(parts) > 1 else x))
    whole = net.concat(*parts)
    return net.op("Tanh", whole) if net.choices.random() < 0.4 else whole


def _split(net: _Network, x: str) -> str:
    parts = net.halves(net.layer(x, 2 * net.width()))
    net.sides |= dict.fromkeys(parts, net.sides[x])
    parts.append(net.op("Add", parts[1], net.layer(parts[1], net.channels[parts[1]])))
    return net.layer(net.concat(*parts[net.choices.randint(0, 1) :]))


def _normalised(net: _Network, x: str) -> str:
    x = net.conv(x, net.width() + 4, activation=None)
    if min(net.sides[x]) < 3 or net.choices.random() < 0.3:
        return net.op(net.choices.choice(("Softmax", "LogSoftmax")), x, axis=1)
    if net.choices.random() < 0.5:
        return net.op("LayerNormalization", x, net.constant(np.ones(net.sides[x])), axis=2)
    scale, shift = (net.constant(net.random.uniform(0.5, 1.5, net.channels[x])) for _ in range(2))
    return net.op("InstanceNormalization", x, scale, shift)


_BLOCKS: tuple[Callable[[_Network, str], str], ...] = (
    *(_depthwise, _residual, _pool, _decoder, _decoder),
    *(_transposed, _dense, _split, _normalised),
)


def random_model(seed: int) -> tuple[onnx.ModelProto, Array]:
    """A model of one to three blocks, some of whose results are outputs, and an input for it."""
    net = _Network(seed)
    made = [net.layer("image")] if net.choices.random() < 0.5 else []
    for block in net.choices.choices(_BLOCKS, k=net.choices.randint(1, 3)):
        made.append(block(net, made[-1] if made else "image"))
    kept = [name for name in made[:-1] if net.choices.random() < 0.2] + made[-1:]
    names = dict.fromkeys(net.op("Identity", name) for name in kept)
    shape = (net.choices.choice((1, 1, 2)), net.channels["image"], *net.sides["image"])
    image = helper.make_tensor_value_info("image", onnx.TensorProto.FLOAT, shape)
    results = [helper.make_tensor_value_info(name, onnx.TensorProto.FLOAT, None) for name in names]
    graph = helper.make_graph(net.nodes, "main", [image], results, net.weights)
    model = helper.make_model(graph, ir_version=8, opset_imports=[helper.make_opsetid("", 17)])
    return model, net.random.standard_normal(shape, np.float32)


def difference(seed: int, device: Device) -> str | None:
    """How our results depart from onnxruntime's, with the options that the seed draws."""
    (model, image), choices = random_model(seed), Random(f"options {seed}")
    precision, winograd = choices.choice((("f32", "off"), ("f32", "f2"), ("f16", "off")))
    rules = choices.choice((device.target.rules, "gpu"))
    graph = api.read(model).specialize([image.shape], {})
    with warnings.catch_warnings(action="ignore", category=CompileWarning):
        options = Options(False, winograd=winograd, precision=precision)
        bundle = compile_graph(graph, replace(device.target, rules=rules), options)
    with Executable(device, bundle) as executable:
        executable.poison()
        results = executable.run([image])
    settings = onnxruntime.SessionOptions()
    settings.intra_op_num_threads, settings.log_severity_level = 1, 3
    session = onnxruntime.InferenceSession(model.SerializeToString(), settings)
    for number, pair in enumerate(zip(results, session.run(None, {"image": image}), strict=True)):
        actual, expected = map(np.asarray, pair)
        error = np.linalg.norm(actual - expected) / max(float(np.linalg.norm(expected)), 1e-6)
        if not error <= _TOLERANCES[precision]:
            mode = f"{precision}, winograd={winograd}, {rules} rules"
            return f"seed {seed} ({mode}): result {number} is off by {error:.2g}"
    return None


if __name__ == "__main__":
    swiftshader = open_device(drivers.find("swiftshader"))
    seeds = range(int(sys.argv[1]), int(sys.argv[2]))
    faults = [fault for seed in seeds if (fault := difference(seed, swiftshader))]
    print("\n".join(faults) or f"{len(seeds)} seeds agree")
    sys.exit(bool(faults))
