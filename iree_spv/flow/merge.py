"""Merge whole groups: a consumer that fusion left apart becomes further stages of its producer.

| The consumer                                  | Becomes                                        |
|-----------------------------------------------|------------------------------------------------|
| Reads each element once, as a slice or a cast | Another store                                  |
| Repeats elements, as upsampling or a pad does | A store per repetition                         |
| Is a pool whose windows do not overlap        | A stage with a window                          |
| Any other                                     | What `flow.fusions` makes of it                |
| Fills part of a concat, without a reduction   | A store of an earlier part of similar size     |

The consumer of a concat is shared out: each part's producer does the share that reads its part.
A tensor that nothing reads afterwards is no longer stored. An op that a strategy selected keeps
its own dispatch.
"""

from __future__ import annotations

import itertools
import math
from collections import Counter
from collections.abc import Callable, Container, Mapping, Sequence
from dataclasses import replace
from operator import add

from iree_spv.flow.concat import ConcatPart, stored_parts
from iree_spv.flow.dispatch import Dispatch
from iree_spv.flow.fusions import through_registers
from iree_spv.flow.group import extended, moved, without_writes
from iree_spv.flow.invert import Inverse, invert
from iree_spv.flow.stage import Accumulator, Operand, Stage, Write, accumulator
from iree_spv.index import Index, Minimum, Quotient, ceil_div, variable
from iree_spv.ir import expr
from iree_spv.ir.classify import ConvolutionLoops, classify_loops
from iree_spv.ir.expr import Expr
from iree_spv.ir.graph import Loop, Tensor
from iree_spv.sizes import blaming, is_fixed, largest, maximum, smallest, typical

_MAX_OUTPUTS = 32
_MAX_PRODUCERS = 8  # Of the parts of a concat, for its consumer to be shared out among them.
_MAX_REPETITIONS = 4  # Each is a store in the producer's unrolled epilogue.
_MAX_WINDOW = 16  # Points; one invocation must hold them all.


def merge_groups(
    groups: Sequence[Dispatch],
    parts: Mapping[Tensor, ConcatPart],
    results: Container[Tensor],
    fits: Callable[[Dispatch], bool],
    later: Sequence[Dispatch] = (),
) -> list[Dispatch]:
    """`groups` are in running order. A merged group runs where its producer did.

    The `later` groups stay apart from these, and may read what they store.
    """
    done: list[Dispatch] = []
    writers: dict[Tensor, set[int]] = {}  # The groups that store the tensor,
    latest: dict[Tensor, int] = {}  # and the last so far that stores a part of a concat.
    copiers: dict[object, int] = {}
    readers = Counter(tensor for group in (*groups, *later) for tensor in group.sites)
    waiting = readers.copy()  # The readers that have not become part of the tensor's producer.

    def last_writer(tensor: Tensor) -> int:
        whole = parts[tensor].whole if tensor in parts else tensor
        return max(writers[tensor]) if tensor in writers else latest.get(whole, -1)

    def into_producers(group: Dispatch, number: int) -> dict[int, Dispatch] | None:
        produced = [tensor for tensor in group.sites if last_writer(tensor) == number]
        if all(writers.get(tensor) == {number} for tensor in produced):
            is_only = all(readers[tensor] == 1 for tensor in produced)
            merged = _into_producer(group, done[number], produced, is_only)
            spent = {t for t in produced if waiting[t] == 1 and t not in parts and t not in results}
            return {number: without_writes(merged, spent)} if merged else None
        stores = _stores_of(produced[0], writers, done)
        others = [last_writer(tensor) for tensor in group.sites if tensor is not produced[0]]
        if not stores or max(others, default=-1) >= min(own for own, _, _ in stores):
            return None
        return _into_each(group, stores, done)

    for group in groups:
        # Everything that the group reads is there by the time that this one runs.
        number = max(map(last_writer, group.sites), default=-1)
        with blaming(group.ops[0] if group.ops else ""):
            merged = into_producers(group, number) if number >= 0 else None
        kind = _kind_of_copy(group, parts)
        if merged is None and kind and copiers.get(kind, -1) > number:
            beside = _side_by_side(done[copiers[kind]], group)
            merged = {copiers[kind]: beside} if beside else None
        if not (merged and all(len(g.writes) <= _MAX_OUTPUTS and fits(g) for g in merged.values())):
            merged, copiers[kind] = {len(done): group}, len(done)
        elif len(merged) == 1:
            waiting.subtract(t for t in group.sites if writers.get(t) == set(merged))
        for number, made in merged.items():
            done[number : number + 1] = [made]
        for tensor in group.stored:
            writers[tensor] = set(merged)
            if tensor in parts:
                latest[parts[tensor].whole] = max(latest.get(parts[tensor].whole, -1), *merged)
    return done


