"""Check a schedule against its dispatch and the target, before anything is lowered."""

from __future__ import annotations

import math
from collections import Counter

from iree_spv.errors import ConfigError
from iree_spv.flow.dispatch import Dispatch
from iree_spv.flow.footprint import can_pack
from iree_spv.index import Index
from iree_spv.schedule.model import Axis, Role, Schedule
from iree_spv.schedule.resources import Resources
from iree_spv.schedule.tiling import Tiling
from iree_spv.sizes import largest
from iree_spv.target import MatrixShape, Target

MAX_UNROLLED = 8192  # Drivers take many seconds to compile this much.
_MAX_REACH = 2**31 - 1


def verify(dispatch: Dispatch, schedule: Schedule, target: Target) -> None:
    """Raise a ConfigError with the field and the limit, unless the schedule is legal."""
    _check_loops(dispatch, schedule)
    for axis in schedule.axes:
        _check_factors(dispatch, axis)
    _check_workgroup(schedule, target)
    _check_reductions(dispatch, schedule, target)
    _check_operands(dispatch, schedule, target)
    if schedule.has(Role.FRAGMENT):
        matrix_axes(dispatch, schedule, target)
    elif schedule.in_matrix:
        raise ConfigError("in_matrix needs fragment factors")
    Resources([Tiling(dispatch, schedule, target)]).check()


def is_reduction(dispatch: Dispatch, axis: Axis) -> bool:
    return axis.loops[0] in [loop.name for loop in dispatch.reduction_loops]


def extent(dispatch: Dispatch, axis: Axis) -> int:
    return math.prod(dispatch.extents[name] for name in axis.loops)


def matrix_axes(dispatch: Dispatch, schedule: Schedule, target: Target) -> tuple[Axis, Axis, Axis]:
    """The axes m, n and k of a legal schedule with fragments; A is the first factor's operand."""
    if not (dispatch.product and (operands := dispatch.product.plain_operands)):
        raise ConfigError("fragment factors need a sum of products of two operands")
    local = (k for k, it in enumerate(dispatch.operands) if dispatch.reads_local(it.value))
    if not {e.attr for e in operands} <= {*schedule.stage, *schedule.halo, *schedule.pack, *local}:
        raise ConfigError("fragment factors need both multiplied operands in stage, halo or pack")
    if schedule.broadcast:
        raise ConfigError("fragment factors do not go with broadcast")
    if schedule.has(Role.INVOCATION) or schedule.has(Role.VECTOR):
        raise ConfigError("fragment factors do not go with invocation or vector factors")
    uses = [dispatch.operands[e.attr].loops for e in operands]
    found: dict[tuple[bool, ...], Axis] = {}
    for axis in schedule.axes:
        if axis.has(Role.FRAGMENT):
            part = tuple(not names.isdisjoint(axis.loops) for names in uses)
            if part in found or is_reduction(dispatch, axis) != all(part):
                raise ConfigError(f"{axis.name} is not the only m, n or k of a matrix product")
            found[part] = axis
    if found.keys() != {(True, False), (False, True), (True, True)}:
        raise ConfigError("fragment factors go on three axes: one of each operand, and a reduction")
    m, n, k = found[True, False], found[False, True], found[True, True]
    sides = (m.size(Role.FRAGMENT), n.size(Role.FRAGMENT), k.size(Role.FRAGMENT))
    shape = MatrixShape(*sides, operands[0].dtype, dispatch.running[0].dtype)
    if operands[0].dtype is not operands[1].dtype or shape not in target.matrix_shapes:
        offered = [
            f"{s.m}x{s.n}x{s.k} {s.operand} to {s.accumulator}" for s in target.matrix_shapes
        ]
        raise ConfigError(
            f"{target.name} has no {shape.m}x{shape.n}x{shape.k} matrix product from "
            f"{operands[0].dtype} and {operands[1].dtype} to {shape.accumulator}; it has "
            f"{', '.join(offered) or 'none'}"
        )
    return m, n, k


def _check_loops(dispatch: Dispatch, schedule: Schedule) -> None:
    for name, uses in Counter(name for axis in schedule.axes for name in axis.loops).items():
        if name not in dispatch.extents:
            raise ConfigError(
                f"there is no loop {name!r}; the loops are {', '.join(dispatch.extents)}"
            )
        if uses > 1:
            raise ConfigError(f"loop {name} is named {uses} times; name it in one axis, once")
    reductions = {loop.name for loop in dispatch.reduction_loops}
    for axis in schedule.axes:
        if len({name in reductions for name in axis.loops}) != 1:
            raise ConfigError(f"axis [{axis.name}] must have loops, all parallel or all reductions")


