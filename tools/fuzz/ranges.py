"""Grow a graph with run-time sizes, and its values at several of those sizes.

The makers are those of fixed programs. One that needs a size's value gives way to the next.
"""

from __future__ import annotations

from collections.abc import Sequence
from random import Random

from iree_spv import sizes
from iree_spv.dtypes import Array, DType
from iree_spv.ir.graph import Input, Tensor, producers
from tools.fuzz.builder import Builder

_SHARE = 0.45  # Of the extents, which are run-time sizes.


class RangedBuilder(Builder):
    """Each sample of the sizes has a fixed builder, which vets each op there."""

    def __init__(self, random: Random, dtypes: Sequence[DType], special: bool, size: int) -> None:
        super().__init__(random, dtypes, special, size)
        dims = {name: _dim(random) for name in ("h", "w", "n")[: random.choice((1, 2, 2, 3))]}
        self.symbols = [sizes.symbol(name, dim) for name, dim in dims.items()]
        samples = [None, *({n: dim.values[end] for n, dim in dims.items()} for end in (0, -1))]
        samples += [{n: random.choice(dim.values) for n, dim in dims.items()} for _ in range(2)]
        self.samples = [sizes.at(sample) for sample in samples]
        self.fixed = [Builder(random, dtypes, special, 4 * size) for _ in samples]
        self.twins: list[dict[Tensor, Tensor]] = [{} for _ in samples]
        # A call gives the sizes by the shapes of these, which nothing reads.
        self.anchors = [self.leaf((it,), DType.f32) for it in self.symbols]

    @property
    def runs(self) -> list[dict[Tensor, Array]]:
        """For each sample, the values of the arguments and of each op's results."""
        return [
            {tensor: own.values[twin] for tensor, twin in twins.items() if twin in own.values}
            for own, twins in zip(self.fixed, self.twins, strict=True)
        ]

    def sometimes_open(self, extent: int) -> int:
        return self.random.choice(self.symbols) if self.chance(_SHARE) else max(extent, 1)

    def factors(self, size: int, rank: int) -> list[int]:
        shape = super().factors(sizes.divisor(size), rank)
        rest = size // sizes.divisor(size)
        for it in self.symbols * 2:
            factor = it // sizes.divisor(it)
            if rest % factor == 0:
                shape[self.random.randrange(len(shape))] *= factor
                rest //= factor
        shape[self.random.randrange(len(shape))] *= rest
        return shape

    def leaf(self, shape: Sequence[int], dtype: DType, constants: float = 0.5) -> Tensor:
        if sizes.is_fixed(*shape) and self.chance(constants):
            return super().leaf(shape, dtype, 1)
        argument = Input(tuple(shape), dtype)
        for size, own, twins in zip(self.samples, self.fixed, self.twins, strict=True):
            twins[argument] = own.leaf([max(size(n), 0) for n in shape], dtype, 0)
        return argument

    def add(self, results: Sequence[Tensor]) -> bool:
        ops = [op for op in producers(results) if op.results[0] not in self.values]
        extents = [n for op in ops for tensor in op.tensors for n in tensor.shape]
        extents += [loop.extent for op in ops for loop in op.loops]
        if sizes.is_fixed(*extents) and not self.tensors:
            return False
        if any(sizes.smallest(n) < 1 for n in extents if not sizes.is_fixed(n)):
            return False
        for size, own, twins in zip(self.samples, self.fixed, self.twins, strict=True):
            for op in ops:
                twins.update(zip(op.results, op.resized(size, twins).results, strict=True))
            if not own.add([twins.get(it) or it.resized(size) for it in results]):
                return False
        self.values |= self.runs[0]
        self.tensors += results
        return True


def _dim(random: Random) -> sizes.Dim:
    step = random.choice((1, 1, 1, 2, 4, 8))
    low = random.choice((step, step, step * 2, random.randint(1, 7)))
    values = range(low, low + max(random.choice((3, 8, 12, 20, 36)), step) + 1, step)
    return sizes.Dim(low, values[-1], step=step, typical=random.choice(values))
