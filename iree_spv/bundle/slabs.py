"""Cuts a dispatch into parts that each end long before a GPU's watchdog fires.

amdgpu and Windows reset a GPU whose submission runs for two seconds. Work is counted in
arithmetic operations.
"""

from __future__ import annotations

import itertools
import math
from dataclasses import dataclass

from iree_spv.bundle.model import DispatchCommand
from iree_spv.index import ceil_div

WORK_PER_CORE = 2**31  # Of one submission: under a second at 3 GFLOP/s, as on the slowest GPUs.
_WORK_PER_BYTE = 4


@dataclass(frozen=True)
class Slab:
    """A box of a dispatch's workgroups, which one command launches."""

    base: tuple[int, ...]
    count: tuple[int, ...]
    work: float


def slabs(dispatch: DispatchCommand, cores: int, budget: float) -> list[Slab]:
    """The dispatch, cut along its longest side into parts that each keep to `budget` if they can.

    A part with fewer workgroups than there are cores would end no sooner. A shader that a user
    wrote states no operations and stays whole, which it must if it reads the workgroup count.
    """
    count = dispatch.workgroup_count
    workgroups = math.prod(count)
    work: float = dispatch.flops + _WORK_PER_BYTE * sum(it.size for it in dispatch.bindings)
    work *= cores / min(max(workgroups, 1), cores)  # Idle cores do not help.
    if work <= budget or not (dispatch.flops and workgroups):
        return [Slab((0, 0, 0), count, work)]
    length = max(count)
    axis = count.index(length)
    step = max(int(length * budget / work), ceil_div(length * cores, workgroups))
    return [
        Slab(
            tuple(start * (side == axis) for side in range(3)),
            (*count[:axis], end - start, *count[axis + 1 :]),
            work * (end - start) / length,
        )
        for start, end in itertools.pairwise([*range(0, length, step), length])
    ]
