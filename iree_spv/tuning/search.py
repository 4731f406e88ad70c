"""The search for the schedule of one signature's dispatches.

The baseline is what the user would get without this run, and a ratio is a time over the baseline's.
The champion is the fastest so far. A candidate with the right values takes a few turns against the
champion's ratio; if it leads, it is compared with the baseline in new memory. A clear win makes it
the winner, which `confirmation` then tests in the whole program.
"""

from __future__ import annotations

import contextlib
import statistics
import threading
import time
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field, replace
from functools import partial

import numpy as np

from iree_spv.api import COMPILER_LOCK
from iree_spv.choose.default import default_schedule
from iree_spv.choose.entries import Entry
from iree_spv.errors import ConfigError, LimitError, ToolError
from iree_spv.flow.dispatch import Dispatch
from iree_spv.runtime.remote.channel import Fault
from iree_spv.schedule.model import Schedule
from iree_spv.tuning.bench import Bench, Subject
from iree_spv.tuning.budget import Budget
from iree_spv.tuning.builder import Builder
from iree_spv.tuning.candidates import Candidates
from iree_spv.tuning.comparison import MARGIN, compare
from iree_spv.tuning.pool import Pool
from iree_spv.tuning.results import Trial
from iree_spv.tuning.store import EntryStore
from iree_spv.tuning.test_case import KernelTest

PATIENCE = 8.0  # A bundle has hung once it takes this many times what it should, plus a second.
_SCREENING_TURNS = 7
_EFFORT_ERROR = 1.3  # How far a candidate's predicted effort may exceed `max_compile`.
_OVERHEAD = 0.02  # Seconds of a load that are no kernel's.


@dataclass(frozen=True)
class Context:
    """What the searches of one run share."""

    builder: Builder
    pool: Pool
    store: EntryStore
    budget: Budget
    from_default: bool
    max_unrolled: int
    max_compile: float
    slowness: list[float] = field(default_factory=lambda: [1.0])  # Seconds taken, over efforts.
    families: dict[object, list[Candidates]] = field(default_factory=dict)


@dataclass
class Candidate:
    search: Search
    schedule: Schedule
    build: Callable[[], Subject]
    subjects: list[Subject] = field(default_factory=list)  # A winner has one for each code.
    ratio: float = 1.0
    is_pending: bool = True


def try_candidates(bench: Bench, candidates: Sequence[Candidate]) -> None:
    """All are compiled side by side before any is timed."""
    for step in (Search.begin, Search.load, Search.race):
        for it in (it for it in candidates if it.is_pending):
            try:
                step(it.search, bench, it)
            except (Fault, ToolError) as fault:
                it.search.record(it, getattr(fault, "verdict", "refused"), None, str(fault))
    for it in candidates:
        bench.evict(it.search.base, *it.subjects)
        bench.evict(*it.subjects if it is not it.search.winner else (), for_good=True)


