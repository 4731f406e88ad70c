"""A compiled program in memory: all that a Vulkan program needs to run it."""

from __future__ import annotations

import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace
from functools import cached_property
from typing import Any, Literal

import numpy as np

from iree_spv.bundle import table
from iree_spv.counts import Count
from iree_spv.dtypes import Array, DType
from iree_spv.errors import InputError
from iree_spv.index import round_up
from iree_spv.target import MatrixShape

SIZE_ALIGNMENT = 16  # Shaders may touch a buffer in whole vectors and words.
OFFSET_ALIGNMENT = 256  # The most that Vulkan lets a device ask of a binding's offset.
MOST_PUSH_CONSTANTS = 32  # Words: every Vulkan device has room for 128 bytes.


def padded_bytes(size: int) -> int:
    return round_up(max(size, 1), SIZE_ALIGNMENT)


@dataclass(frozen=True, eq=False)
class Buffer:
    """A tensor in device memory, dense and row-major in `shape`."""

    name: str  # Any text; need not be unique.
    kind: Literal["input", "output", "constant", "temporary"]
    dtype: DType
    shape: tuple[int, ...]
    unsigned: bool = False
    layout: str = "row-major"  # For readers: how `shape` relates to the source's tensor.
    data: Array | None = None  # A constant's contents, unless the bundle's `setup` makes them.
    pool: int | None = None  # Temporaries of one pool share memory, each from its start.

    @property
    def size_bytes(self) -> int:
        """The bytes to allocate."""
        return padded_bytes(math.prod(self.shape) * self.dtype.itemsize)

    @property
    def numpy_dtype(self) -> np.dtype[Any]:
        """The type of the arrays that go in or come out."""
        signed = self.dtype.numpy
        return self.dtype.unsigned_numpy if self.unsigned and signed.kind == "i" else signed


@dataclass(frozen=True)
class Binding:
    """A range of bytes of `bundle.buffers[buffer]`, which a dispatch either reads or writes."""

    buffer: int
    offset: int
    size: int
    writes: bool


@dataclass(frozen=True, eq=False)
class Shader:
    """A validated module for Vulkan 1.1 whose entry point is `main`, and what it needs."""

    name: str  # An ASCII identifier, unique in the bundle: the stem of its files.
    assembly: str
    spirv: bytes
    workgroup_size: tuple[int, int, int]
    subgroup_size: int | None = None  # Full subgroups of just this size.
    shared_bytes: int = 0
    loop_trips: int = 0  # The most per invocation, summed over all loops.
    features: frozenset[str] = frozenset()
    matrix_shapes: tuple[MatrixShape, ...] = ()
    entry_point: str = "main"  # Another only in a module that a user wrote.


@dataclass(frozen=True, eq=False)
class DispatchCommand:
    """One launch of a shader. Binding `k` of descriptor set 0 is `bindings[k]`."""

    name: str
    shader: Shader
    bindings: tuple[Binding, ...]
    workgroup_count: tuple[int, int, int]
    barrier: bool = True  # Whether it must wait for the dispatches before it.
    layers: tuple[str, ...] = ()  # The source's names for what it computes: any text.
    config: Mapping[str, Any] = field(default_factory=dict)  # The schedule, as JSON.
    config_source: str = "default"  # "strategy", "configs", "shipped", "rule" or "default".
    signature: str = ""  # Equal for dispatches that one configuration serves.
    flops: int = 0
    push_constants: tuple[int, ...] = ()  # Words, from offset 0.

    @property
    def assembly(self) -> str:
        return self.shader.assembly

    @property
    def spirv(self) -> bytes:
        return self.shader.spirv

    @property
    def workgroup_size(self) -> tuple[int, int, int]:
        return self.shader.workgroup_size


@dataclass(frozen=True)
class CutAxis:
    """An axis of a buffer that runs along an axis of the image."""

    axis: int
    growth: int  # Elements per stride of the image.
    margin: int  # A result's last elements, which are wrong unless the image ends with the patch.


