"""From tile sizes per level, as users give them, to the factors of a schedule."""

from __future__ import annotations

import math
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, field, replace

from iree_spv.errors import ConfigError
from iree_spv.flow.dispatch import Dispatch
from iree_spv.index import ceil_div, round_up
from iree_spv.ir.graph import Access, Empty, StructuredOp, producers
from iree_spv.rewrites import decompose_op
from iree_spv.rewrites.common import with_loops
from iree_spv.schedule.model import Axis, Factor, Role, Schedule
from iree_spv.schedule.nest import UNROLLED
from iree_spv.schedule.verify import extent, is_reduction
from iree_spv.sizes import typical
from iree_spv.strategy.steps import Loops
from iree_spv.target import Target

_NESTED = ("workgroup", "subgroup", "invocation", "register", "fragment")
_INVOCATIONS = 64  # In a workgroup whose size the steps leave open.


@dataclass
class _Cut:
    """One axis on its way to factors."""

    axis: Axis
    extent: int
    is_reduction: bool
    tiles: dict[str, int]  # A size for every level.
    counts: dict[str, int]  # How many workgroups, subgroups and invocations take tiles in turn.

    def parts(self, level: str) -> int:
        """How many tiles of the level the enclosing tile has."""
        return ceil_div(self.tiles[_NESTED[_NESTED.index(level) - 1]], self.tiles[level])

    @property
    def trips(self) -> int:
        """Of the loop in which the workgroup's invocations get through its tile."""
        workers = self.counts.get("subgroup", 1) * self.counts.get("invocation", 1)
        return ceil_div(min(self.tiles["workgroup"], self.extent), workers * self.tiles["register"])


