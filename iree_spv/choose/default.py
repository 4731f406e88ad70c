"""The schedule that is legal for every dispatch: one element per invocation, and no subgroups."""

from __future__ import annotations

from iree_spv.flow.dispatch import Dispatch
from iree_spv.schedule.model import Schedule, axis
from iree_spv.target import Target

_WORKGROUP = 64


def default_schedule(dispatch: Dispatch, target: Target) -> Schedule:
    loops = in_storage_order(dispatch)
    size = min(_WORKGROUP, target.max_invocations, dispatch.parallel_size)
    return Schedule((axis(loops, invocation=size),) if loops else ())


def in_storage_order(dispatch: Dispatch) -> tuple[str, ...]:
    """The parallel loops that iterate, from the slowest in the first result to the fastest."""
    names = [loop.name for loop in dispatch.parallel_loops if loop.extent > 1]
    return tuple(sorted(names, key=lambda name: -dispatch.writes[0].offset.stride(name)))
