"""`x[mask] = number`, which PyTorch's exporter writes with a `NonZero`, as a `Where`."""

from __future__ import annotations

import math
from collections.abc import Iterator, Mapping, Sequence

import onnx
from onnx.helper import make_node

from iree_spv.frontend.onnx import topology
from iree_spv.frontend.onnx.node import label
from iree_spv.frontend.onnx.protos import text

Makers = Mapping[str, onnx.NodeProto]

_PARTS = ("shape", "truth", "mask", "number")


def with_selections(
    graph: onnx.GraphProto, nodes: Sequence[onnx.NodeProto]
) -> list[onnx.NodeProto]:
    """Replaces `ScatterND(x, Transpose(NonZero(mask)), Reshape(Expand(number, ...), [-1]))`.

    The nodes that found the positions stay, and are dropped if nothing else needs them.
    """
    makers = {name: proto for proto in nodes for name in topology.makes(proto)}
    stored = {text(tensor.name): tensor for tensor in graph.initializer}
    taken = {*makers, *stored, *(text(given.name) for given in graph.input)}
    result = []
    for proto in _searching_once(nodes):
        found = _mask_and_number(proto, makers, stored)
        own = [f"{label(proto)}/{part}" for part in _PARTS] if found else []
        if not found or not taken.isdisjoint(own):
            result.append(proto)
            continue
        taken.update(own)
        (mask, number), (shape, truth, fitted, spread), x = found, own, proto.input[0]
        result += [
            make_node("Shape", [x], [shape], label(proto)),
            make_node("Cast", [mask], [truth], label(proto), to=onnx.TensorProto.BOOL),
            make_node("Reshape", [truth, shape], [fitted], label(proto)),  # Refuses a smaller mask.
            make_node("Expand", [number, shape], [spread], label(proto)),
            make_node("Where", [fitted, spread, x], proto.output, label(proto)),
        ]
    return result


def _searching_once(nodes: Sequence[onnx.NodeProto]) -> Iterator[onnx.NodeProto]:
    """For `a[mask]` and `b[mask]`, the exporter writes a `NonZero` each."""
    found: dict[str, onnx.NodeProto] = {}
    for proto in nodes:
        is_search = _is(proto, "NonZero", 1) and len(topology.makes(proto)) == 1
        first = found.setdefault(proto.input[0], proto) if is_search else proto
        yield (
            proto
            if first is proto
            else make_node("Identity", first.output, proto.output, label(proto))
        )


def _mask_and_number(
    proto: onnx.NodeProto, makers: Makers, stored: Mapping[str, onnx.TensorProto]
) -> tuple[str, str] | None:
    if not _is(proto, "ScatterND", 3) or any(x.s != b"none" for x in proto.attribute):
        return None
    points, updates = (makers.get(text(name)) for name in proto.input[1:])
    if not (points and _is(points, "Transpose", 1) and updates and _is(updates, "Reshape", 2)):
        return None
    search, copies = (makers.get(text(it.input[0])) for it in (points, updates))
    if not (search and _is(search, "NonZero", 1) and copies and _is(copies, "Expand", 2)):
        return None
    # Updates of one axis mean that a point has a coordinate for each axis of `x`.
    number, shape = stored.get(text(copies.input[0])), stored.get(text(updates.input[1]))
    if number is None or shape is None or number.dims or math.prod(shape.dims) != 1:
        return None
    swaps = all(list(x.ints) == [1, 0] for x in points.attribute)
    return (search.input[0], copies.input[0]) if swaps else None


def _is(proto: onnx.NodeProto, op: str, inputs: int) -> bool:
    return (proto.op_type, proto.domain, len(proto.input)) == (op, "", inputs)
