"""Operands that do not come from the image: weights, and tables such as interpolation weights."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from iree_spv import reference
from iree_spv.dtypes import Array
from iree_spv.index import Index
from iree_spv.ir import expr
from iree_spv.ir.graph import Constant, Graph, Input, Port, Result, Tensor, producers

_ROUNDING = 1e-6  # Interpolation weights that repeat in theory may differ in their last bit.


@dataclass(frozen=True)
class Repetition:
    """Along an axis, all but the first `before` and the last `after` entries have this period."""

    period: int
    before: int
    after: int


def behind_views(
    tensor: Tensor, indices: Sequence[Index | None]
) -> tuple[Tensor, Sequence[Index | None]]:
    """The same read, on the tensor that broadcasts, reshapes and slices lead back to."""
    while isinstance(tensor, Result) and None not in indices:
        op = tensor.op
        names = [index.name or "" for index in op.outputs[0].indices]
        covers = [(x.name, x.extent) for x in op.loops] == [*zip(names, tensor.shape, strict=True)]
        if not (covers and op.inputs and op.body == (expr.arg(0, tensor.dtype),)):
            break
        values = {name: index or Index() for name, index in zip(names, indices, strict=True)}
        tensor = op.inputs[0].tensor
        indices = [index.substitute(values) for index in op.inputs[0].indices]
    return tensor, indices


def contents(tensor: Tensor) -> Array | None:
    """Its values, unless they depend on an input."""
    if isinstance(tensor, Constant):
        return tensor.data
    used = [tensor, *(operand for op in producers([tensor]) for operand in op.tensors)]
    if any(isinstance(it, Input) for it in used):
        return None
    return reference.evaluate(Graph("", (), (Port("", tensor),)), [])[0]


def repetition(data: Array, axis: int) -> Repetition | None:
    """The shortest period that holds over the middle half of the axis, if there is one."""
    rows = np.moveaxis(data, axis, 0)
    count, middle = len(rows), len(rows) // 2
    if count == 1:
        return Repetition(1, 0, 0)
    for period in range(1, count // 2 + 1):
        if not agree(rows[middle], rows[middle - period]).all():
            continue
        model = rows[middle - (middle - np.arange(count)) % period]
        odd = np.flatnonzero(~agree(rows, model).reshape(count, -1).all(axis=1))
        before = int(odd[odd < middle].max(initial=-1)) + 1
        after = count - int(odd[odd > middle].min(initial=count))
        if max(before, after) <= count // 4:
            return Repetition(period, before, after)
    return None


def agree(left: Array, right: Array) -> Array:
    if left.dtype.kind in "biu":
        return np.asarray(left == right)
    close = np.isclose(left.astype(float), right.astype(float), _ROUNDING, 0, equal_nan=True)
    return np.asarray(close)
