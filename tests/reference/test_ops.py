import numpy as np
import pytest

from iree_spv import reference
from iree_spv.reference import domain
from tests.rewrites.graphs import interpret, random_op, small_integers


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
