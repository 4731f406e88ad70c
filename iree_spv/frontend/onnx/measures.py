"""Arithmetic on the shape of a tensor whose size depends on the data."""

from __future__ import annotations

import math
from collections.abc import Sequence
from dataclasses import dataclass, field

import numpy as np

from iree_spv.dtypes import Array
from iree_spv.frontend.extents import holds_sizes
from iree_spv.frontend.layers.counted import capped
from iree_spv.frontend.layers.value import (
    Value,
    apply,
    constant,
    decided,
    is_known,
    of_sizes,
    with_sizes_folded,
)
from iree_spv.frontend.onnx.node import Call, Datum
from iree_spv.ir.graph import MAX_ELEMENTS
from iree_spv.sizes import at_most, is_fixed, minimum

# The ops whose results may be affine in these of their inputs.
_AFFINE = {
    **dict.fromkeys(("Gather", "Slice", "Reshape", "Squeeze", "Unsqueeze", "Transpose"), slice(1)),
    **dict.fromkeys(("Split", "Cast", "Identity", "Neg", "ReduceProd", "ReduceMin"), slice(1)),
    **dict.fromkeys(("Concat", "Add", "Sub", "Mul", "Min", "Equal"), slice(None)),
    "Where": slice(1, None),
}


@dataclass(frozen=True, eq=False, repr=False)
class Measure(Value):
    """Integers that are `base + slope * count`, for a count on the device from 0 to `most`."""

    base: Array = field(kw_only=True)  # Both hold objects: ints, or run-time sizes.
    slope: Array = field(kw_only=True)
    count: Value = field(kw_only=True)
    most: int = field(kw_only=True)

    def element(self, number: int) -> Value:
        """One of them, as an i32."""
        base, slope = (own.flat[number] for own in (self.base, self.slope))
        return (
            self.count if (base, slope) == (0, 1) else apply(lambda n: n * slope + base, self.count)
        )

    def at(self, count: int) -> Value:
        pairs = zip(self.base.flat, self.slope.flat, strict=True)
        return of_sizes([a + b * count for a, b in pairs], self.shape, self.dtype)


def measure(base: Value, slope: Value, count: Value, most: int) -> Value:
    """From two values of constants and sizes."""
    base, slope = with_sizes_folded(base), with_sizes_folded(slope)
    if all(it == 0 for it in _numbers(slope).flat):
        return base
    made = apply(lambda a, b, n: a + b * n.to(a.dtype), base, slope, count)
    return Measure(made.tensor, base=_numbers(base), slope=_numbers(slope), count=count, most=most)


def fixed(inputs: Sequence[Datum | None], count: int | None = None) -> list[Datum | None]:
    """The inputs, with each measure as it is for this count, or else for the largest."""
    return [
        x.at(x.most if count is None else count) if isinstance(x, Measure) else x for x in inputs
    ]


def slopes(x: Datum | None) -> dict[int, int]:
    """By their flat positions, those of the elements that depend on a count."""
    return {k: n for k, n in enumerate(x.slope.flat) if n != 0} if isinstance(x, Measure) else {}


def convert(call: Call) -> list[Value] | None:
    """The results of a node on measures, constants and sizes, if they are such too."""
    inputs = call.inputs
    given = [x for x in inputs if isinstance(x, Measure)]
    others = [x for x in inputs if x and not isinstance(x, Measure)]
    allowed = inputs[_AFFINE.get(call.op, slice(0))]
    if sum(isinstance(x, Measure) for x in allowed) < len(given):
        return None
    if len({x.count.tensor for x in given}) > 1:
        return None
    if not all(isinstance(x, Value) and (holds_sizes(x.tensor) or is_known(x)) for x in others):
        return None
    count, most = given[0].count, given[0].most

    def results(number: int) -> list[Value]:
        return [x for x in call.on(fixed(inputs, number)).results() if isinstance(x, Value)]

    def signs(number: int) -> Array:
        left, right = (_numbers(x) for x in fixed(inputs, number) if isinstance(x, Value))
        return np.asarray(np.frompyfunc(lambda a, b: _sign(a - b), 2, 1)(left, right), float)

    if call.op == "Equal":  # It is the same for all counts if the difference keeps its sign.
        return [constant(np.asarray(signs(0) == 0))] if (signs(0) == signs(most)).all() else None
    if call.op in ("Min", "ReduceMin"):  # The least of a count and numbers is another count.
        (low,), (high,) = results(0), results(MAX_ELEMENTS)
        pairs = (pair for x in given for pair in zip(x.base.flat, x.slope.flat, strict=True))
        if any(it[1] != 0 and it != (0, 1) for it in pairs) or [*_numbers(low).flat] != [0]:
            return None
        cap = _numbers(high).item()
        slope = low.filled(cap != 0, low.shape)
        return [measure(low, slope, capped(count, most, cap), minimum(most, cap))]
    made = []
    for first, *later in zip(*map(results, range(3)), strict=True):
        if first.numpy not in (np.int32, np.int64):
            return None
        a, b, c = (_numbers(x).ravel() for x in (first, *later))
        if not np.array_equal(b - a, c - b):
            return None
        base, slope = (of_sizes([*own], first.shape, first.dtype) for own in (a, b - a))
        made.append(measure(base, slope, count, most))
    return made


def _numbers(x: Value) -> Array:
    """Of a value of constants and sizes, as objects."""
    return np.asarray(decided(with_sizes_folded(x))).astype(object)


def _sign(number: int) -> float:
    """NaN if it depends on the sizes."""
    if is_fixed(number):
        return (number > 0) - (number < 0)
    return 1 if at_most(1, number) else -1 if at_most(number, -1) else math.nan
