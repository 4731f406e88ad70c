"""Writes a benchmark network as a LiteRT file that keeps channels last from end to end.

General converters put transposes between the layers, and LiteRT would not run at its best.
"""

from __future__ import annotations

from collections.abc import Sequence
from pathlib import Path
from typing import Any

import flatbuffers
import numpy as np
import onnx
from ai_edge_litert import schema_py_generated as schema

from tools.bench.layers import Array

_UNARY = {"Relu": "RELU", "Sigmoid": "LOGISTIC"}
_LAST_OLD_CODE = 127  # An operator's code is also stated in an older field of one byte.


def _table(name: str, /, **fields: Any) -> Any:
    table = getattr(schema, f"{name}T")()
    for key, value in fields.items():
        setattr(table, key, value)
    return table


class _Translation:
    def __init__(self, graph: onnx.GraphProto) -> None:
        self.graph = graph
        self.weights = {it.name: onnx.numpy_helper.to_array(it) for it in graph.initializer}
        self.shapes: dict[str, list[int]] = {}
        for it in (*graph.input, *graph.value_info, *graph.output):
            batch, channels, *sides = (axis.dim_value for axis in it.type.tensor_type.shape.dim)
            self.shapes[it.name] = [batch, *sides, channels]
        self.subgraph = _table("SubGraph", tensors=[], operators=[])
        self.model = _table("Model", version=3, subgraphs=[self.subgraph], operatorCodes=[])
        self.model.buffers = [_table("Buffer")]  # The first is empty, and stands for none.
        self.numbers = {it.name: self._tensor(self.shapes[it.name]) for it in graph.input}
        self.subgraph.inputs = list(self.numbers.values())
        for node in graph.node:
            self.numbers.update(zip(node.output, self._translate(node), strict=True))
        self.subgraph.outputs = [self.numbers[it.name] for it in graph.output]

    def _tensor(self, shape: Sequence[int], **fields: Any) -> int:
        number = len(self.subgraph.tensors)
        self.subgraph.tensors.append(_table("Tensor", name=f"t{number}", shape=shape, **fields))
        return number

    def _constant(self, data: Array | Sequence[Any]) -> int:
        """An array is f32, and a list is i32."""
        is_float = isinstance(data, np.ndarray)
        array = np.ascontiguousarray(data, np.float32 if is_float else np.int32)
        self.model.buffers.append(_table("Buffer", data=array.reshape(-1).view(np.uint8)))
        kind = schema.TensorType.FLOAT32 if is_float else schema.TensorType.INT32
        return self._tensor(list(array.shape), type=kind, buffer=len(self.model.buffers) - 1)

    def _add(
        self, name: str, operands: Sequence[Any], shape: list[int], options: str = "", **fields: Any
    ) -> int:
        """An operand is a tensor's number, or a constant."""
        code, codes = getattr(schema.BuiltinOperator, name), self.model.operatorCodes
        old = min(code, _LAST_OLD_CODE)
        codes.append(_table("OperatorCode", builtinCode=code, deprecatedBuiltinCode=old))
        inputs = [it if isinstance(it, int) else self._constant(it) for it in operands]
        result = self._tensor(shape)
        operator = _table("Operator", opcodeIndex=len(codes) - 1, inputs=inputs, outputs=[result])
        if options:
            operator.builtinOptions = _table(f"{options}Options", **fields)
            operator.builtinOptionsType = getattr(schema.BuiltinOptions, f"{options}Options")
        self.subgraph.operators.append(operator)
        return result

    def _window(self, image: int, given: dict[str, Any]) -> tuple[int, dict[str, int]]:
        """At a stride of 2, LiteRT's own padding lies to one side, so zeros are added first.

        That serves the one such pool too, as it follows a ReLU.
        """
        (stride, _), pad = given["strides"], given["pads"][0]
        fields = {"strideH": stride, "strideW": stride, "padding": schema.Padding.VALID}
        if pad and stride == 1:
            fields["padding"] = schema.Padding.SAME
        elif pad:
            margins = [0, pad, pad, 0]
            sizes = zip(self.subgraph.tensors[image].shape, margins, strict=True)
            shape = [size + 2 * margin for size, margin in sizes]
            image = self._add("PAD", [image, [[margin] * 2 for margin in margins]], shape)
        return image, fields

    def _convolution(self, node: onnx.NodeProto, given: dict[str, Any]) -> int:
        image, fields = self._window(self.numbers[node.input[0]], given)
        filters, bias = (self.weights[name] for name in node.input[1:])
        shape = self.shapes[node.output[0]]
        for reader in self.graph.node:
            if reader.op_type == "DepthToSpace" and reader.input[0] == node.output[0]:
                # LiteRT's shuffle wants each phase's channels together, and ONNX's CRD mode apart.
                order = np.argsort(np.arange(len(bias)) % 4, kind="stable")
                filters, bias = filters[order], bias[order]
        if given["group"] == 1:
            operands = [image, np.moveaxis(filters, 1, -1), bias]
            return self._add("CONV_2D", operands, shape, "Conv2D", **fields)
        operands = [image, np.moveaxis(filters, 0, -1), bias]
        fields["depthMultiplier"] = 1
        return self._add("DEPTHWISE_CONV_2D", operands, shape, "DepthwiseConv2D", **fields)

    def _translate(self, node: onnx.NodeProto) -> list[int]:
        given: dict[str, Any] = {a.name: onnx.helper.get_attribute_value(a) for a in node.attribute}
        inputs = [self.numbers[name] for name in node.input if name in self.numbers]
        data = [self.weights[name] for name in node.input if name in self.weights]
        (x, *_), shape, add = inputs, self.shapes[node.output[0]], self._add
        match node.op_type:
            case "Identity":
                return [x]
            case "Conv":
                return [self._convolution(node, given)]
            case "MaxPool":
                x, fields = self._window(x, given)
                fields["filterHeight"], fields["filterWidth"] = given["kernel_shape"]
                return [add("MAX_POOL_2D", [x], shape, "Pool2D", **fields)]
            case "Relu" | "Sigmoid":
                return [add(_UNARY[node.op_type], [x], shape)]
            case "Clip" if data == [0, 6]:
                return [add("RELU6", [x], shape)]
            case "PRelu":
                return [add("PRELU", [x, np.moveaxis(data[0], 0, -1)], shape)]
            case "Add" | "Mul" if not data:
                return [add(node.op_type.upper(), inputs, shape, node.op_type)]
            case "Concat":
                return [add("CONCATENATION", inputs, shape, "Concatenation", axis=3)]
            case "Split":
                starts = range(0, shape[3] * len(node.output), shape[3])
                return [add("SLICE", [x, [0, 0, 0, start], shape], shape) for start in starts]
            case "Resize" if given["mode"] == b"nearest":
                name = "RESIZE_NEAREST_NEIGHBOR"
                return [add(name, [x, shape[1:3]], shape, "ResizeNearestNeighbor")]
            case "DepthToSpace" if given == {"blocksize": 2, "mode": b"CRD"}:
                return [add("DEPTH_TO_SPACE", [x], shape, "DepthToSpace", blockSize=2)]
            case "GlobalAveragePool":
                return [add("MEAN", [x, [1, 2]], shape, "Reducer", keepDims=True)]
            case "Flatten":
                return [add("RESHAPE", [x, shape], shape)]
            case "Gemm" if given.get("transB"):
                return [add("FULLY_CONNECTED", [x, *data], shape, "FullyConnected")]
        raise ValueError(f"the translation to LiteRT does not know this {node.op_type}")


def write_model(path: Path, destination: Path) -> list[int]:
    """Returns the shape of the result, with its channels last."""
    graph = onnx.shape_inference.infer_shapes(onnx.load(path)).graph
    translation, builder = _Translation(graph), flatbuffers.Builder()
    builder.Finish(translation.model.Pack(builder), b"TFL3")
    destination.write_bytes(builder.Output())
    return translation.shapes[graph.output[0].name]
