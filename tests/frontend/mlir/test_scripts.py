"""A transform script is followed if it annotates ops for Winograd, and else gets a warning."""

from pathlib import Path

import pytest

import iree_spv
from iree_spv import CompileWarning
from tests.support import cases, iree_oracle
from tests.support.mlir import graph_of

pytestmark = pytest.mark.filterwarnings("error::iree_spv.CompileWarning")

FILES = Path(__file__).parent / "files"
CONV = "linalg.conv_2d_nhwc_hwcf"
MARK = 'transform.annotate %found "__winograd_conv" : !op'
EVERY = f'%all = transform.structured.match ops{{["{CONV}"]}} in %root : (!op) -> !op'
EACH = "%same = transform.foreach_match in %root @matcher -> @mark : (!op) -> !op"


def with_script(lines, matcher=""):
    return f"""!op = !transform.any_op
    !x = tensor<1x8x8x2xf32> !y = tensor<1x6x6x2xf32> !z = tensor<1x4x4x2xf32>
    !w = tensor<3x3x2x2xf32>
    module attributes {{transform.with_named_sequence}} {{
      func.func @main(%x: !x, %w: !w, %y: !y, %z: !z) -> !z {{
        %a = {CONV} ins(%x, %w : !x, !w) outs(%y : !y) -> !y
        %b = {CONV} {{stage = 2}} ins(%a, %w : !y, !w) outs(%z : !z) -> !z
        return %b : !z
      }}
      transform.named_sequence @matcher(%op: !op {{transform.readonly}}) -> !op {{
        {matcher}
        transform.yield %op : !op
      }}
      transform.named_sequence @mark(%found: !op {{transform.readonly}}) {{
        {MARK}
        transform.yield
      }}
      transform.named_sequence @__transform_main(%root: !op {{transform.consumed}}) {{
        {lines}
        transform.yield
      }}
    }}"""


def matching(conditions):
    return f"%found = transform.structured.match {conditions} in %root : (!op) -> !op\n {MARK}"


def marks(text):
    return [op.attributes.get("__winograd_conv") for op in graph_of(text).ops]


@pytest.mark.parametrize(
    ("lines", "matcher", "expected"),
    [
        (matching(f'ops{{["{CONV}", "linalg.matmul"]}}'), "", [True, True]),
        (matching("attributes {stage = 2}"), "", [None, True]),
        (matching("interface{LinalgOp} attributes {stage = 2}"), "", [None, True]),
        (matching(f'ops{{["{CONV}"]}} filter_result_type = !y'), "", [True, None]),
        (matching(f'ops{{["{CONV}"]}} filter_operand_types = [!y, !w, !z]'), "", [None, True]),
        (
            f"""{EVERY}
            %first, %second = transform.split_handle %all : (!op) -> (!op, !op)
            %tile = transform.param.constant 2 : i64 -> !transform.param<i64>
            transform.annotate %first "__winograd_conv" = %tile : !op, !transform.param<i64>
            transform.include @mark failures(propagate) (%second) : (!op) -> ()""",
            "",
            [2, True],
        ),
        (
            f"{EVERY}\n transform.foreach %all : !op {{ ^bb0(%found: !op): {MARK} }}",
            "",
            [True, True],
        ),
        (
            EACH,
            f"""transform.match.operation_name %op ["{CONV}"] : !op
            %image = transform.get_operand %op[0] : (!op) -> !transform.any_value
            transform.iree.match.cast_compatible_type %image = tensor<?x6x6x?xf32>
              : !transform.any_value""",
            [None, True],
        ),
        (
            f"%found = transform.collect_matching @matcher in %root : (!op) -> !op\n {MARK}",
            f"""%ins, %outs = transform.iree.match.cast_compatible_dag_from_root %op {{
            ^bb0(%x: !x, %w: !w, %y: !y):
              %a = {CONV} ins(%x, %w : !x, !w) outs(%y : !y) -> !y
            }} : (!op) -> (!transform.any_value, !transform.any_value)""",
            [True, None],
        ),
    ],
)
def test_a_script_marks_the_ops_that_mlir_marks(lines, matcher, expected):
    text = with_script(lines, matcher)
    assert marks(text) == marks(iree_oracle.transform(text, generic=True)) == expected
    interpreted = iree_oracle.transform(text, "transform-interpreter")
    assert marks(interpreted[: interpreted.index("transform.named_sequence @")] + "}") == expected


def test_the_marked_convolution_takes_winograd():
    path, _, _ = cases.load("transform_annotates_winograd")
    for mode, expected in (("annotated", True), ("off", False)):
        program = iree_spv.compile(path, target="swiftshader", winograd=mode)
        assert any("winograd" in x.name for x in program.dispatches) == expected


@pytest.mark.parametrize(
    ("lines", "reason"),
    [
        ("", "annotates no op"),
        (matching('ops{["linalg.matmul"]}'), "annotates no op"),
        (matching('ops{["func.func"]}'), "annotates no op"),
        (matching("interface{LoopLikeInterface}"), "this use of transform.structured.match"),
        (matching("").replace("__winograd_conv", "other"), "this use of transform.annotate"),
        (
            matching("") + "\n %g = transform.structured.generalize %found : (!op) -> !op",
            "'transform.structured.generalize' is not supported",
        ),
        (f"{EVERY}\n %one = transform.split_handle %all : (!op) -> !op", "does not fit"),
        (
            "transform.include @__transform_main failures(propagate) (%root) : (!op) -> ()",
            "not end",
        ),
    ],
)
def test_any_other_script_is_not_run_at_all(lines, reason):
    with pytest.warns(CompileWarning, match=rf"^<text>:18:7: .* was not run: .*{reason}"):
        assert marks(with_script(lines)) == [None, None]


def test_the_older_sequence_is_followed_if_it_annotates():
    text = (FILES / "transform_sequence.mlir").read_text()
    text = "!op = !transform.any_op\n" + text.replace("transform.yield", matching("") + "\n")
    assert marks(text) == [True]


def test_the_older_sequence_gets_a_warning(device):
    path, inputs, (expected,) = cases.load("transform_sequence", FILES)
    with pytest.warns(CompileWarning, match="the transform script was not run"):
        program = iree_spv.compile(path, device=device)
    with program:
        cases.assert_close(program(*inputs), expected)
