"""The loops of a kernel, and how staged tiles are copied while a reduction runs."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from dataclasses import replace
from functools import partial

from iree_spv.errors import ConfigError
from iree_spv.index import Index, Variable, minimum
from iree_spv.ir import expr
from iree_spv.ir.expr import Expr
from iree_spv.kernel import ir
from iree_spv.kernel.ir import Barrier, Carried, For, Let, Statement
from iree_spv.lower import blocks, staging
from iree_spv.lower.accumulate import Accumulation
from iree_spv.lower.scope import Scope
from iree_spv.schedule.model import Role
from iree_spv.schedule.nest import TiledAxis
from iree_spv.sizes import is_fixed

LoopBody = Callable[[list[Expr]], tuple[list[Statement], list[Expr]]]


def reduce(
    scope: Scope,
    accumulation: Accumulation,
    stages: Sequence[staging.StagedTile],
    values: list[Expr],
) -> tuple[list[Statement], list[Expr]]:
    """The loops of one reduction, and the running values after them."""
    nest = scope.nest
    tile_loops = tile_loops_of(nest.reduction)
    begins = blocks.block_start(scope)
    innermost = partial(blocks.step, accumulation, begins) if begins else accumulation.step
    compute = looped(scope, serial_loops_of(scope, nest.reduction), innermost)

    def copy(counters: dict[str, Index]) -> list[ir.Store]:
        return [store for stage in stages for store in staging.copy(scope, stage, counters)]

    def staged(values: list[Expr]) -> tuple[list[Statement], list[Expr]]:
        work, values = compute(values)
        return [*copy({}), Barrier(), *work, Barrier()], values

    def prefetched(values: list[Expr]) -> tuple[list[Statement], list[Expr]]:
        # The last trip fetches its own tile again, which is in range and in the cache.
        counter, step = tile_loops[0].counter, tile_loops[0].step
        ahead = copy({counter.name: minimum(Index(((counter, 1),), step), counter.high)})
        loads = [e for e in expr.walk(store.value for store in ahead) if e.op == "load"]
        work, values = compute(values)
        return [*map(Let, loads), *work, Barrier(), *ahead, Barrier()], values

    first: list[Statement] = []
    step = staged if stages else compute
    if scope.schedule.prefetch and tile_loops:
        if len(tile_loops) > 1:
            raise ConfigError("prefetch needs one loop over reduction tiles: fuse the reductions")
        first = [*copy({tile_loops[0].counter.name: tile_loops[0].start}), Barrier()]
        step = prefetched
    work, values = looped(scope, tile_loops, step)(blocks.started(values) if begins else values)
    return first + work, blocks.finished(values) if begins else values


def looped(scope: Scope, loops: Sequence[For], step: LoopBody) -> LoopBody:
    """Repeat a step in nested loops that carry the running values."""
    if not loops:
        return step

    def repeated(values: list[Expr]) -> tuple[list[Statement], list[Expr]]:
        loop = scope.fresh()
        running = [ir.variable(f"acc{loop}_{k}", v.dtype, v.shape) for k, v in enumerate(values)]
        body, updates = looped(scope, loops[1:], step)(running)
        carried = tuple(map(Carried, running, values, updates))
        return [replace(loops[0], body=tuple(body), carried=carried)], running

    return repeated


def tile_loops_of(axes: Sequence[TiledAxis]) -> list[For]:
    return [For(Variable(a.counter.name, a.tiles), a.first, a.step, ()) for a in axes if a.is_loop]


def serial_loops_of(scope: Scope, axes: Sequence[TiledAxis]) -> list[For]:
    """A loop over results ends with a run-time extent, or small sizes would pay for it whole."""
    loops = []
    for axis in axes:
        for subloop in axis.with_role(Role.SERIAL):
            end = None
            if subloop in axis.outer_subloops[:1] and not is_fixed(axis.extent):
                step = axis.span // subloop.size
                left = scope.place(axis.place - axis.coordinate) + axis.extent
                end = expr.position((left + step - 1) // step)
            loops.append(For(Variable(subloop.name, subloop.size), Index(), 1, (), end=end))
    return loops
