"""Which nodes depend on which: their order, and the parts that `first` and `last` cut."""

from __future__ import annotations

import collections
import difflib
import heapq
import math
from collections.abc import Collection, Mapping, Sequence

import onnx

from iree_spv.errors import SourceError
from iree_spv.frontend.onnx.node import label
from iree_spv.frontend.onnx.protos import FAILURES, text


def uses(proto: onnx.NodeProto) -> list[str]:
    """The node's inputs, and the tensors that its subgraphs take from outside."""
    graphs = [given.g for given in proto.attribute if given.type == onnx.AttributeProto.GRAPH]
    return [*map(text, filter(None, proto.input)), *(x for g in graphs for x in captured(g))]


def makes(proto: onnx.NodeProto) -> list[str]:
    return list(map(text, filter(None, proto.output)))


def captured(graph: onnx.GraphProto) -> list[str]:
    own = {text(x.name) for x in (*graph.input, *graph.initializer)}
    own.update(name for proto in graph.node for name in makes(proto))
    used = [name for proto in graph.node for name in uses(proto)]
    used += [text(output.name) for output in graph.output]
    return [name for name in dict.fromkeys(used) if name not in own]


def in_order(graph: onnx.GraphProto, given: Collection[str]) -> list[onnx.NodeProto]:
    """The nodes, each after those that it uses, and otherwise as the file has them."""
    nodes = list(graph.node)
    makers: dict[str, int] = {}
    for number, proto in enumerate(nodes):
        for name in makes(proto):
            if name in given or name in makers:
                raise SourceError(f"node {label(proto)!r} makes {name!r}, which exists already")
            makers[name] = number
    users: list[list[int]] = [[] for _ in nodes]
    awaited = [0] * len(nodes)
    for number, proto in enumerate(nodes):
        for name in (name for name in uses(proto) if name not in given):
            if name not in makers:
                raise SourceError(f"node {label(proto)!r} uses {name!r}, which nothing makes")
            users[makers[name]].append(number)
            awaited[number] += 1
    ready, order = [number for number, count in enumerate(awaited) if not count], []
    while ready:
        number = heapq.heappop(ready)
        order.append(nodes[number])
        for user in users[number]:
            awaited[user] -= 1
            if not awaited[user]:
                heapq.heappush(ready, user)
    if len(order) < len(nodes):
        stuck = next(proto for proto, count in zip(nodes, awaited, strict=True) if count)
        raise SourceError(f"the graph has a cycle, on which node {label(stuck)!r} depends")
    return order


def check_names(
    names: Sequence[str], nodes: Sequence[onnx.NodeProto], given: Collection[str]
) -> None:
    known = {*given, *(name for proto in nodes for name in makes(proto))}
    for name in names:
        if name not in known:
            close = difflib.get_close_matches(str(name), sorted(known))
            raise SourceError(
                f"there is no tensor {name!r}" + f"; similar are {close}" * bool(close)
            )


def select(
    nodes: Sequence[onnx.NodeProto], first: Collection[str], results: Sequence[str]
) -> tuple[list[onnx.NodeProto], set[str]]:
    """Of ordered nodes, those that lead to the results but not to `first`, and what they use."""
    chosen, used = [], set(results)
    for proto in reversed(nodes):
        if any(name in used and name not in first for name in makes(proto)):
            chosen.append(proto)
            used.update(uses(proto))
    return chosen[::-1], used


def downstream(nodes: Sequence[onnx.NodeProto], sources: Collection[str]) -> set[str]:
    """The sources, and all that ordered nodes compute from them."""
    reached = set(sources)
    for proto in nodes:
        if not reached.isdisjoint(uses(proto)):
            reached.update(makes(proto))
    return reached


def narrowest_cut(
    edges: Mapping[str, Sequence[str]],
    starts: Sequence[str],
    ends: Collection[str],
    allowed: Collection[str],
    most: int,
) -> list[str]:
    """The fewest allowed tensors that every path from a start to an end passes; of several such
    sets, that nearest to the starts. It is empty if it would take more than `most`.

    This is a maximum flow, in which each allowed tensor lets one unit from its entry to its exit.
    """
    room: dict[object, dict[object, float]] = collections.defaultdict(dict)
    names = dict.fromkeys([*starts, *edges, *(x for own in edges.values() for x in own)])
    room["start"] = {(name, "entry"): math.inf for name in starts}
    for name in names:
        room[name, "entry"][name, "exit"] = 1 if name in allowed else math.inf
        onward = ["end"] if name in ends else [(x, "entry") for x in edges.get(name, ())]
        room[name, "exit"].update(dict.fromkeys(onward, math.inf))
    for _ in range(most + 1):
        previous: dict[object, object] = {"start": None}
        waiting = list(previous)
        for place in waiting:
            reached = [x for x, left in room[place].items() if left and x not in previous]
            previous.update(dict.fromkeys(reached, place))
            waiting += reached
        if "end" not in previous:
            return [x for x in names if (x, "entry") in previous and (x, "exit") not in previous]
        place = "end"
        while (before := previous[place]) is not None:
            room[before][place] -= 1
            room[place][before] = room[place].get(before, 0) + 1
            place = before
    return []


def describe(
    model: onnx.ModelProto, nodes: Sequence[onnx.NodeProto], names: Sequence[str]
) -> dict[str, onnx.ValueInfoProto]:
    """The types of tensors inside the model, as far as ONNX infers them along ordered nodes."""
    if not names:
        return {}
    if list(map(makes, nodes)) != list(map(makes, model.graph.node)):
        model, original = onnx.ModelProto(), model
        model.CopyFrom(original)
        del model.graph.node[:]
        model.graph.node.extend(nodes)
    try:
        graph = onnx.shape_inference.infer_shapes(model, data_prop=True).graph
    except FAILURES as error:
        raise SourceError(f"the types of {list(names)} cannot be inferred: {error}") from None
    info = onnx.helper.make_tensor_value_info
    infos = {text(x.name): x for x in (*graph.value_info, *graph.output, *graph.input)}
    infos |= {
        t.name: info(t.name, t.data_type, t.dims) for t in graph.initializer if t.name in names
    }
    return {name: infos.get(name) or onnx.ValueInfoProto(name=name) for name in names}
