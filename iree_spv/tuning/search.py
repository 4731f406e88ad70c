"""The search for the schedule of one signature's dispatches.

The baseline is what the user would get without this run. The champion is the fastest so far. A
candidate with the right values takes a few turns with the champion; if it leads, it is compared
with the baseline in new memory. A clear win makes it the winner, which `confirmation` then tests.
"""

from __future__ import annotations

import contextlib
import math
import statistics
import time
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, field, replace

from iree_spv.api import COMPILER_LOCK
from iree_spv.choose.default import default_schedule
from iree_spv.choose.entries import Entry
from iree_spv.errors import ConfigError, LimitError, ToolError
from iree_spv.flow.dispatch import Dispatch
from iree_spv.schedule.model import Schedule
from iree_spv.tuning.bench import Bench, Fault, Subject
from iree_spv.tuning.budget import Budget
from iree_spv.tuning.builder import Builder
from iree_spv.tuning.candidates import Candidates
from iree_spv.tuning.comparison import MARGIN, compare
from iree_spv.tuning.results import Trial
from iree_spv.tuning.store import EntryStore
from iree_spv.tuning.test_case import KernelTest

PATIENCE = 8.0  # A candidate has hung once it takes this many times what it should, plus a second.
_BASELINE_PATIENCE = 300.0
_SCREENING_TURNS = 7
_IN_PLACE_MARGIN = 0.98  # In the whole program, a winner must take less of the baseline's time.
_EFFORT_ERROR = 1.3  # How far a candidate's predicted effort may exceed `max_compile`.
_OVERHEAD = 0.02  # Seconds of a load that are no kernel's.


@dataclass(frozen=True)
class Context:
    """What the searches of one run share."""

    builder: Builder
    bench: Bench
    store: EntryStore
    budget: Budget
    from_default: bool
    max_unrolled: int
    max_compile: float
    slowness: list[float] = field(default_factory=lambda: [1.0])  # Seconds taken, over efforts.


@dataclass
class Win:
    schedule: Schedule
    ratio: float  # Its time over the baseline's: alone at first, then in the whole program.
    subjects: list[Subject]  # One for each code. They keep their shaders and pipelines alive.


@dataclass(frozen=True)
class LoadingCandidate:
    schedule: Schedule
    subject: Subject
    build_seconds: float


@dataclass(frozen=True)
class _Baseline:
    test_case: KernelTest
    subject: Subject
    schedule: Schedule
    source: str


