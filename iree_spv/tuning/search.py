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
from collections.abc import Callable
from concurrent.futures import wait
from dataclasses import dataclass, replace
from functools import partial

import numpy as np

from iree_spv.config import rules
from iree_spv.config.default import default_schedule
from iree_spv.config.entries import Entry
from iree_spv.config.planner import Planner
from iree_spv.config.tuned import Tuned
from iree_spv.errors import ConfigError, LimitError, ToolError
from iree_spv.flow.dispatch import Dispatch
from iree_spv.schedule.model import Schedule
from iree_spv.schedule.verify import verify
from iree_spv.target import Target
from iree_spv.tuning.bench import Bench, Fault, Subject
from iree_spv.tuning.duel import MARGIN, duel
from iree_spv.tuning.moves import neighbours
from iree_spv.tuning.ranking import Prospect, choose
from iree_spv.tuning.results import Trial
from iree_spv.tuning.specimen import Specimen, mismatch
from iree_spv.tuning.store import Store

PATIENCE = 8.0  # A candidate has hung once it takes this many times what it should, plus a second.
_BASELINE_PATIENCE = 300.0
_FAMILY = 400  # Of the rules' candidates, the best by the cost model.
_PARENTS = 3  # The fastest so far, whose neighbours become candidates.
_FAILED = 3.0  # The ranking takes a failure for this many times the champion's time.


@dataclass(frozen=True)
class Context:
    """What the searches of one run share."""

    target: Target
    tuned: Tuned
    bench: Bench
    store: Store
    from_default: bool
    began: float
    end: float  # No candidate begins that is expected to last beyond this.


