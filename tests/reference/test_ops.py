import numpy as np
import pytest

from iree_spv import reference
from iree_spv.ir import expr
from iree_spv.ir.graph import Access, Empty, Input, Loop, StructuredOp
from iree_spv.reference import domain
from tests.support.graphs import f32, interpret, random_op, small_integers


@pytest.mark.parametrize("limit", [3, domain.CHUNK])
def test_random_ops_agree_with_a_point_by_point_interpreter(limit, monkeypatch):
    boxes = domain.Domain.boxes
    monkeypatch.setattr(domain.Domain, "boxes", lambda *a, **_: boxes(*a, limit=limit))
    for seed in range(limit, limit + 400):
        rng = np.random.default_rng(seed)
        op = random_op(rng)
        values = {tensor: small_integers(rng, tensor) for tensor in op.tensors}
        pairs = zip(reference.evaluate_op(op, values), interpret(op, values), strict=True)
        for actual, expected in pairs:
            np.testing.assert_array_equal(actual, expected, f"seed {seed}", strict=True)


def test_a_guard_keeps_an_infinite_product_out_of_the_sum():
    k = Loop("k", 3, True)
    x, w = Input((3,), f32), Input((3,), f32)
    product = expr.apply("mulf", expr.arg(0, f32), expr.arg(1, f32))
    total = expr.arg(2, f32)
    body = expr.select(expr.within(k.index, 2), expr.apply("addf", total, product), total)
    inputs = (Access(x, (k.index,)), Access(w, (k.index,)))
    op = StructuredOp("dot", (k,), inputs, (Access(Empty((), f32), ()),), (body,))
    array = np.array([1, 2, np.inf], np.float32)
    assert reference.evaluate_op(op, {x: array, w: array}) == (5,)
