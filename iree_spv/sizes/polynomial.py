"""`Size` and its arithmetic, which keeps one normal form, so that equal sizes look alike."""

from __future__ import annotations

import math
import operator
from collections.abc import Iterable, Mapping
from functools import cached_property, lru_cache
from typing import TYPE_CHECKING, Any, NoReturn

import numpy as np

from iree_spv.errors import RangeError
from iree_spv.sizes.bounding import least
from iree_spv.sizes.dim import Dim

KEY_MARK = "{"  # Every size's key has it, and no other key of an index.


class Atom:
    """A factor that arithmetic cannot open further, with inclusive bounds."""

    def __init__(self, key: str, low: int, high: int) -> None:
        self.key = key  # Spells the atom out, ranges included: gives equality and a stable order.
        self.low, self.high = low, high

    def __eq__(self, other: object) -> bool:
        return isinstance(other, Atom) and self.key == other.key

    def __hash__(self) -> int:
        return hash(self.key)

    def __lt__(self, other: Atom) -> bool:
        return self.key < other.key

    @property
    def factor(self) -> int:
        """The size that is just this atom."""
        return self.low if self.low == self.high else _size((((self,), 1),), 0)

    @property
    def symbols(self) -> frozenset[Symbol]:
        raise NotImplementedError

    def evaluate(self, values: Mapping[str, Any]) -> Any:
        raise NotImplementedError


