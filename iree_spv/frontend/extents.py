"""What a source computes from shapes that are known only at run time.

`Shape` and `tensor.dim` give measures: scalar expressions whose leaves are sizes, so the device can
compute with them as with any number. Where one decides a shape, `as_size` makes a size of it again.
"""

from __future__ import annotations

import itertools
import math
import operator
import weakref
from collections.abc import Callable, Mapping, Sequence
from functools import lru_cache

import numpy as np

from iree_spv import reference, sizes
from iree_spv.dtypes import Array, DType
from iree_spv.errors import RangeError
from iree_spv.index import Index, as_index, linearize
from iree_spv.ir import build, expr, semantics
from iree_spv.ir.expr import Expr
from iree_spv.ir.graph import Constant, Graph, Input, Port, Result, StructuredOp, Tensor, producers
from iree_spv.sizes import Symbol

MAX_LISTED = 2**20  # Sizes of one range at which an expression is worked out.
_MAX_POINTS = 1024  # An op with more is no arithmetic on shapes.
_MAX_QUOTIENTS = 64  # In a size that is found from its values.
_HOLDS_SIZES = "holds_sizes"
_MEASURES: weakref.WeakSet[Expr] = weakref.WeakSet()  # Or each op of a long body would walk it.
_DIGITS = {DType.i1: 1, DType.bf16: 8, DType.f16: 11, DType.f32: 24, DType.f64: 53}


class TooLarge(RangeError):
    """A range reaches beyond a limit of the compiler's, which the source does not have."""


def check_limit(size: int, most: int, what: str) -> None:
    if not sizes.at_most(size, most):
        error = TooLarge(f"{what} would exceed {most:,}")
        error.question = size, "<=", most
        raise error


def listed(symbol: Symbol) -> Array:
    return np.arange(symbol.dim.min, symbol.dim.max + 1, symbol.dim.step)


def as_expr(size: int, dtype: DType) -> Expr:
    """The size as a number of this type."""
    if sizes.is_fixed(size):
        return expr.const(size, dtype)
    for signed in (size, -size):
        check_limit(signed, 2**31 - 1, f"the number {signed}")
    return _measure(expr.convert(expr.position(size), dtype))


def is_measure(value: Expr) -> bool:
    """Whether it is a constant, or was made here from constants and sizes."""
    return value.op == "const" or value in _MEASURES


@lru_cache(maxsize=1024)
def as_size(value: Expr) -> int:
    """The size that a measure equals, rounding and wrapping included. True is 1."""
    if value.op == "const" and (not value.dtype.is_float or float(value.value).is_integer()):
        return int(value.value)
    if value.op == "position":
        return value.index.constant
    symbols = _symbols(value)
    if not symbols:
        raise RangeError(f"it needs a whole number, not {value.value}")
    try:
        size = _by_algebra(value)
        # A choice between sizes has a plainer form, which shows what divides it.
        if len(symbols) > 1 or sizes.is_fixed(size) or value.op != "select":
            return size
    except RangeError:
        if len(symbols) > 1:
            raise
    return _with_values(symbols[0], _values(value, symbols[0]))


def simplified(value: Expr) -> Expr:
    """An expression of measures as a measure: a constant or one size, if it is either."""
    if value.op == "const":
        return value
    _measure(value)
    try:
        if value.dtype.is_float and len(symbols := _symbols(value)) == 1:
            values = _values(value, symbols[0])
            return expr.const(values[0], value.dtype) if (values == values[0]).all() else value
        size = as_size(value)
        is_held = value.dtype.bits >= 32 or sizes.is_fixed(size)
        return as_expr(size, value.dtype) if is_held else value
    except RangeError:
        return value


def demand(condition: Expr) -> bool:
    """Whether a measure is true, where the source fails if it is not."""
    if condition.op == "andi":
        return all(map(demand, condition.args))
    if condition.op == "cmpi" and condition.attr == "eq":
        return sizes.same(*map(as_size, condition.args))
    return bool(as_size(condition))


def from_elements(elements: Sequence[Expr], shape: Sequence[int], dtype: DType) -> Tensor:
    """A small tensor of measures, which are given in row-major order."""
    if all(it.op == "const" for it in elements):
        data = np.array([it.attr for it in elements], dtype.unsigned_numpy)
        return Constant(tuple(shape), dtype, data.view(dtype.numpy).reshape(shape))
    flat, value = linearize(build.point(shape), shape), elements[-1]
    for number in reversed(range(len(elements) - 1)):
        value = expr.select(expr.within(flat, number + 1), elements[number], value)
    return build.compute("linalg.generic", shape, [], lambda: value, (), **{_HOLDS_SIZES: True})


