"""The cost model for GPUs: what one workgroup asks of a core, and how well a core overlaps them.

A core is busy for as long as its most loaded unit needs: the instruction issue, the matrix units,
the load and store unit, or the path to the L2 cache. With too few workgroups in flight it also
waits out each one's latency. It ranks schedules; it does not predict times.
"""

from __future__ import annotations

import functools
import math
from collections.abc import Sequence
from dataclasses import dataclass

from iree_spv.choose.cost import Cut, cuts
from iree_spv.flow.dispatch import Dispatch
from iree_spv.flow.footprint import Reach, footprint
from iree_spv.index import ceil_div
from iree_spv.kernel.ir import VECTOR_BYTES
from iree_spv.schedule.model import Schedule
from iree_spv.schedule.verify import holds_windows
from iree_spv.target import Target

_LINE, _SECTOR = 128, 32  # Bytes that the caches handle at once, and the least that they move.
_DIVISION = 12  # Instructions that take a fused index apart.
_MATRIX_VOLUME = 16**3


@dataclass(frozen=True)
class Prices:
    """Cycles of one core, fitted to timed kernels: see docs/performance.md."""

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
    dispatch: float = 4500.0  # A further dispatch that adds up parts,
    part_byte: float = 0.03  # and each byte that it reads.
    overlap: float = 2.5  # The norm in which the times of units that work side by side add up.
    hiding: float = 2.0  # Likewise for work and latency.
    spilling: float = 3.0  # The power of the excess of registers.


PRICES = Prices()


@dataclass
class Demand:
    """Counts for one workgroup; instructions and lines are summed over its subgroups."""

    workgroups: int
    subgroups: int
    lanes: int
    is_finished_apart: bool  # Whether a second dispatch adds up parts, or pools.
    registers: float  # Per invocation, about.
    shared_bytes: float = 0
    instructions: float = 0
    loads: float = 0
    guards: float = 0
    matrix_products: float = 0
    shared_lines: float = 0
    global_lines: float = 0
    cache_bytes: float = 0
    repeated_bytes: float = 0
    stored_bytes: float = 0
    stored_lines: float = 0
    matrix_stored_lines: float = 0
    fetches: float = 0  # One after the other, like the next two.
    prefetches: float = 0
    barriers: float = 0


def cycles(need: Demand, target: Target, prices: Prices = PRICES) -> float:
    p = prices
    instructions = need.instructions + need.loads * p.load_overhead + need.guards * p.guard_overhead
    stored_lines = need.stored_lines + need.matrix_stored_lines * p.matrix_store
    units = (
        instructions * p.instruction,
        need.matrix_products * p.matrix,
        need.shared_lines * p.shared_line
        + need.global_lines * p.global_line
        + stored_lines * p.stored_line,
        need.cache_bytes * p.cache_byte
        + need.repeated_bytes * p.repeated_byte
        + need.stored_bytes * p.stored_byte,
    )
    busy = _norm(units, p.overlap) + p.launch
    alone = (
        instructions * p.dependent + need.matrix_products * p.matrix_dependent
    ) / need.subgroups
    waits = need.fetches * p.fetch + need.prefetches * p.prefetch + need.barriers * p.barrier
    queued = ceil_div(need.workgroups, target.cores)
    rounds = max(queued / _resident(need, target), 1)
    total = _norm(
        (queued * busy, (rounds + math.ceil(rounds)) / 2 * (p.start + waits + alone)), p.hiding
    )
    total *= max(need.registers / target.register_budget, 1) ** p.spilling
    if need.is_finished_apart:
        total += p.dispatch + p.part_byte * need.stored_bytes * need.workgroups / target.cores
    return float(total)


def _resident(need: Demand, target: Target) -> int:
    """The workgroups that a core holds. At the register budget it holds twelve subgroups."""
    by_registers = min(12 * target.register_budget / need.registers, 64) / need.subgroups
    by_memory = 4 * target.max_shared_bytes / max(need.shared_bytes, 1)
    return max(int(min(by_registers, by_memory, 32)), 1)


def _norm(values: Sequence[float], power: float) -> float:
    return float(sum(value**power for value in values) ** (1 / power))


