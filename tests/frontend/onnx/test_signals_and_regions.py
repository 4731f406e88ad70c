"""Transforms, pools over regions and packed weights, beyond what ONNX's node tests reach."""

import math

import numpy as np
import pytest

import iree_spv
from iree_spv import reference
from iree_spv.errors import SourceError
from tests.support.onnx_models import (
    assert_matches_onnxruntime,
    model,
    node,
    one_node,
    run_onnxruntime,
    run_reference,
    specialize,
)


def normal(*shape):
    return np.random.default_rng(0).standard_normal(shape).astype(np.float32)


def parts(z):
    return np.stack([z.real, z.imag], -1).astype(np.float32)


@pytest.mark.parametrize("n", [1, 7, 64, 400, 257, 1018, 8192])
def test_transforms_of_short_long_and_prime_lengths(n):
    x = normal(2, n, 3, 2)
    z, axis = x[..., 0] + 1j * x[..., 1], np.int64(1)
    for given, attributes, length, wanted in [
        (x, {}, None, parts(np.fft.fft(z, axis=1))),
        (x, {"inverse": 1}, n + 2, parts(np.fft.ifft(z, n + 2, axis=1))),
        (x[..., :1], {"onesided": 1}, None, parts(np.fft.rfft(z.real, axis=1))),
        (x, {"inverse": 1, "onesided": 1}, n, parts(np.fft.irfft(z, n, axis=1))[..., :1]),
    ]:
        (got,) = run_reference(*one_node("DFT", [given], [length, axis], **attributes))
        assert reference.compare(got, wanted, 1e-5) is None


@pytest.mark.parametrize("n", [2**16, 65_537])
def test_a_long_transform_takes_n_log_n_work(n, swiftshader):
    proto, (x,) = one_node("DFT", [normal(1, n, 1)])
    points = sum(math.prod(loop.extent for loop in op.loops) for op in specialize(proto, [x]).ops)
    assert points < 200 * n * math.log2(n)
    if n % 2 == 0:
        got = iree_spv.compile(proto, device=swiftshader)(x)
        assert reference.compare(got, parts(np.fft.fft(x[..., 0])), 1e-5) is None


@pytest.mark.parametrize("shape", [(2, 1000), (2, 1000, 1)])
def test_a_short_time_transform_with_a_window_function(shape):
    nodes = [node("HannWindow", "size", "window"), node("STFT", "x,step,window,size")]
    x = normal(*shape)
    proto = model(nodes, {"x": x}, {"size": 400, "step": 160})
    assert_matches_onnxruntime(proto, [x], tolerance=1e-3)  # Its own transform is that rough.


@pytest.mark.parametrize("sizes", [(80, 400, 16000), (40, 512, 22050), (8, 16, 16000)])
def test_mel_weights(sizes):
    constants = [*map(np.int64, sizes), np.float32(20), np.float32(7600)]
    assert_matches_onnxruntime(*one_node("MelWeightMatrix", [], constants))


# Inside, tiny, empty, across an edge, outside, and far larger than the image.
BOXES = np.float32(
    [
        [1, 2, 15, 11],
        [3, 3, 3.5, 3.25],
        [4, 4, 4, 4],
        [-7, -9, 8, 30],
        [40, 40, 50, 60],
        [-301, -203, 407, 155],
    ]
)


@pytest.mark.parametrize("ratio", [0, 2])
@pytest.mark.parametrize("mode", ["avg", "max"])
@pytest.mark.parametrize("coordinates", ["half_pixel", "output_half_pixel"])
def test_roi_align(ratio, mode, coordinates, swiftshader):
    proto, arrays = one_node(
        "RoiAlign",
        [normal(2, 3, 7, 9), BOXES, np.int64([0, 1, 0, 1, 1, 0])],
        output_height=2,
        output_width=3,
        spatial_scale=0.5,
        sampling_ratio=ratio,
        mode=mode,
        coordinate_transformation_mode=coordinates,
    )
    assert_matches_onnxruntime(proto, arrays, swiftshader, 1e-4)


