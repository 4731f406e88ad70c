"""Run one group's reduction as an earlier sweep of another's, in one dispatch.

Both have the same parallel loops, so the earlier totals never leave the workgroup. Two patterns:

- The second sum starts from the first, as when a convolution reads the parts of a concat in turn.
- The second reduction reads the same data again, with the first's total: the variance after the
  mean, or the sum of exponentials after the maximum.
"""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import replace

from iree_spv.flow.dispatch import Operand, Sweep, total
from iree_spv.flow.group import Group, Output
from iree_spv.flow.invert import invert
from iree_spv.index import Index
from iree_spv.ir import expr
from iree_spv.ir.expr import TRUE, Expr
from iree_spv.ir.graph import Loop, Tensor
from iree_spv.ir.product import product_of


def chained(
    group: Group, producer: Group, stores: Mapping[Tensor, Output], is_only_reader: bool
) -> Group | None:
    """The group with the producer as a sweep. `stores` are the producer's that the group reads."""
    own, other = _reductions(group), _reductions(producer)
    is_plain = not any(output.pool for output in producer.outputs) and not producer.is_selected
    if (
        not (is_plain and len(own) == len(other))
        or (point := _point(group, producer, stores)) is None
    ):
        return None
    if _reads([accumulator.initial for accumulator in group.accumulators], stores):
        if not (is_only_reader and _continues(group, producer, stores)):
            return None
    elif not _rereads(group, producer):
        return None

    # The producer's loops get names of their own, since their extents may differ.
    suffix = f"_sweep{len(producer.earlier)}"
    loops = tuple(replace(b, name=a.name + suffix) for a, b in zip(own, other, strict=True))
    point |= {old.name: new.index for old, new in zip(other, loops, strict=True)}
    moved = producer.with_extents({}, point)
    first = sum(len(sweep.accumulators) for sweep in moved.earlier)
    totals = {e: total(first + k, e.dtype) for k, e in enumerate(producer.running)}
    outputs = [o.mapped(lambda e: expr.substitute([e], values=totals)[0]) for o in moved.outputs]
    values = {output.destination: output.value for output in outputs}

    def forwarded(e: Expr) -> Expr | None:
        return values[e.attr] if e.op == "element_of" and e.attr in stores else None

    group = _with_reads_in_updates(group, stores)
    group = group.map_expressions(lambda e: expr.transform([e], forwarded)[0])
    return replace(
        group,
        outputs=(*group.outputs, *outputs),
        ops=(*group.ops, *producer.ops),
        earlier=(*moved.earlier, Sweep(loops, moved.operands, moved.accumulators)),
    )


def _continues(group: Group, producer: Group, stores: Mapping[Tensor, Output]) -> bool:
    """Whether the group's sum of products starts from the producer's, and uses it no more."""
    is_raw = [o.value for o in producer.outputs if o.value.op != "total"] == list(producer.running)
    uses = [e for output in group.outputs for e in output.expressions]
    uses += [*(o.value for o in group.operands), *(a.update for a in group.accumulators)]
    is_start = group.accumulators[0].initial.op == "element_of" and not _reads(uses, stores)
    return is_raw and is_start and _are_products(group, producer)


def _rereads(group: Group, producer: Group) -> bool:
    """Whether both reduce the same data over loops of the same extents."""
    own, other = ([loop.extent for loop in _reductions(it)] for it in (group, producer))
    is_shared = not group.sites.keys().isdisjoint(producer.sites)
    return own == other and is_shared and not _are_products(group, producer)


def _reductions(group: Group) -> list[Loop]:
    return [loop for loop in group.loops if loop.is_reduction]


def _reads(roots: list[Expr], stores: Mapping[Tensor, Output]) -> list[Expr]:
    return [e for e in expr.walk(roots) if e.op == "element_of" and e.attr in stores]


def _are_products(*groups: Group) -> bool:
    """Whether all are sums of products of two operands."""
    products = [product_of(group.root) if group.root else None for group in groups]
    return all(p and p.guard is TRUE and p.left.operand is not p.right.operand for p in products)


def _point(
    group: Group, producer: Group, stores: Mapping[Tensor, Output]
) -> dict[str, Index] | None:
    """The producer's parallel loops in terms of the group's, if these correspond one to one."""
    own, other = ([x for x in it.loops if not x.is_reduction] for it in (group, producer))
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


def _with_reads_in_updates(group: Group, stores: Mapping[Tensor, Output]) -> Group:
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
    return replace(group, operands=tuple(operands), accumulators=tuple(accumulators))
