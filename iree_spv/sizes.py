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

import itertools
import math
import operator
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import KW_ONLY, dataclass
from functools import cached_property, lru_cache
from typing import TYPE_CHECKING, Any, NoReturn

import numpy as np

from iree_spv.errors import InputError, RangeError

KEY_MARK = "{"  # Every size's key has it, and no other key of an index.
_MAX_LISTED = 2**22  # A symbol with more values is bounded by intervals alone.


@dataclass(frozen=True)
class Dim:
    """The sizes min, min + step, ... up to max. Kernels are chosen for `typical`.

    By default that is the middle of the range.
    """

    min: int
    max: int
    _: KW_ONLY
    step: int = 1
    typical: int | None = None

    def __post_init__(self) -> None:
        for name, value in list(vars(self).items()):
            if isinstance(value, int | np.integer) and not isinstance(value, bool) and value >= 1:
                object.__setattr__(self, name, int(value))
            elif name != "typical" or value is not None:
                raise InputError(f"a range's {name} is {value!r}; give a whole number from 1 on")
        if not self.min <= self.max < 2**31:
            raise InputError(f"a range's max is {self.max}; give one from {self.min} to 2**31 - 1")
        if self.typical is not None and self.typical not in self.values:
            raise InputError(f"the typical size {self.typical} is not among {self.description}")

    @property
    def values(self) -> range:
        return range(self.min, self.max + 1, self.step)

    @property
    def description(self) -> str:
        return f"{self.min} to {self.values[-1]}" + f" in steps of {self.step}" * (self.step > 1)


class Atom:
    """A factor that arithmetic cannot open further, with inclusive bounds."""

    def __init__(self, key: str, low: int, high: int, symbols: frozenset[Symbol]) -> None:
        self.key = key  # Spells the atom out, ranges included: gives equality and a stable order.
        self.low, self.high, self.symbols = low, high, symbols

    def __eq__(self, other: object) -> bool:
        return isinstance(other, Atom) and self.key == other.key

    def __hash__(self) -> int:
        return hash(self.key)

    def __lt__(self, other: Atom) -> bool:
        return self.key < other.key

    def evaluate(self, values: Mapping[str, Any]) -> Any:
        raise NotImplementedError


