"""See through the ops that spread an image out: nearest upsampling and inserted zeros.

However such an image was spelled, with pads, slices and concats around it, it is a sum of pieces,
each of which takes a source's elements by one lookup per axis.
"""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import dataclass, replace
from functools import cached_property

import numpy as np

from iree_spv.dtypes import Array
from iree_spv.index import Index, variable
from iree_spv.ir import build, expr, semantics
from iree_spv.ir.expr import Expr
from iree_spv.ir.graph import Access, Result, StructuredOp, Tensor
from iree_spv.rewrites.common import is_elementwise, labelled, mapped, substitute_access
from iree_spv.rewrites.constants import known_compact, known_value
from iree_spv.sizes import is_fixed, typical

ZERO = -1  # In a table: the piece is zero here.
_PLACE = "lookup.place"
_MAX_DEPTH = 10  # Ops between an image and its source.


@dataclass(frozen=True)
class Lookup:
    """Along an axis of `extent` places, the source's position for each; zero unless `guard`."""

    extent: int
    index: Index
    guard: Expr = expr.TRUE

    @staticmethod
    def identity(extent: int) -> Lookup:
        return Lookup(extent, variable(_PLACE, extent))

    @property
    def is_fixed(self) -> bool:
        return is_fixed(self.extent) and self.index.is_fixed and not expr.has_sizes([self.guard])

    def at(self, place: Index) -> tuple[Index, Expr]:
        """The position and the guard."""
        point = {_PLACE: place}
        return self.index.substitute(point), expr.substitute([self.guard], point)[0]

    @cached_property
    def table(self) -> Array:
        """The position for each place, at the typical size."""
        places = {_PLACE: np.arange(typical(self.extent))}
        positions = self.index.resized(typical).evaluate(places) + 0 * places[_PLACE]
        return np.where(holds(self.guard, places), positions, ZERO)


@dataclass(frozen=True, eq=False)
class Piece:
    """The tensor whose element `[i, j]` is `source[lookups[0](i), lookups[1](j)]`, or zero."""

    source: Tensor
    lookups: tuple[Lookup, ...]

    @property
    def is_spread(self) -> bool:
        """Whether some axis repeats positions, or has zeros between them."""
        for table in (lookup.table for lookup in self.lookups):
            (taken,) = np.nonzero(table != ZERO)
            if (np.diff(taken) > 1).any() or (np.diff(table[taken]) == 0).any():
                return True
        return False


def pieces_of(tensor: Tensor, depth: int = _MAX_DEPTH) -> list[Piece]:
    """Pieces that add up to the tensor: just itself, unless one of them would be spread."""
    if isinstance(tensor, Result) and depth and _is_gather(tensor.op):
        everywhere = [expr.TRUE] * len(tensor.shape)
        found = _of_value(tensor.op, tensor.op.body[0], everywhere, depth - 1)
        if found and any(piece.is_spread for piece in found):
            return found
    return [Piece(tensor, tuple(map(Lookup.identity, tensor.shape)))]


def conjuncts(condition: Expr) -> list[Expr] | None:
    """The `within`s of which a condition is the conjunction, if it is one."""
    nodes = [e for e in expr.walk([condition]) if e.op != "andi" and e is not expr.TRUE]
    return nodes if all(e.op == "within" for e in nodes) else None


def holds(guard: Expr, values: Mapping[str, Array]) -> Array:
    """A condition on indices, at the typical size."""
    if guard.op == "within":
        index = np.asarray(guard.index.resized(typical).evaluate(values))
        return np.asarray((index >= 0) & (index < typical(guard.attr[1])))
    operands = [holds(operand, values) for operand in guard.args]
    return semantics.evaluate(guard.op, guard.dtype, operands) if operands else guard.array


def _is_gather(op: StructuredOp) -> bool:
    is_plain = len(op.outputs) == 1 and not op.tables and is_elementwise(op)
    return is_plain and len(op.inputs) not in op.used_arguments


