"""Confirms the winners: the whole program with them, timed in turns with the one without.

A kernel that is faster alone may not be among others, where caches are cold and launches overlap.
Nothing has been selected on the programs' times, so their ratio is the one reported.
"""

from __future__ import annotations

import time
from dataclasses import dataclass
from functools import partial

from iree_spv.choose.entries import Entry
from iree_spv.tuning.bench import TICK, Bench, Subject
from iree_spv.tuning.comparison import LEAST_TURNS, Comparison, compare_programs
from iree_spv.tuning.search import PATIENCE, Context

_MOST_PROFILES = 21
_PROFILE_SHARE = 0.02  # Of the budget: what the first profile takes, if it has had one run.
_TURNS, _MOST_SHARE = 40, 0.2  # Of a precise confirmation, and of the budget for one.
_LEAST_TURN_SECONDS = 0.04
_SETUP_RUNS = 4  # Moving and warming up the two programs takes about so many runs.


@dataclass(frozen=True)
class Verdict:
    entries: list[Entry]
    timing: Comparison
    first_result: float  # Seconds from the source to a first result with the entries, about.


class Confirmer:
    def __init__(self, bench: Bench, context: Context, program: Subject, compiling: float) -> None:
        """Loads and profiles the program as it is, which took that long to read and compile."""
        self.context, self.before, self._compiling = context, program, compiling
        cold = bench.load(program)
        self.first_result = compiling + cold
        bench.evict(program)
        start, runs = time.monotonic(), [bench.ask(program, "profile")]
        self._setup, end = time.monotonic() - start, start + _PROFILE_SHARE * context.budget.seconds
        while len(runs) < _MOST_PROFILES and time.monotonic() + sum(runs[-1]) < end:
            runs.append(bench.ask(program, "profile"))
        # The least, since other work tends to interrupt each run at the same dispatch.
        self.profile = [max(min(column), TICK) for column in zip(*runs, strict=True)]
        self.seconds = bench.time(program)
        self._turn = max(2 * self.seconds, _LEAST_TURN_SECONDS)
        self._rebuild = compiling / 8  # Most of that went into plans and shaders, which are kept.
        program.patience = PATIENCE * (cold + self._setup + 1)

    def needs(self, entries: list[Entry]) -> float:
        """The seconds to hold back for confirming these; with none, the least that it can take."""
        fixed = self._rebuild + _SETUP_RUNS * self._setup
        fixed += self._compiling * any(it.winograd for it in entries)
        most = _MOST_SHARE * self.context.budget.seconds if entries else 0
        return max(fixed + LEAST_TURNS * self._turn, min(2 * fixed + _TURNS * self._turn, most))

    def confirm(self, bench: Bench, entries: list[Entry], until: float) -> Verdict:
        """`until` is a moment of `time.monotonic`."""
        before, start = self.before, time.monotonic()
        after, _ = self.context.builder.build(entries)
        after.patience = before.patience + PATIENCE * len(entries)
        first_result = self._compiling + bench.load(after)
        self._rebuild = time.monotonic() - start
        bench.evict(after, before)
        timers = partial(bench.time, after), partial(bench.time, before)
        timing = compare_programs(*timers, lambda: time.monotonic() + self._turn < until)
        bench.evict(after, for_good=True)
        return Verdict(entries, timing, first_result)
