"""Drivers fold what they find to be constant. The result must be what they would have computed."""

import numpy as np
import pytest

from iree_spv import reference
from iree_spv.compiler import compile_graph
from iree_spv.dtypes import DType
from iree_spv.ir import build, expr, semantics
from iree_spv.ir.graph import Access, Empty, Input, StructuredOp
from iree_spv.runtime import Executable
from tests.support.graphs import graph_of

f32, i32 = DType.f32, DType.i32
SPECIAL = [np.nan, np.inf, -np.inf, 2.0, -2.0, 0.0]


def assert_right(device, graph, *arrays):
    with Executable(device, compile_graph(graph, device.target)) as executable:
        results = executable.run(arrays)
    pairs = zip(results, reference.evaluate(graph, arrays), strict=True)
    faults = {k: reference.compare(*pair, 0.0) for k, pair in enumerate(pairs)}
    assert {k: fault for k, fault in faults.items() if fault} == {}


def side_by_side(source, values):
    """One result, with a row for each expression of `arg(0)`."""
    shape = (len(values), *source.shape)
    here = build.point(shape)
    body = values[-1]
    for row in reversed(range(len(values) - 1)):
        body = expr.select(expr.within(here[0] - row, 1), values[row], body)
    inputs, outputs = (Access(source, here[1:]),), (Access(Empty(shape, body.dtype), here),)
    return StructuredOp("rows", build.parallel_loops(shape), inputs, outputs, (body,)).result


@pytest.mark.parametrize("dtype", [i32, DType.i64], ids=str)
def test_signed_operations_on_a_value_that_the_driver_knows(device, dtype):
    """`x | -1` is a constant to the driver, though not to this compiler."""
    known = expr.apply("ori", expr.arg(0, dtype), expr.const(-1, dtype))
    negative, three = expr.apply("muli", known, expr.const(7, dtype)), expr.const(3, dtype)
    operations = semantics.SIGNED_OPS | semantics.UNSIGNED_OPS
    values = [expr.apply(op, *[negative, three][:count]) for op, (count, _) in operations.items()]
    tests = [expr.compare(p, negative, three) for p in semantics.INTEGER_PREDICATES]
    signed, unsigned = (expr.cast(op, negative, f32) for op in ("sitofp", "uitofp"))
    tests += [expr.compare("olt", x, expr.const(0, f32)) for x in (signed, unsigned)]
    values += [expr.convert(value, dtype) for value in (*tests, signed)]
    graph = graph_of(side_by_side(Input((1,), dtype), values))
    assert_right(device, graph, np.array([5], dtype.numpy))


@pytest.mark.parametrize("dtype", [f32, DType.f16], ids=str)
def test_a_literal_zero_does_not_swallow_nan_or_infinity(device, dtype):
    x, zero = expr.arg(0, dtype), expr.const(0, dtype)
    values = [expr.apply(op, *pair) for op in ("mulf", "divf") for pair in ((x, zero), (zero, x))]
    values += [expr.apply("subf", x, x), expr.apply("divf", x, x)]
    values += [expr.apply("fma", x, zero, expr.const(1, dtype))]
    source = Input((len(SPECIAL),), dtype)
    graph = graph_of(*(build.elementwise(lambda _, v=v: v, source) for v in values))
    assert_right(device, graph, np.array(SPECIAL, dtype.numpy))
