"""The range that a program with open dimensions is compiled for, once it meets a second size."""

from __future__ import annotations

import math
from collections.abc import Callable, Mapping, Sequence
from dataclasses import replace
from typing import NamedTuple

from iree_spv import sizes
from iree_spv.api import arguments
from iree_spv.bundle.model import Bundle
from iree_spv.bundle.table import dims_of
from iree_spv.dtypes import Array
from iree_spv.errors import LimitError, RangeError
from iree_spv.frontend.fitting import Shapes, fit, resized
from iree_spv.index import round_up
from iree_spv.ir.graph import Graph
from iree_spv.ir.model import Model
from iree_spv.sizes import Dim
from iree_spv.target import Target

Place = tuple[int, int]  # An input, and one of its axes.

_MOST_BYTES = 2**30  # Of one tensor at the top of the range, if the target allows as much.
_MOST_EXTENT, _MOST_GROWTH = 2**14, 64  # An axis may grow to whichever of these gives more.
# The axes grow together until the room is used up. A batch stays this many times smaller than the
# others. An axis that has not varied stays so far behind, or further if it is a batch.
_BATCH_SHARE, _LAG, _BATCH_LAG = 16, 512, 2048
_LEAST_TYPICAL = 64  # Along an axis that varies: kernels for a shorter one would have no tiles.


class _Growth(NamedTuple):
    share: int
    lag: int
    ceiling: int


def widened(
    model: Model,
    seen: Sequence[Shapes],
    contents: Mapping[int, Array],
    targets: Sequence[Target],
    compile_graph: Callable[[Graph], Bundle],
) -> Bundle:
    """A bundle for the last of the shapes that calls have had, and for as many others as fit."""
    fit(model, seen[-1], contents)  # A size that the source refuses must cost no compilation.
    extents = {
        (number, axis): {shapes[number][axis] for shapes in seen} - {0}
        for number, parameter in enumerate(model.parameters)
        for axis, extent in enumerate(parameter.shape)
        if extent is None
    }
    varied = {place: own for place, own in extents.items() if len(own) > 1}
    room = min(min(it.max_buffer_range, it.max_allocation, _MOST_BYTES) for it in targets)

    def attempt(axes: Mapping[Place, set[int]], room: int) -> Bundle:
        # Kernels for a large size lose little at a small one, unless that takes another path.
        for typical in (max(seen, key=_elements), seen[-1]):
            graph = fit(model, _around(model, typical, axes), contents, lenient=True)
            graph = fit(model, _grown(graph, axes, room), contents, lenient=True)
            if _takes(graph, seen[-1]):
                break
        for (number, axis), own in varied.items():
            if sizes.is_fixed(graph.inputs[number].tensor.shape[axis]):
                # As the only range, the axis is refused in the name of the op that fixes it.
                fit(model, _around(model, typical, {(number, axis): own}), contents, lenient=True)
        return compile_graph(graph)

    try:
        try:
            return attempt(extents, room)
        except LimitError:
            room //= _MOST_GROWTH
            return attempt(extents, room)
    except (LimitError, RangeError):
        if varied == extents:
            raise
        return attempt(varied, room)


def _elements(shapes: Shapes) -> int:
    return sum(sizes.typical(math.prod(shape)) for shape in shapes)


def _around(model: Model, typical: Shapes, axes: Mapping[Place, set[int]]) -> Shapes:
    """A first range, in which the source shows its steps, and which axes follow from others."""
    shapes = [list(shape) for shape in typical]
    for (number, axis), extents in axes.items():
        dim = Dim(1, min(2 * max(extents), 2**31 - 1), typical=shapes[number][axis] or None)
        shapes[number][axis] = arguments.axis_size(model.parameters, number, axis, dim)
    return tuple(map(tuple, shapes))


def _grown(graph: Graph, axes: Mapping[Place, set[int]], room: int) -> Shapes:
    """The graph's shapes, with the tops raised in turn while each tensor fits in `room` bytes."""
    shapes = tuple(port.tensor.shape for port in graph.inputs)
    tensors = [*(it.tensor for it in graph.inputs), *(it for op in graph.ops for it in op.results)]
    needs = {it.size * it.dtype.itemsize for it in tensors if not sizes.is_fixed(*it.shape)}
    places, symbols = dims_of(shapes)
    dims, growing = {it.name: it.dim for it in symbols}, {}
    for place, it in zip(places, symbols, strict=True):
        if not (extents := axes.get((place.input, place.axis))):
            continue
        is_batch, has_varied = place.axis == 0 and len(shapes[place.input]) > 1, len(extents) > 1
        if not has_varied and place.max + place.step <= 2 * it.typical:
            dims[it.name] = Dim(it.typical, it.typical)  # The source leaves it little choice.
            continue
        typical = it.typical
        if has_varied and not is_batch:
            typical += max(_LEAST_TYPICAL - typical, 0) // place.step * place.step
        dims[it.name] = replace(it.dim, max=max(*extents, typical), typical=typical)
        lag = 0 if has_varied else _BATCH_LAG if is_batch else _LAG
        ceiling = max(_MOST_EXTENT, _MOST_GROWTH * max(extents))
        growing[it.name] = _Growth(_BATCH_SHARE if is_batch else 1, lag, ceiling)
    tops = {name: dim.max for name, dim in dims.items()}
    while growing:
        name = min(growing, key=lambda it: tops[it] * growing[it].share + growing[it].lag)
        step = 2 ** max(tops[name].bit_length() - 3, 0)  # 1024, 1280, 1536, 1792, 2048, 2560, ...
        raised = tops | {name: round_up(tops[name] + 1, step)}
        fits = all(sizes.evaluate(it, raised) <= room for it in needs)
        if fits and raised[name] <= growing[name].ceiling:
            tops = raised
        else:
            del growing[name]
    new = {name: sizes.symbol(name, replace(dim, max=tops[name])) for name, dim in dims.items()}
    return resized(shapes, new)


def _takes(graph: Graph, shapes: Shapes) -> bool:
    own = [port.tensor.shape for port in graph.inputs]
    dims, symbols = dims_of(own)
    values = {
        it.name: sizes.typical(shapes[dim.input][dim.axis])
        for dim, it in zip(dims, symbols, strict=True)
    }
    pairs = (pair for both in zip(own, shapes, strict=True) for pair in zip(*both, strict=True))
    return all(values[it.name] in it.dim.values for it in symbols) and all(
        sizes.evaluate(size, values) == given for size, given in pairs if sizes.is_fixed(given)
    )