def _check_factors(dispatch: Dispatch, axis: Axis) -> None:
    roles = [factor.role for factor in axis.factors]
    for k, factor in enumerate(axis.factors):
        where = f"{axis.name}: {factor}"
        if factor.size < 1:
            raise ConfigError(f"{where} must be at least 1")
        if factor.role is Role.WORKGROUP and k > 0:
            raise ConfigError(f"{where} must be the first factor")
        if factor.role in (Role.VECTOR, Role.FRAGMENT) and k < len(roles) - 1:
            raise ConfigError(f"{where} must be the last factor")
        if factor.role is Role.VECTOR and factor.size not in (1, 2, 4, 8, 16):
            raise ConfigError(f"{where} must be 1, 2, 4, 8 or 16")
        is_late = factor.role is Role.SERIAL and not {Role.WORKGROUP, Role.SERIAL} >= set(roles[:k])
        if is_late and not is_reduction(dispatch, axis):
            raise ConfigError(f"{where} must come before all but workgroup on a parallel axis")
    if axis.limit is not None and not 1 <= axis.limit <= axis.span:
        raise ConfigError(
            f"{axis.name}: limit={axis.limit} must be from 1 to {axis.span}, which the factors span"
        )
    if largest(extent(dispatch, axis)) + axis.span - 1 > _MAX_REACH:
        raise ConfigError(f"{axis.name} with its last tile passes {_MAX_REACH:,}: fuse fewer loops")


def _check_workgroup(schedule: Schedule, target: Target) -> None:
    lanes = schedule.size(Role.INVOCATION)
    if schedule.uses_subgroups:
        if target.subgroup_size is None or "subgroup_basic" not in target.features:
            raise ConfigError(
                f"{target.name} has no fixed subgroup size; use invocation factors only"
            )
        if lanes != target.subgroup_size and not schedule.has(Role.FRAGMENT):
            raise ConfigError(
                f"with subgroups, the invocation factors must multiply to the subgroup size of "
                f"{target.name}, {target.subgroup_size}, not to {lanes}"
            )
        lanes = target.subgroup_size
    if (size := lanes * schedule.size(Role.SUBGROUP)) > target.max_invocations:
        raise ConfigError(
            f"the subgroup and invocation factors make a workgroup of {size}, but {target.name} "
            f"allows {target.max_invocations}"
        )
    if (unrolled := schedule.size(Role.REGISTER, Role.VECTOR)) > MAX_UNROLLED:
        raise ConfigError(
            f"the register and vector factors unroll {unrolled} points; the limit is {MAX_UNROLLED}"
        )


def _check_reductions(dispatch: Dispatch, schedule: Schedule, target: Target) -> None:
    axes = [axis for axis in schedule.axes if is_reduction(dispatch, axis)]
    parts = [n for axis in axes if (n := axis.size(Role.WORKGROUP)) > 1]
    if len(parts) > 1 or math.prod(parts) > target.max_workgroup_count[0]:
        raise ConfigError(
            "only one reduction axis may have a workgroup factor, of at most "
            f"{target.max_workgroup_count[0]}; fuse the reduction loops"
        )
    if dispatch.reductions is not None:
        return
    source = [loop.name for loop in dispatch.reduction_loops if loop.iterates]
    named = [name for axis in axes for name in axis.loops if name in source]
    tiled = [k for k, axis in enumerate(axes) if axis.factors]
    roles = {factor.role for axis in axes for factor in axis.factors}
    if (
        named != source[len(source) - len(named) :]
        or tiled not in ([], [len(axes) - 1])
        or not roles <= {Role.REGISTER, Role.VECTOR}
    ):
        raise ConfigError(
            "the result depends on the order of the reduction, so its loops must keep their order "
            "and only the last axis may have factors, register or vector"
        )


def _check_operands(dispatch: Dispatch, schedule: Schedule, target: Target) -> None:
    fetched = schedule.broadcast + schedule.stage + schedule.halo
    for number in fetched + schedule.pack:
        if number not in range(len(dispatch.operands)):
            raise ConfigError(
                f"there is no operand {number} to pack, broadcast or stage: the dispatch reduces "
                f"over {len(dispatch.operands)} operands"
            )
    if len(set(fetched)) < len(fetched):
        raise ConfigError("an operand may be in only one of broadcast, stage and halo, once")
    if schedule.prefetch and not schedule.stage + schedule.halo:
        raise ConfigError("prefetch needs an operand in stage or halo")
    for number in schedule.pack:
        if not can_pack(dispatch, number) or number in schedule.halo:
            raise ConfigError(f"pack: operand {number} must be a constant, and not in halo")
    for number in schedule.broadcast:
        if "subgroup_ballot" not in target.features:
            raise ConfigError(f"broadcast: {target.name} lacks the subgroup ballot operations")
        used = dispatch.operands[number].loops
        for axis in schedule.axes:
            if axis.size(Role.INVOCATION) > 1 and not used.isdisjoint(axis.loops):
                raise ConfigError(
                    f"broadcast: operand {number} differs between lanes of {axis.name}"
                )
    for number in schedule.halo:
        indices: tuple[Index, ...] = dispatch.operands[number].indices
        used = frozenset().union(*(index.variables for index in indices))
        for axis in schedule.axes:
            is_fused = sum(dispatch.extents[name] != 1 for name in axis.loops) > 1
            if is_fused and axis.tile > 1 and not used.isdisjoint(axis.loops):
                raise ConfigError(f"halo: operand {number} has no box along the fused {axis.name}")
        if not all(index.is_linear for index in indices):
            raise ConfigError(f"halo: operand {number} is not indexed by sums of loops; use stage")
