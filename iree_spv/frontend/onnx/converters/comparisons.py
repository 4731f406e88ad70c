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
_MAX_MOVES = 8  # Reshapes, absolute values and the like between a cast and its comparison.


@converts(*_RELATIONS)
def comparison(call: Call, left: Value, right: Value) -> Value:
    relation = _RELATIONS[call.op]
    if left.dtype is DType.f64:
        a, b = _before_widening(left), _before_widening(right)
        if a and (result := _against_numbers(a, relation, right)):
            return result
        if b and (result := _against_numbers(b, _MIRRORED[relation], left)):
            return result
        if a and b:
            return apply(lambda x, y: _exactly(x, relation, y), a, b)
    return apply(lambda x, y: x.compare(relation, y), left, right)


def _exactly(x: Scalar, relation: str, y: Scalar) -> Scalar:
    """Compare two numbers, each an f32 or an integer, as their doubles would."""
    if x.dtype.is_float and y.dtype.is_float:
        return x.compare(relation, y)
    holds = _rank(x).compare(relation, _rank(y))
    for number in (x, y):
        if number.dtype.is_float:
            holds = holds.call("andi", number.compare("eq", number))
    return holds


def _rank(x: Scalar) -> Scalar:
    """An i64 that orders as the double does: the bits of its magnitude, with its sign."""
    if x.dtype.is_float:  # A subnormal comes out too large, but still below 1.
        given = Scalar(expr.cast("bitcast", x.expr, DType.i32))
        size, is_negative = given.call("andi", 2**31 - 1).to(DType.i64), given < 0
        bits = size * 2**29 + (1023 - 127) * 2**52
    else:  # Shift the leading 1 to bit 63, and round to the 53 bits from there, ties to even.
        whole = x.to(DType.i64, x.unsigned)
        size, is_negative = Scalar(abs(whole).expr), whole < 0
        normal, exponent = size, size.like(1022 + 63)
        for step in (32, 16, 8, 4, 2, 1):
            has_room = normal.call("shrui", 64 - step).compare("eq", 0)
            normal = normal.call("shli", step).where(has_room, normal)
            exponent = (exponent - step).where(has_room, exponent)
        kept = normal.call("shrui", 11)
        carry = (normal.call("andi", 2**11 - 1) + kept.call("andi", 1) > 2**10).to(DType.i64)
        bits = exponent * 2**52 + kept + carry
    return (-bits).where(is_negative, bits).where(size.compare("ne", 0), 0)


def _before_widening(x: Value, moves: int = _MAX_MOVES) -> Value | None:
    """The f32 or integer value of which this double is a copy."""
    if not isinstance(x.tensor, Result) or len(x.tensor.op.tensors) != 2:
        return None
    op = x.tensor.op
    if not op.inputs or len(op.outputs) != 1:
        return None
    (body,), source = op.body, op.inputs[0]
    own = expr.arg(0, source.tensor.dtype)
    only_signs = body.op in ("absf", "negf") and body.args == (own,)
    narrow = None
    if moves and (body is own or only_signs):
        narrow = _before_widening(Value(source.tensor), moves - 1)
    if narrow and (narrow.dtype.is_float or not only_signs):
        copied = expr.arg(0, narrow.dtype)
        copied = expr.apply(body.op, copied) if only_signs else copied
        output = Access(Empty(x.shape, narrow.dtype), op.outputs[0].indices)
        inputs = (Access(narrow.tensor, source.indices),)
        moved = replace(op, inputs=inputs, outputs=(output,), body=(copied,))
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
