"""From a dispatch to the launches that run it, each with a schedule that keeps every limit."""

from __future__ import annotations

import contextlib
import itertools
from collections.abc import Callable, Iterator
from dataclasses import dataclass, field

from iree_spv.choose.default import default_schedule
from iree_spv.choose.rules import rule_schedules
from iree_spv.choose.sweeps import rules_with_sweeps, sweep_schedule
from iree_spv.choose.tuned import Tuned
from iree_spv.errors import ConfigError, LimitError
from iree_spv.flow.buffer_range import exceeds_buffer_range, fit_buffer_range
from iree_spv.flow.dispatch import Dispatch
from iree_spv.flow.split import halvable_loops, halve, share_reduction
from iree_spv.flow.unfuse import one_reduction_each, take_apart
from iree_spv.ir.graph import Selection
from iree_spv.kernel.ir import Kernel
from iree_spv.lower import Lowered, lower
from iree_spv.lower.selection import lower_selection
from iree_spv.schedule.model import Schedule
from iree_spv.schedule.nest import Nest, distribute, fold
from iree_spv.schedule.tiling import holds_windows
from iree_spv.schedule.verify import verify
from iree_spv.target import Target

_MAX_PIECES = 256  # Dispatches into which one is cut to keep a cap on loop trips; each is compiled.
_SWEEP_ATTEMPTS = 16  # Each is lowered before its needs are known.


@dataclass(frozen=True, eq=False)
class Launch:
    """One launch. `chosen_for` is the dispatch before it was cut up for its schedule."""

    dispatch: Dispatch
    schedule: Schedule
    source: str
    lowered: Lowered
    chosen_for: Dispatch

    @property
    def kernel(self) -> Kernel:
        return self.lowered.kernel


@dataclass
class Planner:
    """Asks the strategy, then the tuned entries, then the rules, then takes the default.

    A schedule that the user gave is followed or refused; an unfit rule yields to the next.
    """

    target: Target
    tuned: Tuned | None = None
    strategy: Callable[[Dispatch], Schedule | None] | None = None
    # Networks repeat their layers. Both are keyed by `Dispatch.code`.
    _ruled: dict[tuple[object, ...], Schedule] = field(default_factory=dict)
    _lowered: dict[tuple[object, ...], Lowered] = field(default_factory=dict)

    def launches(self, dispatch: Dispatch) -> Iterator[Launch]:
        is_whole = isinstance(dispatch.root.op, Selection)
        for piece in [dispatch] if is_whole else fit_buffer_range(dispatch, self.target):
            yield from self._choose(piece)

    def apply(self, dispatch: Dispatch, schedule: Schedule, source: str) -> list[Launch]:
        """The launches for a dispatch under one schedule; a ConfigError if it is illegal."""
        if isinstance(dispatch.root.op, Selection):
            raise ConfigError("a selection has one kernel, which takes no schedule")
        verify(dispatch, schedule, self.target)
        parts = max((axis.step for axis in self._nest(dispatch, schedule).reduction), default=1)
        if parts > 1 and dispatch.earlier:
            raise ConfigError("it runs several reductions in turn, so none has a workgroup factor")
        if parts == 1 and not holds_windows(dispatch, schedule):
            stages = list(enumerate(dispatch.stages))
            apart = [
                [k for k, it in stages if not it.window],
                *([k] for k, it in stages if it.window),
            ]
            unpooled, *pools = take_apart(dispatch, apart)
            if exceeds_buffer_range(unpooled, self.target):
                raise ConfigError("the results before pooling exceed the target's buffer range")
            first = Launch(unpooled, schedule, source, self._lower(unpooled, schedule), dispatch)
            return [first, *(launch for pool in pools for launch in self._by_entry(pool))]
        if parts == 1:
            return [Launch(dispatch, schedule, source, self._lower(dispatch, schedule), dispatch)]
        partial, final = share_reduction(dispatch, parts)
        if exceeds_buffer_range(partial, self.target):
            raise ConfigError(f"the results of {parts} parts exceed the target's buffer range")
        first = Launch(partial, schedule, source, self._lower(partial, schedule), dispatch)
        return [first, *self.by_rule(final)]

    def by_rule(self, dispatch: Dispatch) -> list[Launch]:
        if isinstance(dispatch.root.op, Selection):
            bound, lowered = lower_selection(dispatch, self.target)
            return [
                Launch(bound, default_schedule(dispatch, self.target), "rule", lowered, dispatch)
            ]
        if dispatch.earlier:
            return self._sweeps_by_rule(dispatch)
        known = [self._ruled[dispatch.code]] if dispatch.code in self._ruled else []
        for schedule in itertools.chain(known, rule_schedules(dispatch, self.target)):
            with contextlib.suppress(ConfigError):
                launches = self.apply(dispatch, schedule, "rule")
                self._ruled[dispatch.code] = schedule
                return launches
        schedule = default_schedule(dispatch, self.target)
        nest, cap = self._nest(dispatch, schedule), self.target.max_loop_trips
        if cap is not None and cap < nest.loop_trips <= cap * _MAX_PIECES:
            is_long = dispatch.reduction_size > 1
            loops = [x for x in halvable_loops(dispatch) if x.is_reduction == is_long]
            halves = halve(dispatch, max(loops, key=lambda loop: loop.extent))
            return [launch for half in halves for launch in self.launches(half)]
        try:
            return self.apply(dispatch, schedule, "default")
        except ConfigError as error:
            raise LimitError(
                f"{dispatch.title} does not fit: {error}; make the op smaller"
            ) from None

    def _sweeps_by_rule(self, dispatch: Dispatch) -> list[Launch]:
        """One kernel if one of the best rules allows it, and else a dispatch per reduction."""
        for schedule in rules_with_sweeps(dispatch, self.target)[:_SWEEP_ATTEMPTS]:
            with contextlib.suppress(ConfigError):
                return self.apply(dispatch, schedule, "rule")
        return [launch for piece in one_reduction_each(dispatch) for launch in self.launches(piece)]

    def _choose(self, dispatch: Dispatch) -> list[Launch]:
        if self.strategy and (schedule := self.strategy(dispatch)) is not None:
            try:
                return self.apply(dispatch, schedule, "strategy")
            except ConfigError as error:
                raise ConfigError(
                    f"{dispatch.title} cannot use the configuration from strategy "
                    f"({schedule}): {error}"
                ) from None
        return self._by_entry(dispatch)

    def _by_entry(self, dispatch: Dispatch) -> list[Launch]:
        if not (tuned := self.tuned):
            return self.by_rule(dispatch)
        for offer in tuned.offers(dispatch):
            try:
                launches = self.apply(dispatch, offer.entry.schedule_for(dispatch), offer.source)
            except ConfigError as error:
                if offer.is_binding:
                    raise ConfigError(
                        f"{offer.place}: the schedule is illegal for {dispatch.title}: {error}"
                    ) from None
            else:
                tuned.accept(offer)
                return launches
        return self.by_rule(dispatch)

    def _nest(self, dispatch: Dispatch, schedule: Schedule) -> Nest:
        return fold(distribute(dispatch, schedule, self.target))

    def _lower(self, dispatch: Dispatch, schedule: Schedule) -> Lowered:
        key = (dispatch.code, schedule)
        if key not in self._lowered:
            numbers = range(len(dispatch.earlier))
            earlier = [sweep_schedule(dispatch, k, schedule, self.target) for k in numbers]
            self._lowered[key] = lower(dispatch, schedule, self.target, earlier)
        return self._lowered[key]
