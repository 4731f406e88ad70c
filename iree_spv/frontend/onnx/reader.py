"""Turn an ONNX model into a `Model`: choose the nodes, check them, and convert them per shape.

In the graph, each op carries its node's name, and all that decides a shape has been computed.
"""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from functools import partial
from pathlib import Path

import numpy as np
import onnx
import onnx.inliner

from iree_spv.counts import Count
from iree_spv.dtypes import Array
from iree_spv.errors import InputError, SourceError
from iree_spv.frontend.layers.counted import Counted
from iree_spv.frontend.layers.scalar import numpy_type
from iree_spv.frontend.layers.value import Value, constant
from iree_spv.frontend.onnx import converters as converters  # Importing registers them.
from iree_spv.frontend.onnx import halves, masks, protos, topology
from iree_spv.frontend.onnx.body import Body, Reader
from iree_spv.frontend.onnx.node import find_schema
from iree_spv.frontend.onnx.protos import at, text
from iree_spv.frontend.onnx.refusal import Part, list_unsupported, without_randomness
from iree_spv.ir.graph import Graph, Input, Port, Tensor
from iree_spv.ir.model import Model, Parameter, Shape

_PROBE_EXTENT = 64  # For an open dimension other than a batch, where only a rank is wanted.


def read(source: Path | onnx.ModelProto, first: Sequence[str], last: Sequence[str]) -> Model:
    origin, folder = (str(source), source.parent) if isinstance(source, Path) else ("", None)
    with at(origin, blames_inputs=False):
        model = _prepare(protos.load(source) if isinstance(source, Path) else source)
        graph = model.graph
        stored = {text(tensor.name) for tensor in graph.initializer}
        arguments = {text(x.name): x for x in graph.input if text(x.name) not in stored}
        ordered = masks.with_selections(graph, topology.in_order(graph, {*stored, *arguments}))
        outputs = [text(output.name) for output in graph.output]
        topology.check_names([*first, *(last or outputs)], ordered, {*stored, *arguments})
        whole = _Source(model, Reader(_opset(model), folder), origin, ordered, arguments, outputs)
        return whole.part(first, last)


@dataclass(frozen=True)
class _Source:
    model: onnx.ModelProto
    reader: Reader
    origin: str
    ordered: Sequence[onnx.NodeProto]
    arguments: Mapping[str, onnx.ValueInfoProto]
    outputs: Sequence[str]
    advises: bool = True  # Whether a refusal looks for parts that compile.

    def part(self, first: Sequence[str], last: Sequence[str]) -> Model:
        graph, reader, results = self.model.graph, self.reader, list(last or self.outputs)
        chosen, used = topology.select(self.ordered, first, results)
        if unused := [name for name in first if name not in used]:
            raise SourceError(f"the results {results} do not depend on {unused[0]!r}")
        asked = Part(
            self.ordered, reader.opset, self.arguments, first, last, results, self._compiles
        )

        def remedies(refused: Sequence[onnx.NodeProto]) -> str:
            return asked.remedies(refused) if self.advises else ""

        if listed := list_unsupported(chosen, reader.opset):
            refused = [x for x in chosen if isinstance(find_schema(x, reader.opset), str)]
            raise SourceError(listed + remedies(refused))
        nodes = [reader.node(proto, partial(remedies, [proto])) for proto in chosen]
        # A node may be needed for one output while another is given from outside.
        nodes = [
            replace(n, outputs=tuple("" if x in first else x for x in n.outputs)) for n in nodes
        ]
        arguments = dict(self.arguments)
        if first or last:
            needed = {name: info for name, info in arguments.items() if name in used}
            inferred = topology.describe(self.model, self.ordered, first)
            arguments = {name: self._completed(info) for name, info in inferred.items()} | needed
        body = Body(reader.constants(graph, used.difference(arguments)), nodes, results)
        static, counts, parameters = body.static_tensors(), body.static_tensors((), True), []
        for name, info in arguments.items():
            with at(f"input {name!r}"):
                given = protos.parameter(info)
            # A number may count a loop's trips. Data may not: the host would run the model.
            is_count = name in counts and not given.dtype.is_float and set(given.shape) <= {1}
            parameters.append(replace(given, decides_shapes=name in static or is_count))
        network = _Network(text(graph.name) or "main", self.origin, tuple(parameters), body)
        labels = tuple(dict.fromkeys(body.labels()))
        return Model(network.name, network.parameters, network.specialize, tuple(results), labels)

    def _compiles(self, first: Sequence[str], last: Sequence[str]) -> bool:
        """Whether the part is read, and converted if its shapes are known, without its data."""
        try:
            part = replace(self, advises=False).part(first, last)
            if part.is_static:
                _probe(part)
        except (InputError, SourceError):
            return False
        deciding = [it for it in part.parameters if it.decides_shapes]
        return not any(it.dtype.is_float or it.name in first for it in deciding)

    def _completed(self, info: onnx.ValueInfoProto) -> onnx.ValueInfoProto:
        """Where ONNX cannot infer a tensor's type, converting what leads to it may show it."""
        name, declared = text(info.name), info.type.tensor_type
        has_rank = declared.HasField("shape")
        if has_rank and all(dim.HasField("dim_value") for dim in declared.shape.dim):
            return info
        plain = replace(self, ordered=without_randomness(self.ordered), advises=False)
        try:
            before = plain.part((), [name])
            if has_rank and not before.is_static:
                return info
            graph = _probe(before)
        except (InputError, SourceError):
            return info
        port, varying = graph.results[0], [count.axis for count in graph.counts]
        extents = enumerate(port.tensor.shape)
        shape = [n if before.is_static and axis not in varying else None for axis, n in extents]
        code = protos.code(Value(port.tensor, port.unsigned))
        return onnx.helper.make_tensor_value_info(name, code, shape)


def _probe(model: Model) -> Graph:
    """The graph for some shapes that the model may take."""
    shapes = [
        tuple((_PROBE_EXTENT if axis else 1) if n is None else n for axis, n in enumerate(it.shape))
        for it in model.parameters
    ]
    contents = {
        position: np.broadcast_to(np.ones((), numpy_type(it.dtype, it.unsigned)), shapes[position])
        for position, it in enumerate(model.parameters)
        if it.decides_shapes
    }
    return model.specialize(shapes, contents)


@dataclass(frozen=True)
class _Network:
    name: str
    origin: str
    parameters: tuple[Parameter, ...]
    body: Body

    def specialize(self, shapes: Sequence[Shape], contents: Mapping[int, Array]) -> Graph:
        values, inputs, counts = {}, [], []
        results: list[Port] = []
        sizes: dict[Tensor, Port] = {}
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
                if isinstance(made, Counted):
                    sizes.setdefault(made.count.tensor, Port(f"{name}.count", made.count.tensor))
                    source = len(self.body.results) + list(sizes).index(made.count.tensor)
                    counts.append(Count(len(results), made.along, source))
                results.append(Port(name, made.tensor, made.unsigned))
        graph = Graph(self.name, tuple(inputs), (*results, *sizes.values()), counts=tuple(counts))
        return halves.widen_intermediates(graph)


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
