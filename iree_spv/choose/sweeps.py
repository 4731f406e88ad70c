"""Schedules for a dispatch with earlier sweeps. Each sweep gets the dispatch's own, refitted."""

from __future__ import annotations

import itertools
import math
from dataclasses import replace

import numpy as np

from iree_spv.choose.default import default_schedule
from iree_spv.choose.rules import estimates, has_gpu_rules, rule_schedules
from iree_spv.errors import ConfigError
from iree_spv.flow.dispatch import Dispatch
from iree_spv.flow.footprint import can_pack, footprint_of
from iree_spv.index import ceil_div
from iree_spv.schedule.model import Axis, Factor, Role, Schedule
from iree_spv.schedule.nest import distribute
from iree_spv.schedule.resources import Resources
from iree_spv.schedule.tiling import Tiling
from iree_spv.schedule.verify import extent, is_reduction, verify
from iree_spv.target import Target

_RULES_TRIED = 64
_MAX_LOSS = 1.5  # A tile that suits the last sum may suit an earlier one far less.
_MAX_GROWTH = 2.25  # A sweep may unroll this much more: a 3x3 window against a 2x2 one.
# One dispatch is preferred to a split reduction up to so many cores per workgroup, and for a
# reduction of so few trips, which takes about as long as a launch.
_MAX_IDLENESS = 8
_FEW_TRIPS = 256
_RESIZED = (Role.REGISTER, Role.SERIAL)


def rules_with_sweeps(dispatch: Dispatch, target: Target) -> list[Schedule]:
    """The best of the rules' schedules that suit all sweeps, by the cost of them all."""
    first = list(itertools.islice(rule_schedules(dispatch, target), _RULES_TRIED))
    first = first or [default_schedule(dispatch, target)]
    alike = [it for it in first if it.has(Role.FRAGMENT) == first[0].has(Role.FRAGMENT)]
    found = list(dict.fromkeys(filter(None, (_without_parts(dispatch, s, target) for s in alike))))
    costs = np.array(estimates(dispatch, found, target))
    for number in range(len(dispatch.earlier)):
        sweep = dispatch.sweep(number)
        variants = [_variants(dispatch, sweep, schedule, target) for schedule in found]
        prices = iter(estimates(sweep, [it for own in variants for it in own], target))
        costs += [min(itertools.islice(prices, len(own)), default=np.inf) for own in variants]
    if not has_gpu_rules(target):  # Those rules weigh compile time too: keep their order.
        most = _MAX_LOSS * min(costs, default=0)
        return [it for it, cost in zip(found, costs, strict=True) if cost <= most]
    return [found[k] for k in np.argsort(costs, kind="stable") if costs[k] < np.inf]


def sweep_schedule(dispatch: Dispatch, number: int, schedule: Schedule, target: Target) -> Schedule:
    """The schedule of `dispatch.sweep(number)`, where the dispatch itself has `schedule`.

    Parallel axes, and whatever spreads a reduction over invocations, stay as they are, so each
    invocation holds the same results throughout. A ConfigError if no such schedule is legal.
    """
    sweep = dispatch.sweep(number)
    found, root = _variants(dispatch, sweep, schedule, target), Tiling(dispatch, schedule, target)
    fault = ConfigError("the earlier reduction cannot be tiled alike")
    for k in np.argsort(estimates(sweep, found, target), kind="stable"):
        try:
            verify(sweep, found[k], target)
            Resources([Tiling(sweep, found[k], target), root]).check()
        except ConfigError as error:
            fault = error
        else:
            return found[int(k)]
    raise fault


