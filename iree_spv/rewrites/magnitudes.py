"""How large each tensor can get, as far as constants and integer types show.

A float input is taken to lie in [-1, 1]. Intervals follow from there, op by op. Strict bounds would
grow at every layer of any network, so two things are estimated: a quotient of data is taken at the
divisor's largest value, as a normalisation has it, and a trained layer whose result is of an
ordinary size passes [-1, 1] on, or after raw bytes a few times the least size that such a layer has
given. Run-time sizes count as their largest.
"""

from __future__ import annotations

import math
from collections.abc import Mapping, Sequence
from typing import NamedTuple

import numpy as np

from iree_spv.dtypes import Array, DType
from iree_spv.ir import expr
from iree_spv.ir.expr import Expr
from iree_spv.ir.graph import Constant, Empty, Graph, StructuredOp, Tensor
from iree_spv.ir.product import Product
from iree_spv.ir.reduction import match_reduction
from iree_spv.reference.domain import compact, contents
from iree_spv.rewrites.amplification import are_same, is_designed_filter
from iree_spv.rewrites.common import accumulators, channel_axes, contraction, tensor_read
from iree_spv.rewrites.half_range import LARGEST_HALF
from iree_spv.sizes import largest

_LARGEST = float(np.finfo(np.float32).max)
_ORDINARY = (2.0**-7, 2.0**10)
_RAW = 2.0**7  # An input of this size has not been normalised.
_TAIL = 4.0  # How far the largest results of a trained layer exceed its usual ones.
_WINOGRAD_GAINS = {"winograd.input": 4.0, "winograd.output": 1.0}  # Their terms mostly cancel.
_KEEP_SIZE = {"extf", "truncf", "extsi", "sitofp", "fptosi", "fptoui", "trunci"}
_KEEP_SIZE |= {"floor", "ceil", "trunc", "round", "roundeven"}
_POWERS = {"sqrt": 0.5, "rsqrt": -0.5, "cbrt": 1 / 3}


class Interval(NamedTuple):
    """The finite values lie in it. `least` is known for constants: the least size but zero.

    What follows from a power has an `as_factor`: the range that counts where it
    scales other data, as `(variance + 1e-12) ** -0.5` does, which is large only if that is small.
    """

    low: float
    high: float
    least: float = 0.0
    as_factor: Interval | None = None

    @property
    def peak(self) -> float:
        return max(-self.low, self.high)


_NOTHING = Interval(0.0, 0.0)  # Of infinities and NaN.


def magnitudes(graph: Graph) -> dict[Tensor, float]:
    """The largest absolute value of each input and result. Constants must have been folded."""
    known = {port.tensor: _of_type(port.tensor.dtype) for port in graph.inputs}
    units: dict[Tensor, float] = {}  # After a trained layer: the size that counts as ordinary.
    for op in graph.ops:
        product = contraction(op)
        unit = max((units[t] for t in op.tensors if t in units), default=None)
        found: dict[Expr, Interval] = {}
        for e in expr.walk(op.body):
            if (tensor := tensor_read(op, e)) is None:
                found[e] = _estimated(op, e, [found[operand] for operand in e.args])
                continue
            if tensor not in known:
                known[tensor] = _of_array(compact(contents(tensor, {})))
            found[e] = known[tensor]
        for result, update, own in zip(op.results, op.body, accumulators(op), strict=True):
            if op.name in _WINOGRAD_GAINS:
                known[result] = _around_zero(
                    known[op.inputs[0].tensor].peak * _WINOGRAD_GAINS[op.name]
                )
            elif product:
                known[result], unit = _of_product(op, product, found, found[own], unit)
            else:
                known[result] = _of_update(op, update, own, found)
            if unit:
                units[result] = unit
    return {t: it.peak for t, it in known.items() if not isinstance(t, Constant | Empty)}


def _spanning(*values: float) -> Interval:
    return Interval(max(min(*values, _LARGEST), -_LARGEST), min(max(*values, -_LARGEST), _LARGEST))


def _around_zero(peak: float) -> Interval:
    return _spanning(-peak, peak)


def _of_type(dtype: DType) -> Interval:
    return _around_zero(1.0 if dtype.is_float else 2.0 ** (dtype.bits - 1))


def _of_array(values: Array) -> Interval:
    values = values.astype(np.promote_types(values.dtype, np.float32), copy=False)
    low, high = float(values.min(initial=math.inf)), float(values.max(initial=-math.inf))
    if not (math.isfinite(low) and math.isfinite(high)):
        return _of_array(values[np.isfinite(values)]) if values.size else _NOTHING
    sizes = np.abs(values)
    least = sizes.min() or sizes.min(initial=math.inf, where=values != 0)
    return _spanning(low, high)._replace(least=float(least))


def _estimated(op: StructuredOp, e: Expr, operands: Sequence[Interval]) -> Interval:
    factors = [it.as_factor or it for it in operands]
    if e.op == "mulf" and are_same(op, *e.args):
        square = _spanning(0, operands[0].peak ** 2)
        return square._replace(as_factor=_around_zero(factors[0].peak ** 2))
    if e.op in ("mulf", "divf") and not any(it.least for it in operands):
        return _derived(e, factors)
    found = _derived(e, operands)
    if e.op in ("powf", *_POWERS):
        return found._replace(
            as_factor=_around_zero(_power(factors[0].peak, _exponent(e, factors)))
        )
    if any(it.as_factor for it in operands):
        return found._replace(as_factor=_derived(e, factors))
    return found


