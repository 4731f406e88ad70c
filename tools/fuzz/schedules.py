"""Random legal schedules, drawn to reach every mechanism of the lowering."""

from __future__ import annotations

import math
from dataclasses import dataclass, replace
from random import Random
from typing import Any

from iree_spv.choose.sides import sides_of
from iree_spv.errors import ConfigError
from iree_spv.flow.dispatch import Dispatch
from iree_spv.flow.footprint import can_pack
from iree_spv.index import ceil_div, round_up
from iree_spv.ir.expr import index_variables
from iree_spv.ir.graph import Graph, Loop
from iree_spv.planner import Planner
from iree_spv.schedule.model import Axis, Factor, Role, Schedule
from iree_spv.sizes import largest
from iree_spv.target import Target

_ATTEMPTS = 30
_MAX_UNROLLED = 96  # Keeps each driver's compile short.


@dataclass(frozen=True)
class RandomSchedules:
    """A strategy that gives each dispatch a random legal schedule, the same for the same seed."""

    seed: int

    def rewrite(self, graph: Graph) -> Graph:
        return graph

    def schedule(self, dispatch: Dispatch, target: Target) -> Schedule | None:
        random = Random(f"{self.seed} {dispatch.signature}")
        for _ in range(_ATTEMPTS):
            schedule = draw(random, dispatch, target)
            try:
                Planner(target).apply(dispatch, schedule, "strategy")
            except ConfigError:
                continue
            return schedule
        return None


def draw(random: Random, dispatch: Dispatch, target: Target) -> Schedule:
    """A schedule that is likely, not sure, to be legal."""
    parallel = _fuse(random, list(dispatch.parallel_loops), shuffle=True)
    free = dispatch.reductions is not None
    reductions = _fuse(random, list(dispatch.reduction_loops), shuffle=free)
    groups = parallel + reductions
    sizes: list[dict[Role, int]] = [{} for _ in groups]
    spreadable = list(range(len(groups) if free and random.random() < 0.4 else len(parallel)))

    def deal(role: Role, size: int, among: list[int]) -> None:
        if among:
            own = sizes[random.choice(among)]
            own[role] = own.get(role, 1) * size

    if target.subgroup_size and spreadable and random.random() < 0.5:
        lanes = [random.choice(spreadable)] if random.random() < 0.6 else spreadable
        for _ in range(int(math.log2(target.subgroup_size))):
            deal(Role.INVOCATION, 2, lanes)
        deal(Role.SUBGROUP, random.choice((1, 2, 3)), spreadable)
    else:
        for _ in range(random.randint(0, 3)):
            deal(Role.INVOCATION, random.choice((2, 3, 4, 5)), spreadable)
    tileable = list(range(len(groups))) if free else [*range(len(parallel)), len(groups) - 1]
    unrolled = 1
    for _ in range(random.randint(0, 6)):
        role = random.choice((Role.REGISTER, Role.REGISTER, Role.VECTOR, Role.SERIAL))
        size = random.choice((2, 4, 4, 8) if role is Role.VECTOR else (2, 3, 4, 5))
        if unrolled * size <= _MAX_UNROLLED:
            unrolled *= size
            deal(role, size, [k for k in tileable if role not in sizes[k]])
    if random.random() < 0.5:
        deal(Role.WORKGROUP, random.randint(1, 3), list(range(len(parallel))))
    if free and random.random() < 0.2:
        deal(Role.WORKGROUP, random.randint(2, 3), list(range(len(parallel), len(groups))))
    if target.has_quirk("quick_private_arrays") and dispatch.product and random.random() < 0.5:
        _make_stationary(random, dispatch, groups, sizes)
    axes = [_axis(random, *pair) for pair in zip(groups, sizes, strict=True)]
    schedule = Schedule(tuple(axes), peel=random.random() < 0.2, chain=random.random() < 0.3)
    wants_matrices = target.matrix_shapes and dispatch.product and random.random() < 0.7
    with_fragments = _with_fragments(random, dispatch, target) if wants_matrices else None
    return with_fragments or _with_operand_choices(random, dispatch, schedule)


