"""One dispatch cut out of its program, so that it can be checked and timed alone."""

from __future__ import annotations

from dataclasses import dataclass, replace

from iree_spv.dtypes import DType
from iree_spv.flow.dispatch import Dispatch, Slot, Storage
from iree_spv.reference.comparison import TOLERANCES
from iree_spv.tuning.values import Slack, draw

_CONSTANT_SEED = 2**16  # Beyond those of the inputs.


@dataclass(frozen=True)
class KernelTest:
    """`dispatch` has the signature and the code of the original, but buffers of its own."""

    dispatch: Dispatch
    is_positive: bool  # Whether its floats are; roots and logarithms of others check nothing.

    @staticmethod
    def of(dispatch: Dispatch, is_positive: bool = False) -> KernelTest:
        """Floating-point weights are replaced: the real ones may be uniform, or all zero.

        The scales of a quantized layer stay, since others would saturate its results.
        """
        written = {write.slot for write in dispatch.writes}
        is_quantized = any(not it.dtype.is_float for it in dispatch.running if dispatch.product)
        slots = []
        for number, slot in enumerate(dispatch.slots):
            old = slot.storage
            new = Storage(old.name, "output", old.dtype, (slot.size,), head=old.head)
            if old.is_local:
                new = old
            elif old.data is not None and (is_quantized or old.head or not old.dtype.is_float):
                data = old.data.reshape(-1)[slot.start : slot.start + slot.size]
                new = replace(new, kind="constant", data=data)
            elif old.data is not None:
                data = draw(_CONSTANT_SEED + number, old.dtype.numpy, new.shape, is_positive)
                new = replace(new, kind="constant", data=data)
            elif number not in written:
                new = replace(new, kind="input")
            slots.append(Slot.whole(new))
        return KernelTest(replace(dispatch, slots=tuple(slots)), is_positive)

    @property
    def ports(self) -> list[Storage]:
        return [it.storage for it in self.dispatch.slots if it.storage.kind in ("input", "output")]

    @property
    def slack(self) -> Slack:
        """A schedule decides the order of sums, and which products are added in half precision."""
        has_runs = any(it.product and it.product.half_runs for it in self.dispatch.passes)
        types = {e.dtype for it in self.dispatch.passes for e in it.running} | (
            {DType.f16} if has_runs else set()
        )
        tolerances = [TOLERANCES[dtype] for dtype in types if dtype.is_float]
        return Slack(max(tolerances, default=0.0), bool(tolerances))
