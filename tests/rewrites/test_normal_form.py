import numpy as np
import pytest

from iree_spv.errors import SourceError
from iree_spv.index import as_index
from iree_spv.ir import build, expr
from iree_spv.ir.graph import Access, Empty, Input, Loop, StructuredOp
from iree_spv.rewrites import normalize
from tests.support.graphs import assert_same_values, convolution, f32, graph_of, random_op

X, TOTAL = expr.arg(0, f32), expr.arg(1, f32)
SUM = expr.apply("addf", TOTAL, X)


def scatter(extents, shape, indices, body=SUM):
    loops = build.parallel_loops(extents)
    source = Access(Input(extents, f32), build.point(extents))
    output = Access(Input(shape, f32), indices(*source.indices))
    return graph_of(StructuredOp("linalg.generic", loops, (source,), (output,), (body,)).result)


def reductions(op):
    return [loop.extent for loop in op.loops if loop.is_reduction]


def assert_normal(op):
    parallel = {loop.index: loop.extent for loop in op.loops if not loop.is_reduction}
    assert all(loop.extent for loop in op.loops)
    assert all(tensor.size for tensor in op.tensors)
    for access in op.outputs:
        axes = list(zip(access.indices, access.tensor.shape, strict=True))
        varying = [axis for axis in axes if axis != (as_index(0), 1)]
        assert len(varying) == len(parallel)
        assert dict(varying) == parallel


def test_random_ops_come_out_normal_with_their_values_or_are_refused():
    refused = 0
    for seed in range(1200):
        graph = graph_of(*random_op(np.random.default_rng(seed)).results)
        try:
            normal = normalize(graph)
        except SourceError:
            refused += 1
            continue
        for op in normal.ops:
            assert_normal(op)
        assert_same_values(graph, normal)
        assert normalize(normal) is normal
    assert refused < 60


def test_a_convolution_is_left_alone():
    graph = graph_of(convolution(Input((1, 4, 4, 2), f32), Input((1, 3, 2, 1), f32)))
    assert normalize(graph) is graph


@pytest.mark.parametrize(
    ("extents", "shape", "indices", "left"),
    [
        ((5,), (12,), lambda i: (i * 2 + 1,), []),
        ((5,), (5,), lambda i: (4 - i,), []),
        ((5,), (5, 5), lambda i: (i, i), []),
        ((5, 4), (20,), lambda i, j: (i * 4 + j,), []),
        ((20,), (5, 4), lambda i: (i // 4, i % 4), []),
        ((50, 3), (101,), lambda i, k: (i * 2 + k,), [3]),
        ((6, 7), (6,), lambda i, j: (i,), [7]),
    ],
)
def test_a_scatter_becomes_a_gather_that_searches_no_more_than_it_must(
    extents, shape, indices, left
):
    graph = scatter(extents, shape, indices)
    (op,) = normalize(graph).ops
    assert reductions(op) == left
    assert_same_values(graph, normalize(graph))


def test_the_last_write_still_wins():
    graph = scatter((9, 3), (11,), lambda i, k: (i + k,), body=X)
    assert_same_values(graph, normalize(graph))


def test_ops_without_points_and_tensors_without_elements_disappear():
    start, nothing = Input((3,), f32), Input((3, 0), f32)
    summed = build.reduce(nothing, [1], start, "addf")
    padded = build.pad(nothing, [0, 1], [0, 1], build.splat(expr.const(7, f32)))
    graph = graph_of(summed, build.transpose(nothing, [1, 0]), padded)
    normal = normalize(graph)
    assert normal.results[0].tensor is start
    assert isinstance(normal.results[1].tensor, Empty)
    assert nothing not in normal.ops[0].tensors
    assert_same_values(graph, normal)


def test_a_write_out_of_range_is_refused():
    with pytest.raises(SourceError, match=r"linalg\.generic writes outside"):
        normalize(scatter((5,), (5,), lambda i: (i + 1,)))


def test_a_map_that_would_take_a_quadratic_search_is_refused():
    with pytest.raises(SourceError, match="cannot be inverted"):
        normalize(scatter((100_000,), (50_000,), lambda i: (i // 2,)))


def test_a_result_that_records_another_running_value_is_refused():
    loop = Loop("i", 4, True)
    outputs = (Access(Empty((), f32), ()), Access(Empty((4,), f32), (loop.index,)))
    source = Access(Input((4,), f32), (loop.index,))
    op = StructuredOp("linalg.generic", (loop,), (source,), outputs, (SUM, SUM))
    with pytest.raises(SourceError, match="running value"):
        normalize(graph_of(*op.results))
