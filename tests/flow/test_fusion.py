"""Which ops share a dispatch, and that the values stay right when they do."""

import cProfile
import pstats
from functools import partial

import numpy as np
import pytest

from iree_spv import compiler, ops
from iree_spv.choose.tuned import Tuned
from iree_spv.dtypes import DType
from iree_spv.flow.fuse import fuse
from iree_spv.ir import build, expr
from iree_spv.ir.graph import Graph, Input, Port
from iree_spv.target import load_target
from tests.support.kernels import check, graph_of, integers, layer, steps


def temporaries(bundle):
    return [buffer for buffer in bundle.buffers if buffer.kind == "temporary"]


def conv(x, channels, **options):
    return ops.conv2d(
        x, integers(channels, x.shape[1], 3, 3), integers(channels), padding=1, **options
    )


def rows_summed(x):
    return build.reduce(x, [2], build.splat(expr.const(0, DType.f32), x.shape[:2]), "addf")


@pytest.mark.parametrize("groups", [1, 2, 8])
def test_pad_convolution_bias_and_activation_are_one_dispatch(swiftshader, groups):
    bundle = check(swiftshader, layer(groups=groups))
    assert len(bundle.dispatches) == 1
    assert not temporaries(bundle)


def test_a_residual_block_is_two_dispatches_in_one_layout(swiftshader):
    x = ops.input((1, 4, 6, 5))
    bundle = check(swiftshader, graph_of(ops.relu(conv(ops.relu(conv(x, 7)), 4) + x)))
    assert len(bundle.dispatches) == 2
    assert [buffer.shape for buffer in temporaries(bundle)] == [(1, 6, 5, 7)]


def test_a_value_used_twice_in_one_epilogue_stays_in_registers(swiftshader):
    y = conv(ops.input((1, 4, 6, 5)), 4)
    assert len(check(swiftshader, graph_of(y * ops.relu(y))).dispatches) == 1


def test_a_cheap_producer_is_computed_under_the_pad(swiftshader):
    graph = graph_of(conv(ops.input((1, 4, 6, 5)) + 1.0, 4))  # The padding must stay 0, not 1.
    assert len(check(swiftshader, graph).dispatches) == 1


def test_a_costly_producer_is_not_recomputed_for_every_tap():
    assert len(steps(graph_of(conv(ops.sigmoid(ops.input((1, 4, 6, 5))), 4)))) == 2


@pytest.mark.parametrize(
    "view",
    [
        lambda t: build.transpose(t, [1, 0]),
        lambda t: build.reshape(t, [4, 15]),
        lambda t: build.transpose(build.reshape(t, [3, 2, 10]), [2, 0, 1]),
        lambda t: build.extract_slice(t, [1, 2], [2, 3], [3, 2]),
        lambda t: build.extract_slice(t, [5, 9], [6, 4], [-1, -2]),
    ],
)
def test_a_consumer_fuses_behind_any_one_to_one_view(swiftshader, view):
    x = Input((6, 10, 3), DType.f32)
    y = build.elementwise(lambda v: expr.apply("negf", v), view(rows_summed(x)))
    graph = Graph("main", (Port("x", x),), (Port("y", y),))
    assert len(check(swiftshader, graph).dispatches) == 1


def test_a_padded_reduction_is_not_taken_for_one_to_one(swiftshader):
    x = Input((6, 10, 3), DType.f32)
    y = build.pad(rows_summed(x), [1, 0], [0, 2], build.splat(expr.const(7, DType.f32)))
    assert len(check(swiftshader, Graph("main", (Port("x", x),), (Port("y", y),))).dispatches) == 2


def test_results_may_be_inputs_repeats_and_intermediates(swiftshader):
    x = ops.input((1, 4, 6, 5))
    y = conv(x, 4)
    bundle = check(swiftshader, graph_of(x, y, conv(y, 3), y))
    assert not temporaries(bundle)


def test_temporaries_share_memory_and_equal_kernels_share_a_shader(swiftshader):
    y = ops.input((1, 4, 5, 5))
    for k in range(6):
        y = ops.conv2d(y, integers(4, 4, 1, 1, seed=k))
    bundle = check(swiftshader, graph_of(y))
    assert [buffer.size_bytes for buffer in temporaries(bundle)] == [512 + 400]
    assert len({dispatch.shader for dispatch in bundle.dispatches}) == 3
    assert [dispatch.barrier for dispatch in bundle.dispatches] == [False] + [True] * 5


def test_a_half_precision_sum_is_rounded_once(swiftshader):
    graph = graph_of(ops.matmul(ops.input((1, 4096), "f16"), ops.input((4096, 1), "f16")))
    check(swiftshader, graph, inputs=[np.ones((1, 4096), "float16"), np.ones((4096, 1), "float16")])


def test_a_long_chain_is_cut_so_that_fusing_it_takes_linear_time():
    x = ops.input((8,))
    for _ in range(400):
        x = ops.relu(x * 1.5)
    groups = fuse(graph_of(x), load_target("swiftshader")).groups
    assert len(groups) > 1
    assert max(group.complexity for group in groups) <= 600


def test_the_work_on_a_wide_concat_grows_in_proportion():
    def calls(width):
        x = Input((1, 8), DType.f32)
        factors = (expr.const(k + 2, DType.f32) for k in range(width))
        parts = [build.elementwise(partial(expr.apply, "mulf", it), x) for it in factors]
        graph = Graph("main", (Port("x", x),), (Port("y", build.concat(parts, 0)),))
        target = load_target("swiftshader")
        with cProfile.Profile() as profile:
            fuse(compiler.rewrite(graph, compiler.Options(), Tuned(False, target)), target)
        return pstats.Stats(profile).total_calls

    calls(4)  # Fills the caches.
    assert calls(384) < 2.04 * calls(192)
