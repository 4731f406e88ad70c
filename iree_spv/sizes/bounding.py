"""Lower bounds of polynomials, from which every proof about sizes follows.

Intervals alone would lose that `w` and `w // 2` move together. So the best of these is taken:

| Method                                 | Proves that no value is negative in    |
|----------------------------------------|----------------------------------------|
| Each atom as its excess over its bound | `h * w - h - w + 1`                    |
| Opening an atom of several symbols     | `h * w - h * w // 8 * 8`               |
| Trying all values of one symbol        | `w - w // 2 * 2`                       |
| Taking out that symbol's factor        | `(h - h // 4 * 3) * (w - w // 4 * 3)`  |
"""

from __future__ import annotations

import itertools
import math
from functools import lru_cache
from typing import TYPE_CHECKING, Any, cast

import numpy as np

if TYPE_CHECKING:  # The arithmetic needs bounds, so this module is below it.
    from iree_spv.sizes.polynomial import Monomial, Operation, Size, Symbol

_MAX_LISTED = 2**22  # A symbol with more values is bounded by intervals alone.


@lru_cache(maxsize=8192)
def least(size: Size) -> int:
    """For a size without a constant term."""
    terms, by_excess = size.terms, _by_excess(size, None)
    falling = [(c, m) for m, c in by_excess.items() if c < 0 and m]
    best: int = by_excess[()] + sum(c * math.prod(a.high - a.low for a in m) for c, m in falling)
    mixed = [(m[0], c) for m, c in terms if len(m) == 1 < len(m[0].symbols) and len(terms) > 1]
    for atom, c in sorted(mixed, key=lambda term: -len(term[0].key)):  # The outermost first.
        if (opened := _opened(cast("Operation", atom), c, size - atom.factor * c)) is not None:
            return max(best, opened)
    alone = {atom.symbols for monomial, _ in terms for atom in monomial}
    for (one,) in (it for it in alone if len(it) == 1 and falling):
        if len(one.dim.values) <= _MAX_LISTED:
            lows = [(m, int(np.min(c))) for m, c in _by_excess(size, one).items()]
            rest = sum(c * math.prod(a.factor - a.low for a in m) for m, c in lows)
            factored = _factored(size, one) if len(alone) > 1 else None
            best = max(best, _low(rest), best if factored is None else factored)
    return best


def _low(size: int) -> int:
    return getattr(size, "low", size)


def _opened(atom: Operation, c: int, others: int) -> int | None:
    """A lower bound of `c * atom + others`, from the atom's operands."""
    if atom.kind == "min":
        sides = [_low(c * side + others) for side in (atom.left, atom.right)]
        return min(sides) if c > 0 else max(sides)
    if not isinstance(d := atom.right, int):
        return None
    # x // d is from (x - d + 1) / d to x / d.
    return -(-_low(c * (atom.left - (d - 1) * (c > 0)) + others * d) // d)


def _factored(size: Size, one: Symbol) -> int | None:
    """A lower bound of `f * g + rest`, where `f` has only this symbol, and the others lack it."""
    rows: dict[Monomial, dict[Monomial, int]] = {}
    for monomial, c in size.terms:
        own = tuple(atom for atom in monomial if atom.symbols == {one})
        rows.setdefault(own, {})[tuple(atom for atom in monomial if atom not in own)] = c
    plain = rows.pop((), {})
    first = next(iter(rows.values()))
    unit = {m: c // math.gcd(*first.values()) for m, c in first.items()}
    lead = max(unit, key=len)
    f = {own: row.get(lead, 0) // unit[lead] for own, row in ((*rows.items(), ((), plain)))}
    if not lead or any(rows[own] != {m: c * f[own] for m, c in unit.items()} for own in rows):
        return None
    left, right = (
        sum(c * math.prod(a.factor for a in m) for m, c in it.items()) for it in (f, unit)
    )
    ends = [(_low(it), -_low(-it)) for it in (left, right)]
    return min(a * b for a, b in itertools.product(*ends)) + _low(size - left * right)


def _by_excess(size: Size, listed: Symbol | None) -> dict[Monomial, Any]:
    """The coefficients once each atom stands for its excess over its bound, which is not negative.

    The atoms of `listed` alone go into the coefficients, which become arrays over its values.
    """
    values = {}
    if listed:
        values[listed.name] = np.arange(listed.dim.min, listed.dim.max + 1, listed.dim.step)
    found: dict[Monomial, Any] = {(): 0}
    for monomial, coefficient in size.terms:
        others = [atom for atom in monomial if atom.symbols != {listed}]
        own = math.prod(
            (a.evaluate(values) for a in monomial if a not in others), start=coefficient
        )
        for keeps in itertools.product((False, True), repeat=len(others)):
            kept = tuple(itertools.compress(others, keeps))
            lows = math.prod(atom.low for atom, keep in zip(others, keeps, strict=True) if not keep)
            found[kept] = found.get(kept, 0) + own * lows
    return found
