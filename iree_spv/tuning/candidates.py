"""The schedules that one dispatch might try, and which of them come next.

First come the leads of earlier runs, then the winners of similar layers. The rest are the rules'
runners-up and the neighbours of the fastest so far, in the order that `ranking` gives them.
"""

from __future__ import annotations

import contextlib
import itertools
import math
from collections import defaultdict
from collections.abc import Sequence

from iree_spv.choose import rules
from iree_spv.choose.stages import rules_with_stages
from iree_spv.errors import ConfigError
from iree_spv.flow.dispatch import Dispatch
from iree_spv.schedule.model import Role, Schedule
from iree_spv.schedule.nest import UNROLLED
from iree_spv.schedule.verify import is_reduction, verify
from iree_spv.target import Target
from iree_spv.tuning.moves import neighbours
from iree_spv.tuning.ranking import Measured, Prospect, choose
from iree_spv.tuning.similar_layers import carried_over, distance

_FROM_RULES = 160
_PARENTS = 3  # The fastest so far, whose neighbours become candidates.
_DONORS = 2  # The nearest similar layers with a winner.
_TEACHERS = 6  # The nearest similar layers whose measurements the ranking sees.
_RETRY = 0.92  # Of the champion's time; one that measured below it is compared again.
_FAILED = 3.0  # The ranking takes a failure for this many times the champion's time.
_CARRIED = math.log(1.3)  # How far behind the fastest the cost model may put a carried guess.
_PLAUSIBLE = math.log(3)  # Likewise, a mechanism that is tried unranked.


