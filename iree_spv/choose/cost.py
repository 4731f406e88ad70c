"""The cost model for software drivers: count what a schedule makes a subgroup do, and price it.

It ranks schedules; it does not predict times. Counts may be NumPy arrays, so that a rule prices a
whole grid of register tiles at once.
"""

from __future__ import annotations

import math
from collections.abc import Sequence
from dataclasses import dataclass, fields, replace

import numpy as np

from iree_spv.flow.footprint import AccessPattern, Footprint
from iree_spv.index import ceil_div
from iree_spv.schedule.model import Schedule
from iree_spv.schedule.tiling import (
    QUAD,
    Cut,
    Number,
    can_swap,
    distinct,
    epilogue_trips,
    is_stationary,
)
from iree_spv.target import Target


@dataclass
class Work:
    """Counts of instructions, each for a whole subgroup; or the price of each."""

    arithmetic: Number = 0
    carried: Number = 0  # Accumulators handed from one trip to the next.
    loaded: Number = 0  # Elements that differ between lanes.
    uniform: Number = 0  # Elements that all lanes load alike.
    addresses: Number = 0
    guards: Number = 0
    broadcasts: Number = 0
    shared: Number = 0  # Elements read from or written to shared memory.
    barriers: Number = 0
    stored: Number = 0
    launches: Number = 0

    def priced(self, prices: Work) -> Number:
        return sum(getattr(self, f.name) * getattr(prices, f.name) for f in fields(self))

    def plus(self, other: Work, times: Number) -> Work:
        """With `other` done so many times."""
        pairs = zip(vars(self).values(), vars(other).values(), strict=True)
        return Work(*(a if isinstance(b, int) and not b else a + b * times for a, b in pairs))


@dataclass(frozen=True)
class Estimate:
    trip: Work  # One trip of the innermost loop,
    trips: Number
    rest: Work  # and all that is outside it.
    visits: Number  # Of the epilogue.
    workgroups: Number
    accesses: Number  # Loads and stores in the code.
    instructions: Number  # Arithmetic in the code.
    is_tight: Number  # Whether a trip uses each stationary element once, and spills little.


# Nanoseconds on SwiftShader and on lavapipe, and bytes of SwiftShader's machine code. They are from
# fits to timed kernels: see docs/performance.md.
_PRICE_LIST = {
    "arithmetic": (0.65, 0.52, 16),
    "carried": (2.3, 0.5, 100),
    "loaded": (7.5, 2.2, 410),
    "uniform": (8, 0.8, 340),
    "addresses": (1.9, 3.8, 120),
    "guards": (6.5, 1.3, 60),
    "broadcasts": (2.7, 0.4, 68),
    "shared": (10, 8, 330),
    "barriers": (200, 200, 0),
    "stored": (8.8, 10, 290),
    "launches": (120, 130, 100),
}
_SWIFTSHADER, _LAVAPIPE, _CODE_BYTES = (
    Work(**{kind: row[column] for kind, row in _PRICE_LIST.items()}) for column in range(3)
)
PRICES = {"swiftshader": _SWIFTSHADER, "lavapipe": _LAVAPIPE}
_COMPILE_PRICES = {"swiftshader": (1.1e5, 4.7e3), "lavapipe": (1.1e5, 1.3e3)}
_CACHE_EDGE = 20  # The larger, the more abruptly code slows down as it outgrows the cache.
_MATRIX_SPEEDUP = 4
_SWAP = 1.5  # In place of a broadcast, as arithmetic: three of four lanes need one, and a spill.
_NEXT_VISIT = 0.2  # A further trip of a loop over results, as a share of a launch.
_PARTIAL_STORE = 3  # Another dispatch loads a part, and stores the sum.
_TIGHT = 0.6  # A factor on the loads and arithmetic of a tight trip,
TIGHT_SUMS = 10  # which has at most so many sums.
_UNPACK = 4  # Instructions that take a narrow element out of its word and widen it.
_ATOMIC_STORE = 3  # A store of less than a word may need two atomics.


