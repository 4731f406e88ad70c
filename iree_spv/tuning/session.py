"""One run of the tuner: it finds the distinct dispatches, and shares the budget out among them."""

from __future__ import annotations

import contextlib
import os
import time
import warnings
from collections import Counter, defaultdict
from collections.abc import Callable, Sequence
from dataclasses import replace
from typing import Any

from iree_spv import api, compiler, frontend, spirv
from iree_spv.api import arguments
from iree_spv.api.program import DeviceChoice
from iree_spv.choose.entries import ConfigFile, Entry
from iree_spv.choose.tuned import Tuned, user_files
from iree_spv.errors import CompileWarning, DeviceError, InputError
from iree_spv.flow.buffer_range import fit_buffer_range
from iree_spv.flow.form import form_dispatches
from iree_spv.ir.graph import Graph
from iree_spv.runtime import open_device
from iree_spv.schedule.verify import MAX_UNROLLED
from iree_spv.tuning.bench import Bench, Fault, OutOfTime
from iree_spv.tuning.results import MAX_ERROR, DispatchResult, TuningResult
from iree_spv.tuning.search import Context, Search
from iree_spv.tuning.store import EntryStore
from iree_spv.tuning.variants import Choice, find_choices

_GRACE = 1.08  # Work in hand when the budget ends may finish within this.
_PREPARATION = 0.35  # The share of the budget after which no more Winograd races are set up.


class Interrupted(KeyboardInterrupt):
    """Ctrl-C. What was found is in the output file, and in `result`."""

    def __init__(self, result: TuningResult) -> None:
        self.result = result


def tune(
    source: frontend.Source,
    *,
    output: str | os.PathLike[str],
    budget: float = 60.0,
    function: str | None = None,
    device: DeviceChoice = None,
    configs: Any = None,
    winograd: str | Callable[[Any], Any] = "annotated",
    max_error: float = MAX_ERROR,
    precision: str = "f32",
    keep_f32: str | Sequence[str] = (),
    shapes: arguments.Shapes | None = None,
    first: str | Sequence[str] = (),
    last: str | Sequence[str] = (),
    parameters: frontend.Files = (),
    tuned: bool = True,
    from_default: bool = False,
    max_unrolled: int = MAX_UNROLLED,
    progress: Callable[[TuningResult], None] | None = None,
) -> TuningResult:
    """Search launch configurations for `budget` seconds, and add the winners to the file `output`.

    max_error: with winograd="auto", the relative error that a variant may add to a convolution.
    from_default: begin the search at the default schedule, not at the one in force.
    max_unrolled: the most points that a candidate unrolls, which bounds its compile time.
    progress: is given the result so far, after each round of candidates.
    The rest are as for `compile`. Give it the same ones, and `output` among its `configs`.
    """
    began = time.monotonic()
    if not (isinstance(budget, int | float) and 0 < budget < 1e9):
        raise InputError(f"budget must be a positive number of seconds, not {budget!r}")
    if not (isinstance(max_error, int | float) and max_error >= 0):
        raise InputError(f"max_error must be a number, 0 or more, not {max_error!r}")
    if not (isinstance(max_unrolled, int) and max_unrolled > 0):
        raise InputError(f"max_unrolled must be a positive whole number, not {max_unrolled!r}")
    model = api.read(source, function, shapes, first, last, parameters)
    graph = model.specialize(arguments.fixed_shapes(model.parameters), {})
    opened = open_device(device)
    if not opened.physical.timestamp_bits:
        raise DeviceError(f"{opened.name} has no timestamps to tune by; choose another device")
    target = opened.target
    if target.matrix_shapes and not spirv.supports_cooperative_matrix():  # As compiling does.
        target = replace(target, matrix_shapes=())
    files, store = user_files(configs), EntryStore(output)
    entries = Tuned([*files, store.found], target)
    entries.shipped = entries.shipped if tuned else ()
    options = api.make_options(None, True, keep_f32, winograd=winograd, precision=precision)
    with contextlib.closing(Bench(opened, began + budget * _GRACE)) as bench:
        context = Context(
            target, entries, bench, store, from_default, max_unrolled, began, began + budget
        )
        session = _Session(graph, options, context)
        try:
            with contextlib.suppress(OutOfTime):
                session.run(max_error, progress)
        except KeyboardInterrupt:
            raise Interrupted(session.result()) from None
        except Fault as fault:
            raise DeviceError(f"a kernel {fault.verdict} on {opened.name}: {fault}") from None
    session.report_faults()
    return session.result()


