"""Rules: schedules by shape and target, best first. The first that the target can hold is used."""

from __future__ import annotations

from collections.abc import Iterator

from iree_spv.config import cpu_rules, gpu_rules
from iree_spv.config.cost import estimate
from iree_spv.flow.dispatch import Dispatch
from iree_spv.ir.graph import StructuredOp
from iree_spv.rewrites import ConvolutionShape
from iree_spv.schedule.model import Role, Schedule
from iree_spv.target import Target

_TILES_PER_LAYOUT = 40


def rule_schedules(dispatch: Dispatch, target: Target) -> Iterator[Schedule]:
    return _schedules(dispatch, target, 1)


def candidates(dispatch: Dispatch, target: Target) -> list[Schedule]:
    """The rules' schedules and their runners-up, for a tuner to start from."""
    return list(dict.fromkeys(_schedules(dispatch, target, _TILES_PER_LAYOUT)))


def winograd_tile(op: StructuredOp, shape: ConvolutionShape, target: Target) -> int | None:
    """The Winograd variant that pays for a convolution, if any does."""
    return None


def _schedules(dispatch: Dispatch, target: Target, per_layout: int) -> Iterator[Schedule]:
    is_gpu = target.rules == "gpu" or target.subgroup_size is None
    for family in gpu_rules.families(dispatch, target) if is_gpu or target.matrix_shapes else ():
        if not is_gpu and not any(schedule.has(Role.FRAGMENT) for schedule in family):
            break  # Of a GPU's schedules, a software driver takes only those for matrix units.
        yield from sorted(family, key=lambda schedule: estimate(dispatch, schedule, target))
    if not is_gpu:
        yield from cpu_rules.schedules(dispatch, target, per_layout)
