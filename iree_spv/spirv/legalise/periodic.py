"""The trigonometric functions and the remainder, in f32, for arguments of any size."""

from __future__ import annotations

import math
from collections.abc import Callable

from iree_spv.dtypes import DType
from iree_spv.spirv.legalise.exponentials import scale
from iree_spv.spirv.legalise.notation import Term, integer, is_nan, is_negative, polynomial, real
from iree_spv.spirv.legalise.pairs import high_product

I32, F32 = DType.i32, DType.f32
# The digits of 2 / pi: a word before the point, and as many after it as the largest f32 needs.
_TWO_OVER_PI = (
    0,
    0xA2F9836E,
    0x4E441529,
    0xFC2757D1,
    0xF534DDC0,
    0xDB629599,
    0x3C439041,
    0xFE5163AB,
)


def _fields(x: Term) -> tuple[Term, Term]:
    """Integers with `|x| == digits * 2**(exponent - 150)`."""
    bits = x.cast("bitcast", I32) & 0x7FFFFFFF
    exponent = (bits >> 23).apply("maxui", 1)
    return bits - (exponent - 1) * 2**23, exponent


def _reduce(x: Term) -> tuple[Term, Term]:
    """`|x|` as whole quarter turns and an angle within pi / 4, by Payne and Hanek's method.

    Only 96 digits of 2 / pi matter: earlier ones give whole turns, and later ones are too small.
    """
    digits, exponent = _fields(x)
    first = exponent - 120
    table = [integer(word) for word in _TWO_OVER_PI[:4]]
    for start in range(1, 5):
        here = (first >> 5).equals(start)
        table = [here.pick(_TWO_OVER_PI[start + n], word) for n, word in enumerate(table)]
    shift = first & 31
    window = [(table[n] << shift) | (table[n + 1] >> 1 >> (31 - shift)) for n in range(3)]
    low = digits * window[1] + high_product(digits, window[2])
    carry = (low < digits * window[1]).pick(integer(1), 0)
    high = digits * window[0] + high_product(digits, window[1]) + carry
    quarters = (high + 2**29) >> 30
    high = high - quarters * 2**30
    sign = high.apply("shrsi", 31)
    upper, lower = ((word ^ sign).cast("uitofp", F32) for word in (high, low))
    angle = (upper + lower * 2.0**-32) * (2.0**-31 * math.pi)
    angle = (abs(x) < math.inf).pick(sign.equals(0).pick(angle, -angle), math.nan)
    small = abs(x) < 0.75
    return small.pick(0, quarters), small.pick(abs(x), angle)


def _sine_of_magnitude(x: Term, further_quarters: int) -> Term:
    quarters, angle = _reduce(x)
    quarters, square = quarters + further_quarters, angle * angle
    sine = angle * polynomial(square, [(-1) ** n / math.factorial(2 * n + 1) for n in range(5)])
    cosine = polynomial(square, [(-1) ** n / math.factorial(2 * n) for n in range(6)])
    value = (quarters & 1).equals(0).pick(sine, cosine)
    return (quarters & 2).equals(0).pick(value, -value)


def _sin(x: Term) -> Term:
    value = _sine_of_magnitude(x, 0)
    return is_negative(x).pick(-value, value)


def _atan2(y: Term, x: Term) -> Term:
    steep = abs(y) > abs(x)
    lesser, greater = steep.pick(abs(x), abs(y)), steep.pick(abs(y), abs(x))
    slope = greater.equals(0).pick(0, lesser.equals(greater).pick(1, lesser / greater))
    turned = slope > math.tan(math.pi / 8)
    slope = turned.pick((slope - 1) / (slope + 1), slope)
    angle = slope * polynomial(slope * slope, [(-1) ** n / (2 * n + 1) for n in range(9)])
    angle = turned.pick(angle + math.pi / 4, angle)
    angle = steep.pick(math.pi / 2 - angle, angle)
    angle = is_negative(x).pick(math.pi - angle, angle)
    return (is_nan(x) | is_nan(y)).pick(math.nan, angle.apply("copysign", y))


def _other_side(x: Term) -> Term:
    return (abs(x) > 1).pick(math.nan, ((1 - x) * (x + 1)).apply("sqrt"))


def _remainder(a: Term, b: Term) -> Term:
    """Exact: long division of the digits, eight bits of the exponents' difference at a time."""
    (rest, high_exponent), (divisor, exponent) = _fields(a), _fields(b)
    divisor, left = divisor.apply("maxui", 1), high_exponent - exponent
    for _ in range(32):
        step = left.apply("minui", 8)
        rest, left = (rest << step).apply("remui", divisor), left - step
    result = scale(rest.cast("sitofp", F32), exponent - 150).apply("copysign", a)
    defined = (abs(a) < math.inf) & (abs(b) > 0)
    return defined.pick((abs(a) < abs(b)).pick(a, result), math.nan)


FUNCTIONS: dict[str, Callable[..., Term]] = {
    "sin": _sin,
    "cos": lambda x: _sine_of_magnitude(x, 1),
    "tan": lambda x: _sin(x) / _sine_of_magnitude(x, 1),
    "asin": lambda x: _atan2(x, _other_side(x)),
    "acos": lambda x: _atan2(_other_side(x), x),
    "atan": lambda x: _atan2(x, real(1)),
    "atan2": _atan2,
    "remf": _remainder,
}
