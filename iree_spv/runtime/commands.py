"""Records commands, cut into submissions that keep to the device's budget of work."""

from __future__ import annotations

import itertools
from collections.abc import Callable, Iterator
from typing import Any, Self

from iree_spv.runtime import vk
from iree_spv.runtime.device import Device
from iree_spv.runtime.memory import DeviceBuffer


class Recording:
    """Command buffers to submit one by one. All later commands and the host see their writes."""

    def __init__(self, blank: Iterator[vk.Handle], budget: float) -> None:
        self.buffers: list[vk.Handle] = []
        self._blank = blank
        self._budget = budget
        self._begin()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, failure: object, *_: object) -> None:
        if failure is None:
            self._end()

    def add(self, command: str, *arguments: object) -> None:
        vk.call(f"vkCmd{command}", self._commands, *arguments)

    def reserve(self, work: float) -> None:
        """Begins a new submission if this one has no room for the work that is added next."""
        if self._work and self._work + work > self._budget:
            self._end()
            self._begin()
        self._work += work

    def barrier(self, everything: bool = False) -> None:
        """Orders dispatches, or with `everything` also copies and the host's reads."""
        before = after = vk.PIPELINE_STAGE_COMPUTE_SHADER_BIT
        writes = vk.ACCESS_SHADER_WRITE_BIT
        reads = vk.ACCESS_SHADER_READ_BIT
        if everything:
            before |= vk.PIPELINE_STAGE_TRANSFER_BIT
            after = before | vk.PIPELINE_STAGE_HOST_BIT
            writes |= vk.ACCESS_TRANSFER_WRITE_BIT
            reads |= vk.ACCESS_TRANSFER_READ_BIT | vk.ACCESS_HOST_READ_BIT
        memory = vk.struct("VkMemoryBarrier", srcAccessMask=writes, dstAccessMask=reads | writes)
        self.add("PipelineBarrier", before, after, 0, 1, memory, 0, None, 0, None)

    def copy(self, source: DeviceBuffer, to: DeviceBuffer, size: int, at: int = 0) -> None:
        region = vk.struct("VkBufferCopy", dstOffset=at, size=size)
        self.add("CopyBuffer", source.handle, to.handle, 1, region)

    def _begin(self) -> None:
        self._commands, self._work = next(self._blank), 0.0
        vk.call("vkResetCommandBuffer", self._commands, 0)  # A failure may have left it open.
        vk.call("vkBeginCommandBuffer", self._commands, vk.struct("VkCommandBufferBeginInfo"))

    def _end(self) -> None:
        self.barrier(everything=True)
        vk.call("vkEndCommandBuffer", self._commands)
        self.buffers.append(self._commands)


class TimedRecording(Recording):
    """Times laps of commands. Vulkan compares timestamps only within a submission, so each has
    its own, and a lap that spans several is the sum of its parts."""

    def __init__(
        self, blank: Iterator[vk.Handle], device: Device, create: Callable[..., Any], laps: int
    ) -> None:
        """`create` is `Lifetime.create`."""
        self._device, self._create, self._laps = device, create, laps
        self._lap = 0
        # For each submission, its query pool and the lap that each timestamp but the first ends.
        self._clocks: list[tuple[vk.Handle, list[int]]] = []
        super().__init__(blank, device.budget)

    def end_lap(self) -> None:
        self._stamp()
        self._lap += 1

    def seconds(self) -> list[float]:
        """Of each lap, in the latest run."""
        physical, seconds = self._device.physical, [0.0] * self._laps
        wrap, tick = 2**physical.timestamp_bits, physical.limits.timestampPeriod * 1e-9
        flags = vk.QUERY_RESULT_64_BIT | vk.QUERY_RESULT_WAIT_BIT
        for pool, laps in self._clocks:
            ticks = vk.ffi.new("uint64_t[]", len(laps) + 1)
            span = (0, len(ticks), 8 * len(ticks), ticks, 8)
            vk.call("vkGetQueryPoolResults", self._device.handle, pool, *span, flags)
            for lap, (start, end) in zip(laps, itertools.pairwise(ticks), strict=True):
                seconds[lap] += (end - start) % wrap * tick
        return seconds

    def _stamp(self) -> None:
        pool, laps = self._clocks[-1]
        laps.append(self._lap)
        self.add("WriteTimestamp", vk.PIPELINE_STAGE_BOTTOM_OF_PIPE_BIT, pool, len(laps))

    def _begin(self) -> None:
        super()._begin()
        count = self._laps + 1
        pool = self._create("QueryPool", queryType=vk.QUERY_TYPE_TIMESTAMP, queryCount=count)
        self._clocks.append((pool, []))
        self.add("ResetQueryPool", pool, 0, count)
        self.add("WriteTimestamp", vk.PIPELINE_STAGE_BOTTOM_OF_PIPE_BIT, pool, 0)

    def _end(self) -> None:
        if self._lap < self._laps:
            self._stamp()
        super()._end()
