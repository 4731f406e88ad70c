from dataclasses import replace

import pytest

from iree_spv.ir import build, named
from iree_spv.ir.classify import classify_loops
from iree_spv.ir.graph import Input
from iree_spv.rewrites import decompose, decompose_op, generalize
from tests.support.graphs import WINDOWED, assert_same_values, f32, graph_of, named_op


def decomposed(graph):
    after = decompose(graph)
    assert_same_values(graph, after)
    (op,) = (op for op in after.ops if not op.name.startswith("tensor."))
    return op


@pytest.mark.parametrize("name", [x for x in WINDOWED if len(named.ROWS[x].spatial) > 1])
def test_every_op_loses_its_unit_axes_and_keeps_the_other_steps(name):
    spatial = named.ROWS[name].spatial
    for units in (*spatial, "dh", "dhw"):
        op = named_op(name, units)
        kept = [k for k, axis in enumerate(spatial) if axis not in units] or [len(spatial) - 1]
        before = classify_loops(op)
        for graph in (graph_of(op.result), generalize(graph_of(op.result))):
            smaller = decomposed(graph)
            after = classify_loops(smaller)
            assert after.strides == tuple(before.strides[k] for k in kept)
            assert after.dilations == tuple(before.dilations[k] for k in kept)
            assert smaller.name == "linalg.generic" or named.match(smaller)


@pytest.mark.parametrize(
    ("name", "units", "expected"),
    [
        ("conv_2d_nhwc_hwcf", "h", "conv_1d_nwc_wcf"),
        ("conv_2d_nchw_fchw", "w", "conv_1d_ncw_fcw"),
        ("conv_3d_ndhwc_dhwcf_q", "h", "conv_2d_nhwc_hwcf_q"),
        ("conv_3d_ncdhw_fcdhw", "dw", "conv_1d_ncw_fcw"),
        ("depthwise_conv_2d_nhwc_hwc", "w", "depthwise_conv_1d_nwc_wc"),
        ("depthwise_conv_2d_nchw_chw", "h", "depthwise_conv_1d_ncw_cw"),
        ("pooling_nchw_max", "h", "pooling_ncw_max"),
        ("pooling_nhwc_min_unsigned", "w", "pooling_nwc_min_unsigned"),
        ("conv_2d_nhwc_hwcf_q", "h", "generic"),
    ],
)
def test_the_named_op_of_lower_rank_is_used(name, units, expected):
    op = replace(named_op(f"linalg.{name}", units, note=1), label="stem", location="a.mlir:1:2")
    smaller = decomposed(graph_of(op.result))
    assert repr(smaller) == f"linalg.{expected} 'stem' at a.mlir:1:2"
    assert smaller.attributes["note"] == 1


def test_reasons():
    assert "extent 1" in decompose_op(named_op("linalg.conv_2d_nhwc_hwcf"))
    assert "one spatial axis" in decompose_op(named_op("linalg.conv_1d_nwc_wcf", "w"))
    assert "no convolution" in decompose_op(build.transpose(Input((2, 3), f32), [1, 0]).op)
