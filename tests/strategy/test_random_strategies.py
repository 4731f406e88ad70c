"""A seeded random strategy gives the reference's values on the device, or is refused."""

import contextlib
from random import Random

import numpy as np
import pytest

from iree_spv import CodegenStrategy, ops
from iree_spv.errors import ConfigError, SourceError
from tests.support import kernels
from tests.support.graphs import WINDOWED, graph_of, named_op, random_op
from tests.support.kernels import integers
from tests.support.strategies import assert_right

pytestmark = pytest.mark.filterwarnings("ignore::iree_spv.CompileWarning")


def random_graph(random):
    kind = random.choice(["named", "named", "layer", "layer", "matmul", "network"])
    if kind == "named":
        return graph_of(named_op(random.choice(WINDOWED), random.choice(["", "h", "w"])).result)
    if kind == "matmul":
        m, n, k = (random.randint(1, 20) for _ in range(3))
        return kernels.graph_of(ops.relu(ops.matmul(ops.input((m, k)), integers(k, n))))
    height, width, inputs, outputs = (random.randint(3, 12) for _ in range(4))
    x = ops.input((random.randint(1, 2), inputs, height, width))
    w = integers(outputs, inputs, random.randint(1, 3), 3)
    y = ops.conv2d(ops.relu(x), w, integers(outputs), random.randint(1, 2), random.randint(1, 2))
    return kernels.graph_of(ops.max_pool2d(y, 2, padding=1) if kind == "network" else ops.relu(y))


def random_strategy(random, op, lanes):
    def chance(share):
        return random.random() < share

    def anchor():
        return op.name if chance(0.5) else None

    def some_counts():
        return {name: random.randint(1, 3) for name in loops if chance(0.15)}

    strategy, loops = CodegenStrategy(), {loop.name: loop.is_reduction for loop in op.loops}
    order = random.sample(range(len(loops)), len(loops))
    strategy = strategy.interchange_if(chance(0.3), order, anchor())
    for fused, is_reduction in (("rows", False), ("depth", True)):
        members = [name for name in loops if loops[name] == is_reduction and chance(0.7)]
        if members and chance(0.25):
            strategy = strategy.fuse_loops(**{fused: members})
            loops = {x: kind for x, kind in loops.items() if x not in members}
            loops[fused] = is_reduction
    sizes = dict.fromkeys(random.sample(list(loops), min(len(loops), 3)), 1)
    for level, share in (("register", 0.3), ("invocation", 0.7)):
        if chance(share):
            sizes = {name: size * random.choice([1, 1, 2, 3, 4]) for name, size in sizes.items()}
            counts = some_counts() if level == "invocation" else {}
            strategy = strategy.tile(level, sizes, counts=counts, anchor=anchor())
    if has_subgroups := chance(0.25):
        sizes[random.choice(list(sizes))] *= lanes
        strategy = strategy.tile("subgroup", sizes, counts=some_counts(), anchor=anchor())
    sizes = {x: size * random.choice([1, 2, 3]) + chance(0.15) for x, size in sizes.items()}
    tile_if = strategy.tile_and_fuse_if if chance(0.3) else strategy.tile_if
    return (
        tile_if(chance(0.8), "workgroup", sizes, counts=some_counts(), anchor=anchor())
        .vectorize_if(chance(0.5), anchor=anchor())
        .promote_if(chance(0.35), halo=chance(0.4), prefetch=chance(0.2), anchor=anchor())
        .broadcast_if(chance(0.7 if has_subgroups else 0.05), anchor=anchor())
        .pad_if(chance(0.5), anchor=anchor())
        .peel_if(chance(0.3), anchor())
        .generalize_if(chance(0.3), anchor())
        .decompose_if(chance(0.4), anchor())
    )


def is_accepted(device, seed):
    random = Random(seed)
    graph = random_graph(random)
    main = max(graph.ops, key=lambda op: len(op.loops))
    strategy = random_strategy(random, main, device.target.subgroup_size or 1)
    try:
        assert_right(device, strategy, graph)
    except ConfigError as error:
        assert "linalg." in str(error), "a refusal names the op"
        return False
    return True


def test_random_strategies(device, driver):
    seeds = [f"{driver} {number}" for number in range(12)]
    assert sum(is_accepted(device, seed) for seed in seeds) >= len(seeds) // 2


def test_ops_with_any_maps_and_bodies(swiftshader):
    """These include scatters, whose loops are replaced, and sums whose order matters."""
    accepted = 0
    for seed in range(30):
        op = random_op(np.random.default_rng(seed), overrun=False)
        if op.loops:
            strategy = random_strategy(Random(seed), op, 4)
            with contextlib.suppress(ConfigError, SourceError):
                assert_right(swiftshader, strategy, graph_of(*op.results))
                accepted += 1
    assert accepted >= 10


@pytest.mark.exhaustive
def test_many_random_strategies(swiftshader):
    assert sum(is_accepted(swiftshader, seed) for seed in range(300)) >= 150
