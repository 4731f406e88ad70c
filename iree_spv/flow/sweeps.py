"""Make a consumer a later pass of its producer, which hands its totals on in registers.

Both have the same parallel loops, so the totals never leave the workgroup. Three patterns:

- The second sum starts from the first, as when a convolution reads the parts of a concat in turn.
- The second reduction reads the same data again, with the first's total: the variance after the
  mean, or the sum of exponentials after the maximum.
- A map reads the same data again, with the totals: the last step of a norm or of a softmax.
"""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import replace

from iree_spv.flow.dispatch import Dispatch, Read
from iree_spv.flow.group import element
from iree_spv.flow.invert import Inverse, invert
from iree_spv.flow.split import divided_loop, strip_mine
from iree_spv.flow.stage import Operand, Stage, Write
from iree_spv.flow.unfuse import SWEEP
from iree_spv.index import Index
from iree_spv.ir import expr
from iree_spv.ir.expr import TRUE, Expr
from iree_spv.ir.graph import Loop, Tensor
from iree_spv.ir.product import product_of


def chained(
    group: Dispatch, producer: Dispatch, stores: Mapping[Tensor, Write], is_only_reader: bool
) -> Dispatch | None:
    """The producer's stages, then the group. `stores` are the producer's that the group reads."""
    own, other = group.reduction_loops, producer.reduction_loops
    is_plain = not producer.pool_sizes and producer.passes[-1].has_root_of(producer)
    if not is_plain or producer.is_selected or len(own) != len(other):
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


def mapped_over_rows(
    group: Dispatch, producer: Dispatch, stores: Mapping[Tensor, Write]
) -> Dispatch | None:
    """The producer, and then the group as a map over the points that the producer reduces."""
    if producer.pool_sizes or producer.is_selected or _are_products(producer):
        return None
    if producer.reduction_size * producer.parallel_size != group.parallel_size:
        return None
    if producer.reduction_size == 1 or any(write.guard is not TRUE for write in stores.values()):
        return None
    if producer.passes[-1].has_root_of(producer):
        producer = _strip_mined(producer)
    own = {x.name: Loop(f"{x.name}_map", x.extent) for x in producer.reduction_loops}
    loops = (*producer.parallel_loops, *own.values())
    point = {x.name: own.get(x.name, x).index * (x.iterates) for x in producer.loops}
    rows = producer.root.with_loops(loops, point)
    if (inverse := _along_same_data(group, rows)) is None:
        return None
    stage = group.root.with_loops(loops, inverse.point)
    values = {}
    for e in _reads(stage.expressions, stores):
        indices = [index.substitute(point) for index in stores[e.attr].indices]
        if e is not element(e.attr, indices):
            return None
        values[e] = stores[e.attr].value
    stage, stages = stage.mapped(lambda e: expr.substitute([e], values=values)[0]), producer.stages
    if stages[-1].loops == loops:
        stage, stages = replace(stage, writes=stages[-1].writes + stage.writes), stages[:-1]
    return Dispatch((*stages, stage), tuple(dict.fromkeys((*group.fused, *producer.fused))))


def _strip_mined(group: Dispatch) -> Dispatch:
    """With a reduction loop for each axis that is read, where a reshape has joined several."""
    indices = expr.indices_in(group.root.expressions)
    if not (group.reductions and (found := divided_loop(indices, group.reduction_loops))):
        return group
    place, size = group.reduction_loops.index(found[0]), found[1]
    for stage in (*group.earlier, group.root):
        group = strip_mine(group, stage.reduction_loops[place], size)
    return _strip_mined(group)


def _along_same_data(group: Dispatch, rows: Stage) -> Inverse | None:
    """The group's loops in terms of the stage's, if both read each element of some tensor once."""
    for e in expr.walk(operand.element for operand in rows.operands):
        there = Read(e, True).indices if e.op == "element_of" else None
        for here in (site.indices for site in group.sites.get(e.attr, ())) if there else ():
            if there and here and invert(rows.loops, there, e.attr.shape, here):
                inverse = invert(group.loops, here, e.attr.shape, there)
                if inverse and inverse.guard is TRUE:
                    return inverse
    return None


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
