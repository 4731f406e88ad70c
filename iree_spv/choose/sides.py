"""A sum of products seen as a matrix product, as the rules for GPUs see it."""

from __future__ import annotations

import math
from collections.abc import Iterator, Sequence
from dataclasses import dataclass

from iree_spv.flow.dispatch import Dispatch
from iree_spv.flow.footprint import Footprint, footprint_of
from iree_spv.index import ceil_div
from iree_spv.schedule.model import Axis, Schedule
from iree_spv.target import Target

Loops = tuple[str, ...]
Variants = Iterator[Schedule]  # Of one tile of the results; the first stands for them all.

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

    def in_result_order(self, axes: Sequence[Axis]) -> list[Axis]:
        """So that neighbouring invocations and workgroups write neighbouring elements."""
        return sorted(axes, key=lambda axis: self.footprint.parallel.index(axis.loops[-1]))

    def parts(self, axes: Sequence[Axis], target: Target) -> list[int]:
        """Into how many workgroups the reduction might be split, given the parallel axes."""
        named = [name for axis in axes for name in axis.loops]
        blocks = self.footprint.extent(
            name for name in self.footprint.parallel if name not in named
        )
        blocks *= math.prod(ceil_div(self.footprint.extent(a.loops), a.tile) for a in axes)
        most = self.footprint.extent(self.footprint.reductions) // _MIN_STEPS_PER_PART
        wanted = [min(rounds * target.cores // blocks, most) for rounds in (1, 2)]
        return sorted({1, *(n for n in wanted if n > 1 and blocks < target.cores)})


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


def blocks(
    extent: int, unit: int, workers: Sequence[int], unrolls: Sequence[int]
) -> Iterator[tuple[int, int]]:
    """(workers, unroll factor) for tiles of `unit` times both, unless less would do as well."""
    units = ceil_div(extent, unit)
    for count in workers:
        for unroll in unrolls:
            tiles = ceil_div(units, count * unroll)
            smaller = [(n, unroll) for n in workers if n < count]
            smaller += [(count, n) for n in unrolls if n < unroll]
            if all(ceil_div(units, a * b) > tiles for a, b in smaller):
                yield count, unroll
