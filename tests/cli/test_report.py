import re

import numpy as np
import onnx
import pytest
from click.testing import CliRunner

from iree_spv.cli.compile import main
from tests.support import needs
from tests.support.onnx_models import model, node


@pytest.fixture
def report(tmp_path):
    """A function from a model and flags to the rows, by heading, and the lines after them."""

    def run(source, *flags):
        onnx.save(source, tmp_path / "m.onnx")
        words = [str(tmp_path / "m.onnx"), "--report", *flags]
        result = CliRunner().invoke(main, words, catch_exceptions=False)
        assert result.exit_code == 0, result.output
        table, _, rest = result.stdout.partition("Total: ")
        header, *rows = (re.split(" {2,}", line) for line in table.splitlines())
        return [dict(zip(header, row, strict=True)) for row in rows], rest

    return run


def two_layers(size=16):
    nodes = [node("Conv", "x,w", "a", name="first"), node("Relu", "a", "b", name="act")]
    nodes += [node("Conv", "b,w", "y", name="second")]
    return model(nodes, {"x": (1, 64, size, size)}, {"w": np.ones((64, 64, 1, 1), np.float32)})


def test_layers_types_and_totals(report):
    rows, rest = report(two_layers(), "--target=swiftshader")
    assert [row["layers"] for row in rows] == ["first, act", "second"]
    assert {(row["types"], row["moved"]) for row in rows} == {("f32->f32", "131.1 kB")}
    assert "registers" not in rows[0]
    assert re.fullmatch(
        r"dispatches 2, shaders 2, weights (16.4|32.8) kB, temporaries 65.5 kB, moved 262.1 kB\n",
        rest,
    )


def test_matrix_units_are_named(report):
    rows, _ = report(two_layers(64), "--target=nvidia-ampere", "--precision=f16")
    (second,) = (row for row in rows if "second" in row["layers"] and row["units"] == "matrix")
    assert second["types"].startswith("f16")


def test_lanes_that_share_a_reduction_are_not_wasted(report):
    source = model([node("ReduceMax", "x", "y", name="all")], {"x": (2**16,)})
    rows, _ = report(source, "--target=nvidia-ampere")
    assert int(rows[0]["invocations"]) >= 32 and rows[0]["wasted lanes"] == "0%"


def test_lanes_that_overhang_are_wasted(report):
    source = model([node("Relu", "x", "y", name="few")], {"x": (3,)})
    (row,), _ = report(source, "--target=nvidia-ampere")
    assert int(row["wasted lanes"][:-1]) >= 90


def test_a_driver_without_statistics_is_named(report):
    _, rest = report(two_layers(), f"--device={needs.driver('swiftshader')}")
    assert "SwiftShader" in rest and "no registers" in rest
