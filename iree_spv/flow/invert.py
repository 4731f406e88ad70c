"""Invert an access: from an element of a tensor to the one point of the loops that reads it.

This is what lets a consumer run inside its producer's loops, behind any transpose, reshape, slice
or unpack.
"""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass

from iree_spv.index import Atom, Index, Quotient, Remainder, linearize, weighted_sum
from iree_spv.ir import expr
from iree_spv.ir.expr import Expr
from iree_spv.ir.graph import Loop
from iree_spv.sizes import at_most, largest


@dataclass(frozen=True)
class Inverse:
    """The reader's loops as functions of the element, and whether the element is read at all."""

    point: dict[str, Index]
    guard: Expr


def invert(
    loops: Sequence[Loop], indices: Sequence[Index], shape: Sequence[int], element: Sequence[Index]
) -> Inverse | None:
    """Solve `indices(point) == element`; None unless each point reads an element of its own."""
    if not all(map(Index.is_within, indices, shape)):
        return None
    by_axis = list(zip(indices, element, strict=True))
    flat = [(linearize(indices, shape), linearize(element, shape))]
    for equations in (by_axis, flat):
        point = _solve(loops, equations)
        if point is not None:
            inside = [expr.within(point[loop.name], loop.extent) for loop in loops]
            met = [expr.within(left.substitute(point) - right, 1) for left, right in equations]
            return Inverse(point, expr.all_of(inside + met))
    return None


def _solve(loops: Sequence[Loop], equations: list[tuple[Index, Index]]) -> dict[str, Index] | None:
    """Read each left side as a number whose digits are pieces of the loop counters."""
    digits: dict[str, list[tuple[int, int, Index]]] = {loop.name: [] for loop in loops}
    shifts: dict[str, int] = {}
    for left, right in equations:
        terms = sorted(left.terms, key=lambda term: -largest(abs(term[1])))
        rest = right - left.low
        for k, (atom, weight) in enumerate(terms):
            below = sum(abs(c) * a.high for a, c in terms[k + 1 :])
            piece = _piece(atom)
            if piece is None or not at_most(below + 1, abs(weight)):
                return None
            value = rest // abs(weight)
            rest %= abs(weight)
            name, shift, place = piece
            if shifts.setdefault(name, shift) != shift:
                return None
            digits[name].append((place, atom.high + 1, value if weight > 0 else atom.high - value))
    point = {}
    for loop in loops:
        covered = 1
        for place, radix, _ in sorted(digits[loop.name], key=lambda digit: largest(digit[0])):
            if place != covered:
                return None
            covered *= radix
        shift = shifts.get(loop.name, 0)
        if not at_most(loop.extent + shift, covered):
            return None
        parts = ((value, place) for place, _, value in digits[loop.name])
        point[loop.name] = weighted_sum(parts, -shift)
    return point


def _piece(atom: Atom) -> tuple[str, int, int] | None:
    """The parts of `(variable + shift) // place % radix`, in which each step is optional."""
    place, number = 1, Index(((atom, 1),))
    if isinstance(atom, Remainder):
        number = atom.operand
    match number.terms, number.constant:
        case ((Quotient() as inner, 1),), 0:
            place, number = inner.divisor, inner.operand
    name = (number - number.constant).name
    return (name, number.constant, place) if name else None