class Candidates:
    """A ratio is a time over that of the schedule in force."""

    def __init__(self, dispatch: Dispatch, target: Target, max_unrolled: int) -> None:
        self.dispatch, self.target, self.max_unrolled = dispatch, target, max_unrolled
        self.similar_layers: Sequence[Candidates] = ()  # Its family, itself included.
        self.ratios: dict[Schedule, float | None] = {}  # Everything tried; None if it failed.
        self.best = 1.0  # The champion's.
        self.winner: Schedule | None = None  # What similar layers should try.
        self.settled: set[Schedule] = set()  # Champions, and those that were compared again.
        self._prospects: dict[Schedule, Prospect | None] = {}  # None if illegal or hopeless.
        self._parents: set[Schedule] = set()
        self._seeds: list[Schedule] | None = None  # The plausible ones of the rules, best first.

    def prospect(self, schedule: Schedule) -> Prospect | None:
        if schedule not in self._prospects:
            self._prospects[schedule] = None
            with contextlib.suppress(ConfigError):
                verify(self.dispatch, schedule, self.target)
                found = Prospect.of(self.dispatch, schedule, self.target)
                self._prospects[schedule] = found if found.estimate < math.inf else None
        return self._prospects[schedule]

    def discard(self, schedule: Schedule) -> None:
        """It proved illegal as it was lowered, or its kernels are those of another."""
        self._prospects[schedule] = None

    def guesses(self) -> list[Schedule]:
        """Untried schedules that have won before: here, or on a similar layer."""
        leads = [s for s in self._fastest() if (self.ratios[s] or 1) < _RETRY * self.best]
        donors = [(it.winner, it.dispatch) for it in self._nearest() if it.winner][:_DONORS]
        carried = [carried_over(*donor, self.dispatch) for donor in donors]
        found = [s for s in leads if s not in self.settled][:1]
        found += [s for s in carried if s not in self.ratios and self._is_near_the_fastest(s)]
        return [s for s in dict.fromkeys(found) if self._is_allowed(s, math.inf)]

    def propose(self, count: int, most_effort: float) -> list[Schedule]:
        found = [s for s in self.guesses() if self._is_allowed(s, most_effort)][:count]
        self.settled.update(found)
        if len(found) < count:
            found += self._explore(count - len(found), most_effort, found)
        return found

    def _explore(self, count: int, most_effort: float, taken: list[Schedule]) -> list[Schedule]:
        if self._seeds is None:
            self._seeds = self._consider_rules()
        for parent in self._fastest()[:_PARENTS]:
            if parent not in self._parents and self.prospect(parent):
                self._parents.add(parent)
                for other in neighbours(self.dispatch, parent, self.target):
                    self._is_allowed(other, math.inf)
        pool = {
            s: prospect
            for s, prospect in self._prospects.items()
            if prospect and s not in self.ratios and s not in taken
            if self._is_allowed(s, most_effort)
        }
        # The cost model is least sure between mechanisms, so every other trial has a new one.
        seen = {it for s in [*self.ratios, *taken] for it in _mechanisms(self.dispatch, s)}
        novel: list[Schedule] = []
        for seed in (s for s in self._seeds if s in pool):
            own = _mechanisms(self.dispatch, seed)
            if len(novel) < (count + len(self.ratios) % 2) // 2 and not own <= seen:
                novel.append(seed)
                seen |= own
        ranked = sorted((s for s in pool if s not in novel), key=lambda s: pool[s].estimate)
        if ranked and (measured := self._measured()):
            teachers = [it for it in self._nearest() if len(it.ratios) > 1][:_TEACHERS]
            others = [rows for it in teachers if (rows := it._measured())]
            chosen = choose(measured, [pool[s] for s in ranked], count - len(novel), others)
            ranked = [ranked[number] for number in chosen]
        return [*novel, *ranked][:count]

    def _consider_rules(self) -> list[Schedule]:
        """Takes the rules' schedules kind by kind in turn, so that none crowds out the others."""
        dispatch, kinds = self.dispatch, defaultdict(list)
        fused = list(rules_with_stages(dispatch, self.target)) if dispatch.passes[1:] else []
        for schedule in fused + rules.candidates(dispatch, self.target):
            kinds[_mechanisms(dispatch, schedule)].append(schedule)
        mixed = (s for row in itertools.zip_longest(*kinds.values()) for s in row if s)
        legal = (s for s in mixed if self._is_allowed(s, math.inf))
        estimates = {
            s: found.estimate
            for s in itertools.islice(legal, _FROM_RULES)
            if (found := self.prospect(s))
        }
        if not rules.has_gpu_rules(self.target):  # Software drivers' prices were fitted to them.
            return []
        worst = min(estimates.values(), default=0) + _PLAUSIBLE
        return sorted((s for s in estimates if estimates[s] <= worst), key=estimates.__getitem__)

    def _is_allowed(self, schedule: Schedule, most_effort: float) -> bool:
        prospect = schedule.size(*UNROLLED) <= self.max_unrolled and self.prospect(schedule)
        return bool(prospect and prospect.effort <= most_effort)

    def _is_near_the_fastest(self, schedule: Schedule) -> bool:
        own, fastest = self.prospect(schedule), map(self.prospect, self._fastest()[:1])
        return bool(own and all(own.estimate <= it.estimate + _CARRIED for it in fastest if it))

    def _fastest(self) -> list[Schedule]:
        return sorted((s for s, r in self.ratios.items() if r), key=lambda s: self.ratios[s] or 0)

    def _measured(self) -> Measured:
        return [
            (prospect, ratio or _FAILED * self.best)
            for schedule, ratio in self.ratios.items()
            if (prospect := self.prospect(schedule))
        ]

    def _nearest(self) -> list[Candidates]:
        others = (it for it in self.similar_layers if it is not self)
        return sorted(others, key=lambda it: distance(it.dispatch, self.dispatch))


def _mechanisms(dispatch: Dispatch, schedule: Schedule) -> frozenset[tuple[str, object]]:
    """How a schedule works, without its sizes."""
    reductions = [axis for axis in schedule.axes if is_reduction(dispatch, axis)]
    found = {
        "matrices": schedule.has(Role.FRAGMENT),
        "in_matrix": schedule.in_matrix,
        "team": any(axis.size(Role.SUBGROUP, Role.INVOCATION) > 1 for axis in reductions),
        "parts": any(axis.size(Role.WORKGROUP) > 1 for axis in reductions),
        "fetches": (schedule.stage, schedule.halo, schedule.broadcast),
    }
    return frozenset(found.items())
