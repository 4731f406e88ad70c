"""Memrefs as tensors: a write gives a buffer new contents, and a view is a way into a buffer."""

from __future__ import annotations

import math
from dataclasses import astuple, dataclass

from iree_spv.dtypes import DType
from iree_spv.errors import SourceError
from iree_spv.ir import build
from iree_spv.ir.graph import Tensor


@dataclass(eq=False)
class Allocation:
    """An allocation, an argument or a global, with what it holds at this point of the program."""

    contents: Tensor
    read_only: str = ""  # Why it must not be written, if so.
    is_written: bool = False


@dataclass(frozen=True)
class Slice:
    offsets: tuple[int, ...]
    shape: tuple[int, ...]
    strides: tuple[int, ...]  # Positive.

    def read(self, whole: Tensor) -> Tensor:
        return build.extract_slice(whole, self.offsets, self.shape, self.strides)

    def write(self, part: Tensor, whole: Tensor) -> Tensor:
        return build.insert_slice(part, whole, self.offsets, self.strides)

    def avoids(self, other: Slice) -> bool:
        """Whether, along some axis, one ends before the other begins or the two interleave."""
        return any(
            a + (m - 1) * s < b or b + (n - 1) * t < a or (a - b) % math.gcd(s, t)
            for a, m, s, b, n, t in zip(*astuple(self), *astuple(other), strict=True)
        )


@dataclass(frozen=True)
class Reshape:
    shape: tuple[int, ...]

    def read(self, whole: Tensor) -> Tensor:
        return build.reshape(whole, self.shape)

    def write(self, part: Tensor, whole: Tensor) -> Tensor:
        return build.reshape(part, whole.shape)


@dataclass(frozen=True)
class MemRef:
    """The value of a memref. Only logical indices count, so layouts play no part."""

    buffer: Allocation
    steps: tuple[Slice | Reshape, ...] = ()

    @property
    def shape(self) -> tuple[int, ...]:
        return self.steps[-1].shape if self.steps else self.buffer.contents.shape

    @property
    def dtype(self) -> DType:
        return self.buffer.contents.dtype

    def then(self, step: Slice | Reshape) -> MemRef:
        """A view of this view. A step that keeps the shape keeps every element in its place."""
        return self if step.shape == self.shape else MemRef(self.buffer, (*self.steps, step))

    def read(self) -> Tensor:
        return self._levels()[-1]

    def write(self, contents: Tensor) -> None:
        if self.buffer.read_only:
            raise SourceError(f"it writes to {self.buffer.read_only}; write to a copy instead")
        for step, whole in zip(self.steps[::-1], self._levels()[-2::-1], strict=True):
            contents = step.write(contents, whole)
        self.buffer.contents, self.buffer.is_written = contents, True

    def may_overlap(self, other: MemRef) -> bool:
        if self.buffer is not other.buffer:
            return False
        for own, theirs in zip(self.steps, other.steps, strict=False):
            if own != theirs:
                return not (
                    isinstance(own, Slice) and isinstance(theirs, Slice) and own.avoids(theirs)
                )
        return True

    def __str__(self) -> str:
        return f"memref<{'x'.join(map(str, (*self.shape, self.dtype)))}>"

    def _levels(self) -> list[Tensor]:
        levels = [self.buffer.contents]
        for step in self.steps:
            levels.append(step.read(levels[-1]))
        return levels