class Symbol(Atom):
    """A named size. As a factor it counts whole steps, so that coefficients show what divides."""

    def __init__(self, name: str, dim: Dim) -> None:
        self.name, self.dim = name, dim
        self.typical = dim.typical or dim.values[(len(dim.values) - 1) // 2]
        self.key = f"{name!r}{dim.min}..{dim.values[-1]}:{dim.step}@{self.typical}"
        super().__init__(self.key, dim.min // dim.step, dim.values[-1] // dim.step)

    @property
    def symbols(self) -> frozenset[Symbol]:
        return frozenset((self,))

    @cached_property
    def size(self) -> int:
        return self.factor * self.dim.step + self.dim.min % self.dim.step

    def evaluate(self, values: Mapping[str, Any]) -> Any:
        return values[self.name] // self.dim.step

    def __repr__(self) -> str:
        return self.name if self.dim.step == 1 else f"({self.name} // {self.dim.step})"


class Operation(Atom):
    """`left // right` for "div", where `right` is positive, or the lesser of the two for "min"."""

    def __init__(self, kind: str, left: int, right: int) -> None:
        self.kind, self.left, self.right = kind, left, right
        function = operator.floordiv if kind == "div" else min
        corners = [function(a, b) for a in bounds(left) for b in bounds(right)]
        key, high = f"{kind}({left:d},{right:d})", max(corners)
        if kind == "div" and not is_fixed(right) and (above := _unrounded(left, right)) != left:
            high = min(high, largest(above // right))  # As for whole tiles of h * w, over w.
        super().__init__(key, min(corners), high)

    @cached_property
    def symbols(self) -> frozenset[Symbol]:
        return frozenset(symbols(self.left, self.right))

    def evaluate(self, values: Mapping[str, Any]) -> Any:
        left, right = evaluate(self.left, values), evaluate(self.right, values)
        if self.kind == "div":
            return left // right
        is_array = isinstance(left, np.ndarray) or isinstance(right, np.ndarray)
        return np.minimum(left, right) if is_array else minimum(left, right)

    def __repr__(self) -> str:
        if self.kind == "min":
            return f"min({self.left}, {self.right})"
        left, right = (f"({it})" if " " in str(it) else it for it in (self.left, self.right))
        return f"({left} // {right})"


Monomial = tuple[Atom, ...]  # A sorted product; the empty one is 1.
_Terms = tuple[tuple[Monomial, int], ...]

if TYPE_CHECKING:
    _Integer = int
else:  # No true int: then range(), NumPy and the like would take its value without asking.
    _Integer = object


class Size(_Integer):
    """`constant + sum(coefficient * monomial)`. Build one with `symbol` and operators."""

    terms: _Terms  # Never empty. The highest degree comes first.
    constant: int
    __array_ufunc__ = None  # NumPy's scalars leave their arithmetic with a size to the size.

    @cached_property
    def key(self) -> str:
        parts = [f"{c}{''.join(f'[{atom.key}]' for atom in m)}+" for m, c in self.terms]
        return f"{KEY_MARK}{''.join(parts)}{self.constant}}}"

    @cached_property
    def low(self) -> int:
        return least(_size(self.terms, 0)) + self.constant

    def __eq__(self, other: object) -> bool:
        return isinstance(other, Size) and self.key == other.key

    def __ne__(self, other: object) -> bool:
        return not self == other

    def __hash__(self) -> int:
        return hash(self.key)

    def __repr__(self) -> str:
        text = ""
        for monomial, c in _items(self):
            factors = []
            for atom in monomial:
                is_whole = isinstance(atom, Symbol) and atom.dim.min % atom.dim.step == 0
                if is_whole and isinstance(atom, Symbol) and c % atom.dim.step == 0:
                    factors.append(atom.name)
                    c //= atom.dim.step
                else:
                    factors.append(str(atom))
            factors += [str(abs(c))] * (abs(c) != 1 or not factors)
            text += f" {'-' if c < 0 else '+'} {' * '.join(factors)}"
        return text[3:] if text[1] == "+" else "-" + text[3:]

    def __format__(self, spec: str) -> str:
        """With "d", as an int's digits do, the text tells the size from every other."""
        return self.key if spec == "d" else repr(self)

    def __add__(self, other: int) -> int:
        if isinstance(other, Size):
            return _total(self, other)
        if isinstance(other, int | np.integer):
            return _total(self, int(other))
        return self._foreign(other)

    def __mul__(self, other: int) -> int:
        if not isinstance(other, Size | int | np.integer):
            return self._foreign(other)
        return _product(self, other if isinstance(other, Size) else int(other))

    __radd__, __rmul__ = __add__, __mul__

    def __neg__(self) -> int:
        return self * -1

    def __abs__(self) -> int:
        return maximum(self, -self)

    def __sub__(self, other: int) -> int:
        return self + -other

    def __rsub__(self, other: int) -> int:
        return -self + other

    def __floordiv__(self, other: int) -> int:
        return _quotient(self, _operand(other))

    def __rfloordiv__(self, other: int) -> int:
        return _quotient(_operand(other), self)

    def __mod__(self, other: int) -> int:
        return self - self // other * other

    def __rmod__(self, other: int) -> int:
        return other - other // self * self

    def __divmod__(self, other: int) -> tuple[int, int]:
        return self // other, self % other

    def __rdivmod__(self, other: int) -> tuple[int, int]:
        return other // self, other % self

    def __le__(self, other: int) -> bool:
        return _decide(self, _operand(other))

    def __ge__(self, other: int) -> bool:
        return _decide(_operand(other), self)

    def __lt__(self, other: int) -> bool:
        return not self >= other

    def __gt__(self, other: int) -> bool:
        return not self <= other

    def __bool__(self) -> bool:
        return self > 0 or self < 0

    def _refuse(self, *_: Any, **__: Any) -> NoReturn:
        raise RangeError(f"it needs the value of {self} while compiling")

    def _foreign(self, other: object) -> Any:
        """An index takes a size as its operand, but no float, array or list can."""
        is_data = isinstance(other, float | np.generic | np.ndarray | list | tuple | str)
        return self._refuse() if is_data else NotImplemented

    if not TYPE_CHECKING:
        __index__ = __int__ = __float__ = __array__ = __round__ = bit_length = bit_count = _refuse
        __truediv__ = __rtruediv__ = __pow__ = __rpow__ = __and__ = __or__ = _refuse


def symbols(*sizes: int) -> list[Symbol]:
    """Those that the sizes depend on, in a stable order."""
    atoms = [a for size in sizes if isinstance(size, Size) for m, _ in size.terms for a in m]
    return sorted({it for atom in atoms for it in atom.symbols})


def is_fixed(*sizes: int) -> bool:
    return Size not in map(type, sizes)


def evaluate(size: int, values: Mapping[str, Any]) -> Any:
    """The value, given each symbol's by its name: an int, an array, or another size."""
    if not isinstance(size, Size):
        return size
    products = (math.prod((a.evaluate(values) for a in m), start=c) for m, c in size.terms)
    return sum(products, size.constant)


def bounds(size: int) -> tuple[int, int]:
    """No value lies outside these. They are exact for a sum of products of extents."""
    return smallest(size), largest(size)


def smallest(size: int) -> int:
    return size.low if isinstance(size, Size) else size


def largest(size: int) -> int:
    return -smallest(-size) if isinstance(size, Size) else size


def at_most(left: int, right: int) -> bool:
    """Whether `left <= right` is proved for every value of the symbols."""
    room = right - left
    return (room.low if type(room) is Size else room) >= 0


def minimum(left: int, right: int) -> int:
    if at_most(left, right):
        return left
    if at_most(right, left):
        return right
    return Operation("min", *sorted((left, right), key="{:d}".format)).factor


def maximum(left: int, right: int) -> int:
    return -minimum(-left, -right)


def divisor(*sizes: int) -> int:
    """A plain int that divides every value of them all: for plain ints, `math.gcd`."""
    if is_fixed(*sizes):
        return math.gcd(*sizes)
    return math.gcd(*[c for size in sizes for _, c in _items(size)])


def monomials(size: int) -> list[tuple[int, int]]:
    """Pairs of a size and its coefficient, which add up to all but a plain int."""
    return [(_size(((m, 1),), 0), c) for m, c in size.terms] if isinstance(size, Size) else []


def split(size: Size) -> Symbol | tuple[str, int, int]:
    """The symbol that the size is, or its last step: "add", "mul", "div" or "min", and operands.

    Followed down to plain ints, this gives the rows of a table. "div" floors, by a positive number.
    """
    (monomial, coefficient), *others = size.terms
    atom = monomial[0]
    if isinstance(atom, Symbol) and size == atom.size:
        return atom
    if others or size.constant:
        last = size.constant or _size((others[-1],), 0)
        return "add", size - last, last
    if coefficient != 1:
        return "mul", _size(((monomial, 1),), 0), coefficient
    if len(monomial) > 1:
        return "mul", _size(((monomial[1:], 1),), 0), atom.factor
    if isinstance(atom, Symbol):
        return "div", atom.size, atom.dim.step
    assert isinstance(atom, Operation)
    return atom.kind, atom.left, atom.right


def _size(terms: _Terms, constant: int) -> int:
    if not terms:
        return constant
    size = Size()
    size.terms, size.constant = terms, constant
    return size


def _operand(value: Any) -> int:
    if not isinstance(value, Size | int | np.integer):
        raise RangeError(f"it would combine a size with {value!r} while compiling")
    return value if isinstance(value, Size) else int(value)


def _items(size: int) -> _Terms:
    terms, constant = (size.terms, size.constant) if isinstance(size, Size) else ((), size)
    return (*terms, ((), constant)) if constant else terms


def _sum(items: Iterable[tuple[Monomial, int]]) -> int:
    total: dict[Monomial, int] = {}
    for monomial, coefficient in items:
        total[monomial] = total.get(monomial, 0) + coefficient
    constant = total.pop((), 0)
    terms = [term for term in total.items() if term[1]]
    return _size(tuple(sorted(terms, key=lambda term: (-len(term[0]), term[0]))), constant)


@lru_cache(maxsize=8192)
def _total(left: int, right: int) -> int:
    return _sum((*_items(left), *_items(right)))


@lru_cache(maxsize=8192)
def _product(left: int, right: int) -> int:
    return _sum((tuple(sorted(m + n)), c * d) for m, c in _items(left) for n, d in _items(right))


@lru_cache(maxsize=8192)
def _quotient(left: int, right: int) -> int:
    if right <= 0:
        return _quotient(-left, -right) if right else 0 // right
    # Long division: left == whole * right + rest.
    (lead, scale), whole, rest = _items(right)[0], 0, left
    while term := next((it for it in _items(rest) if _divides(lead, scale, *it)), None):
        factors = list(term[0])
        for atom in lead:
            factors.remove(atom)
        part = _sum([(tuple(factors), term[1] // scale)])
        whole, rest = whole + part, rest - part * right
    for carry in (0, -1):
        if at_most(carry * right, rest) and at_most(rest + 1, (carry + 1) * right):
            return whole + carry
    if isinstance(right, Size):
        return whole + Operation("div", rest, right).factor
    if not isinstance(rest, Size):
        return whole + rest // right
    if rest.terms[0][1] < 0:  # So `-(-x // 2)` and `(x + 1) // 2` are the same atom.
        return whole - (right - 1 - rest) // right
    carry, constant = divmod(rest.constant, right)
    common = math.gcd(right, *[c for _, c in rest.terms])
    rest = _size(tuple((m, c // common) for m, c in rest.terms), constant // common)
    whole, right = whole + carry, right // common
    for monomial, c in _items(rest):
        # One division for two, so that `x // a // b` and `x // (a * b)` are the same atom.
        inner = monomial[0] if len(monomial) == c == 1 else None
        if isinstance(inner, Operation) and inner.kind == "div" and is_fixed(inner.right):
            shifted = inner.left + (rest - inner.factor) * inner.right
            return whole + shifted // (inner.right * right)
    return whole + Operation("div", rest, right).factor


def _unrounded(size: int, kept: int) -> int:
    """An upper bound, with `x` in place of each `x // d * d` whose quotient is not in `kept`."""
    excepted = {atom for monomial, _ in _items(kept) for atom in monomial}
    for monomial, c in _items(size):
        atom = monomial[0] if len(monomial) == 1 and c > 0 else None
        if not isinstance(atom, Operation) or atom.kind != "div" or atom in excepted:
            continue
        if is_fixed(atom.right) and c % atom.right == 0:
            size += c // atom.right * atom.left - c * atom.factor
    return size


def _divides(lead: Monomial, scale: int, monomial: Monomial, coefficient: int) -> bool:
    return coefficient % scale == 0 and all(monomial.count(a) >= lead.count(a) for a in lead)


def _decide(left: int, right: int) -> bool:
    if at_most(left, right) or at_most(right + 1, left):
        return at_most(left, right)
    error = RangeError(f"it must know while compiling whether {left} <= {right}")
    error.question = left, "<=", right
    raise error
