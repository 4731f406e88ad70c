import json
import os
import shlex
from dataclasses import replace
from pathlib import Path

import numpy as np
import onnx
import pytest
from click.testing import CliRunner

import iree_spv
from iree_spv import compiler, ops, spirv
from iree_spv.cli import check
from iree_spv.cli import compile as compile_command
from iree_spv.cli import run as run_command
from iree_spv.ir.graph import Access
from tests.support import cases, needs, onnx_models
from tests.support.programs import MATMULS, SWAP, elementwise

ADD = "add.mlir '--input=2x2xf32=1 2 3 4' --input=2x2xf32=10"
SWAP_INPUTS = "swap.mlir --input=3xf32=1,2,3 --input=2xi32=4,5"
SUM = "2x2xf32=[11 12][13 14]\n"


@pytest.fixture(autouse=True)
def scratch(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("VK_DRIVER_FILES", needs.driver("swiftshader"))
    monkeypatch.setattr("iree_spv.cli.timing.SECONDS", 0)
    sources = {"add": elementwise(), "any": elementwise("?x2"), "swap": SWAP, "chain": MATMULS}
    for name, text in (sources | {"wide": elementwise("2x?")}).items():
        Path(f"{name}.mlir").write_text(text)


def invoke(command, line, status):
    result = CliRunner().invoke(command.main, shlex.split(line), catch_exceptions=False)
    assert result.exit_code == status, result.output
    assert "internal error" not in result.stderr
    return result


def spv_run(line, status=0):
    return invoke(run_command, line, status)


@pytest.mark.parametrize("command", [compile_command, run_command])
@pytest.mark.parametrize("flag", ["--device", "--function"])
def test_an_option_of_one_value_is_given_once(command, flag):
    assert f"{flag} is given twice" in invoke(command, f"add.mlir {flag} a {flag}=b", 2).stderr


def spv_compile(line, status=0):
    return invoke(compile_command, line, status)


def test_results_print_one_to_a_line():
    assert spv_run(ADD).stdout == SUM
    assert spv_run(SWAP_INPUTS).stdout == "2xi32=4 5\n3xf32=1 2 3\n"
    assert spv_run(f"{SWAP_INPUTS} --output= --output=-").stdout == "3xf32=1 2 3\n"


def test_results_go_to_files():
    assert spv_run(f"{SWAP_INPUTS} --output=@i.bin --output=@f.npy").stdout == ""
    assert np.fromfile("i.bin", np.int32).tolist() == [4, 5]
    assert np.load("f.npy").tolist() == [1, 2, 3]


def test_a_fault_in_one_output_leaves_the_others_as_they_were():
    Path("old.npy").write_text("old")
    before = sorted(os.listdir())
    fault = spv_run(f"{SWAP_INPUTS} --output=@old.npy --output=@/dev/full", 1).stderr
    assert fault.startswith("error: cannot write /dev/full: No space left on device: make room")
    assert (Path("old.npy").read_text(), sorted(os.listdir())) == ("old", before)


def test_expected_output():
    assert "[SUCCESS]" in spv_run(f"{ADD} '--expected_output={SUM}'").stdout
    line = f"{SWAP_INPUTS} '--expected-output=(ignored)' --expected-output=3xf32=1,2,3.1"
    assert "[FAILED] result[1]: 1 of 3" in spv_run(line, 1).stderr
    spv_run(f"{line} --tolerance=0.1")
    assert "shape" in spv_run(f"{ADD} --expected_output=4xf32=11,12,13,14", 1).stderr


@pytest.mark.parametrize(
    ("line", "status", "words"),
    [
        ("", 2, "give a file"),
        ("missing.mlir", 1, "missing.mlir: no such file"),
        ("add.mlir", 1, "takes 2 inputs"),
        ("add.mlir --input=2x2xf32 --input=40000x40000xf32", 1, "but 2x2xf32 was expected"),
        ("add.mlir --input=2x2xf32 --input=2x2xf64", 1, "holds float64"),
        ("wide.mlir --check", 1, "--shape"),
        ("any.mlir --check --shape=two", 2, "not like 1x3x224x224"),
        (f"{ADD} --output=y.npy", 2, "@y.npy"),
        (f"{ADD} --output=- --output=-", 1, "per result: 1, not 2"),
        (f"{ADD} --output=@no/folder.npy", 1, "cannot write no/folder.npy"),
        (f"{SWAP_INPUTS} --output=@y.npy --output=@./y.npy", 2, "one file"),
        (f"{ADD} --device=nonesuch", 1, "no device matches"),
        (f"{ADD} --function=other", 1, "other"),
        (f"{ADD} --winograd=sometimes", 1, "sometimes"),
        (f"{ADD} --workgroup_count=1", 2, "--workgroup_count"),
        ("kernel.spv", 2, "--workgroup_count"),
        ("kernel.spv --workgroup_count=0", 2, "positive"),
        ("kernel.spv --workgroup_count=1", 1, "kernel.spv: No such file"),
        (".", 1, "manifest.json"),
    ],
)
def test_refusals_of_spv_run(line, status, words):
    result = spv_run(line, status)
    assert (result.stdout, words in result.stderr) == ("", True), result.stderr


def test_a_bundle_runs_but_cannot_be_checked_or_reconfigured():
    spv_compile("add.mlir -o out --target=vulkan-baseline --c_header")
    assert {path.suffix for path in Path("out").iterdir()} >= {".json", ".spv", ".spvasm", ".h"}
    assert spv_run(ADD.replace("add.mlir", "out")).stdout == SUM
    assert "ms per call" in spv_run("out --benchmark").stdout
    assert "run --check on the .mlir" in spv_run("out --check", 1).stderr
    assert "--winograd needs a source" in spv_run("out --benchmark --winograd=all", 2).stderr
    assert "'main' alone" in spv_run("out --function=f", 1).stderr


def test_dynamic_shapes():
    assert spv_run("any.mlir --input=1x2xf32=1 --input=1x2xf32=2").stdout == "1x2xf32=[3 3]\n"
    assert "--shape" in spv_compile("any.mlir -o out", 1).stderr
    spv_compile("any.mlir -o out --shape=3x2 --shape=3x2xf32")
    assert spv_run("out --input=3x2xf32 --input=3x2xf32=1").stdout == "3x2xf32=[1 1][1 1][1 1]\n"


def test_ranges_of_sizes():
    rows = {"a": ("n", 2), "b": ("m", 2)}
    onnx.save(onnx_models.model([onnx_models.node("Add", "a,b")], rows), "any.onnx")
    report = spv_compile("any.onnx -o out --shape=1..9:2@3x2 --shape=1..99x2xf32 --report").stdout
    assert "Axis 0 of input 0 ('a') takes 1 to 9 in steps of 2." in report
    assert spv_run("out --input=1x2xf32=1 --input=1x2xf32=2").stdout == "1x2xf32=[3 3]\n"
    assert "total" in spv_run("out --profile").stdout
    for source in ("out", "any.onnx --shape=1..9:2x2 --shape=1..9x2"):
        assert "are 3 and 5" in spv_run(f"{source} --input=4x2xf32 --input=4x2xf32", 1).stderr
    assert "SUCCESS" in spv_run("any.onnx --shape=1..9x2 --shape=1..9x2 --check").stdout
    for wrong in ("9..1x2", "1..9:2@4x2", "0..9x2", "1..x2", "3@3x2"):
        assert wrong in spv_compile(f"any.onnx -o out --shape={wrong}", 2).stderr


def test_a_bad_source_leaves_no_bundle():
    Path("cut.mlir").write_text(elementwise()[:200])
    assert "cut.mlir:2:" in spv_compile("cut.mlir -o out", 1).stderr
    assert "-o DIR" in spv_compile("add.mlir", 2).stderr
    assert not Path("out").exists()


def test_every_stage_is_printed():
    text = spv_compile("chain.mlir --print-ir-after-all").stderr
    stages = [text.index(f"IR Dump After {name} ") for name in ("read", "flow", "lower", "emit")]
    assert stages == sorted(stages)


def test_part_of_an_onnx_model_with_odd_layer_names():
    steps = [("Neg", "x", "a"), ("Relu", "a", "b"), ("Exp", "b", "y")]
    nodes = [onnx_models.node(op, x, y, name=f"[/{op}]\n\x1b") for op, x, y in steps]
    onnx.save(onnx_models.model(nodes, {"x": (2,)}), "m.onnx")
    assert spv_run("m.onnx --first=a --last=b --input=2xf32=-1,2").stdout == "2xf32=0 2\n"
    assert r"[/Exp]\n\x1b" in spv_run("m.onnx --profile").stdout


def test_check_passes_on_a_model():
    assert "[SUCCESS]" in spv_run(f"{cases.DIRECTORY}/exported_cnn.mlir --check").stdout


@pytest.mark.parametrize("line", [5, 6, 7, 8])
def test_check_names_the_first_layer_that_departs(line, monkeypatch):
    def transpose_an_operand(op):
        if f"chain.mlir:{line}:" in op.location:
            left, right = op.inputs
            return replace(op, inputs=(left, Access(right.tensor, right.indices[::-1]))).results

    compile_graph = compiler.compile_graph
    monkeypatch.setattr(
        compiler,
        "compile_graph",
        lambda graph, *rest: compile_graph(graph.rewrite(transpose_an_operand), *rest),
    )
    fault = spv_run("chain.mlir --check", 1).stderr
    assert "first layer that departs is linalg.matmul" in fault
    assert f"chain.mlir:{line}:" in fault


def test_profile_and_trace():
    _, header, *rows, total = spv_run("chain.mlir --trace=t.json").stdout.splitlines()
    assert header.split() == ["layer", "ms", "GFLOP/s", "share", "source", "configuration"]
    assert (len(rows), total.split()[-1]) == (4, "100%")
    events = json.loads(Path("t.json").read_text())["traceEvents"]
    assert [event["ts"] for event in events[1:]] == [e["ts"] + e["dur"] for e in events[:-1]]
    assert [event["args"]["flops"] for event in events] == [2 * 4**3] * 4


@pytest.mark.parametrize("suffix", ["spv", "spvasm"])
def test_a_lone_shader(suffix):
    spv_compile("add.mlir -o out --target=vulkan-baseline")
    (shader,) = Path("out").glob(f"*.{suffix}")
    line = ADD.replace("add.mlir", f"{shader} --workgroup-count=1,1")
    assert spv_run(f"{line} --input=2x2xf32").stdout == SUM
    assert spv_run(line, 1).stderr.startswith("error: ")
    shader.write_bytes(shader.read_bytes()[:-30])
    assert "rejected" in spv_run(f"{line} --input=2x2xf32", 1).stderr


def test_list_devices_says_how_to_get_what_is_missing(monkeypatch):
    assert "SwiftShader" in spv_run("--list_devices").stdout
    monkeypatch.setattr(spirv, "tool_versions", lambda: {"spirv-as": None})
    monkeypatch.setenv("VK_DRIVER_FILES", "none.json")
    result = spv_run("--list-devices", 1)
    assert "apt-get install spirv-tools" in result.stdout
    assert "no driver" in result.stderr


def test_iree_spellings_of_module_and_device():
    for device in ("vulkan", "vulkan://0"):
        assert spv_run(f"--module={ADD} --device={device}").stdout == SUM
    assert "no device matches '7'" in spv_run(f"{ADD} --device=vulkan://7", 1).stderr
    assert "not both" in spv_run(f"{ADD} --module=add.mlir", 2).stderr


def test_a_manifest_is_not_read_as_a_source():
    spv_compile("add.mlir -o out --target=swiftshader")
    assert "run its directory" in spv_run("out/manifest.json", 1).stderr
    Path("net.pt2").write_bytes(b"PK")
    assert "load it in Python" in spv_run("net.pt2", 1).stderr


def test_seeded_inputs_get_a_batch_of_one():
    result = spv_run("any.mlir --check --output=-")
    assert result.stdout.startswith("1x2xf32=") and "a batch of 1" in result.stderr


def test_check_allows_more_only_where_winograd_runs():
    layer = ops.conv2d(ops.input((1, 2, 6, 6)), np.ones((2, 2, 3, 3)))
    for mode, least in (("off", 0), ("f2", 5e-4)):
        program = iree_spv.compile(layer, target="swiftshader", winograd=mode)
        assert check.least_tolerance(program, "f32") == least
