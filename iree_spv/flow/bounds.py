"""Interval analysis of a dispatch's offsets, those that depend on data included.

The index algebra bounds a `position`. A gather's offset is integer arithmetic on such positions
and on loaded values: it is bounded by its clamps, and by the contents of constant tables.
"""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import NamedTuple

from iree_spv.dtypes import DType
from iree_spv.flow.dispatch import Slot
from iree_spv.ir import expr
from iree_spv.ir.expr import Expr
from iree_spv.sizes import largest, maximum, minimum, smallest


class Interval(NamedTuple):
    """Inclusive bounds of a signed integer, or of a condition as 0 and 1."""

    low: int
    high: int

    @property
    def size(self) -> int:
        return self.high - self.low + 1

    def hull(self, other: Interval) -> Interval:
        return Interval(minimum(self.low, other.low), maximum(self.high, other.high))

    def clamped(self, extent: int) -> Interval:
        return Interval(*(minimum(maximum(bound, 0), extent - 1) for bound in self))


# Each is monotonic in either operand while the other is fixed, so its extremes lie at corners.
_MONOTONIC: dict[str, Callable[[int, int], int]] = {
    "addi": int.__add__,
    "subi": int.__sub__,
    "muli": int.__mul__,
    "minsi": min,
    "maxsi": max,
}


def interval(value: Expr, slots: Sequence[Slot]) -> Interval:
    """The bounds of an integer at the points of the loops."""
    if value.op == "position" and not value.index.is_fixed:
        return Interval(value.index.low, value.index.high)
    found: dict[Expr, Interval] = {}
    for e in expr.walk([value]):
        if not e.dtype.is_float:
            limits = _limits(e.dtype)
            own = _from_operands(e, [found.get(a, limits) for a in e.args], slots)
            found[e] = own if own and own.hull(limits) == limits else limits  # Else it may wrap.
    return found[value]


def _limits(dtype: DType) -> Interval:
    half = 1 << dtype.bits - 1
    return Interval(0, 1) if dtype is DType.i1 else Interval(-half, half - 1)


def _from_operands(e: Expr, args: Sequence[Interval], slots: Sequence[Slot]) -> Interval | None:
    if e.op == "select":
        condition, chosen, otherwise = args
        return chosen if condition.low else chosen.hull(otherwise) if condition.high else otherwise
    if e.op == "cmpi" and e.attr == "slt" and e.args[0].dtype is not DType.i1:
        return Interval(int(args[0].high < args[1].low), int(args[0].low < args[1].high))
    if e.dtype is DType.i1 or any(a.dtype is DType.i1 for a in e.args):
        return None
    if (index := expr.index_of(e)) is not None:
        return Interval(smallest(index.low), largest(index.high))
    if e.op in _MONOTONIC:
        corners = [_MONOTONIC[e.op](a, b) for a in args[0] for b in args[1]]
        return Interval(min(corners), max(corners))
    if e.op in ("extsi", "trunci"):
        return args[0]
    if e.op == "read" and (data := slots[e.attr].storage.data) is not None:
        slot = slots[e.attr]
        low, high = args[0].clamped(slot.size)
        table = data.reshape(-1)[slot.start + low : slot.start + high + 1]
        return Interval(int(table.min()), int(table.max()))
    return None
