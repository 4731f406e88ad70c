"""Dispatches of several passes and regions, from ONNX as exporters write it and from MLIR."""

import math
from dataclasses import replace

import numpy as np
import pytest

from iree_spv import compiler, reference
from iree_spv.compiler import Options
from iree_spv.frontend.mlir import read_mlir
from iree_spv.kernel.statistics import statistics
from iree_spv.schedule.model import Schedule, axis
from iree_spv.target import load_target
from tests.support.kernels import Fixed, run_poisoned
from tests.support.onnx_models import model, node, run_onnxruntime, specialize
from tools.fuzz.interpret import interpret_plan

AMPERE, ADRENO, BASELINE = GPUS = [
    load_target(name) for name in ("nvidia-ampere", "qualcomm-adreno", "vulkan-baseline")
]
every_gpu = pytest.mark.parametrize("target", GPUS, ids=lambda target: target.name)


def normal(*shape, scale=1.0):
    return np.random.default_rng(shape).standard_normal(shape, "f4") * np.float32(scale)


def arguments(proto):
    shapes = [[d.dim_value for d in it.type.tensor_type.shape.dim] for it in proto.graph.input]
    return [np.random.default_rng(k).standard_normal(s, "f4") for k, s in enumerate(shapes)]


def planned(proto, target, precision="f16", **options):
    shapes = [[d.dim_value for d in it.type.tensor_type.shape.dim] for it in proto.graph.input]
    graph = specialize(proto, [np.broadcast_to(np.float32(0), shape) for shape in shapes])
    return compiler.plan(graph, target, Options(False, precision=precision, **options))


def checked(proto, target, arrays=None, precision="f16", tolerance=None, **options):
    """The launches, after comparing what the kernel interpreter makes of them."""
    arrays, plan = arrays or arguments(proto), planned(proto, target, precision, **options)
    tolerance = tolerance or (3e-3 if precision == "f16" else 1e-5)
    for got, wanted in zip(
        interpret_plan(plan, arrays), run_onnxruntime(proto, arrays), strict=True
    ):
        np.testing.assert_allclose(got, wanted, 0, tolerance * np.nanmax(np.abs(wanted)))
    return plan.launches


def spelled_out_norm(shape):
    nodes = [
        node("ReduceMean", "x,last", "mean"),
        node("Sub", "x,mean", "centred"),
        node("Pow", "centred,two", "squares"),
        node("ReduceMean", "squares,last", "variance"),
        node("Add", "variance,epsilon", "safe"),
        node("Sqrt", "safe", "deviation"),
        node("Div", "centred,deviation", "standard"),
        node("Mul", "standard,w", "scaled"),
        node("Add", "scaled,b"),
    ]
    numbers = {"last": [-1], "two": np.float32(2), "epsilon": np.float32(1e-5)}
    return model(nodes, {"x": shape}, numbers | {"w": normal(shape[-1]), "b": normal(1, shape[-1])})


def layer_norm(shape):
    weights = {"w": normal(shape[-1]), "b": normal(shape[-1], scale=2)}
    return model([node("LayerNormalization", "x,w,b")], {"x": shape}, weights)


def rms_norm(shape):
    return model(
        [node("RMSNormalization", "x,w")], {"x": shape}, {"w": normal(shape[-1])}, opset=23
    )


def softmax(shape):
    return model([node("Softmax", "x")], {"x": shape})


@every_gpu
@pytest.mark.parametrize("layer", [spelled_out_norm, layer_norm, rms_norm, softmax])
def test_a_row_takes_one_dispatch_if_it_fits_a_workgroup_and_else_two(layer, target):
    (launch,) = checked(layer((5, 200)), target, precision="f32")
    assert statistics(launch.kernel).load_coalescing > 0.8
    launches = planned(layer((2, 2**20)), target).launches
    assert len(launches) == 2
    assert all(math.prod(it.kernel.workgroup_count) >= 2 * target.cores for it in launches)


IN_PARTS = Fixed(Schedule((axis("d1", workgroup=3, register=2, invocation=8),)))


def test_parts_of_a_row_keep_a_small_variance_beside_a_large_mean():
    x = normal(3, 101) + np.float32(3000)
    plan = planned(layer_norm(x.shape), AMPERE, "f32", strategy=IN_PARTS)
    assert [len(it.dispatch.passes) for it in plan.launches] == [2, 3]
    wide = x.astype("f8")
    wanted = (wide - wide.mean(1, keepdims=True)) / wide.std(1, keepdims=True)
    wanted = wanted * normal(101) + normal(101, scale=2)
    np.testing.assert_allclose(interpret_plan(plan, [x])[0], wanted, atol=3e-3)


