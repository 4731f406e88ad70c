import numpy as np

from iree_spv.ir import build, expr
from iree_spv.ir.graph import Constant, Input
from iree_spv.rewrites import fold_constants
from iree_spv.rewrites.constants import known_value
from tests.support.graphs import (
    assert_same_values,
    convolution,
    f32,
    graph_of,
    names,
    random_op,
    small_integers,
    zero_pad,
)


def ramp(*shape):
    return build.constant(np.arange(np.prod(shape), dtype=np.float32).reshape(shape), "weights")


def test_weights_are_reshaped_and_transposed_without_a_copy():
    weights = ramp(4, 18)
    moved = build.transpose(build.reshape(weights, (4, 2, 3, 3)), [2, 3, 1, 0])
    graph = graph_of(convolution(Input((1, 5, 5, 2), f32), moved))
    (op,) = fold_constants(graph).ops
    folded = op.inputs[1].tensor
    assert np.shares_memory(folded.data, weights.data)
    assert folded.name == "weights"
    assert_same_values(graph, fold_constants(graph))


def test_a_fill_of_any_size_becomes_a_splat():
    filled = build.fill(build.splat(expr.const(3, f32)), (40_000, 50_000))
    doubled = build.elementwise(lambda x: expr.apply("addf", x, x), filled)
    result = fold_constants(graph_of(doubled)).results[0].tensor
    assert result.is_splat
    assert result.data[39_999, 7] == 6


def test_what_would_grow_much_stays_an_op():
    shape = (9, 9, 4)
    spread = build.compute("spread", shape, [build.broadcast_access(ramp(4), shape)], lambda x: x)
    padded = zero_pad(build.splat(expr.const(1, f32), (30, 30)), [1, 1])
    graph = graph_of(spread, padded, zero_pad(ramp(30, 30), [1, 1]))
    assert names(fold_constants(graph)) == ["spread", "tensor.pad"]
    assert_same_values(graph, fold_constants(graph))


def test_heavy_work_is_left_to_the_device():
    graph = graph_of(convolution(ramp(1, 30, 30, 64), ramp(3, 3, 64, 64)))
    assert fold_constants(graph) is graph


def test_random_ops_on_constants_keep_their_values():
    folded = 0
    for seed in range(300):
        rng = np.random.default_rng(seed)
        op = random_op(rng)
        fixed = [tensor for tensor in op.tensors if rng.random() < 0.85]
        op = op.with_tensors({t: build.constant(np.array(small_integers(rng, t))) for t in fixed})
        graph = graph_of(*op.results)
        after = fold_constants(graph)
        folded += isinstance(after.results[0].tensor, Constant)
        assert_same_values(graph, after)
    assert 100 < folded < 300


def test_known_values_see_through_views_but_not_inputs():
    weights = ramp(2, 3)
    np.testing.assert_array_equal(known_value(build.transpose(weights, [1, 0])), weights.data.T)
    assert known_value(build.concat([weights, Input((2, 3), f32)], 0)) is None


def test_a_grid_of_anchors_is_worked_out_while_compiling():
    def spread(vector):
        return build.compute("spread", (20, 20), [build.broadcast_access(vector, (20, 20))], same)

    def same(x):
        return x

    def halved(tensor):
        return build.elementwise(lambda x: expr.apply("mulf", x, expr.const(0.5, f32)), tensor)

    columns, rows = spread(ramp(20)), spread(ramp(20, 1))
    anchors = halved(build.concat([build.reshape(x, (400, 1)) for x in (columns, rows)], 1))
    graph = graph_of(anchors, halved(columns))
    after = fold_constants(graph)
    assert isinstance(after.results[0].tensor, Constant)
    (op,) = after.ops  # What only repeats is computed too, but stored once.
    assert (op.body[0].op, op.inputs[0].tensor.size) == ("arg", 20)
    assert_same_values(graph, after)
