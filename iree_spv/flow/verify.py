"""Check that dispatches are well formed; see `ir/verify.py`."""

from __future__ import annotations

from collections.abc import Iterable

from iree_spv.dtypes import DType
from iree_spv.flow.dispatch import PART, Dispatch, Storage
from iree_spv.flow.unfuse import without_sweeps
from iree_spv.ir import expr
from iree_spv.ir.operations import Stage
from iree_spv.ir.verify import expect, inside, loop_names, verify_expressions, verify_variables


def verify_dispatches(dispatches: Iterable[Dispatch]) -> None:
    """Check each, and that none reads a temporary or a result before another has written it."""
    written: set[Storage] = set()
    for dispatch in dispatches:
        with inside(f"dispatch {dispatch.name} of {dispatch.title}"):
            *sweeps, rest = without_sweeps(dispatch) if dispatch.earlier else [dispatch]
            written.update(it.slots[write.slot].storage for it in sweeps for write in it.writes)
            for storage in (storage for it in (*sweeps, rest) for storage in _verify(it)):
                has_contents = storage.kind in ("input", "constant") or storage in written
                expect(has_contents, f"{storage.name!r} is read before it is written")
        written.update(dispatch.slots[write.slot].storage for write in dispatch.writes)


def _verify(dispatch: Dispatch) -> list[Storage]:
    """Returns what the dispatch reads."""
    nodes = verify_expressions(dispatch.loop_expressions, Stage.DISPATCH)
    verify_variables(nodes, (), loop_names(dispatch.loops))
    once = [a.initial for a in dispatch.accumulators]
    once += [e for write in dispatch.writes for e in write.expressions]
    offsets = [write.offset for write in dispatch.writes]
    verify_variables(expr.walk(once), offsets, {PART, *loop_names(dispatch.parallel_loops)})

    bound = {expr.arg(k, operand.value.dtype) for k, operand in enumerate(dispatch.operands)}
    bound.update(dispatch.running)
    slots = {(k, slot.storage.dtype) for k, slot in enumerate(dispatch.slots)}
    for e in nodes:
        if e.op in ("arg", "accumulator"):
            expect(e in bound, f"there is no {e.op} {e.number} of {e.dtype}")
        elif e.op == "read":
            expect(
                (e.number, e.dtype) in slots, f"there is no slot {e.number} of {e.dtype} to read"
            )
    for accumulator in dispatch.accumulators:
        expect(accumulator.initial.dtype is accumulator.update.dtype, "an accumulator changes type")
    for slot in dispatch.slots:
        fits = 0 <= slot.start <= slot.storage.size - slot.size
        expect(fits, f"a slot reaches outside {slot.storage.name!r}")
    for write in dispatch.writes:
        dtype = write.value.dtype
        expect((write.slot, dtype) in slots, f"there is no slot {write.slot} of {dtype} to write")
        expect(write.guard.dtype is DType.i1, "a write's guard is no condition")
        is_pooled = any(e.op == "pooled" for e in expr.walk([write.value]))
        expect(write.pool is not None or not is_pooled, "a write without a pool uses its value")
        storage = dispatch.slots[write.slot].storage
        expect(
            storage.kind in ("output", "temporary"),
            f"the {storage.kind} {storage.name!r} is written",
        )
    return [dispatch.slots[e.number].storage for e in nodes if e.op == "read"]
