"""The schedules that one dispatch might try, and which of them come next.

First come a lead from an earlier run and the winners of similar layers. `ranking` chooses the rest
from the rules' runners-up and the neighbours of the fastest so far. To weigh a hundred costs as
much as to try one, so that pool grows with the trials.
"""

from __future__ import annotations

import contextlib
import itertools
import math
from collections import defaultdict
from collections.abc import Iterator
from dataclasses import replace

from iree_spv.choose import rules
from iree_spv.choose.stages import rules_with_stages
from iree_spv.choose.sweeps import refitted
from iree_spv.errors import ConfigError
from iree_spv.flow.dispatch import Dispatch
from iree_spv.schedule.model import Role, Schedule
from iree_spv.schedule.nest import UNROLLED
from iree_spv.schedule.verify import extent, verify
from iree_spv.target import Target
from iree_spv.tuning.moves import neighbours
from iree_spv.tuning.ranking import Measured, Prospect, choose

_FROM_RULES = 24  # Join the pool for each trial.
_PARENTS = 3  # The fastest so far, whose neighbours join it once so many are timed.
_DONORS = 2  # The nearest similar layers with a winner.
_PLAUSIBLE = 0.2  # How far the estimate for their winner may exceed that for the fastest here.
_TEACHERS, _MOST_MEASURED = 6, 200  # Layers that the ranking sees, and trials of each.
_RETRY = 0.92  # Of the champion's time; one that measured below it is compared again.
_FAILED = 3.0  # The ranking takes a failure for this many times the champion's time.
_SPREAD = (Role.WORKGROUP, Role.SUBGROUP, Role.INVOCATION, Role.FRAGMENT)


class Candidates:
    """A ratio is a time over that of the schedule in force."""

    def __init__(self, dispatch: Dispatch, target: Target, max_unrolled: int) -> None:
        self.dispatch, self.target, self.max_unrolled = dispatch, target, max_unrolled
        self.ratios: dict[Schedule, float | None] = {}  # Everything tried; None if it failed.
        self.best = 1.0  # The champion's.
        self.settled: set[Schedule] = set()  # Champions, and those that were compared again.
        self.prospects: dict[Schedule, Prospect | None] = {}  # The pool. None if it is hopeless.
        self.winner: Schedule | None = None  # What similar layers should try.
        self._parents: set[Schedule] = set()
        self._runners_up, self._family = self._ruled(), [self]

    def join(self, families: dict[object, list[Candidates]]) -> None:
        """A family's dispatches differ only in their extents, and in what is fused around them."""
        loops = tuple((x.name, x.is_reduction, x.extent > 1) for x in self.dispatch.loops)
        operands = tuple(operand.value.dtype for operand in self.dispatch.operands)
        self._family = families.setdefault((loops, operands, self.dispatch.product is None), [])
        self._family.append(self)

    def effort(self, schedule: Schedule | None) -> float:
        prospect = schedule and self._prospect(schedule)
        return prospect.effort if prospect else 1.0

    def guesses(self, most_effort: float = math.inf) -> list[Schedule]:
        """Untried schedules that have won before: here, or on a similar layer."""
        unsettled = {it: n for it, n in self.ratios.items() if n and it not in self.settled}
        leads = sorted(unsettled, key=unsettled.__getitem__)[:1]
        found = [it for it in leads if unsettled[it] < _RETRY * self.best]
        for it in map(self._carried, [it for it in self._similar() if it.winner][:_DONORS]):
            if it not in self.ratios and (own := self._prospect(it)):
                excess = sum(own.estimate - other.estimate for other, _ in self._measured()[:1])
                found += [it] * (excess < _PLAUSIBLE)
        return [it for it in dict.fromkeys(found) if self._allowed(it, most_effort)]

    def propose(self, count: int, most_effort: float) -> list[Schedule]:
        found = self.guesses(most_effort)[:count]
        self.settled.update(found)
        if len(found) == count:
            return found
        ruled = (it for it in self._runners_up if self._allowed(it, most_effort))
        has_enough = len([*itertools.islice(ruled, _FROM_RULES * count)]) >= _FROM_RULES
        timed = {it: ratio for it, ratio in self.ratios.items() if ratio and self._prospect(it)}
        for parent in sorted(timed, key=timed.__getitem__)[:_PARENTS]:
            if parent not in self._parents and not (has_enough and len(timed) < _PARENTS):
                self._parents.add(parent)
                for it in neighbours(self.dispatch, parent, self.target):
                    self._allowed(it, most_effort)
        left = (it for it in self.prospects if it not in self.ratios and it not in found)
        pool = {it: own for it in left if (own := self._allowed(it, most_effort))}
        measured = self._measured() or [(it, 1.0) for it in pool.values()][:1]
        layers = [measured, *filter(None, map(Candidates._measured, self._similar()[:_TEACHERS]))]
        return found + (choose(pool, layers, count - len(found)) if pool else [])

    def _measured(self) -> Measured:
        times = {it: ratio or _FAILED * self.best for it, ratio in self.ratios.items()}
        fastest = sorted(times, key=times.__getitem__)[:_MOST_MEASURED]
        return [(own, times[it]) for it in fastest if (own := self._prospect(it))]

    def _similar(self) -> list[Candidates]:
        """The others of its family that have had a trial or have a winner, the nearest first."""

        def distance(other: Candidates) -> float:
            pairs = zip(self.dispatch.loops, other.dispatch.loops, strict=True)
            return sum(abs(math.log2((a.extent or 1) / (b.extent or 1))) for a, b in pairs)

        others = (it for it in self._family if it is not self and (it.winner or len(it.ratios) > 1))
        return sorted(others, key=distance)

    def _allowed(self, schedule: Schedule, most_effort: float) -> Prospect | None:
        found = schedule.size(*UNROLLED) <= self.max_unrolled and self._prospect(schedule)
        return found if found and found.effort <= most_effort else None

    def _prospect(self, schedule: Schedule) -> Prospect | None:
        if schedule not in self.prospects:
            self.prospects[schedule] = None
            with contextlib.suppress(ConfigError):
                verify(self.dispatch, schedule, self.target)
                found = Prospect.of(self.dispatch, schedule, self.target)
                self.prospects[schedule] = found if found.estimate < math.inf else None
        return self.prospects[schedule]

    def _carried(self, donor: Candidates) -> Schedule:
        """Its winner, with the nearest tiles that fit this dispatch's extents."""
        assert donor.winner
        axes = []
        for old in donor.winner.axes:
            own = extent(self.dispatch, old)
            fitting = refitted(old, own) if own != extent(donor.dispatch, old) else []
            axes.append(min(fitting or [old], key=lambda it: abs(math.log(it.tile / old.tile))))
        return replace(donor.winner, axes=tuple(axes))

    def _ruled(self) -> Iterator[Schedule]:
        """The rules' schedules, kind by kind in turn, so that none crowds out the others."""
        dispatch, kinds = self.dispatch, defaultdict(list)
        fused = list(rules_with_stages(dispatch, self.target)) if dispatch.passes[1:] else []
        for it in fused + rules.candidates(dispatch, self.target):
            spread = [(a.loops, role) for a in it.axes for role in _SPREAD if a.size(role) > 1]
            kinds[replace(it, axes=()), *spread].append(it)
        yield from (it for row in itertools.zip_longest(*kinds.values()) for it in row if it)
