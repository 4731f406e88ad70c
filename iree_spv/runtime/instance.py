"""A bundle at one size: its inputs, outputs and temporaries, and the commands that use them."""

from __future__ import annotations

import dataclasses
import functools
from collections.abc import Callable, Mapping, Sequence

from iree_spv.bundle.model import Buffer, Bundle, Shader
from iree_spv.runtime.array import Recycler
from iree_spv.runtime.commands import Recording, TimedRecording
from iree_spv.runtime.device import Device
from iree_spv.runtime.lifetime import Lifetime
from iree_spv.runtime.memory import DeviceBuffer, Use
from iree_spv.runtime.pipelines import BoundDispatch, Pipeline, bind

_POISON = 0x7FF77FF7  # Not a number, in every floating-point type.


class Transfer:
    """The commands that move a port's contents from or to another buffer."""

    def __init__(self, device: Device, record: Callable[[Lifetime, Recording], None]) -> None:
        lifetime = Lifetime(device, self)
        with lifetime, lifetime.record(keep=True) as self.commands:
            record(lifetime, self.commands)


@dataclasses.dataclass(frozen=True, eq=False)
class Port:
    """An input or an output: where shaders find it, and where the host does."""

    number: int  # Among the bundle's buffers.
    buffer: Buffer
    memory: DeviceBuffer
    host: DeviceBuffer
    results: Recycler
    # By the other buffer. The latest used comes last.
    transfers: dict[DeviceBuffer, Transfer] = dataclasses.field(default_factory=dict)


class Instance:
    """It only records. Its `Executable` submits, and releases it while the device is idle."""

    def __init__(
        self,
        device: Device,
        bundle: Bundle,
        constants: Mapping[int, DeviceBuffer],
        pipelines: Mapping[Shader, Pipeline],
    ) -> None:
        self.device, self.bundle = device, bundle
        self.inputs: list[Port] = []
        self.outputs: list[Port] = []
        self.size_bytes = 0
        self.is_prepared = not bundle.once  # Whether `preparation` has run, and its results last.
        self._lifetime = Lifetime(device, self)
        self._repetitions: dict[int, TimedRecording] = {}  # By their number of runs.
        try:
            with self._lifetime:
                self.memory = self._allocate(dict(constants))
                self.inputs = self._ports("input", "upload")
                self.outputs = self._ports("output", "download")
                self.launches = bind(self._lifetime, bundle.dispatches, self.memory, pipelines)
        except BaseException:
            self.release()
            raise

    def release(self) -> None:
        self._lifetime.release()
        for port in self.inputs + self.outputs:
            port.transfers.clear()
            port.results.clear()

    @functools.cached_property
    def commands(self) -> Recording:
        with self._lifetime, self._lifetime.record(keep=True) as commands:
            _record(commands, self.launches[self.bundle.once :])
        return commands

    def preparation(self) -> Recording:
        """The dispatches that depend on the sizes alone, which a run leaves out."""
        with self._lifetime, self._lifetime.record() as commands:
            _record(commands, self.launches[: self.bundle.once])
        return commands

    @functools.cached_property
    def in_turn(self) -> TimedRecording:
        """A lap for each dispatch."""
        with self._lifetime, self._lifetime.record_timed(laps=len(self.launches)) as commands:
            for number, launch in enumerate(self.launches):
                if number:
                    commands.barrier()
                launch.record(commands)
                commands.end_lap()
        return commands

    def repeated(self, repeats: int) -> TimedRecording:
        """One lap of that many runs."""
        if repeats not in self._repetitions:
            with self._lifetime, self._lifetime.record_timed(laps=1) as commands:
                for _ in range(repeats):
                    _record(commands, self.launches[self.bundle.once :])
                commands.end_lap()
            self._repetitions[repeats] = commands
        return self._repetitions[repeats]

    def poisoning(self) -> Recording:
        self.is_prepared = not self.bundle.once
        placed = zip(self.memory, self.bundle.buffers, strict=True)
        written = {memory for memory, buffer in placed if buffer.kind in ("output", "temporary")}
        with self._lifetime, self._lifetime.record() as commands:
            for memory in written - {port.memory for port in self.inputs}:
                commands.add("FillBuffer", memory.handle, 0, memory.size, _POISON)
        return commands

    def _buffer(self, size: int, use: Use) -> DeviceBuffer:
        self.size_bytes += size
        return self._lifetime.buffer(size, use)

    def _allocate(self, placed: dict[int, DeviceBuffer]) -> list[DeviceBuffer]:
        for group in self.bundle.allocations():
            if group[0] not in placed:
                buffers = [self.bundle.buffers[index] for index in group]
                is_port = any(buffer.kind in ("input", "output") for buffer in buffers)
                use: Use = "shared" if is_port and not self.device.staging else "device"
                memory = self._buffer(max(buffer.size_bytes for buffer in buffers), use)
                placed.update(dict.fromkeys(group, memory))
        return [placed[index] for index in range(len(placed))]

    def _ports(self, kind: str, use: Use) -> list[Port]:
        ports = []
        for number, (it, memory) in enumerate(zip(self.bundle.buffers, self.memory, strict=True)):
            if it.kind == kind:
                host = self._buffer(it.size_bytes, use) if self.device.staging else memory
                ports.append(Port(number, it, memory, host, Recycler(self.device)))
        return ports


def _record(commands: Recording, launches: Sequence[BoundDispatch]) -> None:
    for number, launch in enumerate(launches):
        if number == 0 or launch.dispatch.barrier:
            commands.barrier()
        launch.record(commands)
