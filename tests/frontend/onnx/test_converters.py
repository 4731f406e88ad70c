"""Older opsets and random settings, which the node tests leave out, against onnxruntime."""

import itertools

import numpy as np
import pytest

from iree_spv import reference
from iree_spv.errors import SourceError
from tests.support.onnx_models import (
    model,
    node,
    one_node,
    run_onnxruntime,
    run_reference,
    specialize,
)

RNG = np.random.default_rng(0)
X = RNG.normal(size=(2, 4, 5, 7)).astype(np.float32)


def floats(*numbers):
    return np.array(numbers, np.float32)


def assert_agrees(op, opset, constants=(), x=X, outputs="y", **attributes):
    """One node on `x` and then the constants, of which None is left out."""
    named = {f"c{k}": value for k, value in enumerate(constants) if value is not None}
    inputs = ["x", *(f"c{k}" * (value is not None) for k, value in enumerate(constants))]
    nodes = [node(op, ",".join(inputs), outputs, **attributes)]
    proto = model(nodes, {"x": x}, named, outputs, opset)
    for got, wanted in zip(run_reference(proto, [x]), run_onnxruntime(proto, [x]), strict=True):
        assert reference.compare(got, wanted, 1e-5) is None, (op, attributes, constants)


@pytest.mark.parametrize(
    ("op", "opset", "constants", "attributes"),
    [
        ("Softmax", 9, [], {}),
        ("LogSoftmax", 11, [], {"axis": -2}),
        ("Clip", 9, [], {"min": -0.5}),
        ("Clip", 11, [None, np.float32(0.5)], {}),
        ("Pad", 9, [], {"pads": [0, 0, 1, -2, 0, 1, 0, 3], "value": 2.5}),
        ("Pad", 11, [[0, 0, -1, 2, 0, 0, 2, -3]], {"mode": "edge"}),
        ("Slice", 9, [], {"starts": [1, -4], "ends": [99, -1], "axes": [1, 3]}),
        ("Slice", 13, [[-99, 99], [-99, -(2**63)], [2, -1], [-1, -3]], {}),
        ("Split", 11, [], {"axis": -1, "split": [3, 4], "outputs": "y,z"}),
        ("Squeeze", 9, [], {"x": X[:1, :, :1]}),
        ("Unsqueeze", 11, [], {"axes": [-1, 1]}),
        ("ReduceSum", 11, [], {"axes": [1, -1], "keepdims": 0}),
        ("ReduceMean", 13, [], {"axes": [2, 3]}),
        ("ReduceMean", 13, [], {"axes": [3], "x": (X * 9).astype(np.int32)}),
        ("Sign", 9, [], {"x": np.array([0, 1, 200], np.uint8)}),
        ("Upsample", 7, [], {"scales": [1.0, 1.0, 2.0, 1.5]}),
        ("Upsample", 9, [floats(1, 1, 2, 3)], {"mode": "linear"}),
        ("Resize", 10, [floats(1, 1, 0.6, 1.7)], {}),
        ("Resize", 10, [floats(1, 1, 0.6, 1.7)], {"mode": "linear"}),
        (
            "Resize",
            11,
            [floats(), floats(), [2, 4, 3, 9]],
            {"coordinate_transformation_mode": "tf_half_pixel_for_nn"},
        ),
        ("Dropout", 9, [], {"ratio": 0.3}),
        ("BatchNormalization", 7, [floats(1, 2, 3, 4)] * 4, {"spatial": 1}),
        ("GroupNormalization", 21, [floats(1, 2, 3, 4)] * 2, {"num_groups": 2}),
        ("LRN", 9, [], {"size": 3, "alpha": 0.5}),
        (
            "Gemm",
            9,
            [floats([1, 2], [3, 4]), floats(5, 6)],
            {"x": floats([1, 2], [3, 5]), "transA": 1, "beta": 2.0},
        ),
        ("QuantizeLinear", 10, [np.float32(0.01), np.int8(-3)], {}),
    ],
)
def test_older_forms(op, opset, constants, attributes):
    assert_agrees(op, opset, constants, **attributes)


def random_window(rng, dilations=True):
    sizes = rng.integers(1, 4, 2)
    window = {"kernel_shape": sizes.tolist(), "strides": rng.integers(1, 4, 2).tolist()}
    if mode := rng.choice(["", "", "VALID", "SAME_UPPER", "SAME_LOWER"]):
        # Where a stride exceeds its window, onnxruntime's SAME departs from the specification.
        strides = np.minimum(window["strides"], sizes).tolist()
        return window | {"auto_pad": str(mode), "strides": strides}
    window["pads"] = rng.integers([*sizes, *sizes]).tolist()
    return window | {"dilations": rng.integers(1, 2 + dilations, 2).tolist()}


