"""Cache an operand in shared memory over a workgroup's tile. The copy is itself a parallel op."""

from __future__ import annotations

import math
from collections.abc import Sequence
from dataclasses import dataclass, replace

from iree_spv.errors import ConfigError
from iree_spv.flow.stage import read_offsets
from iree_spv.index import Index, Variable, ceil_div, weighted_sum
from iree_spv.ir import expr
from iree_spv.ir.expr import Expr
from iree_spv.kernel.ir import VECTOR_BYTES, FlatArray, Store
from iree_spv.lower.memory import fetch, stores, vector_width
from iree_spv.lower.scope import Scope
from iree_spv.lower.template import points
from iree_spv.schedule.model import Role
from iree_spv.schedule.nest import Subloop, TiledAxis, split

_MAX_COPY_STEPS = 256


@dataclass(frozen=True)
class StagedTile:
    """A tile in shared memory, which holds `value` at each point of `dimensions`."""

    buffer: FlatArray
    dimensions: tuple[Subloop, ...]
    strides: tuple[int, ...]
    value: Expr
    fetched: Expr  # The read of the tile that gives the element for a point of the nest.

    def stride(self, subloop: Subloop) -> int:
        return self.strides[self.dimensions.index(subloop)]


def gathered(scope: Scope, number: int, value: Expr, axes: Sequence[TiledAxis]) -> StagedTile:
    """An element for each point of the tile, along the axes that the operand depends on."""
    dimensions = [axis.local for axis in axes]
    return _stage(scope, number, value, dimensions, [subloop.index for subloop in dimensions])


def box(scope: Scope, number: int) -> tuple[StagedTile, frozenset[str]]:
    """The bounding box of what the tile reads, each element once.

    For fragments it is zero in the overhang of the reductions that are returned.
    """
    operand = scope.dispatch.operands[number]
    inner = scope.nest.locals
    dimensions, places, indices = [], [], []
    for axis, source in enumerate(operand.indices):
        index = source.substitute(scope.nest.point)
        terms = [(atom, c) for atom, c in index.terms if not atom.variables.isdisjoint(inner)]
        if not all(isinstance(atom, Variable) for atom, _ in terms):
            raise ConfigError(f"halo: operand {number} has no box along a fused axis; use stage")
        local = Index(tuple(terms))
        local -= local.low
        dimensions.append(Subloop(f"box.{axis}", Role.REGISTER, int(local.high + 1)))
        places.append(local)
        indices.append(index - local + (dimensions[-1].index if local.high else 0))
    value = operand.at(indices)
    order = sorted(range(len(dimensions)), key=scope.tiles[number].ranks.__getitem__)
    zeroed = set()
    for tiled in scope.nest.reduction if scope.matrix_axes else ():
        if tiled.local.index in places:  # A tap's overhang cannot be zeroed: other outputs use it.
            own = dimensions[places.index(tiled.local.index)]
            (inside,) = expr.substitute([tiled.guard], {tiled.local.name: own.index})
            value = expr.select(inside, value, expr.const(0, value.dtype))
            zeroed.add(tiled.name)
    dimensions, places = [dimensions[k] for k in order], [places[k] for k in order]
    return _stage(scope, number, value, dimensions, places), frozenset(zeroed)


def copy(scope: Scope, stage: StagedTile, counters: dict[str, Index]) -> list[Store]:
    """Fill the tile, for the given values of reduction counters; lanes read side by side."""
    value = expr.substitute([stage.value], counters)[0]
    stride = _source_strides(value, stage.dimensions)
    order = sorted(stage.dimensions, key=lambda subloop: -stride[subloop])
    along = order[-1] if order else None
    width = _contiguous(value, along, max(VECTOR_BYTES // value.dtype.itemsize, 4)) if along else 1
    if scope.matrix_axes:  # Always whole vectors of the tile, gathered one by one if need be.
        along = stage.dimensions[-1]
        axis = next((a for a in scope.matrix_axes if a.local == along), scope.matrix_axes[-1])
        width = math.gcd(along.size, _fragment_width(axis, value))
        if _contiguous(value, along, width) == 1:
            order = [along, *(subloop for subloop in order if subloop is not along)]
    lane = Subloop("copy.element", Role.VECTOR, width)
    total, size = math.prod(d.size for d in order) // lane.size, scope.nest.workgroup_size
    step = Subloop("copy.step", Role.REGISTER, ceil_div(total, size))
    if step.size * lane.size > 4 * _MAX_COPY_STEPS:
        raise ConfigError(
            f"each invocation would copy {step.size * lane.size} elements to shared memory; the "
            f"limit is {4 * _MAX_COPY_STEPS}: use more invocations or a smaller tile"
        )
    flat = step.index * size + scope.nest.invocation
    places = split(flat, [replace(d, size=d.size // width) if d is along else d for d in order])
    if along:
        places[along.name] = places[along.name] * width + lane.index
    offset = weighted_sum((places[subloop.name], stage.stride(subloop)) for subloop in order)
    subloops = (step, lane)
    element = scope.template(expr.substitute([value], places)[0], None, subloops, [lane])
    guard = scope.template(expr.within(flat, total), None, subloops)
    return list(stores(stage.buffer, offset, element, guard, list(points(subloops)), [lane]))


def _stage(
    scope: Scope, number: int, value: Expr, dimensions: Sequence[Subloop], places: Sequence[Index]
) -> StagedTile:
    kept = [(d, place) for d, place in zip(dimensions, places, strict=True) if d.size > 1]
    subloops = tuple(subloop for subloop, _ in kept)
    steps: list[int] = []
    size, tile = 1, scope.tiles[number]
    for subloop in reversed(subloops):
        steps.insert(0, size)
        size = int(tile.pitch) if size * subloop.size == tile.row else size * subloop.size
    buffer = scope.shared(f"tile{number}", value.dtype)
    assert size <= buffer.size
    offset = weighted_sum(zip([place for _, place in kept], steps, strict=True))
    fetched = fetch(buffer, expr.position(offset), scope.fresh())
    return StagedTile(buffer, subloops, tuple(steps), value, fetched)


def _offsets(value: Expr) -> list[Index]:
    packed = [expr.index_of(e.args[0]) for e in expr.walk([value]) if e.op == "fetch"]
    return read_offsets(value) + [offset for offset in packed if offset]


def _source_strides(value: Expr, subloops: Sequence[Subloop]) -> dict[Subloop, float]:
    """How far apart in memory each subloop puts the operand's first read; infinite if unused."""
    offset = next(iter(_offsets(value)), Index())
    return {subloop: offset.stride(subloop.name) or math.inf for subloop in subloops}


def _fragment_width(axis: TiledAxis, value: Expr) -> int:
    return math.gcd(VECTOR_BYTES // value.dtype.itemsize, axis.subloops[-1].size)


def _contiguous(value: Expr, subloop: Subloop, most: int) -> int:
    """The widest vector along a subloop that one of the value's reads can load whole."""
    width = math.gcd(subloop.size, most)
    while width > 1:
        lane = Subloop("copy.element", Role.VECTOR, width)
        whole = Subloop("copy.vector", Role.REGISTER, subloop.size // width)
        place = {subloop.name: whole.index * width + lane.index}
        if any(vector_width(o.substitute(place), lane) == width for o in _offsets(value)):
            break
        width //= 2
    return width