def _variants(
    dispatch: Dispatch, sweep: Dispatch, schedule: Schedule, target: Target
) -> list[Schedule]:
    pairs = zip(dispatch.reduction_loops, sweep.reduction_loops, strict=True)
    names = {own.name: other.name for own, other in pairs}
    renamed = tuple(
        replace(a, loops=tuple(names.get(x, x) for x in a.loops)) for a in schedule.axes
    )
    choices = [refitted(a, extent(sweep, a)) if is_reduction(sweep, a) else [a] for a in renamed]
    numbers = range(len(sweep.operands))
    options = replace(
        schedule,
        pack=tuple(k for k in schedule.pack if k in numbers and can_pack(sweep, k)),
        broadcast=tuple(k for k in schedule.broadcast if k in numbers),
        stage=tuple(k for k in schedule.stage if k in numbers),
        halo=tuple(k for k in schedule.halo if k in numbers),
    )
    growth = _MAX_GROWTH if has_gpu_rules(target) else 1  # Software drivers compile slowly.
    most = schedule.size(Role.REGISTER, Role.VECTOR) * growth
    variants = [options]
    if schedule.has(Role.FRAGMENT):  # Fragments of packed weights can be loaded from their buffer.
        variants.append(replace(options, stage=tuple(set(options.stage) - set(options.pack))))
    found = [replace(it, axes=axes) for it in variants for axes in itertools.product(*choices)]
    if schedule.halo:  # The sweep's box may be far larger: four times, if it strides by 2.
        found += [it for own in variants for it in _gathered(sweep, replace(own, axes=renamed))]

    def fits(candidate: Schedule) -> bool:
        loops = sum(is_reduction(sweep, a) and a.tile < extent(sweep, a) for a in candidate.axes)
        is_small = candidate.size(Role.REGISTER, Role.VECTOR) <= most
        return is_small and not (candidate.prefetch and loops > 1)

    return list(filter(fits, dict.fromkeys(found)))


def _gathered(sweep: Dispatch, schedule: Schedule) -> list[Schedule]:
    """A halo's schedule as implicit GEMM: one axis of all reduction loops, cut like the first."""
    parallel = [axis for axis in schedule.axes if not is_reduction(sweep, axis)]
    reductions = [axis for axis in schedule.axes if is_reduction(sweep, axis)]
    is_plain = all(axis.size(Role.REGISTER) == axis.span for axis in reductions[1:])
    if not (is_plain and reductions and (loops := footprint_of(sweep).reductions)):
        return []
    fused = Axis(loops, reductions[0].factors)
    options = replace(schedule, stage=schedule.halo + schedule.stage, halo=())
    return [replace(options, axes=(*parallel, it)) for it in refitted(fused, extent(sweep, fused))]


def _without_parts(dispatch: Dispatch, schedule: Schedule, target: Target) -> Schedule | None:
    """The schedule with each reduction whole in a workgroup, unless that would idle the device."""
    axes = [
        replace(axis, factors=tuple(f for f in axis.factors if f.role is not Role.WORKGROUP))
        if is_reduction(dispatch, axis)
        else axis
        for axis in schedule.axes
    ]
    whole = replace(schedule, axes=tuple(axes))
    if whole == schedule:
        return whole
    nest = distribute(dispatch, whole, target)
    is_busy = math.prod(nest.workgroup_count) * _MAX_IDLENESS >= target.cores
    is_short = math.prod(axis.tiles for axis in nest.reduction) <= _FEW_TRIPS
    return whole if is_busy or is_short else None


def refitted(axis: Axis, steps: int) -> list[Axis]:
    """The axis with each size of its unrolled factor that leaves no more overhang than need be."""
    factors = [factor for factor in axis.factors if factor.role is not Role.WORKGROUP]
    if factors and factors[-1].role is Role.VECTOR:
        factors[-1] = Factor(Role.VECTOR, math.gcd(factors[-1].size, steps))
    place = next((k for k, factor in enumerate(factors) if factor.role in _RESIZED), None)
    if place is None:
        place = sum(factor.role not in (Role.VECTOR, Role.FRAGMENT) for factor in factors)
        factors.insert(place, Factor(Role.REGISTER, 1))
    old = factors.pop(place)
    units = ceil_div(steps, math.prod(factor.size for factor in factors))
    sizes = [n for n in range(1, 2 * axis.size(*_RESIZED, Role.VECTOR) + 2) if units % n == 0]
    resized = ([*factors[:place], Factor(old.role, n), *factors[place:]] for n in sizes)
    return [Axis(axis.loops, tuple(own)) for own in resized]
