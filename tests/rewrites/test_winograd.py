from dataclasses import replace

import numpy as np
import pytest

from iree_spv import reference
from iree_spv.dtypes import DType
from iree_spv.errors import CompileWarning
from iree_spv.index import as_index
from iree_spv.ir import build, expr, named
from iree_spv.ir.graph import Constant, Empty, Input
from iree_spv.rewrites import apply_winograd, interchange, select_winograd, winograd_op
from iree_spv.rewrites.winograd_matrices import transforms
from tests.support.graphs import (
    assert_same_values,
    convolution,
    f32,
    graph_of,
    i32,
    named_op,
    names,
    zero_pad,
)

STAGES = ["winograd.input", "winograd.multiply", "winograd.output"]
MARKED = {"__winograd_conv": True}


def rewritten(graph, tile):
    return apply_winograd(select_winograd(graph, f"f{tile}"))


def stages(graph):
    return [name for name in names(graph) if name.startswith("winograd")]


def normal(rng, *shape):
    return rng.standard_normal(shape, np.float32)


@pytest.mark.parametrize("tile", [2, 4, 6])
def test_the_matrices_compute_a_correlation_exactly(tile):
    inputs, taps, outputs = (np.array(m, object) for m in vars(transforms(tile)).values())
    for i, k in np.ndindex(tile + 2, 3):
        assert list(outputs @ (taps[:, k] * inputs[:, i])) == [u + k == i for u in range(tile)]


@pytest.mark.parametrize("seed", range(36))
def test_random_convolutions_keep_their_values(seed):
    rng = np.random.default_rng(seed)
    tile, layout = (2, 4, 6)[seed % 3], ("nhwc", "nchw")[seed // 3 % 2]
    size = dict(zip("nhwcf", rng.integers(1, [4, 14, 14, 5, 5]).tolist(), strict=True))
    image = Input(tuple(size[x] for x in layout), f32)
    weights = build.constant(normal(rng, size["f"], size["c"], 3, 3))
    is_constant = rng.random() < 0.6
    weights = weights if is_constant else Input(weights.shape, f32)
    weights = build.transpose(weights, [2, 3, 1, 0]) if layout == "nhwc" else weights
    start = Input(tuple(size[x] for x in layout.replace("c", "f")), f32)
    padded = zero_pad(image, [int(x in "hw") for x in layout])
    op = convolution(padded, weights, start if rng.random() < 0.5 else None, layout).op
    if rng.random() < 0.3:
        op = replace(op, inputs=op.inputs[::-1])
    graph = interchange(graph_of(op.result), rng.permutation(7).tolist())
    after = rewritten(graph, tile)
    assert sorted(stages(after)) == ["winograd.filter"] * (not is_constant) + STAGES
    assert_same_values(graph, after, 2e-5)


@pytest.mark.parametrize(
    ("name", "shapes"),
    [
        ("conv_2d", [(7, 8), (3, 3), (5, 6)]),
        ("conv_2d_nhwc_fhwc", [(2, 7, 8, 2), (4, 3, 3, 2), (2, 5, 6, 4)]),
        ("conv_2d_ngchw_gfchw", [(2, 1, 2, 7, 8), (1, 4, 2, 3, 3), (2, 1, 4, 5, 6)]),
    ],
)
@pytest.mark.parametrize("types", ["f16 f16", "f16 f32", "f64 f64"])
def test_other_layouts_and_types(name, shapes, types):
    narrow, wide = map(DType, types.split())
    inputs = [Input(shape, narrow) for shape in shapes[:2]]
    graph = graph_of(named.ROWS[f"linalg.{name}"].build(inputs, Input(shapes[2], wide)).result)
    assert len(stages(rewritten(graph, 4))) == 4
    assert_same_values(graph, rewritten(graph, 4), 1e-12 if wide is DType.f64 else 1e-5)


def test_the_shape_of_the_rewrite():
    weights = build.constant(np.ones((3, 3, 2, 5), np.float32))
    result = convolution(Input((3, 9, 12, 2), f32), weights, label="c", location="f:1:1")
    ops = [op for op in rewritten(graph_of(result), 4).ops if op.name in STAGES]
    assert [" ".join(f"{x.name}{x.extent}" for x in op.loops) for op in ops] == [
        "a6 b6 n3 th2 tw3 ic2 i6 j6",
        "a6 b6 n3 th2 tw3 oc5 ic2",
        "n3 th2 u4 tw3 v4 oc5 a6 b6",
    ]
    assert {(op.label, op.location) for op in ops} == {("c", "f:1:1")}
    assert isinstance(ops[1].inputs[1].tensor, Constant)

    def unrolled(**positions):
        (body,) = expr.substitute(ops[0].body, {x: as_index(i) for x, i in positions.items()})
        return [node.op for node in expr.walk([body]) if node.args]

    assert unrolled(a=0, b=0, i=1, j=0) == []
    assert unrolled(a=0, b=0, i=2, j=0) == ["mulf", "addf"]


@pytest.mark.parametrize(("tile", "limit"), [(2, 5e-7), (4, 3e-6), (6, 1e-5)])
def test_rounding_error(tile, limit):
    rng = np.random.default_rng(0)
    weights = build.constant(normal(rng, 3, 3, 32, 32))
    graph = graph_of(convolution(Input((1, 14, 14, 32), f32), weights))
    arrays = [normal(rng, 1, 14, 14, 32)]
    (exact,) = reference.evaluate(graph, arrays, precise=True)
    (actual,) = reference.evaluate(rewritten(graph, tile), arrays)
    assert 0 < reference.relative_error(actual, exact) < limit


def test_rows_that_the_convolution_does_not_read_cannot_spoil_it():
    inputs = [Input((8, 8), f32), build.constant(np.ones((3, 3), np.float32))]
    graph = graph_of(named.ROWS["linalg.conv_2d"].build(inputs, Empty((3, 5), f32)).result)
    image = np.full((8, 8), np.nan, np.float32)
    image[:5, :7] = 1
    np.testing.assert_allclose(reference.evaluate(rewritten(graph, 4), [image])[0], 9, rtol=1e-5)


def layer(taps=(3, 3), dtype=f32, weights=None, **options):
    weights = weights or Input((*taps, 2, 2), dtype)
    return convolution(Input((1, 9, 9, 2), dtype), weights, **options).op


def depthwise():
    inputs = [Input((1, 5, 5, 2), f32), Input((3, 3, 2), f32)]
    return named.ROWS["linalg.depthwise_conv_2d_nhwc_hwc"].build(inputs, Empty((1, 3, 3, 2), f32))


@pytest.mark.parametrize(
    ("op", "reason"),
    [
        (layer((3, 5)), "window is 3x5"),
        (layer(stride=2), r"strides \[2, 2\]"),
        (layer(dilation=2), r"dilations \[2, 2\]"),
        (layer(dtype=i32), "floating-point"),
        (layer(weights=build.splat(expr.const(np.inf, f32), (3, 3, 2, 2))), "not finite"),
        (depthwise(), "depthwise or grouped"),
        (named_op("linalg.pooling_nhwc_sum"), "sum of products"),
        (build.transpose(Input((2, 3), f32), [1, 0]).op, "no convolution"),
    ],
)
def test_an_annotated_op_that_does_not_qualify_warns_and_runs_directly(op, reason):
    graph = graph_of(replace(op, attributes=MARKED).result)
    with pytest.warns(CompileWarning, match=reason):
        after = apply_winograd(select_winograd(graph, "annotated"))
    assert names(after) == names(graph)


def test_an_unknown_tile_size_gives_the_reason():
    assert "tile size 3" in winograd_op(layer(), 3)
