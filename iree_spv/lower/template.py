"""Unrolling: an expression over subloops, taken at many points without redoing shared work."""

from __future__ import annotations

import itertools
from collections.abc import Callable, Iterator, Mapping, Sequence
from operator import itemgetter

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
        # For each node: what has been built of it, and the key in that for a point.
        self._tables: dict[Expr, tuple[dict[object, Expr], Callable[[Point], object]]] = {}
        self._subloops: dict[Expr, tuple[str, ...]] = {}
        names = [subloop.name for subloop in subloops]
        for e in expr.walk([root]):
            if source := self._sources.get(e):
                used = set(source.subloops if isinstance(source, Template) else names)
            elif e.args:
                used = {name for operand in e.args for name in self._subloops[operand]}
            else:
                used = set(expr.index_variables([e]))
            own = self._subloops[e] = tuple(name for name in names if name in used)
            self._tables[e] = {}, itemgetter(*own) if own else lambda _: None

    @property
    def subloops(self) -> tuple[str, ...]:
        """The names of the subloops that the whole expression depends on."""
        return self._subloops[self._root]

    def __call__(self, point: Point) -> Expr:
        tables = self._tables
        built, key = tables[self._root]
        if (found := built.get(key(point))) is not None:
            return found
        stack = [self._root]
        while stack:
            current = stack[-1]
            args: list[Expr] = []
            for operand in current.args:
                built, key = tables[operand]
                if (found := built.get(key(point))) is None:
                    stack.append(operand)
                    break
                if current.op == "select" and not args and found.op == "const":
                    side = current.args[1 if found.attr else 2]  # The other is not built at all.
                    built, key = tables[side]
                    if (found := built.get(key(point))) is None:
                        stack.append(side)
                    else:
                        args = [found]
                    break
                args.append(found)
            if stack[-1] is current:
                built, key = tables[stack.pop()]
                found = built[key(point)] = self._build(current, tuple(args), point)
        assert found
        return found

    def _build(self, old: Expr, args: tuple[Expr, ...], point: Point) -> Expr:
        if old in self._sources:
            return self._sources[old](point)
        if not old.args:
            return expr.substitute_index(old, {n: as_index(point[n]) for n in self._subloops[old]})
        if len(args) < len(old.args):
            return args[0]
        return self._finish(expr.rebuild(old, args))
