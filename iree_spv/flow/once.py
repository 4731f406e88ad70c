"""Find the work that follows from run-time sizes alone, such as a detector's grid of anchors.

With fixed sizes it would be a constant. With a range its dispatches come first, and run once for
each size. Their results have memory of their own, which no call writes.

| An op on sizes alone                                                  | Is computed      |
|-----------------------------------------------------------------------|------------------|
| Is costly: a reduction, a math function, or no larger than such input | Once             |
| Is cheap, but fusion gives it a buffer                                | Once             |
| Is cheap, as a mask is, or the coordinates of a resize                | Where it is read |
"""

from __future__ import annotations

from collections.abc import Callable, Container, Sequence
from dataclasses import replace

from iree_spv.flow.dispatch import Dispatch
from iree_spv.flow.footprint import CHEAP_OPS
from iree_spv.flow.group import has_reduction
from iree_spv.ir import build, expr
from iree_spv.ir.graph import KEEP, Graph, StructuredOp, Tensor
from iree_spv.sizes import largest, typical
from iree_spv.target import Target

_MAX_KEPT = 1 << 22  # Elements at the typical size: as many as a folded constant may grow to.


def from_sizes(graph: Graph, target: Target) -> frozenset[Tensor]:
    """The tensors that depend on a size and on no input, and are small enough to keep."""
    varying, found = {port.tensor for port in graph.inputs}, set[Tensor]()
    for op in graph.ops:
        if not varying.isdisjoint(op.tensors):
            varying.update(op.results)
        elif op.has_sizes or not found.isdisjoint(op.tensors):
            found.update(op.results)
    return frozenset(
        it
        for it in found
        if typical(it.size) <= _MAX_KEPT
        and largest(it.size) * it.dtype.itemsize <= target.max_buffer_range
    )


def keep_costly(graph: Graph, target: Target) -> Graph:
    """Give a buffer to the last costly op on each way from the sizes to what every call runs.

    Its readers get a copy. That fuses away, unless it is a result or a part of a concat, whose
    memory the calls write.
    """
    sized, costly = from_sizes(graph, target), set[Tensor]()
    for op in graph.ops:
        if sized.issuperset(op.results) and _is_costly(op, costly):
            costly.update(op.results)
    if not costly:
        return graph
    in_calls = {port.tensor for port in graph.results}
    for op in reversed(graph.ops):
        if not in_calls.isdisjoint(op.results) and costly.isdisjoint(op.results):
            in_calls.update(op.tensors)
    last = costly & in_calls
    is_kept = (not last.isdisjoint(op.results) for op in graph.ops)  # As the rule meets them.

    def rule(op: StructuredOp) -> Sequence[Tensor] | None:
        if not next(is_kept):
            return None
        kept = replace(op, attributes={**op.attributes, KEEP: True})
        return [build.elementwise(lambda value: value, result) for result in kept.results]

    return graph.rewrite(rule)


def split_groups(
    groups: Sequence[Dispatch], sized: Container[object], whole: Callable[[Tensor], Tensor]
) -> tuple[list[Dispatch], list[Dispatch]]:
    """The groups that can run once, and the others. `whole` gives the concat that holds a part."""
    once = {
        it
        for it in groups
        if all(write.destination in sized for write in it.writes)
        and all(whole(tensor) in sized for tensor in it.stored)
    }
    while True:
        others = [it for it in groups if it not in once]
        written = {whole(tensor) for it in others for tensor in it.stored}
        spoilt = {it for it in once if not written.isdisjoint(map(whole, (*it.sites, *it.stored)))}
        if not spoilt:
            return [it for it in groups if it in once], others
        once -= spoilt


def _is_costly(op: StructuredOp, costly: set[Tensor]) -> bool:
    size = op.results[0].size
    functions = (e for e in expr.walk(op.body) if e.args and e.op not in (*CHEAP_OPS, "extract"))
    if has_reduction(op) or (largest(size) > 1 and any(e.dtype.is_float for e in functions)):
        return True
    return typical(size) <= sum(typical(it.size) for it in costly.intersection(op.tensors))
