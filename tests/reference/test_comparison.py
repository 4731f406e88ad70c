import math

import numpy as np
import pytest

from iree_spv.dtypes import DType
from iree_spv.reference import compare, relative_error


def floats(*values):
    return np.array(values, np.float32)


@pytest.mark.parametrize(
    ("dtype", "tolerance"), [(DType.f32, 1e-4), (DType.f16, 2e-3), (DType.bf16, 1.6e-2)]
)
@pytest.mark.parametrize("rms", [0, 100])
def test_the_tolerance_grows_with_the_rms_from_one(dtype, tolerance, rms):
    expected = np.array([0, 0, 0, 2 * rms]).astype(dtype.numpy)
    for factor, agrees in ((0.9, True), (1.1, False)):
        actual = expected.copy()
        actual[0] = factor * tolerance * max(rms, 1)
        assert (compare(actual, expected) is None) == agrees


def test_nan_and_infinity_must_match_and_hide_nothing():
    odd = [math.nan, math.inf, -math.inf]
    assert compare(floats(*odd, 1), floats(*odd, 1)) is None
    assert compare(floats(*odd, 2), floats(*odd, 1)) == (
        "1 of 4 elements differ; at [3] got 2.0, expected 1.0"
    )
    for actual in (*odd, 1):
        for expected in (*odd, 1):
            assert (compare(floats(actual), floats(expected)) is None) == (actual is expected)
    assert compare(floats(math.inf), floats(math.inf), 0) is None
    assert compare(np.array([1e300, 1e299]), np.array([1e300, 0]))


def test_integers_are_exact_whatever_their_sign():
    assert compare(np.array([2**62 + 1]), np.array([2**62]))
    assert compare(np.array([255], np.uint8), np.array([-1], np.int8)) is None


def test_shapes_and_types_must_agree():
    assert "shape" in compare(floats(1, 1), floats(1))
    assert "type" in compare(floats(1), np.array([1], np.int32))
    assert compare(floats(1), np.array([1.0])) is None
    assert compare(floats(), floats()) is None


def test_relative_error():
    assert relative_error(floats(1, 8, math.inf), floats(3, 8, math.inf)) == 0.25
    assert relative_error(floats(math.nan), floats(1)) == math.inf
    assert relative_error(floats(0), floats(0)) == 0
