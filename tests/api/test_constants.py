"""Inputs that are fixed while compiling."""

import numpy as np
import pytest
from click.testing import CliRunner

import iree_spv
from iree_spv import ops
from iree_spv.cli import compile as spv_compile
from iree_spv.errors import InputError
from tests.support.onnx_models import onnx

X = np.arange(6, dtype=np.float32)


@pytest.fixture
def path(tmp_path):
    """Only one branch is supported, and `size` decides a shape."""
    text = """<ir_version: 9, opset_import: ["" : 19]>
    g (int64 rate, float[n] x, int64[2] size) => (float[?, ?] y) <int64 high = {16000}> {
      is_high = Equal (rate, high)
      z = If (is_high) <
        then_branch = a () => (float[n] r) { r = Neg (x) },
        else_branch = b () => (float[n] r) { r = Bernoulli (x) }
      >
      y = Reshape (z, size)
    }"""
    onnx.save(onnx.parser.parse_model(text), tmp_path / "model.onnx")
    return tmp_path / "model.onnx"


def test_constants_decide_branches_and_shapes_and_are_part_of_the_caches_key(path, swiftshader):
    for size in ([2, 3], [3, 2], [2, 3]):
        constants = {"rate": 16000, "size": np.array(size)}
        program = iree_spv.compile(path, device=swiftshader, constants=constants, shapes=[(6,)])
        np.testing.assert_array_equal(program(X), -X.reshape(size))
    program = iree_spv.compile(path, device=swiftshader, constants={"rate": 16000})
    assert program(X, np.array([6, 1])).shape == (6, 1)


def test_the_flag(path, tmp_path, swiftshader):
    flags = ["--constant", "rate=16000", "--constant", "size=2xi64=1 6", "--shape", "x=6"]
    flags += ["--target", "swiftshader", "-o", str(tmp_path / "bundle")]
    assert CliRunner().invoke(spv_compile.main, [str(path), *flags]).exit_code == 0
    np.testing.assert_array_equal(iree_spv.load(tmp_path / "bundle", swiftshader)(X), -X[None])


def test_any_source_takes_constants(swiftshader):
    a, b = ops.input((6,), name="a"), ops.input((6,), name="b")
    given = X.copy()
    program = iree_spv.compile([a * b, a], device=swiftshader, constants={"a": given})
    given[:] = 0
    np.testing.assert_array_equal(program(X + 1), [X * (X + 1), X])


@pytest.mark.parametrize(
    ("constants", "message"),
    [
        ({"sr": 1}, r"the inputs are \['rate', 'x', 'size'\]"),
        ({"rate": 0.5}, "a number that i64 cannot hold"),
        ({"size": np.array([1])}, "has shape 1"),
        ([1], "must be a dict"),
    ],
)
def test_constants_that_do_not_fit(path, constants, message):
    with pytest.raises(InputError, match=message):
        iree_spv.compile(path, target="swiftshader", constants=constants)


def test_onnxs_backend_passes_them_on(path, swiftshader):
    from iree_spv import onnx_backend

    options = {"vulkan_device": swiftshader, "constants": {"rate": 16000}}
    (y,) = onnx_backend.run_model(onnx.load(path), {"x": X, "size": np.array([1, 6])}, **options)
    np.testing.assert_array_equal(y, -X[None])
