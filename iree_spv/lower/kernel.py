"""Assemble a kernel: the parallel loops, around the reduction loops, around the unrolled tile."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from functools import partial

from iree_spv.errors import ConfigError
from iree_spv.flow.dispatch import Dispatch, total
from iree_spv.index import Index, Variable, minimum
from iree_spv.ir import expr
from iree_spv.ir.expr import Expr
from iree_spv.kernel import ir
from iree_spv.kernel.ir import Barrier, Carried, For, If, Kernel, Let, Statement
from iree_spv.lower import blocks, staging
from iree_spv.lower.accumulate import Accumulation, RegisterTile
from iree_spv.lower.interior import interior
from iree_spv.lower.matrix import FragmentTile
from iree_spv.lower.operands import supply
from iree_spv.lower.packing import Packing
from iree_spv.lower.scope import Scope
from iree_spv.lower.sweeps import sweep_scopes
from iree_spv.lower.template import Source
from iree_spv.schedule.model import Role, Schedule
from iree_spv.schedule.nest import TiledAxis
from iree_spv.target import Target

LoopBody = Callable[[list[Expr]], tuple[list[Statement], list[Expr]]]


@dataclass(frozen=True)
class Lowered:
    """A kernel, and what to bind to each of its buffers: a slot, or a packed copy of one."""

    kernel: Kernel
    sources: tuple[int | Packing, ...]
    shared_bytes: int
    loop_trips: int


def lower(
    dispatch: Dispatch, schedule: Schedule, target: Target, earlier: Sequence[Schedule] = ()
) -> Lowered:
    """The kernel for a verified schedule. A ConfigError if it needs more than the target has.

    `earlier` has a schedule for each of the dispatch's earlier sweeps.
    """
    scopes = sweep_scopes(dispatch, [*earlier, schedule], target)
    scope, nest = scopes[-1], scopes[-1].nest
    trips = sum(it.nest.loop_trips for it in scopes)
    body = _tile(scopes)
    if schedule.peel and (found := interior(scope)):
        condition, counters = found
        inner = _tile([replace(it, ids=it.nest.ids | counters) for it in scopes])
        body = [If(condition, tuple(inner), tuple(body))]
    for loop in reversed(_tile_loops(nest.parallel) + _serial_loops(nest.parallel)):
        body = [replace(loop, body=tuple(body))]

    bound = sorted(scope.resources.bound.items(), key=lambda item: item[1].space is ir.Space.OUTPUT)
    shared = tuple(scope.resources.shared.values())
    shared_bytes = ir.shared_bytes(shared)
    for what, needed, limit in (
        ("bytes of shared memory", shared_bytes, target.max_shared_bytes),
        ("storage buffers", len(bound), target.max_bindings),
        ("loop trips per invocation", trips, target.max_loop_trips),
    ):
        if limit is not None and needed > limit:
            raise ConfigError(f"it needs {needed:,} {what}, but {target.name} allows {limit:,}")
    loops = ", ".join(f"{loop.name}={loop.extent}" for loop in dispatch.loops)
    kernel = Kernel(
        dispatch.name,
        (
            "ops: " + (", ".join(dict.fromkeys(op.name for op in dispatch.ops)) or "copy"),
            f"loops: {loops or 'none'}",
            f"configuration: {schedule}",
            f"target: {target.name}",
            f"workgroups: {'x'.join(map(str, nest.workgroup_count))} of {nest.workgroup_size}",
            *(f"binding {k}: {b.name}, {b.size} x {b.dtype}" for k, (_, b) in enumerate(bound)),
        ),
        tuple(buffer for _, buffer in bound),
        shared,
        nest.workgroup_size,
        nest.workgroup_count,
        nest.subgroup_size,
        tuple(body),
    )
    return Lowered(kernel, tuple(source for source, _ in bound), shared_bytes, trips)


def _tile(scopes: Sequence[Scope]) -> list[Statement]:
    """All the work on one tile of the parallel loops."""
    statements: list[Statement] = []
    totals: dict[Expr, Source] = {}
    values: list[Expr] = []
    count = 0
    for scope, following in zip(scopes, [*scopes[1:], None], strict=True):
        scope = replace(scope, totals=dict(totals))
        supplies = [supply(scope, number) for number in range(len(scope.dispatch.operands))]
        kind = FragmentTile if scope.schedule.has(Role.FRAGMENT) else RegisterTile
        tile = kind(scope, supplies)
        stages = [s.stage for s in supplies if s.stage]
        work, values = _reduce(scope, tile, stages, values if scope.continues else tile.start())
        statements += work
        if following and not following.continues:
            if not isinstance(tile, RegisterTile):
                raise ConfigError("a later reduction cannot use sums that fragments hold")
            work, sources = tile.totals(values)
            statements += work
            for number, (own, source) in enumerate(sources.items(), count):
                totals[total(number, own.dtype)] = source
        count += len(scope.dispatch.accumulators)
    return statements + tile.finish(values)


def _reduce(
    scope: Scope,
    accumulation: Accumulation,
    stages: Sequence[staging.StagedTile],
    values: list[Expr],
) -> tuple[list[Statement], list[Expr]]:
    """The loops of one reduction, and the running values after them."""
    nest = scope.nest
    tile_loops = _tile_loops(nest.reduction)
    begins = blocks.block_start(scope)
    innermost = partial(blocks.step, accumulation, begins) if begins else accumulation.step
    compute = _looped(scope, _serial_loops(nest.reduction), innermost)

    def copy(counters: dict[str, Index]) -> list[ir.Store]:
        return [store for stage in stages for store in staging.copy(scope, stage, counters)]

    def staged(values: list[Expr]) -> tuple[list[Statement], list[Expr]]:
        work, values = compute(values)
        return [*copy({}), Barrier(), *work, Barrier()], values

    def prefetched(values: list[Expr]) -> tuple[list[Statement], list[Expr]]:
        # The last trip fetches its own tile again, which is in range and in the cache.
        counter, step = tile_loops[0].counter, tile_loops[0].step
        ahead = copy({counter.name: minimum(Index(((counter, 1),), step), counter.high)})
        loads = [e for e in expr.walk(store.value for store in ahead) if e.op == "load"]
        work, values = compute(values)
        return [*map(Let, loads), *work, Barrier(), *ahead, Barrier()], values

    first: list[Statement] = []
    step = staged if stages else compute
    if scope.schedule.prefetch and tile_loops:
        if len(tile_loops) > 1:
            raise ConfigError("prefetch needs one loop over reduction tiles: fuse the reductions")
        first = [*copy({tile_loops[0].counter.name: tile_loops[0].start}), Barrier()]
        step = prefetched
    work, values = _looped(scope, tile_loops, step)(blocks.started(values) if begins else values)
    return first + work, blocks.finished(values) if begins else values


def _looped(scope: Scope, loops: Sequence[For], step: LoopBody) -> LoopBody:
    """Repeat a step in nested loops that carry the running values."""
    if not loops:
        return step

    def repeated(values: list[Expr]) -> tuple[list[Statement], list[Expr]]:
        loop = scope.fresh()
        running = [ir.variable(f"acc{loop}_{k}", v.dtype, v.shape) for k, v in enumerate(values)]
        body, updates = _looped(scope, loops[1:], step)(running)
        carried = tuple(map(Carried, running, values, updates))
        return [replace(loops[0], body=tuple(body), carried=carried)], running

    return repeated


def _tile_loops(axes: Sequence[TiledAxis]) -> list[For]:
    return [For(Variable(a.counter.name, a.tiles), a.first, a.step, ()) for a in axes if a.is_loop]


def _serial_loops(axes: Sequence[TiledAxis]) -> list[For]:
    digits = [digit for axis in axes for digit in axis.with_role(Role.SERIAL)]
    return [For(Variable(digit.name, digit.size), Index(), 1, ()) for digit in digits]
