"""A bundle loaded on a device: weights uploaded and commands recorded once, for every call."""

from __future__ import annotations

import dataclasses
import functools
import itertools
from collections.abc import Callable, Mapping, Sequence
from typing import Literal, Self, overload

import numpy as np

from iree_spv.bundle.model import Buffer, Bundle, Shader
from iree_spv.bundle.reflect import spirv_version
from iree_spv.bundle.requirements import requirements_of, shortfalls
from iree_spv.dtypes import Array
from iree_spv.errors import DeviceError, InputError
from iree_spv.runtime import vk
from iree_spv.runtime.array import DeviceArray
from iree_spv.runtime.commands import Recording
from iree_spv.runtime.device import Device
from iree_spv.runtime.lifetime import Lifetime
from iree_spv.runtime.memory import DeviceBuffer, Use
from iree_spv.runtime.pipelines import prepare_launches

Argument = Array | DeviceArray

_POISON = 0x7FF77FF7  # Not a number, in every floating-point type.


@dataclasses.dataclass(frozen=True)
class _Port:
    """An input or an output: where shaders find it, and where the host does."""

    buffer: Buffer
    memory: DeviceBuffer
    host: DeviceBuffer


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
        self._recordings: dict[bool, Recording] = {}  # With and without timestamps.
        self._repetitions: dict[int, Recording] = {}  # By their number of runs.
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
        arrays = self._checked(arrays)
        with self._lifetime:
            types = [(port.buffer.shape, port.buffer.numpy_dtype) for port in self._outputs]
            if on_device:
                results = [DeviceArray(self.device, shape, dtype) for shape, dtype in types]
                self._execute(arrays, results, timed=False)
                return results
            self._execute(arrays, [], timed=False)
            return [port.host.read(*it) for port, it in zip(self._outputs, types, strict=True)]

    def profile(self, arrays: Sequence[Argument]) -> list[float]:
        """Runs the dispatches strictly in turn, and gives the seconds of each by device time."""
        with self._lifetime:
            self._execute(self._timeable(arrays), [], timed=True)
            return self._intervals(len(self._launches))

    def device_seconds(self, arrays: Sequence[Argument] | None, repeats: int) -> float:
        """The mean of runs that follow each other on the device, without copies to or from it.

        Unlike `profile` it has no timestamp between dispatches, each of which drains a GPU.
        With no `arrays`, it runs on those of the last `profile` or `device_seconds`.
        """
        with self._lifetime:
            if arrays is not None:
                self._execute(self._timeable(arrays), [], timed=False)
            if repeats not in self._repetitions:
                with self._lifetime.record(keep=True) as commands:
                    commands.add("ResetQueryPool", self._timestamps, 0, 2)
                    commands.timestamp(self._timestamps, 0)
                    for number, launch in [*enumerate(self._launches)] * repeats:
                        if number == 0 or launch.dispatch.barrier:
                            commands.barrier()
                        launch.record(commands)
                    commands.timestamp(self._timestamps, 1)
                self._repetitions[repeats] = commands
            self._lifetime.submit(self._repetitions[repeats])
            return self._intervals(1)[0] / repeats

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

    def _ports(self, kind: str, use: Use) -> list[_Port]:
        staging = self.device.staging
        return [
            _Port(
                buffer, memory, self._lifetime.buffer(buffer.size_bytes, use) if staging else memory
            )
            for buffer, memory in zip(self.bundle.buffers, self._memory, strict=True)
            if buffer.kind == kind
        ]

    @functools.cached_property
    def _timestamps(self) -> vk.Handle:
        count = max(len(self._launches), 1) + 1
        return self._lifetime.create(
            "QueryPool", queryType=vk.QUERY_TYPE_TIMESTAMP, queryCount=count
        )

    def _timeable(self, arrays: Sequence[Argument]) -> list[Argument]:
        if not self.device.physical.timestamp_bits:
            raise DeviceError(f"{self.device.name} has no timestamps: time whole calls instead")
        return self._checked(arrays)

    def _intervals(self, count: int) -> list[float]:
        """The seconds between the first `count + 1` timestamps."""
        physical, ticks = self.device.physical, vk.ffi.new("uint64_t[]", count + 1)
        flags = vk.QUERY_RESULT_64_BIT | vk.QUERY_RESULT_WAIT_BIT
        pool = (self.device.handle, self._timestamps)
        vk.call("vkGetQueryPoolResults", *pool, 0, count + 1, 8 * (count + 1), ticks, 8, flags)
        wrap, seconds = 2**physical.timestamp_bits, physical.limits.timestampPeriod * 1e-9
        return [(end - start) % wrap * seconds for start, end in itertools.pairwise(ticks)]

    def _checked(self, arrays: Sequence[Argument]) -> list[Argument]:
        function = self.bundle.function
        if len(arrays) != len(self._inputs):
            raise InputError(f"{function!r} takes {len(self._inputs)} inputs, not {len(arrays)}")
        checked: list[Argument] = []
        for number, (port, given) in enumerate(zip(self._inputs, arrays, strict=True)):
            here = isinstance(given, DeviceArray) and given.device is self.device
            array = given if here else np.asarray(given)
            shape, dtype = port.buffer.shape, port.buffer.numpy_dtype
            if array.shape != shape or array.dtype.newbyteorder("=") != dtype:
                raise InputError(
                    f"input {number} ({port.buffer.name!r}) of {function!r} must be {dtype} of "
                    f"shape {shape}, not {array.dtype} of shape {array.shape}"
                )
            checked.append(array)
        return checked

    def _execute(self, arrays: Sequence[Argument], results: list[DeviceArray], timed: bool) -> None:
        """With no `results` to fill, the outputs are left for the host."""
        lifetime, sources, resident = self._lifetime, [], list(results)
        for port, array in zip(self._inputs, arrays, strict=True):
            if isinstance(array, DeviceArray):
                resident.append(array)
                sources.append(array.buffer)
            else:
                port.host.write(array)
                sources.append(port.host)
        sinks = [array.buffer for array in results] or [port.host for port in self._outputs]
        commands = None if resident else self._recordings.get(timed)
        if commands is None:
            with lifetime.record(keep=not resident) as commands:
                self._record(commands, sources, sinks, timed)
            if not resident:
                self._recordings[timed] = commands
        lifetime.submit(commands, resident)

    def _record(
        self,
        commands: Recording,
        sources: list[DeviceBuffer],
        sinks: list[DeviceBuffer],
        timed: bool,
    ) -> None:
        for port, source in zip(self._inputs, sources, strict=True):
            if source is not port.memory:
                commands.copy(source, port.memory, port.buffer.size_bytes)
        commands.barrier(everything=True)
        if timed:
            commands.add("ResetQueryPool", self._timestamps, 0, len(self._launches) + 1)
            commands.timestamp(self._timestamps, 0)
        for number, launch in enumerate(self._launches):
            if number and (timed or launch.dispatch.barrier):
                commands.barrier()
            launch.record(commands)
            if timed:
                commands.timestamp(self._timestamps, number + 1)
        commands.barrier(everything=True)
        for port, sink in zip(self._outputs, sinks, strict=True):
            if sink is not port.memory:
                commands.copy(port.memory, sink, port.buffer.size_bytes)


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
