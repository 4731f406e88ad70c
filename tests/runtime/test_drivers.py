import os
import subprocess
import sys
from pathlib import Path

import pytest

from iree_spv.bundle.requirements import LIMITS
from iree_spv.errors import DeviceError
from iree_spv.runtime import drivers as runtime_drivers
from iree_spv.runtime import list_devices, open_device, vk
from iree_spv.target import load_target
from tests.support import c_programs, needs
from tools import drivers

EXERCISE = """
import numpy as np
import iree_spv
from iree_spv.runtime import DeviceArray, Executable, open_device
from tests.support.fully_convolutional import rgba
from tests.support.handmade import add_shader, chain, chain_case
from dataclasses import replace
inputs, expected = chain_case()
for staging in (False, True):
    device = open_device(staging=staging)
    bundle = chain(shader=add_shader(subgroup_size=device.target.subgroup_size))
    kept = Executable(device, bundle)
    for _ in range(2):
        kept.poison()
        assert np.array_equal(kept.run(inputs), expected)
        resident = [DeviceArray.from_numpy(device, array) for array in inputs]
        assert np.array_equal(kept.run(resident, on_device=True), expected)
        kept.profile(inputs)
    # Small bindings, so that the image has several sections.
    small = replace(device.target, max_buffer_range=1024)
    patched = iree_spv.compile(rgba(), device=device, target=small, patch=(7, 5))
    x = np.random.default_rng(0).integers(0, 256, (20, 31, 4), np.uint8)
    assert np.array_equal(patched(DeviceArray.from_numpy(device, x), on_device=True), patched(x))
print("without barriers", flush=True)
steps = tuple(replace(step, barrier=False) for step in bundle.dispatches)
try:
    Executable(device, replace(bundle, dispatches=steps)).run(inputs)
finally:
    print("with barriers", flush=True)
"""


def test_the_validation_layer_objects_only_when_barriers_are_removed(driver):
    settings = dict.fromkeys(("VK_DRIVER_FILES", "VK_ICD_FILENAMES"), needs.driver(driver))
    settings |= drivers.validation_settings(driver)
    command = [sys.executable, "-u", "-c", EXERCISE]
    done = subprocess.run(
        command, env=os.environ | settings, cwd=drivers.ROOT, capture_output=True, text=True
    )
    assert done.returncode == 0, done.stderr
    before, _, after = done.stdout.partition("without barriers")
    assert "VUID-" not in done.stdout + done.stderr and "SYNC-HAZARD" not in before, done.stdout
    assert "SYNC-HAZARD" in after


def test_a_device_offers_all_that_its_profile_promises(device):
    live, profile = device.target, load_target(device.target.name)
    assert profile.features <= live.features and profile.subgroup_size == live.subgroup_size
    assert set(profile.matrix_shapes) <= set(live.matrix_shapes)
    for limit in (f"max_{name}" for name in LIMITS):
        assert (getattr(profile, limit) or 0) <= (getattr(live, limit) or 0)


def test_choice_by_index_and_name(monkeypatch):
    files = [needs.driver("lavapipe-system"), needs.driver("swiftshader")]
    monkeypatch.setenv("VK_DRIVER_FILES", os.pathsep.join(files))
    assert [info.target.rules for info in list_devices()] == ["swiftshader", "lavapipe"]
    assert open_device() is open_device("SWIFT") is open_device(0)
    assert open_device("lavapipe") is open_device("1")
    for selector in (2, -1, "5", "radeon", "none.json"):
        with pytest.raises(DeviceError):
            open_device(selector)


@pytest.fixture
def bare_machine(monkeypatch, tmp_path):
    """The loader finds no driver, and there is no SwiftShader. Gives the folder of ICD files."""
    for variable in runtime_drivers._DRIVER_VARIABLES:
        monkeypatch.delenv(variable, raising=False)
    monkeypatch.setattr(runtime_drivers, "_devices", {"": []})
    monkeypatch.setattr(runtime_drivers, "_SYSTEM_FOLDERS", [tmp_path])
    monkeypatch.setattr(runtime_drivers, "_NVIDIA_DRIVER", tmp_path / "none")
    vk.loader_path()
    monkeypatch.setattr(vk, "chromium_directories", list)
    return tmp_path


def test_a_system_driver_that_does_not_load_is_explained(bare_machine):
    (bare_machine / "gpu.json").write_text('{"ICD": {"library_path": "libabsent.so"}}')
    (bare_machine / "cut.json").write_text("{")
    with pytest.raises(DeviceError, match=r"cut.json is not.*libabsent.so: cannot open.*install"):
        list_devices()


def test_a_driver_whose_libraries_clash_with_an_earlier_ones_is_explained(swiftshader, tmp_path):
    """As conda-forge's Mesa fails once Debian's has loaded an older libxcb."""
    (tmp_path / "new.c").write_text("extern int xcb_newer; int *used = &xcb_newer;")
    c_programs.build("cc", "-shared", "-fPIC", "new.c", "-o", "new.so", folder=tmp_path)
    (tmp_path / "new.json").write_text('{"ICD": {"library_path": "./new.so"}}')
    with pytest.raises(DeviceError, match=r"undefined symbol: xcb_newer.*Open this one first"):
        open_device(tmp_path / "new.json")


def test_a_driver_that_a_container_mounts_is_found(bare_machine, monkeypatch):
    file = needs.driver("lavapipe-system")
    monkeypatch.setattr(runtime_drivers, "_NVIDIA_DRIVER", Path(file))
    assert [info.target.rules for info in list_devices()] == ["lavapipe"]
    assert runtime_drivers.origin(runtime_drivers.select(None)) == (file, "0")
