"""The message for unsupported ops, with the flags that compile the rest of the model."""

from __future__ import annotations

import copy
import shlex
from collections.abc import Callable, Collection, Sequence
from dataclasses import dataclass

import onnx
from onnx.helper import make_attribute, make_node

from iree_spv.frontend.onnx import protos, topology
from iree_spv.frontend.onnx.node import Node, find_schema, label

_NAMES_SHOWN = 5
_MAX_FLAGS = 8
_SEQUENCE_MAKERS = ("SplitToSequence", "SequenceConstruct", "SequenceInsert", "SequenceErase")
_RANDOM_LIKE = ("RandomNormalLike", "RandomUniformLike", "Bernoulli")  # Shaped like their input.
_RANDOM = (*_RANDOM_LIKE, "RandomNormal", "RandomUniform", "Multinomial")


def list_unsupported(nodes: Sequence[onnx.NodeProto], opset: int, is_inner: bool = False) -> str:
    """A line for each op that is not supported, under a heading; empty if there is none."""
    supply = (  # No cut can lie inside a subgraph.
        "export the model with its values as an input"
        if is_inner
        else "cut the model there, and pass its values as an input"
    )
    reasons = dict.fromkeys(_RANDOM, f"it is random: {supply}")
    reasons["Unique"] = "the size of its result depends on the data"
    unsupported: dict[str, list[str]] = {}
    for proto in nodes:
        if isinstance(op := find_schema(proto, opset), str):
            unsupported.setdefault(op, []).append(repr(label(proto)))
    lines = ["these ops are not supported:"] * bool(unsupported)
    for op, names in unsupported.items():
        more = f" and {len(names) - _NAMES_SHOWN} more" * (len(names) > _NAMES_SHOWN)
        reason = f" ({reasons[op]})" if op in reasons else ""
        lines.append(f"  {repr(op)[1:-1]}: {', '.join(names[:_NAMES_SHOWN])}{more}{reason}")
    return "\n".join(lines)


@dataclass(frozen=True)
class Part:
    """The part of a model that was asked for."""

    nodes: Sequence[onnx.NodeProto]  # All of the model's, in order.
    opset: int
    arguments: Collection[str]
    first: Sequence[str]
    last: Sequence[str]
    results: Sequence[str]
    compiles: Callable[[Sequence[str], Sequence[str]], bool]  # With another `first` and `last`.

    def remedies(self, refused: Sequence[onnx.NodeProto]) -> str:
        """Lines with the flags that compile what comes before these nodes, and what comes after."""
        chosen, _ = topology.select(self.nodes, self.first, self.results)
        made = [name for proto in refused for name in topology.makes(proto)]
        blocked = [*made, *self._sized_by_data(chosen)]
        attempts: dict[str, list[tuple[Sequence[str], Sequence[str]]]] = {
            "before": [(self.first, self._before(chosen, cut)) for cut in (made, blocked)],
            "after": [(cut, self.last) for cut in (made, self._after(chosen, blocked))],
        }
        lines = []
        for side, cuts in attempts.items():
            for first, last in cuts:
                if side == "after":
                    first = [*self.first, *first]
                _, used = topology.select(self.nodes, first, last or self.results)
                first = [name for name in dict.fromkeys(first) if name in used]
                is_idle = not last if side == "before" else set(first) >= set(self.results)
                if not is_idle and self.compiles(first, last):
                    flags = [("--first", x) for x in first] + [("--last", x) for x in last]
                    words = shlex.join(word for flag in flags for word in flag)
                    lines.append(f"\nto compile what comes {side}: {words}")
                    break
        return "".join(lines)

    def _sized_by_data(self, chosen: Sequence[onnx.NodeProto]) -> list[str]:
        """The results of nodes that take a shape from the contents of the part's arguments."""
        readers = [proto for proto in chosen if proto.op_type not in ("Shape", "Size")]
        data, found = topology.downstream(readers, {*self.arguments, *self.first}), []
        for proto in chosen:
            if not isinstance(schema := find_schema(proto, self.opset), str):
                node = Node("", schema, tuple(map(protos.text, proto.input)), (), {})
                if not data.isdisjoint(node.static_inputs.values()):
                    found += topology.makes(proto)
        return found

    def _before(self, chosen: Sequence[onnx.NodeProto], made: Sequence[str]) -> list[str]:
        """What the part computes from its arguments, and hands to the refused nodes or beyond.

        If that is much, the part ends earlier, where the fewest tensors cross.
        """
        given = {*self.arguments, *self.first}
        tainted = topology.downstream(chosen, made)
        computed = topology.downstream(chosen, given) - given - tainted
        beyond = [proto for proto in chosen if not tainted.isdisjoint(topology.makes(proto))]
        needed = [*(name for proto in beyond for name in topology.uses(proto)), *self.results]
        needed = [name for name in dict.fromkeys(needed) if name in computed]
        tensors = computed - _sequences(chosen)
        if len(needed) <= _NAMES_SHOWN and tensors.issuperset(needed):
            return needed
        sources = {name: topology.uses(proto) for proto in chosen for name in topology.makes(proto)}
        return topology.narrowest_cut(sources, needed, given, tensors, _MAX_FLAGS)

    def _after(self, chosen: Sequence[onnx.NodeProto], made: Sequence[str]) -> list[str]:
        """The earliest of the places beyond these tensors where the fewest cross."""
        users: dict[str, list[str]] = {}
        for proto in chosen:
            for name in topology.uses(proto):
                users.setdefault(name, []).extend(topology.makes(proto))
        tensors = topology.downstream(chosen, made) - _sequences(chosen)
        return topology.narrowest_cut(users, made, self.results, tensors, _MAX_FLAGS)


def _sequences(nodes: Sequence[onnx.NodeProto]) -> set[str]:
    return {
        x for proto in nodes if proto.op_type in _SEQUENCE_MAKERS for x in topology.makes(proto)
    }


def without_randomness(nodes: Sequence[onnx.NodeProto]) -> list[onnx.NodeProto]:
    """The nodes, with each random op that is shaped like its input replaced by a cast of that."""
    result = list(nodes)
    for number, proto in enumerate(nodes):
        if any(it.HasField("g") for it in proto.attribute):
            result[number] = copy.deepcopy(proto)
            for graph in (it.g for it in result[number].attribute if it.HasField("g")):
                inner = without_randomness(graph.node)
                del graph.node[:]
                graph.node.extend(inner)
        elif proto.op_type in _RANDOM_LIKE:
            types = [make_attribute("to", it.i) for it in proto.attribute if it.name == "dtype"]
            op = "Cast" if types else "Identity"
            result[number] = make_node(op, proto.input, proto.output)
            result[number].attribute.extend(types)
    return result
