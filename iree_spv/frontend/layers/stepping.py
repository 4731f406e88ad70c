"""What lets the steps of an unrolled loop share their kernels: no step's number is in its code."""

from __future__ import annotations

from collections.abc import Mapping, Sequence

import numpy as np

from iree_spv.dtypes import Array
from iree_spv.frontend.layers import lookup, movement
from iree_spv.frontend.layers.scalar import Scalar
from iree_spv.frontend.layers.value import Value, constant
from iree_spv.index import linearize
from iree_spv.ir import build
from iree_spv.ir.graph import BARRIER, Access

MAX_STEPS = 4096  # Each adds dispatches.
_STEPS_PER_COPY = 15  # With its result, a copy takes the 16 bindings of a phone.


def opaque(data: Array) -> Value:
    """A constant that kernels read from a buffer, and on which nothing is folded."""
    flat = data.reshape(-1)
    # One more element, unlike the first, keeps the buffer from being a splat.
    stored = constant(np.append(flat, (flat[:1] == 0).astype(flat.dtype)), "step")
    access = Access(stored.tensor, (linearize(build.point(data.shape), data.shape),))
    return stored.holding(build.compute(BARRIER, data.shape, [access], lambda element: element))


def take(x: Value, ranges: Mapping[int, movement.Span]) -> Value:
    """As `movement.take`, with the starts in a buffer."""
    shape = [ranges[axis].count if axis in ranges else n for axis, n in enumerate(x.shape)]

    def element(starts: lookup.Table, table: lookup.Table) -> list[Scalar]:
        places = list(map(lookup.at, build.point(shape)))
        for number, (axis, kept) in enumerate(ranges.items()):
            places[axis] = (
                places[axis] * (0 if kept.count in (0, 1) else kept.step) + starts[number,]
            )
        return [table[*places]]

    starts = opaque(np.array([kept.start for kept in ranges.values()], np.int32))
    return lookup.generate(shape, element, tables=[starts, x])[0]


def stack(states: Sequence[Value]) -> Value:
    """The states along a new first axis, selected from one batch of steps at a time.

    In a plain concat each step would store at an offset of its own, and so need its own kernel.
    """

    def batch(own: Sequence[Value], length: int) -> Value:
        shape = [length, *own[0].shape]
        step = lookup.at(build.point(shape)[0])

        def element(*states: Scalar) -> list[Scalar]:
            chosen = states[0]
            for number, state in enumerate(states[1:], 1):
                chosen = state.where(step.compare("eq", number), chosen)
            return [chosen]

        return lookup.generate(shape, element, own)[0]

    count, most = len(states), _STEPS_PER_COPY
    if count <= most:
        return batch(states, count)
    batches = stack([batch(states[k : k + most], most) for k in range(0, count, most)])
    joined = movement.reshape(batches, [batches.shape[0] * most, *states[0].shape])
    return movement.take(joined, {0: range(count)})
