"""Compare two things by timing them in turns. Times from different moments are never compared.

A machine's speed drifts, but alike for both within a turn. So the evidence is the ratio in each
turn, and a sign test on those ratios assumes nothing else about the noise.
"""

from __future__ import annotations

import statistics
from collections.abc import Callable
from dataclasses import dataclass

MARGIN = 0.97  # A smaller gain is not worth an entry.
_MOST_TURNS, _MOST_LOSSES = 15, 3  # Two equals give this, or seven wins in a row, 2 times in 100.


@dataclass(frozen=True)
class DuelResult:
    ratio: float  # The challenger's time over the incumbent's.
    seconds: float  # The incumbent's.
    is_clear: bool  # Whether the challenger is clearly faster.


def duel(challenger: Callable[[], float], incumbent: Callable[[], float]) -> DuelResult:
    """Each function runs its side once and gives the seconds. Stops once the answer is plain."""
    ratios: list[float] = []
    times: list[float] = []
    while True:
        if len(ratios) % 2:  # Going first may help or harm, so they alternate.
            own, other = challenger(), incumbent()
        else:
            other, own = incumbent(), challenger()
        ratios.append(own / other)
        times.append(other)
        turns, ratio = len(ratios), statistics.median(ratios)
        losses = sum(each >= 1 for each in ratios)
        if ratio > 2.5 or (turns >= 3 and ratio > 1.05) or losses > _MOST_LOSSES:
            return DuelResult(ratio, statistics.median(times), False)
        is_rout = turns >= 2 and max(ratios) < (0.6 if turns >= 4 else 0.3)
        if is_rout or (turns >= 7 and not losses) or turns == _MOST_TURNS:
            return DuelResult(ratio, statistics.median(times), ratio < MARGIN)
