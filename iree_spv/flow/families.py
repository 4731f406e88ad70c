"""One dispatch for a family of layers, with a `Size` wherever their numbers differ.

    read 0 (oh * 3584 + ow * 128 + ic) * 0.4      ow < 28
    read 0 (oh * 7168 + ow * 512 + ic) * 0.7      ow < 14
    read 0 (oh * (W * C) + ow * C + ic) * bitcast(H * 65536 + L)      ow < W

That is their anti-unification. The lowering treats it like any dispatch with ranges, so whatever it
proves holds for each member. Numbers that are proportional share a symbol, which keeps most proofs.
"""

from __future__ import annotations

import math
import operator
from collections.abc import Sequence
from dataclasses import replace
from typing import Any

from iree_spv import sizes
from iree_spv.dtypes import DType
from iree_spv.errors import ConfigError
from iree_spv.flow.dispatch import Dispatch, Slot
from iree_spv.flow.stage import reads
from iree_spv.index import (
    Atom,
    Index,
    Minimum,
    Pick,
    Quotient,
    Remainder,
    Variable,
    minimum,
    pick,
    variable,
    weighted_sum,
)
from iree_spv.ir import expr
from iree_spv.ir.expr import Expr

_ALIGNMENT = 4  # Elements. A member whose offsets are less aligned would cost all their vectors.
_MAX_INDEX = 2**28  # With each symbol at its largest. Overhanging tiles must still fit 32 bits.

Column = tuple[int, ...]  # One number of each member.


def outline(dispatch: Dispatch) -> object:
    """Equal for fixed dispatches that differ only in extents, strides, offsets and f32 literals."""
    nodes = _nodes(dispatch)
    numbers, literals = {e: k for k, e in enumerate(nodes)}, _free_literals(dispatch, nodes)

    def attribute(e: Expr) -> object:
        if e.op in ("position", "within"):
            return _index_outline(e.index, e.op == "position")
        return None if e in literals else e.attr

    stages = [
        (
            tuple((x.name, x.is_reduction, min(x.extent, 2)) for x in it.loops),
            tuple(tuple(_index_outline(i, False) for i in o.indices) for o in it.operands),
            tuple((w.slot, _index_outline(w.offset, True)) for w in it.writes),
            (it.running, it.window, it.is_root, it.product),
        )
        for it in dispatch.stages
    ]
    storages = [(it.storage, it.start == 0) for it in dispatch.slots]
    return (
        tuple((e.op, e.dtype, attribute(e), *map(numbers.get, e.args)) for e in nodes),
        tuple(map(numbers.get, _roots(dispatch))),
        tuple(stages),
        tuple((it.dtype, it.kind == "constant", it.head, it.head and at) for it, at in storages),
        (dispatch.is_amplified, dispatch.is_inexact),
    )


def generalise(members: Sequence[Dispatch]) -> tuple[Dispatch, list[dict[str, int]]]:
    """For members of one outline: the family's dispatch, and each member's values of its symbols.

    The first member is the typical one. A ConfigError if they lie too far apart.
    """
    symbols, stages = _Symbols(len(members)), []
    loops = [
        tuple(
            replace(xs[0], extent=symbols.size(xs[0].name.upper(), tuple(x.extent for x in xs)))
            for xs in zip(*(it.loops for it in own), strict=True)
        )
        for own in zip(*(it.stages for it in members), strict=True)
    ]
    new: dict[Expr, Expr] = {}
    places = list(zip(*map(_nodes, members), strict=True))
    for nodes in places:
        for name in nodes[0].index.variables if nodes[0].op == "within" else ():
            symbols.bounds.setdefault(name, []).append(tuple(e.attr[1] for e in nodes))
    for nodes in places:
        e = nodes[0]
        new[e] = (
            expr.rebuild(e, tuple(map(new.__getitem__, e.args))) if e.args else symbols.leaf(nodes)
        )
    for number, own in enumerate(zip(*(it.stages for it in members), strict=True)):
        stage = own[0].mapped(new.__getitem__)
        operands = [
            replace(it, indices=symbols.indices([o.operands[k].indices for o in own]))
            for k, it in enumerate(stage.operands)
        ]
        writes = [
            replace(it, indices=symbols.indices([o.writes[k].indices for o in own]))
            for k, it in enumerate(stage.writes)
        ]
        stages.append(
            replace(stage, loops=loops[number], operands=tuple(operands), writes=tuple(writes))
        )
    family = replace(members[0], stages=tuple(stages), real_extents={}, is_family=True)
    slots = [_slot(family, k, members, symbols) for k in range(len(family.slots))]
    indices = expr.indices_in(e.args[0] for e in reads(family.loop_expressions))
    reaches = [
        bound
        for it in (*indices, *(w.offset for w in family.writes))
        for bound in (-it.low, it.high)
    ]
    if (
        max(map(sizes.largest, [*reaches, family.parallel_size, *(it.size for it in slots)]))
        > _MAX_INDEX
    ):
        raise ConfigError("the family's indices might not fit 32 bits")
    return replace(family, slots=tuple(slots)), symbols.values


