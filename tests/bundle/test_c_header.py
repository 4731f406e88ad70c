"""tools/run_bundle.c, built against a generated header, agrees with the Python runtime."""

import dataclasses
import os
import subprocess
from pathlib import Path

import numpy as np

import iree_spv
from iree_spv.bundle import storage
from iree_spv.bundle.c_header import c_header
from tests.support import cases, needs
from tests.support.handmade import chain, chain_case
from tools import drivers


def build(folder):
    headers = (root / "usr/include/vulkan/vulkan.h" for root in (Path("/"), drivers.DEBIAN))
    needs.require(any(map(Path.exists, headers)), "libvulkan-dev")
    flags = ["-std=c99", "-Wall", "-Wextra", "-pedantic", "-Werror", "-I", folder]
    source, program = drivers.ROOT / "tools/run_bundle.c", folder / "run_bundle"
    subprocess.run([needs.program("cc"), *flags, source, "-lvulkan", "-o", program], check=True)


def run(folder, driver, inputs, outputs):
    files = [folder / f"{number}.bin" for number in range(len(inputs) + outputs)]
    for array, file in zip(inputs, files, strict=False):
        array.tofile(file)
    settings = {
        "VK_ICD_FILENAMES": needs.driver(driver),
        "VK_DRIVER_FILES": needs.driver(driver),
        "VK_INSTANCE_LAYERS": "VK_LAYER_KHRONOS_validation",
        "VK_LAYER_ENABLES": "VK_VALIDATION_FEATURE_ENABLE_SYNCHRONIZATION_VALIDATION_EXT",
    }
    command = [folder / "run_bundle", folder, *files]
    done = subprocess.run(command, env=os.environ | settings, capture_output=True, text=True)
    assert "VUID-" not in done.stdout and "SYNC-HAZARD" not in done.stdout, done.stdout
    return done, [np.fromfile(it, np.float32) for it in files[len(inputs) :] if it.exists()]


def test_small_cnn_gives_the_runtimes_bits(tmp_path, swiftshader):
    path, inputs, _ = cases.load("exported_cnn")
    program = iree_spv.compile(path, device=swiftshader)
    program.save(tmp_path, c_header=True)
    build(tmp_path)
    done, results = run(tmp_path, "swiftshader", inputs, 1)
    assert done.returncode == 0, done.stderr
    np.testing.assert_array_equal(results[0], program(*inputs).ravel())


def test_names_stay_text_and_altered_weights_are_refused(tmp_path):
    bundle = dataclasses.replace(chain(), function='*/"\\\n#error ??/ é\0\ud800')
    storage.save(bundle, tmp_path, {"bundle.h": c_header(bundle)})
    build(tmp_path)
    inputs, expected = chain_case()
    done, results = run(tmp_path, "lavapipe-system", inputs, 2)
    assert done.returncode == 0, done.stderr
    np.testing.assert_array_equal(results, np.reshape(expected, (2, -1)))
    (tmp_path / "weights.bin").write_bytes(bytes(256))
    done, _ = run(tmp_path, "swiftshader", inputs, 2)
    assert done.returncode == 1 and "altered" in done.stderr
