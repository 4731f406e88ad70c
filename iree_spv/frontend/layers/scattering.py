"""Scatter, as a gather: each element of the result finds the updates that land on it.

| The positions | Each element                                               |
|---------------|------------------------------------------------------------|
| Known         | Is in a slice or not, or looks its update up in a table    |
| Few           | Goes through all updates, in order                         |
| Many          | Bisects the updates, which are sorted by position at first |
"""

from __future__ import annotations

import math
from collections.abc import Sequence

import numpy as np

from iree_spv.dtypes import Array, DType
from iree_spv.frontend import integers
from iree_spv.frontend.layers import movement, sorting
from iree_spv.frontend.layers.lookup import Table, at, from_the_front, generate
from iree_spv.frontend.layers.movement import Span
from iree_spv.frontend.layers.scalar import Scalar
from iree_spv.frontend.layers.scanning import MAX_STEPS, Combiner, is_associative
from iree_spv.frontend.layers.value import (
    MAX_TABLE,
    Value,
    apply,
    broadcast_shapes,
    constant,
    known,
    require,
    same_type,
)
from iree_spv.index import Index
from iree_spv.ir import build, expr
from iree_spv.ir.expr import Expr
from iree_spv.ir.graph import Access, Loop, StructuredOp
from iree_spv.sizes import at_most, is_fixed, largest, same_shape

_FEW_STEPS = 1 << 22  # Up to here, going through all updates beats the dispatches of a sort,
_FEW_UPDATES = 16  # and so it does for this many updates, whatever the size.


def replace(_: Expr, update: Expr) -> Expr:
    return update


def scatter(
    x: Value,
    coordinates: Sequence[Value],
    updates: Value,
    combine: Combiner = replace,
    unique: bool = False,
) -> Value:
    """`x[i, j] = combine(x[i, j], update)` for each point of the coordinates `i, j`, in order.

    The coordinates broadcast together and index the leading axes of `x`; the updates have their
    shape, then the other axes of `x`. A negative coordinate counts from the end, and an update
    that is out of range is dropped. With `unique`, the caller promises that no point repeats.
    """
    same_type(x, updates)
    points, count = broadcast_shapes(*[c.shape for c in coordinates]), len(coordinates)
    wanted = [*points, *x.shape[count:]]
    require(0 < count <= x.rank, f"{x} cannot be indexed by {count} coordinates")
    require(
        same_shape(updates.shape, wanted), f"the updates {updates} must have the shape {wanted}"
    )
    if not x.tensor.size or not updates.tensor.size:
        return x
    if not is_fixed(*x.shape, *points) and (spans := _as_spans(x, coordinates, points)):
        return _into_slice(x, spans, updates, combine)
    places = movement.reshape(_flat_positions(x.shape[:count], coordinates), [-1])
    rows = movement.reshape(x, [math.prod(x.shape[:count]), -1])
    new = movement.reshape(updates, [places.shape[0], -1])
    old = expr.arg(0, x.dtype)
    only_last_counts = unique or old not in expr.walk([combine(old, expr.arg(1, x.dtype))])

    if is_fixed(*x.shape[:count]) and (fixed := known(places)) is not None:
        if ranges := _as_ranges(fixed, x.shape[:count]):
            return _into_slice(x, ranges, updates, combine)
        if rows.shape[0] <= MAX_TABLE and (only_last_counts or len(np.unique(fixed)) == len(fixed)):
            last = np.full(rows.shape[0] + 1, -1, np.int32)  # The extra entry takes those dropped.
            np.maximum.at(last, fixed, np.arange(len(fixed), dtype=np.int32))
            return movement.reshape(_updated(rows, constant(last[:-1]), new, combine), x.shape)
    steps = largest(x.tensor.size * places.shape[0])
    is_few = steps <= _FEW_STEPS or largest(places.shape[0]) <= _FEW_UPDATES
    if is_few or not (only_last_counts or is_associative(combine, x)):
        require(
            is_few or steps <= MAX_STEPS,
            f"{places.shape[0]:,} updates of {x} are too many to combine in order; combine with "
            "one associative operation, such as a sum, or state that the positions are unique",
        )
        return movement.reshape(_in_order(rows, places, new, combine), x.shape)
    made = sorting.sort(movement.reshape(places, [1, -1]), places.shape[0])
    places, order = (movement.reshape(value, [-1]) for value in made)
    new = movement.gather(new, order, 0)
    new = new if only_last_counts else _scan_segments(places, new, combine)
    return movement.reshape(_updated(rows, _last_at(places, rows.shape[0]), new, combine), x.shape)


def _flat_positions(shape: Sequence[int], coordinates: Sequence[Value]) -> Value:
    """The row-major position of each point as an i32, or -1 if it is out of range."""

    def flat(*point: Scalar) -> Scalar:
        position, is_inside = at(0), Scalar(expr.TRUE)
        for own, extent in zip(map(from_the_front, point, shape), shape, strict=True):
            position = position * extent + own
            is_inside = is_inside.call("andi", own.to(DType.i32, unsigned=True) < extent)
        return position.where(is_inside, -1)

    return apply(flat, *coordinates)


