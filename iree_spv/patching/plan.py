"""From a model and a patch's size to the graph of one patch, and the grid that patches follow."""

from __future__ import annotations

import contextlib
import itertools
import numbers
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from fractions import Fraction
from typing import Any, TypeVar

from iree_spv import sizes
from iree_spv.bundle.model import CutAxis, CutPort, Patching
from iree_spv.bundle.patches import Images, nearest_sizes, spell
from iree_spv.dtypes import Array
from iree_spv.errors import Error, InputError
from iree_spv.frontend.fitting import fit
from iree_spv.index import round_up
from iree_spv.ir.graph import Graph
from iree_spv.ir.model import Model, Shape
from iree_spv.patching import proof
from iree_spv.patching.dependence import Dependence, Track, Uncuttable
from iree_spv.sizes import Dim

Extent = TypeVar("Extent", int, int | None)

# When a patch does not fit, multiples of these are tried, to learn which sizes do.
_COMMON_STRIDES = (2**8, 2**8 * 3 * 5)
_COLOURS = 4  # An axis that is no longer holds channels, even if the network could be cut along it.


class PatchedModel:
    """A model that takes images of any size, and is compiled for `patch`."""

    def __init__(self, model: Model, patch: object) -> None:
        given: list[Any] = list(patch) if isinstance(patch, Sequence) else [patch]
        if not 1 <= len(given) <= 3 or not all(
            isinstance(n, numbers.Integral) and not isinstance(n, bool) and int(n) > 0
            for n in given
        ):
            raise InputError(f"patch is {patch!r}, but 1 to 3 positive extents were expected")
        self._model = model
        self._patch = tuple(map(int, given))
        self.images = _find_images(model, self._patch)
        self.parameters = tuple(  # With the patch's extents.
            replace(it, shape=_resized(it.shape, self.images.get(position), self._patch))
            for position, it in enumerate(model.parameters)
        )

    def specialize(
        self, shapes: Sequence[Shape], contents: Mapping[int, Array]
    ) -> tuple[Graph, Patching]:
        network, patch = _Network(self._model, self.images, shapes, contents), self._patch
        try:
            graph, found = network.examine(patch)
        except Error as error:
            raise network.explain(patch, error) from None
        strides = tuple(it.stride for it in found)
        if network.on_stride(found) or any(it.size < it.least_size for it in found):
            raise network.refuse(patch, found)
        ports = [
            CutPort(position, tuple(map(CutAxis, axes, strides, [0] * len(axes))))
            for position, axes in self.images.items()
        ]
        for number, port in enumerate(graph.results):
            tracks = [(it.results[number][1], it.stride) for it in found]
            if len({track.axis for track, _ in tracks}) < len(tracks):
                raise Uncuttable(f"the result {port.name!r}", "mixes the image's axes")
            axes = [CutAxis(it.axis, int(it.scale * stride), it.after) for it, stride in tracks]
            ports.append(CutPort(len(graph.inputs) + number, tuple(axes)))
        graph = network.with_smaller_images(patch, found) or graph
        return graph, Patching(patch, strides, tuple(it.step for it in found), tuple(ports))


