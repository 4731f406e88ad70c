"""Evaluate an op's expressions over a box of its loops, all points at once.

Every array here has one axis per loop, of length 1 where the value does not vary along that loop.
"""

from __future__ import annotations

import itertools
import math
from collections.abc import Collection, Iterator, Mapping, Sequence

import numpy as np
from numpy.lib.stride_tricks import as_strided

from iree_spv.dtypes import Array, DType
from iree_spv.index import Index, ceil_div, linearize, weighted_sum
from iree_spv.ir import expr, semantics
from iree_spv.ir.expr import Expr
from iree_spv.ir.graph import Constant, Empty, StructuredOp, Tensor, data_shape

Box = tuple[slice, ...]  # A range of each loop.
Axes = frozenset[int]  # Loops, by number.

CHUNK = 1 << 18  # Elements per temporary array.


def held_as(dtype: DType, precise: bool) -> DType:
    return DType.f64 if precise and dtype is DType.f32 else dtype


def contents(tensor: Tensor, values: Mapping[Tensor, Array]) -> Array:
    if isinstance(tensor, Empty):
        return np.broadcast_to(np.zeros((), tensor.dtype.numpy), data_shape(tensor.shape))
    return tensor.data if isinstance(tensor, Constant) else values[tensor]


def part(array: Array, box: Box) -> Array:
    """A view of these ranges of an array; an axis of length 1 broadcasts, so it stays whole."""
    ranges = [slice(None) if n == 1 else span for n, span in zip(array.shape, box, strict=True)]
    return array[tuple(ranges)] if ranges else array


def compact(array: Array) -> Array:
    """A view in which the axes that only repeat an element have length 1."""
    return part(array, tuple(slice(None if step else 1) for step in array.strides))


class Domain:
    """The loops of one op, with the arrays of its operands."""

    def __init__(self, op: StructuredOp, values: Mapping[Tensor, Array], precise: bool) -> None:
        self.op = op
        self.precise = precise
        self.extents = tuple(loop.extent for loop in op.loops)
        self.axes = frozenset(k for k, extent in enumerate(self.extents) if extent > 1)
        self.arrays = [contents(access.tensor, values) for access in op.operands]
        self.tables = [contents(table, values) for table in op.tables]
        self.views = {
            k: view
            for k in op.used_arguments
            if (view := self.view(self.arrays[k], op.operands[k].indices)) is not None
        }

    def view(self, array: Array, indices: Sequence[Index]) -> Array | None:
        """The accessed elements as a strided view, where the access is affine and in range."""
        if not array.size:
            return np.zeros((1,) * len(self.extents), array.dtype)
        varying = [i if step else Index() for i, step in zip(indices, array.strides, strict=True)]
        if not all(map(Index.is_within, varying, array.shape)):
            return None
        if not all(index.is_linear for index in varying):
            flat = linearize(varying, array.shape)
            return self.view(array.reshape(-1), [flat]) if flat.is_linear else None
        offset = weighted_sum(zip(varying, array.strides, strict=True))
        steps = [offset.coefficient(loop.name) for loop in self.op.loops]
        shape = [extent if step else 1 for extent, step in zip(self.extents, steps, strict=True)]
        first = part(array, tuple(slice(index.constant, None) for index in varying))
        return as_strided(first, shape, steps)

    def axes_named(self, names: Collection[str]) -> Axes:
        return frozenset(k for k in self.axes if self.op.loops[k].name in names)

    def axes_of(self, *roots: Expr) -> Axes:
        """The loops along which the expressions may vary."""
        axes = self.axes_named(expr.index_variables(roots))
        for k in (node.number for node in expr.walk(roots) if node.op == "arg"):
            if k in self.views:
                axes |= {axis for axis, n in enumerate(self.views[k].shape) if n > 1}
            else:
                axes = axes.union(
                    *(self.axes_named(i.variables) for i in self.op.operands[k].indices)
                )
        return axes

    def shape(self, axes: Axes, box: Box | None = None) -> tuple[int, ...]:
        sizes = self.extents if box is None else [span.stop - span.start for span in box]
        return tuple(size if k in axes else 1 for k, size in enumerate(sizes))

    def boxes(self, *groups: Axes, limit: int = CHUNK) -> Iterator[Box]:
        """Cut the domain, so that an array over any one group of loops keeps the limit."""
        steps = list(self.extents)
        for group in groups:
            while math.prod(steps[k] for k in group) > limit:
                longest = max(sorted(group), key=steps.__getitem__)
                steps[longest] = ceil_div(steps[longest], 2)
        return itertools.product(
            *(
                [slice(start, min(start + step, extent)) for start in range(0, extent, step)]
                for extent, step in zip(self.extents, steps, strict=True)
            )
        )

    def counters(self, box: Box) -> dict[str, Array]:
        """The values of each loop in a box."""
        return dict(
            zip((loop.name for loop in self.op.loops), np.ogrid[box] if box else (), strict=True)
        )

    def evaluate(
        self, roots: Sequence[Expr], box: Box, known: Mapping[Expr, Array] | None = None
    ) -> list[Array]:
        """The expressions' values in a box. `known` gives those of some nodes."""
        values = dict(known or {})
        nodes = list(expr.walk(roots, values))
        last_user = {operand: node for node in nodes for operand in node.args}
        for node in nodes:
            values[node] = self._compute(node, [values[operand] for operand in node.args], box)
            for operand in set(node.args):
                if last_user[operand] is node and operand not in roots:
                    del values[operand]
        return [values[root].reshape(values[root].shape or (1,) * len(box)) for root in roots]

    def _compute(self, node: Expr, operands: list[Array], box: Box) -> Array:
        match node.op:
            case "const":
                return node.array
            case "arg" if node.number in self.views:
                return part(self.views[node.number], box)
            case "arg":
                counters = self.counters(box)
                indices = [i.evaluate(counters) for i in self.op.operands[node.number].indices]
                return _gather(self.arrays[node.number], indices)
            case "extract":
                return _gather(self.tables[node.number], operands)
            case "position":
                return np.asarray(node.index.evaluate(self.counters(box))).astype(np.int32)
            case "within":
                index = np.asarray(node.index.evaluate(self.counters(box)))
                return np.asarray((index >= 0) & (index < node.attr[1]))
            case "bitcast":
                bits = operands[0].astype(node.args[0].dtype.numpy)
                return semantics.evaluate(node.op, node.dtype, [bits])
        dtype = held_as(node.dtype, self.precise)
        return semantics.evaluate(node.op, dtype, operands, node.attr or "")


def _gather(array: Array, indices: Sequence[Array]) -> Array:
    if not array.size:
        return np.zeros((), array.dtype)
    wide = (np.asarray(index, np.int64) for index in indices)
    clamped = tuple(np.clip(i, 0, n - 1) for i, n in zip(wide, array.shape, strict=True))
    return np.asarray(array[clamped])
