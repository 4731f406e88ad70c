"""Half precision keeps what a model means: its equalities, its masks and its ranges."""

import numpy as np
import pytest
from numpy.testing import assert_array_equal

import iree_spv
from iree_spv import compiler, ops
from iree_spv.dtypes import DType
from iree_spv.target import load_target
from tests.support.onnx_models import run_onnxruntime, run_reference, specialize
from tests.support.onnx_text import assert_right, parsed

RANDOM = np.random.default_rng(0)


def normal(*shape):
    return RANDOM.standard_normal(shape, np.float32)


IMAGE = normal(1, 4, 8, 8)
CONSTANTS = {
    **{"w": normal(4, 4, 3, 3) / 6, "v": normal(4, 4, 1, 1), "box": np.ones((4, 1, 3, 3), "f4")},
    **{"tiny": normal(4, 4, 1, 1) / 65535, "huge": normal(4, 4, 1, 1) * 1e8},
    **{"one": 1.0, "nine": 9.0, "big": 1e6, "small": 1e-8, "low": -1e9, "lowest": -3.4028235e38},
    **{"thousand": 1000.0, "guard": 1e-12, "root": -0.5, "two": 2.0},
    "signs": np.float32([0.11, -0.105, 0.1, -0.115])[:, None, None] * np.ones((4, 4, 3, 3), "f4"),
}
CONV = "c = Conv<pads=[1,1,1,1]>(x, w)"


def run(device, nodes, outputs):
    source = parsed(nodes, {"x": IMAGE}, CONSTANTS, outputs)
    with iree_spv.compile(source, device=device, precision="f16") as program:
        return program(IMAGE)


@pytest.mark.parametrize("shows_source", [False, True])
def test_the_indices_of_a_pool_point_at_its_maxima(swiftshader, shows_source):
    pool = "p, y = MaxPool<kernel_shape=[2,2], strides=[2,2]>(c) z = Conv(p, v)"
    indices, *_ = run(swiftshader, f"{CONV} {pool}", "y,z" + ",c" * shows_source)
    source, _ = run(swiftshader, f"{CONV} z = Neg(c)", "c,z")
    assert_array_equal(source.flat[indices], source.reshape(1, 4, 4, 2, 4, 2).max((3, 5)))


def test_each_channel_has_one_peak(swiftshader):
    nodes = f"{CONV} p = GlobalMaxPool(c) z = Conv(p, v) y = Equal(c, p)"
    assert_array_equal(run(swiftshader, nodes, "y,c,z")[0].sum((2, 3)), 1)


def test_a_maximum_among_the_results_equals_its_source(swiftshader):
    pool = "p = MaxPool<kernel_shape=[2,2], strides=[2,2]>(c) r = Relu(c) z = Conv(c, v)"
    maxima, rectified, _ = run(swiftshader, f"{CONV} {pool}", "p,r,z")
    assert_array_equal(maxima.clip(0), rectified.reshape(1, 4, 4, 2, 4, 2).max((3, 5)))