def _make_stationary(
    random: Random, dispatch: Dispatch, groups: list[tuple[str, ...]], sizes: list[dict[Role, int]]
) -> None:
    """A loop over results, around a reduction that is unrolled whole, and so overhangs."""
    count = sum(group[0] in {x.name for x in dispatch.parallel_loops} for group in groups)
    for own in sizes:
        own.pop(Role.SERIAL, None)
    for own in random.sample(sizes[:count], min(count, 1)):
        own[Role.SERIAL] = random.randint(2, 5)
    for group, own in zip(groups[count:], sizes[count:], strict=True):
        extent = largest(math.prod(dispatch.extents[name] for name in group))
        rest = math.prod(size for role, size in own.items() if role is not Role.REGISTER)
        own[Role.REGISTER] = round_up(min(ceil_div(extent, rest), 12), random.choice((1, 4)))


def _fuse(random: Random, loops: list[Loop], shuffle: bool) -> list[tuple[str, ...]]:
    if shuffle and random.random() < 0.3:
        random.shuffle(loops)
    groups: list[tuple[str, ...]] = []
    chance = random.choice((0.0, 0.4, 1.0))
    for loop in loops:
        if groups and random.random() < chance:
            groups[-1] += (loop.name,)
        else:
            groups.append((loop.name,))
    return groups


def _axis(random: Random, loops: tuple[str, ...], sizes: dict[Role, int]) -> Axis:
    middle = [Role.SUBGROUP, Role.INVOCATION, Role.REGISTER]
    random.shuffle(middle)
    order = (Role.WORKGROUP, Role.SERIAL, *middle, Role.VECTOR, Role.FRAGMENT)
    axis = Axis(loops, tuple(Factor(role, sizes[role]) for role in order if role in sizes))
    if axis.span > 1 and random.random() < 0.15:
        return replace(axis, limit=random.randint(axis.span // 2, axis.span - 1))
    return axis


def _with_fragments(random: Random, dispatch: Dispatch, target: Target) -> Schedule | None:
    """Either all loops of each side fused, or only the last of each, as a halo needs them."""
    sides = sides_of(dispatch.typical)
    shapes = [s for s in target.matrix_shapes if s.operand is dispatch.operands[0].value.dtype]
    if not (sides and shapes):
        return None
    footprint, is_halo = random.choice(shapes), bool(sides.channels) and random.random() < 0.5
    rows, depth = (
        (sides.rows[-1:], sides.channels[-1:])
        if is_halo
        else (sides.rows, sides.footprint.reductions)
    )

    def tiled(loops: tuple[str, ...], outer: Role, fragment: int) -> Axis:
        sizes = {outer: random.randint(1, 2), Role.REGISTER: random.randint(1, 2)}
        return _axis(random, loops, sizes | ({Role.FRAGMENT: fragment} if fragment else {}))

    axes = [
        tiled(rows, Role.SUBGROUP, footprint.m),
        tiled(sides.columns, Role.SUBGROUP, footprint.n),
    ]
    axes += [tiled(sides.rows[-2:-1], Role.SUBGROUP, 0)] if is_halo and sides.rows[1:] else []
    random.shuffle(axes)
    axes.append(
        tiled(depth, random.choice((Role.SERIAL, Role.SUBGROUP, Role.WORKGROUP)), footprint.k)
    )
    axes += [
        Axis((tap,), (Factor(Role.SERIAL, dispatch.typical.extents[tap]),))
        for tap in sides.taps
        if is_halo
    ]
    image, weights = sides.operands
    is_direct = can_pack(dispatch, weights) and random.random() < 0.3
    return Schedule(
        tuple(axes),
        pack=(weights,) * (is_direct or (can_pack(dispatch, weights) and random.random() < 0.6)),
        stage=(image,) * (not is_halo) + (weights,) * (not is_direct),
        halo=(image,) * is_halo,
        prefetch=random.random() < 0.5,
        in_matrix=random.random() < 0.3,
    )


def _with_operand_choices(random: Random, dispatch: Dispatch, schedule: Schedule) -> Schedule:
    spread = {name for a in schedule.axes if a.size(Role.INVOCATION) > 1 for name in a.loops}
    for number, operand in enumerate(dispatch.operands):
        ways = ["", "", "stage", "halo"]
        if schedule.uses_subgroups and spread.isdisjoint(index_variables([operand.element])):
            ways += ["broadcast"] * 4
        way = random.choice(ways)
        if way:
            chosen: dict[str, Any] = {way: (*getattr(schedule, way), number)}
            schedule = replace(schedule, **chosen)
        if way != "halo" and can_pack(dispatch, number) and random.random() < 0.6:
            schedule = replace(schedule, pack=(*schedule.pack, number))
    return replace(
        schedule, prefetch=bool(schedule.stage + schedule.halo) and random.random() < 0.5
    )
