"""Layouts, and the pass that gives each stored tensor of a graph its layout and stored type.

Arguments, results and constants are row-major. A temporary has its channels innermost if a
convolution made it, and otherwise follows the temporary that it was made from, so a network keeps
one layout between its edges. The parts of a concat are boxes in the layout of the whole.
"""

from __future__ import annotations

import itertools
import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from functools import cached_property

from iree_spv.dtypes import PIXELS, DType
from iree_spv.flow.dispatch import Dispatch, Storage
from iree_spv.flow.fuse import Fused
from iree_spv.flow.stage import Write, coordinate
from iree_spv.index import Index, linearize, round_up
from iree_spv.ir import expr
from iree_spv.ir.graph import Constant, Graph, Port, Tensor
from iree_spv.ir.product import product_of
from iree_spv.sizes import divisor, is_fixed
from iree_spv.target import Target

_VECTOR_BYTES = 16  # The widest load of a GPU.


@dataclass(frozen=True)
class Layout:
    """Where a tensor's elements lie in a storage: an index per storage axis, over `coordinate`s.

    For a tensor of the shape (n, c, h, w):

    | Layout                 | `shape`            | `indices`                 |
    |------------------------|--------------------|---------------------------|
    | Channels last          | n, h, w, c         | n, h, w, c                |
    | With 5 channels padded | n, h, w, 8         | n, h, w, c                |
    | A part of a concat     | n, h, w, 32 + c    | n, h, w, 32 + c           |
    | In blocks of 4         | n, c / 4, h, w, 4  | n, c // 4, h, w, c % 4    |
    """

    shape: tuple[int, ...]
    indices: tuple[Index, ...]
    start: int = 0  # The elements of other tensors that come before it in the storage.

    @staticmethod
    def ordered(shape: Sequence[int], order: Sequence[int] | None = None) -> Layout:
        """The tensor's own axes, from the slowest to the fastest; by default row-major."""
        axes = range(len(shape)) if order is None else order
        return Layout(tuple(shape[k] for k in axes), tuple(coordinate(k, shape[k]) for k in axes))

    @cached_property
    def _flat(self) -> Index:
        return linearize(self.indices, self.shape) + self.start

    def offset(self, indices: Sequence[Index]) -> Index:
        """The position in the storage of the tensor's element at `indices`."""
        return self._flat.substitute(_by_coordinate(indices))

    def stride(self, axis: int) -> int:
        """How far apart neighbours along one of the tensor's axes lie. It must not be blocked."""
        name = coordinate(axis, 1).name or ""
        stride = self._flat.coefficient(name)
        assert stride != 0 or name not in self._flat.variables, f"axis {axis} of {self} is blocked"
        return stride

    def box(self, origin: Sequence[int], shape: Sequence[int]) -> Layout:
        """The layout of the part of the tensor that starts at `origin`."""
        shifted = [coordinate(k, extent) + origin[k] for k, extent in enumerate(shape)]
        moved = (index.substitute(_by_coordinate(shifted)) for index in self.indices)
        return replace(self, indices=tuple(moved))

    def __str__(self) -> str:
        return f"[{', '.join(map(str, self.indices))}] of the source's tensor"


@dataclass(frozen=True)
class Placed:
    """Where a tensor lies. Its storage's type may be narrower than its own."""

    storage: Storage
    layout: Layout
    # An axis and an extent: up to there, the tensor is followed by zeros along that axis.
    padding: tuple[int, int] | None = None

    @staticmethod
    def of_constant(tensor: Constant) -> Placed:
        storage = Storage(tensor.name, "constant", tensor.dtype, tensor.shape, tensor.data)
        return Placed(storage, Layout.ordered(tensor.shape))


Places = dict[int | Tensor, Placed]  # Results go by their numbers.


