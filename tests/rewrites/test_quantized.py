"""Quantized models run on bytes. The tests start from ONNX as onnxruntime's quantizer writes it."""

import functools

import numpy as np
import pytest

import iree_spv
from iree_spv import compiler, reference, rewrites
from iree_spv.dtypes import DType
from iree_spv.ir import build
from iree_spv.ir.graph import Input
from iree_spv.ir.named import ROWS
from iree_spv.reference.verdict import judge
from iree_spv.target import load_target
from tests.support import needs
from tests.support.graphs import graph_of
from tests.support.onnx_models import model, node, run_onnxruntime, specialize

QuantType = needs.module("onnxruntime.quantization").QuantType
Network = needs.module("tools.bench.networks").Network
quantize = needs.module("tools.bench.quantized").quantize

IMAGE = np.random.default_rng(1).standard_normal((1, 3, 10, 14), np.float32)
TYPES = {
    "signed": {"activation_type": QuantType.QInt8},
    "unsigned": {"activation_type": QuantType.QUInt8, "per_channel": False},
    "unsigned weights": {"activation_type": QuantType.QUInt8, "weight_type": QuantType.QUInt8},
}


def _classifier(net):
    x = net.pool(net.conv("image", 8), 3, 2, 1)
    y = net.conv(net.conv(x, 8, groups=8, activation="relu6"), 16, 1, activation=None)
    x = net.op("Relu", net.op("Add", y, net.conv(x, 16, groups=2, activation=None)))
    return net.classify(x)


def _unet(net):
    skip = net.conv("image", 8, activation="silu")
    x = net.enlarge(net.conv(net.pool(skip), 12))
    return net.conv(net.concat(x, skip), 4, activation=None)


@functools.cache
def quantized(layers, form, types):
    return quantize(Network(layers, 3, (), ()).build(IMAGE.shape[2:]), form, **TYPES[types])


def dispatches(graph):
    return compiler.plan(graph, load_target("nvidia-ampere")).flow.dispatches


def products(graph):
    return [d.product for d in dispatches(graph) if d.product]


def random_bytes(dtype, *shape):
    return np.random.default_rng(shape).integers(0, 256, shape).astype(dtype)


every_model = pytest.mark.parametrize(
    "kind",
    [
        (x, form, types)
        for x in (_classifier, _unet)
        for form in ("qdq", "qoperator")
        for types in TYPES
    ],
    ids=lambda kind: f"{kind[0].__name__} {kind[1]} {kind[2]}",
)


@every_model
def test_the_rewritten_graph_agrees_with_onnxruntime(kind):
    graph = specialize(quantized(*kind), [IMAGE])
    (expected,) = run_onnxruntime(quantized(*kind), [IMAGE])
    (got,) = reference.evaluate(rewrites.lower_quantized(graph), [IMAGE])
    step = np.diff(np.unique(expected)).min()
    assert np.abs(got - expected).max() < 2.5 * step
    assert np.mean(np.abs(got - expected) > step / 2) < 0.05


@every_model
def test_products_and_what_lies_between_them_are_bytes(kind):
    found = dispatches(specialize(quantized(*kind), [IMAGE]))
    layers = [d for d in found if d.product]
    assert len(layers) >= 3
    for layer in layers:
        is_depthwise = "depthwise" in layer.name and kind[2] == "unsigned weights"
        assert is_depthwise or layer.product.stored is DType.i8
        assert {layer.slots[w.slot].storage.dtype for w in layer.writes} <= {DType.i8, DType.f32}
        assert "divf" not in repr([write.value for write in layer.writes]) or kind[0] is _unet
        assert "xori" not in repr([operand.value for operand in layer.operands])
    stored = {s.storage.dtype for d in found for s in d.slots if s.storage.kind == "temporary"}
    if kind[2] != "unsigned weights":  # Whose zero points need sums of the image.
        assert stored == {DType.i8}
        assert len(found) <= len(layers) + 3  # Quantizing the input, and pools.


@pytest.mark.parametrize(
    "kind",
    [
        (_unet, "qoperator", "unsigned"),
        pytest.param((_classifier, "qdq", "unsigned weights"), marks=pytest.mark.exhaustive),
    ],
    ids=["unet", "classifier"],
)
def test_on_a_device(device, kind):
    got = iree_spv.compile(quantized(*kind), device=device)(IMAGE)
    assert judge(specialize(quantized(*kind), [IMAGE]), [IMAGE], [got])[0] == []


