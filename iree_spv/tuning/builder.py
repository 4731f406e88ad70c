"""Compiles the program, as a user's `compile` would with more entries, and parts of it.

What an earlier build made is used again, so a build costs little more than its new kernels.
"""

from __future__ import annotations

import math
import time
import warnings
import weakref
from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass, field

from iree_spv import compiler
from iree_spv.api import COMPILER_LOCK
from iree_spv.bundle.model import Bundle, Shader
from iree_spv.choose.entries import ConfigFile, Entry
from iree_spv.choose.tuned import Tuned
from iree_spv.errors import CompileWarning
from iree_spv.flow.buffer_range import fit_buffer_range
from iree_spv.flow.dispatch import Dispatch, Storage
from iree_spv.flow.form import Flow, form_dispatches
from iree_spv.ir.graph import Graph
from iree_spv.link import link
from iree_spv.planner import Launch, Planner
from iree_spv.schedule.model import Schedule
from iree_spv.target import Target
from iree_spv.tuning.bench import Subject
from iree_spv.tuning.budget import Budget
from iree_spv.tuning.protocol import Request
from iree_spv.tuning.test_case import KernelTest


@dataclass
class Form:
    """The program under one choice of Winograd variants, before any schedule."""

    flow: Flow
    pieces: list[Dispatch]  # What entries serve: the dispatches, cut to fit the buffer range.
    seconds: float  # That making it took.
    planned: dict[tuple[Dispatch, Schedule | None], list[Launch]] = field(default_factory=dict)

    @property
    def counts(self) -> Counter[str]:
        """How often each signature occurs."""
        return Counter(piece.signature for piece in self.pieces)


@dataclass(frozen=True)
class Build:
    form: Form
    launches: list[list[Launch]]  # Of each piece.
    subject: Subject
    seconds: float  # That its schedules took, beyond those that were known.
    link_seconds: float

    @property
    def code_size(self) -> int:
        return sum(len(shader.spirv) for shader in self.subject.request.bundle.shaders)

    def by_signature(self, profile: Sequence[float]) -> dict[str, float]:
        """From the seconds of each launch, the mean seconds of each signature's pieces."""
        times, counts = iter(profile), self.form.counts
        found = dict.fromkeys(counts, 0.0)
        for piece, launches in zip(self.form.pieces, self.launches, strict=True):
            found[piece.signature] += sum(next(times) for _ in launches) / counts[piece.signature]
        return found


class Builder:
    def __init__(
        self, graph: Graph, options: compiler.Options, tuned: Tuned, budget: Budget
    ) -> None:
        """`tuned` has the entries in force."""
        self.graph, self.options, self.tuned, self.target = graph, options, tuned, tuned.target
        self._budget = budget
        self._forms: dict[frozenset[tuple[str, object]], Form] = {}  # The first and the latest.
        self._shaders: weakref.WeakValueDictionary[object, Shader] = weakref.WeakValueDictionary()

    def with_entries(self, entries: Sequence[Entry]) -> Tuned:
        tuned = Tuned([*self.tuned.files, ConfigFile("", tuple(entries))], self.target)
        tuned.shipped = self.tuned.shipped
        return tuned

    def form(self, entries: Sequence[Entry] = ()) -> Form:
        variants = [entry for entry in entries if entry.winograd]
        key = frozenset((entry.signature, entry.winograd) for entry in variants)
        if key not in self._forms:
            start, tuned = time.monotonic(), self.with_entries(variants)
            with warnings.catch_warnings():
                if variants:  # The user did not ask for these.
                    warnings.simplefilter("ignore", CompileWarning)
                graph = self._budget.compile(
                    lambda: compiler.rewrite(self.graph, self.options, tuned)
                )
            flow = self._budget.compile(lambda: form_dispatches(graph, self.target))
            pieces = self._budget.compile(lambda: _pieces(flow, self.target))
            self._forms = {own: form for own, form in self._forms.items() if not own}
            self._forms[key] = Form(flow, pieces, time.monotonic() - start)
        return self._forms[key]

    def build(self, entries: Sequence[Entry] = ()) -> Build:
        form, start = self.form(entries), time.monotonic()
        tuned = self.with_entries(entries) if entries else self.tuned
        planner = Planner(self.target, tuned)
        schedules = {entry.signature: entry.schedule for entry in entries}

        def plan(piece: Dispatch) -> list[Launch]:
            self._budget.check()
            key = (piece, schedules.get(piece.signature))
            if key not in form.planned:
                form.planned[key] = list(planner.launches(piece))
            return form.planned[key]

        def plan_all() -> list[list[Launch]]:
            tuned.expect([*form.flow.dispatches, *form.pieces])
            return [plan(piece) for piece in form.pieces]

        launches, planned = self._budget.compile(plan_all), time.monotonic()
        ports, steps = form.flow.inputs + form.flow.outputs, [it for own in launches for it in own]
        bundle = self._budget.compile(lambda: self._link("program", ports, steps))
        subject = Subject(Request(bundle), math.inf)
        return Build(form, launches, subject, planned - start, time.monotonic() - planned)

    def plan(self, dispatch: Dispatch, schedule: Schedule | None = None) -> list[Launch]:
        """Under a schedule, or else the one in force. A ConfigError if it is illegal."""
        with COMPILER_LOCK:
            planner = Planner(self.target, self.tuned)
            if schedule is None:
                return list(planner.launches(dispatch))
            return planner.apply(dispatch, schedule, "configs")

    def request(self, name: str, test_case: KernelTest, launches: Sequence[Launch]) -> Request:
        with COMPILER_LOCK:
            bundle = self._link(name, test_case.ports, launches)
        return Request(bundle, is_positive=test_case.is_positive)

    def _link(self, name: str, ports: Sequence[Storage], launches: Sequence[Launch]) -> Bundle:
        return link(name, ports, launches, self.target, known=self._shaders)


def _pieces(flow: Flow, target: Target) -> list[Dispatch]:
    pieces = [it for whole in flow.dispatches for it in fit_buffer_range(whole, target)]
    for piece in pieces:
        _ = piece.signature  # Hashed here, where the budget is watched.
    return pieces
