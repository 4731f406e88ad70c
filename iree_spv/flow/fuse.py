"""Decide which ops share a dispatch.

Ops are visited from the results back. Each joins the groups that read it, or starts its own and so
gets a buffer. Then `flow.merge` joins whole groups. No group has more bindings than allowed.
"""

from __future__ import annotations

import math
from collections import Counter
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, replace

from iree_spv.dtypes import DType
from iree_spv.errors import LimitError
from iree_spv.flow.chain import chain_groups
from iree_spv.flow.concat import ConcatPart, find_parts, is_in_place, mark_concats
from iree_spv.flow.dispatch import Dispatch
from iree_spv.flow.footprint import CHEAP_OPS
from iree_spv.flow.fusions import through_shared_memory
from iree_spv.flow.group import (
    computing,
    has_reduction,
    inlined,
    is_stored,
    rooted,
    rooted_at_each_read,
    storing,
    without_writes,
)
from iree_spv.flow.half import half_tensors, is_half_product, is_rounding
from iree_spv.flow.joining import constant_sets, temporary_sets
from iree_spv.flow.merge import merge_groups
from iree_spv.flow.once import from_sizes, keep_costly, split_groups
from iree_spv.index import linearize
from iree_spv.ir import build, expr
from iree_spv.ir.graph import (
    INLINE,
    KEEP,
    MAX_ELEMENTS,
    STRATEGY,
    Access,
    Constant,
    Graph,
    Result,
    StructuredOp,
    Tensor,
)
from iree_spv.ir.product import product_of
from iree_spv.sizes import blaming, largest, typical
from iree_spv.target import Target

FUSE_PRODUCERS = "__fuse_producers"  # An op with this attribute recomputes what it reads.

_MAX_COMPLEXITY = 600  # Keeps a kernel's size, and the cost of fusing, bounded.
# A group beyond that still takes an op that adds at most _SMALL_GROWTH, such as a pad or a bias,
# while it has fewer than _MAX_SMALL_OPS ops.
_SMALL_GROWTH = 16
_MAX_SMALL_OPS = 32
_MAX_PASSES = 3  # How often a normalisation may recompute its centred data.
_MAX_SMALL_PRODUCT = 2**22  # Multiply-adds; up to here a launch costs more than good tiles save.
_CHEAP_WORK = 4  # What may be redone at each read, to save a pass through memory.


@dataclass(frozen=True)
class Fused:
    """The groups that compute a graph, in an order in which they can run."""

    groups: Sequence[Dispatch]
    parts: Mapping[Tensor, ConcatPart]  # The tensors that are stored inside a concat,
    results: Mapping[Tensor, int]  # those that are stored in a result's buffer,
    half: frozenset[Tensor]  # and the f32 ones that are stored in f16.
    reused: frozenset[Tensor]  # What several ops read.
    shown: frozenset[Tensor]  # The graph's results.
    sized: frozenset[Tensor]  # What follows from run-time sizes alone.
    target: Target
    once: int = 0  # So many of the groups, the first, run once for each size.

    def whole(self, tensor: Tensor) -> Tensor:
        return self.parts[tensor].whole if tensor in self.parts else tensor

    def stored_type(self, tensor: Tensor) -> DType:
        return DType.f16 if tensor in self.half else tensor.dtype

    def excess(self, group: Dispatch, joined: Sequence[Sequence[Tensor]] = ()) -> int:
        """How many bindings the target lacks, if each of these sets of tensors shares one."""
        local = group.sites.keys() & group.stored
        read = {self.whole(tensor) for tensor in group.sites if tensor not in local}
        destinations = {write.destination for write in group.writes} - local
        written = {it if isinstance(it, int) else self.whole(it) for it in destinations}
        # The statistics that a map uses pass through memory after all, if its rows are cut up.
        spare = len(group.regions) == 1 and not group.passes[-1].has_root_of(group)
        saved = sum(max(len(read.intersection(it)) - 1, 0) for it in joined)
        own = len(read) + len(written) + spare - saved - self.target.max_bindings
        # Each region must fit too, with its local storages in buffers, should it have to run alone.
        apart = group.regions if len(group.regions) > 1 else ()
        return max([own, *(self.excess(region, joined) for region in apart)])

    def constant_sets(self, group: Dispatch) -> list[list[Constant]]:
        """Those that the group needs to share storages, as far as any may."""
        for with_weights in (False, True) if self.excess(group) > 0 else ():
            sets = constant_sets(group, self.reused, with_weights)
            if with_weights or self.excess(group, sets) <= 0:
                return [own for own in sets if len(own) > 1]
        return []

    def temporary_sets(self, group: Dispatch) -> list[list[Tensor]]:
        """Likewise, if the constants are not enough."""
        if self.excess(group, self.constant_sets(group)) <= 0:
            return []
        most = self.target.max_buffer_range // 16  # Elements: a few such still fit one binding.
        read = [t for t in group.sites if isinstance(t, Result) and t not in group.stored]
        free = [
            t
            for t in read
            if largest(t.size) <= most
            and not (t in self.parts or t in self.shown or t in self.sized or is_in_place(t.op))
        ]
        return temporary_sets(group, free, self.stored_type)

    def lacking(self, group: Dispatch) -> int:
        """How many bindings the target lacks even so."""
        if self.excess(group) <= 0:
            return 0
        return max(self.excess(group, [*self.constant_sets(group), *self.temporary_sets(group)]), 0)


