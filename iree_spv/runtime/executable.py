"""A bundle loaded on a device: weights uploaded and commands recorded once, for every call."""

from __future__ import annotations

import dataclasses
import functools
from collections.abc import Callable, Mapping, Sequence
from typing import Any, Literal, Self, overload

import numpy as np

from iree_spv.bundle.model import Buffer, Bundle, Shader
from iree_spv.bundle.reflect import spirv_version
from iree_spv.bundle.requirements import requirements_of, shortfalls
from iree_spv.dtypes import Array
from iree_spv.errors import DeviceError, InputError
from iree_spv.runtime import vk
from iree_spv.runtime.array import DeviceArray, Recycler
from iree_spv.runtime.commands import Recording, TimedRecording
from iree_spv.runtime.device import Device
from iree_spv.runtime.lifetime import Lifetime
from iree_spv.runtime.memory import DeviceBuffer, Use
from iree_spv.runtime.pipelines import prepare_launches

Argument = Array | DeviceArray

_POISON = 0x7FF77FF7  # Not a number, in every floating-point type.
_TRANSFERS_KEPT = 16  # For each port: a loop over as many arrays records nothing again.


class _Transfer:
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
    transfers: dict[DeviceBuffer, _Transfer] = dataclasses.field(default_factory=dict)


