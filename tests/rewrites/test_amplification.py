"""Rewrites that round differently are left out just where the difference can be amplified."""

import numpy as np
import pytest
from numpy.testing import assert_array_equal

import iree_spv
from iree_spv import ops
from iree_spv.choose.tuned import Tuned
from iree_spv.compiler import Options, rewrite
from iree_spv.ir import expr
from iree_spv.runtime import Executable
from iree_spv.target import load_target
from tests.kernel.test_rounding import with_reciprocals
from tests.support.onnx_models import specialize
from tests.support.onnx_text import assert_right, parsed

RANDOM = np.random.default_rng(0)
GREYS = np.arange(256, dtype=np.float32).reshape(-1, 1, 1, 1) * np.ones((8, 8), np.float32)
CONSTANTS = {
    "box": np.ones((1, 1, 3, 3), np.float32),
    "w": RANDOM.standard_normal((64, 64, 3, 3), np.float32) / 24,
    "twice": np.float32([1, 1, 2, 2]),
    **{"zero": 0.0, "half": 0.5, "one": 1.0, "two": 2.0, "nine": 9.0},
    **{"eps": 1e-5, "million": 1e6, "magic": 1.5 * 2**23},
}

AMPLIFIERS = {
    "floor": "y = Floor(v)",
    "cast": "y = Cast<to=2>(v)",
    "threshold after a sigmoid": "s = Sigmoid(v) y = Greater(s, half)",
    "argmax": "y = ArgMax<axis=1>(v)",
    "remainder": "y = Mod<fmod=1>(v, nine)",
    "sign": "y = Sign(v)",
    "root": "y = Sqrt(v)",
    "power": "y = Pow(v, half)",
    "logarithm": "r = Relu(v) y = Log(r)",
    "divisor": "y = Div(one, v)",
    "arccosine": "y = Acos(v)",
    "guarded difference": "q = Mul(v, v) d = Sub(v, q) r = Relu(d) g = Add(r, eps) y = Sqrt(g)",
    "unguarded norm": "n = ReduceL2(v) y = Div(v, n)",
    "large constant": "y = Add(v, magic)",
    "cancelled constant": "s = Div(v, million) t = Add(s, one) y = Sub(t, one)",
    "gain": "y = Mul(million, v)",
}
HARMLESS = {
    "residual": "r = Relu(v) y = Add(r, v)",
    "activations": "a = LeakyRelu(v) b = Gelu(a) c = Mish(b) d = Sigmoid(c) y = HardSwish(d)",
    "softmax": "y = Softmax(v)",
    "log-softmax": "y = LogSoftmax(v)",
    "log-sum-exp": "y = ReduceLogSumExp(v)",
    "layer norm": "m = ReduceMean(v) c = Sub(v, m) q = Pow(c, two) s = ReduceMean(q) "
    "g = Add(s, eps) d = Sqrt(g) y = Div(c, d)",
    "NaN to zero": "n = IsNaN(v) y = Where(n, zero, v)",
}


def rewrites_made(last):
    """Whether a scale is folded, Winograd is chosen and phases are split, layers before `last`."""
    nodes = f"""x1 = Conv<pads=[1,1,1,1]>(x, w) x2 = Div(x1, nine) x3 = Resize(x2, , twice)
        v = Conv<pads=[1,1,1,1]>(x3, w) {last}"""
    x = np.zeros((1, 64, 28, 28), np.float32)
    graph = specialize(parsed(nodes, {"x": x}, CONSTANTS), [x])
    tuned = Tuned(False, load_target("swiftshader"))
    made = rewrite(graph, Options(winograd="auto"), tuned).ops
    return (
        not any(e.op == "divf" for op in made if op.label == "x2" for e in expr.walk(op.body)),
        any(op.name == "winograd.multiply" for op in made),
        any(loop.name.endswith("_phase") for op in made for loop in op.loops),
    )


@pytest.mark.parametrize("name", AMPLIFIERS)
def test_nothing_is_rewritten_before_an_amplifier(name):
    assert rewrites_made(AMPLIFIERS[name]) == (False, False, False)


@pytest.mark.parametrize("name", HARMLESS)
def test_the_usual_layers_amplify_nothing(name):
    assert rewrites_made(HARMLESS[name]) == (True, True, True)


MEAN = "a = Conv(x, box) m = Div(a, nine)"
ON_FLAT_IMAGES = {
    "deviation": f"{MEAN} q = Mul(x, x) b = Conv(q, box) d = Div(b, nine) e = Mul(m, m) "
    "v = Sub(d, e) y = Sqrt(v)",
    "bytes of two blurs": f"{MEAN} c = Conv(m, box) d = Div(c, nine) y = Cast<to=2>(d)",
    "enlarged details": f"{MEAN} p = MaxPool<kernel_shape=[3,3]>(x) d = Sub(m, p) "
    "y = Mul(d, million)",
    "rounding by a constant": f"{MEAN} h = Div(m, nine) s = Add(h, magic) y = Sub(s, magic)",
}


@pytest.mark.parametrize("name", ON_FLAT_IMAGES)
def test_flat_images_stay_exact(swiftshader, name):
    assert_right(swiftshader, ON_FLAT_IMAGES[name], {"x": GREYS}, CONSTANTS, tolerance=0)


def test_a_large_bias_rounds_the_sum_once(swiftshader):
    bias = np.float32([CONSTANTS["magic"], 0])
    constants = {"w": np.full((2, 1, 3, 3), 0.25, "f4"), "b": bias, "c": bias.reshape(2, 1, 1)}
    nodes = "s = Conv(x, w, b) y = Sub(s, c)"
    assert_right(swiftshader, nodes, {"x": GREYS}, constants, tolerance=0)


def test_a_blur_of_ops_keeps_its_bytes(swiftshader):
    y = ops.input(GREYS.shape)
    for _ in range(2):
        y = ops.conv2d(y, CONSTANTS["box"]) / 9
    with iree_spv.compile(ops.cast(y, "u8"), device=swiftshader) as program:
        assert_array_equal(program(GREYS), GREYS[..., 4:, 4:])


def test_a_division_is_corrected_for_a_step_in_a_later_kernel(swiftshader):
    whole = GREYS[1:]
    nodes = "r = Sqrt(x) q = Div(r, n) c = Conv(q, box) y = Floor(c)"
    source = parsed(nodes, {"x": whole, "n": whole}, CONSTANTS)
    bundle = iree_spv.compile(source, target="swiftshader")._bundle
    assert len(bundle.dispatches) == 2
    with Executable(swiftshader, with_reciprocals(bundle)) as executable:
        assert_array_equal(executable.run([whole**2, whole])[0], 9)


def test_ties_of_a_whole_scale_round_to_even_after_an_integer_product(swiftshader):
    x = np.arange(256, dtype=np.uint8).reshape(1, 1, 16, 16)
    nodes = "c = ConvInteger(x, w) f = Cast<to=1>(c) y = QuantizeLinear(f, scale)"
    constants = {"w": np.full((1, 1, 1, 1), 7, np.uint8), "scale": 14.0}
    assert_right(swiftshader, nodes, {"x": x}, constants)
