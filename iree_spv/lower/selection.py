"""The kernel of a `Selection`: one workgroup makes all the picks of a row.

Each invocation keeps a list of its candidates that are still in the running. For each pick it goes
through that list, drops what conflicts with the pick before, and notes its best. The workgroup then
agrees on the best of all. The loops end early, so the work follows the data and not the bounds.
"""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from dataclasses import replace
from functools import reduce

from iree_spv.dtypes import DType
from iree_spv.errors import LimitError
from iree_spv.flow.dispatch import Dispatch, Slot, Storage
from iree_spv.index import Index, Variable, ceil_div, variable
from iree_spv.ir import expr
from iree_spv.ir.expr import Expr
from iree_spv.ir.formula import Formula
from iree_spv.ir.graph import NO_KEY
from iree_spv.kernel import ir
from iree_spv.kernel.ir import Barrier, Carried, FlatArray, For, Kernel, Space, Statement, Store
from iree_spv.lower.kernel import Lowered
from iree_spv.sizes import largest, typical
from iree_spv.target import Target

_SIDES = (8, 16, 32)  # A workgroup is a square, whose best is found along one side, then the other.
_SHARE = 32  # Candidates of one invocation, beyond which a GPU takes a larger workgroup.

Best = tuple[Formula, Formula, Formula]  # The least key, its candidate, and the longest list.


