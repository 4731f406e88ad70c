"""Programs for several targets: compiled, chosen, saved, loaded and refused."""

import json
import os
import pickle
import shutil
import signal
import warnings
from dataclasses import replace

import numpy as np
import pytest
from click.testing import CliRunner

import iree_spv
from iree_spv import Dim, Image, ops
from iree_spv.bundle import manifest, storage
from iree_spv.cli import compile as compile_command
from iree_spv.cli import run as run_command
from iree_spv.errors import BundleError, ConfigError, DeviceError, InputError, LimitError
from iree_spv.runtime import Executable, variant_for
from iree_spv.target import load_target
from iree_spv.variants.processes import each_result
from tests.bundle.test_storage import put
from tests.support import images, needs
from tests.support.detectors import HEADS, frames
from tests.support.fully_convolutional import image, upscaler
from tests.support.onnx_models import onnx, run_onnxruntime
from tools.bench.quantized import quantize

TARGETS = ["vulkan-baseline", "swiftshader", "lavapipe-26", "nvidia-ampere"]
SHAPE = (1, 3, 12, 20)


def assert_right(program, shape=SHAPE, tolerance=1e-4):
    x = image(*shape)
    np.testing.assert_allclose(program(x), run_onnxruntime(upscaler(), [x])[0], atol=tolerance)


@pytest.fixture(scope="module")
def saved(tmp_path_factory):
    folder = tmp_path_factory.mktemp("variants")
    iree_spv.compile(upscaler(), target=TARGETS, shapes=[SHAPE], precision="f16").save(folder)
    return folder


def test_each_device_takes_its_own_variant_and_else_what_fits(saved, driver, device):
    with iree_spv.load(saved, device) as program:
        before = program.target
        assert_right(program, tolerance=2e-2)
        assert before == program.target == pickle.loads(pickle.dumps(program)).target
        assert len(program.profile(image(*SHAPE))) == len(program.dispatches)
    # The older lavapipe has no matrix units, which the variant for lavapipe-26 uses.
    own = {"swiftshader": "swiftshader", "lavapipe": "lavapipe-26"}
    assert before == own.get(driver, "vulkan-baseline")


def test_a_named_variant_gives_the_bits_of_that_target_alone(saved, lavapipe, tmp_path):
    options = {"shapes": [SHAPE], "precision": "f16", "target": ["vulkan-baseline"]}
    alone = iree_spv.compile(upscaler(), device=lavapipe, **options)
    named = iree_spv.load(saved, lavapipe, target="vulkan-baseline")
    assert named.target == alone.target == "vulkan-baseline"
    np.testing.assert_array_equal(named(image(*SHAPE)), alone(image(*SHAPE)))
    for program, version in [(alone, 1), (named, 3)]:
        program.save(tmp_path)
        assert json.loads((tmp_path / "manifest.json").read_text())["format_version"] == version
        assert_right(iree_spv.load(tmp_path, lavapipe), tolerance=2e-2)
    with pytest.raises(BundleError, match="no variant for 'apple-m': name one of nvidia-ampere, "):
        iree_spv.load(saved, target="apple-m")


def test_one_target_is_known_before_any_size():
    assert iree_spv.compile(upscaler(), target="apple-m").target == "apple-m"


def test_one_of_several_is_known_after_a_call(swiftshader):
    program = iree_spv.compile(upscaler(), device=swiftshader, target=["apple-m", "swiftshader"])
    with pytest.raises(InputError, match=r"depends on the sizes.*call it first"):
        _ = program.target
    program(image(1, 3, 4, 4))
    assert program.target == "swiftshader"


def test_only_the_packed_weights_stay_on_the_device(saved, swiftshader):
    def taken():
        blocks = swiftshader.allocator.blocks
        return sum(it.size - sum(end - start for start, end in it.gaps) for it in blocks)

    bundle = variant_for(swiftshader, storage.load(saved))
    used = []
    for it in (bundle, replace(bundle, weights=(), packing=())):
        with Executable(swiftshader, it):
            inside = taken()
        used.append(inside - taken())
    assert used[0] == used[1] > 0


def test_a_device_that_none_fits_is_told_what_the_nearest_lacks(saved, swiftshader):
    by_name = {it.target: it for it in storage.load(saved).variants}
    bundle = replace(by_name["nvidia-ampere"], alternatives=(by_name["lavapipe-26"],))
    lacks = {}
    for variant in bundle.variants:
        with pytest.raises(DeviceError) as refusal:
            variant_for(swiftshader, variant)
        lacks[variant.target] = str(refusal.value).partition("lacks: ")[2]
    nearest = min(lacks, key=lambda it: lacks[it].count(";"))
    with pytest.raises(DeviceError, match=f"{nearest}' .the nearest of 2 variants") as refusal:
        Executable(swiftshader, bundle)
    assert str(refusal.value).endswith(lacks[nearest])


