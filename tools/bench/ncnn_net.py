"""Writes ncnn's two model files, fused and with shape hints as ncnn's own optimizer leaves them."""

from __future__ import annotations

import shutil
import subprocess
from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import numpy as np

from tools.bench import wheels
from tools.bench.layers import Array, Layer


@dataclass
class _Node:
    kind: str
    inputs: list[str]
    outputs: list[str]
    shape: Sequence[int]  # Of each output, without the batch.
    parameters: dict[int, Any] = field(default_factory=dict)
    weights: list[Array] = field(default_factory=list)


def _window(first_ids: Sequence[int], *values: Sequence[int]) -> dict[int, int]:
    """ncnn numbers a parameter for the width, then adds 10 for the height and 20 for the depth."""
    pairs = zip(first_ids, values, strict=True)
    return {key + 10 * axis: n for key, sizes in pairs for axis, n in enumerate(reversed(sizes))}


def _convolution(
    weights: Array, groups: int, dilation: Sequence[int], stride: Sequence[int], pad: Sequence[int]
) -> tuple[str, dict[int, int]]:
    kind = "Convolution" + "DepthWise" * (groups > 1) + {3: "1D", 4: "", 5: "3D"}[weights.ndim]
    window = _window((1, 2, 3, 4), weights.shape[2:], dilation, stride, pad)
    return kind, {0: len(weights), 5: 1, 6: weights.size, 7: groups, **window}


def write_layer(layer: Layer, stem: Path) -> None:
    each = len(layer.size)
    kind, parameters = _convolution(
        layer.weights, layer.groups, [layer.dilation] * each, [layer.stride] * each, layer.pad
    )
    shape, weights = (layer.cout, *layer.output_size), [layer.weights, layer.bias]
    image = _Node("Input", [], ["in"], layer.image.shape[1:])
    _write([image, _Node(kind, ["in"], ["out"], shape, {**parameters, 9: 1}, weights)], stem)


def write_model(path: Path, stem: Path) -> None:
    """Translate the ops of the benchmark's networks; any other op is refused."""
    import onnx

    graph = onnx.shape_inference.infer_shapes(onnx.load(path)).graph
    constants = {it.name: onnx.numpy_helper.to_array(it) for it in graph.initializer}
    shapes = {
        it.name: [axis.dim_value for axis in it.type.tensor_type.shape.dim[1:]]
        for it in (*graph.input, *graph.value_info, *graph.output)
    }
    uses = Counter(name for op in graph.node for name in op.input)
    nodes = [_Node("Input", [], [graph.input[0].name], shapes[graph.input[0].name])]
    for op in graph.node:
        given: dict[str, Any] = {a.name: onnx.helper.get_attribute_value(a) for a in op.attribute}
        data = [constants[name] for name in op.input if name in constants]
        inputs = [name for name in op.input if name and name not in constants]
        node = _Node("", inputs, list(op.output), shapes[op.output[0]])
        maker = next(it for it in nodes if inputs[0] in it.outputs)
        fuses = len(maker.weights) == 2 and uses[inputs[0]] == 1 and 9 not in maker.parameters
        strides, pads = given.get("strides", [1, 1]), given.get("pads", [0] * 4)[:2]
        match op.op_type:
            case "Conv":
                steps = (given.get("dilations", [1, 1]), strides, pads)
                node.kind, node.parameters = _convolution(data[0], given.get("group", 1), *steps)
                node.weights = [*data, np.zeros(len(data[0]))][:2]
            case "Gemm" if given.get("transB"):
                node.kind, node.weights = "InnerProduct", data
                node.parameters = {0: len(data[0]), 1: 1, 2: data[0].size}
            case "BatchNormalization" if fuses:
                (scale, shift, mean, variance), (weights, bias) = data, maker.weights
                scale = scale / np.sqrt(variance + given.get("epsilon", 1e-5))
                maker.weights = [(weights.T * scale).T, (bias - mean) * scale + shift]
            case "Relu" if fuses:
                maker.parameters[9] = 1
            case "Clip" if fuses:
                maker.parameters |= {9: 3, -23310: f"2,{float(data[0]):e},{float(data[1]):e}"}
            case "Mul" if (
                nodes[-1].kind == "Sigmoid" and inputs == nodes[-1].inputs + nodes[-1].outputs
            ):
                node.kind, node.inputs = "Swish", nodes.pop().inputs
            case "PRelu":
                node.kind, node.parameters, node.weights = "PReLU", {0: data[0].size}, data
            case "Concat" if given["axis"] == 1:
                node.kind = "Concat"
            case "Split" if given["axis"] == 1 and len(set(data[0])) == 1:
                node.kind = "Slice"
                node.parameters = {-23300: ",".join(map(str, [len(data[0]), *data[0]]))}
            case "Resize" if given["mode"] == b"nearest":
                node.kind, node.parameters = (
                    "Interp",
                    {0: 1, 1: f"{data[0][2]:e}", 2: f"{data[0][3]:e}"},
                )
            case "DepthToSpace" if given.get("mode") == b"CRD":
                node.kind, node.parameters = "PixelShuffle", {0: given["blocksize"]}
            case "Identity" if uses[inputs[0]] == 1:
                pass
            case "Relu" | "Flatten" | "Sigmoid":
                node.kind = op.op_type.replace("Relu", "ReLU")
            case "Add" if not data:
                node.kind = "BinaryOp"
            case "MaxPool":
                node.kind = "Pooling"
                node.parameters = {5: 1, **_window((1, 2, 3), given["kernel_shape"], strides, pads)}
            case "GlobalAveragePool":
                node.kind, node.parameters, node.shape = "Pooling", {0: 1, 4: 1}, node.shape[:1]
            case _:
                raise ValueError(f"the translation to ncnn does not know this {op.op_type}")
        if node.kind:
            nodes.append(node)
        else:
            maker.outputs = node.outputs
    _write(nodes, stem)


