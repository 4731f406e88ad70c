"""Sizes as functions of an image's size, for the proof that a source does the same at every size.

A front end converts a source at one size. While a `Tracer` is active, it also tells the tracer of
each number that it takes from a shape, and makes each decision about such a number on its `Size`.
A decision that would fall otherwise for some larger image raises `Unproven`.
"""

from __future__ import annotations

import math
import operator
from collections.abc import Collection, Mapping, Sequence
from contextvars import ContextVar
from dataclasses import dataclass
from fractions import Fraction
from typing import Any, Protocol

import numpy as np

from iree_spv.ir.expr import Expr
from iree_spv.ir.graph import MAX_ELEMENTS, Graph, Tensor

MAX_AXES = 3
_MAX_DENOMINATOR = 4096


class Unproven(Exception):
    """No `Error`, which the front ends would take for a fault of the source and reword."""

    def __init__(
        self, layer: object = None, reason: str = "changes with the size of the image"
    ) -> None:
        self.layer, self.reason = layer, reason


@dataclass(frozen=True)
class Size:
    """`value + sum(rates[k] * d[k])`, where the image has grown by `d[k]` along its axis `k`.

    Each `d[k]` is any multiple of that axis's stride, from 0 up.
    """

    value: Fraction
    rates: tuple[Fraction, ...] = (Fraction(0),) * MAX_AXES

    @staticmethod
    def of(number: Size | Fraction | float) -> Size:
        return number if isinstance(number, Size) else Size(Fraction(number))

    @property
    def varies(self) -> bool:
        return any(self.rates)

    def __add__(self, other: Size | Fraction | int) -> Size:
        other = Size.of(other)
        return Size(self.value + other.value, tuple(map(operator.add, self.rates, other.rates)))

    def __neg__(self) -> Size:
        return self * -1

    def __sub__(self, other: Size | int) -> Size:
        return self + -Size.of(other)

    def __mul__(self, other: Size | Fraction | int) -> Size:
        fixed, size = sorted((self, Size.of(other)), key=lambda it: it.varies)
        if fixed.varies:
            raise Unproven
        return Size(size.value * fixed.value, tuple(rate * fixed.value for rate in size.rates))

    def __truediv__(self, other: Size | int) -> Size:
        """By a number, or by a size to which this one keeps its ratio."""
        other = Size.of(other)
        if not other.value or (other.varies and other * (self.value / other.value) != self):
            raise Unproven
        return Size(self.value / other.value) if other.varies else self * (1 / other.value)

    def __le__(self, other: Size | int) -> bool:
        """The answer for every image whose extents an i32 can count."""
        excess = self - other
        holds = excess.value <= 0
        against = sum(abs(rate) for rate in excess.rates if (rate > 0) == holds)
        if against and against * MAX_ELEMENTS >= abs(excess.value):
            raise Unproven
        return holds

    def __ge__(self, other: Size | int) -> bool:
        return Size.of(other) <= self

    def minimum(self, other: Size | int) -> Size:
        least, most = sorted((self, Size.of(other)), key=lambda it: (it.value, it.rates))
        return least if least <= most else most

    def maximum(self, other: Size | int) -> Size:
        return -(-self).minimum(-other)

    def floor(self) -> Size:
        """It lengthens the strides until each one adds a whole number."""
        TRACER.get().require_whole(self.rates)
        return Size(Fraction(math.floor(self.value)), self.rates)

    def scaled(self, factor: np.floating[Any]) -> Size:
        """For a float product that is then rounded down: the factor counts as its `ratio`.

        Rounding must not carry a product across a whole number: down, as where the factor is over a
        quarter of its last place short of that ratio, or up, from just below one.
        """
        simple = ratio(factor)
        shortfall = (simple - Fraction(float(factor))) * 4 / float(np.finfo(factor.dtype).eps)
        is_safe = shortfall <= simple and self.value >= 0 and self.value * simple % 1 <= 7 / 8
        if simple.denominator > _MAX_DENOMINATOR or not is_safe:
            raise Unproven(reason=f"scales by {factor!s}, which rounds unevenly from size to size")
        return self * simple


def ratio(number: np.floating[Any]) -> Fraction:
    """The simple fraction that a float stands for, such as 3/5 for 0.6; else its exact value."""
    exact = Fraction(float(number))
    simple = exact.limit_denominator(_MAX_DENOMINATOR)
    return simple if number.dtype.type(float(simple)) == number else exact


class Tracer(Protocol):
    permitted: Collection[Tensor]  # Those that the op at hand may read although they vary.

    def extents(self, tensor: Tensor) -> list[Size]:
        """A tensor's shape."""

    def contents(self, tensor: Tensor) -> list[Size] | None:
        """The elements in row-major order, if any of them varies."""

    def declare_extents(self, tensor: Tensor, extents: Sequence[Size]) -> None:
        """For a new tensor whose shape was given as numbers, and is no operand's."""

    def declare_contents(self, tensor: Tensor, contents: Sequence[Size]) -> None:
        """For a new constant that holds sizes."""

    def declare_copy(self, tensor: Tensor, source: Tensor) -> None:
        """For a new constant that holds what `source` was evaluated to."""

    def check(self, value: Expr, leaves: Mapping[Expr, Size]) -> None:
        """Compute an expression on sizes, for the decisions in it."""

    def require_whole(self, rates: Sequence[Fraction]) -> None: ...

    def finish(self, graph: Graph) -> None:
        """After this, the strides are final."""

    @property
    def strides(self) -> tuple[int, ...]: ...


TRACER: ContextVar[Tracer] = ContextVar("tracer")


def varies(tensor: Tensor) -> bool:
    """Whether the tensor holds numbers that change with the image's size."""
    return bool((tracer := TRACER.get(None)) and tracer.contents(tensor))


def check_read(tensor: Tensor) -> None:
    """Call before a decision is based on a tensor's contents."""
    if varies(tensor) and tensor not in TRACER.get().permitted:
        raise Unproven
