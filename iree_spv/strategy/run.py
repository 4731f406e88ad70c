"""One compilation under a strategy. All that changes is here, so a strategy can be shared."""

from __future__ import annotations

import contextlib
import warnings
from collections.abc import Mapping, Sequence
from dataclasses import replace

from iree_spv.errors import CompileWarning, ConfigError
from iree_spv.flow.dispatch import Dispatch
from iree_spv.index import strides
from iree_spv.ir.graph import Graph, StructuredOp, producers
from iree_spv.planner import Planner
from iree_spv.schedule.model import Schedule
from iree_spv.sizes import typical
from iree_spv.strategy import refine, steps
from iree_spv.strategy.builder import CodegenStrategy
from iree_spv.strategy.report import Outcome, Report
from iree_spv.strategy.selection import Request, history, in_running_order, run_step
from iree_spv.strategy.steps import Loops, Sizes, Step
from iree_spv.strategy.tiling import Tiling, decomposed_tile
from iree_spv.target import Target

# Each refinement looks at what those before it chose.
_REFINEMENTS = (steps.Vectorize, steps.Promote, steps.Broadcast, steps.Pad, steps.Peel)
_REASONS_IN_A_WARNING = 3
_SAME_KERNEL = "the kernel is the same without it"


class StrategyRun:
    """Rewrites the graph, then gives schedules, then reports."""

    def __init__(self, strategy: CodegenStrategy) -> None:
        self.strategy = strategy
        self.tile_ops: dict[Dispatch, str] = {}  # What decomposition made of a dispatch's tile.
        self._notes: dict[Step, dict[StructuredOp | None, Outcome]] = {
            step: {} for step in in_running_order(strategy.steps)
        }
        self._implied: set[Step] = set()  # They hold somewhere, but would have without being said.
        self._planners: dict[Target, Planner] = {}

    def rewrite(self, graph: Graph) -> Graph:
        for step in self._notes:
            graph = run_step(graph, step, self._note)
        return graph

    def schedule(self, dispatch: Dispatch, target: Target) -> Schedule | None:
        """None for a dispatch that no step touches."""
        if not (requests := self._requests(dispatch)):
            return None
        planner = self._planners.setdefault(target, Planner(target))
        try:
            if any(isinstance(request.step.action, steps.Tile) for request in requests):
                return self._tile(dispatch, planner, requests)
            return self._refine_rule(dispatch, planner, requests)
        except ConfigError as error:
            raise ConfigError(f"the strategy does not fit {dispatch.title}: {error}") from None

    def finish(self) -> Report:
        """Tell the listeners, and warn of each step that applied nowhere."""
        report = Report(tuple(x for notes in self._notes.values() for x in notes.values()))
        for listener in self.strategy.listeners:
            listener(report)
        for step, notes in self._notes.items():
            if step not in self._implied and not any(outcome.applied for outcome in notes.values()):
                # The op with the most loops is most likely the one that was meant.
                ops = sorted(notes, key=lambda op: -len(op.loops) if op else 0)
                reasons = [f"{op}: " * bool(op) + notes[op].detail for op in ops]
                more = ["..."] * (len(reasons) > _REASONS_IN_A_WARNING)
                listed = "; ".join(reasons[:_REASONS_IN_A_WARNING] + more)
                warnings.warn(f"{step} applies nowhere: {listed}", CompileWarning, stacklevel=2)
        return report

    def _note(self, step: Step, op: StructuredOp | None, applied: bool, detail: str) -> None:
        """An op may be part of several dispatches; what a step did to one of them stands."""
        source = history(op).source if op else None
        old = self._notes[step].get(source)
        if not (old and old.applied):
            self._notes[step][source] = Outcome(str(step), str(source or ""), applied, detail)

    def _requests(self, dispatch: Dispatch) -> list[Request]:
        """Those of the op whose loops the dispatch runs, in terms of the dispatch's loops."""
        found = []
        for op in dispatch.ops:
            owner = _owner(dispatch)
            requests = history(op).requests
            names = _dispatch_loops(op, dispatch) if requests and op is owner else None
            for request in requests:
                if names is not None:
                    pairs = request.loops.items()
                    loops = {key: tuple(names[x] for x in own if x in names) for key, own in pairs}
                    found.append(replace(request, loops=loops))
                elif op is owner:
                    reason = "its loops were replaced, to give each result one writer"
                    self._note(request.step, op, False, reason)
                elif not isinstance(request.step.action, steps.Decompose):
                    self._note(request.step, op, False, f"it is fused into {owner}")
        return found

    def _tile(self, dispatch: Dispatch, planner: Planner, requests: Sequence[Request]) -> Schedule:
        """The user's own tiles: whatever is illegal with them is refused."""
        tiling, schedule = _tiled(dispatch, planner.target, requests)
        idle = _idle_requests(dispatch, planner, requests, schedule)
        for request in requests:
            step, detail = request.step, str(schedule)
            if isinstance(step.action, steps.Decompose):
                if tile := decomposed_tile(request.op, schedule, tiling):
                    self.tile_ops[dispatch] = tile
                    self._note(step, request.op, True, tile)
            elif step in idle:
                self._implied.add(step)
                self._note(step, request.op, False, f"{_SAME_KERNEL} ({schedule})")
            elif not isinstance(step.action, _REFINEMENTS):
                if isinstance(step.action, steps.TileAndFuse):
                    detail += f"; producers in the tile: {', '.join(_fused(dispatch)) or 'none'}"
                self._note(step, request.op, True, detail)
        for request in _refinements(requests):
            try:
                new = _refined(dispatch, planner, schedule, request, may_grow=False)
            except ConfigError as error:
                raise ConfigError(f"{request.step}: {error}") from None
            schedule = self._settle(dispatch, planner, request, schedule, new)
        return schedule

    def _refine_rule(
        self, dispatch: Dispatch, planner: Planner, requests: Sequence[Request]
    ) -> Schedule | None:
        """The user did not choose these tiles, so a step that does not fit them is left out."""
        for request in requests:
            if isinstance(request.step.action, steps.FuseLoops):
                self._note(request.step, request.op, False, "no step tiles it")
        if not (wanted := _refinements(requests)):
            return None
        first = planner.by_rule(dispatch)[0]
        if first.chosen_for is not dispatch:
            return None  # It is cut in halves, and each is offered again.
        schedule, is_touched = first.schedule, False
        for request in wanted:
            try:
                new = _refined(dispatch, planner, schedule, request, may_grow=True)
                if not isinstance(new, str):
                    planner.apply(dispatch, new, "strategy")
            except ConfigError as error:
                new = f"it does not go with the {first.source} schedule ({schedule}): {error}"
            is_touched |= not isinstance(new, str)
            schedule = self._settle(dispatch, planner, request, schedule, new)
        return schedule if is_touched else None

    def _settle(
        self,
        dispatch: Dispatch,
        planner: Planner,
        request: Request,
        old: Schedule,
        new: Schedule | str,
    ) -> Schedule:
        if new == old:
            new = f"its schedule has that already ({old})"
        if isinstance(new, str):
            self._note(request.step, request.op, False, new)
            return old
        if _same_kernels(dispatch, planner, old, new):
            self._implied.add(request.step)
            self._note(request.step, request.op, False, f"{_SAME_KERNEL} ({new})")
        else:
            self._note(request.step, request.op, True, str(new))
        return new


