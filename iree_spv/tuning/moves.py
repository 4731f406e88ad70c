"""The schedules one step away from a schedule. No move knows the op; `verify` sorts them out."""

from __future__ import annotations

import itertools
from collections.abc import Iterator
from dataclasses import replace

from iree_spv.flow.dispatch import Dispatch
from iree_spv.index import ceil_div
from iree_spv.schedule.model import Axis, Factor, Role, Schedule
from iree_spv.schedule.verify import extent, is_reduction, matrix_axes
from iree_spv.target import Target

_RANK = {Role.WORKGROUP: 0, Role.SERIAL: 1, Role.SUBGROUP: 2, Role.REGISTER: 3}
_RANK |= {Role.INVOCATION: 4, Role.VECTOR: 5, Role.FRAGMENT: 6}  # Where a new factor goes.
_FREE_ROLES = [role for role in Role if role is not Role.FRAGMENT]
_FETCHES = ("broadcast", "stage", "halo")


def neighbours(dispatch: Dispatch, schedule: Schedule, target: Target) -> list[Schedule]:
    named = {name for axis in schedule.axes for name in axis.loops}
    others = [Axis((x.name,)) for x in dispatch.loops if x.name not in named and x.extent > 1]
    whole = replace(schedule, axes=(*others, *schedule.axes))
    moves = (_resized, _traded, _regrouped)
    found = [other for move in moves for other in move(dispatch, whole)]
    found += [*_with_fragments(dispatch, whole, target), *_switched(dispatch, schedule)]
    return [other for other in dict.fromkeys(found) if other not in (schedule, whole)]


def _with_size(schedule: Schedule, number: int, role: Role, size: int) -> Schedule:
    """With one factor of this role on that axis, and no limit; an idle factor is left out."""
    axis = schedule.axes[number]
    roles = [factor.role for factor in axis.factors]
    later = (k for k, other in enumerate(roles) if _RANK[other] > _RANK[role])
    place = roles.index(role) if role in roles else next(later, len(roles))
    factors = [factor for factor in axis.factors if factor.role is not role]
    if size > 1 or role is Role.SUBGROUP:
        factors.insert(place, Factor(role, size))
    return _with_axes(schedule, number, 1, Axis(axis.loops, tuple(factors)))


def _with_axes(schedule: Schedule, first: int, count: int, *axes: Axis) -> Schedule:
    return replace(schedule, axes=(*schedule.axes[:first], *axes, *schedule.axes[first + count :]))


def _resized(dispatch: Dispatch, schedule: Schedule) -> Iterator[Schedule]:
    """One factor larger or smaller. On a reduction, a `workgroup` factor splits it."""
    for (number, axis), role in itertools.product(enumerate(schedule.axes), _FREE_ROLES):
        if role is Role.WORKGROUP and not (axis.has(role) or is_reduction(dispatch, axis)):
            continue
        size = axis.size(role)
        room = ceil_div(extent(dispatch, axis) * (1 if role is Role.WORKGROUP else size), axis.tile)
        snug = [n for n in range(1, min(room, 4 * size + 4) + 1) if -room % n <= room // 10]
        near = [n for n in snug if n < size][-2:] + [n for n in snug if n > size][:3]
        for other in sorted({*near, size // 2, size * 2, size * 4} - {0}):
            if other <= room:
                yield _with_size(schedule, number, role, other)


def _traded(dispatch: Dispatch, schedule: Schedule) -> Iterator[Schedule]:
    """A part of a factor moved to another role on its axis, or to its role on another axis."""
    for number, axis in enumerate(schedule.axes):
        for role, size in ((f.role, f.size) for f in axis.factors if f.role in _FREE_ROLES):
            takers = [(number, other) for other in _FREE_ROLES[1:] if other is not role]
            takers += [(other, role) for other in range(len(schedule.axes)) if other != number]
            parts = sorted({n for n in (2, 3, 4, size) if size % n == 0} - {1})
            for part, (taker, new_role) in itertools.product(parts, takers):
                less = _with_size(schedule, number, role, size // part)
                own = less.axes[taker]
                if taker == number or own.tile * part < 2 * extent(dispatch, own):
                    yield _with_size(less, taker, new_role, own.size(new_role) * part)


def _regrouped(dispatch: Dispatch, schedule: Schedule) -> Iterator[Schedule]:
    """Factors and axes in another order, two axes fused, or a fused one taken apart."""
    for number, axis in enumerate(schedule.axes):
        for k in range(len(axis.factors) - 1):
            factors = list(axis.factors)
            factors[k : k + 2] = factors[k + 1], factors[k]
            yield _with_axes(schedule, number, 1, replace(axis, factors=tuple(factors)))
        for k in range(1, len(axis.loops)):
            outer, inner = Axis(axis.loops[:k]), Axis(axis.loops[k:], axis.factors)
            yield _with_axes(schedule, number, 1, outer, inner)
        kind = is_reduction(dispatch, axis)
        if kind and axis.size(Role.SUBGROUP, Role.INVOCATION) > 1:
            # Whether a team that shares the reduction is made of neighbours or of distant lanes.
            rest = _with_axes(schedule, number, 1).axes
            yield from (replace(schedule, axes=axes) for axes in ((axis, *rest), (*rest, axis)))
        later = [a for a in schedule.axes[number + 1 :] if is_reduction(dispatch, a) == kind]
        for other in later:
            swap = {axis: other, other: axis}
            yield replace(schedule, axes=tuple(swap.get(a, a) for a in schedule.axes))
        for other in later[:1]:
            fused = Schedule((Axis(axis.loops + other.loops, other.factors),))
            for role in dict.fromkeys(factor.role for factor in axis.factors):
                fused = _with_size(fused, 0, role, axis.size(role) * other.size(role))
            axes = [fused.axes[0] if a is other else a for a in schedule.axes if a is not axis]
            yield replace(schedule, axes=tuple(axes))


def _with_fragments(dispatch: Dispatch, schedule: Schedule, target: Target) -> Iterator[Schedule]:
    """The target's other shapes of matrix, on tiles of about the same size."""
    if not schedule.has(Role.FRAGMENT):
        return
    places = [schedule.axes.index(axis) for axis in matrix_axes(dispatch, schedule, target)]
    for shape in target.matrix_shapes:
        other = schedule
        for number, side in zip(places, (shape.m, shape.n, shape.k), strict=True):
            held = schedule.axes[number].size(Role.REGISTER, Role.FRAGMENT)
            other = _with_size(other, number, Role.FRAGMENT, side)
            other = _with_size(other, number, Role.REGISTER, ceil_div(held, side))
        yield other


def _switched(dispatch: Dispatch, schedule: Schedule) -> Iterator[Schedule]:
    """One switch flipped, or one operand packed or fetched in another way."""
    fields = schedule.to_json()
    for name, value in vars(schedule).items():
        if isinstance(value, bool):
            yield Schedule.from_json(fields | {name: not value})
    for number in range(len(dispatch.operands)):
        yield replace(schedule, pack=tuple(sorted(set(schedule.pack) ^ {number})))
        for chosen in (None, *_FETCHES):
            lists = {way: {*getattr(schedule, way)} - {number} for way in _FETCHES}
            if chosen:
                lists[chosen].add(number)
            prefetch = schedule.prefetch and bool(lists["stage"] | lists["halo"])
            changed = {way: sorted(numbers) for way, numbers in lists.items()}
            yield Schedule.from_json(fields | changed | {"prefetch": prefetch})
