"""Random shapes under random legal schedules give the reference's values exactly."""

from random import Random

import numpy as np
import pytest

from iree_spv import ops
from iree_spv.compiler import Options, compile_graph, plan
from iree_spv.frontend.builder import read_symbols
from iree_spv.reference import evaluate
from iree_spv.runtime import Executable
from iree_spv.schedule.model import Role
from iree_spv.schedule.nest import distribute, fold
from iree_spv.target import load_target
from tools.fuzz.schedules import RandomSchedules

SEEDS = range(40)


def random_layer(seed):
    """A graph of one layer, and inputs that are small integers."""
    random, numbers = Random(seed), np.random.default_rng(seed)
    dtype = random.choice(("float32", "float32", "float32", "float16"))
    inputs = []

    def values(*shape):
        return numbers.integers(-3, 4, shape).astype(dtype)

    def argument(*shape):
        inputs.append(values(*shape))
        return ops.input(shape, "f" + dtype[-2:])

    def weights(*shape):
        return values(*shape) if random.random() < 0.7 else argument(*shape)

    def size(most):
        return random.choice((random.randint(1, most), random.randint(1, most // 4) * 4))

    kind = random.choice(("dense", "dense", "depthwise", "grouped", "matmul", "pool"))
    if kind == "matmul":
        depth = size(24)
        y = ops.matmul(argument(random.randint(1, 2), size(20), depth), weights(depth, size(20)))
        return read_symbols(ops.relu(y)).specialize([], {}), inputs
    groups = {"depthwise": size(12), "grouped": 2}.get(kind, 1)
    cin, cout = (1, 1) if kind == "depthwise" else (size(9), size(12))
    image = (random.randint(1, 2), groups * cin, random.randint(5, 12), random.randint(5, 12))
    if random.random() < 0.5:
        x = argument(*image)
    else:
        x = ops.permute(argument(image[0], *image[2:], image[1]), (0, 3, 1, 2))
    stride = (random.randint(1, 2), random.randint(1, 3))
    if kind == "pool":
        y = ops.max_pool2d(x, (2, 3), stride=stride, padding=1)
    else:
        w = weights(groups * cout, cin, random.randint(1, 3), random.randint(1, 3))
        padding = (random.randint(0, 4), random.randint(0, 2))
        dilation = (random.randint(1, 2), 1)
        y = ops.conv2d(x, w, values(groups * cout), stride, padding, dilation, groups)
    if random.random() < 0.5:
        y = ops.permute(ops.relu(y), (0, 2, 3, 1))
    return read_symbols(y).specialize([], {}), inputs


@pytest.mark.parametrize("seed", SEEDS)
def test_random_layer_under_a_random_schedule(device, seed):
    graph, inputs = random_layer(seed)
    bundle = compile_graph(graph, device.target, Options(strategy=RandomSchedules(seed)))
    with Executable(device, bundle) as executable:
        executable.poison()
        (actual,) = executable.run(inputs)
    np.testing.assert_array_equal(actual, evaluate(graph, inputs)[0])


def test_the_random_schedules_reach_every_mechanism():
    target, seen = load_target("swiftshader"), set()
    for seed in SEEDS:
        for step in plan(
            random_layer(seed)[0], target, Options(strategy=RandomSchedules(seed))
        ).launches:
            nest = fold(distribute(step.dispatch, step.schedule, target))
            seen |= step.schedule.to_json().keys()
            seen |= {role.value for role in Role if step.schedule.size(role) > 1}
            seen |= {"overhang" for axis in nest.axes if axis.extent % axis.tile}
            seen |= {"limit" for axis in nest.axes if axis.span > axis.tile}
            seen |= {"fewer workgroups than tiles" for axis in nest.parallel if axis.is_loop}
    assert seen >= {"overhang", "fewer workgroups than tiles", "pack", "broadcast", "stage", "halo"}
    assert seen >= {"workgroup", "subgroup", "invocation", "serial", "register", "vector", "peel"}
    assert "limit" in seen