def assign_layouts(graph: Graph, fused: Fused, target: Target) -> Places:
    """The place of every tensor that the groups read or store, apart from constants."""
    places: Places = {port.tensor: _port(port, True) for port in graph.inputs}
    places |= {number: _port(port, False) for number, port in enumerate(graph.results)}
    places |= {tensor: places[number] for tensor, number in fused.results.items()}
    stores: dict[Tensor, list[tuple[Dispatch, Write]]] = {}
    minor: dict[Tensor, list[int]] = {}  # The axes of each temporary that go innermost.

    def layout_so_far(tensor: Tensor) -> Layout | None:
        whole = fused.whole(tensor)
        return _with_innermost(whole.shape, minor[whole]) if whole in minor else None

    for group in fused.groups:
        places |= _locals(group)
    for group in (it for whole in fused.groups for it in whole.passes if it.writes):
        loop = _minor_loop(group, layout_so_far)
        for output in group.writes:
            if isinstance(output.destination, Tensor):
                whole = fused.whole(output.destination)
                stores.setdefault(whole, []).append((group, output))
                if whole not in places and not minor.get(whole):
                    minor[whole] = [k for k, i in enumerate(output.indices) if loop in i.variables]
    operands = {fused.whole(t) for group in fused.groups if group.root.op for t in group.sites}
    for whole, axes in minor.items():
        dtype = fused.stored_type(whole)
        layout, padding = _with_innermost(whole.shape, axes), None
        if target.rules == "gpu" and whole in operands and len(axes) == 1:
            padding = _padding(whole, axes[0], dtype, stores[whole], fused)
        if padding:
            layout = replace(layout, shape=(*layout.shape[:-1], padding[1]))
        words = "row-major" if layout == Layout.ordered(whole.shape) else str(layout)
        name = _name(*stores[whole][-1])
        storage = Storage(name, "temporary", dtype, layout.shape, layout=words)
        places[whole] = Placed(storage, layout, padding)
    for tensor, part in fused.parts.items():
        if part.whole not in places:  # The concat's consumer was shared out among its producers.
            continue
        outer, padding = places[part.whole], None
        if outer.padding and _is_last(tensor, outer.padding[0], fused):
            axis, extent = outer.padding
            padding = (axis, extent - part.origin[axis])
        places[tensor] = Placed(outer.storage, outer.layout.box(part.origin, tensor.shape), padding)
    for group in fused.groups:
        for tensors in fused.temporary_sets(group):
            _join(places, [places[tensor].storage for tensor in tensors])
    return places


def _join(places: Places, storages: Sequence[Storage]) -> None:
    """Lay the storages end to end in a new one, the most aligned first."""
    own = sorted(dict.fromkeys(storages), key=lambda it: -(divisor(it.size) & -divisor(it.size)))
    if len(own) > 1:
        starts = dict(
            zip(own, itertools.accumulate((it.size for it in own), initial=0), strict=False)
        )
        size = sum(it.size for it in own)
        both = replace(storages[-1], shape=(size,), layout=f"{len(own)} joined")
        for key, place in places.items():
            if place.storage in starts:
                layout = replace(place.layout, start=place.layout.start + starts[place.storage])
                places[key] = replace(place, storage=both, layout=layout)


