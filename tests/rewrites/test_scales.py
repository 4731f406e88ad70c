from functools import partial

import numpy as np
import pytest

from iree_spv.dtypes import DType
from iree_spv.ir import build, expr, named
from iree_spv.ir.graph import Constant, Empty, Input
from iree_spv.reference import evaluate
from iree_spv.rewrites import fold_constants, fold_scales, mark_amplified
from tests.support.graphs import assert_same_values, convolution, f32, graph_of


def positive(*shape, seed=0, dtype=np.float32):
    return build.constant(np.random.default_rng(seed).uniform(0.5, 2, shape).astype(dtype))


def binary(op, left, right):
    return build.elementwise(partial(expr.apply, op), left, right)


def relu(x):
    return expr.apply("maximumf", x, expr.const(0, f32))


def normalise(x, mean, variance, gamma, beta):
    deviation = expr.apply("sqrt", expr.apply("addf", variance, expr.const(1e-5, f32)))
    unit = expr.apply("divf", expr.apply("subf", x, mean), deviation)
    return expr.apply("addf", expr.apply("mulf", gamma, unit), beta)


def batch_norm(x, *channels, body=normalise):
    return build.elementwise(body, x, *(positive(*channels, seed=k) for k in range(4)))


def layer(weights=None, start=None):
    return convolution(Input((2, 6, 7, 3), f32), weights or positive(3, 3, 3, 6), start, label="c1")


def arithmetic_after_the_sum(graph):
    after = fold_constants(fold_scales(graph))
    assert_same_values(graph, after, 2e-6)
    first = next(k for k, op in enumerate(after.ops) if any(x.is_reduction for x in op.loops))
    return [e.op for op in after.ops[first + 1 :] for e in expr.walk(op.body) if e.args]


@pytest.mark.parametrize("start", [None, positive(2, 4, 5, 6), Input((2, 4, 5, 6), f32)])
def test_batch_norm_goes_into_the_weights_and_the_initial_value(start):
    graph = graph_of(batch_norm(layer(start=start), 6))
    assert arithmetic_after_the_sum(graph) == []
    assert fold_scales(graph).results[0].tensor.op.label == "c1"


def test_an_activation_in_the_same_body_remains():
    normalised = batch_norm(layer(), 6, body=lambda *operands: relu(normalise(*operands)))
    assert arithmetic_after_the_sum(graph_of(normalised)) == ["maximumf"]


def test_through_a_reshape_after_a_grouped_convolution():
    operands = [Input((2, 3, 2, 6, 7), f32), positive(3, 4, 2, 3, 3)]
    op = named.ROWS["linalg.conv_2d_ngchw_gfchw"].build(operands, Empty((2, 3, 4, 4, 5), f32))
    graph = graph_of(batch_norm(build.reshape(op.result, (2, 12, 4, 5)), 12, 1, 1))
    assert arithmetic_after_the_sum(graph) == []


def test_through_transposes_of_the_weights_and_the_result():
    weights = build.transpose(positive(6, 3, 3, 3), [2, 3, 1, 0])
    graph = graph_of(batch_norm(build.transpose(layer(weights), [0, 3, 1, 2]), 6, 1, 1))
    assert arithmetic_after_the_sum(graph) == []


def test_random_chains_keep_their_values_and_per_channel_ones_vanish():
    for seed in range(60):
        rng = np.random.default_rng(seed)
        x, others, foldable = layer(), [], True
        for step in range(rng.integers(1, 5)):
            op = rng.choice(["addf", "subf", "mulf", "divf"])
            shape = [(6,), (6,), (6,), (), (5, 1), (2, 4, 5, 6)][rng.integers(6)]
            factor, swap = positive(*shape, seed=step), op != "divf" and rng.random() < 0.3
            if rng.random() < 0.1:
                others.append(x)
            foldable &= len(shape) < 2 and not others
            x = binary(op, factor, x) if swap else binary(op, x, factor)
        assert (arithmetic_after_the_sum(graph_of(x, *others)) == []) == foldable


