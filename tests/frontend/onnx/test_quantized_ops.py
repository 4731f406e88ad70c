"""com.microsoft's quantized ops, four-bit types and Resize on bytes, beside onnxruntime."""

import numpy as np
import pytest

from iree_spv.errors import SourceError
from tests.support import needs
from tests.support.onnx_models import model, node, onnx, run_onnxruntime, run_reference

ml_dtypes = needs.module("ml_dtypes")

POOL = {"kernel_shape": [3, 2], "pads": [1, 0, 1, 1], "strides": [2, 1]}
OPS = [
    ("QLinearAdd", "a,s,z,b,t,v,u,z", {}),
    ("QLinearAdd", "a,s,z,b,t,v,u", {}),
    ("QLinearMul", "a,s,z,b,t,v,u,z", {}),
    ("QLinearSigmoid", "a,s,z,fine,v", {}),
    ("QLinearLeakyRelu", "a,s,z,t,v", {"alpha": 0.2}),
    ("QLinearSoftmax", "a,s,z,fine,least", {"opset": 13, "axis": 1}),
    ("QLinearSoftmax", "a,s,z,fine,least", {"opset": 11, "axis": 2}),
    ("QLinearGlobalAveragePool", "a,s,z,t,v", {}),
    ("QLinearGlobalAveragePool", "a,s,z,t,v", {"channels_last": 1}),
    ("QLinearAveragePool", "a,s,z,t,v", POOL),
    ("QLinearAveragePool", "a,s,z,t,v", POOL | {"channels_last": 1, "count_include_pad": 1}),
    (
        "QLinearAveragePool",
        "a,s,z,t,v",
        {"kernel_shape": [2, 2], "strides": [2, 2], "ceil_mode": 1},
    ),
    ("QLinearConcat", "u,z,a,s,z,a,u,z,a,t,v", {"axis": -2}),
    ("QLinearWhere", "mask,a,s,z,b,t,v,u,z", {}),
    ("QGemm", "m,s,z,w,columns,zeros,bias,coarse,v", {"transB": 1, "alpha": 0.5}),
    ("QGemm", "m,s,z,w,t,v", {"transA": 1, "transB": 1}),
]


def with_microsoft(proto):
    proto.opset_import.append(onnx.helper.make_opsetid("com.microsoft", 1))
    return proto


def random_bytes(dtype, *shape):
    return np.random.default_rng(shape).integers(0, 256, shape).astype(dtype)


@pytest.mark.parametrize("dtype", ["u1", "i1"])
@pytest.mark.parametrize(("op", "inputs", "attributes"), OPS, ids=[row[0] for row in OPS])
def test_each_op_is_within_a_step_of_onnxruntime(op, inputs, attributes, dtype):
    low = np.iinfo(dtype).min
    scales = {"s": 0.031, "t": 0.017, "u": 0.053, "fine": 1 / 256, "coarse": 0.11}
    values = {name: np.float32(scale) for name, scale in scales.items()}
    values |= {name: np.array(low + z, dtype) for name, z in (("z", 120), ("v", 70), ("least", 0))}
    values |= {"a": random_bytes(dtype, 2, 3, 5, 4), "b": random_bytes(dtype, 5, 1)}
    values |= {"m": random_bytes(dtype, 6, 6), "w": random_bytes(dtype, 3, 6)}
    values |= {"columns": np.float32([0.01, 0.02, 0.03]), "zeros": random_bytes(dtype, 3)}
    values |= {"bias": np.int32([900, -4000, 7]), "mask": random_bytes("u1", 4) > 100}
    used = {name: values[name] for name in inputs.split(",") if name}
    given = {name: used.pop(name) for name in ("a", "m") if name in used}
    proto = with_microsoft(
        model([node(op, inputs, domain="com.microsoft", **attributes)], given, used)
    )
    (got,), (expected,) = (
        run(proto, list(given.values())) for run in (run_reference, run_onnxruntime)
    )
    assert (got.dtype, got.shape) == (expected.dtype, expected.shape)
    assert len(np.unique(expected)) > 3
    np.testing.assert_allclose(got.astype(float), expected, atol=1e-4 if got.dtype == "f4" else 1)
    assert np.mean(np.abs(got.astype(float) - expected) > 0.5) < 0.1


@pytest.mark.parametrize("domain", ["", "com.microsoft"])
@pytest.mark.parametrize("dtype", [ml_dtypes.int4, ml_dtypes.uint4])
def test_four_bit_values_saturate_at_four_bits(dtype, domain):
    x = np.linspace(-3, 3, 15, dtype="f4").reshape(3, 5)
    constants = {"s": np.float32([0.11, 0.23, 0.37]), "z": np.array([1, 3, 5]).astype(dtype)}
    nodes = [
        node("QuantizeLinear", "x,s,z", "q", axis=0, domain=domain),
        node("DequantizeLinear", "q,s,z", "a", axis=0, domain=domain),
        node("DequantizeLinear", "w,s,z", "b", axis=0, domain=domain),
    ]
    constants["w"] = np.arange(15).reshape(3, 5).astype(dtype)
    proto = with_microsoft(model(nodes, {"x": x}, constants, "a,b"))
    np.testing.assert_array_equal(run_reference(proto, [x]), run_onnxruntime(proto, [x]))
    with pytest.raises(SourceError, match="result 'q' has four bits"):
        run_reference(proto, [x], last=["q"])


@pytest.mark.parametrize("dtype", ["u1", "i1"])
def test_linear_resize_of_bytes(dtype):
    def resize(x, scale):
        return model([node("Resize", "x,,s", mode="linear")], {"x": x}, {"s": np.float32(scale)})

    x = random_bytes(dtype, 1, 2, 5, 6)
    proto = resize(x, [1, 1, 2, 4])
    np.testing.assert_array_equal(
        run_reference(proto, [x]), run_onnxruntime(proto, [x]), strict=True
    )
    flat = np.broadcast_to(np.arange(256).astype(dtype)[:, None, None], (1, 256, 3, 3))
    (got,) = run_reference(resize(flat, [1, 1, 3, 7]), [flat])
    assert (got == flat[:, :, :1, :1]).all()  # The weights' rounding takes no step off.
