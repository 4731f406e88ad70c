import dataclasses
import json
import subprocess
import sys

import numpy as np
import pytest

import iree_spv
from tests.support import fake_contenders, needs
from tools import drivers
from tools.bench import contenders, layers, race
from tools.bench.layers import Layer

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
    with race.lineup([contenders.OURS, "right", "wrong", "crashing", "refusing"]) as field:
        entries = race.race(field, SMALL, contenders.Settings(""), seconds=1, rounds=3)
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


def test_gpu_check_on_a_software_driver(tmp_path):
    needs.module("ncnn")
    flags = ["--quick", "--driver", needs.driver("swiftshader"), "-o", tmp_path / "report"]
    report = run_tool("gpu_check", *flags)
    assert list(report["cases"].values()) == ["right"] * 2
    (row,) = report["layers"]
    assert row["entries"]["iree_spv"]["device_seconds"] > 0
    assert report["means"]["f16, batch 32"]["ncnn"] > 0
