"""One program drawn several times, with other extents and constants: its layers share kernels."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from random import Random

from iree_spv.dtypes import DType
from tools.fuzz.builder import Builder

_MEMBERS = 3


class FamilyBuilder(Builder):
    def __init__(self, random: Random, dtypes: Sequence[DType], special: bool, size: int) -> None:
        super().__init__(random, dtypes, special, size)
        self._own = Random(random.getrandbits(32))
        self._stretches = False

    def members(self) -> Iterator[None]:
        state, earlier = self.random.getstate(), []
        for _ in range(_MEMBERS):
            self.random.setstate(state)
            self.tensors = []
            yield
            earlier += self.tensors
            self.ends.append(self.tensors[-1])
            self._stretches = True
        self.tensors = earlier

    def stretched(self, extent: int) -> int:
        if extent < 2 or not self._stretches:
            return extent
        return self._own.choice((extent, extent, 2 * extent, 3 * extent, extent + 4, extent + 1))

    def sometimes_open(self, extent: int) -> int:
        return self.stretched(extent)

    def shape(self, rank: int) -> tuple[int, ...]:
        """Drawn as for the first member, so that all go on with the same random numbers."""
        stretches, self._stretches = self._stretches, False
        shape, self._stretches = super().shape(rank), stretches
        return tuple(map(self.stretched, shape))
