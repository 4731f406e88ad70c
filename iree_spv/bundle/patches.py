"""Where the patches of a bundle lie on an image, and which part of each result is kept.

Patches start `step` apart, and the last is moved inward until its edge is the image's. So padding
at a true edge is the whole image's. Each keeps its results from where the one before it stopped.
"""

from __future__ import annotations

import itertools
import math
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass

from iree_spv.bundle.model import Bundle, CutPort, Patching
from iree_spv.errors import InputError

Shape = tuple[int, ...]
Images = Mapping[int, tuple[int, ...]]  # The axes that are cut, by the position of the input.
Box = tuple[slice, ...]

# Of `Copies`: their bindings, the size of the last, and the largest whole tensor that they index.
COPY_BINDINGS = 3
POSITION_BYTES = 32
MOST_ELEMENTS = 2**31 - 1


@dataclass(frozen=True)
class Overlay:
    """The same elements in a whole tensor and in a patch's buffer."""

    whole: Box
    patch: Box


def spell(size: Sequence[int | None]) -> str:
    return "x".join("?" if n is None else str(n) for n in size)


def nearest_sizes(size: Sequence[int], least: Sequence[int], strides: Sequence[int]) -> str:
    """In words, the sizes next to `size` among `least` and those whole strides above it."""
    axes = list(zip(size, least, strides, strict=True))
    below = spell([max(n - (n - low) % stride, low) for n, low, stride in axes])
    above = spell([max(n + (low - n) % stride, low) for n, low, stride in axes])
    if below == above:
        return f"the nearest size that works is {below}"
    return f"the nearest sizes that work are {below} and {above}"


def images_of(bundle: Bundle) -> Images:
    ports = bundle.patching.ports if bundle.patching else ()
    inputs = [port for port in ports if bundle.buffers[port.buffer].kind == "input"]
    return {port.buffer: tuple(it.axis for it in port.axes) for port in inputs}


def image_size(patching: Patching, shapes: Sequence[Shape], may_be_small: bool) -> Shape:
    """The size of the images among inputs of these shapes, if the patches can cover it.

    One that is smaller than the patch needs a bundle with ranges, which checks it.
    """
    sizes = [
        tuple(shapes[port.buffer][it.axis] for it in port.axes)
        for port in patching.ports
        if port.buffer < len(shapes)
    ]
    if len(set(sizes)) > 1:
        raise InputError(f"the images must have one size, not {' and '.join(map(spell, sizes))}")
    axes = list(zip(sizes[0], patching.size, patching.stride, strict=True))
    if not may_be_small and any(n < patch for n, patch, _ in axes):
        fault = f"is smaller than the patch of {spell(patching.size)}"
    elif any(max(n - patch, 0) % stride for n, patch, stride in axes):
        fault = f"is off the network's stride of {spell(patching.stride)}"
    else:
        return sizes[0]
    least = [min(n, patch) if may_be_small else patch for n, patch, _ in axes]
    remedy = nearest_sizes(sizes[0], least, patching.stride)
    raise InputError(f"an image of {spell(sizes[0])} {fault}; {remedy}")


def shapes_of_a_run(bundle: Bundle, shapes: Sequence[Shape]) -> tuple[Shape, ...]:
    """What the dispatches see of inputs of these shapes: with patches, one patch of each image."""
    found = [list(it) for it in shapes]
    if patching := bundle.patching:
        image_size(patching, shapes, bool(bundle.ranges))
        for number, axes in images_of(bundle).items():
            for axis, extent in zip(axes, patching.size, strict=True):
                found[number][axis] = min(found[number][axis], extent)
    return tuple(map(tuple, found))


def whole_shape(bundle: Bundle, patching: Patching, port: CutPort, size: Shape) -> Shape:
    shape = list(bundle.buffers[port.buffer].shape)
    for it, n, patch, stride in zip(port.axes, size, patching.size, patching.stride, strict=True):
        shape[it.axis] += max(n - patch, 0) // stride * it.growth
    return tuple(shape)


def numbers(patching: Patching, size: Shape) -> Iterator[tuple[int, ...]]:
    """For each patch, its number along each axis."""
    return itertools.product(*(range(len(own)) for own in _starts(patching, size)))


def overlays(bundle: Bundle, patching: Patching, size: Shape) -> Iterator[dict[int, Overlay]]:
    """For each patch, by buffer: the part of an input that it reads, or of a result it fills."""
    starts = _starts(patching, size)
    for position in numbers(patching, size):
        found = {}
        for port in patching.ports:
            buffer = bundle.buffers[port.buffer]
            whole = [slice(0, extent) for extent in buffer.shape]
            patch = list(whole)
            for it, own, number in zip(port.axes, starts, position, strict=True):
                extent, origin = buffer.shape[it.axis], own[number] * it.growth
                first, end = 0, extent
                if buffer.kind == "output" and number > 0:
                    first = own[number - 1] * it.growth + extent - it.margin - origin
                if buffer.kind == "output" and number < len(own) - 1:
                    end -= it.margin
                patch[it.axis] = slice(first, end)
                whole[it.axis] = slice(origin + first, origin + end)
            found[port.buffer] = Overlay(tuple(whole), tuple(patch))
        yield found


def repeated_share(patching: Patching, size: Shape | None = None) -> float:
    """The share of the work that a run on the whole image would not do; by default, a vast one."""
    if size is None:
        return 1 - min(math.prod(patching.step) / math.prod(patching.size), 1)
    return 1 - min(math.prod(size) / (count(patching, size) * math.prod(patching.size)), 1)


def count(patching: Patching, size: Shape) -> int:
    return math.prod(map(len, _starts(patching, size)))


def _starts(patching: Patching, size: Shape) -> list[list[int]]:
    """Along each axis, where the patches start, in strides."""
    axes = zip(size, patching.size, patching.step, patching.stride, strict=True)
    return [
        [start // stride for start in (*range(0, n - patch, step), max(n - patch, 0))]
        for n, patch, step, stride in axes
    ]
