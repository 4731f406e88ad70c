"""Many schedules of one form as a table: each factor's size is a column, and a row is a choice."""

from __future__ import annotations

import itertools
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass, replace
from functools import lru_cache

import numpy as np

from iree_spv.index import ceil_div
from iree_spv.schedule.model import Axis, Factor, Role, Schedule, axis
from iree_spv.schedule.tiling import Number


@dataclass(frozen=True)
class Choices:
    """`a * b` has every row of `a` with every row of `b`, and `a[mask]` only some of its own."""

    axes: tuple[Axis, ...] = ()
    count: int = 1

    @staticmethod
    def of(loops: str | tuple[str, ...], **sizes: Number) -> Choices:
        """One axis, with a factor per role. Each size is a number for all rows, or a column."""
        sizes = {role: it if isinstance(it, int) else np.asarray(it) for role, it in sizes.items()}
        factors = tuple(Factor(Role(role), size) for role, size in sizes.items())
        count = next((len(it) for it in sizes.values() if isinstance(it, np.ndarray)), 1)
        return Choices((Axis((loops,) if isinstance(loops, str) else loops, factors),), count)

    def __mul__(self, other: Choices) -> Choices:
        own, others = np.indices((self.count, other.count)).reshape(2, -1)
        return self[own].beside(other[others])

    def __getitem__(self, rows: Number) -> Choices:
        if np.asarray(rows).dtype == bool:
            rows = np.flatnonzero(np.broadcast_to(rows, self.count))
        return Choices(tuple(_rows(it, rows) for it in self.axes), len(rows))

    def beside(self, *others: Choices) -> Choices:
        """With further axes, row by row."""
        return replace(self, axes=sum((it.axes for it in others), self.axes))

    def size(self, *roles: Role) -> Number:
        return Schedule(self.axes).size(*roles)

    def schedule(self, options: Schedule) -> Schedule:
        return replace(options, axes=self.axes)


def every(sides: Iterable[Choices]) -> Choices:
    found = Choices()
    for side in sides:
        found *= side
    return found


def row(schedules: Schedule, number: int) -> Schedule:
    """One of the schedules that a table stands for."""
    axes = [
        axis(it.loops, **{f.role.value: int(f.size) for f in _rows(it, number).factors})
        for it in schedules.axes
    ]
    return replace(schedules, axes=tuple(axes))


def tables(schedules: Sequence[Schedule]) -> Iterator[tuple[list[int], Schedule]]:
    """Undo `row`: a table for each form among the schedules, with the numbers of its rows."""
    forms: dict[object, list[int]] = {}
    for number, it in enumerate(schedules):
        roles = [
            (a.loops, a.limit, a.size(Role.FRAGMENT), *[f.role for f in a.factors]) for a in it.axes
        ]
        forms.setdefault((replace(it, axes=()), *roles), []).append(number)

    def joined(*axes: Axis) -> Axis:
        factors = []
        for own in zip(*(it.factors for it in axes), strict=True):
            sizes = [factor.size for factor in own]
            column: Number = np.array(sizes) if len(set(sizes)) > 1 else sizes[0]
            factors.append(Factor(own[0].role, column))
        return replace(axes[0], factors=tuple(factors))

    for numbers in forms.values():
        axes = tuple(map(joined, *(schedules[k].axes for k in numbers)))
        yield numbers, replace(schedules[numbers[0]], axes=axes)


def columns(*values: Sequence[int]) -> Number:
    """Every combination of the values, as a column for each."""
    return np.array(list(itertools.product(*values)), int).reshape(-1, len(values)).T


@lru_cache(maxsize=1024)
def blocks(extent: int, unit: int, workers: Sequence[int], unrolls: Sequence[int]) -> Number:
    """Workers and unroll factors, for tiles of `unit` times both, unless less would do as well."""
    count, unroll = columns(workers, unrolls)
    tiles: Number = ceil_div(ceil_div(extent, unit), count * unroll)
    is_less = (count < count[:, None]) & (unroll == unroll[:, None])
    is_less |= (count == count[:, None]) & (unroll < unroll[:, None])
    is_needed = ~(is_less & (tiles <= tiles[:, None])).any(axis=1)
    return count[is_needed], unroll[is_needed]


def _rows(of: Axis, rows: Number) -> Axis:
    def picked(size: Number) -> Number:
        return size[rows] if isinstance(size, np.ndarray) else size

    return Axis(of.loops, tuple(Factor(f.role, picked(f.size)) for f in of.factors))
