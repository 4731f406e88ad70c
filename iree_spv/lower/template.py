"""Unrolling: an expression over subloops, taken at many points without redoing shared work."""

from __future__ import annotations

import itertools
from collections.abc import Callable, Iterator, Mapping, Sequence

from iree_spv.index import Index, as_index
from iree_spv.ir import expr
from iree_spv.ir.expr import Expr
from iree_spv.schedule.nest import Subloop

Point = Mapping[str, int | Index]  # An Index where lanes stand at different points.
Source = Callable[[Point], Expr]


def points(subloops: Sequence[Subloop]) -> Iterator[dict[str, int]]:
    """Every value of the subloops, the last varying fastest."""
    names = [subloop.name for subloop in subloops]
    for values in itertools.product(*[range(subloop.size) for subloop in subloops]):
        yield dict(zip(names, values, strict=True))


class Template:
    """Each node is built once per value of the subloops that it depends on.

    `sources` supply leaves, such as operands, anew at each point. `finish` turns a node whose
    operands are built into its final form.
    """

    def __init__(
        self,
        root: Expr,
        subloops: Sequence[Subloop],
        sources: Mapping[Expr, Source] | None = None,
        finish: Callable[[Expr], Expr] = lambda e: e,
    ) -> None:
        self._root = root
        self._sources = sources or {}
        self._finish = finish
        self._built: dict[tuple[object, ...], Expr] = {}
        self._subloops: dict[Expr, tuple[str, ...]] = {}
        names = [subloop.name for subloop in subloops]
        for e in expr.walk([root]):
            if e in self._sources:
                used = set(names)
            elif e.args:
                used = {name for operand in e.args for name in self._subloops[operand]}
            else:
                used = set(expr.index_variables([e]))
            self._subloops[e] = tuple(name for name in names if name in used)

    @property
    def subloops(self) -> tuple[str, ...]:
        """The names of the subloops that the whole expression depends on."""
        return self._subloops[self._root]

    def __call__(self, point: Point) -> Expr:
        built, subloops = self._built, self._subloops

        def key(e: Expr) -> tuple[object, ...]:
            return (e, *[point[name] for name in subloops[e]])

        stack = [(self._root, key(self._root))]
        while stack:
            current, own = stack[-1]
            if own not in built:
                needed = current.args
                if current.op == "select":  # Build only the side that a known condition picks.
                    condition = built.get(key(needed[0]))
                    if condition is None:
                        needed = needed[:1]
                    elif condition.op == "const":
                        needed = (needed[1 if condition.attr else 2],)
                keys = [key(operand) for operand in needed]
                missing = [pair for pair in zip(needed, keys, strict=True) if pair[1] not in built]
                if missing:
                    stack += missing
                    continue
                built[own] = self._build(current, tuple([built[k] for k in keys]), point)
            stack.pop()
        return built[own]

    def _build(self, old: Expr, args: tuple[Expr, ...], point: Point) -> Expr:
        if old in self._sources:
            return self._sources[old](point)
        if not old.args:
            return expr.substitute_index(old, {n: as_index(point[n]) for n in self._subloops[old]})
        if len(args) < len(old.args):
            return args[0]
        return self._finish(expr.rebuild(old, args))
