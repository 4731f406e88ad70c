"""Turn a graph into dispatches: fuse its ops, lay its tensors out, and flatten every access."""

from __future__ import annotations

from dataclasses import dataclass, replace
from functools import reduce

from iree_spv.flow.dispatch import Dispatch, Slot, Storage
from iree_spv.flow.fuse import Fused, fuse
from iree_spv.flow.guards import with_guards_in_operands
from iree_spv.flow.joining import join_constants, read_bits
from iree_spv.flow.layout import Layout, Placed, Places, assign_layouts
from iree_spv.flow.padding import pad_channels
from iree_spv.flow.stage import Write, read
from iree_spv.index import Index
from iree_spv.ir import expr
from iree_spv.ir.expr import Expr
from iree_spv.ir.graph import Graph
from iree_spv.target import Target


@dataclass(frozen=True)
class Flow:
    """A whole function as dispatches that run in order."""

    inputs: tuple[Storage, ...]
    outputs: tuple[Storage, ...]
    dispatches: tuple[Dispatch, ...]
    once: int = 0  # So many, the first, run once for each size.


def form_dispatches(graph: Graph, target: Target) -> Flow:
    fused = fuse(graph, target)
    places = assign_layouts(graph, fused, target)
    return Flow(
        tuple(places[port.tensor].storage for port in graph.inputs),
        tuple(places[number].storage for number in range(len(graph.results))),
        tuple(_dispatch(group, places, fused) for group in fused.groups),
        fused.once,
    )


def _dispatch(unpadded: Dispatch, places: Places, fused: Fused) -> Dispatch:
    group = pad_channels(unpadded, places)
    joined: Places = {}
    for constants in fused.constant_sets(group):
        storage, starts = join_constants(constants)
        for it, start in zip(constants, starts, strict=True):
            joined[it] = Placed(storage, replace(Layout.ordered(it.shape), start=start))
    before, after = ({x for stage in it.stages for x in stage.loops} for it in (unpadded, group))
    real = {loop.name: loop.extent for loop in before - after}
    return with_guards_in_operands(replace(_flattened(group, places, joined), real_extents=real))


def _flattened(group: Dispatch, places: Places, joined: Places) -> Dispatch:
    # A concat that is both read and written is bound twice.
    slots: dict[tuple[Storage, bool], int] = {}

    def flatten(e: Expr) -> Expr | None:
        if e.op != "element_of":
            return None
        if e.attr not in places:
            places[e.attr] = Placed.of_constant(e.attr)
        place = joined.get(e.attr, places[e.attr])
        dtype, offset = place.storage.dtype, _offset(e, place.layout)
        slot = slots.setdefault((place.storage, False), len(slots))
        if e.attr in joined and dtype is not e.dtype:
            return read_bits(slot, dtype, e.dtype, offset)
        return expr.convert(read(slot, dtype, offset), e.dtype)

    def placed(write: Write) -> Write:
        place = places[write.destination]
        slot = slots.setdefault((place.storage, True), len(slots))
        value = expr.convert(write.value, place.storage.dtype)
        return Write(slot, (place.layout.offset(write.indices),), value, write.guard)

    flat = group.map_expressions(lambda e: expr.transform([e], flatten)[0])
    flat = flat.map_stages(lambda stage: replace(stage, writes=tuple(map(placed, stage.writes))))
    return replace(flat, slots=tuple(Slot.whole(storage) for storage, _ in slots))


def _offset(element: Expr, layout: Layout) -> Expr:
    indices = [expr.index_of(value) for value in element.args]
    gathered = [
        expr.apply("muli", value, expr.position(layout.stride(axis)))
        for axis, value in enumerate(element.args)
        if indices[axis] is None
    ]
    start = expr.position(layout.offset([index or Index() for index in indices]))
    return reduce(lambda left, right: expr.apply("addi", left, right), gathered, start)
