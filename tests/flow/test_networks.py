"""The fusions that whole networks need, from ONNX: how many dispatches, and the right values."""

from dataclasses import replace
from pathlib import Path

import numpy as np
import pytest

from iree_spv import api, compiler
from iree_spv.choose.tuned import Tuned
from iree_spv.compiler import Options
from iree_spv.dtypes import DType
from iree_spv.flow.form import form_dispatches
from iree_spv.flow.layout import Layout
from iree_spv.flow.stage import coordinate
from iree_spv.index import variable
from iree_spv.link import link
from iree_spv.schedule.model import Schedule
from iree_spv.target import load_target
from tests.support.kernels import Fixed, check, run_poisoned
from tests.support.onnx_models import model, node, run_onnxruntime, specialize
from tools.bench.networks import NETWORKS, Network
from tools.fuzz.interpret import interpret_plan
from tools.fuzz.onnx_graphs import difference

AMPERE = load_target("nvidia-ampere")


def network(layers, channels=4, size=(8, 8)):
    return Network(layers, channels, size, size).build()


def graph_and_input(proto):
    read = api.read(proto)
    (shape,) = [parameter.shape for parameter in read.parameters]
    return read.specialize([shape], {}), np.random.default_rng(0).standard_normal(shape, "f4")


def dispatches(proto, target=AMPERE, **options):
    graph = compiler.rewrite(graph_and_input(proto)[0], Options(**options), Tuned(False, target))
    return form_dispatches(graph, target).dispatches


def temporaries(found):
    storages = dict.fromkeys(slot.storage for dispatch in found for slot in dispatch.slots)
    return [storage for storage in storages if storage.kind == "temporary"]


def assert_close(results, proto, image, tolerance):
    for actual, expected in zip(results, run_onnxruntime(proto, [image]), strict=True):
        assert np.linalg.norm(actual - expected) <= tolerance * np.linalg.norm(expected)


def run(device, proto, **options):
    """Compare with onnxruntime, and return the bundle."""
    graph, image = graph_and_input(proto)
    bundle = compiler.compile_graph(graph, device.target, Options(False, **options))
    assert_close(run_poisoned(device, bundle, [image]), proto, image, 1e-5)
    return bundle


def interpreted(proto, target=AMPERE):
    """The plan in f16, after comparing what the kernel interpreter makes of it."""
    graph, image = graph_and_input(proto)
    plan = compiler.plan(graph, target, Options(False, precision="f16"))
    assert_close(interpret_plan(plan, [image]), proto, image, 3e-3)
    return plan


def split_block(net):
    parts = net.halves(net.conv("image", 8, 1))
    parts.append(net.op("Add", parts[1], net.conv(parts[1], 4)))
    return net.conv(net.concat(*parts), 4, 1)


def half_a_split(net):
    kept, changed = net.halves(net.conv("image", 8, 1))
    return net.conv(net.concat(kept, net.conv(changed, 4)), 4, 1)


def dense_block(net):
    first = net.conv("image", 4, 1)
    second = net.conv(first, 3)
    third = net.conv(net.concat(first, second), 2, 1)
    return net.conv(net.concat(first, second, third), 4, 1)


def pooled(net):
    return net.conv(net.pool(net.conv("image", 8)), 4, 1)


def u_net(net):
    skip = net.conv("image", 3)
    return net.conv(net.concat(net.enlarge(net.conv(net.pool(skip), 8)), skip), 8)


def feature_pyramid(net):
    skip = net.conv("image", 4)
    return net.conv(net.concat(net.enlarge(net.conv(skip, 4, 3, 2)), skip), 4, 1)


def residual(net):
    x = net.conv("image", 5)
    return net.conv(net.op("Relu", net.op("Add", net.conv(x, 5, activation=None), x)), 2)


def activated_concat(net):
    parts = [net.conv("image", 8, size, activation=None) for size in (1, 3)]
    return net.conv(net.op("Tanh", net.concat(*parts)), 4, 1)


def pooled_concat(net):
    return net.conv(net.pool(net.concat(net.conv("image", 8), net.conv("image", 8))), 4, 1)


def overhanging_pool(net):
    x = net.op("MaxPool", net.conv("image", 8), kernel_shape=[3, 3], strides=[3, 3], ceil_mode=1)
    return net.conv(x, 4, 1)


def three_scales(net):
    half = net.conv("image", 8, 3, 2)
    quarter = net.enlarge(net.enlarge(net.conv(half, 8, 3, 2)))
    return net.conv(net.concat(net.enlarge(half), "image", quarter), 8)


