"""Printed graphs are valid MLIR, mean the same when read back, and then print the same."""

import itertools
import re
from dataclasses import replace
from pathlib import Path

import numpy as np
import pytest

from iree_spv import index, rewrites
from iree_spv.dtypes import DType
from iree_spv.frontend.mlir import print_mlir
from iree_spv.ir import build, expr, named, semantics
from iree_spv.ir.graph import Access, Empty, Graph, Input, Loop, Port, StructuredOp
from iree_spv.reference import evaluate
from tests.support import cases, graphs, iree_oracle
from tests.support.mlir import arrays_for, graph_of

OPS = (Path(__file__).parent / "ops.mlir").read_text()
X = Input((4, 6), DType.f32)


def round_trip(graph):
    """The printed text, once it has passed every check."""
    text = print_mlir(graph)
    again, arrays = graph_of(text), arrays_for(graph)
    assert print_mlir(again) == text
    expected = evaluate(graph, arrays)
    for other in (again, graph_of(iree_oracle.transform(text))):
        for pair in zip(evaluate(other, arrays), expected, strict=True):
            np.testing.assert_array_equal(*[x.astype(np.float64) for x in pair])
    return text


def printed_ops(*results):
    text = round_trip(graphs.graph_of(*results))
    return re.findall(r"^  %\S+ = ((?!arith|tensor.empty)[\w.]+)", text, re.MULTILINE)


@pytest.mark.parametrize("name", re.findall(r"func.func @(\w+)", OPS))
def test_every_family_of_ops(name):
    round_trip(graph_of(OPS, name))


@pytest.mark.parametrize("name", ["exported_cnn", "i8_conv_zero_points_64bit_rescale"])
def test_named_ops_keep_their_names(name):
    graph = graph_of(cases.load(name)[0])
    assert graphs.names(graph_of(round_trip(graph))) == graphs.names(graph)


@pytest.mark.parametrize("name", named.ROWS)
def test_every_row(name):
    text = round_trip(graphs.graph_of(graphs.named_op(name).result))
    assert "linalg.generic" not in text


@pytest.mark.parametrize("seed", range(60))
def test_random_ops(seed):
    round_trip(graphs.graph_of(*graphs.random_op(np.random.default_rng(seed)).results))


def test_winograd_gives_irees_values_for_the_convolution():
    path, inputs, results = cases.load("conv3x3_partial_winograd_tiles")
    graph = rewrites.apply_winograd(rewrites.select_winograd(graph_of(path), "all"))
    text = round_trip(graph)
    assert "linalg.conv_2d" not in text
    cases.assert_close(iree_oracle.compile_for_cpu(text)(graph.name, *inputs)[0], results[0])


def test_data_movement_prints_as_itself_where_mlir_can_say_it():
    value = build.splat(expr.const(np.nan, DType.f32))
    assert printed_ops(
        build.pad(X, (1, 0), (0, 2), value),
        build.reshape(X, (24,)),
        build.reshape(X, (1, 2, 2, 6, 1)),
        build.reshape(X, (3, 8)),
        build.reshape(build.extract_slice(X, (1, 1), (1, 1), (1, 1)), ()),
        build.insert_slice(build.fill(value, (2, 2)), X, (0, 1), (2, 3)),
        build.concat([X, X], 1),
        build.transpose(X, (1, 0)),
    ) == [
        *("tensor.pad", "tensor.collapse_shape", "tensor.expand_shape", "tensor.reshape"),
        *("tensor.extract_slice", "tensor.collapse_shape", "linalg.fill", "tensor.insert_slice"),
        *("tensor.concat", "linalg.transpose"),
    ]
    cropped = build.pad(X, (-1, 2), (0, -1), value)
    backwards = build.extract_slice(X, (3, 0), (4, 3), (-1, 1))
    assert printed_ops(cropped, backwards) == ["linalg.generic"] * 2


def test_a_name_that_no_longer_fits_is_not_printed():
    for op in (graphs.named_op("linalg.conv_1d_nwc_wcf"), build.transpose(X, (1, 0)).op):
        changed = replace(op, body=(expr.apply("negf", *op.body),))
        assert printed_ops(changed.result) == ["linalg.generic"]


def test_indices_that_no_map_expresses_and_loops_that_no_operand_sizes():
    i, k = (loop.index for loop in (Loop("mod", 5), Loop("k", 3, True)))
    access = Access(X, (index.minimum(i, 3), index.pick(k, (5, 0, 2))))
    where = expr.convert(expr.position(i * 7 - k), DType.f32)
    term = expr.apply("mulf", expr.arg(0, DType.f32), where)
    body = (expr.apply("addf", expr.arg(1, DType.f32), term),)
    output = Access(Empty((7,), DType.f32), (i,))
    op = StructuredOp("mine", (Loop("mod", 5), Loop("k", 3, True)), (access,), (output,), body)
    assert printed_ops(op.result) == ["linalg.generic"]


def test_every_scalar_operation_and_cast():
    inputs = {dtype: Input((5,), dtype) for dtype in DType}
    results = [
        build.elementwise(lambda x, op=op, count=count: expr.apply(op, *[x] * count), inputs[dtype])
        for op, (count, _) in semantics.ARITHMETIC.items()
        for dtype in ([DType.f32] if op in semantics.FLOAT_OPS else [DType.i8, DType.index])
    ]
    results += [
        build.elementwise(lambda x, to=to, u=unsigned: expr.convert(x, to, unsigned=u), source)
        for source, to, unsigned in itertools.product(inputs.values(), DType, (False, True))
    ]
    round_trip(graphs.graph_of(*results))


@pytest.mark.parametrize("dtype", DType)
@pytest.mark.parametrize("size", [0, 1, 60, 300])
def test_constants_keep_their_bits(dtype, size):
    raw = np.random.default_rng(size).bytes(size * dtype.itemsize)
    bits = np.frombuffer(raw, dtype.unsigned_numpy) & (1 << dtype.bits) - 1
    constant = build.constant(bits.view(dtype.numpy)[::-1])
    text = print_mlir(Graph("f", (), (Port("result0", constant),)))
    for source in (text, iree_oracle.transform(text)):
        assert graph_of(source).results[0].tensor.data.tobytes() == constant.data.tobytes()


def test_any_text_may_be_a_name():
    odd, a, b = 'a"\\\n} é//', Input((2,), DType.i8), Input((2,), DType.i8)
    op = build.elementwise(lambda x, y: expr.apply("addi", x, y), a, b).op
    op = replace(op, label=odd, attributes={odd: True})
    ports = Port(odd, a, True), Port("in0", b), Port("in0", X), Port(odd, op.result, True)
    again = graph_of(round_trip(Graph(odd, ports[:3], ports[3:])))
    assert (again.name, again.ops[0].label, again.ops[0].attributes) == (odd, odd, {odd: True})
    named_ports = [(port.name, port.unsigned) for port in again.inputs + again.results]
    assert named_ports == [(port.name, port.unsigned) for port in ports]
