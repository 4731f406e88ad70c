"""Files that a release wrote open whole. Never write them anew: they stand for users' files."""

import json
import subprocess
from dataclasses import asdict
from pathlib import Path

import numpy as np

import iree_spv
from iree_spv import DeviceArray, ops
from iree_spv.target import load_target

FIXTURES = Path(__file__).with_name("fixtures")


def test_a_bundle_of_version_2_runs_a_whole_image(device):
    folder = FIXTURES / "bundle-v2"
    with np.load(folder / "case.npz") as case, iree_spv.load(folder, device) as program:
        resident = program(DeviceArray.from_numpy(device, case["input"]), on_device=True)
        for results in (program(case["input"]), resident):
            for result, name in zip(results, ("features", "pooled"), strict=True):
                np.testing.assert_allclose(result, case[name], 1e-5, 1e-5)


def test_it_runs_on_arrays_of_the_host_without_spirv_tools(swiftshader, monkeypatch):
    monkeypatch.setattr(subprocess, "run", None)
    with np.load(FIXTURES / "bundle-v2/case.npz") as case:
        _, pooled = iree_spv.load(FIXTURES / "bundle-v2", swiftshader)(case["input"])
        np.testing.assert_allclose(pooled, case["pooled"], 1e-5, 1e-5)


def test_a_target_file_of_version_1_keeps_every_field(lavapipe):
    def plain(value):
        return sorted(value) if isinstance(value, frozenset) else value.value

    path = FIXTURES / "target-v1.json"
    written = json.loads(path.read_bytes())
    read = json.loads(json.dumps(asdict(load_target(path)), default=plain)) | {"format_version": 1}
    assert {name: read[name] for name in written} == written
    program = iree_spv.compile(ops.relu(ops.input((3,))), device=lavapipe, target=path)
    np.testing.assert_array_equal(program(np.float32([-1, 2, 3])), [0, 2, 3])