WHITE, BYTES = np.full(IMAGE.shape, 65535, np.uint16), np.full(IMAGE.shape, 255, np.uint8)
CAST = "f = Cast<to=1>(x)"
MASKED = "f = Cast<to=1>(m) off = Sub(one, f) b = Mul(off, {}) u = Add(c, b) p = Softmax(u)"
MASK = np.tril(np.ones((8, 8), bool), -1)  # It covers the first row whole.
STRIPES = BYTES * np.uint8([1, 0, 1, 0])[:, None, None]  # They match the weights "signs".
SPARSE = IMAGE.clip(0)
OUT_OF_RANGE = {
    "mask": ({"x": IMAGE, "m": MASK}, f"{CONV} {MASKED.format('low')} y = Conv(p, v)"),
    "lowest mask": (
        {"x": IMAGE, "m": MASK},
        f"{CONV} u = Where(m, c, lowest) p = Softmax(u) y = Conv(p, v)",
    ),
    "16 bits": ({"x": WHITE}, f"{CAST} y = Conv(f, tiny)"),
    "16 bits, two layers on": ({"x": WHITE}, f"{CAST} c = Conv(f, w) y = Conv(c, tiny)"),
    "32 bits": ({"x": WHITE.astype(np.int32) * 99}, f"{CAST} y = Conv(f, tiny)"),
    "sums of squared bytes": (
        {"x": BYTES},
        f"{CAST} q = Mul(f, f) s = Conv<group=4>(q, box) y = Conv(s, tiny)",
    ),
    "bytes scaled up after a layer": (
        {"x": BYTES},
        f"{CAST} c = Conv(f, w) s = Mul(c, thousand) y = Conv(s, tiny)",
    ),
    "Gram matrix of bytes after a layer": (
        {"x": BYTES},
        f"{CAST} c = Conv(f, v) g = MatMul(c, c) y = Conv(g, tiny)",
    ),
    "squares of a layer of bytes": (
        {"x": STRIPES},
        f"{CAST} c = Conv(f, signs) q = Mul(c, c) y = Conv(q, tiny)",
    ),
    "squares two layers after bytes": (
        {"x": STRIPES},
        f"{CAST} c = Conv(f, signs) d = Conv(c, w) q = Pow(d, two) y = Conv(q, tiny)",
    ),
    "negative power": (
        {"x": SPARSE},
        "q = Mul(x, x) g = Add(q, guard) i = Pow(g, root) y = Conv(i, tiny)",
    ),
    "reciprocal of a norm": (
        {"x": SPARSE},
        "q = Pow(x, two) g = Add(q, guard) r = Sqrt(g) i = Reciprocal(r) y = Conv(i, tiny)",
    ),
    "scaled up": ({"x": IMAGE}, f"{CONV} r = Relu(c) s = Mul(r, big) y = Conv(s, tiny)"),
    "scaled down": ({"x": IMAGE}, f"{CONV} r = Relu(c) s = Mul(r, small) y = Conv(s, huge)"),
    "reciprocal": (
        {"x": IMAGE},
        "r = Relu(x) g = Add(r, small) i = Reciprocal(g) y = Conv(i, tiny)",
    ),
    "large weights": ({"x": IMAGE}, "c = Conv(x, huge) r = Relu(c) y = Conv(r, tiny)"),
    "deviation of flat bytes": (
        {"x": BYTES - 2},
        f"{CAST} q = Mul(f, f) a = Conv<group=4>(f, box) b = Conv<group=4>(q, box) "
        "m = Div(a, nine) d = Div(b, nine) e = Mul(m, m) s = Sub(d, e) y = Sqrt(s)",
    ),
}


@pytest.mark.parametrize("name", OUT_OF_RANGE)
def test_what_can_leave_the_range_of_f16_is_right(swiftshader, name):
    inputs, nodes = OUT_OF_RANGE[name]
    assert_right(swiftshader, nodes, inputs, CONSTANTS, tolerance=1e-2, precision="f16-fast")


def test_a_mask_of_ops_is_no_infinity(swiftshader):
    x, keep = ops.input(IMAGE.shape), ops.input(MASK.shape, "i1")
    scores = ops.conv2d(x, CONSTANTS["v"]) + (1 - ops.cast(keep, "f32")) * -1e9
    with iree_spv.compile(ops.softmax(scores, -1), device=swiftshader, precision="f16") as program:
        assert_array_equal(program(IMAGE, MASK)[..., 0, :], 1 / 8)


