"""Cut one dispatch into several that compute the same, to fill a device or to keep its limits."""

from __future__ import annotations

from dataclasses import replace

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
    window = dispatch.pool_sizes.get(loop.name, 1)
    middle = max(loop.extent // 2 // window, 1) * window
    first = restrict(dispatch, loop, 0, middle)
    second = restrict(dispatch, loop, middle, loop.extent)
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


def without_epilogue(dispatch: Dispatch) -> tuple[Dispatch, Dispatch]:
    """A reduction that only stores its accumulators, and a dispatch that makes the results."""
    slots, here = _scratch(dispatch, 1)
    numbered = list(enumerate(dispatch.running, len(dispatch.slots)))
    saves = tuple(Write(slot, here, value) for slot, value in numbered)
    loads = {value: read(slot, value.dtype, expr.position(here)) for slot, value in numbered}
    rest = replace(
        dispatch, loops=dispatch.parallel_loops, slots=slots, operands=(), accumulators=()
    ).map_expressions(lambda e: expr.substitute([e], values=loads)[0])
    return trimmed(replace(dispatch, slots=slots, writes=saves)), trimmed(rest)


def halvable_loops(dispatch: Dispatch) -> list[Loop]:
    """Where the order of a reduction matters, only its outermost loop can be cut."""
    reductions = [loop for loop in dispatch.reduction_loops if loop.extent > 1]
    parallel = [
        x for x in dispatch.parallel_loops if x.extent >= 2 * dispatch.pool_sizes.get(x.name, 1)
    ]
    return parallel + (reductions if dispatch.reductions else reductions[:1])


def trimmed(dispatch: Dispatch) -> Dispatch:
    """Drop the slots that are no longer touched."""
    roots = dispatch.loop_expressions + [operand.value for operand in dispatch.operands]
    used = sorted({e.attr for e in reads(roots)} | {w.slot for w in dispatch.writes})

    def change(e: Expr) -> Expr | None:
        return read(used.index(e.attr), e.dtype, e.args[0]) if e.op == "read" else None

    moved = dispatch.map_expressions(lambda e: expr.transform([e], change)[0])
    writes = tuple(replace(w, slot=used.index(w.slot)) for w in moved.writes)
    return replace(moved, slots=tuple(dispatch.slots[number] for number in used), writes=writes)


def restrict(dispatch: Dispatch, loop: Loop, start: int, stop: int) -> Dispatch:
    """The dispatch over a range of one loop."""
    shorter = replace(loop, extent=stop - start)
    loops = [shorter if other == loop else other for other in dispatch.loops]
    return dispatch.with_loops(loops, {loop.name: shorter.index + start})


def strip_mine(dispatch: Dispatch, loop: Loop, size: int) -> Dispatch:
    """The same dispatch with the loop as two, of which the inner one has an extent of `size`."""
    outer = replace(loop, extent=loop.extent // size)
    inner = replace(loop, name=_fresh(f"{loop.name}_inner", dispatch), extent=size)
    loops = [x for other in dispatch.loops for x in ((outer, inner) if other == loop else (other,))]
    return dispatch.with_loops(loops, {loop.name: outer.index * size + inner.index})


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
