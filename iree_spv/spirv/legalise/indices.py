"""Turns `position` and `within` into 32-bit arithmetic.

A sum is built from the outermost loop inwards, with its constant last. So placement can hoist the
invariant part, and accesses that differ by a constant share a base and cost one addition each.

Each product of run-time sizes is a push constant. So is the reciprocal of one that divides.
"""

from __future__ import annotations

from collections.abc import Sequence
from functools import lru_cache, reduce

from iree_spv.dtypes import DType
from iree_spv.errors import LimitError
from iree_spv.index import Atom, Index, Minimum, Pick, Quotient, Remainder, Variable
from iree_spv.ir.expr import Expr, apply, compare, const, node, select
from iree_spv.kernel import ir
from iree_spv.kernel.ir import For, If, Kernel, Statement
from iree_spv.sizes import Size, is_fixed, largest, maximum, monomials, smallest
from iree_spv.spirv.machine import builtin, push_constant


def counter_variable(counter: Variable, step: int = 0) -> Expr:
    """The carried value that counts a loop; the dot keeps it apart from the kernel's own."""
    _require(Index(((counter, 1),), step), 0, 2**31)
    return ir.variable(f"{counter.name}.", DType.i32)


class Indices:
    def __init__(self, kernel: Kernel) -> None:
        self.is_family = kernel.is_family
        self.depths: dict[str, int] = {}
        self.sums: dict[tuple[tuple[Atom, int], ...], Expr] = {}
        self._measure(kernel.body, 1)

    def _measure(self, body: Sequence[Statement], depth: int) -> None:
        for statement in body:
            match statement:
                case For():
                    self.depths[statement.counter.name] = depth
                    self._measure(statement.body, depth + 1)
                case If():
                    self._measure(statement.then + statement.otherwise, depth)

    def rule(self, value: Expr) -> Expr:
        if value.op == "position":
            return self.sum(_require(value.attr, -(2**31), 2**31))
        index, extent = value.attr
        # A negative index wraps to more than the extent, so one comparison checks both ends.
        _require(index, largest(extent) - 2**32, 2**32)
        end = min(extent, largest(index.high) + 1) if is_fixed(extent) else maximum(extent, 0)
        return compare("ult", self.sum(index), _integer(end))

    def sum(self, index: Index) -> Expr:
        """The index modulo 2**32, whatever its parts overflow."""
        if index.terms not in self.sums:
            groups: dict[int, Expr] = {}
            for atom, coefficient in index.terms:
                depth = max((self.depths.get(name, 0) for name in atom.variables), default=0)
                term = apply("muli", self.atom(atom), _integer(coefficient))
                groups[depth] = _add(groups.get(depth, _integer(0)), term)
            self.sums[index.terms] = reduce(
                _add, map(groups.__getitem__, sorted(groups)), _integer(0)
            )
        total, constant = self.sums[index.terms], index.constant
        if self.is_family:  # Rows, then columns: one addition each, and no offsets to keep.
            for size, coefficient in monomials(constant):
                total, constant = (
                    _add(total, _integer(size * coefficient)),
                    constant - size * coefficient,
                )
        elif isinstance(constant, Size):
            total, constant = _add(total, _integer(constant - constant.constant)), constant.constant
        return _add(total, _integer(constant))

    def atom(self, atom: Atom) -> Expr:
        match atom:
            case Variable():
                return counter_variable(atom) if atom.name in self.depths else builtin(atom.name)
            case Quotient() | Remainder():
                operand, divisor = self.sum(_require(atom.operand, -(2**32), 2**32)), atom.divisor
                if not is_fixed(divisor):
                    return _divided(operand, atom)[isinstance(atom, Remainder)]
                if isinstance(atom, Quotient):
                    return divide_unsigned(operand, divisor)
                return remainder_unsigned(operand, divisor)
            case Minimum():
                sides = [_require(side, -(2**31), 2**31) for side in (atom.left, atom.right)]
                return apply("minsi", *map(self.sum, sides))
            case Pick():
                selector, result = self.sum(atom.selector), _integer(atom.values[0])
                for number, value in enumerate(atom.values[1:], 1):
                    result = select(
                        compare("eq", selector, _integer(number)), _integer(value), result
                    )
                return result
        raise AssertionError(atom)


def divide_unsigned(value: Expr, divisor: int) -> Expr:
    if divisor.bit_count() == 1:
        return apply("shrui", value, _integer(divisor.bit_length() - 1))
    return apply("divui", value, _integer(divisor))


def remainder_unsigned(value: Expr, divisor: int) -> Expr:
    if divisor.bit_count() == 1:
        return apply("andi", value, _integer(divisor - 1))
    return apply("remui", value, _integer(divisor))


def _divided(value: Expr, atom: Quotient | Remainder) -> tuple[Expr, Expr]:
    """The quotient and the remainder by a run-time size, without a division.

    The reciprocal, in units of 2**-32, is less than one unit off. Rounded up, it gives the right
    quotient of small numbers; rounded down, it gives that or one less.
    """
    is_small = largest(atom.operand.high) * largest(atom.divisor) < 2**32
    rounds_up = is_small and smallest(atom.divisor) > 1
    divisor, reciprocal = _integer(atom.divisor), _integer((2**32 - 1) // atom.divisor + rounds_up)
    quotient = node("high_product", DType.i32, (value, reciprocal))
    rest = apply("subi", value, apply("muli", quotient, divisor))
    if rounds_up:
        return quotient, rest
    # Not a select of two quotients: lavapipe 22 has miscompiled that in a loop with a barrier.
    carry = select(compare("ult", rest, divisor), _integer(0), _integer(1))
    return _add(quotient, carry), apply("minui", rest, apply("subi", rest, divisor))


def _require(index: Index, low: int, end: int) -> Index:
    least, most = smallest(index.low), largest(index.high)
    if least < low or most >= end:
        raise LimitError(
            f"the index {index} runs from {least} to {most}, beyond 32 bits: "
            "split the tensor, for example along its batch"
        )
    return index


@lru_cache(maxsize=4096)
def _integer(value: int) -> Expr:
    if not isinstance(value, Size):
        return const(value, DType.i32)
    terms = [apply("muli", push_constant(it), _integer(c)) for it, c in monomials(value)]
    return reduce(_add, [*terms, _integer(value.constant)])


def _add(left: Expr, right: Expr) -> Expr:
    return apply("addi", left, right)
