"""What each scalar operation means, in NumPy. Names and meanings are MLIR's arith and math.

Where MLIR leaves a result undefined (division by zero, a shift by the width or more, a float out
of an integer's range), some value is returned and nothing is raised.
"""

from __future__ import annotations

import math
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from iree_spv.dtypes import Array, DType

Function = Callable[..., Any]


def _truncating_divide(a: Array, b: Array) -> Any:
    return (a - np.fmod(a, b)) // b


def _integer_power(base: Array, exponent: Array) -> Any:
    reciprocal = np.where(np.abs(base) == 1, np.where(exponent % 2, base, 1), 0)
    return np.where(exponent < 0, reciprocal, np.power(base, np.maximum(exponent, 0)))


def _ordered(choose: Function, zeros: Function) -> Function:
    """An IEEE minimum or maximum, in which -0.0 is less than 0.0."""
    return lambda a, b: np.where(
        (a == 0) & (b == 0), np.where(zeros(np.signbit(a), np.signbit(b)), -0.0, 0.0), choose(a, b)
    )


def _round_away(x: Array) -> Any:
    whole = np.trunc(x)
    return np.where(np.abs(x - whole) >= 0.5, whole + np.sign(x), whole)


# Operation name -> (number of operands, function). Operands and result have one type.
FLOAT_OPS: dict[str, tuple[int, Function]] = {
    "addf": (2, np.add),
    "subf": (2, np.subtract),
    "mulf": (2, np.multiply),
    "divf": (2, np.divide),
    "remf": (2, np.fmod),
    "negf": (1, np.negative),
    "absf": (1, np.abs),
    "maximumf": (2, _ordered(np.maximum, np.logical_and)),
    "minimumf": (2, _ordered(np.minimum, np.logical_or)),
    "maxnumf": (2, np.fmax),
    "minnumf": (2, np.fmin),
    "copysign": (2, np.copysign),
    "fma": (3, lambda a, b, c: a * b + c),
    "ceil": (1, np.ceil),
    "floor": (1, np.floor),
    "trunc": (1, np.trunc),
    "round": (1, _round_away),
    "roundeven": (1, np.rint),
    "sqrt": (1, np.sqrt),
    "rsqrt": (1, lambda x: 1 / np.sqrt(x)),
    "cbrt": (1, np.cbrt),
    "powf": (2, np.power),
    "exp": (1, np.exp),
    "exp2": (1, np.exp2),
    "expm1": (1, np.expm1),
    "log": (1, np.log),
    "log2": (1, np.log2),
    "log10": (1, np.log10),
    "log1p": (1, np.log1p),
    "sin": (1, np.sin),
    "cos": (1, np.cos),
    "tan": (1, np.tan),
    "asin": (1, np.arcsin),
    "acos": (1, np.arccos),
    "atan": (1, np.arctan),
    "atan2": (2, np.arctan2),
    "sinh": (1, np.sinh),
    "cosh": (1, np.cosh),
    "tanh": (1, np.tanh),
    "asinh": (1, np.arcsinh),
    "acosh": (1, np.arccosh),
    "atanh": (1, np.arctanh),
    "erf": (1, np.vectorize(math.erf, otypes=[np.float64])),
    "erfc": (1, np.vectorize(math.erfc, otypes=[np.float64])),
}
SIGNED_OPS: dict[str, tuple[int, Function]] = {
    "addi": (2, np.add),
    "subi": (2, np.subtract),
    "muli": (2, np.multiply),
    "divsi": (2, _truncating_divide),
    "floordivsi": (2, np.floor_divide),
    "ceildivsi": (2, lambda a, b: a // b + (a % b != 0)),
    "remsi": (2, np.fmod),
    "maxsi": (2, np.maximum),
    "minsi": (2, np.minimum),
    "andi": (2, np.bitwise_and),
    "ori": (2, np.bitwise_or),
    "xori": (2, np.bitwise_xor),
    "shli": (2, np.left_shift),
    "shrsi": (2, np.right_shift),
    "absi": (1, np.abs),
    "ipowi": (2, _integer_power),
}
UNSIGNED_OPS: dict[str, tuple[int, Function]] = {
    "divui": (2, np.floor_divide),
    "ceildivui": (2, lambda a, b: a // b + (a % b != 0)),
    "remui": (2, np.remainder),
    "maxui": (2, np.maximum),
    "minui": (2, np.minimum),
    "shrui": (2, np.right_shift),
    "ctpop": (1, np.vectorize(lambda x: int(x).bit_count(), otypes=[np.int64])),
}
ARITHMETIC = FLOAT_OPS | SIGNED_OPS | UNSIGNED_OPS

# Cast name -> (takes a float, gives a float); bitcast takes and gives either.
CASTS: dict[str, tuple[bool, bool] | None] = {
    "extf": (True, True),
    "truncf": (True, True),
    "extsi": (False, False),
    "extui": (False, False),
    "trunci": (False, False),
    "sitofp": (False, True),
    "uitofp": (False, True),
    "fptosi": (True, False),
    "fptoui": (True, False),
    "bitcast": None,
}

_RELATIONS: dict[str, Function] = {
    "eq": np.equal,
    "ne": np.not_equal,
    "lt": np.less,
    "le": np.less_equal,
    "gt": np.greater,
    "ge": np.greater_equal,
}
INTEGER_PREDICATES = ("eq", "ne", "slt", "sle", "sgt", "sge", "ult", "ule", "ugt", "uge")
FLOAT_PREDICATES = (*(order + name for order in "ou" for name in _RELATIONS), "ord", "uno")


def evaluate(op: str, dtype: DType, operands: Sequence[Array], predicate: str = "") -> Array:
    """Apply an arithmetic op, a cast, `cmpi`, `cmpf` or `select`; `dtype` is the result's type.

    Each operand is an array of its own type's `DType.numpy`; they broadcast together.
    """
    with np.errstate(all="ignore"):
        result = np.asarray(_evaluate(op, dtype, [np.asarray(x) for x in operands], predicate))
        if dtype is DType.i1 and result.dtype != np.bool_:
            result = result.astype(np.int64) & 1
        return result.astype(dtype.numpy, copy=False)


def _evaluate(op: str, dtype: DType, operands: list[Array], predicate: str) -> Any:
    if op in FLOAT_OPS:
        return FLOAT_OPS[op][1](*[x.astype(np.float64) for x in operands])
    if op in SIGNED_OPS:
        return SIGNED_OPS[op][1](*map(_signed, operands))
    if op in UNSIGNED_OPS:
        return UNSIGNED_OPS[op][1](*map(_unsigned, operands))
    match op:
        case "select":
            return np.where(*operands)
        case "cmpi":
            read = _unsigned if predicate[0] == "u" else _signed
            return _RELATIONS[predicate[-2:]](*map(read, operands))
        case "cmpf":
            a, b = (x.astype(np.float64) for x in operands)
            unordered = np.isnan(a) | np.isnan(b)
            if predicate in ("ord", "uno"):
                return unordered == (predicate == "uno")
            return np.where(unordered, predicate[0] == "u", _RELATIONS[predicate[1:]](a, b))
        case "extf" | "truncf":
            return operands[0].astype(np.float64)
        case "extsi" | "trunci" | "sitofp":
            return _signed(operands[0])
        case "extui" | "uitofp":
            return _unsigned(operands[0])
        case "fptosi" | "fptoui":
            return operands[0].astype(np.float64).astype(np.int64 if op == "fptosi" else np.uint64)
        case "bitcast":
            return operands[0].view(dtype.numpy)
    raise AssertionError(f"{op} is no scalar operation")


def _signed(x: Array) -> Array:
    return np.asarray(-x.astype(np.int8)) if x.dtype == np.bool_ else x


def _unsigned(x: Array) -> Array:
    return x.view(f"u{x.itemsize}")
