"""Seeded data on which a wrong value shows, and the comparison of two kernels' results."""

from __future__ import annotations

import math
from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from iree_spv.dtypes import Array, DType
from iree_spv.reference.comparison import TOLERANCES, compare

_PERIOD = 65521  # Longer arrays repeat. It is prime, so that no tile or stride is a multiple.
_MOST_STEPPED = 0.02  # The share of integers that a float's rounding may move by one.


@dataclass(frozen=True)
class Slack:
    """How far two right schedules may differ, beyond the tolerance of the results' type."""

    tolerance: float = 0.0
    is_rounded: bool = False  # Whether integer results come from sums of floats.


def draw(seed: int, dtype: np.dtype[np.generic], shape: Sequence[int], positive: bool) -> Array:
    """Floats are sixteenths: their sums are exact in any order, in f16 runs too.

    Bytes take all their values, so that their mean is near any zero point that a layer has.
    """
    random, size, kind = np.random.default_rng(seed), math.prod(shape), DType.of(dtype)
    count = min(size, _PERIOD)
    values: Array
    if kind and kind.is_float:
        values = random.integers(1 if positive else -4, 5, count) / 16
    else:
        low, high = {DType.i1: (0, 2), DType.i8: (-128, 128)}.get(kind or DType.i32, (-30, 31))
        values = random.integers(low, high, count)
    return np.resize(values.astype(dtype), shape)


def mismatch(
    results: Sequence[Array], expected: Sequence[Array], slack: Slack | None = None
) -> str | None:
    """How the results depart from the expected ones, if they do."""
    slack = slack or Slack()
    for actual, wanted in zip(results, expected, strict=True):
        if actual.tobytes() == wanted.tobytes():
            continue
        tolerance = TOLERANCES.get(DType.of(wanted.dtype) or DType.i1)
        if tolerance:  # `compare` has an absolute floor, under which small results would all pass.
            tolerance = max(tolerance, slack.tolerance)
            with np.errstate(invalid="ignore"):
                actual, wanted = actual.astype(np.float64), wanted.astype(np.float64)
            scale = min(np.abs(wanted[np.isfinite(wanted)]).max(initial=0), 1) or 1
            actual, wanted = actual / scale, wanted / scale
        elif slack.is_rounded and wanted.dtype.kind in "iu":
            steps = actual - wanted  # It wraps, so it serves whichever sign the bits have.
            is_near = not ((steps != 0) & (steps != 1) & (-steps != 1)).any()
            if is_near and np.count_nonzero(steps) <= math.ceil(_MOST_STEPPED * steps.size):
                continue
        if found := compare(actual, wanted, tolerance):
            return found
    return None
