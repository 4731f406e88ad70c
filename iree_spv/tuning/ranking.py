"""Which candidates to measure next: the cost model, corrected by what has been measured.

A Gaussian process learns the model's error in log time from a schedule's sizes and switches, also
from similar layers, whose errors are partly the same. Candidates go by expected improvement for
their effort, so one that is like none tried comes before one that only respells the fastest.
"""

from __future__ import annotations

import math
from collections import defaultdict
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import TypeAlias, TypeVar

import numpy as np

from iree_spv.choose import cost, rules
from iree_spv.flow.dispatch import Dispatch
from iree_spv.flow.footprint import footprint_of
from iree_spv.schedule.model import Role, Schedule
from iree_spv.schedule.nest import UNROLLED
from iree_spv.schedule.tiling import cuts
from iree_spv.schedule.verify import extent, is_reduction
from iree_spv.target import Target

T = TypeVar("T")
Measured: TypeAlias = Sequence[tuple["Prospect", float]]  # A layer's times, the least first.

# Deviations in log time: of a measurement; of the error per unit of a feature; of the error that
# only schedules within about `_REACH` in their features share.
_NOISE, _TREND, _LOCAL, _REACH = 0.05, 0.03, 0.15, 5.0
_SURPRISE = 0.4  # A greater error counts as this much: a cliff or a hiccup sets no trend.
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
        doubt = 1 + rules.has_gpu_rules(target)  # That model was fitted to no hardware.
        estimate = math.log(max(rules.estimate(dispatch, schedule, target), 1e-9)) / doubt
        features: dict[object, float] = defaultdict(float)
        # These only group the same code differently; a processor runs subgroups one by one.
        minor = [Role.SERIAL, Role.VECTOR] + [Role.SUBGROUP] * target.has_quirk("serial_subgroups")
        for place, axis in enumerate(schedule.axes):
            name, reduces = axis.loops[-1], is_reduction(dispatch, axis)
            features["place", name], features["fused", name] = place / 3, len(axis.loops) / 2
            # Where one tile covers an axis, the guards along it are known as it is compiled.
            features["whole", name] = 3 * (not reduces and axis.tile >= extent(dispatch, axis))
            for role in dict.fromkeys([Role.REGISTER, *(it.role for it in axis.factors)]):
                size = axis.size(*UNROLLED) if role is Role.REGISTER else axis.size(role)
                features[name, role] = (0.3 if role in minor else 1) * math.log2(size)
                features[reduces, role] += features[name, role]
        for name, value in schedule.to_json().items():
            for operand in () if name == "axes" else [None] if value is True else value:
                features[name, operand] = 1.5 * doubt
        if rules.has_gpu_rules(target):  # Those compilers take about linear time.
            unrolled = schedule.size(*UNROLLED) * _MATRIX_POINTS ** schedule.has(Role.FRAGMENT)
            seconds = _SECONDS_PER_POINT * unrolled
        else:
            counts = cost.count(footprint_of(dispatch), cuts(schedule), schedule, target)
            seconds = 1e-9 * float(cost.compile_time(counts, target))
        return Prospect(estimate, features, _LEAST_EFFORT + seconds * (1 + schedule.peel))


def choose(pool: Mapping[T, Prospect], layers: Sequence[Measured], count: int) -> list[T]:
    """The most promising for the first of the layers. Each of those has a measurement."""
    rows = [(k, *it) for k, own in enumerate(layers) for it in own]
    prospects, known = [it for _, it, _ in rows] + [*pool.values()], [*range(len(rows))]
    layer = np.array([k for k, *_ in rows] + [0] * len(pool))
    origin = np.searchsorted(layer[known], layer)  # A layer counts from its fastest schedule.
    names = list(dict.fromkeys(name for it in prospects for name in it.features))
    points = np.array([[it.features.get(name, 0) for name in names] for it in prospects])
    estimates, efforts = np.array([(it.estimate, it.effort) for it in prospects]).T
    times, estimates = np.log([time for *_, time in rows]), estimates - estimates[origin]
    times = np.minimum(times - times[origin[known]], np.maximum(estimates[known], 0) + _SURPRISE)
    errors, lengths = [*(times - estimates[known])], (points**2).sum(1)
    trends = np.c_[_TREND * (points - points[origin]), estimates / 4]  # It may exaggerate, too.
    while len(known) < min(len(rows) + count, len(prospects)):
        squares = np.maximum(lengths[:, None] + lengths[known] - 2 * points @ points[known].T, 0)
        cross = _LOCAL**2 * np.exp(-squares / _REACH**2) + trends @ trends[known].T
        cross = np.where(layer[:, None] == layer[known], 1 + cross, _SHARED * cross)
        weights = cross @ np.linalg.inv(cross[known] + _NOISE**2 * np.eye(len(known)))
        spread = np.sqrt(np.abs(1 + _LOCAL**2 + (trends**2).sum(1) - (weights * cross).sum(1)))
        times = estimates + weights @ errors
        lead = times[known][layer[known] == 0].min() - times
        # Softplus has the shape of the expected improvement under a normal distribution.
        worth = spread * np.logaddexp(0, 1.7 * lead / spread) / efforts
        worth[known] = -1
        known.append(int(worth.argmax()))  # Taken to run as expected, so the next is unlike it.
        errors.append(weights[known[-1]] @ errors)
    return [[*pool][number - len(rows)] for number in known[len(rows) :]]
