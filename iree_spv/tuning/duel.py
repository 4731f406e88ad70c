"""Compare two things by timing them in turns. Times from different moments are never compared.

A machine's speed drifts, but alike for both within a turn. So the evidence is the ratio in each
turn, and a sign test on those ratios assumes nothing else about the noise.
"""

from __future__ import annotations

import itertools
import math
import statistics
from collections.abc import Callable, Iterator
from dataclasses import dataclass, replace
from typing import TypeVar

T = TypeVar("T")
Timer = Callable[[], float]  # Runs one side once, and gives the seconds.

MARGIN = 0.97  # A kernel's smaller gain is not worth an entry.
LEAST_TURNS = 5
_DUEL_RISK, _DUEL_TURNS = 0.001, 41  # 10 wins of 10, 13 of 14, 16 of 18, and so on to 31 of 41.
_HOPELESS = ((1, 2.5), (3, 1.05), (9, MARGIN))  # After so many turns, such a ratio loses.
_ROUT = 0.6  # `LEAST_TURNS` ratios below this settle a duel.
_MATCH_RISK, _MATCH_TURNS, _MATCH_MARGIN = 0.01, range(21, 202), 0.99
_MATCH_WIDTH = 1.02  # A match ends early once the bounds of its ratio are this close.


@dataclass(frozen=True)
class DuelResult:
    ratio: float  # The challenger's time over the incumbent's: the median of the turns.
    seconds: float  # The incumbent's.
    is_clear: bool  # Whether the challenger is clearly faster.
    bounds: tuple[float, float]  # A confidence interval for `ratio`.
    turns: int


def in_turns(challenger: Callable[[], T], incumbent: Callable[[], T]) -> Iterator[tuple[T, T]]:
    """Going first may help or harm, so they alternate."""
    while True:
        yield (incumbent(), challenger())[::-1]
        yield challenger(), incumbent()


def duel(challenger: Timer, incumbent: Timer, most_turns: int = _DUEL_TURNS) -> DuelResult:
    """Whether one kernel beats another. It stops once the answer is plain."""
    pairs: list[tuple[float, float]] = []
    turns = in_turns(challenger, incumbent)
    while True:
        pairs.append(next(turns))
        result, count = _summary(pairs, _DUEL_RISK, MARGIN), len(pairs)
        losses = sum(own >= other for own, other in pairs)
        is_rout = count >= LEAST_TURNS and result.bounds[1] < _ROUT
        if is_rout or losses <= _outliers(count, _DUEL_RISK):
            return result
        is_hopeless = any(count >= after and result.ratio > ratio for after, ratio in _HOPELESS)
        if is_hopeless or count == most_turns or losses > _outliers(_DUEL_TURNS, _DUEL_RISK):
            return replace(result, is_clear=False)


def match(challenger: Timer, incumbent: Timer, has_time: Callable[[], bool]) -> DuelResult:
    """By how much one program beats another. Who leads has no say in when it stops."""
    pairs: list[tuple[float, float]] = []
    turns = in_turns(challenger, incumbent)
    while True:
        pairs.append(next(turns))
        result = _summary(pairs, _MATCH_RISK, _MATCH_MARGIN)
        low, high = result.bounds
        is_precise = len(pairs) in _MATCH_TURNS and high <= low * _MATCH_WIDTH
        is_late = len(pairs) >= LEAST_TURNS and not has_time()
        if is_precise or is_late or len(pairs) == _MATCH_TURNS[-1]:
            return result


def _summary(pairs: list[tuple[float, float]], risk: float, margin: float) -> DuelResult:
    ratios = sorted(own / other for own, other in pairs)
    ratio, cut = statistics.median(ratios), max(_outliers(len(ratios), risk), 0)
    low, high = ratios[cut], ratios[-1 - cut]
    seconds = statistics.median(other for _, other in pairs)
    return DuelResult(ratio, seconds, ratio < margin and high < 1, (low, high), len(pairs))


def _outliers(turns: int, risk: float) -> int:
    """The most losses k with P(Binomial(turns, 1/2) <= k) <= risk; -1 if none is that unlikely."""
    tails = itertools.accumulate(math.comb(turns, k) for k in range(turns + 1))
    return next(k for k, tail in enumerate(tails) if tail > risk * 2**turns) - 1