def fuse(graph: Graph, target: Target) -> Fused:
    """Group the ops of a normalized graph."""
    graph = mark_concats(keep_costly(graph, target))
    graph = graph.rewrite(lambda op: _fit_bindings(op, target))
    parts = find_parts(graph.ops)
    uses = Counter(tensor for op in graph.ops for tensor in set(op.tensors))
    reused, shown = (
        frozenset(t for t in uses if uses[t] > 1),
        frozenset(it.tensor for it in graph.results),
    )
    sized = from_sizes(graph, target)
    fused = Fused((), parts, {}, half_tensors(graph, parts), reused, shown, sized, target)
    groups, results = _without_result_copies(_form_groups(graph, fused), graph, parts)
    once, groups = split_groups(groups, sized.difference(results), fused.whole)

    def fits(group: Dispatch) -> bool:
        return not fused.lacking(group) and group.complexity <= _MAX_COMPLEXITY

    once = merge_groups(once, parts, results, fits, groups)
    groups, needed = _without_idle_stores(merge_groups(groups, parts, results, fits), results)
    once, needed = _without_idle_stores(once, needed)
    if target.rules == "gpu":  # Software drivers are slow at barriers, and quick at launches.
        groups = chain_groups(
            groups, {*parts, *results}, through_shared_memory, lambda it: not fused.lacking(it)
        )
    fused = replace(fused, groups=[*once, *groups], results=results, once=len(once))
    # A concat that nothing reads any more needs no memory: its parts get their own.
    apart = replace(fused, parts=find_parts([op for op in graph.ops if op.results[0] in needed]))
    return fused if any(map(apart.lacking, fused.groups)) else apart


def _without_idle_stores(
    groups: Sequence[Dispatch], results: Iterable[Tensor]
) -> tuple[list[Dispatch], set[Tensor]]:
    """Drop the stores that merging left without a reader, and the groups that have no others.

    Also gives the tensors that are still needed.
    """
    needed: set[Tensor] = set()

    def need(tensors: Iterable[Tensor]) -> None:
        waiting = list(tensors)
        while waiting:
            if (tensor := waiting.pop()) not in needed:
                needed.add(tensor)
                if isinstance(tensor, Result) and is_in_place(tensor.op):
                    waiting += [access.tensor for access in tensor.op.inputs]

    need(results)
    live = []
    for group in reversed(groups):
        kept = without_writes(group, set(group.stored) - needed)
        if kept.writes:
            live.append(kept)
            need(live[-1].sites)
    return live[::-1], needed


def _without_result_copies(
    groups: Sequence[Dispatch], graph: Graph, parts: Mapping[Tensor, ConcatPart]
) -> tuple[list[Dispatch], dict[Tensor, int]]:
    """A result that has a buffer anyway is written once, straight to the result's own."""
    stored = {t for group in groups for t in group.stored} | {p.whole for p in parts.values()}
    results: dict[Tensor, int] = {}
    needed = []
    for group in groups:
        number = group.writes[0].destination
        copied = (
            graph.results[number].tensor if isinstance(number, int) and not group.fused else None
        )
        if copied in stored and copied not in results and copied not in parts:
            assert copied is not None and isinstance(number, int)
            results[copied] = number
        else:
            needed.append(group)
    return needed, results


def _form_groups(graph: Graph, fused: Fused) -> list[Dispatch]:
    after_reduction = _after_reduction(graph) - _dequantizing(graph)
    gating = _gating(graph) if fused.target.rules == "gpu" else set()
    groups: list[Dispatch] = []
    readers: dict[Tensor, set[int]] = {}

    def place(number: int, group: Dispatch) -> None:
        groups[number : number + 1] = [group]
        for tensor in group.sites:
            readers.setdefault(tensor, set()).add(number)

    for number, port in enumerate(graph.results):
        if port.tensor.size:
            place(len(groups), storing(number, port.tensor))
    for op in reversed(graph.ops):
        if is_in_place(op):
            continue
        numbers = sorted({n for result in op.results for n in readers.get(result, ())})
        numbers = [n for n in numbers if any(r in groups[n].sites for r in op.results)]
        old = [groups[n] for n in numbers]
        parts = [result for result in op.results if result in fused.parts]
        new: list[Dispatch] | None = None if parts else []
        if old and not parts:
            with blaming(op):
                new = _join(op, old, op in after_reduction, op in gating, fused.half)
        pairs = zip(new or (), old, strict=False)
        if new is not None and all(_fits(*pair, fused) for pair in pairs):
            for number, group in zip(numbers, new, strict=True):
                place(number, group)
            continue
        needed = [r for r in op.results if r in parts or any(r in g.sites for g in old)]
        for group in _own_groups(op, needed, fused):
            place(len(groups), group)
    return groups[::-1]


