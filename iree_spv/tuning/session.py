"""One run of the tuner: profile the program, search in rounds, and confirm the winners."""

from __future__ import annotations

import contextlib
import math
import os
import statistics
import time
import warnings
from collections import Counter, defaultdict
from collections.abc import Callable, Mapping, Sequence
from dataclasses import replace
from functools import partial
from typing import Any

from iree_spv import api, frontend
from iree_spv.api import arguments, pytorch
from iree_spv.api.program import DeviceChoice
from iree_spv.choose.entries import Entry
from iree_spv.choose.tuned import Tuned, user_files
from iree_spv.errors import CompileWarning, DeviceError, InputError
from iree_spv.frontend.pixels import Image
from iree_spv.ir.graph import Graph
from iree_spv.ir.model import Model
from iree_spv.runtime import open_device
from iree_spv.runtime.pipelines import COMPILE_THREADS
from iree_spv.schedule.verify import MAX_UNROLLED
from iree_spv.tuning import variants
from iree_spv.tuning.allocation import allocate, expected_gains
from iree_spv.tuning.bench import Bench, Fault
from iree_spv.tuning.budget import Budget, OutOfTime
from iree_spv.tuning.builder import Build, Builder, Form
from iree_spv.tuning.candidates import Candidates
from iree_spv.tuning.confirmation import Confirmer, Verdict
from iree_spv.tuning.results import DispatchResult, TuningResult
from iree_spv.tuning.search import Context, Search
from iree_spv.tuning.similar_layers import family
from iree_spv.tuning.store import EntryStore
from iree_spv.tuning.variants import Choice

Progress = Callable[[TuningResult], None]

_PREPARATION = 0.35  # The share of the search's time after which no more Winograd races are set up.
ROUND = 2 * COMPILE_THREADS  # Candidates that are loaded together.
CONFIRMING = 0.08  # The share of the time that confirmations may take before the last one.
_TRIAL_EFFORT = 0.7  # Of a usual candidate.


class Interrupted(KeyboardInterrupt):
    """Ctrl-C. What was confirmed is in the output file, and in `result`."""

    def __init__(self, result: TuningResult) -> None:
        self.result = result


def tune(
    source: frontend.Source | pytorch.Source,
    *,
    output: str | os.PathLike[str],
    budget: float = 60.0,
    function: str | None = None,
    device: DeviceChoice = None,
    configs: Any = None,
    winograd: str | Callable[[Any], Any] = "annotated",
    max_error: float | None = None,
    precision: str = "f32",
    keep_f32: str | Sequence[str] = (),
    shapes: arguments.Shapes | None = None,
    constants: Mapping[str, Any] | None = None,
    images: Mapping[str, Image] | None = None,
    first: str | Sequence[str] = (),
    last: str | Sequence[str] = (),
    parameters: frontend.Files = (),
    tuned: bool = True,
    patch: Sequence[int] | int | None = None,
    example_inputs: Any = None,
    from_default: bool = False,
    max_unrolled: int = MAX_UNROLLED,
    max_compile: float = math.inf,
    progress: Progress | None = None,
) -> TuningResult:
    """Search launch configurations for `budget` seconds, and add to the file `output` those with
    which the whole program is faster.

    max_error: with winograd="auto", the relative error that a variant may add to a convolution.
    from_default: begin the search at the default schedule, not at the one in force.
    max_unrolled: the most points that a candidate unrolls.
    max_compile: how many times as long as the kernel in force a candidate may take to compile.
    progress: is given the result so far, after each round of candidates.
    The rest are as for `compile`. Give it the same ones, and `output` among its `configs`.
    """
    if not (isinstance(budget, int | float) and 0 < budget < 1e9):
        raise InputError(f"budget must be a positive number of seconds, not {budget!r}")
    if not (max_error is None or (isinstance(max_error, int | float) and max_error >= 0)):
        raise InputError(f"max_error must be a number, 0 or more, not {max_error!r}")
    if not (isinstance(max_unrolled, int) and max_unrolled > 0):
        raise InputError(f"max_unrolled must be a positive whole number, not {max_unrolled!r}")
    if not (isinstance(max_compile, int | float) and max_compile > 0):
        raise InputError(f"max_compile must be a positive number, not {max_compile!r}")
    clock = Budget(budget)
    options = api.make_options(None, True, keep_f32, winograd=winograd, precision=precision)
    opened = open_device(device)
    if not opened.physical.timestamp_bits:
        raise DeviceError(f"{opened.name} has no timestamps to tune by; choose another device")
    with contextlib.closing(Bench(opened, clock)) as bench:
        target = opened.target
        files, start = user_files(configs), time.monotonic()
        try:
            request = (function, shapes, first, last, parameters, constants, images)
            read = partial(api.read_any, source, example_inputs, patch, *request)
            # An export changes the module while it lasts, so it is awaited.
            model, *_ = read() if pytorch.is_source(source) else clock.compile(read)
            graph = clock.compile(lambda: _specialized(model, patch))
        except OutOfTime:
            path = str(EntryStore(output).path)
            warnings.warn(_too_short("read the model"), CompileWarning, stacklevel=2)
            return TuningResult(function or "", target.device, path, clock.elapsed)
        read_seconds, store = time.monotonic() - start, EntryStore(output)
        entries = Tuned([*files, store.found], target)
        entries.shipped = entries.shipped if tuned else ()
        builder = Builder(graph, options, entries, clock)
        limits = (from_default, max_unrolled, max_compile)
        session = _Session(Context(builder, bench, store, clock, *limits), progress)
        try:
            session.run(read_seconds, max_error)
        except KeyboardInterrupt:
            raise Interrupted(session.result()) from None
        except Fault as fault:
            raise DeviceError(f"the program {fault.verdict} on {opened.name}: {fault}") from None
        finally:
            clock.deadline = 0.0  # A stage that is still running stops at its next check.
    session.report_faults()
    return session.result()