class Search:
    def __init__(self, dispatch: Dispatch, context: Context, past: list[Entry]) -> None:
        """`past` has the candidates of earlier runs; those without a speedup failed."""
        self.dispatch, self.context, self._past = dispatch, context, past
        self.candidates = Candidates(dispatch, context.builder.target, context.max_unrolled)
        self.candidates.join(context.families)
        # A signature leaves out what a schedule's speed does not hang on, such as a padding's size.
        self.codes: dict[object, Dispatch] = {}
        self.trials: list[Trial] = []
        self.seconds = 0.0  # Of the baseline, once it has been timed.
        self.winner: Candidate | None = None
        self.installed: Candidate | None = None
        self.spent = float(len(past))  # Seconds; about one for each candidate of earlier runs.
        self.is_over, self.note, self.source = False, "", ""
        self.in_force: Schedule | None = None
        self._speedup = 1.0  # Of the entry in force.
        self._kernels: dict[int, object] = {}  # Each with the first schedule that gave them.
        self._lock = threading.Lock()  # Several devices may work on one search.

    @property
    def ratio(self) -> float:
        return self.winner.ratio if self.winner else 1.0

    def time_fastest(self, bench: Bench) -> float:
        return bench.time(self.winner.subjects[0] if self.winner else self.base)

    def note_in_force(self, schedule: Schedule, source: str) -> None:
        if self.source:
            return
        self.source, self.in_force, tuned = source, schedule, self.context.builder.linker.tuned
        entries = tuned.matches(self.dispatch.signature) if source == "configs" else []
        self._speedup = next((entry.speedup or 1.0 for _, entry in entries), 1.0)
        for entry in self._past:
            with contextlib.suppress(ConfigError):
                ratio = self._speedup / entry.speedup if entry.speedup else None
                self.candidates.ratios[entry.schedule_for(self.dispatch)] = ratio
        self.candidates.settled.add(schedule)
        if not self.context.from_default:
            self.candidates.ratios[schedule] = 1.0
            self.candidates.winner = schedule if source == "configs" else None

    def open(self, bench: Bench) -> bool:
        """Cuts the dispatch out of the program. If it fails to run alone, the search is over."""
        if not (self._kernels or self.note):
            try:
                self._test_case, self.base = self._alone(bench, self.dispatch)
                first = self.base.bundle.dispatches[0]
                self.note_in_force(Schedule.from_json(dict(first.config)), first.config_source)
                self.seconds = self.seconds or bench.time(self.base)
                if self.context.from_default and (default := self._default(self._test_case)):
                    start = compare(partial(bench.time, default[1]), partial(bench.time, self.base))
                    self.candidates.ratios[default[0]] = self.candidates.best = start.ratio
                self._is_repeat(self.base, None)
            except Fault as fault:
                self.is_over, self.note = True, f"the schedule in force {fault.verdict}: {fault}"
        return not self.note

    def propose(self, count: int) -> list[Candidate]:
        context, candidates = self.context, self.candidates
        if not context.pool.run(self.open):
            return []
        with COMPILER_LOCK:
            # What surely loads before the deadline, beside another; and what `max_compile` allows.
            most = context.budget.left / statistics.median(context.slowness) / 2
            allowed = candidates.effort(self.in_force) * context.max_compile * _EFFORT_ERROR
            schedules = candidates.propose(count, min(most, allowed))
        self.is_over = not schedules
        build = partial(context.pool.compile, context.builder.linker.alone, self._test_case)
        return [Candidate(self, it, build(it)) for it in schedules]

    def begin(self, bench: Bench, candidate: Candidate) -> None:
        context, start = self.context, time.thread_time()
        with contextlib.suppress(ConfigError, LimitError):
            candidate.subjects = [candidate.build()]
        self.spent += time.thread_time() - start
        if not candidate.subjects or self._is_repeat(candidate.subjects[0], candidate.schedule):
            self.candidates.prospects[candidate.schedule], candidate.is_pending = None, False
            return
        expected = self.candidates.effort(candidate.schedule) * statistics.median(context.slowness)
        expected += 1 + 4 * self.candidates.best * self.seconds
        # A hang must not take the whole of a short budget, or each run would meet it anew.
        most = max(context.budget.seconds / 3, 3 * expected)
        candidate.subjects[0].patience = min(PATIENCE * expected, most)
        bench.begin(candidate.subjects[0])

    def load(self, bench: Bench, candidate: Candidate) -> None:
        own, base = bench.load(candidate.subjects[0]), bench.load(self.base)
        self.context.slowness.append(own / self.candidates.effort(candidate.schedule))
        self.spent += own
        if own > self.context.max_compile * base + _OVERHEAD:
            raise Fault("slow to compile", f"{own:.2f} s, against {base:.2f} s")

    def race(self, bench: Bench, candidate: Candidate) -> None:
        subject, best = candidate.subjects[0], self.candidates.best
        self._test_case.check(bench, subject, self.base)
        own, base = partial(bench.time, subject), partial(bench.time, self.base)
        if (ratio := compare(own, lambda: best * base(), _SCREENING_TURNS).ratio) >= MARGIN:
            return self.record(candidate, "timed", ratio * best)
        bench.evict(subject, self.base)
        timing = compare(own, base)
        candidate.ratio, is_clear = timing.ratio, timing.is_clear and timing.ratio < best
        if is_clear:
            self._audit(bench, candidate)
        with self._lock:
            if has_won := is_clear and timing.ratio < self.ratio:
                self.winner, self.candidates.winner = candidate, candidate.schedule
                self.spent /= 2  # Where one gain was, more tend to be.
            if has_won or max(timing.ratio, 1) < self.candidates.best:  # As from the default.
                self.candidates.best = timing.ratio
        self.candidates.settled.add(candidate.schedule)
        self.record(candidate, "won" if has_won else "timed", timing.ratio)

    def record(self, it: Candidate, verdict: str, ratio: float | None, detail: str = "") -> None:
        now = self.context.budget.elapsed
        self.trials.append(Trial(str(it.schedule), verdict, now, ratio, detail))
        self.candidates.ratios[it.schedule], it.is_pending = ratio, False
        self.spent += 4 * (ratio or 0) * self.seconds
        if verdict != "slow to compile":  # Another run may allow it.
            entry = replace(self._entry(it.schedule, ratio), op="", layers=())
            self.context.store.record(entry, verdict)

    def entry(self) -> Entry | None:
        return self._entry(self.winner.schedule, self.ratio) if self.winner else None

    def _alone(self, bench: Bench, dispatch: Dispatch) -> tuple[KernelTest, Subject]:
        for is_positive in (False, True):
            case = KernelTest.of(dispatch, is_positive)
            subject = self.context.builder.in_force(case)
            if not any(np.isnan(it).any() for it in bench.ask(subject, "results")):
                break
        subject.patience = PATIENCE * (1 + bench.load(subject))
        return case, subject

    def _default(self, case: KernelTest) -> tuple[Schedule, Subject] | None:
        with COMPILER_LOCK, contextlib.suppress(ConfigError, LimitError):
            schedule = default_schedule(case.dispatch, self.context.builder.target)
            return schedule, self.context.builder.linker.alone(case, schedule, "default")
        return None

    def _audit(self, bench: Bench, candidate: Candidate) -> None:
        """It agrees with the baseline, which must agree with the default schedule. And an entry
        binds every dispatch of its signature, so it must be right for each."""
        if not self.winner and (default := self._default(self._test_case)):
            self._test_case.check(bench, default[1], self.base, "for the default schedule: ")
            bench.evict(default[1], for_good=True)
        for other in (it for it in self.codes.values() if it is not self.dispatch):
            case, base = self._alone(bench, other)
            try:  # It may name its loops differently.
                own = self._entry(candidate.schedule, None).schedule_for(other)
                candidate.subjects.append(self.context.builder.linker.alone(case, own))
            except (ConfigError, LimitError) as error:
                raise Fault("refused", f"for {other.title}: {error}") from None
            case.check(bench, candidate.subjects[-1], base, f"for {other.title}: ")
            bench.evict(base, for_good=True)

    def _is_repeat(self, subject: Subject, schedule: Schedule | None) -> bool:
        kernels = hash(tuple((it.spirv, it.workgroup_count) for it in subject.bundle.dispatches))
        return self._kernels.setdefault(kernels, schedule) != schedule

    def _entry(self, schedule: Schedule, ratio: float | None) -> Entry:
        dispatch, target = self.dispatch, self.context.builder.target
        return Entry(
            dispatch.signature,
            target.name,
            target.device,
            op=dispatch.ops[0].name if dispatch.ops else "copy",
            layers=dispatch.layers,
            loops=tuple(dispatch.extents.items()),
            schedule=schedule,
            milliseconds=ratio and rounded(1e3 * ratio * self.seconds),
            speedup=ratio and rounded(self._speedup / ratio),
        )


def rounded(value: float) -> float:
    return float(f"{value:.4g}")