def _derived(e: Expr, operands: Sequence[Interval]) -> Interval:
    if e.op == "const":
        return _of_array(e.array.reshape(1))
    if e.op == "position":
        return _spanning(largest(e.index.low), largest(e.index.high))
    if not operands:
        return _of_type(e.dtype)
    a, b = operands[0], operands[-1]
    match e.op:
        case kept if kept in _KEEP_SIZE:
            return a
        case "extui" | "uitofp":
            return a if a.low >= 0 else _spanning(0, 2.0 ** e.args[0].dtype.bits - 1)
        case "select":
            return _spanning(*operands[1][:2], *b[:2])
        case "addf" | "addi":
            return _spanning(a.low + b.low, a.high + b.high)
        case "subf" | "subi":
            return _spanning(a.low - b.high, a.high - b.low)
        case "mulf" | "muli":
            return _spanning(*(x * y for x in a[:2] for y in b[:2]))
        case "fma":
            return _around_zero(a.peak * operands[1].peak + b.peak)
        case "divf":
            is_bounded = b.low >= 1 or (a.least and b.low > 0)  # As 1 / (x + 1e-6) is.
            divisor = b.least or (b.low if is_bounded else b.peak) or 1
            quotient = _spanning(a.low / divisor, a.high / divisor, 0)
            return quotient if b.low >= 0 else _around_zero(quotient.peak)
        case "negf":
            return _spanning(-a.high, -a.low)
        case "absf" | "absi":
            return _spanning(0, a.peak)
        case "copysign" | "remf" | "remsi":
            return _around_zero(a.peak if e.op == "copysign" else min(a.peak, b.peak))
        case "maximumf" | "maxnumf" | "maxsi":
            return _bounded(a, b, max(a.low, b.low), max(a.high, b.high))
        case "minimumf" | "minnumf" | "minsi":
            return _bounded(a, b, min(a.low, b.low), min(a.high, b.high))
        case "sqrt" | "rsqrt" | "cbrt" | "powf":
            exponent = _exponent(e, operands)
            ends = [_power(end, exponent) for end in (max(a.low, 0), a.peak)]
            is_signed = a.low < 0 and exponent % 2 == 1
            return _around_zero(max(ends)) if is_signed or e.op == "cbrt" else _spanning(*ends)
        case "exp" | "exp2":
            return _spanning(0, max(_power(math.e if e.op == "exp" else 2, a.high), 1))
    return _of_type(e.dtype)


def _bounded(a: Interval, b: Interval, low: float, high: float) -> Interval:
    """A maximum or a minimum. An infinite bound changes nothing."""
    return b if a is _NOTHING else a if b is _NOTHING else _spanning(low, high)


def _exponent(e: Expr, operands: Sequence[Interval]) -> float:
    return _POWERS.get(e.op, operands[-1].high)


def _power(base: float, exponent: float) -> float:
    return math.exp(min(exponent * math.log(base), math.log(_LARGEST))) if base else 0.0


def _steps(op: StructuredOp) -> int:
    return largest(math.prod(loop.extent for loop in op.loops if loop.is_reduction))


def _of_update(
    op: StructuredOp, update: Expr, own: Expr, found: Mapping[Expr, Interval]
) -> Interval:
    """A result that is no sum of products. `own` is its running value."""
    reduction = match_reduction(update, own, accumulators(op))
    if reduction is None or (term := found.get(reduction.term)) is None:
        return found[update]
    start = found[own]

    def total(it: Interval) -> Interval:
        return _spanning(start.low + _steps(op) * it.low, start.high + _steps(op) * it.high)

    if reduction.combiner in ("addf", "addi"):
        return total(term)._replace(as_factor=term.as_factor and total(term.as_factor))
    if start.low == term.low == -_LARGEST:  # A pool that is padded with the lowest number.
        return _around_zero(term.high)
    return found[update]


def _of_product(
    op: StructuredOp,
    product: Product,
    found: Mapping[Expr, Interval],
    start: Interval,
    unit: float | None,
) -> tuple[Interval, float | None]:
    left, right = (found[side.value].peak for side in product.sides)
    bound = usual = left * right * math.sqrt(_steps(op))
    is_trained = product.dtype.is_float
    for side, other in zip(product.sides, (right, left), strict=True):
        access = op.operands[side.operand.number] if side.operand else None
        if access and product.dtype.is_float and isinstance(access.tensor, Constant):
            data = compact(access.tensor.data)
            weights = np.asarray(np.abs(data.astype(np.float32, copy=False)))
            weights[~np.isfinite(weights)] = 0
            summed = tuple(set(range(data.ndim)) - set(channel_axes(op, access)))
            repeats = _steps(op) / math.prod(data.shape[axis] for axis in summed)
            sizes = weights.sum(summed, np.float64).max() * max(repeats, 1)
            bound = other * float(sizes)
            is_trained = not is_designed_filter(data)
            usual = bound / math.sqrt(_steps(op)) if is_trained else bound
    usual, scale = usual + start.peak, unit or 1
    if bound / scale + start.peak > LARGEST_HALF:
        return _around_zero(bound + start.peak), unit
    if not (is_trained and _ORDINARY[0] < usual < min(_ORDINARY[1] * scale, LARGEST_HALF)):
        return _around_zero(usual), unit
    if unit is None and max(left, right, usual) >= _RAW and usual > 1:
        return _around_zero(bound + start.peak), usual
    unit = max(min(usual, scale), 1)
    return _around_zero(unit * min(unit, _TAIL)), unit
