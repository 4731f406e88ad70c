"""What decides whether an op's results can be held in f16."""

from __future__ import annotations

from collections.abc import Container

from iree_spv.ir.expr import Expr, walk
from iree_spv.ir.graph import StructuredOp, Tensor

_SELECTIONS = {"arg", "const", "select", "extf", "truncf"}
_SELECTIONS |= {"maximumf", "minimumf", "maxnumf", "minnumf"}
_GROWING = {"powf", "exp", "exp2", "expm1", "sinh", "cosh"}
_ARITHMETIC = {"addf", "subf", "mulf", "negf", "absf", "extf", "truncf"}


def only_selects(op: StructuredOp) -> bool:
    """Whether each result is one of the elements read, so that rounding commutes with the op."""
    return all(e.op in _SELECTIONS if e.dtype.is_float else e.op != "cmpf" for e in walk(op.body))


def outgrows_inputs(op: StructuredOp, grown: Container[Tensor] = ()) -> bool:
    """Whether the result has a power, an exponential or a `grown` tensor as a term or a factor."""

    def source(value: Expr) -> object:
        value = value.args[0] if value.op == "extf" else value
        return op.operands[value.number] if value.op == "arg" else value

    passes_on = _SELECTIONS if only_selects(op) else _ARITHMETIC
    growing: set[Expr] = set()
    for e in walk(op.body):
        is_square = e.op == "mulf" and source(e.args[0]) == source(e.args[1])
        is_given = e.op == "arg" and op.operands[e.number].tensor in grown
        is_passed = e.op in passes_on and not growing.isdisjoint(e.args)
        if is_square or is_given or is_passed or e.op in _GROWING:
            growing.add(e)
    return not growing.isdisjoint(op.body)
