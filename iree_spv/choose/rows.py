"""The schedule for statistics of rows: of a norm, a softmax or a global pool.

Such a kernel only moves memory. So its invocations lie along memory, whether the rows do (a layer
norm) or lie across it (a group norm with the channels innermost), and it has enough workgroups.
"""

from __future__ import annotations

import math
from dataclasses import dataclass

from iree_spv.choose import within
from iree_spv.flow.dispatch import Dispatch
from iree_spv.index import ceil_div
from iree_spv.schedule.model import Axis, Factor, Role, Schedule
from iree_spv.target import Target

# By the prices of `gpu_cost`, a workgroup reads about so many elements while a dispatch starts.
FITS_A_WORKGROUP = 2**16
_WORKGROUPS_PER_CORE = 4
_MIN_WORKGROUP = 128
_MIN_PART = 2**12  # Elements.
_HELD = 32  # The elements of a row that an invocation keeps in registers.
_RUNS = (128, 64, 32)  # Adjacent bytes that a workgroup reads: from a cache line to a sector.


def along_rows(dispatch: Dispatch, target: Target, in_parts: bool = False) -> Schedule:
    """With `in_parts`, rows are shared among workgroups even if one could hold them."""
    rows = _Rows(dispatch, target)
    goal = _WORKGROUPS_PER_CORE * target.cores
    is_whole = (
        not in_parts and rows.size // rows.workgroups(rows.lanes(_RUNS[-1])) <= FITS_A_WORKGROUP
    )
    for run in _RUNS:  # Narrower tiles give more workgroups, and so do parts.
        lanes = rows.lanes(run)
        workgroups = rows.workgroups(lanes)
        # Each part's workgroup reads the statistics of all, which should be less than its share.
        most = min(rows.size // workgroups // _MIN_PART, math.isqrt(rows.length // 4))
        parts = 1 if is_whole else max(min(ceil_div(goal, workgroups), most), 1)
        if workgroups * parts >= goal:
            break
    return within.in_subgroups(Schedule(rows.axes(lanes, parts)), target)


@dataclass(frozen=True)
class _Run:
    """Loops that follow each other in memory, and all lie either along a row or across rows."""

    loops: tuple[str, ...]
    is_along: bool
    vector: int
    vectors: int


class _Rows:
    def __init__(self, dispatch: Dispatch, target: Target) -> None:
        shared, self.most = dispatch.shared_loops, within.largest_workgroup(target)
        self.size, self.is_map = math.prod(dispatch.extents.values()), not dispatch.accumulators
        self.length = self.size // math.prod(loop.extent for loop in shared)
        runs, self.itemsize = within.runs_along_memory(dispatch, shared)
        self.runs = []
        for run in runs:
            is_along = run[0] not in shared
            vector = within.vector_width(run[-1], self.itemsize) if run is runs[-1] else 1
            if not is_along:  # Each element of the vector then has a row of its own.
                vector = min(vector, 4 if self.length > _HELD else max(4 // self.itemsize, 1))
            vectors = math.prod(loop.extent for loop in run) // vector
            self.runs.append(_Run(tuple(x.name for x in run), is_along, vector, vectors))

    def lanes(self, adjacent: int) -> dict[_Run, int]:
        """Deal invocations out from the inside: over so many bytes, along a row, to more rows."""
        lanes = dict.fromkeys(self.runs, 1)
        wanted, team = ceil_div(adjacent, self.itemsize), ceil_div(self.length, _HELD)
        for run in reversed(self.runs):
            most = min(max(ceil_div(wanted, run.vector), team * run.is_along), run.vectors)
            lanes[run] = min(within.power_of_two(most), self.most // math.prod(lanes.values()))
            wanted = ceil_div(wanted, lanes[run] * run.vector)
            team = ceil_div(team, lanes[run]) if run.is_along else team
        for run in (it for it in reversed(self.runs) if not it.is_along):
            spare = max(min(self.most, _MIN_WORKGROUP) // math.prod(lanes.values()), 1)
            lanes[run] = min(lanes[run] * spare, within.power_of_two(run.vectors))
        return lanes

    def workgroups(self, lanes: dict[_Run, int]) -> int:
        return math.prod(ceil_div(it.vectors, n) for it, n in lanes.items() if not it.is_along)

    def axes(self, lanes: dict[_Run, int], parts: int) -> tuple[Axis, ...]:
        """The longest run along the rows is unrolled, and cut into the parts."""
        longest = max((it for it in lanes if it.is_along), key=lambda it: it.vectors, default=None)
        axes = []
        for run, count in lanes.items():
            trips = ceil_div(run.vectors, count) if run is longest else 1
            unrolled = within.unroll_factor(trips, _HELD // self.runs[-1].vector)
            sizes = {"register": unrolled, "invocation": count, "vector": run.vector}
            shares = parts if run is longest else 1
            is_cut = shares > 1 or (run.is_along and self.is_map)
            first = (Factor(Role.WORKGROUP, shares),) * is_cut
            axes.append(Axis(run.loops, first + within.factors(sizes)))
        return tuple(axes)
