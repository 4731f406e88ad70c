"""One dispatch cut out of its program, with seeded data on which a wrong value shows."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass, replace

import numpy as np

from iree_spv.bundle.model import Bundle
from iree_spv.dtypes import Array, DType
from iree_spv.flow.dispatch import Dispatch, Slot, Storage
from iree_spv.link import link
from iree_spv.planner import Launch
from iree_spv.reference.comparison import TOLERANCES, compare
from iree_spv.target import Target


@dataclass(frozen=True)
class Specimen:
    """`dispatch` has the signature of the original, but buffers of its own."""

    dispatch: Dispatch
    inputs: list[Array]

    @staticmethod
    def of(dispatch: Dispatch, positive: bool = False) -> Specimen:
        """Floating-point weights are replaced too: the real ones may be uniform, or all zero."""
        random = np.random.default_rng(0)
        written = {write.slot for write in dispatch.writes}
        slots, inputs = [], []
        for number, slot in enumerate(dispatch.slots):
            old = slot.storage
            new = Storage(old.name, "output", old.dtype, (slot.size,))
            if old.data is not None and not old.dtype.is_float:
                data = old.data.reshape(-1)[slot.start : slot.start + slot.size]
                new = replace(new, kind="constant", data=data)
            elif old.data is not None:
                new = replace(new, kind="constant", data=_draw(random, slot, positive))
            elif number not in written:
                new = replace(new, kind="input")
                inputs.append(_draw(random, slot, positive))
            slots.append(Slot.whole(new))
        return Specimen(replace(dispatch, slots=tuple(slots)), inputs)

    def bundle(self, name: str, steps: Sequence[Launch], target: Target) -> Bundle:
        ports = [slot.storage for slot in self.dispatch.slots if slot.storage.kind != "constant"]
        return link(name, ports, steps, target)


def mismatch(results: Sequence[Array], expected: Sequence[Array]) -> str | None:
    """How the results depart from the expected ones, if they do."""
    for actual, wanted in zip(results, expected, strict=True):
        tolerance = TOLERANCES.get(DType.of(wanted.dtype) or DType.i1)
        if tolerance:  # `compare` has an absolute floor, under which small results would all pass.
            with np.errstate(invalid="ignore"):
                actual, wanted = actual.astype(np.float64), wanted.astype(np.float64)
            scale = min(np.abs(wanted[np.isfinite(wanted)]).max(initial=0), 1) or 1
            actual, wanted = actual / scale, wanted / scale
        if found := compare(actual, wanted, tolerance):
            return found
    return None


def _draw(random: np.random.Generator, slot: Slot, positive: bool) -> Array:
    """Floats are sixteenths: their sums are exact in any order, and too small to saturate."""
    dtype = slot.storage.dtype
    if dtype.is_float:
        return (random.integers(1 if positive else -4, 5, slot.size) / 16).astype(dtype.numpy)
    low, high = (0, 2) if dtype is DType.i1 else (-30, 31)
    return random.integers(low, high, slot.size).astype(dtype.numpy)
