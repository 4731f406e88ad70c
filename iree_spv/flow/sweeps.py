"""Run one group's reduction as an earlier stage of another's dispatch.

Both have the same parallel loops, so the earlier totals never leave the workgroup. Two patterns:

- The second sum starts from the first, as when a convolution reads the parts of a concat in turn.
- The second reduction reads the same data again, with the first's total: the variance after the
  mean, or the sum of exponentials after the maximum.
"""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import replace

from iree_spv.flow.dispatch import Dispatch, Operand, Stage, Write
from iree_spv.flow.invert import invert
from iree_spv.flow.unfuse import SWEEP
from iree_spv.index import Index
from iree_spv.ir import expr
from iree_spv.ir.expr import TRUE, Expr
from iree_spv.ir.graph import Tensor
from iree_spv.ir.product import product_of


def chained(
    group: Dispatch, producer: Dispatch, stores: Mapping[Tensor, Write], is_only_reader: bool
) -> Dispatch | None:
    """The producer's stages, then the group. `stores` are the producer's that the group reads."""
    own, other = group.reduction_loops, producer.reduction_loops
    if producer.pool_sizes or producer.is_selected or len(own) != len(other):
        return None
    if (point := _point(group, producer, stores)) is None:
        return None
    if _reads([accumulator.initial for accumulator in group.accumulators], stores):
        if not (is_only_reader and _continues(group, producer, stores)):
            return None
    elif not _rereads(group, producer):
        return None

    # The producer's loops get names of their own, since their extents may differ.
    suffix = f"{SWEEP}{len(producer.earlier)}"
    loops = tuple(replace(b, name=a.name + suffix) for a, b in zip(own, other, strict=True))
    point |= {old.name: new.index for old, new in zip(other, loops, strict=True)}

    def moved(stage: Stage) -> Stage:
        reductions = loops if stage is producer.root else stage.reduction_loops
        return stage.with_loops((*group.parallel_loops, *reductions), point)

    first = producer.map_stages(moved)
    values = {write.destination: write.value for write in first.writes}

    def forwarded(e: Expr) -> Expr | None:
        return values[e.attr] if e.op == "element_of" and e.attr in stores else None

    earlier = [replace(stage, writes=()) for stage in first.stages if stage.accumulators]
    last = _with_reads_in_updates(group, stores)
    last = last.numbered_from(sum(len(stage.accumulators) for stage in earlier))
    last = last.map_expressions(lambda e: expr.transform([e], forwarded)[0])
    root = replace(last.root, writes=(*last.writes, *first.writes))
    return Dispatch((*earlier, root), (*group.fused, *producer.fused))


def _continues(group: Dispatch, producer: Dispatch, stores: Mapping[Tensor, Write]) -> bool:
    """Whether the group's sum of products starts from the producer's, and uses it no more."""
    totals = {e for stage in producer.earlier for e in stage.running}
    is_raw = [w.value for w in producer.writes if w.value not in totals] == list(producer.running)
    uses = [e for write in group.writes for e in (write.value, write.guard)]
    uses += [*(o.value for o in group.operands), *(a.update for a in group.accumulators)]
    is_start = group.accumulators[0].initial.op == "element_of" and not _reads(uses, stores)
    return is_raw and is_start and _are_products(group, producer)


def _rereads(group: Dispatch, producer: Dispatch) -> bool:
    """Whether both reduce the same data over loops of the same extents."""
    own, other = ([loop.extent for loop in it.reduction_loops] for it in (group, producer))
    is_shared = not group.sites.keys().isdisjoint(producer.sites)
    return own == other and is_shared and not _are_products(group, producer)


def _reads(roots: list[Expr], stores: Mapping[Tensor, Write]) -> list[Expr]:
    return [e for e in expr.walk(roots) if e.op == "element_of" and e.attr in stores]


def _are_products(*groups: Dispatch) -> bool:
    """Whether all are sums of products of two operands."""
    products = [product_of(group.root.op) if group.root.op else None for group in groups]
    return all(p and p.guard is TRUE and p.left.operand is not p.right.operand for p in products)


def _point(
    group: Dispatch, producer: Dispatch, stores: Mapping[Tensor, Write]
) -> dict[str, Index] | None:
    """The producer's parallel loops in terms of the group's, if these correspond one to one."""
    own, other = group.parallel_loops, producer.parallel_loops
    points = []
    for e in _reads(group.loop_expressions, stores):
        store, found = stores[e.attr], [expr.index_of(index) for index in e.args]
        indices = [i for i in found if i is not None and i.variables <= {x.name for x in own}]
        if len(indices) < len(found) or store.guard is not TRUE:
            return None
        there = invert(other, store.indices, e.attr.shape, indices)
        back = invert(own, indices, e.attr.shape, store.indices)
        if not (there and back and there.guard is back.guard is TRUE):
            return None
        points.append(there.point)
    return points[0] if points and all(point == points[0] for point in points) else None


def _with_reads_in_updates(group: Dispatch, stores: Mapping[Tensor, Write]) -> Dispatch:
    """Move all that depends on `stores` out of the operands, which may be staged or shared."""
    operands, values = list(group.operands), {}
    for number, operand in enumerate(group.operands):
        if not _reads([operand.value], stores):
            continue
        dtype = operand.value.dtype
        nodes = [e for e in expr.walk([operand.value]) if e.op == "element_of"]
        loads = [Operand(operand.indices, e) for e in nodes if not _reads([e], stores)]
        numbers = [number, *range(len(operands), len(operands) + len(loads))]
        operands[number] = loads[0] if loads else Operand((), expr.const(0, dtype))
        operands += loads[1:]
        args = {x.value: expr.arg(k, x.value.dtype) for k, x in zip(numbers, loads, strict=False)}
        rest = replace(operand, value=expr.substitute([operand.value], values=args)[0])
        values[expr.arg(number, dtype)] = rest.element
    accumulators = [
        replace(it, update=expr.substitute([it.update], values=values)[0])
        for it in group.accumulators
    ]
    return group.with_root(operands=tuple(operands), accumulators=tuple(accumulators))
