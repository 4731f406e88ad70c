"""Which candidates to measure next: the cost model, corrected by what has been measured.

A Gaussian process learns the model's error in log time, as a function of a schedule's sizes and
switches. It learns from similar layers too, whose errors are partly the same.
Candidates are taken by expected improvement, weighed against the seconds that they cost.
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
from iree_spv.flow.footprint import footprint_of
from iree_spv.schedule.model import Role, Schedule
from iree_spv.schedule.nest import UNROLLED
from iree_spv.schedule.tiling import cuts
from iree_spv.target import Target

# Standard deviations, in log time.
_NOISE = 0.08  # Of a measurement.
_LOCAL = 0.3  # Of the model's error that only similar schedules share.
_TREND = 0.06  # Of its error per unit of one feature.
_SLOPE = 0.3  # Of how far it exaggerates differences.
_REACH = 6.0  # The distance in features over which schedules count as similar.
_SHARED = 0.6  # The part of the variance that similar layers have in common.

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
        features: defaultdict[object, float] = defaultdict(float)
        # These only group the same code differently; a processor runs subgroups one by one.
        minor = [Role.SERIAL] + [Role.SUBGROUP] * target.has_quirk("serial_subgroups")
        for place, axis in enumerate(schedule.axes):
            features["place", axis.loops[-1]] = place / 3
            features["fused", axis.loops[-1]] = len(axis.loops) / 2
            features["limit", axis.loops[-1]] = float(axis.limit is not None)
            for depth, factor in enumerate(axis.factors):
                weight = 0.3 if factor.role in minor else 1
                features[axis.loops[-1], factor.role] += weight * math.log2(factor.size)
                features[factor.role] += weight * math.log2(factor.size) / 2
                features["depth", factor.role] += weight * depth / 4
        for name, value in schedule.to_json().items():
            if name != "axes":
                features.update({(name, it): 1.5 for it in ([True] if value is True else value)})
        estimate = math.log(max(rules.estimate(dispatch, schedule, target), 1e-9))
        return Prospect(estimate, features, _effort(dispatch, schedule, target))


def _effort(dispatch: Dispatch, schedule: Schedule, target: Target) -> float:
    """A GPU's compiler takes about linear time, and a matrix is one value to it."""
    if rules.has_gpu_rules(target):
        unrolled = schedule.size(*UNROLLED) * _MATRIX_POINTS ** schedule.has(Role.FRAGMENT)
        seconds = _SECONDS_PER_POINT * unrolled
    else:
        counts = cost.count(footprint_of(dispatch), cuts(schedule), schedule, target)
        seconds = 1e-9 * float(cost.compile_time(counts, target))
    return float(_LEAST_EFFORT + seconds * (1 + schedule.peel))


Measured = Sequence[tuple[Prospect, float]]  # The schedules of one layer, with relative times.


def choose(
    measured: Measured, pool: Sequence[Prospect], count: int, similar: Sequence[Measured] = ()
) -> list[int]:
    """Positions in `pool`, the most promising first."""
    layers = [*similar, measured]
    rows = [(k, *pair) for k, own in enumerate(layers) for pair in own]
    prospects = [prospect for _, prospect, _ in rows] + list(pool)
    columns = {name: k for k, name in enumerate({n: 0 for p in prospects for n in p.features})}
    points = np.zeros((len(prospects), len(columns)))
    for row, prospect in zip(points, prospects, strict=True):
        row[[columns[name] for name in prospect.features]] = list(prospect.features.values())
    groups = np.array([k for k, *_ in rows] + [len(similar)] * len(pool))
    times = np.log([relative for *_, relative in rows])
    # Each layer's times, estimates and trends count from its own fastest schedule.
    fastest = [
        np.where(groups[: len(rows)] == k, times, np.inf).argmin() for k in range(len(layers))
    ]
    origins = np.array(fastest)[groups]
    estimates = np.array([prospect.estimate for prospect in prospects])
    model = _Model(points, points - points[origins], estimates - estimates[origins], groups)
    estimates, efforts = model.estimates, np.array([prospect.effort for prospect in prospects])

    known = list(range(len(rows)))
    errors, to_beat = list(times - times[origins[known]] - estimates[known]), 0.0
    prior = 1 + _LOCAL**2 + (_SLOPE * estimates) ** 2 + _TREND**2 * (model.offsets**2).sum(1)
    while len(known) < min(len(rows) + count, len(prospects)):
        cross = model.covariance(known)
        inverse = np.linalg.inv(cross[known] + _NOISE**2 * np.eye(len(known)))
        weights = cross @ inverse
        error = weights @ errors
        spread = np.sqrt(np.maximum(prior - (weights * cross).sum(1), 1e-6))
        # Softplus has the shape of the expected improvement under a normal distribution.
        gain = spread * np.logaddexp(0, 1.7 * (to_beat - estimates - error) / spread)
        worth = gain / efforts**0.7
        worth[known] = -1
        # Pretend that it ran as predicted, so that the next one is unlike it.
        known.append(int(worth.argmax()))
        errors.append(error[known[-1]])
        to_beat = min(to_beat, estimates[known[-1]] + errors[-1])
    return [number - len(rows) for number in known[len(rows) :]]


@dataclass(frozen=True)
class _Model:
    """A row for each schedule."""

    points: Array  # Its features.
    offsets: Array  # The same, less those of its layer's fastest.
    estimates: Array
    layers: Array

    def covariance(self, known: list[int]) -> Array:
        points, offsets, estimates = self.points, self.offsets, self.estimates
        products, lengths = points @ points[known].T, (points**2).sum(1)
        distances = np.sqrt(np.maximum(lengths[:, None] + lengths[known] - 2 * products, 0))
        varying = _LOCAL**2 * np.exp(-distances / _REACH)
        varying += _SLOPE**2 * np.outer(estimates, estimates[known])
        varying += _TREND**2 * offsets @ offsets[known].T
        is_same = self.layers[:, None] == self.layers[known]
        return np.asarray(is_same + varying * np.where(is_same, 1, _SHARED))
