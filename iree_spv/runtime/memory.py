"""Buffers, carved from a few large allocations, since a device may allow only 4,096 of them."""

from __future__ import annotations

import bisect
import collections
import math
import threading
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, Literal

import numpy as np

from iree_spv.dtypes import Array
from iree_spv.errors import DeviceError
from iree_spv.index import round_up
from iree_spv.runtime import vk
from iree_spv.runtime.physical import PhysicalDevice

# "shared" is for the device and the host alike; "upload" and "download" are for staging.
Use = Literal["device", "shared", "upload", "download"]

LOCAL, VISIBLE, COHERENT, CACHED = 1, 2, 4, 8  # VkMemoryPropertyFlagBits
# The flags that a use needs, and what each further flag is worth to it.
_WISHES: dict[Use, tuple[int, dict[int, int]]] = {
    "device": (0, {LOCAL: 4, VISIBLE: -1}),
    "shared": (VISIBLE, {LOCAL: 4, CACHED: 2, COHERENT: 1}),
    "upload": (VISIBLE, {LOCAL: -4, COHERENT: 1}),  # Visible video memory is scarce.
    "download": (VISIBLE, {CACHED: 4, LOCAL: -2, COHERENT: 1}),  # Uncached reads crawl.
}
_ATOM = 256  # The largest nonCoherentAtomSize: flushing a buffer never touches its neighbour.
_SMALLEST_BLOCK, _LARGEST_BLOCK = 2**20, 2**26


def memory_types(flags: Sequence[int], allowed: int, use: Use, discrete: bool) -> list[int]:
    """The types to try, the best first. Protected, lazy and vendors' special types never serve.

    An integrated GPU may call only a small part of the one memory local. A discrete one would
    crawl, unannounced, on buffers that spilled to the host.
    """
    needed, worth = _WISHES[use]
    needed |= LOCAL * (discrete and use == "device")
    fitting = [
        index
        for index, offered in enumerate(flags)
        if allowed >> index & 1 and offered & needed == needed and offered < 2 * CACHED
    ]
    return sorted(fitting, key=lambda it: -sum(worth[bit] for bit in worth if flags[it] & bit))


@dataclass(eq=False)
class _Block:
    memory: vk.Handle
    memory_type: int
    size: int
    mapping: vk.Handle | None
    gaps: list[tuple[int, int]]  # Free ranges as (start, end), in order and never adjacent.

    def take(self, size: int, alignment: int) -> int | None:
        for position, (start, end) in enumerate(self.gaps):
            offset = round_up(start, alignment)
            if offset + size <= end:
                rest = [(start, offset), (offset + size, end)]
                self.gaps[position : position + 1] = [gap for gap in rest if gap[0] < gap[1]]
                return offset
        return None

    def give_back(self, start: int, end: int) -> None:
        first = last = bisect.bisect(self.gaps, (start, end))
        if last < len(self.gaps) and self.gaps[last][0] == end:
            end, last = self.gaps[last][1], last + 1
        if first and self.gaps[first - 1][1] == start:
            start, first = self.gaps[first - 1][0], first - 1
        self.gaps[first:last] = [(start, end)]


@dataclass(frozen=True, eq=False)
class DeviceBuffer:
    handle: vk.Handle
    size: int
    device: vk.Handle
    block: _Block
    range: vk.Handle  # A VkMappedMemoryRange: the buffer's place in its block.
    contents: Array | None  # The bytes, if the host can see them.

    def write(self, array: Array) -> None:
        """Stores `array` row-major in native byte order. The bytes after it become zero."""
        assert self.contents is not None
        np.copyto(np.ndarray(array.shape, array.dtype.newbyteorder("="), self.contents), array)
        self.contents[array.nbytes :] = 0
        # Coherent memory needs no flush, but one costs nothing and leaves a single path to test.
        vk.call("vkFlushMappedMemoryRanges", self.device, 1, self.range)

    def read(self, shape: tuple[int, ...], dtype: np.dtype[Any]) -> Array:
        assert self.contents is not None
        vk.call("vkInvalidateMappedMemoryRanges", self.device, 1, self.range)
        return self.contents[: math.prod(shape) * dtype.itemsize].view(dtype).reshape(shape).copy()


