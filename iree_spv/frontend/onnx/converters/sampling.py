"""Images read between their pixels: GridSample, with AffineGrid for its grids, and DeformConv."""

from __future__ import annotations

import itertools
import math
from collections.abc import Sequence
from dataclasses import dataclass
from functools import reduce
from typing import Any

import numpy as np

from iree_spv.dtypes import DType
from iree_spv.frontend.layers import algebra, lookup, movement
from iree_spv.frontend.layers.scalar import Scalar, computing_type
from iree_spv.frontend.layers.value import (
    Value,
    apply,
    cast,
    check_shape,
    check_table,
    constant,
    require,
    widened,
)
from iree_spv.frontend.onnx.converters.network import stated_windows
from iree_spv.frontend.onnx.node import Call, converts
from iree_spv.index import Index, linearize
from iree_spv.ir import build
from iree_spv.sizes import is_fixed, maximum, same_shape

_MODES = ("nearest", "linear", "cubic", "bilinear", "bicubic")
_CUBIC_A = -0.75
_MAX_TAPS = 64  # Each is a load in the kernel's code.


@dataclass(frozen=True)
class _Axis:
    """How one spatial axis of the image is sampled."""

    extent: int
    mode: str
    padding: str
    aligns_corners: bool

    def in_pixels(self, normalized: Scalar) -> Scalar:
        if self.aligns_corners:
            return (normalized + 1) * 0.5 * (self.extent - 1)
        return ((normalized + 1) * self.extent - 1) * 0.5

    def taps(self, x: Scalar) -> list[tuple[Scalar, Scalar]]:
        """The position, as i32, and the weight of each element that a coordinate takes in."""
        if self.mode == "nearest":
            return [(self._position(x.call("roundeven")), x.like(1))]
        if self.mode == "linear" and self.padding == "border":
            x = x.clamp(0, self.extent - 1)
        floor = x.call("floor")
        t = x - floor
        weights = {0: -t + 1, 1: t}
        if self.mode == "cubic":
            weights = {-1: _far(t + 1), 0: _near(t), 1: _near(-t + 1), 2: _far(-t + 2)}
        return [(self._position(floor + offset), weight) for offset, weight in weights.items()]

    def _position(self, whole: Scalar) -> Scalar:
        """Only with padding by zeros may the position lie outside."""
        if self.padding == "reflection":
            # The mirrors stand on the outer pixels if corners are aligned, else on their edges.
            period = maximum(2 * (self.extent - self.aligns_corners), 1)
            position = abs(whole.where(whole > -0.5, whole + int(not self.aligns_corners)))
            position = position.call("minnumf", 2**30).to(DType.i32).call("rem", period)
            return position.call("min", -position + (period - (not self.aligns_corners)))
        margin = int(self.padding == "zeros")
        inside = whole.call("maxnumf", -margin).call("minnumf", self.extent - 1 + margin)
        return inside.to(DType.i32)


def _near(distance: Scalar) -> Scalar:
    return (distance * (_CUBIC_A + 2) - (_CUBIC_A + 3)) * distance * distance + 1


def _far(distance: Scalar) -> Scalar:
    return (distance - 1) * (distance - 2) * (distance - 2) * _CUBIC_A


def _sample(
    image: lookup.Table, leading: Sequence[Index], axes: Sequence[_Axis], point: Sequence[Scalar]
) -> Scalar:
    """One channel of an image at a point, which is in pixels."""
    x, mode = image.value, axes[0].mode
    require(all(x.shape[2:]), f"{x} has no element to sample")
    count = {"nearest": 1, "linear": 2, "cubic": 4}[mode] ** len(axes)
    require(count <= _MAX_TAPS, f"it would weigh {count} elements, more than {_MAX_TAPS}")

    def term(taps: Sequence[tuple[Scalar, Scalar]]) -> Scalar:
        positions, weights = [tap[0] for tap in taps], [tap[1] for tap in taps]
        value = image[*leading, *positions]
        if axes[0].padding == "zeros":
            for position, axis in zip(positions, axes, strict=True):
                value = value.where(position.to(DType.i32, unsigned=True) < axis.extent, 0)
        if mode == "nearest":
            return value
        return value.widened() * reduce(Scalar.__mul__, weights).to(computing_type(x.dtype))

    return reduce(Scalar.__add__, map(term, itertools.product(*map(_Axis.taps, axes, point))))


