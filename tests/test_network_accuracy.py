"""The benchmark's networks in half precision and in int8, against onnxruntime."""

import functools
import re
from dataclasses import replace

import numpy as np
import pytest

import iree_spv
from iree_spv.compiler import compile_graph
from iree_spv.target import load_target
from tests.support import needs
from tests.support.onnx_models import run_onnxruntime, specialize

QuantType = needs.module("onnxruntime.quantization").QuantType
networks = needs.module("tools.bench.networks")
quantize = needs.module("tools.bench.quantized").quantize

NETWORKS = networks.NETWORKS
TWO_LAYERS = networks.Network(lambda net: net.conv(net.conv("image", 64), 64), 32, (8, 8), ())
ENCODINGS = {
    "usual": {},
    "signed per tensor": {"activation_type": QuantType.QInt8, "per_channel": False},
    "unsigned per tensor": {
        "activation_type": QuantType.QUInt8,
        "weight_type": QuantType.QUInt8,
        "per_channel": False,
    },
}


def cases(quick, every):
    """One case on two layers, then the long ones."""
    long = [pytest.param(*case, marks=pytest.mark.exhaustive) for case in every]
    return [pytest.param("two layers", *quick), *long]


@functools.lru_cache(maxsize=1)
def network(name):
    """The model, an image, and onnxruntime's answer in f32."""
    own = NETWORKS.get(name, TWO_LAYERS)
    image = np.random.default_rng(1).standard_normal((1, own.channels, *own.size), "f4")
    proto = own.build()
    return proto, image, run_onnxruntime(proto, [image])[0]


def distance(got, expected):
    return np.linalg.norm(got - expected) / np.linalg.norm(expected)


def share_of_work(program, instruction):
    flops = [d.flops for d in program.dispatches if re.search(instruction, d.assembly)]
    return sum(flops) / sum(d.flops for d in program.dispatches)


@pytest.mark.parametrize(
    ("name", "precision"),
    cases(["f16"], [(x, mode) for x in NETWORKS for mode in ("f16", "f16-fast")]),
)
def test_half_precision_on_matrix_units(lavapipe, name, precision):
    proto, image, expected = network(name)
    with iree_spv.compile(proto, device=lavapipe, precision=precision) as program:
        assert distance(program(image), expected) < 1e-2
        assert share_of_work(program, "OpCooperativeMatrixMulAddKHR") > 0.8


@pytest.mark.parametrize("name", cases([], [(x,) for x in NETWORKS]))
def test_half_multiply_adds(lavapipe, name):
    """As on a phone: the GPU rules, no matrix units, and no promise of how conversions round."""
    features = lavapipe.target.features - {"cooperative_matrix", "round_to_even16"}
    target = replace(lavapipe.target, rules="gpu", matrix_shapes=(), features=features)
    proto, image, expected = network(name)
    with iree_spv.compile(proto, device=lavapipe, target=target, precision="f16-fast") as program:
        assert distance(program(image), expected) < 1e-2
        assert share_of_work(program, "%f16x2 %glsl Fma") > 0.8


@pytest.mark.parametrize(
    ("name", "form", "encoding"),
    cases(
        ["qdq", "usual"],
        [
            (x, form, encoding)
            for x in ("resnet50", "denoiser")
            for form in ("qdq", "qoperator")
            for encoding in ENCODINGS
        ],
    ),
)
def test_int8(lavapipe, name, form, encoding):
    proto, image, unquantized = network(name)
    proto = quantize(proto, form, **ENCODINGS[encoding])
    (expected,) = run_onnxruntime(proto, [image])
    with iree_spv.compile(proto, device=lavapipe) as program:
        # Two runs that round independently lie this far apart, and a fault takes them further.
        assert distance(program(image), expected) < 2**0.5 * distance(expected, unquantized)

    bundle = compile_graph(specialize(proto, [image]), load_target("nvidia-ampere"))
    integer_units = r"OpSDot|OpCooperativeMatrixMulAddKHR.*Signed"
    assert share_of_work(bundle, integer_units) >= 0.9
    weights = sum(buffer.size_bytes for buffer in bundle.buffers if buffer.kind == "constant")
    assert weights <= 1.5 * proto.ByteSize()
