"""Patches, evaluated by the reference and pasted together, are onnxruntime's whole image."""

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

import iree_spv
from iree_spv import api, ops, reference
from iree_spv.bundle import patches
from iree_spv.bundle.model import Buffer, Bundle
from iree_spv.bundle.verify import verify
from iree_spv.errors import InputError, SourceError
from tests.support.fully_convolutional import Net, denoiser, image
from tests.support.onnx_models import run_onnxruntime


def plan(source, patch):
    patched = api.for_patch(api.read(source), patch)
    return patched.specialize([parameter.shape for parameter in patched.parameters], {})


def by_patches(graph, patching, arrays):
    graph = graph.at()
    kinds = [("input", it) for it in graph.inputs] + [("output", it) for it in graph.results]
    buffers = [Buffer("", kind, it.tensor.dtype, it.tensor.shape) for kind, it in kinds]
    bundle = Bundle("", "", tuple(buffers), (), patching)
    verify(bundle)
    size = patches.image_size(patching, [array.shape for array in arrays], False)
    results = {
        port.buffer: np.full(patches.whole_shape(bundle, patching, port, size), np.nan)
        for port in patching.ports[-len(graph.results) :]
    }
    for overlays in patches.overlays(bundle, patching, size):
        inputs = [x[overlays[k].whole] if k in overlays else x for k, x in enumerate(arrays)]
        for (k, whole), part in zip(
            results.items(), reference.evaluate(graph, inputs), strict=True
        ):
            assert np.isnan(whole[overlays[k].whole]).all()
            whole[overlays[k].whole] = part[overlays[k].patch]
    return list(results.values())


def assert_seamless(proto, patch, *arrays):
    graph, patching = plan(proto, patch)
    grown = [
        n + 2 * step + stride
        for n, step, stride in zip(patch, patching.step, patching.stride, strict=True)
    ]
    arrays = arrays or [image(1, 2, *grown)]
    pairs = zip(by_patches(graph, patching, arrays), run_onnxruntime(proto, arrays), strict=True)
    for actual, expected in pairs:
        np.testing.assert_allclose(actual, expected, 1e-4, 1e-4)
    return patching


def pad(n, x, mode, amounts):
    return n.op("Pad", x, [0, 0, *amounts[: n.rank], 0, 0, *amounts[n.rank :]], mode=mode)


def shuffled_by_reshapes(n, x):
    sizes = n.op("Shape", x, start=2)
    y = n.op("Reshape", n.conv(x, 2, 8), n.op("Concat", [1, 2, 2, 2], sizes, axis=0))
    y = n.op("Transpose", y, perm=[0, 1, 4, 2, 5, 3])
    return n.op("Reshape", y, n.op("Concat", [1, 2], n.op("Mul", sizes, 2), axis=0))


LAYERS = {
    "convolution": lambda n, x: n.conv(x, 2, 2, 5),
    "unpadded": lambda n, x: n.conv(x, 2, 2, pads=[0] * 2 * n.rank),
    "causal": lambda n, x: n.conv(
        x, 2, 2, pads=[4] * n.rank + [0] * n.rank, dilations=[2] * n.rank
    ),
    "strided": lambda n, x: n.conv(x, 2, 2, strides=[2] * n.rank),
    "same": lambda n, x: n.conv(x, 2, 2, strides=[3] * n.rank, auto_pad="SAME_UPPER"),
    "transposed": lambda n, x: n.conv(
        x, 2, 2, 4, [1] * 2 * n.rank, "ConvTranspose", strides=[2] * n.rank
    ),
    "odd transposed": lambda n, x: n.conv(x, 2, 2, kind="ConvTranspose", strides=[2] * n.rank),
    "ceil pool": lambda n, x: n.pool(x, size=3, ceil_mode=1),
    "average": lambda n, x: n.pool(x, "AveragePool", 3, 1, pads=[1] * 2 * n.rank),
    "nearest": lambda n, x: n.resize(x, 3.0),
    "linear": lambda n, x: n.resize(x, mode="linear"),
    "linear by 1.5": lambda n, x: n.resize(x, 1.5, mode="linear"),
    "reflect": lambda n, x: pad(n, x, "reflect", [3] * 2 * n.rank),
    "edge": lambda n, x: pad(n, x, "edge", [1] * n.rank + [2] * n.rank),
    "crop": lambda n, x: n.op("Slice", x, [2], [-1], [2]),
    "softmax": lambda n, x: n.op("Softmax", x, axis=1),
    "gather channels": lambda n, x: n.op("Gather", x, [1, 0], axis=1),
}
PLANAR = {
    "cubic": lambda n, x: n.resize(x, mode="cubic"),
    "space to depth": lambda n, x: n.conv(n.op("SpaceToDepth", x, blocksize=2), 8, 2),
    "reshapes": shuffled_by_reshapes,
}