@dataclass(frozen=True)
class _Network:
    """The model at any size of its images."""

    model: Model
    images: Images
    shapes: Sequence[Shape]
    contents: Mapping[int, Array]

    @property
    def declared(self) -> tuple[int | None, ...]:
        position, axes = next(iter(self.images.items()))
        return tuple(self.model.parameters[position].shape[axis] for axis in axes)

    def graph(self, size: Shape) -> Graph:
        shapes = [_resized(it, self.images.get(k), size) for k, it in enumerate(self.shapes)]
        graph = self.model.specialize(shapes, self.contents)
        if [port.tensor.shape for port in graph.inputs] != shapes:
            raise InputError("its shapes are fixed")
        return graph

    def takes(self, size: Shape) -> bool:
        try:
            self.graph(size)
        except Error:
            return False
        return True

    def follow(self, graph: Graph, size: Shape) -> list[Dependence]:
        """The analysis of a graph of one size, which says nothing of others."""
        tracks = [
            {
                graph.inputs[k].tensor: Track(axes[axis], Fraction(1))
                for k, axes in self.images.items()
            }
            for axis in range(len(size))
        ]
        return [Dependence(graph, n, given, 1) for n, given in zip(size, tracks, strict=True)]

    def examine(self, size: Shape) -> tuple[Graph, list[Dependence]]:
        """The graph at this size, having proved that its layers do the same at all larger ones."""
        graph = self.graph(size)
        try:
            found = self.follow(graph, size)
        except Uncuttable as plain:
            if size == self.declared:
                raise
            try:  # The proof also knows which constants grow with the image.
                return graph, proof.prove(
                    self.graph, self.images, size, dict.fromkeys(range(len(size)), 1)
                )
            except Uncuttable as error:
                raise (
                    plain
                    if f"{getattr(plain.layer, 'label', None)!r}" in str(error.layer)
                    else error
                ) from None

        def is_open(axis: int) -> bool:
            """A source of one size may take no other."""
            more = (round_up(n, found[axis].stride) for n in (1, size[axis]))
            larger = (_resized(size, [axis], [size[axis] + n]) for n in more)
            return size != self.declared or any(map(self.takes, larger))

        strides = {axis: it.stride for axis, it in enumerate(found) if is_open(axis)}
        return graph, proof.prove(self.graph, self.images, size, strides) if strides else found

    def with_smaller_images(self, patch: Shape, found: Sequence[Dependence]) -> Graph | None:
        """The graph for the patch and for the sizes that are whole strides below it, if any."""
        image = [
            sizes.symbol(name, Dim((n - 1) % it.stride + 1, n, step=it.stride, typical=n))
            for name, n, it in zip(proof.NAMES, patch, found, strict=False)
        ]
        shapes = [_resized(it, self.images.get(k), image) for k, it in enumerate(self.shapes)]
        try:
            graph = fit(self.model, shapes, self.contents, lenient=True)
            symbols = sizes.symbols(*(n for port in graph.inputs for n in port.tensor.shape))
            least, most = ({it.name: it.dim.values[end] for it in symbols} for end in (0, -1))
            # An image may be small along one axis, and be cut along another.
            for axis, wanted in enumerate(found):
                size = least | {proof.NAMES[axis]: patch[axis]}
                own = proof.follow(graph, self.images, axis, size, wanted.stride)
                if own.stride != wanted.stride or own.result_tracks != wanted.result_tracks:
                    return None
        except Error:
            return None
        largest = [port.tensor.shape for port in graph.at(most).inputs]
        is_whole = largest == [port.tensor.shape for port in graph.at().inputs] == list(self.shapes)
        return graph if symbols and is_whole else None

    def try_to_examine(self, size: Shape) -> list[Dependence] | None:
        try:
            return self.examine(size)[1]
        except Error:
            return None

    def on_stride(self, found: Sequence[Dependence]) -> list[Dependence] | None:
        """For a size off the stride, the analysis at the next multiple, if the network takes it.

        One without padding may not. Others do, and a patch off the stride would tie them to images
        that are off it too.
        """
        aligned = tuple(round_up(it.size, it.stride) for it in found)
        return self.try_to_examine(aligned) if any(it.size % it.stride for it in found) else None

    def explain(self, patch: Shape, error: Error) -> Error:
        """Why the patch failed. A larger one shows the stride, and layers without tiny extents."""
        for stride in _COMMON_STRIDES:
            try:
                larger = tuple(round_up(n + 1, stride) + stride for n in patch)
                return self.refuse(patch, self.examine(larger)[1], cause=error)
            except Uncuttable as reason:
                return reason
            except Error:
                continue
        if isinstance(error, Uncuttable):
            return error
        remedy = "choose a patch of a size that the network takes"
        if None not in self.declared:
            remedy = f"leave its size open in the source, or use the patch {spell(self.declared)}"
        return InputError(f"the network does not fit a patch of {spell(patch)}: {error}; {remedy}")

    def refuse(
        self, patch: Shape, found: Sequence[Dependence], cause: Error | None = None
    ) -> Error:
        """The error for a patch that does not work, given the analysis at any size."""
        found = self.on_stride(found) or found
        least, strides = self._smallest_patch(found), [it.stride for it in found]
        if any(n < bound for n, bound in zip(patch, least, strict=True)):
            overlap = spell([it.size - it.step for it in found])
            fault = f"is too small for the receptive field, as neighbours overlap by {overlap}"
        elif any((n - it.size) % it.stride for n, it in zip(patch, found, strict=True)):
            fault = f"is off the network's stride of {spell(strides)}"
        else:
            return InputError(f"a patch of {spell(patch)} fails: {cause}; choose a larger one")
        remedy = nearest_sizes(patch, least, strides)
        if patch == self.declared:
            remedy += ", if the source leaves its size open"
        return InputError(f"a patch of {spell(patch)} {fault}; {remedy}")

    def _smallest_patch(self, found: Sequence[Dependence]) -> Shape:
        """Beyond the margins, each layer needs a few elements to be told from a global one."""
        for extra in (0, 1, 2, 4, 8, 16, 32):
            size = tuple(it.least_size + extra * it.stride for it in found)
            if self.try_to_examine(size):
                return size
        return tuple(it.least_size for it in found)


