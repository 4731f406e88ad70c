"""Inputs and results that are images."""

from dataclasses import replace

import numpy as np
import PIL.Image
import pytest

import iree_spv
from iree_spv import Dim, Image, api, compiler, ops
from iree_spv.bundle.verify import verify
from iree_spv.dtypes import PIXELS
from iree_spv.errors import BundleError, InputError
from iree_spv.ir.graph import AMPLIFIED
from iree_spv.target import load_target
from tests.support.images import assert_nearest_bytes, expected, random_pixels, upscaler
from tests.support.onnx_models import onnx
from tests.support.onnx_text import parsed
from tools.bench.networks import NETWORKS
from tools.bench.quantized import quantize

RGB = Image()
BOTH = {"input": RGB, "output": RGB}
RANGE = {"shapes": [(1, 3, Dim(1, 64), Dim(1, 64))]}
NORMALISED = Image("bgr", [1 / 58, 1 / 57, 1 / 56], [-2.1, -2.0, -1.8])


def identity(shape, dtype=np.float32):
    return parsed(
        "y = Identity (x)", {"x": shape if dtype is np.float32 else np.zeros(shape, dtype)}
    )


@pytest.mark.parametrize(
    ("image", "layout"),
    [
        (RGB, "nchw"),
        (NORMALISED, "nhwc"),
        (Image("rgba", 2 / 255, -1), "nchw"),
        (Image("grey", 4 / 255, -2), "nchw"),
    ],
)
def test_results_are_the_nearest_bytes(device, image, layout):
    proto, pixels = upscaler(image.channels, (7, 9), layout), random_pixels(7, 9)
    program = iree_spv.compile(proto, device=device, images={"x": image, "y": image})
    wanted = expected(proto, pixels, image, layout)
    assert image.order == "grey" or (wanted.min() < -1 and wanted.max() > 256)
    assert_nearest_bytes(program(pixels), wanted)
    assert len(program.dispatches) == 2


@pytest.mark.parametrize("order", ["bgr", "grey"])
def test_half_floats_are_not_clamped(swiftshader, order):
    image = Image(order, half=True)
    proto, pixels = upscaler(image.channels, (7, 9)), np.float16(random_pixels(7, 9) / 64 - 1)
    got = iree_spv.compile(proto, device=swiftshader, images={"x": image, "y": image})(pixels)
    assert got.dtype == np.float16
    wanted = expected(proto, np.float64(pixels) * 255, image) / 255
    np.testing.assert_allclose(got, wanted, 1e-3, 1e-5)


@pytest.mark.parametrize("choice", [RANGE, {"patch": (12, 12)}, {}], ids=["range", "patch", "open"])
def test_any_size_and_a_saved_bundle(lavapipe, tmp_path, choice):
    """A width of 3 makes the result's 1x3xHx3 fit both layouts."""
    proto = parsed("y = Neg (x)", {"x": (1, 3, "h", "w")}) if not choice else upscaler()
    image = RGB if choice else Image("rgb", 2 / 255, -1)
    program = iree_spv.compile(proto, device=lavapipe, images={"x": image, "y": image}, **choice)
    for size in [(5, 3), (21, 30), (12, 12)]:
        pixels = random_pixels(*size)
        assert_nearest_bytes(program(pixels), wanted := expected(proto, pixels, image))
    program.save(tmp_path / "bundle")
    assert_nearest_bytes(iree_spv.load(tmp_path / "bundle", lavapipe)(pixels[..., :3]), wanted)


@pytest.mark.parametrize("form", ["f16", "qdq", "qoperator"])
def test_narrow_types(lavapipe, form):
    proto = upscaler(size=(7, 9)) if form == "f16" else quantize(upscaler(size=(7, 9)), form)
    precision, pixels = "f16" if form == "f16" else "f32", random_pixels(7, 9)
    program = iree_spv.compile(proto, device=lavapipe, images=BOTH, precision=precision)
    assert_nearest_bytes(program(pixels), expected(proto, pixels, RGB), slack=0.5)


@pytest.mark.parametrize(
    ("form", "options"),
    [("f16", {"patch": (12, 12), "precision": "f16"}), ("qdq", RANGE)],
    ids=["f16-patches", "int8-range"],
)
def test_several_targets(swiftshader, lavapipe, tmp_path, form, options):
    proto = upscaler() if form == "f16" else quantize(upscaler(), form)
    targets, pixels = ["swiftshader", "vulkan-baseline"], random_pixels(13, 21)
    iree_spv.compile(proto, target=targets, images=BOTH, **options).save(tmp_path)
    for device in (swiftshader, lavapipe):
        got = iree_spv.load(tmp_path, device)(pixels)
        assert_nearest_bytes(got, expected(proto, pixels, RGB), slack=0.5)


