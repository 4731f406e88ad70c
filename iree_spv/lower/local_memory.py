"""Keep local storages in shared memory: of each, the rows of the workgroup's tile."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from dataclasses import replace

from iree_spv.flow.dispatch import Dispatch
from iree_spv.flow.stage import Operand, Stage, Write, coordinate, read, reads
from iree_spv.index import Index, linearize, variable
from iree_spv.ir import expr
from iree_spv.ir.expr import Expr
from iree_spv.schedule.nest import TiledAxis
from iree_spv.schedule.resources import local_pitch


def with_local_offsets(view: Dispatch, shared: Sequence[TiledAxis]) -> Dispatch:
    """The dispatch with the offsets of local storages counted within their shared arrays."""
    local = {k: it.storage for k, it in enumerate(view.slots) if view.is_local(k)}
    if not local:
        return view
    axes = [axis for axis in shared if axis.moving]
    loops = [loop for axis in axes for loop in axis.loops if loop.iterates]

    def moved(slot: int, offset: Index, point: Mapping[str, Index]) -> Index:
        places = []
        for axis in axes:
            own = [loop for loop in axis.loops if loop.iterates]
            places.append(
                linearize([point[x.name] for x in own], [x.extent for x in own]) % axis.tile
            )
        row, storage = linearize(places, [axis.tile for axis in axes]), local[slot]
        return row * local_pitch(storage) + offset % storage.shape[-1]

    def with_reads(root: Expr, point: Mapping[str, Index]) -> Expr:
        values = {
            e: read(e.number, e.dtype, expr.position(moved(e.number, offset, point)))
            for e in reads([root])
            if e.number in local and (offset := expr.index_of(e.args[0])) is not None
        }
        return expr.substitute([root], values=values)[0]

    # The bounds cover any overhang, so that even a masked point stays in a row.
    here = {
        x.name: variable(x.name, 2 * x.extent + a.span) for a in axes for x in a.loops if x in loops
    }

    def moved_operand(operand: Operand) -> Operand:
        if not view.reads_local(operand.value):
            return operand
        added = {
            x.name: coordinate(k, here[x.name].high + 1)
            for k, x in enumerate(loops, len(operand.indices))
        }
        return Operand((*operand.indices, *here.values()), with_reads(operand.value, added))

    def moved_write(it: Write) -> Write:
        return replace(it, indices=(moved(it.slot, it.offset, here),)) if it.slot in local else it

    def moved_stage(stage: Stage) -> Stage:
        rest = replace(stage, operands=()).mapped(lambda e: with_reads(e, here))
        operands = tuple(map(moved_operand, stage.operands))
        return replace(rest, operands=operands, writes=tuple(map(moved_write, rest.writes)))

    return view.map_stages(moved_stage)