def convert_model(path: Path, shape: Sequence[int], stem: Path) -> None:
    """Any model, by ncnn's own converter."""
    copy = shutil.copy(path, stem.with_suffix(".onnx"))  # It writes several files beside its input.
    files = [f"ncnn{kind}={stem.with_suffix('.' + kind)}" for kind in ("param", "bin")]
    options = [f"inputshape=[{','.join(map(str, shape))}]", "fp16=0", *files]
    program = wheels.unpacked("pnnx") / "pnnx" / "pnnx"
    subprocess.run([program, copy, *options], cwd=stem.parent, capture_output=True, check=True)


def _write(nodes: Sequence[_Node], stem: Path) -> None:
    uses = Counter(name for node in nodes for name in node.inputs)
    copies: dict[str, list[str]] = {}  # ncnn wants a blob per reader.
    lines, data, blobs = [], [], 0

    def add(kind: str, inputs: list[str], outputs: list[str], node: _Node, rest: str = "") -> None:
        nonlocal blobs
        blobs += len(outputs)
        hint = [len(node.shape), *[*reversed(node.shape), 1, 1][:3]] * len(outputs)
        hints = f"-23330={len(hint)},{','.join(map(str, hint))}" * (len(node.shape) < 4)
        words = [kind, f"layer{blobs}", len(inputs), len(outputs), *inputs, *outputs, hints, rest]
        lines.append(" ".join(map(str, words)))

    for number, node in enumerate(nodes):
        inputs = [copies[name].pop() for name in node.inputs]
        outputs = [f"blob{number}_{k}" for k in range(len(node.outputs))]
        parameters = " ".join(f"{key}={value}" for key, value in node.parameters.items())
        add(node.kind, inputs, outputs, node, parameters)
        for name, blob in zip(node.outputs, outputs, strict=True):
            copies[name] = [blob]
            if uses[name] > 1:
                copies[name] = [f"{blob}_{k}" for k in range(uses[name])]
                add("Split", [blob], copies[name], node)
        # Four zero bytes before a layer's weights and bias say that they are plain f32.
        data += [bytes(4)] * (len(node.weights) == 2)
        data += [array.astype(np.float32).tobytes() for array in node.weights]
    stem.with_suffix(".param").write_text(
        "\n".join(["7767517", f"{len(lines)} {blobs}", *lines, ""])
    )
    stem.with_suffix(".bin").write_bytes(b"".join(data))
