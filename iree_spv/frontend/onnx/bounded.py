"""Nodes that follow a result whose size depends on the data.

Most are converted for the largest size, and `carry` then finds where the count goes. An op has a
rule here if it reads or states a size, or counts from the end of an axis.
"""

from __future__ import annotations

import math
from collections.abc import Callable, Sequence
from functools import reduce
from typing import Any

from iree_spv.frontend.layers import algebra, lookup, movement
from iree_spv.frontend.layers.counted import (
    Counted,
    capped,
    carry,
    count_along,
    counted,
    extended,
    filled_up,
    is_same,
    repeating,
    whole,
)
from iree_spv.frontend.layers.scalar import Scalar
from iree_spv.frontend.layers.value import Value, apply, of_sizes, require
from iree_spv.frontend.onnx import measures
from iree_spv.frontend.onnx.measures import Measure, fixed, measure, slopes
from iree_spv.frontend.onnx.node import Call, Datum
from iree_spv.index import ceil_div
from iree_spv.ir import build
from iree_spv.sizes import at_most, is_fixed, maximum, minimum

# They may reduce over what is meant of an axis,
_REDUCING = {"ReduceMax", "ReduceMin", "ReduceSum", "ReduceProd", "ReduceL1", "ReduceL2", "ArgMax"}
_REDUCING |= {"ArgMin", "ReduceSumSquare", "ReduceLogSumExp", "Softmax", "LogSoftmax", "MatMul"}
# and they too may give a result of a fixed size.
_FIXING = {"Gather", "GatherElements", "GatherND", "CastLike", *_REDUCING}
_AWARE = {"NonZero", "Compress", "NonMaxSuppression", "Loop"}  # Their converters see the counts.
_BROADCASTING = {"Add", "Sub", "Mul", "Div", "Mod", "Pow", "Sum", "Mean", "Min", "Max", "PRelu"}
_BROADCASTING |= {"Equal", "Less", "LessOrEqual", "Greater", "GreaterOrEqual", "Where", "And", "Or"}
_BROADCASTING |= {"Xor", "BitwiseAnd", "BitwiseOr", "BitwiseXor", "BitShift"}
_FAR = 1 << 30  # A position beyond every axis that has a count.
_UNSUPPORTED = "it is not supported on a tensor whose size depends on the data"


def convert(call: Call) -> dict[str, Datum]:
    """Any node's results, by name."""
    inputs: list[Any] = call.inputs
    has_count, has_measure = (any(isinstance(x, it) for x in inputs) for it in (Counted, Measure))
    made: Sequence[Datum] | None = None
    if call.op not in _AWARE and (has_count or has_measure):
        made = None if has_count else measures.convert(call)
        if made is None and call.op in _RULES:
            made = _RULES[call.op](call, *inputs)
        if made is None and has_count:
            made = _carried(call, inputs)
    return call.named(call.results() if made is None else made)


def _values(call: Call, inputs: Sequence[Datum | None]) -> list[Value]:
    made = call.on(inputs).results()
    values = [x for x in made if isinstance(x, Value)]
    require(len(values) == len(made) and call.op != "Scan", _UNSUPPORTED)
    return values


def _carried(call: Call, inputs: Sequence[Datum | None]) -> list[Value]:
    """The results on other inputs, which are made from the node's own."""
    sources = [x for x in call.inputs if isinstance(x, Counted)]
    made = carry(_values(call, inputs), sources, call.op in _REDUCING)
    wanted = call.named(made).values()
    require(call.op in _FIXING or all(isinstance(x, Counted) for x in wanted), _UNSUPPORTED)
    return made


def _along(x: Value, axis: int) -> bool:
    """Whether that is the axis with a count. It is refused if another has one."""
    require(not isinstance(x, Counted) or x.along == axis, "the size of two axes would vary")
    return isinstance(x, Counted)