def test_a_scale_that_depends_on_the_position_follows_it_through_a_transpose():
    turned = build.transpose(layer(), [0, 3, 1, 2])
    channel = expr.convert(expr.position(build.point(turned.shape)[1] + 1), f32)
    scaled = build.elementwise(lambda x: expr.apply("mulf", x, channel), turned)
    assert arithmetic_after_the_sum(graph_of(scaled)) == []


def test_the_folded_initial_value_is_stored_per_channel():
    graph = fold_constants(fold_scales(graph_of(batch_norm(layer(), 6))))
    sizes = [t.size for op in graph.ops for t in op.tensors if isinstance(t, Constant)]
    assert sorted(sizes) == [6, 3 * 3 * 3 * 6]


def scaled_by(value):
    return binary("mulf", layer(), build.constant(np.full(6, value, np.float32)))


def halves():
    weights = positive(3, 3, 3, 6, dtype=np.float16)
    return convolution(Input((2, 6, 7, 3), DType.f16), weights)


@pytest.mark.parametrize(
    "result",
    [
        scaled_by(np.inf),
        scaled_by(np.nan),
        scaled_by(3e38),
        batch_norm(layer(Input((3, 3, 3, 6), f32)), 6),
        binary("mulf", layer(), Input((6,), f32)),
        binary("divf", positive(6), layer()),
        binary("mulf", layer(), positive(3, 1, 1, 1, 6)),
        binary("mulf", build.extract_slice(layer(), [0] * 4, [2, 4, 5, 3], [1] * 4), positive(3)),
        binary("mulf", halves(), positive(6, dtype=np.float16)),
        batch_norm(layer(), 6, body=lambda x, *c: expr.apply("mulf", x, normalise(x, *c))),
        build.elementwise(lambda x, bias: relu(expr.apply("addf", x, bias)), layer(), positive(6)),
    ],
)
def test_what_cannot_or_need_not_fold_is_left(result):
    graph = graph_of(result)
    assert fold_scales(graph) is graph


def select_by(predicate, x, bound, *choices):
    return expr.select(expr.compare(predicate, x, expr.const(bound, f32)), *choices)


STEPS = {
    "floor": lambda x: expr.apply("floor", x),
    "cast": lambda x: expr.convert(x, DType.i32),
    "threshold": lambda x: select_by("oge", x, 1, expr.const(1, f32), expr.const(0, f32)),
}


@pytest.mark.parametrize("step", STEPS)
@pytest.mark.parametrize("is_one_op", [False, True])
def test_a_division_before_a_step_stays_exact(step, is_one_op):
    def stepped(x):
        return STEPS[step](relu(x))

    def divided(x):
        return expr.apply("divf", x, expr.const(41, f32))

    ones = build.constant(np.ones((1, 1, 2, 2), np.float32))
    y = convolution(Input((1, 15, 17, 2), f32), ones)
    for body in [lambda x: stepped(divided(x))] if is_one_op else [divided, relu, stepped]:
        y = build.elementwise(body, y)
    whole = np.arange(1, 256, dtype=np.float32).reshape(1, 15, 17, 1)
    (got,) = evaluate(
        fold_constants(fold_scales(mark_amplified(graph_of(y)))), [whole * np.float32([41, 0])]
    )
    assert (got == (1 if step == "threshold" else whole)).all()


@pytest.mark.parametrize(
    ("after", "folds"),
    [
        (lambda x: select_by("ugt", x, 6, expr.const(6, f32), x), True),
        (lambda x: STEPS["floor"](expr.apply("exp", x)), False),
    ],
    ids=["clamp", "step"],
)
def test_a_scale_is_folded_unless_a_step_sees_it_layers_later(after, folds):
    y = build.elementwise(after, convolution(batch_norm(layer(), 6), positive(1, 1, 6, 2)))
    folded = fold_constants(fold_scales(mark_amplified(graph_of(y))))
    assert ("divf" not in [e.op for op in folded.ops for e in expr.walk(op.body)]) == folds
