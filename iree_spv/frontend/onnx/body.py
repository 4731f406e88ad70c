"""The nodes of a graph or of a subgraph, checked once and converted for each set of shapes."""

from __future__ import annotations

from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass, replace

from iree_spv.errors import SourceError
from iree_spv.frontend.layers.value import Value
from iree_spv.frontend.onnx.node import Call, Datum, Node
from iree_spv.frontend.onnx.protos import at
from iree_spv.ir.graph import Result, Tensor
from iree_spv.ir.model import SOURCE_NAMES

# Of these ops' inputs from that position on, only the shape, the type or the length is taken.
_CONTENTS_READ = {"Shape": 0, "Size": 0, "SequenceLength": 0, "CastLike": 1}


@dataclass(frozen=True)
class Body:
    """It keeps no protobuf, so the weights are held once."""

    constants: Mapping[str, Value]
    nodes: Sequence[Node]  # Each after those that it uses.
    results: Sequence[str]
    refusal: str = ""  # Why a branch cannot be converted, which matters only if it is taken.

    def convert(self, outer: Mapping[str, Datum]) -> list[Datum]:
        """The results, given the arguments or the tensors of the enclosing graphs."""
        if self.refusal:
            raise SourceError(self.refusal)
        values = {**outer, **self.constants}
        for node in self.nodes:
            with at(f"{node.schema.name} {node.label!r}"):
                done: dict[Tensor, Tensor] = {}
                for name, made in Call(node, values).convert().items():
                    if isinstance(made, Value):
                        values[name] = _finished(made, node, done)
                    else:
                        items = tuple(_finished(item, node, done) for item in made.items)
                        values[name] = replace(made, items=items)
        return [values[name] for name in self.results]

    def static_tensors(self, static_results: Collection[str] = ()) -> set[str]:
        """The tensors from outside whose contents decide a shape, or one of those results."""
        static = set(static_results)
        for node in reversed(self.nodes):
            static.update(node.static_inputs.values())
            if not static.isdisjoint(node.outputs):
                static.update(filter(None, node.inputs[: _CONTENTS_READ.get(node.schema.name)]))
            for branch in node.attributes.values():
                if isinstance(branch, Body):
                    pairs = zip(branch.results, node.outputs, strict=False)
                    static |= branch.static_tensors([own for own, name in pairs if name in static])
        return static.difference(self.constants, *[node.outputs for node in self.nodes])


def _finished(value: Value, node: Node, done: dict[Tensor, Tensor]) -> Value:
    """The same value, with the node's label and type on the ops that have no label yet."""
    if 0 in value.shape:
        return value.filled(0, value.shape)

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
    return value.holding(done.get(value.tensor, value.tensor))