def lower_selection(dispatch: Dispatch, target: Target) -> tuple[Dispatch, Lowered]:
    """The dispatch with a slot for the lists, and its kernel."""
    (stage,), (write,) = dispatch.stages, dispatch.writes
    assert write.value is stage.running[0], "its picks are only looked up, so nothing is fused"
    (*rows, picks), (candidates,) = stage.parallel_loops, stage.reduction_loops
    side, trips = _side(dispatch, picks.extent, candidates.extent, target)
    size, share = side * side, ceil_div(candidates.extent, side * side)
    shape = (*(loop.extent for loop in rows), share, size)
    lists = Slot.whole(Storage("candidates", "temporary", DType.i32, shape))
    dispatch = replace(dispatch, slots=(*dispatch.slots, lists))
    spaces = {write.slot: Space.OUTPUT, len(dispatch.slots) - 1: Space.SCRATCH}
    buffers = [
        FlatArray(f"{space.value}{k}", slot.storage.dtype, slot.size, space)
        for k, slot in enumerate(dispatch.slots)
        for space in [spaces.get(k, Space.INPUT)]
    ]
    counts = (*shape[:-2], 1, 1, 1)[:3]
    too_many = any(
        largest(n) > most for n, most in zip(counts, target.max_workgroup_count, strict=True)
    )
    if too_many or max(largest(it.size_bytes) for it in buffers) > target.max_buffer_range:
        raise LimitError(f"{dispatch.title} is too large for {target.name}: use a smaller batch")
    ids = {
        x.name: variable(name, x.extent) for x, name in zip(rows, ir.WORKGROUP_IDS, strict=False)
    }
    me = variable(ir.INVOCATION_ID, size)
    row = reduce(lambda flat, x: flat * x.extent + ids[x.name], rows, Index())

    def judged(number: int, own: Formula, picked: Formula) -> Formula:
        """A candidate's key, or with `number` 1 whether it conflicts with a pick."""
        given = dict(zip(stage.running, (own.expr, picked.expr), strict=True))
        value = expr.substitute([stage.accumulators[number].update], ids, given)
        return Formula(expr.transform(value, lambda e: _loaded(e, buffers))[0])

    def entry(place: Formula) -> Expr:
        return (place * size + _at(row * share * size + me)).expr

    def stored(pick: Index, value: Formula, guard: Formula) -> Store:
        offset = write.offset.substitute({**ids, picks.name: pick})
        return Store(buffers[write.slot], expr.position(offset), value.expr, guard.expr)

    # A candidate is always stored at the list's end, which moves on only if it stays.
    first, listed = variable("first", share) * size + me, _carried("listed")
    own = _at(first).call("min", _at(candidates.extent - 1))
    stays = (_at(first) < _at(candidates.extent)) & judged(0, own, own).compare("ne", NO_KEY)
    listing = _loop(
        Variable("first", share),
        [Store(buffers[-1], entry(listed), own.expr)],
        {listed: (0, (listed + 1).where(stays, listed))},
    )

    names = ("picked", "length", "longest", "limit", "made", "kept", "least", "best", "end")
    picked, length, longest, limit, made, kept, least, best, end = map(_carried, names)
    step = _at(variable("step", share))
    own = Formula(ir.load(buffers[-1], entry(step.call("min", length - 1).call("max", 0))))
    key, conflicts = judged(0, own, picked), judged(1, own, picked).compare("ne", 0)
    stays = (step < length) & own.compare("ne", picked) & ~(conflicts & (picked >= 0))
    is_better = stays & (key < least)  # A list is in order, so the first of equals stays the best.
    sifting = _loop(
        Variable("step", share),
        [Store(buffers[-1], entry(kept), own.expr)],
        {
            end: (longest, end),
            kept: (0, (kept + 1).where(stays, kept)),
            least: (NO_KEY, key.where(is_better, least)),
            best: (-1, own.where(is_better, best)),
        },
        end,
    )
    shared = [FlatArray(name, DType.i32, 3 * size, Space.SHARED) for name in ("own", "of_row")]
    within_row, of_row = _agree((least, best, kept), shared[0], me, me // side * side, 1, side)
    across_rows, (_, chosen, most) = _agree(of_row, shared[1], me, me % side, side, side)
    pick = variable("pick", picks.extent)
    picking = _loop(
        Variable("pick", picks.extent),
        [sifting, *within_row, *across_rows, stored(pick, chosen, _at(me) < 1)],
        {
            limit: (_at(picks.extent), limit.where(chosen >= 0, 0)),
            picked: (-1, chosen),
            length: (listed, kept),
            longest: (_at(share), most),
            made: (0, made + 1),
        },
        limit,
    )
    rest = variable("rest", ceil_div(picks.extent, size)) * size + me
    is_unused = (_at(rest) >= made) & (_at(rest) < _at(picks.extent))
    marking = _loop(
        Variable("rest", ceil_div(picks.extent, size)), [stored(rest, _at(-1), is_unused)], {}
    )

    comment = (
        f"selection: at most {picks.extent} of {candidates.extent} candidates",
        f"target: {target.name}",
        f"workgroups: {'x'.join(map(str, counts))} of {size}",
        *(f"binding {k}: {it.name}, {it.size} x {it.dtype}" for k, it in enumerate(buffers)),
    )
    body = (listing, picking, marking)
    x, y, z = counts
    kernel = Kernel(
        dispatch.name, comment, tuple(buffers), tuple(shared), size, (x, y, z), None, body
    )
    return dispatch, Lowered(kernel, tuple(range(len(buffers))), ir.shared_bytes(shared), trips)


def _side(dispatch: Dispatch, picks: int, candidates: int, target: Target) -> tuple[int, int]:
    """That of the least workgroup that serves, and the most loop trips that it may take."""
    fitting = [
        n for n in _SIDES if n * n <= min(target.max_invocations, target.max_shared_bytes // 24)
    ]
    for side in fitting:
        share = ceil_div(candidates, side * side)
        trips = (largest(picks) + 2) * (largest(share) + 2)
        is_wide = (
            target.rules != "gpu"
            or typical(share) <= _SHARE
            or side in fitting[-1:]
            or side > _SIDES[0]
        )
        if is_wide and trips <= (target.max_loop_trips or trips):
            return side, trips
    raise LimitError(
        f"{dispatch.title} may pick {largest(picks):,} of {largest(candidates):,} candidates, "
        f"which takes more loop trips or invocations than {target.name} allows: lower "
        "max_output_boxes_per_class, or use a newer driver"
    )


def _agree(
    own: Best, array: FlatArray, me: Index, first: Index, stride: int, count: int
) -> tuple[list[Statement], Best]:
    """The best of `count` invocations, which lie `stride` apart."""
    size = array.size // len(own)
    stores = [Store(array, expr.position(me + k * size), x.expr) for k, x in enumerate(own)]

    def of(other: Index) -> Best:
        key, candidate, length = (
            Formula(ir.load(array, expr.position(other + k * size))) for k in range(3)
        )
        return key, candidate, length

    def better(a: Best, b: Best) -> Best:
        wins = (a[0] < b[0]) | (a[0].compare("eq", b[0]) & (a[1] < b[1]))
        return a[0].where(wins, b[0]), a[1].where(wins, b[1]), a[2].call("max", b[2])

    return [*stores, Barrier()], reduce(better, [of(first + k * stride) for k in range(count)])


def _loop(
    counter: Variable,
    body: Sequence[Statement],
    carried: Mapping[Formula, tuple[Formula | int, Formula]],
    end: Formula | None = None,
) -> For:
    values = [
        Carried(x.expr, x.like(start).expr, update.expr) for x, (start, update) in carried.items()
    ]
    return For(counter, Index(), 1, tuple(body), tuple(values), end=end.expr if end else None)


def _loaded(e: Expr, buffers: Sequence[FlatArray]) -> Expr | None:
    return ir.load(buffers[e.number], e.args[0]) if e.op == "read" else None


def _carried(name: str) -> Formula:
    return Formula(ir.variable(name, DType.i32))


def _at(index: Index | int) -> Formula:
    return Formula(expr.position(index))
