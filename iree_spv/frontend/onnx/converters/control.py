"""`If` and sequences. Both are resolved while compiling, so the graph has neither."""

from __future__ import annotations

from dataclasses import replace

import numpy as np

from iree_spv.errors import SourceError
from iree_spv.frontend.layers import counted, movement
from iree_spv.frontend.layers.value import Value, check_table, constant, decided, require
from iree_spv.frontend.onnx import protos
from iree_spv.frontend.onnx.body import Body
from iree_spv.frontend.onnx.node import Call, Datum, TensorSequence, converts


@converts("If")
def branch(call: Call, condition: Value) -> list[Datum]:
    """Where data decides the condition, both branches are computed and one result is kept."""
    require(condition.tensor.size == 1, f"the condition must be one value, not {condition}")
    branches: list[Body] = [call.get("then_branch"), call.get("else_branch")]
    count = len(call.node.outputs)
    require(
        all(len(b.results) == count for b in branches), f"each branch must give {count} results"
    )
    require(not any(own.arguments for own in branches), "a branch can have no inputs")
    scope = (call.values, call.trips, call.varying)
    if (holds := decided(condition)) is not None:
        return branches[not holds.item()].convert(*scope)
    results: list[Datum] = []
    for a, b in zip(*[own.convert(*scope) for own in branches], strict=True):
        if not (isinstance(a, Value) and isinstance(b, Value)):
            raise SourceError(
                "data decides its condition, so only tensors are supported as results"
            )
        results.append(counted.either(movement.reshape(condition, ()), a, b))
    return results


@converts("SequenceEmpty")
def empty(call: Call) -> TensorSequence:
    return TensorSequence((), *protos.element_type(call.get("dtype", 1)))


@converts("SequenceConstruct")
def construct(call: Call, *items: Value) -> TensorSequence:
    return TensorSequence(items, items[0].dtype, items[0].unsigned)


@converts("SplitToSequence", static=["split"])
def split(call: Call, x: Value, given: Value | None = None) -> TensorSequence:
    axis, keeps_axis = x.axis(call.get("axis")), call.get("keepdims")
    extent, sizes = x.shape[axis], call.integers("split", [1])
    # The specification ignores keepdims beside a split. PyTorch writes `unbind` with a scalar
    # split of 1 all the same, and onnxruntime drops the axis.
    keeps_axis = keeps_axis or sizes != [1] or (given is not None and given.rank)
    if given is None or not given.rank:
        require(sizes[0] > 0, f"split must be positive, not {sizes[0]}")
        check_table(extent // sizes[0], "the sequence")
        sizes = [min(sizes[0], extent - start) for start in range(0, extent, sizes[0])]
    parts = movement.split(x, axis, sizes)
    items = parts if keeps_axis else [movement.squeeze(part, [axis]) for part in parts]
    return TensorSequence(tuple(items), x.dtype, x.unsigned)


@converts("ConcatFromSequence")
def concatenate(call: Call, sequence: TensorSequence) -> Value:
    join = movement.stack if call.get("new_axis") else movement.concat
    return join(sequence.items, call.get("axis"))


@converts("SequenceLength")
def length(call: Call, sequence: TensorSequence) -> Value:
    return constant(np.array(len(sequence.items), np.int64))


@converts("SequenceAt", static=["position"])
def item_at(call: Call, sequence: TensorSequence, _: Value) -> Value:
    return sequence.items[_position(call, sequence, len(sequence.items) - 1)]


@converts("SequenceInsert", static=["position"])
def insert(call: Call, sequence: TensorSequence, item: Value, *_: Value | None) -> TensorSequence:
    fits = (item.dtype, item.unsigned) == (sequence.dtype, sequence.unsigned)
    require(fits, f"{item} does not have the sequence's type")
    at = _position(call, sequence, len(sequence.items))
    return replace(sequence, items=(*sequence.items[:at], item, *sequence.items[at:]))


@converts("SequenceErase", static=["position"])
def erase(call: Call, sequence: TensorSequence, *_: Value | None) -> TensorSequence:
    at = _position(call, sequence, len(sequence.items) - 1)
    return replace(sequence, items=sequence.items[:at] + sequence.items[at + 1 :])


def _position(call: Call, sequence: TensorSequence, last: int) -> int:
    """The position counted from the front; by default the last one allowed."""
    (position,), count = call.integers("position", [last], 1), len(sequence.items)
    require(-count <= position <= last, f"a sequence of {count} has no position {position}")
    return position + count * (position < 0)
