"""Check that dispatches are well formed; see `ir/verify.py`."""

from __future__ import annotations

from collections.abc import Iterable, Sequence

from iree_spv.dtypes import DType
from iree_spv.flow.dispatch import PART, Dispatch, Slot, Storage
from iree_spv.flow.stage import Stage
from iree_spv.ir import expr, operations
from iree_spv.ir.expr import Expr
from iree_spv.ir.verify import expect, inside, loop_names, verify_expressions, verify_variables
from iree_spv.sizes import typical


def verify_dispatches(dispatches: Iterable[Dispatch]) -> None:
    """Check each, and that none reads a temporary or a result before another has written it."""
    written: set[Storage] = set()
    for dispatch in dispatches:
        with inside(f"dispatch {dispatch.name} of {dispatch.title}"):
            totals: list[Expr] = []
            for stage in dispatch.stages:
                totals = [] if stage.after_barrier else totals
                for it in _verify(stage, dispatch.slots, totals):
                    has_contents = it.kind in ("input", "constant") or it in written
                    expect(has_contents, f"{it.name!r} is read before it is written")
                stored = (dispatch.slots[write.slot].storage for write in stage.writes)
                written.update(it for it in stored if it.is_local)
        written.update(dispatch.slots[write.slot].storage for write in dispatch.writes)


def _verify(stage: Stage, slots: Sequence[Slot], totals: list[Expr]) -> list[Storage]:
    """Returns what the stage reads, and adds its accumulators to `totals`."""
    nodes = verify_expressions(stage.expressions, operations.Stage.DISPATCH)
    verify_variables(nodes, (), {PART, *loop_names(stage.loops)})
    once = [a.initial for a in stage.accumulators]
    once += [e for write in stage.writes for e in (write.value, write.guard)]
    offsets = [write.offset for write in stage.writes]
    verify_variables(expr.walk(once), offsets, {PART, *loop_names(stage.parallel_loops)})

    expect(set(totals).isdisjoint(stage.running), "two stages have the same accumulator")
    totals += stage.running
    bound = {*totals, *(expr.arg(k, it.value.dtype) for k, it in enumerate(stage.operands))}
    types = {(k, slot.storage.dtype) for k, slot in enumerate(slots)}
    for e in nodes:
        if e.op in ("arg", "accumulator"):
            expect(e in bound, f"there is no {e.op} {e.number} of {e.dtype}")
        elif e.op == "read":
            expect(
                (e.number, e.dtype) in types, f"there is no slot {e.number} of {e.dtype} to read"
            )
    for accumulator in stage.accumulators:
        expect(accumulator.initial.dtype is accumulator.update.dtype, "an accumulator changes type")
    for slot in slots:
        fits = 0 <= typical(slot.start) <= typical(slot.storage.size - slot.size)
        expect(fits, f"a slot reaches outside {slot.storage.name!r}")
    for write in stage.writes:
        dtype = write.value.dtype
        expect((write.slot, dtype) in types, f"there is no slot {write.slot} of {dtype} to write")
        expect(write.guard.dtype is DType.i1, "a write's guard is no condition")
        storage = slots[write.slot].storage
        expect(
            storage.kind in ("output", "temporary"),
            f"the {storage.kind} {storage.name!r} is written",
        )
    return [slots[e.number].storage for e in nodes if e.op == "read"]
