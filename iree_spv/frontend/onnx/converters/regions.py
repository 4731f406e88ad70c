"""Pools over regions of interest, which the data chooses."""

from __future__ import annotations

import itertools
import math
from collections.abc import Callable, Sequence
from functools import reduce
from typing import TypeAlias

from iree_spv.dtypes import DType
from iree_spv.frontend.layers import lookup, movement
from iree_spv.frontend.layers.scalar import Scalar
from iree_spv.frontend.layers.value import Value, apply, cast, require, widened
from iree_spv.frontend.onnx.node import Call, converts
from iree_spv.ir import build
from iree_spv.sizes import same_shape

# From an axis (2 or 3), a region's two edges along it, a bin's number and a sample's: whether the
# bin has that sample, and the position and the weight of each element that it takes in.
Sampler: TypeAlias = Callable[
    [int, Scalar, Scalar, Scalar, Scalar], tuple[Scalar, Sequence[tuple[Scalar, Scalar]]]
]

_MAX_RATIO = 256
_MARGIN = 7  # Samples beyond an axis's extent, with which they reach past both of its ends.


@converts("RoiAlign")
def roi_align(call: Call, x: Value, boxes: Value, images: Value) -> Value:
    bins = (call.get("output_height"), call.get("output_width"))
    op = {"avg": "add", "max": "max"}[call.choice("mode", ("avg", "max"))]
    modes = ("output_half_pixel", "half_pixel")
    shift = modes.index(call.choice("coordinate_transformation_mode", modes, modes[0])) / 2
    ratio, scale = call.get("sampling_ratio"), call.get("spatial_scale")
    require(0 <= ratio <= _MAX_RATIO, f"sampling_ratio must be 0 to {_MAX_RATIO}, not {ratio}")

    def sampler(
        axis: int, start: Scalar, end: Scalar, number: Scalar, sample: Scalar
    ) -> tuple[Scalar, Sequence[tuple[Scalar, Scalar]]]:
        extent, start, end = x.shape[axis], start * scale - shift, end * scale - shift
        size = (end - start if shift else (end - start).call("max", 1)) / bins[axis - 2]
        count, start = size.like(ratio) if ratio else size.call("ceil"), start + number * size
        if not ratio:  # Of a bin that is larger than the image, only the samples near that count.
            outside = ((-start - 1) * count / size - 1.5).call("floor")
            sample += outside.call("minnumf", count - (extent + _MARGIN)).call("maxnumf", 0)
        place = start + (sample + 0.5) * size / count
        is_inside, place = (place >= -1) & (place <= extent), place.clamp(0, extent - 1)
        low, share = place.call("floor"), 1 / count if op == "add" else count.like(1)
        taps = [(low, 1 - (place - low)), (low + 1, place - low)]
        return sample < count, [(at, (weight * share).where(is_inside, 0)) for at, weight in taps]

    counts = [ratio or extent + _MARGIN for extent in x.shape[2:]]
    return _pooled(x, boxes, images, bins, counts, op, sampler, apart=not ratio)


@converts("MaxRoiPool")
def max_roi_pool(call: Call, x: Value, rois: Value) -> Value:
    bins, scale = call.integers("pooled_shape", count=2), call.get("spatial_scale")
    images, boxes = movement.split(rois, -1, [1, 4])

    def sampler(
        axis: int, start: Scalar, end: Scalar, number: Scalar, sample: Scalar
    ) -> tuple[Scalar, Sequence[tuple[Scalar, Scalar]]]:
        start, end = (start * scale).call("round"), (end * scale).call("round")
        size = (end - start + 1).call("max", 1) / bins[axis - 2]
        first, last = (number * size).call("floor"), ((number + 1) * size).call("ceil")
        return (sample >= first + start) & (sample < last + start), [(sample, sample.like(1))]

    images = cast(movement.squeeze(images, [-1]), DType.i32)
    return _pooled(x, boxes, images, bins, x.shape[2:], "max", sampler, apart=True)


def _pooled(
    x: Value,
    boxes: Value,
    images: Value,
    bins: Sequence[int],
    counts: Sequence[int],
    op: str,
    sampler: Sampler,
    apart: bool,
) -> Value:
    """The "add" or "max" of each bin's weighted elements; 0 for a bin without any.

    A bin has at most `counts` samples. With `apart`, one axis is pooled after the other, which is
    less work if they are many.
    """
    require(x.rank == 4 and all(x.shape) and min(bins) > 0, f"{x} cannot be pooled to {bins}")
    fits = images.rank == 1 and same_shape(boxes.shape, (*images.shape, 4))
    require(fits, f"the regions {boxes} and their images {images} do not fit together")

    def pool(source: Value, sources: Value, axes: Sequence[int]) -> Value:
        extents = [bins[k - 2] if k in axes else source.shape[k] for k in (2, 3)]
        shape = [boxes.shape[0], x.shape[1], *extents]
        here = build.point(shape)

        def term(samples: Sequence[Scalar], *tables: lookup.Table) -> tuple[Scalar, Scalar]:
            image, box, owner = tables
            places = [owner[here[0],].to(DType.i32), *map(lookup.at, here[1:])]
            exists, taps = [], []
            for axis, sample in zip(axes, samples, strict=True):
                start, end = box[here[0], 3 - axis], box[here[0], 5 - axis]
                number = lookup.at(here[axis]).to(start.dtype)
                is_there, own = sampler(axis, start, end, number, sample.to(start.dtype))
                exists.append(is_there)
                taps.append(own)
            terms = []
            for corner in itertools.product(*taps):
                for axis, (position, _) in zip(axes, corner, strict=True):
                    places[axis] = position.to(DType.i32)
                weight = reduce(Scalar.__mul__, [weight for _, weight in corner])
                terms.append((weight * image[*places]).where(weight > 0, 0))
            return reduce(Scalar.__and__, exists), reduce(lambda a, b: a.call(op, b), terms)

        steps = [counts[axis - 2] for axis in axes]
        return lookup.fold(shape, steps, op, term, [source, widened(boxes), sources])

    result = pool(widened(x), images, [2] if apart else [2, 3])
    if apart:
        result = pool(result, lookup.iota(images.shape, 0), [3])
    if op == "max":
        result = apply(lambda top: top.where(top.compare("ne", -math.inf), 0), result)
    return cast(result, x.dtype)
