"""Cut one dispatch into several that compute the same, to fill a device or to keep its limits."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from dataclasses import replace

from iree_spv.errors import LimitError
from iree_spv.flow.dispatch import (
    PART,
    Accumulator,
    Dispatch,
    Operand,
    Slot,
    Storage,
    Write,
    coordinate,
    read,
    reads,
)
from iree_spv.index import Index, linearize, variable
from iree_spv.ir import expr
from iree_spv.ir.expr import Expr
from iree_spv.ir.graph import Loop
from iree_spv.target import Target

_WINDOW_ALIGNMENT = 256  # Elements; so a window starts at a byte offset that any device binds.


def share_reduction(dispatch: Dispatch, parts: int) -> tuple[Dispatch, Dispatch]:
    """A dispatch whose workgroups each reduce one `PART`, and one that combines the parts."""
    forms = dispatch.reductions
    assert forms is not None
    slots, here = _scratch(dispatch, parts)
    first, size = len(dispatch.slots), dispatch.parallel_size
    starts = [
        Accumulator(f.identity, a.update) for f, a in zip(forms, dispatch.accumulators, strict=True)
    ]
    offset = variable(PART, parts) * size + here
    saves = [Write(first + k, offset, value) for k, value in enumerate(dispatch.running)]
    partial = replace(dispatch, slots=slots, accumulators=tuple(starts), writes=tuple(saves))

    part = Loop(_fresh("part", dispatch), parts, is_reduction=True)
    saved = expr.position(coordinate(0, parts) * size + coordinate(1, size))
    operands, sums = [], []
    for k, (form, own) in enumerate(zip(forms, dispatch.running, strict=True)):
        operands.append(Operand((part.index, here), read(first + k, own.dtype, saved)))
        update = expr.apply(form.combiner, own, expr.arg(k, own.dtype))
        sums.append(Accumulator(dispatch.accumulators[k].initial, update))
    final = replace(
        dispatch,
        name=f"{dispatch.name}_combine",
        loops=(*dispatch.parallel_loops, part),
        slots=slots,
        operands=tuple(operands),
        accumulators=tuple(sums),
    )
    return trimmed(partial), trimmed(final)


def halve(dispatch: Dispatch, loop: Loop) -> tuple[Dispatch, Dispatch]:
    """The two halves of a loop. Those of a reduction hand their accumulators on through memory."""
    window = dispatch.windows.get(loop.name, 1)
    middle = max(loop.extent // 2 // window, 1) * window
    first, second = (
        _restrict(dispatch, loop, start, extent)
        for start, extent in ((0, middle), (middle, loop.extent - middle))
    )
    if not loop.is_reduction:
        return first, second
    slots, here = _scratch(dispatch, 1)
    numbered = list(enumerate(dispatch.running, len(dispatch.slots)))
    saves = tuple(Write(slot, here, value) for slot, value in numbered)
    resumed = tuple(
        Accumulator(read(slot, value.dtype, expr.position(here)), a.update)
        for (slot, value), a in zip(numbered, second.accumulators, strict=True)
    )
    return (
        trimmed(replace(first, slots=slots, writes=saves)),
        trimmed(replace(second, slots=slots, accumulators=resumed)),
    )


def halvable_loops(dispatch: Dispatch) -> list[Loop]:
    """Where the order of a reduction matters, only its outermost loop can be cut."""
    reductions = [loop for loop in dispatch.reduction_loops if loop.extent > 1]
    parallel = [
        x for x in dispatch.parallel_loops if x.extent >= 2 * dispatch.windows.get(x.name, 1)
    ]
    return parallel + (reductions if dispatch.reductions else reductions[:1])


def fit_buffer_range(dispatch: Dispatch, target: Target) -> Iterator[Dispatch]:
    """Dispatches that each bind only a window, within the target's range, of a large buffer."""
    if exceeds_buffer_range(dispatch, target):
        dispatch = _windowed(dispatch, target)
    excess = _excess(dispatch, target)
    if not excess:
        yield dispatch
        return
    choices = [
        [_windowed(half, target) for half in halve(dispatch, loop)]
        for loop in halvable_loops(dispatch)
    ]
    best = min(choices, key=lambda pair: max(_excess(d, target) for d in pair), default=None)
    if best is None or max(_excess(half, target) for half in best) >= excess:
        largest = max(dispatch.slots, key=_bytes)
        raise LimitError(
            f"{dispatch.title} reads or writes all over {_bytes(largest):,} bytes of "
            f"{largest.storage.name!r}, but {target.name} binds at most "
            f"{target.max_buffer_range:,} at once; use smaller tensors or another device"
        )
    for half in best:
        yield from fit_buffer_range(half, target)


