"""Corners that the specification leaves open, or that exporters read as onnxruntime does."""

import ml_dtypes
import numpy as np
import pytest

from iree_spv.errors import SourceError
from tests.support.onnx_models import (
    assert_matches_onnxruntime,
    model,
    node,
    one_node,
    onnx,
    run_reference,
)

X = np.arange(24, dtype=np.float32).reshape(1, 2, 12)
NIBBLES = [ml_dtypes.int4, ml_dtypes.uint4]


@pytest.mark.parametrize("split", [np.int64(1), np.int64([1, 1])])
def test_unbind_as_torchscript_writes_it(split):
    nodes = [
        node("SplitToSequence", "x,split", "parts", axis=1, keepdims=0),
        node("ConcatFromSequence", "parts", axis=1),
    ]
    assert_matches_onnxruntime(model(nodes, {"x": X}, {"split": split}), [X])


@pytest.mark.parametrize("scale", [None, np.float32(0.3)])
@pytest.mark.parametrize("zero", [None, np.uint8(3)])
def test_the_zero_point_decides_the_type_of_a_qgemm(scale, zero):
    a, encoding = np.arange(6, dtype=np.uint8).reshape(2, 3), [np.float32(0.7), np.uint8(1)]
    constants = [*encoding, a.T.copy(), *encoding, None, scale, zero]
    assert_matches_onnxruntime(*one_node("QGemm", [a], constants, domain="com.microsoft"))


@pytest.mark.parametrize("kind", NIBBLES)
@pytest.mark.parametrize("source", ["f4", "i4"])
def test_casts_to_four_bits(kind, source, swiftshader):
    x = np.array([-9.5, -2.5, -1.7, 0.5, 1.5, 2.6, 7.5, 8, 17, 300]).astype(source)
    nodes = [node("CastLike", "x,like", "narrow"), node("Cast", "narrow", to=1)]
    proto = model(nodes, {"x": x}, {"like": np.zeros(1, kind)})
    assert_matches_onnxruntime(proto, [x], swiftshader)


@pytest.mark.parametrize("kind", NIBBLES)
def test_a_zero_point_of_four_bits_in_a_constant_node(kind):
    nodes = [
        node("Constant", "", "zero", value=onnx.numpy_helper.from_array(np.array(2, kind))),
        node("QuantizeLinear", "x,scale,zero", "narrow"),
        node("DequantizeLinear", "narrow,scale,zero"),
    ]
    assert_matches_onnxruntime(model(nodes, {"x": X}, {"scale": np.float32(0.9)}), [X])


@pytest.mark.parametrize("mode", ["SAME_UPPER", "SAME_LOWER"])
@pytest.mark.parametrize(("size", "stride"), [(1, 2), (1, 3), (1, 4), (2, 6), (3, 7), (4, 3)])
@pytest.mark.parametrize("counts_padding", [0, 1])
def test_same_padding_with_a_stride_beyond_the_window(mode, size, stride, counts_padding):
    window = {"auto_pad": mode, "kernel_shape": [size], "strides": [stride]}
    assert_matches_onnxruntime(
        *one_node("AveragePool", [X], count_include_pad=counts_padding, **window)
    )


def test_a_convolution_is_refused_only_where_runtimes_disagree_on_its_padding():
    weight = np.ones((1, 2, 1), np.float32)
    assert_matches_onnxruntime(*one_node("Conv", [X], [weight], auto_pad="SAME_UPPER", strides=[2]))
    with pytest.raises(SourceError, match="state pads instead"):
        run_reference(*one_node("Conv", [X], [weight], auto_pad="SAME_UPPER", strides=[4]))
