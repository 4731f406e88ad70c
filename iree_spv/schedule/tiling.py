"""What a schedule gives each workgroup and invocation to do, counted without lowering it.

Factors' sizes may be NumPy arrays of one shape. The schedule then stands for many, and every count
is an array too. That is how the rules weigh thousands of schedules at once.
"""

from __future__ import annotations

import math
from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import Any, TypeAlias

import numpy as np

from iree_spv.flow.dispatch import Dispatch
from iree_spv.flow.footprint import AccessPattern, Footprint, footprint_of
from iree_spv.index import ceil_div
from iree_spv.kernel.ir import VECTOR_BYTES
from iree_spv.schedule.model import Axis, Role, Schedule
from iree_spv.target import Target

Number: TypeAlias = Any  # A number, or an array of them.

QUAD = 4  # The lanes among which a swap moves values.

_ROLLED_STEPS = _ROLLED_RESULTS = 64  # The least that a rolled epilogue needs of each.
_STATIONARY_ELEMENTS = 32  # Fewer stay loose values.
_TRIPS = (4, 5, 6, 7, 3, 2)
_HELD = (Role.REGISTER, Role.VECTOR, Role.FRAGMENT)  # The results of one invocation or subgroup.
_CUT_ROLES = (
    Role.VECTOR,
    Role.SERIAL,
    Role.INVOCATION,
    Role.SUBGROUP,
    Role.FRAGMENT,
    Role.WORKGROUP,
)


@dataclass(frozen=True, eq=False)
class Cut:
    """An axis of a schedule, as the product of its factors of each role."""

    loops: tuple[str, ...]
    unrolled: Number = 1
    vector: Number = 1  # The part of `unrolled` that is a vector.
    serial: Number = 1
    lanes: Number = 1
    subgroups: Number = 1
    fragment: int = 1
    parts: Number = 1

    @cached_property
    def width(self) -> Number:
        """The elements that a workgroup works on at one time."""
        return self.unrolled * self.lanes * self.subgroups * self.fragment

    @cached_property
    def span(self) -> Number:
        return self.width * self.serial


def cuts(schedule: Schedule) -> list[Cut]:
    return [
        Cut(axis.loops, axis.size(Role.REGISTER, Role.VECTOR), *map(axis.size, _CUT_ROLES))
        for axis in schedule.axes
    ]


