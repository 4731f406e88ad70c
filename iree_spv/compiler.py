"""The way through the compiler. The order of the passes stands here, and only here."""

from __future__ import annotations

from collections.abc import Callable, Iterable
from dataclasses import dataclass, replace
from functools import partial
from typing import TYPE_CHECKING, Any, Protocol, TypeVar, runtime_checkable

from iree_spv import rewrites
from iree_spv.assembler import Assembler, Listener
from iree_spv.bundle.model import Bundle
from iree_spv.choose.tuned import Tuned, user_files
from iree_spv.errors import ConfigError
from iree_spv.flow.dispatch import Dispatch
from iree_spv.flow.form import Flow, form_dispatches
from iree_spv.flow.verify import verify_dispatches
from iree_spv.ir import expr, verify
from iree_spv.ir.graph import Graph
from iree_spv.kernel.verify import verify_kernel
from iree_spv.link import link
from iree_spv.planner import Launch, Planner
from iree_spv.rewrites.winograd_selection import parse_mode
from iree_spv.schedule.model import Schedule
from iree_spv.schedule.nest import distribute, fold
from iree_spv.target import Target

if TYPE_CHECKING:  # Most compilations have no strategy, and need not load the package.
    from iree_spv.strategy import CodegenStrategy
    from iree_spv.strategy.run import StrategyRun

_Made = TypeVar("_Made")
Observer = Callable[[str, str], None]


@runtime_checkable
class Strategy(Protocol):
    """What the compiler asks of a strategy; a `CodegenStrategy` answers through its run."""

    def rewrite(self, graph: Graph) -> Graph: ...

    def schedule(self, dispatch: Dispatch, target: Target) -> Schedule | None: ...


@dataclass(frozen=True)
class Options:
    configs: Any = None  # Configuration files, if any.
    strategy: CodegenStrategy | Strategy | None = None
    winograd: rewrites.WinogradMode = "annotated"
    precision: str = "f32"
    observer: Observer | None = None  # Is given each stage's name and text.
    progress: Callable[[int, int], None] | None = None
    keep_f32: tuple[str, ...] = ()  # The labels of layers that `precision` does not apply to.
    listener: Listener | None = None  # Hears of each shader while later ones are still planned.


@dataclass(frozen=True)
class Plan:
    """Everything but the shaders."""

    target: Target
    flow: Flow
    launches: tuple[Launch, ...]
    once: int = 0  # So many, the first, run once for each size.


@expr.without_collections()
def compile_graph(graph: Graph, target: Target, options: Options | None = None) -> Bundle:
    options = options or Options()
    with Assembler(target, listener=options.listener) as assembler:
        done = plan(graph, target, options, assembler)
        return linked(graph, done, options, assembler)


def linked(
    graph: Graph, done: Plan, options: Options, assembler: Assembler | None = None
) -> Bundle:
    ports = done.flow.inputs + done.flow.outputs
    bundle = link(
        graph.name, ports, done.launches, done.target, options.progress, None, assembler, done.once
    )
    if options.observer:
        for shader in bundle.shaders:
            options.observer(f"emit {shader.name}", shader.assembly)
    return replace(bundle, counts=graph.counts)


def plan(
    graph: Graph, target: Target, options: Options | None = None, assembler: Assembler | None = None
) -> Plan:
    """An `assembler` gets each launch at once."""
    options = options or Options()
    if options.strategy is None or isinstance(options.strategy, Strategy):
        return _plan(graph, target, options, options.strategy, assembler)
    run = _run_of(options.strategy)
    done = _plan(graph, target, options, run, assembler)
    report = run.finish()
    if options.observer:
        options.observer("strategy-report", str(report))
    return done