def test_what_serves_as_an_input(swiftshader):
    program = iree_spv.compile(identity((1, 3, 5, 6)), device=swiftshader, images=BOTH)
    pixels = random_pixels(5, 6) | np.uint8([0, 0, 0, 255])
    palette = PIL.Image.fromarray(pixels[..., :3]).quantize()
    for given in (pixels[..., :3], program(pixels, on_device=True), palette):
        np.testing.assert_array_equal(program(given), pixels)
    for given in (pixels[..., 0], pixels[..., :1]):
        np.testing.assert_array_equal(program(given), pixels[..., [0, 0, 0, 3]])
    with pytest.raises(InputError, match="convert it to uint8 first, with white at 255"):
        program(pixels / 255)
    with pytest.raises(InputError, match="has shape 3x5x6, but 5x6x4xui8"):
        program(pixels[..., :3].transpose(2, 0, 1))


def test_nan_is_black_and_ties_go_to_even(device):
    x = np.float32([[[[np.nan, np.inf, -np.inf, 0.5, 1.5, 254.5, 1e30, -0.6]]]])
    program = iree_spv.compile(identity(x.shape), device=device, images={"y": Image("grey", 1)})
    assert program(x)[0].tolist() == [[n, n, n, 255] for n in (0, 255, 0, 0, 2, 254, 255, 0)]


@pytest.mark.parametrize(("dtype", "bias"), [(np.uint8, 0), (np.int8, -128), (np.int64, -7)])
def test_tensors_of_integers(swiftshader, dtype, bias):
    proto, image, pixels = identity((1, 5, 6, 3), dtype), Image("bgr", 1, bias), random_pixels(5, 6)
    tensor = iree_spv.compile(proto, device=swiftshader, images={"x": image})(pixels)
    np.testing.assert_array_equal(tensor[0], np.int64(pixels[..., 2::-1]) + bias)
    back = iree_spv.compile(proto, device=swiftshader, images={"y": image})(tensor)
    np.testing.assert_array_equal(back, pixels | np.uint8([0, 0, 0, 255]))


@pytest.mark.parametrize(("bias", "dtype"), [(0, np.uint8), (-128, np.int8)])
def test_the_bias_tells_the_sign_of_mlirs_bytes(swiftshader, bias, dtype):
    kind = "tensor<1x5x6x3xi8>"
    source = f"func.func @main(%x: {kind}) -> {kind} {{ return %x : {kind} }}"
    image, pixels = Image("rgb", 1, bias), random_pixels(5, 6)
    tensor = iree_spv.compile(source, device=swiftshader, images={"input": image})(pixels)
    np.testing.assert_array_equal(tensor[0].view(dtype), np.int64(pixels[..., :3]) + bias)
    back = iree_spv.compile(source, device=swiftshader, images={"output": image})(tensor)
    np.testing.assert_array_equal(back, pixels | np.uint8([0, 0, 0, 255]))


def test_integers_beyond_f32_are_refused():
    proto, image = identity((1, 5, 6, 3), np.int64), Image("rgb", 2**20, 1)
    with pytest.raises(InputError, match="exact only for values up to"):
        iree_spv.compile(proto, target="swiftshader", images={"x": image})


def test_images_are_part_of_the_caches_key(tmp_path, swiftshader):
    onnx.save(identity((1, 3, 5, 6)), path := tmp_path / "model.onnx")
    pixels = random_pixels(5, 6)
    for scale in (1, 2, 1):
        program = iree_spv.compile(path, device=swiftshader, images={"x": Image("rgb", scale)})
        np.testing.assert_array_equal(program(pixels)[0, 2], pixels[..., 2] * np.float32(scale))


def test_one_image_among_several_tensors(swiftshader):
    gain, x = ops.input((1,), name="gain"), ops.input((1, 3, 2, 3), name="x")
    images = {"x": Image("rgb", 1, layout="nchw")}
    program = iree_spv.compile(x * gain, device=swiftshader, images=images)
    pixels = random_pixels(2, 3)
    wanted = -np.float32(pixels[..., :3]).transpose(2, 0, 1)
    np.testing.assert_array_equal(program(np.float32([-1]), pixels)[0], wanted)


def planned(proto, images, **options):
    graph = api.graph_of(api.read(proto, shapes=options.pop("shapes", None), images=images))
    return compiler.plan(graph, load_target("nvidia-ampere"), compiler.Options(**options))


