"""A callable program: checks its inputs, and keeps a bundle and its device state per shape."""

from __future__ import annotations

import os
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any, Self, TypeAlias

from iree_spv.api import arguments
from iree_spv.bundle import storage
from iree_spv.bundle.model import Bundle, DispatchCommand
from iree_spv.dtypes import Array
from iree_spv.errors import InputError
from iree_spv.ir.model import Parameter, Shape
from iree_spv.locks import ProcessLock

if TYPE_CHECKING:  # Compiling for a target never loads the runtime.
    from iree_spv import runtime

MAX_SPECIALIZATIONS = 8  # Each holds its own weights and buffers on the device.

DeviceChoice: TypeAlias = "runtime.Device | str | int | os.PathLike[str] | None"
Build: TypeAlias = Callable[[Sequence[Shape], Mapping[int, Array]], Bundle]


@dataclass
class _Specialization:
    bundle: Bundle
    executable: runtime.Executable | None = None

    def release(self) -> None:
        if self.executable is not None:
            self.executable.close()


class Program:
    """A compiled function. `compile` and `load` make one; threads may share it."""

    def __init__(
        self,
        name: str,
        parameters: Sequence[Parameter],
        build: Build,
        device: DeviceChoice,
        signless: bool = True,
        progress: Callable[[int, int], None] | None = None,
    ) -> None:
        self.name = name
        self._parameters = tuple(parameters)
        self._build = build
        self._device = device
        self._signless = signless
        self._progress = progress
        self._lock = ProcessLock()
        self._closed = False
        self._cache: dict[object, _Specialization] = {}  # The latest used comes last.
        if not any(p.decides_shapes or None in p.shape for p in parameters):
            self._specialize(arguments.fixed_shapes(parameters), {})

    def __call__(self, *inputs: Any, on_device: bool = False) -> Any:
        """Run on arrays. One result comes as an array, any other number as a tuple.

        With `on_device` the results are `DeviceArray`s, which any call takes as inputs.
        """
        with self._lock:
            executable, arrays = self._prepare(inputs)
            results = executable.run(arrays, on_device=on_device)
        return results[0] if len(results) == 1 else tuple(results)

    def profile(self, *inputs: Any) -> list[float]:
        """Run once, and return the seconds that each of `dispatches` took on the device."""
        with self._lock:
            executable, arrays = self._prepare(inputs)
            return list(executable.profile(arrays))

    @property
    def device(self) -> runtime.Device:
        """The device that runs it, opened on first use."""
        from iree_spv import runtime

        if not isinstance(self._device, runtime.Device):
            self._device = runtime.open_device(self._device)
        return self._device

    @property
    def dispatches(self) -> tuple[DispatchCommand, ...]:
        """The kernel launches in order; with dynamic shapes, those of the latest call."""
        return self._bundle.dispatches

    def save(self, directory: str | os.PathLike[str], *, c_header: bool = False) -> None:
        """Write a bundle; with dynamic shapes, for those of the latest call.

        `c_header` adds bundle.h, which describes it to a C program.
        """
        if any(parameter.decides_shapes for parameter in self._parameters):
            arguments.fixed_shapes(self._parameters)  # A bundle would ignore such an input.
        bundle, extra_files = self._bundle, {}
        if c_header:
            from iree_spv.bundle.c_header import c_header as header_of

            extra_files["bundle.h"] = header_of(bundle)
        storage.save(bundle, directory, extra_files=extra_files)

    def close(self) -> None:
        """Release the device memory and pipelines now. The program cannot be used afterwards."""
        with self._lock:
            self._closed = True
            while self._cache:
                self._cache.popitem()[1].release()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exception: object) -> None:
        self.close()

    def __repr__(self) -> str:
        return (
            f"<Program {self.name!r}({', '.join(map(arguments.declared_type, self._parameters))})>"
        )

    @property
    def _bundle(self) -> Bundle:
        with self._lock:
            self._check_open()
            if not self._cache:
                self._specialize(arguments.fixed_shapes(self._parameters), {})
            return next(reversed(self._cache.values())).bundle

    def _check_open(self) -> None:
        if self._closed:
            raise InputError(f"the program {self.name!r} is closed: compile or load it again")

    def _prepare(self, inputs: Sequence[Any]) -> tuple[runtime.Executable, list[Any]]:
        from iree_spv import runtime

        self._check_open()
        arguments.check_count(self.name, self._parameters, len(inputs))
        arrays, contents = list(inputs), {}
        for position, (parameter, value) in enumerate(zip(self._parameters, inputs, strict=True)):
            if isinstance(value, runtime.DeviceArray):
                arguments.check_shape(position, parameter, value.shape)
                arguments.check_type(position, parameter, value.dtype, signless=False)
            else:
                arrays[position] = arguments.to_array(position, parameter, value, self._signless)
            if parameter.decides_shapes:
                # A copy, as the bundle may keep it and the caller may change it.
                contents[position] = arguments.to_array(
                    position, parameter, value, self._signless
                ).copy()
        entry = self._specialize([array.shape for array in arrays], contents)
        if entry.executable is None:
            entry.executable = runtime.Executable(self.device, entry.bundle, self._progress)
        return entry.executable, arrays

    def _specialize(
        self, shapes: Sequence[Shape], contents: Mapping[int, Array]
    ) -> _Specialization:
        key = (*shapes, *(array.tobytes() for array in contents.values()))
        entry = self._cache.pop(key, None) or _Specialization(self._build(shapes, contents))
        self._cache[key] = entry
        if len(self._cache) > MAX_SPECIALIZATIONS:
            self._cache.pop(next(iter(self._cache))).release()
        return entry
