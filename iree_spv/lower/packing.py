"""Lay a constant out at compile time in the order in which a kernel reads it."""

from __future__ import annotations

import math
from dataclasses import dataclass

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

    def apply(self, flat: Array) -> Array:
        """The packed constant, given the slot's elements."""
        names = [subloop.name for subloop in self.subloops]
        grid = dict(zip(names, np.indices(self.shape, np.int64, sparse=True), strict=True))
        if self.offset.is_linear and self.offset.is_within(flat.size):  # Several times quicker.
            steps = [self.offset.coefficient(name) * flat.strides[0] for name in names]
            packed = as_strided(flat[self.offset.constant :], self.shape, steps).copy()
        else:
            offsets = np.broadcast_to(self.offset.evaluate(grid), self.shape)
            packed = np.asarray(flat.take(offsets, mode="clip"))
        for index, extent in self.bounds:
            np.copyto(packed, np.zeros((), flat.dtype), where=index.evaluate(grid) >= extent)
        return np.concatenate([flat[: self.head], packed.reshape(-1)]) if self.head else packed
