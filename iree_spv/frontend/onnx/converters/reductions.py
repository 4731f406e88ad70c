"""Reductions, the positions of extremes, and softmax."""

from __future__ import annotations

import math
from collections.abc import Callable, Sequence

from iree_spv.dtypes import DType
from iree_spv.frontend.layers import algebra, lookup, movement
from iree_spv.frontend.layers.scalar import Scalar
from iree_spv.frontend.layers.value import Value, apply, cast, widened
from iree_spv.frontend.onnx.node import Call, converts

Formula = Callable[[Scalar], Scalar]
Reduction = Callable[[Value, Sequence[int]], Value]


def _fold(op: str) -> Reduction:
    return lambda x, axes: algebra.reduce(x, axes, op)


def _sum(term: Formula | None = None, last: str = "") -> Reduction:
    """`last(sum(term(x)))`."""

    def reduction(x: Value, axes: Sequence[int]) -> Value:
        total = algebra.reduce(apply(term, widened(x)) if term else x, axes, "add")
        return apply(lambda element: element.call(last), total) if last else total

    return reduction


def _log_sum_exp(x: Value, axes: Sequence[int]) -> Value:
    # Taking out the maximum avoids overflow; taking out an infinite one would give NaN.
    shift = apply(lambda top: top.where(abs(top) < math.inf, 0), algebra.reduce(x, axes, "max"))
    powers = apply(lambda element, top: (element - top).call("exp"), widened(x), shift)
    return apply(lambda total, top: total.call("log") + top, _sum()(powers, axes), shift)


_REDUCTIONS: dict[str, Reduction] = {
    "ReduceMax": _fold("max"),
    "ReduceMin": _fold("min"),
    "ReduceProd": _fold("mul"),
    "ReduceSum": _sum(),
    "ReduceL1": _sum(abs),
    "ReduceSumSquare": _sum(lambda x: x * x),
    "ReduceL2": _sum(lambda x: x * x, "sqrt"),
    "ReduceLogSum": _sum(last="log"),
    "ReduceLogSumExp": _log_sum_exp,
    "ReduceMean": algebra.mean,
}


@converts(*_REDUCTIONS, static=["axes"])
def reduce(call: Call, x: Value, *_: Value | None) -> Value:
    everything = [] if call.get("noop_with_empty_axes") else range(x.rank)
    axes = call.integers("axes") or everything
    result = cast(_REDUCTIONS[call.op](x, axes), x.dtype, x.unsigned)
    return result if call.get("keepdims") else movement.squeeze(result, axes)


@converts("ArgMax", "ArgMin")
def position_of_extreme(call: Call, x: Value) -> Value:
    axis, last = call.get("axis"), bool(call.get("select_last_index"))
    found = algebra.position_of_extreme(x, axis, call.op.removeprefix("Arg").lower(), last)
    return cast(found if call.get("keepdims") else movement.squeeze(found, [axis]), DType.i64)


@converts("Softmax", "LogSoftmax")
def softmax(call: Call, x: Value) -> Value:
    axis = x.axis(call.get("axis"))
    axes = [axis] if call.version >= 13 else range(axis, x.rank)
    return algebra.softmax(x, axes) if call.op == "Softmax" else algebra.log_softmax(x, axes)


@converts("Hardmax")
def hardmax(call: Call, x: Value) -> Value:
    axis = x.axis(call.get("axis"))
    rows = x if call.version >= 13 else movement.reshape(x, [*x.shape[:axis], -1])
    first, places = algebra.position_of_extreme(rows, axis, "max"), lookup.iota(rows.shape, axis)
    chosen = apply(lambda a, b: a.compare("eq", b), first, places)
    return movement.reshape(cast(chosen, x.dtype), x.shape)
