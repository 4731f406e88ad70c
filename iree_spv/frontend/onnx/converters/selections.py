"""Ops whose result's size depends on the data, up to a bound."""

from __future__ import annotations

import math
from collections.abc import Callable

import numpy as np

from iree_spv.dtypes import DType
from iree_spv.frontend.layers import movement, selecting
from iree_spv.frontend.layers.counted import Counted, count_along, counted, filled_up
from iree_spv.frontend.layers.lookup import iota
from iree_spv.frontend.layers.scalar import Scalar
from iree_spv.frontend.layers.value import Value, apply, cast, constant, known, of_sizes, require
from iree_spv.frontend.onnx.node import Call, converts
from iree_spv.index import strides
from iree_spv.sizes import minimum, same_shape


@converts("NonZero")
def nonzero(call: Call, x: Value) -> Value:
    shape, mask = x.shape or (1,), cast(filled_up(x, x.filled(0)), DType.i1)
    if (fixed := known(mask)) is not None:
        return constant(np.array(np.nonzero(fixed.reshape(shape)), np.int64))
    if not x.tensor.size:
        return constant(np.zeros((len(shape), 0), np.int64))
    places, count = selecting.positions_of_true(movement.reshape(mask, [-1]))
    steps, extents = (of_sizes(own, [len(own), 1], DType.i32) for own in (strides(shape), shape))
    points = apply(lambda k, a, n: (k / a).call("rem", n).to(DType.i64), places, steps, extents)
    return counted(points, 1, count)


@converts("Compress")
def compress(call: Call, x: Value, condition: Value) -> Value:
    require(condition.rank == 1, f"the condition {condition} must be a vector")
    axis = x.axis(call.get("axis", 0))
    require(not isinstance(x, Counted) or x.along == axis, "the size of two axes would vary")
    count = count_along(x, axis)
    if call.get("axis") is None:
        count = apply(lambda n: n * math.prod(x.shape[1:]), count)
        x = movement.reshape(x, [-1])
    extent = minimum(x.shape[axis], condition.shape[0])
    mask = movement.take(filled_up(condition, condition.filled(0)), {0: movement.Span(0, extent)})
    mask = apply(lambda holds, k, n: holds & (k < n), mask, iota([extent], 0), count)
    if (fixed := known(mask) if extent else np.zeros(0)) is not None:
        return movement.gather(x, constant(np.flatnonzero(fixed)), axis)
    places, count = selecting.positions_of_true(mask)
    return counted(movement.gather(x, places, axis), axis, count)


@converts("NonMaxSuppression", static=["max_output_boxes_per_class"])
def non_max_suppression(call: Call, boxes: Value, scores: Value, *rest: Value | None) -> Value:
    _, overlap, least = (x and movement.reshape(x, ()) for x in (*rest, None, None, None)[:3])
    fits = scores.rank == 3 and same_shape(boxes.shape, (scores.shape[0], scores.shape[2], 4))
    for x, axis in ((boxes, 1), (scores, 2)):
        fits = fits and (not isinstance(x, Counted) or x.along == axis)
    require(fits, f"the boxes {boxes} and the scores {scores} do not fit together")
    is_centred = call.choice("center_point_box", (0, 1))
    most = minimum(call.integers("max_output_boxes_per_class", [0], 1)[0], scores.shape[2])
    if most <= 0 or not scores.tensor.size:
        return constant(np.zeros((0, 3), np.int64))
    columns = [movement.squeeze(x, [2]) for x in movement.split(boxes, 2, [1] * 4)]
    pairs = [columns[0::2], columns[1::2]]
    edges: list[Callable[[Scalar, Scalar], Scalar]] = (
        [lambda centre, size: centre - size * 0.5, lambda centre, size: centre + size * 0.5]
        if is_centred
        else [lambda a, b: a.call("min", b), lambda a, b: a.call("max", b)]
    )
    corners = [apply(edge, *pair) for edge in edges for pair in pairs]
    admitted = apply(lambda k, n: k < n, iota(scores.shape, 2), count_along(scores, 2))
    if least:
        admitted = apply(lambda exists, a, b: exists & (a > b), admitted, scores, least)
    kept = selecting.suppress_overlaps(corners, scores, admitted, overlap or boxes.filled(0), most)
    assert isinstance(kept, Counted)
    return counted(cast(kept, DType.i64), 0, kept.count)