def _as_ranges(places: Array, shape: Sequence[int]) -> list[range] | None:
    """A range per axis, if the places are the elements of that slice in order."""
    if places[0] < 0 or (np.diff(places) <= 0).any():
        return None
    ranges = []
    for along in np.unravel_index(places, shape):
        taken = np.flatnonzero(np.bincount(along)).tolist()
        ranges.append(range(taken[0], taken[-1] + 1, taken[1] - taken[0] if taken[1:] else 1))
        if list(ranges[-1]) != taken:
            return None
    return ranges if math.prod(map(len, ranges)) == len(places) else None


def _as_spans(x: Value, coordinates: Sequence[Value], points: Sequence[int]) -> list[Span] | None:
    """As `_as_ranges`, for run-time sizes: each coordinate is fixed, or counts along an axis."""
    loops, spans = build.parallel_loops(points), []
    remaining = [loop for loop in loops if loop.iterates]
    units = {loop.name: Index() for loop in loops if not loop.iterates}
    for coordinate, extent in zip(coordinates, x.shape, strict=False):
        formula = integers.as_formula(build.broadcast_access(coordinate.tensor, points))
        if formula is None or (index := integers.as_position(formula, loops)) is None:
            return None
        index = index.substitute(units)
        index += extent * at_most(index.high, -1)
        span = Span(index.constant, 1)
        if index.terms and remaining:
            loop = remaining.pop(0)
            span = Span(index.constant, loop.extent, index.coefficient(loop.name))
            index = index - loop.index * span.step
        is_inside = at_most(0, span.start) and at_most(
            span.start + (span.count - 1) * span.step + 1, extent
        )
        if index.terms or not (is_inside and at_most(1, span.step)):
            return None
        spans.append(span)
    return None if remaining else spans


def _into_slice(
    x: Value, ranges: Sequence[range | Span], updates: Value, combine: Combiner
) -> Value:
    old = movement.take(x, dict(enumerate(ranges)))
    new = build.elementwise(combine, old.tensor, movement.reshape(updates, old.shape).tensor)
    whole: list[range | Span] = [*ranges, *[range(1)] * (x.rank - len(ranges))]
    offsets, steps = [r.start for r in whole], [r.step for r in whole]
    return x.holding(build.insert_slice(new, x.tensor, offsets, steps))


def _updated(rows: Value, sources: Value, updates: Value, combine: Combiner) -> Value:
    """Each row combined with the update that `sources` names for it, if that is not -1."""
    _, column = build.point(rows.shape)

    def element(old: Scalar, source: Scalar, table: Table) -> list[Scalar]:
        new = Scalar(combine(old.expr, table[source, column].expr), old.unsigned)
        return [old.where(source < 0, new)]

    return generate(rows.shape, element, [rows, movement.along(sources, 0, 2)], [updates])[0]


def _in_order(rows: Value, places: Value, updates: Value, combine: Combiner) -> Value:
    (row, column), step = build.point(rows.shape), Loop("update", places.shape[0], True)
    place, new, old = expr.arg(0, DType.i32), expr.arg(1, rows.dtype), expr.arg(2, rows.dtype)
    op = StructuredOp(
        "linalg.generic",
        (*build.parallel_loops(rows.shape), step),
        (Access(places.tensor, (step.index,)), Access(updates.tensor, (step.index, column))),
        (Access(rows.tensor, (row, column)),),
        (expr.select(expr.compare("eq", place, expr.position(row)), combine(old, new), old),),
    )
    return rows.holding(op.result)


def _last_at(places: Value, extent: int) -> Value:
    """For each position below `extent`, its last occurrence in the sorted places, or -1."""
    position, last = at(build.point([extent])[0]), places.shape[0] - 1
    found = sorting.bisect([extent], -1, last, lambda n, t: t[n,].compare("le", position), places)

    def checked(number: Scalar, table: Table) -> list[Scalar]:
        return [number.where(table[number,].compare("eq", position), -1)]

    return generate([extent], checked, [found], [places])[0]


def _scan_segments(places: Value, updates: Value, combine: Combiner) -> Value:
    """Each update combined with those before it that have the same place.

    After a pass with distance `d`, an element holds the last `4 * d` of its segment.
    """
    number, column = build.point(updates.shape)
    for level in range(0, largest(places.shape[0] - 1).bit_length(), 2):

        def element(place: Table, update: Table, distance: int = 1 << level) -> list[Scalar]:
            total = update[number, column]
            for earlier in (number - k * distance for k in (1, 2, 3)):
                exists = Scalar(expr.within(earlier, places.shape[0]))
                joins = exists.call("andi", place[earlier,].compare("eq", place[number,]))
                joined = Scalar(combine(update[earlier, column].expr, total.expr), total.unsigned)
                total = joined.where(joins, total)
            return [total]

        (updates,) = generate(updates.shape, element, tables=[places, updates])
    return updates
