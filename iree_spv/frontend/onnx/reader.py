"""Turn an ONNX model into a `Model`: choose the nodes, check them, and convert them per shape.

In the graph, each op carries its node's name, and all that decides a shape has been computed.
"""

from __future__ import annotations

import difflib
import math
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, replace
from pathlib import Path

import onnx
import onnx.inliner

from iree_spv import reference
from iree_spv.dtypes import Array
from iree_spv.errors import InputError, SourceError
from iree_spv.frontend.layers.value import Value, check_table, constant
from iree_spv.frontend.onnx import protos
from iree_spv.frontend.onnx.converters import CONVERTERS
from iree_spv.frontend.onnx.node import Call, Node, find_schema, label, read_node
from iree_spv.frontend.onnx.protos import text
from iree_spv.ir.graph import Constant, Graph, Input, Port, Result, Tensor, producers
from iree_spv.ir.model import Model, Parameter, Shape

_NAMES_SHOWN = 5
_ONNX_FAILURES = (
    RuntimeError,
    ValueError,
    onnx.checker.ValidationError,
    onnx.shape_inference.InferenceError,
)


def read(source: Path | onnx.ModelProto, first: Sequence[str], last: Sequence[str]) -> Model:
    origin, folder = (str(source), source.parent) if isinstance(source, Path) else ("", None)
    with _at(origin):
        model = _prepare(protos.load(source) if isinstance(source, Path) else source)
        graph = model.graph
        results = list(last) or [text(output.name) for output in graph.output]
        stored = {text(tensor.name): tensor for tensor in graph.initializer}
        arguments = {text(x.name): x for x in graph.input if text(x.name) not in stored}
        chosen, used = _select(graph, {*stored, *arguments}, first, results)
        nodes = _read_nodes(chosen, _opset(model), folder)
        # A node may be needed for one output while another is given from outside.
        nodes = [
            replace(n, outputs=tuple("" if x in first else x for x in n.outputs)) for n in nodes
        ]
        if first or last:
            arguments = _describe(model, first) | {n: x for n, x in arguments.items() if n in used}
        static = _static_tensors(nodes)
        parameters, constants = [], {}
        for name, info in arguments.items():
            with _at(f"input {name!r}"):
                parameters.append(replace(protos.parameter(info), decides_shapes=name in static))
        for name in filter(lambda name: name in used and name not in arguments, stored):
            with _at(f"initializer {name!r}"):
                constants[name] = constant(protos.array(stored[name], folder), name)
    name = text(graph.name) or "main"
    network = _Network(name, origin, tuple(parameters), constants, nodes, static, results)
    return Model(name, network.parameters, network.specialize)


@dataclass(frozen=True)
class _Network:
    """All that a graph is made from. It keeps no protobuf, so the weights are held once."""

    name: str
    origin: str
    parameters: tuple[Parameter, ...]
    constants: Mapping[str, Value]
    nodes: Sequence[Node]
    static: set[str]
    results: Sequence[str]

    def specialize(self, shapes: Sequence[Shape], contents: Mapping[int, Array]) -> Graph:
        values, inputs = dict(self.constants), []
        for position, (given, shape) in enumerate(zip(self.parameters, shapes, strict=True)):
            tensor = Input(tuple(shape), given.dtype, given.name)
            inputs.append(Port(given.name, tensor, given.unsigned))
            known = given.decides_shapes
            values[given.name] = (
                constant(contents[position]) if known else Value(tensor, given.unsigned)
            )
        is_open = any(p.decides_shapes or None in p.shape for p in self.parameters)
        for node in self.nodes:
            with _at(self.origin, is_open), _at(f"{node.schema.name} {node.label!r}", is_open):
                done: dict[Tensor, Tensor] = {}
                for name, value in Call(node, values).convert().items():
                    if name in self.static or 0 in value.shape:
                        values[name] = _folded(value)
                    else:
                        values[name] = value.holding(_labelled(value.tensor, node.label, done))
        results = [Port(name, values[name].tensor, values[name].unsigned) for name in self.results]
        return Graph(self.name, tuple(inputs), tuple(results))


@contextmanager
def _at(place: str, blames_inputs: bool = False) -> Iterator[None]:
    """Put the place before a message. What does not fit in a model of fixed shapes is its fault."""
    try:
        yield
    except (InputError, SourceError) as error:
        kind = type(error) if blames_inputs else SourceError
        raise kind(f"{place}: {error}" if place else str(error)) from None


def _prepare(model: onnx.ModelProto) -> onnx.ModelProto:
    if not model.graph.output:
        raise SourceError("this is not an ONNX model, or its graph has no outputs")
    if model.graph.sparse_initializer:
        raise SourceError("sparse initializers are not supported: store them dense")
    try:
        return onnx.inliner.inline_local_functions(model) if model.functions else model
    except _ONNX_FAILURES as error:
        raise SourceError(f"the model's functions cannot be inlined: {error}") from None


