"""What one workgroup of a schedule asks of a GPU's core, counted without lowering it."""

from __future__ import annotations

import functools
import math
from collections.abc import Sequence
from dataclasses import dataclass

from iree_spv.choose.cost import Cut, cuts
from iree_spv.flow.dispatch import Dispatch
from iree_spv.flow.footprint import AccessPattern, footprint_of
from iree_spv.index import ceil_div
from iree_spv.kernel.ir import VECTOR_BYTES
from iree_spv.schedule.model import Schedule
from iree_spv.schedule.verify import holds_windows
from iree_spv.target import Target

_LINE, _SECTOR = 128, 32  # Bytes that the caches handle at once, and the least that they move.
_MATRIX_VOLUME = 16**3
ROW_PADDING = 1.2  # About what padding its rows adds to a tile in shared memory.
# Instructions, about:
_PROLOGUE = 40  # for an invocation to find its tile,
_TRIP = 4  # for a loop's counter and branch,
_COPY_SETUP = 12  # for the two addresses of a copy to shared memory,
_DIVISION = 12  # and to take a fused index apart.


@dataclass
class Registers:
    """What keeps an invocation's registers busy, in 32-bit words unless noted."""

    sums: float = 0
    operands: float = 0  # Those of one step of the reduction.
    hoistable: float = 0  # Those of all unrolled steps, whose loads a driver may issue early.
    windows: float = 0  # Those of them that serve several taps, and so live longer.
    prefetched: float = 0
    copies: float = 0  # Vectors copied to shared memory; each keeps addresses and a guard.

    @property
    def total(self) -> float:
        """Weighted so that few kernels within a target's budget spill on NVK, RADV or Turnip."""
        loaded = 0.5 * self.operands + 0.15 * self.hoistable + 0.8 * self.windows
        return 20 + self.sums + loaded + 0.75 * self.prefetched + 1.5 * self.copies


@dataclass
class Demand:
    """Counts for one workgroup. Instructions and cache lines are summed over its subgroups."""

    workgroups: int
    subgroups: int
    lanes: int
    is_finished_apart: bool  # Whether a second dispatch adds up parts, or pools.
    registers: Registers
    shared_bytes: float = 0
    instructions: float = 0
    loads: float = 0  # Accesses to buffers, each of which needs an address.
    guards: float = 0  # Those of them that may meet padding.
    matrix_products: float = 0  # Of 16x16x16 halves, or the like.
    shared_lines: float = 0
    global_lines: float = 0
    cache_bytes: float = 0
    repeated_bytes: float = 0  # Read again soon, so perhaps from the L1 cache.
    stored_bytes: float = 0
    stored_lines: float = 0
    matrix_stored_lines: float = 0
    # Waits, one after the other:
    fetches: float = 0
    prefetches: float = 0
    barriers: float = 0


def demand(dispatch: Dispatch, schedule: Schedule, target: Target) -> Demand:
    return _Counter(dispatch, schedule, target).count()


def load_registers(target: Target) -> int:
    """How many times its own size a load from a buffer takes in registers while in flight."""
    return 8 if target.has_quirk("costly_loads") else 1


