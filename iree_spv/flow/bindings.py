"""Bind a buffer that exceeds the target's range as sections, each a slot within that range."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from dataclasses import replace
from functools import reduce

from iree_spv.flow.bounds import Interval, interval
from iree_spv.flow.dispatch import Dispatch, Slot
from iree_spv.flow.stage import Operand, Stage, Write, read, reads
from iree_spv.flow.unfuse import trimmed
from iree_spv.ir import expr
from iree_spv.ir.expr import Expr
from iree_spv.sizes import largest
from iree_spv.target import Target

_ALIGNMENT = 256  # Bytes; so a section starts at an offset that any device binds.


def capacity(slot: Slot, target: Target) -> int:
    """The most elements of its type that one binding holds. Bindings are padded to 16 bytes."""
    return target.max_buffer_range // 16 * 16 // slot.storage.dtype.itemsize


def overshoot(slot: Slot, target: Target) -> int:
    """The bytes by which a slot exceeds the range."""
    excess = 0 if slot.storage.is_local else largest(slot.size) - capacity(slot, target)
    return max(excess, 0) * slot.storage.dtype.itemsize


def narrowed(dispatch: Dispatch, target: Target) -> Dispatch:
    """Narrow each slot that is too large to the offsets that the dispatch can reach.

    Accesses that lie far apart, such as to both halves of a tensor, get a section each, if each
    then fits and the target has the bindings, and no size is left to run time.
    """
    large = [k for k, slot in enumerate(dispatch.slots) if overshoot(slot, target)]
    if not large:
        return dispatch
    reached: dict[int, list[Interval]] = {number: [] for number in large}
    for e in reads(dispatch.loop_expressions):
        if e.attr in large:
            reached[e.attr].append(_read_interval(e, dispatch.slots))
    for write in dispatch.writes:
        if write.slot in large and write.guard is not expr.FALSE:
            reached[write.slot].append(_written(write, dispatch.slots))
    slots = list(dispatch.slots)
    sections: dict[int, dict[int, Interval]] = {}  # For an old slot, the new ones that it became.
    for number in large:
        slot, size = dispatch.slots[number], capacity(dispatch.slots[number], target)
        spans = [_aligned(span, slot) for span in reached[number] or [Interval(0, 0)]]
        cover = [reduce(Interval.hull, spans)]
        if dispatch.typical is dispatch:
            apart = _cover(sorted(spans), size)
            fits = len(slots) + len(apart) <= target.max_bindings + 1
            cover = apart if fits and max(it.size for it in apart) <= size else cover
        sections[number] = {number: cover[0]} | dict(enumerate(cover[1:], len(slots)))
        slots[number], *more = [Slot(slot.storage, slot.start + w.low, w.size) for w in cover]
        slots += more

    def holder(old: int, span: Interval) -> tuple[int, int]:
        """The new slot, and its start in the old. For an access that never happens, any will do."""
        own = sections[old]
        number = next((k for k, section in own.items() if section.hull(span) == section), old)
        return number, own[number].low

    def moved_read(e: Expr, span: Interval) -> Expr:
        number, start = holder(e.attr, span)
        return read(number, e.dtype, _shifted(e.args[0], start))

    def moved_write(write: Write) -> Write:
        if write.slot not in large:
            return write
        number, start = holder(write.slot, _written(write, dispatch.slots))
        return replace(write, destination=number, indices=(write.offset - start,))

    result = _map_reads(dispatch, large, moved_read)
    result = result.map_stages(lambda it: replace(it, writes=tuple(map(moved_write, it.writes))))
    return replace(result, slots=tuple(slots))


def banked(dispatch: Dispatch, target: Target) -> Dispatch | None:
    """Turn each read that spans more than the range into a select among reads of several sections.

    This serves any gather, at the price of a load per section. None if bindings run out.
    """
    large = [k for k, slot in enumerate(dispatch.slots) if overshoot(slot, target)]
    banks: dict[Slot, int] = {}

    def selected(e: Expr, span: Interval) -> Expr:
        whole, offset = dispatch.slots[e.attr], e.args[0]
        size = target.max_buffer_range // _ALIGNMENT * _ALIGNMENT // whole.storage.dtype.itemsize
        value = e
        for start in range(span.low // size * size, span.high + 1, size):
            bank = Slot(whole.storage, whole.start + start, min(size, whole.size - start))
            number = banks.setdefault(bank, len(dispatch.slots) + len(banks))
            inside = _shifted(offset, start)
            loaded = read(number, e.dtype, inside)
            is_before = expr.compare("slt", inside, expr.const(0, offset.dtype))
            value = loaded if value is e else expr.select(is_before, value, loaded)
        return value

    result = _map_reads(dispatch, large, selected)
    result = trimmed(replace(result, slots=(*dispatch.slots, *banks)))
    return result if banks and len(result.slots) <= target.max_bindings else None


def _read_interval(e: Expr, slots: Sequence[Slot]) -> Interval:
    return interval(e.args[0], slots).clamped(slots[e.attr].size)


def _written(write: Write, slots: Sequence[Slot]) -> Interval:
    return Interval(write.offset.low, write.offset.high).clamped(slots[write.slot].size)


def _aligned(span: Interval, slot: Slot) -> Interval:
    step = _ALIGNMENT // slot.storage.dtype.itemsize
    return Interval(span.low // step * step, span.high)


def _cover(spans: Sequence[Interval], size: int) -> list[Interval]:
    """Sorted spans, joined as long as a section stays within `size`."""
    cover = [spans[0]]
    for span in spans[1:]:
        if cover[-1].hull(span).size <= size:
            cover[-1] = cover[-1].hull(span)
        else:
            cover.append(span)
    return cover


def _shifted(offset: Expr, start: int) -> Expr:
    if (known := expr.index_of(offset)) is not None:
        return expr.position(known - start)
    return expr.apply("subi", offset, expr.const(start, offset.dtype))


def _map_reads(
    dispatch: Dispatch, numbers: Sequence[int], change: Callable[[Expr, Interval], Expr]
) -> Dispatch:
    """Replace the reads of these slots. `change` also gets the offsets that a read can reach."""

    def mapped(root: Expr, operand: Operand | None = None) -> Expr:
        done: dict[Expr, Expr] = {}
        for old in expr.walk([root]):
            done[old] = expr.rebuild(old, tuple(done[a] for a in old.args))
            if old.op == "read" and old.attr in numbers:
                # An operand's offsets are known only at its indices.
                placed = replace(operand, value=old).element if operand else old
                done[old] = change(done[old], _read_interval(placed, dispatch.slots))
        return done[root]

    def mapped_stage(stage: Stage) -> Stage:
        operands = tuple(replace(o, value=mapped(o.value, o)) for o in stage.operands)
        return replace(replace(stage, operands=()).mapped(mapped), operands=operands)

    return dispatch.map_stages(mapped_stage)
