"""The set-up leaves on the device the very bytes that a bundle for one target would hold."""

from dataclasses import replace

import numpy as np
import pytest

from iree_spv import api, compiler, ops
from iree_spv.bundle.verify import verify
from iree_spv.frontend.builder import read_symbols
from iree_spv.kernel.interpreter import interpret_partly
from iree_spv.runtime import Executable
from iree_spv.target import load_target
from iree_spv.variants import gathers, store
from tests.lower.test_random_schedules import random_layer
from tests.support.fully_convolutional import Net, image
from tools.fuzz.schedules import RandomSchedules

GPUS = ["nvidia-ampere", "vulkan-baseline"]


def packed_for(graph, targets, options):
    """Each target's own bundle, and its variant."""
    shared, singles, variants = store.Store(), [], []
    for target in targets:
        plan = compiler.plan(graph, target, options)
        singles.append(single := compiler.linked(graph, plan, options))
        found = list(gathers.gathers_of(single, plan.launches, target))
        variants.append(shared.with_packing(single, found))
    return list(zip(singles, shared.complete(variants), strict=True))


def assert_same_constants(device, single, variant):
    numbers = [k for k, it in enumerate(single.buffers) if it.kind == "constant"]
    if not numbers:
        return
    verify(variant.setup)
    with Executable(device, variant.setup) as executable:
        executable.poison()
        made = dict(zip(numbers, executable.run([]), strict=True))
    for it in (it for each in single.dispatches for it in each.bindings if it.buffer in made):
        ours, theirs = (
            array.tobytes()[it.offset : it.offset + it.size]
            for array in (made[it.buffer], single.buffers[it.buffer].data)
        )
        assert ours == theirs


def stored_share(pairs):
    """The weights of all variants, over those of the smallest bundle for one target."""
    sizes = [sum(it.size_bytes for it in one.buffers if it.kind == "constant") for one, _ in pairs]
    return sum(it.size_bytes for it in pairs[0][1].weights) / min(sizes)


def network():
    """Odd channels, which GPUs pad; a depthwise layer; and more operands than four bindings."""
    n = Net()
    y = n.op("PRelu", n.conv("x", 3, 42), n.random.normal(size=(42, 1, 1)))
    y = n.op("Relu", n.conv(y, 42, 60))
    z = n.op("Conv", y, n.random.normal(size=(60, 1, 3, 3)) / 3, group=60, pads=[1] * 4)
    return n.model(n.op("Add", n.conv(z, 60, 60, 1), y), inputs={"x": (1, 3, 8, 8)})


@pytest.mark.parametrize(
    ("precision", "winograd"),
    [
        ("f16", "off"),
        ("int8", "off"),
        *(
            pytest.param(*it, marks=pytest.mark.exhaustive)
            for it in [("f32", "off"), ("f32", "f4"), ("f16", "f2")]
        ),
    ],
)
def test_a_networks_weights_are_stored_once(swiftshader, precision, winograd):
    source = network()
    if precision == "int8":
        from tools.bench.quantized import quantize

        source, precision = quantize(source, "qdq"), "f32"
    options = compiler.Options(precision=precision, winograd=winograd)
    pairs = packed_for(api.graph_of(api.read(source)), map(load_target, GPUS), options)
    assert stored_share(pairs) < 1.15
    for pair in pairs:
        assert_same_constants(swiftshader, *pair)


@pytest.mark.parametrize(
    "seeds", [range(12), pytest.param(range(12, 400), marks=pytest.mark.exhaustive)]
)
def test_random_schedules(lavapipe, seeds):
    for seed in seeds:
        options = compiler.Options(strategy=RandomSchedules(seed))
        (pair,) = packed_for(random_layer(seed)[0], [lavapipe.target], options)
        assert_same_constants(lavapipe, *pair)


def test_every_size_of_element(device):
    dtypes = {"i8": "i1", "f16": "f2", "f32": "f4", "i64": "i8", "f64": "f8"}
    values = np.random.default_rng(0).integers(-99, 99, (7, 5))
    values[5:], values[:, 3:] = 0, 0  # So that the stored tensor is a smaller one.
    sums = [ops.input((7, 5), name) + values.astype(it) for name, it in dtypes.items()]
    graph = read_symbols(sums).specialize([], {})
    (pair,) = packed_for(graph, [load_target("lavapipe")], compiler.Options())
    assert_same_constants(device, *pair)


def test_the_kernel_has_no_race_and_stays_within_its_bindings(monkeypatch):
    """Software drivers would forgive both."""
    y = ops.conv2d(ops.input((1, 21, 6, 6)), image(13, 21, 3, 3)) + image(1, 13, 1, 1)
    options = compiler.Options(precision="f16")
    pairs = packed_for(read_symbols(y).specialize([], {}), map(load_target, GPUS), options)
    for single, variant in pairs:
        constants = (it for it in single.buffers if it.kind == "constant")
        contents = [it.data.tobytes() for it in (*variant.weights, *constants)]
        assert variant.packing
        for dispatch in variant.packing:
            bound = [contents[it.buffer][it.offset :][: it.size] for it in dispatch.bindings]
            names = ("_JOBS", "_VIEWS", "_SOURCE", "_PACKED")
            for name, it in zip(names, dispatch.bindings, strict=True):
                monkeypatch.setattr(store, name, replace(getattr(store, name), size=it.size // 4))
            kernel = replace(store._kernel(), workgroup_count=dispatch.workgroup_count)
            *arrays, wanted = (np.frombuffer(it + bytes(-len(it) % 16), "i4") for it in bound)
            ((made, _),) = interpret_partly(kernel, arrays)
            np.testing.assert_array_equal(made, wanted)


def test_weights_beyond_one_binding_and_one_allocation(swiftshader, monkeypatch):
    for module in (gathers, store):
        monkeypatch.setattr(module, "PORTABLE_RANGE", 2**13)
    monkeypatch.setattr(store, "_ANY_DEVICE", replace(store._ANY_DEVICE, max_allocation=2**15))
    y = ops.matmul(ops.input((4, 96)), image(96, 100))
    graph = read_symbols(y * image(20, 4, 100)).specialize([], {})
    small = replace(swiftshader.target, max_buffer_range=2**14)
    pairs = packed_for(graph, [swiftshader.target, small], compiler.Options())
    assert stored_share(pairs) < 1.1 and len(pairs[0][1].weights) > 1
    for single, variant in pairs:
        assert max(it.bindings[-1].size for it in variant.packing) <= 2**13
        assert_same_constants(swiftshader, single, variant)


def test_a_layout_that_views_cannot_describe_is_stored_as_it_is(swiftshader, monkeypatch):
    monkeypatch.setattr(gathers, "_digits", lambda offsets: [gathers.Digit(len(offsets), 2, 1)])
    graph = read_symbols(ops.matmul(ops.input((8, 64)), image(64, 64))).specialize([], {})
    pairs = packed_for(graph, [swiftshader.target, load_target("apple-m")], compiler.Options())
    assert stored_share(pairs) > 1.9
    assert_same_constants(swiftshader, *pairs[0])
