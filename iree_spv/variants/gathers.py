"""Describes a variant's constants as gathers from tensors that every variant has.

A gather takes an element's number through views. A view reads a number as digits, the lowest
first, and sums each times its stride. A digit at or beyond its limit makes the element zero. For
the 5 rows of a 5x7 matrix in tiles of 4, stored as [tile][column][row in the tile]:

    (4, 4, 1) (7, 7, 8) (2, 2, 4)     extent, limit and stride, to row + 8 * column
    (8, 5, 7) (7, 7, 1)               to the offset in the matrix, for the rows below 5
"""

from __future__ import annotations

import math
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

from iree_spv.bundle.model import OFFSET_ALIGNMENT, Bundle, padded_bytes
from iree_spv.dtypes import Array
from iree_spv.flow.dispatch import Slot
from iree_spv.lower import Packing
from iree_spv.planner import Launch
from iree_spv.target import Target

PORTABLE_RANGE = 2**27  # Every Vulkan device binds this many bytes.
_ZERO = -(2**48)  # In place of an offset. Sums with it stay negative.


class Digit(NamedTuple):
    extent: int
    limit: int
    stride: int


View = tuple[Digit, ...]


@dataclass(frozen=True, eq=False)
class Gather:
    """Fills `size` bytes of a constant buffer from `start` on, with zeros after its elements."""

    buffer: int
    start: int
    size: int
    source: Array  # Flat, in unsigned integers of an element's size.
    first: int  # It is added to the last view's sum.
    views: tuple[View, ...]
    window: tuple[int, int]  # The range of the source's elements that it reads.


