"""Ops that ONNX defines as functions of others. They are converted by those definitions."""

from __future__ import annotations

from dataclasses import replace
from typing import Any

import onnx
from onnx import helper

from iree_spv.errors import SourceError
from iree_spv.frontend.layers.value import Value
from iree_spv.frontend.onnx import protos
from iree_spv.frontend.onnx.body import Reader
from iree_spv.frontend.onnx.node import Call, Datum, converts
from iree_spv.sizes import is_fixed


@converts("RMSNormalization", "RotaryEmbedding", "SwiGLU", "GeGLU", "GroupedMatMul")
@converts("CausalConvWithState", "LinearAttention", "LogCumSumExp")
@converts("HannWindow", "HammingWindow", "BlackmanWindow", static=["size"])
@converts("CenterCropPad", static=["shape"])
def expand(call: Call, *inputs: Value | None) -> list[Datum]:
    given = {name: call.get(name) for name in call.node.schema.attributes}
    attributes = {k: helper.make_attribute(k, x) for k, x in given.items() if x not in (None, [])}
    function = _definition(call, list(attributes.values()), inputs)
    arguments = {name: x for name, x in zip(function.input, inputs, strict=False) if x}
    for node in function.node:
        # What the op was not given is left out of the nodes too.
        node.input[:] = [x * (x in arguments or x not in function.input) for x in node.input]
        for attribute in node.attribute:
            if attribute.ref_attr_name:
                name = attribute.name
                attribute.CopyFrom(attributes[attribute.ref_attr_name])
                attribute.name = name
        node.name = call.node.label
    wanted = zip(function.output, call.node.outputs, strict=False)
    graph = onnx.GraphProto(node=function.node, output=[{"name": name} for name, _ in wanted])
    body = Reader(function.opset_import[0].version, None).subgraph(graph, lambda: "")
    return replace(body, owner=call.node).convert(arguments, call.trips)


def _definition(
    call: Call, attributes: list[onnx.AttributeProto], inputs: tuple[Value | None, ...]
) -> onnx.FunctionProto:
    schema: Any = call.node.schema
    function = onnx.FunctionProto()
    if schema.has_function:
        function.CopyFrom(schema.function_body)
        return function
    node = helper.make_node(call.op, call.node.inputs, call.node.outputs)
    node.attribute.extend(attributes)
    types = [
        helper.make_tensor_type_proto(protos.code(x), [n if is_fixed(n) else None for n in x.shape])
        if x
        else onnx.TypeProto()
        for x in inputs
    ]
    texts = node.SerializeToString(), [it.SerializeToString() for it in types]
    function.ParseFromString(schema.get_context_dependent_function(*texts))
    if not function.node:
        raise SourceError(f"ONNX does not define it for {list(inputs)} with these attributes")
    return function