BLOCKS = [split_block, half_a_split, dense_block, pooled, u_net, feature_pyramid, residual]
BLOCKS += [activated_concat, pooled_concat, three_scales]


def convolutions(proto):
    return sum(it.op_type == "Conv" for it in proto.graph.node)


@pytest.mark.parametrize("layers", [*BLOCKS, overhanging_pool])
def test_a_block_takes_one_dispatch_per_convolution(swiftshader, layers):
    proto = network(layers)
    assert len(run(swiftshader, proto).dispatches) == convolutions(proto)


@pytest.mark.parametrize("layers", BLOCKS)
def test_in_half_precision_each_activation_is_stored_once_in_whole_vectors(layers):
    proto = network(layers)
    found = interpreted(proto).flow.dispatches
    assert len(found) == convolutions(proto)
    assert {storage.dtype for storage in temporaries(found)} == {DType.f16}
    assert all(storage.shape[-1] % 8 == 0 for storage in temporaries(found))
    assert sum(it.flops for it in found) == sum(it.flops for it in dispatches(proto))


@pytest.mark.parametrize("layers", [split_block, pooled, u_net])
def test_winograd_keeps_the_fusions(swiftshader, layers):
    proto = network(layers)
    names = [it.name for it in run(swiftshader, proto, winograd="f2").dispatches]
    assert len(names) == convolutions(proto) + 2 * sum("multiply" in name for name in names) > 3


def test_a_layer_kept_in_f32_reads_an_f32_copy():
    found = dispatches(network(residual), precision="f16", keep_f32=["/conv2"])
    assert len(found) == 3
    assert [storage.dtype for storage in temporaries(found)] == [DType.f32, DType.f16]


def test_a_schedule_that_holds_no_window_gives_the_pool_a_dispatch(swiftshader):
    bundle = run(swiftshader, network(pooled, size=(7, 9)), strategy=Fixed(Schedule()))
    assert [it.name.endswith("pool_1") for it in bundle.dispatches] == [False, True, False]


def test_a_chain_of_concats_copies_each_part_once():
    def chain(net):
        x = net.conv("image", 4)
        for _ in range(100):
            x = net.concat(x, "image")
        return x

    found = dispatches(network(chain))
    assert sum(len(it.writes) * it.parallel_size for it in found) == 101 * 4 * 8 * 8
    assert len(found) <= 5 and not temporaries(found)


def test_a_concat_whose_reader_was_shared_out_takes_no_memory():
    def layers(net):
        first = net.conv("image", 4)
        return net.op("Tanh", net.concat(first, net.conv(first, 8)))

    assert [it.shape for it in temporaries(dispatches(network(layers)))] == [(1, 8, 8, 4)]


def resized(net):
    return net.conv(net.enlarge("image"), 5)


def activated(net):
    return net.conv(net.op("Relu", net.enlarge("image")), 5)


def broadcast(net):
    x = net.op("Reshape", "image", net.constant([1, 4, 3, 1, 5, 1], np.int64))
    x = net.op("Expand", x, net.constant([1, 4, 3, 2, 5, 2], np.int64))
    return net.conv(net.op("Reshape", x, net.constant([1, 4, 6, 10], np.int64)), 5)


def reflected(net):
    pads = net.constant([0, 0, 1, 1] * 2, np.int64)
    x = net.op("Pad", net.enlarge("image"), pads, mode="reflect")
    return net.op("Conv", x, net.constant(net.random.standard_normal((5, 4, 3, 3))))


@pytest.mark.parametrize("layers", [resized, activated, broadcast, reflected])
def test_upsampling_before_a_convolution_leaves_four_taps_of_nine(swiftshader, layers):
    proto = network(layers, size=(3, 5))
    (dispatch,) = run(swiftshader, proto).dispatches
    assert dispatch.flops == 2 * (5 * 6 * 10) * (4 * 4)


@pytest.mark.parametrize("name", ["input_gradient_stride2", "input_gradient_scatter_stride2"])
def test_a_strided_input_gradient_multiplies_no_inserted_zeros(swiftshader, name):
    read = api.read(Path(__file__).with_name(f"{name}.mlir"))
    graph = read.specialize([parameter.shape for parameter in read.parameters], {})
    data, weights = (np.random.default_rng(0).integers(1, 4, p.shape) for p in read.parameters)
    inputs = [np.where(data == data.flat[7], [np.inf] + [1] * 7, data), weights]
    bundle = check(swiftshader, graph, inputs=[array.astype("f4") for array in inputs])
    (dispatch,) = bundle.dispatches
    assert dispatch.flops <= 2 * (2 * 14 * 14 * 8) * (4 * 8)