def _stores_of(
    tensor: Tensor, writers: Mapping[Tensor, set[int]], groups: Sequence[Dispatch]
) -> list[tuple[int, int, Write]] | None:
    """The few stores that make up a tensor, as stores into it, each after its group and stage."""
    if (pieces := stored_parts(tensor, _MAX_PRODUCERS)) is None:
        return None
    found = [
        (number, stage, replace(o, destination=tensor, indices=tuple(map(add, o.indices, origin))))
        for part, origin in pieces
        for number in sorted(writers.get(part, ()))
        for stage, o in _writes_to(groups[number], part)
    ]
    return found if len(found) <= _MAX_PRODUCERS else None


def _writes_to(group: Dispatch, tensor: Tensor) -> list[tuple[int, Write]]:
    """Each with the number of its stage."""
    numbered = [(k, write) for k, stage in enumerate(group.stages) for write in stage.writes]
    return [(k, write) for k, write in numbered if write.destination is tensor]


def _into_each(
    group: Dispatch, stores: Sequence[tuple[int, int, Write]], groups: Sequence[Dispatch]
) -> dict[int, Dispatch] | None:
    """Each producer of a part of what the group reads, with that part's share of the group."""
    merged: dict[int, Dispatch] = {}
    for number, stage, store in stores:
        assert isinstance(store.destination, Tensor)
        producer = merged.get(number, groups[number])
        if (made := _with_stores(group, producer, stage, {store.destination: store})) is None:
            return None
        merged[number] = made
    return merged


def _into_producer(
    group: Dispatch, producer: Dispatch, produced: Sequence[Tensor], is_only_reader: bool
) -> Dispatch | None:
    """One group that does the work of both. `produced` is what the group reads of the producer."""
    sources = {tensor: _writes_to(producer, tensor) for tensor in produced}
    if any(len(found) != 1 for found in sources.values()):
        return None
    stores = {tensor: found[0][1] for tensor, found in sources.items()}
    stages = sorted({found[0][0] for found in sources.values()})
    is_one = (
        len({(producer.stages[k].parallel_loops, producer.stages[k].window and k) for k in stages})
        == 1
    )
    merged = _with_stores(group, producer, stages[-1], stores) if is_one else None
    return merged or through_registers(group, producer, stores, is_only_reader)


def _with_stores(
    group: Dispatch, producer: Dispatch, number: int, stores: Mapping[Tensor, Write]
) -> Dispatch | None:
    """The producer with the group's stores too. Its stage `number` has the `stores` to be read."""
    if group.is_selected or (not producer.root.op and (producer.is_selected or group.root.op)):
        return None
    source, stages = producer.stages[number], list(producer.stages)
    has_map = not producer.passes[-1].has_root_of(producer)
    if group.root.op:
        if has_map:
            return None
        producer, stores = _over_whole_windows(group, producer, stores)
        if source.window or (pool := _as_pool(group, producer, stores)) is None:
            return None
        stages = [*producer.stages, pool]
    elif added := _as_stores(group, stores) or _as_repeated_stores(group, stores):
        if source.window or has_map or source is stages[-1]:
            stages[number] = replace(source, writes=(*source.writes, *added))
        else:
            stages.append(source.storing(added))
    else:
        return None
    return Dispatch(tuple(stages), tuple(dict.fromkeys((*group.fused, *producer.fused))))


