"""Choose powers of two that bring constant weights into the range where f16 is accurate.

Scaling by a power of two is exact. Undoing it costs each result a multiplication, and a load too if
the channels need different ones; so the cheapest choice that suffices is taken.
"""

from __future__ import annotations

from collections.abc import Sequence

import numpy as np

from iree_spv.dtypes import Array

LARGEST_HALF = float(np.finfo(np.float16).max)
LEAST_NORMAL_HALF = float(np.finfo(np.float16).smallest_normal)  # Smaller numbers lose digits.
# Beside a weight of this size, those lost digits are no more than the rounding of the others.
_LEAST_PEAK = 2.0**-9
_DEAD = 2.0**-28  # Weights this far below the largest count for nothing; training leaves such.
_MAX_EXPONENT = 126  # The scale and its inverse are both normal f32 numbers.

CEILING = (
    2.0**15
)  # Leaves the most room for small weights; `weight_exponents` then always succeeds.


def weight_exponents(
    weights: Array, channel_axes: Sequence[int], ceiling: float, preferred: int | None
) -> Array | None:
    """Exponents that broadcast to the weights, and vary along `channel_axes` at most.

    `preferred` is taken if it loses no weights. Otherwise the largest weight, of all or else of
    each channel, is scaled to just under `ceiling`. None if that loses weights too.
    """
    sizes = np.abs(weights)
    if not np.isfinite(sizes.max(initial=0)):
        sizes = np.where(np.isfinite(sizes), sizes, 0)
    channels = tuple(channel_axes)
    summed = tuple(axis for axis in range(sizes.ndim) if axis not in channels)
    peaks = np.asarray(sizes.max(summed, keepdims=True, initial=0), np.float64)

    def is_faithful(exponents: Array) -> bool:
        by_channel = np.ldexp(peaks, exponents)[peaks > 0]
        if not ((by_channel >= _LEAST_PEAK) & (by_channel <= LARGEST_HALF)).all():
            return False
        # Small weights may meet a large input, so each step of the sum must be held as well.
        by_step = (np.ldexp(sizes, exponents) if exponents.any() else sizes).max(
            channels, initial=0
        )
        is_live = by_step > _DEAD * by_channel.max(initial=0)
        return not np.any(is_live & (by_step < LEAST_NORMAL_HALF))

    candidates = [_exponents_under(peaks.max(initial=0), ceiling), _exponents_under(peaks, ceiling)]
    if preferred is not None:
        candidates.insert(0, np.array(preferred))
    return next(filter(is_faithful, candidates), candidates[-1] if ceiling == CEILING else None)


def _exponents_under(peaks: Array, ceiling: float) -> Array:
    return np.asarray(np.clip(-np.frexp(peaks / ceiling)[1], -_MAX_EXPONENT, _MAX_EXPONENT))
