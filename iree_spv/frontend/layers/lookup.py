"""Ops that read tensors at positions which they compute, and the gathers built from them."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace

from iree_spv.dtypes import DType
from iree_spv.frontend.layers import algebra, movement
from iree_spv.frontend.layers.scalar import Scalar
from iree_spv.frontend.layers.value import (
    Value,
    broadcast_shapes,
    check_shape,
    require,
)
from iree_spv.index import Index
from iree_spv.ir import build, expr
from iree_spv.ir.graph import Access, Empty, StructuredOp
from iree_spv.sizes import at_most, is_fixed, same, typical


@dataclass(frozen=True)
class Table:
    """A tensor as a formula sees it: `table[i, j]` is an element. Positions are clamped."""

    number: int
    value: Value

    def __getitem__(self, positions: tuple[Scalar | Index | int, ...]) -> Scalar:
        indices = [p.expr if isinstance(p, Scalar) else expr.position(p) for p in positions]
        return Scalar(expr.extract(self.number, self.value.dtype, indices), self.value.unsigned)


def at(index: Index | int) -> Scalar:
    """An index as an i32."""
    return Scalar(expr.position(index))


def generate(
    shape: Sequence[int],
    formula: Callable[..., Sequence[Scalar]],
    inputs: Sequence[Value] = (),
    tables: Sequence[Value] = (),
) -> list[Value]:
    """One op with a result for each scalar of `formula(*elements, *tables)`.

    The inputs broadcast to the shape, and `build.point(shape)` is the element being computed.
    Unlike `apply`, it converts no type.
    """
    check_shape(shape)
    elements = [Scalar(expr.arg(k, x.dtype), x.unsigned) for k, x in enumerate(inputs)]
    scalars = formula(*elements, *[Table(k, table) for k, table in enumerate(tables)])
    op = StructuredOp(
        "linalg.generic",
        build.parallel_loops(shape),
        tuple(build.broadcast_access(x.tensor, shape) for x in inputs),
        tuple(Access(Empty(tuple(shape), s.dtype), build.point(shape)) for s in scalars),
        tuple(scalar.expr for scalar in scalars),
        tuple(table.tensor for table in tables),
    )
    return [Value(result, s.unsigned) for result, s in zip(op.results, scalars, strict=True)]


def fold(
    shape: Sequence[int],
    steps: Sequence[int],
    op: str,
    term: Callable[..., tuple[Scalar, Scalar]],
    tables: Sequence[Value],
    accesses: Sequence[Access] = (),
) -> Value:
    """As `generate`, but each element is the "add" or "max" of a term for each point of `steps`.

    `term(point, *elements, *tables)` gives whether the term counts, and its value. The point is
    `build.point([*shape, *steps])` beyond the shape, and the elements are those of `accesses`.
    """
    check_shape(shape)
    loops = [
        replace(loop, is_reduction=k >= len(shape))
        for k, loop in enumerate(build.parallel_loops([*shape, *steps]))
    ]
    counts, value = term(
        [at(loop.index) for loop in loops[len(shape) :]],
        *[Scalar(expr.arg(k, access.tensor.dtype)) for k, access in enumerate(accesses)],
        *[Table(k, table) for k, table in enumerate(tables)],
    )
    total = Scalar(expr.arg(len(accesses), value.dtype), value.unsigned)
    neutral = algebra.identity(Value(Empty((), value.dtype), value.unsigned), op)
    made = StructuredOp(
        "linalg.generic",
        tuple(loops),
        tuple(accesses),
        (Access(build.splat(neutral, shape), build.point(shape)),),
        (total.call(op, value).where(counts, total).expr,),
        tuple(table.tensor for table in tables),
    )
    return Value(made.result, value.unsigned)


def iota(shape: Sequence[int], axis: int) -> Value:
    """The position along one axis, as i32, shaped to broadcast to `shape`."""
    own = [shape[axis], *[1] * (len(shape) - axis - 1)]
    return generate(own, lambda: [at(build.point(own)[0])])[0]


def from_the_front(position: Scalar, extent: int) -> Scalar:
    """A position as an i32; a negative one counts from the end. One out of range stays so."""
    if position.dtype.bits > 32:
        position = position.clamp(0 if position.unsigned else -extent - 1, extent)
    position = position.to(DType.i32)
    return (position + extent).where(position < 0, position)


def check_alongside(x: Value, positions: Value, axis: int) -> None:
    pairs = enumerate(zip(positions.shape, x.shape, strict=False))
    fits = positions.rank == x.rank and all(k == axis or _fits(n, m) for k, (n, m) in pairs)
    require(fits, f"the positions {positions} do not fit {x} beside axis {axis}")


def _fits(extent: int, room: int) -> bool:
    """Ranges of two inputs that are typically equal are taken to be so always."""
    is_twin = typical(extent) == typical(room) and not is_fixed(extent) and not is_fixed(room)
    return at_most(extent, room) or (same(extent, room) if is_twin else extent <= room)


def take_along(x: Value, positions: Value, axis: int) -> Value:
    """NumPy's `take_along_axis`; the positions may be shorter than `x` along the other axes."""
    axis = x.axis(axis)
    check_alongside(x, positions, axis)
    require(x.tensor.size or not positions.tensor.size, f"{x} has no element to take")
    here = build.point(positions.shape)

    def element(position: Scalar, table: Table) -> list[Scalar]:
        return [table[*here[:axis], from_the_front(position, x.shape[axis]), *here[axis + 1 :]]]

    return generate(positions.shape, element, [positions], [x])[0]


def take_points(x: Value, coordinates: Sequence[Value], batch: int = 0) -> Value:
    """NumPy's `x[i, j]` for the coordinates `i, j`, within each element of `batch` leading axes."""
    points, end = broadcast_shapes(*[c.shape for c in coordinates]), batch + len(coordinates)
    shape = [*points, *x.shape[end:]]
    require(x.tensor.size or 0 in shape, f"{x} has no element to take")
    here = build.point(shape)

    def element(*operands: Scalar | Table) -> list[Scalar]:
        *positions, table = operands
        assert isinstance(table, Table)
        scalars = [position for position in positions if isinstance(position, Scalar)]
        inner = map(from_the_front, scalars, x.shape[batch:])
        return [table[*here[:batch], *inner, *here[len(points) :]]]

    spread = [movement.reshape(c, [*c.shape, *[1] * (x.rank - end)]) for c in coordinates]
    return generate(shape, element, spread, [x])[0]
