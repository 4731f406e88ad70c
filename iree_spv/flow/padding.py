"""Extend channel loops over the padding of layouts, so that the lowering sees whole vectors.

A producer's loop runs to the padded extent and stores zeros there. A consumer's reduction runs to
it too, and multiplies those zeros by zeros that are appended to its constant weights.
"""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import replace

import numpy as np

from iree_spv.flow.dispatch import Dispatch
from iree_spv.flow.group import extended
from iree_spv.flow.layout import Places
from iree_spv.flow.stage import Operand, Stage, Write, coordinate
from iree_spv.index import Index
from iree_spv.ir import expr
from iree_spv.ir.expr import Expr
from iree_spv.ir.graph import Constant, Loop, Tensor


def pad_channels(group: Dispatch, places: Places) -> Dispatch:
    extents = dict(pair for stage in group.stages for pair in _padded_reduction(stage, places))
    for write in group.writes:
        padding = places[write.destination].padding
        if padding and (name := write.indices[padding[0]].name):
            extents[name] = max(padding[1], extents.get(name, 0))
    if not extents:
        return group
    longer = extended(group.map_stages(lambda it: _with_padded_constants(it, extents)), extents)
    pairs = zip(longer.stages, group.stages, strict=True)
    return replace(group, stages=tuple(_zero_filled(new, old, places) for new, old in pairs))


def _zero_filled(longer: Stage, stage: Stage, places: Places) -> Stage:
    """`longer` is `stage` over the longer loops, where its writes would skip the padding."""
    real = {loop.name: loop.extent for loop in stage.parallel_loops}
    points = {loop.name: loop.index for loop in longer.loops}

    def filled(new: Write, old: Write) -> Write:
        if not (padding := places[old.destination].padding):
            return new
        axis, extent = padding
        name = old.indices[axis].name
        inside = [expr.within(points[x], extent if x == name else n) for x, n in real.items()]
        guard = expr.all_of([*expr.substitute([old.guard], points), *inside])
        is_real = expr.within(new.indices[axis], real[name or ""])
        value = expr.select(is_real, new.value, expr.const(0, new.value.dtype))
        return replace(new, value=value, guard=guard)

    return replace(longer, writes=tuple(map(filled, longer.writes, stage.writes)))


def _padded_reduction(stage: Stage, places: Places) -> list[tuple[str, int]]:
    """The loop over padded channels, if the stage multiplies these by constants, and its extent."""
    if not (product := stage.product) or len(stage.operands) != 2:
        return []
    update = stage.accumulators[0].update
    for data, weights in (product.sides, product.sides[::-1]):
        if not (data.operand and weights.plain) or data.operand is weights.operand:
            continue
        source, constant = stage.operands[data.operand.attr], stage.operands[weights.plain.attr]
        read = _guarded_read(source.element)
        padding = places[read.attr].padding if read and read.attr in places else None
        if not (read and padding and (channel := expr.index_of(read.args[padding[0]]))):
            continue
        name = channel.name or ""
        others = [index for index in expr.indices_in([source.element, update]) if index != channel]
        is_alone = not any(name in index.variables for index in others)
        is_whole = Loop(name, read.attr.shape[padding[0]], is_reduction=True) in stage.loops
        if is_alone and is_whole and _constant_axis(constant, channel) is not None:
            return [(name, padding[1])]
    return []


def _guarded_read(value: Expr) -> Expr | None:
    """The one read that a value is, but for casts and spatial padding with a finite number."""
    while value.op != "element_of":
        if value.op in ("extf", "truncf"):
            value = value.args[0]
        elif value.op == "select" and value.args[2].op == "const":
            if not np.isfinite(value.args[2].value):
                return None
            value = value.args[1]
        else:
            return None
    return value


def _constant_axis(operand: Operand, loop: Index) -> int | None:
    """The one axis that a loop runs along, and covers, if the operand is a plain constant."""
    value = operand.value
    if value.op != "element_of" or not isinstance(value.attr, Constant):
        return None
    axes = [k for k, index in enumerate(operand.indices) if index.variables & loop.variables]
    if len(axes) != 1 or operand.indices[axes[0]] != loop:
        return None
    own = expr.position(coordinate(axes[0], loop.high + 1))
    found = [k for k, i in enumerate(value.args) if expr.index_variables([i]) & own.index.variables]
    is_plain = len(found) == 1 and value.args[found[0]] is own
    return found[0] if is_plain and value.attr.shape[found[0]] == loop.high + 1 else None


def _with_padded_constants(stage: Stage, extents: Mapping[str, int]) -> Stage:
    """Append zeros to the constant operands along the loops that are to be extended."""
    operands = list(stage.operands)
    for loop in (loop for loop in stage.loops if loop.name in extents):
        for number, operand in enumerate(operands):
            if (axis := _constant_axis(operand, loop.index)) is not None:
                value = operand.value
                longer = _padded(value.attr, axis, extents[loop.name])
                element = expr.node(value.op, value.dtype, value.args, longer)
                operands[number] = replace(operand, value=element)
    return replace(stage, operands=tuple(operands))


def _padded(constant: Constant, axis: int, extent: int) -> Tensor:
    widths = [(0, (extent - n) * (k == axis)) for k, n in enumerate(constant.shape)]
    data = np.pad(constant.data, widths)
    return replace(constant, shape=data.shape, data=data)
