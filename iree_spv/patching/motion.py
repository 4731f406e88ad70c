"""How an index moves with one loop: its steady course, and where borders make it leave that."""

from __future__ import annotations

import math
from collections.abc import Mapping
from dataclasses import dataclass
from fractions import Fraction
from functools import cached_property

import numpy as np

from iree_spv.dtypes import Array
from iree_spv.index import (
    Atom,
    Index,
    Minimum,
    Pick,
    Quotient,
    Remainder,
    Variable,
    pick,
    variable,
    weighted_sum,
)

_REACH = 2**14  # Iterations at each end of a loop in which a border may make itself felt.


@dataclass(frozen=True)
class Motion:
    """`steady(loop + period) == steady(loop) + slope * period`, whatever the other loops are.

    `steady` is the index without its clamps and reflections: what it is far from any border.
    """

    index: Index
    steady: Index
    loop: str
    extents: Mapping[str, int]
    slope: Fraction
    period: int

    @staticmethod
    def of(index: Index, loop: str, extents: Mapping[str, int]) -> Motion:
        index = index.substitute({name: Index() for name, n in extents.items() if n == 1})
        steady = _steady(index, loop, {name: n // 2 for name, n in extents.items()})
        return Motion(index, steady, loop, extents, *_slope(steady, loop))

    def leaving(self, first: int, last: int) -> tuple[int, int]:
        """How many iterations at each end of the loop have a steady index outside `first..last`.

        The counts may exceed the loop's extent. The slope must be positive.
        """
        values, phases = self._values(self.steady, self.period), np.arange(self.period)
        advance = int(self.slope * self.period)
        last_below = phases + (first - 1 - values.min(axis=1)) // advance * self.period
        first_above = phases + ((last - values.max(axis=1)) // advance + 1) * self.period
        before, after = last_below.max() + 1, self.extents[self.loop] - first_above.min()
        return max(int(before), 0), max(int(after), 0)

    @cached_property
    def deviations(self) -> tuple[Array, Array] | None:
        """The index's values in the iterations, at each end, that reach its last deviation.

        None if it may deviate far from both ends.
        """
        extent = 0 if self.index == self.steady else self.extents[self.loop]
        if extent > 2 * _REACH:
            inner = {self.loop: variable(self.loop, extent - 2 * _REACH) + _REACH}
            if self.index.substitute(inner) != self.steady.substitute(inner):
                return None
        count = min(extent, 2 * _REACH)
        values, steady = (self._values(it, count, extent) for it in (self.index, self.steady))
        found = np.flatnonzero((values != steady).any(axis=1))
        before = found[found < count // 2].max(initial=-1) + 1
        return values[:before], values[found[found >= count // 2].min(initial=count) :]

    def _values(self, index: Index, count: int, extent: int = 0) -> Array:
        """A row for each of the loop's first `count` iterations, with a column per window tap.

        With an `extent`, the second half are its last iterations.
        """
        others = sorted(self.index.variables - {self.loop})
        shape = [count, *(self.extents[name] for name in others)]
        grid = dict(zip([self.loop, *others], np.indices(shape, sparse=True), strict=True))
        grid[self.loop][count // 2 :] += max(extent - count, 0)
        return np.broadcast_to(index.evaluate(grid), shape).reshape(count, math.prod(shape[1:]))


def _steady(index: Index, loop: str, middle: Mapping[str, int]) -> Index:
    """The index with each minimum over the loop replaced by the side that it takes at `middle`."""

    def of_atom(atom: Atom) -> Index:
        match atom:
            case Quotient():
                return _steady(atom.operand, loop, middle) // atom.divisor
            case Remainder():
                return _steady(atom.operand, loop, middle) % atom.divisor
            case Minimum() if loop in atom.variables:
                sides = (atom.left, atom.right)
                return _steady(
                    min(sides, key=lambda side: int(side.evaluate(middle))), loop, middle
                )
            case Pick():
                return pick(_steady(atom.selector, loop, middle) % len(atom.values), atom.values)
        return Index(((atom, 1),))

    return weighted_sum([(of_atom(atom), c) for atom, c in index.terms], index.constant)


def _slope(index: Index, loop: str) -> tuple[Fraction, int]:
    total, period = Fraction(0), 1
    for atom, coefficient in index.terms:
        if isinstance(atom, Variable):
            total += coefficient * (atom.name == loop)
        elif isinstance(atom, Quotient | Remainder):
            slope, inner = _slope(atom.operand, loop)
            period = math.lcm(period, inner, (slope / atom.divisor).denominator)
            total += coefficient * slope / atom.divisor * isinstance(atom, Quotient)
        elif isinstance(atom, Pick):
            slope, inner = _slope(atom.selector, loop)
            period = math.lcm(period, inner, (slope / len(atom.values)).denominator)
    return total, period
