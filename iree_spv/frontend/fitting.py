"""Converts a source for ranges of sizes, and finds which sizes in them its ops take.

A front end never guesses. Where a step depends on the size, it raises a `RangeError` with a
question, such as `h // 2 * 2 == h` for a skip connection. The ranges are then narrowed until the
question has one answer, and the conversion starts again. So the graph's input shapes say all that a
call must check: a least and a largest size, a step, or that an axis follows from others.
"""

from __future__ import annotations

import itertools
import math
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any

import numpy as np

from iree_spv import sizes
from iree_spv.dtypes import Array
from iree_spv.errors import InputError, RangeError, SourceError
from iree_spv.frontend.extents import listed
from iree_spv.ir.graph import MAX_ELEMENTS, Graph
from iree_spv.ir.model import Model, Shape
from iree_spv.sizes import Dim, Symbol

Shapes = tuple[Shape, ...]

_MAX_LISTED = 2**22  # Sizes of one range for which a question is answered.
_MAX_PERIODS = 4096  # That are tried for one question.
_ROUND = 2**10 * 3**2 * 5 * 7  # Sizes that share most with it pass most tests of divisibility.


def fit(
    model: Model, shapes: Sequence[Shape], contents: Mapping[int, Array], lenient: bool = False
) -> Graph:
    """The graph for those of the sizes that the source takes. Other sizes that it would take, but
    by another path than the typical one, are a `RangeError`; or are dropped too, if `lenient`."""
    if not _symbols(shapes):
        return model.specialize(shapes, contents)
    return _Search(model, contents, lenient).graph(tuple(map(tuple, shapes)))


@dataclass(frozen=True)
class _Question:
    """Whether `room >= 0`; or the demand that `room == 0`."""

    room: int
    is_demand: bool

    @staticmethod
    def of(error: RangeError) -> _Question:
        if error.question is None:
            raise error
        left, relation, right = error.question
        return _Question(right - left, relation == "==")

    def answer(self, values: Mapping[str, Any]) -> Any:
        room = sizes.evaluate(self.room, values)
        return room == 0 if self.is_demand else room >= 0

    def sides(self) -> tuple[Symbol, Dim, Dim] | None:
        """For one symbol: sizes with the typical one's answer, and some with the other."""
        own, *others = sizes.symbols(self.room)
        if others or len(own.dim.values) > _MAX_LISTED:
            return None
        answers = self.answer({own.name: listed(own)})
        alike = answers == answers[own.dim.values.index(own.typical)]
        same, other = _among(own, alike), _among(own, ~alike)
        return (own, same, other) if same and other else None

    def remedy(self, shapes: Shapes) -> dict[str, int] | None:
        """What symbols must become for a demand to hold, or to come closer to that."""
        used = sizes.symbols(self.room)
        # Later inputs follow earlier ones, and a default typical size gives way to a stated one.
        ordered = [it for it in reversed(_symbols(shapes)) if it in used]
        ordered.sort(key=lambda it: it.dim.typical is not None)
        # A mask's length follows from a cache's and a query's: a difference could be negative.
        solutions = sorted(self._solutions(ordered), key=lambda it: _may_vanish(it[1]))
        pairs = itertools.chain(solutions, _twins(ordered, shapes))
        for own, size in pairs if len(used) > 1 else ():
            if new := _replacing(own, size):
                return new
        for choose in (_usual, lambda it: it.dim.min):
            for own in ordered:
                if len(own.dim.values) > _MAX_LISTED:
                    continue
                holds = self.answer({it.name: choose(it) for it in used} | {own.name: listed(own)})
                if not holds.all() and (dim := _among(own, holds)):
                    return {own.name: sizes.symbol(own.name, dim)}
        return None

    def _solutions(self, symbols: Sequence[Symbol]) -> Iterator[tuple[Symbol, int]]:
        """Each symbol that the demand gives as an expression of the others."""
        for own in symbols:
            moved = _put(self.room, {own.name: own.size + own.dim.step})
            rate = moved - self.room
            if sizes.is_fixed(rate) and rate and self.room * own.dim.step % rate == 0:
                size = own.size - self.room * own.dim.step // rate
                if own not in sizes.symbols(size):
                    yield own, size


