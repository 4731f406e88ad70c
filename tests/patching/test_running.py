"""One bundle runs images of any size, from Python and from spv-run."""

import json
import shlex

import numpy as np
import onnx
import pytest
from click.testing import CliRunner

import iree_spv
from iree_spv.bundle import manifest
from iree_spv.cli import compile as compile_command
from iree_spv.cli import run as run_command
from iree_spv.errors import BundleError, InputError
from tests.support import needs
from tests.support.fully_convolutional import Net, denoiser, image, rgba, upscaler
from tests.support.onnx_models import run_onnxruntime


@pytest.fixture(scope="module")
def saved(tmp_path_factory, swiftshader):
    folder = tmp_path_factory.mktemp("upscaler")
    iree_spv.compile(upscaler(), device=swiftshader, patch=(16, 24)).save(folder)
    return folder


@pytest.mark.parametrize(
    ("network", "patch", "sizes"),
    [
        (denoiser, (48, 48), [(48, 48), (4, 4), (20, 100), (52, 100), (128, 76)]),
        (upscaler, (16, 24), [(16, 24), (1, 1), (40, 7), (17, 61), (45, 25)]),
    ],
)
def test_a_bundle_gives_the_whole_images_values(swiftshader, tmp_path, network, patch, sizes):
    iree_spv.compile(network(), device=swiftshader, patch=patch).save(tmp_path)
    program = iree_spv.load(tmp_path, swiftshader)
    for size in sizes:
        x = image(1, 3, *size)
        np.testing.assert_allclose(program(x), *run_onnxruntime(network(), [x]), 1e-4, 1e-4)
    resident = program(iree_spv.DeviceArray.from_numpy(swiftshader, x), on_device=True)
    np.testing.assert_array_equal(resident.numpy(), program(x))
    assert len(program.profile(x)) == len(program.dispatches)


def test_a_4k_image_takes_no_more_of_the_device_than_one_patch(swiftshader, monkeypatch):
    program = iree_spv.compile(rgba(), device=swiftshader, patch=(512, 512))
    x = np.random.default_rng(0).integers(0, 256, (2160, 3840, 4), np.uint8)
    program(x[:512, :512])
    monkeypatch.setattr(swiftshader.allocator, "allocate", lambda *_: pytest.fail("allocated"))
    np.testing.assert_array_equal(program(x), *run_onnxruntime(rgba(), [x]))


def test_signals_with_an_open_batch(swiftshader):
    n = Net(1)
    proto = n.model(n.conv("x", 2, 3, 9, strides=[2]), inputs={"x": ("n", 2, "t")})
    program = iree_spv.compile(proto, device=swiftshader, patch=32)
    for x in (image(1, 2, 100), image(3, 2, 34), image(3, 2, 30)):
        np.testing.assert_allclose(program(x), *run_onnxruntime(proto, [x]), 1e-4, 1e-4)
    with pytest.raises(InputError, match=r"101 is off .* stride of 2; .* are 100 and 102"):
        program(image(1, 2, 101))
    with pytest.raises(InputError, match="28 and 30"):
        program(image(1, 2, 29))


def test_old_readers_are_kept_out(saved, tmp_path):
    assert json.loads((saved / "manifest.json").read_text())["format_version"] == 3
    with pytest.raises(BundleError, match="--c-package"):
        iree_spv.load(saved).save(tmp_path, c_header=True)


@pytest.mark.parametrize(
    "change", [{"step": [15, 20]}, {"size": [17, 24]}, {"stride": [1]}, {"ports": []}]
)
def test_patches_that_contradict_the_buffers_are_refused(saved, tmp_path, change):
    iree_spv.load(saved).save(tmp_path)
    contents = json.loads((saved / "manifest.json").read_text())
    contents["patching"] |= change
    (tmp_path / "manifest.json").write_bytes(manifest.seal(contents))
    with pytest.raises(BundleError, match="patches"):
        iree_spv.load(tmp_path)


def test_the_commands(tmp_path, monkeypatch):
    def invoke(command, line):
        result = CliRunner().invoke(command.main, shlex.split(line))
        assert result.exit_code == 0, result.output
        return result.stdout

    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("VK_DRIVER_FILES", needs.driver("swiftshader"))
    monkeypatch.setattr("iree_spv.cli.timing.SECONDS", 0)
    onnx.save(upscaler(), "m.onnx")
    np.save("x.npy", x := image(1, 3, 20, 40))
    np.save("y.npy", *run_onnxruntime(upscaler(), [x]))
    report = invoke(compile_command, "m.onnx --patch 16x16 --shape 1x3x28x40 --report -o out")
    assert "44% on a very large image" in report and "28x40: 27%, in 6 patch" in report
    assert "SUCCESS" in invoke(run_command, "out --input=@x.npy --expected_output=@y.npy")
    assert "SUCCESS" in invoke(run_command, "m.onnx --patch 16x16 --input=@x.npy --check")
    assert "GFLOP/s" in invoke(run_command, "out --benchmark --profile")