def holds_sizes(tensor: Tensor) -> bool:
    """Whether `from_elements` made it, of measures that are not all constants."""
    return isinstance(tensor, Result) and _HOLDS_SIZES in tensor.op.attributes


def elements(tensor: Tensor) -> list[Expr] | None:
    """In row-major order, those of a tensor that small ops compute from constants and sizes."""
    found: dict[Tensor, Array] = {}
    for op in producers([tensor]):
        if any(isinstance(it, Input) for it in op.tensors):
            return None
        if op.has_sizes or any(it in found for it in op.tensors):
            extents = [*(x.extent for x in op.loops), *(n for it in op.tensors for n in it.shape)]
            if not sizes.is_fixed(*extents):
                return None
            points = math.prod(x.extent for x in op.loops)
            if max(points, *(it.size for it in op.tensors)) > _MAX_POINTS:
                return None
            operands = {it: found[it] if it in found else _constants(it) for it in op.tensors}
            if (made := _evaluate(op, operands)) is None:
                return None
            found.update(zip(op.results, made, strict=True))
    return [simplified(it) for it in found[tensor].flat] if tensor in found else None


def _constants(tensor: Tensor) -> Array:
    if isinstance(tensor, Constant):
        data = tensor.data
    else:
        data = reference.evaluate(Graph("", (), (Port("", tensor),)), [])[0]
    bits = np.ascontiguousarray(data).view(tensor.dtype.unsigned_numpy).ravel().tolist()
    return np.array([expr.from_bits(it, tensor.dtype) for it in bits], object).reshape(tensor.shape)


def _evaluate(op: StructuredOp, operands: Mapping[Tensor, Array]) -> list[Array] | None:
    """The op on arrays of measures; None if one of them says where to read."""
    results = [operands[output.tensor].copy() for output in op.outputs]
    arrays = [*(operands[access.tensor] for access in op.inputs), *results]

    def element(array: Array, place: Sequence[int]) -> Expr:
        found: Expr = array[
            tuple(min(max(k, 0), n - 1) for k, n in zip(place, array.shape, strict=True))
        ]
        return found

    for point in itertools.product(*(range(loop.extent) for loop in op.loops)):
        at: dict[str, Index] = {x.name: as_index(k) for x, k in zip(op.loops, point, strict=True)}
        places = [[index.substitute(at).constant for index in it.indices] for it in op.operands]
        values: dict[Expr, Expr] = {}
        for node in expr.walk(op.body):
            args = tuple(values[it] for it in node.args)
            if node.op == "arg" and sizes.is_fixed(*places[node.number]):
                values[node] = element(arrays[node.number], places[node.number])
            elif node.op == "extract" and all(it.op == "const" for it in args):
                values[node] = element(operands[op.tables[node.number]], [it.value for it in args])
            elif node.op in ("arg", "extract"):
                return None
            else:
                values[node] = expr.rebuild(node, args) if args else expr.substitute_index(node, at)
        if any(it.op == "within" for it in values.values()):
            return None
        for result, place, value in zip(results, places[len(op.inputs) :], op.body, strict=True):
            result[tuple(place)] = values[value]
    return results


def _measure(value: Expr) -> Expr:
    _MEASURES.add(value)
    return value


def _symbols(value: Expr) -> list[Symbol]:
    return sizes.symbols(*(index.constant for index in expr.indices_in([value])))


def _by_algebra(value: Expr) -> int:
    """For an op on whole numbers whose type holds its result exactly."""
    if value.op == "cmpi" or (value.op == "cmpf" and value.attr[1:] in _RELATIONS):
        function = _RELATIONS[value.attr[-2:]]
    elif value.op in _OPERATIONS or (value.op in _ON_TRUTHS and value.dtype is DType.i1):
        function = (_OPERATIONS | _ON_TRUTHS)[value.op]
    else:
        raise RangeError(f"it computes a size from several axes by {value.op}")
    operands = [as_size(it) for it in value.args]
    is_unsigned = "ui" in value.op or (value.op == "cmpi" and value.attr[0] == "u")
    is_signed = "si" in value.op or (value.op == "cmpi" and value.attr[0] == "s")
    is_signed_truth = is_signed and value.args[0].dtype is DType.i1  # True is then -1.
    if is_signed_truth or (is_unsigned and min(map(sizes.smallest, operands)) < 0):
        raise RangeError(f"it computes a size by {value.op} of a negative number")
    if ("div" in value.op or "rem" in value.op) and not operands[1]:
        raise RangeError("it divides a size by zero")
    size = function(*operands)
    limit = 2 ** _DIGITS.get(value.dtype, value.dtype.bits - 1)
    if size >= limit or size < (0 if value.op == "fptoui" or value.dtype is DType.i1 else -limit):
        raise RangeError(f"{value.dtype} cannot hold {size}")
    return size


