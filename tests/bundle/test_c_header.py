"""tools/run_bundle.c, built against a generated header, agrees with the Python runtime."""

import dataclasses
import hashlib

import numpy as np
import pytest

import iree_spv
from iree_spv.bundle import storage
from iree_spv.bundle.c_header import c_header
from tests.support import c_programs, cases
from tests.support.fully_convolutional import denoiser, image
from tests.support.handmade import chain, chain_case
from tools import drivers

RUNNER = drivers.ROOT / "tools/run_bundle.c"


def build(folder):
    flags = ["-std=c99", *c_programs.STRICT, "-I", folder]
    c_programs.build("cc", *flags, RUNNER, "-lvulkan", "-o", folder / "run_bundle")


def run(folder, driver, inputs, outputs):
    files = [folder / f"{number}.bin" for number in range(len(inputs) + outputs)]
    for array, file in zip(inputs, files, strict=False):
        array.tofile(file)
    done = c_programs.run([folder / "run_bundle", folder, *files], c_programs.on_driver(driver))
    return done, [np.fromfile(it, np.float32) for it in files[len(inputs) :] if it.exists()]


def test_the_runner_is_that_of_the_first_release():
    """It stands for every program that was written against bundle.h, so it must not be adapted."""
    assert hashlib.sha256(RUNNER.read_bytes()).hexdigest().startswith("4baac0ae3c773288")


@pytest.mark.parametrize(
    ("precision", "max_allocation", "buffers"), [("f32", 2**30, [4]), ("f16", 2**14, range(5, 9))]
)
def test_it_runs_tensors_that_share_buffers(
    tmp_path, open_driver, precision, max_allocation, buffers
):
    device, x = open_driver("lavapipe-system"), image(1, 3, 32, 32)
    target = dataclasses.replace(device.target, max_allocation=max_allocation)
    program = iree_spv.compile(
        denoiser(), device=device, target=target, shapes=[x.shape], precision=precision
    )
    program.save(tmp_path, c_header=True)
    assert len(storage.load(tmp_path).allocations()) in buffers
    build(tmp_path)
    done, results = run(tmp_path, "lavapipe-system", [x], 1)
    assert done.returncode == 0, done.stderr
    np.testing.assert_array_equal(results[0], program(x).ravel())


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


def test_a_second_models_header_is_an_error(tmp_path):
    for name in ("a", "b"):
        (tmp_path / f"{name}.h").write_text(c_header(dataclasses.replace(chain(), function=name)))
    (tmp_path / "same.c").write_text('#include "a.h"\n#include "a.h"\n')
    (tmp_path / "both.c").write_text('#include "a.h"\n#include "b.h"\n')
    c_programs.build("cc", "-fsyntax-only", tmp_path / "same.c")
    with pytest.raises(AssertionError, match="--c-package"):
        c_programs.build("cc", "-fsyntax-only", tmp_path / "both.c")
