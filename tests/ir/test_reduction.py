import pytest

from iree_spv.dtypes import DType
from iree_spv.ir import expr
from iree_spv.ir.reduction import Reduction, identity, match_reduction

X, Y, TOTAL, OTHER = (expr.arg(k, DType.f32) for k in range(4))
GUARD = expr.arg(4, DType.i1)
FLOATS = ["addf", "mulf", "maximumf", "minimumf", "maxnumf", "minnumf"]
INTEGERS = ["addi", "muli", "andi", "ori", "xori", "maxsi", "minsi", "maxui", "minui"]


def match(update):
    return match_reduction(update, TOTAL, (TOTAL, OTHER))


@pytest.mark.parametrize("combiner", FLOATS + INTEGERS)
def test_an_identity_changes_nothing(combiner):
    for dtype in (dtype for dtype in DType if dtype.is_float == (combiner in FLOATS)):
        extremes = [float("inf"), -float("inf")] if dtype.is_float else [1 << dtype.bits - 1]
        for value in (expr.const(v, dtype) for v in (0, -0.0, 1, -1, 77, *extremes)):
            assert expr.apply(combiner, value, identity(combiner, dtype)) is value


def test_a_guard_moves_into_the_term():
    update, nothing = expr.apply("addf", TOTAL, X), expr.const(-0.0, DType.f32)
    for order in (1, -1):
        expected = Reduction("addf", expr.select(GUARD, *(X, nothing)[::order]))
        assert match(expr.select(GUARD, *(update, TOTAL)[::order])) == expected


@pytest.mark.parametrize(
    "update",
    [
        X,
        expr.apply("subf", X, TOTAL),
        expr.apply("addf", TOTAL, TOTAL),
        expr.apply("addf", TOTAL, OTHER),
        expr.select(expr.compare("ogt", X, TOTAL), expr.apply("addf", TOTAL, X), TOTAL),
    ],
)
def test_what_depends_on_order_is_no_reduction(update):
    assert match(update) is None
