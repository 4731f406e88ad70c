"""The order of nodes, `If`, sequences, and the flags that a refusal gives."""

import shlex

import numpy as np
import pytest

from iree_spv.errors import SourceError
from iree_spv.frontend.onnx import read_onnx
from tests.support.onnx_models import (
    assert_matches_onnxruntime,
    model,
    node,
    onnx,
    run_reference,
    specialize,
)

X = np.arange(-9, 15, dtype=np.float32).reshape(2, 3, 4)


def parse(text):
    return onnx.parser.parse_model('<ir_version: 9, opset_import: ["" : 19]>' + text)


NESTED = """
g (float[n, 3, 4] x) => (float[] y) <int64 one = {1}, int64 two = {2}> {
  y = If (is_single) <
    then_branch = a () => (float[] r) <int64[1] first = {0}> { r = Squeeze (late, first) },
    else_branch = b () => (float[] s) {
      s = If (is_pair) <
        then_branch = c () => (float[] r) { r = Add (late, x) },
        else_branch = d () => (float[] r) { r = Det (late) }
      >
      is_pair = Equal (batch, two)
    }
  >
  is_single = Equal (batch, one)
  batch = Squeeze (shape)
  shape = Shape <end = 1> (x)
  late = Relu (x)
}"""


def test_shapes_decide_nested_branches_whose_nodes_are_out_of_order():
    proto = parse(NESTED)
    assert not read_onnx(proto).parameters[0].decides_shapes
    np.testing.assert_array_equal(run_reference(proto, [X[:1]])[0], X[0].clip(0))
    np.testing.assert_array_equal(run_reference(proto, [X])[0], X.clip(0) + X)
    with pytest.raises(SourceError, match=r"(?s)Det: 'r'.*--last late"):
        specialize(proto, [np.concatenate([X, X])])


def test_a_part_of_a_model_whose_nodes_are_out_of_order():
    proto = model([node("Neg", "b"), node("Abs", "a", "b"), node("Relu", "x", "a")], {"x": X})
    np.testing.assert_array_equal(run_reference(proto, [X], first=["b"])[0], -X)


def on_data(otherwise):
    return parse(f"""
    g (float[2, 3, 4] x) => (float[] y) <float zero = {{0}}> {{
      total = ReduceSum <keepdims = 0> (x)
      is_positive = Greater (total, zero)
      y = If (is_positive) <
        then_branch = a () => (float[] r) {{ r = Sqrt (x) }},
        else_branch = b () => (float[] r) {{ r = {otherwise} (x) }}
      >
    }}""")


def test_a_condition_on_data_stays_on_the_device(swiftshader):
    assert read_onnx(on_data("Neg")).is_static
    for x in (abs(X), -abs(X)):
        assert_matches_onnxruntime(on_data("Neg"), [x], swiftshader)
    with pytest.raises(SourceError, match=r"data decides its condition.*2x3x4xf32 and 4x3x2xf32"):
        specialize(on_data("Transpose"), [X])


def test_an_input_that_a_branch_takes_a_shape_from_decides_shapes():
    proto = parse("""
    g (float[2, 3, 4] x, int64[2] shape) => (float[] y) <bool yes = {1}> {
      y = If (yes) <
        then_branch = a () => (float[] r) { r = Reshape (x, shape) },
        else_branch = b () => (float[] r) { r = Neg (x) }
      >
    }""")
    assert [p.decides_shapes for p in read_onnx(proto).parameters] == [False, True]
    assert run_reference(proto, [X, np.array([4, 6])])[0].shape == (4, 6)


@pytest.mark.parametrize(
    ("split", "attributes"),
    [(None, {"keepdims": 0}), (None, {}), (np.int64(3), {}), ([1, 3], {"keepdims": 0})],
)
def test_chunk_and_unbind(split, attributes):
    nodes = [
        node(
            "SplitToSequence", "x" + ",split" * (split is not None), "parts", axis=-1, **attributes
        ),
        node("SequenceAt", "parts,last"),
        node("SequenceLength", "parts", "count"),
        node("SequenceErase", "parts,zero", "fewer"),
        node("SequenceInsert", "fewer,y,last", "more"),
        node("ConcatFromSequence", "more", "z", axis=-1),
    ]
    constants = {"last": -1, "zero": 0} | ({} if split is None else {"split": split})
    assert_matches_onnxruntime(model(nodes, {"x": X}, constants, "y,z,count"), [X])


def test_a_list_that_is_built_and_stacked():
    nodes = [
        node("SequenceEmpty", "", "none"),
        node("Neg", "x", "minus"),
        node("SequenceInsert", "none,x", "one"),
        node("SequenceInsert", "one,minus", "two"),
        node("Identity", "two", "same"),
        node("ConcatFromSequence", "same", axis=-2, new_axis=1),
    ]
    assert_matches_onnxruntime(model(nodes, {"x": X}), [X])


