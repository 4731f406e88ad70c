"""Runs the small ops with which a source computes on shapes, on sizes in place of numbers."""

from __future__ import annotations

import itertools
import math
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import TypeAlias

import numpy as np

from iree_spv.dtypes import Array, DType
from iree_spv.frontend.sizes import Size, Unproven
from iree_spv.ir import expr
from iree_spv.ir.expr import Expr
from iree_spv.ir.graph import StructuredOp, Tensor

MAX_POINTS = 1024  # An op with more is no arithmetic on shapes.


@dataclass(frozen=True)
class Rounded:
    """A float that is only near this size, but is on its side of every whole number.

    A product with a factor such as 0.6 may also lie just above a whole number that the size equals.
    """

    size: Size
    may_exceed: bool = False


Element: TypeAlias = Expr | Size | Rounded  # A `const`, or a number that varies.


def evaluate(op: StructuredOp, operands: Mapping[Tensor, Array]) -> list[Array]:
    """The op's results. Each array holds `Element`s."""
    results = [operands[output.tensor].copy() for output in op.outputs]
    arrays = [*(operands[access.tensor] for access in op.inputs), *results]
    for point in itertools.product(*(range(loop.extent) for loop in op.loops)):
        at = {loop.name: k for loop, k in zip(op.loops, point, strict=True)}
        places = [[index.evaluate(at) for index in access.indices] for access in op.operands]
        values: dict[Expr, Element] = {}
        for node in expr.walk(op.body):
            args = [values[it] for it in node.args]
            if node.op == "arg":
                values[node] = _element(arrays[node.number], places[node.number])
            elif node.op == "extract":
                place = [_number(it) for it in args]
                values[node] = _element(operands[op.tables[node.number]], place)
            elif node.op == "position":
                values[node] = expr.const(node.index.evaluate(at), node.dtype)
            elif node.op == "within":
                values[node] = expr.const(0 <= node.index.evaluate(at) < node.attr[1], node.dtype)
            else:
                values[node] = apply(node, args)
        for result, place, value in zip(results, places[len(op.inputs) :], op.body, strict=True):
            result[tuple(place)] = values[value]
    return results


def as_size(element: Element) -> Size:
    if isinstance(element, Size):
        return element
    if isinstance(element, Rounded) or not math.isfinite(element.value):
        raise Unproven
    return Size.of(element.value)


def as_element(size: Size, dtype: DType) -> Element:
    if not size.varies:
        return expr.const(float(size.value) if dtype.is_float else int(size.value), dtype)
    if dtype.bits < 32:  # It would wrap, or be rounded, at a size that images have.
        raise Unproven
    is_dyadic = all(it.denominator.bit_count() == 1 for it in (size.value, *size.rates))
    return size if is_dyadic or not dtype.is_float else Rounded(size)


def _number(element: Element) -> int:
    if not isinstance(element, Expr):
        raise Unproven
    return int(element.value)


def _element(array: Array, place: Sequence[int]) -> Element:
    found: Element = array[
        tuple(np.clip(k, 0, n - 1) for k, n in zip(place, array.shape, strict=True))
    ]
    return found


def apply(node: Expr, args: Sequence[Element]) -> Element:
    fixed = tuple(it for it in args if isinstance(it, Expr))
    if len(fixed) == len(args):
        return expr.rebuild(node, fixed)
    match node.op, args:
        case "select", [condition, chosen, otherwise]:
            return chosen if _number(condition) else otherwise
        case "extf", [only]:
            return only
        case "floor" | "trunc" | "fptosi" | "ceil", [Rounded(size, may_exceed)]:
            if may_exceed and node.op == "ceil":
                raise Unproven
            args = [size]
        case "mulf", [Size() as size, Expr() as factor] | [Expr() as factor, Size() as size]:
            if as_size(factor).value.denominator > 2**10:
                return Rounded(size.scaled(factor.array.flat[0]), may_exceed=True)
    sizes = [as_size(it) for it in args]
    is_unsigned = "ui" in node.op or (node.op == "cmpi" and node.attr[0] == "u")
    if is_unsigned and not all(it >= 0 for it in sizes):
        raise Unproven
    if node.op in ("cmpi", "cmpf") and node.attr[-2:] in _RELATIONS:
        return expr.const(_RELATIONS[node.attr[-2:]](*sizes), node.dtype)
    if node.op not in _OPERATIONS:
        raise Unproven
    return as_element(_OPERATIONS[node.op](*sizes), node.dtype)


def _truncated(x: Size) -> Size:
    return x.floor() if x >= 0 else -(-x).floor()


_RELATIONS: dict[str, Callable[[Size, Size], bool]] = {
    "le": lambda a, b: a <= b,
    "ge": lambda a, b: a >= b,
    "lt": lambda a, b: not a >= b,
    "gt": lambda a, b: not a <= b,
    "eq": lambda a, b: a <= b and a >= b,
    "ne": lambda a, b: not (a <= b and a >= b),
}
_FUNCTIONS: dict[str, Callable[..., Size]] = {
    "extsi extui trunci sitofp uitofp truncf": lambda a: a,
    "addi addf": lambda a, b: a + b,
    "subi subf": lambda a, b: a - b,
    "muli mulf": lambda a, b: a * b,
    "divf": lambda a, b: a / b,
    "negf": lambda a: -a,
    "absi absf": lambda a: a if a >= 0 else -a,
    "minsi minui minimumf minnumf": Size.minimum,
    "maxsi maxui maximumf maxnumf": Size.maximum,
    "floor": Size.floor,
    "ceil": lambda a: -(-a).floor(),
    "trunc fptosi fptoui": _truncated,
    "floordivsi": lambda a, b: (a / b).floor(),
    "ceildivsi ceildivui": lambda a, b: -(-a / b).floor(),
    "divsi divui": lambda a, b: _truncated(a / b),
    "remsi remui remf": lambda a, b: a - _truncated(a / b) * b,
}
_OPERATIONS = {op: function for ops, function in _FUNCTIONS.items() for op in ops.split()}
