"""Assemble a kernel: the parallel loops, around the reduction loops, around the unrolled tile."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass

from iree_spv.errors import ConfigError
from iree_spv.flow.dispatch import Dispatch
from iree_spv.kernel import ir
from iree_spv.kernel.ir import Kernel
from iree_spv.lower.packing import Packing
from iree_spv.lower.stages import Passes
from iree_spv.schedule.model import Schedule
from iree_spv.target import Target


@dataclass(frozen=True, eq=False)
class Lowered:
    """A kernel, and what to bind to each of its buffers: a slot, or a packed copy of one."""

    kernel: Kernel
    sources: tuple[int | Packing, ...]
    shared_bytes: int
    loop_trips: int


def lower(dispatch: Dispatch, schedules: Sequence[Schedule], target: Target) -> Lowered:
    """The kernel, given a verified schedule for each of the dispatch's passes.

    A ConfigError if it needs more than the target has.
    """
    passes = Passes(dispatch, schedules, target)
    scope, nest, trips = passes.scopes[passes.number], passes.nest, passes.loop_trips
    body, schedule = passes.body(), scope.schedule
    bound = sorted(scope.arrays.bound.items(), key=lambda item: item[1].space is ir.Space.OUTPUT)
    shared = tuple(scope.arrays.shared.values())
    shared_bytes = ir.shared_bytes(shared)
    assert shared_bytes <= scope.resources.shared_bytes
    for what, needed, limit in (
        ("storage buffers", len(bound) + dispatch.is_family, target.max_bindings),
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
        next(filter(None, (it.nest.subgroup_size for it in passes.scopes)), None),
        tuple(body),
        dispatch.is_amplified,
        dispatch.is_inexact,
        dispatch.is_family,
        tuple(scope.arrays.private),
    )
    return Lowered(kernel, tuple(source for source, _ in bound), shared_bytes, trips)