@dataclass
class Tiling:
    """What the tile steps ask of one dispatch: for each axis, sizes and counts by level."""

    dispatch: Dispatch
    target: Target
    sizes: dict[Loops, dict[str, int]] = field(default_factory=dict)
    counts: dict[Loops, dict[str, int]] = field(default_factory=dict)

    def add_size(self, level: str, loops: Loops, size: int) -> None:
        if size or (level == "workgroup" and not is_reduction(self.dispatch, Axis(loops))):
            self._set(self.sizes, "", level, loops, size)

    def add_count(self, level: str, loops: Loops, count: int) -> None:
        if count:
            self._set(self.counts, "the count of ", level, loops, count)

    def schedule(self, fused: Iterable[Loops], widths: Mapping[Loops, int]) -> Schedule:
        """Axes in the op's order. `widths` are vectors to leave room for where sizes are open."""
        order = list(self.dispatch.extents)
        groups = dict.fromkeys([*self.sizes, *self.counts, *fused])
        named = {name for loops in groups for name in loops}
        others = [(x.name,) for x in self.dispatch.loops if x.extent > 1 and x.name not in named]
        axes = [Axis(x) for x in sorted([*groups, *others], key=lambda x: order.index(x[-1]))]
        cuts = sorted(map(self._cut, axes), key=lambda cut: cut.is_reduction)
        self._count_workers(cuts, self._choose_open_sizes(cuts, widths))
        tiled = Schedule(tuple(map(self._with_factors, cuts)))
        # Software drivers have few registers; a chain keeps one sum in them through its steps.
        unrolls = any(is_reduction(self.dispatch, x) and x.size(*UNROLLED) > 1 for x in tiled.axes)
        is_plain = self.target.has_quirk("few_registers") and not self.has("fragment")
        return replace(tiled, chain=unrolls and is_plain)

    def has(self, level: str) -> bool:
        return any(level in asked for asked in (*self.sizes.values(), *self.counts.values()))

    def _set(
        self, table: dict[Loops, dict[str, int]], what: str, level: str, loops: Loops, number: int
    ) -> None:
        name = "*".join(loops)
        if level == "reduction" and not what and not is_reduction(self.dispatch, Axis(loops)):
            raise ConfigError(f"{name} is no reduction; tile it at the workgroup level")
        level = "workgroup" if level == "reduction" else level
        if (old := table.setdefault(loops, {}).setdefault(level, number)) != number:
            raise ConfigError(
                f"two steps set {what}{level} for {name}, to {old} and to {number}; keep them "
                "apart with anchors or filters"
            )

    def _cut(self, axis: Axis) -> _Cut:
        """A size for each level. One that leaves the axis out keeps the enclosing tile."""
        given, counts = (dict(x.get(axis.loops, {})) for x in (self.sizes, self.counts))
        whole, is_sum = extent(self.dispatch, axis), is_reduction(self.dispatch, axis)
        round_size = 1  # What the workers of the levels so far take in one trip.
        for level in reversed(_NESTED[1:]):
            if level in counts:
                given.setdefault(level, round_size)
            round_size = given.get(level, round_size) * counts.get(level, 1)
        # With nothing around them, counted workers take the tiles of the whole loop in turn.
        is_cyclic = bool(counts) and "workgroup" not in counts and not is_sum
        size = given.get("workgroup", 0 if is_cyclic else round_size) or round_up(whole, round_size)
        outer, tiles = "workgroup", {"workgroup": size}
        for level in _NESTED[1:]:
            if inner := given.get(level):
                if size % inner and (level == "fragment" or outer == "invocation"):
                    raise ConfigError(
                        f"the {level} tile {axis.name}={inner} does not divide the {outer} tile "
                        f"{axis.name}={size}; make that a multiple of {inner}"
                    )
                outer, size = level, inner
            tiles[level] = size
        return _Cut(axis, whole, is_sum, tiles | {"fragment": given.get("fragment", 1)}, counts)

    def _choose_open_sizes(self, cuts: Sequence[_Cut], widths: Mapping[Loops, int]) -> int:
        """Choose the workgroup tile or the invocation tile, if the steps give only the other.

        Returns the most invocations that the workgroup may have.
        """
        parallel = [cut for cut in reversed(cuts) if not cut.is_reduction]
        has_outer = self.has("subgroup") or any(
            "workgroup" in self.sizes.get(cut.axis.loops, ()) for cut in parallel
        )
        if self.has("fragment") or (has_outer and self.has("invocation")):
            return self.target.max_invocations
        usual = min(_INVOCATIONS, self.target.max_invocations)
        taken = math.prod(cut.counts.get("invocation", cut.parts("invocation")) for cut in cuts)
        room = max(usual // taken, 1)
        for cut in parallel:
            tiles, given = cut.tiles, self.sizes.get(cut.axis.loops, {})
            width = widths.get(cut.axis.loops, 1)
            if has_outer:
                size = given.get("register") or math.gcd(width, tiles["subgroup"])
                tiles["invocation"] = tiles["register"] = size
            elif "invocation" not in cut.counts:
                if not given:
                    tiles["invocation"] = tiles["register"] = width
                count = min(room, ceil_div(cut.extent, tiles["invocation"]))
                tiles["workgroup"] = tiles["subgroup"] = tiles["invocation"] * count
                room //= count
        return usual if has_outer and not self.has("subgroup") else self.target.max_invocations

    def _count_workers(self, cuts: Sequence[_Cut], most: int) -> None:
        """Where no count is given, each tile gets its own worker, as far as there are workers."""
        has_subgroups = self.has("subgroup") or self.has("fragment")
        lanes = self.target.subgroup_size if has_subgroups else None
        _deal(cuts, "subgroup", most // (lanes or 1))
        if lanes and not self.has("fragment"):
            _deal_lanes(cuts, lanes)
        else:
            _deal(cuts, "invocation", most)

    def _with_factors(self, cut: _Cut) -> Axis:
        tiles, counts = cut.tiles, cut.counts
        sizes = {
            Role.WORKGROUP: counts.get("workgroup", 1),
            Role.SERIAL: cut.trips,
            Role.SUBGROUP: counts["subgroup"],
            Role.INVOCATION: counts["invocation"],
            Role.REGISTER: tiles["register"] // tiles["fragment"],
            Role.FRAGMENT: tiles["fragment"],
        }
        # These say something even when they are 1.
        given = {*self.sizes.get(cut.axis.loops, ()), *self.counts.get(cut.axis.loops, ())}
        kept = {role: role.value in given for role in (Role.SUBGROUP, Role.FRAGMENT)}
        kept[Role.WORKGROUP] = "workgroup" in counts
        factors = [Factor(role, n) for role, n in sizes.items() if n > 1 or kept.get(role)]
        axis = Axis(cut.axis.loops, tuple(factors))
        if tiles["workgroup"] < min(axis.span, cut.extent):
            return replace(axis, limit=tiles["workgroup"])
        return axis


def _open_cuts(cuts: Sequence[_Cut], level: str, workers: int) -> tuple[list[_Cut], int]:
    """The axes without a count at the level, fastest first, and the workers left for them."""
    taken = math.prod(cut.counts.get(level, 1) for cut in cuts)
    return [cut for cut in reversed(cuts) if level not in cut.counts], max(workers // taken, 1)


def _deal(cuts: Sequence[_Cut], level: str, most: int) -> None:
    """Give out at most so many workers. The axes that find none left get a loop instead."""
    open_cuts, room = _open_cuts(cuts, level, most)
    for cut in open_cuts:
        parts = cut.parts(level)
        count = ceil_div(parts, ceil_div(parts, room))  # The fewest that need no further trip.
        divisor = max(n for n in range(1, count + 1) if parts % n == 0)
        # A divisor needs no mask, which is worth up to half of the workers.
        cut.counts[level] = divisor if 2 * divisor > count else count
        room //= cut.counts[level]


def _deal_lanes(cuts: Sequence[_Cut], lanes: int) -> None:
    """Give out all lanes of a subgroup: first where they divide, then against the longest loop."""
    open_cuts, room = _open_cuts(cuts, "invocation", lanes)
    for cut in open_cuts:
        cut.counts["invocation"] = math.gcd(cut.parts("invocation"), room)
        room //= cut.counts["invocation"]
    takers = [cut for cut in open_cuts if not cut.is_reduction or cut.parts("invocation") > 1]
    while takers and room > 1:
        taker = max(takers, key=lambda cut: cut.parts("invocation") / cut.counts["invocation"])
        taker.counts["invocation"] *= 2
        room //= 2


def decomposed_tile(op: StructuredOp, schedule: Schedule, tiling: Tiling) -> str | None:
    """The op of lower rank that the outermost tile with a unit axis is, if there is one."""
    if any(len(axis.loops) > 1 and axis.tile > 1 for axis in schedule.axes):
        return None  # A tile of fused loops is no box.
    levels = {"workgroup": {axis.loops[0]: axis.tile for axis in schedule.axes}}
    if tiling.has("invocation") or tiling.has("register"):
        levels["invocation"] = {axis.loops[0]: axis.size(*UNROLLED) for axis in schedule.axes}
    for level, sizes in levels.items():
        loops = [replace(x, extent=min(sizes.get(x.name, 1), typical(x.extent))) for x in op.loops]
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
