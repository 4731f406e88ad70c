"""An agent's device, and the bundles on it, as programs use those of this machine."""

from __future__ import annotations

import contextlib
import functools
import shlex
import weakref
from collections.abc import Iterator, Sequence
from typing import Any, TypeAlias

from iree_spv.bundle import patches
from iree_spv.bundle.c_package import check_ports
from iree_spv.bundle.model import Bundle
from iree_spv.dtypes import Array
from iree_spv.errors import DeviceError, InputError
from iree_spv.locks import ProcessLock
from iree_spv.runtime.device import Device, open_device
from iree_spv.runtime.executable import checked_inputs
from iree_spv.runtime.physical import DeviceInfo
from iree_spv.runtime.remote import project
from iree_spv.runtime.remote.agent import Agent
from iree_spv.runtime.remote.channel import Channel, Fault
from iree_spv.runtime.remote.queries import devices_of
from iree_spv.runtime.variants import variant_for

Remote: TypeAlias = str | Sequence[str]

_lock = ProcessLock()
_open: weakref.WeakValueDictionary[object, RemoteDevice] = weakref.WeakValueDictionary()


def commands(remote: Remote) -> list[tuple[str, ...]]:
    """The words of each command, split as a POSIX shell would. Nothing is expanded."""
    found = []
    for text in (remote or [remote]) if isinstance(remote, list | tuple) else [remote]:
        try:
            found.append(tuple(shlex.split(text)) if isinstance(text, str) else ())
        except ValueError as error:
            raise InputError(f"the command {text!r} cannot be split into words: {error}") from None
        if not found[-1]:
            raise InputError(
                f"remote is {text!r}, but a command that starts spv-agent was expected"
            )
    if len(set(found)) < len(found):
        raise InputError("a command is given twice, and two agents must not share a device")
    return found


def list_remote(remote: Remote) -> list[DeviceInfo]:
    channel = Channel(_only(remote), project.version())
    try:
        return [it.info for it in devices_of(channel)]
    finally:
        channel.stop()


def open_remote(remote: Remote, selector: Any, staging: bool | None, robust: bool) -> RemoteDevice:
    if staging is False:
        raise InputError("an agent always stages its data: leave out staging=False")
    if isinstance(selector, Device):
        raise InputError("give remote= or an open device, not both")
    key = (_only(remote), None if selector is None else str(selector), robust)
    with _lock:
        if (device := _open.get(key)) is None or device.unusable:
            _open[key] = device = RemoteDevice(*key)
        return device


def _only(remote: Remote) -> tuple[str, ...]:
    first, *others = commands(remote)
    if others:
        raise InputError(
            "only tuning takes several agents: give one command as one string, like "
            "'ssh board ./spv-agent'"
        )
    return first


class RemoteDevice(Device):
    """It has no Vulkan objects here. After a fault, its next use starts the agent again."""

    is_remote = True

    def __init__(self, words: tuple[str, ...], selector: str | None, robust: bool) -> None:
        self.command, self.selector = shlex.join(words), selector
        self._reopen = functools.partial(open_device, selector, remote=self.command, robust=robust)
        self._start = functools.partial(Agent, words, selector, robust)
        self._agent, self._lock = self._start(), ProcessLock()
        self.physical = self._agent.physical
        self.info = self.physical.info
        self.name, self.target = self.info.name, self.info.target
        self.unusable = None
        self.released: list[object] = []  # Keys to drop. A finalizer may not take the lock.

    def check_usable(self) -> None:
        """Whatever makes Vulkan objects asks this first."""
        raise DeviceError(
            f"{self.name} is remote, so no DeviceArray can stay on it: "
            "pass NumPy arrays, without on_device"
        )

    def is_busy(self) -> bool:
        return False

    def close(self) -> None:
        self.unusable = "is closed: open it and load the program again"
        self._agent.channel.stop()

    def free_released(self) -> None:
        with self._lock, contextlib.suppress(Fault):  # An agent that has ended holds nothing.
            while self.released and not self._agent.channel.is_stopped:
                self._agent.drop(self.released.pop())

    @contextlib.contextmanager
    def agent(self) -> Iterator[Agent]:
        with self._lock:
            if self.unusable:
                raise DeviceError(f"{self.name} {self.unusable}")
            self.free_released()
            if self._agent.channel.is_stopped:
                self._agent = self._start()
                if (found := self._agent.physical.info) != self.info:
                    self.close()
                    raise DeviceError(f"{self.command!r} now has {found.name}: open it again")
            try:
                yield self._agent
            except Fault as fault:
                remedy = "" if fault.verdict == "refused" else "; check the link, and call again"
                raise DeviceError(f"on {self.name}: {fault}{remedy}") from None


class RemoteExecutable:
    """As `Executable`. With patches, the bundle has its copies."""

    def __init__(self, device: Device, bundle: Bundle) -> None:
        assert isinstance(device, RemoteDevice)
        self.device = device
        self.bundle = self.sized = variant_for(device, bundle)
        check_ports(self.bundle, "a remote device", "run it on a local one")
        self._key = object()
        self._release = weakref.finalize(self, device.released.append, self._key)

    def run(self, arrays: Sequence[Any], on_device: bool = False) -> list[Array]:
        if on_device:
            self.device.check_usable()
        with self._given(arrays) as agent:
            return agent.results(self._key, poisons=False)

    def profile(self, arrays: Sequence[Any]) -> list[float]:
        with self._given(arrays) as agent:
            return agent.profile(self._key)

    def device_seconds(self, arrays: Sequence[Any], repeats: int) -> float:
        with self._given(arrays) as agent:
            return agent.time(self._key, repeats)

    def close(self) -> None:
        self._release()
        self.device.free_released()

    @contextlib.contextmanager
    def _given(self, given: Sequence[Any]) -> Iterator[Agent]:
        bundle = self.bundle
        arrays: list[Any] = checked_inputs(bundle.function, bundle.inputs, self.device, given)
        self.sized = bundle.at(patches.shapes_of_a_run(bundle, [it.shape for it in arrays]))
        with self.device.agent() as agent:
            agent.begin(self._key, bundle, arrays)
            yield agent
