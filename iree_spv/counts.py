"""Results whose size depends on the data. Each has its largest size, and another holds a count."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np


@dataclass(frozen=True)
class Count:
    """Of result number `result`, only the first elements along `axis` are meant.

    Result number `source`, one i32, says how many. Such results come after all others.
    """

    result: int
    axis: int
    source: int


def first_along(array: Any, axis: int, extent: int) -> Any:
    return np.take(np.asarray(array), np.arange(extent), axis)


def trimmed(
    results: Sequence[Any],
    counts: Sequence[Count],
    cut: Callable[[Any, int, int], Any] = first_along,
) -> list[Any]:
    """The results at their true sizes, and without the counts."""
    kept = list(results[: min((count.source for count in counts), default=None)])
    for count in counts:
        extent = np.asarray(results[count.source]).item()
        kept[count.result] = cut(results[count.result], count.axis, extent)
    return kept
