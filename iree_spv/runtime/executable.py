"""A bundle loaded on a device: weights and pipelines made once, and commands once per size."""

from __future__ import annotations

import functools
from collections.abc import Callable, Mapping, Sequence
from typing import Any, Literal, Self, overload

import numpy as np

from iree_spv.bundle.model import Buffer, Bundle, Shader
from iree_spv.bundle.verify import verify_memory
from iree_spv.dtypes import Array
from iree_spv.errors import InputError
from iree_spv.runtime import vk
from iree_spv.runtime.array import DeviceArray
from iree_spv.runtime.commands import Recording
from iree_spv.runtime.device import Device
from iree_spv.runtime.instance import Instance, Port, Transfer
from iree_spv.runtime.lifetime import Lifetime
from iree_spv.runtime.memory import DeviceBuffer
from iree_spv.runtime.pipelines import bind, create_pipelines, pipeline_flags
from iree_spv.runtime.variants import variant_for

Argument = Array | DeviceArray
Shapes = tuple[tuple[int, ...], ...]

_TRANSFERS_KEPT = 16  # For each port: a loop over as many arrays records nothing again.
# Earlier sizes stay ready while they are small, which is when recording them again would show.
_SIZES_KEPT, _BYTES_KEPT = 16, 2**26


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
        self.device = device
        self.bundle = bundle = variant_for(device, bundle)
        self._inputs = bundle.inputs
        self._lifetime = lifetime = Lifetime(device, self)
        self._instances: dict[Shapes, Instance] = {}  # The latest used comes last.
        self._poisons = False
        try:
            with lifetime:
                self._constants = _constants(lifetime, bundle)
                if setup := bundle.setup:
                    self._set_up(setup)
                flags = pipeline_flags(device, bundle)
                self._pipelines = create_pipelines(
                    lifetime, bundle.dispatches, flags, progress, cache, compiled
                )
                lifetime.on_release(functools.partial(_release_oldest, self._instances, 0))
                if not bundle.ranges:
                    self._select(tuple(it.shape for it in self._inputs))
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
            arrays = self._checked(arrays)
            self._execute(self._latest.in_turn, arrays)
            return self._latest.in_turn.seconds()

    def device_seconds(self, arrays: Sequence[Argument] | None, repeats: int) -> float:
        """The mean of runs that follow each other on the device, without copies to or from it.

        Unlike `profile` it has no timestamp between dispatches, each of which drains a GPU.
        With no `arrays`, it runs on those of the last `profile` or `device_seconds`.
        """
        with self._lifetime:
            if arrays is not None:
                arrays = self._checked(arrays)
                self._execute(self._latest.commands, arrays)
            commands = self._latest.repeated(repeats)
            self._lifetime.submit(commands)
            return commands.seconds()[0] / repeats

    def poison(self) -> None:
        """Fills outputs and temporaries with NaN, so that the next run shows what it skips.

        Those of sizes that come later are filled as they are made.
        """
        with self._lifetime:
            self._poisons = True
            for instance in self._instances.values():
                self._lifetime.submit(instance.poisoning())

    @property
    def sized(self) -> Bundle:
        """The bundle at the size of the latest call."""
        return self._latest.bundle if self._instances else self.bundle

    def close(self) -> None:
        """Releases the device's memory now, without waiting for the garbage collector."""
        self._lifetime.release()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    def _set_up(self, setup: Bundle) -> None:
        """Fills the constants, and frees the weights that they are made from."""
        scratch = Lifetime(self.device, self)
        self._lifetime.on_release(scratch.release)  # Ctrl-C may leave its commands running.
        with scratch:
            buffers = [*_constants(scratch, setup).values(), *self._constants.values()]
            flags = pipeline_flags(self.device, setup)
            pipelines = create_pipelines(scratch, setup.dispatches, flags)
            with scratch.record() as commands:
                for it in bind(scratch, setup.dispatches, buffers, pipelines):
                    commands.barrier()
                    it.record(commands)
        self._lifetime.submit(commands)
        scratch.release()

    @property
    def _latest(self) -> Instance:
        return next(reversed(self._instances.values()))

    def _select(self, shapes: Shapes) -> None:
        """Makes the instance for inputs of these shapes the latest."""
        instances = self._instances
        if shapes in instances:
            instances[shapes] = instances.pop(shapes)
            return
        bundle = self.bundle.at(shapes)
        if bundle.ranges:
            verify_memory(bundle)
        _release_oldest(instances, _SIZES_KEPT - 1)
        instances[shapes] = Instance(self.device, bundle, self._constants, self._pipelines)
        if self._poisons:
            self._lifetime.submit(instances[shapes].poisoning())

    def _shape(self, port: Port, arrays: Sequence[Argument]) -> tuple[int, ...]:
        """Of a result, in a call with these inputs."""
        return port.buffer.shape

    def _shapes_of_a_run(self, arrays: Sequence[Argument]) -> Shapes:
        return tuple([it.shape for it in arrays])

    def _checked(self, given: Sequence[Argument]) -> list[Argument]:
        """The inputs as arrays. Their size becomes the latest, and is prepared."""
        arrays = checked_inputs(self.bundle.function, self._inputs, self.device, given)
        self._select(self._shapes_of_a_run(arrays))
        if not (latest := self._latest).is_prepared:
            self._lifetime.submit(latest.preparation())
            latest.is_prepared = True
        return arrays

    def _run(self, arrays: Sequence[Argument], on_device: bool) -> list[Any]:
        arrays = self._checked(arrays)
        results = self._resident_results(arrays) if on_device else []
        self._execute(self._latest.commands, arrays, results)
        return results or self._read_results()

    def _resident_results(self, arrays: Sequence[Argument]) -> list[DeviceArray]:
        return [
            port.results.array(self._shape(port, arrays), port.buffer.numpy_dtype)
            for port in self._latest.outputs
        ]

    def _read_results(self) -> list[Array]:
        return [it.host.read(it.buffer.shape, it.buffer.numpy_dtype) for it in self._latest.outputs]

    def _execute(
        self, commands: Recording, arrays: Sequence[Argument], results: Sequence[DeviceArray] = ()
    ) -> None:
        """With no `results` to fill, the outputs are left for the host."""
        sources, inputs, outputs = [], self._latest.inputs, self._latest.outputs
        for port, array in zip(inputs, arrays, strict=True):
            if not isinstance(array, DeviceArray):
                port.host.write(array)
            sources.append(array.buffer if isinstance(array, DeviceArray) else port.host)
        sinks = [array.buffer for array in results] or [port.host for port in outputs]
        before, after = self._transfers(inputs, sources), self._transfers(outputs, sinks)
        recordings = [*(it.commands for it in before), commands, *(it.commands for it in after)]
        resident = [it for it in (*arrays, *results) if isinstance(it, DeviceArray)]
        self._lifetime.submit(*recordings, uses=[resident, before, after])

    def _transfers(self, ports: Sequence[Port], others: Sequence[DeviceBuffer]) -> list[Transfer]:
        transfers = []
        for port, other in zip(ports, others, strict=True):
            if other is not port.memory:
                record = functools.partial(self._record_transfer, port, other)
                known = port.transfers.pop(other, None)
                transfers.append(known or Transfer(self.device, record))
                port.transfers[other] = transfers[-1]
                if len(port.transfers) > _TRANSFERS_KEPT:
                    del port.transfers[next(iter(port.transfers))]
        return transfers

    def _record_transfer(
        self, port: Port, other: DeviceBuffer, lifetime: Lifetime, commands: Recording
    ) -> None:
        source, sink = (other, port.memory) if port.buffer.kind == "input" else (port.memory, other)
        commands.copy(source, sink, port.buffer.size_bytes)


