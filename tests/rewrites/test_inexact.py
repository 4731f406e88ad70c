import numpy as np
import pytest

import iree_spv
from iree_spv import ops

TRAINED = np.random.default_rng(0).standard_normal((4, 4, 3, 3), np.float32)
BOX = np.ones((4, 4, 3, 3), np.float32)


def is_corrected(result):
    """Only the correction of a quotient converts floats to integers."""
    program = iree_spv.compile(result, target="nvidia-ampere")
    return any("OpConvertFToS" in it.assembly for it in program.dispatches)


def hard_swish(y):
    return y * ops.relu6(y + 3) / 6


@pytest.mark.parametrize(
    "make, corrected",
    [
        (lambda x: hard_swish(ops.conv2d(x, TRAINED, padding=1)), False),
        (lambda x: hard_swish(ops.conv2d(x, BOX, padding=1)), True),
        (lambda x: hard_swish(x), True),
        (lambda x: ops.cat([ops.conv2d(x, TRAINED, padding=1), x], 1) / 41, True),
        (lambda x: ops.relu(ops.conv2d(x, TRAINED, padding=1)) / 6 + x / 41, True),
        (lambda x: (hard_swish(ops.conv2d(x, TRAINED, padding=1)) + 2**20) - 2**20, True),
    ],
    ids=["trained", "box", "input", "concat", "beside an input", "amplified"],
)
def test_a_quotient_is_corrected_unless_its_dividend_is_inexact(make, corrected):
    assert is_corrected(make(ops.input((1, 4, 8, 8)))) == corrected