def _over_whole_windows(
    pool: Dispatch, producer: Dispatch, stores: Mapping[Tensor, Write]
) -> tuple[Dispatch, Mapping[Tensor, Write]]:
    """Extend the producer's loops as far as the last windows overhang, which `ceil_mode` allows.

    The pool puts its padding in the place of what the added points compute.
    """
    reads = [e for o in pool.operands for e in expr.walk([o.element]) if e.op == "element_of"]
    if len(reads) != 1 or not (store := stores.get(reads[0].attr)):
        return producer, stores
    tensor, extents = reads[0].attr, {}
    for own, position, extent in zip(store.indices, reads[0].args, tensor.shape, strict=True):
        index = expr.index_of(position)
        overhang = index.high + 1 - extent if index else 0
        if smallest(overhang) >= 0 and 0 < largest(overhang) <= _MAX_WINDOW:
            if not own.name or producer.extents[own.name] != extent:
                return producer, stores
            extents[own.name] = extent + overhang
    if store.guard is not expr.TRUE or producer.pool_sizes:
        return producer, stores
    longer = {name: variable(name, extent) for name, extent in extents.items()}
    indices = tuple(index.substitute(longer) for index in store.indices)
    value = expr.substitute([store.value], longer)[0]
    return extended(producer, extents), {**stores, tensor: Write(tensor, indices, value)}


def _inverse(
    group: Dispatch, roots: Sequence[Expr], stores: Mapping[Tensor, Write]
) -> tuple[Inverse, dict[Expr, Expr]] | None:
    """The group's loops in terms of the producer's, and the value of each read of the producer.

    None unless, at each of its points, the group reads what one point of the producer stores.
    """
    found, values = [], {}
    for e in expr.walk(roots):
        if e.op == "element_of" and e.attr in stores:
            store, indices = stores[e.attr], [expr.index_of(index) for index in e.args]
            known = [index for index in indices if index is not None]
            if len(known) < len(indices):
                return None
            inverse = invert(group.loops, known, _stored_shape(store, e.attr), store.indices)
            found.append((inverse, store.guard))
            values[e] = store.value
    if not found or found[0][0] is None or any(other != found[0] for other in found):
        return None
    inverse, guard = found[0]
    assert inverse is not None
    return Inverse(inverse.point, expr.all_of([guard, inverse.guard])), values


def _stored_shape(store: Write, tensor: Tensor) -> list[int]:
    """The tensor's shape, or more where `_over_whole_windows` has extended the store's loops."""
    pairs = zip(store.indices, tensor.shape, strict=True)
    return [maximum(i.high + 1, n) if i.name and store.guard is expr.TRUE else n for i, n in pairs]


def _as_stores(group: Dispatch, stores: Mapping[Tensor, Write]) -> list[Write] | None:
    if (found := _inverse(group, [write.value for write in group.writes], stores)) is None:
        return None
    inverse, values = found
    return [moved(write, inverse, values) for write in group.writes]


def _as_repeated_stores(group: Dispatch, stores: Mapping[Tensor, Write]) -> list[Write] | None:
    """`out[i] = f(x[i // 2])` is `out[2 * j] = f(x[j])` and `out[2 * j + 1] = f(x[j])`."""
    sites = [site for tensor in stores for site in group.sites[tensor]]
    indices = [index for site in sites for index in site.indices or ()]
    pieces = {loop.name: own for loop in group.loops if (own := _pieces(loop, indices))}
    if not 1 < math.prod(map(len, pieces.values())) <= _MAX_REPETITIONS:
        return None
    added = []
    for chosen in itertools.product(*pieces.values()):
        old = {loop.name: index for loop, index in chosen}
        piece = group.with_loops({loop.name: [loop] for loop, _ in chosen}, old)
        # A piece may store a constant. It goes with the element that it would have read.
        reads = expr.substitute([site.read for site in sites], old)
        if (found := _inverse(piece, reads, stores)) is None:
            return None
        added += [moved(write, *found) for write in piece.writes]
    return added