def test_matrix_units_that_are_no_good_come_last(lavapipe, monkeypatch):
    y = ops.matmul(ops.input((32, 32), "f16"), image(32, 32).astype("f2"))
    bundle = iree_spv.compile(y, target=["vulkan-baseline", "lavapipe-26"])._bundle
    assert variant_for(lavapipe, bundle).shaders[0].matrix_shapes
    monkeypatch.setattr(lavapipe, "target", lavapipe.target.without_matrices())
    assert variant_for(lavapipe, bundle).target == "vulkan-baseline"


def test_equal_shaders_are_stored_once(tmp_path, swiftshader):
    twin = replace(load_target("vulkan-baseline"), name='../"twin\n')
    targets = ["vulkan-baseline", twin, "vulkan-baseline"]
    iree_spv.compile(ops.relu(ops.input((3,))), target=targets).save(tmp_path)
    assert len(storage.load(tmp_path).variants) == 2 and len([*tmp_path.glob("*.spv")]) == 1
    program = iree_spv.load(tmp_path, swiftshader, target=twin.name)
    np.testing.assert_array_equal(program(np.float32([-1, 2, 3])), [0, 2, 3])


def test_all_is_every_gpu_profile_with_the_baseline_last():
    names = [it.name for it in iree_spv.api.choose_targets("all", None)]
    assert len(names) == 7 and names[-1] == "vulkan-baseline" and "swiftshader" not in names


@pytest.mark.parametrize(
    ("target", "message"),
    [
        ([], "a profile's name or file was expected"),
        (["all", 3], "target is 3"),
        (["all", "ampere"], "unknown target 'ampere'"),
        (["all", replace(load_target("apple-m"), cores=1)], "two targets have the name 'apple-m'"),
    ],
)
def test_wrong_targets_are_refused(target, message):
    with pytest.raises(ConfigError, match=message):
        iree_spv.compile(ops.relu(ops.input((3,))), target=target)


def test_a_refusal_names_its_target():
    small = replace(load_target("swiftshader"), name="small", max_allocation=256)
    with pytest.raises(LimitError, match="for the target small: "):
        iree_spv.compile(ops.relu(ops.input((300,))), target=["swiftshader", small])


@pytest.mark.parametrize(
    "options", [{"shapes": [(1, 3, Dim(4, 40), Dim(4, 40))]}, {"patch": (16, 16)}, {}], ids=str
)
def test_ranges_patches_and_open_sizes(options, swiftshader, tmp_path):
    targets = ["swiftshader", "vulkan-baseline"]
    program = iree_spv.compile(upscaler(), device=swiftshader, target=targets, **options)
    for size in [(20, 24), (9, 33)]:
        assert_right(program, (1, 3, *size))
    program.save(tmp_path)
    for target in targets:
        loaded = iree_spv.load(tmp_path, swiftshader, target=target)
        x = iree_spv.DeviceArray.from_numpy(swiftshader, image(1, 3, 35, 18))
        np.testing.assert_allclose(loaded(x, on_device=True), program(x), atol=1e-4)


@pytest.mark.parametrize("kind", ["f16", "int8"])
def test_images_in_a_range_give_the_bits_of_one_target(kind, lavapipe, tmp_path):
    source = quantize(images.upscaler(), "qdq") if kind == "int8" else images.upscaler()
    options = {
        "images": {"input": Image(), "output": Image()},
        "shapes": [(1, 3, Dim(4, 40), Dim(4, 40))],
        "precision": "f16" if kind == "f16" else "f32",
    }
    iree_spv.compile(source, target=["vulkan-baseline", "lavapipe-26"], **options).save(tmp_path)
    alone = iree_spv.compile(source, device=lavapipe, target="lavapipe-26", **options)
    program, pixels = iree_spv.load(tmp_path, lavapipe), images.random_pixels(9, 33)
    assert program.target == "lavapipe-26"
    np.testing.assert_array_equal(program(pixels), alone(pixels))


@pytest.mark.exhaustive
def test_results_of_varying_size(swiftshader, tmp_path):
    proto = onnx.load(HEADS / "head_torchscript.onnx")
    iree_spv.compile(proto, target=["apple-m", "swiftshader"]).save(tmp_path)
    program = iree_spv.load(tmp_path, swiftshader)
    for inputs in frames(proto):
        for got, wanted in zip(program(*inputs), run_onnxruntime(proto, inputs), strict=True):
            np.testing.assert_allclose(got, wanted, atol=1e-4)


