"""Correctly rounded quotients, roots and fused multiply-adds, from the device's estimates of them.

Vulkan lets those be a few units in the last place off. GPUs divide by multiplying with a
reciprocal, so that `floor(41 / 41)` is 0. Vulkan's `Fma` need not be fused either, so the remainder
of an estimate is found without it.
"""

from __future__ import annotations

import math

from iree_spv.dtypes import DType
from iree_spv.ir import expr
from iree_spv.ir.expr import Expr
from iree_spv.ir.formula import Formula

_I32, _F32 = DType.i32, DType.f32
_ONE = 2**23  # The leading digit of an f32's significand.
_MARGIN = 8  # Units in the last place: more than the estimate can be too large by.


def rounded_quotient(dividend: Expr, divisor: Expr) -> Expr:
    """Zeros, denormals, infinities and NaN, as operands or as the result, are the device's."""
    dtype = dividend.dtype
    if dtype.bits == 16:  # f32 has more than twice the digits, so rounding again changes nothing.
        wide = [expr.cast("extf", operand, _F32) for operand in (dividend, divisor)]
        return expr.cast("truncf", rounded_quotient(*wide), dtype)
    a, b = Formula(dividend), Formula(divisor)
    if divisor.op == "const":
        fraction, exponent = math.frexp(divisor.value)
        if abs(fraction) == 0.5 and abs(exponent) < 126:  # Its reciprocal is exact.
            return (a * (1 / float(divisor.value))).expr
    return (_single(a, b) if dtype is _F32 else _double(a, b)).expr


def rounded_root(value: Expr) -> Expr:
    """Of an f32, by the root of an integer `n` of 47 or 48 digits, which has 24."""
    x = Formula(value)
    bits = _cast("bitcast", x, _I32)
    significand, twice_exponent = bits & (_ONE - 1) | _ONE, (bits >> 23) + 127
    significand = significand << (twice_exponent & 1)
    estimate = (_cast("sitofp", significand, _F32) * _ONE).call("sqrt")
    n, digits = significand * _ONE, _cast("fptosi", estimate, _I32) - _MARGIN
    remainder = n - digits * digits  # Both wrap, but the difference is below 2**30.
    digits += _cast("fptosi", _cast("sitofp", remainder, _F32) / (estimate * 2), _I32)  # Newton.
    digits = (digits + 1).where(n - digits * digits > digits, digits)  # n > (digits + 0.5)**2
    root = _cast("bitcast", ((twice_exponent >> 1) - 1) * _ONE + digits, _F32)
    return root.where((bits - _ONE).compare("ult", 254 * _ONE), x.call("sqrt")).expr


def fused_multiply_add(left: Expr, right: Expr, addend: Expr) -> Expr:
    """Of f32. Near the ends of the range, the result is the device's.

    The product and the sum are found with their exact errors. The sum of those is rounded to odd,
    so that the last addition rounds as a single one would.
    """
    a, b, c = Formula(left), Formula(right), Formula(addend)
    product = a * b
    (a_high, a_low), (b_high, b_low) = _halves(a, 12), _halves(b, 12)
    lost = a_high * b_high - product + a_high * b_low + a_low * b_high + a_low * b_low
    total, more_lost = _sum_and_error(c, product)
    rest, error = _sum_and_error(more_lost, lost)
    bits = _cast("bitcast", rest, _I32)
    towards_zero = bits + ((bits ^ _cast("bitcast", error, _I32)) >> 31)
    odd = _cast("bitcast", towards_zero | 1, _F32).where(error.compare("ne", 0), rest)
    is_moderate = [(abs(x) > 2.0**-75) & (abs(x) < 2.0**125) for x in (a, b, product)]
    fits = is_moderate[0] & is_moderate[1] & is_moderate[2] & (abs(c) < 2.0**125)
    return (total + odd).where(fits, a.call("fma", b, c)).expr


def _sum_and_error(a: Formula, b: Formula) -> tuple[Formula, Formula]:
    total = a + b
    from_b = total - a
    return total, (a - (total - from_b)) + (b - from_b)


def _halves(x: Formula, low_digits: int) -> tuple[Formula, Formula]:
    word = _I32 if x.dtype is _F32 else DType.i64
    high = _cast("bitcast", _cast("bitcast", x, word) & -(2**low_digits), x.dtype)
    return high, x - high


def _cast(op: str, x: Formula, dtype: DType) -> Formula:
    return Formula(expr.cast(op, x.expr, dtype))


def _single(a: Formula, b: Formula) -> Formula:
    """Divides the significands as integers: 24 digits of `n / d`, which lies in [1, 2)."""
    a_bits, b_bits = _cast("bitcast", a, _I32), _cast("bitcast", b, _I32)
    n, d = (bits & (_ONE - 1) | _ONE for bits in (a_bits, b_bits))
    a_exponent, b_exponent = (bits & 255 * _ONE for bits in (a_bits, b_bits))
    exponent = a_exponent - b_exponent + 127 * _ONE
    n, exponent = (n << 1).where(n < d, n), (exponent - _ONE).where(n < d, exponent)

    def estimate(numerator: Formula, scale: float) -> Formula:
        quotient = _cast("sitofp", numerator, _F32) / _cast("sitofp", d, _F32)
        return _cast("fptosi", quotient * scale, _I32)

    digits = estimate(n, _ONE) - _MARGIN
    remainder = n * _ONE - digits * d  # Both products wrap, but the difference is below 2**28.
    missing = estimate(remainder, 1)
    digits, remainder = digits + missing, remainder - missing * d  # Now within about [0, d].
    digits = (digits + 1).where(remainder << 1 > d, digits)  # A quotient is never a tie.
    bits = (exponent - _ONE + digits) | (a_bits ^ b_bits) & -(2**31)
    is_normal = [
        (it - _ONE).compare("ult", 254 * _ONE) for it in (a_exponent, b_exponent, exponent)
    ]
    return _cast("bitcast", bits, _F32).where(is_normal[0] & is_normal[1] & is_normal[2], a / b)


def _double(a: Formula, b: Formula) -> Formula:
    """One Newton step on a remainder from products of half the digits, which are exact.

    It can round the wrong way only within about 2**-20 of a unit from the middle of two numbers.
    """
    quotient = a / b
    (q_high, q_low), (b_high, b_low) = _halves(quotient, 27), _halves(b, 27)
    remainder = a - q_high * b_high - q_high * b_low - q_low * b_high - q_low * b_low
    is_moderate = [(abs(x) > 2.0**-900) & (abs(x) < 2.0**900) for x in (a, b, quotient)]
    better = quotient + remainder / b
    return better.where(is_moderate[0] & is_moderate[1] & is_moderate[2], quotient)
