"""Follow one axis of the image through a graph: its total stride, and its receptive field.

A network can be cut along an axis if moving the image by some stride moves every tensor by a whole
number of elements. A patch then computes the whole image's values, except in a margin at each edge
that is a cut: there it has read padding where the image goes on.
"""

from __future__ import annotations

import math
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from fractions import Fraction

import numpy as np

from iree_spv.dtypes import Array
from iree_spv.errors import SourceError
from iree_spv.index import Index
from iree_spv.ir import expr
from iree_spv.ir.graph import Empty, Graph, StructuredOp, Tensor
from iree_spv.ir.model import FIXED_SIZE
from iree_spv.patching import operands
from iree_spv.patching.motion import Motion

Read = tuple[Tensor, Sequence[Index | None]]  # None is an index that depends on data.


class Uncuttable(SourceError):
    """No patch would give the whole image's values."""

    def __init__(self, layer: object, reason: str = "changes with the size of the image") -> None:
        super().__init__(
            f"the network cannot be cut into patches: {layer} {reason}; compile it without "
            "patches, or only the layers before that one (--last)"
        )
        self.layer = layer


@dataclass(frozen=True)
class Track:
    """Where the image's axis runs in a tensor."""

    axis: int
    scale: Fraction  # Elements per element of the image.
    before: int = 0  # The margins: the elements at each end that a cut spoils.
    after: int = 0


@dataclass
class Layer:
    """What an op does along the axis, in terms that do not depend on the image's size."""

    op: StructuredOp
    facts: list[object] = field(default_factory=list)
    tables: list[Array] = field(default_factory=list)

    def is_like(self, other: Layer) -> bool:
        return self.facts == other.facts and all(
            a.shape == b.shape and (np.array_equal(a, b) or operands.agree(a, b).all())
            for a, b in zip(self.tables, other.tables, strict=True)
        )


