"""application.cpp, which owns its device, runs two packages in one command buffer."""

import re
from pathlib import Path

import numpy as np
import pytest

import iree_spv
from iree_spv.bundle import c_tables
from tests.support import c_programs, needs
from tests.support.fully_convolutional import Net, denoiser, image, upscaler
from tests.support.onnx_models import run_onnxruntime
from tools import drivers

SIZE = (52, 76)
SANITIZERS = ("-fsanitize=address",)
LIBRARY = ("binding", "device", "error", "image", "model", "package", "record", "sizes")


def wide():
    """A layer with enough channels for matrix units, between two that fit the denoiser's."""
    n = Net()
    return n.model(n.conv(n.conv(n.conv("x", 3, 32, 1), 32, 32), 32, 3, 1), channels=3)


@pytest.fixture(scope="module")
def make_program(tmp_path_factory):
    """Only the tables depend on the models and the target, so the rest is compiled once."""
    objects = {}

    def make(folder, flags, second, size=SIZE, **options):
        first = iree_spv.compile(denoiser(), patch=(48, 48), **options)
        first.save(folder / "denoiser", c_package="denoiser")
        last = iree_spv.compile(second, shapes=[(1, 3, *size)], **options)
        last.save(folder / "upscaler", c_package="upscaler")
        paths = [f"-I{folder}/denoiser", f"-I{folder}/upscaler", *flags]
        if flags not in objects:
            objects[flags] = place = tmp_path_factory.mktemp("objects")
            for name, compiler, language in [
                ("denoiser", "cc", ["-std=c99"]),
                ("upscaler", "c++", ["-std=c++17", "-x", "c++"]),
            ]:
                sources = [folder / name / f"{name}_{part}.c" for part in LIBRARY]
                arguments = [*language, *c_programs.STRICT, *paths, "-c", *sources]
                c_programs.build(compiler, *arguments, folder=place)
            source = Path(__file__).with_name("application.cpp")
            c_programs.build("c++", "-std=c++17", *paths, "-c", source, folder=place)
        tables = ["-x", "c++", *folder.glob("*/*_tables.c"), "-x", "none"]
        parts = [*c_programs.STRICT, *paths, *tables, *objects[flags].iterdir(), "-lvulkan"]
        c_programs.build("c++", "-std=c++17", *parts, "-o", folder / "application")
        image(3, 1, 3, *SIZE).tofile(folder / "frames.bin")
        return str(folder / "application")

    return make


def assert_right(folder, second, tolerance):
    cleaned = [run_onnxruntime(denoiser(), [frame]) for frame in image(3, 1, 3, *SIZE)]
    expected = np.array([run_onnxruntime(second, frame) for frame in cleaned]).ravel()
    actual = np.fromfile(folder / "results.bin", np.float32)
    np.testing.assert_allclose(actual, expected, tolerance, tolerance)


@pytest.fixture(autouse=True)
def short_steps(monkeypatch):
    """So that these small layers are cut as long ones are."""
    monkeypatch.setattr(c_tables, "_STEP_WORK", 10**5)


def test_three_frames_are_right_and_nothing_leaks(make_program, tmp_path, driver, device):
    program = make_program(tmp_path, SANITIZERS, upscaler(), device=device)
    faults = ["faults"] * (driver == "swiftshader")
    command = [program, tmp_path, "3", *map(str, SIZE), *faults]
    # Debian's validation layer leaks memory itself, so each of the two checks gets its own run.
    for settings in ({"ASAN_OPTIONS": "detect_leaks=0"}, {"VK_INSTANCE_LAYERS": ""}):
        done = c_programs.run(command, c_programs.on_driver(driver) | settings)
        assert done.returncode == 0, done.stderr
        assert_right(tmp_path, upscaler(), 1e-4)
    steps = int(re.search(r"steps: (\d+)", done.stdout)[1])
    assert steps > len(iree_spv.load(tmp_path / "upscaler").dispatches), "no dispatch is cut"
    messages = [
        *("are cut off", "are altered", "cannot open no such file", "upscaler_record_upload first"),
        *("must be a multiple of", "overlaps tensor 0", "that work are 100 and 104"),
        "is 2, but it takes",
    ]
    assert not faults or [words for words in messages if words not in done.stdout] == []


