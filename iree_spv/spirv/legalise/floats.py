"""The exact operations on floats, with MLIR's treatment of NaN and of the sign of zero."""

from __future__ import annotations

import math
from collections.abc import Callable

from iree_spv.dtypes import DType
from iree_spv.errors import LimitError
from iree_spv.ir.expr import Expr, apply, cast, compare, node
from iree_spv.kernel import ir
from iree_spv.spirv.legalise import exponentials, periodic
from iree_spv.spirv.legalise.notation import Term, is_nan, is_negative, sign_word, split
from iree_spv.spirv.legalise.registers import held, words

_NATIVE = ("addf", "subf", "mulf", "divf", "cmpf")
_GLSL = {"absf": "FAbs", "ceil": "Ceil", "floor": "Floor", "trunc": "Trunc", "sqrt": "Sqrt"}
_GLSL |= {"roundeven": "RoundEven", "fma": "Fma"}


def rule(value: Expr) -> Expr | None:
    op, dtype = value.op, value.args[0].dtype
    if dtype.bits == 16:
        return _narrow(value)
    terms = [Term(operand) for operand in value.args]
    if op == "cmpf" and value.attr in ("ord", "uno"):
        unordered = is_nan(terms[0]) | is_nan(terms[1])
        return (unordered if value.attr == "uno" else ~unordered).expr
    if op in ("mulf", "divf", "fma") and _has_one_zero(*value.args[:2]):
        return apply(op, *_with_hidden_zero(*terms[:2]), *value.args[2:])
    if op in _NATIVE:
        return None
    if op in ("roundeven", "trunc", "floor", "ceil") and dtype is DType.f64:
        return _whole_f64(op, terms[0]).expr
    if op in _GLSL:
        return terms[0].glsl(_GLSL[op], *terms[1:]).expr
    if op in _EXACT:
        return _EXACT[op](*terms).expr
    if dtype is DType.f64:
        raise LimitError(f"{op} is computed to the precision of f32 only: give it f32, not f64")
    return (exponentials.FUNCTIONS | periodic.FUNCTIONS)[op](*terms).expr


def _narrow(value: Expr) -> Expr:
    """f32 has more than twice the digits, so rounding its sum or product again changes nothing."""
    op, dtype = value.op, value.args[0].dtype
    if op in ("negf", "absf", "copysign"):
        first, last = words(value.args[0])[0], words(value.args[-1])[0]
        signs = {"negf": ~first, "absf": first & 0, "copysign": last}
        return held(dtype, (first & 0x7FFF) | (signs[op] & 0x8000))
    args = [cast("extf", operand, DType.f32) for operand in value.args]
    if op == "cmpf":
        return compare(value.attr, *args)
    wide = node(op, DType.f32, tuple(args), value.attr) if op == "relaxed" else apply(op, *args)
    return cast("truncf", wide, dtype)


def _is_zero(value: Expr) -> bool:
    return value.op == "const" and value.value == 0


def _has_one_zero(left: Expr, right: Expr) -> bool:
    return (_is_zero(left) and right.op != "const") or (_is_zero(right) and left.op != "const")


def _with_hidden_zero(left: Term, right: Term) -> tuple[Expr, Expr]:
    """Operands with the same product and quotient, whose zero takes its sign from the data.

    lavapipe takes 0 * x, 0 / x and x / 0 for 0, whatever x is.
    """
    zero, other = (left, right) if _is_zero(left.expr) else (right, left)
    signed = _with_sign_word(zero, (sign_word(zero) ^ sign_word(other)) & 0x80000000).expr
    size = apply("absf", other.expr)
    return (signed, size) if zero is left else (size, signed)


def _with_sign_word(x: Term, word: Term) -> Term:
    if x.dtype is DType.f32:
        return word.cast("bitcast", DType.f32)
    return Term(node("reinterpret", x.dtype, (ir.vector([split(x.expr)[0].expr, word.expr]),)))


def _negate(x: Term) -> Term:
    """On the bits: a driver may negate by subtracting from zero, which loses -0.0."""
    return _with_sign_word(x, sign_word(x) ^ 0x80000000)


def _copysign(x: Term, sign: Term) -> Term:
    return _with_sign_word(x, (sign_word(x) & 0x7FFFFFFF) | (sign_word(sign) & 0x80000000))


def _extreme(a: Term, b: Term, greatest: bool, keeps_nan: bool) -> Term:
    """The greater or lesser. Against most constants that is one comparison and a select."""
    if a.expr.op == "const":
        a, b = b, a
    beyond, order = "gt" if greatest else "lt", "u" if keeps_nan else "o"
    if b.expr.op == "const" and not math.isnan(b.expr.value):
        loses_ties = b.expr.value == 0 and (math.copysign(1, b.expr.value) < 0) == greatest
        return a.compare(order + (beyond[0] + "e" if loses_ties else beyond), b).pick(a, b)
    wins = a.compare("o" + beyond, b) | is_nan(a if keeps_nan else b)
    if keeps_nan:
        wins |= a.equals(b) & is_negative(b if greatest else a)
    return wins.pick(a, b)


def _whole_f64(op: str, x: Term) -> Term:
    """Adding 2**52 leaves no room for a fraction. lavapipe 22 gets these built-ins wrong in f64."""
    if op == "trunc":
        return _whole_f64("floor", abs(x)).apply("copysign", x)
    whole = (abs(x) < 2.0**52).pick(abs(x) + 2.0**52 - 2.0**52, abs(x)).apply("copysign", x)
    if op == "floor":
        return (whole > x).pick(whole - 1, whole)
    return (whole < x).pick(whole + 1, whole).apply("copysign", x) if op == "ceil" else whole


def _round_away(x: Term) -> Term:
    whole = abs(x).apply("trunc")
    return (abs(x) - whole >= 0.5).pick(whole + 1, whole).apply("copysign", x)


_EXACT: dict[str, Callable[..., Term]] = {
    "negf": _negate,
    "copysign": _copysign,
    "maximumf": lambda a, b: _extreme(a, b, greatest=True, keeps_nan=True),
    "minimumf": lambda a, b: _extreme(a, b, greatest=False, keeps_nan=True),
    "maxnumf": lambda a, b: _extreme(a, b, greatest=True, keeps_nan=False),
    "minnumf": lambda a, b: _extreme(a, b, greatest=False, keeps_nan=False),
    "round": _round_away,
    "rsqrt": lambda x: 1 / x.apply("sqrt"),
}
