"""Extend channel loops over the padding of layouts, so that the lowering sees whole vectors.

A producer's loop runs to the padded extent and stores zeros there. A consumer's reduction runs to
it too, and multiplies those zeros by zeros that are appended to its constant weights.
"""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from dataclasses import replace

import numpy as np

from iree_spv.flow.dispatch import Operand, Sweep, accumulator, coordinate
from iree_spv.flow.group import Group, Output
from iree_spv.flow.layout import Places
from iree_spv.index import Index
from iree_spv.ir import expr
from iree_spv.ir.expr import Expr
from iree_spv.ir.graph import Constant, Loop, Tensor
from iree_spv.ir.product import match_product
from iree_spv.ir.reduction import match_reduction


def pad_channels(group: Group, places: Places) -> Group:
    extents = dict(pair for it in group.with_sweeps for pair in _padded_reduction(it, places))
    paddings = [places[output.destination].padding for output in group.outputs]
    for output, padding in zip(group.outputs, paddings, strict=True):
        if padding and (name := output.indices[padding[0]].name):
            extents[name] = max(padding[1], extents.get(name, 0))
    if not extents:
        return group
    loops = [loop for it in group.with_sweeps for loop in it.loops if loop.name in extents]
    earlier = [replace(it, operands=_padded_constants(it, loops, extents)) for it in group.earlier]
    operands = _padded_constants(group, loops, extents)
    longer = replace(group, operands=operands, earlier=tuple(earlier)).extended(extents)
    outputs = [
        _zero_filled(new, old, padding, group.extents, longer) if padding else new
        for new, old, padding in zip(longer.outputs, group.outputs, paddings, strict=True)
    ]
    return replace(longer, outputs=tuple(outputs))


def _zero_filled(
    new: Output, old: Output, padding: tuple[int, int], real: Mapping[str, int], longer: Group
) -> Output:
    """`new` is `old` over the longer loops, where it would skip the padding."""
    axis, extent = padding
    name = old.indices[axis].name
    points = {loop.name: loop.index for loop in longer.loops}
    inside = [expr.within(points[x], extent if x == name else real[x]) for x in _parallel(longer)]
    guard = expr.all_of([*expr.substitute([old.guard], points), *inside])
    is_real = expr.within(new.indices[axis], real[name or ""])
    value = expr.select(is_real, new.value, expr.const(0, new.value.dtype))
    return replace(new, value=value, guard=guard)


def _parallel(group: Group) -> list[str]:
    return [loop.name for loop in group.loops if not loop.is_reduction]


def _padded_reduction(group: Group | Sweep, places: Places) -> list[tuple[str, int]]:
    """The loop over padded channels, if the group multiplies these by constants, and its extent."""
    if len(group.accumulators) != 1:
        return []
    update = group.accumulators[0].update
    running = accumulator(0, update.dtype)
    form = match_reduction(update, running, (running,))
    product = match_product(form) if form else None
    if not (product and product.guard is expr.TRUE and len(group.operands) == 2):
        return []
    for data, weights in (product.sides, product.sides[::-1]):
        if not (data.operand and weights.plain) or data.operand is weights.operand:
            continue
        source, constant = group.operands[data.operand.attr], group.operands[weights.plain.attr]
        read = _guarded_read(source.element)
        padding = places[read.attr].padding if read and read.attr in places else None
        if not (read and padding and (channel := expr.index_of(read.args[padding[0]]))):
            continue
        name = channel.name or ""
        others = [index for index in expr.indices_in([source.element, update]) if index != channel]
        is_alone = not any(name in index.variables for index in others)
        is_whole = Loop(name, read.attr.shape[padding[0]], is_reduction=True) in group.loops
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


def _padded_constants(
    group: Group | Sweep, loops: Sequence[Loop], extents: Mapping[str, int]
) -> tuple[Operand, ...]:
    """Append zeros to the constant operands along the loops that are to be extended."""
    operands = list(group.operands)
    for loop in loops:
        for number, operand in enumerate(operands):
            if (axis := _constant_axis(operand, loop.index)) is not None:
                value = operand.value
                longer = _padded(value.attr, axis, extents[loop.name])
                element = expr.node(value.op, value.dtype, value.args, longer)
                operands[number] = replace(operand, value=element)
    return tuple(operands)


def _padded(constant: Constant, axis: int, extent: int) -> Tensor:
    widths = [(0, (extent - n) * (k == axis)) for k, n in enumerate(constant.shape)]
    data = np.pad(constant.data, widths)
    return replace(constant, shape=data.shape, data=data)