@pytest.mark.parametrize("target", ["swiftshader", "nvidia-ampere"])
@pytest.mark.parametrize(
    "last",
    [
        node("Softmax", "c", axis=1),
        node("LogSoftmax", "c", axis=3),
        node("InstanceNormalization", "c,s,s"),
        node("GroupNormalization", "c,s,s", num_groups=2),
        node("LayerNormalization", "c,s", axis=3),
    ],
    ids=lambda last: last.op_type,
)
def test_a_normalisation_takes_one_dispatch(last, target):
    random = np.random.default_rng(0)
    constants = {"w": random.standard_normal((6, 2, 1, 1), "f4"), "s": np.arange(6, dtype="f4")}
    proto = model([node("Conv", "x,w", "c"), last], {"x": (2, 2, 5, 6)}, constants)
    image = random.standard_normal((2, 2, 5, 6), "f4")
    plan = compiler.plan(specialize(proto, [image]), load_target(target))
    assert len(plan.launches) == 1 + 1
    assert_close(interpret_plan(plan, [image]), proto, image, 1e-5)


def test_a_mean_that_the_source_takes_twice_is_taken_once(swiftshader):
    def normalised(net):
        first, second = (
            net.op("Sub", "image", net.op("ReduceMean", "image", axes=[2, 3])) for _ in range(2)
        )
        variance = net.op("ReduceMean", net.op("Mul", second, second), axes=[2, 3])
        return net.op("Div", first, net.op("Sqrt", variance))

    assert len(run(swiftshader, network(normalised)).dispatches) == 1


def test_the_mean_of_a_large_flat_image_does_not_drift(device):
    image = np.full((1, 3, 1024, 1024), 1000.1, "f4")
    graph = specialize(model([node("GlobalAveragePool", "x")], {"x": image}), [image])
    (means,) = run_poisoned(device, compiler.compile_graph(graph, device.target), [image])
    np.testing.assert_allclose(means, image[..., :1, :1], rtol=2e-6)


def test_automatic_winograd_yields_where_its_temporaries_would_not_fit():
    proto, target = (
        network(lambda net: net.conv("image", 64), 64, (32, 32)),
        load_target("lavapipe"),
    )
    assert len(dispatches(proto, target, winograd="auto")) == 3
    assert len(dispatches(proto, replace(target, max_allocation=2**19), winograd="auto")) == 1


def test_a_layout_can_block_and_pad_channels():
    channel, pixel = coordinate(0, 6), coordinate(1, 10)
    blocked = Layout((2, 10, 4), (channel // 4, pixel, channel % 4))
    block, lane, place = variable("block", 2), variable("lane", 4), variable("place", 10)
    assert blocked.offset([block * 4 + lane, place]) == block * 40 + place * 4 + lane
    with pytest.raises(AssertionError, match="blocked"):
        blocked.stride(0)
    assert blocked.box([4, 0], [2, 10]).offset([lane % 2, place]) == 40 + place * 4 + lane % 2


@pytest.mark.parametrize(
    ("name", "layers"),  # Convolutions, products, global pools and overlapping pools.
    [("resnet50", 56), ("mobilenet_v2", 54), ("denoiser", 16), ("upscaler", 10), ("detector", 40)],
)
def test_a_network_has_about_a_dispatch_per_layer(name, layers):
    graph, _ = graph_and_input(NETWORKS[name].build(NETWORKS[name].gpu_size))
    plan = compiler.plan(graph, AMPERE, Options(False, precision="f16"))
    assert len(plan.flow.dispatches) <= layers and len(plan.launches) <= layers + 2
    assert {storage.dtype for storage in temporaries(plan.flow.dispatches)} == {DType.f16}
    if name == "denoiser":
        storages = [slot.storage for it in plan.launches for slot in it.dispatch.slots]
        assert sum(s.size * s.dtype.itemsize for s in storages if s.data is None) <= 2100e6
        assert sum(it.dispatch.flops for it in plan.launches) <= 400e9
        bundle = link(name, plan.flow.inputs + plan.flow.outputs, plan.launches, plan.target)
        assert sum(it.size_bytes for it in bundle.buffers if it.kind == "temporary") <= 450e6


@pytest.mark.parametrize(
    "seeds", [range(12), pytest.param(range(12, 300), marks=pytest.mark.exhaustive)]
)
def test_random_networks_agree_with_onnxruntime(swiftshader, seeds):
    assert [fault for seed in seeds if (fault := difference(seed, swiftshader))] == []