def exceeds_buffer_range(dispatch: Dispatch, target: Target) -> bool:
    return _excess(dispatch, target) > 0


def _bytes(slot: Slot) -> int:
    return slot.size * slot.storage.dtype.itemsize


def _is_too_large(slot: Slot, target: Target) -> bool:
    return _bytes(slot) > target.max_buffer_range // 16 * 16  # Bindings are padded to 16 bytes.


def _excess(dispatch: Dispatch, target: Target) -> int:
    return sum(_bytes(slot) for slot in dispatch.slots if _is_too_large(slot, target))


def _windowed(dispatch: Dispatch, target: Target) -> Dispatch:
    """Narrow each slot that is too large to the offsets that the dispatch can reach."""
    touched: list[tuple[int, Index | None]] = [(w.slot, w.offset) for w in dispatch.writes]
    touched += [(e.attr, expr.index_of(e.args[0])) for e in reads(dispatch.loop_expressions)]
    slots, shifts = list(dispatch.slots), [0] * len(dispatch.slots)
    for number, slot in enumerate(slots):
        offsets = [offset for own, offset in touched if own == number]
        if _is_too_large(slot, target) and None not in offsets:
            low = min((o.low for o in offsets if o), default=0)
            high = max((o.high for o in offsets if o), default=0)
            low, high = (min(max(bound, 0), slot.size - 1) for bound in (low, high))
            shifts[number] = shift = low // _WINDOW_ALIGNMENT * _WINDOW_ALIGNMENT
            slots[number] = Slot(slot.storage, slot.start + shift, high + 1 - shift)
    return _rebind(dispatch, slots, range(len(slots)), shifts)


def trimmed(dispatch: Dispatch) -> Dispatch:
    """Drop the slots that are no longer touched."""
    roots = dispatch.loop_expressions + [operand.value for operand in dispatch.operands]
    used = {e.attr for e in reads(roots)} | {w.slot for w in dispatch.writes}
    numbers = [sum(other < number for other in used) for number in range(len(dispatch.slots))]
    slots = [dispatch.slots[number] for number in sorted(used)]
    return _rebind(dispatch, slots, numbers, [0] * len(numbers))


def _rebind(
    dispatch: Dispatch, slots: Sequence[Slot], numbers: Sequence[int], shifts: Sequence[int]
) -> Dispatch:
    def change(e: Expr) -> Expr | None:
        if e.op != "read":
            return None
        offset, shift = e.args[0], shifts[e.attr]
        if (known := expr.index_of(offset)) is not None:
            offset = expr.position(known - shift)
        else:  # An operand's offset may become known only at its indices.
            offset = expr.apply("subi", offset, expr.const(shift, offset.dtype))
        return read(numbers[e.attr], e.dtype, offset)

    moved = dispatch.map_expressions(lambda e: expr.transform([e], change)[0])
    writes = [
        replace(w, slot=numbers[w.slot], offset=w.offset - shifts[w.slot]) for w in moved.writes
    ]
    return replace(moved, slots=tuple(slots), writes=tuple(writes))


def _restrict(dispatch: Dispatch, loop: Loop, start: int, extent: int) -> Dispatch:
    shorter = replace(loop, extent=extent)
    loops = [shorter if other is loop else other for other in dispatch.loops]
    return dispatch.with_loops(loops, {loop.name: shorter.index + start})


def _scratch(dispatch: Dispatch, copies: int) -> tuple[tuple[Slot, ...], Index]:
    """The slots with room for each accumulator added, and a point's offset in that room."""
    shape = (copies, dispatch.parallel_size)
    name = f"{dispatch.written_storage.name} (partial)"
    added = [Slot.whole(Storage(name, "temporary", e.dtype, shape)) for e in dispatch.running]
    return (*dispatch.slots, *added), in_result_order(dispatch)


def in_result_order(dispatch: Dispatch) -> Index:
    """A point's number among those of the parallel loops, nested as in the first result."""
    loops = sorted(dispatch.parallel_loops, key=lambda x: -dispatch.writes[0].stride(x.name))
    return linearize([loop.index for loop in loops], [loop.extent for loop in loops])


def _fresh(name: str, dispatch: Dispatch) -> str:
    while name in dispatch.extents:
        name += "_"
    return name
