"""One package for every GPU: the variant that each driver takes, and builds for other systems."""

import os
import re
import subprocess
from pathlib import Path

import numpy as np
import pytest

import iree_spv
from tests.support import c_programs, needs
from tests.support.fully_convolutional import Net, image
from tests.support.onnx_models import run_onnxruntime
from tools import drivers

SHAPE = (1, 3, 16, 16)
GPUS = {name: drivers.CHIPS[name].target for name in drivers.ONE_PER_DRIVER}
CROSS_COMPILERS = {
    "aarch64-linux-gnu-gcc": "Linux",
    "arm-linux-gnueabihf-gcc": "Linux",
    "x86_64-w64-mingw32-gcc-win32": "Windows",
}


def network():
    """Its second layer has enough channels for matrix units."""
    n = Net()
    return n.model(n.conv(n.conv("x", 3, 32, 1), 32, 32, 1), inputs={"x": SHAPE})


@pytest.fixture(scope="session")
def package(tmp_path_factory):
    folder = tmp_path_factory.mktemp("package")
    iree_spv.compile(network(), target="all", precision="f16").save(folder, c_package="net")
    flags = ["-std=c99", *c_programs.STRICT, f'-DWEIGHTS_PATH="{folder}/weights.bin"']
    c_programs.build("cc", *flags, *folder.glob("*.c"), "-lvulkan", "-o", folder / "example")
    image(*SHAPE).tofile(folder / "x.bin")
    return folder


def example(package, command, environment, *flags):
    return c_programs.run([*command, *flags, package / "x.bin", package / "y.bin"], environment)


def test_software_drivers_give_pythons_choice_and_bits(package, driver, device):
    expected, settings = (
        run_onnxruntime(network(), [image(*SHAPE)])[0],
        c_programs.on_driver(driver),
    )
    for target in (None, "vulkan-baseline"):
        program = iree_spv.load(package, device, target=target)
        done = example(
            package, [package / "example"], settings, *["--target", target] * bool(target)
        )
        assert done.stdout == f"target: {program.target}\n", done.stderr
        result = np.fromfile(package / "y.bin", np.float32).reshape(expected.shape)
        np.testing.assert_array_equal(result, program(image(*SHAPE)))
        np.testing.assert_allclose(result, expected, atol=2e-2)


@pytest.mark.parametrize(
    "chip",
    [it if it in GPUS else pytest.param(it, marks=pytest.mark.exhaustive) for it in drivers.CHIPS],
)
def test_a_gpu_takes_its_vendors_variant_or_else_one_that_fits(package, chip):
    needs.require(drivers.GPU_DRIVERS.exists(), "Mesa's GPU drivers")
    done = example(package, *drivers.CHIPS[chip].program(str(package / "example"), validate=True))
    assert done.returncode == 0, done.stderr
    script = (
        f"import iree_spv, numpy; program = iree_spv.load({str(package)!r}, cache=False); "
        f"program(numpy.zeros({SHAPE}, 'f4')); print('target:', program.target)"
    )
    command, environment = drivers.CHIPS[chip].python(validate=True)
    in_python = c_programs.run([*command, "-c", script], environment)
    (ours,), (theirs,) = (re.findall("^target: (.*)", it.stdout, re.M) for it in (done, in_python))
    assert ours == theirs == GPUS.get(chip, ours)


def test_refusals(package, tmp_path):
    weights = (package / "weights.bin").read_bytes()
    (tmp_path / "altered.bin").write_bytes(b"?" + weights[1:])
    (tmp_path / "short.bin").write_bytes(weights[:-256])
    for flags, words in [
        (("--target", "all"), "no variant for all: name one of amd-rdna3, nvidia-ampere, "),
        (("--target", "nvidia-ampere"), "compiled for nvidia-ampere, needs what SwiftShader"),
        (("--weights", tmp_path / "altered.bin"), "are altered"),
        (("--weights", tmp_path / "short.bin"), "are cut off"),
    ]:
        done = example(package, [package / "example"], c_programs.on_driver("swiftshader"), *flags)
        assert done.returncode == 1 and words in done.stderr, done.stderr


@pytest.mark.parametrize("compiler", CROSS_COMPILERS)
def test_it_cross_compiles_without_warnings(package, tmp_path, compiler):
    """The library by CMake, and the example up to its object: no loader is there to link to."""
    needs.program(compiler)
    headers = tmp_path / "include"  # Vulkan's alone, without this system's C library.
    headers.mkdir()
    root = next(it for it in (drivers.DEBIAN, Path("/")) if (it / "usr/include/vulkan").exists())
    for name in ("vulkan", "vk_video"):
        (headers / name).symlink_to(root / "usr/include" / name)
    flags = [*c_programs.STRICT, "-O2"]
    settings = {
        "CMAKE_SYSTEM_NAME": CROSS_COMPILERS[compiler],
        "CMAKE_C_COMPILER": compiler,
        "CMAKE_C_FLAGS": " ".join(flags),
        "CMAKE_TRY_COMPILE_TARGET_TYPE": "STATIC_LIBRARY",
        "Vulkan_INCLUDE_DIR": headers,
    }
    for command in (
        ["cmake", "-S", package, "-B", tmp_path, *(f"-D{k}={v}" for k, v in settings.items())],
        ["cmake", "--build", tmp_path, "--target", "net"],
        [compiler, "-std=c99", *flags, "-isystem", headers, "-c", package / "net_example.c"],
    ):
        own = {k: v for k, v in os.environ.items() if k not in ("C_INCLUDE_PATH", "LIBRARY_PATH")}
        done = subprocess.run(command, cwd=tmp_path, env=own, capture_output=True, text=True)
        assert done.returncode == 0 and "warning" not in done.stderr, done.stdout + done.stderr
