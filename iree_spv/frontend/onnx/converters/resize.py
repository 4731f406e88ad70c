"""Resize, one axis at a time. Positions and weights are worked out here, in float64."""

from __future__ import annotations

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from fractions import Fraction

import numpy as np

from iree_spv.dtypes import Array, DType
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
from iree_spv.frontend.sizes import ratio
from iree_spv.index import Index
from iree_spv.ir import build
from iree_spv.ir.graph import Access

_MAX_TAPS = 256  # Each is a load in the kernel's code.
_WEIGHT_ERROR = 2.0**-12  # Rounding may leave a sum of weighted bytes this far short of a whole.
_MAPPINGS = (
    *("half_pixel", "half_pixel_symmetric", "pytorch_half_pixel", "tf_half_pixel_for_nn"),
    *("align_corners", "asymmetric", "tf_crop_and_resize"),
)
_ROUNDINGS: dict[str, Callable[[Array], Array]] = {
    "round_prefer_floor": lambda x: np.ceil(x - 0.5),
    "round_prefer_ceil": lambda x: np.floor(x + 0.5),
    "floor": np.floor,
    "ceil": np.ceil,
}


@dataclass(frozen=True)
class _Axis:
    """An axis that goes from `extent` to `size`; the scale need not be exactly their ratio."""

    number: int
    extent: int
    size: int
    scale: Fraction
    region: tuple[float, float]

    def resized(self, shape: Sequence[int]) -> list[int]:
        return [*shape[: self.number], self.size, *shape[self.number + 1 :]]

    def coordinates(self, mapping: str) -> Array:
        """Where each output lies in the input. Dividing last keeps ties exact."""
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
        check_table(max(axis.size, axis.extent), f"the positions along axis {axis.number}")
        coordinates = axis.coordinates(mapping)
        if np.array_equal(coordinates, np.arange(axis.extent)):
            continue
        if mapping == "tf_crop_and_resize":
            is_inside = (coordinates >= 0) & (coordinates <= axis.extent - 1)
            masks.append(movement.along(constant(is_inside), axis.number, x.rank))
            coordinates = np.clip(coordinates, 0, axis.extent - 1)
        if mode == "nearest":
            oldest = "ceil" if axis.scale < 1 else "floor"  # Before opset 11 there was no choice.
            rounding = _ROUNDINGS[call.choice("nearest_mode", _ROUNDINGS, oldest)]
            result = _pick(result, axis, rounding(coordinates), coordinates)
        else:
            result = _interpolate(call, result, axis, coordinates)
    for mask in masks:
        result = apply(lambda a, b: a.where(b, call.get("extrapolation_value")), result, mask)
    return _as_bytes(call, result, x) if weighs_bytes else cast(result, x.dtype, x.unsigned)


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
        scales = [Fraction(m, n) if n else Fraction(1) for n, m in zip(extents, sizes, strict=True)]
        if policy != "stretch":
            scales = [min(scales) if policy == "not_larger" else max(scales)] * count
            sizes = [math.floor(scales[0] * extent + Fraction(1, 2)) for extent in extents]
    else:
        require(all(given > 0) and all(given < 2**31), f"the scales {given} must be positive")
        scales = [ratio(scale) for scale in given.astype(np.float32)]
        sizes = [int(size) for size in given.astype(np.float32) * np.array(extents, np.float32)]
    roi = call.array("roi").tolist() if mapping == "tf_crop_and_resize" else []
    roi = roi or [0] * count + [1] * count
    is_valid = len(roi) == 2 * count and all(abs(edge) < 2**31 for edge in roi)
    require(is_valid, f"roi must hold {2 * count} finite numbers")
    return list(map(_Axis, numbers, extents, sizes, scales, zip(roi, roi[count:], strict=False)))


def _interpolate(call: Call, x: Value, axis: _Axis, coordinates: Array) -> Value:
    is_cubic = call.get("mode") == "cubic"
    squeeze = min(float(axis.scale), 1.0) if call.get("antialias") else 1.0
    reach = math.ceil((2 if is_cubic else 1) / squeeze)
    too_wide = f"antialias would weigh {2 * reach} elements along axis {axis.number}"
    require(2 * reach <= _MAX_TAPS, f"{too_wide}, more than {_MAX_TAPS}: shrink in two steps")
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
    """Keys' kernel, in factored form."""
    near = (distance - 1) * ((a + 2) * distance**2 - distance - 1)
    far = a * (distance - 1) * (distance - 2) ** 2
    return np.where(distance <= 1, near, np.where(distance < 2, far, 0))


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
    numerator, denominator = rise.limit_denominator(4096).as_integer_ratio()
    offset = int((positions * denominator - outputs * numerator).max())
    line = outputs * numerator + offset
    if np.abs(line).max() >= 2**30 or not np.array_equal(line // denominator, positions):
        return None
    indices = list(build.point(shape))
    position = (indices[axis.number] * numerator + offset) // denominator
    indices[axis.number] = movement.clamp(position, axis.extent)
    return tuple(indices)