def _opset(model: onnx.ModelProto) -> int:
    versions = [entry.version for entry in model.opset_import if entry.domain in ("", "ai.onnx")]
    opset, newest = max(versions, default=1), onnx.defs.onnx_opset_version()
    if not 0 < opset <= newest:
        raise SourceError(
            f"its opset is {opset}, but the onnx package knows 1 to {newest}: upgrade it"
        )
    return int(opset)


def _select(
    graph: onnx.GraphProto, given: set[str], first: Sequence[str], results: Sequence[str]
) -> tuple[list[onnx.NodeProto], set[str]]:
    """The nodes that lead from `first` and the given tensors to the results, and what they use."""
    known = set(given)
    for proto in graph.node:
        for name in map(text, filter(None, proto.input)):
            if name not in known:
                raise SourceError(
                    f"node {label(proto)!r} uses {name!r}, which nothing before it makes"
                )
        for name in map(text, filter(None, proto.output)):
            if name in known:
                raise SourceError(f"node {label(proto)!r} makes {name!r}, which exists already")
            known.add(name)
    for name in (*first, *results):
        if name not in known:
            close = difflib.get_close_matches(str(name), sorted(known))
            raise SourceError(
                f"there is no tensor {name!r}" + f"; similar are {close}" * bool(close)
            )
    chosen, used = [], set(results)
    for proto in reversed(graph.node):
        if any(name in used and name not in first for name in map(text, proto.output)):
            chosen.append(proto)
            used.update(map(text, filter(None, proto.input)))
    if unused := [name for name in first if name not in used]:
        raise SourceError(f"the results {list(results)} do not depend on {unused[0]!r}")
    return chosen[::-1], used


def _read_nodes(chosen: Sequence[onnx.NodeProto], opset: int, folder: Path | None) -> list[Node]:
    schemas = [find_schema(proto, opset, CONVERTERS) for proto in chosen]
    unsupported: dict[str, list[str]] = {}
    for proto, schema in zip(chosen, schemas, strict=True):
        if isinstance(schema, str):
            unsupported.setdefault(schema, []).append(repr(label(proto)))
    if unsupported:
        lines = ["these ops are not supported; `first` and `last` compile a part without them:"]
        for op, names in unsupported.items():
            more = f" and {len(names) - _NAMES_SHOWN} more" * (len(names) > _NAMES_SHOWN)
            lines.append(f"  {repr(op)[1:-1]}: {', '.join(names[:_NAMES_SHOWN])}{more}")
        raise SourceError("\n".join(lines))
    nodes = []
    for proto, schema in zip(chosen, schemas, strict=True):
        assert not isinstance(schema, str)
        with _at(f"{schema.name} {label(proto)!r}"):
            nodes.append(read_node(proto, schema, folder))
    return nodes


def _describe(model: onnx.ModelProto, names: Sequence[str]) -> dict[str, onnx.ValueInfoProto]:
    """The types of tensors inside the model, as far as ONNX can infer them."""
    try:
        graph = (onnx.shape_inference.infer_shapes(model, data_prop=True) if names else model).graph
    except _ONNX_FAILURES as error:
        raise SourceError(f"the types of {list(names)} cannot be inferred: {error}") from None
    describe = onnx.helper.make_tensor_value_info
    infos = {text(info.name): info for info in (*graph.value_info, *graph.output, *graph.input)}
    infos |= {
        t.name: describe(t.name, t.data_type, t.dims) for t in graph.initializer if t.name in names
    }
    return {name: infos.get(name) or onnx.ValueInfoProto(name=name) for name in names}


def _static_tensors(nodes: Sequence[Node]) -> set[str]:
    """The tensors whose contents decide a shape, directly or through others."""
    static: set[str] = set()
    for node in reversed(nodes):
        static.update(node.static_inputs.values())
        if not static.isdisjoint(node.outputs):
            # Of some inputs an op takes only the shape or the type.
            read = {"Shape": 0, "Size": 0, "CastLike": 1}.get(node.schema.name)
            static.update(filter(None, node.inputs[:read]))
    return static


def _folded(value: Value) -> Value:
    if 0 in value.shape:
        return value.filled(0, value.shape)
    if isinstance(value.tensor, Constant):
        return value
    for op in producers([value.tensor]):
        check_table(math.prod(loop.extent for loop in op.loops), "a tensor that decides a shape")
    graph = Graph("", (), (Port("", value.tensor, value.unsigned),))
    return constant(reference.evaluate(graph, [])[0])


def _labelled(tensor: Tensor, name: str, done: dict[Tensor, Tensor]) -> Tensor:
    """The same value, with `name` on the ops that have no label yet: those of the latest node."""
    if not isinstance(tensor, Result) or tensor.op.label:
        return tensor
    if tensor not in done:
        operands = {operand: _labelled(operand, name, done) for operand in tensor.op.tensors}
        done[tensor] = replace(tensor.op.with_tensors(operands), label=name).result
    return done[tensor]
