"""Ops that make constants, read shapes or move elements."""

from __future__ import annotations

import math
from dataclasses import replace

import numpy as np

from iree_spv.errors import RangeError
from iree_spv.frontend.layers import lookup, movement, stepping
from iree_spv.frontend.layers.value import (
    Value,
    broadcast_shapes,
    check_shape,
    check_table,
    constant,
    is_known,
    of_sizes,
    require,
)
from iree_spv.frontend.onnx.node import Call, converts
from iree_spv.index import ceil_div
from iree_spv.ir import build
from iree_spv.ir.graph import Constant
from iree_spv.sizes import integer, is_fixed, maximum, minimum, same

_CONSTANT_FORMS = {"value": None, "value_int": "int64", "value_ints": "int64"}
_CONSTANT_FORMS |= dict.fromkeys(("value_float", "value_floats"), "float32")


@converts("Constant")
def literal(call: Call) -> Value:
    given = [name for name in _CONSTANT_FORMS if name in call.node.attributes]
    require(len(given) == 1, f"it needs exactly one of the attributes {list(_CONSTANT_FORMS)}")
    value = call.get(given[0])
    if not isinstance(value, Value):
        value = constant(np.asarray(value, _CONSTANT_FORMS[given[0]]))
    assert isinstance(value, Value) and isinstance(value.tensor, Constant)
    return value.holding(replace(value.tensor, name=call.node.label))


@converts("ConstantOfShape", static=["input"])
def constant_of_shape(call: Call, _: Value) -> Value:
    element: Value = call.get("value") or constant(np.zeros(1, np.float32))
    assert isinstance(element.tensor, Constant)
    require(element.tensor.size == 1, f"value must hold one number, not {element.tensor.size}")
    return element.filled(element.tensor.data.item(), call.integers("input"))


@converts("Range", static=["start", "limit", "delta"])
def arange(call: Call, like: Value, *_: Value) -> Value:
    call.choice("stash_type", [1], 1)
    bounds = [call.array(name) for name in ("start", "limit", "delta")]
    require(all(bound.size == 1 for bound in bounds), "each input must hold one number")
    start, limit, delta = (bound.item() for bound in bounds)
    if not is_fixed(start, limit, delta):
        if any(bound % 1 != 0 for bound in (start, limit, delta)):
            raise RangeError("it counts to a size by fractions")
        start, limit, delta = map(integer, (start, limit, delta))
        require(delta, "the range has no end")
        shape = [maximum(ceil_div(limit - start, delta), 0)]
        check_shape(shape)
        number = lookup.at(build.point(shape)[0] * delta + start)
        return lookup.generate(shape, lambda: [number.to(like.dtype)])[0]
    require(delta and math.isfinite((limit - start) / delta), "the range has no end")
    count = (
        math.ceil((limit - start) / delta)
        if like.dtype.is_float
        else ceil_div(limit - start, delta)
    )
    check_table(count, "the range")
    return constant((start + np.arange(max(count, 0)) * delta).astype(like.numpy))


@converts("Shape")
def shape_of(call: Call, x: Value) -> Value:
    part = x.shape[call.get("start") : call.get("end")]
    return of_sizes(part, [len(part)])


@converts("Size")
def size_of(call: Call, x: Value) -> Value:
    return of_sizes([x.tensor.size], ())


@converts("Reshape", static=["shape"])
def reshape(call: Call, x: Value, _: Value) -> Value:
    shape = call.integers("shape")
    if not call.get("allowzero"):
        shape = [extent or x.shape[x.axis(axis)] for axis, extent in enumerate(shape)]
    return movement.reshape(x, shape)


@converts("Flatten")
def flatten(call: Call, x: Value) -> Value:
    axis = call.get("axis")
    require(abs(axis) <= x.rank, f"{x} has no axis {axis}")
    return movement.reshape(x, [math.prod(x.shape[:axis]), math.prod(x.shape[axis:])])


@converts("Squeeze", static=["axes"])
def squeeze(call: Call, x: Value, *_: Value | None) -> Value:
    if call.get("axes") is not None:
        return movement.squeeze(x, call.integers("axes"))
    return movement.squeeze(x, [axis for axis, extent in enumerate(x.shape) if not extent - 1])


@converts("Unsqueeze", static=["axes"])
def unsqueeze(call: Call, x: Value, *_: Value) -> Value:
    axes, extents = call.integers("axes"), iter(x.shape)
    result = x.filled(0, [1] * (x.rank + len(axes)))
    added = result.axes(axes)
    return movement.reshape(x, [1 if k in added else next(extents) for k in range(result.rank)])


