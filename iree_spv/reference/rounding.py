"""How far two right answers of a quantized graph may lie apart.

A value near the middle between two steps is rounded up or down by an error in its last bit. That
step changes the sums of the next layer, which then rounds more values differently, until the two
runs round independently. So the graph is run with such steps taken at random, and what they do to
the result is allowed.
"""

from __future__ import annotations

from collections.abc import Sequence

import numpy as np

from iree_spv.dtypes import Array
from iree_spv.ir import expr
from iree_spv.ir.graph import Graph, Port, Tensor
from iree_spv.reference.comparison import rms
from iree_spv.reference.graphs import evaluate_all

_SHARE = 1 / 6  # Two independent roundings differ with this variance, in steps.
_TRIALS = 3  # A result of few elements shows little of the spread in one run.
_PEAK_MARGIN = 1.5  # One step passes where the trials move a result by one, and two do not.
_RMS_MARGIN = 2.0  # Every value off by one step is 2.4 times the trials' RMS, and fails.


def is_within_rounding(
    graph: Graph, arrays: Sequence[Array], port: Port, got: Array, expected: Array
) -> bool:
    """Whether steps in the graph's quantized tensors explain a result's error."""
    rounded = quantized_tensors(graph)
    if not rounded or got.shape != expected.shape or got.itemsize != expected.itemsize:
        return False
    generator = np.random.default_rng(0)

    def step(tensor: Tensor, array: Array) -> Array:
        if tensor not in rounded or not array.size:
            return array
        is_moved = generator.random(array.shape, np.float32) < max(_SHARE, 1 / array.size)
        # A saturated value stays. Tensors have no sign, so these are the ends of either range.
        limits = np.iinfo(array.dtype)
        is_moved &= ~np.isin(array, (limits.min, limits.max, 0, -1))
        steps = generator.integers(0, 2, array.shape, np.int8) * 2 - 1
        return np.asarray(array + steps * is_moved, array.dtype)

    def change(array: Array) -> Array:
        with np.errstate(invalid="ignore"):
            moved = array.view(expected.dtype).astype(np.float64) - expected.astype(np.float64)
        return np.abs(moved)

    error = change(got)
    for _ in range(_TRIALS):
        trial = [x for t, x in evaluate_all(graph, arrays, alter=step) if t is port.tensor]
        noise = change(trial[0]) if trial else np.zeros(())
        if error.max() <= _PEAK_MARGIN * noise.max() and rms(error) <= _RMS_MARGIN * rms(noise):
            return True
    return False


def quantized_tensors(graph: Graph) -> set[Tensor]:
    """The integers that are made by rounding floats which depend on the inputs."""
    found: set[Tensor] = set()
    varying: set[Tensor] = {port.tensor for port in graph.inputs}
    for op in graph.ops:
        if not varying.isdisjoint(op.tensors):
            varying.update(op.results)
            if any(e.op in ("roundeven", "round") for e in expr.walk(op.body)):
                found.update(
                    r for r in op.results if r.dtype.bits in (8, 16) and not r.dtype.is_float
                )
    return found
