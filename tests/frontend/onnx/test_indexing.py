"""Gathers, scatters, sorting, scans and sampling against onnxruntime, at a network's sizes too."""

import itertools

import numpy as np
import pytest

import iree_spv
from iree_spv.errors import SourceError
from tests.support.onnx_models import assert_matches_onnxruntime, model, node, one_node, specialize

RNG = np.random.default_rng(0)


def normal(*shape):
    return RNG.normal(size=shape).astype(np.float32)


def check(op, inputs, constants=(), device=None, tolerance=1e-5, **attributes):
    assert_matches_onnxruntime(*one_node(op, inputs, constants, **attributes), device, tolerance)


def assignment_through_a_mask(x, mask, number, **attributes):
    nodes = [
        node("NonZero", "mask", "found"),
        node("Transpose", "found", "points"),
        node("Shape", "found", "count", start=1),
        node("Expand", "number,count", "copies"),
        node("Reshape", "copies,flat", "updates"),
        node("ScatterND", "x,points,updates", **attributes),
    ]
    return model(nodes, {"x": x, "mask": mask}, {"number": number, "flat": [-1]}), [x, mask]


def test_assignment_through_a_mask():
    x, mask, seven = normal(2, 3), np.float32([[0, 2, 0], [-1, 0, 0]]), np.float32(7)
    assert_matches_onnxruntime(*assignment_through_a_mask(x, mask, seven))
    assert_matches_onnxruntime(*assignment_through_a_mask(x, mask, seven, reduction="add"))
    with pytest.raises(SourceError, match="Reshape"):
        specialize(*assignment_through_a_mask(x, mask[:1], seven))


@pytest.mark.parametrize("axis", [0, 1, -1])
def test_gather_elements(swiftshader, axis):
    x, positions = normal(4, 5, 6), RNG.integers(-4, 4, (3, 5, 2))
    check("GatherElements", [x, positions.astype("i4")], device=swiftshader, axis=axis)
    check("GatherElements", [x > 0], [positions], axis=axis)


@pytest.mark.parametrize(
    ("shape", "batch"), [((2,), 0), ((7, 1), 0), ((2, 7, 3), 0), ((4, 1), 1), ((4, 5, 3, 1), 2)]
)
def test_gather_nd(swiftshader, shape, batch):
    x, points = normal(4, 5, 6), RNG.integers(-4, 4, shape)
    check("GatherND", [x, points], device=swiftshader, batch_dims=batch)
    check("GatherND", [x.astype("f2")], [points], batch_dims=batch)


@pytest.mark.parametrize("reduction", ["none", "add", "mul", "max", "min"])
@pytest.mark.parametrize("dtype", ["f4", "i8", "u1"])
def test_scatters_with_computed_and_with_known_positions(reduction, dtype):
    x, updates = (RNG.integers(1, 4, shape).astype(dtype) for shape in ((4, 5, 6), (3, 5, 6)))
    points = np.stack([RNG.permutation(20)[:15].reshape(3, 5)] * 2, -1) // [5, 1] % [4, 5] - [4, 0]
    points[0] = points[int(reduction != "none")]
    positions = RNG.integers(-5, 5, (3, 5, 6))
    for op, at, more in (("ScatterND", points, {}), ("ScatterElements", positions, {"axis": 1})):
        check(op, [x, at, updates], reduction=reduction, **more)
        check(op, [x], [at, updates], reduction=reduction, **more)


def test_the_older_scatter():
    check("Scatter", [normal(3, 4), RNG.integers(4, size=(2, 3)), normal(2, 3)], axis=1, opset=9)


@pytest.mark.parametrize("reduction", ["none", "add"])
def test_a_scatter_into_an_image(swiftshader, reduction):
    flat = RNG.permutation(512 * 512)[:20000]
    points = np.stack(np.divmod(flat if reduction == "none" else flat % 3001, 512), -1)
    inputs = [normal(512, 512, 3), points, normal(20000, 3)]
    check("ScatterND", inputs, device=swiftshader, reduction=reduction)


