"""Images around every kind of last layer, under random schedules, in the interpreter."""

from random import Random

import numpy as np
import pytest

from iree_spv import Dim, Image, api, compiler
from iree_spv.target import load_target
from tests.support.images import assert_nearest_bytes, expected, random_pixels
from tests.support.onnx_text import parsed
from tools.fuzz.interpret import interpret_plan
from tools.fuzz.schedules import RandomSchedules

CONVOLUTION = "c = Conv <pads = [1, 1, 1, 1]> (i, w)"
LAYERS = [
    "f = Neg (i)",
    f"{CONVOLUTION} f = Add (c, i)",
    f"{CONVOLUTION} f = Softmax <axis = 1> (c)",
    f"{CONVOLUTION} f = MaxPool <kernel_shape = [2, 2], strides = [2, 2]> (c)",
    f"{CONVOLUTION} f = InstanceNormalization (c, gains, gains)",
    f"{CONVOLUTION} f = Concat <axis = 3> (c, i)",
    f"{CONVOLUTION} f = Resize (c, , two)",
    f'{CONVOLUTION} f = Resize <mode = "linear"> (c, , two)',
    "f = ConvTranspose <strides = [2, 2]> (i, w)",
    "c = Conv (i, wide) f = DepthToSpace <blocksize = 2> (c)",
]


@pytest.mark.parametrize(
    "seed", [*range(6), *(pytest.param(n, marks=pytest.mark.exhaustive) for n in range(6, 200))]
)
def test_any_last_layer(seed):
    random, data = Random(seed), np.random.default_rng(seed)
    order, layout = random.choice(["rgb", "bgr", "rgba", "grey"]), random.choice(["nchw", "nhwc"])
    n, half = Image(order).channels, random.random() < 0.3
    image = Image(order, data.uniform(1, 2, n) / 255, data.uniform(-1, 0, n), half=half)
    orders = ([0, 3, 1, 2], [0, 2, 3, 1]) if layout == "nhwc" else ([0, 1, 2, 3],) * 2
    nodes = f"""i = Transpose <perm = {orders[0]}> (x) {LAYERS[seed % len(LAYERS)]}
        y = Transpose <perm = {orders[1]}> (f)"""
    constants = {
        "w": data.standard_normal((n, n, 3, 3), np.float32) / 4,
        "wide": data.standard_normal((4 * n, n, 3, 3), np.float32) / 4,
        "gains": np.full(n, 0.3, np.float32),
        "two": np.float32([1, 1, 2, 2]),
    }

    def shape(*size):
        return (1, *size, n) if layout == "nhwc" else (1, n, *size)

    proto, size = (
        parsed(nodes, {"x": shape("h", "w")}, constants),
        random.choices(range(5, 13), k=2),
    )
    sides = [Dim(5, 16) if random.random() < 0.3 else it for it in size]
    graph = api.graph_of(api.read(proto, shapes=[shape(*sides)], images={"x": image, "y": image}))
    target = load_target(random.choice(["swiftshader", "vulkan-baseline", "nvidia-ampere"]))
    strategy = RandomSchedules(seed) if random.random() < 0.7 else None
    plan = compiler.plan(graph, target, compiler.Options(strategy=strategy))
    pixels = np.float16(random_pixels(*size) / 255) if half else random_pixels(*size)
    (got,) = interpret_plan(plan, [pixels])
    wanted = expected(proto, np.float64(pixels) * (255 if half else 1), image, layout)
    if half:
        np.testing.assert_allclose(got, wanted / 255, 1e-3, 1e-5)
    else:
        assert_nearest_bytes(got, wanted)
