"""What can be known, while reading, about the integers and conditions of a body.

Exporters write flips, reflections and resizes as `tensor.extract` at computed positions, guard
gathers with `cf.assert`, and assign to a slice by a scatter. An index found here equals the
computed value at every point.
"""

from __future__ import annotations

import math
from collections.abc import Sequence
from fractions import Fraction

import numpy as np

from iree_spv.dtypes import Array, DType
from iree_spv.frontend.extents import MAX_LISTED, check_limit, simplified
from iree_spv.index import Index, as_index, linearize, maximum, minimum, pick, variable
from iree_spv.ir import expr
from iree_spv.ir.expr import Expr
from iree_spv.ir.graph import (
    Access,
    Constant,
    Empty,
    Graph,
    Loop,
    Port,
    Result,
    StructuredOp,
    Tensor,
)
from iree_spv.sizes import at_most, is_fixed, largest, smallest

_MAX_POINTS = 1 << 22  # That are evaluated one by one.
_MAX_SPELLING = 4096  # Nested minima double an index's length at each level.
_MAX_DEPTH = 16  # Of the ops behind one element.
_INDEX_LIMIT = 2**30  # Shaders index with 32 bits.


def as_position(value: Expr, loops: Sequence[Loop]) -> Index | None:
    """The value as an index over the loops; None if it depends on data, or has no such form."""
    found = _in_algebra(value, _INDEX_LIMIT)[value]
    if found.variables <= {loop.name for loop in loops}:
        return found
    used = [loop for loop in loops if loop.name in expr.index_variables([value])]
    if len(used) > 1 or any(e.op in ("arg", "extract") for e in expr.walk([value])):
        return None
    if not used:
        size = simplified(expr.convert(value, DType.i32))
        return expr.index_of(size)
    if not is_fixed(used[0].extent):
        if clamp := _outermost_clamp(value):
            sides = [expr.substitute([value], values={clamp: it})[0] for it in clamp.args]
            left, right = (as_position(it, loops) for it in sides)
            return left and right and (minimum if "min" in clamp.op else maximum)(left, right)
        check_limit(used[0].extent, MAX_LISTED, "the positions that are worked out")
    values = tabulate(value, used, (), ())
    return None if values is None else _line(values.astype(np.int64), used[0].index)


def as_formula(access: Access, depth: int = _MAX_DEPTH) -> Expr | None:
    """The element that an access reads, if a few elementwise ops make it from positions alone."""
    tensor = access.tensor
    if isinstance(tensor, Constant) and tensor.size != 0 and not tensor.dtype.is_float:
        if tensor.is_splat:
            return expr.const(tensor.data.flat[0], tensor.dtype)
        if tensor.size > _MAX_SPELLING or np.abs(tensor.data.astype(float)).max() >= _INDEX_LIMIT:
            return None
        flat = minimum(maximum(linearize(access.indices, tensor.shape), 0), tensor.size - 1)
        picked = pick(flat, tensor.data.ravel().tolist())
        return expr.convert(expr.position(picked), tensor.dtype)
    if not isinstance(tensor, Result) or not depth or tensor.op.tables:
        return None
    op = tensor.op
    output = op.outputs[tensor.number]
    if output.indices != tuple(loop.index for loop in op.loops) or not isinstance(
        output.tensor, Empty
    ):
        return None
    place = {loop.name: index for loop, index in zip(op.loops, access.indices, strict=True)}
    (body,), values = expr.substitute([op.body[tensor.number]], place), {}
    for node in (it for it in expr.walk([body]) if it.op == "arg"):
        read = op.operands[node.number]
        moved = Access(read.tensor, tuple(index.substitute(place) for index in read.indices))
        if (value := as_formula(moved, depth - 1)) is None:
            return None
        values[node] = value
    return expr.substitute([body], values=values)[0]


def is_proven(condition: Expr) -> bool:
    """Whether the ranges of types and loops make the condition true, whatever the data."""
    return _in_algebra(condition, 2**63)[condition].high == -1


def tabulate(
    value: Expr, loops: Sequence[Loop], inputs: Sequence[Access], tables: Sequence[Tensor]
) -> Array | None:
    """The value at each point of the loops that it uses; None unless it reads only constants.

    A loop of a run-time extent is taken at its longest.
    """
    from iree_spv import reference  # Few files need it.

    nodes = list(expr.walk([value]))
    numbers = sorted({node.attr for node in nodes if node.op == "arg"})
    read = {node.attr for node in nodes if node.op == "extract"}
    if any(k >= len(inputs) for k in numbers) or any(k >= len(tables) for k in read):
        return None
    accesses = tuple(inputs[k] for k in numbers)
    tensors = [*(access.tensor for access in accesses), *(tables[k] for k in read)]
    names = expr.index_variables([value]).union(*(i.variables for a in accesses for i in a.indices))
    used = tuple(Loop(loop.name, largest(loop.extent)) for loop in loops if loop.name in names)
    shape = tuple(loop.extent for loop in used)
    if math.prod(shape) > _MAX_POINTS or not all(isinstance(t, Constant) for t in tensors):
        return None
    value = _at_largest(value, loops)
    is_open = not all(index.is_fixed for access in accesses for index in access.indices)
    if is_open or expr.has_sizes([value]) or not is_fixed(*(n for t in tensors for n in t.shape)):
        return None
    types = [access.tensor.dtype for access in accesses]
    pairs = enumerate(zip(numbers, types, strict=True))
    renumbered = {expr.arg(old, dtype): expr.arg(new, dtype) for new, (old, dtype) in pairs}
    output = Access(Empty(shape, value.dtype), tuple(loop.index for loop in used))
    kept = tuple(t if k in read else Empty(t.shape, t.dtype) for k, t in enumerate(tables))
    body = expr.substitute([value], values=renumbered)
    op = StructuredOp("linalg.generic", used, accesses, (output,), body, kept)
    return reference.evaluate(Graph("", (), (Port("", op.result),)), [])[0]