class _Symbols:
    """Turns what the members have at one place into what the family has there."""

    def __init__(self, members: int) -> None:
        self.values: list[dict[str, int]] = [{} for _ in range(members)]
        self.bounds: dict[str, list[Column]] = {}  # Those that guards put on each variable.
        self.spans: dict[Index, dict[Column, int]] = {}  # Each stride of an index times its extent.
        self._known: dict[Column, int] = {}  # By columns without a common divisor.

    def size(self, stem: str, column: Column) -> int:
        if min(column) == max(column):
            return column[0]
        if max(column) <= 0:
            return -self.size(stem, tuple(-n for n in column))
        step = math.gcd(*column)
        if (shift := step - min(column)) > 0:
            return self.size(stem, tuple(n + shift for n in column)) - shift
        if max(column) > _MAX_INDEX:
            raise ConfigError("the family's indices might not fit 32 bits")
        steps = tuple(n // step for n in column)
        if steps not in self._known:
            name = f"{stem}_{len(self._known)}"
            dim = sizes.Dim(min(column), max(column), step=step, typical=column[0])
            self._known[steps] = sizes.symbol(name, dim) // step
            for values, n in zip(self.values, column, strict=True):
                values[name] = n
        return self._known[steps] * step

    def leaf(self, nodes: Sequence[Expr]) -> Expr:
        first = nodes[0]
        if first.op == "position":
            return expr.position(self.index([e.index for e in nodes]))
        if first.op == "within":
            extent = self.size("BOUND", tuple(e.attr[1] for e in nodes))
            return expr.within(self.index([e.index for e in nodes]), extent)
        if len(set(nodes)) == 1:
            return first
        # A symbol has 31 bits, so a literal takes two.
        high, low = zip(*(divmod(e.array.view("i4").item(), 2**16) for e in nodes), strict=True)
        bits = self.size("HIGH_BITS", high) * 2**16 + self.size("LOW_BITS", low)
        return expr.cast("bitcast", expr.position(bits), DType.f32)

    def indices(self, accesses: Sequence[Sequence[Index]]) -> tuple[Index, ...]:
        return tuple(map(self.index, zip(*accesses, strict=True)))

    def index(self, indices: Sequence[Index]) -> Index:
        """A stride that spans the axis before it is their product, and padding is whole strides.

        So axes can be fused, and accesses proved in range, as they can for each member.
        """
        spans: dict[Column, int] = {}
        parts, strides = [], {}
        places = zip(*(it.terms for it in indices), strict=True)
        for terms in sorted(places, key=lambda terms: abs(terms[0][1])):
            atoms, column = zip(*terms, strict=True)
            strides[column] = spans[column] if column in spans else self.size("STRIDE", column)
            parts.append((self._atom(atoms), strides[column]))
            if isinstance(atoms[0], Variable):
                for extents in (
                    *self.bounds.get(atoms[0].name, ()),
                    tuple(it.extent for it in atoms),
                ):
                    span = tuple(map(operator.mul, column, extents))
                    spans[span] = strides[column] * self.size("EXTENT", extents)
        constant, rest = 0, tuple(it.constant for it in indices)
        for column, stride in reversed(strides.items()):
            count, *others = {int(n / c) for n, c in zip(rest, column, strict=True)}
            if not others:
                constant += count * stride
                rest = tuple(n - count * c for n, c in zip(rest, column, strict=True))
        index = weighted_sum(parts, constant + self.size("OFFSET", rest))
        self.spans[index] = spans
        return index

    def _atom(self, atoms: Sequence[Any]) -> Index:
        match first := atoms[0]:
            case Variable():
                return variable(first.name, self.size("EXTENT", tuple(it.extent for it in atoms)))
            case Quotient():
                return self.index([it.operand for it in atoms]) // first.divisor
            case Remainder():
                return self.index([it.operand for it in atoms]) % first.divisor
            case Minimum():
                return minimum(*self.indices([(it.left, it.right) for it in atoms]))
        return pick(self.index([it.selector for it in atoms]) % len(first.values), first.values)


def _slot(family: Dispatch, number: int, members: Sequence[Dispatch], symbols: _Symbols) -> Slot:
    """Its size is in terms of its reads where it can be, so that few of them need a clamp.

    It may end with the last element that is read, if every member's slot holds that one.
    """
    column = tuple(it.slots[number].size for it in members)

    def offsets(roots: Sequence[Expr]) -> list[Index | None]:
        return [expr.index_of(e.args[0]) for e in reads(roots) if e.attr == number]

    ends = {it.high + 1 if it else None for it in offsets(family.loop_expressions)}
    size = ends.pop() if len(ends) == 1 else None
    pairs = zip(symbols.values, column, strict=True)
    if size is None or not (
        sizes.at_most(1, size) and all(sizes.evaluate(size, values) <= n for values, n in pairs)
    ):
        spans = [symbols.spans.get(it, {}) for it in offsets(_roots(family)) if it]
        size = next((it[column] for it in spans if column in it), None)
    size = symbols.size("LENGTH", column) if size is None else size
    slot = family.slots[number]
    return Slot(replace(slot.storage, shape=(size,), data=None), slot.start, size)


def _roots(dispatch: Dispatch) -> list[Expr]:
    roots = [o.value for stage in dispatch.stages for o in stage.operands]
    return roots + _reducing(dispatch) + [e for w in dispatch.writes for e in (w.value, w.guard)]


def _reducing(dispatch: Dispatch) -> list[Expr]:
    return [e for it in dispatch.stages for a in it.accumulators for e in (a.initial, a.update)]


def _nodes(dispatch: Dispatch) -> list[Expr]:
    return list(expr.walk(_roots(dispatch)))


def _free_literals(dispatch: Dispatch, nodes: Sequence[Expr]) -> set[Expr]:
    """Those that are only added or multiplied by. Other operations gain from knowing theirs."""
    kept = set(expr.walk(_reducing(dispatch))) | set(_roots(dispatch))
    kept.update(it for e in nodes if e.op not in ("addf", "subf", "mulf") for it in e.args)
    return {e for e in nodes if e.op == "const" and e.dtype is DType.f32} - kept


def _index_outline(index: Index, is_offset: bool) -> object:
    """Only an offset's numbers may differ: the others decide which points share a load or guard."""
    terms = [
        (_atom_outline(atom), (c > 0, math.gcd(c, _ALIGNMENT)) if is_offset and abs(c) > 1 else c)
        for atom, c in index.terms
    ]
    return *terms, math.gcd(index.constant, _ALIGNMENT) if is_offset else index.constant


def _atom_outline(atom: Atom) -> object:
    match atom:
        case Variable():
            return atom.name, min(atom.extent, 2)
        case Quotient() | Remainder():
            return type(atom), _index_outline(atom.operand, False), atom.divisor
        case Minimum():
            return _index_outline(atom.left, False), _index_outline(atom.right, False)
        case Pick():
            return Pick, _index_outline(atom.selector, False), atom.values
    raise AssertionError(atom.key)
