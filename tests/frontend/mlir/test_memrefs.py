"""Programs on memrefs: the buffers that they write are their results."""

import numpy as np
import pytest

from iree_spv.errors import SourceError
from tests.support import cases, iree_oracle
from tests.support.mlir import graph_of, run

BUFFERIZE = "one-shot-bufferize{bufferize-function-boundaries},canonicalize"
SQUARE = np.arange(16, dtype=np.float32).reshape(4, 4)
HALF = "memref<2x4xf32, strided<[4, 1], offset: ?>>"


def program(lines):
    return f"""!m = memref<4x4xf32>
    memref.global "private" constant @ones : !m = dense<1.0>
    func.func private @double(%m: !m) {{
      linalg.map {{ arith.addf }} ins(%m, %m : !m, !m) outs(%m : !m)
      return
    }}
    func.func @main(%a: !m, %b: !m, %flag: i1) {{
      %zero = arith.constant 0 : index
      %two = arith.constant 2 : index
      %top = memref.subview %a[%zero, 0] [2, 4] [1, 1] : !m to {HALF}
      %bottom = memref.subview %a[%two, 0] [2, 4] [1, 1] : !m to {HALF}
      {lines}
      return
    }}"""


@pytest.mark.parametrize(
    "name",
    ["exported_cnn", "conv_stride2_pad_only_after", "f16_conv_f32_accumulate_bias"],
)
@pytest.mark.parametrize("generic", [False, True])
def test_what_mlir_bufferizes_keeps_its_values(name, generic):
    path, inputs, expected = cases.load(name)
    text = iree_oracle.transform(path.read_text(), BUFFERIZE, generic=generic)
    assert "memref.alloc" in text and "tensor.empty" not in text
    cases.assert_close(run(text, *inputs)[0], expected[0])


@pytest.mark.parametrize(
    ("lines", "expected"),
    [
        ("func.call @double(%b) : (!m) -> ()", [-2 * SQUARE]),
        (
            "memref.copy %a, %b : !m to !m\n func.call @double(%a) : (!m) -> ()",
            [2 * SQUARE, SQUARE],
        ),
        (f"linalg.copy ins(%top : {HALF}) outs(%bottom : {HALF})", [[*SQUARE[:2], *SQUARE[:2]]]),
        (
            f"""%t = bufferization.to_tensor %a restrict : !m to tensor<4x4xf32>
            %flat = memref.collapse_shape %b [[0, 1]] : !m into memref<16xf32>
            %x = memref.load %bottom[%zero, %two] : {HALF}
            bufferization.materialize_in_destination %t in writable %b : (tensor<4x4xf32>, !m) -> ()
            memref.store %x, %flat[%zero] : memref<16xf32>""",
            [np.where(SQUARE, SQUARE, 10)],
        ),
        (
            """%ones = memref.get_global @ones : !m
            %t = memref.alloca() : !m
            linalg.transpose ins(%a : !m) outs(%t : !m) permutation = [1, 0]
            linalg.matmul ins(%t, %ones : !m, !m) outs(%b : !m)""",
            [SQUARE.T @ np.ones((4, 4)) - SQUARE],
        ),
    ],
)
def test_writes_show_through_views_and_calls(lines, expected):
    for text in (program(lines), iree_oracle.transform(program(lines), generic=True)):
        np.testing.assert_equal(list(run(text, SQUARE, -SQUARE, True)), expected)


@pytest.mark.parametrize(
    ("lines", "message"),
    [
        ("", "writes to none of its memrefs"),
        ("linalg.transpose ins(%a : !m) outs(%a : !m) permutation = [1, 0]", "order of its loops"),
        ("linalg.matmul ins(%a, %b : !m, !m) outs(%a : !m)", "order of its loops"),
        (
            f"""%one = arith.constant 1 : index
            %middle = memref.subview %a[%one, 0] [2, 4] [1, 1] : !m to {HALF}
            linalg.copy ins(%top : {HALF}) outs(%middle : {HALF})""",
            "order of its loops",
        ),
        (
            """linalg.map outs(%a : !m) () {
              %x = memref.load %a[%zero, %two] : !m
              linalg.yield %x : f32
            }""",
            "order of its loops",
        ),
        (
            """%x = memref.load %a[%zero, %two] : !m
            %less = arith.cmpf olt, %x, %x : f32
            scf.if %less { func.call @double(%a) : (!m) -> () }""",
            "the data decides whether this write happens",
        ),
        ("%g = memref.get_global @ones : !m\n memref.copy %a, %g : !m to !m", "keeps no state"),
        ("%c = arith.select %flag, %a, %b : !m", "declared as memref<4x4xf32>"),
    ],
)
def test_what_tensors_cannot_express_is_refused(lines, message):
    with pytest.raises(SourceError, match=rf"^<text>:\d+:\d+: .*{message}"):
        graph_of(program(lines))
