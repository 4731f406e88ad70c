"""Layers on tensors beyond the buffer range. The range is small, so the tensors can be."""

from dataclasses import replace

import numpy as np
import pytest

from iree_spv.compiler import compile_graph
from iree_spv.errors import LimitError
from tests.support.kernels import run_poisoned
from tests.support.onnx_models import model, node, run_onnxruntime, specialize

RNG = np.random.default_rng(0)
RANGE = 1 << 16
HEIGHT, WIDTH, CHANNELS = 64, 40, 16  # Two and a half times the range.


def normal(*shape):
    return RNG.normal(size=shape).astype(np.float32)


def group_norm(groups):
    nodes = [
        node("Reshape", "large,grouped", "rows"),
        node("InstanceNormalization", "rows,scale,scale", "standard"),
        node("Shape", "large", "shape"),
        node("Reshape", "standard,shape", "made"),
    ]
    return nodes, {"grouped": [0, groups, -1], "scale": normal(groups)}


def pad(mode, amount):
    return [node("Pad", "large,pads", "made", mode=mode)], {"pads": [0, 0, amount, amount] * 2}


def gather(axis, positions):
    return [node("Gather", "large,at", "made", axis=axis)], {"at": positions}


def resize(mode, height, mapping="align_corners"):
    settings = {"mode": mode, "coordinate_transformation_mode": mapping}
    return [node("Resize", "large,,,to", "made", **settings)], {"to": [1, CHANNELS, height, 53]}


def roll(axis, extent):
    nodes = [
        node("Split", "large,parts", "a,b", axis=axis),
        node("Concat", "b,a", "made", axis=axis),
    ]
    return nodes, {"parts": [extent - 3, 3]}


def gated(axis):
    return [node("Split", "large", "a,b", axis=axis, num_outputs=2), node("Mul", "a,b", "made")], {}


# Each makes "made" from "large", and comes with the channels of "made".
LAYERS = {
    "group norm": (*group_norm(4), CHANNELS),
    "group norm of one group": (*group_norm(1), CHANNELS),
    "circular padding": (*pad("wrap", 1), CHANNELS),
    "wide circular padding": (*pad("wrap", 3), CHANNELS),
    "reflected padding": (*pad("reflect", 2), CHANNELS),
    "some channels": (*gather(1, [0, 7, -1]), 3),
    "rows in order": (*gather(2, np.sort(RNG.integers(HEIGHT, size=50))), CHANNELS),
    "shuffled rows": (*gather(2, RNG.permutation(HEIGHT)), CHANNELS),
    "linear resize": (*resize("linear", 101), CHANNELS),
    "cubic resize": (*resize("cubic", 37), CHANNELS),
    "nearest resize": (*resize("nearest", 101), CHANNELS),
    "rolled rows": (*roll(2, HEIGHT), CHANNELS),
    "gated channels": (*gated(1), CHANNELS // 2),
    "gated rows": (*gated(2), CHANNELS),
    "pixel shuffle": ([node("DepthToSpace", "large", "made", blocksize=2)], {}, CHANNELS // 4),
    "transpose": ([node("Transpose", "large", "made", perm=[0, 1, 3, 2])], {}, CHANNELS),
    "softmax of rows": ([node("Softmax", "large", "made", axis=2)], {}, CHANNELS),
    "softmax of channels": ([node("Softmax", "large", "made", axis=1)], {}, CHANNELS),
    "warp": (
        [node("Cos", "grid", "points"), node("GridSample", "large,points", "made")],
        {"grid": normal(1, 30, 30, 2) * 3},
        CHANNELS,
    ),
}


def network(name, is_temporary):
    """The layer between convolutions, where channels are innermost, or between the ports."""
    nodes, constants, channels = LAYERS[name]
    if not is_temporary:
        x = normal(1, CHANNELS, HEIGHT, WIDTH)
        return model(nodes, {"large": x}, constants, "made"), x
    first = [node("Conv", "x,w", "sums", pads=[1] * 4), node("Relu", "sums", "large", name="relu")]
    weights = {"w": normal(CHANNELS, 2, 3, 3), "v": normal(2, channels, 3, 3), "bias": normal(2)}
    x, last = normal(1, 2, HEIGHT, WIDTH), node("Conv", "made,v,bias")
    return model([*first, *nodes, last], {"x": x}, constants | weights), x


def check(device, name, is_temporary, bindings):
    proto, x = network(name, is_temporary)
    target = replace(device.target, max_buffer_range=RANGE, max_bindings=bindings)
    bundle = compile_graph(specialize(proto, [x]), target)
    for dispatch in bundle.dispatches:
        assert len(dispatch.bindings) <= bindings
        assert all(b.size <= RANGE and b.offset % 256 == 0 for b in dispatch.bindings)
    assert len(bundle.dispatches) < 100
    (wanted,) = run_onnxruntime(proto, [x])
    np.testing.assert_allclose(run_poisoned(device, bundle, [x])[0], wanted, rtol=1e-4, atol=1e-3)


@pytest.mark.parametrize(
    "name", ["group norm", "circular padding", "some channels", "rolled rows", "warp"]
)
def test_a_layer_between_convolutions(swiftshader, name):
    check(swiftshader, name, True, 16)


@pytest.mark.parametrize("name", ["cubic resize", "gated channels", "shuffled rows"])
def test_a_layer_between_ports(swiftshader, name):
    check(swiftshader, name, False, 16)


@pytest.mark.parametrize(
    ("name", "is_temporary"),
    [
        ("circular padding", True),
        ("group norm", True),
        ("cubic resize", True),
        ("softmax of channels", False),
    ],
)
def test_a_layer_without_a_binding_to_spare(swiftshader, name, is_temporary):
    check(swiftshader, name, is_temporary, 4)


def test_a_gather_without_a_binding_for_each_window_names_what_it_reads(swiftshader):
    with pytest.raises(LimitError, match=r"'made' reads all over 'relu', of 163,840 bytes.*4 buff"):
        check(swiftshader, "warp", True, 4)


@pytest.mark.exhaustive
@pytest.mark.parametrize("is_temporary", [False, True])
@pytest.mark.parametrize("name", LAYERS)
def test_every_layer(device, name, is_temporary):
    check(device, name, is_temporary, 16)
