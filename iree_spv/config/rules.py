"""Rules: schedules by shape and target, best first. The first that the target can hold is used."""

from __future__ import annotations

from collections.abc import Iterator

from iree_spv.flow.dispatch import Dispatch
from iree_spv.ir.graph import StructuredOp
from iree_spv.rewrites import ConvolutionShape
from iree_spv.schedule.model import Schedule
from iree_spv.target import Target


def rule_schedules(dispatch: Dispatch, target: Target) -> Iterator[Schedule]:
    yield from ()


def winograd_tile(op: StructuredOp, shape: ConvolutionShape, target: Target) -> int | None:
    """The Winograd variant that pays for a convolution, if any does."""
    return None
