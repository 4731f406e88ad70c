"""How much of the work that a schedule makes the hardware do is of no use."""

from __future__ import annotations

import math

from iree_spv.flow.dispatch import Dispatch
from iree_spv.index import round_up
from iree_spv.schedule.model import Schedule
from iree_spv.schedule.nest import distribute
from iree_spv.target import Target


def wasted_lanes(dispatch: Dispatch, schedule: Schedule, target: Target, lanes: int) -> float:
    """The share of executed points that are padding, overhang, or idle in a subgroup of `lanes`.

    Invocations that share a reduction all do useful work, although only one of them stores.
    """
    dispatch = dispatch.typical
    nest = distribute(dispatch, schedule, target)
    inside = math.prod(axis.extent / (axis.tiles * axis.tile) for axis in nest.axes)
    filled = nest.workgroup_size / round_up(nest.workgroup_size, nest.subgroup_size or lanes)
    real = math.prod(
        min(dispatch.real_extents.get(x, n) / n, 1) for x, n in dispatch.extents.items()
    )
    return 1 - inside * filled * real
