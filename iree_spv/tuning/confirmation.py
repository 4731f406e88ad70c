"""Confirms the winners: the whole program with them, timed in turns with the one without.

A kernel that is faster alone may not be among others, where caches are cold and launches overlap.
So each winner is first held to its own time in a profile. Then the two programs are compared in new
memory. Nothing has been selected on those times, so their ratio is the one reported.
"""

from __future__ import annotations

import itertools
import statistics
import time
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from functools import partial
from typing import Protocol

from iree_spv.choose.entries import Entry
from iree_spv.tuning.builder import Build
from iree_spv.tuning.comparison import LEAST_TURNS, Comparison, compare_programs, in_turns
from iree_spv.tuning.search import Context

Profile = Mapping[str, float]  # Seconds, by signature.

_PROFILE_TURNS = range(3, 22)
_PROFILE_SHARE = 0.02  # Of the budget: what the first profile takes, if it has had one run.
_WANTED_TURNS = 40
_LEAST_SHARE, _MOST_SHARE = 0.03, 0.2  # Of the budget: what a precise confirmation may take.
_SAMPLE_SECONDS = 0.005  # The least that timing a program takes.
_SETUP_RUNS = 4  # Moving and warming up the two programs takes about so many runs.


class Change(Protocol):
    """A part of the program that may have an entry to offer."""

    def entry(self) -> Entry | None: ...

    def judge(self, turns: Sequence[tuple[Profile, Profile]]) -> None:
        """Withdraw the entry if the profiles with and without it do not bear it out."""


@dataclass(frozen=True)
class Verdict:
    entries: list[Entry]
    timing: Comparison
    first_result: float  # Seconds from the source to a first result with the entries, about.


class Confirmer:
    def __init__(self, context: Context, before: Build, read_seconds: float) -> None:
        """Loads and profiles the program as it is."""
        self.context, bench, budget = context, context.bench, context.budget
        self.before = before
        self._planning = read_seconds + before.form.seconds + before.seconds
        self._cold_seconds = bench.load(before.subject).cold_seconds
        self.first_result = self._first_result(before)
        start, profiles = time.monotonic(), [bench.profile(before.subject)]
        self._setup = time.monotonic() - start
        end = time.monotonic() + _PROFILE_SHARE * budget.seconds
        while len(profiles) < _PROFILE_TURNS[-1] and time.monotonic() + sum(profiles[-1]) < end:
            profiles.append(bench.profile(before.subject))
        # The least, since other work tends to interrupt each run at the same dispatch.
        least = [min(column) for column in zip(*profiles, strict=True)]
        self.profile = before.by_signature(least)
        # Timestamps between dispatches drain a GPU, which only a short program shows.
        is_short = sum(least) * LEAST_TURNS < _PROFILE_SHARE * budget.seconds
        runs = [bench.time(before.subject) for _ in range(3 * is_short)]
        self.seconds = statistics.median(runs or list(map(sum, profiles)))
        self._rebuild = before.link_seconds / 4  # Most of that went into shaders, which are kept.

    def needs(self, has_variants: bool, is_thorough: bool) -> float:
        """The seconds to hold back for confirming: the least, or what a precise one takes."""
        before, turn = self.before, 2 * max(self.seconds, _SAMPLE_SECONDS)
        fixed = self._rebuild + _SETUP_RUNS * self._setup
        fixed += (before.form.seconds + before.seconds + before.link_seconds) * has_variants
        if not self.context.bench.holds(before.subject):  # A candidate crashed the worker.
            fixed += 2 * self._cold_seconds
        least = fixed + LEAST_TURNS * turn
        seconds = self.context.budget.seconds
        wanted = 2 * fixed + max(_WANTED_TURNS * turn, _LEAST_SHARE * seconds)
        return max(least, min(wanted, _MOST_SHARE * seconds)) if is_thorough else least

    def confirm(self, changes: Sequence[Change], until: float) -> Verdict | None:
        """None if no entry is left to time. `until` is a moment of `time.monotonic`."""
        bench, before = self.context.bench, self.before
        if not (entries := self._entries(changes)):
            return None
        after = self._build(entries)
        turn = 2 * max(self.seconds, _SAMPLE_SECONDS)
        spare = until - time.monotonic() - self._rebuild - _SETUP_RUNS * self._setup
        if (count := int(spare / turn / 3)) >= _PROFILE_TURNS[0]:
            profiles = in_turns(*(partial(self._profile, it) for it in (after, before)))
            turns = list(itertools.islice(profiles, min(count, _PROFILE_TURNS[-1])))
            for change in changes:
                change.judge(turns)
            proposed, entries = entries, self._entries(changes)
            if not entries:
                return None
            if _choices(entries) != _choices(proposed):
                after = self._build(entries)
        bench.move(after.subject, before.subject)
        timers = bench.timer(after.subject), bench.timer(before.subject)
        outcome = compare_programs(*timers, lambda: time.monotonic() + turn < until)
        return Verdict(entries, outcome, self._first_result(after))

    def _entries(self, changes: Sequence[Change]) -> list[Entry]:
        """Without the schedules of Winograd variants that are not in use."""
        entries = [entry for change in changes if (entry := change.entry())]
        present = self.context.builder.form(entries).counts
        return [entry for entry in entries if entry.winograd or entry.signature in present]

    def _build(self, entries: Sequence[Entry]) -> Build:
        bench, start = self.context.bench, time.monotonic()
        bench.load(self.before.subject)
        build = self.context.builder.build(entries)
        bench.load(build.subject)
        self._rebuild = time.monotonic() - start
        return build

    def _profile(self, build: Build) -> Profile:
        return build.by_signature(self.context.bench.profile(build.subject))

    def _first_result(self, build: Build) -> float:
        """Each kernel was timed as the driver first compiled it. Emitting goes by code size."""
        linking = self.before.link_seconds * build.code_size / max(self.before.code_size, 1)
        return self._planning + linking + self.context.bench.load(build.subject).cold_seconds


def _choices(entries: Sequence[Entry]) -> list[object]:
    return [(entry.signature, entry.schedule, entry.winograd) for entry in entries]