def test_random_convolutions():
    rng = np.random.default_rng(0)
    for op, group, _ in itertools.product(("Conv", "ConvTranspose"), (1, 2, 4), range(12)):
        window = random_window(rng)
        weight = rng.normal(size=(4, 4 // group, *window["kernel_shape"])).astype(np.float32)
        assert_agrees(op, 22, [weight, floats(1, 2, 3, 4)], group=group, **window)


@pytest.mark.parametrize("mode", ["SAME_UPPER", "SAME_LOWER"])
def test_same_padding_with_a_stride_beyond_the_window_is_refused(mode):
    x, weight = floats([[1, 2]]), floats([[10]])
    nodes = [node("ConvTranspose", "x,w", strides=[3], auto_pad=mode)]
    with pytest.raises(SourceError, match=r"a padding of -2.*state pads and output_padding"):
        run_reference(model(nodes, {"x": x}, {"w": weight}), [x])
    assert_agrees("ConvTranspose", 21, [weight], x, strides=[3], output_padding=[2])


def test_an_empty_auto_pad_is_not_set():
    weight = RNG.normal(size=(4, 4, 3, 3)).astype(np.float32)
    for op, constants in (("Conv", [weight]), ("ConvTranspose", [weight]), ("MaxPool", [])):
        assert_agrees(op, 17, constants, auto_pad="", kernel_shape=[3, 3])
    assert_agrees("Conv", 17, [weight], auto_pad="", pads=[1, 0, 2, 1])


@pytest.mark.parametrize("opset", [11, 19])
@pytest.mark.parametrize(
    ("sizes", "strides"), [([7, 8], [7, 8]), ([8, 3], [3, 2]), ([2, 9], [1, 3]), ([7, 2], [1, 1])]
)
def test_pool_windows_larger_than_the_input(opset, sizes, strides):
    window = {"kernel_shape": sizes, "strides": strides, "pads": [1, 0, 0, 0]}
    for ceil_mode, counts_padding in itertools.product((0, 1), (0, 1)):
        window["ceil_mode"] = ceil_mode
        assert_agrees("MaxPool", opset, outputs="y,at", **window)
        assert_agrees("AveragePool", opset, count_include_pad=counts_padding, **window)


def test_random_pools():
    rng = np.random.default_rng(0)
    for _ in range(40):
        counts_padding = int(rng.integers(2))
        window = random_window(rng, dilations=not counts_padding)
        window["ceil_mode"] = int("pads" in window and rng.integers(2))
        assert_agrees("AveragePool", 22, count_include_pad=counts_padding, **window)
        assert_agrees("MaxPool", 22, outputs="y,at", storage_order=counts_padding, **window)


@pytest.mark.parametrize(
    "mapping", ["half_pixel", "pytorch_half_pixel", "align_corners", "asymmetric"]
)
def test_resize(mapping):
    roundings = ("round_prefer_floor", "round_prefer_ceil", "floor", "ceil")
    modes = [{"mode": "linear"}, {"mode": "cubic"}, *({"nearest_mode": r} for r in roundings)]
    targets = [[floats(1, 1, 2, 4)], [floats(1, 1, 0.6, 1.3)], [None, [2, 4, 1, 10]]]
    for mode, target in itertools.product(modes, targets):
        assert_agrees("Resize", 19, [None, *target], coordinate_transformation_mode=mapping, **mode)


@pytest.mark.parametrize("mode", ["nearest", "linear"])
def test_resizing_by_a_plain_ratio_needs_no_gather(mode):
    proto = model([node("Resize", "x,,s", mode=mode)], {"x": X}, {"s": floats(1, 1, 2, 1.5)})
    assert not any(op.tables for op in specialize(proto, [X]).ops)


def test_quantized_convolution_with_padding_groups_and_scales_per_channel():
    x, weight = (
        RNG.integers(256, size=X.shape, dtype=np.uint8),
        RNG.integers(256, size=(4, 2, 3, 3), dtype=np.uint8),
    )
    scales = floats(1, 2, 3, 4) / 1000
    constants = [np.float32(0.5), np.uint8(131), weight, scales, np.full(4, 120, np.uint8)]
    constants += [np.float32(0.7), np.uint8(100), np.array([5, -900, 70, 0], np.int32)]
    assert_agrees("QLinearConv", 13, constants, x, group=2, pads=[1, 0, 2, 1], strides=[2, 1])


@pytest.mark.parametrize("tenths", [3, 6, 12])
def test_a_nearest_resize_keeps_the_ties_of_its_scale(tenths):
    settings = {"coordinate_transformation_mode": "asymmetric", "nearest_mode": "floor"}
    made = one_node("Resize", [np.arange(200)], [None, floats(tenths / 10)], **settings)
    np.testing.assert_array_equal(run_reference(*made)[0], np.arange(20 * tenths) * 10 // tenths)