def _broadcast(call: Call, *inputs: Value) -> list[Value]:
    """A count that meets a fixed size must equal it or be 1, so the result has that size."""

    def fitted(x: Value) -> Value:
        if not isinstance(x, Counted):
            return x
        back = x.rank - x.along
        met = [y for y in inputs if y.rank >= back and y.shape[-back] != 1]
        for y in met:
            if not (isinstance(y, Counted) and y.along == y.rank - back):
                return repeating(x, y.shape[-back])
        most = reduce(maximum, [y.shape[-back] for y in met])
        return counted(extended(x, x.along, most), x.along, x.count)

    operands = list(map(fitted, inputs))
    has_count = any(isinstance(x, Counted) for x in operands)
    return (_carried if has_count else _values)(call.on(operands), operands)


def _shape(call: Call, x: Value) -> list[Value] | None:
    if not isinstance(x, Counted):
        return None
    if call.op == "Size":
        others = math.prod(n for k, n in enumerate(x.shape) if k != x.along)
        return [measure(of_sizes([0], ()), of_sizes([others], ()), x.count, x.most)]
    axes = range(x.rank)[call.get("start") : call.get("end")]
    base = of_sizes([x.shape[k] * (k != x.along) for k in axes], [len(axes)])
    slope = of_sizes([int(k == x.along) for k in axes], [len(axes)])
    return [measure(base, slope, x.count, x.most)]


def _reshape(call: Call, x: Value, shape: Value) -> list[Value] | None:
    if not isinstance(x, Counted):
        return None
    inputs = fixed([x, shape])
    (made,), stated = _carried(call, inputs), call.on(inputs).integers("shape")
    assert isinstance(made, Counted)
    require(stated[made.along] <= 0 or made.along in slopes(shape), _UNSUPPORTED)
    return [made]


def _squeeze(call: Call, x: Value, *_: Value | None) -> None:
    fits = not isinstance(x, Counted) or call.integers("axes")
    require(fits, "without axes, its result's rank would depend on the data: state the axes")


def _spread(call: Call, *inputs: Value) -> list[Value] | None:
    """Expand, ConstantOfShape and Range, whose last input, or the limit, states a size."""
    size = inputs[1 if call.op == "Range" else -1]
    if not isinstance(size, Measure):
        return None
    (made,), varying = _values(call, fixed(list(map(whole, inputs)))), slopes(size)
    require(len(varying) == 1 and min(varying.values()) > 0, _UNSUPPORTED)
    (number,) = varying
    axis, count = made.rank - size.tensor.size + number, size.element(number)
    if call.op == "Range":
        largest = call.on(fixed(inputs))
        (start,), steps = largest.integers("start"), largest.integers("delta")
        require(steps == [1] and not slopes(inputs[0]) and not slopes(inputs[2]), _UNSUPPORTED)
        count = apply(lambda n: (n - start).call("max", 0), count) if start != 0 else count
    if not isinstance(inputs[0], Counted):
        return [counted(made, axis, count)]
    marker = counted(made.filled(0, made.shape), axis, count)
    return carry([apply(lambda own, _: own, made, marker)], [inputs[0], marker], False)


def _expand(call: Call, x: Value, shape: Value) -> list[Value] | None:
    if isinstance(x, Counted):
        stated = call.on(fixed([x, shape])).integers("shape")
        number = len(stated) - x.rank + x.along
        if number >= 0 and stated[number] != 1 and number not in slopes(shape):
            return _values(call, [repeating(x, stated[number]), shape])
    return _spread(call, x, shape)


def _resize(call: Call, x: Value, *rest: Value | None) -> list[Value] | None:
    """The count must stay as it is: sizes that are stated take it from `Shape`."""
    sizes, axes = (*rest, None, None, None)[2], x.axes(call.integers("axes", range(x.rank)))
    if not (isinstance(x, Counted) and x.along in axes and sizes and sizes.tensor.size):
        return None
    stays = isinstance(sizes, Measure) and is_same(sizes.count.tensor, x.count.tensor)
    require(stays and slopes(sizes) == {axes.index(x.along): 1}, _UNSUPPORTED)
    return _carried(call, fixed([x, *rest]))


def _flat_indices(call: Call, x: Value, *_: Value | None) -> None:
    """Positions in the flattened tensor depend on every extent but the first."""
    has_indices = call.op == "MaxUnpool" or any(call.node.outputs[1:])
    require(not (has_indices and isinstance(x, Counted) and x.along), _UNSUPPORTED)


