"""Products of bytes on software drivers: whole words are moved, and the sums are exact."""

import numpy as np
import pytest

from iree_spv import ops
from iree_spv.schedule.model import Schedule, axis
from tests.support.kernels import check, graph_of, steps
from tests.support.onnx_models import model, node, specialize


def convolution(x, w, zero=0):
    """Channels last, and padded with the zero point."""
    nodes = [
        node("Transpose", "x", "image", perm=[0, 3, 1, 2]),
        node("ConvInteger", "image,w,zero", pads=[w.shape[-1] // 2] * 4),
    ]
    return specialize(model(nodes, {"x": x}, {"w": w, "zero": np.int8(zero)}), [x])


def random_bytes(*shape):
    return np.random.default_rng(shape).integers(-128, 128, shape, np.int8)


@pytest.mark.parametrize("zero", [-128, 77])
def test_one_broadcast_serves_the_four_bytes_of_a_word(device, zero):
    lanes, x = device.target.subgroup_size, random_bytes(1, 3, 8, 8)
    axes = (
        axis("ow", register=lanes),
        axis("oc", subgroup=1, invocation=lanes, vector=2),
        axis("ic", vector=4),
    )
    schedule = Schedule(axes, pack=(1,), broadcast=(0,), chain=True)
    bundle = check(device, convolution(x, random_bytes(16, 8, 3, 3), zero), schedule, [x])
    assert bundle.dispatches[0].assembly.count("OpGroupNonUniformBroadcast") == lanes


def test_float_runs_are_cut_before_they_would_round(swiftshader):
    x, w = np.full((1, 1, 1, 1028), -128, np.int8), np.full((1, 1028, 1, 1), -128, np.int8)
    x[..., 0] = w[:, 0] = 127  # The sum is odd, and above 2**24.
    schedule = Schedule((axis("ic", register=257, vector=4),))
    assert (
        "OpSDot" not in check(swiftshader, convolution(x, w), schedule, [x]).dispatches[0].assembly
    )


@pytest.mark.parametrize(("side", "uses_matrices"), [(5, True), (56, False)])
def test_emulated_matrices_take_only_small_products_of_bytes(side, uses_matrices):
    graph = convolution(random_bytes(1, side, side, 32), random_bytes(32, 32, 3, 3))
    (launch,) = steps(graph, target="lavapipe-26")
    assert ("fragment" in str(launch.schedule)) == uses_matrices


def test_bytes_that_fill_only_the_end_of_a_word_are_stored_singly(swiftshader):
    graph = graph_of(ops.permute(ops.input((2, 7), "i8"), (1, 0)))
    check(swiftshader, graph, Schedule((axis("d0", register=2), axis("d1", register=2))))