def _values(value: Expr, symbol: Symbol) -> Array:
    check_limit(symbol.size, symbol.dim.values[:MAX_LISTED][-1], symbol.name)
    at, done = {symbol.name: listed(symbol)}, dict[Expr, Array]()
    for e in expr.walk([value]):
        if e.op == "position":
            done[e] = sizes.evaluate(e.index.constant, at).astype(e.dtype.numpy)
        elif e.op == "const":
            done[e] = e.array
        else:
            done[e] = semantics.evaluate(e.op, e.dtype, [done[it] for it in e.args], e.attr or "")
    return done[value]


def _with_values(symbol: Symbol, values: Array) -> int:
    """The size with these values: a line, and a quotient for each step in a period that is off it.

    For `-h % 8` the steps are -1, but 7 once in eight: `-h + 8 * ((h + 7) // 8)`.
    """
    if not (np.abs(values.astype(np.float64)) < 2**53).all() or (values % 1).any():
        raise RangeError(f"it needs a whole number, and computes another from {symbol.name}")
    steps = np.diff(values.astype(np.int64))
    kinds, counts = np.unique(steps, return_counts=True)
    usual = int(kinds[counts.argmax()])
    odd = np.flatnonzero(steps != usual)
    periods = (odd[1 : _MAX_QUOTIENTS + 1] - odd[0]).tolist() if odd.size else []
    period = next((n for n in periods if np.array_equal(steps[n:], steps[:-n])), len(steps))
    if period == len(steps) and odd.size:  # The last digits of a float wear out.
        exact = np.flatnonzero(np.abs(values) < MAX_LISTED).max(initial=0)
        check_limit(symbol.size, symbol.dim.values[exact or -1], symbol.name)
    if len(odd := odd[odd < period]) > _MAX_QUOTIENTS:
        raise RangeError(f"it computes a size from {symbol.name} that is rounded unevenly")
    count = (symbol.size - symbol.dim.min) // symbol.dim.step
    jumps = [(int(steps[k]) - usual) * ((count + period - 1 - k) // period) for k in odd.tolist()]
    return sum(jumps, int(values[0]) + usual * count)


def _is_positive(size: int) -> int:
    return sizes.minimum(sizes.maximum(size, 0), 1)


def _truncated(left: int, right: int) -> int:
    return left // right if (left >= 0) == (right >= 0) else -(-left // right)


_RELATIONS: dict[str, Callable[..., int]] = {
    "lt": lambda a, b: _is_positive(b - a),
    "gt": lambda a, b: _is_positive(a - b),
    "le": lambda a, b: 1 - _is_positive(a - b),
    "ge": lambda a, b: 1 - _is_positive(b - a),
    "ne": lambda a, b: _is_positive(a - b) + _is_positive(b - a),
    "eq": lambda a, b: 1 - _is_positive(a - b) - _is_positive(b - a),
}
_ON_TRUTHS: dict[str, Callable[..., int]] = {
    "andi": sizes.minimum,
    "ori": sizes.maximum,
    "xori": _RELATIONS["ne"],
}
_FUNCTIONS: dict[str, Callable[..., int]] = {
    "extsi extui trunci sitofp uitofp fptosi fptoui extf truncf floor ceil": lambda a: a,
    "addi addf": operator.add,
    "subi subf": operator.sub,
    "muli mulf": operator.mul,
    "absi": abs,
    "minsi minui": sizes.minimum,
    "maxsi maxui": sizes.maximum,
    "floordivsi": operator.floordiv,
    "ceildivsi ceildivui": lambda a, b: -(-a // b),
    "divsi divui": _truncated,
    "remsi remui": lambda a, b: a - _truncated(a, b) * b,
    "select": lambda holds, a, b: holds * a + (1 - holds) * b,
}
_OPERATIONS = {op: function for ops, function in _FUNCTIONS.items() for op in ops.split()}