class Dependence:
    """The analysis along one axis of an image, on which it has `size` elements.

    `given` has the inputs that are cut, and other tensors that no op makes but that grow with it.
    """

    def __init__(self, graph: Graph, size: int, given: Mapping[Tensor, Track], stride: int) -> None:
        self.size, self.stride, self.tracks = size, stride, dict(given)
        self.layers: list[Layer] = []  # One for each op.
        self._least = 1  # The size below which a reflection reads the opposite margin.
        for op in graph.ops:
            reads = list(_reads(op))
            moving = [read for read in reads if read[0] in self.tracks]
            moving += [(it.tensor, it.indices) for it in op.outputs if it.tensor in self.tracks]
            if moving and FIXED_SIZE in op.attributes:
                raise Uncuttable("an adaptive pool", "gives one size for every image")
            if moving:
                self._follow(op, reads, moving[0])
            else:
                self.layers.append(
                    Layer(op, [op.loops, op.body, [it.indices for it in op.operands]])
                )
        for port in graph.results:
            if port.tensor not in self.tracks:
                raise Uncuttable(f"the result {port.name!r}", "does not come from the image")
        self.results = [(port.tensor, self.tracks[port.tensor]) for port in graph.results]

    @property
    def result_tracks(self) -> list[Track]:
        return [track for _, track in self.results]

    @property
    def step(self) -> int:
        """The longest move between patches that leaves no gap in any result. May be negative."""
        exact = min(
            (tensor.shape[it.axis] - it.before - it.after) / it.scale for tensor, it in self.results
        )
        return math.floor(exact / self.stride) * self.stride

    @property
    def least_size(self) -> int:
        """The smallest patch that works, among sizes that differ from this one by whole strides."""
        least = max(self._least, self.size - self.step + self.stride)
        return least + (self.size - least) % self.stride

    def _follow(self, op: StructuredOp, reads: Sequence[Read], moving: Read) -> None:
        extents = {loop.name: loop.extent for loop in op.loops}
        loop, scale = self._moving_loop(op, moving, extents)
        layer, margins = Layer(op), [(0, 0)]

        def motion(index: Index) -> Motion:
            found = Motion.of(index, loop, extents)
            self._require_whole(scale / found.period)
            if (ends := found.deviations) is None:
                raise Uncuttable(op)
            margins.append((len(ends[0]), len(ends[1])))
            layer.facts.append(str(found.steady))
            return found

        for tensor, indices in reads:
            if tensor in self.tracks:
                motions = [motion(index) if index else None for index in indices]
                margins.append(self._read_image(op, tensor, motions, scale))
            else:
                tensor, indices = operands.behind_views(tensor, indices)
                motions = [motion(index) if index else None for index in indices]
                margins += self._read_table(layer, tensor, motions, scale)
        for value in _uses_of_indices(op):
            if (position := expr.index_of(value)) is not None:
                if motion(position).slope:
                    raise Uncuttable(op, "uses positions in the image")
            elif (guard := motion(value.index)).slope < 0:
                margins.append(motion(-guard.index).leaving(1 - value.attr[1], 0))
            elif guard.slope:
                margins.append(guard.leaving(0, value.attr[1] - 1))
        before, after = map(max, zip(*margins, strict=True))
        for result, output in zip(op.results, op.outputs, strict=True):
            axes = [k for k, index in enumerate(output.indices) if loop in index.variables]
            covered = [(output.indices[k].name, result.shape[k]) for k in axes]
            if covered != [(loop, extents[loop])]:
                raise Uncuttable(op, "scatters its results along an axis of the image")
            self.tracks[result] = Track(axes[0], scale, before, after)
        sizes = extents | {loop: extents[loop] - scale * self.size}
        body = [(e.op, e.dtype, None if _has_index(e) else e.attr) for e in expr.walk(op.body)]
        layer.facts += [op.name, sizes, body, scale, margins]
        self.layers.append(layer)

    def _moving_loop(
        self, op: StructuredOp, read: Read, extents: Mapping[str, int]
    ) -> tuple[str, Fraction]:
        """The parallel loop that runs along the axis, and its iterations per image element."""
        tensor, indices = read
        track = self.tracks[tensor]
        if (index := indices[track.axis]) is None:
            raise Uncuttable(op, "gathers along an axis of the image")
        slopes = {x: Motion.of(index, x.name, extents).slope for x in op.loops}
        loop = max(slopes, key=lambda x: 0 if x.is_reduction else slopes[x], default=None)
        if loop is None or loop.is_reduction or slopes[loop] <= 0:
            if any(slope and x.is_reduction for x, slope in slopes.items()):
                raise Uncuttable(op, "combines a whole axis of the image")
            raise Uncuttable(op, "moves elements from one part of the image to another")
        return loop.name, track.scale / slopes[loop]

    def _read_image(
        self, op: StructuredOp, tensor: Tensor, motions: Sequence[Motion | None], scale: Fraction
    ) -> tuple[int, int]:
        """The op's margins, as far as they come from this read."""
        track = self.tracks[tensor]
        along = motions[track.axis]
        others = [it for it in motions if it and it is not along]
        if not along or along.slope * scale != track.scale or any(it.slope for it in others):
            raise Uncuttable(op, "joins elements from distant parts of the image")
        first, last = track.before, tensor.shape[track.axis] - 1 - track.after
        # At a true edge of the image, what a reflection reads must not lie in the far margin.
        assert along.deviations is not None
        before, after = along.deviations
        if before.size or after.size:
            reach = [before.max() - last] if before.size else []
            reach += [first - after.min()] if after.size else []
            self._least = max(self._least, self.size + math.ceil(int(max(reach)) / track.scale))
        return along.leaving(first, last)

    def _read_table(
        self, layer: Layer, tensor: Tensor, motions: Sequence[Motion | None], scale: Fraction
    ) -> list[tuple[int, int]]:
        """The margins that come from an operand such as a pool's counts, which change at edges."""
        moving = [(axis, along) for axis, along in enumerate(motions) if along and along.slope]
        if not moving:
            return []
        data, margins = operands.contents(tensor), []
        if data is None:
            raise Uncuttable(
                layer.op, "has an operand that spans the image, but is not cut with it"
            )
        data = data[(*(slice(None if step else 1) for step in data.strides), ...)]
        for axis, along in moving:
            found = operands.repetition(data, axis)
            if found is None or along.slope < 0:
                raise Uncuttable(layer.op, "has an operand that changes across the image")
            # It must grow with the image, or a larger one would read beyond the part that repeats.
            layer.facts.append(tensor.shape[axis] - along.slope * scale * self.size)
            self._require_whole(scale * along.slope / found.period)
            margins.append(along.leaving(found.before, tensor.shape[axis] - 1 - found.after))
            count = data.shape[axis]
            ends = [*range(found.before + found.period), *range(count - found.after, count)]
            data = data.take(ends, axis)
        layer.tables.append(data)
        return margins

    def _require_whole(self, per_element: Fraction) -> None:
        self.stride = math.lcm(self.stride, per_element.denominator)


def _reads(op: StructuredOp) -> Iterator[Read]:
    """The accesses whose elements reach a result."""
    for number, access in enumerate(op.operands):
        is_kept = number >= len(op.inputs) and not all(index.name for index in access.indices)
        if (is_kept or number in op.used_arguments) and not isinstance(access.tensor, Empty):
            yield access.tensor, access.indices
    for value in expr.walk(op.body):
        if value.op == "extract":
            yield op.tables[value.number], [expr.index_of(index) for index in value.args]


def _uses_of_indices(op: StructuredOp) -> list[expr.Expr]:
    """The guards, and the positions that the body computes with."""
    users = [value for value in expr.walk(op.body) if value.op != "extract"]
    used = dict.fromkeys([*op.body, *(operand for value in users for operand in value.args)])
    return list(filter(_has_index, used))


def _has_index(value: expr.Expr) -> bool:
    return value.op in ("position", "within")