@pytest.mark.parametrize(
    ("x", "first"),
    [
        (BYTES, CAST),
        (WHITE, "g = Cast<to=1>(x) f = Div(g, big)"),
        (IMAGE, "g = Clip(x, lowest) f = MaxPool<kernel_shape=[3,3], pads=[1,1,1,1]>(g)"),
    ],
    ids=["bytes", "normalised", "bounds"],
)
def test_a_deep_network_of_ordinary_values_multiplies_in_f16(x, first):
    layers = [
        f"c{k} = Conv<pads=[1,1,1,1]>(f{k}, w) s{k} = Sigmoid(c{k}) a{k} = Mul(c{k}, s{k}) "
        f"f{k + 1} = Add(a{k}, f{k})"
        for k in range(40)
    ]
    nodes = f"{first} f0 = Identity(f) {' '.join(layers)} y = ArgMax<axis=1>(f40)"
    graph = specialize(parsed(nodes, {"x": x}, CONSTANTS), [x])
    tuned = compiler.Tuned(False, load_target("nvidia-ampere"))
    made = compiler.rewrite(graph, compiler.Options(precision="f16"), tuned).ops
    assert [op.inputs[0].tensor.dtype for op in made if "conv" in op.name] == [DType.f16] * 40


@pytest.mark.parametrize(
    "factor",
    ["i = Pow(g, root)", "r = Sqrt(g) k = Reciprocal(r) i = Mul(k, two)", "i = Reciprocal(g)"],
)
def test_a_layer_after_a_normalisation_multiplies_in_f16(factor):
    norm = f"q = Mul(x, x) m = ReduceMean(q) g = Add(m, guard) {factor} n = Mul(x, i)"
    graph = specialize(parsed(f"{norm} y = Conv(n, w)", {"x": IMAGE}, CONSTANTS), [IMAGE])
    tuned = compiler.Tuned(False, load_target("nvidia-ampere"))
    made = compiler.rewrite(graph, compiler.Options(precision="f16"), tuned).ops
    assert [op.inputs[0].tensor.dtype for op in made if "conv" in op.name] == [DType.f16]


HALVES = {"two": np.float16(2), "eps": np.float16(1e-5), "small": np.float16(1e-3)}
HALVES["box"] = CONSTANTS["box"].astype(np.float16)
IN_A_MODEL_OF_F16 = {
    "layer norm": "m = ReduceMean(x) c = Sub(x, m) q = Pow(c, two) s = ReduceMean(q) "
    "g = Add(s, eps) d = Sqrt(g) y = Div(c, d)",
    "norm of a view": "q = Mul(x, x) t = Transpose(q) s = ReduceSum(t) d = Sqrt(s) y = Div(x, d)",
    "pooled squares": "q = Mul(x, x) s = AveragePool<kernel_shape=[2,2]>(q) y = Sqrt(s)",
    "filtered squares": "q = Mul(x, x) s = Conv<group=4, pads=[1,1,1,1]>(q, box) y = Sqrt(s)",
    "largest square": "q = Mul(x, x) c = Concat<axis=1>(q, q) "
    "s = MaxPool<kernel_shape=[3,3], pads=[1,1,1,1]>(c) y = Sqrt(s)",
    "scores": "s = MatMul(x, x) y = Mul(s, small)",
    "peaks": "q = Mul(x, small) m = ReduceMax(q) y = Equal(q, m)",
}


@pytest.mark.parametrize("name", IN_A_MODEL_OF_F16)
def test_a_model_of_f16_passes_f32_from_formula_to_formula(swiftshader, name):
    x = (IMAGE * 300).astype(np.float16)
    source = parsed(IN_A_MODEL_OF_F16[name], {"x": x}, HALVES)
    assert np.isfinite(run_onnxruntime(source, [x])[0]).all()
    for device in (None, swiftshader):
        assert_right(device, IN_A_MODEL_OF_F16[name], {"x": x}, HALVES, tolerance=2e-3)


def test_a_cast_to_f16_rounds_and_a_stored_maximum_equals_its_source():
    (y,) = run_reference(parsed("h = Cast<to=10>(x) y = Cast<to=1>(h)", {"x": IMAGE}), [IMAGE])
    assert_array_equal(y, IMAGE.astype(np.float16))
    x = IMAGE.astype(np.float16)
    source = parsed("q = Mul(x, small) m = ReduceMax(q) y = Equal(q, m)", {"x": x}, HALVES, "y,m")
    assert run_reference(source, [x])[0].any()
