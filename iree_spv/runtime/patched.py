"""Runs a bundle that was compiled for one patch on whole images."""

from __future__ import annotations

import math
from collections.abc import Iterator, Sequence

import numpy as np

from iree_spv.bundle import patches
from iree_spv.bundle.model import Patching
from iree_spv.bundle.patches import Box, Overlay
from iree_spv.dtypes import Array
from iree_spv.runtime import vk
from iree_spv.runtime.array import DeviceArray
from iree_spv.runtime.executable import Argument, Executable
from iree_spv.runtime.lifetime import Lifetime


class PatchedExecutable:
    """Arrays of the host pass through the device a patch at a time, so no size is too large."""

    def __init__(self, executable: Executable, patching: Patching) -> None:
        self._executable = executable
        self._patching = patching

    def run(self, arrays: Sequence[Argument], on_device: bool = False) -> list[Argument]:
        bundle, device = self._executable.bundle, self._executable.device
        size = patches.image_size(self._patching, [array.shape for array in arrays])
        results: dict[int, Argument] = {}
        for port in self._patching.ports:
            if (buffer := bundle.buffers[port.buffer]).kind == "output":
                kind = patches.whole_shape(bundle, self._patching, port, size), buffer.numpy_dtype
                results[port.buffer] = DeviceArray(device, *kind) if on_device else np.empty(*kind)
        for inputs, overlays in self._patches(arrays):
            parts: Sequence[Argument] = self._executable.run(inputs, on_device)
            for (number, result), part in zip(results.items(), parts, strict=True):
                _copy(part, overlays[number].patch, result, overlays[number].whole)
        return list(results.values())

    def profile(self, arrays: Sequence[Argument]) -> list[float]:
        """The seconds of each dispatch, summed over the patches."""
        runs = [self._executable.profile(inputs) for inputs, _ in self._patches(arrays)]
        return [sum(times) for times in zip(*runs, strict=True)]

    def close(self) -> None:
        self._executable.close()

    def _patches(
        self, arrays: Sequence[Argument]
    ) -> Iterator[tuple[list[Argument], dict[int, Overlay]]]:
        bundle, device = self._executable.bundle, self._executable.device
        size = patches.image_size(self._patching, [array.shape for array in arrays])
        wholes = [
            it if isinstance(it, DeviceArray) and it.device is device else np.asarray(it)
            for it in arrays
        ]
        for overlays in patches.overlays(bundle, self._patching, size):
            inputs = list(wholes)
            for number, whole in enumerate(wholes):
                if number in overlays and isinstance(whole, DeviceArray):
                    inputs[number] = DeviceArray(device, bundle.buffers[number].shape, whole.dtype)
                    _copy(whole, overlays[number].whole, inputs[number], overlays[number].patch)
                elif number in overlays:
                    inputs[number] = np.asarray(whole)[overlays[number].whole]
            yield inputs, overlays


def _copy(source: Argument, part: Box, to: Argument, place: Box) -> None:
    """`to[place] = source[part]`, both on the host or both on the device."""
    if not isinstance(to, DeviceArray):
        to[place] = np.asarray(source)[part]
        return
    assert isinstance(source, DeviceArray)
    extents = [it.stop - it.start for it in part]
    if 0 in extents:
        return
    # A region is contiguous in both arrays: it spans the last axis that is cut, and all after it.
    cut = [k for k, n in enumerate(extents) if not n == source.shape[k] == to.shape[k]]
    inner = max(cut, default=0)

    def offsets(array: DeviceArray, box: Box) -> Array:
        starts = [
            np.arange(it.start, it.stop if k < inner else it.start + 1) for k, it in enumerate(box)
        ]
        return np.ravel(np.ravel_multi_index(np.ix_(*starts), array.shape))

    columns = np.broadcast_arrays(
        offsets(source, part), offsets(to, place), math.prod(extents[inner:])
    )
    table = (np.stack(columns, axis=1) * to.dtype.itemsize).astype(np.uint64)
    regions = vk.ffi.from_buffer("VkBufferCopy[]", table)
    with Lifetime.temporary(to.device) as lifetime:
        with lifetime.record() as commands:
            buffers = source.buffer.handle, to.buffer.handle
            commands.add("CopyBuffer", *buffers, len(table), regions)
        lifetime.submit(commands, [source, to])
