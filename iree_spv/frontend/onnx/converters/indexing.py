"""Gathers, scatters, sorting and scans: ops whose reads or writes depend on positions."""

from __future__ import annotations

from functools import partial

from iree_spv.dtypes import DType
from iree_spv.frontend.layers import lookup, movement, scanning, scattering, sorting
from iree_spv.frontend.layers.scalar import Scalar, computing_type, spell
from iree_spv.frontend.layers.value import (
    Value,
    apply,
    cast,
    constant,
    known,
    require,
    widened,
)
from iree_spv.frontend.onnx import protos
from iree_spv.frontend.onnx.node import Call, converts
from iree_spv.ir import build, expr
from iree_spv.sizes import same_shape


@converts("GatherElements")
def gather_elements(call: Call, x: Value, positions: Value) -> Value:
    axis = x.axis(call.get("axis"))
    movement.check_positions(x, axis, positions)
    return lookup.take_along(x, positions, axis)


@converts("GatherND")
def gather_nd(call: Call, x: Value, points: Value) -> Value:
    batch = call.get("batch_dims", 0)
    fits = 0 <= batch < points.rank and same_shape(points.shape[:batch], x.shape[:batch])
    require(fits, f"{x} and the indices {points} do not share {batch} batch axes")
    require(points.shape[-1], f"the indices {points} have no coordinates")
    return lookup.take_points(x, _coordinates(x, points, batch), batch)


@converts("ScatterND")
def scatter_nd(call: Call, x: Value, points: Value, updates: Value) -> Value:
    require(points.rank, "the indices need at least one axis")
    if points.shape[-1]:
        return _scatter(call, x, _coordinates(x, points), updates)
    # A point without coordinates stands for the whole tensor.
    whole = movement.reshape(x, [1, *x.shape])
    return movement.squeeze(
        _scatter(call, whole, [points.filled(0, points.shape[:-1])], updates), [0]
    )


@converts("ScatterElements", "Scatter")
def scatter_elements(call: Call, x: Value, positions: Value, updates: Value) -> Value:
    axis = x.axis(call.get("axis"))
    lookup.check_alongside(x, positions, axis)
    movement.check_positions(x, axis, positions)
    coordinates = [lookup.iota(positions.shape, number) for number in range(x.rank)]
    coordinates[axis] = positions
    return _scatter(call, x, coordinates, updates)


@converts("TopK", static=["K"])
def top_k(call: Call, x: Value, *_: Value) -> list[Value]:
    call.skip("sorted")  # Without it, any order will do.
    (k,) = call.integers("k" if call.version < 10 else "K", count=1)
    values, positions = sorting.top_k(x, k, call.get("axis"), bool(call.get("largest", 1)))
    return [values, cast(positions, DType.i64)]


@converts("CumSum", "CumProd", static=["axis"])
def cumulative(call: Call, x: Value, _: Value) -> Value:
    op, neutral = ("add", 0) if call.op == "CumSum" else ("mul", 1)
    axis = x.axis(call.integers("axis", count=1)[0])
    terms = movement.flip(widened(x), axis) if call.get("reverse") else widened(x)
    if call.get("exclusive"):
        shift = [int(number == axis) for number in range(x.rank)]
        terms = movement.pad(terms, shift, [-n for n in shift], terms.filled(neutral))
    totals = scanning.scan(terms, axis, _combiner(op, terms))
    return cast(movement.flip(totals, axis) if call.get("reverse") else totals, x.dtype, x.unsigned)


@converts("OneHot", static=["depth"])
def one_hot(call: Call, positions: Value, _: Value, values: Value) -> Value:
    require(values.shape == (2,), f"values must hold two numbers, not {values}")
    (depth,), spread = (
        call.integers("depth", count=1),
        movement.stack([positions], call.get("axis")),
    )
    axis = spread.axis(call.get("axis"))
    shape = [*spread.shape[:axis], depth, *spread.shape[axis + 1 :]]

    def element(position: Scalar, off: Scalar, on: Scalar) -> list[Scalar]:
        whole = position.widened().to(DType.i32) if position.dtype.is_float else position
        # Before opset 11, a negative position is out of range.
        place = lookup.from_the_front(whole, depth)
        place = place if call.version >= 11 else place.where(~(whole < 0), -1)
        return [on.where(place.compare("eq", lookup.at(build.point(shape)[axis])), off)]

    choices = [movement.reshape(value, ()) for value in movement.split(values, 0, [1, 1])]
    return lookup.generate(shape, element, [spread, *choices])[0]


