"""Which candidates to measure next: the cost model, corrected by what has been measured.

A Gaussian process learns the model's error in log time, as a function of a schedule's sizes and
switches. Candidates are taken by expected improvement, weighed against the seconds that they cost.
"""

from __future__ import annotations

import math
from collections import defaultdict
from collections.abc import Mapping, Sequence
from dataclasses import dataclass

import numpy as np

from iree_spv.choose import cost, rules
from iree_spv.dtypes import Array
from iree_spv.flow.dispatch import Dispatch
from iree_spv.flow.footprint import footprint
from iree_spv.schedule.model import Role, Schedule
from iree_spv.target import Target

# Standard deviations, in log time.
_NOISE = 0.08  # Of a measurement.
_LOCAL = 0.3  # Of the model's error that only similar schedules share.
_TREND = 0.06  # Of its error per unit of one feature.
_SLOPE = 0.3  # Of how far it exaggerates differences.
_REACH = 6.0  # The distance in features over which schedules count as similar.


@dataclass(frozen=True)
class Prospect:
    """What is known of a schedule before it runs."""

    estimate: float  # The logarithm of the cost model's time.
    features: Mapping[object, float]
    effort: float  # Seconds to compile, about.

    @staticmethod
    def of(dispatch: Dispatch, schedule: Schedule, target: Target) -> Prospect:
        features: defaultdict[object, float] = defaultdict(float)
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
        counts = cost.count(footprint(dispatch), cost.cuts(schedule), schedule, target)
        effort = 0.3 + 1e-9 * float(cost.compile_time(counts)) * (1 + schedule.peel)
        return Prospect(
            math.log(max(rules.estimate(dispatch, schedule, target), 1e-9)), features, effort
        )


def choose(
    measured: Sequence[tuple[Prospect, float]], pool: Sequence[Prospect], count: int
) -> list[int]:
    """Positions in `pool`, the most promising first. `measured` gives relative times."""
    prospects = [prospect for prospect, _ in measured] + list(pool)
    columns = {name: k for k, name in enumerate({n: 0 for p in prospects for n in p.features})}
    points = np.zeros((len(prospects), len(columns)))
    for row, prospect in zip(points, prospects, strict=True):
        row[[columns[name] for name in prospect.features]] = list(prospect.features.values())
    times = np.log([relative for _, relative in measured])
    best = int(times.argmin())
    estimates = np.array([prospect.estimate for prospect in prospects])
    points, estimates = points - points[best], estimates - estimates[best]
    efforts = np.array([prospect.effort for prospect in prospects])

    known, errors = list(range(len(measured))), list(times - times[best] - estimates[: len(times)])
    to_beat = 0.0
    while len(known) < min(len(measured) + count, len(prospects)):
        cross = _covariance(points, estimates, known)
        inverse = np.linalg.inv(cross[known] + _NOISE**2 * np.eye(len(known)))
        weights = cross @ inverse
        error = weights @ errors
        prior = 1 + _LOCAL**2 + (_SLOPE * estimates) ** 2 + _TREND**2 * (points**2).sum(1)
        spread = np.sqrt(np.maximum(prior - (weights * cross).sum(1), 1e-6))
        # Softplus has the shape of the expected improvement under a normal distribution.
        gain = spread * np.logaddexp(0, 1.7 * (to_beat - estimates - error) / spread)
        worth = gain / efforts**0.7
        worth[known] = -1
        # Pretend that it ran as predicted, so that the next one is unlike it.
        known.append(int(worth.argmax()))
        errors.append(error[known[-1]])
        to_beat = min(to_beat, estimates[known[-1]] + errors[-1])
    return [number - len(measured) for number in known[len(measured) :]]


def _covariance(points: Array, estimates: Array, known: list[int]) -> Array:
    products, lengths = points @ points[known].T, (points**2).sum(1)
    distances = np.sqrt(np.maximum(lengths[:, None] + lengths[known] - 2 * products, 0))
    linear = _SLOPE**2 * np.outer(estimates, estimates[known]) + _TREND**2 * products
    return np.asarray(1 + _LOCAL**2 * np.exp(-distances / _REACH) + linear)
