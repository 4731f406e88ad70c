"""Recurrent layers, Einsum, norms and com.microsoft's ops against onnxruntime."""

import itertools

import numpy as np
import pytest

from iree_spv.compiler import compile_graph
from iree_spv.errors import SourceError
from tests.support.kernels import run_poisoned
from tests.support.onnx_models import (
    assert_matches_onnxruntime,
    model,
    node,
    one_node,
    run_onnxruntime,
    run_reference,
    specialize,
)

RNG = np.random.default_rng(0)
GATES = {"RNN": 1, "GRU": 3, "LSTM": 4}


def normal(*shape):
    return RNG.normal(size=shape).astype(np.float32)


def check(op, inputs, constants=(), device=None, **attributes):
    assert_matches_onnxruntime(*one_node(op, inputs, constants, **attributes), device, 1e-4)


def recurrent(op, steps=5, batch=3, hidden=4, direction="forward", lengths=None, **attributes):
    """With every optional input, if there are `lengths`."""
    count, width = 1 + (direction == "bidirectional"), GATES[op] * hidden
    weights = [normal(count, width, 6), normal(count, width, hidden) / hidden**0.5]
    if lengths is not None:
        weights += [normal(count, 2 * width), np.array(lengths, "i4"), normal(count, batch, hidden)]
        weights += [normal(count, batch, hidden), normal(count, 3 * hidden)] * (op == "LSTM")
    outputs = "y,h,c" if op == "LSTM" else "y,h"
    attributes |= {"hidden_size": hidden, "direction": direction, "outputs": outputs}
    return one_node(op, [normal(steps, batch, 6)], weights, **attributes)


@pytest.mark.parametrize("direction", ["forward", "reverse", "bidirectional"])
@pytest.mark.parametrize(
    ("op", "attributes"),
    [
        ("RNN", {}),
        ("RNN", {"clip": 0.7}),
        ("GRU", {}),
        ("GRU", {"linear_before_reset": 1, "clip": 0.7}),
        ("LSTM", {}),
        ("LSTM", {"input_forget": 1}),
        ("LSTM", {"clip": 0.7}),
    ],
)
def test_recurrent_layers(op, attributes, direction):
    for lengths in (None, [5, 5, 5], [2, 5, 0]):
        assert_matches_onnxruntime(
            *recurrent(op, direction=direction, lengths=lengths, **attributes)
        )


@pytest.mark.parametrize("op", ["GRU", "LSTM"])
def test_every_optional_input_fits_the_least_limits_of_vulkan(swiftshader, op):
    layer = recurrent(op, steps=3, direction="bidirectional", lengths=[3, 1, 2])
    assert_matches_onnxruntime(*layer, swiftshader, 1e-4, target="vulkan-baseline")


def test_each_direction_has_its_own_activations(swiftshader):
    names = ["HardSigmoid", "LeakyRelu", "Softsign", "Sigmoid", "ScaledTanh", "Affine"]
    numbers = {"activation_alpha": [0.3, 0.1, 0.8, 0.5], "activation_beta": [0.4, 0.7, 0.2]}
    layer = recurrent("LSTM", direction="bidirectional", activations=names, **numbers)
    assert_matches_onnxruntime(*layer, swiftshader, 1e-4)


@pytest.mark.parametrize(("op", "direction"), [("LSTM", "bidirectional"), ("GRU", "forward")])
def test_a_hundred_steps_share_their_kernels(swiftshader, op, direction):
    proto, arrays = recurrent(op, 100, 1, 128, direction)
    bundle = compile_graph(specialize(proto, arrays), swiftshader.target)
    assert len(bundle.shaders) < 20
    results = run_poisoned(swiftshader, bundle, arrays)
    for got, wanted in zip(results, run_onnxruntime(proto, arrays), strict=True):
        np.testing.assert_allclose(got, wanted, atol=1e-4)


@pytest.mark.parametrize(
    ("equation", "shapes"),
    [
        ("bchw,bkc->bkhw", [(2, 3, 4, 5), (2, 6, 3)]),
        ("bmchw,bnmc->bmhwn", [(1, 2, 3, 4, 5), (1, 6, 2, 3)]),
        ("ij,jk,kl->li", [(3, 40), (40, 2), (2, 7)]),
        ("i,j", [(3,), (4,)]),
        ("ij,kl->", [(3, 2), (4, 5)]),
        ("bA->Ab", [(3, 2)]),
        ("ba", [(3, 2)]),
        ("iij->ji", [(3, 3, 2)]),
        ("...ij, ...jk -> ...ik", [(2, 1, 3, 4), (1, 5, 4, 2)]),
        ("i...,i...", [(3, 2, 4), (3, 2, 4)]),
        ("ij,ij->ij", [(3, 1), (3, 4)]),
        (",i->i", [(), (4,)]),
    ],
)
def test_einsum(swiftshader, equation, shapes):
    arrays = list(itertools.starmap(normal, shapes))
    check("Einsum", arrays, device=swiftshader, equation=equation)
    halves = [array.astype("f2") for array in arrays]
    (y,) = run_reference(*one_node("Einsum", halves, equation=equation))
    np.testing.assert_allclose(y, np.einsum(equation, *arrays), atol=0.05, rtol=0.01)


