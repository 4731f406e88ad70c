"""The nodes of a graph or of a subgraph, checked once and converted for each set of shapes."""

from __future__ import annotations

from collections.abc import Callable, Collection, Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from pathlib import Path

import onnx

from iree_spv.errors import SourceError
from iree_spv.frontend import extents
from iree_spv.frontend.layers import stepping
from iree_spv.frontend.layers.counted import Counted
from iree_spv.frontend.layers.value import Value, is_known, known, with_sizes_folded
from iree_spv.frontend.onnx import bounded, protos, topology
from iree_spv.frontend.onnx.measures import Measure
from iree_spv.frontend.onnx.node import Call, Datum, Node, find_schema, label, read_node
from iree_spv.frontend.onnx.protos import at, text
from iree_spv.frontend.onnx.refusal import list_unsupported
from iree_spv.ir.graph import Result, Tensor
from iree_spv.ir.model import SOURCE_NAMES
from iree_spv.sizes import largest

# Of these ops' inputs from that position on, only the shape, the type or the length is taken.
_CONTENTS_READ = {"Shape": 0, "Size": 0, "SequenceLength": 0, "CastLike": 1}
_MAX_OPAQUE = 64  # Elements of a constant that changes with the trip; larger ones are buffers.


@dataclass(frozen=True)
class Body:
    """It keeps no protobuf, so the weights are held once."""

    constants: Mapping[str, Value]
    nodes: Sequence[Node]  # Each after those that it uses.
    results: Sequence[str]
    arguments: Sequence[str] = ()  # Of a loop's body.
    refusal: Callable[[], str] | None = None  # Why a subgraph cannot be converted, if it is run.
    owner: Node | None = None  # The node whose definition this is.

    def convert(
        self, outer: Mapping[str, Datum], trips: int = 1, varying: Collection[str] = ()
    ) -> list[Datum]:
        """The results, given the arguments or the tensors of the enclosing graphs.

        The loops around it take `trips` in all, and the `varying` tensors change between those.
        """
        if self.refusal:
            raise SourceError(self.refusal())
        values, varying = {**outer, **self.constants}, set(varying)
        for node in self.nodes:
            with at(f"{node.schema.name} {node.label!r}"):
                call, varies = Call(node, values, trips, varying), not varying.isdisjoint(node.uses)
                results = _for_any_trip(call) if varies else bounded.convert(call)
                if varies and _CONTENTS_READ.get(node.schema.name) != 0:
                    varying.update(results)
                done: dict[Tensor, Tensor] = {}
                results = _with_sizes_folded(call, results)
                for name, made in results.items():
                    if isinstance(made, Value):
                        values[name] = _finished(made, self.owner or node, done)
                    else:
                        items = tuple(_finished(item, node, done) for item in made.items)
                        values[name] = replace(made, items=items)
        return [values[name] for name in self.results]

    def run(self, call: Call, arguments: Sequence[Datum], trips: int) -> list[Datum]:
        """One of a loop's trips."""
        given = dict(zip(self.arguments, arguments, strict=True))
        varying = [*call.varying, *(given if trips > 1 else ())]
        return self.convert({**call.values, **given}, call.trips * trips, varying)

    def labels(self) -> Iterator[str]:
        """Of its nodes, and of those in their subgraphs."""
        for node in self.nodes:
            yield node.label
            for inner in (it for it in node.attributes.values() if isinstance(it, Body)):
                yield from inner.labels()

    def only(self, results: Sequence[str]) -> tuple[Body, set[str]]:
        """The part that leads to these results, and the tensors that it uses."""
        chosen, used = [], set(results)
        for node in reversed(self.nodes):
            if not used.isdisjoint(node.outputs):
                chosen.append(node)
                used.update(node.uses)
        return replace(self, nodes=chosen[::-1], results=results), used

    def static_tensors(
        self, static_results: Collection[str] = (), counts: bool = False
    ) -> set[str]:
        """The tensors from outside whose contents decide a shape, or one of those results.

        With `counts`, also those that decide how often a loop runs.
        """
        static = set(static_results)
        for node in reversed(self.nodes):
            static.update(node.static_inputs.values())
            is_static = not static.isdisjoint(node.outputs)
            if is_static:
                static.update(filter(None, node.inputs[: _CONTENTS_READ.get(node.schema.name)]))
            for inner in (it for it in node.attributes.values() if isinstance(it, Body)):
                if inner.arguments:
                    static |= inner._static_in_loop(node, static, counts)
                else:
                    pairs = zip(inner.results, node.outputs, strict=False)
                    static |= inner.static_tensors([own for own, x in pairs if x in static], counts)
        return static.difference(self.constants, *[node.outputs for node in self.nodes])

    def _static_in_loop(self, node: Node, outer: Collection[str], counts: bool) -> set[str]:
        """What an argument needs, so do its first value and the result that gives its next."""
        skip = int(node.schema.name == "Loop")  # Its first argument counts, and its condition ends.
        results = {
            own for own, x in zip(self.results[skip:], node.outputs, strict=False) if x in outer
        }
        ends = {self.results[0], *self.arguments[:2]} if skip and counts else set()
        carried = self.arguments[
            skip : len(self.arguments) - node.attributes.get("num_scan_inputs", 0)
        ]
        while True:
            static = self.static_tensors(results | ends, counts)
            more = {new for old, new in zip(carried, self.results, strict=False) if old in static}
            if more <= results:
                break
            results |= more
        pairs = list(zip(self.arguments, node.inputs, strict=False))[skip * (not counts) :]
        return static.difference(self.arguments) | {x for own, x in pairs if x and own in static}


