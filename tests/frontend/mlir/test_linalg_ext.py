"""The ops of iree_linalg_ext give what IREE's CPU backend gives."""

import functools

import numpy as np
import pytest

import iree_spv
from iree_spv.errors import SourceError
from tests.support import iree_oracle
from tests.support.mlir import arrays_for, graph_of, run


def function(name, op, ins, outs, region="", after=""):
    """One op whose operands are all arguments."""
    types = [f"tensor<{text}>" for text in (*ins, *outs)]
    values = [f"%x{k}" for k in range(len(types))]
    count, results = len(ins), ", ".join(types[len(ins) :])
    groups = [
        f"{word}({', '.join(values[part])} : {', '.join(types[part])})"
        for word, part in (("ins", slice(count)), ("outs", slice(count, None)))
    ]
    return f"""func.func @{name}({", ".join(map(": ".join, zip(values, types, strict=True)))})
        -> ({results}) {{
      %base = arith.constant 100 : index
      %r:{len(outs)} = iree_linalg_ext.{op} {" ".join(groups)} {after} {region} -> {results}
      return {", ".join(f"%r#{k}" for k in range(len(outs)))} : {results}
    }}\n"""


def region(op, dtype="f32", result=None):
    return f"""{{ ^bb0(%a: {dtype}, %b: {dtype}):
      %c = arith.{op} %a, %b : {dtype}
      iree_linalg_ext.yield %c : {result or dtype} }}"""


def affine(op, maps, flags):
    listed = ", ".join(f"affine_map<(i, j) -> ({axes})>" for axes in ("i, j", *maps, "i, j"))
    return f"{op}_affine <indexing_maps = [{listed}], {flags}>"


GREATER, AT_MOST = region("cmpf ogt,", result="i1"), region("cmpi sle,", "i32", "i1")
REPLACE = "{ ^bb0(%a: f32, %b: f32): iree_linalg_ext.yield %a : f32 }"
BYTES = "quant_min = 0, quant_max = 255"
ROWS = "scatter dimension_map = [0] unique_indices(false)"
FUNCTIONS = {
    "argmax": ("arg_compare dimension(0)", ["9x5xf32"], ["5xf32", "5xi32"], GREATER),
    "last_argmin": ("arg_compare dimension(1)", ["3x40xi32"], ["3xi32", "3xi64"], AT_MOST),
    "given_indices": (
        "arg_compare dimension(1)",
        ["4x7xf32", "4x7xi32"],
        ["4xf32", "4xi32"],
        GREATER,
    ),
    "index_base": (
        "arg_compare dimension(0)",
        ["11xf32"],
        ["f32", "i32"],
        GREATER,
        "index_base(%base : index)",
    ),
    "long_sum": (
        "scan dimension(1) inclusive(true)",
        ["2x70x3xi32"],
        ["2x70x3xi32", "2x3xi32"],
        region("addi", "i32"),
    ),
    "exclusive_difference": (
        "scan dimension(0) inclusive(false)",
        ["6x3xf32"],
        ["6x3xf32", "3xf32"],
        region("subf"),
    ),
    "repeated_rows": (ROWS, ["9x4xf32", "9xi32"], ["3x4xf32"], region("subf")),
    "masked_rows": (ROWS, ["2x3x4xf32", "2x3x1xi32", "2x3xi1"], ["3x4xf32"], region("addf")),
    "swapped_points": (
        "scatter dimension_map = [1, 0] unique_indices(false)",
        ["7xf32", "7x2xi64"],
        ["3x5xf32"],
        REPLACE,
    ),
    "quantize_rows": (
        affine("quantize", ["i", "i"], f"{BYTES}, storage_unsigned, zp_unsigned"),
        ["4x9xf32", "4xf32", "4xi8"],
        ["4x9xi8"],
    ),
    "quantize_narrow": (
        affine("quantize", ["j"], "quant_min = -8, quant_max = 7"),
        ["4x9xf32", "9xf32"],
        ["4x9xi8"],
    ),
    "dequantize_columns": (
        affine("dequantize", ["j", "j"], "input_unsigned, zp_unsigned"),
        ["4x9xi8", "9xf32", "9xi8"],
        ["4x9xf32"],
    ),
    "dequantize_bias": (
        affine("dequantize", ["i"], "quant_min = -99, quant_max = 99"),
        ["4x9xi32", "4xf32"],
        ["4x9xf32"],
    ),
}
TEXT = "".join(function(name, *parts) for name, parts in FUNCTIONS.items())


