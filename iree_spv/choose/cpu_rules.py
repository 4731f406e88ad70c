"""Rules for software drivers, where a load costs as much as dozens of multiply-adds.

A workgroup is little more than one subgroup. Its lanes go along one axis, what they share is
loaded once and broadcast, and each holds as large a register tile as repays the driver's compile.
A short reduction may instead be unrolled whole, inside a loop over results: the weights are then
loaded once for all of that loop, and no sums are carried. Where private arrays can keep either
factor of a product, that is the best form for long reductions too, which are then cut into parts.
"""

from __future__ import annotations

import math
from collections.abc import Iterator, Sequence
from dataclasses import replace

import numpy as np

from iree_spv.choose import cost
from iree_spv.flow.dispatch import Dispatch
from iree_spv.flow.footprint import AccessPattern, Footprint, footprint_of
from iree_spv.index import ceil_div, round_up
from iree_spv.schedule.model import Axis, Schedule, axis
from iree_spv.schedule.tiling import QUAD, Cut, Number, can_swap
from iree_spv.target import Target

CALLS = 1000  # The driver's compile time is weighed against this many runs.
_MAX_COMPILE = {"swiftshader": 0.45e9, "lavapipe": 0.25e9}  # Nanoseconds.
_TUNERS_PATIENCE = 1.5  # The runners-up that a tuner tries may take so many times as long.
_MAX_UNROLL = 32
_FEW_UNROLLS = 12  # The search prices every combination, so beyond this many factors per axis
_SMALL_UNROLL = 8  # it skips the larger ones that neither fill vectors nor divide the extent.
_TILED_AXES = 3
_REDUCTION_AXES = 4
_CACHE_LINE = 64  # Elements that one workgroup should write in a row, lest cores share lines.
_LONG_REDUCTION = 8192  # Steps per invocation beyond which a reduction is cut into parts.
_MAX_PARTS = 65535
_SHORT_REDUCTION = 128  # Steps that may be unrolled whole.
_MAX_SERIAL = 64  # Trips of a loop over results: its part of the image should stay in the cache.
_NARROW = 16  # Fewer elements fill no cache line.
_STATIONARY_STEPS = 256  # In one part, at most,
_PARTIAL_RESULTS = 2**22  # unless the parts would then have more results than this.
_STATIONARY_SERIAL = 1024  # Copying the factor takes as long as twenty trips.
_DISPATCH = 1e5  # Nanoseconds to add up parts, beside the work: a launch, and a share of a compile.
_WORKGROUPS_PER_CORE = 8  # With fewer, cores wait for each other at the end.

Loops = tuple[str, ...]


def schedules(dispatch: Dispatch, target: Target, per_layout: int) -> list[Schedule]:
    """The best few register tiles for each choice of the lanes' axis, best first."""
    footprint = footprint_of(dispatch)
    parallel = footprint.runs(footprint.parallel)
    is_free = dispatch.reductions is not None
    reductions = _reduction_axes(footprint) if is_free else [footprint.reductions]
    if is_free and footprint.reductions and not footprint.pinned:
        choices = [*parallel, max(reductions, key=footprint.extent)]
    else:
        choices = [run for run in parallel if footprint.pinned.isdisjoint(run)]
    # Lanes that lie side by side in the result come first, and so win a tie.
    choices = sorted(choices, key=lambda run: run[-1] not in footprint.parallel[-1:])
    found = [
        ranked
        for lanes in choices
        for looped in _looped_axes(footprint, parallel, lanes, target)
        for ranked in _tiles(dispatch, parallel, reductions, lanes, looped, target, per_layout)
    ]
    return [schedule for _, schedule in sorted(found, key=lambda ranked: ranked[0])]


def _reduction_axes(footprint: Footprint) -> list[Loops]:
    """Only one axis is cut into parts, so the others must be short; and the grid stays small."""
    runs = footprint.runs(footprint.reductions)
    others = footprint.extent(footprint.reductions) // max(map(footprint.extent, runs), default=1)
    are_many = len(runs) > _REDUCTION_AXES and not footprint.pinned
    return [footprint.reductions] if others > _LONG_REDUCTION or are_many else runs


