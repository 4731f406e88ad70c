"""The discrete Fourier transform, as matrix products.

A signal's last axis holds its real and imaginary parts, or the real one alone. The axis before
that is transformed.
"""

from __future__ import annotations

import math

import numpy as np

from iree_spv.dtypes import Array
from iree_spv.frontend.layers import algebra, movement
from iree_spv.frontend.layers.value import Value, apply, check_table, constant
from iree_spv.index import round_up

_MAX_DIRECT = 64  # A longer transform is made of shorter ones,
_MAX_DIRECT_PRIME = 256  # and one of a prime length of longer ones, if it is longer than this.


def transform(x: Value, sign: int) -> Value:
    """`y[k] = sum(x[j] * exp(sign * 2 pi i * j * k / n))`, in `n log n` work."""
    *batch, n, parts = x.shape
    check_table(n, "the transform")
    a = max(d for d in range(1, math.isqrt(n) + 1) if n % d == 0)
    if n <= (_MAX_DIRECT if a > 1 else _MAX_DIRECT_PRIME):
        roots = _roots(sign * np.outer(np.arange(n), np.arange(n)), n)
        matrix = _as_matrices(x, roots).transpose(0, 2, 1, 3).reshape(n * parts, n * 2)
        total = algebra.matmul(movement.reshape(x, [*batch, n * parts]), constant(matrix))
        return movement.reshape(total, [*batch, n, 2])
    if a == 1:
        return _as_convolution(x, sign)
    # Cooley and Tukey: input `j * b + l` goes into output `m * a + k` by a transform over j, a
    # factor for each l and k, and a transform over l.
    b = n // a
    columns = transform(_swapped(movement.reshape(x, [*batch, a, b, parts])), sign)
    turned = _times(columns, _roots(sign * np.outer(np.arange(b), np.arange(a)), n))
    return movement.reshape(_swapped(transform(_swapped(turned), sign)), [*batch, n, 2])


def fitted(x: Value, length: int) -> Value:
    """The signal cut to a length, or extended with zeros."""
    high = [*[0] * (x.rank - 2), length - x.shape[-2], 0]
    return movement.pad(x, [0] * x.rank, high, x.filled(0))


def _as_convolution(x: Value, sign: int) -> Value:
    """Bluestein: as `2 j k = j^2 + k^2 - (k - j)^2`, it is a convolution with a chirp."""
    n = x.shape[-2]
    size = round_up(2 * n, 1 << n.bit_length() - 3)  # It has only small factors.
    chirp, kernel = _roots(sign * np.arange(n) ** 2, 2 * n), np.zeros(size, complex)
    kernel[:n] = kernel[-np.arange(n)] = chirp.conj()
    spectrum = _times(transform(fitted(_times(x, chirp), size), -1), np.fft.fft(kernel) / size)
    return _times(fitted(transform(spectrum, 1), n), chirp)


def _roots(powers: Array, n: int) -> Array:
    return np.asarray(np.exp(2j * np.pi * (powers % n) / n))


def _as_matrices(x: Value, numbers: Array) -> Array:
    """For each complex number, the matrix that multiplies the parts of an element of `x` by it."""
    rows = np.stack([numbers, numbers * 1j][: x.shape[-1]], -1)
    return np.stack([rows.real, rows.imag], -1).astype(x.numpy)


def _times(x: Value, factors: Array) -> Value:
    parts = movement.split(x, -1, [1] * x.shape[-1])
    rows = map(constant, np.moveaxis(_as_matrices(x, factors), -2, 0))
    operands = [value for pair in zip(parts, rows, strict=True) for value in pair]
    return apply(lambda a, b, *rest: a * b + rest[0] * rest[1] if rest else a * b, *operands)


def _swapped(x: Value) -> Value:
    return movement.move_axis(x, -2, -3)