@pytest.mark.parametrize("op", ["GatherElements", "GatherND", "ScatterND", "ScatterElements"])
def test_known_positions_out_of_range_are_refused(op):
    x, updates = normal(3, 1), [normal(1, 1)] * op.startswith("Scatter")
    proto, arrays = one_node(op, [x], [np.array([[3]]), *updates])
    with pytest.raises(SourceError, match="positions from 3 to 3 do not fit axis 0"):
        specialize(proto, arrays)


@pytest.mark.parametrize(
    ("shape", "axis", "k"),
    [((1, 8400), 1, 300), ((1, 8400 * 80), -1, 300), ((2, 1000), 1, 5), ((30, 2, 9), 0, 30)],
)
def test_top_k(swiftshader, shape, axis, k):
    x = normal(*shape).round(2)
    check("TopK", [x], [[k]], swiftshader, 0, outputs="y,at", axis=axis)


def test_other_forms_of_top_k():
    x = RNG.integers(-9, 9, (3, 50))
    check("TopK", [x], [[7]], outputs="y,at", largest=0)
    check("TopK", [x.astype("f4")], [[0]], outputs="y,at")
    check("TopK", [x.astype("f4")], outputs="y,at", k=4, opset=9)


@pytest.mark.parametrize(("exclusive", "reverse"), list(itertools.product((0, 1), (0, 1))))
def test_cumulative_sums(swiftshader, exclusive, reverse):
    settings = {"exclusive": exclusive, "reverse": reverse}
    check("CumSum", [normal(2, 300, 40)], [np.int32(1)], swiftshader, **settings)
    check("CumSum", [RNG.integers(9, size=(3, 1, 70))], [np.int64(-1)], **settings)
    check("CumSum", [normal(3, 1)], [np.int64(1)], **settings)


@pytest.mark.parametrize("upper", [0, 1])
@pytest.mark.parametrize("k", [-9, -1, 0, 2, 2**40])
def test_trilu(upper, k):
    check("Trilu", [normal(2, 4, 5), np.int64(k)], upper=upper)


@pytest.mark.parametrize("padding", ["zeros", "border", "reflection"])
@pytest.mark.parametrize("mode", ["nearest", "linear", "cubic"])
def test_grid_sample(swiftshader, mode, padding):
    for corners in (0, 1):
        settings = {"mode": mode, "padding_mode": padding, "align_corners": corners}
        inputs = [normal(2, 3, 5, 7), normal(2, 9, 8, 2) * 2]
        check("GridSample", inputs, (), swiftshader, 1e-4, **settings)
        check("GridSample", [normal(1, 2, 1, 2), normal(1, 9, 8, 2)], **settings)
        if mode != "cubic":
            check("GridSample", [normal(1, 2, 3, 4, 5), normal(1, 4, 3, 5, 3)], **settings)


def test_a_grid_far_outside_the_image_gives_zeros(device):
    grid = np.array([[[[1e30, 0], [0, -3e9], [2, 0]]]], "f4")
    proto, arrays = one_node("GridSample", [normal(1, 1, 4, 4), grid], mode="bilinear", opset=16)
    with iree_spv.compile(proto, device=device) as program:
        assert not program(*arrays).any()


@pytest.mark.parametrize("corners", [0, 1])
@pytest.mark.parametrize("size", [[2, 3, 4, 5], [2, 1, 3, 2, 4]])
def test_affine_grid(size, corners):
    check("AffineGrid", [normal(2, len(size) - 2, len(size) - 1)], [size], align_corners=corners)


@pytest.mark.parametrize("axis", [0, 1, -1])
def test_one_hot(axis):
    check("OneHot", [RNG.integers(-7, 7, (3, 4))], [np.int64(5), normal(2)], axis=axis)


def test_a_sampling_grid_stays_in_f32_under_half_precision(lavapipe):
    base = np.stack(np.broadcast_arrays(np.linspace(-1, 1, 2000), 0), -1)[None, None].astype("f4")
    nodes = [node("MatMul", "features,w", "flow"), node("Add", "flow,base", "grid")]
    nodes += [node("GridSample", "image,grid")]
    inputs = {"features": normal(1, 1, 2000, 8), "image": normal(1, 4, 1, 2000)}
    proto = model(nodes, inputs, {"w": normal(8, 2) / 1000, "base": base})
    assert_matches_onnxruntime(proto, [*inputs.values()], lavapipe, 0.02, precision="f16")
