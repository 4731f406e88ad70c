"""An option that names nothing is refused by `compile`, even where a call decides the shapes."""

import numpy as np
import pytest
from click.testing import CliRunner

import iree_spv
from iree_spv import Image
from iree_spv.cli import compile as spv_compile
from tests.support.onnx_models import onnx

ONNX = """<ir_version: 9, opset_import: ["" : 19]>
g (float[1, 3, h, w] x) => (float[1, 3, h, w] y, float[1, 3, h, w] z) <bool yes = {1}> {
  [first] z = Relu (x)
  y = If (yes) <
    then_branch = a () => (float[1, 3, h, w] r) { [inner] r = Neg (z) },
    else_branch = b () => (float[1, 3, h, w] r) { r = Abs (z) }
  >
}"""
MLIR = """!t = tensor<1x3x?x?xf32>
func.func @main(%x: !t) -> (!t {iree.abi.name = "y"}, !t) {
  %z = arith.negf %x : !t loc("inner")
  return %z, %x : !t, !t
}"""


@pytest.fixture(params=["onnx", "mlir"])
def path(request, tmp_path):
    onnx.save(onnx.parser.parse_model(ONNX), tmp_path / "model.onnx")
    (tmp_path / "model.mlir").write_text(MLIR)
    return tmp_path / f"model.{request.param}"


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"images": {"X": Image("rgb")}}, r"'X', but the outputs are \['y', .*inputs \['x'\]"),
        ({"images": {"output": Image("rgb")}}, "name one of them"),
        ({"precision": "f16", "keep_f32": "iner"}, r"no layer 'iner'; similar are \['inner'\]"),
        ({"precision": "half"}, "precision must be"),
        ({"winograd": "f5"}, "cannot use 'f5'"),
        ({"configs": "nowhere.json"}, "nowhere.json"),
        ({"strategy": "tile"}, "a CodegenStrategy was expected"),
        ({"shapes": {"x": (1, 3, 4, 4), 0: (1, 3, 8, 8)}}, "two shapes are given for input 0"),
    ],
)
def test_a_mistake_does_not_wait_for_the_first_call(path, options, message):
    for _ in range(2):  # The second time, the names come from the cache.
        with pytest.raises(iree_spv.Error, match=message):
            iree_spv.compile(path, target="swiftshader", **options)


def test_right_names_pass(path, swiftshader):
    images = {"x": Image("rgb"), "y": Image("rgb", scale=-1 / 255)}
    program = iree_spv.compile(
        path, device=swiftshader, images=images, precision="f16", keep_f32="inner"
    )
    pixels = np.random.default_rng(0).integers(0, 256, (5, 7, 3), np.uint8)
    np.testing.assert_array_equal(program(pixels)[0][..., :3], pixels)


@pytest.mark.parametrize("first", ["x=1x3x4x4", "1x3x4x4"])
def test_a_shape_is_given_once(path, first):
    flags = ["--shape", first, "--shape", "x=1x3x8x8", "--target", "swiftshader", "--report"]
    done = CliRunner().invoke(spv_compile.main, [str(path), *flags])
    assert done.exit_code and ("given twice" in done.output or "two shapes" in done.output)
