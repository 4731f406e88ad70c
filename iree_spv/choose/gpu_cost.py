"""The cost model for GPUs: how long a core takes over the demands of its workgroups.

A core is busy for as long as its most loaded unit needs: the instruction issue, the matrix units,
the load and store unit, or the path to the L2 cache. With too few workgroups in flight it also
waits out each one's latency. It ranks schedules; it does not predict times.
"""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from iree_spv.choose.gpu_demand import demand
from iree_spv.index import ceil_div
from iree_spv.schedule.resources import Resources
from iree_spv.schedule.tiling import Number

# On NVK, RADV and Turnip, a quarter of full occupancy leaves each subgroup the target's register
# budget and this much shared memory.
_SHARED_BUDGET = 8192
_SUBGROUPS_AT_BUDGET, _MAX_SUBGROUPS = 12, 48  # That a core holds at once, about.


@dataclass(frozen=True)
class Prices:
    """Cycles of one core. They are estimates for a recent NVIDIA GPU, not measurements."""

    instruction: float = 0.3  # Of a subgroup.
    load_overhead: float = 3.0  # Instructions that find an address,
    guard_overhead: float = 6.0  # and those that test it and select the padding.
    matrix: float = 3.0  # Per 16x16x16 multiply-adds of 16-bit operands.
    shared_line: float = 1.0
    global_line: float = 1.5
    cache_byte: float = 0.08
    repeated_byte: float = 0.05  # Gathered again for another tap, so perhaps from the L1 cache.
    stored_byte: float = 0.08
    stored_line: float = 2.0
    matrix_store: float = 1.5  # How much dearer it is to store matrices as they are.
    launch: float = 30.0  # Per workgroup.
    start: float = 1500.0  # Latencies: of a workgroup's start and end,
    fetch: float = 600.0  # of a load that is waited for,
    prefetch: float = 300.0  # of one that was issued ahead,
    barrier: float = 60.0
    dependent: float = 2.0  # and of each instruction, if a subgroup is alone.
    matrix_dependent: float = 20.0
    dispatch: float = 4500.0  # The barrier before a dispatch that adds up parts,
    part_byte: float = 0.6  # and each byte of them, which goes to memory and comes back.
    overlap: float = 2.5  # The exponent p: units that work side by side take (sum of t^p)^(1/p).
    hiding: float = 2.0  # Likewise for work and latency.
    prefetching: float = 1.01  # Its code is longer, so it must gain at least this much.
    splitting: float = 1.15  # Likewise for a second dispatch, with its pipeline and its buffer.
    operation: float = 1e-5  # Shares of the time, so that of near equals the shorter code wins,
    shared_byte: float = 2e-6  # and that which leaves more of the core's memory to its cache.
    spilling: float = 3.0  # The exponent of the penalty for exceeding a budget,
    spilled: float = 3.0  # and a further factor where no lower occupancy gives more registers.


PRICES = Prices()


def cycles(resources: Resources, prices: Prices = PRICES) -> Number:
    (tiling,), target, p = resources.stages, resources.target, prices
    need, width = demand(tiling), tiling.lanes / target.lanes
    instructions = need.instructions + need.loads * p.load_overhead + need.guards * p.guard_overhead
    stored_lines = need.stored_lines + need.matrix_stored_lines * p.matrix_store
    units = (
        instructions * width * p.instruction,
        need.matrix_products * p.matrix,
        need.shared_lines * p.shared_line
        + need.global_lines * p.global_line
        + stored_lines * p.stored_line,
        need.cache_bytes * p.cache_byte
        + need.repeated_bytes * p.repeated_byte
        + need.stored_bytes * p.stored_byte,
    )
    busy = _norm(units, p.overlap) + p.launch
    alone = instructions * p.dependent + need.matrix_products * p.matrix_dependent
    waits = need.fetches * p.fetch + need.prefetches * p.prefetch + need.barriers * p.barrier
    latency = p.start + waits + alone / tiling.subgroups
    queued = ceil_div(tiling.workgroups, target.cores)
    pressure = np.maximum(
        resources.registers * width / target.register_budget,
        resources.shared_bytes / tiling.subgroups / _SHARED_BUDGET,
    )
    resident = np.minimum(_SUBGROUPS_AT_BUDGET / pressure, _MAX_SUBGROUPS) // tiling.subgroups
    rounds = np.maximum(queued / np.maximum(resident, 1), 1)
    total = _norm((queued * busy, (rounds + np.ceil(rounds)) / 2 * latency), p.hiding)
    total = total * np.maximum(pressure, 1) ** p.spilling
    if target.has_quirk("capped_registers"):
        total = total * np.where(resources.registers > target.register_budget, p.spilled, 1)
    total = total * (
        1 + p.operation * resources.operations + p.shared_byte * resources.shared_bytes
    )
    total = total * np.where(need.prefetches, p.prefetching, 1)
    # A dispatch that finishes the results waits out a start and a load of its own.
    finish = p.dispatch + p.start + p.fetch
    finish += p.part_byte * need.stored_bytes * tiling.workgroups / target.cores
    return np.where(tiling.is_finished_apart, (total + finish) * p.splitting, total)


def _norm(values: Sequence[Number], power: float) -> Number:
    return sum(value**power for value in values) ** (1 / power)