@dataclass(frozen=True)
class Reader:
    opset: int
    folder: Path | None

    def node(self, proto: onnx.NodeProto, remedies: Callable[[], str]) -> Node:
        """A node of a supported op. `remedies` is for unsupported ops in its subgraphs."""
        schema = find_schema(proto, self.opset)
        assert not isinstance(schema, str)
        with at(f"{schema.name} {label(proto)!r}"):
            node = read_node(proto, schema, self.folder, lambda g: self.subgraph(g, remedies))
        return replace(node, captured=topology.uses(proto)[len(node.uses) :])

    def constants(self, graph: onnx.GraphProto, used: Collection[str]) -> dict[str, Value]:
        constants = {}
        for tensor in graph.initializer:
            if (name := text(tensor.name)) in used:
                with at(f"initializer {name!r}"):
                    constants[name] = protos.initializer(tensor, self.folder)
        return constants

    def subgraph(self, graph: onnx.GraphProto, remedies: Callable[[], str]) -> Body:
        if graph.sparse_initializer:
            raise SourceError("sparse initializers are not supported: store them dense")
        stored = {text(tensor.name) for tensor in graph.initializer}
        arguments = [text(given.name) for given in graph.input if text(given.name) not in stored]
        results = [text(output.name) for output in graph.output]
        ordered = topology.in_order(graph, {*topology.captured(graph), *stored, *arguments})
        chosen, used = topology.select(ordered, (), results)
        if listed := list_unsupported(chosen, self.opset, is_inner=True):
            return Body({}, [], results, arguments, lambda: listed + remedies())
        nodes = [self.node(proto, remedies) for proto in chosen]
        return Body(self.constants(graph, used), nodes, results, arguments)


def _for_any_trip(call: Call) -> dict[str, Datum]:
    """A node's results. Where the trip's constants meet data, they stay out of the code."""
    made, node = bounded.convert(call), call.node
    has_subgraph = any(isinstance(it, Body) for it in node.attributes.values())
    if has_subgraph or any(not isinstance(x, Value) or is_known(x) for x in made.values()):
        return made
    hidden = {}
    for name in set(node.inputs).intersection(call.varying).difference(node.static_inputs.values()):
        x = call.values[name]
        is_small = type(x) is Value and 0 < largest(x.tensor.size) <= _MAX_OPAQUE
        if is_small and isinstance(x, Value) and (data := known(x)) is not None:
            hidden[name] = stepping.opaque(data)
    return bounded.convert(replace(call, values={**call.values, **hidden})) if hidden else made


def _with_sizes_folded(call: Call, results: dict[str, Datum]) -> dict[str, Datum]:
    """Arithmetic on run-time sizes is done at once, so that it can decide shapes."""
    inputs = [x for x in call.inputs if isinstance(x, Value)]
    others = [x for x in inputs if not extents.holds_sizes(x.tensor)]
    if len(others) == len(inputs) or not (call.op == "CastLike" or all(map(is_known, others))):
        return results
    return {k: with_sizes_folded(x) if isinstance(x, Value) else x for k, x in results.items()}


def _finished(value: Value, node: Node, done: dict[Tensor, Tensor]) -> Value:
    """The same value, with the node's label and type on the ops that have no label yet."""
    if isinstance(value, Counted | Measure):
        value = replace(value, count=_finished(value.count, node, done))
    if 0 in value.shape:
        return replace(value, tensor=value.filled(0, value.shape).tensor)

    def is_pending(tensor: Tensor) -> bool:
        return isinstance(tensor, Result) and not tensor.op.label and tensor not in done

    stack = [value.tensor]
    while stack:  # Not by recursion: a recurrent layer is a chain of thousands of ops.
        tensor = stack.pop()
        if isinstance(tensor, Result) and is_pending(tensor):
            if operands := list(filter(is_pending, tensor.op.tensors)):
                stack += [tensor, *operands]
            else:
                marks = {**tensor.op.attributes, SOURCE_NAMES: (node.schema.name,)}
                labelled = replace(tensor.op.with_tensors(done), attributes=marks, label=node.label)
                done.update(zip(tensor.op.results, labelled.results, strict=True))
    return replace(value, tensor=done.get(value.tensor, value.tensor))