@dataclass(frozen=True)
class _Search:
    model: Model
    contents: Mapping[int, Array]
    is_lenient: bool

    def graph(self, shapes: Shapes) -> Graph:
        try:
            return self._converted(shapes)
        except RangeError as error:
            refusal = error
        question = _Question.of(refusal)
        if question.is_demand:
            return self.graph(self._meeting(shapes, question, refusal))
        if not (sides := question.sides()):
            return self.graph(self._shrunk(shapes, question, refusal))
        own, *dims = sides
        usual, other = (resized(shapes, {own.name: sizes.symbol(own.name, it)}) for it in dims)
        if self.is_lenient or self._is_useless(other):
            return self.graph(self._checked(shapes, usual, refusal))
        if own.dim.typical is None and self._is_useless(usual):
            return self.graph(self._checked(shapes, other, refusal))
        remedy = f"keep {own.name} within {dims[0].description}, or give it a fixed size"
        raise _reworded(refusal, refusal.args[0], remedy)

    def _converted(self, shapes: Shapes) -> Graph:
        try:
            graph = self.model.specialize(shapes, self.contents)
        except RangeError:
            raise
        except (InputError, SourceError) as error:
            if not _symbols(shapes):
                raise
            # If the source is at fault, this says so in numbers.
            self.model.specialize([tuple(map(sizes.typical, it)) for it in shapes], self.contents)
            raise RangeError(str(error)) from None
        places = [(f"input {it.name!r}", it.tensor) for it in graph.inputs]
        for place, tensor in (*places, *((op, it) for op in graph.ops for it in op.results)):
            if not sizes.at_most(tensor.size, MAX_ELEMENTS):
                refusal = RangeError(
                    f"at the largest size, {tensor} has over {MAX_ELEMENTS} elements"
                )
                refusal.op, refusal.remedy = str(place), "lower the largest sizes"
                refusal.question = (tensor.size, "<=", MAX_ELEMENTS) if self.is_lenient else None
                raise refusal
        return graph

    def _is_useless(self, shapes: Shapes) -> bool:
        """Whether the source itself fails for these sizes, or gives nothing."""
        try:
            graph = replace(self, is_lenient=True).graph(shapes)
        except RangeError:
            return False
        except (InputError, SourceError):
            return True
        return any(0 in port.tensor.shape for port in graph.results)

    def _meeting(self, shapes: Shapes, demand: _Question, refusal: RangeError) -> Shapes:
        if not (new := demand.remedy(shapes)):
            self.model.specialize([tuple(map(sizes.typical, it)) for it in shapes], self.contents)
            raise refusal
        if self.is_lenient:  # A narrow range, as a linear layer leaves, is not worth slower code.
            for own in _symbols(shapes):
                low, high = sizes.bounds(new.get(own.name, own.size))
                if high < 4 * low and high + high // 2 < own.dim.max and low > own.dim.min:
                    new[own.name] = sizes.typical(new[own.name])
        return self._checked(shapes, resized(shapes, new), refusal)

    def _checked(self, old: Shapes, new: Shapes, refusal: RangeError) -> Shapes:
        """A range that was asked for must remain one, and of the others at least one."""
        for before, after in zip(itertools.chain(*old), itertools.chain(*new), strict=True):
            if (
                before != after
                and sizes.is_fixed(after)
                and not (self.is_lenient and _symbols(new))
            ):
                self.model.specialize([tuple(map(sizes.typical, it)) for it in new], self.contents)
                raise _reworded(refusal, f"it needs {before} to be {after}")
        return new

    def _shrunk(self, shapes: Shapes, question: _Question, refusal: RangeError) -> Shapes:
        """Draw the ends of several ranges towards the typical sizes, the farthest first."""
        if not self.is_lenient:
            raise refusal
        found = {it.name: it for it in sizes.symbols(question.room)}
        dims = {name: replace(it.dim, typical=it.typical) for name, it in found.items()}
        wanted = question.answer({name: it.typical for name, it in found.items()})
        while True:
            new = {name: sizes.symbol(name, dim) for name, dim in dims.items()}
            room = _put(question.room, new)
            if sizes.at_most(0, room) if wanted else sizes.at_most(room, -1):
                return self._checked(shapes, resized(shapes, new), refusal)
            lowers = question.answer({name: dim.min for name, dim in dims.items()}) == wanted
            moves = [
                (dim.values[-1] / it.typical if lowers else it.typical / dim.min, name)
                for (name, dim), it in zip(dims.items(), found.values(), strict=True)
            ]
            distance, name = max(moves)
            if distance == 1:
                raise refusal
            values, at = dims[name].values, dims[name].values.index(found[name].typical)
            if lowers:
                dims[name] = replace(dims[name], max=values[at + (len(values) - 1 - at) * 3 // 4])
            else:
                dims[name] = replace(
                    dims[name], min=values[min(at, 1 + values[0] // values.step // 4)]
                )


def resized(shapes: Shapes, new: Mapping[str, int]) -> Shapes:
    """The shapes with other sizes for the symbols of these names."""
    return tuple(tuple(_put(extent, new) for extent in shape) for shape in shapes)


def _put(size: int, new: Mapping[str, int]) -> int:
    found: int = sizes.evaluate(size, {it.name: it.size for it in sizes.symbols(size)} | dict(new))
    return found


def _symbols(shapes: Sequence[Shape]) -> list[Symbol]:
    """In the order of the inputs."""
    return list(dict.fromkeys(it for shape in shapes for n in shape for it in sizes.symbols(n)))


def _may_vanish(size: int) -> bool:
    """Whether it may fall below 1, in a way that narrowing one range cannot prevent."""
    return len(sizes.symbols(size)) > 1 and not sizes.at_most(1, size)


def _usual(symbol: Symbol) -> int:
    first = symbol.dim.values[:_MAX_PERIODS]
    return symbol.dim.typical or max(first, key=lambda size: math.gcd(size, _ROUND))


def _twins(symbols: Sequence[Symbol], shapes: Shapes) -> Iterator[tuple[Symbol, int]]:
    """Two images that meet after the same layers are taken to have one size."""
    places = {n: (k, axis) for k, it in enumerate(shapes) for axis, n in enumerate(it[::-1])}
    for own, other in itertools.combinations(symbols, 2):
        (a, axis), (b, other_axis) = places[own.size], places[other.size]
        is_stated = own.dim.typical and other.dim.typical
        if a != b and axis == other_axis and not (is_stated and own.typical != other.typical):
            yield own, other.size


def _replacing(own: Symbol, size: int) -> dict[str, int] | None:
    """Let a symbol be this size, whose own symbol then keeps within the first one's range."""
    other, *more = sizes.symbols(size)
    if more or len(other.dim.values) > _MAX_LISTED:
        return {own.name: size}
    values = sizes.evaluate(size, {other.name: listed(other)})
    is_inside = (own.dim.min <= values) & (values <= own.dim.max)
    if not (dim := _among(other, is_inside & ((values - own.dim.min) % own.dim.step == 0))):
        return None
    new = {other.name: sizes.symbol(other.name, dim)}
    return new | {own.name: _put(size, new)}


def _among(symbol: Symbol, allowed: Array) -> Dim | None:
    """Evenly spaced sizes for which `allowed` holds, as far apart as can be.

    They keep a stated typical size if it is allowed, and are else multiples of their step if any
    are: of the sizes that are 29 to 32 modulo 32, users pass the last.
    """
    values, places = symbol.dim.values, np.flatnonzero(allowed)
    if not places.size:
        return None
    wanted = values.index(symbol.typical)

    def nearest(candidates: Array) -> int:
        return int(candidates[np.abs(candidates - wanted).argmin()])

    def run(anchor: int, period: int) -> range:
        gaps = np.flatnonzero(~allowed[anchor % period :: period]) * period + anchor % period
        first = gaps[gaps < anchor].max(initial=anchor % period - period) + period
        return values[int(first) : int(gaps[gaps > anchor].min(initial=len(values))) : period]

    anchor, inner = nearest(places), allowed[places[0] : places[-1] + 1]
    is_stated = symbol.dim.typical == values[anchor]
    chosen = run(anchor, 1)
    for period in (places[1 : _MAX_PERIODS + 1] - places[0]).tolist():
        if len(chosen) == len(places) or (len(chosen) > 1 and 2 * period > len(inner)):
            break
        if all(np.array_equal(it[period:], it[:-period]) for it in (inner[: 3 * period], inner)):
            multiples = places[(values.start + places * values.step) % (period * values.step) == 0]
            chosen = run(anchor if is_stated or not multiples.size else nearest(multiples), period)
            break
    near = chosen[min(max((symbol.typical - chosen[0]) // chosen.step, 0), len(chosen) - 1)]
    typical = near if symbol.dim.typical else None
    return Dim(chosen[0], chosen[-1], step=chosen.step, typical=typical)


def _reworded(error: RangeError, reason: str, remedy: str = RangeError.remedy) -> RangeError:
    new = RangeError(reason)
    new.op, new.remedy = error.op, remedy
    return new
