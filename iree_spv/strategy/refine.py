"""The steps that refine a schedule. Each gives the new one, or the reason why it has nothing to do.

Whether the new one is legal is for the planner to say.
"""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import replace

from iree_spv.errors import ConfigError
from iree_spv.flow.dispatch import Dispatch
from iree_spv.flow.footprint import can_pack
from iree_spv.flow.stage import reads
from iree_spv.ir.expr import index_variables
from iree_spv.schedule.model import Axis, Factor, Role, Schedule
from iree_spv.schedule.nest import UNROLLED
from iree_spv.schedule.verify import extent, is_reduction
from iree_spv.strategy.steps import Broadcast, Loops, Pad, Promote

_NO_OPERANDS = "it reduces over no input in memory, so no element is used twice"


def innermost_loop(dispatch: Dispatch) -> str | None:
    """The loop that runs along memory in the first result."""
    wide = [loop.name for loop in dispatch.parallel_loops if loop.iterates]
    return next((name for name in wide if dispatch.stride(name) == 1), None)


def vectorize(
    dispatch: Dispatch, schedule: Schedule, widths: Mapping[Loops, int], may_grow: bool
) -> Schedule | str:
    """Cut vectors out of register tiles. With `may_grow`, a tile without room is widened."""
    if widths:
        wanted: dict[str, tuple[int, ...]] = {loops[-1]: (n,) for loops, n in widths.items()}
    elif name := innermost_loop(dispatch):
        wanted = {name: (4, 2)}
    else:
        return "no loop runs along its result in memory; name a loop"
    named = {name for axis in schedule.axes for name in axis.loops}
    axes = [*(Axis((name,)) for name in wanted if name not in named), *schedule.axes]
    for name, choices in wanted.items():
        number, axis = next((k, axis) for k, axis in enumerate(axes) if name in axis.loops)
        factors = list(axis.factors)
        if axis.size(Role.VECTOR) in choices:
            continue
        size = 1
        while factors and factors[-1].role in UNROLLED:
            size *= factors.pop().size
        if (width := next((n for n in choices if size % n == 0), None)) is not None:
            size //= width
        elif may_grow:
            width = choices[0] if extent(dispatch, axis) > 2 else choices[-1]
        else:
            reason = f"its register tile {axis.name}={size} is no multiple of {choices[-1]}"
            if widths:
                raise ConfigError(reason)
            return reason
        factors += [Factor(Role.REGISTER, size)] * (size > 1) + [Factor(Role.VECTOR, width)]
        axes[number] = replace(axis, factors=tuple(factors))
    return replace(schedule, axes=tuple(axes))


def promote(dispatch: Dispatch, schedule: Schedule, step: Promote) -> Schedule | str:
    if not dispatch.operands or not (chosen := set(step.operands or _loaded(dispatch))):
        return _NO_OPERANDS
    if step.prefetch and not _steps_through_reduction(dispatch, schedule):
        raise ConfigError("one tile covers the whole reduction, so there is no next to prefetch")
    halo = chosen if step.halo else set()
    return replace(
        schedule,
        stage=_listed({*schedule.stage, *chosen} - halo),
        halo=_listed((set(schedule.halo) - chosen) | halo),
        pack=_listed(set(schedule.pack) - halo),
        broadcast=_listed(set(schedule.broadcast) - chosen),
        prefetch=schedule.prefetch or step.prefetch,
    )


def broadcast(dispatch: Dispatch, schedule: Schedule, step: Broadcast) -> Schedule | str:
    if not _loaded(dispatch):
        return _NO_OPERANDS
    lanes = {x for axis in schedule.axes if axis.size(Role.INVOCATION) > 1 for x in axis.loops}
    chosen = step.operands or [
        number
        for number in _loaded(dispatch)
        if lanes.isdisjoint(index_variables([dispatch.operands[number].element]))
        and number not in schedule.stage + schedule.halo
    ]
    if not chosen:
        return "each input is promoted, or differs between the lanes of a subgroup"
    return replace(schedule, broadcast=_listed({*schedule.broadcast, *chosen}))


def pad(dispatch: Dispatch, schedule: Schedule, step: Pad) -> Schedule | str:
    constants = [k for k in _loaded(dispatch) if can_pack(dispatch, k) and k not in schedule.halo]
    if not constants:
        return "it has no constant to pack; other inputs are padded by the guards on their loads"
    return replace(schedule, pack=_listed({*schedule.pack, *(step.operands or constants)}))


def _loaded(dispatch: Dispatch) -> list[int]:
    return [k for k, operand in enumerate(dispatch.operands) if reads([operand.element])]


def _listed(numbers: set[int]) -> tuple[int, ...]:
    return tuple(sorted(numbers))


def _steps_through_reduction(dispatch: Dispatch, schedule: Schedule) -> bool:
    covered = 1
    for axis in schedule.axes:
        if is_reduction(dispatch, axis):
            covered *= min(axis.tile * axis.size(Role.WORKGROUP), extent(dispatch, axis))
    return covered < dispatch.reduction_size
