"""Put a dispatch's passes together, each lowered under a schedule of its own.

    for each tile of the shared loops:         as the root's schedule deals them out
        for each region:
            for each serial trip of the tile:
                each pass, in its own loops    totals stay in registers
            barrier                            locals are in shared memory

Regions before the root that have one of its reduction loops run inside that loop.
"""

from __future__ import annotations

import math
from collections.abc import Sequence
from dataclasses import replace
from functools import partial

from iree_spv.errors import ConfigError
from iree_spv.flow.dispatch import Dispatch
from iree_spv.ir import expr
from iree_spv.ir.expr import Expr
from iree_spv.kernel.ir import Barrier, For, If, Let, Statement
from iree_spv.lower import loops, rolled, stationary
from iree_spv.lower.accumulate import RegisterTile
from iree_spv.lower.halves import with_quick_exponentials, with_quick_rounding
from iree_spv.lower.interior import interior
from iree_spv.lower.local_memory import with_local_offsets
from iree_spv.lower.matrix import FragmentTile
from iree_spv.lower.operands import read_operand, with_negative_zeros
from iree_spv.lower.rescale import rescaled
from iree_spv.lower.scope import Arrays, Scope
from iree_spv.lower.template import Source
from iree_spv.schedule.model import Role, Schedule
from iree_spv.schedule.nest import TiledAxis, distribute, fold
from iree_spv.schedule.resources import Resources
from iree_spv.schedule.tiling import Tiling
from iree_spv.target import Target


