"""Cache an operand in shared memory over a workgroup's tile. The copy is itself a parallel op."""

from __future__ import annotations

import math
from collections.abc import Sequence
from dataclasses import dataclass

from iree_spv.errors import ConfigError
from iree_spv.flow.dispatch import read_offsets
from iree_spv.index import Index, Variable, ceil_div, strides, weighted_sum
from iree_spv.ir import expr
from iree_spv.ir.expr import Expr
from iree_spv.kernel.ir import FlatArray, Store
from iree_spv.lower.memory import fetch, stores, vector_width
from iree_spv.lower.scope import Scope
from iree_spv.lower.template import Source, points
from iree_spv.schedule.model import Role
from iree_spv.schedule.nest import Digit, TiledAxis, split

_ROW_PADDING = 16  # Bytes: moves each row on by four banks, and keeps vectors aligned.
_BANK_PERIOD = 32  # Bytes: rows that are a multiple of this long keep hitting the same banks.
_MAX_COPY_STEPS = 256


@dataclass(frozen=True)
class Stage:
    """A tile in shared memory, which holds `value` at each point of `dimensions`."""

    buffer: FlatArray
    dimensions: tuple[Digit, ...]
    strides: tuple[int, ...]
    value: Expr
    offset: Index  # Where the tile has the element for a point of the nest.
    version: int
    element: Source

    def stride(self, digit: Digit) -> int:
        return self.strides[self.dimensions.index(digit)]


def tile_order(
    scope: Scope, value: Expr, axes: Sequence[TiledAxis], is_packed: bool
) -> list[TiledAxis]:
    """The axes of a gathered tile. The last is the one that its readers take vectors along."""
    source = {} if is_packed else _source_strides(value, [axis.local for axis in axes])

    def rank(axis: TiledAxis) -> tuple[bool, bool, float, bool]:
        is_vector = bool(axis.with_role(Role.VECTOR))
        stride = source.get(axis.local, 0) if axis.local.size > 1 else math.inf
        return is_vector, is_vector and not axis.is_reduction, -stride, not axis.is_reduction

    return sorted(axes, key=rank)


def gathered(scope: Scope, number: int, value: Expr, axes: Sequence[TiledAxis]) -> Stage:
    """An element for each point of the tile, along the axes that the operand depends on."""
    dimensions = [axis.local for axis in axes]
    return _stage(scope, number, value, dimensions, [digit.index for digit in dimensions])


def box(scope: Scope, number: int) -> Stage:
    """The bounding box of what the tile reads, each element once."""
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
        dimensions.append(Digit(f"box.{axis}", Role.REGISTER, local.high + 1))
        places.append(local)
        indices.append(index - local + (dimensions[-1].index if local.high else 0))
    value = operand.at(indices)
    stride = _source_strides(value, dimensions)
    order = sorted(range(len(dimensions)), key=lambda k: -stride[dimensions[k]])
    return _stage(scope, number, value, [dimensions[k] for k in order], [places[k] for k in order])


def copy(scope: Scope, stage: Stage, counters: dict[str, Index]) -> list[Store]:
    """Fill the tile, for the given values of reduction counters; lanes read side by side."""
    value = expr.substitute([stage.value], counters)[0]
    stride = _source_strides(value, stage.dimensions)
    order = sorted(stage.dimensions, key=lambda digit: -stride[digit])
    lane = Digit("copy.element", Role.VECTOR, _copy_width(value, order[-1]) if order else 1)
    total, size = math.prod(d.size for d in order) // lane.size, scope.nest.workgroup_size
    step = Digit("copy.step", Role.REGISTER, ceil_div(total, size))
    if step.size * lane.size > 4 * _MAX_COPY_STEPS:
        raise ConfigError(
            f"each invocation would copy {step.size * lane.size} elements to shared memory; the "
            f"limit is {4 * _MAX_COPY_STEPS}: use more invocations or a smaller tile"
        )
    flat = step.index * size + scope.nest.invocation
    places = split(flat * lane.size + lane.index, order)
    offset = weighted_sum((places[digit.name], stage.stride(digit)) for digit in order)
    digits = (step, lane)
    element = scope.template(expr.substitute([value], places)[0], None, digits, [lane])
    guard = scope.template(expr.within(flat, total), None, digits)
    return list(stores(stage.buffer, offset, element, guard, list(points(digits)), [lane]))


def _stage(
    scope: Scope, number: int, value: Expr, dimensions: Sequence[Digit], places: Sequence[Index]
) -> Stage:
    kept = [(d, place) for d, place in zip(dimensions, places, strict=True) if d.size > 1]
    shape = [digit.size for digit, _ in kept]
    itemsize = value.dtype.itemsize
    if len(shape) > 1 and shape[-1] * itemsize % _BANK_PERIOD == 0:
        shape[-1] += _ROW_PADDING // itemsize
    elif len(shape) > 1 and scope.schedule.has(Role.FRAGMENT):  # Matrix rows must be aligned.
        shape[-1] += -shape[-1] % (_ROW_PADDING // itemsize)
    buffer = scope.shared(f"tile{number}", value.dtype, math.prod(shape))
    offset = weighted_sum(zip([place for _, place in kept], strides(shape), strict=True))
    version = scope.fresh()
    element = scope.template(fetch(buffer, expr.position(offset), version))
    digits = tuple(digit for digit, _ in kept)
    return Stage(buffer, digits, strides(shape), value, offset, version, element)


def _offsets(value: Expr) -> list[Index]:
    packed = [expr.index_of(e.args[0]) for e in expr.walk([value]) if e.op == "fetch"]
    return read_offsets(value) + [offset for offset in packed if offset]


def _source_strides(value: Expr, digits: Sequence[Digit]) -> dict[Digit, float]:
    """How far apart in memory each digit puts the operand's first read; infinite if not at all."""
    offset = next(iter(_offsets(value)), Index())
    return {digit: offset.stride(digit.name) or math.inf for digit in digits}


def _copy_width(value: Expr, fastest: Digit) -> int:
    for width in (4, 2):
        if fastest.size % width == 0:
            lane = Digit("copy.element", Role.VECTOR, width)
            whole = Digit("copy.vector", Role.REGISTER, fastest.size // width)
            place = {fastest.name: whole.index * width + lane.index}
            if any(vector_width(o.substitute(place), lane) == width for o in _offsets(value)):
                return width
    return 1