def _tiled(
    dispatch: Dispatch, target: Target, requests: Sequence[Request]
) -> tuple[Tiling, Schedule]:
    tiling, widths = Tiling(dispatch.typical, target), dict[Loops, int]()
    fused: list[Loops] = []
    for request in requests:
        match request.step.action:
            case steps.Tile(level, sizes, counts):
                for loops, size in _by_loops(request, sizes):
                    tiling.add_size(level, loops, size)
                for loops, count in _by_loops(request, counts):
                    tiling.add_count(level, loops, count)
            case steps.FuseLoops(groups):
                for _, names in groups:
                    whole = tuple(x for name in names for x in request.loops[name])
                    fused = [x for x in [*fused, whole] if x == whole or {*x} - {*whole}]
            case steps.Vectorize(()):
                name = refine.innermost_loop(dispatch) or ""
                widths[next((x for x in fused if name in x), (name,))] = 4
            case steps.Vectorize(given):
                widths.update(_by_loops(request, given))
    return tiling, tiling.schedule(filter(None, fused), widths)


def _idle_requests(
    dispatch: Dispatch, planner: Planner, requests: Sequence[Request], schedule: Schedule
) -> set[Step]:
    """The steps without which the other tile steps give the same kernel; of twins, the later."""
    idle: set[Step] = set()
    for request in reversed(requests):
        step = request.step
        others = [r for r in requests if r.step not in {step, *idle}]
        match step.action:
            case steps.TileAndFuse():
                is_needed = bool(_fused(dispatch))
            case steps.FuseLoops(groups):
                is_needed = any(name in r.loops for name, _ in groups for r in others)
            case action:
                is_needed = not isinstance(action, steps.Tile)
        if not is_needed and any(isinstance(r.step.action, steps.Tile) for r in others):
            with contextlib.suppress(ConfigError):
                without = _tiled(dispatch, planner.target, others)[1]
                if _same_kernels(dispatch, planner, schedule, without):
                    idle.add(step)
    return idle