def test_parts_of_a_softmax_may_be_masked_throughout_or_far_apart():
    x = normal(3, 101)
    x[0, 16:], x[1, 50] = -np.inf, 500
    assert len(checked(softmax(x.shape), AMPERE, [x], "f32", strategy=IN_PARTS)) == 2


def residual_block(channels, side, groups):
    """Group norms as PyTorch exports them."""
    nodes, source, shape = [], "x", (1, channels, side, side)
    constants = {"rows": [0, groups, -1], "image": shape}
    constants |= {"ones": np.ones(groups, "f4"), "zeros": np.zeros(groups, "f4")}
    for k in "12":
        nodes += [
            node("Reshape", f"{source},rows", f"r{k}"),
            node("InstanceNormalization", f"r{k},ones,zeros", f"n{k}"),
            node("Reshape", f"n{k},image", f"i{k}"),
            node("Mul", f"i{k},gamma{k}", f"m{k}"),
            node("Add", f"m{k},beta{k}", f"a{k}"),
            node("Sigmoid", f"a{k}", f"s{k}"),
            node("Mul", f"a{k},s{k}", f"u{k}"),
            node("Conv", f"u{k},w{k},b{k}", source := f"c{k}", pads=[1] * 4),
        ]
        constants[f"gamma{k}"] = normal(channels, 1, 1) + int(k)
        constants[f"beta{k}"] = normal(channels, 1, 1) * int(k) / 3
        constants[f"w{k}"] = normal(channels, channels, 3, 3, scale=0.1 / int(k))
        constants[f"b{k}"] = normal(channels, scale=int(k))
    return model([*nodes, node("Add", "x,c2")], {"x": shape}, constants)


@every_gpu
def test_a_residual_block_with_group_norms(target):
    assert len(checked(residual_block(8, 6, 2), target)) == 4
    launches = planned(residual_block(256, 256, 32), target).launches
    assert len(launches) <= 6
    for launch in (it for it in launches if len(it.dispatch.passes) > 1):
        found = statistics(launch.kernel)
        assert found.workgroups >= 4 * target.cores and found.load_coalescing > 0.8


def squeeze_and_excite(shape, squeezed, spelling):
    channels = shape[1]
    by_convolutions = [
        node("GlobalAveragePool", "a", "mean"),
        node("Conv", "mean,down,b1", "d"),
        node("Relu", "d", "r"),
        node("Conv", "r,up,b2", "u"),
        node("HardSigmoid", "u", "gate"),
    ]
    by_matrices = [
        node("ReduceMean", "a,sides", "mean", keepdims=0),
        node("Gemm", "mean,down,b1", "d", transB=1),
        node("Relu", "d", "r"),
        node("Gemm", "r,up,b2", "u", transB=1),
        node("Sigmoid", "u", "flat"),
        node("Unsqueeze", "flat,sides", "gate"),
    ]
    taps = (1, 1) * (spelling == "convolutions")
    constants = {"down": normal(squeezed, channels, *taps), "up": normal(channels, squeezed, *taps)}
    constants |= {"b1": normal(squeezed), "b2": normal(channels), "sides": [2, 3]}
    constants |= {"w": normal(channels, channels, 1, 1, scale=0.3), "v": normal(8, channels, 1, 1)}
    nodes = [node("Conv", "x,w", "a"), *(by_convolutions if taps else by_matrices)]
    nodes += [node("Mul", "a,gate", "gated"), node("Conv", "gated,v,b3")]
    return model(nodes, {"x": shape}, constants | {"b3": normal(8)})


@every_gpu
@pytest.mark.parametrize("spelling", ["convolutions", "matrices"])
def test_squeeze_and_excite_takes_two_dispatches_at_most(spelling, target):
    assert len(checked(squeeze_and_excite((2, 16, 5, 5), 4, spelling), target)) == 2 + 1
    assert (
        len(planned(squeeze_and_excite((1, 240, 56, 56), 64, spelling), target).launches) == 2 + 2
    )


def test_convolutions_of_images_are_no_chain():
    """A depthwise layer reads each channel apart, but one workgroup for each would be too few."""
    nodes = [node("Conv", "x,w", "c", pads=[1] * 4), node("Conv", "c,v", group=16, pads=[1] * 4)]
    proto = model(
        nodes, {"x": (1, 3, 24, 160)}, {"w": normal(16, 3, 3, 3), "v": normal(16, 1, 3, 3)}
    )
    assert len(planned(proto, AMPERE).flow.dispatches) == 2


