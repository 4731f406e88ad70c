"""Elementwise ops as functions of one value, so that a chain of them can be composed."""

from __future__ import annotations

from iree_spv.ir import expr
from iree_spv.ir.expr import Expr
from iree_spv.ir.graph import Constant, StructuredOp, Tensor
from iree_spv.rewrites.constants import literal
from iree_spv.rewrites.quantized import moves


def as_function(op: StructuredOp) -> tuple[Tensor, Expr] | None:
    """The op as one function, of `arg(0)`, that it applies to each element of one tensor."""
    if moves.moved_values(op) != list(op.body) or expr.index_variables(op.body):
        return None
    values, varying = {}, []
    for k in sorted(op.used_arguments):
        tensor = op.operands[k].tensor
        if (known := literal(tensor)) is None:
            varying.append(op.operands[k])
        values[expr.arg(k, tensor.dtype)] = known or expr.arg(0, tensor.dtype)
    if len(set(varying)) != 1 or not moves.is_in_place(op, varying[0]):
        return None
    if isinstance(varying[0].tensor, Constant):
        return None
    return varying[0].tensor, expr.substitute(op.body, values=values)[0]


def call(function: Expr, argument: Expr) -> Expr:
    return expr.substitute([function], values={expr.arg(0, argument.dtype): argument})[0]
