"""A sum of products seen as a matrix product, as the rules for GPUs see it."""

from __future__ import annotations

import math
from collections.abc import Sequence
from dataclasses import dataclass, replace

import numpy as np

from iree_spv.choose.choices import Choices
from iree_spv.flow.dispatch import Dispatch
from iree_spv.flow.footprint import Footprint, footprint_of
from iree_spv.index import ceil_div
from iree_spv.schedule.model import Axis, Factor, Role
from iree_spv.schedule.tiling import Number
from iree_spv.target import Target

Loops = tuple[str, ...]

_MIN_STEPS_PER_PART = 128


@dataclass(frozen=True)
class Sides:
    """In a convolution the rows are the pixels, and the columns are the output channels."""

    footprint: Footprint
    rows: Loops  # The loops that only the first multiplicand has, in the result's order.
    columns: Loops  # Likewise for the second.
    batch: Loops  # The other parallel loops, such as groups.
    operands: tuple[int, int]

    @property
    def sliding(self) -> Loops:
        """The last two of the first operand's loops along which a window slides."""
        outputs = {window.output for window in self.footprint.operands[self.operands[0]].windows}
        return tuple(name for name in self.rows if name in outputs)[-2:]

    @property
    def taps(self) -> Loops:
        taps = {window.tap for window in self.footprint.operands[self.operands[0]].windows}
        return tuple(name for name in self.footprint.reductions if name in taps)

    @property
    def channels(self) -> Loops:
        return tuple(name for name in self.footprint.reductions if name not in self.taps)

    def in_result_order(self, tile: Choices) -> Choices:
        """So that neighbouring invocations and workgroups write neighbouring elements."""
        axes = sorted(tile.axes, key=lambda axis: self.footprint.parallel.index(axis.loops[-1]))
        return replace(tile, axes=tuple(axes))

    def most_parts(self, axes: Sequence[Axis], rounds: int, target: Target) -> Number:
        """The parts of the reduction that give each core so many workgroups; 1 if it has one."""
        footprint = self.footprint
        parallel = [axis for axis in axes if axis.loops[0] in footprint.parallel]
        named = [name for axis in parallel for name in axis.loops]
        blocks = footprint.extent(name for name in footprint.parallel if name not in named)
        blocks *= math.prod(ceil_div(footprint.extent(it.loops), it.tile) for it in parallel)
        most = footprint.extent(footprint.reductions) // _MIN_STEPS_PER_PART
        parts = np.clip(rounds * target.cores // blocks, 1, max(most, 1))
        return np.where(blocks < target.cores, parts, 1)

    def with_parts(self, choices: Choices, loops: Loops, target: Target) -> Choices:
        """Each choice, and where it leaves cores idle also with workgroups that share `loops`."""
        once, twice = (self.most_parts(choices.axes, rounds, target) for rounds in (1, 2))
        parts: Number = np.stack([np.broadcast_to(it, choices.count) for it in (1, once, twice)])
        kinds, rows = np.nonzero(np.diff(parts, axis=0, prepend=0))
        shared = (Factor(Role.WORKGROUP, parts[kinds, rows]),)
        axes = [
            Axis(it.loops, shared * (it.loops == loops) + it.factors) for it in choices[rows].axes
        ]
        return Choices(tuple(axes), len(rows))


def sides_of(dispatch: Dispatch) -> Sides | None:
    footprint = footprint_of(dispatch)
    operands = [k for k, operand in enumerate(footprint.operands) if operand.loops]
    if not dispatch.product or len(operands) != 2 or not footprint.reductions:
        return None
    if (first := dispatch.product.left.plain) and first.attr == operands[1]:
        operands.reverse()
    left, right = (footprint.operands[k].loops for k in operands)
    rows, columns = (
        tuple(name for name in footprint.parallel if name in own - other)
        for own, other in ((left, right), (right, left))
    )
    batch = tuple(name for name in footprint.parallel if name not in rows + columns)
    return (
        Sides(footprint, rows, columns, batch, (operands[0], operands[1]))
        if rows and columns
        else None
    )


def packable(footprint: Footprint, axes: Sequence[Axis]) -> tuple[int, ...]:
    """The constants that packing would not repeat: no axis fuses a loop of theirs with another."""
    return tuple(
        number
        for number, operand in enumerate(footprint.operands)
        if operand.can_pack
        and not operand.windows
        and all(len({name in operand.loops for name in axis.loops}) == 1 for axis in axes)
    )
