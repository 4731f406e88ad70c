"""The one count of shared memory and code, against the kernels that it describes."""

import itertools

import numpy as np
import onnx.parser
import pytest

import iree_spv
from iree_spv import ops, planner
from iree_spv.choose import rules
from iree_spv.compiler import Options, plan
from iree_spv.errors import ConfigError
from iree_spv.schedule.model import Schedule, axis
from iree_spv.schedule.resources import Resources
from iree_spv.schedule.tiling import Tiling
from iree_spv.target import load_target, target_names
from tests.support.kernels import graph_of, integers, layer, steps

GRAPHS = {
    "halo": lambda: layer((30, 44), cin=24, cout=40, dtype="float16"),
    "strided": lambda: layer((29, 29), cin=5, cout=33, stride=2),
    "team": lambda: layer((3, 3), cin=700, cout=20, kernel=1, pad=0, dtype="float16"),
    "pooled": lambda: graph_of(
        ops.max_pool2d(
            ops.conv2d(ops.input((1, 16, 34, 34), "f16"), integers(32, 16, 3, 3, dtype="float16")),
            2,
        )
    ),
    "long sum": lambda: graph_of(ops.matmul(ops.input((3, 9001)), ops.input((9001, 1)))),
}


@pytest.mark.parametrize("target", ["nvidia-ampere", "vulkan-baseline"])
@pytest.mark.parametrize("name", GRAPHS)
def test_shared_memory_is_counted_to_the_byte(name, target):
    profile = load_target(target)
    dispatch = steps(GRAPHS[name](), target=target)[0].chosen_for
    candidates, used = rules.candidates(dispatch, profile), 0
    for schedule in candidates[:: max(len(candidates) // 8, 1)]:
        try:
            launch = planner.Planner(profile).apply(dispatch, schedule, "rule")[0]
        except ConfigError as error:
            assert "shared memory" not in str(error)
            continue
        counted = Resources([Tiling(launch.dispatch, schedule, profile)]).shared_bytes
        assert launch.lowered.shared_bytes == counted, schedule
        used += counted
    assert used


@pytest.mark.parametrize("name", GRAPHS)
def test_a_table_of_schedules_is_priced_as_each_is_alone(name):
    target = load_target("nvidia-ampere")
    dispatch = steps(GRAPHS[name](), target=target.name)[0].chosen_for
    candidates = rules.candidates(dispatch, target)[::7]
    alone = [rules.estimate(dispatch, schedule, target) for schedule in candidates]
    np.testing.assert_allclose(rules.estimates(dispatch, candidates, target), alone)
    ranked = (it for it in rules.rule_schedules(dispatch, target) if it.pack == candidates[0].pack)
    prices = [rules.estimate(dispatch, it, target) for it in itertools.islice(ranked, 25)]
    assert np.all(np.diff(prices) >= -1e-9 * prices[0])


def test_the_rules_propose_nothing_that_outgrows_shared_memory(monkeypatch):
    lowered, lower = [], planner.lower
    monkeypatch.setattr(planner, "lower", lambda *given: lowered.append(given) or lower(*given))
    graph = layer((14, 14), cin=256, cout=256, dtype="float16")
    assert len(plan(graph, load_target("nvidia-ampere"), Options()).launches) == len(lowered)


def test_a_schedule_that_unrolls_too_much_code_is_refused():
    x = ops.input((64, 64))
    for _ in range(4):
        x = ops.sigmoid(x)
    whole = Schedule((axis("d0", register=64), axis("d1", register=64)))
    with pytest.raises(ConfigError, match=r"about [\d,]+ operations; the limit is 40,000"):
        steps(graph_of(x), whole)


@pytest.mark.parametrize("target", target_names())
def test_a_small_pool_with_indices_is_not_unrolled_whole(target):
    pool = onnx.parser.parse_model(
        """<ir_version: 10, opset_import: ["": 21]>
        pool (float[1,5,16,16] x) => (int64[1,5,8,8] at, float[1,5,8,8] y) {
            s = Sigmoid(x)
            y, at = MaxPool<kernel_shape=[2,2], strides=[2,2]>(s)
        }"""
    )
    program = iree_spv.compile(pool, target=target, cache=False)
    assert max(len(dispatch.spirv) for dispatch in program.dispatches) < 100_000
