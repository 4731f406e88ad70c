"""Judge a device's results by the reference, allowing for what rounding can do in that graph.

A fixed absolute tolerance would pass any small result, such as a softmax of all zeros. A purely
relative one would fail a sum that cancels. So the scale is measured: every op's result is
disturbed by as much as the tolerance, and the change that this makes in the end is allowed.
In a quantized graph, so is the change that rounding to the neighbouring step makes.
"""

from __future__ import annotations

import math
from collections.abc import Sequence
from dataclasses import replace

import numpy as np

from iree_spv.counts import trimmed
from iree_spv.dtypes import Array, DType
from iree_spv.ir import expr
from iree_spv.ir.graph import Graph, Tensor, producers
from iree_spv.reference.comparison import TOLERANCES, compare, compare_pixels, relative_error, rms
from iree_spv.reference.domain import contents
from iree_spv.reference.graphs import evaluate, evaluate_all
from iree_spv.reference.rounding import is_within_rounding

_EXACT = ("arg", "const", "extract", "select")
_F16_STEP = 2.0**-24  # Between the smallest f16 values, where no relative bound holds.


def judge(
    graph: Graph,
    arrays: Sequence[Array],
    results: Sequence[Array],
    tolerance: float | None = None,
    least: float = 0.0,
) -> tuple[list[str], float]:
    """A line for each result that is wrong, and the largest relative error.

    Without a `tolerance`, the graph's types give one, which is `least` or more.
    """
    expected = evaluate(replace(graph, counts=()), arrays)
    if graph.counts:  # What is not meant is taken as right.
        for number, (got, meant) in enumerate(
            zip(results, trimmed(expected, graph.counts), strict=True)
        ):
            if got.shape != meant.shape:
                return [f"result[{number}]: {compare(got, meant)}"], math.inf
        given, results = results, [array.copy() for array in expected]
        for got, whole in zip(given, results, strict=False):
            whole[tuple(slice(extent) for extent in got.shape)] = got
    faults = []
    for number, (port, got, wanted) in enumerate(
        zip(graph.results, results, expected, strict=True)
    ):
        allowed = max(_tolerance(port.tensor), least) if tolerance is None else tolerance
        fault = compare(got, wanted, allowed, scale=0)
        if fault and allowed and port.tensor.dtype.is_float:
            noise = _noise(graph, arrays, port.tensor, wanted, allowed)
            fault = compare(got, wanted, allowed, scale=min(noise / allowed, 1))
        elif fault and port.is_image:
            fault = compare_pixels(got.view(np.uint8), wanted.view(np.uint8), allowed)
        if fault and tolerance != 0 and is_within_rounding(graph, arrays, port, got, wanted):
            fault = None
        if fault:
            faults.append(f"result[{number}]: {fault}")
    return faults, max(map(relative_error, results, expected), default=0.0)


def _tolerance(result: Tensor) -> float:
    """That of the narrowest float that anything on the way to the result is rounded to."""
    nodes = [node for op in producers([result]) for node in expr.walk(op.body)]
    types = {node.dtype for node in nodes if node.op not in _EXACT} | {result.dtype}
    return max(TOLERANCES.get(dtype, 0.0) for dtype in types)


def _noise(
    graph: Graph, arrays: Sequence[Array], result: Tensor, expected: Array, amount: float
) -> float:
    """How far the result moves when all floats move by about `amount`, relatively."""
    generator = np.random.default_rng(0)

    def disturb(_: Tensor, array: Array) -> Array:
        dtype = DType.of(array.dtype)
        if dtype is None or not dtype.is_float:
            return array
        factors = 1 + amount * generator.standard_normal(array.shape, np.float32)
        return np.asarray(array * factors).astype(array.dtype)

    with np.errstate(all="ignore"):
        values = {t: x for t, x in evaluate_all(graph, arrays, alter=disturb) if t is result}
        change = contents(result, values).astype(np.float64) - expected.astype(np.float64)
    return rms(change[np.isfinite(change)]) + _F16_STEP * (result.dtype is DType.f16)