@converts("Trilu")
def triangle(call: Call, x: Value, k: Value | None = None) -> Value:
    require(x.rank >= 2, f"{x} is no matrix")
    *_, row, column = build.point(x.shape)
    relation = "ge" if call.get("upper") else "le"

    def element(own: Scalar, diagonal: Scalar) -> list[Scalar]:
        nearby = diagonal.clamp(-x.shape[-2], x.shape[-1]).to(DType.i32)
        return [own.where(lookup.at(column - row).compare(relation, nearby), 0)]

    diagonal = movement.reshape(k, ()) if k else Value(build.splat(expr.const(0, DType.i32)))
    return lookup.generate(x.shape, element, [x, diagonal])[0]


@converts("EyeLike")
def eye(call: Call, x: Value) -> Value:
    require(x.rank == 2, f"{x} is no matrix")
    like, (row, column) = protos.zero(call.get("dtype", protos.code(x))), build.point(x.shape)
    is_one = Scalar(expr.within(column - row - call.get("k"), 1))
    return lookup.generate(x.shape, lambda: [is_one.to(like.dtype, like.unsigned)])[0]


@converts("ReverseSequence")
def reverse_sequence(call: Call, x: Value, lengths: Value) -> Value:
    time, batch = call.choice("time_axis", (0, 1)), call.choice("batch_axis", (0, 1))
    fits = x.rank > 1 and time != batch and same_shape(lengths.shape, [x.shape[batch]])
    require(fits, f"{lengths} must hold a length for each sequence of {x}")
    ends = movement.along(cast(lengths, DType.i32), batch, x.rank)
    places = apply(lambda t, end: (end - 1 - t).where(t < end, t), lookup.iota(x.shape, time), ends)
    return lookup.take_along(x, movement.broadcast(places, x.shape), time)


@converts("TensorScatter")
def scatter_into_cache(call: Call, x: Value, new: Value, starts: Value | None = None) -> Value:
    axis, wraps = x.axis(call.get("axis")), call.choice("mode", ("linear", "circular")) != "linear"
    fits = axis and new.rank == x.rank and new.shape[axis] <= x.shape[axis]
    require(fits, f"{new} does not fit along axis {axis} of {x}")
    lookup.check_alongside(new, x, axis)
    places = lookup.iota(x.shape, axis)
    if starts:
        first, extent = movement.along(cast(starts, DType.i32), 0, x.rank), max(x.shape[axis], 1)
        places = apply(
            Scalar.__sub__,
            places,
            apply(lambda s: s.call("rem", extent), first) if wraps else first,
        )
        places = (
            apply(lambda place: lookup.from_the_front(place, extent), places) if wraps else places
        )
    taken = lookup.take_along(new, movement.broadcast(places, x.shape), axis)
    return apply(lambda a, b, k: a.where((k >= 0) & (k < new.shape[axis]), b), taken, x, places)


def _coordinates(x: Value, points: Value, first: int = 0) -> list[Value]:
    """The columns of the last axis of `points`, which index the axes of `x` from `first` on."""
    count = points.shape[-1]
    require(first + count <= x.rank, f"the indices {points} have too many coordinates for {x}")
    points = points if (fixed := known(points)) is None else constant(fixed)
    columns = [movement.squeeze(part, [-1]) for part in movement.split(points, -1, [1] * count)]
    for axis, column in enumerate(columns, first):
        movement.check_positions(x, axis, column)
    return columns


def _scatter(call: Call, x: Value, coordinates: list[Value], updates: Value) -> Value:
    op = call.choice("reduction", ("none", "add", "mul", "max", "min", "mean"), "none")
    if op == "none":
        return scattering.scatter(x, coordinates, updates)
    if op == "mean":
        return _scatter_mean(x, coordinates, updates)
    wide = widened(x)
    result = scattering.scatter(wide, coordinates, widened(updates), _combiner(op, wide))
    return cast(result, x.dtype, x.unsigned)


def _scatter_mean(x: Value, coordinates: list[Value], updates: Value) -> Value:
    """The old element counts as one term. The mean of integers is rounded down."""
    require(x.dtype is not DType.i1, "booleans have no mean")
    dtype = computing_type(x.dtype) if x.dtype.is_float else DType.i64
    old, new = (cast(value, dtype, x.unsigned) for value in (x, updates))
    add = _combiner("add", old)
    totals = scattering.scatter(old, coordinates, new, add)
    counts = scattering.scatter(old.filled(1, x.shape), coordinates, new.filled(1, new.shape), add)
    divide = "div" if x.dtype.is_float or x.unsigned else "floordivsi"
    return cast(apply(lambda a, b: a.call(divide, b), totals, counts), x.dtype, x.unsigned)


def _combiner(op: str, x: Value) -> scanning.Combiner:
    if x.dtype is DType.i1:
        return partial(expr.apply, "ori" if op in ("add", "max") else "andi")
    return partial(expr.apply, spell(op, x.dtype, x.unsigned))