def _slice(call: Call, x: Value, *bounds: Value | None) -> list[Value] | None:
    largest = call.on(fixed([x, *bounds]))
    starts, ends = largest.integers("starts"), largest.integers("ends")
    axes = x.axes(largest.integers("axes", range(len(starts))))
    steps = largest.integers("steps", [1] * len(starts))
    given = [*bounds, None, None][:2]
    moving = {k for own in given for k in slopes(own)}
    moving |= {k for k, axis in enumerate(axes) if isinstance(x, Counted) and axis == x.along}
    if not moving:
        return None
    k = moving.pop()
    axis, step = axes[k], steps[k]
    _along(x, axis)
    require(not moving and step > 0 and not any(map(slopes, bounds[2:])), _UNSUPPORTED)
    extent, step = x.shape[axis], min(step, _FAR)
    start, end = (maximum(minimum(own[k], _FAR), -_FAR) for own in (starts, ends))
    # The other axes are cut as ever, and this one is left whole.
    starts[k], ends[k], steps[k] = 0, extent, 1
    rest = movement.take(whole(x), movement.clamped_ranges(x, axes, starts, ends, steps))
    size, (is_start_open, is_end_open) = count_along(x, axis), (k in slopes(own) for own in given)
    if (start, step) == (0, 1) and end >= 0 and not (is_start_open or is_end_open):
        kept = movement.take(rest, {axis: movement.Span(0, minimum(end, extent))})
        return [counted(kept, axis, capped(size, extent, end))]

    def place(own: Value | None, number: int) -> Value:
        stated = own.element(k) if isinstance(own, Measure) else of_sizes([number], (), size.dtype)
        return apply(lambda p, n: (p + n).where(p < 0, p).clamp(0, n), stated, size)

    first = place(given[0] if is_start_open else None, start)
    last = place(given[1] if is_end_open else None, end)
    count = apply(lambda a, b: ((b - a).call("max", 0) + (step - 1)) / step, first, last)
    stop = given[1]
    grows = not isinstance(stop, Measure) or at_most(
        0, minimum(stop.base.flat[k], stop.slope.flat[k])
    )
    room = minimum(end, extent) if at_most(0, end) and grows else extent
    if not is_start_open:
        room = room - start if start >= 0 else minimum(room, -start)
    room = maximum(room, int(not is_fixed(room)))  # A range must not reach 0.
    places = apply(lambda i, a: i * step + a, lookup.iota([ceil_div(room, step)], 0), first)
    return [counted(movement.gather(rest, places, axis), axis, count)]


def _concat(call: Call, *parts: Value) -> list[Value] | None:
    axis = parts[0].axis(call.get("axis"))
    if not any(isinstance(x, Counted) and x.along == axis for x in parts):
        return None
    (joined,) = _values(call, list(map(whole, parts)))
    places, end = lookup.iota([joined.shape[axis]], 0), 0
    for part in parts:  # Each place beyond what a part means skips the rest of that part.
        if _along(part, axis):

            def skipping(
                k: Scalar, n: Scalar, start: int = end, most: int = part.shape[axis]
            ) -> Scalar:
                return k.where(k < n + start, k - n + most)

            places = apply(skipping, places, count_along(part, axis))
        end += part.shape[axis]
    count = reduce(lambda a, b: apply(Scalar.__add__, a, b), [count_along(x, axis) for x in parts])
    return [counted(movement.gather(joined, places, axis), axis, count)]


def _pad(call: Call, x: Value, *inputs: Value | None) -> list[Value] | None:
    """Padding up to a fixed size gives a result of that size."""
    pads, largest = (*inputs, None)[0], call.on(fixed([x, *inputs]))
    axes = x.axes(largest.integers("axes", range(x.rank)))
    if not isinstance(x, Counted) or x.along not in axes:
        return None
    amounts, k = largest.integers("pads", count=2 * len(axes)), axes.index(x.along)
    before, after = amounts[k :: len(axes)]
    if before == after == 0 and not slopes(pads):
        return None
    fills_up = isinstance(pads, Measure) and is_same(pads.count.tensor, x.count.tensor)
    fills_up = fills_up and slopes(pads) == {k + len(axes): -1}
    fits = fills_up or (not slopes(pads) and at_most(0, minimum(before, after)))
    require(fits and call.get("mode") == "constant", _UNSUPPORTED)
    given = (*inputs, None, None)[1]
    filler = movement.reshape(given, ()) if given else x.filled(call.get("value", 0))
    (made,) = _values(call, fixed([filled_up(x, filler), *inputs]))
    count = apply(lambda n: n + (before + after), x.count)
    return [made if fills_up else counted(made, x.along, count)]


