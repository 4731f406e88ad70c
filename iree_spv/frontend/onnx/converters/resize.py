"""Resize, one axis at a time. Positions and weights are worked out here, in float64.

Along an axis of a run-time size the kernel works them out, from an exact quotient of integers.
"""

from __future__ import annotations

import itertools
import math
from collections.abc import Sequence
from dataclasses import dataclass
from fractions import Fraction
from typing import Any

import numpy as np

from iree_spv.dtypes import Array, DType
from iree_spv.errors import RangeError
from iree_spv.frontend.extents import as_expr, as_size, check_limit
from iree_spv.frontend.layers import lookup, movement
from iree_spv.frontend.layers.scalar import Scalar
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
from iree_spv.frontend.onnx.node import Call, converts
from iree_spv.index import Index
from iree_spv.ir import build, expr
from iree_spv.ir.expr import Expr
from iree_spv.ir.graph import Access
from iree_spv.sizes import is_fixed, maximum, minimum, typical

_MAX_TAPS = 256  # Each is a load in the kernel's code.
_WEIGHT_ERROR = 2.0**-12  # Rounding may leave a sum of weighted bytes this far short of a whole.
_MAPPINGS = (
    *("half_pixel", "half_pixel_symmetric", "pytorch_half_pixel", "tf_half_pixel_for_nn"),
    *("align_corners", "asymmetric", "tf_crop_and_resize"),
)
_MAX_DENOMINATOR = 4096
# The halves that are added to a coordinate, and whether it is then rounded up.
_ROUNDINGS = {
    "round_prefer_floor": (-1, True),
    "round_prefer_ceil": (1, False),
    "floor": (0, False),
    "ceil": (0, True),
}


@dataclass(frozen=True)
class _Axis:
    """An axis that goes from `extent` to `size`; the scale need not be exactly their ratio."""

    number: int
    extent: int
    size: int
    scale: Fraction | None  # None is the ratio, where that changes with a run-time size.
    region: tuple[float, float]

    def resized(self, shape: Sequence[int]) -> list[int]:
        return [*shape[: self.number], self.size, *shape[self.number + 1 :]]

    def coordinates(self, mapping: str) -> Array:
        """Where each output lies in the input. Dividing last keeps ties exact."""
        assert self.scale is not None
        outputs, last = np.arange(self.size, dtype=np.float64), self.extent - 1
        if mapping == "align_corners":
            return outputs * last / max(self.size - 1, 1)
        if mapping == "tf_crop_and_resize":
            start, end = self.region
            steps = outputs if self.size > 1 else outputs + 0.5
            return start * last + steps * (end - start) * last / max(self.size - 1, 1)
        if mapping == "pytorch_half_pixel" and self.size == 1:
            return outputs
        centres = outputs + 0.5 * (mapping != "asymmetric")
        scaled: Array = centres * self.scale.denominator / self.scale.numerator
        # A scale is not exact in f32: put back the ties that its error has moved.
        halves = np.rint(scaled * 2) / 2
        scaled = np.where(np.abs(scaled - halves) <= halves * 2.0**-24, halves, scaled)
        if mapping == "half_pixel_symmetric":
            scaled += float(self.extent - self.size / self.scale) / 2
        return scaled - 0.5 * (mapping not in ("asymmetric", "tf_half_pixel_for_nn"))

    def quotient(self, mapping: str, output: Index) -> tuple[Index, int]:
        """As `coordinates`, for run-time sizes: a numerator and a denominator."""
        if mapping == "align_corners":
            p, q = _reduced(maximum(self.size - 1, 1), self.extent - 1)
            return output * q, p
        p, q = self.scale.as_integer_ratio() if self.scale else (self.size, self.extent)
        if mapping == "tf_crop_and_resize":
            raise RangeError(f"it crops by {mapping}")
        if self.scale and min(p, q) > _MAX_DENOMINATOR:
            raise RangeError(f"it scales by {p / q:.8g}, which is no simple fraction")
        if mapping == "asymmetric":
            return output * q, p
        shift = self.extent * p - self.size * q if mapping == "half_pixel_symmetric" else 0
        place = (output * 2 + 1) * q + shift - p * (mapping != "tf_half_pixel_for_nn")
        return place * (minimum(self.size - 1, 1) if mapping == "pytorch_half_pixel" else 1), 2 * p