def _plan(
    graph: Graph,
    target: Target,
    options: Options,
    strategy: Strategy | None,
    assembler: Assembler | None,
) -> Plan:
    tuned = Tuned(options.configs, target)
    flow = form_dispatches(rewrite(graph, options, tuned, strategy), target)
    _verify("flow", verify_dispatches, flow.dispatches)
    if options.observer:
        options.observer("flow", "\n".join(map(str, flow.dispatches)))
    tuned.expect(flow.dispatches)
    planner = Planner(
        target, tuned, partial(strategy.schedule, target=target) if strategy else None
    )
    planner.expect(flow.dispatches)
    launches: list[Launch] = []
    once = 0
    with planner.looking_ahead(flow.dispatches):
        for number, dispatch in enumerate(flow.dispatches):
            for launch in planner.launches(dispatch):
                once += number < flow.once
                _verify("lowering", verify_kernel, launch.lowered.kernel)
                if assembler:
                    assembler.add(launch, len(launches))
                launches.append(launch)
    _verify("splitting", verify_dispatches, [launch.dispatch for launch in launches])
    tuned.expect(launch.chosen_for for launch in launches)
    tuned.warn_of_idle_entries()
    if options.observer:
        for launch in launches:
            _show(launch, target, options.observer)
    return Plan(target, flow, tuple(launches), once)


def check_options(options: Options, labels: Iterable[str]) -> None:
    """Refuse what is wrong whatever the shapes, for a model whose layers have these labels."""
    rewrites.check_precision(labels, options.precision, options.keep_f32)
    parse_mode(options.winograd)
    user_files(options.configs)
    if not isinstance(options.strategy, Strategy | None):
        _run_of(options.strategy)


def rewrite(
    graph: Graph, options: Options, tuned: Tuned, strategy: Strategy | None = None
) -> Graph:
    """The graph passes. Winograd is selected before it is applied, and sees folded weights."""
    precision, kept = options.precision, options.keep_f32
    rewrites.check_precision((op.label for op in graph.ops), precision, kept)
    choose_tile = tuned.winograd_tile
    passes: list[tuple[str, Callable[[Graph], Graph]]] = [
        ("read", lambda g: g),
        ("lower-quantized", rewrites.lower_quantized),
        ("defer-starts", rewrites.defer_large_starts),
        ("mark-amplified", rewrites.mark_amplified),
        ("select-winograd", lambda g: rewrites.select_winograd(g, options.winograd, choose_tile)),
        ("fold-constants", rewrites.fold_constants),
        ("fold-scales", lambda g: rewrites.fold_scales(g, kept)),
        ("winograd", rewrites.apply_winograd),
    ]
    if strategy:
        passes.append(("strategy", strategy.rewrite))
    passes += [("normalize", rewrites.normalize), ("split-phases", rewrites.split_phases)]
    passes.append(("mark-inexact", rewrites.mark_inexact))
    passes.append(("guard-denormals", rewrites.guard_denormals))
    if precision != "f32":
        passes.append(("lower-precision", lambda g: rewrites.lower_precision(g, precision, kept)))
    passes.append(("fold-constants", rewrites.fold_constants))
    passes.append(("share-statistics", rewrites.share_statistics))
    for name, run in passes:
        graph = run(graph)
        _verify(name, verify.verify_graph, graph)
        if options.observer:
            options.observer(name, str(graph))
    return graph


def _verify(stage: str, check: Callable[[_Made], None], made: _Made) -> None:
    if verify.is_enabled():
        with verify.inside(f"after {stage}"):
            check(made)


def _run_of(strategy: object) -> StrategyRun:
    from iree_spv.strategy import CodegenStrategy
    from iree_spv.strategy.run import StrategyRun

    if not isinstance(strategy, CodegenStrategy):
        raise ConfigError(f"strategy is {strategy!r}, but a CodegenStrategy was expected")
    return StrategyRun(strategy)


def _show(launch: Launch, target: Target, observer: Observer) -> None:
    from iree_spv.kernel.printer import format_kernel

    name, nest = launch.dispatch.name, distribute(launch.dispatch, launch.schedule, target)
    observer(f"configure {name}", f"{launch.source}: {launch.schedule}")
    observer(f"distribute {name}", str(nest))
    observer(f"fold {name}", str(fold(nest)))
    observer(f"lower {name}", format_kernel(launch.kernel))
