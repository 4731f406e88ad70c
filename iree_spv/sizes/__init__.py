"""Sizes that are known only at run time: polynomials over symbols, which know their bounds.

A `Size` stands wherever an int does, and arithmetic that leaves no symbol gives a plain int. So
most code need not know of it. What has no one answer over the whole range is a `RangeError`:

    w = symbol("w", Dim(32, 1280, step=32))
    w % 8           0
    w // 2 * 2 == w True. `==` asks whether two sizes are the same expression
    w >= 32         True
    w > 64          RangeError, as are int(w), range(w), w / 2 and min(w, 64)

Ask `at_most` for a proof, `typical` for a matter of speed, and `largest` for a limit.
"""

from __future__ import annotations

import math
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from functools import lru_cache
from typing import Any

from iree_spv.errors import InputError, RangeError
from iree_spv.sizes.dim import Dim
from iree_spv.sizes.polynomial import (
    KEY_MARK,
    Operation,
    Size,
    Symbol,
    at_most,
    bounds,
    divisor,
    evaluate,
    is_fixed,
    largest,
    maximum,
    minimum,
    monomials,
    smallest,
    split,
    symbols,
)

__all__ = [
    "KEY_MARK",
    "Dim",
    "Operation",
    "Size",
    "Symbol",
    "at",
    "at_most",
    "blaming",
    "bounds",
    "divisor",
    "evaluate",
    "gcd",
    "integer",
    "is_fixed",
    "largest",
    "maximum",
    "minimum",
    "monomials",
    "read_off",
    "same",
    "same_shape",
    "smallest",
    "split",
    "symbol",
    "symbols",
    "typical",
]


def symbol(name: str, dim: Dim) -> int:
    """A size that takes any value of `dim`. The name is any text, unique within a program."""
    return Symbol(name, dim).size if len(dim.values) > 1 else dim.min


def integer(value: Any) -> int:
    """A size as it is, and NumPy's integers as Python's."""
    return value if type(value) is Size else int(value)


def read_off(shapes: Iterable[Iterable[int]], given: Iterable[Iterable[int]]) -> dict[str, int]:
    """The value of each symbol, from the first axis of `shapes` that is just that symbol."""
    values: dict[str, int] = {}
    for shape, actual in zip(shapes, given, strict=False):
        for size, n in zip(shape, actual, strict=False):
            for it in symbols(size):
                if it.size == size and values.setdefault(it.name, n) not in it.dim.values:
                    raise InputError(f"{it.name} is {n}, not {it.dim.description}")
    return values


def at(values: Mapping[str, int] | None) -> Callable[[int], int]:
    """`evaluate` for these values, or `typical`."""
    return typical if values is None else lambda size: evaluate(size, values)


def typical(size: int) -> int:
    return _typical(size) if isinstance(size, Size) else size


def same(left: int, right: int) -> bool:
    """Whether two sizes are equal, for an op that fails if they are not.

    If they may be, the `RangeError` lets frontend/fitting.py keep only the sizes where they are.
    """
    if left == right or (at_most(left, right) and at_most(right, left)):
        return True
    if at_most(left + 1, right) or at_most(right + 1, left):
        return False
    error = RangeError(f"it needs {left} to equal {right}")
    error.question = left, "==", right
    raise error


def same_shape(left: Sequence[int], right: Sequence[int]) -> bool:
    return len(left) == len(right) and all(map(same, left, right))


def gcd(left: int, right: int) -> int:
    """A common divisor of two sizes, of which `left` is positive; of plain ints, the greatest."""
    if is_fixed(left, right):
        return math.gcd(left, right)
    left_part, right_part = left // divisor(left), right // (divisor(right) or 1)
    shared = [it for it in (left_part, right_part) if at_most(1, it)]
    shared = [it for it in shared if left_part % it == 0 == right_part % it]
    return divisor(left, right) * (shared[0] if shared else 1)


@contextmanager
def blaming(op: object) -> Iterator[None]:
    """Name `op` as the cause of a `RangeError` that has none yet."""
    try:
        yield
    except RangeError as error:
        error.op = error.op or str(op)
        raise


@lru_cache(maxsize=8192)
def _typical(size: Size) -> int:
    return int(evaluate(size, {it.name: it.typical for it in symbols(size)}))
