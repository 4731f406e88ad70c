"""Decide whether an answer agrees with the expected one."""

from __future__ import annotations

import math

import numpy as np

from iree_spv.dtypes import WHITE, Array, DType

# bf16 has three bits fewer than f16. Shaders compute f64's math functions no better than f32's.
TOLERANCES = {DType.f16: 2e-3, DType.bf16: 1.6e-2, DType.f32: 1e-4, DType.f64: 1e-4}
_BYTES = {np.dtype(np.uint8)}


def compare(
    actual: Array, expected: Array, tolerance: float | None = None, scale: float = 1.0
) -> str | None:
    """Describe how `actual` departs from `expected`; None if it does not.

    A float may be off by `tolerance * (|expected| + max(scale, RMS of those that are finite))`.
    Integers, NaNs and infinities must match. The types must agree but for the sign of integers,
    except that float64 may be expected of any float.
    """
    actual, expected = np.asarray(actual), np.asarray(expected)
    dtype, expected_dtype = DType.of(actual.dtype), DType.of(expected.dtype)
    if actual.shape != expected.shape:
        return f"the shape is {actual.shape}, expected {expected.shape}"
    is_precise = dtype in TOLERANCES and expected_dtype is DType.f64
    if dtype is None or not (dtype is expected_dtype or is_precise):
        return f"the type is {actual.dtype}, expected {expected.dtype}"
    if dtype.is_float:
        got, wanted = actual.astype(np.float64), expected.astype(np.float64)
        relative = TOLERANCES[dtype] if tolerance is None else tolerance
        finite = np.isfinite(wanted)
        floor = relative * max(scale, rms(wanted[finite]))
        allowed = relative * np.abs(np.where(finite, wanted, 0)) + floor
        distance = _distance(got, wanted)
        wrong = distance > allowed
    else:
        distance = wrong = actual.astype(expected.dtype) != expected
    if not wrong.any():
        return None
    worst = np.unravel_index(np.argmax(np.where(wrong, distance, 0)), wrong.shape)
    return (
        f"{np.count_nonzero(wrong)} of {wrong.size} elements differ; "
        f"at {[int(i) for i in worst]} got {actual[worst]!s}, expected {expected[worst]!s}"
    )


def compare_pixels(actual: Array, expected: Array, tolerance: float | None = None) -> str | None:
    """As `compare`. Bytes may be off as the floats that they stand for, and by a step more."""
    if tolerance == 0 or actual.shape != expected.shape or {actual.dtype, expected.dtype} != _BYTES:
        return compare(actual, expected, tolerance)
    is_near = _distance(actual.astype(np.int16), expected) <= 1 + WHITE * (tolerance or 0)
    return compare(actual, np.where(is_near, actual, expected))


def relative_error(actual: Array, expected: Array) -> float:
    """The largest difference over the largest finite magnitude expected.

    It is infinite where the shapes differ, or a NaN or an infinity has no match.
    """
    got, wanted = np.asarray(actual).astype(np.float64), np.asarray(expected).astype(np.float64)
    if got.shape != wanted.shape:
        return math.inf
    error = float(_distance(got, wanted).max(initial=0))
    return error / (float(np.abs(wanted[np.isfinite(wanted)]).max(initial=0)) or 1.0)


def _distance(got: Array, wanted: Array) -> Array:
    with np.errstate(all="ignore"):
        difference = np.abs(got - wanted)
    same = (got == wanted) | (np.isnan(got) & np.isnan(wanted))
    return np.where(same, 0.0, np.where(np.isnan(difference), np.inf, difference))


def rms(values: Array) -> float:
    largest = float(np.abs(values).max(initial=0))  # Scaled first, or huge squares overflow.
    return largest * math.sqrt(np.mean(np.square(values / largest))) if largest else 0.0
