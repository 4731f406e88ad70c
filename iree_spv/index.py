"""The index algebra: integer expressions that know their bounds.

An `Index` is a constant plus a sum of coefficient * atom, simplified as it is built, so two
indices are compared by looking at their difference. `//` and `%` floor, as in Python. The operand
of a `Quotient` or `Remainder` is never negative, so a shader may divide it unsigned.

Extents, coefficients, constants and divisors may be run-time sizes. Bounds are then sizes too:
`h * W + w` is at most `H * W - 1`. Nothing is simplified unless that holds over the whole range.
"""

from __future__ import annotations

import math
from collections.abc import Callable, Iterable, Mapping, Sequence
from functools import cached_property, lru_cache
from typing import Any

import numpy as np

from iree_spv import sizes
from iree_spv.sizes import Size, at_most, integer, largest, typical

_NONE: frozenset[str] = frozenset()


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
        super().__init__(f"{name}<{extent:d}", 0, sizes.maximum(extent - 1, 0), frozenset((name,)))
        self.name = name
        self.extent = extent


class Quotient(Atom):
    """`operand // divisor`."""

    def __init__(self, operand: Index, divisor: int) -> None:
        low, high = operand.low // divisor, operand.high // divisor
        super().__init__(f"({operand.key})/{divisor:d}", low, high, operand.variables)
        self.operand = operand
        self.divisor = divisor


class Remainder(Atom):
    """`operand % divisor`."""

    def __init__(self, operand: Index, divisor: int) -> None:
        super().__init__(f"({operand.key})%{divisor:d}", 0, divisor - 1, operand.variables)
        self.operand = operand
        self.divisor = divisor

    @cached_property
    def quotient(self) -> Index:
        return self.operand // self.divisor