@converts("Resize", "Upsample", static=["roi", "scales", "sizes"])
def resize(call: Call, x: Value, *_: Value | None) -> Value:
    mode = call.choice("mode", ("nearest", "linear", "cubic"))
    mapping = call.choice("coordinate_transformation_mode", _MAPPINGS, "asymmetric")
    # Each of these concerns only some modes.
    call.skip(
        "nearest_mode", "cubic_coeff_a", "exclude_outside", "antialias", "extrapolation_value"
    )
    weighs_bytes = mode != "nearest" and x.dtype is DType.i8
    is_supported = mode == "nearest" or x.dtype.is_float or weighs_bytes
    require(is_supported, f"mode={mode!r} is not supported for {x.type}")
    axes = _axes(call, x, mapping)
    sizes = {axis.number: axis.size for axis in axes}
    shape = [sizes.get(number, extent) for number, extent in enumerate(x.shape)]
    check_shape(shape)
    if 0 in shape:
        return x.filled(0, shape)
    result, masks = cast(x, DType.f32) if weighs_bytes else widened(x), []
    for axis in axes:
        if not is_fixed(axis.size, axis.extent):
            result = _at_any_size(call, result, axis, mapping)
            continue
        check_table(max(axis.size, axis.extent), f"the positions along axis {axis.number}")
        coordinates = axis.coordinates(mapping)
        if np.array_equal(coordinates, np.arange(axis.extent)):
            continue
        if mapping == "tf_crop_and_resize":
            is_inside = (coordinates >= 0) & (coordinates <= axis.extent - 1)
            masks.append(movement.along(constant(is_inside), axis.number, x.rank))
            coordinates = np.clip(coordinates, 0, axis.extent - 1)
        if mode == "nearest":
            halves, is_up = _rounding(call, axis)
            positions = (np.ceil if is_up else np.floor)(coordinates + halves / 2)
            result = _pick(result, axis, positions, coordinates)
        else:
            result = _interpolate(call, result, axis, coordinates)
    for mask in masks:
        result = apply(lambda a, b: a.where(b, call.get("extrapolation_value")), result, mask)
    return _as_bytes(call, result, x) if weighs_bytes else cast(result, x.dtype, x.unsigned)


def _rounding(call: Call, axis: _Axis) -> tuple[int, bool]:
    if call.version >= 11:
        return _ROUNDINGS[call.choice("nearest_mode", _ROUNDINGS)]
    shrinks = axis.scale < 1 if axis.scale else axis.size < axis.extent
    return _ROUNDINGS["ceil" if shrinks else "floor"]