class Tiling:
    """Counts for one workgroup of a dispatch's root stage."""

    def __init__(self, dispatch: Dispatch, schedule: Schedule, target: Target) -> None:
        self.dispatch, self.schedule, self.target = dispatch, schedule, target
        self.footprint = footprint = footprint_of(dispatch)
        named = {name for axis in schedule.axes for name in axis.loops}
        loops = footprint.parallel + footprint.reductions
        self.axes = axes = [*(Cut((name,)) for name in loops if name not in named), *cuts(schedule)]
        reductions = {loop.name for loop in dispatch.reduction_loops}
        self.reduction = [cut for cut in axes if cut.loops[0] in reductions]
        self.parallel = [cut for cut in axes if cut.loops[0] not in reductions]
        self.is_matrix = schedule.has(Role.FRAGMENT)

        # Products of bytes go four to an instruction, and those of halves two.
        product, features = dispatch.product, target.features
        is_bytes = bool(product and product.stored and product.stored.itemsize == 1)
        self.has_dot: Number = False
        if is_bytes and "integer_dot_product" in features:
            self.has_dot = greatest(cut.vector for cut in self.reduction) >= 4
        self.has_halves: Number = False
        if product and product.half_runs and "float16" in features and not self.is_matrix:
            self.has_halves = greatest(cut.vector for cut in self.parallel) > 1

        invocations = math.prod(cut.lanes for cut in axes)
        self.lanes: Number = target.lanes
        self.half_rate: Number = 2
        if target.has_quirk("paired_waves"):
            self.half_rate = 1 + (self.has_halves & (invocations > target.lanes))
            self.lanes = target.lanes * self.half_rate
        teams = math.prod(cut.subgroups for cut in axes)
        self.subgroups = teams * ceil_div(invocations, self.lanes)
        self.invocations = teams * (target.lanes if schedule.uses_subgroups else invocations)

        self.tiles = {cut: ceil_div(footprint.extent(cut.loops), cut.span) for cut in axes}
        self.parts = math.prod(np.minimum(c.parts, self.tiles[c]) for c in self.reduction)
        self.workgroups = math.prod(self.tiles[cut] for cut in self.parallel) * self.parts
        self.visits = math.prod(cut.serial for cut in self.parallel)  # Of the epilogue.
        depth = ceil_div(math.prod(self.tiles[cut] for cut in self.reduction), self.parts)
        self.fetches = self.visits * depth  # Of a staged operand's tile.
        self.trips = self.fetches * math.prod(cut.serial for cut in self.reduction)
        self.unrolled = math.prod(cut.unrolled for cut in axes)
        held = math.prod(cut.unrolled * cut.fragment for cut in self.parallel)
        self.results = held // target.lanes if self.is_matrix else held  # Of each invocation.

    @cached_property
    def is_finished_apart(self) -> Number:
        """Whether a second dispatch adds up parts, or pools."""
        return (self.parts > 1) | np.logical_not(holds_windows(self.dispatch, self.schedule))

    @cached_property
    def operands(self) -> list[OperandUse]:
        """Those that are read from memory."""
        patterns = enumerate(self.footprint.operands)
        return [OperandUse(self, number) for number, pattern in patterns if pattern.loads]

    def contiguous(
        self, access: AccessPattern, axes: Sequence[Cut], spans: Sequence[Number], is_packed: bool
    ) -> tuple[Number, Number]:
        """Of `spans` points along each axis: how many are adjacent, and their widest vector."""
        most = VECTOR_BYTES // access.itemsize
        if is_packed:
            return (run := math.prod(spans)), _widest_vector(run, most)
        for cut, span in zip(reversed(axes), reversed(spans), strict=True):
            length = 1
            for name in reversed(cut.loops):
                length *= self.footprint.extents[name] if access.strides.get(name) == length else 1
            if length > 1:
                others = [stride for stride in access.strides.values() if stride >= length]
                aligned = math.gcd(most, length, *others, access.offset.constant)
                return np.minimum(span, length), _widest_vector(span, aligned)
        return 1, 1


class OperandUse:
    """How much of an operand a workgroup and its invocations read."""

    def __init__(self, tiling: Tiling, number: int) -> None:
        schedule = tiling.schedule
        self.number, self.access = number, tiling.footprint.operands[number]
        self.axes = axes = [c for c in tiling.axes if not self.access.loops.isdisjoint(c.loops)]
        self.is_packed, self.is_gathered = number in schedule.pack, number in schedule.stage
        self.is_staged = self.is_gathered or number in schedule.halo
        # Elements per trip of an invocation or a subgroup's fragments, and per tile.
        held, spans = [cut.unrolled * cut.fragment for cut in axes], [cut.span for cut in axes]
        self.used = distinct(self.access, axes, held, not self.is_gathered)
        self.tile = distinct(self.access, axes, spans, not self.is_gathered)
        self.run, self.width = tiling.contiguous(self.access, axes, spans, self.is_packed)
        self.copies: Number = 0  # Vectors that each invocation copies to shared memory per tile.
        if self.is_staged:
            self.copies = np.ceil(self.tile / self.width / (tiling.subgroups * tiling.lanes))
        # The registers that an element takes: narrow ones are widened, unless they stay packed.
        words = self.access.itemsize / 4
        self.words = np.where(tiling.has_dot | tiling.has_halves, words, max(words, 1))


def distinct(
    access: AccessPattern, axes: Sequence[Cut], sizes: Sequence[Number], overlap: bool = True
) -> Number:
    """How many elements a tile of these sizes reads, neighbouring windows sharing theirs."""
    total = math.prod(sizes)
    alone = {cut.loops[0]: n for cut, n in zip(axes, sizes, strict=True) if len(cut.loops) == 1}
    for w in access.windows if overlap else ():
        if w.output in alone and w.tap in alone:
            outputs, taps = alone[w.output], alone[w.tap]
            span = (outputs - 1) * abs(w.stride) + (taps - 1) * abs(w.dilation)
            places = span // math.gcd(w.stride, w.dilation) + 1
            total = total * np.minimum(places / (outputs * taps), 1)
    return total


