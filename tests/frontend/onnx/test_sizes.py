"""A few bytes of ONNX can ask for gigabytes on the host. That is refused before allocating."""

import numpy as np
import pytest
from onnx import helper, numpy_helper, parser

import iree_spv
from iree_spv.frontend.onnx import read_onnx
from iree_spv.rewrites import fold_scales

HUGE = 10**9
ONE = numpy_helper.from_array(np.int64([1]))
RESHAPE = ("Reshape", ["x", "t"], "y", {})


@pytest.mark.parametrize(
    "nodes",
    [
        [("Range", ["one", "huge", "one"], "y", {})],
        [("ConstantOfShape", ["many"], "t", {"value": ONE}), RESHAPE],
        [("Tile", ["pair", "many"], "t", {}), RESHAPE],
        [("Resize", ["x", "", "", "long"], "y", {})],
        [("Resize", ["x", "", "", "short"], "y", {"mode": "linear", "antialias": 1})],
        [("AveragePool", ["x"], "y", {"kernel_shape": [1], "pads": [0, HUGE]})],
    ],
    ids=lambda nodes: nodes[0][0],
)
def test_huge_tables_are_refused(nodes):
    stored = {"one": 1, "huge": HUGE, "many": [HUGE], "pair": [1, 2]}
    stored |= {"long": [1, 1, HUGE], "short": [1, 1, 1]}
    graph = helper.make_graph(
        [helper.make_node(op, inputs, [output], **more) for op, inputs, output, more in nodes],
        "huge",
        [helper.make_tensor_value_info("x", 1, [1, 1, 50_000])],
        [helper.make_empty_tensor_value_info("y")],
        [numpy_helper.from_array(np.asarray(x, np.int64), name) for name, x in stored.items()],
    )
    model = helper.make_model(graph, opset_imports=[helper.make_opsetid("", 19)])
    with pytest.raises(iree_spv.Error, match="more than"):
        iree_spv.compile(model, target="swiftshader")


def test_a_huge_splat_is_not_spelled_out_to_fold_a_scale():
    model = parser.parse_model("""<ir_version: 9, opset_import: ["" : 19]>
    scaled (float[1, 1, 3, 3] x) => (float[] y) <int64[4] s = {67108864, 1, 3, 3}, float k = {3}> {
      w = ConstantOfShape(s)
      sums = Conv(x, w)
      y = Mul(sums, k)
    }""")
    graph = read_onnx(model).specialize([(1, 1, 3, 3)], {})
    assert fold_scales(graph).ops == graph.ops
