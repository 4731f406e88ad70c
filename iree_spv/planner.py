"""From a dispatch to the launches that run it, each with a schedule that keeps every limit."""

from __future__ import annotations

import contextlib
import itertools
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field, replace
from functools import cached_property

from iree_spv.choose.default import default_schedule
from iree_spv.choose.families import Member, families
from iree_spv.choose.rules import has_gpu_rules, rule_schedules
from iree_spv.choose.stages import pass_schedules, rules_with_stages
from iree_spv.choose.tuned import Tuned
from iree_spv.errors import ConfigError, LimitError, RangeError
from iree_spv.flow.attention import in_blocks, is_attention
from iree_spv.flow.buffer_range import exceeds_buffer_range, fit_buffer_range
from iree_spv.flow.dispatch import Dispatch
from iree_spv.flow.families import generalise, outline
from iree_spv.flow.footprint import can_pack
from iree_spv.flow.split import halvable_loops, halve, share_reduction
from iree_spv.flow.unfuse import around_root, take_apart
from iree_spv.forks import Ahead, idle_cores
from iree_spv.ir.graph import Selection
from iree_spv.kernel.ir import Kernel
from iree_spv.kernel.traversal import resized
from iree_spv.lower import Lowered, Packing, lower
from iree_spv.lower.selection import lower_selection
from iree_spv.schedule.model import Schedule
from iree_spv.schedule.nest import Nest, distribute, fold
from iree_spv.schedule.regions import holds_stages
from iree_spv.schedule.tiling import holds_windows
from iree_spv.schedule.verify import verify
from iree_spv.sizes import blaming, evaluate, largest
from iree_spv.target import Target

_MAX_PIECES = 256  # Dispatches into which one is cut to keep a cap on loop trips; each is compiled.
_WORTH_A_FORK = 8  # Distinct dispatches.
_ATTEMPTS = 16  # Schedules that are tried for a dispatch of several passes.