def test_the_cache_keeps_every_variant(tmp_path, monkeypatch):
    y = ops.input((5,)) * image(5)
    for name in ("first", "second"):
        iree_spv.compile(y, target=["swiftshader", "apple-m"]).save(tmp_path / name)
        monkeypatch.setattr("iree_spv.compiler.plan", None)
    storage.save(storage.load(tmp_path / "second"), tmp_path / "third")
    assert len({(it / "manifest.json").read_text() for it in tmp_path.iterdir()}) == 1


@pytest.mark.parametrize("pattern", ["weights.bin", "nvidia_ampere_*.spv", "pack_weights.spv"])
def test_damage_is_refused_in_any_variant(saved, tmp_path, pattern):
    path = next(shutil.copytree(saved, tmp_path / "copy").glob(pattern))
    path.write_bytes(path.read_bytes()[:-1] + b"?")
    with pytest.raises(BundleError, match=f"{path.name}' is cut off or altered"):
        iree_spv.load(path.parent, target="swiftshader")


@pytest.mark.parametrize(
    ("path", "value", "message"),
    [
        (["format_version"], 1, "format version 1"),
        (["target"], "apple-m", "'target' is not one of"),
        (["weights"], [], "contents that do not fit"),
        (["weights", 0, "weights_offset"], 256, "weights in manifest.json contradict"),
        (["variants", 1, "target"], "nvidia-ampere", "two variants have one target"),
        (["variants", 1, "packing"], [], "does not fit its constants"),
        (["variants", 1, "packing", 0, "bindings", 3, "size"], 2**20, "outside buffer"),
        (["variants", 1, "buffers", 0, "name"], "other", "another function"),
        (["variants", 2, "requirements", "features"], [], "contradict"),
    ],
)
def test_contradictions_are_refused(saved, tmp_path, path, value, message):
    file = shutil.copytree(saved, tmp_path / "copy") / "manifest.json"
    put(document := json.loads(file.read_text()), path, value)
    file.write_bytes(manifest.seal(document))
    with pytest.raises(BundleError, match=message):
        storage.load(file)


def test_the_commands(saved, tmp_path, monkeypatch):
    def run(command, line, status=0):
        result = CliRunner().invoke(command.main, line.split(), catch_exceptions=False)
        assert result.exit_code == status, result.output
        return result.output

    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("VK_DRIVER_FILES", needs.driver("swiftshader"))
    monkeypatch.setattr("iree_spv.cli.timing.SECONDS", 0)
    onnx.save(upscaler(), "up.onnx")
    source = "up.onnx --shape 1x3x8x8 --target apple-m --target swiftshader"
    report = run(compile_command, f"{source} --report -o out")
    assert report.count("Total: ") == 2 and "Target apple-m:" in report and "Stored for" in report
    assert "--c-package" in run(compile_command, f"{source} -o out --c-header", 1)
    assert "variant swiftshader" in run(run_command, f"{source} --check --profile")
    assert "variant vulkan-baseline" in run(
        run_command, f"{saved} --benchmark --target=vulkan-baseline"
    )
    assert "name one of apple-m, swift" in run(run_command, "out --benchmark --target=all", 1)
    assert "one of its variants" in run(run_command, "out --target=a --target=b", 2)


def test_tuned_entries_for_one_variant_cause_no_warning_in_another(tmp_path):
    y, path = ops.relu(ops.input((64,))), tmp_path / "configs.json"
    (dispatch,) = iree_spv.compile(y, target="apple-m").dispatches
    entry = {"target": "apple-m", "signature": dispatch.signature, "schedule": dispatch.config}
    entry["loops"] = [["d0", 64]]
    path.write_text(json.dumps({"format_version": 1, "entries": [entry]}))
    with warnings.catch_warnings(action="error"):
        bundle = iree_spv.compile(y, target=["apple-m", "swiftshader"], configs=path)._bundle
    assert [it.dispatches[0].config_source for it in bundle.variants] == ["configs", "rule"]
    with pytest.warns(iree_spv.CompileWarning, match="add apple-m to the targets") as caught:
        iree_spv.compile(y, target=["lavapipe", "swiftshader"], configs=path)
    assert len(caught) == 1


def test_processes_work_at_once_and_a_killed_one_is_reported():
    reading, writing = os.pipe()
    jobs = [lambda: os.read(reading, 1), lambda: os.write(writing, b"x")]
    assert list(each_result(lambda job: job(), jobs, False)) == [b"x", 1]
    jobs = [lambda: os.kill(os.getpid(), signal.SIGKILL), signal.pause]
    with pytest.raises(LimitError, match="was ended"):
        list(each_result(lambda job: job(), jobs, False))
    os.close(reading)
    os.close(writing)
