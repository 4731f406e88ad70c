"""Compiles the program, as a user's `compile` would with more entries, and parts of it.

What an earlier build made is used again, so a build costs little more than its new kernels.
"""

from __future__ import annotations

import warnings
import weakref
from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from functools import partial

from iree_spv import compiler
from iree_spv.api import COMPILER_LOCK
from iree_spv.bundle.model import Shader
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
from iree_spv.tuning.bench import Subject
from iree_spv.tuning.budget import Budget
from iree_spv.tuning.test_case import KernelTest, draw


@dataclass
class Form:
    """The program under one choice of Winograd variants, before any schedule."""

    flow: Flow
    pieces: list[Dispatch]  # What entries serve: the dispatches, cut to fit the buffer range.
    planner: Planner  # It knows which of them share kernels.
    planned: dict[tuple[Dispatch, Schedule | None], list[Launch]] = field(default_factory=dict)


class Linker:
    """`tuned` has the entries in force. Shaders are made once, for as long as a bundle has them."""

    def __init__(self, tuned: Tuned) -> None:
        self.tuned = tuned
        self._shaders: weakref.WeakValueDictionary[object, Shader] = weakref.WeakValueDictionary()

    def __reduce__(self) -> tuple[object, ...]:
        return Linker, (self.tuned,)

    def link(
        self, name: str, ports: Sequence[Storage], steps: list[Launch], is_positive: bool = False
    ) -> Subject:
        bundle = link(name, ports, steps, self.tuned.target, known=self._shaders)
        seeded = enumerate(bundle.inputs)
        return Subject(bundle, [draw(k, it.numpy_dtype, it.shape, is_positive) for k, it in seeded])

    def alone(self, case: KernelTest, schedule: Schedule, name: str = "candidate") -> Subject:
        """A ConfigError if the schedule is illegal."""
        with COMPILER_LOCK:
            steps = Planner(self.tuned.target, self.tuned).apply(case.dispatch, schedule, "configs")
            return self.link(name, case.ports, steps, case.is_positive)


class Builder:
    def __init__(
        self, graph: Graph, options: compiler.Options, tuned: Tuned, budget: Budget
    ) -> None:
        self.graph, self.options, self.target = graph, options, tuned.target
        self.linker, self._budget = Linker(tuned), budget
        self._forms: dict[frozenset[tuple[str, object]], Form] = {}  # The first and the latest.

    def with_entries(self, entries: Sequence[Entry]) -> Tuned:
        return Tuned([*self.linker.tuned.files, ConfigFile("", tuple(entries))], self.target)

    def in_force(self, case: KernelTest) -> Subject:
        """With the kernel that it has in the program, which it may share with other layers."""
        planner = replace(self.form().planner, tuned=self.linker.tuned)
        with COMPILER_LOCK:
            launches = list(planner.launches(case.dispatch))
            return self.linker.link("baseline", case.ports, launches, case.is_positive)

    def form(self, entries: Sequence[Entry] = ()) -> Form:
        variants, stage = [entry for entry in entries if entry.winograd], self._budget.compile
        key = frozenset((entry.signature, entry.winograd) for entry in variants)
        if key not in self._forms:
            tuned = self.with_entries(variants)
            with warnings.catch_warnings():
                if variants:  # The user did not ask for these.
                    warnings.simplefilter("ignore", CompileWarning)
                graph = stage(lambda: compiler.rewrite(self.graph, self.options, tuned))
            flow = stage(lambda: form_dispatches(graph, self.target))
            cut = (it for whole in flow.dispatches for it in fit_buffer_range(whole, self.target))
            pieces = stage(lambda: [it for it in cut if it.signature])  # Hashing takes long too.
            stage(partial((planner := Planner(self.target)).expect, flow.dispatches))
            self._forms = {own: form for own, form in self._forms.items() if not own}
            self._forms[key] = Form(flow, pieces, planner)
        return self._forms[key]

    def build(self, entries: Sequence[Entry] = ()) -> tuple[Subject, list[list[Launch]]]:
        """The program, and the launches of each of its pieces."""
        form, stage = self.form(entries), self._budget.compile
        tuned = self.with_entries(entries) if entries else self.linker.tuned
        planner = replace(form.planner, tuned=tuned)
        schedules = {entry.signature: entry.schedule for entry in entries}

        def plan(piece: Dispatch) -> list[Launch]:
            self._budget.check()
            key = (piece, schedules.get(piece.signature))
            if key not in form.planned:
                form.planned[key] = list(planner.launches(piece))
            return form.planned[key]

        stage(lambda: tuned.expect([*form.flow.dispatches, *form.pieces]))
        launches = stage(lambda: [*map(plan, form.pieces)])
        ports, steps = form.flow.inputs + form.flow.outputs, [it for own in launches for it in own]
        return stage(lambda: self.linker.link("program", ports, steps)), launches
