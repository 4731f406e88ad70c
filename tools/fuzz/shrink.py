"""Make a failing case small: fewer results, ops and options, then simpler schedules."""

from __future__ import annotations

from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass, replace

from iree_spv.compiler import Strategy, plan
from iree_spv.errors import ConfigError
from iree_spv.flow.dispatch import Dispatch
from iree_spv.frontend.mlir import print_mlir
from iree_spv.ir.graph import Graph, Input, StructuredOp, Tensor
from iree_spv.planner import Planner
from iree_spv.schedule.model import Schedule
from iree_spv.sizes import symbols
from iree_spv.target import Target
from tools.fuzz.cases import Case, graph_of
from tools.fuzz.judges import source_graph

_MAX_TRIALS = 120


@dataclass(frozen=True)
class FixedSchedules:
    """A strategy that gives schedules by signature, where they are legal."""

    schedules: Mapping[str, Schedule]

    def rewrite(self, graph: Graph) -> Graph:
        return graph

    def schedule(self, dispatch: Dispatch, target: Target) -> Schedule | None:
        if schedule := self.schedules.get(dispatch.signature):
            try:
                Planner(target).apply(dispatch, schedule, "strategy")
            except ConfigError:
                return None
        return schedule


def shrink(case: Case, target: Callable[[Case], Target], fails: Callable[[Case], bool]) -> Case:
    trials = iter(range(_MAX_TRIALS))

    def descend(case: Case, simpler: Callable[[Case], Iterator[Case]]) -> Case:
        while found := next(
            (c for c, _ in zip(simpler(case), trials, strict=False) if fails(c)), None
        ):
            case = found
        return case

    case = descend(case, _smaller_programs)
    fixed = replace(case, strategy=FixedSchedules(_schedules(case, target(case))))
    return descend(fixed, _simpler_schedules) if fails(fixed) else case


def reproducer(case: Case, target: Target) -> str:
    """The program, as MLIR if its sizes are fixed, with the rest of the case in comments."""
    notes = [f"target {target.name} {dict(case.changes)}"]
    notes.append(f"winograd {case.winograd}, precision {case.precision}, reread {case.reread}")
    notes += [f"schedule {key}: {value}" for key, value in _schedules(case, target).items()]
    notes += [f"size {it.key}" for it in symbols(*(tensor.size for tensor in case.anchors))]
    program = str(case.graph) if case.anchors else print_mlir(case.graph)
    return "".join(f"// {note}\n" for note in notes) + program


def _schedules(case: Case, target: Target) -> dict[str, Schedule]:
    try:
        steps = plan(source_graph(case), target, case.options).launches
    except Exception:  # The fault may be just this; the verdict has its traceback.
        return {}
    return {step.chosen_for.signature: step.schedule for step in steps}


def _smaller_programs(case: Case) -> Iterator[Case]:
    graph = case.graph
    results = [port.tensor for port in graph.results]
    for op in graph.ops:
        for result in op.results:
            if [result] != results:
                yield replace(case, graph=graph_of([result], case.anchors))
    for k in range(len(results) if len(results) > 2 else 0):
        yield replace(case, graph=graph_of(results[:k] + results[k + 1 :], case.anchors))
    for op in reversed(graph.ops):
        if set(op.results).isdisjoint(results):
            yield _without(case, op)
    plain: dict[str, str | bool | Strategy | None]
    plain = {"reread": False, "winograd": "off", "precision": "f32", "strategy": None}
    for name, value in plain.items():
        if getattr(case, name) != value:
            yield replace(case, **{name: value})  # type: ignore[arg-type]
    for name in case.changes:
        yield replace(case, changes={k: v for k, v in case.changes.items() if k != name})


def _without(case: Case, cut: StructuredOp) -> Case:
    """The op's results become arguments."""
    new: dict[Tensor, Tensor] = {r: Input(r.shape, r.dtype) for r in cut.results}
    for op in case.graph.ops:
        if op is not cut:
            new.update(zip(op.results, op.with_tensors(new).results, strict=True))
    values, *more = ({new.get(t, t): array for t, array in it.values.items()} for it in case.runs)
    results = [new.get(port.tensor, port.tensor) for port in case.graph.results]
    return replace(case, graph=graph_of(results, case.anchors), values=values, more_values=more)


def _simpler_schedules(case: Case) -> Iterator[Case]:
    assert isinstance(case.strategy, FixedSchedules)
    schedules = case.strategy.schedules
    for signature, schedule in schedules.items():
        for simpler in _simpler(schedule):
            if simpler != schedule:
                yield replace(case, strategy=FixedSchedules({**schedules, signature: simpler}))


def _simpler(schedule: Schedule) -> Iterator[Schedule]:
    yield Schedule(())
    yield replace(schedule, stage=(), halo=(), prefetch=False)
    yield replace(schedule, broadcast=())
    yield replace(schedule, pack=())
    yield replace(schedule, prefetch=False)
    yield replace(schedule, peel=False)
    yield replace(schedule, chain=False)
    for k, axis in enumerate(schedule.axes):
        for factor in axis.factors:
            fewer = replace(axis, factors=tuple(f for f in axis.factors if f is not factor))
            yield replace(schedule, axes=(*schedule.axes[:k], fewer, *schedule.axes[k + 1 :]))
