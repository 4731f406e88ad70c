"""Memrefs as tensors: a write gives a buffer new contents, and a view is a way into a buffer."""

from __future__ import annotations

from dataclasses import dataclass

from iree_spv.dtypes import DType
from iree_spv.errors import SourceError
from iree_spv.ir import build
from iree_spv.ir.graph import Tensor


@dataclass(eq=False)
class Buffer:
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
        """Whether the two share no index along some axis."""
        return any(set(a).isdisjoint(b) for a, b in zip(self._ranges, other._ranges, strict=True))

    @property
    def _ranges(self) -> list[range]:
        axes = zip(self.offsets, self.shape, self.strides, strict=True)
        return [range(first, first + size * step, step) for first, size, step in axes]


@dataclass(frozen=True)
class Reshape:
    shape: tuple[int, ...]

    def read(self, whole: Tensor) -> Tensor:
        return build.reshape(whole, self.shape)

    def write(self, part: Tensor, whole: Tensor) -> Tensor:
        return build.reshape(part, whole.shape)


@dataclass(frozen=True)
class View:
    """The value of a memref. Only logical indices count, so layouts play no part."""

    buffer: Buffer
    steps: tuple[Slice | Reshape, ...] = ()

    @property
    def shape(self) -> tuple[int, ...]:
        return self.steps[-1].shape if self.steps else self.buffer.contents.shape

    @property
    def dtype(self) -> DType:
        return self.buffer.contents.dtype

    def then(self, step: Slice | Reshape) -> View:
        """A view of this view. A step that keeps the shape keeps every element in its place."""
        return self if step.shape == self.shape else View(self.buffer, (*self.steps, step))

    def read(self) -> Tensor:
        return self._levels()[-1]

    def write(self, contents: Tensor) -> None:
        if self.buffer.read_only:
            raise SourceError(f"it writes to {self.buffer.read_only}; write to a copy instead")
        for step, whole in zip(self.steps[::-1], self._levels()[-2::-1], strict=True):
            contents = step.write(contents, whole)
        self.buffer.contents, self.buffer.is_written = contents, True

    def may_overlap(self, other: View) -> bool:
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