def _find_images(model: Model, patch: Shape) -> Images:
    """The axes are an input's last ones, or those before its channels.

    Open dimensions decide which, then those equal to the patch, then the layers themselves.
    """
    shapes, rank = [parameter.shape for parameter in model.parameters], len(patch)

    def axes_of(position: int, after: int) -> tuple[int, ...]:
        return tuple(range(len(shapes[position]) - rank - after, len(shapes[position]) - after))

    def extents(position: int, after: int) -> tuple[int | None, ...]:
        axes = axes_of(position, after)
        return tuple(shapes[position][axis] for axis in axes) if axes[0] >= 0 else ()

    def merit(choice: tuple[int, int]) -> tuple[int, ...]:
        position, own = choice[0], extents(*choice)
        narrowest = min(n or max(patch) for n in own)  # Channels are few, as a rule.
        return (len(shapes[position]), own.count(None), own == patch, -position, narrowest)

    def with_equal_extents(leader: int, after: int) -> Images:
        """Other inputs of the same size are images too; a mask may lack the channels."""
        return {
            position: axes_of(position, layout)
            for position, shape in enumerate(shapes)
            for layout in (0, after)
            if extents(position, layout) == extents(leader, after)
            and len(shape) >= min(len(shapes[leader]), 2)
        }

    choices = [it for it in itertools.product(range(len(shapes)), (0, 1)) if extents(*it)]
    if not choices:
        raise InputError(f"the patch {spell(patch)} has more axes than any input: give fewer")
    choices.sort(key=merit, reverse=True)
    rivals = [it for it in choices[1:] if it[0] == choices[0][0] and merit(it)[-1] > _COLOURS]
    candidates = [with_equal_extents(*it) for it in (choices[0], *rivals)]
    if model.is_static:
        fixed = [tuple(n or 0 for n in shape) for shape in shapes]
        for images in candidates:
            network = _Network(model, images, fixed, {})
            with contextlib.suppress(Uncuttable):
                size = tuple(n or 0 for n in network.declared)
                network.follow(network.graph(size), size)
                return images
    return candidates[0]


def _resized(
    shape: Sequence[Extent], axes: Sequence[int] | None, size: Sequence[int]
) -> tuple[Extent, ...]:
    new = dict(zip(axes, size, strict=True)) if axes else {}
    return tuple(new.get(axis, extent) for axis, extent in enumerate(shape))
