"""Take apart again what `flow.merge` joined, for a schedule that cannot run it as one kernel."""

from __future__ import annotations

from dataclasses import replace

from iree_spv.flow.dispatch import (
    Accumulator,
    Dispatch,
    Operand,
    Pool,
    Slot,
    Storage,
    Write,
    accumulator,
    coordinate,
    pooled,
    read,
    total,
)
from iree_spv.flow.split import in_result_order, trimmed
from iree_spv.index import variable
from iree_spv.ir import expr
from iree_spv.ir.graph import Loop
from iree_spv.ir.reduction import identity


def without_pools(dispatch: Dispatch) -> list[Dispatch]:
    """A dispatch that stores each pool's term at every point, then one per pool to combine them."""
    pools = list(dict.fromkeys(write.pool for write in dispatch.writes if write.pool))
    name, shape = f"{dispatch.written_storage.name} (unpooled)", (dispatch.parallel_size,)
    added = [Slot.whole(Storage(name, "temporary", pool.term.dtype, shape)) for pool in pools]
    wider = replace(dispatch, slots=(*dispatch.slots, *added))
    numbered = list(enumerate(pools, len(dispatch.slots)))
    saves = [Write(slot, in_result_order(dispatch), pool.term) for slot, pool in numbered]
    first = replace(wider, writes=(*saves, *(w for w in dispatch.writes if not w.pool)))
    return [trimmed(first), *(trimmed(_pooling(wider, pool, slot)) for slot, pool in numbered)]


def without_sweeps(dispatch: Dispatch) -> list[Dispatch]:
    """A dispatch for each earlier sweep, which stores its totals, and then the rest."""
    kinds = [it.initial.dtype for sweep in dispatch.earlier for it in sweep.accumulators]
    name, shape = f"{dispatch.written_storage.name} (partial)", (dispatch.parallel_size,)
    added = [Slot.whole(Storage(name, "temporary", dtype, shape)) for dtype in kinds]
    here, slot = in_result_order(dispatch), len(dispatch.slots)
    loads = {
        total(k, dtype): read(slot + k, dtype, expr.position(here)) for k, dtype in enumerate(kinds)
    }
    wider = replace(dispatch, slots=(*dispatch.slots, *added))
    wider = wider.map_expressions(lambda e: expr.substitute([e], values=loads)[0])
    found = []
    for number, it in enumerate(dispatch.earlier):
        pairs = zip(it.loops, dispatch.reduction_loops, strict=True)
        loops = [replace(own, name=other.name) for own, other in pairs]
        names = {own.name: loop.index for own, loop in zip(it.loops, loops, strict=True)}
        sweep = wider.sweep(number).with_loops([*dispatch.parallel_loops, *loops], names)
        real = dispatch.real_extents
        kept = {x.name: real[x.name] for x in dispatch.parallel_loops if x.name in real}
        kept |= {names[own].name or "": real[own] for own in names if own in real}
        saves = tuple(Write(k, here, value) for k, value in enumerate(sweep.running, slot))
        sweep = replace(sweep, name=f"{dispatch.name}_sweep", writes=saves, real_extents=kept)
        found.append(trimmed(sweep))
        slot += len(saves)
    return [*found, trimmed(replace(wider, earlier=()))]


def _pooling(dispatch: Dispatch, pool: Pool, slot: int) -> Dispatch:
    sizes, dtype = dict(pool.window), pool.term.dtype
    loops = [replace(x, extent=x.extent // sizes.get(x.name, 1)) for x in dispatch.parallel_loops]
    taps = {name: Loop(f"{name}_tap", size, is_reduction=True) for name, size in sizes.items()}
    starts = {x.name: variable(x.name, x.extent) * sizes[x.name] for x in loops if x.name in sizes}
    inside = {name: start + taps[name].index for name, start in starts.items()}
    saved = read(slot, dtype, expr.position(coordinate(0, dispatch.parallel_size)))
    running = accumulator(0, dtype)
    writes = [
        replace(w, value=expr.substitute([w.value], values={pooled(dtype): running})[0], pool=None)
        for w in dispatch.writes
        if w.pool == pool
    ]
    bare = replace(dispatch, operands=(), accumulators=(), writes=tuple(writes), earlier=())
    update = expr.apply(pool.combiner, running, expr.arg(0, dtype))
    return replace(
        bare.with_loops([*loops, *taps.values()], starts),
        name=f"{dispatch.name}_pool",
        operands=(Operand((in_result_order(dispatch).substitute(inside),), saved),),
        accumulators=(Accumulator(identity(pool.combiner, dtype), update),),
    )
