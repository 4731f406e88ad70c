"""Lay a constant out at compile time in the order in which a kernel reads it."""

from __future__ import annotations

import math
from collections.abc import Callable, Mapping
from dataclasses import dataclass, replace

import numpy as np
from numpy.lib.stride_tricks import as_strided

from iree_spv.dtypes import Array
from iree_spv.index import Index
from iree_spv.schedule.nest import Subloop


@dataclass(frozen=True)
class Packing:
    """A new constant with an axis per subloop: the element of a slot at `offset`, or zero."""

    slot: int
    subloops: tuple[Subloop, ...]
    axes: tuple[tuple[Subloop, ...], ...]  # The same by the axis that they cut, outermost first.
    offset: Index
    bounds: tuple[tuple[Index, int], ...]  # Zero unless each index is below its extent.
    head: int = 0  # So many of the slot's first elements come before it, as they are.

    @property
    def shape(self) -> tuple[int, ...]:
        return tuple(subloop.size for subloop in self.subloops)

    @property
    def size(self) -> int:
        return self.head + math.prod(self.shape)

    @property
    def layout(self) -> str:
        return f"packed by {', '.join(subloop.name for subloop in self.subloops) or 'nothing'}"

    def resized(self, size: Callable[[int], int]) -> Packing:
        """A family's packing, with the numbers of one member."""
        new = {it: replace(it, size=size(it.size)) for it in self.subloops}
        return replace(
            self,
            subloops=tuple(new.values()),
            axes=tuple(tuple(new[it] for it in axis) for axis in self.axes),
            offset=self.offset.resized(size),
            bounds=tuple((index.resized(size), size(extent)) for index, extent in self.bounds),
        )

    def offsets(self, grid: Mapping[str, Array | int], size: int) -> Array:
        """At these values of the subloops, in a slot of `size` elements; -1 stands for a zero."""
        offsets = np.asarray(self.offset.evaluate(grid))
        is_read = (offsets >= 0) & (offsets < size)
        for index, extent in self.bounds:
            is_read = is_read & (index.evaluate(grid) < extent)
        return np.where(is_read, offsets, -1)

    def apply(self, flat: Array) -> Array:
        """The packed constant, given the slot's elements."""
        names = [subloop.name for subloop in self.subloops]
        grid = dict(zip(names, np.indices(self.shape, np.int64, sparse=True), strict=True))
        if self.offset.is_linear and self.offset.is_within(flat.size):  # Several times quicker.
            steps = [self.offset.coefficient(name) * flat.strides[0] for name in names]
            packed = as_strided(flat[self.offset.constant :], self.shape, steps).copy()
            for index, extent in self.bounds:
                np.copyto(packed, np.zeros((), flat.dtype), where=index.evaluate(grid) >= extent)
        else:
            offsets = np.broadcast_to(self.offsets(grid, flat.size), self.shape)
            packed = np.asarray(flat.take(offsets))
            np.copyto(packed, np.zeros((), flat.dtype), where=offsets < 0)
        return np.concatenate([flat[: self.head], packed.reshape(-1)]) if self.head else packed