@pytest.mark.parametrize("x_type", ["u1", "i1"])
@pytest.mark.parametrize("w_type", ["u1", "i1"])
@pytest.mark.parametrize("given", ["x", "x,xz", "x,w,xz,wz"])
@pytest.mark.parametrize("group", [1, 2, 8])
def test_an_integer_convolution_is_exact_with_any_zero_points(x_type, w_type, given, group):
    arrays = {
        "x": random_bytes(x_type, 2, 8, 5, 6),
        "w": random_bytes(w_type, 8, 8 // group, 3, 2),
        "xz": np.array(201).astype(x_type),
        "wz": random_bytes(w_type, 8),
    }
    inputs = {name: arrays.pop(name) for name in given.split(",")}
    nodes = [node("ConvInteger", "x,w,xz,wz", group=group, pads=[1, 0, 2, 1], strides=[2, 1])]
    graph = specialize(model(nodes, inputs, arrays), inputs.values())
    lowered = rewrites.lower_quantized(graph)
    (got,), (expected,) = (reference.evaluate(g, list(inputs.values())) for g in (lowered, graph))
    np.testing.assert_array_equal(got, expected, strict=True)
    (convolution,) = (op for op in lowered.ops if len(op.loops) > 5 and len(op.inputs) == 2)
    assert convolution.inputs[0].tensor.dtype is DType.i8
    assert convolution.inputs[1].tensor.dtype is DType.i8 or group == 8


def test_an_integer_convolution_keeps_its_bytes_on_the_device(swiftshader):
    x, w = random_bytes("u1", 1, 16, 6, 6), random_bytes("i1", 16, 16, 3, 3)
    nodes = [node("ConvInteger", "x,w,z", pads=[1] * 4)]
    proto = model(nodes, {"x": x}, {"w": w, "z": np.uint8(7)})
    assert [product.stored for product in products(specialize(proto, [x]))] == [DType.i8]
    got = iree_spv.compile(proto, device=swiftshader)(x)
    np.testing.assert_array_equal(got, run_onnxruntime(proto, [x])[0], strict=True)


def test_linalg_zero_points_beyond_a_byte():
    a, b = Input((5, 7), DType.i8), build.constant(random_bytes("i1", 7, 6))
    zeros = [build.constant(np.array(z, np.int32)) for z in (1 << 30, -300)]
    start = build.constant(np.ones((5, 6), np.int32))
    graph = graph_of(ROWS["linalg.quantized_matmul"].build([a, b, *zeros], start).result)
    arrays = [random_bytes("i1", 5, 7)]
    got = reference.evaluate(rewrites.lower_quantized(graph), arrays)
    np.testing.assert_array_equal(got, reference.evaluate(graph, arrays))
    assert [product.stored for product in products(graph)] == [DType.i8]


def dequantized(op, w, axis, bias=None, **attributes):
    """`op` of dequantized bytes, with a scale and a zero point for each position along `axis`."""
    x, count = random_bytes("u1", 1, 4, 5, 4), w.shape[axis]
    constants = {
        "w": w,
        "xs": np.float32(0.02),
        "xz": np.uint8(99),
        "wz": random_bytes("i1", count),
    }
    constants |= {"ws": np.linspace(0.01, 0.03, count, dtype="f4")}
    nodes = [
        node("DequantizeLinear", "x,xs,xz", "a"),
        node("DequantizeLinear", "w,ws,wz", "b", axis=axis),
        node(op, "a,b" if bias is None else "a,b,c", **attributes),
    ]
    return model(nodes, {"x": x}, constants | ({} if bias is None else {"c": bias})), x


@pytest.mark.parametrize(
    ("case", "stored"),
    [
        (("Conv", (6, 4, 3, 3), 0, np.float32([0.3, 1e9, 0, 1, 2, 3]), {"pads": [1] * 4}), "i8"),
        (("ConvTranspose", (4, 6, 3, 3), 1, np.ones(6, "f4"), {"strides": [2, 2]}), "i8"),
        (("MatMul", (4, 9), 1, None, {}), "i8"),
        (("Conv", (6, 4, 3, 3), 1, None, {}), "f32"),  # Its scales vary along the sum.
    ],
)
def test_float_ops_of_dequantized_bytes(case, stored):
    op, shape, axis, bias, attributes = case
    proto, x = dequantized(op, random_bytes("i1", *shape), axis, bias, **attributes)
    graph = specialize(proto, [x])
    (got,) = reference.evaluate(rewrites.lower_quantized(graph), [x])
    np.testing.assert_allclose(got, run_onnxruntime(proto, [x])[0], rtol=1e-5, atol=1e-4)
    assert [str(product.stored) for product in products(graph)] == [stored]


def test_a_sum_too_long_for_i32_stays_in_floats():
    x, w = np.full((1, 70000), 255, "u1"), np.full((70000, 2), -128, "i1")
    nodes = [node("DequantizeLinear", f"{name},s", f"{name}f") for name in "xw"]
    proto = model([*nodes, node("MatMul", "xf,wf")], {"x": x}, {"w": w, "s": np.float32(1)})
    (got,) = reference.evaluate(rewrites.lower_quantized(specialize(proto, [x])), [x])
    np.testing.assert_allclose(got, -70000 * 255 * 128, rtol=1e-6)


@pytest.mark.parametrize("scale", [0.1, 0.25, -0.1])
def test_a_pool_between_quantizers_gives_the_same_bytes(scale):
    x = random_bytes("u1", 1, 2, 5, 5)
    nodes = [
        node("DequantizeLinear", "x,s,z", "a"),
        node("MaxPool", "a", "b", kernel_shape=[3, 3], pads=[1] * 4),
        node("QuantizeLinear", "b,t,z"),
    ]
    constants = {"s": np.float32(0.1), "t": np.float32(scale), "z": np.uint8(130)}
    graph = specialize(model(nodes, {"x": x}, constants), [x])
    lowered = rewrites.lower_quantized(graph)
    np.testing.assert_array_equal(reference.evaluate(lowered, [x]), reference.evaluate(graph, [x]))
    assert all(op.result.dtype is DType.i8 for op in lowered.ops) == (scale > 0)
