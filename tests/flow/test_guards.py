"""A transposed convolution whose stride does not divide its window is a plain product too."""

import numpy as np
import pytest

import iree_spv
from iree_spv.spirv import supports_cooperative_matrix
from tests.support import needs
from tests.support.onnx_models import model, node, run_reference


def upsampler(window):
    weights = np.random.default_rng(0).standard_normal((16, 16, window, window)).astype("f4")
    nodes = [node("ConvTranspose", "x,w", strides=[2, 2], pads=[1] * 4)]
    return model(nodes, {"x": (1, 16, 5, 6)}, {"w": weights})


@pytest.mark.parametrize("window", [3, 4])
def test_it_gets_f16_operands_and_matrix_units(window):
    needs.require(supports_cooperative_matrix(), "spirv-tools with cooperative matrices")
    program = iree_spv.compile(upsampler(window), target="nvidia-ampere", precision="f16")
    assert any("OpCooperativeMatrixMulAddKHR" in d.assembly for d in program.dispatches)


def test_an_infinity_reaches_only_the_outputs_under_its_window(device):
    x = np.random.default_rng(1).standard_normal((1, 16, 5, 6)).astype("f4")
    x[0, 3, 2, 2] = np.inf
    (expected,) = run_reference(upsampler(3), [x])
    got = iree_spv.compile(upsampler(3), device=device, precision="f16")(x)
    assert np.isinf(expected).sum() == 16 * 9
    np.testing.assert_allclose(got, expected, atol=2e-2)
    finite = np.isfinite(expected)
    assert np.abs(got[finite] - expected[finite]).max() > 1e-4  # It was rounded to f16.
