"""Find the interior: the tiles for which the bounds alone prove the guards."""

from __future__ import annotations

from iree_spv.index import Index, maximum, minimum, variable
from iree_spv.ir import expr
from iree_spv.ir.expr import Expr
from iree_spv.lower.scope import Scope
from iree_spv.sizes import typical


def interior(scope: Scope) -> tuple[Expr, dict[str, Index]] | None:
    """Whether a tile is interior, and the counters clamped to there; None if none or all are.

    A clamped counter has the same value in the interior and tighter bounds, so lowering the same
    body with it folds the guards away. With run-time sizes, the interior keeps the distances from
    both ends that it has at the typical size.
    """
    roots = [scope.tiled(e) for e in scope.dispatch.loop_expressions]
    roots += [axis.guard for axis in scope.nest.parallel]
    guards = [e for e in expr.walk(expr.resized(roots, typical)) if e.op == "within"]
    conditions, counters = [], {}
    for axis in scope.nest.parallel:
        low, high = _interior_tiles(axis.counter.name, typical(axis.tiles), guards)
        high += axis.tiles - typical(axis.tiles)
        if (low, high) != (0, axis.tiles - 1):
            counter = axis.counter.index.substitute(scope.ids)
            conditions.append(expr.within(counter - low, high - low + 1))
            counters[axis.counter.name] = minimum(maximum(counter, low), high)
    return (expr.all_of(conditions), counters) if counters else None


def _interior_tiles(name: str, tiles: int, guards: list[Expr]) -> tuple[int, int]:
    """The widest run of tiles about the middle that keeps every guard that the middle keeps."""

    def holds(guard: Expr, low: int, high: int) -> bool:
        counter = {name: variable("interior.tile", high - low + 1) + low}
        return expr.substitute_index(guard, counter) is expr.TRUE

    middle = (tiles - 1) // 2
    kept = [guard for guard in guards if holds(guard, middle, middle)]
    low, high = middle, middle
    for bit in reversed(range(tiles.bit_length())):
        if low - 2**bit >= 0 and all(holds(guard, low - 2**bit, high) for guard in kept):
            low -= 2**bit
        if high + 2**bit < tiles and all(holds(guard, low, high + 2**bit) for guard in kept):
            high += 2**bit
    return low, high
