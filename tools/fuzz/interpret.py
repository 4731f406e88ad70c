"""Run a whole plan in the kernel interpreter, which traps what software drivers hide."""

from __future__ import annotations

import itertools
from collections.abc import Sequence

import numpy as np

from iree_spv import sizes
from iree_spv.compiler import Plan
from iree_spv.dtypes import Array
from iree_spv.flow.dispatch import Slot, Storage
from iree_spv.kernel.interpreter import Trap, interpret_partly
from iree_spv.kernel.ir import Space
from iree_spv.kernel.traversal import resized


def interpret_plan(plan: Plan, inputs: Sequence[Array]) -> list[Array]:
    """The results. Each element of a result or a temporary must be written, by one dispatch."""
    shapes = [storage.shape for storage in plan.flow.inputs]
    size = sizes.at(sizes.read_off(shapes, [np.shape(array) for array in inputs]))
    memory: dict[Storage, Array] = {
        storage: np.ascontiguousarray(array).reshape(-1).view(storage.dtype.numpy)
        for storage, array in zip(plan.flow.inputs, inputs, strict=True)
    }
    written: dict[Storage, Array] = {}

    def window(slot: Slot) -> Array:
        storage = slot.storage
        if storage not in memory and storage.data is not None:
            memory[storage] = storage.data.reshape(-1)
        elif storage not in memory:
            memory[storage] = np.full(size(storage.size), 77, storage.dtype.numpy)  # Poison.
            written[storage] = np.zeros(size(storage.size), bool)
        return memory[storage][size(slot.start) : size(slot.start + slot.size)]

    for step in plan.launches:
        slots, sources = step.dispatch.slots, step.sources
        arrays = [
            window(slots[source])[: size(buffer.size)]  # A family's may end at its last read.
            if isinstance(source, int)
            else source.apply(window(slots[source.slot])).reshape(-1)
            for source, buffer in zip(sources, step.kernel.buffers, strict=True)
            if buffer.space is Space.INPUT
        ]
        made = interpret_partly(resized(step.kernel, size), arrays)
        kept = [it.space is Space.OUTPUT for it in step.kernel.buffers]
        for source, (values, mask) in zip(itertools.compress(sources, kept), made, strict=True):
            assert isinstance(source, int)
            slot = slots[source]
            target = window(slot)
            before = written[slot.storage][size(slot.start) : size(slot.start + slot.size)]
            if (before & mask).any():
                raise Trap(f"{slot.storage.name!r} is written by two dispatches")
            before |= mask
            target[mask] = values[mask]
    outputs = [
        (s, window(Slot.whole(s)).reshape(list(map(size, s.shape)))) for s in plan.flow.outputs
    ]
    for storage, mask in written.items():
        if not mask.all():
            raise Trap(f"{storage.name!r}[{np.argmin(mask)}] is never written")
    return [array.view(s.dtype.unsigned_numpy) if s.unsigned else array for s, array in outputs]
