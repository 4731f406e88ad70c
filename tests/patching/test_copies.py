"""The dispatches that cut and paste patches on the device."""

import json
import re
from dataclasses import replace

import numpy as np
import pytest
from onnx.helper import np_dtype_to_tensor_dtype

import iree_spv
from iree_spv import DeviceArray
from iree_spv.bundle import manifest
from iree_spv.errors import BundleError
from tests.support.fully_convolutional import Net, image, upscaler


def shifted(dtype, shape, axes):
    """Each element moves by one along `axes`, and keeps its bits."""
    n, rank = Net(), len(shape)
    y = n.op("Pad", "x", [int(k in axes) for k in range(rank)] + [0] * rank)
    named = tuple(f"n{k}" if k in axes else extent for k, extent in enumerate(shape))
    proto = n.model(y, inputs={"x": named})
    proto.graph.input[0].type.tensor_type.elem_type = np_dtype_to_tensor_dtype(np.dtype(dtype))
    return proto


@pytest.mark.parametrize(
    ("dtype", "shape", "axes", "patch"),
    [
        ("u1", (45, 31, 3), (0, 1), (20, 23)),
        ("f2", (2, 3, 29, 21), (2, 3), (9, 11)),
        ("f4", (1, 2, 9, 13, 11), (2, 3, 4), (7, 6, 8)),
        ("i8", (2, 301), (1,), (77,)),
    ],
)
def test_tensors_and_patches_larger_than_a_binding(device, dtype, shape, axes, patch):
    target = replace(device.target, max_buffer_range=1024, max_workgroup_count=(2, 999, 999))
    program = iree_spv.compile(shifted(dtype, shape, axes), None, device, target, patch=patch)
    x = np.random.default_rng(0).integers(1, 256, shape).astype(dtype)
    expected = np.pad(x, [(int(k in axes), 0) for k in range(x.ndim)])
    resident = DeviceArray.from_numpy(device, x)
    for given, on_device in [(resident, True), (resident, False), (x, True)]:
        np.testing.assert_array_equal(program(given, on_device=on_device), expected)


def test_frames_copy_no_rows_and_record_nothing_again(swiftshader, calls):
    program = iree_spv.compile(upscaler(), device=swiftshader, patch=(16, 24))
    frame = DeviceArray.from_numpy(swiftshader, image(1, 3, 40, 50))
    program(frame, on_device=True)
    assert "vkCmdCopyBuffer" not in calls
    calls.clear()
    result = program(frame, on_device=True)
    assert [it for it in calls if re.match("vk(Create|Allocate|Begin)", it)] == []
    np.testing.assert_array_equal(result, program(frame.numpy()))


@pytest.mark.parametrize(
    "damage",
    [
        lambda cut, paste: cut["bindings"][0].update(size=256),
        lambda cut, paste: cut.update(workgroup_count=[1, 2, 1]),
        lambda cut, paste: cut.update(bindings=[]),
        lambda cut, paste: paste.update(bindings=cut["bindings"]),
    ],
)
def test_copies_that_contradict_the_patches_are_refused(tmp_path, damage):
    iree_spv.compile(shifted("f4", (1, 9), (1,)), target="swiftshader", patch=99).save(tmp_path)
    contents = json.loads((tmp_path / "manifest.json").read_text())
    damage(*contents["copies"]["dispatches"])
    (tmp_path / "manifest.json").write_bytes(manifest.seal(contents))
    with pytest.raises(BundleError, match="patch"):
        iree_spv.load(tmp_path)
