"""Comparisons. One that an exporter widened to double is done in its operands' own type."""

from __future__ import annotations

import operator
from dataclasses import replace

import numpy as np

from iree_spv.dtypes import DType
from iree_spv.frontend.layers.scalar import Scalar
from iree_spv.frontend.layers.value import Value, apply, cast, constant, known, widened
from iree_spv.frontend.onnx.node import Call, converts
from iree_spv.ir import expr
from iree_spv.ir.graph import Access, Empty, Result

_RELATIONS = {"Equal": "eq", "Less": "lt", "LessOrEqual": "le", "Greater": "gt"}
_RELATIONS |= {"GreaterOrEqual": "ge"}
_MIRRORED = {"eq": "eq", "lt": "gt", "le": "ge", "gt": "lt", "ge": "le"}
_MAX_MOVES = 8  # Reshapes and the like between a cast and its comparison.


@converts(*_RELATIONS)
def comparison(call: Call, left: Value, right: Value) -> Value:
    relation = _RELATIONS[call.op]
    if left.dtype is DType.f64:
        a, b = _before_widening(left), _before_widening(right)
        if a and (result := _against_numbers(a, relation, right)):
            return result
        if b and (result := _against_numbers(b, _MIRRORED[relation], left)):
            return result
        if a and b and max(a.dtype.bits, b.dtype.bits) <= 32:
            return apply(lambda x, y: _exactly(x, relation, y), a, b)
    return apply(lambda x, y: x.compare(relation, y), left, right)


def _exactly(x: Scalar, relation: str, y: Scalar) -> Scalar:
    """Compare two numbers, each an f32 or an integer of up to 32 bits."""
    if x.dtype.is_float and y.dtype.is_float:
        return x.compare(relation, y)
    if y.dtype.is_float:
        return _exactly(y, _MIRRORED[relation], x)
    as_integers = x.to(DType.i64).compare(relation, y.to(DType.i64))
    if not x.dtype.is_float:
        return as_integers
    return as_integers.where(x.compare("eq", y.to(x.dtype)), x.compare(relation, y.to(x.dtype)))


def _before_widening(x: Value, moves: int = _MAX_MOVES) -> Value | None:
    """The f32 or integer value of which this double is a copy."""
    if not isinstance(x.tensor, Result) or len(x.tensor.op.tensors) != 2:
        return None
    op = x.tensor.op
    if not op.inputs or len(op.outputs) != 1:
        return None
    (body,), source = op.body, op.inputs[0]
    if body.op == "arg" and moves and (narrow := _before_widening(Value(source.tensor), moves - 1)):
        output = Access(Empty(x.shape, narrow.dtype), op.outputs[0].indices)
        inputs = (Access(narrow.tensor, source.indices),)
        moved = replace(op, inputs=inputs, outputs=(output,), body=(expr.arg(0, narrow.dtype),))
        return narrow.holding(moved.result)
    narrow = Value(source.tensor, body.op == "uitofp" and source.tensor.dtype is not DType.i1)
    element = Scalar(expr.arg(0, narrow.dtype), narrow.unsigned)
    if narrow.dtype is DType.f64 or body is not element.widened().to(DType.f64).expr:
        return None
    return cast(narrow, DType.i8) if narrow.dtype is DType.i1 else widened(narrow)


def _against_numbers(x: Value, relation: str, numbers: Value) -> Value | None:
    """With `r` the nearest that `x` can hold to `c`, `x < c` is `r < c if x == r else x < r`."""
    exact = known(numbers)
    if exact is None or not (x.dtype.is_float or (np.abs(exact) < 2**53).all()):
        return None
    with np.errstate(over="ignore"):
        if x.dtype.is_float:
            nearest = exact.astype(x.numpy)
        else:
            limits = np.iinfo(x.numpy)
            nearest = np.rint(exact).clip(limits.min, limits.max).astype(x.numpy)
    at_tie = getattr(operator, relation)(nearest.astype(np.float64), exact)

    def holds(element: Scalar, near: Scalar, tie: Scalar) -> Scalar:
        return tie.where(element.compare("eq", near), element.compare(relation, near))

    return apply(holds, x, constant(np.asarray(nearest)), constant(np.asarray(at_tie)))