def _join(
    op: StructuredOp,
    readers: list[Dispatch],
    after_reduction: bool,
    is_gating: bool,
    half: frozenset[Tensor],
) -> list[Dispatch] | None:
    """The readers with the op fused in, where that is possible and pays."""
    if op.attributes.get(KEEP):
        return None
    if has_reduction(op):
        only = rooted(readers[0], op) if len(readers) == 1 else None
        if len(readers) == 1 and not only and _is_small_product(op):
            only = rooted_at_each_read(readers[0], op)
        return [only] if only else None
    is_epilogue = len(readers) == 1 and not readers[0].root.op
    if after_reduction and _quantizes(op) and not is_epilogue:
        return None  # The bytes are stored, and not the wider sums that they come from.
    sites = [(g, site) for g in readers for r in op.results for site in g.sites.get(r, ())]
    if any(site.indices is None for _, site in sites):
        return None
    loads = [op.operands[k].tensor for k in op.used_arguments] + list(op.tables)
    one_load = sum(is_stored(tensor) and largest(tensor.size) > 1 for tensor in loads) <= 1
    work = 0 if is_rounding(op) and loads[0] in half else _work(op)  # The store rounds it.
    evaluations = sum(
        math.prod(x.extent for x in g.loops if repeated or not x.is_reduction)
        for g, _, repeated in {(g, site.indices, site.repeated) for g, site in sites}
    )
    evaluations, size = typical(evaluations), typical(op.results[0].size)
    pays = (
        evaluations <= size
        or (one_load and work == 0)
        or is_gating
        or INLINE in op.attributes
        or all(map(_recomputes, readers))
        or (evaluations <= _MAX_PASSES * size and _is_second_pass(op, readers))
        # What follows a reduction is better done once, as that reduction's epilogue.
        or (not after_reduction and (evaluations <= 2 * size or (one_load and work <= _CHEAP_WORK)))
    )
    joined = [inlined(group, op) for group in readers] if pays else None
    if joined and not is_gating and (product := _rescaled_product(op)):
        return joined if len(joined) == 1 and rooted(joined[0], product) else None
    return joined


def _is_second_pass(op: StructuredOp, readers: Sequence[Dispatch]) -> bool:
    """Whether the op combines data with a statistic, for a reduction to a statistic of that size.

    Such an op, like `x - mean` before the variance, can be no epilogue of what makes the data.
    """
    reduced = {g.root.op.results[0].size for g in readers if g.root.op} - {op.results[0].size}
    sources = [op.operands[k].tensor for k in op.used_arguments]
    if len(sources) == 1 and isinstance(sources[0], Result):  # As the exponential of a difference.
        sources = list(sources[0].op.tensors)
    return any(isinstance(tensor, Result) and tensor.size in reduced for tensor in sources)


def _rescaled_product(op: StructuredOp) -> StructuredOp | None:
    """A product that the op scales, and whose sums may be out of f16's range until it has."""
    scaled = [
        e.args[0].attr for e in expr.walk(op.body) if e.op == "mulf" and e.args[0].op == "arg"
    ]
    sources = [op.operands[k].tensor for k in scaled]
    return next((t.op for t in sources if isinstance(t, Result) and is_half_product(t.op)), None)


def _recomputes(group: Dispatch) -> bool:
    """Whether the op whose loops the group runs has asked for its producers."""
    owner = group.root.op or next(iter(group.fused), None)
    return owner is not None and FUSE_PRODUCERS in owner.attributes


def _fits(new: Dispatch, old: Dispatch, fused: Fused) -> bool:
    if fused.lacking(new):
        return False
    is_small = new.complexity <= old.complexity + _SMALL_GROWTH and len(old.fused) < _MAX_SMALL_OPS
    return new.complexity <= _MAX_COMPLEXITY or is_small or not old.fused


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
    """Reductions and their elementwise consumers, such as bias and ReLU after a convolution."""
    found: set[StructuredOp] = set()
    for op in graph.ops:
        sources = [op.operands[k].tensor for k in op.used_arguments]
        if has_reduction(op) or any(
            isinstance(t, Result) and t.op in found and _is_full(t, op) for t in sources
        ):
            found.add(op)
    return found