class _Counter:
    def __init__(self, dispatch: Dispatch, schedule: Schedule, target: Target) -> None:
        self.footprint = footprint = footprint_of(dispatch)
        self.schedule, self.product, self.features = schedule, dispatch.product, target.features
        named = {name for axis in schedule.axes for name in axis.loops}
        others = [
            Cut((name,)) for name in footprint.parallel + footprint.reductions if name not in named
        ]
        self.axes = axes = [*others, *cuts(schedule)]
        self.reduction = [
            cut for cut in axes if not set(cut.loops).isdisjoint(footprint.reductions)
        ]
        self.parallel = [cut for cut in axes if not set(cut.loops).isdisjoint(footprint.parallel)]
        self.volume = math.prod(cut.fragment for cut in axes)
        self.is_matrix = self.volume > 1

        invocations = math.prod(cut.lanes for cut in axes)
        lanes, self.half_rate = target.lanes, 2
        if target.has_quirk("paired_waves") and self._has_halves:
            self.half_rate = 2 if invocations > lanes else 1
            lanes *= self.half_rate
        self.lanes = lanes
        self.load_registers = load_registers(target)
        self.subgroups = math.prod(cut.subgroups for cut in axes) * ceil_div(invocations, lanes)
        # How many of each axis's invocations share a subgroup; the last axis is the fastest.
        self.in_subgroup, left = {}, lanes
        for cut in reversed(axes):
            self.in_subgroup[cut] = min(cut.lanes, left)
            left = ceil_div(left, cut.lanes)

        parts = math.prod(min(cut.parts, self._tiles(cut)) for cut in self.reduction)
        self.visits = math.prod(cut.serial for cut in self.parallel)  # Of the epilogue.
        self.stages = self.visits * ceil_div(math.prod(map(self._tiles, self.reduction)), parts)
        self.trips = self.stages * math.prod(cut.serial for cut in self.reduction)
        self.results = math.prod(cut.unrolled * cut.fragment for cut in self.parallel)
        self.results //= lanes if self.is_matrix else 1
        self.need = Demand(
            math.prod(map(self._tiles, self.parallel)) * parts,
            self.subgroups,
            lanes,
            parts > 1 or not holds_windows(dispatch, schedule),
            Registers(sums=self.results * footprint.accumulators),
        )

    def count(self) -> Demand:
        need, schedule = self.need, self.schedule
        self._arithmetic()
        staged = {*schedule.stage, *schedule.halo}
        loaded = [number for number, operand in enumerate(self.footprint.operands) if operand.loads]
        for number in loaded:
            self._operand(number)
        if staged:
            is_ahead = schedule.prefetch and self.stages > self.visits
            need.prefetches, need.fetches = (self.stages, 1) if is_ahead else (0, self.stages)
            need.barriers += 2 * self.stages
        if self.reduction and not staged.issuperset(loaded):
            need.fetches = max(need.fetches, self.trips)
        self._epilogue()
        return need

    def _tiles(self, cut: Cut) -> int:
        return ceil_div(self.footprint.extent(cut.loops), cut.width * cut.serial)

    @functools.cached_property
    def _has_dot(self) -> bool:
        stored = self.product.stored if self.product else None
        has_quads = bool(self.reduction) and self.reduction[-1].vector >= 4
        is_bytes = stored is not None and stored.itemsize == 1
        return is_bytes and has_quads and "integer_dot_product" in self.features

    @functools.cached_property
    def _has_halves(self) -> bool:
        has_pairs = not self.is_matrix and any(cut.vector > 1 for cut in self.parallel)
        return (
            has_pairs
            and "float16" in self.features
            and bool(self.product and self.product.half_runs)
        )

    def _arithmetic(self) -> None:
        need, trips = self.need, self.trips * self.subgroups
        steps = trips * math.prod(cut.unrolled for cut in self.axes)
        if self.is_matrix:
            assert self.product and self.product.stored
            size = self.product.stored.itemsize
            need.matrix_products = steps * self.volume / _MATRIX_VOLUME * size / 2
            need.instructions += 2 * steps
            return
        per_instruction = 4 if self._has_dot else self.half_rate if self._has_halves else 1
        need.instructions += steps * self.footprint.step_work / per_instruction + trips * _TRIP
        if self._has_halves:  # Each run is widened and added to its total.
            need.instructions += trips * 2 * self.results
            need.registers.sums += self.results / 2

    def _operand(self, number: int) -> None:
        operand, schedule = self.footprint.operands[number], self.schedule
        own = [cut for cut in self.axes if not operand.loops.isdisjoint(cut.loops)]
        is_packed, is_gathered = number in schedule.pack, number in schedule.stage
        is_staged = is_gathered or number in schedule.halo
        # Elements per trip of a subgroup's lane or fragments, and per tile of the workgroup.
        used = _distinct(operand, own, [c.unrolled * c.fragment for c in own], not is_gathered)
        spans = [cut.width * cut.serial for cut in own]
        tile = _distinct(operand, own, spans, not is_gathered)
        run, width = self._run(operand, own, is_packed, spans)
        # With prefetch, the last trip fetches its tile again.
        fetches = self.stages + (is_staged and schedule.prefetch and self.stages > 1)
        self._cache_traffic(operand, own, fetches * tile, run, is_gathered)
        is_transposed = False
        if self.is_matrix:
            self._fragment_reads(operand, own, used, is_staged)
        else:
            vector = max((cut.vector for cut in own), default=1)
            read = self._run(operand, own, is_packed, [cut.vector for cut in own])[1]
            read = min(vector, VECTOR_BYTES // operand.itemsize) if is_gathered else read
            self._register_reads(operand, own, used, read, is_packed, is_staged)
            if operand.windows and not is_gathered:
                self.need.registers.windows += used * self._words(operand)
            is_along = any(c.vector > 1 and _steps(operand).get(c.loops[-1]) == 1 for c in own)
            is_transposed = is_gathered and read > 1 and not (is_packed or is_along)
        if is_staged:
            copies = math.ceil(tile / width / (self.subgroups * self.lanes))
            self._copies(operand, copies, fetches, (run, width), is_gathered, is_transposed)
            size = min(operand.itemsize, operand.staged_itemsize)
            self.need.shared_bytes += tile * size * ROW_PADDING

    def _cache_traffic(
        self,
        operand: AccessPattern,
        own: Sequence[Cut],
        elements: float,
        run: int,
        is_gathered: bool,
    ) -> None:
        """Unless a tile holds whole windows and shares them, each tap fetches its pixels again."""
        moved = elements * operand.itemsize * operand.loads
        # Of a sector that is used in part, neighbouring workgroups may use the rest.
        moved *= max(_SECTOR / (run * operand.itemsize), 1) ** 0.5
        taps = {window.tap for window in operand.windows}
        is_box = not is_gathered and all(
            self._tiles(cut) == 1 for cut in own if not taps.isdisjoint(cut.loops)
        )
        extents = self.footprint.extents
        overlaps = (max(extents[w.tap] / abs(w.stride), 1) for w in operand.windows)
        fresh = moved if is_box else moved / math.prod(overlaps)
        self.need.cache_bytes += fresh
        self.need.repeated_bytes += moved - fresh

    def _fragment_reads(
        self, operand: AccessPattern, own: Sequence[Cut], used: float, is_staged: bool
    ) -> None:
        need = self.need
        lines = self.trips * self.subgroups * used * operand.itemsize / _LINE
        need.instructions += lines / 4  # One instruction loads a matrix of four lines.
        if is_staged:
            need.shared_lines += lines
        else:
            need.global_lines += 2 * lines
            need.repeated_bytes += lines * _LINE
            need.loads += lines
        depth = math.prod(cut.fragment for cut in self.reduction)
        side = math.prod(cut.unrolled * cut.fragment for cut in own if cut in self.parallel)
        need.registers.operands += side * depth * operand.itemsize / 4 / self.lanes

    def _register_reads(
        self,
        operand: AccessPattern,
        own: Sequence[Cut],
        used: float,
        width: int,
        is_packed: bool,
        is_staged: bool,
    ) -> None:
        need, size = self.need, operand.itemsize
        elements = self.trips * self.subgroups * used
        loads, distinct_lanes = elements / width, math.prod(self.in_subgroup[cut] for cut in own)
        least_lines = max(width * size / 8, 1)  # Even a broadcast moves 8 bytes a cycle.
        if is_staged:
            need.instructions += loads
            need.shared_lines += loads * max(distinct_lanes * width * size / _LINE, least_lines)
        else:
            adjacent = self._run(operand, own, is_packed, self._subgroup_spans(own))[0]
            lines = max(distinct_lanes * width / min(adjacent, _LINE / size), least_lines)
            need.global_lines += loads * operand.loads * lines
            need.loads += loads * operand.loads
            need.guards += loads * bool(operand.guarded)
        words = self._words(operand)
        need.instructions += elements * (words > size / 4)  # To widen them.
        side = math.prod(cut.unrolled for cut in own if cut in self.parallel)
        need.registers.operands += side * words
        need.registers.hoistable += used * words * (1 if is_staged else self.load_registers)

    def _words(self, operand: AccessPattern) -> float:
        """The registers that an element takes: narrow ones are widened, unless they are packed."""
        is_packed = self._has_dot or self._has_halves
        return operand.itemsize / 4 if is_packed else max(operand.itemsize / 4, 1)

    def _copies(
        self,
        operand: AccessPattern,
        copies: int,
        fetches: int,
        source: tuple[int, int],
        is_gathered: bool,
        is_transposed: bool,
    ) -> None:
        """Each invocation makes `copies` per tile. `source` is as `_run` gives it."""
        need, size, (run, width) = self.need, operand.itemsize, source
        loads = fetches * copies * self.subgroups
        need.loads += loads * operand.loads
        need.guards += loads * bool(operand.guarded) * (1.5 if is_gathered else 1)
        need.global_lines += loads * operand.loads * self.lanes * width / min(run, _LINE / size)
        if is_transposed:  # The elements of a vector are stored one by one.
            need.shared_lines += loads * 2 * width
            need.instructions += loads * width
        else:
            need.shared_lines += loads * self.lanes * width * size / _LINE
            need.instructions += loads
        need.instructions += _COPY_SETUP * copies * self.subgroups
        if operand.windows and any(map(self._is_ragged, self.reduction)):
            need.instructions += loads * _DIVISION
        need.registers.copies += copies
        need.registers.prefetched += copies * max(width * size / 4, 1) * self.schedule.prefetch

    def _is_ragged(self, cut: Cut) -> bool:
        """Whether tiles straddle the innermost of fused loops, so that each lane must divide."""
        sizes = (cut.width, self.footprint.extents[cut.loops[-1]])
        return len(cut.loops) > 1 and self._tiles(cut) > 1 and math.lcm(*sizes) > max(sizes)

    def _epilogue(self) -> None:
        need, footprint, schedule = self.need, self.footprint, self.schedule
        team = math.prod(cut.lanes * cut.subgroups for cut in self.reduction)
        each = self.visits * self.subgroups * self.results
        need.instructions += each * (footprint.result_work + 1) / (team if self.is_matrix else 1)
        need.instructions += _PROLOGUE * self.subgroups
        if self.is_matrix and not schedule.in_matrix:  # The sums pass through shared memory.
            need.shared_lines += 2 * each * self.lanes * 4 / _LINE
            need.instructions += each
            need.barriers += self.visits * self.results / 8 * (team > 1)
        elif team > 1:  # A tree of shuffles, or of dearer exchanges through shared memory.
            rounds, cost = math.log2(team), 1 if schedule.uses_subgroups else 3
            need.shared_lines += each * rounds * cost
            need.instructions += each * rounds * 2 * cost
            need.barriers += rounds
        for access in footprint.writes + footprint.others:
            self._epilogue_access(access)

    def _epilogue_access(self, access: AccessPattern) -> None:
        need, in_matrix = self.need, self.schedule.in_matrix
        own = [cut for cut in self.parallel if not access.loops.isdisjoint(cut.loops)]
        size = 4 if need.is_finished_apart else access.itemsize
        outputs = self.visits * math.prod(cut.width for cut in self.parallel)
        if self.is_matrix:  # A strip is two fragments wide.
            spans = [cut.fragment * (1 if in_matrix else min(cut.unrolled, 2)) for cut in own]
            (run, width), elements = self._run(access, own, False, spans), outputs
            loads = outputs / width / self.lanes
        else:
            run = self._run(access, own, False, self._subgroup_spans(own))[0]
            width = self._run(access, own, False, [cut.vector for cut in own])[1]
            per_subgroup = math.prod(cut.unrolled * self.in_subgroup[cut] for cut in own)
            elements = self.visits * self.subgroups * per_subgroup
            loads = self.visits * self.subgroups * self.results / width
        lines = elements / min(run, _LINE / size)
        is_per_output = len(own) == len(self.parallel)  # As a residual is, and a bias is not.
        need.loads += loads * is_per_output
        if access not in self.footprint.writes:
            need.global_lines += lines * is_per_output
            need.cache_bytes += self.visits * math.prod(cut.width for cut in own) * size
            return
        need.stored_bytes += outputs * size
        need.stored_lines += lines * (not in_matrix)
        need.matrix_stored_lines += lines * in_matrix

    def _subgroup_spans(self, axes: Sequence[Cut]) -> list[int]:
        """The consecutive points of each axis that one instruction of a subgroup touches."""
        return [
            self.in_subgroup[cut] * cut.vector if cut.vector > 1 or cut.unrolled == 1 else 1
            for cut in axes
        ]

    def _run(
        self, access: AccessPattern, own: Sequence[Cut], is_packed: bool, spans: Sequence[int]
    ) -> tuple[int, int]:
        """Of `spans` points along each axis: how many are adjacent, and their widest vector."""
        run = aligned = math.prod(spans) if is_packed else 1
        steps = _steps(access)
        for cut, span in () if is_packed else zip(own, spans, strict=True):
            length = 1
            for name in reversed(cut.loops):
                length *= self.footprint.extents[name] if steps.get(name) == length else 1
            if length > 1:
                others = [step for step in steps.values() if step >= length]
                run = min(span, length)
                aligned = math.gcd(span, length, *others, access.offset.constant)
        return run, math.gcd(aligned, VECTOR_BYTES // access.itemsize)


@functools.lru_cache(maxsize=256)
def _steps(access: AccessPattern) -> dict[str, int]:
    return {name: access.offset.stride(name) for name in access.loops}


def _distinct(
    access: AccessPattern, axes: Sequence[Cut], sizes: Sequence[int], overlap: bool
) -> float:
    """How many elements a tile of these sizes reads, neighbouring windows sharing theirs."""
    total = float(math.prod(sizes))
    alone = {cut.loops[0]: n for cut, n in zip(axes, sizes, strict=True) if len(cut.loops) == 1}
    for w in access.windows if overlap else ():
        if w.output in alone and w.tap in alone:
            outputs, taps = alone[w.output], alone[w.tap]
            places = (outputs - 1) * abs(w.stride) + (taps - 1) * abs(w.dilation) + 1
            total *= min(places / (outputs * taps), 1)
    return total
