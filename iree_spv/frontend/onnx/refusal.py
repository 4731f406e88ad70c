"""The message for unsupported ops, with the flags that compile the rest of the model."""

from __future__ import annotations

import shlex
from collections.abc import Collection, Sequence
from dataclasses import dataclass

import onnx

from iree_spv.errors import SourceError
from iree_spv.frontend.onnx import protos, topology
from iree_spv.frontend.onnx.node import find_schema, label

_NAMES_SHOWN = 5
_SEQUENCE_MAKERS = ("SplitToSequence", "SequenceConstruct", "SequenceInsert", "SequenceErase")
_REASONS = {
    **dict.fromkeys(
        ("NonMaxSuppression", "NonZero", "Compress", "Unique"),
        "the size of its result depends on the data",
    ),
    **dict.fromkeys(
        (
            *("RandomNormal", "RandomNormalLike", "RandomUniform", "RandomUniformLike"),
            *("Bernoulli", "Multinomial"),
        ),
        "it is random",
    ),
}


def list_unsupported(nodes: Sequence[onnx.NodeProto], opset: int) -> str:
    """A line for each op that is not supported, under a heading; empty if there is none."""
    unsupported: dict[str, list[str]] = {}
    for proto in nodes:
        if isinstance(op := find_schema(proto, opset), str):
            unsupported.setdefault(op, []).append(repr(label(proto)))
    lines = ["these ops are not supported:"] * bool(unsupported)
    for op, names in unsupported.items():
        more = f" and {len(names) - _NAMES_SHOWN} more" * (len(names) > _NAMES_SHOWN)
        reason = f" ({_REASONS[op]})" if op in _REASONS else ""
        lines.append(f"  {repr(op)[1:-1]}: {', '.join(names[:_NAMES_SHOWN])}{more}{reason}")
    return "\n".join(lines)


@dataclass(frozen=True)
class Part:
    """The part of a model that was asked for."""

    model: onnx.ModelProto
    nodes: Sequence[onnx.NodeProto]  # All of the model's, in order.
    arguments: Collection[str]
    first: Sequence[str]
    last: Sequence[str]
    results: Sequence[str]

    def remedies(self, refused: Sequence[onnx.NodeProto]) -> str:
        """Lines with the flags that compile what comes before these nodes, and what comes after."""
        made = [name for proto in refused for name in topology.makes(proto)]
        lines = []
        if last := self._before(made):
            lines.append(f"to compile what comes before: {self._flags(self.first, last)}")
        if first := self._after(made):
            lines.append(f"to compile what comes after: {self._flags(first, self.last)}")
        return "".join(f"\n{line}" for line in lines)

    def _before(self, made: Sequence[str]) -> list[str]:
        """What the part computes from its arguments, and hands to the refused nodes or beyond."""
        chosen, _ = topology.select(self.nodes, self.first, self.results)
        given = {*self.arguments, *self.first}
        tainted = topology.downstream(chosen, made)
        computed = topology.downstream(chosen, given) - given - tainted
        beyond = [proto for proto in chosen if not tainted.isdisjoint(topology.makes(proto))]
        needed = [*(name for proto in beyond for name in topology.uses(proto)), *self.results]
        for proto in reversed(chosen):  # A sequence cannot be a result, but what it holds can.
            if proto.op_type in _SEQUENCE_MAKERS and set(topology.makes(proto)) & set(needed):
                computed.difference_update(topology.makes(proto))
                needed += topology.uses(proto)
        return [name for name in dict.fromkeys(needed) if name in computed]

    def _after(self, made: Sequence[str]) -> list[str]:
        """The arguments that stand in for the refused nodes, if they can and any work follows."""
        chosen, used = topology.select(self.nodes, [*self.first, *made], self.results)
        first = [name for name in dict.fromkeys([*self.first, *made]) if name in used]
        if all(set(made).isdisjoint(topology.uses(proto)) for proto in chosen):
            return []
        try:
            for info in topology.describe(self.model, self.nodes, first).values():
                protos.parameter(info)
        except SourceError:
            return []
        return first

    def _flags(self, first: Sequence[str], last: Sequence[str]) -> str:
        _, used = topology.select(self.nodes, first, last or self.results)
        flags = [("--first", name) for name in first if name in used]
        flags += [("--last", name) for name in last]
        return shlex.join(word for flag in flags for word in flag)
