"""`--check` passes what rounding explains, and nothing else, at any magnitude."""

import numpy as np
import pytest

from iree_spv.reference import evaluate
from iree_spv.reference.verdict import judge
from tests.support.mlir import graph_of


def softmax(dtype):
    row = f"tensor<2000x{dtype}>"
    return graph_of(f"""func.func @f(%x: {row}) -> {row} {{
      %y = linalg.softmax dimension(0) ins(%x : {row}) outs(%x : {row}) -> {row}
      return %y : {row} }}""")


@pytest.mark.parametrize(("dtype", "held"), [("f32", np.float32), ("f16", np.float16)])
def test_small_results_are_checked(dtype, held):
    graph, x = softmax(dtype), np.linspace(-1, 1, 2000).astype(held)
    (right,) = evaluate(graph, [x])
    assert judge(graph, [x], [np.nextafter(right, held(1))])[0] == []
    for wrong in (right * 0, right * held(1.05), right[::-1]):
        assert "elements differ" in judge(graph, [x], [wrong])[0][0]


def test_a_sum_that_cancels_is_judged_by_its_terms():
    graph = graph_of("""func.func @f(%x: tensor<4xf32>, %start: tensor<f32>) -> tensor<f32> {
      %y = linalg.reduce { arith.addf } ins(%x : tensor<4xf32>) outs(%start : tensor<f32>)
        dimensions = [0]
      return %y : tensor<f32> }""")
    arrays = [np.float32([0.1, 0.7, -0.1, -0.7]), np.float32(0)]
    assert judge(graph, arrays, [np.float32(6e-8)])[0] == []
    assert judge(graph, arrays, [np.float32(1e-3)])[0]


def test_the_narrowest_float_on_the_way_sets_the_tolerance():
    text = """func.func @f(%x: tensor<2xf16>) -> tensor<2xf32> {
      %e = math.exp %x : tensor<2xf16>
      %y = arith.extf %e : tensor<2xf16> to tensor<2xf32>
      return %y : tensor<2xf32> }"""
    x, exact = np.float16([1, 2]), graph_of(text.replace("extf %e", "extf %x"))
    for graph, count in ((graph_of(text), 0), (exact, 1)):
        one_unit_off = evaluate(graph, [x])[0] * np.float32(1.001)
        assert len(judge(graph, [x], [one_unit_off])[0]) == count
