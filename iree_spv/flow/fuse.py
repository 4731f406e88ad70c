"""Decide which ops share a dispatch.

Ops are visited from the results back. Each joins the groups that read it, or starts its own and so
gets a buffer. Afterwards no group has more than one reduction op or more bindings than allowed.
"""

from __future__ import annotations

import math
from collections.abc import Sequence
from dataclasses import replace

from iree_spv.errors import LimitError
from iree_spv.flow.footprint import CHEAP_OPS
from iree_spv.flow.group import Group, has_reduction, is_stored
from iree_spv.index import linearize
from iree_spv.ir import build, expr
from iree_spv.ir.graph import MAX_ELEMENTS, Access, Graph, Result, StructuredOp, Tensor
from iree_spv.target import Target

FUSE_PRODUCERS = "__fuse_producers"  # An op with this attribute recomputes what it reads.
_KEEP = "__keep"  # An op with this attribute gets a buffer.

_MAX_COMPLEXITY = 600  # Keeps a kernel's size, and the cost of fusing, bounded.
_SMALL_GROWTH = 16  # What a pad or a bias adds, which even a larger group takes in,
_MAX_SMALL_OPS = 32  # until it has this many ops.
_CHEAP_WORK = 4  # What may be redone at each read, to save a pass through memory.


def form_groups(graph: Graph, target: Target) -> list[Group]:
    """The groups that compute a normalized graph, in an order in which they can run."""
    graph = graph.rewrite(lambda op: _fit_bindings(op, target))
    after_reduction = _after_reduction(graph)
    groups: list[Group] = []
    readers: dict[Tensor, set[int]] = {}

    def place(number: int, group: Group) -> None:
        groups[number : number + 1] = [group]
        for tensor in group.sites:
            readers.setdefault(tensor, set()).add(number)

    for number, port in enumerate(graph.results):
        if port.tensor.size:
            place(len(groups), Group.storing({number: port.tensor}))
    for op in reversed(graph.ops):
        numbers = sorted({n for result in op.results for n in readers.get(result, ())})
        numbers = [n for n in numbers if any(r in groups[n].sites for r in op.results)]
        old = [groups[n] for n in numbers]
        new = _join(op, old, op in after_reduction) if old else []
        if new is not None and all(_fits(*pair, target) for pair in zip(new, old, strict=True)):
            for number, group in zip(numbers, new, strict=True):
                place(number, group)
            continue
        needed = [r for r in op.results if any(r in group.sites for group in old)]
        for group in _own_groups(op, needed, target):
            place(len(groups), group)
    return groups[::-1]


def _join(op: StructuredOp, readers: list[Group], after_reduction: bool) -> list[Group] | None:
    """The readers with the op fused in, where that is possible and pays."""
    if op.attributes.get(_KEEP):
        return None
    if has_reduction(op):
        rooted = readers[0].with_root(op) if len(readers) == 1 else None
        return [rooted] if rooted else None
    sites = [(g, site) for g in readers for r in op.results for site in g.sites.get(r, ())]
    if any(site.indices is None for _, site in sites):
        return None
    loads = [op.operands[k].tensor for k in op.used_arguments] + list(op.tables)
    one_load = sum(is_stored(tensor) and tensor.size > 1 for tensor in loads) <= 1
    work = _work(op)
    evaluations = sum(
        math.prod(x.extent for x in g.loops if repeated or not x.is_reduction)
        for g, _, repeated in {(g, site.indices, site.repeated) for g, site in sites}
    )
    size = op.results[0].size
    pays = (
        evaluations <= size
        or (one_load and work == 0)
        or all(g.root and g.root.attributes.get(FUSE_PRODUCERS) for g in readers)
        # What follows a reduction is better done once, as that reduction's epilogue.
        or (not after_reduction and (evaluations <= 2 * size or (one_load and work <= _CHEAP_WORK)))
    )
    return [group.inline(op) for group in readers] if pays else None


def _fits(new: Group, old: Group, target: Target) -> bool:
    if new.bindings > target.max_bindings:
        return False
    is_small = new.complexity <= old.complexity + _SMALL_GROWTH and len(old.ops) < _MAX_SMALL_OPS
    return new.complexity <= _MAX_COMPLEXITY or is_small or not old.ops


def _work(op: StructuredOp) -> int:
    """The cost of the body, apart from moving data."""
    data: set[expr.Expr] = set()
    cost = 0
    for e in expr.walk(op.body):
        if e.op in ("arg", "extract") or any(a in data for a in e.args):
            data.add(e)
            if e.op not in ("arg", "select"):
                cost += 1 if e.op in CHEAP_OPS else _CHEAP_WORK + 1
    return cost


def _after_reduction(graph: Graph) -> set[StructuredOp]:
    """The ops that read a reduction about one to one, directly or through others of their kind."""
    found: set[StructuredOp] = set()
    for op in graph.ops:
        sources = [op.operands[k].tensor for k in op.used_arguments]
        if has_reduction(op) or any(
            isinstance(t, Result) and t.op in found and t.size >= op.results[0].size
            for t in sources
        ):
            found.add(op)
    return found


def _own_groups(op: StructuredOp, results: Sequence[Result], target: Target) -> list[Group]:
    together = Group.computing(op, results)
    if together.bindings <= target.max_bindings:
        return [together]
    apart = [Group.computing(op, [result]) for result in results]
    if (needed := max(group.bindings for group in apart)) > target.max_bindings:
        raise LimitError(
            f"{op} needs {needed} buffers in one kernel, but {target.name} binds at most "
            f"{target.max_bindings}; split the op into several with fewer operands"
        )
    return apart


def _fit_bindings(op: StructuredOp, target: Target) -> Sequence[Tensor] | None:
    """Copy operands of one type into one buffer until the op alone fits the target's bindings."""
    while True:
        inputs = [a.tensor for k, a in enumerate(op.inputs) if k in op.used_arguments]
        inputs = sorted(dict.fromkeys(filter(is_stored, inputs)), key=lambda tensor: tensor.size)
        others = [op.operands[k].tensor for k in op.used_arguments if k >= len(op.inputs)]
        excess = len({*inputs, *filter(is_stored, (*others, *op.tables))}) + 1 - target.max_bindings
        if excess <= 0:
            return op.results
        kinds = [
            [t for t in inputs if t.dtype is d] for d in dict.fromkeys(t.dtype for t in inputs)
        ]
        parts = max(kinds, key=len, default=[])[: min(excess + 1, target.max_bindings - 1)]
        if len(parts) < 2 or sum(part.size for part in parts) > MAX_ELEMENTS:
            return op.results
        joined = build.concat([build.reshape(part, [part.size]) for part in parts], 0)
        assert isinstance(joined, Result)
        joined = replace(joined.op, attributes={_KEEP: True}, label=op.label).result
        starts = {part: sum(p.size for p in parts[:k]) for k, part in enumerate(parts)}
        accesses = [
            Access(joined, (linearize(a.indices, a.tensor.shape) + starts[a.tensor],))
            if a.tensor in starts
            else a
            for a in op.inputs
        ]
        op = replace(op, inputs=tuple(accesses))