def _gating(graph: Graph) -> set[StructuredOp]:
    """`x * gate` and `x + x * gate`, where a product has made the smaller gate.

    They cannot be an epilogue, as the gate needs all of `x`, and they add little to reading it.
    """
    made: set[Tensor] = set()  # The products' results, and what follows from them element-wise.
    gated: dict[Tensor, Tensor] = {}
    for op in graph.ops:
        sources, full = [op.operands[k].tensor for k in op.used_arguments], _full_sources(op)
        if has_reduction(op):
            made.update(op.results if product_of(op) and len(set(sources)) > 1 else ())
            continue
        made.update(op.results if not made.isdisjoint(full) else ())
        bases, gates = {gated.get(t, t) for t in full}, [t for t in sources if t not in full]
        if len(bases) == len(op.results) == _work(op) == 1 and len(sources) == 2:
            is_gate = op.body[0].op == "mulf" and bool(gates) and gates[0] in made
            if is_gate or (
                op.body[0].op == "addf" and not gates and not gated.keys().isdisjoint(full)
            ):
                gated[op.result] = bases.pop()
    return {tensor.op for tensor in gated if isinstance(tensor, Result)}


def _is_small_product(op: StructuredOp) -> bool:
    is_small = typical(math.prod(loop.extent for loop in op.loops)) <= _MAX_SMALL_PRODUCT
    return is_small and STRATEGY not in op.attributes and product_of(op) is not None


def _quantizes(op: StructuredOp) -> bool:
    return op.results[0].dtype is DType.i8 and any(t.dtype.bits > 8 for t in _full_sources(op))


def _dequantizing(graph: Graph) -> set[StructuredOp]:
    """Ops that widen bytes, or make floats of those. Their readers had better load the bytes."""
    found: set[StructuredOp] = set()
    for op in graph.ops:
        sources, dtype = _full_sources(op), op.results[0].dtype
        if len(sources) == 1 and dtype.bits > 8 and not has_reduction(op):
            source = sources[0]
            is_widened = isinstance(source, Result) and source.op in found
            if source.dtype is DType.i8 or (is_widened and not source.dtype.is_float):
                found.add(op)
    return found


def _full_sources(op: StructuredOp) -> list[Tensor]:
    """What the op reads, but for scalars and other broadcast parameters."""
    sources = [op.operands[k].tensor for k in op.used_arguments]
    return [tensor for tensor in sources if _is_full(tensor, op)]


def _is_full(source: Tensor, op: StructuredOp) -> bool:
    return typical(source.size - op.results[0].size) >= 0


def _own_groups(op: StructuredOp, results: Sequence[Result], fused: Fused) -> list[Dispatch]:
    together = computing(op, results)
    if not fused.lacking(together):
        return [together]
    apart = [computing(op, [result]) for result in results]
    if lacking := max(map(fused.lacking, apart)):
        target, needed = fused.target, fused.target.max_bindings + lacking
        raise LimitError(
            f"{op} needs {needed} buffers in one kernel, but {target.name} binds at most "
            f"{target.max_bindings}; split the op into several with fewer operands"
        )
    return apart


def _fit_bindings(op: StructuredOp, target: Target) -> Sequence[Tensor] | None:
    """Copy operands of one type into one buffer until the op alone fits the target's bindings."""
    if is_in_place(op):
        return None
    while True:
        inputs = [a.tensor for k, a in enumerate(op.inputs) if k in op.used_arguments]
        inputs = sorted(
            dict.fromkeys(filter(is_stored, inputs)), key=lambda tensor: typical(tensor.size)
        )
        others = [op.operands[k].tensor for k in op.used_arguments if k >= len(op.inputs)]
        excess = len({*inputs, *filter(is_stored, (*others, *op.tables))}) + 1 - target.max_bindings
        if excess <= 0:
            return op.results
        kinds = [
            [t for t in inputs if t.dtype is d] for d in dict.fromkeys(t.dtype for t in inputs)
        ]
        parts = max(kinds, key=len, default=[])[: min(excess + 1, target.max_bindings - 1)]
        if len(parts) < 2 or largest(sum(part.size for part in parts)) > MAX_ELEMENTS:
            return op.results
        joined = build.concat([build.reshape(part, [part.size]) for part in parts], 0)
        assert isinstance(joined, Result)
        joined = replace(joined.op, attributes={KEEP: True}, label=op.label).result
        starts = {part: sum(p.size for p in parts[:k]) for k, part in enumerate(parts)}
        accesses = [
            Access(joined, (linearize(a.indices, a.tensor.shape) + starts[a.tensor],))
            if a.tensor in starts
            else a
            for a in op.inputs
        ]
        op = replace(op, inputs=tuple(accesses))
