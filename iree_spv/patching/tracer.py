"""Follows a graph while a front end builds it, and knows each size in it as a `Size`."""

from __future__ import annotations

import itertools
import math
from collections.abc import Collection, Mapping, Sequence
from fractions import Fraction

import numpy as np

from iree_spv.dtypes import Array
from iree_spv.frontend.sizes import MAX_AXES, Size, Unproven
from iree_spv.ir import expr
from iree_spv.ir.expr import Expr
from iree_spv.ir.graph import Empty, Graph, Input, Result, StructuredOp, Tensor
from iree_spv.ir.model import Shape
from iree_spv.patching import arithmetic, operands
from iree_spv.patching.dependence import Dependence, Track


class Tracer:
    """`images` has the axes of the inputs that are cut, by name. They grow along `open_axes`."""

    def __init__(
        self, images: Mapping[str, Sequence[int]], size: Shape, open_axes: Collection[int]
    ) -> None:
        self.axes = [Dependence(extent) for extent in size]
        self.permitted: Collection[Tensor] = ()
        self._images, self._open_axes = images, open_axes
        self._seen: set[Tensor] = set()
        self._varying: dict[Tensor, Array] = {}  # Of `arithmetic.Element`.
        self._answers: dict[Tensor, list[Size]] = {}  # Those of `extents`, to be checked.

    @property
    def strides(self) -> tuple[int, ...]:
        return tuple(axis.stride for axis in self.axes)

    def extents(self, tensor: Tensor) -> list[Size]:
        self._visit(tensor)
        rates = [[Fraction(0)] * MAX_AXES for _ in tensor.shape]
        for number in self._open_axes:
            if track := self.axes[number].tracks.get(tensor):
                rates[track.axis][number] = track.scale
        self._answers[tensor] = list(map(Size, map(Fraction, tensor.shape), map(tuple, rates)))
        return self._answers[tensor]

    def contents(self, tensor: Tensor) -> list[Size] | None:
        self._visit(tensor)
        found = self._varying.get(tensor)
        return None if found is None else [arithmetic.as_size(it) for it in found.flat]

    def declare_extents(self, tensor: Tensor, extents: Sequence[Size]) -> None:
        """Such a tensor is an image too. One that an op makes is followed from its output."""
        if isinstance(tensor, Result):
            tensor = tensor.op.outputs[tensor.number].tensor
        if isinstance(tensor, Result | Input):
            return
        for axis, extent in enumerate(extents):
            for dependence, rate in zip(self.axes, extent.rates, strict=False):
                if rate < 0:
                    raise Unproven
                if rate:
                    dependence.tracks.setdefault(tensor, Track(axis, rate))

    def declare_contents(self, tensor: Tensor, contents: Sequence[Size]) -> None:
        elements = [arithmetic.as_element(size, tensor.dtype) for size in contents]
        self._keep(tensor, np.array(elements, object).reshape(tensor.shape))

    def declare_copy(self, tensor: Tensor, source: Tensor) -> None:
        self._visit(source)
        if source in self._varying:
            self._varying[tensor] = self._varying[source]

    def check(self, value: Expr, leaves: Mapping[Expr, Size]) -> None:
        done = {leaf: arithmetic.as_element(size, leaf.dtype) for leaf, size in leaves.items()}
        for node in expr.walk([value], done):
            done[node] = arithmetic.apply(node, [done[it] for it in node.args])

    def require_whole(self, rates: Sequence[Fraction]) -> None:
        for dependence, rate in zip(self.axes, rates, strict=False):
            dependence.require_whole(rate)

    def finish(self, graph: Graph) -> None:
        for port in graph.inputs:
            self._take_input(port.tensor, port.name)
        for port in graph.results:
            self._visit(port.tensor)
        for dependence in self.axes:
            dependence.finish(graph)

    def first_difference(self, larger: Tracer, axis: int) -> object:
        """The layer, if any, that is not as foreseen in the trace of an image one stride larger."""
        for a, b in itertools.zip_longest(self.axes[axis].layers, larger.axes[axis].layers):
            if not (a and b and a.is_like(b)):
                return (a or b).op
        for own, other in itertools.zip_longest(self._answers, larger._answers):
            extents = self._answers.get(own, ())
            foreseen = tuple(it.value + it.rates[axis] * self.strides[axis] for it in extents)
            if not (own and other and other.shape == foreseen):
                return getattr(own or other, "op", own or other)
        return None

    def _visit(self, root: Tensor) -> None:
        stack = [root]
        while stack:
            tensor = stack.pop()
            if tensor in self._seen:
                continue
            if not isinstance(tensor, Result):
                self._seen.add(tensor)
                if isinstance(tensor, Input):
                    self._take_input(tensor, tensor.name)
            elif waiting := [it for it in tensor.op.tensors if it not in self._seen]:
                stack += [tensor, *reversed(waiting)]
            else:
                self._seen.update(tensor.op.results)
                self._follow(tensor.op)

    def _take_input(self, tensor: Tensor, name: str) -> None:
        for dependence, axis in zip(self.axes, self._images.get(name, ()), strict=False):
            dependence.tracks[tensor] = Track(axis, Fraction(1))

    def _follow(self, op: StructuredOp) -> None:
        used = [*(op.operands[k].tensor for k in op.used_arguments), *op.tables]
        used += [output.tensor for output in op.outputs]
        if not any(tensor in self._varying for tensor in used):
            for dependence in self.axes:
                dependence.follow(op)
            return
        try:
            if math.prod(loop.extent for loop in op.loops) > arithmetic.MAX_POINTS:
                raise Unproven
            made = arithmetic.evaluate(op, {it: self._elements(it) for it in op.tensors})
        except Unproven as failure:  # An op that has no name yet gets that of the one being read.
            raise Unproven(op if op.label or op.location else None, failure.reason) from None
        for result, elements in zip(op.results, made, strict=True):
            self._keep(result, elements)

    def _elements(self, tensor: Tensor) -> Array:
        if tensor in self._varying:
            return self._varying[tensor]
        grows = any(tensor in dependence.tracks for dependence in self.axes)
        if grows or tensor.size > arithmetic.MAX_POINTS:
            raise Unproven
        data = np.zeros(tensor.shape) if isinstance(tensor, Empty) else operands.contents(tensor)
        if data is None:
            raise Unproven
        elements = [expr.const(number, tensor.dtype) for number in data.flat]
        return np.array(elements, object).reshape(tensor.shape)

    def _keep(self, tensor: Tensor, elements: Array) -> None:
        if not all(isinstance(it, Expr) for it in elements.flat):
            self._varying[tensor] = elements
