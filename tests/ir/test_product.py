from dataclasses import replace

import pytest

from iree_spv.dtypes import DType
from iree_spv.index import variable
from iree_spv.ir import expr
from iree_spv.ir.graph import Input
from iree_spv.ir.named import ROWS
from iree_spv.ir.product import Multiplicand, Product, product_of

X, Y, TOTAL = (expr.arg(k, DType.f32) for k in range(3))
TERM, ZERO = expr.apply("mulf", X, Y), expr.const(0, DType.f32)
INSIDE = expr.within(variable("k", 4), 3)


def matmul(stored=DType.f32, total=DType.f32, name="matmul", zero_points=0):
    inputs = [Input((4, 4), stored), Input((4, 4), stored)] + [Input((), total)] * zero_points
    return ROWS[f"linalg.{name}"].build(inputs, Input((4, 4), total))


def match(update):
    return product_of(replace(matmul(), body=(update,)))


def test_a_sum_of_products_in_either_order():
    expected = Product(Multiplicand(X, X), Multiplicand(Y, Y))
    assert match(expr.apply("addf", TOTAL, TERM)) == expected
    assert match(expr.apply("addf", TERM, TOTAL)) == expected
    assert match(expr.apply("maximumf", TOTAL, TERM)) is None
    assert match(expr.apply("addf", TOTAL, X)) is None


@pytest.mark.parametrize(("stored", "total"), [(DType.f16, DType.f32), (DType.i8, DType.i32)])
def test_the_stored_type_is_seen_through_a_widening(stored, total):
    product = product_of(matmul(stored, total))
    assert (product.stored, product.dtype) == (stored, total)


def test_unsigned_operands_and_zero_points_are_known_but_not_plain():
    unsigned = product_of(matmul(DType.i8, DType.i32, "matmul_unsigned"))
    assert unsigned.left.unsigned
    shifted = product_of(matmul(DType.i8, DType.i32, "quantized_matmul", 2))
    assert shifted.right.operand is expr.arg(1, DType.i8)
    assert shifted.right.zero_point is expr.arg(3, DType.i32)
    assert unsigned.plain_operands == shifted.plain_operands == ()


def test_guards_on_the_step_and_on_one_side():
    update = expr.apply("addf", TOTAL, TERM)
    assert match(expr.select(INSIDE, update, TOTAL)).guard is INSIDE
    assert match(expr.select(expr.compare("ogt", X, ZERO), update, TOTAL)) is None
    left = match(expr.substitute([update], values={X: expr.select(INSIDE, X, ZERO)})[0]).left
    assert (left.operand, left.guard, left.plain) == (X, INSIDE, None)


def test_half_runs_need_both_the_precision_and_half_operands():
    assert product_of(replace(matmul(DType.f16), precision="f16-fast")).half_runs
    assert not product_of(replace(matmul(DType.f16), precision="f16")).half_runs
    assert not product_of(replace(matmul(), precision="f16-fast")).half_runs
