"""Which candidates to measure next: the cost model, corrected by what has been measured.

A ridge regression learns the model's error in log time from a schedule's sizes and switches. Where
the model suits the device this adds little. Where it does not, the search gains far more with it.
"""

from __future__ import annotations

import math
from collections import defaultdict
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import TypeVar

import numpy as np

from iree_spv.choose import cost, rules
from iree_spv.flow.dispatch import Dispatch
from iree_spv.flow.footprint import footprint_of
from iree_spv.schedule.model import Role, Schedule
from iree_spv.schedule.nest import UNROLLED
from iree_spv.schedule.tiling import cuts
from iree_spv.target import Target

T = TypeVar("T")

_PENALTY = 2.0  # On the squares of the regression's weights.
_EFFORT_WEIGHT = 0.15  # Twice the time to compile counts as 2**0.15 times the time to run.
_LEAST_EFFORT, _SECONDS_PER_POINT = 0.3, 2e-4
_MATRIX_POINTS = 8  # An unrolled matrix product makes about as much code as so many points.


@dataclass(frozen=True)
class Prospect:
    """What is known of a schedule before it runs."""

    estimate: float  # The logarithm of the cost model's time.
    features: Mapping[object, float]
    effort: float  # Seconds to compile, about.

    @staticmethod
    def of(dispatch: Dispatch, schedule: Schedule, target: Target) -> Prospect:
        estimate = math.log(max(rules.estimate(dispatch, schedule, target), 1e-9))
        features: dict[object, float] = defaultdict(float, {"estimate": 3 * estimate})
        # These only group the same code differently; a processor runs subgroups one by one.
        minor = [Role.SERIAL] + [Role.SUBGROUP] * target.has_quirk("serial_subgroups")
        for place, axis in enumerate(schedule.axes):
            features["place", axis.loops[-1]] = place / 3
            features["fused", axis.loops[-1]] = len(axis.loops) / 2
            for depth, factor in enumerate(axis.factors):
                weight = 0.3 if factor.role in minor else 1
                features[axis.loops[-1], factor.role] += weight * math.log2(factor.size)
                features[factor.role] += weight * math.log2(factor.size) / 2
                features["depth", factor.role] += weight * depth / 4
        for name, value in schedule.to_json().items():
            if name != "axes":
                features.update({(name, it): 1.5 for it in ([True] if value is True else value)})
        if rules.has_gpu_rules(target):  # Those compilers take about linear time.
            unrolled = schedule.size(*UNROLLED) * _MATRIX_POINTS ** schedule.has(Role.FRAGMENT)
            seconds = _SECONDS_PER_POINT * unrolled
        else:
            counts = cost.count(footprint_of(dispatch), cuts(schedule), schedule, target)
            seconds = 1e-9 * float(cost.compile_time(counts, target))
        return Prospect(estimate, features, _LEAST_EFFORT + seconds * (1 + schedule.peel))


def rank(pool: Mapping[T, Prospect], measured: Sequence[tuple[Prospect, float]]) -> list[T]:
    """The most promising first. `measured` has schedules with their times."""
    names = list(dict.fromkeys(name for it in pool.values() for name in it.features))
    rows = [[it.features.get(name, 0) for name in names] for it, _ in measured]
    points = np.array(rows or [[0] * len(names)])
    points = points - points.mean(0)  # The unit of time is of no account.
    errors = [math.log(time) - it.estimate for it, time in measured] or [0]
    gram = points.T @ points + _PENALTY * np.eye(len(names))
    weights = dict(zip(names, np.linalg.solve(gram, points.T @ errors), strict=True))

    def score(it: Prospect) -> float:
        error = sum(weights[name] * value for name, value in it.features.items())
        return it.estimate + error + _EFFORT_WEIGHT * math.log(it.effort)

    return sorted(pool, key=lambda key: score(pool[key]))