def gathers_of(bundle: Bundle, launches: Sequence[Launch], target: Target) -> Iterator[Gather]:
    """For every constant that the dispatches bind. `bundle` is the linked launches."""
    done = set()
    for launch, dispatch in zip(launches, bundle.dispatches, strict=True):
        for it in dispatch.bindings[len(launch.sources) :]:  # A family's arguments.
            words = np.asarray(bundle.buffers[it.buffer].data)[it.offset // 4 :]
            yield from _copies(it.buffer, it.offset, words[: it.size // 4])
        for source, binding in zip(launch.sources, dispatch.bindings, strict=False):
            packing = source if isinstance(source, Packing) else None
            slot = launch.dispatch.slots[source if isinstance(source, int) else source.slot]
            storage, buffer = slot.storage, binding.buffer
            itemsize, data = storage.dtype.itemsize, bundle.buffers[buffer].data
            start = binding.offset - (0 if packing else slot.start * itemsize)
            if data is None or storage.data is None or (buffer, start) in done:
                continue
            done.add((buffer, start))
            parts = storage.parts or ((0, storage.data),)
            if packing is None:
                yield from (it for at, part in parts for it in _copies(buffer, start + at, part))
                continue
            packed = _bits(data).reshape(-1)[start // itemsize :][: packing.size]
            found = _packed(buffer, start, packed, slot, packing, parts)
            reach = max(target.max_buffer_range, PORTABLE_RANGE) - OFFSET_ALIGNMENT
            if found and (found.window[1] - found.window[0]) * itemsize <= reach:
                yield found
                head = parts[:-1] if packing.head else ()
                yield from (it for at, part in head for it in _copies(buffer, start + at, part))
            else:  # The variant keeps its own copy.
                yield from _copies(buffer, start, packed)


def _bits(array: Array) -> Array:
    native = np.asarray(array, array.dtype.newbyteorder("="))
    return np.atleast_1d(native.view(f"u{array.itemsize}"))


def _trimmed(bits: Array) -> Array:
    """Without the zeros that end each axis: so a tensor equals its copies with padded channels."""
    for axis in range(bits.ndim if bits.nbytes <= PORTABLE_RANGE // 2 else 0):
        moved = np.moveaxis(bits, axis, 0)
        if len(moved) > 1 and not moved[-1].any():
            used = np.flatnonzero(moved.reshape(len(moved), -1).any(1))
            bits = np.moveaxis(moved[: used.max(initial=0) + 1], 0, axis)
    return np.ascontiguousarray(bits)


def _copies(buffer: int, start: int, tensor: Array) -> Iterator[Gather]:
    """The tensor as it is, in pieces that any device can bind."""
    bits = _bits(tensor) if tensor.size else np.zeros(1, np.uint32)
    source, step = _trimmed(bits), PORTABLE_RANGE // 2 // bits.itemsize
    flat = source.reshape(-1)
    if source.shape != bits.shape:
        strides = [math.prod(source.shape[k + 1 :]) for k in range(bits.ndim)]
        view = _merged([*map(Digit, bits.shape, source.shape, strides)][::-1])
        yield Gather(buffer, start, padded_bytes(bits.nbytes), flat, 0, (view,), (0, flat.size))
        return
    for first in range(0, flat.size, step):
        count = min(step, flat.size - first)
        place = start + first * flat.itemsize, padded_bytes(count * flat.itemsize)
        views = ((Digit(count, count, 1),),)
        yield Gather(buffer, *place, flat, first, views, (first, first + count))


def _packed(
    buffer: int,
    start: int,
    packed: Array,
    slot: Slot,
    packing: Packing,
    parts: Sequence[tuple[int, Array]],
) -> Gather | None:
    """The gather that gives what follows the head of `packed`, if two views can."""
    origin = dict.fromkeys((it.name for it in packing.subloops), 0)
    itemsize, packed = packed.itemsize, packed[packing.head :]
    here = (slot.start + max(int(packing.offsets(origin, slot.size)), 0)) * itemsize
    at, tensor = [it for it in parts if it[0] <= here][-1]
    bits = _bits(tensor)
    source = _trimmed(bits)

    def located(grid: dict[str, Array], shape: Sequence[int]) -> Array:
        """In the source, with the subloops that are not in the grid at 0."""
        offsets = np.broadcast_to(packing.offsets(origin | grid, slot.size), shape).reshape(-1)
        own = offsets + (slot.start - at // itemsize)
        point = np.unravel_index(own.clip(0, bits.size - 1), bits.shape)
        inside = [offsets >= 0, own >= 0, own < bits.size, *map(np.less, point, source.shape)]
        return np.where(np.all(inside, 0), np.ravel_multi_index(point, source.shape, "clip"), _ZERO)

    first = int(located({}, ())[0])
    if first < 0 or bits.itemsize != itemsize:
        return None
    second: list[Digit] = []
    strides, offsets = {}, np.full((1,) * len(packing.shape), first)
    numbers = dict(zip(origin, np.indices(packing.shape, sparse=True), strict=True))
    for axis in filter(None, packing.axes):
        shape = [it.size for it in axis]
        grid = dict(zip((it.name for it in axis), np.indices(shape, sparse=True), strict=True))
        digits = list(_digits(located(grid, shape)))
        below, number = math.prod(it.extent for it in second), np.zeros((), np.int64)
        for k, it in enumerate(axis):
            strides[it] = below * math.prod(shape[k + 1 :])
            number = number * it.size + numbers[it.name]
        offsets = offsets + _sums(digits, number)
        second += digits
    flat = source.reshape(-1)
    # The digits are a guess from each axis alone, so all the values are compared.
    made = np.where(offsets < 0, 0, flat.take(offsets, mode="clip")).reshape(-1)
    end = int(offsets.max()) + 1
    if end > flat.size or math.prod(it.extent for it in second) >= 2**30:
        return None
    if not np.array_equal(made, packed) or ((offsets < 0) & (offsets > _ZERO // 2)).any():
        return None
    outer = [Digit(it.size, it.size, strides[it]) for it in packing.subloops[::-1]]
    window = int(offsets.min(where=offsets >= 0, initial=first)), end
    place = start + packing.head * itemsize, padded_bytes(packed.nbytes)
    return Gather(buffer, *place, flat, first, (_merged(outer), _merged(second)), window)


def _digits(offsets: Array) -> Iterator[Digit]:
    """Those that would explain how the offsets begin. The first offset is not that of a zero."""
    while len(offsets) > 1:
        stride = int(offsets[1] - offsets[0]) if offsets[1] >= 0 else 0
        is_off = (offsets != offsets[0] + stride * np.arange(len(offsets))) | (offsets < 0)
        limit = int(np.append(is_off, True).argmax())
        extent = limit + int(np.append(offsets[limit:] >= 0, True).argmax())
        yield Digit(extent, limit, stride)
        offsets = offsets[::extent]


def _sums(digits: Iterable[Digit], numbers: Array) -> Array:
    total, is_zero = np.zeros_like(numbers), np.zeros(numbers.shape, bool)
    for extent, limit, stride in digits:
        numbers, digit = np.divmod(numbers, extent)
        total, is_zero = total + digit * stride, is_zero | (digit >= limit)
    return np.where(is_zero, _ZERO, total)


def _merged(digits: Iterable[Digit]) -> View:
    """The same view with fewer digits, each of which costs the device a division."""
    view = [Digit(1, 1, 0)]
    for it in digits:
        extent, limit, stride = view[-1]
        if extent == 1:
            view[-1] = it
        elif limit == extent and it.stride == stride * extent:
            view[-1] = Digit(extent * it.extent, extent * it.limit, stride)
        elif it.extent > 1:
            view.append(it)
    return tuple(view)
