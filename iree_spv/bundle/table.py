"""The table of integer expressions from which a runtime computes all that depends on sizes.

Each row is an operation on earlier rows, so one pass evaluates it. For `ceil(width / 8)`:

    0  dim 0      1  const 7      2  add 0, 1      3  const 8      4  div 2, 3
"""

from __future__ import annotations

import bisect
import operator
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

from iree_spv import sizes
from iree_spv.errors import BundleError, InputError
from iree_spv.sizes import Dim, Size, Symbol

Row = tuple[Any, ...]  # ("const", value), ("dim", number), or an operation and two rows.
Bounds = tuple[int, int]

OPERATIONS: dict[str, Callable[[int, int], int]] = {
    "add": operator.add,
    "mul": operator.mul,
    "div": operator.floordiv,
    "min": min,
    "max": max,
}
_MOST = 2**63 - 1


@dataclass(frozen=True)
class Range:
    """An axis of an input whose extent a call chooses: `min`, `min + step`, ... up to `max`."""

    input: int
    axis: int
    min: int
    max: int
    step: int

    @property
    def sizes(self) -> Dim:
        return Dim(self.min, self.max, step=self.step)

    def check(self, extent: int, name: str) -> None:
        """`name` is the input's."""
        dim = self.sizes
        if extent not in dim.values:
            split = bisect.bisect(dim.values, extent)
            nearest = dim.values[max(split - 1, 0) : split + 1]
            words = "sizes that work are" if nearest[1:] else "size that works is"
            raise InputError(
                f"axis {self.axis} of input {self.input} ({name!r}) is {extent}, but it takes "
                f"{dim.description}; the nearest {words} {' and '.join(map(str, nearest))}"
            )


def dims_of(shapes: Sequence[Sequence[int]]) -> tuple[list[Range], list[Symbol]]:
    """Each symbol of the inputs' shapes, with the first axis whose extent it is."""
    found: dict[Symbol, Range] = {}
    for number, shape in enumerate(shapes):
        for axis, extent in enumerate(shape):
            for it in sizes.symbols(extent):
                if it.size == extent and it not in found:
                    found[it] = Range(number, axis, it.dim.min, it.dim.values[-1], it.dim.step)
    return list(found.values()), list(found)


def evaluate(rows: Sequence[Row], extents: Sequence[int]) -> list[int]:
    values: list[int] = []
    for name, first, *second in rows:
        if second:
            values.append(OPERATIONS[name](values[first], values[second[0]]))
        else:
            values.append(extents[first] if name == "dim" else first)
    return values


def bounds(rows: Sequence[Row], dims: Sequence[Range]) -> list[Bounds]:
    """Of each row. Refuses a table that 64-bit arithmetic could not evaluate at some size."""
    found: list[Bounds] = []
    for number, row in enumerate(rows):
        try:
            found.append(_bounds(row, found, dims))
        except BundleError as error:
            raise BundleError(f"row {number} of the table of sizes {error}") from None
    return found


def _bounds(row: Row, earlier: Sequence[Bounds], dims: Sequence[Range]) -> Bounds:
    match row:
        case "const", int(value):
            low = high = value
        case "dim", int(number) if 0 <= number < len(dims):
            low, high = dims[number].min, dims[number].max
        case name, int(a), int(b) if name in OPERATIONS and 0 <= min(a, b) <= max(a, b) < len(
            earlier
        ):
            if name == "div" and earlier[b][0] < 1:
                raise BundleError("may divide by less than 1")
            # Each operation is monotonic in either operand, so its extremes are at corners.
            corners = [OPERATIONS[name](x, y) for x in earlier[a] for y in earlier[b]]
            low, high = min(corners), max(corners)
        case _:
            raise BundleError("is no operation on a dim or on earlier rows")
    if max(-low, high) > _MOST:
        raise BundleError("may overflow 64 bits")
    return low, high


class Table:
    """Builds rows, each once."""

    def __init__(
        self, dims: Sequence[Range], rows: Sequence[Row] = (), symbols: Sequence[Symbol] = ()
    ) -> None:
        """`symbols` are the compiler's names for the dims."""
        self.rows: list[Row] = []
        self.bounds: list[Bounds] = []
        self._dims = dims
        self._numbers: dict[Row, int] = {}
        for row in rows:
            self._append(row)
        self._sizes = {it.size: self.row("dim", k) for k, it in enumerate(symbols)}

    def row(self, *row: Any) -> int:
        return self._numbers[row] if row in self._numbers else self._append(row)

    def const(self, value: int) -> int:
        return self.row("const", int(value))

    def size(self, size: int) -> int:
        """The row of a size. Intervals prove less than the compiler, so it may be clamped."""
        low, high = sizes.bounds(size)
        row = self._size(size)
        if self.bounds[row][0] < low:
            row = self.apply("max", row, self.const(low))
        return self.apply("min", row, self.const(high)) if self.bounds[row][1] > high else row

    def _size(self, size: int) -> int:
        if not isinstance(size, Size):
            return self.const(size)
        if size not in self._sizes:
            parts = sizes.split(size)
            assert isinstance(parts, tuple), f"no input gives {parts}"
            name, left, right = parts
            second = self.size(right) if name == "div" else self._size(right)
            self._sizes[size] = self.apply(name, self._size(left), second)
        return self._sizes[size]

    def apply(self, name: str, first: int, *others: int) -> int:
        """The operation on rows, from the left. What the bounds decide takes no row."""
        for second in others:
            a, b = self.bounds[first], self.bounds[second]
            neutral = {"add": (0, 0), "mul": (1, 1), "div": (1, 1)}.get(name)
            low, high = _bounds((name, first, second), self.bounds, self._dims)
            if low == high:
                first = self.const(low)
            elif not neutral and (first == second or a[1] <= b[0] or b[1] <= a[0]):
                first = first if (a[1] <= b[0]) == (name == "min") else second
            elif a == neutral and name in ("add", "mul"):
                first = second
            elif b != neutral:
                first = self.row(name, first, second)
        return first

    def round_up(self, row: int, step: int) -> int:
        steps = self.apply("div", self.apply("add", row, self.const(step - 1)), self.const(step))
        return self.apply("mul", steps, self.const(step))

    def _append(self, row: Row) -> int:
        self.bounds.append(_bounds(row, self.bounds, self._dims))
        self.rows.append(row)
        return self._numbers.setdefault(row, len(self.rows) - 1)