@functools.cache
def example(name):
    """Inputs, with ties and repeated positions, and IREE's results."""
    arrays = arrays_for(graph_of(TEXT, name))
    if "scatter" in FUNCTIONS[name][0]:
        arrays[1] %= 3
    if "quantize" in name:
        arrays[1] = np.float32(2.0) ** (arrays[1] % 5 - 3)
    if name == "masked_rows":
        arrays[2] = arrays[1][..., 0] != 1
    return arrays, oracle()(name, *[array.copy() for array in arrays])


@functools.cache
def oracle():
    return iree_oracle.compile_for_cpu(TEXT)


@pytest.mark.parametrize("name", FUNCTIONS)
def test_values(name, device):
    arrays, expected = example(name)
    with iree_spv.compile(TEXT, name, device) as program:
        results = program(*arrays)
    np.testing.assert_equal(list(results) if len(expected) > 1 else [results], expected)


def test_generic_syntax_and_memrefs():
    generic = iree_oracle.transform(TEXT, generic=True)
    for name in FUNCTIONS:
        arrays, expected = example(name)
        np.testing.assert_equal(list(run(generic, *arrays, function=name)), expected)
        head, _, rest = (
            function(name, *FUNCTIONS[name]).replace("tensor<", "memref<").partition("\n")
        )
        op = rest[rest.index("iree_linalg_ext") : rest.rindex("->")]
        in_place = f"{head} {{ %base = arith.constant 100 : index\n {op}\n return }}"
        for text in (in_place, iree_oracle.transform(in_place, generic=True)):
            np.testing.assert_equal(list(run(text, *arrays)), expected)


def test_an_update_out_of_range_is_dropped():
    text = function("f", ROWS, ["3x1xf32", "3xi64"], ["2x1xf32"], REPLACE)
    arrays = np.float32([[1], [2], [3]]), np.int64([-1, 0, 2**32]), np.zeros((2, 1), np.float32)
    assert run(text, *arrays)[0].tolist() == [[2], [0]]


def test_quantizing_to_32_bits_saturates():
    op = affine("quantize", [""], f"quant_min = {-(2**31)}, quant_max = {2**31 - 1}")
    text = function("f", op, ["1x2xf32", "f32"], ["1x2xi32"])
    (result,) = run(text, np.float32([[1e20, -1e20]]), np.float32(1), np.int32([[0, 0]]))
    assert result.tolist() == [[2**31 - 128, -(2**31)]]


@pytest.mark.parametrize(
    ("parts", "message"),
    [
        ((ROWS, ["2x3xf32", "2xi32"], ["5x4xf32"], REPLACE), r"must have the shape \[2, 4\]"),
        ((ROWS, ["2x4xf32", "3xi32"], ["5x4xf32"], REPLACE), r"integers of shape \[2, 1\]"),
        (("arg_compare dimension(0)", ["4xf32"], ["f32", "i32"], REPLACE), r"yield \(i1\)"),
        (("scan dimension(0) inclusive(true)", ["4xf32"], ["3xf32", "f32"], REPLACE), "outputs"),
        (("sort dimension(0)", ["4xf32"], ["4xf32"]), "sort' is not supported; .* from ONNX"),
    ],
)
def test_refusals(parts, message):
    with pytest.raises(SourceError, match=rf"^<text>:\d+:\d+: .*{message}"):
        graph_of(function("f", *parts))
