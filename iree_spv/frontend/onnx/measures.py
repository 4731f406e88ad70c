"""Arithmetic on the shape of a tensor whose size depends on the data."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass, field

import numpy as np

from iree_spv.dtypes import Array
from iree_spv.frontend.layers.counted import capped
from iree_spv.frontend.layers.value import Value, apply, constant, is_known, known
from iree_spv.frontend.onnx.node import Call, Datum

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

    base: Array = field(kw_only=True)
    slope: Array = field(kw_only=True)
    count: Value = field(kw_only=True)
    most: int = field(kw_only=True)

    def element(self, number: int) -> Value:
        """One of them, as an i32."""
        base, slope = (int(own.flat[number]) for own in (self.base, self.slope))
        return (
            self.count if (base, slope) == (0, 1) else apply(lambda n: n * slope + base, self.count)
        )


def measure(base: Array, slope: Array, count: Value, most: int) -> Value:
    base, slope = np.asarray(base), np.asarray(slope)
    if not slope.any():
        return constant(base)
    made = apply(lambda a, b, n: a + b * n.to(a.dtype), constant(base), constant(slope), count)
    return Measure(made.tensor, base=base, slope=slope, count=count, most=most)


def fixed(inputs: Sequence[Datum | None], count: int | None = None) -> list[Datum | None]:
    """The inputs, with each measure as it is for this count, or else for the largest."""
    return [
        constant(np.asarray(x.base + x.slope * (x.most if count is None else count)))
        if isinstance(x, Measure)
        else x
        for x in inputs
    ]


def slopes(x: Datum | None) -> dict[int, int]:
    """By their flat positions, those of the elements that depend on a count."""
    return {k: int(n) for k, n in enumerate(x.slope.flat) if n} if isinstance(x, Measure) else {}


def convert(call: Call) -> list[Value] | None:
    """The results of a node on measures and constants, if they are measures or constants too."""
    inputs = call.inputs
    given = [x for x in inputs if isinstance(x, Measure)]
    others = [x for x in inputs if x and not isinstance(x, Measure)]
    allowed = inputs[_AFFINE.get(call.op, slice(0))]
    if sum(isinstance(x, Measure) for x in allowed) < len(given):
        return None
    if len({x.count.tensor for x in given}) > 1:
        return None
    if not all(isinstance(x, Value) and is_known(x) for x in others):
        return None
    count, most = given[0].count, given[0].most

    def contents(values: Sequence[Datum | None]) -> list[Array]:
        return [np.asarray(known(x)) for x in values if isinstance(x, Value)]

    def results(number: int) -> list[Array]:
        return contents(call.on(fixed(inputs, number)).results())

    if call.op == "Equal":  # It is the same for all counts if the difference keeps its sign.
        low, high = [np.sign(np.subtract(*contents(fixed(inputs, number)))) for number in (0, most)]
        return [constant(results(0)[0])] if np.array_equal(low, high) else None
    if call.op in ("Min", "ReduceMin"):  # The least of a count and numbers is another count.
        (low,), (high,) = results(0), results(most)
        is_plain = all(
            np.isin(x.slope, (0, 1)).all() and not (x.base * x.slope).any() for x in given
        )
        if not is_plain or low.size != 1 or low.item():
            return None
        return [measure(low, np.sign(high), capped(count, high.item()), high.item())]
    samples = list(zip(*map(results, range(3)), strict=True))
    if all(a.dtype in (np.int32, np.int64) and np.array_equal(b - a, c - b) for a, b, c in samples):
        return [measure(a, b - a, count, most) for a, b, _ in samples]
    return None
