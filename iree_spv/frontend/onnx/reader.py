"""Turn an ONNX model into a `Model`: choose the nodes, check them, and convert them per shape.

In the graph, each op carries its node's name, and all that decides a shape has been computed.
"""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from functools import partial
from pathlib import Path

import onnx
import onnx.inliner

from iree_spv.dtypes import Array
from iree_spv.errors import SourceError
from iree_spv.frontend.layers.value import Value, constant
from iree_spv.frontend.onnx import converters as converters  # Importing registers them.
from iree_spv.frontend.onnx import halves, masks, protos, topology
from iree_spv.frontend.onnx.body import Body, Reader
from iree_spv.frontend.onnx.node import find_schema
from iree_spv.frontend.onnx.protos import at, text
from iree_spv.frontend.onnx.refusal import Part, list_unsupported
from iree_spv.ir.graph import Graph, Input, Port
from iree_spv.ir.model import Model, Parameter, Shape


def read(source: Path | onnx.ModelProto, first: Sequence[str], last: Sequence[str]) -> Model:
    origin, folder = (str(source), source.parent) if isinstance(source, Path) else ("", None)
    with at(origin, blames_inputs=False):
        model = _prepare(protos.load(source) if isinstance(source, Path) else source)
        graph, reader = model.graph, Reader(_opset(model), folder)
        results = list(last) or [text(output.name) for output in graph.output]
        stored = {text(tensor.name) for tensor in graph.initializer}
        arguments = {text(x.name): x for x in graph.input if text(x.name) not in stored}
        ordered = masks.with_selections(graph, topology.in_order(graph, {*stored, *arguments}))
        topology.check_names([*first, *results], ordered, {*stored, *arguments})
        chosen, used = topology.select(ordered, first, results)
        if unused := [name for name in first if name not in used]:
            raise SourceError(f"the results {results} do not depend on {unused[0]!r}")
        remedies = Part(model, ordered, list(arguments), first, last, results).remedies
        if listed := list_unsupported(chosen, reader.opset):
            refused = [x for x in chosen if isinstance(find_schema(x, reader.opset), str)]
            raise SourceError(listed + remedies(refused))
        nodes = [reader.node(proto, partial(remedies, [proto])) for proto in chosen]
        # A node may be needed for one output while another is given from outside.
        nodes = [
            replace(n, outputs=tuple("" if x in first else x for x in n.outputs)) for n in nodes
        ]
        if first or last:
            needed = {name: info for name, info in arguments.items() if name in used}
            arguments = topology.describe(model, ordered, first) | needed
        body = Body(reader.constants(graph, used.difference(arguments)), nodes, results)
        static, counts, parameters = body.static_tensors(), body.static_tensors((), True), []
        for name, info in arguments.items():
            with at(f"input {name!r}"):
                given = protos.parameter(info)
            # A number may count a loop's trips. Data may not: the host would run the model.
            is_count = name in counts and not given.dtype.is_float and set(given.shape) <= {1}
            parameters.append(replace(given, decides_shapes=name in static or is_count))
    network = _Network(text(graph.name) or "main", origin, tuple(parameters), body)
    return Model(network.name, network.parameters, network.specialize)


@dataclass(frozen=True)
class _Network:
    name: str
    origin: str
    parameters: tuple[Parameter, ...]
    body: Body

    def specialize(self, shapes: Sequence[Shape], contents: Mapping[int, Array]) -> Graph:
        values, inputs, results = {}, [], []
        for position, (given, shape) in enumerate(zip(self.parameters, shapes, strict=True)):
            tensor = Input(tuple(shape), given.dtype, given.name)
            inputs.append(Port(given.name, tensor, given.unsigned))
            known = position in contents
            values[given.name] = (
                constant(contents[position]) if known else Value(tensor, given.unsigned)
            )
        is_open = any(p.decides_shapes or None in p.shape for p in self.parameters)
        with at(self.origin, blames_inputs=is_open):
            for name, made in zip(self.body.results, self.body.convert(values), strict=True):
                if not isinstance(made, Value):
                    raise SourceError(f"result {name!r}: only tensors are supported, not sequences")
                if isinstance(made, protos.Nibbles):
                    raise SourceError(
                        f"result {name!r} has four bits: cast or dequantize it in the model"
                    )
                results.append(Port(name, made.tensor, made.unsigned))
        return halves.widen_intermediates(Graph(self.name, tuple(inputs), tuple(results)))


def _prepare(model: onnx.ModelProto) -> onnx.ModelProto:
    if not model.graph.output:
        raise SourceError("this is not an ONNX model, or its graph has no outputs")
    if model.graph.sparse_initializer:
        raise SourceError("sparse initializers are not supported: store them dense")
    try:
        return onnx.inliner.inline_local_functions(model) if model.functions else model
    except protos.FAILURES as error:
        raise SourceError(f"the model's functions cannot be inlined: {error}") from None


def _opset(model: onnx.ModelProto) -> int:
    versions = [entry.version for entry in model.opset_import if entry.domain in ("", "ai.onnx")]
    opset, newest = max(versions, default=1), onnx.defs.onnx_opset_version()
    if not 0 < opset <= newest:
        raise SourceError(
            f"its opset is {opset}, but the onnx package knows 1 to {newest}: upgrade it"
        )
    return int(opset)
