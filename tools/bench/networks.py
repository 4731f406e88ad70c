"""The five benchmark networks as ONNX, with seeded weights and batch norm already folded.

Each takes `image` and returns `result`, in f32.
`python -m tools.bench.networks DIR [NAME[=HxW]...]`
writes them; a size may hold names, for symbolic dimensions.
"""

from __future__ import annotations

import sys
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np
import onnx
from onnx import helper, numpy_helper


class Builder:
    """Collects nodes and weights, and tracks each tensor's channels."""

    def __init__(self, channels: int) -> None:
        self.nodes: list[onnx.NodeProto] = []
        self.weights: list[onnx.TensorProto] = []
        self.channels = {"image": channels}
        self.random = np.random.default_rng(0)

    def constant(self, value: Any, dtype: type = np.float32) -> str:
        name = f"w{len(self.weights)}"
        self.weights.append(numpy_helper.from_array(np.asarray(value, dtype), name))
        return name

    def op(self, kind: str, *inputs: str, channels: int = 0, **attributes: Any) -> str:
        name = f"{kind.lower()}{len(self.nodes)}"
        self.nodes.append(helper.make_node(kind, inputs, [name], f"/{name}", **attributes))
        self.channels[name] = channels or self.channels[inputs[0]]
        return name

    def conv(
        self,
        x: str,
        out: int,
        size: int = 3,
        stride: int = 1,
        groups: int = 1,
        activation: str | None = "relu",
        gain: float = 1.0,
    ) -> str:
        """He initialisation keeps activations near 1 through the depth of a network."""
        fan = self.channels[x] // groups
        deviation = ((2 if activation else 1) / (fan * size * size)) ** 0.5
        weights = self.random.standard_normal((out, fan, size, size)) * gain * deviation
        y = self.op(
            "Conv",
            x,
            self.constant(weights),
            self.constant(self.random.normal(0, 0.1, out)),
            channels=out,
            kernel_shape=[size] * 2,
            strides=[stride] * 2,
            pads=[size // 2] * 4,
            group=groups,
        )
        match activation:
            case "relu":
                return self.op("Relu", y)
            case "relu6":
                return self.op("Clip", y, self.constant(0), self.constant(6))
            case "silu":
                return self.op("Mul", y, self.op("Sigmoid", y))
            case "prelu":
                return self.op("PRelu", y, self.constant(self.random.uniform(0, 0.3, (out, 1, 1))))
        return y

    def pool(self, x: str, size: int = 2, stride: int = 2, pad: int = 0) -> str:
        return self.op("MaxPool", x, kernel_shape=[size] * 2, strides=[stride] * 2, pads=[pad] * 4)

    def enlarge(self, x: str) -> str:
        return self.op(
            "Resize",
            x,
            "",
            self.constant([1, 1, 2, 2]),
            mode="nearest",
            coordinate_transformation_mode="asymmetric",
            nearest_mode="floor",
        )

    def concat(self, *parts: str) -> str:
        return self.op("Concat", *parts, axis=1, channels=sum(self.channels[x] for x in parts))

    def halves(self, x: str) -> list[str]:
        half, names = self.channels[x] // 2, [f"{x}_a", f"{x}_b"]
        sizes = self.constant([half, half], np.int64)
        self.nodes.append(helper.make_node("Split", [x, sizes], names, axis=1))
        self.channels.update(dict.fromkeys(names, half))
        return names

    def classify(self, x: str) -> str:
        weights = self.random.standard_normal((1000, self.channels[x])) / self.channels[x] ** 0.5
        flat = self.op("Flatten", self.op("GlobalAveragePool", x))
        return self.op("Gemm", flat, self.constant(weights), self.constant([0] * 1000), transB=1)


def _resnet50(net: Builder) -> str:
    x = net.pool(net.conv("image", 64, 7, 2), 3, 2, 1)
    for width, blocks, stride in ((64, 3, 1), (128, 4, 2), (256, 6, 2), (512, 3, 2)):
        for block in range(blocks):
            y = net.conv(net.conv(x, width, 1), width, 3, 1 if block else stride)
            y = net.conv(y, 4 * width, 1, activation=None, gain=0.3)
            shortcut = x if block else net.conv(x, 4 * width, 1, stride, activation=None)
            x = net.op("Relu", net.op("Add", y, shortcut))
    return net.classify(x)


def _mobilenet_v2(net: Builder) -> str:
    x = net.conv("image", 32, 3, 2, activation="relu6")
    stages = [(1, 16, 1, 1), (6, 24, 2, 2), (6, 32, 3, 2), (6, 64, 4, 2), (6, 96, 3, 1)]
    for expansion, out, blocks, stride in [*stages, (6, 160, 3, 2), (6, 320, 1, 1)]:
        for block in range(blocks):
            wide = expansion * net.channels[x]
            y = net.conv(x, wide, 1, activation="relu6") if expansion > 1 else x
            y = net.conv(y, wide, 3, 1 if block else stride, wide, "relu6")
            y = net.conv(y, out, 1, activation=None)
            x = net.op("Add", x, y) if block else y
    return net.classify(net.conv(x, 1280, 1, activation="relu6"))


def _denoiser(net: Builder) -> str:
    """A U-Net of 16 convolutions, as renderers use: colour, albedo and normals in, colour out."""
    skips, x = ["image"], net.conv("image", 32)
    for width in (32, 48, 64, 80):
        skips.append(x := net.pool(net.conv(x, width)))
    x = net.conv(net.conv(skips.pop(), 96), 96)
    for first, second in ((112, 112), (96, 96), (64, 64), (64, 32)):
        x = net.conv(net.conv(net.concat(net.enlarge(x), skips.pop()), first), second)
    return net.conv(x, 3, activation=None)


def _upscaler(net: Builder) -> str:
    """A compact video upscaler: a plain stack, a pixel shuffle and a residual."""
    x = "image"
    for _ in range(9):
        x = net.conv(x, 64, activation="prelu")
    x = net.conv(x, 12, activation=None)
    x = net.op("DepthToSpace", x, blocksize=2, mode="CRD", channels=3)
    return net.op("Add", x, net.enlarge("image"))


def _detector(net: Builder) -> str:
    """A small one-stage detector's backbone and neck: split and concat blocks, pooling pyramid."""

    def conv(x: str, out: int, size: int = 3, stride: int = 1) -> str:
        return net.conv(x, out, size, stride, activation="silu")

    def block(x: str, out: int, depth: int) -> str:
        parts = net.halves(conv(x, out, 1))
        for _ in range(depth):
            parts.append(net.op("Add", parts[-1], conv(conv(parts[-1], out // 2), out // 2)))
        return conv(net.concat(*parts), out, 1)

    x, levels = conv("image", 16, 3, 2), []
    for width, depth in ((32, 1), (64, 2), (128, 2), (256, 1)):
        levels.append(x := block(conv(x, width, 3, 2), width, depth))
    pyramid = [conv(x, 128, 1)]
    for _ in range(3):
        pyramid.append(net.pool(pyramid[-1], 5, 1, 2))
    x = conv(net.concat(*pyramid), 256, 1)
    for level, width in ((levels[2], 128), (levels[1], 64)):
        x = block(net.concat(net.enlarge(x), level), width, 1)
    return net.conv(conv(x, 80), 84, 1, activation=None)


@dataclass(frozen=True)
class Network:
    layers: Callable[[Builder], str]
    channels: int
    size: tuple[int, int]  # Height and width on software drivers.
    gpu_size: tuple[int, int]

    def build(self, size: Sequence[int | str] | None = None, batch: int = 1) -> onnx.ModelProto:
        net = Builder(self.channels)
        last = self.layers(net)
        net.nodes.append(helper.make_node("Identity", [last], ["result"]))
        shape = [batch, self.channels, *(size or self.size)]
        image = helper.make_tensor_value_info("image", onnx.TensorProto.FLOAT, shape)
        result = helper.make_tensor_value_info("result", onnx.TensorProto.FLOAT, None)
        name = self.layers.__name__.lstrip("_")
        graph = helper.make_graph(net.nodes, name, [image], [result], net.weights)
        model = helper.make_model(graph, ir_version=8, opset_imports=[helper.make_opsetid("", 17)])
        return onnx.shape_inference.infer_shapes(model)


NETWORKS = {
    "resnet50": Network(_resnet50, 3, (224, 224), (224, 224)),
    "mobilenet_v2": Network(_mobilenet_v2, 3, (224, 224), (224, 224)),
    "denoiser": Network(_denoiser, 9, (96, 160), (1088, 1920)),
    "upscaler": Network(_upscaler, 3, (60, 104), (540, 960)),
    "detector": Network(_detector, 3, (320, 320), (640, 640)),
}

if __name__ == "__main__":
    for request in sys.argv[2:] or NETWORKS:
        name, _, asked = request.partition("=")
        sides = [int(side) if side.isdigit() else side for side in asked.split("x") if side]
        onnx.save(NETWORKS[name].build(sides), Path(sys.argv[1], f"{name}.onnx"))
