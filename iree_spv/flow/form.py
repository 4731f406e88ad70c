"""Turn a graph into dispatches: give each stored tensor a storage and a layout, and flatten reads.

Arguments and results are row-major. A temporary has its channels innermost if a convolution made
it, and otherwise follows what it was made from, so a network keeps one layout between its edges.
"""

from __future__ import annotations

import re
from dataclasses import dataclass, replace
from functools import reduce

from iree_spv.dtypes import DType
from iree_spv.flow.dispatch import Dispatch, Slot, Storage, Write, read, read_offsets, reads
from iree_spv.flow.fuse import form_groups
from iree_spv.flow.group import Group, Output
from iree_spv.flow.guards import with_guards_in_operands
from iree_spv.index import Index, strides, weighted_sum
from iree_spv.ir import expr
from iree_spv.ir.classify import ConvolutionLoops, classify_loops
from iree_spv.ir.expr import Expr
from iree_spv.ir.graph import Constant, Graph, Port, Tensor
from iree_spv.target import Target


@dataclass(frozen=True)
class Flow:
    """A whole function as dispatches that run in order."""

    inputs: tuple[Storage, ...]
    outputs: tuple[Storage, ...]
    dispatches: tuple[Dispatch, ...]


@dataclass(frozen=True)
class _Placed:
    """Where a tensor lies: its storage, and the stride of each of its own axes."""

    storage: Storage
    strides: tuple[int, ...]


def form_dispatches(graph: Graph, target: Target) -> Flow:
    groups = form_groups(graph, target)
    places: dict[int | Tensor, _Placed] = {p.tensor: _port(p, True) for p in graph.inputs}
    places |= {number: _port(port, False) for number, port in enumerate(graph.results)}
    # A result that other dispatches read too is written once, straight to the result's buffer.
    stored = {output.destination for group in groups for output in group.outputs}
    needed = []
    for group in groups:
        number = group.outputs[0].destination
        copied = graph.results[number].tensor if isinstance(number, int) and not group.ops else None
        if copied and copied in stored and copied not in places:
            places[copied] = places[number]
        else:
            needed.append(group)
    dispatches = [with_guards_in_operands(_dispatch(group, places)) for group in needed]
    return Flow(
        tuple(places[port.tensor].storage for port in graph.inputs),
        tuple(places[number].storage for number in range(len(graph.results))),
        tuple(dispatches),
    )


def _port(port: Port, is_input: bool) -> _Placed:
    tensor = port.tensor
    storage = Storage(
        port.name,
        "input" if is_input else "output",
        tensor.dtype,
        tensor.shape,
        unsigned=port.unsigned,
    )
    return _Placed(storage, strides(tensor.shape))


def _dispatch(group: Group, places: dict[int | Tensor, _Placed]) -> Dispatch:
    slots: dict[Storage, int] = {}

    def flatten(e: Expr) -> Expr | None:
        if e.op != "element_of":
            return None
        tensor = e.attr
        if tensor not in places:
            assert isinstance(tensor, Constant)
            storage = Storage(tensor.name, "constant", tensor.dtype, tensor.shape, tensor.data)
            places[tensor] = _Placed(storage, strides(tensor.shape))
        place = places[tensor]
        return read(slots.setdefault(place.storage, len(slots)), e.dtype, _offset(e, place))

    ops = [op for op in (group.root, *reversed(group.ops)) if op]
    kind = ops[0].name.removeprefix("linalg.") if ops else "copy"
    name = re.sub(r"\W", "_", kind, flags=re.ASCII)
    writes = tuple(Write(0, Index(), output.value, output.guard) for output in group.outputs)
    dispatch = Dispatch(
        name, tuple(dict.fromkeys(ops)), group.loops, (), group.operands, group.accumulators, writes
    ).map_expressions(lambda e: expr.transform([e], flatten)[0])
    dispatch = replace(dispatch, slots=tuple(map(Slot.whole, slots)))
    placed = []
    for output, write in zip(group.outputs, dispatch.writes, strict=True):
        if output.destination not in places:
            places[output.destination] = _temporary(output, _minor_loop(group, dispatch), dispatch)
        place = places[output.destination]
        offset = weighted_sum(zip(output.indices, place.strides, strict=True))
        slot = slots.setdefault(place.storage, len(slots))
        placed.append(replace(write, slot=slot, offset=offset))
    return replace(dispatch, slots=tuple(map(Slot.whole, slots)), writes=tuple(placed))


def _offset(element: Expr, place: _Placed) -> Expr:
    known, gathered = [], []
    for value, stride in zip(element.args, place.strides, strict=True):
        if (index := expr.index_of(value)) is not None:
            known.append((index, stride))
        else:
            gathered.append(expr.apply("muli", value, expr.const(stride, DType.i32)))
    start = expr.position(weighted_sum(known))
    return reduce(lambda left, right: expr.apply("addi", left, right), gathered, start)


def _minor_loop(group: Group, dispatch: Dispatch) -> str | None:
    """The loop that should run along memory in what the dispatch writes."""
    wide = {loop.name for loop in dispatch.parallel_loops if loop.extent > 1}
    roles = classify_loops(group.root) if group.root and dispatch.product else None
    if isinstance(roles, ConvolutionLoops):
        channels = [name for name in roles.depth + roles.output_channel if name in wide]
        return channels[-1] if channels else None
    for source in reads(dispatch.loop_expressions):
        if dispatch.slots[source.attr].storage.layout != "row-major":
            for offset in read_offsets(source):
                return next((name for name in sorted(wide) if offset.coefficient(name) == 1), None)
    return None


def _temporary(output: Output, minor: str | None, dispatch: Dispatch) -> _Placed:
    tensor = output.destination
    assert isinstance(tensor, Tensor)
    axes = list(range(len(tensor.shape)))
    along = [axis for axis in axes if minor in output.indices[axis].variables]
    order = [axis for axis in axes if axis not in along] + along
    shape = tuple(tensor.shape[axis] for axis in order)
    layout = "row-major" if order == axes else f"axes {order} of the source's tensor"
    name = dispatch.layers[-1] if dispatch.layers else dispatch.name
    storage = Storage(name, "temporary", tensor.dtype, shape, layout=layout)
    return _Placed(storage, tuple(strides(shape)[order.index(axis)] for axis in axes))