class Symbol(Atom):
    """A named size. As a factor it counts whole steps, so that coefficients show what divides."""

    def __init__(self, name: str, dim: Dim) -> None:
        self.name, self.dim = name, dim
        self.typical = dim.typical or dim.values[(len(dim.values) - 1) // 2]
        self.key = f"{name!r}{dim.min}..{dim.values[-1]}:{dim.step}@{self.typical}"
        super().__init__(self.key, dim.min // dim.step, dim.values[-1] // dim.step, frozenset())

    @cached_property
    def size(self) -> int:
        return _single(self) * self.dim.step + self.dim.min % self.dim.step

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
        super().__init__(key, min(corners), high, frozenset(symbols(left, right)))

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
        return _least(self.terms) + self.constant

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


def symbol(name: str, dim: Dim) -> int:
    """A size that takes any value of `dim`. The name is any text, unique within a program."""
    return Symbol(name, dim).size if len(dim.values) > 1 else dim.min


def symbols(*sizes: int) -> list[Symbol]:
    """Those that the sizes depend on, in a stable order."""
    atoms = [a for size in sizes if isinstance(size, Size) for m, _ in size.terms for a in m]
    return sorted({it for atom in atoms for it in _symbols_of(atom)})


def integer(value: Any) -> int:
    """A size as it is, and NumPy's integers as Python's."""
    return value if type(value) is Size else int(value)


def is_fixed(*sizes: int) -> bool:
    return Size not in map(type, sizes)


def evaluate(size: int, values: Mapping[str, Any]) -> Any:
    """The value, given each symbol's by its name: an int, an array, or another size."""
    if not isinstance(size, Size):
        return size
    products = (math.prod((a.evaluate(values) for a in m), start=c) for m, c in size.terms)
    return sum(products, size.constant)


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


def minimum(left: int, right: int) -> int:
    if at_most(left, right):
        return left
    if at_most(right, left):
        return right
    return _single(Operation("min", *sorted((left, right), key="{:d}".format)))


def maximum(left: int, right: int) -> int:
    return -minimum(-left, -right)


def divisor(*sizes: int) -> int:
    """A plain int that divides every value of them all: for plain ints, `math.gcd`."""
    if is_fixed(*sizes):
        return math.gcd(*sizes)
    return math.gcd(*[c for size in sizes for _, c in _items(size)])


def gcd(left: int, right: int) -> int:
    """A common divisor of two sizes, of which `left` is positive; of plain ints, the greatest."""
    if is_fixed(left, right):
        return math.gcd(left, right)
    left_part, right_part = left // divisor(left), right // (divisor(right) or 1)
    shared = [it for it in (left_part, right_part) if at_most(1, it)]
    shared = [it for it in shared if left_part % it == 0 == right_part % it]
    return divisor(left, right) * (shared[0] if shared else 1)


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
        return "mul", _size(((monomial[1:], 1),), 0), _single(atom)
    if isinstance(atom, Symbol):
        return "div", atom.size, atom.dim.step
    assert isinstance(atom, Operation)
    return atom.kind, atom.left, atom.right


@contextmanager
def blaming(op: object) -> Iterator[None]:
    """Name `op` as the cause of a `RangeError` that has none yet."""
    try:
        yield
    except RangeError as error:
        error.op = error.op or str(op)
        raise


def _symbols_of(atom: Atom) -> frozenset[Symbol]:
    return frozenset((atom,)) if isinstance(atom, Symbol) else atom.symbols


def _size(terms: _Terms, constant: int) -> int:
    if not terms:
        return constant
    size = Size()
    size.terms, size.constant = terms, constant
    return size


def _single(atom: Atom) -> int:
    return atom.low if atom.low == atom.high else _size((((atom,), 1),), 0)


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
        return whole + _single(Operation("div", rest, right))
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
            shifted = inner.left + (rest - _single(inner)) * inner.right
            return whole + shifted // (inner.right * right)
    return whole + _single(Operation("div", rest, right))


def _unrounded(size: int, kept: int) -> int:
    """An upper bound, with `x` in place of each `x // d * d` whose quotient is not in `kept`."""
    excepted = {atom for monomial, _ in _items(kept) for atom in monomial}
    for monomial, c in _items(size):
        atom = monomial[0] if len(monomial) == 1 and c > 0 else None
        if not isinstance(atom, Operation) or atom.kind != "div" or atom in excepted:
            continue
        if is_fixed(atom.right) and c % atom.right == 0:
            size += c // atom.right * atom.left - c * _single(atom)
    return size


def _divides(lead: Monomial, scale: int, monomial: Monomial, coefficient: int) -> bool:
    return coefficient % scale == 0 and all(monomial.count(a) >= lead.count(a) for a in lead)


def _decide(left: int, right: int) -> bool:
    if at_most(left, right) or at_most(right + 1, left):
        return at_most(left, right)
    error = RangeError(f"it must know while compiling whether {left} <= {right}")
    error.question = left, "<=", right
    raise error


@lru_cache(maxsize=8192)
def _typical(size: Size) -> int:
    return int(evaluate(size, {it.name: it.typical for it in symbols(size)}))


@lru_cache(maxsize=8192)
def _least(terms: _Terms) -> int:
    """A lower bound. Each symbol in turn is tried at all its values, so `w - w // 2 * 2` gets 0."""
    by_excess = _by_excess(terms, None)
    falling = [(c, m) for m, c in by_excess.items() if c < 0 and m]
    best: int = by_excess[()] + sum(c * math.prod(a.high - a.low for a in m) for c, m in falling)
    mixed = [(m[0], c) for m, c in terms if len(m) == 1 < len(m[0].symbols) and len(terms) > 1]
    for atom, c in sorted(mixed, key=lambda term: -len(term[0].key)):  # The outermost first.
        assert isinstance(atom, Operation)
        if (opened := _least_opened(atom, c, _size(terms, 0) - _single(atom) * c)) is not None:
            return max(best, opened)
    alone = {_symbols_of(atom) for monomial, _ in terms for atom in monomial}
    for (one,) in (it for it in alone if len(it) == 1 and falling):
        if len(one.dim.values) <= _MAX_LISTED:
            least = [(m, int(np.min(c))) for m, c in _by_excess(terms, one).items()]
            rest = sum(c * math.prod(_single(a) - a.low for a in m) for m, c in least)
            best = max(best, smallest(rest))
    return best


def _least_opened(atom: Operation, c: int, others: int) -> int | None:
    """A lower bound of `c * atom + others`, from the atom's operands."""
    if atom.kind == "min":
        sides = [smallest(c * side + others) for side in (atom.left, atom.right)]
        return min(sides) if c > 0 else max(sides)
    if not is_fixed(d := atom.right):
        return None
    # x // d is from (x - d + 1) / d to x / d.
    return -(-smallest(c * (atom.left - (d - 1) * (c > 0)) + others * d) // d)


def _by_excess(terms: _Terms, listed: Symbol | None) -> dict[Monomial, Any]:
    """The coefficients once each atom stands for its excess over its bound, which is not negative.

    The atoms of `listed` alone go into the coefficients, which become arrays over its values.
    """
    values = {}
    if listed:
        values[listed.name] = np.arange(listed.dim.min, listed.dim.max + 1, listed.dim.step)
    found: dict[Monomial, Any] = {(): 0}
    for monomial, coefficient in terms:
        others = [atom for atom in monomial if _symbols_of(atom) != {listed}]
        own = math.prod(
            (a.evaluate(values) for a in monomial if a not in others), start=coefficient
        )
        for keeps in itertools.product((False, True), repeat=len(others)):
            kept = tuple(itertools.compress(others, keeps))
            lows = math.prod(atom.low for atom, keep in zip(others, keeps, strict=True) if not keep)
            found[kept] = found.get(kept, 0) + own * lows
    return found