@pytest.mark.parametrize(
    ("last", "message"),
    [
        (node("SequenceAt", "parts,two"), "a sequence of 2 has no position 2"),
        (node("Relu", "parts"), r"is a seq\(tensor\(float\)\)"),
        (node("Identity", "parts"), "only tensors are supported"),
    ],
)
def test_misused_sequences(last, message):
    with pytest.raises(SourceError, match=message):
        specialize(model([node("SplitToSequence", "x", "parts"), last], {"x": X}, {"two": 2}), [X])


def remedies(proto, **cut):
    """The arguments of `read_onnx` that each of the refusal's lines of flags stands for."""
    with pytest.raises(SourceError) as refusal:
        read_onnx(proto, **cut)
    found = {}
    for line in str(refusal.value).splitlines():
        if line.startswith("to compile what comes "):
            heading, words = line.split(": ")[0], shlex.split(line.split(": ", 1)[1])
            found[heading.split()[-1]] = {
                side: [b for a, b in zip(words[::2], words[1::2], strict=True) if a == f"--{side}"]
                for side in ("first", "last")
            }
    return found


def test_the_flags_of_a_refusal_compile_the_rest():
    nodes = [
        node("Relu", "x", "it's a; name"),
        node("Unique", "it's a; name", "at"),
        node("Neg", "x", "other"),
        node("Mul", "other,at"),
        node("Abs", "x", "z"),
    ]
    proto = model(nodes, {"x": X}, outputs="y,z")
    found = remedies(proto)
    assert found == {
        "before": {"first": [], "last": ["it's a; name", "other", "z"]},
        "after": {"first": ["at"], "last": []},
    }
    assert len(run_reference(proto, [X], **found["before"])) == 3
    y, _ = run_reference(proto, [X[0, 0], X], **found["after"])
    np.testing.assert_array_equal(y, -X * X[0, 0])


def test_noise_can_be_given_as_an_argument():
    nodes = [
        node("RandomNormalLike", "x", "noise"),
        node("Add", "x,noise", "sum"),
        node("Relu", "sum"),
    ]
    proto = model(nodes, {"x": X})
    assert remedies(proto, last=["sum"]) == {"after": {"first": ["noise"], "last": ["sum"]}}
    with pytest.raises(SourceError, match=r"RandomNormalLike: 'noise' \(it is random: "):
        read_onnx(proto)


def test_the_flags_never_name_a_sequence():
    nodes = [node("Relu", "x", "a"), node("SplitToSequence", "a", "parts")]
    proto = model([*nodes, node("Each", "parts", domain="custom")], {"x": X})
    assert remedies(proto) == {"before": {"first": [], "last": ["a"]}}


def speech(sized_by_noise):
    """Noise meets many tensors that come from one. ONNX cannot infer the noise's rank."""
    nodes = [
        node("Relu", "x", "early"),
        node("Tanh", "early", "voice"),
        node("Shape", "voice", "shape"),
        node("Abs", "shape", "same"),
        node("Slice", "same,first,end", "cut"),
        node("ConstantOfShape", "cut", "like"),
        node("RandomNormalLike", "like", "h0"),
    ]
    for k in range(20):
        nodes += [node("Sin", "voice", f"v{k}"), node("Add", f"h{k},v{k}", f"h{k + 1}")]
    nodes += [node("Shape", "shape", "rank"), node("Abs", "rank", "end")]
    if not sized_by_noise:
        return model([*nodes, node("Neg", "h20")], {"x": X}, {"first": [0]})
    nodes += [
        node("ReduceMax", "h20", "longest", keepdims=0),
        node("Range", "zero,longest,step", "times"),
        node("Cos", "times", "wave"),
        node("Neg", "wave"),
    ]
    return model(nodes, {"x": X}, {"first": [0], "zero": np.float32(0), "step": np.float32(1)})


def test_the_flags_cut_where_few_tensors_cross_and_are_tried_first():
    found = remedies(speech(False))
    assert found == {
        "before": {"first": [], "last": ["voice"]},
        "after": {"first": ["h0"], "last": []},
    }
    assert read_onnx(speech(False), **found["after"]).is_static
    (y,) = run_reference(speech(False), [X, X], **found["after"])
    np.testing.assert_allclose(y, -X - 20 * np.sin(np.tanh(X.clip(0))), 1e-5)
    # Here the noise would decide a shape, so the flags start beyond that.
    assert remedies(speech(True))["after"] == {"first": ["times"], "last": []}
