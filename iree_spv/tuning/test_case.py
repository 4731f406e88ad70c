"""One dispatch cut out of its program, with data on which a wrong value shows."""

from __future__ import annotations

import math
from collections.abc import Sequence
from dataclasses import dataclass, replace

import numpy as np

from iree_spv.dtypes import Array, DType
from iree_spv.flow.dispatch import Dispatch, Slot, Storage
from iree_spv.ir.graph import StructuredOp
from iree_spv.reference.comparison import TOLERANCES, compare
from iree_spv.runtime.remote.channel import Fault
from iree_spv.tuning.bench import Bench, Subject

_CONSTANT_SEED = 2**16  # Beyond those of the inputs.
_PERIOD = 65521  # Longer arrays repeat. It is prime, so that no tile or stride is a multiple.
_MOST_STEPPED = 0.02  # The share of integers that a float's rounding may move by one.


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
        stages = tuple(replace(it, op=it.op and _bare(it.op)) for it in dispatch.stages)
        fused = tuple(map(_bare, dispatch.fused))
        dispatch = replace(dispatch, stages=stages, fused=fused, slots=tuple(slots))
        return KernelTest(dispatch, is_positive)

    @property
    def ports(self) -> list[Storage]:
        return [it.storage for it in self.dispatch.slots if it.storage.kind in ("input", "output")]

    def check(self, bench: Bench, subject: Subject, wanted: Subject, where: str = "") -> None:
        """A schedule decides the order of sums, and which products are added in half precision."""
        types = {e.dtype for it in self.dispatch.passes for e in it.running}
        types |= {DType.f16 for it in self.dispatch.passes if it.product and it.product.half_runs}
        slack = max((TOLERANCES[dtype] for dtype in types if dtype.is_float), default=0.0)
        if found := mismatch(bench.ask(subject, "results"), bench.ask(wanted, "results"), slack):
            raise Fault("wrong", where + found)


def _bare(op: StructuredOp) -> StructuredOp:
    """Only its names. Through its operands, a pickle would hold the whole graph."""
    return replace(op, inputs=(), outputs=(), tables=(), body=())


def draw(seed: int, dtype: np.dtype[np.generic], shape: Sequence[int], positive: bool) -> Array:
    """Floats are sixteenths: their sums are exact in any order, in f16 runs too.

    Bytes take all their values, so that their mean is near any zero point that a layer has.
    """
    random, size, kind = np.random.default_rng(seed), math.prod(shape), DType.of(dtype)
    count = min(size, _PERIOD)
    values: Array
    if kind and kind.is_float:
        values = random.integers(1 if positive else -4, 5, count) / 16
    else:
        low, high = {DType.i1: (0, 2), DType.i8: (-128, 128)}.get(kind or DType.i32, (-30, 31))
        values = random.integers(low, high, count)
    return np.resize(values.astype(dtype), shape)


def mismatch(results: Sequence[Array], expected: Sequence[Array], slack: float = 0.0) -> str | None:
    """How the results depart from the expected ones, if they do.

    `slack` is the tolerance of the floats that were summed on the way, if any were.
    """
    for actual, wanted in zip(results, expected, strict=True):
        if actual.tobytes() == wanted.tobytes():
            continue
        tolerance = TOLERANCES.get(DType.of(wanted.dtype) or DType.i1)
        if tolerance:  # `compare` has an absolute floor, under which small results would all pass.
            tolerance = max(tolerance, slack)
            with np.errstate(invalid="ignore"):
                actual, wanted = actual.astype(np.float64), wanted.astype(np.float64)
            scale = min(np.abs(wanted[np.isfinite(wanted)]).max(initial=0), 1) or 1
            actual, wanted = actual / scale, wanted / scale
        elif slack and wanted.dtype.kind in "iu":
            steps = actual - wanted  # It wraps, so it serves whichever sign the bits have.
            is_near = not ((steps != 0) & (steps != 1) & (-steps != 1)).any()
            if is_near and np.count_nonzero(steps) <= math.ceil(_MOST_STEPPED * steps.size):
                continue
        if found := compare(actual, wanted, tolerance):
            return found
    return None
