"""Globals whose values come from initializers, and from .irpa and .safetensors files."""

import json
import random
import shutil
import subprocess
from pathlib import Path

import numpy as np
import pytest
from click.testing import CliRunner

import iree_spv
from iree_spv.cli import compile as compile_command
from iree_spv.errors import CompileWarning, Error, SourceError
from iree_spv.frontend.mlir import read_mlir
from iree_spv.reference import evaluate
from tests.support import cases, iree_oracle, needs
from tests.support.mlir import graph_of, run

FILES = Path(__file__).parent / "files"
WEIGHTS = np.float32([[1, 2, 3], [4, 5, 6]])
INITIALIZED = """!t = tensor<2xf32>
util.global private @first = dense<[1.0, 2.0]> : !t
util.global private @second : !t
util.func private @square(%x: !t) -> !t {
  %y = arith.mulf %x, %x : !t
  util.return %y : !t
}
util.initializer {
  %x = util.global.load @first : !t
  %y = arith.addf %x, %x : !t
  util.global.store %y, @second : !t
  util.return
}
util.initializer attributes {note} {
  %x = util.global.load @second : !t
  %y = util.call @square(%x) : (!t) -> !t
  util.global.store %y, @second : !t
  util.return
}
util.func public @main(%x: !t) -> !t {
  %w = util.global.load @second : !t
  %y = arith.addf %x, %w : !t
  util.return %y : !t
}"""


def naming(name='"model"::"w"', declared="tensor<2x3xf32>", dialect="stream"):
    return f"""util.global private @w = #{dialect}.parameter.named<{name}> : {declared}
    func.func @main() -> {declared} {{
      %w = util.global.load immutable @w : {declared}
      return %w : {declared}
    }}"""


def value(text, *files):
    return evaluate(read_mlir(text, None, files).specialize([], {}), [])[0]


def safetensors(name, array=WEIGHTS, dtype="F32"):
    entry = {"dtype": dtype, "shape": array.shape, "data_offsets": [0, array.nbytes]}
    header = json.dumps({"__metadata__": {"format": "pt"}, "w": entry}).encode()
    Path(name).write_bytes(len(header).to_bytes(8, "little") + header + array.tobytes())
    return name


def iree_tool(name, *flags):
    needs.module("iree.runtime")
    subprocess.run([name, *flags], check=True, capture_output=True)


