"""The index algebra: integer expressions that know their bounds.

An `Index` is a constant plus a sum of coefficient * atom, simplified as it is built, so two
indices are compared by looking at their difference. `//` and `%` floor, as in Python. The operand
of a `Quotient` or `Remainder` is never negative, so a shader may divide it unsigned.
"""

from __future__ import annotations

import math
from collections.abc import Iterable, Mapping, Sequence
from functools import cached_property, lru_cache
from typing import Any

import numpy as np


class Atom:
    """A term that the algebra cannot open further, with inclusive bounds."""

    def __init__(self, key: str, low: int, high: int, variables: frozenset[str]) -> None:
        self.key = key  # Spells the atom out, bounds included: gives equality and a stable order.
        self.low = low
        self.high = high
        self.variables = variables

    def __eq__(self, other: object) -> bool:
        return isinstance(other, Atom) and self.key == other.key

    def __hash__(self) -> int:
        return hash(self.key)

    def __repr__(self) -> str:
        match self:
            case Variable():
                return self.name
            case Quotient():
                return f"({_grouped(self.operand)} floordiv {self.divisor})"
            case Remainder():
                return f"({_grouped(self.operand)} mod {self.divisor})"
            case Minimum():
                return f"min({self.left}, {self.right})"
            case Pick():
                return f"{list(self.values)}[{self.selector}]"
        raise AssertionError(self.key)


class Variable(Atom):
    """A loop counter or an id, in `range(extent)`."""

    def __init__(self, name: str, extent: int) -> None:
        super().__init__(f"{name}<{extent}", 0, max(extent - 1, 0), frozenset((name,)))
        self.name = name
        self.extent = extent


class Quotient(Atom):
    """`operand // divisor`."""

    def __init__(self, operand: Index, divisor: int) -> None:
        low, high = operand.low // divisor, operand.high // divisor
        super().__init__(f"({operand.key})/{divisor}", low, high, operand.variables)
        self.operand = operand
        self.divisor = divisor


class Remainder(Atom):
    """`operand % divisor`."""

    def __init__(self, operand: Index, divisor: int) -> None:
        super().__init__(f"({operand.key})%{divisor}", 0, divisor - 1, operand.variables)
        self.operand = operand
        self.divisor = divisor

    @cached_property
    def quotient(self) -> Index:
        return self.operand // self.divisor


class Minimum(Atom):
    """The lesser of two indices."""

    def __init__(self, left: Index, right: Index) -> None:
        low, high = min(left.low, right.low), min(left.high, right.high)
        variables = left.variables | right.variables
        super().__init__(f"min({left.key},{right.key})", low, high, variables)
        self.left = left
        self.right = right


class Pick(Atom):
    """`values[selector]`; the selector is always in range."""

    def __init__(self, selector: Index, values: tuple[int, ...]) -> None:
        super().__init__(f"{values}[{selector.key}]", min(values), max(values), selector.variables)
        self.selector = selector
        self.values = values


