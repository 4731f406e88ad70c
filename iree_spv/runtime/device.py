"""An open device: one queue and one allocator, shared by all the programs on it."""

from __future__ import annotations

import atexit
import functools
import math
import os
import threading
from collections.abc import Sequence
from typing import Any, Protocol, Self

from iree_spv.bundle.slabs import WORK_PER_CORE
from iree_spv.errors import DeviceError
from iree_spv.runtime import drivers, vk
from iree_spv.runtime.memory import CACHED, LOCAL, VISIBLE, Allocator
from iree_spv.runtime.physical import PhysicalDevice

_CLOSED = "is closed: open it and load the program again"

_lock = threading.Lock()
_open: dict[tuple[PhysicalDevice, bool | None, bool], Device] = {}


class Tenant(Protocol):
    """What holds Vulkan objects of a device, and must release them before the device closes."""

    def is_busy(self) -> bool: ...

    def release(self, wait: bool = False) -> None: ...


class Device:
    """Made by `open_device`."""

    is_remote = False

    def __init__(
        self, physical: PhysicalDevice, staging: bool | None, robust: bool, selector: Any = None
    ) -> None:
        self._reopen = functools.partial(open_device, selector, staging=staging, robust=robust)
        self.physical = physical
        self.info = physical.info
        self.name = physical.info.name
        self.target = physical.info.target
        queue = vk.struct(
            "VkDeviceQueueCreateInfo",
            queueFamilyIndex=physical.queue_family,
            queueCount=1,
            pQueuePriorities=[1.0],
        )
        info = vk.struct(
            "VkDeviceCreateInfo",
            pNext=physical.features_to_enable(robust),
            queueCreateInfoCount=1,
            pQueueCreateInfos=queue,
            enabledExtensionCount=len(physical.extensions),
            ppEnabledExtensionNames=physical.extensions,
        )
        self.handle = vk.get("VkDevice", "vkCreateDevice", physical.handle, info, None)
        self.queue = vk.get("VkQueue", "vkGetDeviceQueue", self.handle, physical.queue_family, 0)
        self.queue_lock = threading.Lock()
        self.allocator = Allocator(self.handle, physical)
        unified = LOCAL | VISIBLE | CACHED
        direct = any(flags & unified == unified for flags in self.allocator.flags)
        self.staging = (self.info.kind == "discrete" or not direct) if staging is None else staging
        # The work that one submission may have. No watchdog guards a software driver.
        self.budget = (
            math.inf if self.info.kind == "software" else WORK_PER_CORE * self.target.cores
        )
        self.lifetimes: set[Tenant] = set()
        self.abandoned: set[Tenant] = set()  # Released while their work was still running.
        self.unusable: str | None = None  # Why, and what to do.

    def check_usable(self) -> None:
        vk.check_process()
        if self.unusable:
            raise DeviceError(f"{self.name} {self.unusable}")

    def is_busy(self) -> bool:
        """Whether the driver is at work for this process, running or compiling shaders."""
        return not vk.forked() and any(lifetime.is_busy() for lifetime in list(self.lifetimes))

    def close(self) -> None:
        """Releases the device with every program and array on it, once their work has ended."""
        self.unusable = _CLOSED
        if vk.forked():
            return
        with _lock:
            if self.handle is None:
                return
            # The busy ones go first, as their work may use the objects of others.
            for lifetime in sorted(self.lifetimes, key=lambda it: not it.is_busy()):
                lifetime.release(wait=True)
            self.allocator.close()
            handle, self.handle = self.handle, None
            vk.call("vkDestroyDevice", handle, None)

    def __enter__(self) -> Self:
        return self

    def __exit__(self, kind: object, *_: object) -> None:
        if kind is KeyboardInterrupt and self.is_busy():  # The user does not want to wait.
            self.unusable = _CLOSED
        else:
            self.close()

    def __reduce__(self) -> tuple[Any, ...]:
        """A copy or a pickle repeats the request that opened it."""
        return self._reopen, ()

    def __repr__(self) -> str:
        return f"<Device {self.name}>"


def open_device(
    selector: Device | int | str | os.PathLike[str] | None = None,
    *,
    staging: bool | None = None,
    robust: bool = False,
    remote: str | Sequence[str] | None = None,
) -> Device:
    """The best device, or one by index, by part of its name, or by its driver's ICD file.

    Equal requests share one Device. `staging` overrides whether data passes through separate
    host buffers. `robust` keeps a shader's stray accesses inside its buffers, at some cost in time.
    With `remote`, it is a device of the agent that this command starts.
    """
    if remote is not None:
        from iree_spv.runtime.remote.device import open_remote

        return open_remote(remote, selector, staging, robust)
    if isinstance(selector, Device):
        return selector
    key = (drivers.select(selector), staging, robust)
    with _lock:
        if key not in _open or _open[key].unusable:
            _open[key] = Device(*key, selector)
        return _open[key]


@atexit.register
def _close_idle_devices() -> None:
    """Work that Ctrl-C or a daemon thread left running must not hold up the exit."""
    for device in list(_open.values()):
        if not device.is_busy():
            device.close()