class Minimum(Atom):
    """The lesser of two indices."""

    def __init__(self, left: Index, right: Index) -> None:
        low, high = sizes.minimum(left.low, right.low), sizes.minimum(left.high, right.high)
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

    __slots__ = ("_sum", "constant", "high", "key", "low", "name", "terms", "variables")

    def __init__(self, terms: tuple[tuple[Atom, int], ...] = (), constant: int = 0) -> None:
        self.terms = terms
        self.constant = low = high = constant
        key, variables = "", _NONE
        for atom, coefficient in terms:
            variables = variables | atom.variables if variables else atom.variables
            if type(coefficient) is Size:  # Its sign may differ from size to size.
                falling = sizes.minimum(coefficient, 0) * (atom.high - atom.low)
                low += coefficient * atom.low + falling
                high += coefficient * atom.high - falling
                key += f"{coefficient.key}*{atom.key}+"
            else:
                low += coefficient * (atom.low if coefficient > 0 else atom.high)
                high += coefficient * (atom.high if coefficient > 0 else atom.low)
                key += f"{coefficient}*{atom.key}+"
        self.low = low
        self.high = high
        self.variables: frozenset[str] = variables
        self._sum = key
        self.name = None if constant != 0 else _name(terms)  # The variable's, if it is a bare one.
        self.key = key + (constant.key if type(constant) is Size else str(constant))

    def __eq__(self, other: object) -> bool:
        return isinstance(other, Index) and self.key == other.key

    def __hash__(self) -> int:
        return hash(self.key)

    def __repr__(self) -> str:
        """The index in the syntax of MLIR's affine expressions, where they can say it."""

        def magnitude(number: int) -> str:
            text = str(-number if typical(number) < 0 else number)
            return f"({text})" if " " in text else text

        parts = [
            (typical(c), f"{atom}" if c in (1, -1) else f"{atom} * {magnitude(c)}")
            for atom, c in self.terms
        ]
        parts.sort(key=lambda part: -part[0])
        if self.constant != 0 or not parts:
            parts.append((typical(self.constant), magnitude(self.constant)))
        text = "".join(f" {'-' if sign < 0 else '+'} {part}" for sign, part in parts)
        return text[3:] if text[1] == "+" else "-" + text[3:]

    @property
    def divisor(self) -> int:
        """A number that divides every value of `self - self.constant`; 0 for a constant."""
        return sizes.divisor(*[coefficient for _, coefficient in self.terms])

    @property
    def is_linear(self) -> bool:
        return all(isinstance(atom, Variable) for atom, _ in self.terms)

    def coefficient(self, name: str) -> int:
        """The coefficient of a variable's linear term."""
        total = 0
        for atom, coefficient in self.terms:
            if type(atom) is Variable and atom.name == name:
                total += coefficient
        return total

    def stride(self, name: str) -> int:
        """How far the index moves when one variable goes from 0 to 1, the others being 0.

        This serves choices, and so is that of the typical size.
        """
        if name not in self.variables:
            return 0
        if self.is_linear:
            return abs(typical(self.coefficient(name)))
        origin, index = dict.fromkeys(self.variables, 0), self.resized(typical)
        return abs(int(index.evaluate(origin | {name: 1}) - index.evaluate(origin)))

    def is_within(self, extent: int) -> bool:
        """Whether the bounds prove `0 <= self < extent`."""
        return at_most(0, self.low) and at_most(self.high + 1, extent)

    def __add__(self, other: Index | int) -> Index:
        if isinstance(other, Index):
            return weighted_sum(((self, 1), (other, 1)))
        if other == 0:
            return self
        # Unrolling shifts one sum by many numbers, so its bounds and its key are not found anew.
        new, other = object.__new__(Index), integer(other)
        new.terms, new.variables, new._sum = self.terms, self.variables, self._sum
        new.constant = constant = self.constant + other
        new.name = None if constant != 0 else _name(self.terms)
        new.low, new.high = self.low + other, self.high + other
        new.key = self._sum + (constant.key if type(constant) is Size else str(constant))
        return new

    __radd__ = __add__

    def __mul__(self, factor: int) -> Index:
        factor = integer(factor)
        if factor in (0, 1):
            return self if factor == 1 else Index()
        return Index(tuple((atom, c * factor) for atom, c in self.terms), self.constant * factor)

    __rmul__ = __mul__

    def __neg__(self) -> Index:
        return self * -1

    def __sub__(self, other: Index | int) -> Index:
        return self + -other

    def __rsub__(self, other: int) -> Index:
        return -self + other

    def __floordiv__(self, divisor: int) -> Index:
        return self if divisor == 1 else _divided(self, divisor)

    def __mod__(self, divisor: int) -> Index:
        return _reduced(self, divisor)

    def _quotient(self, divisor: int) -> Index:
        whole, rest = self._split(divisor)
        if not rest.terms or at_most(rest.high + 1, divisor):
            return whole
        if factored := rest._factor(divisor):
            factor, coarse, _ = factored
            return whole + coarse // (divisor // factor)
        for inner, c in rest.terms:
            # One division for two, so that `x // a // b` and `x // (a * b)` are the same atom.
            if (
                isinstance(inner, Quotient)
                and c == 1
                and largest(rest.high * inner.divisor) < 2**30
            ):
                others = Index(tuple(t for t in rest.terms if t[0] != inner), rest.constant)
                shifted = inner.operand + others * inner.divisor
                return whole + shifted // (inner.divisor * divisor)
        match rest.terms:
            case ((Remainder() as inner, 1),) if (
                rest.constant == 0 and inner.divisor % divisor == 0
            ):
                return whole + inner.operand // divisor % (inner.divisor // divisor)
        return whole + _single(Quotient(rest, divisor))

    def _remainder(self, divisor: int) -> Index:
        _, rest = self._split(divisor)
        if not rest.terms or at_most(rest.high + 1, divisor):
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
        """`whole` and `rest` with `self == whole * divisor + rest`, and `rest.low` near 0."""
        if divisor <= 0:
            raise ValueError(f"an index is divided by {divisor}")
        divisor = integer(divisor)
        whole = tuple([(atom, c // divisor) for atom, c in self.terms if c % divisor == 0])
        left = tuple([term for term in self.terms if term[1] % divisor != 0])
        rest = Index(left, self.constant) if whole else self
        carry = rest.low // divisor
        if left and type(carry) is Size and not sizes.is_fixed(rest.low % divisor):
            carry = sizes.smallest(carry)  # Each such quotient would take a push constant.
        return Index(whole, carry), rest - carry * divisor

    def _factor(self, divisor: int) -> tuple[int, Index, Index] | None:
        """A factor of `divisor` with `self == coarse * factor + fine` and `0 <= fine < factor`."""
        factor = divisor
        for _, coefficient in sorted(self.terms, key=lambda term: -abs(typical(term[1]))):
            factor = sizes.gcd(factor, coefficient)
            if factor == 1:
                break
            coarse, fine = self._split(factor)
            if at_most(fine.high + 1, factor):
                return factor, coarse, fine
        return None

    def substitute(self, values: Mapping[str, Index]) -> Index:
        """Replace variables by name, all at once, and simplify again."""
        if self.variables.isdisjoint(values):
            return self
        kept, parts, constant = [], [], self.constant
        for term in self.terms:
            atom, coefficient = term
            if atom.variables.isdisjoint(values):
                kept.append(term)
                continue
            value = values[atom.name] if type(atom) is Variable else _substitute(atom, values)
            if value.terms:
                parts.append((value, coefficient))
            else:
                constant += value.constant * coefficient
        return _sum(kept, parts, constant) if parts else Index(tuple(kept), constant)

    @property
    def is_fixed(self) -> bool:
        """Whether no run-time size has a part in it."""
        return sizes.KEY_MARK not in self.key

    def resized(self, size: Callable[[int], int]) -> Index:
        """The index with each run-time size replaced, as by `typical`, and simplified again."""
        if self.is_fixed:
            return self
        parts = [(_resized(atom, size), size(c)) for atom, c in self.terms]
        return weighted_sum(parts, size(self.constant))

    def evaluate(self, values: Mapping[str, Any]) -> Any:
        """The value for integers, or for NumPy arrays that broadcast together."""
        return sum((c * _evaluate(atom, values) for atom, c in self.terms), self.constant)


# Layers, tiles and the points of a tile divide the same few indices over and over.
_divided = lru_cache(maxsize=2048, typed=True)(Index._quotient)
_reduced = lru_cache(maxsize=2048, typed=True)(Index._remainder)


@lru_cache(maxsize=1024)
def variable(name: str, extent: int) -> Index:
    """A variable in `range(extent)`. It stays a variable even when the extent is 1."""
    return _single(Variable(name, integer(extent)))


def as_index(value: Index | int) -> Index:
    return value if isinstance(value, Index) else _constant(integer(value))


@lru_cache(maxsize=1024)
def _constant(value: int) -> Index:
    return Index((), value)


def minimum(left: Index | int, right: Index | int) -> Index:
    left, right = as_index(left), as_index(right)
    difference = left - right
    if at_most(difference.high, 0):
        return left
    if at_most(0, difference.low):
        return right
    if not left.terms and not right.terms:
        return as_index(sizes.minimum(left.constant, right.constant))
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
    return _sum((), parts, constant)


def _sum(
    start: Iterable[tuple[Atom, int]], parts: Iterable[tuple[Index, int]], constant: int
) -> Index:
    terms = {term[0].key: term for term in start}
    for index, weight in parts:
        constant += index.constant * weight
        for atom, coefficient in index.terms:
            known = terms.get(atom.key)
            terms[atom.key] = atom, coefficient * weight + (known[1] if known else 0)
    total = Index(tuple([terms[key] for key in sorted(terms) if terms[key][1] != 0]), constant)
    return _join_digits(total) if "%" in total.key else total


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
    first = next((axis for axis, extent in enumerate(shape) if extent != 1), 0)
    return tuple(
        flat // stride if axis == first else flat // stride % extent
        for axis, (extent, stride) in enumerate(zip(shape, strides(shape), strict=True))
    )


def _name(terms: tuple[tuple[Atom, int], ...]) -> str | None:
    if len(terms) != 1:
        return None
    ((atom, coefficient),) = terms
    return atom.name if type(atom) is Variable and coefficient == 1 else None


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
        case Quotient():
            return atom.operand.substitute(values) // atom.divisor
        case Remainder():
            return atom.operand.substitute(values) % atom.divisor
        case Minimum():
            return minimum(atom.left.substitute(values), atom.right.substitute(values))
        case Pick():
            return pick(atom.selector.substitute(values) % len(atom.values), atom.values)
    raise AssertionError(atom.key)


def _resized(atom: Atom, size: Callable[[int], int]) -> Index:
    match atom:
        case Variable():
            return variable(atom.name, size(atom.extent))
        case Quotient():
            return atom.operand.resized(size) // size(atom.divisor)
        case Remainder():
            return atom.operand.resized(size) % size(atom.divisor)
        case Minimum():
            return minimum(atom.left.resized(size), atom.right.resized(size))
        case Pick():
            return pick(atom.selector.resized(size), atom.values)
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
