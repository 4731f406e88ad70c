"""Run a case on a driver or in the kernel interpreter, and say what is wrong with the outcome."""

from __future__ import annotations

import math
import traceback
import warnings
from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Literal

import numpy as np

from iree_spv import reference
from iree_spv.bundle.requirements import requirements_of, shortfalls
from iree_spv.bundle.verify import verify
from iree_spv.compiler import compile_graph, plan
from iree_spv.dtypes import Array
from iree_spv.errors import CompileWarning, LimitError, RangeError
from iree_spv.frontend.mlir import print_mlir, read_mlir
from iree_spv.ir.graph import Graph
from iree_spv.runtime import Device, Executable
from iree_spv.sizes import largest
from iree_spv.target import Target
from tools.fuzz.cases import Case
from tools.fuzz.interpret import interpret_plan

_MAX_INTERPRETED_TRIPS = 100_000


@dataclass(frozen=True)
class Verdict:
    outcome: Literal["right", "refused", "wrong", "crash"]
    detail: str = ""

    @property
    def is_fault(self) -> bool:
        return self.outcome in ("wrong", "crash")


def judge(case: Case, machine: Device | Target) -> Verdict:
    """A bare target stands for the kernel interpreter. Only a limit or a range is refused."""
    target = target_for(case, machine)
    try:
        with warnings.catch_warnings():
            warnings.simplefilter("ignore", CompileWarning)
            for run, results in zip(case.runs, _run(case, machine, target), strict=True):
                if (verdict := compare(run, results)).is_fault:
                    shapes = [run.values[it].size for it in case.anchors]
                    return Verdict(
                        "wrong", f"at the sizes {shapes}, " * bool(shapes) + verdict.detail
                    )
            return verdict
    except (LimitError, RangeError) as error:
        return Verdict("refused", str(error))
    except Exception:
        return Verdict("crash", traceback.format_exc(limit=-6))


def target_for(case: Case, machine: Device | Target) -> Target:
    return replace(machine if isinstance(machine, Target) else machine.target, **case.changes)


def compare(case: Case, results: Sequence[Array]) -> Verdict:
    expected = reference.evaluate(case.graph, case.arguments)
    for number, (actual, wanted) in enumerate(zip(results, expected, strict=True)):
        difference = reference.compare(actual, wanted, 0.0)
        if difference and not (case.slack and np.allclose(actual, wanted, 0, case.slack, True)):
            return Verdict("wrong", f"result {number}: {difference}")
    return Verdict("right")


def source_graph(case: Case) -> Graph:
    if not case.reread:
        return case.graph
    shapes = [port.tensor.shape for port in case.graph.inputs]
    return read_mlir(print_mlir(case.graph)).specialize(shapes, {})


def _run(case: Case, machine: Device | Target, target: Target) -> list[list[Array]]:
    """The results at each of the case's sizes."""
    if isinstance(machine, Target):
        done = plan(source_graph(case), target, case.options)
        trips = sum(
            largest(math.prod(s.kernel.workgroup_count)) * max(s.lowered.loop_trips, len(case.runs))
            for s in done.launches
        )
        if trips * len(case.runs) > _MAX_INTERPRETED_TRIPS:
            raise LimitError(f"{trips:,} loop trips would take the interpreter minutes")
        return [interpret_plan(done, run.arguments) for run in case.runs]
    bundle = compile_graph(source_graph(case), target, case.options)
    verify(bundle)
    if broken := shortfalls(requirements_of(bundle), target):  # Drivers forgive these.
        raise AssertionError(f"the bundle exceeds its target: {broken}")
    with Executable(machine, bundle) as executable:
        executable.poison()
        return [[np.array(it) for it in executable.run(run.arguments)] for run in case.runs]
