"""Which layers of one outline share a kernel, and under which schedule.

A layer gives up its own tile for another's where the compile time that this saves outweighs the
run time that it costs, as `cpu_rules` weighs them.
"""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace

from iree_spv.choose import cost
from iree_spv.choose.cpu_rules import CALLS
from iree_spv.flow.dispatch import Dispatch
from iree_spv.flow.footprint import footprint_of
from iree_spv.schedule.model import Role, Schedule
from iree_spv.schedule.tiling import cuts, holds_windows
from iree_spv.schedule.verify import extent, is_reduction
from iree_spv.target import Target

_UNKNOWN_SIZES = 1.03  # A factor on the time of a kernel that loads and multiplies its strides.


@dataclass(frozen=True, eq=False)
class Member:
    dispatch: Dispatch
    launches: int  # So many layers are just like it.
    schedule: Schedule  # The rules' best for it alone.


def families(members: Sequence[Member], target: Target) -> Iterator[list[Member]]:
    """Greedily, those that save most first. The first of each gives the schedule."""
    left = [it for it in members if _is_plain(it)]
    own = {it: _times(it, it.schedule, target) for it in left}
    savings = {
        (leader, it): sum(own[it]) - _times(it, leader.schedule, target)[0] * _UNKNOWN_SIZES
        for leader in left
        for it in left
        if it is not leader and _can_follow(it, leader)
    }
    while left:
        followers = {to: [it for it in left if savings.get((to, it), 0) > 0] for to in left}
        leader = max(left, key=lambda to: sum(savings[to, it] for it in followers[to]))
        if not followers[leader]:
            return
        yield (family := [leader, *followers[leader]])
        left = [it for it in left if it not in family]


def _times(member: Member, schedule: Schedule, target: Target) -> tuple[float, float]:
    """For each call of the program: the time to run, and a share of the time to compile."""
    found = cost.count(footprint_of(member.dispatch), cuts(schedule), schedule, target)
    return member.launches * cost.run_time(found, target), cost.compile_time(found, target) / CALLS


def _is_plain(member: Member) -> bool:
    """Whether its schedule makes one kernel of register tiles."""
    is_one = holds_windows(member.dispatch, member.schedule)
    return is_one and not any(map(member.schedule.has, (Role.WORKGROUP, Role.FRAGMENT)))


def _can_follow(member: Member, leader: Member) -> bool:
    """Whether the leader's schedule differs from the member's only in what the cost model sees."""
    own, other = member.schedule, leader.schedule

    def form(schedule: Schedule) -> object:
        lanes = [(it.loops, it.size(Role.INVOCATION)) for it in schedule.axes]
        return lanes, schedule.has(Role.SERIAL), replace(schedule, axes=())

    def loops(dispatch: Dispatch) -> object:
        """One member's overhang or second trip would cost all a guard or a loop."""
        sides = [(extent(dispatch, it), it.tile, is_reduction(dispatch, it)) for it in other.axes]
        return [(n % tile == 0, reduces and n > tile) for n, tile, reduces in sides]

    return (
        form(own) == form(other)
        and loops(member.dispatch) == loops(leader.dispatch)
        # Cores would share cache lines, if a workgroup wrote far fewer elements in a row.
        and 2 * other.size(Role.SUBGROUP) >= own.size(Role.SUBGROUP)
        and holds_windows(member.dispatch, other)
    )