def checked_inputs(
    function: str, ports: Sequence[Buffer], device: Device, given: Sequence[Argument]
) -> list[Argument]:
    if len(given) != len(ports):
        raise InputError(f"{function!r} takes {len(ports)} inputs, not {len(given)}")
    arrays = [
        it if isinstance(it, DeviceArray) and it.device is device else np.asarray(it)
        for it in given
    ]
    for number, (it, array) in enumerate(zip(ports, arrays, strict=True)):
        if array.ndim != len(it.shape) or array.dtype.newbyteorder("=") != it.numpy_dtype:
            raise InputError(
                f"input {number} ({it.name!r}) of {function!r} must be {it.numpy_dtype} with "
                f"{len(it.shape)} axes, not {array.dtype} of shape {array.shape}"
            )
    return arrays


def _release_oldest(instances: dict[Shapes, Instance], kept: int) -> None:
    while len(instances) > kept or sum(it.size_bytes for it in instances.values()) > _BYTES_KEPT:
        instances.pop(next(iter(instances))).release()


def _constants(lifetime: Lifetime, bundle: Bundle) -> dict[int, DeviceBuffer]:
    """By their number among the buffers, with the contents that the bundle holds."""
    constants = {k: it for k, it in enumerate(bundle.buffers) if it.kind == "constant"}
    memory = {k: lifetime.buffer(it.size_bytes, "device") for k, it in constants.items()}
    lifetime.upload([(memory[k], it.data) for k, it in constants.items() if it.data is not None])
    return memory
