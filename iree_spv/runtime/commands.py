"""Records commands, cut into submissions that keep to the device's budget of work."""

from __future__ import annotations

from collections.abc import Iterator

from iree_spv.runtime import vk
from iree_spv.runtime.memory import DeviceBuffer


class Recording:
    """Command buffers to submit one by one. All later commands and the host see their writes."""

    def __init__(self, blank: Iterator[vk.Handle], budget: float) -> None:
        self.submissions: list[vk.Handle] = []
        self._blank = blank
        self._budget = budget
        self._begin()

    def __enter__(self) -> Recording:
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

    def timestamp(self, pool: vk.Handle, number: int) -> None:
        self.add("WriteTimestamp", vk.PIPELINE_STAGE_BOTTOM_OF_PIPE_BIT, pool, number)

    def _begin(self) -> None:
        self._commands, self._work = next(self._blank), 0.0
        vk.call("vkResetCommandBuffer", self._commands, 0)  # A failure may have left it open.
        vk.call("vkBeginCommandBuffer", self._commands, vk.struct("VkCommandBufferBeginInfo"))

    def _end(self) -> None:
        self.barrier(everything=True)
        vk.call("vkEndCommandBuffer", self._commands)
        self.submissions.append(
            vk.struct("VkSubmitInfo", commandBufferCount=1, pCommandBuffers=[self._commands])
        )
