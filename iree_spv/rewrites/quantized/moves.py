"""Ops that only choose among their elements, and so can as well work on another encoding of them.

These are views, pads and concatenations, and maximum pools if the encoding keeps the order.
"""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import replace

from iree_spv.ir import expr
from iree_spv.ir.expr import Expr
from iree_spv.ir.graph import Access, Empty, StructuredOp, Tensor
from iree_spv.ir.product import reads_data
from iree_spv.rewrites.common import arguments, is_elementwise


def moved_values(op: StructuredOp) -> list[Expr] | None:
    """What an elementwise op's body chooses from by position: the body itself, if not a select."""
    if len(op.outputs) != 1 or op.tables or not is_elementwise(op):
        return None
    stack, found = [op.body[0]], []
    while stack:
        value = stack.pop()
        if value.op == "select" and not reads_data(value.args[0]):
            stack += value.args[:0:-1]
        else:
            found.append(value)
    return list(dict.fromkeys(found))


def moved_arguments(op: StructuredOp) -> list[Expr] | None:
    """The `arg`s and literals of an op that only moves data."""
    values = moved_values(op)
    return values if values and all(e.op in ("arg", "const") for e in values) else None


def moving(op: StructuredOp, new: Mapping[Expr, Access | Expr]) -> Tensor:
    """The op with each of its `moved_values` replaced by an access or a literal of one type."""
    order = sorted(new, key=lambda e: e.number if e.op == "arg" else len(op.operands))
    inputs: list[Access] = []
    values: dict[Expr, Expr] = {}
    for old in order:
        if isinstance(given := new[old], Access):
            values[old] = expr.arg(len(inputs), given.tensor.dtype)
            inputs.append(given)
        else:
            values[old] = given
    (body,) = expr.substitute(op.body, values=values)
    output = Access(Empty(op.result.shape, body.dtype), op.outputs[0].indices)
    if body.op == "arg" and is_in_place(op, inputs[body.number]):
        return inputs[body.number].tensor
    return replace(op, inputs=tuple(inputs), outputs=(output,), body=(body,)).result


def is_in_place(op: StructuredOp, access: Access) -> bool:
    """Whether an elementwise op reads the element at the very place that it writes."""
    return (access.indices, access.tensor.shape) == (op.outputs[0].indices, op.result.shape)


def pools_by(op: StructuredOp) -> str | None:
    """The operation by which a pool folds its first input into its result."""
    if len(op.outputs) != 1 or not op.inputs or is_elementwise(op):
        return None
    every = arguments(op)
    return op.body[0].op if set(op.body[0].args) == {every[0], every[-1]} else None


def pooling(op: StructuredOp, combiner: str, image: Tensor, start: Tensor) -> Tensor:
    """The pool by another combiner, on an image and an initial value of another type."""
    inputs = (Access(image, op.inputs[0].indices), *op.inputs[1:])
    body = expr.apply(combiner, expr.arg(len(inputs), image.dtype), expr.arg(0, image.dtype))
    outputs = (Access(start, op.outputs[0].indices),)
    return replace(op, inputs=inputs, outputs=outputs, body=(body,)).result