def demand(dispatch: Dispatch, schedule: Schedule, target: Target) -> Demand:
    return _Tile(dispatch, schedule, target).demand


class _Tile:
    def __init__(self, dispatch: Dispatch, schedule: Schedule, target: Target) -> None:
        self.shape = shape = footprint(dispatch)
        self.schedule = schedule
        named = {name for axis in schedule.axes for name in axis.loops}
        others = [Cut((name,)) for name in shape.parallel + shape.reductions if name not in named]
        self.axes = axes = [*others, *cuts(schedule)]
        reduction = [cut for cut in axes if not set(cut.loops).isdisjoint(shape.reductions)]
        parallel = [cut for cut in axes if not set(cut.loops).isdisjoint(shape.parallel)]
        self.lanes = lanes = target.lanes
        self.in_subgroup, left = {}, lanes  # Of each axis's invocations; the last is the fastest.
        for cut in reversed(axes):
            self.in_subgroup[cut] = min(cut.lanes, left)
            left = ceil_div(left, cut.lanes)

        def tiles(cut: Cut) -> int:
            return ceil_div(shape.extent(cut.loops), cut.width * cut.serial)

        parts = math.prod(min(cut.parts, tiles(cut)) for cut in reduction)
        subgroups = math.prod(c.subgroups for c in axes) * ceil_div(
            math.prod(c.lanes for c in axes), lanes
        )
        self.visits = math.prod(cut.serial for cut in parallel)
        self.stages = self.visits * ceil_div(math.prod(map(tiles, reduction)), parts)
        self.trips = self.stages * math.prod(cut.serial for cut in reduction)
        # A tile of fused loops that straddles the innermost one makes each lane divide its place.
        self.is_ragged = any(
            len(cut.loops) > 1
            and tiles(cut) > 1
            and math.lcm(*(sizes := (cut.width, shape.extents[cut.loops[-1]]))) > max(sizes)
            for cut in reduction
        )
        self.volume = math.prod(cut.fragment for cut in axes)
        results = math.prod(cut.unrolled * cut.fragment for cut in parallel)
        results //= lanes if self.volume > 1 else 1
        workgroups = math.prod(map(tiles, parallel)) * parts
        self.demand = need = Demand(
            workgroups,
            subgroups,
            lanes,
            parts > 1 or not holds_windows(dispatch, schedule),
            24 + results * shape.accumulators,
        )

        steps = self.trips * subgroups * math.prod(cut.unrolled for cut in axes)
        product = dispatch.product
        stored = product.stored if product else None
        is_packed_math = bool(
            stored and stored.itemsize == 1 and reduction and reduction[-1].vector >= 4
        )
        is_packed_math &= "integer_dot_product" in target.features
        is_half = bool(product and product.half_runs and "float16" in target.features)
        is_half &= self.volume == 1 and any(cut.vector > 1 for cut in parallel)
        if self.volume > 1:
            assert stored
            need.matrix_products = steps * self.volume / _MATRIX_VOLUME * stored.itemsize / 2
            need.instructions += 2 * steps
        else:
            need.instructions += (
                steps * shape.step_work / (4 if is_packed_math else 2 if is_half else 1)
            )
            need.instructions += self.trips * subgroups * (4 + 2 * results * is_half)
            need.registers += results / 2 * is_half
        self.widens = not (is_packed_math or is_half or self.volume > 1)
        for number, operand in enumerate(shape.operands):
            if operand.loads:
                self._operand(number, operand)
        if schedule.stage + schedule.halo:
            is_ahead = schedule.prefetch and self.stages > self.visits
            need.prefetches, need.fetches = (self.stages, 1) if is_ahead else (0, self.stages)
            need.barriers += 2 * self.stages
        if not all(
            k in schedule.stage + schedule.halo or not o.loads for k, o in enumerate(shape.operands)
        ):
            need.fetches = max(need.fetches, self.trips * len(reduction[:1]))
        self._epilogue(parallel, math.prod(cut.lanes * cut.subgroups for cut in reduction), results)

    def _operand(self, number: int, operand: Reach) -> None:
        need, schedule, size = self.demand, self.schedule, operand.itemsize
        own = [cut for cut in self.axes if not operand.loops.isdisjoint(cut.loops)]
        is_packed, is_halo = number in schedule.pack, number in schedule.halo
        is_staged = is_halo or number in schedule.stage
        overlaps = is_halo or not is_staged
        used = _distinct(operand, own, [cut.unrolled * cut.fragment for cut in own], overlaps)
        tile = _distinct(operand, own, [cut.width * cut.serial for cut in own], overlaps)
        reads = self.trips * need.subgroups
        taps = self.shape.extent(w.tap for w in operand.windows)
        sharing = taps / math.prod(
            min(abs(w.stride), self.shape.extents[w.tap]) for w in operand.windows
        )
        fetches = self.stages + (is_staged and schedule.prefetch and self.stages > 1)
        moved = fetches * tile * size * operand.loads
        is_box = overlaps and all(
            c.width * c.serial >= self.shape.extent(c.loops)
            for c in own
            if any(w.tap in c.loops for w in operand.windows)
        )
        run, widest = self._run(operand, own, is_packed, [c.width * c.serial for c in own])
        moved *= max(_SECTOR / (run * size), 1) ** 0.5  # Neighbours may use the rest of a sector.
        need.cache_bytes += moved if is_box else moved / sharing
        need.repeated_bytes += 0 if is_box else moved - moved / sharing
        need.instructions += reads * used * (size < 4 and self.widens)
        if self.volume > 1:
            lines = reads * used * size / _LINE
            need.instructions += lines / 4
            need.shared_lines += lines * is_staged
            need.global_lines += 2 * lines * (not is_staged)
            need.repeated_bytes += reads * used * size * (not is_staged)
            need.loads += lines * (not is_staged)
            side = math.prod(
                c.unrolled * c.fragment for c in own if c.loops[0] in self.shape.parallel
            )
            need.registers += min(side * 8 / self.lanes, 16)
        else:
            vector = max((cut.vector for cut in own), default=1)
            _, width = self._run(operand, own, is_packed, [cut.vector for cut in own])
            width = min(vector, VECTOR_BYTES // size) if is_staged and not is_halo else width
            loads, apart = reads * used / width, math.prod(self.in_subgroup[cut] for cut in own)
            if is_staged:
                need.instructions += loads
                need.shared_lines += loads * max(apart * width * size / _LINE, width * size / 8, 1)
            else:
                spans = [
                    self.in_subgroup[c] * c.vector if c.unrolled == c.vector or c.vector > 1 else 1
                    for c in own
                ]
                adjacent = self._run(operand, own, is_packed, spans)[0]
                need.global_lines += (
                    loads
                    * operand.loads
                    * max(apart * width / min(adjacent, _LINE / size), width * size / 8, 1)
                )
                need.loads += loads * operand.loads
                need.guards += loads * bool(operand.guarded)
            side = math.prod(c.unrolled for c in own if c.loops[0] in self.shape.parallel)
            need.registers += min(used, side + (8 if is_staged and not is_halo else 40)) * (
                1 if self.widens else size / 4
            )
        if is_staged:
            invocations = need.subgroups * self.lanes
            copies = math.ceil(tile / widest / invocations)
            loads = fetches * copies * need.subgroups
            is_transposed = (
                self.volume == 1
                and not (is_packed or is_halo)
                and width > 1
                and not any(c.vector > 1 and _steps(operand)[c.loops[-1]] == 1 for c in own)
            )
            need.loads += loads * operand.loads
            need.guards += loads * bool(operand.guarded) * (1 if is_halo else 1.5)
            need.instructions += loads * _DIVISION * (self.is_ragged and bool(operand.windows))
            need.global_lines += (
                loads * operand.loads * self.lanes * widest / min(run, _LINE / size)
            )
            need.shared_lines += loads * (
                2 * widest if is_transposed else self.lanes * widest * size / _LINE
            )
            need.instructions += (
                loads * (widest if is_transposed else 1) + 12 * copies * need.subgroups
            )
            need.shared_bytes += tile * min(size, operand.staged_itemsize) * 1.2
            need.registers += copies * (max(widest * size / 4, 1) + 1) * schedule.prefetch

    def _epilogue(self, parallel: Sequence[Cut], spread: int, results: int) -> None:
        need, shape = self.demand, self.shape
        each = self.visits * need.subgroups * results
        is_matrix = self.volume > 1
        need.instructions += (
            each * (shape.result_work + 1) / (spread if is_matrix else 1) + 40 * need.subgroups
        )
        if is_matrix and not self.schedule.in_matrix:
            need.shared_lines += 2 * each * self.lanes * 4 / _LINE
            need.instructions += each
            need.barriers += self.visits * results / 8 * (spread > 1)
        elif spread > 1:
            rounds = math.log2(spread)
            need.shared_lines += each * rounds * (1 if self.schedule.uses_subgroups else 3)
            need.instructions += each * rounds * (2 if self.schedule.uses_subgroups else 6)
            need.barriers += rounds
        outputs = self.visits * math.prod(cut.width for cut in parallel)
        for access in shape.writes + shape.others:
            own = [cut for cut in parallel if not access.loops.isdisjoint(cut.loops)]
            size = 4 if need.is_finished_apart else access.itemsize
            if is_matrix:
                spans = [
                    c.fragment * (1 if self.schedule.in_matrix else min(c.unrolled, 2)) for c in own
                ]
                run, width = self._run(access, own, False, spans)
                elements = outputs
            else:
                spans = [
                    self.in_subgroup[c] * c.vector if c.unrolled == c.vector or c.vector > 1 else 1
                    for c in own
                ]
                run = self._run(access, own, False, spans)[0]
                width = self._run(access, own, False, [cut.vector for cut in own])[1]
                elements = (
                    self.visits
                    * need.subgroups
                    * math.prod(c.unrolled * self.in_subgroup[c] for c in own)
                )
            lines = elements / min(run, _LINE / size)
            need.loads += (
                (outputs if is_matrix else each * self.lanes)
                / width
                / self.lanes
                * (len(own) == len(parallel))
            )
            if access not in shape.writes:
                need.global_lines += lines * (len(own) == len(parallel))
                need.cache_bytes += self.visits * math.prod(cut.width for cut in own) * size
            else:
                need.stored_bytes += outputs * size
                need.stored_lines += lines * (not self.schedule.in_matrix)
                need.matrix_stored_lines += lines * self.schedule.in_matrix

    def _run(
        self, access: Reach, own: Sequence[Cut], is_packed: bool, spans: Sequence[int]
    ) -> tuple[int, int]:
        """Of `spans` points along each axis: how many are adjacent, and their widest vector."""
        run, aligned = math.prod(spans), math.prod(spans)
        if not is_packed:
            run = aligned = 1
            steps = _steps(access)
            for cut, span in zip(own, spans, strict=True):
                length = 1
                for name in reversed(cut.loops):
                    length *= self.shape.extents[name] if steps.get(name) == length else 1
                if length > 1:
                    others = [step for step in steps.values() if step >= length]
                    run, aligned = (
                        min(span, length),
                        math.gcd(span, length, *others, access.offset.constant),
                    )
        return run, math.gcd(aligned, VECTOR_BYTES // access.itemsize)


@functools.lru_cache(maxsize=256)
def _steps(access: Reach) -> dict[str, int]:
    return {name: access.offset.stride(name) for name in access.loops}


def _distinct(reach: Reach, axes: Sequence[Cut], sizes: Sequence[int], overlap: bool) -> float:
    """How many elements a tile of these sizes reads, neighbouring windows sharing theirs."""
    total = float(math.prod(sizes))
    alone = {cut.loops[0]: n for cut, n in zip(axes, sizes, strict=True) if len(cut.loops) == 1}
    for w in reach.windows if overlap else ():
        if w.output in alone and w.tap in alone:
            outputs, taps = alone[w.output], alone[w.tap]
            places = (outputs - 1) * abs(w.stride) + (taps - 1) * abs(w.dilation) + 1
            total *= min(places / (outputs * taps), 1)
    return total
