"""Grow a graph together with its values, so that each op can be vetted as it is added.

Every float stays a small whole number, an infinity or NaN, and every sum is exact in any order.
"""

from __future__ import annotations

import math
from collections.abc import Iterator, Sequence
from random import Random

import numpy as np

from iree_spv.dtypes import Array, DType
from iree_spv.ir import build, expr
from iree_spv.ir.expr import Expr
from iree_spv.ir.graph import Constant, Input, StructuredOp, Tensor, producers
from iree_spv.reference import evaluate_op
from iree_spv.rewrites import remaining_work
from iree_spv.sizes import at_most, smallest, typical

_EXTENTS = (1, 1, 2, 2, 3, 3, 4, 4, 4, 5, 6, 7, 8, 8, 9, 12, 16, 17, 33)
_MAX_ELEMENTS = 4000
_POINTS_PER_ELEMENT = 15
_MAX_VALUE = 2048  # What f16 holds exactly, so that precision="f16" changes nothing.
_MAX_SUM = {DType.bf16: 256, DType.f16: 2048, DType.f32: 2**20, DType.f64: 2**20}


class Builder:
    def __init__(self, random: Random, dtypes: Sequence[DType], special: bool, size: int) -> None:
        self.random = random
        self.dtypes = dtypes
        self.special = special  # Whether the data has infinities and NaNs.
        self.size = size  # About the most elements of a new shape.
        self.tensors: list[Tensor] = []
        self.ends: list[Tensor] = []  # The last tensor of each member.
        self.values: dict[Tensor, Array] = {}
        self._numbers = np.random.default_rng(random.getrandbits(32))

    def chance(self, probability: float) -> bool:
        return self.random.random() < probability

    def extent(self) -> int:
        return self.sometimes_open(0 if self.chance(0.005) else self.random.choice(_EXTENTS))

    def sometimes_open(self, extent: int) -> int:
        """A builder of ranges may give a run-time size instead."""
        return extent

    def stretched(self, extent: int) -> int:
        """A builder of families gives each member another."""
        return extent

    def members(self) -> Iterator[None]:
        """Yields once for each time that the program is to be drawn."""
        yield
        self.ends.append(self.tensors[-1])

    def shape(self, rank: int) -> tuple[int, ...]:
        while True:
            shape = tuple(self.extent() for _ in range(rank))
            if typical(math.prod(shape)) <= self.size:
                return shape

    def factors(self, size: int, rank: int) -> list[int]:
        """A shape of at least one axis that has `size` elements."""
        shape = []
        for _ in range(rank - 1):
            shape.append(self.random.choice([n for n in range(1, 34) if size % n == 0]))
            size //= shape[-1]
        return self.random.sample([*shape, size], len(shape) + 1)

    def pick(self, rank: int | None = None) -> Tensor:
        """Most often the latest tensor; reshaped, if a rank is asked for."""
        if not self.tensors or self.chance(0.04):
            own = self.random.choice((0, 1, 2, 2, 3, 3, 4, 4)) if rank is None else rank
            return self.leaf(self.shape(own), self.random.choice(self.dtypes), constants=0.05)
        tensor = self.tensors[-1] if self.chance(0.75) else self.random.choice(self.tensors)
        if rank is None or rank == len(tensor.shape):
            return tensor
        return build.reshape(tensor, self.factors(tensor.size, rank))

    def leaf(self, shape: Sequence[int], dtype: DType, constants: float = 0.5) -> Tensor:
        """A new argument or constant."""
        data = np.asarray(self._numbers.integers(-3, 4, tuple(shape)))
        if dtype.is_float and self.special and self.chance(0.6):
            odd = self._numbers.choice([np.inf, -np.inf, np.nan], data.shape)
            data = np.where(self._numbers.random(data.shape) < 1.5 / (data.size + 4), odd, data)
        elif not dtype.is_float and self.chance(0.15):
            data = np.asarray(self._numbers.integers(-(2**63), 2**63, data.shape))
        data = np.asarray(data > 0) if dtype is DType.i1 else data.astype(dtype.numpy)
        if self.chance(constants):
            if data.size and self.chance(0.12):
                data = np.broadcast_to(data.reshape(-1)[:1].reshape(()), data.shape)
            return Constant(data.shape, dtype, data)
        argument = Input(data.shape, dtype)
        self.values[argument] = data
        return argument

    def operand(self, shape: Sequence[int], dtype: DType) -> Tensor:
        """A tensor of this type: a new one, or a view of an old one, which makes diamonds."""
        size = math.prod(shape)
        equal = [t for t in self.tensors if t.size == size]
        larger = [t for t in self.tensors if at_most(size + 1, t.size)]
        if equal and self.chance(0.5):
            return self.cast(build.reshape(self.random.choice(equal), shape), dtype)
        if larger and self.chance(0.1):
            source = self.random.choice(larger)
            start = self.random.randint(0, smallest(source.size - size))
            part = build.extract_slice(build.reshape(source, [source.size]), [start], [size], [1])
            return self.cast(build.reshape(part, shape), dtype)
        return self.leaf(shape, dtype)

    def start(self, shape: Sequence[int], dtype: DType) -> Tensor:
        """What a reduction accumulates into."""
        if self.chance(0.3):
            return self.operand(shape, dtype)
        return build.fill(self.scalar(dtype), shape)

    def scalar(self, dtype: DType) -> Tensor:
        return build.splat(expr.const(0, dtype)) if self.chance(0.5) else self.operand((), dtype)

    def cast(self, tensor: Tensor, dtype: DType) -> Tensor:
        if tensor.dtype is dtype:
            return tensor
        return build.elementwise(lambda value: self.convert(value, dtype), tensor)

    def convert(self, value: Expr, dtype: DType) -> Expr:
        """A cast that MLIR defines for every value."""
        if value.dtype.is_float and not dtype.is_float:
            fits = expr.compare("olt", expr.apply("absf", value), expr.const(100, value.dtype))
            safe = expr.select(fits, value, expr.const(1, value.dtype))
            return expr.convert(expr.convert(safe, DType.i8 if dtype.bits == 1 else dtype), dtype)
        return expr.convert(value, dtype, unsigned=not value.dtype.is_float and self.chance(0.2))

    def add(self, results: Sequence[Tensor]) -> bool:
        """Keep these tensors, unless an op on the way to them is large or inexact."""
        for op in producers(results):
            if op.results[0] not in self.values and not self._evaluate(op):
                return False
        self.tensors += results
        return True

    def _evaluate(self, op: StructuredOp) -> bool:
        points = math.prod(loop.extent for loop in op.loops)
        most = max(_MAX_ELEMENTS, 2 * self.size)
        if points > _POINTS_PER_ELEMENT * most or max(t.size for t in op.tensors) > most:
            return False
        if self.special and remaining_work(op) < 1:  # By phases, some NaNs become infinities.
            return False
        made = evaluate_op(op, self.values)
        floats = [k for k, result in enumerate(op.results) if result.dtype.is_float]
        if any(largest(made[k]) > min(_MAX_VALUE, _MAX_SUM[op.results[k].dtype]) for k in floats):
            return False
        if floats and any(loop.is_reduction for loop in op.loops):
            bounds = evaluate_op(op.with_tensors({t: self._sizes(t) for t in op.tensors}), {})
            if any(largest(bounds[k]) > _MAX_SUM[op.results[k].dtype] // 2 for k in floats):
                return False
        self.values.update(zip(op.results, made, strict=True))
        return True

    def _sizes(self, tensor: Tensor) -> Tensor:
        """The finite magnitudes; a sum of these bounds every partial sum."""
        data = tensor.data if isinstance(tensor, Constant) else self.values.get(tensor)
        if data is None:
            return tensor
        sizes = np.where(np.isfinite(data), np.abs(data), np.zeros_like(data))
        return Constant(tensor.shape, tensor.dtype, sizes)


def largest(array: Array) -> float:
    """The largest finite magnitude."""
    sizes = np.abs(array.astype(np.float64))
    return float(np.max(sizes, initial=0, where=np.isfinite(sizes)))