def _looped_axes(
    footprint: Footprint, parallel: list[Loops], lanes: Loops, target: Target
) -> list[list[Loops]]:
    """No axis, and those along which a factor of a product with weights stays the same."""
    weights = [operand for operand in footprint.operands if operand.can_pack]
    if not (weights and lanes in parallel and not footprint.pinned):
        return [[]]
    found: list[list[Loops]] = [[]]
    if kept := _stationary(footprint, lanes, target):
        found.append([run for run in parallel[::-1] if kept.loops.isdisjoint(run)])
    elif footprint.extent(footprint.reductions) <= _SHORT_REDUCTION:
        runs = [run for run in parallel if all(it.loops.isdisjoint(run) for it in weights)]
        # Other workgroups would fetch the same cache lines again, a whole loop later.
        if footprint.extent(lanes) < _NARROW and len(parallel) > len(runs) + 1:
            runs = [run for run in runs if parallel.index(run) == len(parallel) - 2]
        found.append(sorted(runs, key=lambda run: -footprint.extent(run))[:1])
    return found if found[-1] else [[]]


def _stationary(footprint: Footprint, lanes: Loops, target: Target) -> AccessPattern | None:
    """The factor that lanes do not share, if they share the other and arrays can keep it."""
    factors = [footprint.operands[number] for number in footprint.factors]
    own = [it for it in factors if not it.loops.isdisjoint(lanes)]
    is_possible = target.has_quirk("quick_private_arrays") and footprint.reductions
    return own[0] if is_possible and len(own) == 1 < len(factors) else None


def _stationary_unrolls(
    dispatch: Dispatch, run: Loops, usual: list[int], looped: list[Loops], longest: Loops
) -> list[int]:
    """A few sums that share the streamed factor, and the steps that one part might take."""
    footprint = footprint_of(dispatch)
    if run[0] in footprint.parallel:
        is_shared = any(footprint.operands[k].loops.isdisjoint(run) for k in footprint.factors)
        most = cost.TIGHT_SUMS if is_shared and run not in looped else 1
        return [n for n in usual if n <= most] or usual[:1]
    if run != longest:
        return usual
    extent, most = footprint.extent(run), _PARTIAL_RESULTS // footprint.extent(footprint.parallel)
    if dispatch.reductions is None or len(dispatch.passes) > 1:  # Parts would take those apart.
        most = 1
    fewest = ceil_div(footprint.extent(footprint.reductions), _STATIONARY_STEPS)
    counts = range(fewest, min(4 * fewest, most) + 1) or [max(most, 1)]
    shares = [ceil_div(extent, parts) for parts in counts]
    if len(even := [n for n in shares if extent % n == 0]) > 1:
        shares = shares[:1]
    return sorted({*even, *(round_up(n, k) for n in shares for k in (QUAD, 4 * QUAD))})


def _score(
    footprint: Footprint, cuts: list[Cut], options: Schedule, target: Target, patience: float
) -> Number:
    """Run time with a share of the compile time, and a steep rise where that is too long."""
    found = cost.count(footprint, cuts, options, target)
    compile_time = cost.compile_time(found, target)
    over = np.maximum(compile_time / _MAX_COMPILE[target.rules] / patience, 1) ** 2
    adding = _DISPATCH * (math.prod(cut.parts for cut in cuts) > 1)
    return (cost.run_time(found, target) + adding + compile_time / CALLS) * over


