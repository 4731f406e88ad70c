"""From tile sizes per level, as users give them, to the factors of a schedule."""

from __future__ import annotations

import math
from collections.abc import Iterable, Mapping
from dataclasses import dataclass, field, replace

from iree_spv.errors import ConfigError
from iree_spv.flow.dispatch import Dispatch
from iree_spv.index import ceil_div
from iree_spv.ir.graph import Access, Empty, StructuredOp, producers
from iree_spv.rewrites import decompose_op
from iree_spv.rewrites.common import with_loops
from iree_spv.schedule.model import Axis, Factor, Role, Schedule
from iree_spv.schedule.nest import UNROLLED
from iree_spv.schedule.verify import extent, is_reduction
from iree_spv.strategy.steps import Loops
from iree_spv.target import Target

_NESTED = ("workgroup", "subgroup", "invocation", "register", "fragment")
_INVOCATIONS = 64  # In a workgroup whose size the steps leave open.


@dataclass
class Tiling:
    """What the tile steps ask of one dispatch: for each axis, a size per level and a count."""

    dispatch: Dispatch
    target: Target
    asked: dict[Loops, dict[str, int]] = field(default_factory=dict)

    def add(self, level: str, loops: Loops, size: int) -> None:
        is_sum = is_reduction(self.dispatch, Axis(loops))
        if not size and (level != "workgroup" or is_sum):
            return
        if level == "reduction" and not is_sum:
            raise ConfigError(f"{'*'.join(loops)} is no reduction; tile it at the workgroup level")
        level = "workgroup" if level == "reduction" else level
        if (old := self.asked.setdefault(loops, {}).setdefault(level, size)) != size:
            raise ConfigError(
                f"two steps set {level} for {'*'.join(loops)}, to {old} and to {size}; keep them "
                "apart with anchors or filters"
            )

    def schedule(self, fused: Iterable[Loops], widths: Mapping[Loops, int]) -> Schedule:
        """Axes in the op's order. `widths` are vectors to leave room for where sizes are open."""
        order = list(self.dispatch.extents)
        groups = dict.fromkeys([*self.asked, *fused])
        named = {name for loops in groups for name in loops}
        others = [(x.name,) for x in self.dispatch.loops if x.extent > 1 and x.name not in named]
        axes = [Axis(x) for x in sorted([*groups, *others], key=lambda x: order.index(x[-1]))]
        tiles = {axis: self._nested_tiles(axis) for axis in axes}
        self._choose_open_sizes(tiles, widths)
        axes.sort(key=lambda axis: is_reduction(self.dispatch, axis))
        tiled = Schedule(tuple(self._with_factors(axis, tiles[axis]) for axis in axes))
        # Software drivers have few registers; a chain keeps one sum in them through its steps.
        unrolls = any(is_reduction(self.dispatch, x) and x.size(*UNROLLED) > 1 for x in tiled.axes)
        is_plain = self.target.rules != "gpu" and not self.has("fragment")
        return replace(tiled, chain=unrolls and is_plain)

    def has(self, level: str) -> bool:
        return any(level in sizes for sizes in self.asked.values())

    def _nested_tiles(self, axis: Axis) -> dict[str, int]:
        """A size for each level. One that leaves the axis out keeps the enclosing tile."""
        given = {x: n for x in _NESTED if (n := self.asked.get(axis.loops, {}).get(x)) is not None}
        outer, size = next(((x, n) for x, n in given.items() if n), ("workgroup", 1))
        if given.get("workgroup") == 0:
            outer, size = "workgroup", ceil_div(extent(self.dispatch, axis), size) * size
        tiles = {}
        for level in _NESTED:
            if inner := given.get(level):
                if size % inner:
                    raise ConfigError(
                        f"the {level} tile {axis.name}={inner} does not divide the {outer} tile "
                        f"{axis.name}={size}; each tile must be a multiple of the one inside it"
                    )
                outer, size = level, inner
            tiles[level] = size
        return tiles | {"fragment": given.get("fragment", 1)}

    def _choose_open_sizes(
        self, tiles: Mapping[Axis, dict[str, int]], widths: Mapping[Loops, int]
    ) -> None:
        """Without a workgroup tile, or without an invocation tile, fill a workgroup."""
        parallel = [axis for axis in reversed(list(tiles)) if not is_reduction(self.dispatch, axis)]
        has_outer = self.has("subgroup") or any(
            "workgroup" in self.asked.get(axis.loops, ()) for axis in parallel
        )
        if self.has("fragment") or (has_outer and self.has("invocation")):
            return
        lanes = self.target.subgroup_size if self.has("subgroup") else None
        taken = math.prod(tile["subgroup"] // tile["invocation"] for tile in tiles.values())
        room = max((lanes or min(_INVOCATIONS, self.target.max_invocations)) // taken, 1)
        for axis in parallel:
            tile, given = tiles[axis], self.asked.get(axis.loops, {})
            width = widths.get(axis.loops, 1)
            if has_outer:
                tile["register"] = given.get("register") or math.gcd(width, tile["subgroup"])
                parts = tile["subgroup"] // tile["register"]
                fitting = max(n for n in range(1, room + 1) if parts % n == 0)
                count = math.gcd(parts, room) if lanes else fitting
                tile["invocation"] = tile["subgroup"] // count
            else:
                if given.keys() <= {"count"}:
                    tile["invocation"] = tile["register"] = width
                count = min(room, ceil_div(extent(self.dispatch, axis), tile["invocation"]))
                tile["workgroup"] = tile["subgroup"] = tile["invocation"] * count
            room //= count

    def _with_factors(self, axis: Axis, tile: Mapping[str, int]) -> Axis:
        given = self.asked.get(axis.loops, {})
        serial = tile["invocation"] // tile["register"]
        needed = ceil_div(extent(self.dispatch, axis) * serial, tile["workgroup"])
        sizes = {
            Role.WORKGROUP: given.get("count", 1),
            Role.SERIAL: min(serial, needed),  # Further trips would lie wholly beyond the extent.
            Role.SUBGROUP: tile["workgroup"] // tile["subgroup"],
            Role.INVOCATION: tile["subgroup"] // tile["invocation"],
            Role.REGISTER: tile["register"] // tile["fragment"],
            Role.FRAGMENT: tile["fragment"],
        }
        # These say something even when they are 1.
        kept = {role: role.value in given for role in (Role.SUBGROUP, Role.FRAGMENT)}
        kept[Role.WORKGROUP] = "count" in given
        factors = [Factor(role, n) for role, n in sizes.items() if n > 1 or kept.get(role)]
        return Axis(axis.loops, tuple(factors))


def decomposed_tile(op: StructuredOp, schedule: Schedule, tiling: Tiling) -> str | None:
    """The op of lower rank that the outermost tile with a unit axis is, if there is one."""
    if any(len(axis.loops) > 1 and axis.tile > 1 for axis in schedule.axes):
        return None  # A tile of fused loops is no box.
    levels = {"workgroup": {axis.loops[0]: axis.tile for axis in schedule.axes}}
    if tiling.has("invocation") or tiling.has("register"):
        levels["invocation"] = {axis.loops[0]: axis.size(*UNROLLED) for axis in schedule.axes}
    for level, sizes in levels.items():
        loops = [replace(x, extent=min(sizes.get(x.name, 1), x.extent)) for x in op.loops]
        tile = with_loops(op, loops, {loop.name: loop.index for loop in loops})
        inputs, outputs = tuple(map(_box, tile.inputs)), tuple(map(_box, tile.outputs))
        found = decompose_op(replace(tile, inputs=inputs, outputs=outputs))
        if not isinstance(found, str):
            lower = next(x for x in producers(found) if any(y.is_reduction for y in x.loops))
            operands = ", ".join(str(access.tensor) for access in lower.inputs)
            return f"each {level}'s tile is {lower.name} ins({operands}) outs({lower.result})"
    return None


def _box(access: Access) -> Access:
    indices = tuple(index - index.low for index in access.indices)
    return Access(Empty(tuple(i.high + 1 for i in indices), access.tensor.dtype), indices)
