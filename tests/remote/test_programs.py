"""A remote device gives what the same driver gives here. The agent is a child process."""

import json
import os
import pickle
import shlex
import subprocess
import sys
from dataclasses import replace

import numpy as np
import pytest
from click.testing import CliRunner

import iree_spv
from iree_spv import Dim, Image, ops
from iree_spv.cli import compile as spv_compile
from iree_spv.cli import run as spv_run
from iree_spv.target import load_target
from tests.support import agents, c_programs, needs
from tests.support.fully_convolutional import Net, image
from tests.support.onnx_models import onnx
from tests.support.programs import SWAP, elementwise
from tools import drivers


def layers(shape=(1, 2, "h", "w")):
    n = Net()
    return n.model(n.conv(n.conv("x", 2, 4, 3), 4, 3, 1), inputs={"x": shape})


def counted():
    n = Net()
    model = n.model(n.op("Relu", "x"), inputs={"x": (2, 5)})
    model.graph.node.append(onnx.helper.make_node("NonZero", [model.graph.output[0].name], ["at"]))
    model.graph.output.append(onnx.ValueInfoProto(name="at"))
    return model


FIXED, SIDE = (1, 2, 6, 6), Dim(2, 30, typical=6)
SECTIONS = replace(load_target("swiftshader"), max_buffer_range=512)
KINDS = {
    "ranges": (layers, {"shapes": [(1, 2, SIDE, SIDE)]}, [FIXED, (1, 2, 29, 2), FIXED]),
    "patches": (layers, {"patch": (5, 5), "target": SECTIONS}, [(1, 2, 17, 12), (1, 2, 5, 5)]),
    "targets": (lambda: layers(FIXED), {"target": ["swiftshader", "vulkan-baseline"]}, [FIXED]),
    "images": (lambda: layers(FIXED), {"images": {"output": Image("rgb")}}, [FIXED]),
    "counts": (counted, {}, [(2, 5)]),
    "more than the staging buffer": (lambda: ops.relu(ops.input((2**20 + 3,))), {}, [(2**20 + 3,)]),
}


@pytest.fixture(scope="module")
def validated(agent, tmp_path_factory):
    """Its command, and the file of what the validation layer says."""
    log = tmp_path_factory.mktemp("validated") / "log"
    text = f"exec {agents.command(agent, validate=True)} 2>{log}"
    with iree_spv.open_device(remote=agents.script(log.with_name("run"), text)) as device:
        yield device, log


@pytest.mark.parametrize("kind", KINDS)
def test_each_kind_of_program_gives_the_local_bits(validated, swiftshader, kind):
    (device, log), (source, options, shapes) = validated, KINDS[kind]
    here, there = (iree_spv.compile(source(), device=it, **options) for it in (swiftshader, device))
    for shape in shapes:
        x = image(*shape)
        np.testing.assert_equal(there(x), here(x))
        assert len(times := there.profile(x)) == len(here.dispatches) and min(times) > 0
        assert there.dispatches[0].workgroup_count == here.dispatches[0].workgroup_count
    assert there.target == here.target and "Validation" not in log.read_text()


def test_a_device_has_the_target_that_it_has_locally(agent, driver, device):
    command = agents.command(agent, driver)
    assert iree_spv.list_devices(remote=command) == [device.info]
    with iree_spv.open_device(remote=command) as remote:
        assert remote.physical.offered == device.physical.offered
        assert pickle.loads(pickle.dumps(remote)) is remote
        a, b = np.float32([1, 2, 3]), np.int32([4, 5])
        np.testing.assert_equal(iree_spv.compile(SWAP, device=remote)(a, b), (b, a))


@pytest.mark.parametrize("chip", ["ampere", "adreno740"])
def test_a_gpus_own_driver_is_read_alike(agent, chip):
    words, environment = drivers.CHIPS[chip].python()
    remote = shlex.join(drivers.CHIPS[chip].program(str(agent))[0])
    check = (
        f"import iree_spv; there = iree_spv.open_device(remote={remote!r}).physical\n"
        "here = iree_spv.open_device().physical\n"
        "print(there.info.target.name, (there.info, there.offered) == (here.info, here.offered))"
    )
    needs.require(drivers.GPU_DRIVERS.exists(), "Mesa's GPU drivers")
    done = c_programs.run([*words, "-c", check], environment)
    assert done.stdout.split()[-2:] == [drivers.CHIPS[chip].target, "True"], done.stderr


