"""Exponentials, logarithms and what is made of them, in f32, to about 1e-6 relative.

They use only arithmetic and bits. Vulkan promises its built-ins an absolute error at best, and
leaves them undefined for NaN, zero and negative arguments.
"""

from __future__ import annotations

import math
from collections.abc import Callable
from functools import reduce

from iree_spv.dtypes import DType
from iree_spv.ir.expr import Expr
from iree_spv.spirv.legalise.notation import Term, is_nan, is_negative, polynomial, real

I32, F32 = DType.i32, DType.f32
_LN2 = math.log(2)
_LN2_HIGH = 355 / 512  # So short that its product with any exponent is exact.
_LN2_LOW = _LN2 - _LN2_HIGH
_UNDERFLOW, _OVERFLOW = -104.0, 89.0  # Beyond these, exp is 0 and infinite.
_EXPM1 = [1 / math.factorial(n) for n in range(1, 8)]
# Chebyshev interpolants: erf(x) / x in x * x up to 1, and erfc(x) * exp(x * x) / t in t - 0.5,
# where t = 2 / (2 + x), for x up to 10.2.
_ERF = (1.12837917, -0.376126267, 0.112835947, -0.026854212, 0.00518908742, -0.000801686429)
_ERF_LAST = 7.87587508e-05
_ERFC = (0.510791348, 0.687160945, 0.558945213, 0.145741892, -0.172105812, -0.102888001)
_ERFC_LAST = (0.0984107716, 0.0452372121, -0.0718601865, 0.01823564)


def scale(x: Term, exponent: Term) -> Term:
    """`x * 2**exponent`, in two steps so that each factor is a normal number."""
    half = exponent.apply("shrsi", 1)
    first, second = (((n + 127) * 2**23).cast("bitcast", F32) for n in (half, exponent - half))
    return (x.strict() * first).loose() * second


def _clamp(x: Term, low: float, high: float) -> Term:
    return x.apply("maximumf", low).apply("minimumf", high)


def _upper_half(x: Term) -> Term:
    """The first 12 digits: the product of two such numbers is exact."""
    return (x.cast("bitcast", I32) & 0xFFFFF000).cast("bitcast", F32)


def _scaled_exp(rest: Term, doublings: Term) -> Term:
    """`exp(rest) * 2**doublings` for a small `rest`."""
    return scale(polynomial(rest, (1, *_EXPM1)), doublings.cast("fptosi", I32))


def _exp_of_sum(high: Term, low: Term) -> Term:
    """`exp(high + low)`, with more digits in the argument than one f32 has."""
    doublings = ((high.loose() + low) * (1 / _LN2)).apply("roundeven").loose()
    rest = high.strict() - doublings * _LN2_HIGH - doublings * _LN2_LOW  # In just this order.
    return _scaled_exp(rest.loose() + low, doublings)


def _exp(x: Term) -> Term:
    return is_nan(x).pick(x, _exp_of_sum(_clamp(x, _UNDERFLOW, _OVERFLOW), real(-0.0)))


def quick_exp(value: Expr) -> Expr:
    """Vulkan promises 3 + 2 * |x| units in the last place, and nothing for -inf or NaN."""
    x = Term(value)
    return is_nan(x).pick(x, (x < -87).pick(real(0), x.glsl("Exp"))).expr


def _exp2(x: Term) -> Term:
    bounded = _clamp(x, -151, 129)
    doublings = bounded.apply("roundeven")
    return is_nan(x).pick(x, _scaled_exp((bounded - doublings) * _LN2, doublings))


def _expm1(x: Term) -> Term:
    return (abs(x) < 0.35).pick(x.loose() * polynomial(x, _EXPM1), _exp(x).loose() - 1)


def _decompose(x: Term) -> tuple[Term, Term]:
    """`(e, f)` with `x == 2**e * (1 + f)` and `1 + f` within a factor of sqrt(2) of 1."""
    tiny = x < 2.0**-126  # Its bits count units of 2**-149; arithmetic would flush it.
    bits = tiny.pick(x.cast("bitcast", I32).cast("sitofp", F32), x).cast("bitcast", I32)
    exponent = (bits - 0x3F3504F3).apply("shrsi", 23)
    fraction = (bits - exponent * 2**23).cast("bitcast", F32) - 1
    return exponent.cast("sitofp", F32) - tiny.pick(real(149), 0), fraction


def _series(fraction: Term) -> tuple[Term, Term]:
    """`(s, tail)` with `log(1 + fraction) == 2 * s + tail`."""
    s = fraction / (fraction + 2)
    return s, s * (s * s) * polynomial(s * s, [2 / n for n in (3, 5, 7, 9, 11)])


def _log(x: Term, base: float = math.e) -> Term:
    exponent, fraction = _decompose(x)
    s, tail = _series(fraction)
    result = exponent * math.log(2, base) + (s + s + tail) * (1 / math.log(base))
    special = x.equals(0).pick(-math.inf, (x < 0).pick(math.nan, x))
    is_positive = (x.cast("bitcast", I32) - 1).compare("ult", 0x7F7FFFFF)  # And finite.
    return is_positive.pick(result, special)