@converts("GridSample")
def grid_sample(call: Call, x: Value, grid: Value) -> Value:
    mode, rank = call.choice("mode", _MODES).removeprefix("bi"), x.rank - 2
    padding = call.choice("padding_mode", ("zeros", "border", "reflection"))
    fits = rank > 0 and grid.rank == x.rank
    fits = fits and same_shape((grid.shape[0], grid.shape[-1]), (x.shape[0], rank))
    require(fits, f"the grid {grid} does not fit the image {x}")
    require(mode == "nearest" or x.dtype.is_float, f"mode={mode!r} is not supported for {x.type}")
    axes = [_Axis(n, mode, padding, bool(call.get("align_corners"))) for n in x.shape[2:]]
    shape = [*x.shape[:2], *grid.shape[1:-1]]
    batch, channel, *place = build.point(shape)

    def element(image: lookup.Table, points: lookup.Table) -> list[Scalar]:
        # A point's coordinates run from the last axis to the first.
        normalized = [points[batch, *place, rank - 1 - k].widened() for k in range(rank)]
        point = list(map(_Axis.in_pixels, axes, normalized))
        return [_sample(image, [batch, channel], axes, point).to(x.dtype, x.unsigned)]

    return lookup.generate(shape, element, tables=[x, grid])[0]


@converts("DeformConv")
def deformable_conv(
    call: Call,
    x: Value,
    weight: Value,
    offsets: Value,
    bias: Value | None = None,
    mask: Value | None = None,
) -> Value:
    """What each tap reads is sampled first, and then multiplied by the weights."""
    windows, groups = stated_windows(call, x, weight.shape[2:]), call.get("group")
    (batch, channels), sets, sizes = (
        x.shape[:2],
        call.get("offset_group"),
        [w.size for w in windows],
    )
    fits = min(groups, sets) > 0 and weight.shape[1:] == (channels / groups, *sizes)
    fits = fits and weight.shape[0] % groups == channels % sets == 0
    require(fits, f"with {groups} and {sets} groups, the weight {weight} does not fit {x}")
    counts = [window.count(n) for window, n in zip(windows, x.shape[2:], strict=True)]
    rank, taps = len(sizes), math.prod(sizes)
    mask = mask or x.filled(1, [batch, sets * taps, *counts])
    for given, per_tap in ((offsets, rank), (mask, 1)):
        wanted = [batch, sets * taps * per_tap, *counts]
        require(same_shape(given.shape, wanted), f"{given} must have the shape {wanted}")
    shape = [batch, channels, *sizes, *counts]
    n, channel, *rest = build.point(shape)
    tap, place = rest[:rank], rest[rank:]
    row = channel // max(channels // sets, 1) * taps + linearize(tap, sizes)

    def element(weight: Scalar, *operands: Any) -> list[Scalar]:
        *shifts, image = operands
        point = [
            lookup.at(o * w.stride + k * w.dilation - w.low).to(shift.dtype) + shift
            for w, o, k, shift in zip(windows, place, tap, shifts, strict=True)
        ]
        axes = [_Axis(extent, "linear", "zeros", True) for extent in x.shape[2:]]
        return [_sample(image, [n, channel], axes, point) * weight]

    rows = [(mask, row), *((offsets, row * rank + axis) for axis in range(rank))]
    inputs = [movement.view(widened(given), shape, [n, own, *place]) for given, own in rows]
    (samples,) = lookup.generate(shape, element, inputs, [x])
    features, depth = weight.shape[0] // groups, weight.shape[1] * taps
    total = algebra.matmul(
        movement.reshape(widened(weight), [groups, features, depth]),
        movement.reshape(samples, [batch, groups, depth, math.prod(counts)]),
        bias and movement.reshape(widened(bias), [groups, features, 1]),
    )
    return cast(movement.reshape(total, [batch, weight.shape[0], *counts]), x.dtype)


@converts("AffineGrid", static=["size"])
def affine_grid(call: Call, theta: Value, _: Value) -> Value:
    size = call.integers("size")
    rank = len(size) - 2
    require(rank in (2, 3), f"size must hold 4 or 5 numbers, not {size}")
    fits = same_shape(theta.shape, (size[0], rank, rank + 1))
    require(fits, f"theta {theta} does not fit the size {size}")
    check_shape([size[0], *size[2:], rank])
    wide, bases = widened(theta), []
    for axis, extent in enumerate(size[2:], 1):
        base = _centres(extent, bool(call.get("align_corners")), wide)
        bases.append(movement.along(base, axis, rank + 2))
    parts = movement.split(wide, 2, [1] * (rank + 1))
    columns = [movement.reshape(part, [size[0], *[1] * rank, rank]) for part in parts]

    def moved(*scalars: Scalar) -> Scalar:
        products = map(Scalar.__mul__, scalars[:rank], scalars[rank + 1 :])
        return sum(products, scalars[rank])

    return cast(apply(moved, *columns, *bases[::-1]), theta.dtype)


def _centres(extent: int, aligns_corners: bool, like: Value) -> Value:
    """Those of an axis's pixels, where the axis runs from -1 to 1."""
    if is_fixed(extent):
        check_table(extent, "the positions along one axis")
        edge = 1 if aligns_corners else 1 - 1 / max(extent, 1)
        return constant(np.linspace(-edge, edge, extent).astype(like.numpy))
    span = maximum(extent - aligns_corners, 1)
    place = lookup.at(build.point([extent])[0] * 2 + int(not aligns_corners) - span)
    return lookup.generate([extent], lambda: [place.to(like.dtype) / span])[0]