@pytest.mark.parametrize(
    "name", ["small", *(pytest.param(it, marks=pytest.mark.exhaustive) for it in NETWORKS)]
)
@pytest.mark.parametrize("mode", ["f32", "f16", "range", "int8"])
def test_no_more_dispatches_on_ampere(name, mode):
    size, images = (64, 96), {"denoiser": {"output": RGB}, "small": BOTH, "upscaler": BOTH}
    build = NETWORKS[name].build if name in NETWORKS else lambda size: upscaler(size=size)
    proto = build(("h", "w") if mode == "range" else size)
    proto = quantize(proto, "qdq") if mode == "int8" else proto
    options = {"precision": "f16"} if mode == "f16" else {}
    if mode == "range":
        options["shapes"] = [(1, 9 if name == "denoiser" else 3, *[Dim(64, 512, step=32)] * 2)]
    plans = [planned(proto, it, **options) for it in (images.get(name, {"input": RGB}), None)]
    assert len(plans[0].launches) <= len(plans[1].launches)


@pytest.mark.parametrize("shape", [(1, 3, 64, 64), (1, 3, Dim(8, 64), Dim(8, 64))])
def test_an_invocation_that_holds_a_pixel_stores_one_word(shape):
    weights = np.random.default_rng(0).standard_normal((3, 3, 3, 3), np.float32)
    layer = ops.conv2d(ops.input(shape), weights, padding=1)
    program = iree_spv.compile(layer, target="swiftshader", images=BOTH)
    assert ["OpAtomic" in it.assembly for it in program.dispatches] == [False]


def test_the_rounding_to_bytes_keeps_no_rewrite_off():
    ours, plain = (
        planned(upscaler(size=(32, 32)), images, precision="f16", winograd="f2")
        for images in (BOTH, None)
    )
    layers = [[it.dispatch.root.op for it in plan.launches] for plan in (ours, plain)]
    assert not any(it.dispatch.is_amplified for it in ours.launches)
    assert not any(AMPLIFIED in op.attributes for op in layers[0] if op)
    kinds = [[(op.name, op.precision) for op in own if op] for own in layers]
    assert kinds[0] == kinds[1] and ("winograd.multiply", "f16") in kinds[0]


@pytest.mark.parametrize(
    ("shape", "images", "message"),
    [
        ((1, 3, 5, 6), {"z": RGB}, r"for 'z', but the outputs are \['y'\], and the inputs \['x'\]"),
        ((1, 3, 5, 6), {"x": RGB, "input": RGB}, "two images are given for the input 'x'"),
        ((1, 3, 5, 6), {"x": "rgb"}, "images must be a dict such as"),
        ((1, 3, 5, 6), {"y": Image("rgba")}, r"result 0 \('y'\) is 1x3x5x6xf32.*1x4xHxW or"),
        ((1, 1, "h", "w"), {"x": RGB}, r"input 0 \('x'\) is 1x1x\?x\?xf32, but an image in rgb"),
        ((2, 3, 5, 6), {"x": RGB}, "a batch of 1"),
        ((3, 5, 6), {"x": RGB}, "needs 1x3xHxW or 1xHxWx3"),
        ((1, 3, 5, 6), {"x": Image(layout="nhwc")}, "needs 1xHxWx3:"),
        ((1, 3, 5, 3), {"x": RGB}, "may be NCHW or NHWC: say which, as in --image NAME=rgb-nchw"),
        ((1, 3, 5, 3), {"y": RGB}, "may be NCHW or NHWC"),
        ((1, "a", "b", "c"), {"x": RGB}, "may be NCHW or NHWC"),
    ],
)
def test_images_that_do_not_fit(shape, images, message):
    with pytest.raises(InputError, match=message):
        iree_spv.compile(identity(shape), target="swiftshader", images=images)


@pytest.mark.parametrize("name", ["x", "y"])
def test_bytes_at_the_default_scale_are_refused(name):
    with pytest.raises(InputError, match="as in --image NAME=rgb:1:0"):
        iree_spv.compile(identity((1, 3, 5, 6), np.uint8), target="swiftshader", images={name: RGB})


@pytest.mark.parametrize(
    ("given", "message"),
    [
        ({"order": "gray"}, "rgb, bgr, rgba or grey, not 'gray'"),
        ({"layout": "chw"}, "nchw or nhwc"),
        ({"scale": [1, 2]}, "or a list of 3"),
        ({"scale": 0}, "cannot be 0"),
        ({"bias": float("nan")}, "finite number"),
        ({"bias": "1"}, "finite number"),
        ({"bias": 10**400}, "finite number"),
    ],
)
def test_an_image_checks_itself(given, message):
    with pytest.raises(InputError, match=message):
        Image(**given)


def test_a_bundle_cannot_call_any_tensor_an_image():
    bundle = iree_spv.compile(identity((5, 6, 4)), target="swiftshader")._bundle
    buffers = tuple(replace(it, layout=PIXELS) for it in bundle.buffers)
    with pytest.raises(BundleError, match="shape and type of an image"):
        verify(replace(bundle, buffers=buffers))
