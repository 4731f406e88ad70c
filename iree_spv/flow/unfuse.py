"""Take a dispatch apart between stages, where no schedule can run it as one kernel."""

from __future__ import annotations

import re
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from functools import cached_property

from iree_spv.dtypes import DType
from iree_spv.flow.dispatch import PART, Dispatch, Slot, Storage
from iree_spv.flow.stage import Operand, Stage, Write, coordinate, read, reads
from iree_spv.index import Index, linearize, variable
from iree_spv.ir import expr
from iree_spv.ir.expr import Expr
from iree_spv.ir.graph import Loop

SWEEP = "_sweep"  # With a number, it is in the names of an earlier stage's reduction loops.


def take_apart(dispatch: Dispatch, parts: Sequence[Sequence[Stage]] = ()) -> list[Dispatch]:
    """A dispatch for each list of stages: by default for each region, or if it is one, each pass.

    What goes from one to another, in registers or in shared memory, gets a temporary.
    """
    views = dispatch.regions if len(dispatch.regions) > 1 else dispatch.passes
    parts = parts or [it.stages for it in views]
    makers = {e: stage for part in parts for stage in part for e in stage.running}
    passed: dict[Expr, tuple[Stage, int]] = {}  # Who has each value, and the last part to want it.
    for number, part in enumerate(parts):
        if part[0].window:  # A pool that has left its producer gets the values to pool.
            passed[part[0].operands[0].value] = parts[0][0], number
            continue
        used = expr.walk(e for stage in part for e in stage.expressions)
        passed |= {e: (makers[e], number) for e in used if e in makers and makers[e] not in part}
    scratch = Scratch(_without_locals(dispatch, parts))
    places = {e: scratch.add(e.dtype, stage, reader) for e, (stage, reader) in passed.items()}
    pieces = []
    for part in parts:
        if part[0].window:
            place = places[part[0].operands[0].value]
            pieces.append(scratch.piece([_over_taps(part[0], place)], "_pool"))
            continue
        loads = {e: it.read for e, it in places.items() if passed[e][0] not in part}
        stages = []
        for stage in part:
            saves = tuple(places[e].write(e) for e in passed if passed[e][0] is stage)
            stages.append(replace(stage, writes=saves + stage.writes))
        stages[0] = replace(stages[0], after_barrier=False)
        pieces.append(_with_plain_names(scratch.piece(stages, values=loads)))
    return pieces


def around_root(dispatch: Dispatch) -> tuple[list[Dispatch], Dispatch]:
    """As `take_apart`, but all that follows the root's piece stays together. Also that piece."""
    views = dispatch.regions if len(dispatch.regions) > 1 else dispatch.passes
    number = next(k for k, it in enumerate(views) if it.has_root_of(dispatch))
    parts = [it.stages for it in views[: number + 1]]
    rest = [stage for it in views[number + 1 :] for stage in it.stages]
    pieces = take_apart(dispatch, [*parts, rest] if rest else parts)
    return pieces, pieces[number]


@dataclass(frozen=True)
class Saved:
    """Where a value lies in a temporary, at each point of its stage's parallel loops."""

    slot: int  # For reading; the next is for writing.
    dtype: DType
    offset: Index

    @property
    def read(self) -> Expr:
        return read(self.slot, self.dtype, expr.position(self.offset))

    def write(self, value: Expr) -> Write:
        return Write(self.slot + 1, (self.offset,), value)

    def operand(self, point: Mapping[str, Index]) -> Operand:
        """The value as an operand of a stage whose loops give those of its own stage."""
        offset = self.offset.substitute(point)
        place = expr.position(coordinate(0, self.offset.high + 1))
        return Operand((offset,), read(self.slot, self.dtype, place))