@pytest.mark.parametrize("equation", ["ij,jk", "ijk", "i1", "ij->ii", "ij->k", "ii"])
def test_a_malformed_einsum_is_refused(equation):
    with pytest.raises(SourceError, match="Einsum 'y': "):
        specialize(*one_node("Einsum", [normal(2, 3)], equation=equation))


@pytest.mark.parametrize(("p", "axis"), [(1, 0), (2, 1), (2, -1)])
def test_lp_normalization(swiftshader, p, axis):
    check("LpNormalization", [normal(3, 4, 5).clip(0.5) - 0.5], device=swiftshader, p=p, axis=axis)


@pytest.mark.parametrize(
    ("activation", "numbers"),
    [
        *[(name, []) for name in ("Relu", "Tanh", "Sigmoid")],
        *[("LeakyRelu", [0.2]), ("Clip", [-1.0, 2.0]), ("HardSigmoid", [0.3, 0.4])],
    ],
)
def test_fused_conv(activation, numbers):
    attributes = {"domain": "com.microsoft", "activation": activation, "pads": [1] * 4, "group": 2}
    attributes |= {"activation_params": numbers} if numbers else {}
    weights = [normal(6, 2, 3, 3), normal(6), normal(1, 6, 5, 5)]
    for count in (1, 2, 3):
        check("FusedConv", [normal(1, 4, 5, 5)], weights[:count], **attributes)


@pytest.mark.parametrize(
    ("op", "constants", "attributes"),
    [
        ("QuickGelu", [], {}),
        ("QuickGelu", [], {"alpha": 1.0}),
        ("Gelu", [], {}),
        ("BiasGelu", [normal(4)], {}),
        ("FastGelu", [normal(4)], {}),
        ("FusedGemm", [normal(5, 4), normal(5)], {"activation": "Relu", "transB": 1}),
        ("FusedGemm", [normal(4, 5)], {"activation": "LeakyRelu", "activation_alpha": 0.3}),
    ],
)
def test_other_fused_ops(op, constants, attributes):
    check(op, [normal(3, 4) * 3], constants, domain="com.microsoft", **attributes)


@pytest.mark.parametrize(
    ("left", "right", "attributes"),
    [
        ((2, 4, 3), (4, 5), {"transA": 1, "alpha": 0.25}),
        ((4,), (2, 5, 4), {"transB": 1}),
        ((3, 2, 6, 4), (5, 2, 6, 4), {"transBatchA": 1, "transBatchB": 1, "transB": 1}),
    ],
)
def test_fused_matmul(left, right, attributes):
    check("FusedMatMul", [normal(*left), normal(*right)], domain="com.microsoft", **attributes)


@pytest.mark.parametrize("op", ["Equal", "Less", "LessOrEqual", "Greater", "GreaterOrEqual"])
@pytest.mark.parametrize("dtype", ["f2", "f4", "i8", "u1", "?"])
def test_a_comparison_in_double_needs_no_doubles(swiftshader, op, dtype):
    near = np.float32(0.4)
    x = np.array([0, 1, 2, 3, 255, near, np.nextafter(near, 0), np.nextafter(near, 1), -2], "f4")
    x = (
        np.append(x, [np.inf, -np.inf, np.nan] * (dtype[0] == "f"))
        .astype("i8" if dtype == "u1" else dtype)
        .astype(dtype)
    )
    limits = np.array(
        [0.4, float(near), 2, 2.5, -2, 1e-300, 300, 1e300 if dtype[0] == "f" else 1e12]
    )
    nodes = [node("Cast", "x", "wide", to=11), node("Unsqueeze", "wide,last", "column")]
    nodes += [node(op, "column,limits"), node(op, "limits,column", "z")]
    nodes += [node(op, "column,wide", "both")]
    outputs = "y,z,both"
    if dtype[0] == "f":
        nodes += [node("Abs", "column", "size"), node(op, "size,limits", "far")]
        outputs += ",far"
    proto = model(nodes, {"x": x}, {"limits": limits, "last": [1]}, outputs)
    assert_matches_onnxruntime(proto, [x], swiftshader)


@pytest.mark.parametrize("types", ["f4 i4", "u4 f4", "u4 i4", "i8 f4", "i8 i8", "u8 i8"])
def test_a_comparison_in_double_of_two_types(swiftshader, types):
    whole = [0, 1, -1, 2**24, 2**24 + 1, 2**31 - 1, 2**31, -(2**63), 2**63 - 1]
    whole = np.array([*whole, *range(2**53, 2**53 + 5), -(2**53) - 1, -(2**53)])
    floats = np.float32([*whole, 0.5, -1e-40, -0.0, np.inf, np.nan])
    a, b = (floats if it == "f4" else whole.astype(it) for it in types.split())
    a = a[:, None]
    nodes = [node("Cast", "a", "c", to=11), node("Cast", "b", "d", to=11)]
    nodes += [node("Less", "c,d"), node("Equal", "c,d", "z")]
    proto = model(nodes, {"a": a, "b": b}, outputs="y,z")
    assert_matches_onnxruntime(proto, [a, b], swiftshader)
