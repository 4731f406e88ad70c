"""The search for one dispatch's schedule.

The baseline is what the user would get without this run. The champion is the fastest so far. A
candidate with the right values duels the champion; if it wins, it duels the baseline on fresh
measurements, and only a second clear win installs it.
"""

from __future__ import annotations

import contextlib
import math
import statistics
import time
from collections.abc import Callable, Iterator
from concurrent.futures import Future, wait
from dataclasses import dataclass, replace
from functools import partial

import numpy as np

from iree_spv.choose import rules
from iree_spv.choose.default import default_schedule
from iree_spv.choose.entries import Entry
from iree_spv.choose.tuned import Tuned
from iree_spv.errors import ConfigError, LimitError, ToolError
from iree_spv.flow.dispatch import Dispatch
from iree_spv.planner import Planner
from iree_spv.schedule.model import Schedule
from iree_spv.schedule.nest import UNROLLED
from iree_spv.schedule.verify import verify
from iree_spv.target import Target
from iree_spv.tuning.bench import Bench, Fault, Loaded, Subject
from iree_spv.tuning.duel import duel
from iree_spv.tuning.moves import neighbours
from iree_spv.tuning.ranking import Prospect, choose
from iree_spv.tuning.results import Trial
from iree_spv.tuning.specimen import Specimen, mismatch
from iree_spv.tuning.store import EntryStore

PATIENCE = 8.0  # A candidate has hung once it takes this many times what it should, plus a second.
_BASELINE_PATIENCE = 300.0
_FAMILY = 400  # Of the rules' candidates, the best by the cost model.
_PARENTS = 3  # The fastest so far, whose neighbours become candidates.
_REMATCH = 0.92  # Of the champion's time; one that measured below it duels again.
_FAILED = 3.0  # The ranking takes a failure for this many times the champion's time.


@dataclass(frozen=True)
class Context:
    """What the searches of one run share."""

    target: Target
    tuned: Tuned
    bench: Bench
    store: EntryStore
    from_default: bool
    max_unrolled: int
    began: float
    end: float  # No candidate begins that is expected to last beyond this.