@dataclass(frozen=True, eq=False)
class Launch:
    """One launch. `chosen_for` is the dispatch before it was cut up for its schedule."""

    dispatch: Dispatch
    schedule: Schedule
    source: str
    lowered: Lowered
    chosen_for: Dispatch
    values: Mapping[str, int] | None = None  # Of the symbols, if `lowered` serves a family.

    def size(self, size: int) -> int:
        """A number of `lowered`, for this launch."""
        return size if self.values is None else int(evaluate(size, self.values))

    @cached_property
    def kernel(self) -> Kernel:
        kernel = self.lowered.kernel
        return kernel if self.values is None else resized(kernel, self.size)

    @cached_property
    def sources(self) -> tuple[int | Packing, ...]:
        return tuple(
            it if isinstance(it, int) or self.values is None else it.resized(self.size)
            for it in self.lowered.sources
        )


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
    # Also by `Dispatch.code`: the layers that it might share a kernel with, and a launch that does.
    _similar: dict[tuple[object, ...], list[list[Dispatch]]] = field(default_factory=dict)
    _shared: dict[tuple[object, ...], Launch] = field(default_factory=dict)
    _ahead: Ahead[Dispatch, Schedule | None] = field(default_factory=Ahead)

    def expect(self, dispatches: Iterable[Dispatch]) -> None:
        """Lets the rules for software drivers, which compile slowly, share kernels among these.

        Entries have no say in the families, so each changes no kernel but its own.
        """
        similar: dict[object, dict[tuple[object, ...], list[Dispatch]]] = {}
        for it in () if has_gpu_rules(self.target) else dispatches:
            is_plain = len(it.passes) == 1 and not isinstance(it.root.op, Selection)
            is_whole = it.typical is it and not exceeds_buffer_range(it, self.target)
            if is_plain and is_whole:
                similar.setdefault(outline(it), {}).setdefault(it.code, []).append(it)
        for own in similar.values():
            self._similar |= {code: [*own.values()] for code in own if len(own) > 1}

    @contextlib.contextmanager
    def looking_ahead(self, dispatches: Sequence[Dispatch]) -> Iterator[None]:
        """Meanwhile, forks find the best rule for each of these, from the last back."""
        by_code = {it.code: it for it in reversed(dispatches)}
        firsts = [it for it in reversed(dispatches) if by_code[it.code] is it]
        try:
            if has_gpu_rules(self.target) and len(firsts) >= _WORTH_A_FORK:
                self._ahead.start(lambda it: next(self._rules(it), None), firsts, idle_cores())
            yield
        finally:
            self._ahead.end()

    def launches(self, dispatch: Dispatch) -> Iterator[Launch]:
        is_whole = isinstance(dispatch.root.op, Selection)
        with blaming(dispatch.title):
            for piece in [dispatch] if is_whole else fit_buffer_range(dispatch, self.target):
                yield from self._choose(piece)

    def apply(self, dispatch: Dispatch, schedule: Schedule, source: str) -> list[Launch]:
        """The launches for a dispatch under one schedule; a ConfigError if it is illegal."""
        try:
            return self._apply(dispatch, schedule, source)
        except RangeError as error:
            raise ConfigError(f"it does not suit a range of sizes: {error.args[0]}") from None

    def _apply(self, dispatch: Dispatch, schedule: Schedule, source: str) -> list[Launch]:
        if isinstance(dispatch.root.op, Selection):
            raise ConfigError("a selection has one kernel, which takes no schedule")
        verify(dispatch, schedule, self.target)
        nest = self._nest(dispatch, schedule)
        parts = max((axis.step for axis in nest.reduction), default=1)
        if parts > 1 and dispatch.regions[0].has_root_of(dispatch):
            partial, final = share_reduction(dispatch, parts, nest.steps_of_part)
            return [self._piece(partial, schedule, source, dispatch), *self.by_rule(final)]
        if not holds_windows(dispatch, schedule):
            pools = [[stage] for stage in dispatch.stages if stage.window]
            pieces = take_apart(dispatch, [[it for it in dispatch.stages if not it.window], *pools])
            root = pieces[0]
        elif parts > 1 or not holds_stages(dispatch, nest):
            pieces, root = around_root(dispatch)
        else:
            return [self._piece(dispatch, schedule, source, dispatch)]
        launches = []
        for piece in pieces:
            if piece is root:
                first, *others = self.apply(piece, schedule, source)
                launches += [replace(first, chosen_for=dispatch), *others]
            else:
                cut = fit_buffer_range(piece, self.target)
                launches += [launch for it in cut for launch in self._by_entry(it)]
        return launches

    def by_rule(self, dispatch: Dispatch) -> list[Launch]:
        if isinstance(dispatch.root.op, Selection):
            bound, lowered = lower_selection(dispatch, self.target)
            return [
                Launch(bound, default_schedule(dispatch, self.target), "rule", lowered, dispatch)
            ]
        if dispatch.code in self._similar:
            self._share(self._similar[dispatch.code])
        if launch := self._shared.get(dispatch.code):
            return [replace(launch, dispatch=dispatch, chosen_for=dispatch)]
        known = [self._ruled[dispatch.code]] if dispatch.code in self._ruled else []
        if best := self._ahead.get(dispatch):
            self._ahead.end()  # The forks have come as far back as this.
            known.append(best)
        for schedule in itertools.chain(known, self._rules(dispatch)):
            with contextlib.suppress(ConfigError):
                launches = self.apply(dispatch, schedule, "rule")
                self._ruled[dispatch.code] = schedule
                if launches[0].dispatch is dispatch:
                    self._shared[dispatch.code] = launches[0]
                return launches
        if len(dispatch.passes) > 1:
            return [launch for piece in take_apart(dispatch) for launch in self.launches(piece)]
        schedule = default_schedule(dispatch, self.target)
        nest, cap = self._nest(dispatch, schedule), self.target.max_loop_trips
        if cap is not None and cap < nest.loop_trips <= cap * _MAX_PIECES:
            is_long = dispatch.reduction_size != 1
            if loops := [x for x in halvable_loops(dispatch) if x.is_reduction == is_long]:
                halves = halve(dispatch, max(loops, key=lambda loop: largest(loop.extent)))
                return [launch for half in halves for launch in self.launches(half)]
        try:
            return self._apply(dispatch, schedule, "default")
        except ConfigError as error:
            raise LimitError(
                f"{dispatch.title} does not fit: {error}; make the op smaller"
            ) from None

    def _share(self, similar: list[list[Dispatch]]) -> None:
        """Lowers a kernel for each family among them. If it is illegal, each keeps its own."""
        members = []
        for first, *others in similar:
            del self._similar[first.code]
            if best := next(rule_schedules(first, self.target), None):
                self._ruled[first.code] = best
                members.append(Member(first, 1 + len(others), best))
        for family in families(members, self.target):
            dispatches, schedule = [it.dispatch for it in family], family[0].schedule
            with contextlib.suppress(ConfigError, RangeError):
                for it in dispatches:
                    verify(it, schedule, self.target)
                general, values = generalise(dispatches)
                lowered = lower(general, [schedule], self.target)
                for it, own in zip(dispatches, values, strict=True):
                    self._shared[it.code] = Launch(it, schedule, "rule", lowered, it, own)

    def _rules(self, dispatch: Dispatch) -> Iterator[Schedule]:
        """The best first. For several passes, only a few that keep the stages together."""
        if len(dispatch.passes) == 1:
            return rule_schedules(dispatch, self.target)
        return itertools.islice(rules_with_stages(dispatch, self.target), _ATTEMPTS)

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
                schedule = offer.entry.schedule_for(dispatch.typical)
                launches = self._apply_loosely(dispatch, schedule, "configs")
            except ConfigError as error:
                if offer.is_binding:
                    raise ConfigError(
                        f"{offer.place}: the schedule is illegal for {dispatch.title}: {error}"
                    ) from None
            else:
                tuned.accept(offer)
                return launches
        return self.by_rule(dispatch)

    def _apply_loosely(self, dispatch: Dispatch, schedule: Schedule, source: str) -> list[Launch]:
        """What was tuned at one size may need whole fragments, or a constant of that size."""
        try:
            return self.apply(dispatch, schedule, source)
        except ConfigError:
            if dispatch.typical is dispatch:
                raise
        numbers = range(len(dispatch.operands))
        pack = tuple(k for k in schedule.pack if k in numbers and can_pack(dispatch, k))
        return self.apply(dispatch, replace(schedule, pack=pack, in_matrix=False), source)

    def _nest(self, dispatch: Dispatch, schedule: Schedule) -> Nest:
        return fold(distribute(dispatch, schedule, self.target))

    def _piece(self, piece: Dispatch, schedule: Schedule, source: str, whole: Dispatch) -> Launch:
        if exceeds_buffer_range(piece, self.target):
            raise ConfigError("its partial results would exceed the target's buffer range")
        key = (piece.code, schedule)
        if key not in self._lowered:
            tiles = self._nest(piece, schedule).tiles if is_attention(piece) else None
            work = piece if tiles is None else in_blocks(piece, tiles)
            schedules = pass_schedules(work, schedule, self.target)
            self._lowered[key] = lower(work, schedules, self.target)
        return Launch(piece, schedule, source, self._lowered[key], whole)
