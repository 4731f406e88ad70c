"""What one workgroup of a schedule asks of a GPU's core, counted without lowering it."""

from __future__ import annotations

import itertools
import math
from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from iree_spv.flow.footprint import AccessPattern
from iree_spv.index import ceil_div
from iree_spv.kernel.ir import VECTOR_BYTES
from iree_spv.schedule.model import Role
from iree_spv.schedule.tiling import Cut, Number, OperandUse, Tiling, greatest

_LINE, _SECTOR = 128, 32  # Bytes that the caches handle at once, and the least that they move.
_MATRIX_VOLUME = 16**3
# Instructions, about:
_PROLOGUE = 40  # for an invocation to find its tile,
_TRIP = 4  # for a loop's counter and branch,
_COPY_SETUP = 12  # for the two addresses of a copy to shared memory,
_BRANCH = 4  # to skip the store of such a copy,
_DIVISION = 12  # and to take a fused index apart.


@dataclass
class Demand:
    """Counts for one workgroup. Instructions and cache lines are summed over its subgroups."""

    instructions: Number = 0
    loads: Number = 0  # Accesses to buffers, each of which needs an address.
    guards: Number = 0  # Those of them that may meet padding.
    matrix_products: Number = 0  # Of 16x16x16 halves, or the like.
    shared_lines: Number = 0
    global_lines: Number = 0
    cache_bytes: Number = 0
    repeated_bytes: Number = 0  # Read again soon, so perhaps from the L1 cache.
    stored_bytes: Number = 0
    stored_lines: Number = 0
    matrix_stored_lines: Number = 0
    # Waits, one after the other:
    fetches: Number = 0
    prefetches: Number = 0
    barriers: Number = 0

    def add(self, **counts: Number) -> None:
        for name, count in counts.items():
            setattr(self, name, getattr(self, name) + count)


def demand(tiling: Tiling) -> Demand:
    return _Counter(tiling).count()