class Allocator:
    """The memory of one device. Any thread may call it."""

    def __init__(self, device: vk.Handle, physical: PhysicalDevice) -> None:
        memory = vk.get(
            "VkPhysicalDeviceMemoryProperties",
            "vkGetPhysicalDeviceMemoryProperties",
            physical.handle,
        )
        types = list(memory.memoryTypes)[: memory.memoryTypeCount]
        self.flags = [int(entry.propertyFlags) for entry in types]
        self.blocks: list[_Block] = []
        self._heap_sizes = [int(memory.memoryHeaps[entry.heapIndex].size) for entry in types]
        self._device = device
        self._discrete = physical.info.kind == "discrete"
        self._max_allocation = physical.info.target.max_allocation
        self._lock = threading.Lock()
        self._freed: collections.deque[DeviceBuffer] = collections.deque()

    def allocate(self, size: int, use: Use) -> DeviceBuffer:
        usage = (
            vk.BUFFER_USAGE_STORAGE_BUFFER_BIT
            | vk.BUFFER_USAGE_TRANSFER_SRC_BIT
            | vk.BUFFER_USAGE_TRANSFER_DST_BIT
        )
        if size > self._max_allocation:
            raise DeviceError(
                f"a buffer of {size} bytes exceeds the {self._max_allocation} that the device "
                "allows: use a smaller batch"
            )
        info = vk.struct("VkBufferCreateInfo", size=size, usage=usage)
        handle = vk.get("VkBuffer", "vkCreateBuffer", self._device, info, None)
        try:
            needs = vk.get(
                "VkMemoryRequirements", "vkGetBufferMemoryRequirements", self._device, handle
            )
            types = memory_types(self.flags, needs.memoryTypeBits, use, self._discrete)
            span = round_up(needs.size, _ATOM)
            with self._lock:
                self._reclaim()
                block, offset = self._place(types, span, max(needs.alignment, _ATOM))
            vk.call("vkBindBufferMemory", self._device, handle, block.memory, offset)
        except BaseException:
            vk.call("vkDestroyBuffer", self._device, handle, None)
            raise
        place = vk.struct("VkMappedMemoryRange", memory=block.memory, offset=offset, size=span)
        contents = None
        if block.mapping is not None:
            contents = np.frombuffer(vk.ffi.buffer(block.mapping + offset, size), np.uint8)
        return DeviceBuffer(handle, size, self._device, block, place, contents)

    def free(self, buffer: DeviceBuffer) -> None:
        """Never waits: the garbage collector may call it on a thread that holds the lock."""
        vk.call("vkDestroyBuffer", self._device, buffer.handle, None)
        self._freed.append(buffer)
        if self._lock.acquire(blocking=False):
            try:
                self._reclaim()
            finally:
                self._lock.release()

    def close(self) -> None:
        self._release(self.blocks)

    def _reclaim(self) -> None:
        while self._freed:
            buffer = self._freed.popleft()
            buffer.block.give_back(buffer.range.offset, buffer.range.offset + buffer.range.size)
        # The largest ordinary block of each type stays, so that staging allocates none each time.
        empty = sorted(self._empty_blocks(), key=lambda block: block.size)
        spares = {block.memory_type: block for block in empty if block.size <= _LARGEST_BLOCK}
        self._release([block for block in empty if block not in spares.values()])

    def _empty_blocks(self) -> list[_Block]:
        return [block for block in self.blocks if block.gaps == [(0, block.size)]]

    def _release(self, blocks: list[_Block]) -> None:
        for block in list(blocks):
            self.blocks.remove(block)
            vk.call("vkFreeMemory", self._device, block.memory, None)

    def _place(self, types: Sequence[int], span: int, alignment: int) -> tuple[_Block, int]:
        for memory_type in types:
            blocks = [block for block in self.blocks if block.memory_type == memory_type]
            for block in blocks:
                if (offset := block.take(span, alignment)) is not None:
                    return block, offset
            # Blocks grow with use, since software drivers touch every page that they allocate.
            held = sum(block.size for block in blocks)
            for size in (max(span, min(max(held, _SMALLEST_BLOCK), _LARGEST_BLOCK)), span):
                try:
                    block = self._new_block(memory_type, size)
                except vk.VulkanError as error:
                    failure = error
                    self._release(self._empty_blocks())
                else:
                    block.take(span, alignment)
                    return block, 0
        raise failure

    def _new_block(self, memory_type: int, size: int) -> _Block:
        if size > self._heap_sizes[memory_type]:  # Even to ask for that much is invalid.
            vk.check(vk.ERROR_OUT_OF_DEVICE_MEMORY, "vkAllocateMemory")
        info = vk.struct("VkMemoryAllocateInfo", allocationSize=size, memoryTypeIndex=memory_type)
        memory = vk.get("VkDeviceMemory", "vkAllocateMemory", self._device, info, None)
        mapping = None
        if self.flags[memory_type] & VISIBLE:
            try:
                address = vk.get("void *", "vkMapMemory", self._device, memory, 0, size, 0)
            except BaseException:
                vk.call("vkFreeMemory", self._device, memory, None)
                raise
            mapping = vk.ffi.cast("char *", address)
        self.blocks.append(_Block(memory, memory_type, size, mapping, [(0, size)]))
        return self.blocks[-1]