@dataclass(frozen=True)
class CutPort:
    """An input or output buffer that holds one patch of a whole tensor."""

    buffer: int
    axes: tuple[CutAxis, ...]  # One for each axis of the patch.


@dataclass(frozen=True)
class Patching:
    """How a bundle covers an image. Sizes count the image's elements along each cut axis."""

    size: tuple[int, ...]  # Of a patch. An image is this large, plus any number of strides.
    stride: tuple[int, ...]
    step: tuple[int, ...]  # From one patch to the next.
    ports: tuple[CutPort, ...]  # The images among the inputs, and every output, in order.


@dataclass(frozen=True, eq=False)
class Copies:
    """The dispatches that cut a patch from whole tensors, and paste its results into them.

    Each states binding 0, a range of a cut port's buffer. Binding 1 is a section of the whole
    tensor, and binding 2 has the patch's number and the image's extent for each axis, as words. It
    is launched once for each section, from the workgroup whose y is the section's number.
    """

    section_bytes: int  # A whole tensor may be larger than a binding.
    dispatches: tuple[DispatchCommand, ...]


@dataclass(frozen=True)
class DispatchRows:
    """The rows that give a dispatch's numbers. `offsets` and `sizes` are its bindings'."""

    offsets: tuple[int, ...]
    sizes: tuple[int, ...]
    workgroup_count: tuple[int, ...]
    push_constants: tuple[int, ...]
    flops: int

    @staticmethod
    def of(
        dispatch: DispatchCommand, rows: table.Table, offsets: Sequence[int] = ()
    ) -> DispatchRows:
        """For a dispatch whose numbers are still sizes. `offsets` are rows, in place of its own."""
        return DispatchRows(
            tuple(offsets or (rows.size(it.offset) for it in dispatch.bindings)),
            tuple(rows.size(it.size) for it in dispatch.bindings),
            tuple(map(rows.size, dispatch.workgroup_count)),
            tuple(map(rows.size, dispatch.push_constants)),
            rows.size(dispatch.flops),
        )

    def fill(self, dispatch: DispatchCommand, values: Sequence[int]) -> DispatchCommand:
        places = zip(dispatch.bindings, self.offsets, self.sizes, strict=True)
        x, y, z = (values[row] for row in self.workgroup_count)
        return replace(
            dispatch,
            bindings=tuple(
                Binding(it.buffer, values[a], values[b], it.writes) for it, a, b in places
            ),
            workgroup_count=(x, y, z),
            push_constants=tuple(values[row] for row in self.push_constants),
            flops=values[self.flops],
        )


@dataclass(frozen=True, eq=False)
class Ranges:
    """The sizes that a bundle takes, and how its numbers follow them."""

    dims: tuple[table.Range, ...]
    rows: tuple[table.Row, ...]
    shapes: tuple[tuple[int, ...], ...]  # The rows of each buffer's extents.
    launches: tuple[DispatchRows, ...]  # For each of `all_dispatches`.
    once: int = 0  # So many dispatches, the first, need to run only once for each size.

    @cached_property
    def bounds(self) -> list[table.Bounds]:
        return table.bounds(self.rows, self.dims)