@pytest.mark.parametrize("name", LAYERS | PLANAR)
def test_each_kind_of_layer(name):
    n = Net()
    assert_seamless(n.model(n.conv((LAYERS | PLANAR)[name](n, n.conv("x", 2, 2)), 2, 2)), (24, 30))


@settings(max_examples=25)
@given(st.lists(st.sampled_from(sorted(LAYERS)), min_size=2, max_size=4), st.integers(2, 40))
def test_a_chain_works_at_the_size_that_its_refusal_names(names, size):
    n, y = Net(1), "x"
    for name in names:
        y = LAYERS[name](n, y)
    try:
        plan(n.model(y), (size,))
    except InputError as error:
        size = int(str(error).split()[-1])
    assert_seamless(n.model(y), (size,))


def test_the_overlap_is_the_receptive_field():
    n = Net()
    patching = assert_seamless(n.model(n.conv(n.conv("x", 2, 2, 5), 2, 2)), (7, 16))
    assert (patching.stride, patching.step) == ((1, 1), (1, 10))


def test_several_images_other_inputs_and_results_of_other_sizes():
    n = Net()
    y = n.conv(n.op("Mul", n.op("Mul", "x", "mask"), "gain"), 2, 2)
    inputs = {"gain": (2, 1, 1), "x": (1, 2, "h", "w"), "mask": ("h", "w")}
    proto = n.model(n.conv(n.pool(y), 2, 2), y, "x", inputs=inputs)
    assert_seamless(proto, (16, 16), image(2, 1, 1), image(1, 2, 30, 42), image(30, 42))


def test_a_source_of_one_size_serves_as_its_own_patch():
    weights, x = image(2, 2, 3, 3), image(1, 2, 20, 33)
    source = ops.conv2d(ops.input((1, 2, 8, 8)), weights, padding=1)
    whole = api.read(ops.conv2d(ops.input(x.shape), weights, padding=1)).specialize([], {})
    np.testing.assert_allclose(
        by_patches(*plan(source, (8, 8)), [x]), reference.evaluate(whole, [x])
    )
    with pytest.raises(InputError, match="leave its size open in the source, or use the patch 8x8"):
        plan(source, (12, 12))


def rows(n):
    return n.op("Gather", n.op("Shape", "x"), 2)


@pytest.mark.parametrize(
    ("layers", "words"),
    [
        (lambda n: n.op("Mul", "x", n.op("GlobalAveragePool", "x")), "globalaveragepool0.* whole"),
        (lambda n: n.op("InstanceNormalization", "x", [1.0, 2.0], [0.0, 1.0]), "instancenorm"),
        (lambda n: n.op("Softmax", "x", axis=3), "softmax0"),
        (lambda n: n.op("Flatten", "x"), "flatten0"),
        (lambda n: n.op("Slice", "x", [-1], [-(10**9)], [3], [-1]), "slice0"),
        (lambda n: n.op("Slice", "x", [0], [8], [3]), "slice0.* changes with the size"),
        (lambda n: n.op("Concat", "x", "x", axis=2), "concat0"),
        (lambda n: n.op("Add", "x", n.op("Transpose", "x", perm=[0, 1, 3, 2])), "add1"),
        (lambda n: pad(n, "x", "wrap", [1] * 4), "pad0"),
        (lambda n: n.op("Resize", "x", "", "", [1, 2, 32, 32]), "resize0"),
        (
            lambda n: n.resize("x", mode="linear", coordinate_transformation_mode="align_corners"),
            "resize0",
        ),
        (lambda n: n.op("Div", "x", n.op("Cast", rows(n), to=1)), "cast2.* changes with the size"),
        (
            lambda n: n.op(
                "Add", "x", n.op("Unsqueeze", n.op("Cast", n.op("Range", 0, rows(n), 1), to=1), [1])
            ),
            "range2",
        ),
    ],
)
def test_what_cannot_be_cut_is_refused_with_its_layer(layers, words):
    n = Net()
    with pytest.raises(SourceError, match=f"cannot be cut.*{words}"):
        plan(n.model(layers(n)), (16, 16))


@pytest.mark.parametrize(
    ("patch", "words"),
    [
        ((4, 64), "too small .* overlap by 24x24; the nearest size that works is 28x64"),
        ((24, 24), "too small .* is 28x28"),
        ((50, 64), "off the network's stride of 4x4; .* are 48x64 and 52x64"),
        ((0, 8), "positive extents"),
        ("64x64", "positive extents"),
    ],
)
def test_a_wrong_patch_is_refused_with_sizes_that_work(patch, words):
    with pytest.raises(InputError, match=words):
        iree_spv.compile(denoiser(), target="swiftshader", patch=patch)