def attention(spelling, heads, queries, keys, size):
    """Q, K and V are arguments; `mask` has a number for each query and key."""
    turned = node("Transpose", "k", "turned", perm=[0, 1, 3, 2])
    spellings = {
        "scaled": [turned, node("MatMul", "q,turned", "s"), node("Div", "s,eight", "scores")],
        "factors scaled": [
            turned,
            node("Div", "q,eight", "a"),
            node("Mul", "turned,eight", "b"),
            node("MatMul", "a,b", "scores"),
        ],
        "einsum": [node("Einsum", "q,k", "scores", equation="bhqd,bhkd->bhqk")],
        "masked": [turned, node("MatMul", "q,turned", "s"), node("Add", "s,mask", "scores")],
    }
    ending = [node("Softmax", "scores", "p"), node("MatMul", "p,v")]
    inputs = {name: (1, heads, queries if name == "q" else keys, size) for name in "qkv"}
    if spelling == "spelled out":  # As torch-mlir has it: only the sum keeps its axis.
        nodes = [
            *spellings["scaled"],
            node("ReduceMax", "scores,last", "flat", keepdims=0),
            node("Unsqueeze", "flat,last", "peak"),
            node("Sub", "scores,peak", "shifted"),
            node("Exp", "shifted", "powers"),
            node("ReduceSum", "powers,last", "total"),
            node("Div", "powers,total", "p"),
            ending[1],
        ]
    elif spelling == "cleared":  # As PyTorch exports a boolean mask.
        nodes = [*spellings["masked"], ending[0], node("IsNaN", "p", "bad")]
        nodes += [node("Where", "bad,zero,p", "kept"), node("MatMul", "kept,v")]
    elif spelling in ("op", "causal op"):
        nodes = [node("Attention", "q,k,v", is_causal=int(spelling != "op"))]
    elif spelling == "masked op":
        nodes = [node("Attention", "q,k,v,mask")]
    else:
        nodes = spellings[spelling] + ending
    inputs |= {"mask": (queries, keys)} if spelling in MASKED else {}
    return model(
        nodes, inputs, {"eight": np.float32(8), "zero": np.float32(0), "last": [-1]}, opset=23
    )


MASKED = ("masked", "cleared", "masked op")


@pytest.mark.parametrize("target", [AMPERE, ADRENO], ids=lambda target: target.name)
@pytest.mark.parametrize(
    "spelling", ["scaled", "factors scaled", "einsum", "spelled out", "causal op", *MASKED]
)
def test_attention_is_one_dispatch_however_it_is_written(spelling, target):
    proto = attention(spelling, 2, 19, 70, 8)
    arrays = arguments(proto)
    if (
        spelling in MASKED
    ):  # A row that sees nothing, one that starts late, and one that peaks late.
        arrays[3][0], arrays[3][1, :66], arrays[3][2, 68] = -np.inf, -np.inf, 200
    assert len(checked(proto, target, arrays, tolerance=6e-3)) == 1


@every_gpu
def test_long_attention_stores_no_scores(target):
    (launch,) = planned(attention("op", 8, 4096, 4096, 64), target).launches
    assert len(launch.kernel.buffers) == 4
    assert math.prod(launch.kernel.workgroup_count) >= 4 * target.cores
    assert ("fragment" in str(launch.schedule)) == bool(target.matrix_shapes)


@pytest.mark.parametrize("precision", ["f32", "f16"])
def test_attention_from_mlir_runs_on_a_driver(device, precision):
    text = """
    func.func @main(%q: tensor<2x20x16xf32>, %k: tensor<2x16x75xf32>, %v: tensor<2x75x16xf32>)
        -> tensor<2x20x16xf32> {
      %no_scores = arith.constant dense<0.0> : tensor<2x20x75xf32>
      %no_result = arith.constant dense<0.0> : tensor<2x20x16xf32>
      %s = linalg.batch_matmul ins(%q, %k : tensor<2x20x16xf32>, tensor<2x16x75xf32>)
          outs(%no_scores : tensor<2x20x75xf32>) -> tensor<2x20x75xf32>
      %p = linalg.softmax dimension(2) ins(%s : tensor<2x20x75xf32>)
          outs(%no_scores : tensor<2x20x75xf32>) -> tensor<2x20x75xf32>
      %y = linalg.batch_matmul ins(%p, %v : tensor<2x20x75xf32>, tensor<2x75x16xf32>)
          outs(%no_result : tensor<2x20x16xf32>) -> tensor<2x20x16xf32>
      return %y : tensor<2x20x16xf32>
    }"""
    arrays = [normal(2, 20, 16), normal(2, 16, 75), normal(2, 75, 16)]
    arrays[0][0, 0, 0] = np.nan  # It spoils its row, and no other.
    graph = read_mlir(text).specialize([array.shape for array in arrays], {})
    bundle = compiler.compile_graph(
        graph, replace(device.target, rules="gpu"), Options(False, precision=precision)
    )
    assert len(bundle.dispatches) == 1
    (got,), (wanted,) = run_poisoned(device, bundle, arrays), reference.evaluate(graph, arrays)
    np.testing.assert_allclose(got, wanted, atol=2e-2 if precision == "f16" else 2e-5)


