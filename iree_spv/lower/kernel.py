"""Assemble a kernel: the parallel loops, around the reduction loops, around the unrolled tile."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass, replace

from iree_spv.errors import ConfigError
from iree_spv.flow.dispatch import Dispatch
from iree_spv.ir.expr import Expr
from iree_spv.kernel import ir
from iree_spv.kernel.ir import If, Kernel, Statement
from iree_spv.lower import loops
from iree_spv.lower.accumulate import RegisterTile
from iree_spv.lower.interior import interior
from iree_spv.lower.matrix import FragmentTile
from iree_spv.lower.operands import read_operand
from iree_spv.lower.packing import Packing
from iree_spv.lower.scope import Scope
from iree_spv.lower.sweeps import sweep_scopes
from iree_spv.lower.template import Source
from iree_spv.schedule.model import Role, Schedule
from iree_spv.target import Target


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
    for loop in reversed(loops.tile_loops_of(nest.parallel) + loops.serial_loops_of(nest.parallel)):
        body = [replace(loop, body=tuple(body))]

    bound = sorted(scope.arrays.bound.items(), key=lambda item: item[1].space is ir.Space.OUTPUT)
    shared = tuple(scope.arrays.shared.values())
    shared_bytes = ir.shared_bytes(shared)
    assert shared_bytes <= scope.resources.shared_bytes
    for what, needed, limit in (
        ("storage buffers", len(bound), target.max_bindings),
        ("loop trips per invocation", trips, target.max_loop_trips),
    ):
        if limit is not None and needed > limit:
            raise ConfigError(f"it needs {needed:,} {what}, but {target.name} allows {limit:,}")
    extents = ", ".join(f"{loop.name}={loop.extent}" for loop in dispatch.loops)
    kernel = Kernel(
        dispatch.name,
        (
            "ops: " + (", ".join(dict.fromkeys(op.name for op in dispatch.ops)) or "copy"),
            f"loops: {extents or 'none'}",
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
        dispatch.is_amplified,
    )
    return Lowered(kernel, tuple(source for source, _ in bound), shared_bytes, trips)


def _tile(scopes: Sequence[Scope]) -> list[Statement]:
    """All the work on one tile of the parallel loops."""
    statements: list[Statement] = []
    totals: dict[Expr, Source] = {}
    values: list[Expr] = []
    for scope, following in zip(scopes, [*scopes[1:], None], strict=True):
        scope = replace(scope, totals=dict(totals))
        readers = [read_operand(scope, number) for number in range(len(scope.dispatch.operands))]
        kind = FragmentTile if scope.schedule.has(Role.FRAGMENT) else RegisterTile
        tile = kind(scope, readers)
        stages = [s.stage for s in readers if s.stage]
        work, values = loops.reduce(
            scope, tile, stages, values if scope.continues else tile.start()
        )
        statements += work
        if following and not following.continues:
            if not isinstance(tile, RegisterTile):
                raise ConfigError("a later reduction cannot use sums that fragments hold")
            work, sources = tile.totals(values)
            statements += work
            totals |= sources
    return statements + tile.finish(values)
