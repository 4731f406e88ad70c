"""`Loop` and `Scan`."""

import numpy as np
import pytest

import iree_spv
from iree_spv.errors import SourceError
from tests.support.onnx_models import assert_matches_onnxruntime, onnx, specialize

GATHER = "row = Gather (x, i)"
SLICE = """start = Unsqueeze (i, first)  end = Add (start, one)
  rows = Slice (x, start, end)  row = Squeeze (rows, first)"""
SCALE = "time = Cast <to = 1> (i)  top = Gather (x, zero)  row = Mul (top, time)"


def parse(text):
    proto = onnx.parser.parse_model('<ir_version: 9, opset_import: ["" : 19]>' + text)
    weight = np.random.default_rng(0).standard_normal((4, 4)).astype(np.float32) / 3
    constants = {"w": weight, "h0": weight[:1], "zero": 0, "one": 1, "first": [0], "yes": True}
    constants |= {"five": 5, "billion": 10**9, "half": np.float32(0.5)}
    proto.graph.initializer.extend(
        onnx.numpy_helper.from_array(np.asarray(x), name) for name, x in constants.items()
    )
    return proto


def loop(row=GATHER, most="length", goes_on="more = Identity (go)"):
    return parse(f"""
    g (float[n, 1, 4] x) => (float[1, 4] last, float[?, 1, 4] every) {{
      shape = Shape (x)
      length = Gather (shape, zero)
      last, every = Loop ({most}, yes, h0) <body =
        b (int64 i, bool go, float[1, 4] h) => (bool more, float[1, 4] new, float[1, 4] shown) {{
          {row}
          mixed = MatMul (h, w)  sum = Add (mixed, row)  new = Tanh (sum)  shown = Identity (new)
          {goes_on}
        }}>
    }}""")


SCAN = parse("""
g (float[n, 1, 4] x) => (float[1, 4] last, float[1, 4, ?] every) {
  last, every = Scan (h0, x) <
    num_scan_inputs = 1, scan_input_directions = [1], scan_output_axes = [-1],
    body = b (float[1, 4] h, float[1, 4] row) => (float[1, 4] new, float[1, 4] shown) {
      mixed = MatMul (h, w)  sum = Add (mixed, row)  new = Tanh (sum)  shown = Neg (new)
    }>
}""")


def signal(length):
    return np.random.default_rng(1).standard_normal((length, 1, 4)).astype(np.float32)


@pytest.mark.parametrize(
    "proto",
    [loop(GATHER), loop(SLICE), loop(SCALE), SCAN],
    ids=["gather", "slice", "scale", "scan"],
)
def test_the_steps_share_their_kernels(proto, swiftshader):
    assert_matches_onnxruntime(proto, [signal(17)], swiftshader)
    program = iree_spv.compile(proto, target="swiftshader", shapes=[(50, 1, 4)])
    assert len({it.spirv for it in program.dispatches}) < 10


@pytest.mark.parametrize("most", ['""', "billion", "one"])
def test_a_condition_on_the_counter(most):
    assert_matches_onnxruntime(loop(most=most, goes_on="more = Less (i, five)"), [signal(9)])


def test_a_loop_of_no_trips():
    assert_matches_onnxruntime(loop(most="zero"), [signal(3)])


def test_a_state_that_grows_and_a_list_that_does():
    proto = parse("""
    g (float[3, 1, 4] x) => (float[?, 4] grown, float[?, 4] listed) {
      none = SequenceEmpty ()
      grown, list = Loop (five, "", h0, none) <body =
        b (int64 i, bool go, float[?, 4] h, seq(float[?, 4]) old)
        => (bool more, float[?, 4] new, seq(float[?, 4]) longer) {
          more = Identity (go)  top = Gather (x, one)  new = Concat <axis = 0> (h, top)
          longer = SequenceInsert (old, new)
        }>
      listed = ConcatFromSequence <axis = 0> (list)
    }""")
    assert_matches_onnxruntime(proto, [signal(3)])


def test_a_condition_on_the_data_is_refused_by_name():
    proto = loop(goes_on="top = ReduceMax <keepdims = 0> (new)  more = Less (top, half)")
    with pytest.raises(
        iree_spv.Error, match="Loop 'last': its condition 'more' depends on the data"
    ):
        iree_spv.compile(proto, target="swiftshader", shapes=[(3, 1, 4)])


@pytest.mark.parametrize(
    "proto",
    [
        loop(most="billion"),
        loop(most='""'),
        loop(most='""', goes_on="more = Less (i, billion)"),
    ],
    ids=["counted", "endless", "conditional"],
)
def test_a_billion_trips_are_refused(proto):
    with pytest.raises(iree_spv.Error, match="more than 4,096 trips"):
        specialize(proto, [signal(3)])


def test_the_trips_of_nested_loops_count_together():
    proto = parse("""
    g (float[4] x) => (float[4] y) <int64 many = {4000}> {
      y = Loop (many, yes, x) <body = a (int64 i, bool c, float[4] h) => (bool c, float[4] r) {
        r = Loop (many, yes, h) <body = b (int64 j, bool d, float[4] g) => (bool d, float[4] s) {
          s = Sin (g)
        }>
      }>
    }""")
    with pytest.raises(SourceError, match="counting those of the loops around it"):
        iree_spv.compile(proto, target="swiftshader")


def test_the_advice_for_a_random_op_in_a_loop_cuts_around_the_loop():
    proto = onnx.parser.parse_model("""<ir_version: 9, opset_import: ["" : 19]>
    g (float[3] x) => (float[3] y) <int64 n = {3}, bool yes = {1}> {
      r = Relu (x)
      l = Loop (n, yes, r) <body = b (int64 i, bool c, float[3] h) => (bool d, float[3] k) {
        d = Identity (c)  e = RandomNormalLike (h)  k = Add (h, e)
      }>
      y = Neg (l)
    }""")
    with pytest.raises(iree_spv.Error, match=r"export .*\n.*--last r\n.*--first l$"):
        iree_spv.compile(proto, target="swiftshader")
    assert iree_spv.compile(proto, target="swiftshader", first="l").dispatches
