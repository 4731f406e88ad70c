"""Run a whole plan in the kernel interpreter, which traps what software drivers hide."""

from __future__ import annotations

from collections.abc import Sequence

import numpy as np

from iree_spv.compiler import Plan
from iree_spv.dtypes import Array
from iree_spv.flow.dispatch import Slot, Storage
from iree_spv.kernel.interpreter import interpret
from iree_spv.kernel.ir import Space


def interpret_plan(plan: Plan, inputs: Sequence[Array]) -> list[Array]:
    """The results of a plan in which each dispatch writes all of each buffer that it binds."""
    memory: dict[Storage, Array] = {
        storage: np.ascontiguousarray(array).reshape(-1).view(storage.dtype.numpy)
        for storage, array in zip(plan.flow.inputs, inputs, strict=True)
    }

    def window(slot: Slot) -> Array:
        storage = slot.storage
        if storage not in memory:
            known = (
                np.zeros(storage.size, storage.dtype.numpy)
                if storage.data is None
                else storage.data
            )
            memory[storage] = known.reshape(-1)
        return memory[storage][slot.start : slot.start + slot.size]

    for step in plan.steps:
        slots = step.dispatch.slots
        arrays = [
            window(slots[source])
            if isinstance(source, int)
            else source.apply(window(slots[source.slot]))
            for source in step.lowered.sources
        ]
        reads = sum(buffer.space is Space.INPUT for buffer in step.kernel.buffers)
        written = interpret(step.kernel, [array.reshape(-1) for array in arrays[:reads]])
        for array, values in zip(arrays[reads:], written, strict=True):
            array[:] = values
    outputs = [(s, window(Slot.whole(s)).reshape(s.shape)) for s in plan.flow.outputs]
    return [array.view(s.dtype.unsigned_numpy) if s.unsigned else array for s, array in outputs]