def test_bindings_own_the_temporaries_of_a_range(make_program, tmp_path, swiftshader):
    size = [iree_spv.Dim(8, 200, typical=it) for it in SIZE]
    program = make_program(tmp_path, SANITIZERS, upscaler(), size, device=swiftshader)
    settings = c_programs.on_driver("swiftshader") | {"VK_INSTANCE_LAYERS": ""}
    done = c_programs.run([program, tmp_path, "3", *map(str, SIZE), "faults"], settings)
    assert done.returncode == 0, done.stderr
    assert_right(tmp_path, upscaler(), 1e-4)
    assert int(re.search(r"steps: (\d+)", done.stdout)[1]) > 4
    assert "bytes per binding: 0" not in done.stdout


def test_variants_pack_their_weights_and_nothing_leaks(make_program, tmp_path):
    size = [iree_spv.Dim(8, 200, typical=it) for it in SIZE]
    targets = ["vulkan-baseline", "swiftshader"]
    program = make_program(tmp_path, SANITIZERS, upscaler(), size, target=targets)
    command = [program, tmp_path, "1", *map(str, SIZE)]
    for settings, mode in [
        ({"ASAN_OPTIONS": "detect_leaks=0"}, ""),
        ({"VK_INSTANCE_LAYERS": ""}, "faults"),
    ]:
        done = c_programs.run([*command, mode], c_programs.on_driver("swiftshader") | settings)
        assert done.returncode == 0, done.stderr
        assert_right(tmp_path, upscaler(), 1e-4)


def test_matrix_units_are_enabled_by_extensions_on_vulkan_1_1(make_program, tmp_path, lavapipe):
    program = make_program(tmp_path, (), wide(), device=lavapipe, precision="f16")
    command = [program, tmp_path, "1", *map(str, SIZE)]
    done = c_programs.run(command, c_programs.on_driver("lavapipe"))
    assert done.returncode == 0, done.stderr
    assert {"cooperativeMatrix", "storageBuffer16BitAccess"} < set(done.stdout.split())
    assert_right(tmp_path, wide(), 2e-2)
    done = c_programs.run(command, c_programs.on_driver("swiftshader"))
    assert done.returncode == 1
    assert "storageBuffer16BitAccess; " in done.stderr and "subgroups of exactly 8" in done.stderr


@pytest.mark.parametrize("name", drivers.ONE_PER_DRIVER)
def test_it_loads_on_gpu_drivers(make_program, tmp_path, name):
    needs.require(drivers.GPU_DRIVERS.exists(), "Mesa's GPU drivers")
    chip = drivers.CHIPS[name]
    program = make_program(tmp_path, (), wide(), target=chip.target, precision="f16")
    command, environment = chip.program(program, validate=True)
    done = c_programs.run([*command, tmp_path, "3", *map(str, SIZE)], environment)
    assert done.returncode == 0, done.stderr
    assert ("cooperativeMatrix" in done.stdout) == (name in ("ampere", "navi31"))


def on_chip(name, program, folder, mode):
    needs.require(drivers.GPU_DRIVERS.exists(), "Mesa's GPU drivers")
    command, environment = drivers.CHIPS[name].program(program)
    return c_programs.run([*command, folder, "3", *map(str, SIZE), mode], environment)


def test_only_an_integrated_gpu_goes_on_in_the_hosts_heap(make_program, tmp_path):
    program = make_program(tmp_path, (), upscaler(), target="vulkan-baseline")
    assert on_chip("vangogh", program, tmp_path, "full").returncode == 0
    assert "out of" in on_chip("navi31", program, tmp_path, "full").stderr
    assert on_chip("navi31", program, tmp_path, "shifted").returncode == 0


def test_a_tensor_of_matrix_units_lies_at_a_multiple_of_16(make_program, tmp_path):
    """Although this driver binds buffers at any multiple of 4."""
    n = Net()
    widening = n.model(n.conv(n.conv("x", 3, 32, 1), 32, 32), channels=3)
    program = make_program(tmp_path, (), widening, target="amd-rdna3", precision="f16")
    assert "must be a multiple of 16" in on_chip("navi31", program, tmp_path, "shifted").stderr
