"""Layers that only move elements. All but `gather` are index arithmetic, which fuses for free."""

from __future__ import annotations

import itertools
import math
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass

from iree_spv import sizes
from iree_spv.dtypes import Array, DType
from iree_spv.frontend.layers.scalar import Scalar
from iree_spv.frontend.layers.value import (
    Value,
    broadcast_shapes,
    check_shape,
    known,
    require,
    same_type,
)
from iree_spv.index import Index, as_index, ceil_div, maximum, minimum
from iree_spv.ir import build, expr
from iree_spv.ir.expr import Expr
from iree_spv.ir.graph import Access
from iree_spv.sizes import same, same_shape


@dataclass(frozen=True)
class Span:
    """`count` positions, as a `range` has them; but the numbers may be run-time sizes."""

    start: int
    count: int
    step: int = 1

    @staticmethod
    def of(it: range | Span) -> Span:
        """In one form, so that equal positions make equal spans."""
        count = len(it) if isinstance(it, range) else it.count
        return Span(0 if count == 0 else it.start, count, 1 if count in (0, 1) else it.step)


def view(x: Value, shape: Sequence[int], indices: Sequence[Index]) -> Value:
    """The value whose element at `build.point(shape)` is `x[indices]`, which is in range."""
    access = Access(x.tensor, tuple(indices))
    return x.holding(build.compute("linalg.generic", shape, [access], lambda element: element))


