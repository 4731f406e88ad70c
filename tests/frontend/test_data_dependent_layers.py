"""Scans, top-k and scatters against NumPy, at sizes on both sides of each change of method."""

import numpy as np
import pytest

from iree_spv import reference
from iree_spv.compiler import compile_graph
from iree_spv.dtypes import DType
from iree_spv.errors import InputError
from iree_spv.frontend.layers import scanning, scattering, sorting
from iree_spv.frontend.layers.value import Value, constant
from iree_spv.ir import expr
from iree_spv.ir.graph import Graph, Input, Port
from tests.support.kernels import integers, run_poisoned


def graph_of(layer, *arrays):
    inputs = [Value(Input(a.shape, DType.of(a.dtype)), a.dtype.kind == "u") for a in arrays]
    results = layer(*inputs)
    sides = inputs, [results] if isinstance(results, Value) else results
    return Graph("main", *(tuple(Port("t", v.tensor, v.unsigned) for v in side) for side in sides))


def run(device, layer, *arrays):
    return run_poisoned(device, compile_graph(graph_of(layer, *arrays), device.target), arrays)


def add(a, b):
    return expr.apply("addf", a, b)


def subtract_from(a, b):
    """Neither associative nor commutative."""
    return expr.apply("subf", b, a)


@pytest.mark.parametrize(("shape", "axis"), [((3, 7), 1), ((2, 33, 3), 1), ((70001,), 0)])
def test_a_cumulative_sum(swiftshader, shape, axis):
    x = integers(*shape)
    (y,) = run(swiftshader, lambda v: scanning.scan(v, axis, add), x)
    np.testing.assert_array_equal(y, x.cumsum(axis))


def test_a_scan_whose_order_matters(swiftshader):
    x = integers(50, 2)
    (y,) = run(swiftshader, lambda v: scanning.scan(v, 0, subtract_from), x)
    signs = (-1.0) ** np.arange(50)[:, None]
    np.testing.assert_array_equal(y, (x * signs).cumsum(0) * signs)
    with pytest.raises(InputError, match="must run in order"):
        scanning.scan(Value(Input((10**5,), DType.f32)), 0, subtract_from)


@pytest.mark.parametrize(
    ("shape", "axis", "k"), [((9, 4), 0, 9), ((1, 8400), 1, 300), ((2, 40001), 1, 100)]
)
def test_top_k_keeps_the_order_of_equal_elements(swiftshader, shape, axis, k):
    x = np.random.default_rng(0).integers(-500, 500, shape).astype("f4")
    values, positions = run(swiftshader, lambda v: sorting.top_k(v, k, axis), x)
    wanted = np.argsort(-x, axis, kind="stable").take(range(k), axis)
    np.testing.assert_array_equal(positions, wanted)
    np.testing.assert_array_equal(values, np.take_along_axis(x, wanted, axis))


@pytest.mark.parametrize("dtype", ["f2", "f4", "f8", "i1", "u1", "i4", "u4", "i8", "u8"])
def test_sorting_the_extremes_of_each_type(monkeypatch, dtype):
    monkeypatch.setattr(sorting, "_RUN_LENGTHS", (3, 3))
    if dtype[0] == "f":
        extremes = [np.nan, np.inf, -np.inf, 0.0, -0.0, -np.nan, 1e-7, -2]
    else:
        extremes = [np.iinfo(dtype).max, np.iinfo(dtype).min, 0, 1, np.iinfo(dtype).max - 1]
    x = np.random.default_rng(0).choice(np.array(extremes, dtype), 37)
    _, positions = reference.evaluate(graph_of(lambda v: sorting.top_k(v, 37, 0, False), x), [x])
    np.testing.assert_array_equal(positions, np.argsort(x, kind="stable"))


def scattered(x, rows, columns, updates, combine):
    result = x.copy()
    for row, column, update in zip(rows, columns, updates, strict=True):
        if -len(x) <= row < len(x) and -x.shape[1] <= column < x.shape[1]:
            result[row, column] = combine(result[row, column], update)
    return result


COMBINERS = {
    "replace": (scattering.replace, lambda a, b: b),
    "add": (add, np.add),
    "in order": (subtract_from, lambda a, b: b - a),
}


@pytest.mark.parametrize("name", COMBINERS)
@pytest.mark.parametrize(("side", "count"), [(4, 30), (40, 1500)])
def test_a_scatter_with_repeated_and_stray_positions(swiftshader, name, side, count):
    ours, theirs = COMBINERS[name]
    x, updates = integers(side, side, 2), integers(count, 2)
    rows, columns = np.random.default_rng(0).integers(-side - 1, side + 1, (2, count))
    rows[::3], columns[::3], rows[1] = 1, 2, 2**32
    wanted = scattered(x, rows, columns, updates, theirs)

    def layer(x, rows, columns, updates):
        return scattering.scatter(x, [rows, columns], updates, ours)

    np.testing.assert_array_equal(run(swiftshader, layer, x, rows, columns, updates)[0], wanted)
    fixed = graph_of(lambda a, b: layer(a, constant(rows), constant(columns), b), x, updates)
    np.testing.assert_array_equal(reference.evaluate(fixed, [x, updates])[0], wanted)


def test_known_positions_that_form_a_slice_need_no_table():
    x, updates = integers(5, 9, 2), integers(2, 3, 2, seed=1)
    coordinates = [constant(np.array([[1], [2]])), constant(np.array([2, 5, 8]))]
    graph = graph_of(lambda a, b: scattering.scatter(a, coordinates, b, add), x, updates)
    assert not any(op.tables for op in graph.ops)
    (y,) = reference.evaluate(graph, [x, updates])
    x[1:3, 2::3] += updates
    np.testing.assert_array_equal(y, x)
