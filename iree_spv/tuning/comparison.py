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

Timer = Callable[[], float]  # Runs one side once, and gives the seconds.

MARGIN = 0.97  # A kernel's smaller gain is not worth an entry.
LEAST_TURNS = 5
_KERNEL_RISK, _KERNEL_TURNS = 0.001, 41  # 10 wins of 10, 13 of 14, 16 of 18, up to 31 of 41.
_HOPELESS = ((1, 2.5), (3, 1.05), (9, MARGIN))  # After so many turns, such a ratio loses.
_DECISIVE = 0.6  # `LEAST_TURNS` ratios below this settle a comparison.
_PROGRAM_RISK, _PROGRAM_TURNS, _PROGRAM_MARGIN = 0.01, range(21, 202), 0.99
_PROGRAM_WIDTH = 1.02  # Timing programs ends once the ratio's bounds are this close.


@dataclass(frozen=True)
class Comparison:
    ratio: float  # The candidate's time over the baseline's: the median of the turns.
    seconds: float  # The baseline's.
    is_clear: bool  # Whether the candidate is clearly faster.
    bounds: tuple[float, float]  # A confidence interval for `ratio`.
    turns: int


def in_turns(candidate: Timer, baseline: Timer) -> Iterator[tuple[float, float]]:
    """Going first may help or harm, so they alternate."""
    while True:
        yield (baseline(), candidate())[::-1]
        yield candidate(), baseline()


def compare(candidate: Timer, baseline: Timer, most_turns: int = _KERNEL_TURNS) -> Comparison:
    """Whether one kernel beats another. It stops once the answer is plain."""
    pairs: list[tuple[float, float]] = []
    turns = in_turns(candidate, baseline)
    while True:
        pairs.append(next(turns))
        result, count = _summary(pairs, _KERNEL_RISK, MARGIN), len(pairs)
        losses = sum(own >= other for own, other in pairs)
        is_decisive = count >= LEAST_TURNS and result.bounds[1] < _DECISIVE
        if is_decisive or losses <= _outliers(count, _KERNEL_RISK):
            return result
        is_hopeless = any(count >= after and result.ratio > ratio for after, ratio in _HOPELESS)
        if is_hopeless or count == most_turns or losses > _outliers(_KERNEL_TURNS, _KERNEL_RISK):
            return replace(result, is_clear=False)


def compare_programs(candidate: Timer, baseline: Timer, has_time: Callable[[], bool]) -> Comparison:
    """By how much one program beats another. Who leads has no say in when it stops."""
    pairs: list[tuple[float, float]] = []
    turns = in_turns(candidate, baseline)
    while True:
        pairs.append(next(turns))
        result = _summary(pairs, _PROGRAM_RISK, _PROGRAM_MARGIN)
        low, high = result.bounds
        is_precise = len(pairs) in _PROGRAM_TURNS and high <= low * _PROGRAM_WIDTH
        is_late = len(pairs) >= LEAST_TURNS and not has_time()
        if is_precise or is_late or len(pairs) == _PROGRAM_TURNS[-1]:
            return result


def _summary(pairs: list[tuple[float, float]], risk: float, margin: float) -> Comparison:
    ratios = sorted(own / other for own, other in pairs)
    ratio, cut = statistics.median(ratios), max(_outliers(len(ratios), risk), 0)
    low, high = ratios[cut], ratios[-1 - cut]
    seconds = statistics.median(other for _, other in pairs)
    return Comparison(ratio, seconds, ratio < margin and high < 1, (low, high), len(pairs))


def _outliers(turns: int, risk: float) -> int:
    """The most losses k with P(Binomial(turns, 1/2) <= k) <= risk; -1 if none is that unlikely."""
    tails = itertools.accumulate(math.comb(turns, k) for k in range(turns + 1))
    return next(k for k, tail in enumerate(tails) if tail > risk * 2**turns) - 1
