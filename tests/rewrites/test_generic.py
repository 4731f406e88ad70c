import numpy as np
import pytest

from iree_spv.errors import ConfigError
from iree_spv.ir.graph import Input
from iree_spv.rewrites import generalize, generalize_op, interchange, interchange_op
from tests.support.graphs import assert_same_values, f32, graph_of, named_op, random_op, zero_pad


def test_generalizing_drops_the_name_and_keeps_the_meaning_and_the_users_attributes():
    op = named_op("linalg.conv_2d_nhwc_hwcf", __winograd_conv=True)
    (generic,) = generalize(graph_of(op.result)).ops
    assert (generic.name, generic.attributes) == ("linalg.generic", {"__winograd_conv": True})
    assert (generic.loops, generic.operands, generic.body) == (op.loops, op.operands, op.body)
    assert "already" in generalize_op(generic)
    assert "moves data" in generalize_op(zero_pad(Input((2,), f32), [1]).op)


def test_an_interchange_and_its_inverse():
    graph = graph_of(named_op("linalg.conv_1d_nwc_wcf").result)
    once = interchange(graph, [4, 0, 3, 1, 2])
    assert [loop.name for loop in once.ops[0].loops] == ["ic", "n", "kw", "ow", "oc"]
    assert_same_values(graph, once)
    assert str(interchange(once, [1, 3, 4, 2, 0])) == str(generalize(graph))


def test_random_interchanges_keep_the_values_or_give_the_reason():
    reasons = []
    for seed in range(300):
        rng = np.random.default_rng(seed)
        op = random_op(rng)
        permutation = rng.permutation(len(op.loops)).tolist()
        if isinstance(outcome := interchange_op(op, permutation), str):
            reasons.append(outcome)
        graph = graph_of(*op.results)
        assert_same_values(graph, interchange(graph, permutation))
    assert 0 < len(reasons) < 60
    assert all("depends on the order" in reason for reason in reasons)


def test_a_permutation_must_be_one_and_fit():
    op = named_op("linalg.conv_1d")
    assert interchange_op(op, [2, 0, 1]) == "it has 2 loops, not 3"
    with pytest.raises(ConfigError, match="once"):
        interchange_op(op, [1, 1])
