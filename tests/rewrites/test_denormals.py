"""Drivers take denormals for zero. That must not reach a logarithm or a division."""

import numpy as np
import pytest
from numpy.testing import assert_allclose

import iree_spv
from iree_spv import rewrites
from iree_spv.rewrites.common import is_elementwise
from tests.support.onnx_models import run_onnxruntime, run_reference, specialize
from tests.support.onnx_text import parsed

CONSTANTS = {
    **{"tiny": 1e-38, "least": 1e-45, "half": 0.5, "huge": 1e30, "negative": -1.0},
    **{"each": np.float32([1e-40, 1e-3, 0]), "second": np.int64([1]), "axis": np.int64([1])},
    "first": np.int64([0]),
}


def run(device, source, x):
    with iree_spv.compile(source, device=device) as program:
        return program(x)


SURE = np.float32([[0, -90, -2], [5, -200, 5]])
LOGARITHMS = SURE - np.log(np.exp(SURE.astype(float)).sum(1, keepdims=True))
AFTER_A_SOFTMAX = {
    "y = Log(s)": LOGARITHMS,
    "l = Log(s) y = Mul(s, l)": np.exp(LOGARITHMS) * LOGARITHMS,
    "t = Transpose(s) y = Log(t)": LOGARITHMS.T,
    "g = Gather<axis=1>(s, second) y = Log(g)": LOGARITHMS[:, 1:2],
    "c = Concat<axis=0>(s, s) y = Log(c)": np.tile(LOGARITHMS, (2, 1)),
    "c = Clip(s, negative, huge) y = Log(c)": LOGARITHMS,
    "g = Add(s, s) m = Mul(g, half) y = Log(m)": LOGARITHMS,
    "m = ReduceMin(s, axis) y = Log(m)": LOGARITHMS.min(1, keepdims=True),
    "m = ReduceSum(s, first) y = Log(m)": np.logaddexp.reduce(LOGARITHMS, keepdims=True),
    "g = Add(s, least) y = Log(g)": np.log(np.exp(LOGARITHMS) + 2.0**-149),
}


@pytest.mark.parametrize("after", AFTER_A_SOFTMAX)
def test_the_logarithm_of_a_sure_softmax(swiftshader, after):
    got = run(swiftshader, parsed(f"s = Softmax(x) {after}", {"x": SURE}, CONSTANTS), SURE)
    assert_allclose(got, AFTER_A_SOFTMAX[after], 1e-5, 1e-6)


def test_the_logarithm_of_an_exponential_with_two_negative_factors(swiftshader):
    x = np.float32([-1, -3])
    source = parsed("e = Exp(x) a = Mul(e, x) b = Mul(a, x) y = Log(b)", {"x": x})
    assert_allclose(run(swiftshader, source, x), x + np.log(x * x), 1e-5)


LOW = np.float32([[-90, -95, -100], [0, -200, 3], [-88, -np.inf, -87.5]])
POWERS = np.exp(LOW.astype(float))
SUMS, EACH = POWERS.sum(1, keepdims=True), CONSTANTS["each"][:, None]
OF_EXPONENTIALS = {
    "s = ReduceSum(e, axis) y = Log(s)": lambda: np.log(SUMS),
    "s = ReduceMean(e, axis) y = Log(s)": lambda: np.log(SUMS / 3),
    "s = ReduceSum(e, axis) y = Div(e, s)": lambda: POWERS / SUMS,
    "t = Transpose(e) s = Add(e, t) y = Log(s)": lambda: np.log(POWERS + POWERS.T),
    "m = Mul(e, each) s = ReduceSum(m, axis) y = Log(s)": lambda: np.log(POWERS @ EACH),
    "s = Sigmoid(x) y = Log(s)": lambda: np.log(POWERS / (1 + POWERS)),
    "s = Softplus(x) y = Log(s)": lambda: np.log(np.log1p(POWERS)),
}


@pytest.mark.parametrize("nodes", OF_EXPONENTIALS)
def test_exponentials_far_below_one(swiftshader, lavapipe, nodes):
    source = parsed(f"e = Exp(x) {nodes}", {"x": LOW}, CONSTANTS)
    with np.errstate(divide="ignore"):
        expected = OF_EXPONENTIALS[nodes]()
    for device in (swiftshader, lavapipe):
        assert_allclose(run(device, source, LOW), expected, 1e-4, 1e-6)


@pytest.mark.parametrize(
    "nodes",
    [
        "s = Softmax(x) y = Log(s)",
        "y = ReduceLogSumExp(x, axis)",
        "s = Sigmoid(x) t = ReduceSum(s, axis) g = Add(t, half) y = Div(s, g)",
    ],
)
def test_a_sum_that_cannot_be_tiny_is_made_once(nodes):
    graph = rewrites.normalize(specialize(parsed(nodes, {"x": LOW}, CONSTANTS), [LOW]))
    graph = rewrites.fold_constants(graph)
    before, after = (
        sum(not is_elementwise(op) for op in it.ops)
        for it in (graph, rewrites.guard_denormals(graph))
    )
    assert after == before


def test_the_logarithm_of_a_softmax_in_mlir(swiftshader):
    source = """
    func.func @main(%x: tensor<2x3xf32>) -> tensor<2x3xf32> {
      %e = tensor.empty() : tensor<2x3xf32>
      %s = linalg.softmax dimension(1) ins(%x : tensor<2x3xf32>) outs(%e : tensor<2x3xf32>)
          -> tensor<2x3xf32>
      %y = math.log2 %s : tensor<2x3xf32>
      return %y : tensor<2x3xf32>
    }"""
    assert_allclose(run(swiftshader, source, SURE), LOGARITHMS / np.log(2), 1e-5, 1e-6)


GUARDED = [
    "g = Add(x, tiny) y = Log(g)",
    "g = Max(x, least) y = Log(g)",
    "g = Clip(x, tiny) y = Div(x, g)",
    "g = Add(x, each) y = Log(g)",
    "g = Add(x, tiny) y = Reciprocal(g)",
    "g = Add(x, least) r = Sqrt(g) y = Div(x, r)",
    "g = Add(x, tiny) y = Pow(g, half)",
    "g = Add(x, tiny) m = ReduceMean(g, axis) y = Log(m)",
    "y = Less(x, tiny)",
    "g = Mul(x, huge) y = Mul(g, least)",
    "g = Div(x, huge) y = Div(g, least)",
]


@pytest.mark.parametrize("nodes", GUARDED)
def test_a_denormal_constant_is_not_zero(swiftshader, lavapipe, nodes):
    x = np.float32([[0, 1, 2], [0, 0, 0]])
    source = parsed(nodes, {"x": x}, CONSTANTS)
    for device in (swiftshader, lavapipe):
        assert_allclose(run(device, source, x), run_onnxruntime(source, [x])[0], 1e-5)


def test_the_logarithm_of_a_denormal_input(device):
    x = np.float32([1e-38, 1e-45, 0, -0.0, 1])
    source = parsed("y = Log(x)", {"x": x})
    assert_allclose(run(device, source, x), run_reference(source, [x])[0], 1e-6)
