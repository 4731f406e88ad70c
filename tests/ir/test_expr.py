import itertools
import math
import threading
import weakref
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest

from iree_spv.dtypes import DType
from iree_spv.index import as_index, variable
from iree_spv.ir import expr, semantics

f32, i32 = DType.f32, DType.i32
X, Y = expr.arg(0, f32), expr.arg(1, f32)


def corners(dtype):
    floats = [0.0, -0.0, 1, -1, 2.7, 1e30, math.inf, math.nan]
    return [expr.const(v, dtype) for v in (floats if dtype.is_float else [0, 1, -1, 300, 2**31])]


def test_equal_expressions_are_one_object_and_zeros_keep_their_sign():
    assert expr.apply("addf", X, Y) is expr.apply("addf", X, Y)
    assert expr.const(255, DType.i8) is expr.const(-1, DType.i8)
    assert expr.const(0.0, f32) is not expr.const(-0.0, f32)


@pytest.mark.parametrize("dtype", [f32, i32, DType.i1])
def test_folding_one_known_operand_is_exact(dtype):
    table = semantics.FLOAT_OPS if dtype.is_float else semantics.SIGNED_OPS | semantics.UNSIGNED_OPS
    x = expr.arg(0, dtype)
    for op in (op for op, (count, _) in table.items() if count == 2):
        for a, b in itertools.product(corners(dtype), repeat=2):
            expected = repr(semantics.evaluate(op, dtype, [a.array, b.array]).item())
            for partial, value in ((expr.apply(op, x, b), a), (expr.apply(op, a, x), b)):
                (folded,) = expr.substitute([partial], values={x: value})
                assert repr(folded.value) == expected, (op, a, b)


def test_folding_two_conversions_is_exact():
    for source, middle, target in itertools.product(DType, repeat=3):
        x = expr.arg(0, source)
        twice = expr.convert(expr.convert(x, middle), target)
        for value in corners(source)[:5]:
            (folded,) = expr.substitute([twice], values={x: value})
            assert folded is expr.convert(expr.convert(value, middle), target), twice


@pytest.mark.parametrize(
    "make",
    [
        lambda: expr.apply("addi", X, Y),
        lambda: expr.apply("addf", X),
        lambda: expr.apply("addf", X, expr.arg(1, DType.f16)),
        lambda: expr.compare("slt", X, Y),
        lambda: expr.select(X, X, Y),
        lambda: expr.cast("extsi", X, i32),
    ],
)
def test_mistyped_operands_are_refused(make):
    with pytest.raises(TypeError):
        make()


def test_substitution_is_simultaneous_and_decides_guards():
    body = expr.select(expr.within(variable("i", 9) - 1, 7), expr.apply("subf", X, Y), Y)
    assert expr.index_variables([body]) == {"i"}
    assert expr.substitute([body], {"i": as_index(8)}) == (Y,)
    assert expr.substitute([body], {"i": as_index(1)}, {X: Y, Y: X}) == (expr.apply("subf", Y, X),)


def test_a_long_chain_needs_no_recursion():
    chain = X
    for _ in range(5000):
        chain = expr.apply("addf", chain, Y)
    ones = expr.transform([chain], lambda e: expr.const(1, f32) if e.op == "arg" else None)
    assert ones[0].array == np.float32(5001)


def test_threads_that_make_one_expression_at_once_get_one_object(monkeypatch):
    both_have_missed = threading.Barrier(2)

    class Waiting(expr.Expr):
        def __init__(self):
            both_have_missed.wait(10)

    monkeypatch.setattr(expr, "Expr", Waiting)
    with ThreadPoolExecutor(2) as pool:
        first, second = pool.map(lambda _: expr.arg(987, f32), range(2))
    assert first is second


def test_a_release_frees_unused_nodes_and_keeps_the_others_unique():
    x = expr.arg(0, DType.f32)
    used = expr.apply("exp", expr.apply("mulf", x, expr.arg(71, DType.f32)))
    unused = weakref.ref(expr.apply("sin", used))
    expr.release()
    assert unused() is None
    assert expr.apply("exp", expr.apply("mulf", x, expr.arg(71, DType.f32))) is used
    expr.release()
    used = weakref.ref(used)
    assert used() is None
