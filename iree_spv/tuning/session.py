"""One run of the tuner: profile the program, search in rounds, and confirm the winners."""

from __future__ import annotations

import contextlib
import math
import os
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
from iree_spv.runtime.pipelines import COMPILE_THREADS
from iree_spv.runtime.remote.channel import Fault
from iree_spv.schedule.verify import MAX_UNROLLED
from iree_spv.tuning.bench import Bench
from iree_spv.tuning.budget import Budget, OutOfTime
from iree_spv.tuning.builder import Builder
from iree_spv.tuning.confirmation import Confirmer, Verdict
from iree_spv.tuning.pool import Pool
from iree_spv.tuning.results import DispatchResult, TuningResult
from iree_spv.tuning.search import Context, Search, try_candidates
from iree_spv.tuning.store import EntryStore
from iree_spv.tuning.variants import Choice, Variant, find_choices

Progress = Callable[[TuningResult], None]
_PREPARATION = 0.35  # The share of the search's time after which no more Winograd races are set up.
ROUND = 2 * COMPILE_THREADS  # Candidates that a device loads together.
CONFIRMING = 0.08  # The share of the time that confirmations may take before the last one.
_GUESS = 3.0  # How much likelier a candidate is to win if it has won before.
_TOO_SHORT = "nothing was tuned, since the budget was too short to {}; give it more"
_AGAIN = "a second run tries them first"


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
    remote: str | Sequence[str] | None = None,
    cluster: str | None = None,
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

    remote, cluster: the commands of agents, or the address of a Ray cluster, to tune on.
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
    for name, limit in {"max_unrolled": max_unrolled, "max_compile": max_compile}.items():
        if not (isinstance(limit, int | float) and limit > 0):
            raise InputError(f"{name} must be a positive number, not {limit!r}")
    if max_error is not None and winograd != "auto":
        raise InputError('max_error limits only what winograd="auto" selects: give both or neither')
    clock = Budget(budget)
    options = api.make_options(None, True, keep_f32, winograd=winograd, precision=precision)
    with Pool() as pool:
        pool.open(device, remote, cluster, clock)
        target, files, start = pool.target, user_files(configs), time.monotonic()
        try:
            request = (function, shapes, first, last, parameters, constants, images)
            read = partial(api.read_any, source, example_inputs, patch, *request)
            # An export changes the module while it lasts, so it is awaited.
            model, *_ = read() if pytorch.is_source(source) else clock.compile(read)
            graph = clock.compile(lambda: _specialized(model, patch))
        except OutOfTime:
            warnings.warn(_TOO_SHORT.format("read the model"), CompileWarning, stacklevel=2)
            path = str(EntryStore(output).path)
            return TuningResult(function or "", target.device, path, clock.elapsed)
        read_seconds, store = time.monotonic() - start, EntryStore(output)
        entries = Tuned([*files, store.found], target)
        builder, limits = Builder(graph, options, entries, clock), (max_unrolled, max_compile)
        session = _Session(Context(builder, pool, store, clock, from_default, *limits), progress)
        try:
            session.run(read_seconds, max_error)
        except KeyboardInterrupt:
            raise Interrupted(session.result()) from None
        except Fault as fault:
            raise DeviceError(f"the program {fault.verdict} on {target.device}: {fault}") from None
        finally:
            clock.deadline = 0.0  # Work that is still running stops at its next check.
    for message in session.faults():
        warnings.warn(message, CompileWarning, stacklevel=2)
    return session.result()


def _specialized(model: Model, patch: Sequence[int] | int | None) -> Graph:
    """At the typical size, for which a range's entries are looked up."""
    if patch is None:
        return api.graph_of(model).at()
    patched = api.for_patch(model, patch)
    return patched.specialize(arguments.fixed_shapes(patched.parameters), {})[0].at()


def allocate(launches: Counter[Search], count: int) -> Counter[Search]:
    """The candidates of one round, so that each search's time follows that of its dispatches."""
    counts: Counter[Search] = Counter()
    stakes = {it: n * it.seconds * it.ratio for it, n in launches.items() if not it.is_over}
    with api.COMPILER_LOCK:
        delays = {it: (it.spent + 1) / (_GUESS if it.candidates.guesses() else 1) for it in stakes}
    for _ in range(count if stakes else 0):
        counts[chosen := max(stakes, key=lambda it: stakes[it] / delays[it])] += 1
        delays[chosen] = chosen.spent + counts[chosen] + 1
    return counts


