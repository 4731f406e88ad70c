"""The schedules that one dispatch might try, and which of them come next.

First come a lead from an earlier run and the winners of similar layers. The rest are the rules'
runners-up and the neighbours of the fastest so far, in the order that `ranking` gives them.
"""

from __future__ import annotations

import contextlib
import itertools
import math
from collections import defaultdict
from dataclasses import replace

from iree_spv.choose import rules
from iree_spv.choose.stages import rules_with_stages
from iree_spv.choose.sweeps import refitted
from iree_spv.errors import ConfigError
from iree_spv.flow.dispatch import Dispatch
from iree_spv.schedule.model import Role, Schedule
from iree_spv.schedule.nest import UNROLLED
from iree_spv.schedule.verify import extent, is_reduction, verify
from iree_spv.target import Target
from iree_spv.tuning.moves import neighbours
from iree_spv.tuning.ranking import Prospect, rank

_FROM_RULES = 64
_PARENTS = 3  # The fastest so far, whose neighbours become candidates.
_DONORS = 2  # The nearest similar layers with a winner.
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
        self.prospects: dict[Schedule, Prospect | None] = {}  # None if illegal or hopeless.
        self.winner: Schedule | None = None  # What similar layers should try.
        self._pool: dict[Schedule, None] = {}  # An ordered set.
        self._family: list[Candidates] = []
        self._parents: set[Schedule | None] = set()  # None stands for the rules.

    def effort(self, schedule: Schedule | None) -> float:
        prospect = schedule and self._prospect(schedule)
        return prospect.effort if prospect else 1.0

    def join(self, families: dict[object, list[Candidates]]) -> None:
        """A family's dispatches differ only in their extents, and in what is fused around them."""
        loops = tuple((x.name, x.is_reduction, x.extent > 1) for x in self.dispatch.loops)
        operands = tuple(operand.value.dtype for operand in self.dispatch.operands)
        self._family = families.setdefault((loops, operands, self.dispatch.product is None), [])
        self._family.append(self)

    def guesses(self) -> list[Schedule]:
        """Untried schedules that have won before: here, or on a similar layer."""
        unsettled = {it: n for it, n in self.ratios.items() if n and it not in self.settled}
        leads = sorted(unsettled, key=unsettled.__getitem__)[:1]
        found = [it for it in leads if unsettled[it] < _RETRY * self.best]
        donors = [it for it in self._family if it.winner and it is not self]
        donors.sort(key=lambda it: sum(abs(math.log2(a / b)) for a, b in self._extents(it)))
        found += (own for it in donors[:_DONORS] if (own := self._carried(it)) not in self.ratios)
        return [it for it in found if self._is_allowed(it)]

    def propose(self, count: int, most_effort: float) -> list[Schedule]:
        guesses = [it for it in self.guesses() if self.effort(it) <= most_effort][:count]
        self.settled.update(guesses)
        if len(guesses) == count:
            return guesses
        timed = {it: ratio for it, ratio in self.ratios.items() if ratio and self._prospect(it)}
        for parent in [None, *sorted(timed, key=timed.__getitem__)[:_PARENTS]]:
            if parent not in self._parents:
                self._parents.add(parent)
                found = neighbours(self.dispatch, parent, self.target) if parent else self._ruled()
                self._pool.update(dict.fromkeys(filter(self._is_allowed, found)))
        prospects = {it: self.prospects[it] for it in self._pool if it not in self.ratios}
        untried = {it: own for it, own in prospects.items() if own and own.effort <= most_effort}
        measured = [
            (prospect, ratio or _FAILED * self.best)
            for it, ratio in self.ratios.items()
            if (prospect := self._prospect(it))
        ]
        ranked = rank(untried, measured)
        # A GPU's cost model is least sure between kinds of schedule, so half are of a new kind.
        seen = {trait for it in self.ratios for trait in self._kind(it)}
        for it in ranked if rules.has_gpu_rules(self.target) else ():
            if 2 * len(guesses) + len(self.ratios) % 2 < count and not self._kind(it) <= seen:
                guesses.append(it)
                seen |= self._kind(it)
        return list(dict.fromkeys(guesses + ranked))[:count]

    def _is_allowed(self, schedule: Schedule) -> bool:
        return schedule.size(*UNROLLED) <= self.max_unrolled and bool(self._prospect(schedule))

    def _prospect(self, schedule: Schedule) -> Prospect | None:
        if schedule not in self.prospects:
            self.prospects[schedule] = None
            with contextlib.suppress(ConfigError):
                verify(self.dispatch, schedule, self.target)
                found = Prospect.of(self.dispatch, schedule, self.target)
                self.prospects[schedule] = found if found.estimate < math.inf else None
        return self.prospects[schedule]

    def _kind(self, schedule: Schedule) -> frozenset[object]:
        """How a schedule works, without its sizes."""
        reductions = [it for it in schedule.axes if is_reduction(self.dispatch, it)]
        spread = [(role, any(it.size(role) > 1 for it in reductions)) for role in _SPREAD]
        fetches = schedule.stage, schedule.halo, schedule.broadcast
        return frozenset([*spread, schedule.in_matrix, fetches])

    def _extents(self, other: Candidates) -> list[tuple[int, int]]:
        return [(x.extent or 1, other.dispatch.extents[x.name] or 1) for x in self.dispatch.loops]

    def _carried(self, donor: Candidates) -> Schedule:
        """Its winner, with the nearest tiles that fit this dispatch's extents."""
        assert donor.winner
        axes = []
        for old in donor.winner.axes:
            own = extent(self.dispatch, old)
            fitting = refitted(old, own) if own != extent(donor.dispatch, old) else []
            axes.append(min(fitting or [old], key=lambda it: abs(math.log(it.tile / old.tile))))
        return replace(donor.winner, axes=tuple(axes))

    def _ruled(self) -> list[Schedule]:
        """The rules' schedules, kind by kind in turn, so that none crowds out the others."""
        dispatch, kinds = self.dispatch, defaultdict(list)
        fused = list(rules_with_stages(dispatch, self.target)) if dispatch.passes[1:] else []
        for it in fused + rules.candidates(dispatch, self.target):
            kinds[self._kind(it)].append(it)
        mixed = (it for row in itertools.zip_longest(*kinds.values()) for it in row if it)
        return list(itertools.islice(filter(self._is_allowed, mixed), _FROM_RULES))