def _same_kernels(dispatch: Dispatch, planner: Planner, one: Schedule, other: Schedule) -> bool:
    """A schedule that is not legal, as it may be before its refinements, equals only itself."""

    def kernels(schedule: Schedule) -> list[object]:
        launches = planner.apply(dispatch, schedule, "strategy")
        return [replace(launch.kernel, comment=()) for launch in launches]

    try:
        return one == other or kernels(one) == kernels(other)
    except ConfigError:
        return False


def _owner(dispatch: Dispatch) -> StructuredOp:
    """The op whose loops the dispatch runs."""
    return dispatch.ops[0 if dispatch.accumulators else -1]


def _fused(dispatch: Dispatch) -> list[str]:
    """The names of the owner's producers that are computed inside the dispatch."""
    return [op.name for op in producers(_owner(dispatch).tensors) if op in dispatch.ops]


def _refinements(requests: Sequence[Request]) -> list[Request]:
    return [r for kind in _REFINEMENTS for r in requests if isinstance(r.step.action, kind)]


def _refined(
    dispatch: Dispatch, planner: Planner, schedule: Schedule, request: Request, may_grow: bool
) -> Schedule | str:
    match action := request.step.action:
        case steps.Vectorize(given):
            if given and not _by_loops(request, given):
                return "the loops that it names have extent 1"
            return refine.vectorize(dispatch, schedule, dict(_by_loops(request, given)), may_grow)
        case steps.Promote():
            return refine.promote(dispatch, schedule, action)
        case steps.Broadcast():
            return refine.broadcast(dispatch, schedule, action)
        case steps.Pad():
            return refine.pad(dispatch, schedule, action)
    whole, peeled = replace(schedule, peel=False), replace(schedule, peel=True)
    is_idle = _same_kernels(dispatch, planner, whole, peeled)
    return "all of its tiles need the same guards" if is_idle else peeled


def _by_loops(request: Request, numbers: Sizes) -> list[tuple[Loops, int]]:
    """Less the loops of extent 1 that a rewrite has dropped."""
    return [(request.loops[key], number) for key, number in numbers if request.loops[key]]


def _dispatch_loops(op: StructuredOp, dispatch: Dispatch) -> Mapping[str, str] | None:
    """The dispatch's name for each loop of the op; None if the op lost the loops that steps saw."""
    seen, now = (
        [(x.name, x.extent) for x in loops if x.iterates] for loops in (history(op).loops, op.loops)
    )
    if seen != now:
        return None
    if dispatch.accumulators or dispatch.written_storage.kind != "output":
        return {loop.name: loop.name for loop in op.loops if loop.name in dispatch.extents}
    # An elementwise op that makes a result may run over the result's axes instead of its loops.
    offset, shape = dispatch.writes[0].offset, dispatch.written_storage.shape
    output = next((x for x in op.outputs if x.tensor.shape == shape), op.outputs[0])
    by_stride = {offset.stride(x.name): x.name for x in dispatch.loops if x.iterates}
    axes = zip(
        output.indices, output.tensor.shape, map(typical, strides(output.tensor.shape)), strict=True
    )
    return {i.name: by_stride[s] for i, n, s in axes if i.name and n != 1 and s in by_stride}