def _of_value(op: StructuredOp, value: Expr, guards: list[Expr], depth: int) -> list[Piece] | None:
    """The pieces of a part of the op's body, which counts where each axis's guard holds."""
    if _is_zero(op, value):
        return []
    if value.op == "arg":
        return _of_operand(op, value.number, guards, depth)
    if value.op == "select" and (tests := conjuncts(value.args[0])) is not None:
        inside = _by_axis(op, tests)
        along = [
            Lookup(n, Index(), it) for n, it in zip(op.result.shape, inside or (), strict=False)
        ]
        varying = [
            k for k, it in enumerate(along) if expr.has_sizes([it.guard]) or ZERO in it.table
        ]
        if inside is None or (len(varying) != 1 and not _is_zero(op, value.args[2])):
            return None  # Outside a box along several axes lies no box.
        outside = [
            expr.apply("xori", it, expr.TRUE) if k in varying else it for k, it in enumerate(inside)
        ]
        sides = [
            _of_value(op, side, list(map(expr.all_of, zip(guards, own, strict=True))), depth)
            for side, own in zip(value.args[1:], (inside, outside), strict=True)
        ]
        return None if sides[0] is None or sides[1] is None else sides[0] + sides[1]
    # A function that keeps zeros, such as a cast or ReLU, commutes with spreading.
    inner = value.args[0] if value.op in ("extf", "truncf") else _only_argument(value)
    if inner is None:
        return None
    (function,) = expr.substitute([value], values={inner: expr.arg(0, inner.dtype)})
    found = _of_value(op, inner, guards, depth)
    if not (found and any(piece.is_spread for piece in found) and _keeps_zero(function)):
        return None
    return [replace(it, source=labelled(mapped(function, it.source), op)) for it in found]


def _only_argument(value: Expr) -> Expr | None:
    found = [e for e in expr.walk([value]) if e.op == "arg"]
    return found[0] if len(found) == 1 and not expr.index_variables([value]) else None


def _keeps_zero(function: Expr) -> bool:
    (argument,) = (e for e in expr.walk([function]) if e.op == "arg")
    data = known_value(mapped(function, build.splat(expr.const(0, argument.dtype), (1,))))
    return data is not None and not data.any()


def _is_zero(op: StructuredOp, value: Expr) -> bool:
    if value.op != "arg":
        return value.op == "const" and value.value == 0
    data = known_compact(op.operands[value.number].tensor)
    return data is not None and not data.any()


def _places(op: StructuredOp) -> list[dict[str, Index]]:
    """For each axis of the result, its loop as a lookup's place."""
    pairs = zip(op.outputs[0].indices, op.result.shape, strict=True)
    return [{index.name: variable(_PLACE, n)} if index.name else {} for index, n in pairs]


def _by_axis(op: StructuredOp, tests: list[Expr]) -> list[Expr] | None:
    """The tests as a guard on the place along each axis; None if one involves several."""
    places = _places(op)
    guards = [expr.TRUE] * len(places)
    for test in tests:
        axis = next((k for k, own in enumerate(places) if test.index.variables <= {*own}), None)
        if axis is None:
            return None
        guards[axis] = expr.all_of([guards[axis], expr.substitute_index(test, places[axis])])
    return guards


def _of_operand(
    op: StructuredOp, number: int, guards: list[Expr], depth: int
) -> list[Piece] | None:
    access, places = op.operands[number], _places(op)
    units = {loop.name: Index() for loop in op.loops if loop.extent == 1}

    def is_by_axis(indices: tuple[Index, ...]) -> bool:
        pairs = zip(indices, places, strict=False)
        return len(indices) == len(places) and all(i.variables <= {*own} for i, own in pairs)

    # Upsampling is often spelled as a broadcast along new axes, between two reshapes.
    while not is_by_axis((access := substitute_access(access, units)).indices):
        if (source := _through_copy(access)) is None:
            return None
        access = source

    def through(axis: int, inner: Lookup) -> Lookup:
        index, guard = inner.at(access.indices[axis].substitute(places[axis]))
        return Lookup(op.result.shape[axis], index, expr.all_of([guards[axis], guard]))

    return [
        Piece(piece.source, tuple(through(*pair) for pair in enumerate(piece.lookups)))
        for piece in pieces_of(access.tensor, depth)
    ]


def _through_copy(access: Access) -> Access | None:
    """The same elements where they came from, if their tensor only moves another's."""
    op = access.tensor.op if isinstance(access.tensor, Result) else None
    if not (op and _is_gather(op) and op.body[0].op == "arg"):
        return None
    pairs = zip(op.outputs[0].indices, access.indices, strict=True)
    point = {loop.name: Index() for loop in op.loops} | {o.name: i for o, i in pairs if o.name}
    return substitute_access(op.operands[op.body[0].number], point)
