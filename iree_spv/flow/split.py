"""Cut one dispatch into several that compute the same, to fill a device or to keep its limits."""

from __future__ import annotations

from dataclasses import replace

from iree_spv.flow.dispatch import PART, Dispatch, Operand, Write, coordinate, read
from iree_spv.flow.unfuse import in_result_order, take_apart, temporaries, trimmed
from iree_spv.index import variable
from iree_spv.ir import expr
from iree_spv.ir.graph import Loop


def share_reduction(dispatch: Dispatch, parts: int) -> tuple[Dispatch, Dispatch]:
    """A dispatch whose workgroups each reduce one `PART`, and one that combines the parts."""
    forms = dispatch.reductions
    assert forms is not None
    first, size, here = len(dispatch.slots), dispatch.parallel_size, in_result_order(dispatch)
    wider = replace(dispatch, slots=dispatch.slots + temporaries(dispatch, dispatch.running, parts))
    part = Loop(_fresh("part", dispatch), parts, is_reduction=True)
    saved = expr.position(coordinate(0, parts) * size + coordinate(1, size))
    starts, saves, operands, sums = [], [], [], []
    for k, (form, own) in enumerate(zip(forms, dispatch.accumulators, strict=True)):
        total, dtype = own.running, own.running.dtype
        starts.append(replace(own, initial=form.identity))
        saves.append(Write(first + k, (variable(PART, parts) * size + here,), total))
        operands.append(Operand((part.index, here), read(first + k, dtype, saved)))
        sums.append(replace(own, update=expr.apply(form.combiner, total, expr.arg(k, dtype))))
    partial = replace(dispatch.root, accumulators=tuple(starts), writes=tuple(saves))
    final = replace(wider, suffix=dispatch.suffix + "_combine").with_root(
        loops=(*dispatch.parallel_loops, part), operands=tuple(operands), accumulators=tuple(sums)
    )
    return trimmed(replace(wider, stages=(partial,))), trimmed(final)


def halve(dispatch: Dispatch, loop: Loop) -> list[Dispatch]:
    """The two halves of a loop. Those of a reduction hand their accumulators on through memory."""
    window = dispatch.pool_sizes.get(loop.name, 1)
    middle = max(loop.extent // 2 // window, 1) * window
    first = restrict(dispatch, loop, 0, middle)
    second = restrict(dispatch, loop, middle, loop.extent)
    if not loop.is_reduction:
        return [first, second]
    second = second.numbered_from(sum(len(stage.accumulators) for stage in first.stages))
    pairs = zip(second.accumulators, first.running, strict=True)
    second = second.with_root(accumulators=tuple(replace(a, initial=e) for a, e in pairs))
    both = replace(dispatch, stages=(replace(first.root, writes=()), *second.stages))
    return take_apart(both, [[0], range(1, len(both.stages))])


def without_epilogue(dispatch: Dispatch) -> list[Dispatch]:
    """A reduction that only stores its accumulators, and a dispatch that makes the results."""
    root = dispatch.root
    stages = (replace(root, writes=()), root.storing(root.writes), *dispatch.later)
    return take_apart(replace(dispatch, stages=stages), [[0], range(1, len(stages))])


def halvable_loops(dispatch: Dispatch) -> list[Loop]:
    """Where the order of a reduction matters, only its outermost loop can be cut."""
    reductions = [loop for loop in dispatch.reduction_loops if loop.extent > 1]
    parallel = [
        x for x in dispatch.parallel_loops if x.extent >= 2 * dispatch.pool_sizes.get(x.name, 1)
    ]
    return parallel + (reductions if dispatch.reductions else reductions[:1])


def restrict(dispatch: Dispatch, loop: Loop, start: int, stop: int) -> Dispatch:
    """The dispatch over a range of one loop."""
    shorter = replace(loop, extent=stop - start)
    return dispatch.with_loops({loop.name: [shorter]}, {loop.name: shorter.index + start})


def strip_mine(dispatch: Dispatch, loop: Loop, size: int) -> Dispatch:
    """The same dispatch with the loop as two, of which the inner one has an extent of `size`."""
    outer = replace(loop, extent=loop.extent // size)
    inner = replace(loop, name=_fresh(f"{loop.name}_inner", dispatch), extent=size)
    index = outer.index * size + inner.index
    return dispatch.with_loops({loop.name: [outer, inner]}, {loop.name: index})


def _fresh(name: str, dispatch: Dispatch) -> str:
    while name in dispatch.extents:
        name += "_"
    return name
