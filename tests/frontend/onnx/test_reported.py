"""Files as exporters and optimisers write them, each with an input and the right results."""

from pathlib import Path

import numpy as np
import pytest

import iree_spv
from tests.support import cases
from tests.support.onnx_models import onnx, run_onnxruntime

DIRECTORY = Path(__file__).parent / "reported"
NAMES = sorted(path.stem for path in DIRECTORY.glob("*.onnx"))
LARGE = [name for name in NAMES if name.endswith("beyond_buffer_range")]
SMALL = [name for name in NAMES if name not in LARGE]


def load(name):
    with np.load(DIRECTORY / f"{name}.npz") as arrays:
        inputs, results = ([arrays[k] for k in sorted(arrays) if k[0] == side] for side in "io")
        return DIRECTORY / f"{name}.onnx", inputs, results


def check(name, **options):
    path, inputs, expected = load(name)
    with iree_spv.compile(path, **options) as program:
        results = program(*inputs)
    for pair in zip(results if len(expected) > 1 else [results], expected, strict=True):
        cases.assert_close(*pair)


@pytest.mark.parametrize("name", SMALL)
def test_file(name, device):
    check(name, device=device)


@pytest.mark.parametrize(
    "name", [*SMALL, *(pytest.param(name, marks=pytest.mark.exhaustive) for name in LARGE)]
)
def test_file_within_the_least_limits_of_vulkan(name, swiftshader):
    check(name, device=swiftshader, target="vulkan-baseline")


@pytest.mark.parametrize("name", LARGE)
def test_file_with_tensors_beyond_the_buffer_range(name, lavapipe):
    assert lavapipe.target.max_buffer_range == 2**27
    check(name, device=lavapipe)


@pytest.mark.exhaustive
@pytest.mark.parametrize("other", ["swiftshader", "lavapipe-system"])
@pytest.mark.parametrize("name", LARGE)
def test_large_file_on_the_other_drivers(name, other, open_driver):
    check(name, device=open_driver(other))


def test_the_parts_around_a_non_maximum_suppression(device):
    path, (x,), (selected, boxes) = load("nms_head")
    last, head = ["transpose_15", "slice_17"], onnx.load(path)
    head.graph.output.extend(onnx.ValueInfoProto(name=name) for name in last)
    with iree_spv.compile(path, device=device, last=last) as before:
        for pair in zip(before(x), run_onnxruntime(head, [x])[2:], strict=True):
            cases.assert_close(*pair)
    with iree_spv.compile(path, device=device, first="nonmaxsuppression_22") as after:
        cases.assert_close(after(selected, x)[1], boxes)