def _top_k(call: Call, x: Value, *k: Value) -> list[Value] | None:
    axis = x.axis(call.get("axis"))
    if not any(map(slopes, k)) and not (isinstance(x, Counted) and x.along == axis):
        return None
    _along(x, axis)
    require(all(n > 0 for own in k for n in slopes(own).values()), _UNSUPPORTED)
    # What is not meant sorts last. A NaN is the largest.
    is_largest = call.get("largest", 1)
    worst = algebra.identity(x, "max" if is_largest else "min").value
    filler = x.filled(math.nan if x.dtype.is_float and not is_largest else worst)
    made = _values(call, fixed([filled_up(x, filler), *k]))
    return (
        [counted(y, axis, k[0].element(0)) for y in made]
        if k and isinstance(k[0], Measure)
        else made
    )


def _mean(call: Call, x: Value, *_: Value | None) -> list[Value] | None:
    axes = x.axes(
        call.integers("axes") or ([] if call.get("noop_with_empty_axes") else range(x.rank))
    )
    if not isinstance(x, Counted) or x.along not in axes:
        return None
    total = algebra.reduce(filled_up(x, x.filled(0)), axes, "add")
    others = math.prod(x.shape[k] for k in axes) // x.most
    mean = apply(
        lambda a, n: a / (n * others).call("max", 1).to(a.dtype, a.unsigned),
        total,
        x.count,
        dtype=x.dtype,
    )
    return [mean if call.get("keepdims") else movement.squeeze(mean, axes)]


def _from_the_front(call: Call, x: Value, positions: Value) -> Value:
    """A gather's or scatter's positions. A negative one counts from the end of what is meant."""
    if not isinstance(x, Counted) or not positions.tensor.size:
        return positions
    if call.op.endswith("ND"):
        column = x.along - call.get("batch_dims", 0)
        if not 0 <= column < positions.shape[-1]:
            return positions
        is_counted = lookup.at(build.point(positions.shape)[-1]).compare("eq", column)
    elif x.axis(call.get("axis")) == x.along:
        is_counted = lookup.at(0).compare("eq", 0)
    else:
        return positions
    return apply(
        lambda k, n: (k + n.to(k.dtype)).where((k < 0) & is_counted, k), positions, x.count
    )


def _gather(call: Call, x: Value, positions: Value) -> list[Value] | None:
    if not isinstance(x, Counted):
        return None
    return _carried(call, [x, _from_the_front(call, x, positions)])


def _scatter(call: Call, x: Value, positions: Value, updates: Value) -> list[Value] | None:
    """An update that is not meant goes out of range, and so is dropped."""
    require(isinstance(positions, Counted) or not isinstance(updates, Counted), _UNSUPPORTED)
    places = _from_the_front(call, x, filled_up(positions, positions.filled(2 * _FAR - 1)))
    (made,) = _values(call, [whole(x), places, whole(updates)])
    return [counted(made, x.along, x.count) if isinstance(x, Counted) else made]


# A rule gives None where the general way is right.
_RULES: dict[str, Callable[..., Sequence[Value] | None]] = {
    **dict.fromkeys(_BROADCASTING, _broadcast),
    **dict.fromkeys(("Shape", "Size"), _shape),
    **dict.fromkeys(("ConstantOfShape", "Range"), _spread),
    **dict.fromkeys(("MaxPool", "MaxUnpool"), _flat_indices),
    **dict.fromkeys(("Gather", "GatherElements", "GatherND"), _gather),
    **dict.fromkeys(("Scatter", "ScatterElements", "ScatterND"), _scatter),
    "Expand": _expand,
    "Resize": _resize,
    "Reshape": _reshape,
    "Squeeze": _squeeze,
    "Slice": _slice,
    "Concat": _concat,
    "Pad": _pad,
    "TopK": _top_k,
    "ReduceMean": _mean,
}
