"""The loop nest that a schedule stands for.

`distribute` gives every axis the general cyclic loop, which is right for any extent, tile and
workgroup count. `fold` then removes what the bounds show to be idle: a loop that runs once, and
the `min` on a tile's size. There is no other path for tiles that divide.

Where an extent is a run-time size, so is the count of workgroups, unless the schedule fixes it.
"""

from __future__ import annotations

import math
from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import cached_property

from iree_spv import sizes
from iree_spv.flow.dispatch import PART, Dispatch
from iree_spv.index import (
    Index,
    Minimum,
    as_index,
    ceil_div,
    delinearize,
    linearize,
    maximum,
    minimum,
    variable,
)
from iree_spv.ir import expr
from iree_spv.ir.expr import Expr
from iree_spv.ir.graph import Loop
from iree_spv.kernel.ir import INVOCATION_ID, LANE_ID, SUBGROUP_ID, WORKGROUP_IDS
from iree_spv.schedule.model import Axis, Role, Schedule
from iree_spv.sizes import at_most, largest
from iree_spv.target import Target

UNROLLED = (Role.REGISTER, Role.VECTOR)


@dataclass(frozen=True)
class Subloop:
    """One of the nested loops into which an axis is cut: it counts through one factor."""

    name: str
    role: Role
    size: int

    @property
    def index(self) -> Index:
        return variable(self.name, self.size)


@dataclass(frozen=True)
class TiledAxis:
    """`for counter in range(first, tiles, step)`, each tile being counted through by `subloops`."""

    name: str
    loops: tuple[Loop, ...]
    subloops: tuple[Subloop, ...]
    tile: int  # From one tile to the next. The subloops may count further, through masked points.
    first: Index  # The workgroup's number along this axis.
    step: int  # How many workgroups share the axis.
    size: Index  # Of the current tile: `min(tile, extent - start)`.
    is_loop: bool = True

    @property
    def is_reduction(self) -> bool:
        return self.loops[0].is_reduction

    @property
    def loop_names(self) -> tuple[str, ...]:
        return tuple(loop.name for loop in self.loops)

    @property
    def moving(self) -> tuple[str, ...]:
        return tuple(loop.name for loop in self.loops if loop.iterates)

    @cached_property
    def extent(self) -> int:
        return math.prod(loop.extent for loop in self.loops)

    @cached_property
    def span(self) -> int:
        return math.prod(subloop.size for subloop in self.subloops)

    @property
    def tiles(self) -> int:
        return ceil_div(self.extent, self.tile)

    @property
    def trips(self) -> int:
        """At most."""
        return ceil_div(largest(self.tiles), largest(self.step))

    @property
    def counter(self) -> Subloop:
        return Subloop(f"{self.name}.tile", Role.WORKGROUP, self.tiles)

    @cached_property
    def outer_subloops(self) -> tuple[Subloop, ...]:
        """Those that count parallel loops around the whole reduction; they come first."""
        return tuple(d for d in self.subloops if d.role is Role.SERIAL and not self.is_reduction)

    @property
    def inner_subloops(self) -> tuple[Subloop, ...]:
        return self.subloops[len(self.outer_subloops) :]

    @cached_property
    def local(self) -> Subloop:
        """Stands for all of `inner_subloops`: a place in the workgroup's current tile."""
        size = math.prod(subloop.size for subloop in self.inner_subloops)
        return Subloop(f"{self.name}.local", Role.REGISTER, size)

    @cached_property
    def place(self) -> Index:
        """The place in the tile."""
        return count((*self.outer_subloops, self.local))

    @cached_property
    def coordinate(self) -> Index:
        """The place on the whole axis; in the last tile it may overhang the extent."""
        return count((self.counter,)) * self.tile + self.place

    @property
    def bounds(self) -> list[tuple[Index, int]]:
        """A point is masked unless each of these indices is below its bound."""
        is_full = self.size == as_index(self.tile)
        in_tile = [(self.place, self.tile)] if self.span > self.tile else []
        return in_tile if is_full else [*in_tile, (self.coordinate, self.extent)]

    @property
    def guard(self) -> Expr:
        """Whether the place in the tile is below the tile's size."""
        return expr.all_of(expr.within(index, bound) for index, bound in self.bounds)

    def with_role(self, *roles: Role) -> list[Subloop]:
        return [subloop for subloop in self.subloops if subloop.role in roles]