def run_time(found: Estimate, target: Target) -> Number:
    prices = PRICES[target.rules]
    trip, rest = found.trip.priced(prices), found.rest.priced(prices)
    eased = replace(found.trip, guards=0, broadcasts=0).priced(prices)
    trip = trip - found.is_tight * (1 - _TIGHT) * eased
    if cache := target.instruction_cache:
        loop = found.trip.priced(_CODE_BYTES)
        kernel = loop + found.rest.priced(_CODE_BYTES) / found.visits
        loop = np.where(found.trips > found.visits, loop, kernel)
        trip, rest = trip * _fetching(loop / cache), rest * _fetching(kernel / cache)
    total = found.trips * trip + rest
    return total / found.workgroups * np.ceil(found.workgroups / target.cores)


def _fetching(fullness: Number) -> Number:
    """A factor on the time of code that repeats: a half if the instruction cache holds it."""
    return 1 - 0.5 / (1 + fullness**_CACHE_EDGE)


def compile_time(found: Estimate, target: Target) -> Number:
    """About how many nanoseconds a software driver takes.

    Its register allocator goes through the code once for each loaded value that it cannot place.
    """
    per_instruction, per_pair = _COMPILE_PRICES[target.rules]
    return per_instruction * found.instructions + per_pair * found.accesses**2


