"""What a kernel asks of a GPU, counted from its IR and the offsets that it really computes.

Counts are for one invocation of the first workgroup, at the typical size, weighted by trip counts;
of two arms, the heavier counts. Access patterns are those of each loop's first trip. An offset that
depends on data is left out of the patterns.
"""

from __future__ import annotations

import math
from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from iree_spv.dtypes import Array
from iree_spv.ir.expr import Expr, walk
from iree_spv.kernel import ir, lockstep
from iree_spv.kernel.ir import Barrier, FlatArray, For, If, Kernel, Let, Space, Statement, Store
from iree_spv.kernel.placement import place
from iree_spv.kernel.traversal import resized
from iree_spv.sizes import typical

_SECTOR_BYTES, _BANKS, _BANK_BYTES = 32, 32, 4


@dataclass(frozen=True)
class Statistics:
    workgroups: int
    shared_bytes: int
    live_accumulators: int  # The most scalars that one loop carries.
    barriers: int  # In the text, like the next.
    vector_loads: int
    loop_trips: int  # Summed over all loops.
    loads: int  # Instructions, global and shared.
    global_elements_loaded: int
    multiply_adds: float  # With the invocation's share of matrix operations.
    load_coalescing: float  # Useful bytes over the bytes of the 32-byte sectors touched.
    store_coalescing: float
    bank_conflicts: int  # The worst degree; 1 is none. Matrix loads are the driver's own.
    inner_bank_conflicts: int  # The same among the loads of the most often run block.

    @property
    def loads_per_multiply_add(self) -> float | None:
        return self.loads / self.multiply_adds if self.multiply_adds else None

    @property
    def multiply_adds_per_global_element(self) -> float:
        return self.multiply_adds / max(self.global_elements_loaded, 1)


def statistics(kernel: Kernel, subgroup_size: int = 32) -> Statistics:
    """`subgroup_size` serves for a kernel that does not fix one."""
    kernel = resized(kernel, typical)
    body = place(kernel).body
    survey = _Survey(kernel, kernel.subgroup_size or subgroup_size)
    counts = survey.block(body, 1, None)
    every = list(ir.statements(body))
    loops = [statement for statement in every if isinstance(statement, For)]
    loads = [s.value for s in every if isinstance(s, Let) and s.value.op == "load"]
    carried = [sum(survey.scalars(each.variable) for each in loop.carried) for loop in loops]
    return Statistics(
        workgroups=math.prod(kernel.workgroup_count),
        shared_bytes=ir.shared_bytes(kernel.shared),
        live_accumulators=max(carried, default=0),
        barriers=sum(isinstance(statement, Barrier) for statement in every),
        vector_loads=sum(bool(load.shape) for load in loads),
        loop_trips=counts["trips"],
        loads=counts["loads"],
        global_elements_loaded=counts["elements"],
        multiply_adds=counts["subgroup products"] / survey.lanes,
        load_coalescing=(counts["input useful"] or 1) / (counts["input touched"] or 1),
        store_coalescing=(counts["output useful"] or 1) / (counts["output touched"] or 1),
        bank_conflicts=survey.worst_conflict,
        inner_bank_conflicts=max(survey.load_conflicts, default=(0, 1))[1],
    )


class _Survey:
    def __init__(self, kernel: Kernel, lanes: int) -> None:
        self.size = kernel.workgroup_size
        self.lanes = lanes
        self.indices = lockstep.ids(kernel, (0, 0, 0))
        self.worst_conflict = 1
        self.load_conflicts: list[tuple[int, int]] = []  # (times run, degree)

    def scalars(self, value: Expr) -> int:
        return math.prod(value.shape[:2]) // (self.lanes if len(value.shape) == 3 else 1)

    def block(self, body: Sequence[Statement], times: int, guard: Expr | None) -> Counter[str]:
        counts: Counter[str] = Counter()
        for statement in body:
            match statement:
                case Let(value) if value.op in ("load", "matrix_load"):
                    buffer = value.attr[0]
                    counts["loads"] += times * (buffer.space is not Space.PRIVATE)
                    counts["elements"] += (
                        times * self.scalars(value) * (buffer.space is Space.INPUT)
                    )
                    if value.op == "load":
                        counts.update(self.access(buffer, value.args[0], value, times, None))
                case Let(value):
                    counts["subgroup products"] += times * self.products(value)
                case Store(buffer, offset, value):
                    counts.update(self.access(buffer, offset, value, times, guard))
                case If(condition, then, otherwise):
                    arms = self.block(then, times, condition), self.block(otherwise, times, None)
                    counts.update(arms[arms[1].total() > arms[0].total()])
                case For(counter, start, step, inner):
                    first = self.indices[counter.name] = int(np.min(start.evaluate(self.indices)))
                    trips = times * len(range(first, counter.extent, step))
                    counts.update(self.block(inner, trips, None), trips=trips)
        return counts

    def products(self, value: Expr) -> int:
        """The multiply-adds that a whole subgroup does in this operation."""
        if value.op == "matrix_multiply_add":
            return math.prod(value.shape[:2]) * value.args[0].shape[1]
        if value.op == "packed_dot":
            return 4 * self.lanes
        adds_product = value.op in ("addf", "addi") and any(a.op[:3] == "mul" for a in value.args)
        return (
            (value.op in ("multiply_add", "fma") or adds_product) * self.scalars(value) * self.lanes
        )

    def access(
        self, buffer: FlatArray, offset: Expr, value: Expr, times: int, guard: Expr | None
    ) -> Counter[str]:
        counts: Counter[str] = Counter()
        offsets = _evaluate(offset, self.indices)
        if offsets is None or buffer.space is Space.PRIVATE:
            return counts
        holds = None if guard is None else _evaluate(guard, self.indices)
        active = np.broadcast_to(
            True if holds is None or holds.all() or not holds.any() else holds, self.size
        )
        starts = np.broadcast_to(offsets, self.size).astype(np.int64) * buffer.dtype.itemsize
        size = self.scalars(value) * buffer.dtype.itemsize
        shared = buffer.space is Space.SHARED
        # Wide accesses to shared memory are served in phases of as many lanes as fill the banks.
        step = (
            min(self.lanes, _BANKS * _BANK_BYTES // max(size, _BANK_BYTES))
            if shared
            else self.lanes
        )
        groups = [
            np.unique(starts[n : n + step][active[n : n + step]]) for n in range(0, self.size, step)
        ]
        if shared:
            degree = max(_conflict_degree(group, size) for group in groups)
            self.worst_conflict = max(self.worst_conflict, degree)
            if value.op == "load" and value.attr[0] == buffer:
                self.load_conflicts.append((times, degree))
        for group in () if shared else groups:
            sectors = len(np.unique(group // _SECTOR_BYTES))
            counts[f"{buffer.space.value} useful"] += times * len(group) * size
            counts[f"{buffer.space.value} touched"] += times * sectors * _SECTOR_BYTES
        return counts


def _conflict_degree(starts: Array, size: int) -> int:
    words = np.unique(np.add.outer(starts, np.arange(0, size, _BANK_BYTES)) // _BANK_BYTES)
    return int(np.bincount(words % _BANKS).max(initial=1))


def _evaluate(root: Expr, indices: dict[str, Any]) -> Array | None:
    """The value, unless it depends on data."""
    values: dict[Expr, Array] = {}
    for value in walk([root]):
        if value.op in ("load", "variable"):
            return None
        values[value] = lockstep.compute(value, [values[each] for each in value.args], indices)
    return values[root]