class Scratch:
    """The temporaries through which the pieces of a dispatch hand values on."""

    def __init__(self, dispatch: Dispatch, copies: int = 1) -> None:
        self.dispatch, self.copies = dispatch, copies
        self.sizes: dict[tuple[DType, int], int] = {}

    def add(self, dtype: DType, stage: Stage, reader: int = 0) -> Saved:
        """Values of one type for one reader share a temporary, since bindings may be few."""
        loops = sorted(stage.parallel_loops, key=lambda loop: -self.dispatch.stride(loop.name))
        here = linearize([loop.index for loop in loops], [loop.extent for loop in loops])
        start, size = self.sizes.setdefault((dtype, reader), 0), here.high + 1
        self.sizes[dtype, reader] += size * self.copies
        slot = len(self.dispatch.slots) + 2 * list(self.sizes).index((dtype, reader))
        part = variable(PART, self.copies) * size if self.copies > 1 else 0
        return Saved(slot, dtype, here + part + start)

    @cached_property
    def _slots(self) -> tuple[Slot, ...]:
        name = f"{self.dispatch.written_storage.name} (partial)"
        added = [Storage(name, "temporary", it[0], (size,)) for it, size in self.sizes.items()]
        return (*self.dispatch.slots, *(Slot.whole(it) for it in added for _ in "rw"))

    def piece(
        self, stages: Sequence[Stage], suffix: str = "", values: Mapping[Expr, Expr] | None = None
    ) -> Dispatch:
        """A dispatch of these stages, with `values` replaced. No more can be added afterwards."""
        whole = replace(self.dispatch, slots=self._slots, suffix=self.dispatch.suffix + suffix)
        return trimmed(replace(whole, stages=tuple(stages)).substitute(values or {}))


def trimmed(dispatch: Dispatch) -> Dispatch:
    """Drop the slots that are no longer touched, and number the accumulators from 0."""
    roots = dispatch.loop_expressions + [o.value for it in dispatch.stages for o in it.operands]
    used = sorted({e.attr for e in reads(roots)} | {w.slot for w in dispatch.writes})

    def change(e: Expr) -> Expr | None:
        return read(used.index(e.attr), e.dtype, e.args[0]) if e.op == "read" else None

    def moved(stage: Stage) -> Stage:
        writes = tuple(replace(w, destination=used.index(w.slot)) for w in stage.writes)
        return replace(stage, writes=writes).mapped(lambda e: expr.transform([e], change)[0])

    slots = tuple(dispatch.slots[number] for number in used)
    return replace(dispatch.map_stages(moved), slots=slots).numbered_from(0)


def _without_locals(dispatch: Dispatch, parts: Sequence[Sequence[Stage]]) -> Dispatch:
    """The local storages that one part writes and another reads go to buffers."""
    new: dict[Storage, Storage] = {}
    for part in parts:
        written = {dispatch.slots[write.slot].storage for it in part for write in it.writes}
        for e in reads([e for stage in part for e in stage.expressions]):
            if (
                dispatch.is_local(e.number)
                and (old := dispatch.slots[e.number].storage) not in written
            ):
                new[old] = replace(old, is_local=False)
    slots = [replace(it, storage=new.get(it.storage, it.storage)) for it in dispatch.slots]
    return replace(dispatch, slots=tuple(slots))


def _over_taps(pool: Stage, saved: Saved) -> Stage:
    """The pool as an ordinary reduction of values in memory."""
    sizes = dict(pool.window)
    loops = [replace(x, extent=x.extent // sizes.get(x.name, 1)) for x in pool.loops]
    taps = {name: Loop(f"{name}_tap", size, is_reduction=True) for name, size in sizes.items()}
    starts = {x.name: variable(x.name, x.extent) * sizes[x.name] for x in loops if x.name in sizes}
    operand = saved.operand({name: start + taps[name].index for name, start in starts.items()})
    return replace(
        pool.with_loops([*loops, *taps.values()], starts), operands=(operand,), window=()
    )


def _with_plain_names(piece: Dispatch) -> Dispatch:
    """An earlier stage that has become a root gets the loop names that configuration files use."""
    names = [loop.name for loop in piece.reduction_loops if SWEEP in loop.name]
    plain = {name: re.sub(rf"{SWEEP}\d+", "", name) for name in names}
    new = {name: Loop(plain[name], piece.extents[name], True) for name in plain}
    real = {name: n for name, n in piece.real_extents.items() if name in piece.extents}
    return replace(
        piece.with_loops({x: [new[x]] for x in new}, {x: new[x].index for x in new}),
        real_extents={plain.get(name, name): extent for name, extent in real.items()},
        suffix=piece.suffix + SWEEP * bool(plain),
    )