def reshape(x: Value, shape: Sequence[int]) -> Value:
    """One extent may be -1: it takes what the others leave."""
    fits = all(extent > 0 or extent >= -1 for extent in shape)
    known = math.prod(extent for extent in shape if extent != -1)
    fits = fits and list(shape).count(-1) <= (known > 0)
    full = [x.tensor.size // (known or 1) if extent == -1 else extent for extent in shape]
    fits = fits and same(math.prod(full), x.tensor.size)
    require(fits, f"{x} cannot be reshaped to {list(shape)}")
    return x.holding(build.reshape(x.tensor, full))


def squeeze(x: Value, axes: Sequence[int]) -> Value:
    """Drop axes of extent 1."""
    dropped = {x.axis(axis) for axis in axes}
    fits = all(same(x.shape[k], 1) for k in dropped)
    require(fits, f"axes {list(axes)} of {x} must have extent 1")
    return reshape(x, [extent for axis, extent in enumerate(x.shape) if axis not in dropped])


def along(x: Value, axis: int, rank: int) -> Value:
    """A vector shaped to broadcast along one axis of a value of that rank."""
    return reshape(x, [x.tensor.size, *[1] * (rank - axis - 1)])


def transpose(x: Value, permutation: Sequence[int]) -> Value:
    axes = [x.axis(axis) for axis in permutation]
    require(sorted(axes) == list(range(x.rank)), f"{list(permutation)} does not permute {x}")
    return x if axes == sorted(axes) else x.holding(build.transpose(x.tensor, axes))


def move_axis(x: Value, source: int, destination: int) -> Value:
    axes = list(range(x.rank))
    axes.insert(x.axis(destination), axes.pop(x.axis(source)))
    return transpose(x, axes)


def broadcast(x: Value, shape: Sequence[int]) -> Value:
    shape = tuple(shape)
    check_shape(shape)
    fits = same_shape(broadcast_shapes(x.shape, shape), shape)
    require(fits, f"{x} does not broadcast to {list(shape)}")
    if x.shape == shape:
        return x
    return view(x, shape, build.broadcast_access(x.tensor, shape).indices)


def concat(values: Sequence[Value], axis: int) -> Value:
    require(values, "there is nothing to concatenate")
    same_type(*values)
    axis = values[0].axis(axis)
    first, *others = ((v.rank, *v.shape[:axis], *v.shape[axis + 1 :]) for v in values)
    fits = all(same_shape(first, own) for own in others)
    require(fits, f"{list(values)} may differ only along axis {axis}")
    parts = [value.tensor for value in values if value.shape[axis]] or [values[0].tensor]
    return values[0].holding(build.concat(parts, axis) if len(parts) > 1 else parts[0])


def stack(values: Sequence[Value], axis: int) -> Value:
    """Concatenate along a new axis."""
    require(values, "there is nothing to stack")
    at = values[0].filled(0, [1] * (values[0].rank + 1)).axis(axis)
    return concat([reshape(x, [*x.shape[:at], 1, *x.shape[at:]]) for x in values], at)


def split(x: Value, axis: int, parts: Sequence[int]) -> list[Value]:
    axis = x.axis(axis)
    fits = same(sum(parts), x.shape[axis]) and all(size >= 0 for size in parts)
    require(fits, f"axis {axis} of {x} cannot be split into parts of sizes {list(parts)}")
    starts = itertools.accumulate(parts, initial=0)
    return [take(x, {axis: part}) for part in map(Span, starts, parts)]


def take(x: Value, ranges: Mapping[int, range | Span]) -> Value:
    """Keep these positions of these axes."""
    whole = [Span(0, extent) for extent in x.shape]
    kept = [Span.of(ranges.get(axis, positions)) for axis, positions in enumerate(whole)]
    if kept == whole:
        return x
    offsets, counts = [it.start for it in kept], [it.count for it in kept]
    check_shape(counts)
    return x.holding(build.extract_slice(x.tensor, offsets, counts, [it.step for it in kept]))


def flip(x: Value, axis: int) -> Value:
    return take(x, {axis: Span(x.shape[axis] - 1, x.shape[axis], -1)})


def clamped_ranges(x: Value, *settings: Sequence[int]) -> dict[int, Span]:
    """For lists of axes, starts, ends and steps, as in Python's slices; but going backwards from
    before the first element starts at that element, as in ONNX."""

    def span(extent: int, start: int, end: int, step: int) -> Span:
        def clamped(place: int, least: int) -> int:
            place = place + extent if place < 0 else place
            return sizes.minimum(sizes.maximum(place, least), extent - (step < 0))

        first, stop = clamped(start, 0), clamped(end, -(step < 0))
        return Span.of(Span(first, sizes.maximum(ceil_div(stop - first, step), 0), step))

    return {axis: span(x.shape[axis], *rest) for axis, *rest in zip(*settings, strict=True)}


def check_positions(x: Value, axis: int, positions: Value) -> Array | None:
    """The positions if they are known while compiling; then they must lie inside the axis."""
    require(not positions.dtype.is_float, f"positions must be integers, not {positions.type}")
    data = known(positions) if positions.tensor.size else None
    if data is not None:
        low, high = int(data.min()), int(data.max())
        fits = -x.shape[axis] <= low and high < x.shape[axis]
        require(fits, f"positions from {low} to {high} do not fit axis {axis} of {x}")
    return data


def gather(x: Value, positions: Value, axis: int) -> Value:
    """NumPy's `take`. Negative positions count from the end; those out of range are refused
    if they are known while compiling, and else clamped."""
    axis = x.axis(axis)
    fixed = check_positions(x, axis, positions)
    shape = (*x.shape[:axis], *positions.shape, *x.shape[axis + 1 :])
    require(x.shape[axis] or 0 in shape, f"axis {axis} of {x} has no element to take")
    here, end = build.point(shape), axis + positions.rank
    if fixed is not None and fixed.min() == fixed.max():
        only = as_index(int(fixed.min()) + x.shape[axis] * int(fixed.min() < 0))
        return view(x, shape, [*here[:axis], only, *here[end:]])

    def body(element: Expr) -> Expr:
        position = Scalar(element, positions.unsigned).to(DType.i32)
        indices = [expr.position(index) for index in (*here[:axis], *here[end:])]
        indices.insert(axis, (position + x.shape[axis]).where(position < 0, position).expr)
        return expr.extract(0, x.dtype, indices)

    inputs = [Access(positions.tensor, here[axis:end])]
    return x.holding(build.compute("linalg.generic", shape, inputs, body, [x.tensor]))


def pad(x: Value, low: Sequence[int], high: Sequence[int], value: Value) -> Value:
    """Surround `x` with a value of one element. A negative amount crops."""
    same_type(x, value)
    require(value.tensor.size == 1, f"the padding value must be one number, not {value}")
    if all(amount == 0 for amount in (*low, *high)):
        return x
    check_shape([a + extent + b for a, extent, b in zip(low, x.shape, high, strict=True)])
    return x.holding(build.pad(x.tensor, low, high, reshape(value, ()).tensor))


def pad_from_inside(x: Value, low: Sequence[int], high: Sequence[int], mode: str) -> Value:
    """Pad with elements of `x`, in one of NumPy's modes. Negative amounts crop first."""
    amounts = list(zip(low, x.shape, high, strict=True))
    cuts = [(sizes.maximum(-a, 0), n - sizes.maximum(-b, 0)) for a, n, b in amounts]
    x = take(x, {k: Span(a, sizes.maximum(b - a, 0)) for k, (a, b) in enumerate(cuts)})
    shape = [a + extent + b for a, extent, b in amounts]
    check_shape(shape)
    indices = []
    for index, before, extent, padded in zip(build.point(shape), low, x.shape, shape, strict=True):
        require(extent or not padded, f"an empty axis of {x} cannot be padded in mode {mode}")
        moved = index - sizes.maximum(before, 0)
        indices.append(index if padded == extent else _BORDERS[mode](moved, extent))
    return view(x, shape, indices)


def clamp(index: Index, extent: int) -> Index:
    return minimum(maximum(index, 0), extent - 1)


def _reflect(index: Index, extent: int) -> Index:
    period = sizes.maximum(2 * (extent - 1), 1)
    is_one_fold = sizes.at_most(1 - extent, index.low) and sizes.at_most(index.high + 1, period)
    distance = maximum(index, -index) if is_one_fold else index % period
    # The clamp changes no value: it shows the bounds, which the algebra cannot derive.
    return clamp(minimum(distance, period - distance), extent)


_BORDERS: dict[str, Callable[[Index, int], Index]] = {
    "edge": clamp,
    "reflect": _reflect,
    "wrap": lambda index, extent: index % extent,
}