def test_weights_and_inputs_cross_once(agent, tmp_path):
    sent = tmp_path / "sent"
    remote = agents.script(tmp_path / "run", f"tee {sent} | {agents.command(agent)}")
    weights, x = image(64, 32, 1, 1) + 3, image(1, 32, 4, 4)
    with iree_spv.compile(ops.conv2d(ops.input(x.shape), weights), remote=remote) as program:
        for _ in range(3):
            program(x), program.profile(x)
        assert not np.array_equal(program(x), program(x + 1))
        (packed,) = (it.data for it in program._bundle.buffers if it.kind == "constant")
        assert [sent.read_bytes().count(it.tobytes()) for it in (packed, x)] == [1, 1]
    assert not program.device._agent._shared


def test_the_commands_need_no_vulkan_on_the_host(agent, tmp_path):
    onnx.save(layers(FIXED), tmp_path / "a.onnx")
    remote = f"--remote={agents.command(agent, 'lavapipe')}"
    words = [str(tmp_path / "a.onnx"), remote, "--check", "--profile"]
    script = (
        "from iree_spv.runtime import vk; vk._loader_candidates = list\n"
        f"from iree_spv.cli.run import main; main({words})"
    )
    done = subprocess.run([sys.executable, "-c", script], capture_output=True, text=True)
    assert done.returncode == 0 and "[SUCCESS]" in done.stdout, done.stderr
    assert "Device time on llvmpipe" in done.stdout and "total" in done.stdout

    assert "lavapipe-26" in CliRunner().invoke(spv_run.main, ["--list-devices", remote]).stdout
    flags = [*words[:2], "-o", str(tmp_path / "out"), "--report"]
    assert "The agent of llvmpipe" in CliRunner().invoke(spv_compile.main, flags).stdout
    assert json.loads((tmp_path / "out/manifest.json").read_text())["target"] == "lavapipe-26"
    assert CliRunner().invoke(spv_compile.main, [*flags, "--target=all"]).exit_code == 2
    with pytest.raises(iree_spv.Error, match=r"needs what SwiftShader.* lacks"):
        iree_spv.load(tmp_path / "out", remote=agents.command(agent))(image(*FIXED))


@pytest.mark.exhaustive
def test_gpu_check_takes_an_agent(agent, tmp_path):
    words = ["--quick", "--remote", agents.command(agent, "lavapipe"), "-o", tmp_path / "a.json"]
    command = [sys.executable, "-m", "tools.bench.gpu_check", *words]
    blind = os.environ | {"VK_DRIVER_FILES": os.devnull, "VK_ICD_FILENAMES": os.devnull}
    done = subprocess.run(command, env=blind, capture_output=True, text=True)
    assert done.returncode == 0, done.stdout + done.stderr
    report = json.loads((tmp_path / "a.json").read_text())
    assert report["target"] == "lavapipe-26" and report["cases"]["f16_matrices"]["unit_ran"]
    assert report["rows"] and "remote" in report["absent"]["ncnn"]


def test_what_cannot_be_remote_is_refused_by_name(agent, swiftshader, tmp_path):
    remote, x = agents.command(agent), np.ones((2, 2), np.float32)
    program = iree_spv.compile(elementwise(), remote=remote)
    assert (program(iree_spv.DeviceArray.from_numpy(swiftshader, x), x) == 2).all()
    refusals = {
        "is remote": lambda: program(x, x, on_device=True),
        "no DeviceArray": lambda: iree_spv.DeviceArray.from_numpy(program.device, x),
        "only tuning takes several": lambda: iree_spv.open_device(remote=[remote, "true"]),
        "not both": lambda: iree_spv.open_device(swiftshader, remote=remote),
        "no device matches": lambda: iree_spv.open_device("Mali", remote=remote),
        "was expected": lambda: iree_spv.open_device(remote=" "),
        "cannot be split": lambda: iree_spv.open_device(remote="ssh 'board"),
    }
    for words, request in refusals.items():
        with pytest.raises(iree_spv.Error, match=words):
            request()
    (tmp_path / "k.spv").write_bytes(program.dispatches[0].spirv)
    words = [str(tmp_path / "k.spv"), "--workgroup_count=1", *["--input=4xf32=1"] * 3]
    done = CliRunner().invoke(spv_run.main, [*words, "--remote", remote])
    assert done.exit_code == 1 and "works in place" in done.output