class Passes:
    """The passes of one kernel."""

    def __init__(self, dispatch: Dispatch, schedules: Sequence[Schedule], target: Target) -> None:
        self.dispatch = dispatch
        self.number = next(k for k, it in enumerate(dispatch.passes) if it.has_root_of(dispatch))
        self.nest = nest = fold(distribute(dispatch, schedules[self.number], target))
        self.shared = [axis for axis in nest.parallel if self._is_shared(axis)]
        self.blocks = [it for it in nest.reduction if it.loop_names[0] in dispatch.block_loops]
        views = [with_local_offsets(view, self.shared) for view in dispatch.passes]
        tilings = [Tiling(*pair, target) for pair in zip(views, schedules, strict=True)]
        self.resources = Resources(tilings, math.prod(it.tile for it in self.shared if it.moving))
        self.resources.check()
        own = [axis for axis in nest.parallel if axis not in self.shared and axis.is_loop]
        if self.blocks and (own or any(axis.outer_subloops for axis in nest.parallel)):
            raise ConfigError("a reduction in blocks must hold all of its tile's results at once")
        self.arrays = Arrays()
        self.scopes: list[Scope] = []
        for view, schedule in zip(views, schedules, strict=True):
            self.scopes.append(self._scope(view, schedule, target))

    @property
    def loop_trips(self) -> int:
        """As `Nest.loop_trips`, or a little more."""
        repeats = math.prod(axis.trips for axis in self.blocks)
        others = [it for k, it in enumerate(self.scopes) if k != self.number]
        trips = self.nest.loop_trips + repeats * sum(it.nest.loop_trips for it in others)
        for scope in self.scopes:
            tiles = math.prod([repeats, *(it.trips for it in scope.nest.parallel)])
            serial = [d.size for it in scope.nest.parallel for d in it.with_role(Role.SERIAL)]
            if (rows := rolled.trips_of(scope)) > 1:
                trips += tiles * math.prod(serial) * (rows + 1)
            copies = tiles * (1 if self._is_plain(scope) else math.prod(serial))
            for number in stationary.operands_of(scope):
                trips += copies * stationary.copying_trips(scope, number)
        return trips

    def body(self) -> list[Statement]:
        root = self.scopes[self.number]
        body = self._regions(self.scopes)
        if root.schedule.peel and (found := interior(root)):
            if (
                self.dispatch.shared_loops != self.dispatch.parallel_loops
                or len(self.dispatch.regions) > 1
            ):
                raise ConfigError("peel needs stages that share all their parallel loops")
            condition, counters = found
            inner = self._regions([replace(it, ids={**it.ids, **counters}) for it in self.scopes])
            body = [If(condition, tuple(inner), tuple(body))]
        return _inside(loops.tile_loops_of(self.shared), body)

    def _is_shared(self, axis: TiledAxis) -> bool:
        names = {loop.name for loop in self.dispatch.shared_loops}
        return names.issuperset(axis.moving or [axis.loops[0].name])

    def _is_plain(self, scope: Scope) -> bool:
        """Whether a pass has no parallel loops of its own."""
        return all(map(self._is_shared, scope.nest.parallel))

    def _scope(self, view: Dispatch, schedule: Schedule, target: Target) -> Scope:
        """The pass, with its workgroup at the root's place along the loops that both have."""
        number, first = len(self.scopes), view.stages[0]
        start = next(
            (it.initial for it in view.accumulators if it.initial.op == "accumulator"), None
        )
        if start:
            # The running values are simply kept, so both passes must agree on the initial value
            # that is in them, or is yet to be added.
            (before,), (own,) = self.scopes[-1].dispatch.accumulators, view.accumulators
            view = view.with_root(accumulators=(replace(own, initial=before.initial),))
        view = with_quick_rounding(with_negative_zeros(view), target)
        view = with_quick_exponentials(view, self.dispatch)
        nest = self.nest if number == self.number else fold(distribute(view, schedule, target))
        assert nest.workgroup_size == self.nest.workgroup_size
        outer = {axis.moving: axis for axis in self.shared + self.blocks if axis.moving}
        axes, counters = [], {}
        for axis in nest.axes:
            if same := outer.get(axis.moving):
                counters[axis.counter.name] = same.counter.index if same.is_loop else same.first
                is_loop = same.is_loop and same not in self.blocks
                axis = replace(
                    axis, first=same.first, step=same.step, size=same.size, is_loop=is_loop
                )
            elif number != self.number and not axis.is_reduction and axis.step != 1:
                raise ConfigError(f"a workgroup must run all of {axis.name} alone")
            axes.append(axis)
        nest = replace(nest, axes=tuple(axes))
        memory = self.arrays, self.resources, self.resources.tiles[number]
        scope = Scope(view, schedule, target, nest, nest.ids | counters, *memory)
        if start and (self._is_used(start) or _held(scope) != _held(self.scopes[-1])):
            raise ConfigError("a sum cannot go on in the registers of the one before it")
        version = (
            scope.fresh() if first.after_barrier else self.scopes[-1].version if self.scopes else 0
        )
        return replace(scope, continues=bool(start), version=version)

    def _is_used(self, total: Expr) -> bool:
        """Whether more than the start of the next sum needs it."""
        uses = [e for write in self.dispatch.writes for e in (write.value, write.guard)]
        for stage in self.dispatch.stages:
            uses += [it.value for it in stage.operands]
            uses += [it.update for it in stage.accumulators if it.running is not total]
        return total in expr.walk(uses)

    def _regions(self, scopes: Sequence[Scope]) -> list[Statement]:
        """All the work on one tile of the shared loops."""
        statements: list[Statement] = []
        per_block: list[Statement] = []
        blocks = set(self.dispatch.block_loops)
        for region in self.dispatch.regions:
            own, scopes = scopes[: len(region.passes)], scopes[len(region.passes) :]
            shared = [axis for axis in own[0].nest.parallel if self._is_shared(axis)]
            is_root = region.has_root_of(self.dispatch)
            copies, work = self._passes(own, per_block * is_root)
            work = copies + _inside(loops.serial_loops_of(own[0], shared), work)
            is_inside = not is_root and not blocks.isdisjoint(region.extents)
            (per_block if is_inside else statements).extend([*work, Barrier()])
        is_repeated = len(self.dispatch.regions) > 1 and any(axis.is_loop for axis in self.shared)
        return statements if is_repeated else statements[:-1]

    def _passes(
        self, scopes: Sequence[Scope], per_block: list[Statement]
    ) -> tuple[list[Statement], list[Statement]]:
        """What is done before the serial loops that the passes share, and in each trip."""
        before: list[Statement] = []
        statements: list[Statement] = []
        totals: dict[Expr, Source] = {}
        values: list[Expr] = []
        for scope, following in zip(scopes, [*scopes[1:], None], strict=True):
            scope = replace(scope, totals=dict(totals))
            readers = [read_operand(scope, k) for k in range(len(scope.dispatch.operands))]
            kind = FragmentTile if scope.schedule.has(Role.FRAGMENT) else RegisterTile
            tile, staged = kind(scope, readers), [it.stage for it in readers if it.stage]
            reduce: loops.LoopBody = partial(loops.reduce, scope, tile, staged)
            if per_block:
                reduce = self._by_blocks(scope, tile, per_block, reduce)
            work, values = reduce(values if scope.continues else tile.start())
            if not following or not scope.dispatch.accumulators:
                work += tile.finish(values)
            elif not following.continues:
                if not isinstance(tile, RegisterTile):
                    raise ConfigError("a later stage cannot use sums that fragments hold")
                finishing, sources = tile.totals(values)
                work, totals = work + finishing, totals | sources
            own = [axis for axis in scope.nest.parallel if not self._is_shared(axis)]
            kept = tile.stationary.values() if isinstance(tile, RegisterTile) else ()
            copies = [statement for it in kept for statement in it.copy]
            if own:
                work = copies + _inside(loops.serial_loops_of(scope, own), work)
            else:
                before += copies
            statements += _inside(loops.tile_loops_of(own), work)
        return before, statements

    def _by_blocks(
        self,
        scope: Scope,
        tile: RegisterTile | FragmentTile,
        before: list[Statement],
        reduce: loops.LoopBody,
    ) -> loops.LoopBody:
        def block(values: list[Expr]) -> tuple[list[Statement], list[Expr]]:
            work, values = reduce(rescaled(scope, tile, values))
            work += map(Let, values)
            has_barrier = any(isinstance(it, Barrier) for it in work[-1 - len(values) :])
            return [*before, *work, *[Barrier()] * (not has_barrier)], values

        return loops.looped(scope, loops.tile_loops_of(self.blocks), block)


def _inside(around: Sequence[For], body: list[Statement]) -> list[Statement]:
    for loop in reversed(around):
        body = [replace(loop, body=tuple(body))]
    return body


def _held(scope: Scope) -> object:
    """What decides how an invocation holds its running values, beside the parallel axes."""
    product = scope.dispatch.product
    return product and product.dtype, [axis.name for axis in scope.matrix_axes[:2]]
