"""Several reductions in turn in one kernel: a scope for each, over the same parallel tile."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import replace

from iree_spv.errors import ConfigError
from iree_spv.flow.dispatch import Dispatch
from iree_spv.ir import expr
from iree_spv.lower.halves import with_quick_rounding
from iree_spv.lower.operands import with_negative_zeros
from iree_spv.lower.scope import Arrays, Scope
from iree_spv.schedule.model import Schedule
from iree_spv.schedule.nest import distribute, fold
from iree_spv.schedule.resources import Resources
from iree_spv.schedule.tiling import Tiling
from iree_spv.target import Target


def sweep_scopes(dispatch: Dispatch, schedules: Sequence[Schedule], target: Target) -> list[Scope]:
    """A scope per schedule: those of the earlier sweeps, and last the dispatch's own."""
    sweeps = [dispatch.sweep(number) for number in range(len(schedules))]
    uses = [e for w in dispatch.root.writes for e in (w.value, w.guard)]
    uses += [e for stage in dispatch.later for e in stage.expressions]
    used = set(expr.walk(uses))
    for sweep in sweeps:
        used.update(expr.walk((it.update for it in sweep.accumulators), skip=sweep.running))
    scopes: list[Scope] = []
    resources = Resources([Tiling(*pair, target) for pair in zip(sweeps, schedules, strict=True)])
    resources.check()
    arrays = Arrays()
    for sweep, schedule, tiles in zip(sweeps, schedules, resources.tiles, strict=True):
        starts = [it.initial for it in sweep.accumulators if it.initial.op == "accumulator"]
        if starts:
            # The running values are simply kept, so both sweeps must agree on the initial value
            # that is in them, or is yet to be added.
            (before,), (own,) = scopes[-1].dispatch.accumulators, sweep.accumulators
            sweep = sweep.with_root(accumulators=(replace(own, initial=before.initial),))
        sweep = with_quick_rounding(with_negative_zeros(sweep), target)
        nest = fold(distribute(sweep, schedule, target))
        scope = Scope(sweep, schedule, target, nest, nest.ids, arrays, resources, tiles)
        if starts and (starts[0] in used or _held(scope) != _held(scopes[-1])):
            raise ConfigError("a sum cannot go on in the registers of the one before it")
        scopes.append(replace(scope, continues=bool(starts)))
    assert len({(it.nest.workgroup_count, it.nest.workgroup_size) for it in scopes}) == 1
    return scopes


def _held(scope: Scope) -> object:
    """What decides how an invocation holds its running values, beside the parallel axes."""
    product = scope.dispatch.product
    return product and product.dtype, [axis.name for axis in scope.matrix_axes[:2]]
