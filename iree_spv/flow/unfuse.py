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


def _pooling(dispatch: Dispatch, pool: Pool, slot: int) -> Dispatch:
    sizes, dtype = dict(pool.window), pool.term.dtype
    loops = [replace(x, extent=x.extent // sizes.get(x.name, 1)) for x in dispatch.parallel_loops]
    taps = {name: Loop(f"{name}_tap", size, is_reduction=True) for name, size in sizes.items()}
    starts = {x.name: variable(x.name, x.extent) * sizes[x.name] for x in loops if x.name in sizes}
    inside = {name: start + taps[name].index for name, start in starts.items()}
    saved = read(slot, dtype, expr.position(coordinate(0, dispatch.parallel_size)))
    total = accumulator(0, dtype)
    writes = [
        replace(w, value=expr.substitute([w.value], values={pooled(dtype): total})[0], pool=None)
        for w in dispatch.writes
        if w.pool == pool
    ]
    bare = replace(dispatch, operands=(), accumulators=(), writes=tuple(writes))
    update = expr.apply(pool.combiner, total, expr.arg(0, dtype))
    return replace(
        bare.with_loops([*loops, *taps.values()], starts),
        name=f"{dispatch.name}_pool",
        operands=(Operand((in_result_order(dispatch).substitute(inside),), saved),),
        accumulators=(Accumulator(identity(pool.combiner, dtype), update),),
    )