def _log1p(x: Term) -> Term:
    """The quotient undoes the rounding of `x + 1`."""
    rounded = x + 1
    correction = (x > 2.0**24).pick(1, x / (rounded - 1))
    return rounded.equals(1).pick(x, _log(rounded) * correction)


def _positive_power(x: Term, y: Term) -> Term:
    """`exp(y * log(x))`; the logarithm needs extra digits, since exp magnifies its error."""
    exponent, f = _decompose(x)
    s, tail = _series(f)
    s_high, f_high, y_high = _upper_half(s), _upper_half(f), _upper_half(y)
    s_low = (f - s_high * 2 - s_high * f_high - s_high * (f - f_high)) / (f + 2)
    high = _upper_half(_log(x))
    low = (exponent * _LN2_HIGH - high + s_high * 2) + (s_low * 2 + tail + exponent * _LN2_LOW)
    result = _exp_of_sum(y_high * high, (y - y_high) * high + y * low)
    rough = y * _log(x)
    result = (rough > _OVERFLOW).pick(math.inf, (rough < _UNDERFLOW).pick(0, result))
    return (x.equals(1) | y.equals(0)).pick(1, is_nan(rough).pick(math.nan, result))


def _power(x: Term, y: Term) -> Term:
    if y.expr.op == "const" and y.expr.value in (1, 2, 3, 4):
        return reduce(Term.__mul__, [x] * int(y.expr.value))
    magnitude = _positive_power(abs(x), y)
    fractional = y.apply("trunc").compare("une", y)
    odd = ~fractional & (y * 0.5).apply("trunc").compare("one", y * 0.5)
    signed = (is_negative(x) & odd).pick(-magnitude, magnitude)
    return ((x < 0) & (x > -math.inf) & fractional).pick(math.nan, signed)


def _cbrt(x: Term) -> Term:
    guess = _exp(_log(abs(x)) * (1 / 3))
    root = guess + (abs(x) / (guess * guess) - guess) * (1 / 3)
    return ((abs(x) > 0) & (abs(x) < math.inf)).pick(root.apply("copysign", x), x)


def _tanh(x: Term) -> Term:
    grown = _expm1(abs(x).loose() * 2)
    return (abs(x) > 9.1).pick(1, grown / (grown.loose() + 2)).apply("copysign", x)


def _hyperbolic(x: Term, moderate: Term) -> Term:
    """Far out both are `exp(|x|) / 2`, which is finite for a while after `exp` is not."""
    root = _exp(abs(x) * 0.5)
    return (abs(x) > 20).pick(root * 0.5 * root, moderate)


def _sinh(x: Term) -> Term:
    grown = _expm1(abs(x))
    return _hyperbolic(x, (grown + grown / (grown + 1)) * 0.5).apply("copysign", x)


def _cosh(x: Term) -> Term:
    return _hyperbolic(x, (_exp(abs(x)) + 1 / _exp(abs(x))) * 0.5)


def _asinh(x: Term) -> Term:
    near = _log1p(abs(x) + x * x / ((x * x + 1).apply("sqrt") + 1))
    return (abs(x) > 2.0**12).pick(_log(abs(x)) + _LN2, near).apply("copysign", x)


def _acosh(x: Term) -> Term:
    near = _log1p(x - 1 + ((x - 1) * (x + 1)).apply("sqrt"))
    return (x < 1).pick(math.nan, (x > 2.0**12).pick(_log(x) + _LN2, near))


def _atanh(x: Term) -> Term:
    result = (_log1p(abs(x) * 2 / (1 - abs(x))) * 0.5).apply("copysign", x)
    return (abs(x) > 1).pick(math.nan, result)


def _erfc_of_magnitude(x: Term) -> Term:
    bounded = abs(x).apply("minimumf", 10.19)
    t, high = 2 / (bounded.loose() + 2), _upper_half(bounded).loose()
    bell = _exp_of_sum(0 - high * high, (high - bounded) * (high + bounded))
    return is_nan(x).pick(x, t * polynomial(t - 0.5, _ERFC + _ERFC_LAST) * bell)


def _erf(x: Term) -> Term:
    far = (1 - _erfc_of_magnitude(x).loose()).apply("copysign", x)
    return (abs(x) < 1).pick(x.loose() * polynomial(x.loose() * x, (*_ERF, _ERF_LAST)), far)


def _erfc(x: Term) -> Term:
    return (x < 0).pick(2 - _erfc_of_magnitude(x), _erfc_of_magnitude(x))


FUNCTIONS: dict[str, Callable[..., Term]] = {
    "exp": _exp,
    "exp2": _exp2,
    "expm1": _expm1,
    "log": _log,
    "log2": lambda x: _log(x, 2),
    "log10": lambda x: _log(x, 10),
    "log1p": _log1p,
    "powf": _power,
    "cbrt": _cbrt,
    "sinh": _sinh,
    "cosh": _cosh,
    "tanh": _tanh,
    "asinh": _asinh,
    "acosh": _acosh,
    "atanh": _atanh,
    "erf": _erf,
    "erfc": _erfc,
}