def _at_any_size(call: Call, x: Value, axis: _Axis, mapping: str) -> Value:
    shape = axis.resized(x.shape)
    here = build.point(shape)
    place, unit = axis.quotient(mapping, here[axis.number])
    if place == here[axis.number] * unit and axis.size == axis.extent:
        return x
    check_limit(place.high + 2 * unit, 2**29, f"its scaled positions along axis {axis.number}")

    def read(position: Index) -> Access:
        inside = movement.clamp(position, axis.extent)
        return Access(x.tensor, (*here[: axis.number], inside, *here[axis.number + 1 :]))

    if call.get("mode") == "nearest":
        halves, is_up = _rounding(call, axis)
        nearest = (place * 2 + halves * unit + is_up * (2 * unit - 1)) // (2 * unit)
        return movement.view(x, shape, read(nearest).indices)
    squeeze, reach = _filter(call, axis)
    taps = [place // unit + k for k in range(1 - reach, reach + 1)]
    fraction, weights = lookup.at(place % unit).to(x.dtype) / unit, []
    for k, tap in enumerate(taps, 1 - reach):
        distance = (fraction - k if k <= 0 else k - fraction) * squeeze
        weight = (1 - distance).call("max", 0)
        if call.get("mode") == "cubic":
            near, far = _keys(distance, call.get("cubic_coeff_a"))
            weight = near.where(distance <= 1, far.where(distance < 2, 0))
        is_inside = Scalar(expr.within(tap, axis.extent))
        weights.append(weight.where(is_inside, 0) if call.get("exclude_outside") else weight)

    def body(*elements: Expr) -> Expr:
        total = _weighted(*itertools.chain(*zip(map(Scalar, elements), weights, strict=True)))
        is_whole = squeeze == 1 and not call.get("exclude_outside")
        return (total if is_whole else total / sum(weights[1:], weights[0])).expr

    return x.holding(build.compute("linalg.generic", shape, list(map(read, taps)), body))


def _reduced(size: int, extent: int) -> tuple[int, int]:
    """Plain ints in the ratio of two sizes, if that is the same over the whole range."""
    common = math.gcd(typical(size), typical(extent)) or 1
    p, q = typical(size) // common, typical(extent) // common
    return (p, q) if size * q == extent * p else (size, extent)


def _as_bytes(call: Call, result: Value, x: Value) -> Value:
    """onnxruntime, whose quantizer writes such nodes, truncates a plain linear interpolation."""
    limits = np.iinfo(x.numpy)

    def formula(element: Scalar) -> Scalar:
        if call.get("mode") == "linear" and not call.get("antialias"):
            element += element.like(_WEIGHT_ERROR).call("copysign", element)
        else:
            element = element.call("roundeven")
        return element.clamp(limits.min, limits.max).to(x.dtype, x.unsigned)

    return apply(formula, result)


def _axes(call: Call, x: Value, mapping: str) -> list[_Axis]:
    numbers = x.axes(call.integers("axes", range(x.rank)))
    extents, count = [x.shape[number] for number in numbers], len(numbers)
    given, sizes = call.array("scales"), call.integers("sizes")
    policy = call.choice(
        "keep_aspect_ratio_policy", ("stretch", "not_larger", "not_smaller"), "stretch"
    )
    require(sorted((len(given), len(sizes))) == [0, count], f"give {count} scales or {count} sizes")
    if sizes:
        check_shape(sizes)
        require(all(n or not m for n, m in zip(extents, sizes, strict=True)), f"{x} is empty")
        ratios = [_reduced(m, n) if n else (1, 1) for n, m in zip(extents, sizes, strict=True)]
        scales = [Fraction(*it) if is_fixed(*it) else None for it in ratios]
        if policy != "stretch":
            if None in scales:
                raise RangeError("it keeps the aspect ratio")
            p, q = (min if policy == "not_larger" else max)(ratios, key=lambda it: Fraction(*it))
            scales, sizes = [Fraction(p, q)] * count, [(2 * p * n + q) // (2 * q) for n in extents]
    else:
        require(all(given > 0) and all(given < 2**31), f"the scales {given} must be positive")
        scales = [_ratio(scale) for scale in given.astype(np.float32)]
        sizes = list(map(_scaled, extents, given.astype(np.float32)))
    roi = call.array("roi").tolist() if mapping == "tf_crop_and_resize" else []
    roi = roi or [0] * count + [1] * count
    is_valid = len(roi) == 2 * count and all(abs(edge) < 2**31 for edge in roi)
    require(is_valid, f"roi must hold {2 * count} finite numbers")
    return list(map(_Axis, numbers, extents, sizes, scales, zip(roi, roi[count:], strict=False)))


def _ratio(number: np.floating[Any]) -> Fraction:
    """The simple fraction that a float stands for, such as 3/5 for 0.6; else its exact value."""
    exact = Fraction(float(number))
    simple = exact.limit_denominator(_MAX_DENOMINATOR)
    return simple if number.dtype.type(float(simple)) == number else exact


def _scaled(extent: int, scale: np.floating[Any]) -> int:
    """The product in f32, rounded down."""
    if is_fixed(extent):
        return int(scale * np.float32(extent))
    product = Scalar(as_expr(extent, DType.f32)) * float(scale)
    return as_size(product.to(DType.i64).expr)


def _filter(call: Call, axis: _Axis) -> tuple[float, int]:
    """The factor on distances, and how many taps lie on each side."""
    squeeze = 1.0
    if call.get("antialias") and axis.scale:
        squeeze = min(float(axis.scale), 1.0)
    elif call.get("antialias") and axis.size < axis.extent:
        raise RangeError(f"the width of its filter would follow {axis.extent} / {axis.size}")
    reach = math.ceil((2 if call.get("mode") == "cubic" else 1) / squeeze)
    too_wide = f"antialias would weigh {2 * reach} elements along axis {axis.number}"
    require(2 * reach <= _MAX_TAPS, f"{too_wide}, more than {_MAX_TAPS}: shrink in two steps")
    return squeeze, reach


def _interpolate(call: Call, x: Value, axis: _Axis, coordinates: Array) -> Value:
    is_cubic, (squeeze, reach) = call.get("mode") == "cubic", _filter(call, axis)
    check_table(2 * reach * axis.size, f"the weights along axis {axis.number}")
    positions = np.floor(coordinates) + np.arange(1 - reach, reach + 1)[:, None]
    distances = np.abs(positions - coordinates) * squeeze
    weights = _cubic(distances, call.get("cubic_coeff_a")) if is_cubic else (1 - distances).clip(0)
    if call.get("exclude_outside"):
        weights *= (positions >= 0) & (positions < axis.extent)
    weights /= weights.sum(axis=0)
    positions, weights = positions[weights.any(axis=1)], weights[weights.any(axis=1)]
    # All taps are one op's, so that `x` takes one binding, and no tap is ever stored.
    shape, reads = axis.resized(x.shape), []
    for row, weight in zip(positions, weights.astype(x.numpy), strict=True):
        if (indices := _along_a_line(shape, axis, row, coordinates)) is None:
            return _by_tables(x, axis, positions, weights)
        reads.append(Access(x.tensor, indices))
        reads.append(Access(constant(weight).tensor, (build.point(shape)[axis.number],)))
    return x.holding(
        build.compute("linalg.generic", shape, reads, lambda *it: _weighted(*map(Scalar, it)).expr)
    )


def _weighted(*terms: Scalar) -> Scalar:
    first, *others = map(Scalar.__mul__, terms[0::2], terms[1::2])
    return sum(others, first)


def _by_tables(x: Value, axis: _Axis, positions: Array, weights: Array) -> Value:
    """The tables have a row per tap."""
    number, shape = axis.number, axis.resized(x.shape)
    here = build.point(shape)

    def element(image: lookup.Table, place: lookup.Table, weight: lookup.Table) -> list[Scalar]:
        terms = []
        for tap in range(len(positions)):
            value = image[*here[:number], place[tap, here[number]], *here[number + 1 :]]
            terms += [value, weight[tap, here[number]]]
        return [_weighted(*terms)]

    tables = [x, _table(axis, positions), constant(weights.astype(x.numpy))]
    return lookup.generate(shape, element, tables=tables)[0]


def _table(axis: _Axis, positions: Array) -> Value:
    return constant(positions.clip(0, axis.extent - 1).astype(np.int32))


def _cubic(distance: Array, a: float) -> Array:
    near, far = _keys(distance, a)
    return np.where(distance <= 1, near, np.where(distance < 2, far, 0))


def _keys(distance: Any, a: float) -> tuple[Any, Any]:
    """Keys' kernel up to a distance of 1 and beyond, in factored form, on arrays or scalars."""
    near = (distance - 1) * (distance * distance * (a + 2) - distance - 1)
    return near, (distance - 1) * a * ((distance - 2) * (distance - 2))


def _pick(x: Value, axis: _Axis, positions: Array, coordinates: Array) -> Value:
    shape = axis.resized(x.shape)
    if indices := _along_a_line(shape, axis, positions, coordinates):
        return movement.view(x, shape, indices)
    return movement.gather(x, _table(axis, positions), axis.number)


def _along_a_line(
    shape: Sequence[int], axis: _Axis, positions: Array, coordinates: Array
) -> tuple[Index, ...] | None:
    """The indices that read these positions, clamped, if they follow a line's floor."""
    positions, outputs = positions.astype(np.int64), np.arange(axis.size)
    rise = Fraction(float(coordinates[-1] - coordinates[0])) / max(axis.size - 1, 1)
    numerator, denominator = rise.limit_denominator(_MAX_DENOMINATOR).as_integer_ratio()
    offset = int((positions * denominator - outputs * numerator).max())
    line = outputs * numerator + offset
    if np.abs(line).max() >= 2**30 or not np.array_equal(line // denominator, positions):
        return None
    indices = list(build.point(shape))
    position = (indices[axis.number] * numerator + offset) // denominator
    indices[axis.number] = movement.clamp(position, axis.extent)
    return tuple(indices)
