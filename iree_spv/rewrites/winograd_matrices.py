"""The matrices of Winograd's F(m, 3), derived with exact fractions by Toom-Cook interpolation.

For `m + 2` inputs `d` and 3 taps `g`, the `m` outputs are `output @ ((filter @ g) * (input @ d))`.
"""

from __future__ import annotations

import math
from collections.abc import Sequence
from dataclasses import dataclass
from fractions import Fraction
from functools import cache

Matrix = tuple[tuple[Fraction, ...], ...]

# Besides 0 and infinity, each of these and its negative. Opposite points leave zeros in the
# matrices; powers of two as denominators make the input and output transforms' coefficients exact.
# For m = 4, these have a fraction of the f32 error of the customary 1 and 2.
POINTS = {2: ("1",), 4: ("5/8", "3/2"), 6: ("1/2", "1", "2")}


@dataclass(frozen=True)
class Transforms:
    input: Matrix  # m + 2 by m + 2
    filter: Matrix  # m + 2 by 3
    output: Matrix  # m by m + 2


@cache
def transforms(tile: int) -> Transforms:
    points = [Fraction(0), *(sign * Fraction(p) for p in POINTS[tile] for sign in (1, -1))]
    others = [[q for q in points if q != p] for p in points]
    norms = [math.prod(p - q for q in rest) for p, rest in zip(points, others, strict=True)]
    scaled = zip(_powers(points, 3), [*norms, 1], strict=True)
    return Transforms(
        input=tuple(_polynomial(roots, tile + 2) for roots in (*others, points)),
        filter=tuple(tuple(value / norm for value in row) for row, norm in scaled),
        output=tuple(zip(*_powers(points, tile), strict=True)),
    )


def _powers(points: Sequence[Fraction], count: int) -> Matrix:
    """Rows that evaluate a polynomial at each point, then at infinity."""
    at_infinity = tuple(Fraction(k == count - 1) for k in range(count))
    return (*(tuple(point**k for k in range(count)) for point in points), at_infinity)


def _polynomial(roots: Sequence[Fraction], count: int) -> tuple[Fraction, ...]:
    """The first coefficients, lowest power first, of the monic polynomial with these roots."""
    terms = [Fraction(k == 0) for k in range(count)]
    for root in roots:
        terms = [
            lower - root * own for lower, own in zip([Fraction(0), *terms], terms, strict=False)
        ]
    return tuple(terms)