def _locals(group: Dispatch) -> Places:
    """What a group stores for its own later stages: a row for each point of the shared loops."""
    shared = {loop.name for loop in group.shared_loops}
    found: Places = {}
    for write in group.writes:
        if isinstance(tensor := write.destination, Tensor) and tensor in group.sites:
            inner = [k for k, index in enumerate(write.indices) if not index.variables & shared]
            length = math.prod(tensor.shape[axis] for axis in inner)
            shape = (tensor.size // length, length)
            storage = Storage(_name(group, write), "temporary", tensor.dtype, shape, is_local=True)
            found[write.destination] = Placed(storage, _with_innermost(tensor.shape, inner))
    return found


def _by_coordinate(indices: Sequence[Index]) -> dict[str, Index]:
    return {coordinate(axis, 1).name or "": index for axis, index in enumerate(indices)}


def _port(port: Port, is_input: bool) -> Placed:
    tensor = port.tensor
    storage = Storage(
        port.name,
        "input" if is_input else "output",
        tensor.dtype,
        tensor.shape,
        layout=PIXELS if port.is_image else "row-major",
        unsigned=port.unsigned,
    )
    return Placed(storage, Layout.ordered(tensor.shape))


def _name(group: Dispatch, output: Write) -> str:
    """A temporary is called after the layer that makes it."""
    made = [op for op in group.fused if output.destination in op.results]
    return next((op.label for op in (*made, *group.fused) if op.label), group.name)


def _with_innermost(shape: Sequence[int], axes: Sequence[int]) -> Layout:
    return Layout.ordered(shape, [*(k for k in range(len(shape)) if k not in axes), *axes])


def _minor_loop(group: Dispatch, layout_of: Callable[[Tensor], Layout | None]) -> str | None:
    """The loop that should run along memory in what the group stores."""
    wide = {loop.name for loop in group.loops if loop.iterates and not loop.is_reduction}
    if group.root.op and product_of(group.root.op) and (channels := _channels(group)) is not None:
        return next((name for name in channels[::-1] if name in wide), None)
    for e in expr.walk(group.loop_expressions):
        layout = layout_of(e.attr) if e.op == "element_of" else None
        indices = [index for arg in e.args if layout and (index := expr.index_of(arg)) is not None]
        if layout and len(indices) == len(e.args):
            offset = layout.offset(indices)
            return next((name for name in sorted(wide) if offset.coefficient(name) == 1), None)
    return None


def _channels(group: Dispatch) -> list[str] | None:
    """A convolution's loops over groups, then over output channels; None for another product."""
    taps = {loop.name for loop in group.loops if loop.is_reduction}
    for image, weights in itertools.permutations(group.operands[:2], 2):
        windows = [i for i in image.indices if i.variables & taps and i.variables - taps]
        in_image, in_weights = (_variables(own.indices) for own in (image, weights))
        if sliding := _variables(windows) - taps - in_weights:
            # Phases index the filter too, but share the result's axes with the sliding loops.
            spatial = [index for index in group.writes[0].indices if index.variables & sliding]
            phases = _variables(spatial + [i for i in windows if i.variables & sliding])
            names = [loop.name for loop in group.loops if loop.name in in_weights - taps - phases]
            return sorted(names, key=lambda name: name not in in_image)
    return None


def _variables(indices: Sequence[Index]) -> frozenset[str]:
    return frozenset().union(*(index.variables for index in indices))


def _is_last(tensor: Tensor, axis: int, fused: Fused) -> bool:
    """Whether a tensor ends, along an axis, where the concat that holds it does."""
    start = fused.parts[tensor].origin[axis] if tensor in fused.parts else 0
    return start + tensor.shape[axis] == fused.whole(tensor).shape[axis]


def _padding(
    whole: Tensor, axis: int, dtype: DType, stores: Sequence[tuple[Dispatch, Write]], fused: Fused
) -> tuple[int, int] | None:
    """Narrow channels are padded to whole vectors, if their producers can write the zeros."""
    extent = round_up(whole.shape[axis], _VECTOR_BYTES // dtype.itemsize)
    if dtype not in (DType.f16, DType.i8) or extent == whole.shape[axis] or not is_fixed(extent):
        return None
    for group, output in stores:
        tensor = output.destination
        assert isinstance(tensor, Tensor)
        if _is_last(tensor, axis, fused) and not _can_extend(group, output, axis):
            return None
    return axis, extent


def _can_extend(group: Dispatch, write: Write, axis: int) -> bool:
    """Whether one loop runs along all of the axis, and has no other part in the store."""
    name, tensor = write.indices[axis].name, write.destination
    others = [index for k, index in enumerate(write.indices) if k != axis]
    used = expr.index_variables([write.guard]).union(_variables(others), group.pool_sizes)
    is_whole = isinstance(tensor, Tensor) and group.extents.get(name or "") == tensor.shape[axis]
    return is_whole and name not in used