@pytest.fixture(autouse=True)
def scratch(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


def test_initializers_run_in_order():
    for text in (INITIALIZED, iree_oracle.transform(INITIALIZED, generic=True)):
        assert run(text, np.float32([10, 20]))[0].tolist() == [14, 36]


def test_a_store_outside_an_initializer_is_refused():
    storing = INITIALIZED.replace("%w = ", "util.global.store %x, @second : !t\n %w = ")
    with pytest.raises(SourceError, match="keeps no state between calls"):
        graph_of(storing)


def test_a_refusal_names_the_type():
    for source in (FILES / "i4_weights.mlir", naming(declared="tensor<2xi4>")):
        with pytest.raises(SourceError, match=r"type tensor<\dxi4> is not supported.* from i4"):
            graph_of(source)


def test_safetensors_and_the_archive_that_iree_makes_of_it():
    iree_tool(
        "iree-convert-parameters", f"--parameters={safetensors('w.safetensors')}", "--output=w.irpa"
    )
    constant = 'func.func @f() -> !t { %w = flow.tensor.constant #flow.parameter.named<"w"> : !t'
    texts = [
        naming(),
        iree_oracle.transform(naming(dialect="flow"), generic=True),
        f"!t = tensor<2x3xf32> {constant} return %w : !t }}",
    ]
    for file in ("w.safetensors", "w.irpa"):
        for text in texts:
            np.testing.assert_array_equal(value(text, file), WEIGHTS)


def test_a_convolution_with_its_filter_in_an_archive(device):
    path, inputs, (expected,) = cases.load("external_parameter", FILES)
    with iree_spv.compile(path, device=device, parameters=[path.with_suffix(".irpa")]) as program:
        cases.assert_close(program(*inputs), expected)


def test_the_command_makes_a_bundle_that_holds_the_parameters(swiftshader):
    path, inputs, (expected,) = cases.load("external_parameter", FILES)
    shutil.copy(path.with_suffix(".irpa"), "w.irpa")
    flags = [str(path), "--parameters=model=w.irpa", "--target=swiftshader", "-o", "bundle"]
    assert CliRunner().invoke(compile_command.main, flags).exit_code == 0
    Path("w.irpa").unlink()
    with iree_spv.load("bundle", swiftshader) as program:
        cases.assert_close(program(*inputs), expected)


def test_splats_and_linked_archives():
    iree_tool("iree-create-parameters", "--splat=w=2x3xf32=1.5", "--output=a.irpa")
    iree_tool("iree-create-parameters", "--splat=u=1xi8=9", "--data=v=2xi16", "--output=b.irpa")
    first = bytearray(Path("a.irpa").read_bytes())
    first[16:24] = len(first).to_bytes(8, "little")
    Path("both.irpa").write_bytes(first + Path("b.irpa").read_bytes())
    assert value(naming(), "both.irpa").tolist() == [[1.5] * 3] * 2
    assert value(naming('"v"', "tensor<2xi16>"), "both.irpa").tolist() == [0, 0]
    assert value(naming('"u"', "tensor<i8>"), "both.irpa") == 9


def test_a_key_that_is_twice_in_one_file_is_refused():
    archive = (FILES / "external_parameter.irpa").read_bytes()
    Path("a").write_bytes(
        archive[:16] + len(archive).to_bytes(8, "little") + archive[24:] + archive
    )
    whole = Path(safetensors("b")).read_bytes()
    Path("b").write_bytes(whole.replace(b'"__metadata__"', b'"w"'.ljust(14)))
    Path("c").write_bytes(whole.replace(b'"shape"', b'"dtype"'))
    for file, key in (("a", r"\w+"), ("b", "w"), ("c", "dtype")):
        with pytest.raises(SourceError, match=f"cannot read {file}: it has the key '{key}' twice"):
            value(naming(), file)


def test_a_file_with_the_scope_comes_before_one_with_none():
    files = safetensors("lr=1.safetensors"), "model=" + safetensors("b.safetensors", -WEIGHTS)
    np.testing.assert_array_equal(value(naming(), *files), -WEIGHTS)
    np.testing.assert_array_equal(value(naming('"other"::"w"'), *files), WEIGHTS)


@pytest.mark.parametrize(
    ("files", "message"),
    [
        (lambda: [], "'model'::'w' is not in this file.*--parameters"),
        (lambda: ["other=" + safetensors("a")], "is not in other=a"),
        (lambda: [safetensors("a"), safetensors("b")], "in both a and b"),
        (lambda: [safetensors("a", WEIGHTS.T)], r"tensor<2x3xf32>.* holds 'F32' \[3, 2\]"),
        (lambda: [safetensors("a", WEIGHTS, "I32")], "holds 'I32'"),
        (lambda: [safetensors("a", np.float16(WEIGHTS), "F16")], "of 24 bytes.* in 12 bytes"),
        (lambda: ["absent.irpa"], "cannot read absent.irpa: No such file"),
        (lambda: [FILES / "i4_weights.mlir"], "neither an .irpa nor a .safetensors file"),
    ],
)
def test_files_that_do_not_fit_are_refused(files, message):
    with pytest.raises(SourceError, match=message):
        value(naming(), *files())


def test_files_that_nothing_needs_get_a_warning():
    with pytest.warns(CompileWarning, match="names no external parameter"):
        read_mlir(INITIALIZED, None, [safetensors("a")])


def test_a_damaged_file_is_read_or_refused():
    shutil.copy(FILES / "external_parameter.irpa", "a")
    numbers, refused = random.Random(0), 0
    for file, text in (("a", naming('"filter"', "tensor<54xf32>")), (safetensors("b"), naming())):
        whole = Path(file).read_bytes()[:408]
        for _ in range(150):
            data = bytearray(whole[: numbers.choice([len(whole), numbers.randrange(1, 100)])])
            data[numbers.randrange(min(len(data), 180))] = numbers.randrange(256)
            Path("damaged").write_bytes(data)
            try:
                value(text, "damaged")
            except Error as error:
                refused += "damaged" in str(error)
    assert refused > 150
