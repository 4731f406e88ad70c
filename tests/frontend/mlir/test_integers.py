"""Computed positions become accesses, and assertions in bodies are settled where they can be."""

import numpy as np
import pytest

import iree_spv
from tests.support.mlir import graph_of, run

TABLE = np.arange(10, 17, dtype=np.float32)
CONSTANTS = "\n".join(f"%c{n} = arith.constant {n} : index" for n in (0, 2, 3, 6, 7))
CHECKED = """
    %below = arith.cmpi slt, %at, %c7 : index
    cf.assert %below, "too large"
    %above = arith.cmpi sge, %at, %c0 : index
    cf.assert %above, "negative"
"""


def gather(lines, count, keys="%given"):
    """`table[%at]`, where the lines make %at of the loop's index %i and the byte %key."""
    return f"""
    func.func @f(%table: tensor<7xf32>, %given: tensor<{count}xi8>) -> tensor<{count}xf32> {{
      {CONSTANTS}
      %fixed = arith.constant dense<{[k * k % 9 for k in range(count)]}> : tensor<{count}xi8>
      %empty = tensor.empty() : tensor<{count}xf32>
      %y = linalg.generic {{
        indexing_maps = [affine_map<(d) -> (d)>, affine_map<(d) -> (d)>],
        iterator_types = ["parallel"]
      }} ins({keys} : tensor<{count}xi8>) outs(%empty : tensor<{count}xf32>) {{
      ^bb0(%key: i8, %out: f32):
        %i = linalg.index 0 : index
        {lines}
        %value = tensor.extract %table[%at] : tensor<7xf32>
        linalg.yield %value : f32
      }} -> tensor<{count}xf32>
      return %y : tensor<{count}xf32>
    }}"""


REFLECTION = """
    %a = arith.subi %i, %c2 : index
    %b = math.absi %a : index
    %c = arith.subi %c6, %b : index
    %d = math.absi %c : index
    %at = arith.subi %c6, %d : index"""
NEAREST = """
    %a = arith.index_cast %i : index to i64
    %b = arith.sitofp %a : i64 to f32
    %scale = arith.constant 3.0 : f32
    %c = arith.divf %b, %scale : f32
    %d = math.floor %c : f32
    %e = arith.fptosi %d : f32 to i64
    %at = arith.index_cast %e : i64 to index"""
WRAPPING = """
    %a = arith.index_cast %i : index to i8
    %step = arith.constant 65 : i8
    %b = arith.muli %a, %step : i8
    %at = arith.index_cast %b : i8 to index"""
TRUNCATING = "%a = arith.subi %i, %c3 : index\n%b = arith.remsi %a, %c2 : index\n"
KEY = "%at = arith.index_cast %key : i8 to index"


@pytest.mark.parametrize(
    ("lines", "positions", "is_access"),
    [
        ("%at = arith.subi %c6, %i : index" + CHECKED, range(6, -1, -1), True),
        ("%at = arith.divsi %i, %c2 : index", np.arange(14) // 2, True),
        ("%at = arith.subi %i, %c2 : index", np.arange(-2, 9).clip(0, 6), True),
        (REFLECTION + CHECKED, np.pad(np.arange(7), 2, "reflect"), True),
        (NEAREST + CHECKED, np.arange(21) // 3, True),
        ("%at = arith.muli %i, %i : index", [0, 1, 4, 6], False),
        (WRAPPING, [0, 6, 0, 0, 4], False),
        (TRUNCATING + "%at = arith.addi %b, %c3 : index", [2, 3, 2, 3, 4, 3], False),
    ],
)
def test_positions_that_follow_from_the_loops(lines, positions, is_access, swiftshader):
    text, keys = gather(lines, len(positions)), np.zeros(len(positions), np.int8)
    assert (not graph_of(text).ops[-1].tables) == is_access
    result = iree_spv.compile(text, device=swiftshader)(TABLE, keys)
    assert result.tolist() == TABLE[list(positions)].tolist()


def test_an_assertion_on_constants_is_checked():
    keys = np.zeros(4, np.int8)
    assert run(gather(KEY + CHECKED, 4, "%fixed"), TABLE, keys)[0].tolist() == [10, 11, 14, 10]
    with pytest.raises(iree_spv.Error, match="'too large' fails"):
        graph_of(gather(KEY + CHECKED, 5, "%fixed"))


def test_an_assertion_on_data_needs_a_proof():
    keys, wide = np.int8([-100, 3, 100]), KEY.replace("%at", "%a")
    above = f"{wide}\n%b = arith.maxsi %a, %c0 : index\n%at = arith.minsi %b, "
    assert run(gather(above + "%c6 : index" + CHECKED, 3), TABLE, keys)[0].tolist() == [10, 13, 16]
    for lines in (KEY, above + "%c7 : index", f"{wide}\n%at = arith.remsi %a, %c7 : index"):
        with pytest.raises(iree_spv.Error, match="depends on the data"):
            graph_of(gather(lines + CHECKED, 3))
