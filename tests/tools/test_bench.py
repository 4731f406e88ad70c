import dataclasses
import json
import subprocess
import sys
import venv
from pathlib import Path

import numpy as np
import pytest

import iree_spv
from tests.support import fake_contenders, needs
from tools import drivers
from tools.bench import cases, contenders, gpu_check, kit, layers, ncnn_net, race
from tools.bench.layers import Layer
from tools.bench.model import Model
from tools.bench.networks import NETWORKS

SMALL = Layer("small", (7, 9), 4, 8, (3, 2), (1, 0), stride=2, dilation=2)


def test_the_answer_of_a_layer_worked_out_in_plain_loops():
    layer = dataclasses.replace(SMALL, groups=2)
    image = np.pad(layer.image.astype(float), [(0, 0), (0, 0), (1, 1), (0, 0)])
    expected = np.empty((1, 8, 3, 4))
    for _, f, y, x in np.ndindex(expected.shape):
        window = image[0, f // 4 * 2 :, 2 * y :: 2, 2 * x :: 2][:2, :3, :2]
        expected[0, f, y, x] = max(0, (window * layer.weights[f]).sum() + layer.bias[f])
    assert layers.relative_error(layer.answer(), expected) < 1e-14


@pytest.mark.parametrize("channels_last", [True, False])
@pytest.mark.parametrize(
    "changes",
    [
        {"batch": 2},
        {"groups": 2},
        {"groups": 4, "cout": 4},
        {"size": (9,), "kernel": (3,), "pad": (0,)},
        {"size": (5, 4, 6), "kernel": (2, 1, 3), "pad": (1, 0, 1)},
        {"dtype": "f16"},
    ],
    ids=str,
)
def test_the_mlir_of_a_layer_gives_its_answer(changes, channels_last, swiftshader):
    layer = dataclasses.replace(SMALL, channels_last=channels_last, **changes)
    result = iree_spv.compile(layer.mlir(), device=swiftshader)(layer.in_layout(layer.image))
    error = layers.relative_error(result, layer.in_layout(layer.answer()))
    assert error < (1e-3 if layer.dtype == "f16" else 1e-5)


@pytest.mark.exhaustive
@pytest.mark.parametrize(
    "layer", layers.load() + layers.load(layers.OTHER_FORMS), ids=lambda layer: layer.name
)
def test_benchmark_layer(layer, device):
    result = iree_spv.compile(layer.mlir(), device=device)(layer.in_layout(layer.image))
    assert layers.relative_error(result, layer.in_layout(layer.answer())) < 1e-5


def test_a_contender_that_fails_is_named_and_left_out(monkeypatch):
    for name in ("right", "wrong", "crashing", "refusing"):
        monkeypatch.setitem(contenders.PREPARE, name, getattr(fake_contenders, name))
    monkeypatch.setitem(contenders.PREPARE, contenders.OURS, fake_contenders.right)
    names = [contenders.OURS, "right", "wrong", "crashing", "refusing"]
    workloads = [SMALL, dataclasses.replace(SMALL, cout=3)]  # Each must meet its own answer.
    with race.lineups(names, 2) as fields:
        first, entries = race.race(fields, workloads, contenders.Settings(""), race.Pace(1, 3))
    assert first["right"].error == entries["right"].error == 0
    ours, right, *failed = entries.values()
    assert [entry.note.split()[0] for entry in failed] == ["wrong", "crashed", "cannot"]
    assert [entry.seconds for entry in failed] == [None] * 3
    assert race.ratio(entries) == right.seconds / ours.seconds


def run_tool(name, *words):
    command = [sys.executable, "-m", f"tools.bench.{name}", *map(str, words)]
    done = subprocess.run(command, cwd=drivers.ROOT, capture_output=True, text=True)
    assert done.returncode == 0, done.stdout + done.stderr
    return json.loads(words[-1].read_text())


def test_benchmark_beside_both_peers(tmp_path):
    needs.module("ncnn"), needs.program("iree-compile")
    layer = {"name": "a", "size": [6, 8], "cin": 8, "cout": 4, "kernel": [1, 3], "pad": [0, 1]}
    (tmp_path / "mine.json").write_text(json.dumps({"layers": [layer]}))
    flags = ["--driver", needs.driver("swiftshader"), "--layers", tmp_path / "mine.json"]
    (row,) = run_tool("benchmark", *flags, "--json", tmp_path / "out")["groups"]["mine"]["rows"]
    assert {name: entry["error"] < 1e-5 for name, entry in row["entries"].items()} == {
        "iree_spv": True,
        "ncnn": True,
        "IREE": True,
    }
    assert row["ratio"] > 0


def test_gpu_check_with_pytorch_on_the_cpu_in_place_of_cuda(tmp_path):
    needs.module("ncnn"), needs.module("torch")
    flags = ["--quick", "--driver", needs.driver("swiftshader"), "--torch-device=cpu"]
    report = run_tool("gpu_check", *flags, "--only=layers*", "-o", tmp_path / "report")
    (row,) = report["rows"]
    assert row["entries"]["iree_spv"]["matrix_units"] is False
    assert row["entries"]["cuDNN"]["error"] < 2e-3
    assert min(report["means"]["layers_f16_32"].values()) > 0


@pytest.mark.parametrize("name", cases.UNITS)
def test_each_unit_case_runs_on_its_unit(name, monkeypatch):
    monkeypatch.setenv("VK_DRIVER_FILES", needs.driver("lavapipe"))
    assert cases.check(name, "0") == {"outcome": "right", "unit_ran": True}


@pytest.mark.parametrize("name", cases.PROGRAMS)
def test_the_cases_for_ranges_targets_and_images_pass(name, lavapipe):
    found = cases.PROGRAMS[name](lavapipe)
    assert found["outcome"] == "right"
    if name == "several_targets":
        assert found["taken"] == lavapipe.target.name and "arm-valhall" in found["variants_run"]


@pytest.mark.parametrize("name", ["mobilenet_v2", "upscaler", "detector"])
def test_the_peers_compute_the_networks(name, tmp_path):
    ncnn, torch = needs.module("ncnn"), needs.module("torch")
    from tools.bench import torch_net

    (tmp_path / "net.onnx").write_bytes(NETWORKS[name].build((32, 64)).SerializeToString())
    model = Model(tmp_path / "net.onnx")
    runner = torch_net.Runner(model, "cpu", torch.channels_last, fused=False)
    assert layers.relative_error(runner.call(), model.answer()) < 1e-5
    ncnn_net.write_model(model.path, tmp_path / "net")
    net = ncnn.Net()
    net.opt.use_vulkan_compute = net.opt.use_fp16_storage = net.opt.use_bf16_storage = False
    net.load_param(str(tmp_path / "net.param")), net.load_model(str(tmp_path / "net.bin"))
    with net.create_extractor() as extractor:
        extractor.input(net.input_names()[0], ncnn.Mat(model.image[0]).clone())
        result = np.array(extractor.extract(net.output_names()[0])[1])
    assert layers.relative_error(result[None], model.answer()) < 1e-4


@pytest.mark.parametrize("name", ["upscaler", "detector"])
def test_litert_computes_the_networks(name, tmp_path):
    interpreter = needs.module("ai_edge_litert.interpreter")
    from tools.bench import litert_net

    (tmp_path / "net.onnx").write_bytes(NETWORKS[name].build((32, 64)).SerializeToString())
    model = Model(tmp_path / "net.onnx")
    shape = litert_net.write_model(model.path, tmp_path / "net.tflite")
    net = interpreter.Interpreter(str(tmp_path / "net.tflite"))
    net.allocate_tensors()
    net.set_tensor(net.get_input_details()[0]["index"], np.moveaxis(model.image, 1, -1))
    net.invoke()
    result = net.get_tensor(net.get_output_details()[0]["index"])
    assert list(result.shape) == shape
    assert layers.relative_error(np.moveaxis(result, -1, 1), model.answer()) < 1e-5


def packed_kit(tmp_path, networks):
    """A function that runs the kit where Python has only NumPy."""
    needs.module("onnxruntime"), needs.program("pip"), needs.program("strip")
    driver, bare = needs.driver("lavapipe"), tmp_path / "bare python"
    kit.pack(tmp_path / "the kit", None, networks)
    venv.create(bare, symlinks=True)
    for part in Path(np.__file__).parents[1].glob("numpy*"):
        (next(bare.glob("lib/*/site-packages")) / part.name).symlink_to(part)

    def run(*words):
        command = [tmp_path / "the kit" / "run", *words]
        settings = {"PATH": f"{bare}/bin:/usr/bin:/bin", "VK_DRIVER_FILES": driver}
        done = subprocess.run(command, cwd=tmp_path, env=settings, capture_output=True, text=True)
        assert done.returncode == 0, done.stdout + done.stderr
        return done.stdout

    return run


def test_the_kit_runs_where_python_has_only_numpy(tmp_path):
    run = packed_kit(tmp_path, ["upscaler"])
    assert "cuDNN is left out: the device is not NVIDIA's" in run("--quick")
    report = json.loads((tmp_path / "gpu-check.json").read_text())
    assert report["cases"]["f16_matrices"] == {"outcome": "right", "unit_ran": True}
    assert report["versions"]["spirv-as"] >= "2026"
    (row,) = report["rows"]
    assert row["entries"]["iree_spv"]["matrix_units"] is True
    assert row["entries"]["ncnn"]["seconds"] > 0
    assert "0 faults" in run("--only=networks_f32/upscaler", "--no-peers")
    assert "--budget" in run("spv-tune", "--help")
    with pytest.raises(iree_spv.Error, match="not an empty folder"):
        kit.pack(tmp_path / "the kit", None, [])


@pytest.mark.exhaustive
def test_the_whole_kit_has_the_real_models_for_ncnn_and_for_ranges(tmp_path):
    run = packed_kit(tmp_path, gpu_check.NETWORKS)
    run("--only=ranges/recogniser,networks_f32/text_detector,networks_f32/recogniser")
    report = json.loads((tmp_path / "gpu-check.json").read_text())
    assert [it["device_time"] > 0 for it in report["cases"]["ranges/recogniser"]["sizes"]] == [
        1
    ] * 3
    assert [row["entries"]["iree_spv"]["error"] < 1e-3 for row in report["rows"]] == [True] * 2
    assert report["rows"][0]["entries"]["ncnn"]["error"] < 1e-3
