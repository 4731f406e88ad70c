"""Where a cooperative matrix lies in memory: rows or columns at one stride, and aligned."""

from __future__ import annotations

from dataclasses import dataclass

from iree_spv.errors import ConfigError
from iree_spv.index import Index, as_index
from iree_spv.ir import expr
from iree_spv.ir.expr import Expr
from iree_spv.kernel import ir
from iree_spv.kernel.ir import VECTOR_BYTES, FlatArray, MatrixStore, MatrixUse
from iree_spv.lower.scope import Scope
from iree_spv.lower.template import Point
from iree_spv.schedule.nest import Subloop
from iree_spv.sizes import divisor, is_fixed, smallest


@dataclass(frozen=True)
class Fragments:
    """The fragments of one buffer; `corner` is the offset of the first element of each."""

    buffer: FlatArray
    version: int
    shape: tuple[int, int, MatrixUse]
    corner: Index
    stride: int
    column_major: bool

    @property
    def last_corner(self) -> int:
        """The highest aligned offset at which a fragment is inside the buffer."""
        lines, length = self.shape[1::-1] if self.column_major else self.shape[:2]
        alignment = min(VECTOR_BYTES // self.buffer.dtype.itemsize, length)
        return (self.buffer.size - (lines - 1) * self.stride - length) // alignment * alignment

    def load(self, point: Point) -> Expr:
        """A fragment that lies wholly in a tile's overhang is read from a clamped address."""
        corner = self._corner(point)
        offset = expr.position(corner)
        if not corner.is_within(self.last_corner + 1):
            offset = expr.apply("minui", offset, expr.position(self.last_corner))
        layout = (self.stride, self.column_major)
        return ir.matrix_load(self.buffer, offset, self.shape, *layout, self.version)

    def store(self, point: Point, value: Expr, guard: Expr = expr.TRUE) -> MatrixStore:
        offset = expr.position(self._corner(point))
        return MatrixStore(self.buffer, offset, value, self.stride, self.column_major, guard)

    def _corner(self, point: Point) -> Index:
        return self.corner.substitute({name: as_index(value) for name, value in point.items()})


def locate(
    scope: Scope, fetched: Expr, rows: Subloop, columns: Subloop, use: MatrixUse
) -> Fragments:
    """The fragments that a `fetch` of the nest's variables reads; a ConfigError if it has none."""
    offset = expr.index_of(fetched.args[0]) if fetched.op == "fetch" else None
    if offset is None:
        raise ConfigError("an operand of fragments must be staged, or a constant that is packed")
    buffer, version = fetched.attr
    offset = scope.place(offset)
    by_row, by_column = offset.coefficient(rows.name), offset.coefficient(columns.name)
    corner = offset - rows.index * by_row - columns.index * by_column
    column_major = by_column != 1
    along, stride, length = (
        (by_row, by_column, rows.size) if column_major else (by_column, by_row, columns.size)
    )
    alignment = min(VECTOR_BYTES // buffer.dtype.itemsize, length)
    found = Fragments(buffer, version, (rows.size, columns.size, use), corner, stride, column_major)
    if (
        not corner.variables.isdisjoint((rows.name, columns.name))
        or along != 1
        or not is_fixed(stride)
        or min(stride, smallest(found.last_corner)) < 0
        or alignment * buffer.dtype.itemsize % 4
        or divisor(corner.divisor, corner.constant, stride) % alignment
    ):
        raise ConfigError(
            f"the fragments of {buffer} do not have adjacent elements in evenly spaced lines that "
            f"start at multiples of {alignment}"
        )
    return found