def count(footprint: Footprint, axes: Sequence[Cut], options: Schedule, target: Target) -> Estimate:
    """Instruction counts for these tile sizes. `options` says only how operands are supplied."""
    named = {name for cut in axes for name in cut.loops}
    axes = [
        *axes,
        *(Cut((name,)) for name in footprint.parallel + footprint.reductions if name not in named),
    ]
    reduction = [cut for cut in axes if not set(cut.loops).isdisjoint(footprint.reductions)]
    parallel = [cut for cut in axes if not set(cut.loops).isdisjoint(footprint.parallel)]
    size = target.subgroup_size or 32

    def tiles(cut: Cut) -> Number:
        return np.ceil(footprint.extent(cut.loops) / cut.width / cut.serial)

    lanes = math.prod(cut.lanes for cut in axes)
    subgroups = math.prod(cut.subgroups for cut in axes) * ceil_div(lanes, size)
    parts = math.prod(cut.parts for cut in reduction)
    workgroups = math.prod(tiles(cut) for cut in parallel) * parts
    launches = workgroups * subgroups
    visits = launches * math.prod(cut.serial for cut in parallel)
    stages = visits * np.ceil(math.prod(tiles(cut) for cut in reduction) / parts)
    trips = stages * math.prod(cut.serial for cut in reduction)
    outputs = math.prod(cut.unrolled for cut in parallel)
    steps = outputs * math.prod(cut.unrolled for cut in reduction) * footprint.step_work
    volume = math.prod(cut.fragment for cut in axes)
    results = outputs * max(math.prod(cut.fragment for cut in parallel) // size, 1)

    work = Work(arithmetic=visits * results * footprint.result_work)
    work.launches = launches + (visits - launches) * _NEXT_VISIT
    trip = Work(arithmetic=steps * max(volume / size / _MATRIX_SPEEDUP, 1))
    trip.carried = (1 - visits / trips) * outputs * footprint.accumulators
    accesses: Number = 0
    is_tight: Number = False
    rolled = epilogue_trips(footprint, axes, target)
    for write in footprint.writes:
        width = _vector(footprint, write, parallel, False)
        stores = results / _per_word(write, width)
        if f"storage{8 * write.itemsize}" not in target.features:
            stores = stores * np.where(width * write.itemsize < 4, _ATOMIC_STORE, 1)
        work.stored = work.stored + visits * stores * np.where(parts > 1, _PARTIAL_STORE, 1)
        work.addresses = work.addresses + visits * results / width
        accesses = accesses + stores / rolled
    for number, operand in enumerate(footprint.operands):
        own = [cut for cut in axes if not operand.loops.isdisjoint(cut.loops)]
        needed = distinct(operand, own, [cut.unrolled * cut.fragment for cut in own])
        is_uniform = all(cut.lanes == 1 for cut in own)
        # Lanes that share an operand load vectors of it only along the reduction.
        is_shared = number in options.broadcast
        along = [cut for cut in own if not is_shared or cut.loops[0] in footprint.reductions]
        per_word = _per_word(operand, _vector(footprint, operand, along, number in options.pack))
        fetching = Work()  # In each trip, unless no loop moves the operand.
        if operand.itemsize < 4 and volume == 1:
            fetching.arithmetic = needed * _UNPACK
        if number in options.stage + options.halo:
            held = distinct(operand, own, [cut.span for cut in own], number in options.halo)
            copied = np.ceil(held / size / subgroups)
            work.shared = work.shared + stages * copied
            trip.shared = trip.shared + needed / (size if volume > 1 else 1)
            work.barriers = 2 * stages
            place, times, loads, is_uniform = work, stages, copied, False
            accesses = accesses + needed
        elif is_shared:
            is_swapped = bool(reduction) and can_swap(
                footprint, reduction[-1].loops, options, target
            )
            is_swapped = is_swapped and reduction[-1].unrolled // reduction[-1].vector % QUAD == 0
            fetching.arithmetic = fetching.arithmetic + is_swapped * needed * _SWAP
            fetching.broadcasts = np.logical_not(is_swapped) * needed / per_word
            place, times, loads, is_uniform = fetching, 1, np.ceil(needed / per_word / size), False
        else:
            place, times, loads = fetching, 1, needed / per_word
        width = _vector(footprint, operand, own, number in options.pack) / per_word
        _add_loads(place, operand, times * loads, width, is_uniform)
        stays = (trips == visits) & (visits > launches) & (math.prod(c.serial for c in own) == 1)
        trip, work = trip.plus(fetching, 1 - stays), work.plus(fetching, stays * launches)
        loads = np.where(stays, needed / per_word, loads)
        if np.any(is_kept := is_stationary(footprint, number, axes, options, target)):
            elements = math.prod(cut.unrolled for cut in own)
            work.stored = work.stored + is_kept * launches * elements
            work = work.plus(fetching, is_kept * launches * (elements / needed - 1))
            loads = np.where(is_kept, 2 * math.prod(cut.vector for cut in own), loads)
            is_few = (elements == steps) & (outputs <= TIGHT_SUMS) & bool(options.broadcast)
            is_tight = is_tight | (is_kept & is_few)
        accesses = accesses + loads * operand.loads
    for other in footprint.others:
        own = [cut for cut in parallel if not other.loops.isdisjoint(cut.loops)]
        loads = math.prod(cut.unrolled for cut in own)
        times = np.where(math.prod(cut.serial for cut in own) == 1, launches, visits)
        _add_loads(work, other, times * loads, _vector(footprint, other, own, False), False)
        accesses = accesses + loads / (rolled if len(own) == len(parallel) else 1)
    if (spread := math.prod(cut.lanes * cut.subgroups for cut in reduction)) > 1:
        work.shared = work.shared + visits * outputs * 2 * math.log2(spread)
    selects = results * (rolled - 1) / rolled
    work.arithmetic = work.arithmetic + visits * rolled * selects
    instructions = steps + results * footprint.result_work / rolled + selects
    return Estimate(trip, trips, work, visits, workgroups, accesses, instructions, is_tight)


def _vector(
    footprint: Footprint, access: AccessPattern, axes: Sequence[Cut], is_packed: bool
) -> Number:
    width = 1
    for cut in axes:
        if is_packed:
            width = np.maximum(width, cut.vector)
        elif access.offset.coefficient(cut.loops[-1]) == 1:
            width = np.maximum(width, np.gcd(cut.vector, footprint.extent(cut.loops)))
    return width


def _per_word(access: AccessPattern, width: Number) -> Number:
    """The elements of a vector that share a 32-bit word, and so a load, a guard and a broadcast."""
    return np.minimum(width, max(4 // access.itemsize, 1))


def _add_loads(
    work: Work, access: AccessPattern, elements: Number, width: Number, is_uniform: bool
) -> None:
    elements = elements * access.loads
    if is_uniform:
        work.uniform = work.uniform + elements
    else:
        work.loaded = work.loaded + elements
        work.addresses = work.addresses + elements / width
    work.guards = work.guards + (elements if access.guarded else 0)
