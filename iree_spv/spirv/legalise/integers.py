"""Integer arithmetic and comparisons, from the instructions whose meaning Vulkan fixes."""

from __future__ import annotations

from collections.abc import Callable

from iree_spv.dtypes import DType
from iree_spv.ir import semantics
from iree_spv.ir.expr import Expr, apply, cast, compare
from iree_spv.spirv.legalise import pairs
from iree_spv.spirv.legalise.notation import Term, split
from iree_spv.spirv.legalise.registers import held, words

_GLSL = {"maxsi": "SMax", "minsi": "SMin", "maxui": "UMax", "minui": "UMin", "absi": "SAbs"}
_LOW_BITS_SUFFICE = ("addi", "subi", "muli", "andi", "ori", "xori")


def rule(value: Expr, native64: bool) -> Expr | None:
    op, dtype = value.op, value.args[0].dtype
    if dtype.bits < 32:
        return _narrow(value)
    if dtype is DType.index and native64:
        args = [words(operand, native64)[0].expr for operand in value.args]
        return compare(value.attr, *args) if op == "cmpi" else held(dtype, Term(apply(op, *args)))
    terms = [Term(operand) for operand in value.args]
    if op in _GLSL and dtype is DType.i32:
        return terms[0].glsl(_GLSL[op], *terms[1:]).expr
    if op in _COMPOSITES:
        return _COMPOSITES[op](*terms).expr
    if dtype is DType.i32:
        return None
    if not native64:
        return pairs.rule(value)
    if op == "ctpop":  # Vulkan counts the bits of 32-bit words only.
        low, high = split(value.args[0])
        return (low.apply(op) + high.apply(op)).cast("extui", dtype).expr
    return None


def _narrow(value: Expr) -> Expr | None:
    """Compute in 32 bits."""
    op, dtype = value.op, value.args[0].dtype
    if dtype is DType.i1:
        if op in ("andi", "ori", "xori"):
            return None
    elif op in _LOW_BITS_SUFFICE:
        left, right = (words(operand)[0] for operand in value.args)
        return held(dtype, left.apply(op, right))
    unsigned = value.attr[0] == "u" if op == "cmpi" else op in semantics.UNSIGNED_OPS
    args = [cast("extui" if unsigned else "extsi", operand, DType.i32) for operand in value.args]
    if op == "cmpi":
        return compare(value.attr, *args)
    result = apply(op, *args)
    if op == "ipowi":
        result = _power(Term(args[0]), Term(args[1]), dtype.bits).expr
    return cast("trunci", result, dtype)


def _remainder(a: Term, b: Term) -> Term:
    """Vulkan leaves OpSRem and OpSMod undefined for negative operands."""
    return a - a.apply("divsi", b) * b


def _rounded_quotient(a: Term, b: Term, upwards: bool) -> Term:
    quotient = a.apply("divsi", b)
    cut_that_way = (a ^ b).compare("sge" if upwards else "slt", 0)
    inexact = _remainder(a, b).compare("ne", 0)
    return (inexact & cut_that_way).pick(quotient + (1 if upwards else -1), quotient)


def _unsigned_ceiling(a: Term, b: Term) -> Term:
    return a.equals(0).pick(0, (a - 1).apply("divui", b) + 1)


def _power(base: Term, exponent: Term, bits: int | None = None) -> Term:
    """Square and multiply; a known exponent folds to just its own products."""
    result, square = base.like(1), base
    for bit in range((bits or base.dtype.bits) - 1):
        result = (exponent & (1 << bit)).equals(0).pick(result, result * square)
        square = square * square
    reciprocal = abs(base).equals(1).pick((exponent & 1).equals(0).pick(1, base), 0)
    return exponent.compare("slt", 0).pick(reciprocal, result)


_COMPOSITES: dict[str, Callable[..., Term]] = {
    "remsi": _remainder,
    "floordivsi": lambda a, b: _rounded_quotient(a, b, upwards=False),
    "ceildivsi": lambda a, b: _rounded_quotient(a, b, upwards=True),
    "ceildivui": _unsigned_ceiling,
    "ipowi": _power,
    "maxsi": lambda a, b: a.compare("sgt", b).pick(a, b),
    "minsi": lambda a, b: a.compare("slt", b).pick(a, b),
    "maxui": lambda a, b: (a > b).pick(a, b),
    "minui": lambda a, b: (a < b).pick(a, b),
    "absi": lambda a: a.compare("slt", 0).pick(-a, a),
}