class Executable:
    """Any thread may call it; the calls take turns."""

    def __init__(
        self,
        device: Device,
        bundle: Bundle,
        progress: Callable[[int, int], None] | None = None,
        cache: bool = False,
        compiled: Mapping[Shader, vk.Handle] | None = None,
    ) -> None:
        """`progress(done, total)` hears of each shader that the driver has compiled.

        With `cache`, the driver's machine code is kept on disk for later processes.
        `compiled` has pipelines that exist already, which the caller keeps alive.
        """
        _check_device(device, bundle)
        self.device = device
        self.bundle = bundle
        self._lifetime = Lifetime(device, self)
        self._inputs: list[Port] = []
        self._outputs: list[Port] = []
        self._repetitions: dict[int, TimedRecording] = {}  # By their number of runs.
        try:
            with self._lifetime:
                self._memory = self._allocate()
                self._inputs = self._ports("input", "upload")
                self._outputs = self._ports("output", "download")
                placed = zip(self._memory, bundle.buffers, strict=True)
                self._lifetime.upload([(at, it.data) for at, it in placed if it.data is not None])
                self._launches = prepare_launches(
                    self._lifetime, bundle.dispatches, self._memory, progress, cache, compiled
                )
        except BaseException:
            self.close()
            raise

    @overload
    def run(self, arrays: Sequence[Argument], on_device: Literal[False] = ...) -> list[Array]: ...
    @overload
    def run(self, arrays: Sequence[Argument], on_device: Literal[True]) -> list[DeviceArray]: ...
    @overload
    def run(
        self, arrays: Sequence[Argument], on_device: bool
    ) -> list[Array] | list[DeviceArray]: ...
    def run(
        self, arrays: Sequence[Argument], on_device: bool = False
    ) -> list[Array] | list[DeviceArray]:
        """The results, as new arrays that later calls leave alone."""
        with self._lifetime:
            return self._run(arrays, on_device)

    def profile(self, arrays: Sequence[Argument]) -> list[float]:
        """Runs the dispatches strictly in turn, and gives the seconds of each by device time."""
        with self._lifetime:
            self._execute(self._in_turn, self._checked(arrays))
            return self._in_turn.seconds()

    def device_seconds(self, arrays: Sequence[Argument] | None, repeats: int) -> float:
        """The mean of runs that follow each other on the device, without copies to or from it.

        Unlike `profile` it has no timestamp between dispatches, each of which drains a GPU.
        With no `arrays`, it runs on those of the last `profile` or `device_seconds`.
        """
        with self._lifetime:
            if arrays is not None:
                self._execute(self._commands, self._checked(arrays))
            if repeats not in self._repetitions:
                with self._lifetime.record_timed(laps=1) as commands:
                    self._record_runs(commands, repeats)
                    commands.end_lap()
                self._repetitions[repeats] = commands
            self._lifetime.submit(self._repetitions[repeats])
            return self._repetitions[repeats].seconds()[0] / repeats

    def poison(self) -> None:
        """Fills outputs and temporaries with NaN, so that the next run shows what it skips."""
        placed = zip(self._memory, self.bundle.buffers, strict=True)
        written = {memory for memory, buffer in placed if buffer.kind in ("output", "temporary")}
        with self._lifetime:
            with self._lifetime.record() as commands:
                for memory in written - {port.memory for port in self._inputs}:
                    commands.add("FillBuffer", memory.handle, 0, memory.size, _POISON)
            self._lifetime.submit(commands)

    def close(self) -> None:
        """Releases the device's memory now, without waiting for the garbage collector."""
        self._lifetime.release()
        for port in self._inputs + self._outputs:
            port.transfers.clear()
            port.results.clear()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    def _allocate(self) -> list[DeviceBuffer]:
        placed = {}
        for group in self.bundle.allocations():
            buffers = [self.bundle.buffers[index] for index in group]
            is_port = any(buffer.kind in ("input", "output") for buffer in buffers)
            use: Use = "shared" if is_port and not self.device.staging else "device"
            memory = self._lifetime.buffer(max(buffer.size_bytes for buffer in buffers), use)
            placed.update(dict.fromkeys(group, memory))
        return [placed[index] for index in range(len(placed))]

    def _ports(self, kind: str, use: Use) -> list[Port]:
        ports = []
        for number, (it, memory) in enumerate(zip(self.bundle.buffers, self._memory, strict=True)):
            if it.kind == kind:
                host = self._lifetime.buffer(it.size_bytes, use) if self.device.staging else memory
                ports.append(Port(number, it, memory, host, Recycler(self.device)))
        return ports

    @functools.cached_property
    def _commands(self) -> Recording:
        with self._lifetime.record(keep=True) as commands:
            self._record_runs(commands, 1)
        return commands

    @functools.cached_property
    def _in_turn(self) -> TimedRecording:
        with self._lifetime.record_timed(laps=len(self._launches)) as commands:
            for number, launch in enumerate(self._launches):
                if number:
                    commands.barrier()
                launch.record(commands)
                commands.end_lap()
        return commands

    def _record_runs(self, commands: Recording, repeats: int) -> None:
        for number, launch in [*enumerate(self._launches)] * repeats:
            if number == 0 or launch.dispatch.barrier:
                commands.barrier()
            launch.record(commands)

    def _shape(self, port: Port, arrays: Sequence[Argument]) -> tuple[int, ...]:
        """In a call with these inputs."""
        return port.buffer.shape

    def _checked(self, given: Sequence[Argument]) -> list[Argument]:
        function = self.bundle.function
        if len(given) != len(self._inputs):
            raise InputError(f"{function!r} takes {len(self._inputs)} inputs, not {len(given)}")
        arrays = [
            it if isinstance(it, DeviceArray) and it.device is self.device else np.asarray(it)
            for it in given
        ]
        for number, (port, array) in enumerate(zip(self._inputs, arrays, strict=True)):
            shape, dtype = self._shape(port, arrays), port.buffer.numpy_dtype
            if array.shape != shape or array.dtype.newbyteorder("=") != dtype:
                raise InputError(
                    f"input {number} ({port.buffer.name!r}) of {function!r} must be {dtype} of "
                    f"shape {shape}, not {array.dtype} of shape {array.shape}"
                )
        return arrays

    def _run(self, arrays: Sequence[Argument], on_device: bool) -> list[Any]:
        arrays = self._checked(arrays)
        results = self._resident_results(arrays) if on_device else []
        self._execute(self._commands, arrays, results)
        return results or self._read_results()

    def _resident_results(self, arrays: Sequence[Argument]) -> list[DeviceArray]:
        return [
            port.results.array(self._shape(port, arrays), port.buffer.numpy_dtype)
            for port in self._outputs
        ]

    def _read_results(self) -> list[Array]:
        return [it.host.read(it.buffer.shape, it.buffer.numpy_dtype) for it in self._outputs]

    def _execute(
        self, commands: Recording, arrays: Sequence[Argument], results: Sequence[DeviceArray] = ()
    ) -> None:
        """With no `results` to fill, the outputs are left for the host."""
        sources = []
        for port, array in zip(self._inputs, arrays, strict=True):
            if not isinstance(array, DeviceArray):
                port.host.write(array)
            sources.append(array.buffer if isinstance(array, DeviceArray) else port.host)
        sinks = [array.buffer for array in results] or [port.host for port in self._outputs]
        before, after = (
            self._transfers(self._inputs, sources),
            self._transfers(self._outputs, sinks),
        )
        recordings = [*(it.commands for it in before), commands, *(it.commands for it in after)]
        resident = [it for it in (*arrays, *results) if isinstance(it, DeviceArray)]
        self._lifetime.submit(*recordings, uses=[resident, before, after])

    def _transfers(self, ports: Sequence[Port], others: Sequence[DeviceBuffer]) -> list[_Transfer]:
        transfers = []
        for port, other in zip(ports, others, strict=True):
            if other is not port.memory:
                record = functools.partial(self._record_transfer, port, other)
                known = port.transfers.pop(other, None)
                transfers.append(known or _Transfer(self.device, record))
                port.transfers[other] = transfers[-1]
                if len(port.transfers) > _TRANSFERS_KEPT:
                    del port.transfers[next(iter(port.transfers))]
        return transfers

    def _record_transfer(
        self, port: Port, other: DeviceBuffer, lifetime: Lifetime, commands: Recording
    ) -> None:
        source, sink = (other, port.memory) if port.buffer.kind == "input" else (port.memory, other)
        commands.copy(source, sink, port.buffer.size_bytes)


def _check_device(device: Device, bundle: Bundle) -> None:
    physical = device.physical
    needs = requirements_of(bundle)
    size = needs.subgroup_size if needs.subgroup_size in physical.subgroup_sizes else None
    target = dataclasses.replace(
        physical.offered,
        subgroup_size=size or device.target.subgroup_size,
        max_invocations=physical.max_invocations(size),
    )
    lacks = shortfalls(needs, target)
    most = tuple(physical.limits.maxComputeWorkGroupSize)
    sizes = {shader.workgroup_size for shader in bundle.shaders}
    lacks += [
        f"workgroups of {it} (it allows {most})" for it in sizes if any(np.greater(it, most)[1:])
    ]
    readable = {(1, 1): (1, 3), (1, 2): (1, 5)}.get(physical.version[:2], (1, 6))
    newest = max((spirv_version(shader.spirv) for shader in bundle.shaders), default=readable)
    if newest > readable:
        lacks.append(f"SPIR-V {newest[0]}.{newest[1]}")
    if lacks:
        raise DeviceError(
            f"{bundle.function!r}, compiled for {bundle.target!r}, needs what {device.name} lacks: "
            f"{'; '.join(lacks)}. Compile it for this device (target {device.target.name!r})"
        )