def _specialized(model: Model, patch: Sequence[int] | int | None) -> Graph:
    """At the typical size, for which a range's entries are looked up."""
    if patch is None:
        return api.graph_of(model).at()
    patched = api.for_patch(model, patch)
    return patched.specialize(arguments.fixed_shapes(patched.parameters), {})[0].at()


def _too_short(task: str) -> str:
    return f"nothing was tuned, since the budget was too short to {task}; give it more"


class _Session:
    def __init__(self, context: Context, progress: Progress | None) -> None:
        self.context, self.progress = context, progress
        self.searches: dict[str, Search] = {}
        self.choices: list[Choice] = []
        self.launches: Counter[str] = Counter()  # Of each signature, before tuning.
        self.confirmer: Confirmer | None = None
        self.verdict: Verdict | None = None  # On the entries that are installed.
        self.history: list[tuple[float, float]] = []  # Seconds of tuning, and the ratio by then.
        self.notes: list[str] = []
        self.shortfall = ""  # What the budget was too short for, if nothing could be tried.
        self._forced = 0
        self._examined: list[object] = []  # The winners at the last confirmation.
        self._confirming_seconds = 0.0
        self._families: defaultdict[object, list[Candidates]] = defaultdict(list)
        self._past: defaultdict[tuple[str, ...], list[Entry]] = defaultdict(list)

    def run(self, read_seconds: float, max_error: float | None) -> None:
        context, budget = self.context, self.context.budget
        self.shortfall = "plan the program"
        with contextlib.suppress(OutOfTime):
            for entry, _ in budget.compile(lambda: list(context.store.history())):
                self._past[entry.key].append(entry)
            choices = budget.compile(lambda: variants.find_choices(context, self.searches))
            if max_error is not None:
                self._enforce(choices, max_error)
            self.launches = self._enrol(context.builder.form())
            before = context.builder.build()
            self.shortfall = "load and run the whole program"
            confirmer = self._profile(before, read_seconds)
            needed = budget.elapsed + confirmer.needs(False, False)
            self.shortfall = f"try a candidate, after the {needed:.1f} s that the program takes"
            self._hold_back(confirmer)
            self._prepare(choices, max_error)
            self._search(confirmer)
        if self.confirmer:
            self._conclude(self.confirmer)

    def _enforce(self, choices: Sequence[Choice], max_error: float) -> None:
        """A limit that the user gave binds the variants in force too, whatever that costs."""
        builder = self.context.builder
        for choice in choices:
            if entry := choice.enforce(max_error):
                self.context.store.replace(entry)
                builder.tuned = builder.with_entries([entry])
                self._forced += 1
                self.notes.append(
                    f"{choice.name} exceeded max_error, so it changed variant before any timing"
                )

    def _enrol(self, form: Form) -> Counter[str]:
        """How often the form has each signature. Each new one gets its search."""
        context, target = self.context, self.context.builder.target
        with api.COMPILER_LOCK:
            context.builder.tuned.expect(form.pieces)
            for piece in form.pieces:
                context.budget.check()
                if (search := self.searches.get(piece.signature)) is None:
                    past = self._past[piece.signature, target.name, target.device]
                    self.searches[piece.signature] = search = Search(piece, context, past)
                    search.candidates.similar_layers = self._families[family(piece)]
                    self._families[family(piece)].append(search.candidates)
                search.codes.setdefault(piece.code, piece)
        return form.counts

    def _profile(self, before: Build, read_seconds: float) -> Confirmer:
        self.confirmer = confirmer = Confirmer(self.context, before, read_seconds)
        for piece, (launch, *_) in zip(before.form.pieces, before.launches, strict=True):
            search = self.searches[piece.signature]
            search.seconds = confirmer.profile[piece.signature]
            search.note_in_force(launch.schedule, launch.source)
        return confirmer

    def _prepare(self, choices: Sequence[Choice], max_error: float | None) -> None:
        budget, builder = self.context.budget, self.context.builder
        end = time.monotonic() + _PREPARATION * budget.left
        for choice in choices:
            if time.monotonic() + variants.RIVALS * builder.form().seconds < end:
                choice.prepare(lambda entries: self._enrol(builder.form(entries)), max_error)
                self.choices.append(choice)
        if len(choices) > len(self.choices):
            left_out = len(choices) - len(self.choices)
            self.notes.append(f"{left_out} shapes of convolution had no time for a Winograd race")

    def _search(self, confirmer: Confirmer) -> None:
        budget = self.context.budget
        while found := expected_gains(self.searches, self._launches("current"), self.choices):
            self._round(found)
            for choice in self.choices:
                choice.settle()
            needs = confirmer.needs(self._has_variants, True)
            is_due = self._confirming_seconds + needs < CONFIRMING * budget.elapsed
            if is_due and self._winners != self._examined and budget.left > 2 * needs:
                start = time.monotonic()
                self._confirm(confirmer, start + needs, is_last=False)
                self._confirming_seconds += time.monotonic() - start
            self._hold_back(confirmer)
            if self.progress:
                self.progress(self.result())

    def _round(self, found: dict[Search, float]) -> None:
        """A dispatch that has no time yet is only timed: it may belong to a hopeless variant."""
        trial_seconds = _TRIAL_EFFORT * statistics.median(self.context.slowness)
        with api.COMPILER_LOCK:
            counts = allocate(found, ROUND, trial_seconds)
        loading = {it: it.enter(count if it.seconds else 0) for it, count in counts.items()}
        right = {search: search.check(own) for search, own in loading.items() if not search.note}
        for search, own in right.items():
            if not search.note:
                search.race(own)

    def _hold_back(self, confirmer: Confirmer) -> None:
        """End the search in time for the last confirmation."""
        budget = self.context.budget
        budget.deadline = budget.end - confirmer.needs(self._has_variants, bool(self._winners))

    def _conclude(self, confirmer: Confirmer) -> None:
        budget = self.context.budget
        budget.deadline = budget.cutoff
        is_idle = all(it.is_over for it in self.searches.values())
        if is_idle or any(it.trials for it in self.searches.values()):
            self.shortfall = ""
        try:
            ample = time.monotonic() + 2 * confirmer.needs(self._has_variants, True)
            self._confirm(confirmer, min(ample, (budget.end + budget.cutoff) / 2), is_last=True)
        except OutOfTime:
            if self._winners != self._examined:
                self.notes.append(
                    "the budget ended before the latest winners were confirmed in the whole "
                    "program; a second run tries them first"
                )

    def _confirm(self, confirmer: Confirmer, until: float, is_last: bool) -> None:
        """Entries that fail the last confirmation are taken out, whatever earlier ones found."""
        verdict = confirmer.confirm([*self.choices, *self.searches.values()], until)
        self._examined = self._winners
        is_passed = verdict is not None and verdict.timing.is_clear
        if not (is_passed or is_last):
            return
        if verdict and not is_passed:
            low, high = (1 / bound for bound in reversed(verdict.timing.bounds))
            self.notes.append(
                f"with {len(verdict.entries)} faster kernels the whole program ran "
                f"{1 / verdict.timing.ratio:.2f}x as fast ({low:.2f}x to {high:.2f}x), which is no "
                "clear gain; a second run tries them again"
            )
        self.verdict = verdict if is_passed else None
        entries = self.verdict.entries if self.verdict else []
        self.context.store.install(entries)
        signatures = {entry.signature for entry in entries}
        for signature, search in self.searches.items():
            search.installed = search.winner if signature in signatures else None
        for choice in self.choices:
            choice.installed = choice.current if choice.signature in signatures else choice.first
        if self.verdict or self.history:
            ratio = self.verdict.timing.ratio if self.verdict else 1.0
            self.history.append((self.context.budget.elapsed, ratio))

    @property
    def _winners(self) -> list[object]:
        now = self._launches("current")
        schedules = [(key, it.winner.schedule) for key in now if (it := self.searches[key]).winner]
        return [*schedules, *((c.signature, c.current) for c in self.choices if c.entry())]

    @property
    def _has_variants(self) -> bool:
        return any(choice.entry() for choice in self.choices)

    def _launches(self, which: str) -> Counter[str]:
        """With each convolution's "current" or "installed" variant."""
        launches = self.launches.copy()
        for choice in self.choices:
            launches.subtract(choice.launches[choice.first])
            launches.update(choice.launches[getattr(choice, which)])
        return +launches

    def report_faults(self) -> None:
        """A wrong value is a fault of the compiler or the driver, of which the user must hear."""
        if self.shortfall:
            warnings.warn(_too_short(self.shortfall), CompileWarning, stacklevel=3)
        for search in self.searches.values():
            wrong = [trial for trial in search.trials if trial.verdict == "wrong"]
            if search.note or wrong:
                fault = search.note or (
                    f"{len(wrong)} candidates gave wrong values and were discarded, such as "
                    f"{wrong[0].schedule}: {wrong[0].detail}"
                )
                warnings.warn(f"{search.dispatch.title}: {fault}", CompileWarning, stacklevel=3)

    def result(self) -> TuningResult:
        context, confirmer, verdict = self.context, self.confirmer, self.verdict
        result = TuningResult(
            context.builder.graph.name,
            context.builder.target.device,
            str(context.store.path),
            context.budget.elapsed,
            installed=self._forced + len(verdict.entries if verdict else ()),
            notes=tuple(self.notes),
        )
        before = verdict.timing.seconds if verdict else confirmer.seconds if confirmer else 0.0
        # The machine's speed drifts, so the dispatches' times are scaled to add up to `before`.
        total = sum((self.searches[key].seconds or 0) * n for key, n in self.launches.items())
        scale, now = before / (total or 1), self._launches("installed")
        result = replace(
            result,
            dispatches=tuple(self._dispatch(it, now, scale) for it in self.searches.values()),
            convolutions=tuple(choice.result(scale) for choice in self.choices),
            history=tuple((at, ratio * before) for at, ratio in self.history),
            before=before,
            after=before,
            first_result=(confirmer.first_result,) * 2 if confirmer else (0.0, 0.0),
        )
        if not verdict:
            return result
        return replace(
            result,
            after=before * verdict.timing.ratio,
            spread=(1 / verdict.timing.bounds[1], 1 / verdict.timing.bounds[0]),
            turns=verdict.timing.turns,
            first_result=(result.first_result[0], verdict.first_result),
        )

    def _dispatch(self, search: Search, now: Counter[str], scale: float) -> DispatchResult:
        dispatch, win = search.dispatch, search.installed
        before = search.seconds and search.seconds * scale
        schedule = str(win.schedule) if win else search.schedule
        trials = [
            replace(it, verdict="installed") if win and it.schedule == schedule else it
            for it in search.trials
        ]
        return DispatchResult(
            name=next(iter(dispatch.layers), dispatch.name),
            op=dispatch.name,
            signature=dispatch.signature,
            launches_before=self.launches[dispatch.signature],
            launches_after=now[dispatch.signature],
            before=before,
            after=before and before * (win.ratio if win else 1),
            best=before and before * search.candidates.best,
            source=search.source,
            schedule=schedule,
            trials=tuple(trials),
            note=search.note,
        )
