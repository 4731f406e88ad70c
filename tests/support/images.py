"""A small upscaler, and the conversions of `images=` written with NumPy."""

import numpy as np
import PIL.Image

from tests.support.onnx_models import run_onnxruntime
from tests.support.onnx_text import parsed

CHANNELS = {"rgb": [0, 1, 2], "bgr": [2, 1, 0], "rgba": [0, 1, 2, 3], "grey": [0, 0, 0]}


def upscaler(channels=3, size=("h", "w"), layout="nchw"):
    """Two convolutions, a pixel shuffle and a residual. Some results lie beyond black and white."""
    random = np.random.default_rng(0)
    is_last = layout == "nhwc"
    nodes = f"""
      i = {"Transpose <perm = [0, 3, 1, 2]>" if is_last else "Identity"} (x)
      a = Conv <pads = [1, 1, 1, 1]> (i, u, bias)
      b = Relu (a)
      c = Conv <pads = [1, 1, 1, 1]> (b, v)
      d = DepthToSpace <blocksize = 2, mode = "CRD"> (c)
      e = Resize <coordinate_transformation_mode = "asymmetric", nearest_mode = "floor"> (i, , two)
      f = Add (d, e)
      y = {"Transpose <perm = [0, 2, 3, 1]>" if is_last else "Identity"} (f)
    """
    constants = {
        "u": random.standard_normal((8, channels, 3, 3), np.float32) / 5,
        "bias": random.standard_normal(8, np.float32) / 5,
        "v": random.standard_normal((4 * channels, 8, 3, 3), np.float32) / 20,
        "two": np.float32([1, 1, 2, 2]),
    }
    shape = (1, *size, channels) if is_last else (1, channels, *size)
    return parsed(nodes, {"x": shape}, constants)


def random_pixels(height, width):
    return np.random.default_rng(height).integers(0, 256, (height, width, 4), np.uint8)


def expected(proto, pixels, image, layout="nchw"):
    """What onnxruntime makes of pixels whose white is 255, before rounding and clamping."""
    values = pixels[..., CHANNELS[image.order]].astype(np.float64)
    if image.order == "grey" and image.half:
        values = pixels[..., :3] @ np.array([[0.299], [0.587], [0.114]])
    elif image.order == "grey":  # Near a tie, exact weights would round the other way.
        values = np.float64(PIL.Image.fromarray(np.uint8(pixels)).convert("L"))[..., None]
    tensor = np.float32(values * image.scale + image.bias)[None]
    (y,) = run_onnxruntime(proto, [tensor if layout == "nhwc" else tensor.transpose(0, 3, 1, 2)])
    values = ((y[0] if layout == "nhwc" else y[0].transpose(1, 2, 0)) - image.bias) / image.scale
    colours = values[..., CHANNELS[image.order]]
    return (
        colours if image.order == "rgba" else np.dstack([colours, np.full(values.shape[:2], 255)])
    )


def assert_nearest_bytes(got, wanted, slack=0.01):
    assert (got.dtype, got.shape) == (np.uint8, wanted.shape)
    assert np.abs(got - wanted.clip(0, 255)).max() <= 0.5 + slack