def _tiles(
    dispatch: Dispatch,
    parallel: list[Loops],
    reductions: list[Loops],
    lanes: Loops,
    looped: list[Loops],
    target: Target,
    most: int,
) -> Iterator[tuple[float, Schedule]]:
    """The `most` best schedules with the lanes along one axis, each with its score.

    A workgroup loops along the `looped` axes, around a reduction that is unrolled whole.
    """
    footprint, is_free = footprint_of(dispatch), dispatch.reductions is not None
    runs = [run for run in parallel if run != lanes] + [lanes] * (lanes in parallel) + reductions
    tiled = _worth_tiling(footprint, parallel, lanes)
    spread = dict.fromkeys(runs, 1) | {lanes: target.subgroup_size or 1}
    choices = [_unrolls(footprint, run, spread[run], run in tiled + reductions) for run in runs]
    if looped:
        choices[len(parallel) :] = [[footprint.extent(run)] for run in reductions]
    longest = max(reductions, key=footprint.extent, default=())
    if is_kept := bool(looped and _stationary(footprint, lanes, target)):
        pairs = zip(runs, choices, strict=True)
        choices = [_stationary_unrolls(dispatch, *pair, looped, longest) for pair in pairs]
    options = _options(footprint, lanes, target)
    grid = np.meshgrid(*choices, indexing="ij", sparse=True)
    cuts = [
        Cut(run, unrolled, np.gcd(unrolled, _widest(footprint, run, lanes)), lanes=spread[run])
        for run, unrolled in zip(runs, grid, strict=True)
    ]
    if reductions and can_swap(footprint, runs[-1], options, target):
        unrolled, vector = cuts[-1].unrolled, cuts[-1].vector
        vector = np.where(unrolled % QUAD, vector, np.gcd(unrolled // QUAD, vector))
        cuts[-1] = replace(cuts[-1], vector=vector)
    if is_free and reductions:
        cut = cuts[runs.index(longest)]
        parts = ceil_div(footprint.extent(footprint.reductions), _LONG_REDUCTION * cut.lanes)
        parts = _tile_count(footprint, cut) if is_kept else min(parts, _MAX_PARTS)
        cuts[runs.index(longest)] = replace(cut, parts=parts)
    for number in map(runs.index, looped):
        serial = _serial_trips(footprint, cuts[number], cuts, is_kept, target)
        cuts[number] = replace(cuts[number], serial=serial)
    total = _score(footprint, cuts, options, target, _TUNERS_PATIENCE if most > 1 else 1)
    if lanes[-1] not in footprint.parallel[-1:]:
        total = total * _scattering(footprint, cuts)
    shape = [len(choice) for choice in choices]
    total = np.broadcast_to(total, shape).ravel()
    for flat in np.argsort(total, kind="stable")[:most] if most > 1 else [np.argmin(total)]:
        picked = [_picked(cut, shape, np.unravel_index(flat, shape)) for cut in cuts]
        workgroups = math.prod(_tile_count(footprint, cut) for cut in picked[: len(parallel)])
        spare = workgroups // (_WORKGROUPS_PER_CORE * target.cores)
        axes = [_axis(footprint, cut, lanes, spare) for cut in picked]
        yield float(total[flat]), replace(options, axes=tuple(axes))


def _picked(cut: Cut, shape: Sequence[int], place: tuple[Number, ...]) -> Cut:
    """The cut at one place in the grid of tiles."""
    sizes = (cut.unrolled, cut.vector, cut.serial, cut.parts)
    unrolled, vector, serial, parts = (int(np.broadcast_to(it, shape)[place]) for it in sizes)
    return replace(cut, unrolled=unrolled, vector=vector, serial=serial, parts=parts)


def _tile_count(footprint: Footprint, cut: Cut) -> Number:
    return ceil_div(footprint.extent(cut.loops), cut.span)


def _serial_trips(
    footprint: Footprint, cut: Cut, cuts: list[Cut], is_kept: bool, target: Target
) -> Number:
    """Even shares of an axis's tiles, as long as leave enough workgroups."""
    own = _tile_count(footprint, cut)
    others = math.prod(
        _tile_count(footprint, it) if it.loops[0] in footprint.parallel else it.parts
        for it in cuts
        if it is not cut and it.loops
    )
    wanted = ceil_div((2 if is_kept else _WORKGROUPS_PER_CORE) * target.cores, others)
    most = (_STATIONARY_SERIAL if is_kept else _MAX_SERIAL) // math.prod(it.serial for it in cuts)
    return ceil_div(own, np.maximum(ceil_div(own, np.maximum(most, 1)), wanted))


def _scattering(footprint: Footprint, cuts: list[Cut]) -> Number:
    """A factor for lanes whose results lie apart. The counts do not show the cache lines that
    they waste, which are most where an invocation has only one or two adjacent elements."""
    last = footprint.parallel[-1:]
    runs = [(cut.unrolled * cut.serial, cut.loops) for cut in cuts if cut.loops[-1:] == last]
    waste = sum((n < footprint.extent(loops)) * 0.5 / n**2 for n, loops in runs)
    return 1 + np.maximum(waste, 0.05)


def _options(footprint: Footprint, lanes: Loops, target: Target) -> Schedule:
    numbered = list(enumerate(footprint.operands))
    shared = [k for k, o in numbered if o.loads and o.loops and o.loops.isdisjoint(lanes)]
    return Schedule(
        pack=tuple(k for k, operand in numbered if operand.can_pack and not operand.windows),
        broadcast=tuple(shared) if "subgroup_ballot" in target.features else (),
        chain=bool(footprint.reductions),
    )


def _axis(footprint: Footprint, cut: Cut, lanes: Loops, spare: int) -> Axis:
    """`spare` is how many workgroups may merge into one before the cores run short of them."""
    outer = {"workgroup": cut.parts, "serial": cut.serial}
    inner = {"register": cut.unrolled // cut.vector, "vector": cut.vector}
    if cut.loops != lanes:
        return axis(cut.loops, **outer, **inner)
    tiles = _tile_count(footprint, cut)
    most = 1 if lanes[0] in footprint.reductions else min(_CACHE_LINE // cut.span, spare)
    subgroups = max((n for n in range(1, most + 1) if tiles % n == 0), default=1)
    return axis(cut.loops, **outer, subgroup=subgroups, invocation=cut.lanes, **inner)


def _worth_tiling(footprint: Footprint, parallel: list[Loops], lanes: Loops) -> list[Loops]:
    """The lanes' axis, the innermost axis of each operand's own, then others from the inside."""
    order = [lanes] * (lanes in parallel) + parallel[::-1]
    kinds = {tuple(run[0] in o.loops for o in footprint.operands): run for run in order[::-1]}
    kinds.pop((True,) * len(footprint.operands), None)  # Along such an axis no load is shared.
    order.sort(key=lambda run: (run != lanes, run not in kinds.values()))
    return [run for run in dict.fromkeys(order) if footprint.pinned.isdisjoint(run)][:_TILED_AXES]


def _unrolls(footprint: Footprint, run: Loops, lanes: int, is_tiled: bool) -> list[int]:
    """The unroll factors worth trying: for each number of tiles, the one that wastes least."""
    extent = ceil_div(footprint.extent(run), lanes)
    if not footprint.pinned.isdisjoint(run):
        return [extent]
    sizes = range(1, min(extent, _MAX_UNROLL if is_tiled else 1) + 1)
    if run and (window := footprint.pooled.get(run[-1])):  # An invocation pools what it holds.
        return sorted({round_up(n, window) for n in _evenly(extent, sizes, lanes)})
    if (
        not run or run[0] in footprint.reductions
    ):  # An overhang costs guards, so it is a last resort.
        whole = [n for n in sizes if extent % n == 0]
        return whole if len(whole) > 2 else sorted({*whole, *(n for n in sizes if n in (4, 8))})
    return _evenly(extent, sizes, lanes)


def _evenly(extent: int, sizes: range, lanes: int) -> list[int]:
    """Of the sizes that need equally many tiles, the least; thinned out where there are many."""
    even = [n for n in sizes if n == ceil_div(extent, ceil_div(extent, n))]
    if len(even) > _FEW_UNROLLS:
        even = [n for n in even if n <= _SMALL_UNROLL or n % 4 == 0 or extent % n == 0]
    return sorted({*even, *(n + n % 2 for n in even if lanes > 1 and n > 1)})  # Even, for vectors.


def _widest(footprint: Footprint, run: Loops, lanes: Loops) -> int:
    """The widest vector that helps along an axis: some access must have its elements adjacent."""
    accesses = footprint.operands + footprint.others + footprint.writes
    if run == lanes and any(a.can_pack and run[-1] in a.loops for a in accesses):
        return 4
    is_adjacent = bool(run) and any(
        a.offset.coefficient(run[-1]) == 1 for a in accesses if not a.can_pack
    )
    return math.gcd(footprint.extent(run), 4) if is_adjacent else 1