class Search:
    def __init__(self, dispatch: Dispatch, context: Context, past: list[Entry]) -> None:
        """`past` has the candidates of earlier runs; those without a speedup failed."""
        self.dispatch, self.context = dispatch, context
        self.candidates = Candidates(dispatch, context.builder.target, context.max_unrolled)
        # A signature leaves out what a schedule's speed does not hang on, such as a padding's size.
        self.codes: dict[object, Dispatch] = {}
        self.trials: list[Trial] = []
        self.seconds: float | None = None  # Of the baseline.
        self.winner: Win | None = None
        self.installed: Win | None = None
        self.spent = float(len(past))  # Seconds; about one for each candidate of earlier runs.
        self.is_over = False
        self.note = self.source = self.schedule = ""
        self._past = past
        self._speedup = 1.0  # Of the entry in force.
        self._baseline: _Baseline | None = None
        self._default: Subject | None = None  # Until the baseline has been checked against it.
        self._champion: Subject | None = None
        self._kernels: dict[int, Schedule] = {}

    @property
    def ratio(self) -> float:
        return self.winner.ratio if self.winner else 1.0

    @property
    def is_open(self) -> bool:
        return self._champion is not None

    def note_in_force(self, schedule: Schedule, source: str) -> None:
        if self.source:
            return
        self.source, self.schedule, tuned = source, str(schedule), self.context.builder.tuned
        files = {"configs": tuned.files, "shipped": tuned.shipped}.get(source, ())
        entries = tuned.matches(self.dispatch.signature, files)
        self._speedup = next((entry.speedup or 1.0 for _, entry in entries), 1.0)
        ratios = self.candidates.ratios
        for entry in self._past:
            with contextlib.suppress(ConfigError):
                ratio = self._speedup / entry.speedup if entry.speedup else None
                ratios[entry.schedule_for(self.dispatch)] = ratio
        if not self.context.from_default:
            ratios[schedule] = 1.0
            self.candidates.winner = schedule if files else None
        self.candidates.settled.add(schedule)

    def time_winner(self) -> float:
        return self.context.bench.time(self.winner.subjects[0] if self.winner else self._base)

    def enter(self, count: int) -> list[LoadingCandidate]:
        """Begin to load up to `count` candidates, and whatever checking them needs."""
        loading: list[LoadingCandidate] = []
        with self._working():
            if not self.is_open:
                self._open()
            while len(loading) < count and not self.is_over:
                self.context.budget.check()
                with COMPILER_LOCK:
                    schedules = self.candidates.propose(count - len(loading), self._most_effort())
                self.is_over = not schedules
                loading += filter(None, map(self._enter, schedules))
        return loading

    def check(self, loading: Sequence[LoadingCandidate]) -> list[LoadingCandidate]:
        """Wait for the loads, and give those whose values are right."""
        right = []
        with self._working():
            if self._default and (found := self._mismatch(self._base, self._default)):
                raise Fault("disagrees with the default one", found)
            for candidate in loading:
                with self._blaming(candidate.schedule):
                    self._check(candidate)
                    right.append(candidate)
        return right

    def race(self, loading: Sequence[LoadingCandidate]) -> None:
        """No load may be under way. The fastest goes first, so that the others soon lose."""
        with self._working():
            bench, times = self.context.bench, {}
            if self.seconds is None:
                self.seconds = statistics.median(bench.time(self._base) for _ in range(3))
            if self._default and self._default is self._champion:
                outcome = compare(bench.timer(self._default), bench.timer(self._base))
                self.candidates.best = outcome.ratio
                self.candidates.ratios[self._default_schedule] = outcome.ratio
            self._default = None
            for candidate in loading:
                with self._blaming(candidate.schedule):
                    times[candidate] = bench.time(candidate.subject) if loading[1:] else 0.0
            for candidate in sorted(times, key=times.__getitem__):
                with self._blaming(candidate.schedule):
                    self._race(candidate.schedule, candidate.subject)

    def entry(self) -> Entry | None:
        return self._entry(self.winner.schedule, self.winner.ratio) if self.winner else None

    def judge(self, turns: Sequence[tuple[Mapping[str, float], Mapping[str, float]]]) -> None:
        """Hold the winner to its times in the whole program, profiled after and before."""
        key, winner = self.dispatch.signature, self.winner
        ratios = [new[key] / old[key] for new, old in turns if key in new and key in old]
        if not (winner and ratios):
            return
        winner.ratio = statistics.median(ratios)
        to_beat = self.installed.ratio if self.installed else _IN_PLACE_MARGIN
        if winner is not self.installed and winner.ratio >= to_beat:
            self._retract(winner, "faster alone, but not in the whole program")

    def _retract(self, loser: Win, reason: str) -> None:
        name, candidates = str(loser.schedule), self.candidates
        self.trials = [
            replace(it, verdict="timed", ratio=loser.ratio, detail=reason)
            if it.schedule == name
            else it
            for it in self.trials
        ]
        self._journal(loser.schedule, "timed", loser.ratio)
        self.winner = winner = self.installed
        self._champion = winner.subjects[0] if winner else self._base
        candidates.best, candidates.winner = self.ratio, winner.schedule if winner else None

    @property
    def _base(self) -> Subject:
        self._baseline = self._baseline or self._load_baseline(self.dispatch)
        return self._baseline.subject

    @property
    def _default_schedule(self) -> Schedule:
        with COMPILER_LOCK:
            return default_schedule(self.dispatch, self.context.builder.target)

    def _load_baseline(self, dispatch: Dispatch) -> _Baseline:
        builder = self.context.builder
        for is_positive in (False, True):
            test_case = KernelTest.of(dispatch, is_positive)
            launches = builder.plan(test_case.dispatch)
            subject = Subject(builder.request("baseline", test_case, launches), _BASELINE_PATIENCE)
            if is_positive or not self.context.bench.has_nan(subject):
                break
        return _Baseline(test_case, subject, launches[0].schedule, launches[0].source)

    def _open(self) -> None:
        self._champion = self._base
        assert self._baseline
        in_force, default = self._baseline.schedule, self._default_schedule
        self.note_in_force(in_force, self._baseline.source)
        self._is_repeat(self._base, in_force)
        if default != in_force:
            with contextlib.suppress(ConfigError, LimitError):
                self._default = self._build("default", self._baseline, default, _BASELINE_PATIENCE)
                self.context.bench.begin(self._default)
        if self.context.from_default:
            self._champion = self._default or self._base
            start = default if self._default else in_force
            self.candidates.ratios[start] = 1.0
            self.candidates.settled.add(start)

    def _build(self, name: str, like: _Baseline, schedule: Schedule, patience: float) -> Subject:
        builder, test_case = self.context.builder, like.test_case
        # Dispatches of one signature may name their loops differently.
        own = self._entry(schedule, None).schedule_for(test_case.dispatch)
        request = builder.request(name, test_case, builder.plan(test_case.dispatch, own))
        return Subject(request, patience)

    def _most_effort(self) -> float:
        """What surely loads before the deadline, beside another; and what `max_compile` allows."""
        context = self.context
        assert self._baseline
        most = context.budget.left / statistics.median(context.slowness) / 2
        own = self.candidates.prospect(self._baseline.schedule)
        return min(most, own.effort * context.max_compile * _EFFORT_ERROR) if own else most

    def _effort(self, schedule: Schedule) -> float:
        prospect = self.candidates.prospect(schedule)
        return prospect.effort if prospect else 1.0

    def _enter(self, schedule: Schedule) -> LoadingCandidate | None:
        """Begin to load a candidate, unless it is illegal, or its kernels are another's."""
        context, start = self.context, time.monotonic()
        assert self._baseline
        expected = self._effort(schedule) * statistics.median(context.slowness)
        expected += 4 * self.candidates.best * (self.seconds or 0)
        # A hang must not take the whole of a short budget, or each run would meet it anew.
        most = max(context.budget.seconds / 3, 3 * (expected + 1))
        patience, subject = min(PATIENCE * (expected + 1), most), None
        with self._blaming(schedule), contextlib.suppress(ConfigError, LimitError):
            subject = self._build("candidate", self._baseline, schedule, patience)
        if subject is None or self._is_repeat(subject, schedule):
            self.candidates.discard(schedule)
            return None
        spills = context.bench.load(self._base).spills
        subject.request = replace(subject.request, most_spills=spills)
        context.bench.begin(subject)
        self.candidates.ratios.setdefault(schedule, None)
        return LoadingCandidate(schedule, subject, time.monotonic() - start)

    def _is_repeat(self, subject: Subject, schedule: Schedule) -> bool:
        launches = subject.request.bundle.dispatches
        kernels = hash(tuple((launch.spirv, launch.workgroup_count) for launch in launches))
        return self._kernels.setdefault(kernels, schedule) != schedule

    def _check(self, candidate: LoadingCandidate) -> None:
        context, subject = self.context, candidate.subject
        loaded, base = context.bench.load(subject), context.bench.load(self._base)
        cost = candidate.build_seconds + loaded.cold_seconds
        context.slowness.append(cost / self._effort(candidate.schedule))
        self.spent += loaded.cold_seconds
        if loaded.spills > base.spills:
            raise Fault("spills", f"the driver counts {loaded.spills}, against {base.spills}")
        if loaded.cold_seconds > context.max_compile * base.cold_seconds + _OVERHEAD:
            seconds = f"{loaded.cold_seconds:.2f} s, against {base.cold_seconds:.2f} s"
            raise Fault("slow to compile", seconds)
        if found := self._mismatch(subject, self._base):
            raise Fault("wrong", found)

    def _mismatch(self, subject: Subject, wanted: Subject) -> str | None:
        assert self._baseline
        return self.context.bench.mismatch(subject, wanted, self._baseline.test_case.slack)

    def _check_other_codes(self, schedule: Schedule) -> list[Subject]:
        """An entry binds every dispatch of its signature, so it must be right for each."""
        subjects = []
        for other in self.codes.values():
            if other is not self.dispatch:
                baseline = self._load_baseline(other)
                try:
                    subjects.append(self._build("candidate", baseline, schedule, math.inf))
                except (ConfigError, LimitError) as error:
                    raise Fault("refused", f"for {other.title}: {error}") from None
                slack = baseline.test_case.slack
                if found := self.context.bench.mismatch(subjects[-1], baseline.subject, slack):
                    raise Fault("wrong", f"for {other.title}: {found}")
        return subjects

    def _race(self, schedule: Schedule, subject: Subject) -> None:
        bench, candidates = self.context.bench, self.candidates
        champion = self._champion or self._base
        outcome = compare(bench.timer(subject), bench.timer(champion), _SCREENING_TURNS)
        if outcome.ratio >= MARGIN:
            self._record(schedule, "timed", outcome.ratio * candidates.best)
            return
        bench.move(subject, self._base)
        outcome = compare(bench.timer(subject), bench.timer(self._base))
        is_ahead = outcome.ratio < candidates.best
        if has_won := is_ahead and outcome.is_clear:
            others = self._check_other_codes(schedule)
            self.winner = Win(schedule, outcome.ratio, [subject, *others])
            candidates.winner = schedule
            self.spent /= 2  # Where one gain was, more tend to be.
        if has_won or (is_ahead and candidates.best > 1):  # From the default, it may be behind.
            self._champion, candidates.best = subject, outcome.ratio
        candidates.settled.add(schedule)
        self._record(schedule, "won" if has_won else "timed", outcome.ratio)

    @contextlib.contextmanager
    def _working(self) -> Iterator[None]:
        """Counts this process's time. A fault that no candidate took ends the search."""
        start = time.thread_time()
        try:
            yield
        except Fault as fault:
            self.is_over, self.note = True, f"the schedule in force {fault.verdict}: {fault}"
        finally:
            self.spent += time.thread_time() - start

    @contextlib.contextmanager
    def _blaming(self, schedule: Schedule) -> Iterator[None]:
        try:
            yield
        except Fault as fault:
            self._record(schedule, fault.verdict, None, str(fault))
        except ToolError as error:
            self._record(schedule, "refused", None, str(error))

    def _record(
        self, schedule: Schedule, verdict: str, ratio: float | None, detail: str = ""
    ) -> None:
        self.trials.append(
            Trial(str(schedule), verdict, self.context.budget.elapsed, ratio, detail)
        )
        self.spent += 4 * (ratio or 0) * (self.seconds or 0)
        self._journal(schedule, verdict, ratio)

    def _journal(self, schedule: Schedule, verdict: str, ratio: float | None) -> None:
        self.candidates.ratios[schedule] = ratio
        if verdict != "slow to compile":  # Another run may allow it.
            entry = replace(self._entry(schedule, ratio), op="", layers=())
            self.context.store.record(entry, verdict)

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
            milliseconds=ratio and rounded(1e3 * ratio * (self.seconds or 0)),
            speedup=ratio and rounded(self._speedup / ratio),
        )


def rounded(value: float) -> float:
    return float(f"{value:.4g}")
