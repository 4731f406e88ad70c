"""Results whose size depends on the data. Each has its largest size, and another holds a count."""

from __future__ import annotations

from collections.abc import Sequence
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


def trimmed(results: Sequence[Any], counts: Sequence[Count]) -> list[Any]:
    """The results at their true sizes, and without the counts."""
    kept = list(results[: min((count.source for count in counts), default=None)])
    for count in counts:
        meant = np.arange(np.asarray(results[count.source]).item())
        kept[count.result] = np.take(np.asarray(results[count.result]), meant, count.axis)
    return kept