@dataclass(frozen=True)
class Nest:
    axes: tuple[TiledAxis, ...]
    workgroup_count: tuple[int, int, int]
    workgroup_size: int
    subgroup_size: int | None  # Set if the schedule uses subgroups.

    @property
    def parallel(self) -> list[TiledAxis]:
        return [axis for axis in self.axes if not axis.is_reduction]

    @property
    def reduction(self) -> list[TiledAxis]:
        return [axis for axis in self.axes if axis.is_reduction]

    @cached_property
    def point(self) -> dict[str, Index]:
        """Each of the dispatch's loops, in terms of counters, outer subloops and locals."""
        point: dict[str, Index] = {}
        for axis in self.axes:
            indices = delinearize(axis.coordinate, [loop.extent for loop in axis.loops])
            point |= {x.name: index for x, index in zip(axis.loops, indices, strict=True)}
        return point

    @cached_property
    def locals(self) -> dict[str, Index]:
        """Each axis's local, in terms of its subloops."""
        return {axis.local.name: count(axis.inner_subloops) for axis in self.axes}

    @cached_property
    def lane(self) -> Index:
        """The invocation's number among those that `invocation` factors count."""
        if self.subgroup_size:
            return variable(LANE_ID, self.subgroup_size)
        return variable(INVOCATION_ID, self.workgroup_size)

    @cached_property
    def subgroup(self) -> Index:
        subgroups = self.workgroup_size // (self.subgroup_size or self.workgroup_size)
        return variable(SUBGROUP_ID, subgroups) if subgroups > 1 else Index()

    @property
    def invocation(self) -> Index:
        """The invocation's number in its workgroup."""
        return self.subgroup * (self.subgroup_size or 0) + self.lane

    @cached_property
    def ids(self) -> dict[str, Index]:
        """The variables that no loop counts, in terms of the built-in ids."""
        ids = {axis.counter.name: axis.first for axis in self.axes if not axis.is_loop}
        for role, number in ((Role.SUBGROUP, self.subgroup), (Role.INVOCATION, self.lane)):
            ids |= split(number, self.with_role(role))
        return ids

    def with_role(self, *roles: Role) -> list[Subloop]:
        return [subloop for axis in self.axes for subloop in axis.with_role(*roles)]

    @property
    def tiles(self) -> dict[tuple[str, ...], int]:
        """The tile of each axis that iterates, by those of its loops that do."""
        return {axis.moving: axis.tile for axis in self.axes if axis.moving}

    @property
    def steps_of_part(self) -> Index:
        """How many points of the reduction the workgroups of each `PART` take."""
        axis = max(self.reduction, key=lambda axis: axis.step)
        rounds, rest = divmod(axis.extent, axis.tile * axis.step)
        last = minimum(maximum(rest - variable(PART, axis.step) * axis.tile, 0), axis.tile)
        others = math.prod(other.extent for other in self.reduction if other is not axis)
        return (last + rounds * axis.tile) * others

    @property
    def loop_trips(self) -> int:
        """The most trips that an invocation makes, over all loops; leaving a loop counts as one."""
        total, entries = 0, 1
        for axes in (self.parallel, self.reduction):
            trips = [axis.trips for axis in axes if axis.is_loop]
            for number in trips + [d.size for axis in axes for d in axis.with_role(Role.SERIAL)]:
                total += entries * (number + 1)
                entries *= number
        return total

    def __str__(self) -> str:
        lines = [f"workgroups {list(self.workgroup_count)} of {self.workgroup_size} invocations"]
        depth = 1
        for axis in self.parallel + self.reduction:
            counter, start = axis.counter.name, axis.counter.index * axis.tile
            if axis.is_loop:
                head = f"for {counter} = {axis.first} to {axis.tiles} step {axis.step}:"
                lines.append("  " * depth + head)
                depth += 1
            else:
                start = start.substitute({counter: axis.first})
            loops = "*".join(axis.loop_names)
            subloops = ", ".join(
                f"{subloop.size} {subloop.role.value}" for subloop in axis.subloops
            )
            tile = f"{loops} from {start}, size {axis.size}"
            lines.append("  " * depth + tile + (f": {subloops}" if subloops else ""))
        return "\n".join(lines)