class Search:
    def __init__(self, dispatch: Dispatch, context: Context, past: list[Entry]) -> None:
        """`past` has the candidates of earlier runs; those without a speedup failed."""
        self.dispatch, self.context, self.past = dispatch, context, past
        self.trials: list[Trial] = []
        self.timings: list[float] = []  # Of the baseline.
        self.ratio = 1.0  # The installed schedule's time over the baseline's.
        self.best = 1.0  # The champion's.
        self.spent = float(len(past))  # Seconds; about one for each candidate of earlier runs.
        self.is_over = False
        self.note = self.source = self.schedule = ""
        self._ratios: dict[Schedule, float | None] = {}  # Everything tried; None if it failed.
        self._prospects: dict[Schedule, Prospect | None] = {}  # None if illegal or hopeless.
        self._parents: set[Schedule] = set()
        self._settled: set[Schedule] = set()  # Champions, and those that had a rematch.
        self._kernels: dict[int, Schedule] = {}
        self._slowness = [1.0]  # Seconds taken to compile, over those expected.

    @property
    def before(self) -> float | None:
        return statistics.median(self.timings) if self.timings else None

    def advance(self, count: int) -> None:
        """Measure the baseline if that is still to do, or else up to `count` candidates."""
        start = time.monotonic()
        try:
            self._round(count) if self.timings else self._open()
        except Fault as fault:
            self.is_over, self.note = True, f"the schedule in force {fault.verdict}: {fault}"
        finally:
            self.spent += time.monotonic() - start

    def time_installed(self) -> float:
        return self.context.bench.time(self._installed)

    def _open(self) -> None:
        dispatch, context, bench = self.dispatch, self.context, self.context.bench
        default = default_schedule(dispatch, context.target)
        for positive in (False, True):  # Roots and logarithms of negative values check nothing.
            self._specimen = specimen = Specimen.of(dispatch, positive)
            steps = list(Planner(context.target, context.tuned).launches(specimen.dispatch))
            bundle = specimen.bundle("baseline", steps, context.target)
            self._baseline = plain = Subject(bundle, specimen.inputs, _BASELINE_PATIENCE)
            loads = [bench.load(self._baseline)]
            is_other = steps[0].schedule != default
            if is_other and (built := self._build("default", default, _BASELINE_PATIENCE)):
                loads.append(bench.load(plain := built))
            wait(loads)
            results, self._expected = loads[0].result()[0], loads[-1].result()[0]
            if positive or not any(np.isnan(array).any() for array in self._expected):
                break
            bench.drop(self._baseline)
            bench.drop(plain)
        if found := mismatch(results, self._expected):
            raise Fault("disagrees with the default one", found)
        self.source, self.schedule = steps[0].source, str(steps[0].schedule)
        self._installed = self._champion = self._baseline
        self.timings += [bench.time(self._baseline) for _ in range(3)]
        files = {"configs": context.tuned.files, "shipped": context.tuned.shipped}
        entries = context.tuned.matches(dispatch.signature, files.get(self.source, ()))
        self._speedup = next((entry.speedup or 1.0 for _, entry in entries), 1.0)
        for entry in self.past:
            with contextlib.suppress(ConfigError):
                ratio = self._speedup / entry.speedup if entry.speedup else None
                self._ratios[entry.schedule_for(dispatch)] = ratio
        start = steps[0].schedule
        if plain is not self._baseline and context.from_default:
            start, self._champion = default, plain
            self.best = duel(self._timer(plain), self._timer(self._baseline)).ratio
        elif plain is not self._baseline:
            bench.drop(plain)
        self._ratios[start] = self.best
        self._settled.add(start)

    def _timer(self, subject: Subject) -> Callable[[], float]:
        return partial(self.context.bench.time, subject)

    def _fastest(self) -> list[Schedule]:
        return sorted((s for s, r in self._ratios.items() if r), key=lambda s: self._ratios[s] or 0)

    def _consider(self, schedules: list[Schedule]) -> None:
        for schedule in schedules:
            if schedule not in self._prospects:
                self._prospects[schedule] = None
                if schedule.size(*UNROLLED) > self.context.max_unrolled:
                    continue
                with contextlib.suppress(ConfigError):
                    verify(self.dispatch, schedule, self.context.target)
                    prospect = Prospect.of(self.dispatch, schedule, self.context.target)
                    self._prospects[schedule] = prospect if prospect.estimate < math.inf else None

    def _propose(self, count: int) -> list[Schedule]:
        if not self._prospects:
            family = rules.candidates(self.dispatch, self.context.target)
            self._consider([*self._ratios, *family[:_FAMILY]])
        for parent in self._fastest()[:_PARENTS]:
            if parent not in self._parents:
                self._parents.add(parent)
                self._consider(neighbours(self.dispatch, parent, self.context.target))
        measured = [
            (prospect, ratio or _FAILED * self.best)
            for schedule, ratio in self._ratios.items()
            if (prospect := self._prospects.get(schedule))
        ]
        left = (self.context.end - time.monotonic()) / statistics.median(self._slowness)
        pool = {
            schedule: prospect
            for schedule, prospect in self._prospects.items()
            if prospect and schedule not in self._ratios and prospect.effort * count / 2 < left
        }
        schedules = sorted(pool, key=lambda schedule: pool[schedule].estimate)
        if measured and pool:
            chosen = choose(measured, [pool[schedule] for schedule in schedules], count)
            schedules = [schedules[number] for number in chosen]
        # One that looks faster than the champion lost by noise, or its entry has been deleted.
        leaders = [s for s in self._fastest() if (self._ratios[s] or 1) < _REMATCH * self.best]
        rematch = [s for s in leaders if s not in self._settled and self._prospects.get(s)][:1]
        self._settled.update(rematch)
        return (rematch + schedules)[:count]

    def _build(self, name: str, schedule: Schedule, patience: float) -> Subject | None:
        """None if the schedule proves illegal as it is lowered."""
        target, specimen = self.context.target, self._specimen
        try:
            steps = Planner(target).apply(specimen.dispatch, schedule, "configs")
            return Subject(specimen.bundle(name, steps, target), specimen.inputs, patience)
        except (ConfigError, LimitError):
            return None

    def _round(self, count: int) -> None:
        schedules = self._propose(count)
        self.is_over = not schedules
        started = list(filter(None, map(self._start, schedules)))
        wait([load for *_, load in started])
        bench, right = self.context.bench, []
        for schedule, subject, load in started:
            with self._blaming(schedule):
                results, seconds = load.result()
                self._slowness.append(seconds / self._effort(schedule))
                if found := mismatch(results, self._expected):
                    raise Fault("wrong", found)
                right.append((bench.time(subject), schedule, subject))
        held = {self._champion, self._installed, *(subject for _, subject, _ in started)}
        # The fastest goes first, so that the others lose after a few turns.
        for _, schedule, subject in sorted(right, key=lambda found: found[0]):
            with self._blaming(schedule):
                self._race(schedule, subject)
        for loser in held - {self._champion, self._installed, self._baseline}:
            bench.drop(loser)

    def _effort(self, schedule: Schedule) -> float:
        return Prospect.of(self.dispatch, schedule, self.context.target).effort

    def _start(self, schedule: Schedule) -> tuple[Schedule, Subject, Future[Loaded]] | None:
        """Begin to load a candidate, unless it is illegal, or its kernels are another's."""
        context = self.context
        if time.monotonic() > context.end:
            return None
        expected = self._effort(schedule) * statistics.median(self._slowness)
        expected += 4 * self.best * (self.before or 0)
        # A hang must not take the whole of a short budget, or each run would meet it anew.
        most = max((context.end - context.began) / 3, 3 * (expected + 1))
        subject = None
        with self._blaming(schedule):
            subject = self._build("candidate", schedule, min(PATIENCE * (expected + 1), most))
        launches = subject.bundle.dispatches if subject else ()
        kernels = hash(tuple((launch.spirv, launch.workgroup_count) for launch in launches))
        if subject is None or self._kernels.setdefault(kernels, schedule) != schedule:
            self._prospects[schedule] = None
            return None
        return schedule, subject, context.bench.load(subject)

    @contextlib.contextmanager
    def _blaming(self, schedule: Schedule) -> Iterator[None]:
        try:
            yield
        except Fault as fault:
            self._record(schedule, fault.verdict, None, str(fault))
        except ToolError as error:
            self._record(schedule, "refused", None, str(error))

    def _race(self, schedule: Schedule, subject: Subject) -> None:
        outcome = duel(self._timer(subject), self._timer(self._champion))
        if not outcome.is_clear:
            self._record(schedule, "timed", outcome.ratio * self.best)
            return
        outcome = duel(self._timer(subject), self._timer(self._baseline))
        self.timings.append(outcome.seconds)
        self._champion, self.best = subject, outcome.ratio
        if outcome.is_clear:
            self.context.store.install(self._entry(schedule, outcome.ratio))
            self._installed, self.ratio, self.schedule = subject, outcome.ratio, str(schedule)
        self._settled.add(schedule)
        self._record(schedule, "installed" if outcome.is_clear else "timed", outcome.ratio)

    def _record(
        self, schedule: Schedule, verdict: str, ratio: float | None, detail: str = ""
    ) -> None:
        self._ratios[schedule] = ratio
        at = time.monotonic() - self.context.began
        self.trials.append(Trial(str(schedule), verdict, at, ratio, detail))
        self.context.store.record(replace(self._entry(schedule, ratio), op="", layers=()), verdict)

    def _entry(self, schedule: Schedule, ratio: float | None) -> Entry:
        dispatch = self.dispatch
        return Entry(
            dispatch.signature,
            self.context.target.name,
            self.context.target.device,
            op=dispatch.ops[0].name if dispatch.ops else "copy",
            layers=dispatch.layers,
            loops=tuple(dispatch.extents.items()),
            schedule=schedule,
            milliseconds=ratio and rounded(1e3 * ratio * (self.before or 0)),
            speedup=ratio and rounded(self._speedup / ratio),
        )


def rounded(value: float) -> float:
    return float(f"{value:.4g}")
