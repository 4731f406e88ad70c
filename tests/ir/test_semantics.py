import itertools
import math
from fractions import Fraction

import numpy as np
import pytest

from iree_spv.dtypes import DType
from iree_spv.ir import semantics

NAN, INF = math.nan, math.inf

# Each takes the operands read as signed, then as unsigned; None where MLIR leaves it undefined.
INTEGERS = {
    "addi": lambda a, b, p, q: a + b,
    "subi": lambda a, b, p, q: a - b,
    "muli": lambda a, b, p, q: a * b,
    "divsi": lambda a, b, p, q: int(Fraction(a, b)) if b else None,
    "floordivsi": lambda a, b, p, q: a // b if b else None,
    "ceildivsi": lambda a, b, p, q: math.ceil(Fraction(a, b)) if b else None,
    "remsi": lambda a, b, p, q: a - b * int(Fraction(a, b)) if b else None,
    "divui": lambda a, b, p, q: p // q if q else None,
    "ceildivui": lambda a, b, p, q: -(-p // q) if q else None,
    "remui": lambda a, b, p, q: p % q if q else None,
    "maxsi": lambda a, b, p, q: max(a, b),
    "minsi": lambda a, b, p, q: min(a, b),
    "maxui": lambda a, b, p, q: max(p, q),
    "minui": lambda a, b, p, q: min(p, q),
    "andi": lambda a, b, p, q: a & b,
    "ori": lambda a, b, p, q: a | b,
    "xori": lambda a, b, p, q: a ^ b,
    "shli": lambda a, b, p, q: a << q if 0 <= b < 8 else None,
    "shrsi": lambda a, b, p, q: a >> q if 0 <= b < 8 else None,
    "shrui": lambda a, b, p, q: p >> q if 0 <= b < 8 else None,
    "ipowi": lambda a, b, p, q: int(Fraction(a) ** b) if abs(b) < 9 and (a or b >= 0) else None,
    "absi": lambda a, b, p, q: abs(a),
    "ctpop": lambda a, b, p, q: p.bit_count(),
}


@pytest.mark.parametrize("op", semantics.SIGNED_OPS | semantics.UNSIGNED_OPS)
def test_integer_ops_match_pythons_unbounded_integers(op):
    for dtype in (DType.i1, DType.i8, DType.i32, DType.i64):
        span = 1 << dtype.bits
        numbers = [n for n in (-span // 2, -7, -1, 0, 1, 3, span // 2 - 1) if -span <= 2 * n < span]
        for a, b in itertools.product(numbers, repeat=2):
            operands = [np.array(n).astype(dtype.numpy) for n in (a, b)]
            actual = semantics.evaluate(op, dtype, operands[: semantics.ARITHMETIC[op][0]])
            assert actual.dtype == dtype.numpy
            if (expected := INTEGERS[op](a, b, a % span, b % span)) is not None:
                assert int(actual) % span == expected % span, (dtype, a, b)


@pytest.mark.parametrize(
    ("op", "operands", "expected"),
    [
        ("maximumf", (NAN, 1), NAN),
        ("minimumf", (1, NAN), NAN),
        ("maxnumf", (NAN, 1), 1),
        ("minnumf", (1, NAN), 1),
        ("maximumf", (0.0, -0.0), 0.0),
        ("minimumf", (-0.0, 0.0), -0.0),
        ("remf", (-7, 3), -1),
        ("powf", (-2, 3), -8),
        ("powf", (0, 0), 1),
        ("round", (-2.5,), -3),
        ("round", (0.49999997,), 0),
        ("round", (-INF,), -INF),
        ("roundeven", (2.5,), 2),
        ("tanh", (1e30,), 1),
        ("log", (0,), -INF),
        ("erf", (-INF,), -1),
        ("fma", (4097, 4097, -(2**24)), 8193),
    ],
)
def test_float_corners(op, operands, expected):
    actual = semantics.evaluate(op, DType.f32, [np.float32(x) for x in operands])
    assert repr(float(actual)) == repr(float(expected))


def test_comparisons_with_nan_and_with_the_sign_bit():
    for predicate in semantics.FLOAT_PREDICATES:
        holds = semantics.evaluate("cmpf", DType.i1, [np.float32(NAN), np.float32(1)], predicate)
        assert holds == predicate.startswith("u")
    operands = [np.int8(-1), np.int8(1)]
    true = [
        p for p in semantics.INTEGER_PREDICATES if semantics.evaluate("cmpi", DType.i1, operands, p)
    ]
    assert true == ["ne", "slt", "sle", "ugt", "uge"]


@pytest.mark.parametrize(
    ("op", "value", "dtype", "expected"),
    [
        ("extsi", np.True_, DType.i32, -1),
        ("extui", np.int8(-1), DType.i32, 255),
        ("trunci", np.int32(2), DType.i1, False),
        ("trunci", np.int32(384), DType.i8, -128),
        ("uitofp", np.int32(-1), DType.f32, 2**32),
        ("fptosi", np.float32(-2.9), DType.i32, -2),
        ("fptoui", np.float32(200.5), DType.i8, -56),
        ("truncf", np.float32(1e5), DType.f16, INF),
        ("bitcast", np.float32(1), DType.i32, 0x3F800000),
    ],
)
def test_casts(op, value, dtype, expected):
    assert semantics.evaluate(op, dtype, [value]).item() == expected
