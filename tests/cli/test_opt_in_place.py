"""spv-opt keeps dynamic shapes and memrefs, and splits files."""

import numpy as np
import pytest

from iree_spv.ir import named
from tests.cli.test_opt import SOURCES, spv_opt
from tests.support import cases, iree_oracle
from tests.support.graphs import WINDOWED, named_op
from tests.support.mlir import run

pytestmark = pytest.mark.filterwarnings("always::iree_spv.CompileWarning")

INDEXED = """func.func @main(%x: memref<?x3x4xindex>, %y: memref<?xindex>) {
  linalg.generic {
      indexing_maps = [affine_map<(i, j, k) -> (i, j, k)>, affine_map<(i, j, k) -> (i)>],
      iterator_types = ["parallel", "reduction", "reduction"]}
      ins(%x : memref<?x3x4xindex>) outs(%y : memref<?xindex>) {
  ^bb0(%in: index, %out: index):
    %i = linalg.index 0 : index
    %k = linalg.index 2 : index
    %product = arith.muli %in, %k : index
    %term = arith.subi %product, %i : index
    %sum = arith.addi %out, %term : index
    linalg.yield %sum : index
  }
  return
}"""
MIXED = """!t = tensor<?x?xf32>
func.func @main(%x: !t, %y: !t, %row: tensor<?xf32>) -> (!t, tensor<?xf32>) {
  %two = arith.constant 2.0 : f32
  %filled = linalg.fill ins(%two : f32) outs(%y : !t) -> !t
  %turned = linalg.transpose ins(%x : !t) outs(%y : !t) permutation = [1, 0]
  %sum = linalg.map { arith.addf } ins(%filled, %turned : !t, !t) outs(%y : !t)
  %wide = linalg.broadcast ins(%row : tensor<?xf32>) outs(%y : !t) dimensions = [1]
  %total = linalg.reduce ins(%sum : !t) outs(%row : tensor<?xf32>) dimensions = [1]
    (%in: f32, %out: f32) {
      %scaled = arith.mulf %in, %two : f32
      %next = arith.addf %out, %scaled : f32
      linalg.yield %next : f32
    }
  return %wide, %total : !t, tensor<?xf32>
}"""


def transformed(text, flags, arrays):
    """What spv-opt prints, which MLIR verifies and which gives the values of `text`."""
    result = spv_opt(f"- {flags}", text)
    assert not result.stderr
    assert iree_oracle.parse(result.stdout).operation.verify()
    np.testing.assert_equal(run(result.stdout, *arrays), run(text, *arrays))
    return result.stdout


def integers(*shape, dtype=np.float32):
    return np.random.default_rng(0).integers(-4, 5, shape).astype(dtype)


def test_decomposition_and_classification_need_no_shape():
    path, inputs, _ = cases.load("dynamic_decompose")
    text = transformed(path.read_text(), "--decompose", inputs)
    assert "linalg.conv_1d_nwc_wcf" in text and "tensor<?x?x?xf32>" in text
    assert "linalg.conv_2d" not in text
    loops, parts = spv_opt(f"{path} --classify-loops").stdout.splitlines()
    assert loops.endswith("over (n=?, oh=1, ow=?, oc=?, kh=1, kw=?, ic=?)")
    assert "output_image=[oh, ow] output_channel=[oc] filter=[kh, kw]" in parts


@pytest.mark.parametrize("container", ["tensor", "memref"])
@pytest.mark.parametrize("name", [x for x in WINDOWED if "h" in named.ROWS[x].spatial])
def test_every_windowed_op_with_open_extents(name, container):
    op = named_op(name, units="h")
    types = [
        f"{container}<{''.join('1x' if n == 1 else '?x' for n in t.shape)}{t.dtype}>"
        if t.shape
        else str(t.dtype)
        for t in op.tensors
    ]
    values = [f"%x{k}" for k in range(len(types))]
    steps = ", ".join(
        f"{what} = dense<{list(op.attributes[what])}> : tensor<{len(op.attributes[what])}xi64>"
        for what in ("strides", "dilations")
        if named.ROWS[name].takes_strides
    )
    arrow, result = (f"-> {types[-1]}", "%r") if container == "tensor" else ("", "")
    arguments = ", ".join(map(": ".join, zip(values, types, strict=True)))
    text = f"""func.func @main({arguments}) {arrow} {{
      {result and "%r ="} {name} {{{steps}}} ins({", ".join(values[:-1])} : {", ".join(types[:-1])})
        outs({values[-1]} : {types[-1]}) {arrow}
      return {result and f"%r : {types[-1]}"}
    }}"""
    arrays = [integers(*tensor.shape, dtype=tensor.dtype.numpy) for tensor in op.tensors]
    assert f"{name} " not in transformed(text, "--decompose", arrays)
    order = ",".join(map(str, reversed(range(len(op.loops)))))
    generic = transformed(text, f"--iterator-interchange={order}", arrays)
    assert "linalg.generic" in generic and types[0] in generic
    assert "slice" in (lower := transformed(generic, "--decompose", arrays)) or "subview" in lower


def test_linalg_index_follows_its_loop_on_memrefs():
    arrays = integers(2, 3, 4, dtype=np.int64), integers(2, dtype=np.int64)
    for text in (INDEXED, iree_oracle.transform(INDEXED, generic=True, locations=True)):
        changed = transformed(text, "--iterator-interchange=2,0,1", arrays)
        assert '["reduction", "parallel", "reduction"]' in changed
        assert changed.index("linalg.index 1") < changed.index("linalg.index 0")
        assert "memref<?x3x4xindex>" in changed and "tensor" not in changed


def test_every_kind_of_op_generalizes():
    for text in (MIXED, iree_oracle.transform(MIXED, generic=True)):
        changed = transformed(text, "--generalize", [integers(3, 2), integers(2, 3), integers(2)])
        assert changed.count("linalg.generic") == 5


def test_an_interchange_that_changes_values_is_printed_with_a_warning():
    text = INDEXED.replace("addi %out, %term", "subi %term, %out")
    result = spv_opt("- --iterator-interchange=0,2,1 --shape=2x3x4 --shape=2", text)
    assert "(i, k, j)" in result.stdout and "changes what linalg.generic" in result.stderr


def test_functions_without_an_entry_point_are_all_rewritten():
    text = SOURCES["conv"].replace("main", "a") + SOURCES["line"].replace("main", "b")
    assert spv_opt("- --generalize", text).stdout.count("linalg.generic") == 2


def test_split_input_file():
    parts = ["// Only a comment.\n", SOURCES["row"], INDEXED + "\n", SOURCES["line"]]
    result = spv_opt("- --split-input-file --generalize", "// -----\n".join(parts))
    alone = [spv_opt("- --generalize", part).stdout.strip() for part in parts[1:]]
    assert [part.strip() for part in result.stdout.split("// -----")] == ["", *alone]


def test_an_error_in_one_part_names_its_line_and_spares_the_others():
    text = "// -----\n".join([SOURCES["row"], "func.func @f() { oops }\n", SOURCES["line"]])
    result = spv_opt("- --split-input-file", text, status=1)
    assert "<text>:6:18: the op 'oops'" in result.stderr and result.stdout.count("func.func") == 2