def _pieces(loop: Loop, indices: Sequence[Index]) -> list[tuple[Loop, Index]]:
    """Loops that read no element twice, each with the old counter in terms of its own."""

    def piece(start: int, step: int, extent: int) -> tuple[Loop, Index]:
        new = Loop(loop.name, extent)
        return new, new.index * step + start

    atoms = [atom for index in indices for atom, _ in index.terms if loop.name in atom.variables]
    for atom in atoms:
        if isinstance(atom, Quotient) and atom.operand.name and is_fixed(period := atom.divisor):
            starts = range(min(period, _MAX_REPETITIONS + 1))
            return [piece(k, period, ceil_div(loop.extent - k, period)) for k in starts]
    # x[min(i, 2)] repeats its last element, and x[0] its only one.
    is_clamped = all(
        isinstance(it, Minimum) and it.left.name and not it.right.terms for it in atoms
    )
    plain = max((atom.high for atom in atoms), default=0) + 1 if is_clamped else loop.extent
    if not (
        is_fixed(loop.extent) and is_fixed(plain) and 0 < loop.extent - plain < _MAX_REPETITIONS
    ):
        return []
    return [piece(0, 1, plain), *(piece(k, 1, 1) for k in range(plain, loop.extent))]


def _as_pool(group: Dispatch, producer: Dispatch, stores: Mapping[Tensor, Write]) -> Stage | None:
    taps = {loop.name: loop.extent for loop in group.reduction_loops if loop.iterates}
    op, points = group.root.op, math.prod(taps.values())
    is_small = is_fixed(points) and 1 < points <= _MAX_WINDOW
    if not (op and is_small and group.reductions and len(group.reductions) == 1):
        return None
    if not isinstance(classify_loops(op), ConvolutionLoops):
        return None
    if any(not site.repeated for tensor in stores for site in group.sites[tensor]):
        return None
    (own,), (form,) = group.accumulators, group.reductions
    term = group.root.with_operands(form.term)
    if (found := _inverse(group, [term], stores)) is None:
        return None
    inverse, values = found
    if (window := _window(inverse, producer, taps)) is None:
        return None
    running = accumulator(sum(len(stage.accumulators) for stage in producer.stages), term.dtype)
    update = expr.apply(form.combiner, running, expr.arg(0, term.dtype))
    is_bare = own.initial is form.identity
    result = running if is_bare else expr.apply(form.combiner, own.initial, running)
    return replace(
        producer.root.storing(
            moved(write, inverse, {}) for write in group.substitute({own.running: result}).writes
        ),
        operands=(Operand((), expr.substitute([term], inverse.point, values)[0]),),
        accumulators=(Accumulator(running, form.identity, update),),
        window=window,
    )


def _window(
    inverse: Inverse, producer: Dispatch, taps: Mapping[str, int]
) -> tuple[tuple[str, int], ...] | None:
    """The producer's loops that the taps run along, if each window is an aligned run of them."""
    window: dict[str, int] = {}
    split: dict[str, Index] = {}
    for tap, size in taps.items():
        if len(names := inverse.point[tap].variables) != 1 or not names.isdisjoint(window):
            return None
        (name,) = names
        window[name] = size
        count = ceil_div(producer.extents[name], size)
        split[name] = variable(name, count) * size * (count != 1) + variable(tap + ".", size)
    # With each loop split into a window's number and a place in it, only its tap may see the place.
    inside = {tap + "." for tap in taps}
    for loop, index in inverse.point.items():
        moved = index.substitute(split)
        expected = variable(loop + ".", taps[loop]) if loop in taps else None
        if moved != expected if expected else not moved.variables.isdisjoint(inside):
            return None
    is_uniform = expr.index_variables(expr.substitute([inverse.guard], split)).isdisjoint(inside)
    return tuple(window.items()) if is_uniform else None


def _kind_of_copy(group: Dispatch, parts: Mapping[Tensor, ConcatPart]) -> object:
    """Equal for groups without a reduction that fill parts of one concat, of about one size."""
    wholes = {parts[t].whole if t in parts else None for t in group.stored}
    if group.root.op or group.is_selected or len(wholes) != 1 or None in wholes:
        return None
    return wholes.pop(), tuple(
        (loop.name, typical(loop.extent).bit_length()) for loop in group.loops
    )


def _side_by_side(first: Dispatch, second: Dispatch) -> Dispatch | None:
    """One group over the larger extents, which does the work of both."""
    if first.root.op:
        return None
    extents = {
        name: maximum(extent, second.extents[name]) for name, extent in first.extents.items()
    }
    first, second = extended(first, extents), extended(second, extents)
    both = first.with_root(writes=first.writes + second.writes)
    return replace(both, fused=second.fused + first.fused)
