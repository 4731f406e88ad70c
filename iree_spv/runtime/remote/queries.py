"""The agent's devices. Their drivers' answers are read just as those of this machine's are."""

from __future__ import annotations

from typing import Any

from iree_spv.errors import DeviceError
from iree_spv.runtime import drivers, vk
from iree_spv.runtime.physical import PhysicalDevice, Queries
from iree_spv.runtime.remote.channel import Channel
from iree_spv.runtime.remote.messages import Kind, Reply, ask

_HEAD = vk.ffi.sizeof("VkBaseOutStructure")


def devices_of(channel: Channel) -> list[PhysicalDevice]:
    """The best first. The `handle` of each is its number in the agent."""
    listed = ask(channel, Kind.LIST)
    machine = listed.number(), bool(listed.number())
    found = [_Queries(channel, number, machine, listed) for number in range(listed.number())]
    if not (usable := [PhysicalDevice(None, it.handle, it) for it in found if it.is_usable()]):
        raise DeviceError("the agent has no device for Vulkan 1.1 or later: install a driver there")
    return sorted(usable, key=drivers.rank)


class _Queries(Queries):
    def __init__(
        self, channel: Channel, number: int, machine: tuple[int, bool], listed: Reply
    ) -> None:
        super().__init__(None, number)
        self._channel, self._machine = channel, machine
        names = "PhysicalDevice", "QueueFamily", "Extension"
        self._properties, self._families, self._extensions = (
            vk.ffi.from_buffer(f"Vk{name}Properties[]", bytes(listed.data())) for name in names
        )

    def machine(self) -> tuple[int, bool]:
        return self._machine

    def properties(self) -> Any:
        return self._properties[0]

    def families(self) -> Any:
        return self._families

    def extensions(self) -> Any:
        return self._extensions

    def fill(self, root: str, chain: list[vk.Handle]) -> None:
        for it in chain:
            asked = (self.handle, root == "Features2", it.sType, vk.ffi.sizeof(it[0]) - _HEAD)
            _fill(it, ask(self._channel, Kind.QUERY, *asked).data())

    def matrices(self) -> Any:
        reply = ask(self._channel, Kind.MATRICES, self.handle)
        offers = [vk.struct("VkCooperativeMatrixPropertiesKHR") for _ in range(reply.number())]
        for it in offers:
            _fill(it, reply.data())
        return offers


def _fill(structure: vk.Handle, fields: memoryview) -> None:
    vk.ffi.buffer(structure)[_HEAD : _HEAD + len(fields)] = bytes(fields)