def can_swap(footprint: Footprint, loops: Sequence[str], options: Schedule, target: Target) -> bool:
    """Whether a broadcast becomes swaps, where `loops` are the last reduction axis.

    Its `register` factor must also be a multiple of `QUAD`. See lower/swaps.py.
    """
    shared = (footprint.operands[number].loops for number in options.broadcast)
    is_used = any(not it.isdisjoint(loops) for it in shared)
    return is_used and footprint.is_f32_product and target.has_quad_subgroups


def is_stationary(
    footprint: Footprint, number: int, axes: Sequence[Cut], options: Schedule, target: Target
) -> Number:
    """Whether an operand waits in a private array for a loop's trips. See lower/stationary.py."""
    is_own = number not in options.broadcast + options.stage + options.halo
    if not (is_own and number in footprint.factors and target.has_quirk("quick_private_arrays")):
        return False
    loops = footprint.operands[number].loops
    reduction = [cut for cut in axes if cut.loops[0] in footprint.reductions]
    own = [cut for cut in axes if cut in reduction or not loops.isdisjoint(cut.loops)]
    is_still = greatest(cut.serial for cut in own) == 1
    for cut in reduction:
        is_still = is_still & (cut.width * cut.parts >= footprint.extent(cut.loops))
    is_still = is_still & set(footprint.reductions).issubset(n for c in reduction for n in c.loops)
    is_reused = greatest(cut.serial for cut in axes) > 1
    return is_still & is_reused & (math.prod(cut.unrolled for cut in own) >= _STATIONARY_ELEMENTS)


def epilogue_trips(footprint: Footprint, axes: Sequence[Cut], target: Target) -> Number:
    """The trips of the loop in which an invocation stores its results. See lower/rolled.py.

    Selecting the results costs little only after a long reduction.
    """
    parallel = [cut for cut in axes if not set(cut.loops).isdisjoint(footprint.parallel)]
    is_long = footprint.extent(footprint.reductions) >= _ROLLED_STEPS
    if not (is_long and target.has_quirk("branching_stores")) or footprint.pooled:
        return 1
    trips = greatest(trips_through(cut.unrolled // cut.vector) for cut in parallel)
    return np.where(math.prod(cut.unrolled for cut in parallel) >= _ROLLED_RESULTS, trips, 1)


def trips_through(rows: Number) -> Number:
    """A divisor of up to 7: each result is selected from that many. It is 1 if there is none."""
    return np.select([rows % n == 0 for n in _TRIPS], _TRIPS, 1)


def holds_windows(dispatch: Dispatch, schedule: Schedule) -> Number:
    """Whether each invocation has whole windows of the dispatch's pools among its accumulators.

    If not, the schedule is still legal, and the planner gives the pools dispatches of their own.
    """
    pooled, is_matrix = dispatch.pool_sizes, schedule.has(Role.FRAGMENT)
    sides = [a for a in schedule.axes if a.size(Role.FRAGMENT) > 1 and pooled.keys() & a.loops]
    holds: Number = len(sides) < 2 and not (pooled and schedule.in_matrix)
    for name, size in pooled.items():
        axis = next((axis for axis in schedule.axes if name in axis.loops), Axis((name,)))
        wide = [loop for loop in axis.loops if dispatch.extents[loop] != 1]
        if wide[-1] != name or (len(wide) > 1 and dispatch.extents[name] % size != 0):
            return False
        held: Number = 1  # By the factors inside the last one that spreads or loops.
        for factor in axis.factors:
            # A matrix kernel's epilogue finds a window in one factor.
            grown = factor.size * (1 if is_matrix else held) if factor.role in _HELD else 1
            held = np.where(factor.size > 1, grown, held)
        holds = holds & (held % size == 0) & (axis.tile % size == 0)
    return holds


def greatest(numbers: Any, default: Number = 1) -> Number:
    for number in numbers:
        default = np.maximum(default, number)
    return default


def _widest_vector(length: Number, most: int) -> Number:
    """The greatest power of two that divides both; `most` is one."""
    return np.minimum(length & -length, most)