class _Session:
    def __init__(self, context: Context, progress: Progress | None) -> None:
        self.context, self.progress = context, progress
        self.searches: dict[str, Search] = {}
        self.choices: list[Choice] = []
        self.launches: Counter[Search] = Counter()  # Before tuning.
        self.confirmer: Confirmer | None = None
        self.verdict: Verdict | None = None  # On the entries that are installed.
        self.history: list[tuple[float, float]] = []  # Seconds of tuning, and the ratio by then.
        self.notes = context.pool.notes
        self._task = "plan the program"  # What the budget is too short for, if it ends now.
        self._forced = 0
        self._examined: list[Entry] = []  # The winners at the last confirmation.
        self._past: defaultdict[tuple[str, ...], list[Entry]] = defaultdict(list)

    def run(self, read_seconds: float, max_error: float | None) -> None:
        context, budget = self.context, self.context.budget
        with contextlib.suppress(OutOfTime):
            for entry, _ in budget.compile(lambda: list(context.store.history())):
                self._past[entry.key].append(entry)
            choices = budget.compile(lambda: find_choices(context))
            for choice in choices if max_error is not None else ():
                if forced := choice.enforce(max_error or 0):  # Whatever that costs.
                    context.store.replace(forced)
                    context.builder.linker.tuned = context.builder.with_entries([forced])
                    self._forced += 1
                    self.notes.append(f"{choice.name} exceeded max_error, so it changed variant")
            start = time.monotonic()
            self.launches, (program, launches) = self._enrol([]), context.builder.build()
            compiling = read_seconds + time.monotonic() - start
            self._task = "load and run the whole program"
            self.confirmer = confirmer = context.pool.run(Confirmer, context, program, compiling)
            times = iter(confirmer.profile)
            for piece, own in zip(context.builder.form().pieces, launches, strict=True):
                search = self.searches[piece.signature]
                search.seconds += sum(next(times) for _ in own) / self.launches[search]
                search.note_in_force(own[0].schedule, own[0].source)
            needed = budget.elapsed + confirmer.needs([])
            self._task = f"try a candidate, after the {needed:.1f} s that the program takes"
            budget.deadline = budget.end - confirmer.needs([])
            self._prepare(choices, max_error)
            self._search(confirmer)
        if self.confirmer:
            budget.deadline, latest = budget.cutoff, (budget.end + budget.cutoff) / 2
            ample = time.monotonic() + 2 * self.confirmer.needs(self._winners())
            self._confirm(self.confirmer, min(ample, latest), is_last=True)

    def _enrol(self, entries: list[Entry]) -> Counter[Search]:
        """The program's dispatches, given more entries. Each new signature gets its search."""
        context, target = self.context, self.context.builder.target
        pieces, searches = context.builder.form(entries).pieces, self.searches
        with api.COMPILER_LOCK:
            context.builder.linker.tuned.expect(pieces)
            for piece in pieces:
                context.budget.check()
                if piece.signature not in searches:
                    past = self._past[piece.signature, target.name, target.device]
                    searches[piece.signature] = Search(piece, context, past)
                searches[piece.signature].codes.setdefault(piece.code, piece)
        return Counter(searches[piece.signature] for piece in pieces)

    def _prepare(self, choices: Sequence[Choice], max_error: float | None) -> None:
        """Time every Winograd variant once before tuning any, so that slow ones can be dropped."""
        end = time.monotonic() + _PREPARATION * self.context.budget.left
        for number, choice in enumerate(choices):
            if time.monotonic() > end:
                self.notes.append(f"{len(choices) - number} shapes had no time for a Winograd race")
                break
            choice.prepare(self._enrol, max_error)
            self.choices.append(choice)
            self.context.pool.run(choice.settle)

    def _search(self, confirmer: Confirmer) -> None:
        pool, budget, confirming = self.context.pool, self.context.budget, 0.0
        while counts := allocate(self._launches(Choice.hopefuls), ROUND * len(pool.benches)):
            pool.run(Bench.load, confirmer.before)  # A crash may have lost its pipelines.
            candidates = [it for search, count in counts.items() for it in search.propose(count)]
            pool.share(try_candidates, candidates)
            for choice in self.choices:
                pool.run(choice.settle)
            start, needs = time.monotonic(), confirmer.needs(self._winners())
            is_due = confirming + needs < CONFIRMING * budget.elapsed and budget.left > 2 * needs
            if is_due and self._winners() != self._examined:
                self._confirm(confirmer, start + needs, is_last=False)
                confirming += time.monotonic() - start
            budget.deadline = budget.end - confirmer.needs(self._winners())
            if self.progress:
                self.progress(self.result())
        self._task = ""

    def _confirm(self, confirmer: Confirmer, until: float, is_last: bool) -> None:
        """Entries that fail the last confirmation are taken out, whatever earlier ones found."""
        try:
            # A neighbour's variant may have changed a dispatch, whose entry then serves nothing.
            present = {it.signature for it in self.context.builder.form(self._winners()).pieces}
            entries = [it for it in self._winners() if it.winograd or it.signature in present]
            verdict = self.context.pool.run(confirmer.confirm, entries, until) if entries else None
        except (OutOfTime, Fault) as error:
            if is_last and self._winners() != self._examined:
                cause = str(error) or "the budget ended"
                self.notes.append(f"{cause} before the latest winners were confirmed; {_AGAIN}")
            return
        self._examined, is_passed = self._winners(), verdict and verdict.timing.is_clear
        if not (is_passed or is_last):
            return
        if verdict and not is_passed:
            low, high = (1 / bound for bound in reversed(verdict.timing.bounds))
            self.notes.append(
                f"with {len(verdict.entries)} faster kernels the whole program ran "
                f"{low:.2f}x to {high:.2f}x as fast, which is no clear gain; {_AGAIN}"
            )
        self.verdict = verdict if is_passed else None
        entries = self.verdict.entries if self.verdict else []
        self.context.store.install(entries)
        signatures = {entry.signature for entry in entries}
        for signature, search in self.searches.items():
            search.installed = search.winner if signature in signatures else None
        for choice in self.choices:
            choice.installed = choice.current if choice.signature in signatures else choice.first
        ratio = self.verdict.timing.ratio if self.verdict else 1.0
        self.history += [(self.context.budget.elapsed, ratio)] if entries or self.history else []

    def _winners(self) -> list[Entry]:
        changes: list[Any] = [*self.choices, *self._launches(lambda it: [it.current])]
        return [entry for it in changes if (entry := it.entry())]

    def _launches(self, which: Callable[[Choice], list[Variant]]) -> Counter[Search]:
        """With those variants of each convolution."""
        launches = self.launches.copy()
        for choice in self.choices:
            launches.subtract(choice.launches[choice.first])
            launches.update(sum((choice.launches[it] for it in which(choice)), Counter()))
        return +launches

    def faults(self) -> list[str]:
        """A wrong value is a fault of the compiler or the driver, of which the user must hear."""
        has_tried = any(it.trials for it in self.searches.values())
        found = [_TOO_SHORT.format(self._task)] if self._task and not has_tried else []
        for search in self.searches.values():
            wrong = [f"{it.schedule}: {it.detail}" for it in search.trials if it.verdict == "wrong"]
            if fault := search.note or (wrong and f"{len(wrong)} gave wrong values, as {wrong[0]}"):
                found.append(f"{search.dispatch.title}: {fault}; such kernels were discarded")
        return found

    def result(self) -> TuningResult:
        context, confirmer, verdict = self.context, self.confirmer, self.verdict
        before = verdict.timing.seconds if verdict else confirmer.seconds if confirmer else 0.0
        first, timing = confirmer.first_result if confirmer else 0.0, verdict and verdict.timing
        # The machine's speed drifts, so the dispatches' times are scaled to add up to `before`.
        scale = before / (sum(it.seconds * n for it, n in self.launches.items()) or 1)
        now = self._launches(lambda it: [it.installed])
        return TuningResult(
            context.builder.graph.name,
            context.builder.target.device,
            str(context.store.path),
            context.budget.elapsed,
            tuple(self._dispatch(it, now[it], scale) for it in self.searches.values()),
            tuple(choice.result(scale) for choice in self.choices),
            tuple((at, ratio * before) for at, ratio in self.history),
            before,
            after=before * timing.ratio if timing else before,
            spread=(1 / timing.bounds[1], 1 / timing.bounds[0]) if timing else (1.0, 1.0),
            turns=timing.turns if timing else 0,
            installed=self._forced + len(verdict.entries if verdict else ()),
            first_result=(first, verdict.first_result if verdict else first),
            notes=tuple(self.notes),
        )

    def _dispatch(self, search: Search, launches: int, scale: float) -> DispatchResult:
        dispatch, win = search.dispatch, search.installed
        before = search.seconds * scale or None
        schedule = str(win.schedule if win else search.in_force or "")
        trials = [
            replace(it, verdict="installed") if win and it.schedule == schedule else it
            for it in search.trials
        ]
        names = (*dispatch.layers, dispatch.name)[0], dispatch.name, dispatch.signature
        return DispatchResult(
            *names,
            self.launches[search],
            launches,
            before,
            after=before and before * (win.ratio if win else 1),
            best=before and before * search.candidates.best,
            source=search.source,
            schedule=schedule,
            trials=tuple(trials),
            note=search.note,
        )