class Search:
    def __init__(self, dispatch: Dispatch, context: Context, past: list[Entry]) -> None:
        """`past` has the candidates of earlier runs; those without a speedup failed."""
        self.dispatch, self.context, self.past = dispatch, context, past
        self.trials: list[Trial] = []
        self.timings: list[float] = []  # Of the baseline.
        self.ratio = 1.0  # The installed schedule's time over the baseline's.
        self.spent = 0.0
        self.is_over = False
        self.note = self.source = self.schedule = ""
        self._ratios: dict[Schedule, float | None] = {}  # Everything tried; None if it failed.
        self._prospects: dict[Schedule, Prospect | None] = {}  # None if illegal or hopeless.
        self._parents: set[Schedule] = set()
        self._kernels: set[int] = set()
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
            steps = list(context.tuned.planner(context.target).steps(specimen.dispatch))
            bundle = specimen.bundle(steps, context.target)
            self._baseline = plain = Subject(bundle, specimen.inputs, _BASELINE_PATIENCE)
            loads = [bench.load(self._baseline)]
            if steps[0].schedule != default and (built := self._build(default, _BASELINE_PATIENCE)):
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
        self._champion_ratio = 1.0
        self.timings += [bench.time(self._baseline) for _ in range(3)]
        files = context.tuned.files if self.source == "configs" else context.tuned.shipped
        entries = context.tuned.matches(dispatch.signature, files)
        self._speedup = next((entry.speedup or 1.0 for _, entry in entries), 1.0)
        self._seed(steps[0].schedule, default, plain)

    def _seed(self, baseline: Schedule, default: Schedule, plain: Subject) -> None:
        dispatch, target, bench = self.dispatch, self.context.target, self.context.bench
        for entry in self.past:
            with contextlib.suppress(ConfigError):
                ratio = self._speedup / entry.speedup if entry.speedup else None
                self._ratios[entry.schedule_for(dispatch)] = ratio
        # A past winner that is not in force, as its entry was deleted, gets another chance.
        self._first = [s for s in self._fastest()[:1] if (self._ratios[s] or 1) < MARGIN]
        if self.context.from_default and plain is not self._baseline:
            outcome = duel(partial(bench.time, plain), partial(bench.time, self._baseline))
            self._champion, self._champion_ratio = plain, outcome.ratio
            self._ratios[default] = outcome.ratio
        else:
            self._ratios[baseline] = 1.0
            self._first = [s for s in self._first if s != baseline]
            self._consider(list(rules.rule_schedules(dispatch, target)))
            if plain is not self._baseline:
                bench.drop(plain)
        self._consider([*self._ratios, *rules.candidates(dispatch, target)[:_FAMILY]])

    def _fastest(self) -> list[Schedule]:
        return sorted((s for s, r in self._ratios.items() if r), key=lambda s: self._ratios[s] or 0)

    def _consider(self, schedules: list[Schedule]) -> None:
        for schedule in schedules:
            if schedule not in self._prospects:
                self._prospects[schedule] = None
                with contextlib.suppress(ConfigError):
                    verify(self.dispatch, schedule, self.context.target)
                    prospect = Prospect.of(self.dispatch, schedule, self.context.target)
                    self._prospects[schedule] = prospect if prospect.estimate < math.inf else None

    def _propose(self, count: int) -> list[Schedule]:
        for parent in self._fastest()[:_PARENTS]:
            if parent not in self._parents:
                self._parents.add(parent)
                self._consider(neighbours(self.dispatch, parent, self.context.target))
        measured = [
            (prospect, ratio or _FAILED * self._champion_ratio)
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
        first, self._first = [s for s in self._first if self._prospects.get(s)], []
        return (first + schedules)[:count]

    def _build(self, schedule: Schedule, patience: float) -> Subject | None:
        """None if the schedule proves illegal as it is lowered."""
        target, specimen = self.context.target, self._specimen
        try:
            steps = Planner(target).apply(specimen.dispatch, schedule, "configs")
            return Subject(specimen.bundle(steps, target), specimen.inputs, patience)
        except (ConfigError, LimitError):
            return None

    def _round(self, count: int) -> None:
        bench, started = self.context.bench, []
        schedules = self._propose(count)
        self.is_over = not schedules
        for schedule in schedules:
            if time.monotonic() > self.context.end:
                break
            effort = Prospect.of(self.dispatch, schedule, self.context.target).effort
            running = 4 * self._champion_ratio * (self.before or 0)
            expected = effort * statistics.median(self._slowness) + running
            try:
                subject = self._build(schedule, PATIENCE * (expected + 1))
            except ToolError as error:
                self._record(schedule, "refused", None, str(error))
                continue
            launches = subject.bundle.dispatches if subject else ()
            kernels = hash(tuple((launch.spirv, launch.workgroup_count) for launch in launches))
            if subject is None or kernels in self._kernels:
                self._prospects[schedule] = None
                continue
            self._kernels.add(kernels)
            started.append((schedule, subject, effort, bench.load(subject)))
        wait([load for *_, load in started])
        for schedule, subject, effort, load in started:
            held = [subject, self._champion, self._installed]
            try:
                results, seconds = load.result()
                self._slowness.append(seconds / effort)
                if found := mismatch(results, self._expected):
                    raise Fault("wrong", found)
                self._race(schedule, subject)
            except Fault as fault:
                self._record(schedule, fault.verdict, None, str(fault))
            for loser in set(held) - {self._champion, self._installed, self._baseline}:
                bench.drop(loser)

    def _race(self, schedule: Schedule, subject: Subject) -> None:
        timer: Callable[[Subject], Callable[[], float]] = partial(partial, self.context.bench.time)
        outcome = duel(timer(subject), timer(self._champion))
        if not outcome.is_clear:
            self._record(schedule, "timed", outcome.ratio * self._champion_ratio)
            return
        outcome = duel(timer(subject), timer(self._baseline))
        self.timings.append(outcome.seconds)
        self._champion, self._champion_ratio = subject, outcome.ratio
        if outcome.is_clear:
            self.context.store.install(self._entry(schedule, outcome.ratio))
            self._installed, self.ratio, self.schedule = subject, outcome.ratio, str(schedule)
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