def test_max_roi_pool(swiftshader):
    rois = np.concatenate([np.float32([[0], [1]] * 3), BOXES], 1)
    made = one_node(
        "MaxRoiPool", [normal(2, 3, 7, 9), rois], pooled_shape=[2, 4], spatial_scale=0.5
    )
    assert_matches_onnxruntime(*made, swiftshader)


def test_a_deformable_convolution_with_every_setting(swiftshader):
    inputs = [normal(2, 4, 7, 8), normal(6, 2, 2, 3), normal(2, 24, 4, 5) * 3, normal(6)]
    settings = {"strides": [2, 1], "dilations": [1, 2], "pads": [1, 0, 0, 1]}
    made = one_node(
        "DeformConv", [*inputs, normal(2, 12, 4, 5)], group=2, offset_group=2, **settings
    )
    assert_matches_onnxruntime(*made, swiftshader)


def test_col2im_with_strides_and_dilations():
    settings = {"strides": [2, 3], "dilations": [2, 1], "pads": [1, 0, 2, 1]}
    made = one_node("Col2Im", [normal(2, 12, 12)], [[9, 7], [3, 2]], **settings)
    assert_matches_onnxruntime(*made)


def packed_product(k, n, bits, zeros):
    random, blocks = np.random.default_rng(1), -(-k // 32)
    zero = {
        None: None,
        "packed": random.integers(256, size=(n, -(-blocks * bits // 8)), dtype=np.uint8),
        "floats": normal(n, blocks) + 7,
    }[zeros]
    codes = random.integers(256, size=(n, blocks, 4 * bits), dtype=np.uint8)
    constants = [codes, normal(n * blocks), zero, None, normal(n)]
    settings = {"K": k, "N": n, "bits": bits, "block_size": 32, "domain": "com.microsoft"}
    return one_node("MatMulNBits", [normal(2, 3, k)], constants, **settings)


@pytest.mark.parametrize(
    ("bits", "zeros"), [(4, None), (4, "packed"), (4, "floats"), (8, "packed"), (2, "packed")]
)
def test_a_product_with_packed_weights(bits, zeros, swiftshader):
    assert_matches_onnxruntime(*packed_product(80, 5, bits, zeros), swiftshader)


@pytest.mark.parametrize("target", ["swiftshader", "nvidia-ampere"])
def test_weights_of_four_bits_stay_so_on_the_device(target):
    program = iree_spv.compile(packed_product(512, 256, 4, None)[0], target=target)
    sizes = [math.prod(it.shape) * it.dtype.itemsize for it in program._bundle.buffers]
    assert sum(sizes) < 512 * 256


@pytest.mark.parametrize(
    ("op", "inputs", "constants"),
    [
        ("DFT", [normal(1, 8, 1)], [np.int64(10**9)]),
        ("HannWindow", [], [np.int64(10**9)]),
        ("MelWeightMatrix", [], [*np.int64([10**5, 10**5, 8000]), *np.float32([0, 4000])]),
    ],
)
def test_huge_tables_are_refused(op, inputs, constants):
    with pytest.raises(SourceError, match="more than the limit"):
        run_reference(*one_node(op, inputs, constants))


@pytest.mark.parametrize(("size", "stride"), [(2, 2), (2, 3), (3, 2)])
def test_unpooling_needs_no_scatter_unless_the_windows_overlap(size, stride):
    x, window = normal(2, 3, 9, 10), {"kernel_shape": [size] * 2, "strides": [stride] * 2}
    nodes = [
        node("MaxPool", "x", "peaks,at", **window),
        node("Exp", "peaks", "new"),
        node("MaxUnpool", "new,at,shape", **window),
    ]
    proto = model(nodes, {"x": x}, {"shape": x.shape})
    _, at = run_onnxruntime(model(nodes[:1], {"x": x}, outputs="peaks,at"), [x])
    wanted = np.where(np.isin(np.arange(x.size), at).reshape(x.shape), np.exp(x), 0)
    np.testing.assert_allclose(run_reference(proto, [x])[0], wanted, 1e-6)
    loops = [loop for op in specialize(proto, [x]).ops for loop in op.loops]
    assert any(loop.name == "update" for loop in loops) == (size > stride)