class _Session:
    def __init__(self, graph: Graph, options: compiler.Options, context: Context) -> None:
        self.graph, self.options, self.context = graph, options, context
        self.searches: dict[str, Search] = {}
        self.choices: list[Choice] = []
        self.states: list[tuple[float, dict[str, float]]] = []  # Launches times ratio, by then.
        self.past: defaultdict[tuple[str, ...], list[Entry]] = defaultdict(list)
        for entry, _ in context.store.history():
            self.past[entry.key].append(entry)
        self.launches = self._launches_with(None)

    def run(self, max_error: float, progress: Callable[[TuningResult], None] | None) -> None:
        context = self.context
        is_auto = self.options.winograd == "auto"
        for choice in find_choices(self.graph, context) if is_auto else ():
            if time.monotonic() - context.began < _PREPARATION * (context.end - context.began):
                is_kept = choice.op.label in self.options.keep_f32
                precision = "f32" if is_kept else self.options.precision
                choice.prepare(self._launches_with, precision, max_error)
                self.choices.append(choice)
        while (left := context.end - time.monotonic()) > 0 and (stakes := self._stakes()):
            # Each dispatch's share of the budget follows its share of the time.
            search = max(stakes, key=lambda search: stakes[search] / (search.spent + 2))
            is_ample = left * stakes[search] > 15 * sum(stakes.values())
            search.advance(4 if is_ample else 2)
            for choice in self.choices:
                choice.settle(self.searches)
            now = {s: n * self.searches[s].ratio for s, n in self._launches_now().items()}
            self.states.append((time.monotonic() - context.began, now))
            if progress:
                progress(self.result())

    def _launches_with(self, entry: Entry | None) -> Counter[str]:
        """How often the program launches each signature. Each new one gets its search."""
        context, tuned = self.context, self.context.tuned
        if entry is None and self.searches:
            return self.launches
        if entry:
            tuned = Tuned([*tuned.files, ConfigFile("", (entry,))], context.target)
            tuned.shipped = context.tuned.shipped
        with warnings.catch_warnings():
            if entry:  # The user did not ask for this variant.
                warnings.simplefilter("ignore", CompileWarning)
            graph = compiler.rewrite(self.graph, self.options, tuned)
        launches: Counter[str] = Counter()
        for whole in form_dispatches(graph, context.target).dispatches:
            for dispatch in fit_buffer_range(whole, context.target):
                signature = dispatch.signature
                launches[signature] += 1
                if signature not in self.searches:
                    past = self.past[signature, context.target.name, context.target.device]
                    self.searches[signature] = Search(dispatch, context, past)
        return launches

    def _launches_now(self) -> Counter[str]:
        launches = self.launches.copy()
        for choice in self.choices:
            launches.subtract(choice.launches[choice.first])
            launches.update(choice.launches[choice.current])
        return +launches

    def _stakes(self) -> dict[Search, float]:
        """The seconds of the program that each unfinished search may improve."""
        work = {
            signature: 1 + s.dispatch.flops + 20 * sum(slot.size for slot in s.dispatch.slots)
            for signature, s in self.searches.items()
        }
        known = {key: s.before * s.ratio for key, s in self.searches.items() if s.before}
        rate = sum(known.values()) / sum(work[key] for key in known) if known else 1.0
        seconds = {key: known.get(key, rate * work[key]) for key in work}
        stakes = {key: n * seconds[key] for key, n in self._launches_now().items()}
        for choice in self.choices:
            totals = {
                variant: sum(n * seconds[key] for key, n in launches.items())
                for variant, launches in choice.launches.items()
            }
            whole = totals[choice.current]
            for variant in choice.allowed:
                # A rival is worth tuning as far as it may win, which it cannot until measured. So
                # they are measured early, the likeliest first, and each to its last dispatch.
                odds, launches = whole / (totals[variant] or 1), choice.launches[variant]
                missing = len(launches.keys() - known.keys())
                for key, n in launches.items():
                    tuning = n * seconds[key] * min(odds, 1) ** 3
                    stake = tuning if key in known else whole * odds**0.1 / (1 + missing / 3)
                    stakes[key] = max(stakes.get(key, 0), stake)
        return {
            self.searches[k]: stake for k, stake in stakes.items() if not self.searches[k].is_over
        }

    def report_faults(self) -> None:
        """A wrong value is a fault of the compiler or the driver, of which the user must hear."""
        searches = list(self.searches.values())
        failed = [search for search in searches if search.note]
        if failed and not any(search.before for search in searches):
            raise DeviceError(f"cannot tune {failed[0].dispatch.title}: {failed[0].note}")
        for search in searches:
            wrong = [trial for trial in search.trials if trial.verdict == "wrong"]
            if search.note or wrong:
                fault = search.note or (
                    f"{len(wrong)} candidates gave wrong values and were discarded, such as "
                    f"{wrong[0].schedule}: {wrong[0].detail}"
                )
                warnings.warn(f"{search.dispatch.title}: {fault}", CompileWarning, stacklevel=3)

    def result(self) -> TuningResult:
        searches, now, context = self.searches, self._launches_now(), self.context
        dispatches = []
        for signature, search in searches.items():
            dispatch, before = search.dispatch, search.before
            dispatches.append(
                DispatchResult(
                    name=next(iter(dispatch.layers), dispatch.name),
                    op=dispatch.name,
                    signature=signature,
                    launches_before=self.launches[signature],
                    launches_after=now[signature],
                    before=before,
                    after=before and before * search.ratio,
                    best=before and before * search.best,
                    source=search.source,
                    schedule=search.schedule,
                    trials=tuple(search.trials),
                    note=search.note,
                )
            )
        history = [
            (at, sum((searches[key].before or 0) * share for key, share in shares.items()))
            for at, shares in self.states
        ]
        return TuningResult(
            self.graph.name,
            context.target.device,
            str(context.store.path),
            time.monotonic() - context.began,
            tuple(dispatches),
            tuple(choice.result(searches) for choice in self.choices),
            tuple(history),
        )
