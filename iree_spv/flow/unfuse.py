"""Take a dispatch apart between stages, where no schedule can run it as one kernel."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import replace

from iree_spv.flow.dispatch import (
    Dispatch,
    Operand,
    Slot,
    Stage,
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

SWEEP = "_sweep"  # With a number, it ends the names of an earlier stage's reduction loops.


def take_apart(dispatch: Dispatch, parts: Sequence[Sequence[int]]) -> list[Dispatch]:
    """A dispatch for each list of stage numbers. What passes between them gets a temporary."""
    groups = [[dispatch.stages[number] for number in part] for part in parts]
    owners = {e: k for k, own in enumerate(groups) for stage in own for e in stage.running}
    # A pool that has left its producer gets the values to pool, and any other stage the totals.
    passed = {own[0].operands[0].value: 0 for own in groups if own[0].window}
    for k, own in enumerate(groups):
        used = set(expr.walk(e for stage in own for e in stage.expressions))
        passed |= {e: j for e, j in owners.items() if j != k and e in used and not own[0].window}
    numbers = {e: slot for slot, e in enumerate(passed, len(dispatch.slots))}
    wider = replace(dispatch, slots=dispatch.slots + temporaries(dispatch, list(passed)))
    here, pieces = in_result_order(dispatch), []
    for k, own in enumerate(groups):
        if own[0].window:
            pool = _over_taps(own[0], numbers[own[0].operands[0].value], here)
            pieces.append(replace(wider, stages=(pool,), suffix=dispatch.suffix + "_pool"))
            continue
        saves = tuple(Write(numbers[e], (here,), e) for e, j in passed.items() if j == k)
        loads = {
            e: read(numbers[e], e.dtype, expr.position(here)) for e in passed if passed[e] != k
        }
        piece = replace(wider, stages=tuple(own))
        piece = piece.with_root(writes=saves + piece.root.writes).substitute(loads)
        pieces.append(_with_plain_names(piece))
    return list(map(trimmed, pieces))


def one_reduction_each(dispatch: Dispatch) -> list[Dispatch]:
    """A dispatch for each stage before the root, and one for the rest."""
    root = len(dispatch.earlier)
    return take_apart(dispatch, [*([k] for k in range(root)), range(root, len(dispatch.stages))])


def temporaries(dispatch: Dispatch, values: Sequence[Expr], copies: int = 1) -> tuple[Slot, ...]:
    """Room for each of the values at each point of the parallel loops."""
    name, shape = f"{dispatch.written_storage.name} (partial)", (copies, dispatch.parallel_size)
    return tuple(Slot.whole(Storage(name, "temporary", e.dtype, shape)) for e in values)


def in_result_order(dispatch: Dispatch) -> Index:
    """A point's number among those of the parallel loops, nested as in the first result."""
    loops = sorted(dispatch.parallel_loops, key=lambda loop: -dispatch.stride(loop.name))
    return linearize([loop.index for loop in loops], [loop.extent for loop in loops])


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


def _over_taps(pool: Stage, slot: int, here: Index) -> Stage:
    """The pool as an ordinary reduction of what lies in a slot, at `here` for each point."""
    sizes, dtype = dict(pool.window), pool.operands[0].value.dtype
    loops = [replace(x, extent=x.extent // sizes.get(x.name, 1)) for x in pool.loops]
    taps = {name: Loop(f"{name}_tap", size, is_reduction=True) for name, size in sizes.items()}
    starts = {x.name: variable(x.name, x.extent) * sizes[x.name] for x in loops if x.name in sizes}
    inside = here.substitute({name: start + taps[name].index for name, start in starts.items()})
    saved = Operand((inside,), read(slot, dtype, expr.position(coordinate(0, here.high + 1))))
    return replace(pool.with_loops([*loops, *taps.values()], starts), operands=(saved,), window=())


def _with_plain_names(piece: Dispatch) -> Dispatch:
    """An earlier stage that has become a root gets the loop names that configuration files use."""
    plain = {x.name: x.name.rpartition(SWEEP)[0] for x in piece.reduction_loops if SWEEP in x.name}
    new = {name: Loop(plain[name], piece.extents[name], True) for name in plain}
    real = {name: n for name, n in piece.real_extents.items() if name in piece.extents}
    return replace(
        piece.with_loops({x: [new[x]] for x in new}, {x: new[x].index for x in new}),
        real_extents={plain.get(name, name): extent for name, extent in real.items()},
        suffix=piece.suffix + SWEEP * bool(plain),
    )