@dataclass(frozen=True, eq=False)
class Bundle:
    """A whole function. Its arguments and results are the input and output buffers, in order.

    With `ranges`, its numbers are those at one size, and `at` gives them at another.

    For several targets it is the first of its `variants`, which have the same arguments, results
    and `weights`. Each makes its own constants from those, by the dispatches of its `packing`.
    """

    function: str
    target: str
    buffers: tuple[Buffer, ...]
    dispatches: tuple[DispatchCommand, ...]
    patching: Patching | None = None
    copies: Copies | None = None  # With `patching`, except in bundles of format 2.
    counts: tuple[Count, ...] = ()  # They number the outputs alone.
    ranges: Ranges | None = None
    weights: tuple[Buffer, ...] = ()
    packing: tuple[DispatchCommand, ...] = ()  # They bind the buffers of `setup`.
    alternatives: tuple[Bundle, ...] = ()

    @property
    def variants(self) -> tuple[Bundle, ...]:
        """Each alone, the most demanding first."""
        return (replace(self, alternatives=()) if self.alternatives else self, *self.alternatives)

    @property
    def setup(self) -> Bundle | None:
        """The function that runs once, at upload. Its results are the constants, in order."""
        if not self.weights:
            return None
        constants = (it for it in self.buffers if it.kind == "constant")
        made = (Buffer(it.name, "output", it.dtype, (math.prod(it.shape),)) for it in constants)
        return Bundle(self.function, self.target, (*self.weights, *made), self.packing)

    @property
    def inputs(self) -> list[Buffer]:
        return [it for it in self.buffers if it.kind == "input"]

    def at(self, shapes: Sequence[tuple[int, ...]]) -> Bundle:
        """The bundle for inputs of these shapes, or an InputError that names those that work."""
        inputs, ranges = self.inputs, self.ranges
        sized = self
        for number, (it, shape) in enumerate(zip(inputs, shapes, strict=True)):
            if len(shape) != len(it.shape):
                raise InputError(
                    f"input {number} ({it.name!r}) has {len(shape)} axes, not {len(it.shape)}"
                )
        if ranges:
            extents = [shapes[it.input][it.axis] for it in ranges.dims]
            for dim, extent in zip(ranges.dims, extents, strict=True):
                dim.check(extent, inputs[dim.input].name)
            sized = self.filled(table.evaluate(ranges.rows, extents))
        for number, (it, shape) in enumerate(zip(sized.inputs, shapes, strict=True)):
            for axis, (wanted, given) in enumerate(zip(it.shape, shape, strict=True)):
                if given != wanted:
                    raise InputError(
                        f"axis {axis} of input {number} ({it.name!r}) is {given}, but with the "
                        f"other sizes only {wanted} works"
                    )
        return replace(sized, alternatives=tuple(it.at(shapes) for it in self.alternatives))

    def filled(self, values: Sequence[int]) -> Bundle:
        """The bundle with these values for the rows of its table."""
        assert self.ranges
        buffers = tuple(
            replace(it, shape=tuple(values[row] for row in rows))
            for it, rows in zip(self.buffers, self.ranges.shapes, strict=True)
        )
        pairs = zip(self.ranges.launches, self.all_dispatches, strict=True)
        dispatches, own = tuple(rows.fill(it, values) for rows, it in pairs), len(self.dispatches)
        copies = self.copies and replace(self.copies, dispatches=dispatches[own:])
        return replace(self, buffers=buffers, dispatches=dispatches[:own], copies=copies)

    @property
    def largest(self) -> Bundle:
        """Each number at its upper bound, for comparing with limits."""
        return self.filled([high for _, high in self.ranges.bounds]) if self.ranges else self

    @property
    def once(self) -> int:
        """How many of the dispatches, from the first on, depend on nothing but the sizes."""
        return self.ranges.once if self.ranges else 0

    @property
    def kept(self) -> set[int]:
        """The buffers that those write. They last from call to call."""
        bindings = (it for each in self.dispatches[: self.once] for it in each.bindings)
        return {it.buffer for it in bindings if it.writes}

    @property
    def all_dispatches(self) -> tuple[DispatchCommand, ...]:
        return self.dispatches + (self.copies.dispatches if self.copies else ())

    @property
    def shaders(self) -> tuple[Shader, ...]:
        """Each shader once, in the order of first use."""
        return tuple(dict.fromkeys(dispatch.shader for dispatch in self.all_dispatches))

    @property
    def stored_shaders(self) -> tuple[Shader, ...]:
        """Those of every variant and of its set-up, likewise."""
        launched = (it for each in self.variants for it in each.all_dispatches + each.packing)
        return tuple(dict.fromkeys(it.shader for it in launched))

    def allocations(self) -> list[list[int]]:
        """The indices of the buffers, grouped by the memory that they share."""
        groups: dict[object, list[int]] = {}
        for index, buffer in enumerate(self.buffers):
            groups.setdefault(buffer if buffer.pool is None else buffer.pool, []).append(index)
        return list(groups.values())