def count(subloops: Sequence[Subloop]) -> Index:
    """The trip that nested subloops are in, the first being the outermost."""
    subloops = [subloop for subloop in subloops if subloop.size != 1]
    return linearize(
        [subloop.index for subloop in subloops], [subloop.size for subloop in subloops]
    )


def split(number: Index, subloops: Sequence[Subloop]) -> dict[str, Index]:
    """Undo `count`."""
    values = delinearize(number, [subloop.size for subloop in subloops])
    return {subloop.name: value for subloop, value in zip(subloops, values, strict=True)}


def distribute(dispatch: Dispatch, schedule: Schedule, target: Target) -> Nest:
    """Deal each axis's tiles out to workgroups in turn, within the target's grid."""
    named = {name for axis in schedule.axes for name in axis.loops}
    others = [Axis((loop.name,)) for loop in dispatch.loops if loop.name not in named]
    axes = [_tile(axis, dispatch) for axis in (*others, *schedule.axes)]
    # A reduction goes first: its count is not free to shrink, since it is the number of parts.
    spread = [k for k in reversed(range(len(axes))) if axes[k].step != 1]
    spread.sort(key=lambda k: not axes[k].is_reduction)
    grid = [1, 1, 1]
    places: dict[int, tuple[int, int]] = {}
    limits, dimension = target.max_workgroup_count, 0
    for done, k in enumerate(spread):
        wanted = largest(axes[k].step)
        is_full = largest(grid[dimension]) * wanted > limits[dimension]
        has_own_dimension = len(spread) - done <= 2 - dimension
        if grid[dimension] != 1 and dimension < 2 and (is_full or has_own_dimension):
            dimension += 1
        trips = ceil_div(wanted, limits[dimension] // largest(grid[dimension]))
        axes[k] = replace(axes[k], step=sizes.minimum(axes[k].step, ceil_div(wanted, trips)))
        places[k] = (dimension, grid[dimension])
        grid[dimension] *= axes[k].step
    for k, (dimension, stride) in places.items():
        workgroup = variable(WORKGROUP_IDS[dimension], grid[dimension])
        first = workgroup // stride % axes[k].step if axes[k].step != 1 else Index()
        axes[k] = replace(axes[k], first=first)
    lanes = target.subgroup_size if schedule.uses_subgroups else None
    size = schedule.size(Role.SUBGROUP) * (lanes or schedule.size(Role.INVOCATION))
    return Nest(tuple(axes), (grid[0], grid[1], grid[2]), size, lanes)


def fold(nest: Nest) -> Nest:
    """Drop each loop that runs once and each `min` that always picks the same side."""
    axes = []
    for axis in nest.axes:
        # At a small run-time size, a workgroup's loop may also have no trip at all.
        is_loop = not (
            at_most(axis.tiles, axis.first.low + axis.step) and at_most(axis.step, axis.tiles)
        )
        counter = axis.counter.index if is_loop else axis.first
        size = minimum(axis.tile, axis.extent - counter * axis.tile)
        axes.append(replace(axis, is_loop=is_loop, size=size))
    return replace(nest, axes=tuple(axes))


def _tile(axis: Axis, dispatch: Dispatch) -> TiledAxis:
    by_name = {loop.name: loop for loop in dispatch.loops}
    loops = tuple(by_name[name] for name in axis.loops)
    name = ".".join(axis.loops)
    factors = [f for f in axis.factors if f.role is not Role.WORKGROUP]
    subloops = tuple(
        Subloop(f"{name}.{factor.role.value}{k}", factor.role, factor.size)
        for k, factor in enumerate(factors)
        if factor.size > 1
    )
    tiled = TiledAxis(name, loops, subloops, axis.tile, Index(), 1, Index())
    if axis.has(Role.WORKGROUP) or tiled.is_reduction:
        step = min(axis.size(Role.WORKGROUP), largest(tiled.tiles))
    else:
        step = tiled.tiles
    left = tiled.extent - tiled.counter.index * tiled.tile
    return replace(tiled, step=step, size=Index(((Minimum(as_index(tiled.tile), left), 1),)))