@converts("Transpose")
def transpose(call: Call, x: Value) -> Value:
    return movement.transpose(x, call.integers("perm", range(x.rank)[::-1]))


@converts("Expand", static=["shape"])
def expand(call: Call, x: Value, _: Value) -> Value:
    shape = call.integers("shape")
    check_shape(shape)
    return movement.broadcast(x, broadcast_shapes(x.shape, shape))


@converts("Tile", static=["repeats"])
def tile(call: Call, x: Value, _: Value) -> Value:
    repeats = call.integers("repeats", count=x.rank)
    shape = [extent * times for extent, times in zip(x.shape, repeats, strict=True)]
    check_shape(shape)
    pairs = zip(build.point(shape), x.shape, strict=True)
    return movement.view(x, shape, [index % (extent or 1) for index, extent in pairs])


@converts("Concat")
def concat(call: Call, *inputs: Value) -> Value:
    return movement.concat(inputs, call.get("axis"))


@converts("Split", static=["split"])
def split(call: Call, x: Value, *_: Value | None) -> list[Value]:
    axis, count = x.axis(call.get("axis")), len(call.node.outputs)
    call.choice("num_outputs", [count], count)
    extent = x.shape[axis]
    most = ceil_div(extent, count)
    sizes = call.integers("split") or [
        minimum(most, maximum(extent - k * most, 0)) for k in range(count)
    ]
    require(len(sizes) == count, f"it has {count} outputs, but the sizes {sizes}")
    return movement.split(x, axis, sizes)


@converts("Slice", static=["starts", "ends", "axes", "steps"])
def take_slice(call: Call, x: Value, *_: Value | None) -> Value:
    starts = call.integers("starts")
    count = len(starts)
    ends, steps = call.integers("ends", count=count), call.integers("steps", [1] * count, count)
    require(all(steps), "a step must not be 0")
    axes = x.axes(call.integers("axes", range(count), count))
    ranges = movement.clamped_ranges(x, axes, starts, ends, steps)
    moves = call.node.static_inputs.get("starts") in call.varying and not is_known(x)
    return (stepping.take if moves else movement.take)(x, ranges)


@converts("Gather")
def gather(call: Call, x: Value, positions: Value) -> Value:
    return movement.gather(x, positions, call.get("axis"))


@converts("Pad", static=["pads", "axes"])
def pad(call: Call, x: Value, *inputs: Value | None) -> Value:
    axes = x.axes(call.integers("axes", range(x.rank)))
    pads = call.integers("pads", count=2 * len(axes))
    low, high = [0] * x.rank, [0] * x.rank
    for axis, before, after in zip(axes, pads, pads[len(axes) :], strict=False):
        low[axis], high[axis] = before, after
    mode = call.choice("mode", ("constant", "reflect", "edge", "wrap"))
    outside = x.filled(call.get("value", 0))
    if mode != "constant":
        return movement.pad_from_inside(x, low, high, mode)
    given = inputs[1] if len(inputs) > 1 else None
    return movement.pad(x, low, high, given if given and given.tensor.size else outside)


@converts("DepthToSpace")
def depth_to_space(call: Call, x: Value) -> Value:
    block, channels_first = _blocks(call, x)
    n, c, h, w = x.shape
    require(same(c % block**2, 0), f"the channels of {x} must be a multiple of {block**2}")
    c //= block**2
    if channels_first:
        blocks = movement.transpose(
            movement.reshape(x, [n, c, block, block, h, w]), [0, 1, 4, 2, 5, 3]
        )
    else:
        blocks = movement.transpose(
            movement.reshape(x, [n, block, block, c, h, w]), [0, 3, 4, 1, 5, 2]
        )
    return movement.reshape(blocks, [n, c, h * block, w * block])


@converts("SpaceToDepth")
def space_to_depth(call: Call, x: Value) -> Value:
    block, channels_first = _blocks(call, x)
    n, c, h, w = x.shape
    fits = same(h % block, 0) and same(w % block, 0)
    require(fits, f"the height and width of {x} must be multiples of {block}")
    blocks = movement.reshape(x, [n, c, h // block, block, w // block, block])
    order = [0, 1, 3, 5, 2, 4] if channels_first else [0, 3, 5, 1, 2, 4]
    shape = [n, c * block**2, h // block, w // block]
    return movement.reshape(movement.transpose(blocks, order), shape)


def _blocks(call: Call, x: Value) -> tuple[int, bool]:
    """The blocks' size, and whether a block's elements lie together in the depth."""
    block = call.get("blocksize")
    require(x.rank == 4 and block > 0, f"it needs 4 axes and a positive blocksize: {x}, {block}")
    return block, call.choice("mode", ("DCR", "CRD"), "DCR") == "CRD"
