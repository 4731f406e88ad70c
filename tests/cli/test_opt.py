import shlex
from pathlib import Path

import pytest
from click.testing import CliRunner

from iree_spv.cli import opt
from iree_spv.frontend.mlir import read_mlir
from iree_spv.reference import compare, evaluate
from tests.support import iree_oracle
from tests.support.graphs import arguments
from tests.support.programs import elementwise

pytestmark = pytest.mark.filterwarnings("always::iree_spv.CompileWarning")


def convolution(name, image, weights, result, attributes=""):
    x, w, y = (f"tensor<{shape}xf32>" for shape in (image, weights, result))
    return f"""func.func @main(%x: {x}, %w: {w}, %y: {y}) -> {y} {{
  %r = linalg.{name} {attributes} ins(%x, %w : {x}, {w}) outs(%y : {y}) -> {y}
  return %r : {y}
}}
"""


PLAIN = ("conv_2d_nhwc_hwcf", "1x10x10x4", "3x3x4x8", "1x8x8x8")
STEPS = "{strides = dense<[3, 2]> : tensor<2xi64>, dilations = dense<[2, 3]> : tensor<2xi64>}"
SOURCES = {
    "conv": convolution(*PLAIN),
    "marked": convolution(*PLAIN, "{__winograd_conv}"),
    "row": convolution("conv_2d_nhwc_hwcf", "1x1x13x4", "1x3x4x8", "1x1x4x8", STEPS),
    "line": convolution("conv_1d_nwc_wcf", "2x9x4", "3x4x8", "2x7x8"),
    "any": elementwise("?x2"),
}
TILES = "conv.mlir --tile-sizes=oh=2,ow=8,oc=8 --invocation-tile-sizes=oh=1,ow=2,oc=4"


