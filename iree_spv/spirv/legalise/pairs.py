"""64-bit integers as (low, high) pairs of words, for targets without them."""

from __future__ import annotations

from typing import TypeAlias

from iree_spv.dtypes import DType
from iree_spv.ir.expr import Expr, node
from iree_spv.spirv.legalise.notation import Term, integer
from iree_spv.spirv.legalise.registers import held, words

Pair: TypeAlias = tuple[Term, Term]


def rule(value: Expr) -> Expr:
    op, dtype = value.op, value.args[0].dtype
    a, b = pair(value.args[0]), pair(value.args[-1])
    match op:
        case "cmpi":
            return _compare(value.attr, a, b).expr
        case "andi" | "ori" | "xori":
            result = (a[0].apply(op, b[0]), a[1].apply(op, b[1]))
        case "addi":
            low = a[0] + b[0]
            result = (low, a[1] + b[1] + _bit(low < a[0]))
        case "subi":
            result = _subtract(a, b)
        case "muli":
            result = (a[0] * b[0], high_product(a[0], b[0]) + a[0] * b[1] + a[1] * b[0])
        case "shli" | "shrui" | "shrsi":
            result = shift(op, a, b[0])
        case "ctpop":
            result = (a[0].apply(op) + a[1].apply(op), integer(0))
        case "divui" | "remui":
            result = _divide(a, b)[op == "remui"]
        case "divsi":
            left, right = map(Term, value.args)
            quotient = abs(left).apply("divui", abs(right))
            return (a[1] ^ b[1]).compare("slt", 0).pick(-quotient, quotient).expr
        case _:
            raise AssertionError(op)
    return held(dtype, *result)


def pair(value: Expr) -> Pair:
    low, high = words(value)
    return low, high


def high_product(a: Term, b: Term) -> Term:
    return Term(node("high_product", DType.i32, (a.expr, b.expr)))


def choose(condition: Term, chosen: Pair, otherwise: Pair) -> Pair:
    return condition.pick(chosen[0], otherwise[0]), condition.pick(chosen[1], otherwise[1])


def shift(op: str, value: Pair, amount: Term) -> Pair:
    """Bits cross between the words in two steps, since a shift by 32 is undefined."""
    (low, high), near, small = value, amount & 31, (amount & 32).equals(0)
    if op == "shli":
        crossing = (low >> 1) >> (31 - near)
        return choose(small, (low << near, (high << near) | crossing), (integer(0), low << near))
    crossing, moved = (high << 1) << (31 - near), high.apply(op, near)
    fill = high.apply(op, 31) if op == "shrsi" else integer(0)
    return choose(small, ((low >> near) | crossing, moved), (moved, fill))


def _bit(condition: Term) -> Term:
    return condition.pick(integer(1), 0)


def _subtract(a: Pair, b: Pair) -> Pair:
    return a[0] - b[0], a[1] - b[1] - _bit(a[0] < b[0])


def _compare(predicate: str, a: Pair, b: Pair) -> Term:
    if predicate in ("eq", "ne"):
        return ((a[0] ^ b[0]) | (a[1] ^ b[1])).compare(predicate, 0)
    by_low, by_high = a[0].compare("u" + predicate[1:], b[0]), a[1].compare(predicate, b[1])
    return a[1].equals(b[1]).pick(by_low, by_high)


def _divide(a: Pair, b: Pair) -> tuple[Pair, Pair]:
    """Unsigned quotient and remainder: the high word by one division, the low one bit by bit."""
    zero, short = integer(0), b[1].equals(0)
    upper = short.pick(a[1].apply("divui", b[0].apply("maxui", 1)), 0)
    rest, lower = (a[1] - upper * b[0], zero), zero
    # Before each step `rest` has at most 63 bits: it is no more than the dividend's bits so far.
    for bit in range(31, -1, -1):
        low, high = shift("shli", rest, integer(1))
        rest = (low | ((a[0] >> bit) & 1), high)
        fits = _compare("uge", rest, b)
        rest, lower = (
            choose(fits, _subtract(rest, b), rest),
            lower | fits.pick(integer(1 << bit), 0),
        )
    return (lower, upper), rest