class Index:
    """`constant + sum(coefficient * atom)`. Build one with `variable`, `as_index` and operators."""

    def __init__(self, terms: tuple[tuple[Atom, int], ...] = (), constant: int = 0) -> None:
        self.terms = terms
        self.constant = low = high = constant
        for atom, coefficient in terms:
            low += coefficient * (atom.low if coefficient > 0 else atom.high)
            high += coefficient * (atom.high if coefficient > 0 else atom.low)
        self.low = low
        self.high = high
        self.key = "".join([f"{c}*{atom.key}+" for atom, c in terms]) + str(constant)

    def __eq__(self, other: object) -> bool:
        return isinstance(other, Index) and self.key == other.key

    def __hash__(self) -> int:
        return hash(self.key)

    def __repr__(self) -> str:
        """The index in the syntax of MLIR's affine expressions, where they can say it."""
        parts = [(c, f"{atom}" if abs(c) == 1 else f"{atom} * {abs(c)}") for atom, c in self.terms]
        parts.sort(key=lambda part: -part[0])
        if self.constant or not parts:
            parts.append((self.constant, str(abs(self.constant))))
        text = "".join(f" {'-' if sign < 0 else '+'} {part}" for sign, part in parts)
        return text[3:] if text[1] == "+" else "-" + text[3:]

    @property
    def variables(self) -> frozenset[str]:
        return frozenset().union(*[atom.variables for atom, _ in self.terms])

    @property
    def divisor(self) -> int:
        """A number that divides every value of `self - self.constant`; 0 for a constant."""
        return math.gcd(*[coefficient for _, coefficient in self.terms])

    @property
    def is_linear(self) -> bool:
        return all(isinstance(atom, Variable) for atom, _ in self.terms)

    @property
    def name(self) -> str | None:
        """The variable's name, if the index is a bare variable."""
        match self.terms, self.constant:
            case ((Variable() as atom, 1),), 0:
                return atom.name
        return None

    def coefficient(self, name: str) -> int:
        """The coefficient of a variable's linear term."""
        return sum(c for atom, c in self.terms if isinstance(atom, Variable) and atom.name == name)

    def stride(self, name: str) -> int:
        """How far the index moves when one variable goes from 0 to 1, the others being 0."""
        origin = dict.fromkeys(self.variables, 0)
        return abs(int(self.evaluate(origin | {name: 1}) - self.evaluate(origin)))

    def is_within(self, extent: int) -> bool:
        """Whether the bounds prove `0 <= self < extent`."""
        return self.low >= 0 and self.high < extent

    def __add__(self, other: Index | int) -> Index:
        if isinstance(other, Index):
            return weighted_sum(((self, 1), (other, 1)))
        return Index(self.terms, self.constant + int(other)) if other else self

    __radd__ = __add__

    def __mul__(self, factor: int) -> Index:
        factor = int(factor)
        if factor == 0:
            return Index()
        return Index(tuple((atom, c * factor) for atom, c in self.terms), self.constant * factor)

    __rmul__ = __mul__

    def __neg__(self) -> Index:
        return self * -1

    def __sub__(self, other: Index | int) -> Index:
        return self + -other

    def __rsub__(self, other: int) -> Index:
        return -self + other

    def __floordiv__(self, divisor: int) -> Index:
        if divisor == 1:
            return self
        whole, rest = self._split(divisor)
        if rest.high < divisor:
            return whole
        if factored := rest._factor(divisor):
            factor, coarse, _ = factored
            return whole + coarse // (divisor // factor)
        for inner, c in rest.terms:
            # One division for two, so that `x // a // b` and `x // (a * b)` are the same atom.
            if isinstance(inner, Quotient) and c == 1 and rest.high * inner.divisor < 2**30:
                others = Index(tuple(t for t in rest.terms if t[0] != inner), rest.constant)
                shifted = inner.operand + others * inner.divisor
                return whole + shifted // (inner.divisor * divisor)
        match rest.terms:
            case ((Remainder() as inner, 1),) if not rest.constant and inner.divisor % divisor == 0:
                return whole + inner.operand // divisor % (inner.divisor // divisor)
        return whole + _single(Quotient(rest, divisor))

    def __mod__(self, divisor: int) -> Index:
        _, rest = self._split(divisor)
        if rest.high < divisor:
            return rest
        if factored := rest._factor(divisor):
            factor, coarse, fine = factored
            return coarse % (divisor // factor) * factor + fine
        for atom, c in rest.terms:
            if isinstance(atom, Remainder) and c * atom.divisor % divisor == 0:
                others = Index(tuple(term for term in rest.terms if term[0] != atom), rest.constant)
                return (others + atom.operand * c) % divisor
        return _single(Remainder(rest, divisor))

    def _split(self, divisor: int) -> tuple[Index, Index]:
        """`whole` and `rest` with `self == whole * divisor + rest`, `0 <= rest.low < divisor`."""
        if divisor <= 0:
            raise ValueError(f"an index is divided by {divisor}")
        divisor = int(divisor)
        whole = tuple([(atom, c // divisor) for atom, c in self.terms if c % divisor == 0])
        left = tuple([term for term in self.terms if term[1] % divisor])
        rest = Index(left, self.constant) if whole else self
        carry = rest.low // divisor
        return Index(whole, carry), rest - carry * divisor

    def _factor(self, divisor: int) -> tuple[int, Index, Index] | None:
        """A factor of `divisor` with `self == coarse * factor + fine` and `0 <= fine < factor`."""
        factor = divisor
        for _, coefficient in sorted(self.terms, key=lambda term: -abs(term[1])):
            factor = math.gcd(factor, coefficient)
            if factor == 1:
                break
            coarse, fine = self._split(factor)
            if fine.high < factor:
                return factor, coarse, fine
        return None

    def substitute(self, values: Mapping[str, Index]) -> Index:
        """Replace variables by name, all at once, and simplify again."""
        kept, parts, constant = [], [], self.constant
        for term in self.terms:
            atom, coefficient = term
            if atom.variables.isdisjoint(values):
                kept.append(term)
            elif (value := _substitute(atom, values)).terms:
                parts.append((value, coefficient))
            else:
                constant += value.constant * coefficient
        if len(kept) == len(self.terms):
            return self
        rest = Index(tuple(kept), constant)
        return weighted_sum([(rest, 1), *parts]) if parts else rest

    def evaluate(self, values: Mapping[str, Any]) -> Any:
        """The value for integers, or for NumPy arrays that broadcast together."""
        return sum((c * _evaluate(atom, values) for atom, c in self.terms), self.constant)


@lru_cache(maxsize=1024)
def variable(name: str, extent: int) -> Index:
    """A variable in `range(extent)`. It stays a variable even when the extent is 1."""
    return _single(Variable(name, int(extent)))


def as_index(value: Index | int) -> Index:
    return value if isinstance(value, Index) else _constant(int(value))


@lru_cache(maxsize=1024)
def _constant(value: int) -> Index:
    return Index((), value)


def minimum(left: Index | int, right: Index | int) -> Index:
    left, right = as_index(left), as_index(right)
    difference = left - right
    if difference.high <= 0:
        return left
    if difference.low >= 0:
        return right
    return _single(Minimum(left, right))


def maximum(left: Index | int, right: Index | int) -> Index:
    return -minimum(-left, -right)


def pick(selector: Index, values: Sequence[int]) -> Index:
    """`values[selector]`: linear where the values are evenly spaced."""
    if not selector.terms:
        return as_index(values[selector.constant])
    offsets = [value - values[0] for value in values]
    step = math.gcd(*offsets)
    if step == 0:
        return as_index(values[0])
    if all(offset == i * offsets[1] for i, offset in enumerate(offsets)):
        return selector * offsets[1] + values[0]
    return _single(Pick(selector, tuple(offset // step for offset in offsets))) * step + values[0]


def weighted_sum(parts: Iterable[tuple[Index, int]], constant: int = 0) -> Index:
    """`constant + sum(index * weight)`, with quotients and remainders joined where they meet."""
    terms: dict[Atom, int] = {}
    for index, weight in parts:
        constant += index.constant * weight
        for atom, coefficient in index.terms:
            terms[atom] = terms.get(atom, 0) + coefficient * weight
    ordered = sorted([term for term in terms.items() if term[1]], key=lambda term: term[0].key)
    return _join_digits(Index(tuple(ordered), constant))


def ceil_div(number: int, divisor: int) -> int:
    return -(-number // divisor)


def round_up(number: int, step: int) -> int:
    return ceil_div(number, step) * step


def strides(shape: Sequence[int]) -> tuple[int, ...]:
    """Row-major strides, in elements."""
    return tuple(math.prod(shape[axis + 1 :]) for axis in range(len(shape)))


def linearize(indices: Sequence[Index], shape: Sequence[int]) -> Index:
    return weighted_sum(zip(indices, strides(shape), strict=True))


def delinearize(flat: Index, shape: Sequence[int]) -> tuple[Index, ...]:
    """Undo `linearize`. The first index that can vary is not wrapped, so an overrun shows there."""
    if 0 in shape:
        return (Index(),) * len(shape)
    first = next((axis for axis, extent in enumerate(shape) if extent > 1), 0)
    return tuple(
        flat // stride if axis == first else flat // stride % extent
        for axis, (extent, stride) in enumerate(zip(shape, strides(shape), strict=True))
    )


def _single(atom: Atom) -> Index:
    return Index(((atom, 1),))


def _grouped(index: Index) -> str:
    return str(index) if index.name else f"({index})"


def _join_digits(index: Index) -> Index:
    """Use `x % d + d * (x // d) == x` and `x % d + d * (x // d % e) == x % (d * e)`."""
    for digit, weight in index.terms:
        if not isinstance(digit, Remainder):
            continue
        for upper, upper_weight in index.terms:
            if upper_weight != weight * digit.divisor or isinstance(upper, Variable):
                continue
            if digit.quotient.terms == ((upper, 1),):
                joined = digit.operand - digit.quotient.constant * digit.divisor
            elif isinstance(upper, Remainder) and digit.quotient % upper.divisor == _single(upper):
                joined = digit.operand % (digit.divisor * upper.divisor)
            else:
                continue
            others = tuple(term for term in index.terms if term[0] not in (digit, upper))
            return Index(others, index.constant) + joined * weight
    return index


def _substitute(atom: Atom, values: Mapping[str, Index]) -> Index:
    match atom:
        case Variable():
            return values[atom.name]
        case Quotient():
            return atom.operand.substitute(values) // atom.divisor
        case Remainder():
            return atom.operand.substitute(values) % atom.divisor
        case Minimum():
            return minimum(atom.left.substitute(values), atom.right.substitute(values))
        case Pick():
            return pick(atom.selector.substitute(values) % len(atom.values), atom.values)
    raise AssertionError(atom.key)


def _evaluate(atom: Atom, values: Mapping[str, Any]) -> Any:
    match atom:
        case Variable():
            return values[atom.name]
        case Quotient():
            return atom.operand.evaluate(values) // atom.divisor
        case Remainder():
            return atom.operand.evaluate(values) % atom.divisor
        case Minimum():
            return np.minimum(atom.left.evaluate(values), atom.right.evaluate(values))
        case Pick():
            return np.asarray(atom.values)[atom.selector.evaluate(values)]
    raise AssertionError(atom.key)
