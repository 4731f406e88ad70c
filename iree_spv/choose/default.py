"""The schedule that is legal for every dispatch: one element per invocation, and no subgroups."""

from __future__ import annotations

from iree_spv.flow.dispatch import Dispatch
from iree_spv.flow.footprint import in_storage_order
from iree_spv.schedule.model import Schedule, axis
from iree_spv.sizes import largest
from iree_spv.target import Target

_WORKGROUP = 64


def default_schedule(dispatch: Dispatch, target: Target) -> Schedule:
    loops = in_storage_order(dispatch)
    size = min(_WORKGROUP, target.max_invocations, largest(dispatch.parallel_size))
    return Schedule((axis(loops, invocation=size),) if loops else ())
