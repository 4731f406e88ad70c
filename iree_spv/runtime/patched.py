"""Runs a bundle that was compiled for one patch on whole images."""

from __future__ import annotations

import functools
import math
from collections.abc import Callable, Iterator, Sequence
from dataclasses import replace
from typing import Any

import numpy as np

from iree_spv.bundle import patches
from iree_spv.bundle.model import Binding, Bundle, Copies, Shader
from iree_spv.bundle.patches import Overlay
from iree_spv.errors import InputError
from iree_spv.runtime import vk
from iree_spv.runtime.array import DeviceArray
from iree_spv.runtime.commands import Recording
from iree_spv.runtime.device import Device
from iree_spv.runtime.executable import Argument, Executable, Shapes
from iree_spv.runtime.instance import Port
from iree_spv.runtime.lifetime import Lifetime
from iree_spv.runtime.memory import DeviceBuffer
from iree_spv.runtime.pipelines import Pipeline, bind, create_pipelines


class PatchedExecutable(Executable):
    """Arrays of the host pass through the device a patch at a time, so no size is too large.

    Those on the device are cut and pasted by the bundle's copies.
    """

    def __init__(
        self, with_copies: Callable[[Bundle], Bundle], device: Device, bundle: Bundle, *options: Any
    ) -> None:
        """`with_copies` is asked once they are needed, as a bundle of format 2 has none."""
        assert bundle.patching
        super().__init__(device, bundle, *options)
        self._patching = bundle.patching
        self._cuts = {port.buffer: port for port in bundle.patching.ports}
        self._with_copies = functools.cache(functools.partial(with_copies, self.bundle))
        with self._lifetime:
            self._position = self._lifetime.buffer(patches.POSITION_BYTES, "shared")

    def profile(self, arrays: Sequence[Argument]) -> list[float]:
        """The seconds of each dispatch, summed over the patches."""
        with self._lifetime:
            arrays = self._checked(arrays)
            commands = self._latest.in_turn
            runs = [commands.seconds() for _ in self._each_patch(commands, arrays)]
        return [sum(times) for times in zip(*runs, strict=True)]

    def _size(self, arrays: Sequence[Argument]) -> tuple[int, ...]:
        return patches.image_size(
            self._patching, [it.shape for it in arrays], bool(self.bundle.ranges)
        )

    def _shape(self, port: Port, arrays: Sequence[Argument]) -> tuple[int, ...]:
        cut = self._cuts[port.number]
        return patches.whole_shape(self.sized, self._patching, cut, self._size(arrays))

    def _shapes_of_a_run(self, arrays: Sequence[Argument]) -> Shapes:
        return patches.shapes_of_a_run(self.bundle, [it.shape for it in arrays])

    def _run(self, arrays: Sequence[Argument], on_device: bool) -> list[Any]:
        arrays = self._checked(arrays)
        resident = self._resident_results(arrays) if on_device else []
        outputs = [] if on_device else self._latest.outputs
        wholes = [np.empty(self._shape(it, arrays), it.buffer.numpy_dtype) for it in outputs]
        for overlays in self._each_patch(self._latest.commands, arrays, resident):
            parts = [] if on_device else self._read_results()
            for port, whole, part in zip(outputs, wholes, parts, strict=True):
                whole[overlays[port.number].whole] = part[overlays[port.number].patch]
        return resident or wholes

    def _each_patch(
        self, commands: Recording, arrays: Sequence[Argument], results: Sequence[DeviceArray] = ()
    ) -> Iterator[dict[int, Overlay]]:
        """Runs the patches, and stops after each."""
        for it in (*arrays, *results):
            if isinstance(it, DeviceArray) and math.prod(it.shape) > patches.MOST_ELEMENTS:
                raise InputError(
                    f"a tensor of {patches.spell(it.shape)} has more than the "
                    f"{patches.MOST_ELEMENTS:,} elements that patches reach on the device: "
                    "keep it on the host"
                )
        size = self._size(arrays)
        each = patches.overlays(self.sized, self._patching, size)
        for numbers, overlays in zip(patches.numbers(self._patching, size), each, strict=True):
            self._position.write(np.array([numbers, size], np.uint32).T)
            inputs = [
                it if isinstance(it, DeviceArray) or k not in overlays else it[overlays[k].whole]
                for k, it in enumerate(arrays)
            ]
            self._execute(commands, inputs, results)
            yield overlays

    def _copies(self) -> Copies:
        copies = self.sized.copies or self._with_copies().copies
        assert copies
        return copies

    @functools.cached_property
    def _copy_pipelines(self) -> dict[Shader, Pipeline]:
        copies = self._copies().dispatches
        whole = [replace(it, bindings=it.bindings * patches.COPY_BINDINGS) for it in copies]
        flags = {it.shader: vk.PIPELINE_CREATE_DISPATCH_BASE_BIT for it in copies}
        return create_pipelines(self._lifetime, whole, flags)

    def _record_transfer(
        self, port: Port, other: DeviceBuffer, lifetime: Lifetime, commands: Recording
    ) -> None:
        if other is port.host or port.number not in self._cuts:
            super()._record_transfer(port, other, lifetime, commands)
            return
        copies, buffers = self._copies(), [*self._latest.memory, other, self._position]
        own = [it for it in copies.dispatches if it.bindings[0].buffer == port.number]
        position = Binding(len(buffers) - 1, 0, self._position.size, False)
        for number, start in enumerate(range(0, other.size, copies.section_bytes)):
            size = min(copies.section_bytes, other.size - start)
            section = Binding(len(buffers) - 2, start, size, port.buffer.kind == "output")
            bound = [replace(it, bindings=(*it.bindings, section, position)) for it in own]
            for it in bind(lifetime, bound, buffers, self._copy_pipelines):
                commands.barrier()
                replace(it, slabs=[replace(it.slabs[0], base=(0, number, 0))]).record(commands)