@pytest.fixture(autouse=True)
def scratch(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("VK_DRIVER_FILES", "none.json")  # No device is needed.
    for name, text in SOURCES.items():
        Path(f"{name}.mlir").write_text(text)


def spv_opt(line, stdin=None, status=0):
    result = CliRunner().invoke(opt.main, shlex.split(line), stdin, catch_exceptions=False)
    assert result.exit_code == status and "internal error" not in result.stderr, result.output
    return result


def graph(text):
    model = read_mlir(text)
    return model.specialize([parameter.shape for parameter in model.parameters], {})


@pytest.mark.parametrize(
    ("source", "flags", "present", "absent"),
    [
        ("conv", "", "linalg.conv_2d_nhwc_hwcf", "linalg.generic"),
        ("conv", "--generalize", "linalg.generic", "linalg.conv"),
        ("conv", "--iterator_interchange=6,5,4,3,2,1,0", "(ic, kw, kh, oc,", "linalg.conv"),
        ("conv", "--winograd=f2", "tensor<4x4x1x4x4x8xf32>", "linalg.conv"),
        ("marked", "--winograd=auto", "linalg.generic", "linalg.conv"),
        ("marked", "", "__winograd_conv", "linalg.generic"),
        ("marked", "--winograd=annotated", "linalg.generic", "__winograd_conv"),
        ("row", "--decompose", "conv_1d_nwc_wcf {dilations = dense<[3]>", "conv_2d"),
        ("row", "--generalize --decompose --anchor-op=conv_2d_nhwc_hwcf", "(n, ow, oc, kw,", "kh"),
    ],
)
def test_graph_steps_print_mlir_with_the_same_meaning(source, flags, present, absent):
    result = spv_opt(f"{source}.mlir {flags}")
    assert present in result.stdout and absent not in result.stdout and not result.stderr
    before, after = graph(SOURCES[source]), graph(result.stdout)
    inputs = arguments(before)
    assert compare(evaluate(after, inputs)[0], evaluate(before, inputs)[0], 1e-4) is None
    assert iree_oracle.parse(result.stdout).operation.verify()


def test_an_interchange_and_its_inverse_restore_the_original():
    original = spv_opt("line.mlir --generalize").stdout
    changed = spv_opt("- --iterator-interchange=4,0,3,1,2", original).stdout
    assert "affine_map<(ic, n, kw, ow, oc)" in changed
    assert spv_opt("- --iterator-interchange=1,3,4,2,0", changed).stdout == original


def test_classify_loops():
    parts = (
        "  batch=[n] output_image=[oh, ow] output_channel=[oc] filter=[kh, kw] "
        "input_channel=[ic] depth=[] strides=[3, 2] dilations=[2, 3]"
    )
    for flags in ("", "--generalize"):
        assert spv_opt(f"row.mlir --classify-loops {flags}").stdout.splitlines()[1] == parts
    assert "no convolution: " in spv_opt("any.mlir --shape=3x2 --shape=3x2 --classify_loops").stdout


def test_tiling_prints_the_nest_and_sizes_go_by_name_or_position():
    nest = spv_opt("conv.mlir --tile-sizes=n=1,oh=4,ow=3").stdout
    assert nest == spv_opt("conv.mlir --tile_sizes 1,4,3").stdout
    assert "workgroups [8, 3, 2] of 12 invocations" in nest
    assert "size 4: 4 invocation" in nest and "size min(3, " in nest


def test_a_tile_decomposes():
    flags = "conv.mlir --tile-sizes=1,1,4,8,1,3,4 --generalize"
    assert "conv_1d" not in spv_opt(flags).stdout
    assert spv_opt(f"{flags} --decompose").stdout.endswith(
        "each workgroup's tile is linalg.conv_1d_nwc_wcf "
        "ins(tensor<1x6x4xf32>, tensor<3x4x8xf32>) outs(tensor<1x4x8xf32>)\n"
    )


@pytest.mark.parametrize(
    ("flags", "shown"),
    [
        ("--workgroup-counts=oh=3", "oh[workgroup=3 invocation=2]"),
        ("--reduction-tile-sizes=ic=4", "ic[register=4]"),
        ("--register-tile-sizes=oc=2", "oc[serial=2 invocation=2 register=2]"),
        ("--subgroup-tile-sizes=oh=1,oc=4 --target=swiftshader", "oh[subgroup=2]"),
        ("--subgroup-tile-sizes=oh=1,oc=4 --target=swiftshader --broadcast", "broadcast=1"),
        ("--fuse-loops=k=kh*kw*ic --reduction-tile-sizes=k=4 --prefetch", "stage=0,1 prefetch"),
        ("--vectorize", "oc[invocation=2 vector=4]"),
        ("--vector-sizes=ow=2", "ow[invocation=4 vector=2]"),
        ("--promote", "stage=0,1"),
        ("--promote-operands=0 --halo", "halo=0"),
        ("--reduction-tile-sizes=ic=2 --workgroup-counts=ic=2", "_combine"),
        ("--promote --print=kernel", "barrier"),
    ],
)
def test_each_flag_reaches_the_schedule(flags, shown):
    assert shown not in spv_opt(TILES).stdout
    result = spv_opt(f"{TILES} {flags}")
    assert shown in result.stdout and not result.stderr


def test_reasons_go_to_stderr_and_the_ir_to_the_file():
    result = spv_opt("conv.mlir --tile-sizes=oh=3 --fuse --peel --pad --explain -o out.txt")
    assert result.stdout == "" and "oh[invocation=3]" in Path("out.txt").read_text()
    assert "tile_and_fuse(workgroup, oh=3)\n  applied to linalg.conv_2d" in result.stderr
    assert "peel()\n  applied" in result.stderr
    assert "warning: pad() applies nowhere" in result.stderr


@pytest.mark.parametrize(
    ("line", "status", "message"),
    [
        ("conv.mlir --tile-sizes=oh=", 2, "not like oh=4,ow=4"),
        ("conv.mlir --tile-sizes=", 2, "not like oh=4,ow=4"),
        ("conv.mlir --tile-sizes=oh=2,4", 2, "not like oh=4,ow=4"),
        ("conv.mlir --tile-sizes=oh=2,oh=4", 2, "named twice"),
        ("conv.mlir --iterator-interchange=a=1", 2, "not like 1,0"),
        ("conv.mlir --fuse-loops=oh,ow", 2, "not like m="),
        ("conv.mlir --fuse", 2, "needs tile sizes"),
        ("conv.mlir --anchor-op=matmul", 2, "needs a step"),
        ("conv.mlir --peel --print=mlir", 2, "cannot show tiles"),
        ("conv.mlir --classify-loops --print=nest", 2, "not both"),
        ("conv.mlir --iterator-interchange=1,1", 1, "each loop"),
        ("conv.mlir --tile-sizes=h=2 -o out.txt", 1, "has a loop 'h'"),
        ("conv.mlir --winograd=f3", 1, "cannot use 'f3'"),
        ("conv.mlir --function=other", 1, "other"),
        ("any.mlir", 1, "--shape"),
        ("missing.mlir", 1, "no such file"),
        ("-", 1, "<text>"),
    ],
)
def test_refusals(line, status, message):
    result = spv_opt(line, "", status)
    assert message in result.stderr and result.stdout == "" and not Path("out.txt").exists()


def test_without_selection_winograd_changes_no_kernel():
    default, off, selected = (
        spv_opt(f"conv.mlir --print=kernel {flag}").stdout
        for flag in ("", "--winograd=off", "--winograd=all")
    )
    assert default == off != selected and "winograd" not in default
    assert spv_opt("marked.mlir --print=kernel --winograd=off").stdout == default
    assert spv_opt("marked.mlir --print=kernel").stdout == selected
