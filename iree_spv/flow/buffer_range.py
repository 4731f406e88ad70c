"""Cut a dispatch until each piece binds only sections that are within the target's buffer range.

The first of these that takes a good part off the excess is done, and the pieces are tried again.

| Remedy                                  | Serves                                              |
|-----------------------------------------|-----------------------------------------------------|
| Halve a loop                            | Linear accesses, and gathers by a monotonic table   |
| Take its stages apart                   | Several passes, if no loop that they share will do  |
| Strip-mine a loop, then halve           | A reshape across the layout, as in a group norm     |
| Cut the ends off a parallel loop        | Borders that read far away, as circular padding     |
| Select among the sections of a buffer    | Any read, while the target has bindings left        |
| Halve the loop that reaches furthest    | What is left, if a single point fits                |
| Store a reduction before its epilogue   | One that had no binding to spare for its halves     |

With run-time sizes only the first two are tried, and a loop is halved only while its least extent
leaves both halves a point.
"""

from __future__ import annotations

import bisect
from collections.abc import Iterator, Sequence

from iree_spv.errors import LimitError
from iree_spv.flow.bindings import banked, narrowed, overshoot
from iree_spv.flow.dispatch import Dispatch
from iree_spv.flow.split import (
    divided_loop,
    halvable_loops,
    halve,
    restrict,
    strip_mine,
    without_epilogue,
)
from iree_spv.flow.stage import read_offsets
from iree_spv.flow.unfuse import take_apart
from iree_spv.ir.graph import Loop
from iree_spv.sizes import largest
from iree_spv.target import Target

_PROGRESS = 0.8  # The share of the excess that a good cut leaves at most.
_MIN_INTERIOR = 0.5  # The share of a loop that must remain between its ends.
_MAX_PIECES = 4096  # Each is compiled.


def fit_buffer_range(dispatch: Dispatch, target: Target) -> Iterator[Dispatch]:
    """Dispatches that together compute the same, in the order in which they must run."""
    pending, done = [narrowed(dispatch, target)], []
    while pending:
        piece = pending.pop()
        if not _excess(piece, target):
            done.append(piece)
            continue
        pieces = _smaller(piece, target) if len(done) + len(pending) < _MAX_PIECES else []
        if not pieces:
            slot = max(piece.slots, key=lambda slot: overshoot(slot, target))
            storage, is_written = slot.storage, slot in [piece.slots[w.slot] for w in piece.writes]
            size, remedy = largest(storage.size) * storage.dtype.itemsize, "use smaller tensors"
            if dispatch.typical is not dispatch:
                remedy = "lower the largest sizes or raise the smallest, or use patches"
            raise LimitError(
                f"{dispatch.title} {'writes' if is_written else 'reads'} all over "
                f"{storage.name!r}, of {size:,} bytes, but "
                f"{target.name} binds at most {target.max_bindings} buffers of "
                f"{target.max_buffer_range:,} bytes at once; {remedy} or another device"
            )
        pending += reversed(pieces)
    return iter(done)


def exceeds_buffer_range(dispatch: Dispatch, target: Target) -> bool:
    return _excess(dispatch, target) > 0


def _excess(dispatch: Dispatch, target: Target) -> int:
    return sum(overshoot(slot, target) for slot in dispatch.slots)


def _smaller(dispatch: Dispatch, target: Target) -> Sequence[Dispatch]:
    goal = _excess(dispatch, target) * _PROGRESS
    if halves := _best_halves([dispatch], goal, target):
        return halves
    if len(dispatch.passes) > 1:
        return [narrowed(piece, target) for piece in take_apart(dispatch)]
    if halves := _best_halves(_strip_mined(dispatch), goal, target):
        return halves
    if dispatch.typical is not dispatch:
        return []
    for loop in halvable_loops(dispatch):
        if not loop.is_reduction and (pieces := _without_ends(dispatch, loop, goal, target)):
            return pieces
    if selecting := banked(dispatch, target):
        return [selecting]
    return _halves_of_furthest(dispatch, target) or _bare_reduction(dispatch, target)


def _bare_reduction(dispatch: Dispatch, target: Target) -> list[Dispatch]:
    if not dispatch.reduction_loops:
        return []
    bare, epilogue = without_epilogue(dispatch)
    frees = len(bare.slots) < len(dispatch.slots) and len(epilogue.slots) <= target.max_bindings
    return [narrowed(piece, target) for piece in (bare, epilogue)] if frees else []


def _halves(dispatch: Dispatch, loop: Loop, target: Target) -> list[Dispatch]:
    """Empty if handing a reduction on takes a binding that the target lacks."""
    halves = [narrowed(half, target) for half in halve(dispatch, loop)]
    return halves if all(half.bindings <= target.max_bindings for half in halves) else []


def _best_halves(forms: Sequence[Dispatch], goal: float, target: Target) -> list[Dispatch]:
    def left(halves: Sequence[Dispatch]) -> int:
        return max(_excess(half, target) for half in halves)

    choices = [_halves(form, loop, target) for form in forms for loop in halvable_loops(form)]
    return min(
        (halves for halves in choices if halves and left(halves) <= goal), key=left, default=[]
    )


def _strip_mined(dispatch: Dispatch) -> list[Dispatch]:
    """The dispatch with the quotients and remainders of its loops as loops, if it has any."""
    offsets = [o for e in dispatch.loop_expressions for o in read_offsets(e)]
    loops = [loop for loop in dispatch.loops if loop.name not in dispatch.pool_sizes]
    if not (found := divided_loop([*offsets, *(w.offset for w in dispatch.writes)], loops)):
        return []
    mined = strip_mine(dispatch, *found)
    return _strip_mined(mined) or [mined]


def _without_ends(dispatch: Dispatch, loop: Loop, goal: float, target: Target) -> list[Dispatch]:
    """The pieces before, in and after the longest range around the middle that meets the goal."""
    window = dispatch.pool_sizes.get(loop.name, 1)
    edges = [*range(0, loop.extent - window + 1, window), loop.extent]

    def misses(start: int, stop: int) -> bool:
        return _excess(narrowed(restrict(dispatch, loop, start, stop), target), target) > goal

    middle = (len(edges) - 1) // 2
    if misses(edges[middle], edges[middle + 1]):
        return []
    stop = edges[
        bisect.bisect(edges, False, middle + 2, key=lambda x: misses(edges[middle], x)) - 1
    ]
    start = edges[bisect.bisect(edges, False, 0, middle, key=lambda x: not misses(x, stop))]
    if not loop.extent * _MIN_INTERIOR <= stop - start < loop.extent:
        return []
    ranges = [(0, start), (start, stop), (stop, loop.extent)]
    return [narrowed(restrict(dispatch, loop, a, b), target) for a, b in ranges if a < b]


def _halves_of_furthest(dispatch: Dispatch, target: Target) -> list[Dispatch]:
    """No one cut helps, but cuts of several loops may."""

    def reach(kept: Loop | None) -> tuple[int, int]:
        """The excess, and the elements bound, with each other loop at its middle."""
        point = dispatch
        for loop in dispatch.loops:
            if loop != kept:
                point = restrict(point, loop, loop.extent // 2, loop.extent // 2 + 1)
        point = narrowed(point, target)
        return _excess(point, target), sum(slot.size for slot in point.slots)

    if reach(None)[0]:
        return []
    loops = sorted(halvable_loops(dispatch), key=reach, reverse=True)
    return _halves(dispatch, loops[0], target) if loops else []