class _Counter:
    def __init__(self, tiling: Tiling) -> None:
        self.tiling, self.footprint, self.need = tiling, tiling.footprint, Demand()
        self.trips = tiling.trips * tiling.subgroups
        # How many of each axis's invocations share a subgroup; the last axis is the fastest.
        self.in_subgroup, left = {}, tiling.lanes
        for cut in reversed(tiling.axes):
            self.in_subgroup[cut] = np.minimum(cut.lanes, left)
            left = ceil_div(left, cut.lanes)

    def count(self) -> Demand:
        need, tiling = self.need, self.tiling
        self._arithmetic()
        for use in tiling.operands:
            self._operand(use)
        if any(use.is_staged for use in tiling.operands):
            need.prefetches = (
                tiling.fetches * (tiling.fetches > tiling.visits) * tiling.schedule.prefetch
            )
            need.fetches = np.where(need.prefetches, 1, tiling.fetches)
            need.add(barriers=2 * tiling.fetches)
        if self.footprint.reductions and not all(use.is_staged for use in tiling.operands):
            need.fetches = np.maximum(need.fetches, tiling.trips)
        self._epilogue()
        return need

    def _arithmetic(self) -> None:
        tiling, steps = self.tiling, self.trips * self.tiling.unrolled
        if tiling.is_matrix:
            product = tiling.dispatch.product
            assert product and product.stored
            volume = math.prod(cut.fragment for cut in tiling.axes) * product.stored.itemsize / 2
            self.need.add(matrix_products=steps * volume / _MATRIX_VOLUME, instructions=2 * steps)
            return
        per_instruction = np.where(
            tiling.has_dot, 4, np.where(tiling.has_halves, tiling.half_rate, 1)
        )
        widening = 2 * tiling.results * tiling.has_halves  # Of each run, and its addition.
        self.need.add(instructions=steps * self.footprint.step_work / per_instruction)
        self.need.add(instructions=self.trips * (_TRIP + widening))

    def _operand(self, use: OperandUse) -> None:
        tiling, access = self.tiling, use.access
        # With prefetch, the last trip fetches its tile again.
        fetches = tiling.fetches + (use.is_staged and tiling.schedule.prefetch) * (
            tiling.fetches > 1
        )
        self._cache_traffic(use, fetches * use.tile)
        is_transposed = False
        if tiling.is_matrix:
            self._fragment_reads(use)
        else:
            vectors = [cut.vector for cut in use.axes]
            if use.is_gathered:
                width = np.minimum(greatest(vectors), VECTOR_BYTES // access.itemsize)
                along = greatest(c.vector for c in use.axes if access.strides.get(c.loops[-1]) == 1)
                is_transposed = (width > 1) & (along == 1) & (not use.is_packed)
            else:
                width = tiling.contiguous(access, use.axes, vectors, use.is_packed)[1]
            self._register_reads(use, width)
        if use.is_staged:
            self._copies(use, fetches, is_transposed)

    def _cache_traffic(self, use: OperandUse, elements: Number) -> None:
        """Unless a tile holds whole windows and shares them, each tap fetches its pixels again."""
        access, extents = use.access, self.footprint.extents
        # Of a sector that is used in part, neighbouring workgroups may use the rest.
        waste = np.sqrt(np.maximum(_SECTOR / (use.run * access.itemsize), 1))
        moved = elements * access.itemsize * access.loads * waste
        taps = {window.tap for window in access.windows}
        tiles = greatest(self.tiling.tiles[c] for c in use.axes if not taps.isdisjoint(c.loops))
        overlap = math.prod(max(extents[w.tap] / abs(w.stride), 1) for w in access.windows)
        fresh = moved / np.where(use.is_gathered | (tiles > 1), overlap, 1)
        self.need.add(cache_bytes=fresh, repeated_bytes=moved - fresh)

    def _fragment_reads(self, use: OperandUse) -> None:
        lines = self.trips * use.used * use.access.itemsize / _LINE
        self.need.add(instructions=lines / 4)  # One instruction loads a matrix of four lines.
        if use.is_staged:
            self.need.add(shared_lines=lines)
        else:
            self.need.add(global_lines=2 * lines, repeated_bytes=lines * _LINE, loads=lines)

    def _register_reads(self, use: OperandUse, width: Number) -> None:
        access, size, elements = use.access, use.access.itemsize, self.trips * use.used
        loads = elements / width
        together = width * math.prod(self.in_subgroup[cut] for cut in use.axes)
        least_lines = np.maximum(width * size / 8, 1)  # Even a broadcast moves 8 bytes a cycle.
        if use.is_staged:
            lines = np.maximum(together * size / _LINE, least_lines)
            self.need.add(instructions=loads, shared_lines=loads * lines)
        else:
            spans = self._subgroup_spans(use.axes)
            adjacent = self.tiling.contiguous(access, use.axes, spans, use.is_packed)[0]
            lines = np.maximum(together / np.minimum(adjacent, _LINE / size), least_lines)
            self.need.add(global_lines=loads * access.loads * lines, loads=loads * access.loads)
            self.need.add(guards=loads * bool(access.guarded))
        self.need.add(instructions=elements * (use.words > size / 4))  # To widen them.

    def _copies(self, use: OperandUse, fetches: Number, is_transposed: Number) -> None:
        """If transposed, the elements of a vector are stored one by one."""
        tiling, access, size = self.tiling, use.access, use.access.itemsize
        loads, moved = fetches * use.copies * tiling.subgroups, tiling.lanes * use.width
        is_ragged = greatest(map(self._is_ragged, tiling.reduction if access.windows else ()), 0)
        self.need.add(
            loads=loads * access.loads,
            guards=loads * bool(access.guarded) * (1.5 if use.is_gathered else 1),
            global_lines=loads * access.loads * moved / np.minimum(use.run, _LINE / size),
            shared_lines=loads * np.where(is_transposed, 2 * use.width, moved * size / _LINE),
            instructions=loads * (np.where(is_transposed, use.width, 1) + _DIVISION * is_ragged),
        )
        self.need.add(instructions=_COPY_SETUP * use.copies * tiling.subgroups)
        # Where the tile does not divide among the invocations, the spare ones load in vain, and
        # the last store is under a branch.
        has_spare = use.tile / use.width % (tiling.subgroups * tiling.lanes) > 0
        self.need.add(instructions=_BRANCH * has_spare * fetches * tiling.subgroups)

    def _is_ragged(self, cut: Cut) -> Number:
        """Whether tiles straddle the innermost of fused loops, so that each lane must divide."""
        if len(cut.loops) == 1:
            return False
        inner = self.footprint.extents[cut.loops[-1]]
        return (self.tiling.tiles[cut] > 1) & (cut.width % inner > 0) & (inner % cut.width > 0)

    def _epilogue(self) -> None:
        need, tiling, schedule = self.need, self.tiling, self.tiling.schedule
        team = math.prod(cut.lanes * cut.subgroups for cut in tiling.reduction)
        each = tiling.visits * tiling.subgroups * tiling.results
        work = each * (self.footprint.result_work + 1) / (team if tiling.is_matrix else 1)
        need.add(instructions=work + _PROLOGUE * tiling.subgroups)
        if tiling.is_matrix and not schedule.in_matrix:  # The sums pass through shared memory.
            need.add(shared_lines=2 * each * tiling.lanes * 4 / _LINE, instructions=each)
            need.add(barriers=tiling.visits * tiling.results / 8 * (team > 1))
        else:  # A tree of shuffles, or of dearer exchanges through shared memory.
            rounds = np.log2(team)
            moves = each * rounds * (1 if schedule.uses_subgroups else 3)
            need.add(shared_lines=moves, instructions=2 * moves, barriers=rounds)
        for access in self.footprint.writes:
            self._epilogue_access(access, True)
        for access in self.footprint.others:
            self._epilogue_access(access, False)

    def _epilogue_access(self, access: AccessPattern, is_write: bool) -> None:
        tiling, in_matrix = self.tiling, self.tiling.schedule.in_matrix
        own = [cut for cut in tiling.parallel if not access.loops.isdisjoint(cut.loops)]
        size = np.where(tiling.is_finished_apart, 4, access.itemsize)
        is_per_output = len(own) == len(tiling.parallel)  # As a residual is, and a bias is not.
        if not is_write:
            self.need.add(cache_bytes=tiling.visits * math.prod(cut.width for cut in own) * size)
            if not is_per_output:
                return
        outputs = tiling.visits * math.prod(cut.width for cut in tiling.parallel)
        if tiling.is_matrix:  # A strip is two fragments wide.
            spans = [cut.fragment * np.minimum(cut.unrolled, 2 - in_matrix) for cut in own]
            (run, width), elements = tiling.contiguous(access, own, spans, False), outputs
            loads = outputs / width / tiling.lanes
        else:
            run = tiling.contiguous(access, own, self._subgroup_spans(own), False)[0]
            width = tiling.contiguous(access, own, [cut.vector for cut in own], False)[1]
            per_subgroup = math.prod(cut.unrolled * self.in_subgroup[cut] for cut in own)
            elements = tiling.visits * tiling.subgroups * per_subgroup
            loads = tiling.visits * tiling.subgroups * tiling.results / width
        lines = elements / np.minimum(run, _LINE / size)
        kind = "matrix_stored_lines" if in_matrix else "stored_lines"
        self.need.add(**{kind if is_write else "global_lines": lines})
        self.need.add(loads=loads * is_per_output, stored_bytes=outputs * size * is_write)

    def _subgroup_spans(self, axes: Sequence[Cut]) -> list[Number]:
        """The consecutive points of each axis that one instruction of a subgroup touches."""
        return [
            np.where((cut.vector > 1) | self._is_dense(cut), self.in_subgroup[cut] * cut.vector, 1)
            for cut in axes
        ]

    def _is_dense(self, cut: Cut) -> Number:
        """Whether neighbouring invocations take neighbouring points: nothing is unrolled inside."""
        factors = (
            f for it in self.tiling.schedule.axes if it.loops == cut.loops for f in it.factors
        )
        inner = itertools.takewhile(lambda f: f.role is not Role.INVOCATION, reversed([*factors]))
        return math.prod(factor.size for factor in inner) == 1