def test_masked_attention_of_temporaries_fits_four_bindings():
    nodes = [node("MatMul", f"x,w{name}", name) for name in "qkv"]
    weights = {f"w{name}": normal(8, 8) / k for k, name in enumerate("qkv", 2)}
    inputs = {"x": (1, 2, 20, 8), "mask": (20, 20)}
    proto = model([*nodes, node("Attention", "q,k,v,mask")], inputs, weights, opset=23)
    assert len(checked(proto, BASELINE)) == 3 + 1


def test_a_maximum_whose_position_is_idle_may_be_taken_in_any_order():
    """As torch-mlir writes the first step of a softmax."""
    text = """
    func.func @main(%x: tensor<75xf32>) -> tensor<f32> {
      %low = arith.constant dense<0xFF800000> : tensor<f32>
      %zero = arith.constant dense<0> : tensor<i64>
      %m:2 = linalg.generic {
          indexing_maps = [affine_map<(k) -> (k)>, affine_map<(k) -> ()>, affine_map<(k) -> ()>],
          iterator_types = ["reduction"]}
          ins(%x : tensor<75xf32>) outs(%low, %zero : tensor<f32>, tensor<i64>) {
        ^bb0(%new: f32, %best: f32, %at: i64):
          %k = linalg.index 0 : index
          %here = arith.index_cast %k : index to i64
          %larger = arith.maximumf %new, %best : f32
          %wins = arith.cmpf ogt, %new, %best : f32
          %place = arith.select %wins, %here, %at : i64
          linalg.yield %larger, %place : f32, i64
      } -> (tensor<f32>, tensor<i64>)
      return %m#0 : tensor<f32>
    }"""
    plan, x = compiler.plan(read_mlir(text).specialize([(75,)], {}), AMPERE), normal(75)
    assert plan.flow.dispatches[0].reductions and interpret_plan(plan, [x]) == [x.max()]


def test_scores_that_are_a_result_too_are_stored():
    proto = attention("scaled", 1, 4, 20, 8)
    proto.graph.output.add(name="p")
    assert len(checked(proto, ADRENO)) == 3


@pytest.mark.parametrize("target", [AMPERE, ADRENO], ids=lambda target: target.name)
@pytest.mark.parametrize(
    ("op", "gates", "options"),
    [("RNN", 1, {}), ("GRU", 3, {}), ("GRU", 3, {"linear_before_reset": 1}), ("LSTM", 4, {})],
)
def test_a_recurrent_step_takes_one_dispatch(op, gates, options, target):
    steps, hidden = 6, 12
    constants = {
        "w": normal(2, gates * hidden, 5),
        "r": normal(2, gates * hidden, hidden, scale=0.2),
    }
    layer = node(op, "x,w,r,b", hidden_size=hidden, direction="bidirectional", **options)
    proto = model([layer], {"x": (steps, 2, 5)}, constants | {"b": normal(2, 2 * gates * hidden)})
    # Beside the steps: the inputs' share of the gates, those of a zero state, and the history.
    assert len(checked(proto, target, tolerance=1e-2)) <= steps + 3


@pytest.mark.parametrize("precision", ["f32", "f16"])
def test_a_slope_and_a_residual_fuse_with_four_bindings(swiftshader, precision):
    nodes = [node("Conv", "x,w,b", "c", pads=[1] * 4), node("PRelu", "c,slope", "p")]
    constants = {"w": normal(6, 6, 3, 3), "b": normal(6), "slope": normal(6, 1, 1)}
    # Half of this number's bits read as a signalling NaN in f16.
    constants["b"][0] = np.array(0x3F807C01, "u4").view("f4")
    inputs = {"x": (1, 6, 23, 23), "skip": (1, 6, 23, 23)}
    proto = model([*nodes, node("Add", "p,skip")], inputs, constants)
    (launch,) = checked(proto, BASELINE, precision=precision)
    assert launch.schedule.pack
    arrays = arguments(proto)
    options = Options(False, precision=precision)
    bundle = compiler.compile_graph(specialize(proto, arrays), BASELINE, options)
    got, wanted = run_poisoned(swiftshader, bundle, arrays), run_onnxruntime(proto, arrays)
    np.testing.assert_allclose(got, wanted, atol=2e-2 if precision == "f16" else 1e-4)


@every_gpu
def test_what_one_row_stores_for_all_rows_is_not_kept_in_its_workgroup(target):
    nodes = [
        node("ReduceSum", "x,last", "sums"),
        node("Slice", "sums,three,four,first", "one"),
        node("Abs", "one", "size"),
        node("MatMul", "sums,w", "spread"),
        node("Mul", "spread,size"),
    ]
    numbers = {"first": [0], "last": [1], "three": [3], "four": [4], "w": normal(1, 5)}
    checked(model(nodes, {"x": (4, 64)}, numbers), target, precision="f32")