def _outermost_clamp(value: Expr) -> Expr | None:
    """A minimum or a maximum of floats from which the value only rises, as by rounding.

    It can be taken last instead, so that a bound such as the axis's size stays out of the table.
    """
    while value.op in ("extsi", "fptosi", "floor", "ceil", "round", "roundeven"):
        value = value.args[0]
    return value if value.op in ("minimumf", "maximumf", "minnumf", "maxnumf") else None


def _at_largest(value: Expr, loops: Sequence[Loop]) -> Expr:
    longest = {x.name: variable(x.name, largest(x.extent)) for x in loops if not is_fixed(x.extent)}
    return expr.substitute([value], longest)[0] if longest else value


def _line(values: Array, counter: Index) -> Index | None:
    """`(a * counter + b) // c`, where that gives exactly these values, as a resize's do."""
    if not values.size or not -_INDEX_LIMIT < values.min() <= values.max() < _INDEX_LIMIT:
        return None
    steps, rise = np.arange(values.size), int(values[-1] - values[0])
    end_to_end = Fraction(rise, max(values.size - 1, 1))
    for slope in (Fraction(rise + 1, values.size), end_to_end, end_to_end.limit_denominator(16)):
        offset = int((values * slope.denominator - steps * slope.numerator).max())
        line = steps * slope.numerator + offset
        if np.abs(line).max() < _INDEX_LIMIT and np.array_equal(line // slope.denominator, values):
            return (counter * slope.numerator + offset) // slope.denominator
    return None


def _in_algebra(root: Expr, limit: int) -> dict[Expr, Index]:
    """Each integer's signed value, so true is -1. An unknown is a variable over its whole type."""
    known: dict[Expr, Index] = {}
    for node in expr.walk([root]):
        if node.dtype.is_float:
            continue
        half = 2 ** (node.dtype.bits - 1)
        found = None
        if all(operand in known for operand in node.args):
            found = _operation(node, [known[operand] for operand in node.args])
        most = min(half, limit)  # Beyond its type a value wraps.
        if (
            found is None
            or len(found.key) > _MAX_SPELLING
            or not (found + most).is_within(2 * most)
        ):
            found = variable(f"?{len(known)}", 2 * half) - half
        known[node] = found
    return known


def _operation(node: Expr, operands: Sequence[Index]) -> Index | None:
    match node.op, operands:
        case "const", []:
            return as_index(-node.attr if node.dtype is DType.i1 else node.value)
        case "position", []:
            return expr.index_of(node)
        case "extsi" | "trunci", [x]:
            return x
        case "extui", [x]:
            return x if at_most(0, x.low) else x % 2 ** node.args[0].dtype.bits
        case "absi", [x]:
            return maximum(x, -x)
        case "addi", [x, y]:
            return x + y
        case "subi", [x, y]:
            return x - y
        case "muli", [x, y] if not (x.terms and y.terms):
            return x * y.constant if x.terms else y * x.constant
        case "minsi", [x, y]:
            return minimum(x, y)
        case "maxsi", [x, y]:
            return maximum(x, y)
        case "floordivsi", [x, y] if _is_divisor(y):
            return x // y.constant
        case "divsi" | "divui", [x, y] if _is_divisor(y) and at_most(0, x.low):
            return x // y.constant
        case "remsi" | "remui", [x, y] if _is_divisor(y) and at_most(0, x.low):
            return x % y.constant
        case "andi" | "ori", [x, y] if node.dtype is DType.i1:
            return maximum(x, y) if node.op == "andi" else minimum(x, y)
        case "cmpi", [x, y] if node.attr[0] != "u" or (at_most(0, x.low) and at_most(0, y.low)):
            return _comparison(node.attr[-2:], x - y)
        case "select", [condition, x, y] if condition.low == condition.high and is_fixed(
            condition.low
        ):
            return x if condition.low else y
    return None


def _is_divisor(index: Index) -> bool:
    return not index.terms and at_most(1, index.constant)


def _comparison(relation: str, difference: Index) -> Index | None:
    """The answer, if it is the same for every sign that the difference may have."""
    true_for = {"eq": {0}, "ne": {-1, 1}, "lt": {-1}, "le": {-1, 0}, "gt": {1}, "ge": {0, 1}}
    bounds = smallest(difference.low), largest(difference.high)
    low, high = ((bound > 0) - (bound < 0) for bound in bounds)
    answers = {sign in true_for[relation] for sign in range(low, high + 1)}
    return as_index(-answers.pop()) if len(answers) == 1 else None
