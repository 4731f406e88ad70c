"""The op table against MLIR's own indexing maps and IREE's values."""

import re

import numpy as np
import pytest

from iree_spv.dtypes import DType
from iree_spv.errors import SourceError
from iree_spv.ir import named
from iree_spv.ir.graph import Empty, Input
from iree_spv.reference import evaluate
from tests.support import iree_oracle
from tests.support.mlir import arrays_for, graph_of

RETIRED = ("_transpose_a", "_transpose_b", "matmul_unsigned")
CURRENT = [row for row in named.ROWS.values() if not row.name.endswith(RETIRED)]
WINDOWED = [row for row in CURRENT if row.spatial]
EXTENTS = {"n": 2, "g": 3, "oc": 5, "ic": 4, "c": 3, "m": 4, "b": 3, "k": 5, "m0": 2, "n0": 3}
EXTENTS |= {"od": 2, "oh": 4, "ow": 3, "kd": 3, "kh": 2, "kw": 4, "k0": 6}
STRIDES, DILATIONS = {"d": 3, "h": 1, "w": 2}, {"d": 1, "h": 2, "w": 3}


def steps(row):
    return [[t[x] if row.takes_strides else 1 for x in row.spatial] for t in (STRIDES, DILATIONS)]


def shapes(row):
    extents = dict(EXTENTS)
    for x, stride, dilation in zip(row.spatial, *steps(row), strict=True):
        extents[x] = (EXTENTS[f"o{x}"] - 1) * stride + (EXTENTS[f"k{x}"] - 1) * dilation + 1
    return [tuple(extents[axis] for axis in axes) for axes in row.operands]


def elements(row):
    if len(row.operands) == 5:
        return ["i8", "i8", "i32", "i32", "i32"]
    return ["i8", "i8", "i32"] if row.unsigned else ["f32"] * 3


def source(row):
    """A function of the op's three tensors, the last being the initial value."""
    types = [
        f"tensor<{'x'.join(map(str, (*shape, element)))}>"
        for shape, element in zip(shapes(row), elements(row), strict=True)
    ]
    ins = f"%a, %b : {types[0]}, {types[1]}"
    if len(types) == 5:
        ins = f"%a, %b, %p, %q : {types[0]}, {types[1]}, i32, i32"
    attributes = ", ".join(
        f"{name} = dense<{values}> : tensor<{len(values)}xi64>"
        for name, values in zip(("strides", "dilations"), steps(row), strict=True)
        if row.takes_strides
    )
    return f"""
    func.func @{row.name[7:]}(%a: {types[0]}, %b: {types[1]}, %c: {types[-1]}) -> {types[-1]} {{
      %p = arith.constant 3 : i32
      %q = arith.constant -2 : i32
      %r = {row.name} {{{attributes}}} ins({ins}) outs(%c : {types[-1]}) -> {types[-1]}
      return %r : {types[-1]}
    }}"""


def test_the_table_has_every_convolution_and_pooling_op_of_mlir():
    iree_oracle.parse("")
    from iree.compiler.dialects import linalg

    names = {getattr(value, "OPERATION_NAME", "") for value in vars(linalg).values()}
    theirs = {x for x in names if re.match(r"linalg\.(conv_|depthwise_|pooling_)", str(x))}
    assert {row.name for row in WINDOWED} == theirs
    assert len(theirs) == 47


@pytest.mark.parametrize("row", CURRENT, ids=lambda row: row.name)
def test_loops_maps_and_body_are_mlirs(row):
    generic = iree_oracle.transform(source(row), "func.func(linalg-generalize-named-ops)")
    (ours,), (theirs,) = graph_of(source(row)).ops, graph_of(generic).ops
    assert (ours.name, theirs.name) == (row.name, "linalg.generic")
    kinds = [[(x.extent, x.is_reduction) for x in op.loops] for op in (ours, theirs)]
    assert kinds[0] == kinds[1]
    renamed = {a.name: b.index for a, b in zip(ours.loops, theirs.loops, strict=True)}
    maps = [tuple(index.substitute(renamed) for index in a.indices) for a in ours.operands]
    assert maps == [access.indices for access in theirs.operands]
    assert ours.body == theirs.body
    assert named.match(ours) == row


@pytest.fixture(scope="module")
def on_cpu():
    return iree_oracle.compile_for_cpu("".join(map(source, CURRENT)))


@pytest.mark.parametrize("row", CURRENT, ids=lambda row: row.name)
def test_values_are_irees(row, on_cpu):
    graph = graph_of(source(row))
    arrays = arrays_for(graph)
    np.testing.assert_array_equal(evaluate(graph, arrays), on_cpu(row.name[7:], *arrays))


@pytest.mark.parametrize(
    ("name", "formula"),
    [
        ("matmul_transpose_a", "km,kn->mn"),
        ("matmul_transpose_b", "mk,nk->mn"),
        ("batch_matmul_transpose_a", "bkm,bkn->bmn"),
        ("batch_matmul_transpose_b", "bmk,bnk->bmn"),
        ("matmul_unsigned", "mk,kn->mn"),
    ],
)
def test_ops_that_mlir_has_retired(name, formula):
    graph = graph_of(source(named.ROWS[f"linalg.{name}"]))
    a, b, c = arrays = arrays_for(graph)
    if "unsigned" in name:
        a, b = a.view(np.uint8).astype(np.int32), b.view(np.uint8).astype(np.int32)
    np.testing.assert_array_equal(evaluate(graph, arrays)[0], c + np.einsum(formula, a, b))


@pytest.mark.parametrize(
    ("name", "axis", "smaller", "positions"),
    [
        ("conv_2d_nhwc_hwcf", 0, "conv_1d_nwc_wcf", (1, 0, 1)),
        ("conv_2d_nchw_fchw", 1, "conv_1d_ncw_fcw", (3, 3, 3)),
        ("conv_3d_ndhwc_dhwcf_q", 1, "conv_2d_nhwc_hwcf_q", (2, 1, None, None, 2)),
        ("depthwise_conv_3d_ncdhw_cdhw", 2, "depthwise_conv_2d_nchw_chw", (4, 3, 4)),
        ("pooling_nhwc_min_unsigned", 1, "pooling_nwc_min_unsigned", (2, 1, 2)),
        ("conv_2d_nhwc_fhwc", 0, None, (1, 1, 1)),
        ("conv_1d", 0, None, (0, 0, 0)),
    ],
)
def test_the_row_of_one_dimension_less(name, axis, smaller, positions):
    row = named.ROWS[f"linalg.{name}"]
    assert row.without(axis) == named.ROWS.get(f"linalg.{smaller}")
    assert row.positions(axis) == positions


@pytest.mark.parametrize(
    ("image", "strides", "message"),
    [
        ((1, 9, 4), (1,), "loop ic has extent 4 by axis 2 of operand 0 .* but 3 by axis 1"),
        ((1, 8, 3), (2,), "runs from 0 to 8; expected an extent of at least 9"),
        ((9, 3), (1,), "expected operand 0 to have rank 3"),
        ((1, 9, 3), (0,), r"expected 1 strides of at least 1, found \[0\]"),
        ((1, 9, 3), (1, 1), "expected 1 strides"),
    ],
)
def test_what_does_not_fit_is_refused(image, strides, message):
    inputs = [Input(image, DType.f32), Input((3, 3, 2), DType.f32)]
    with pytest.raises(SourceError, match=message):
        named.ROWS["linalg.conv_1d_nwc_wcf"].build(inputs, Empty((1, 4, 2), DType.f32), strides)
