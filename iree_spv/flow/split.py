"""Cut one dispatch into several that compute the same, to fill a device or to keep its limits."""

from __future__ import annotations

from collections.abc import Iterable, Sequence
from dataclasses import replace

from iree_spv.errors import ConfigError
from iree_spv.flow.centred import match_centred
from iree_spv.flow.dispatch import PART, Dispatch
from iree_spv.flow.stage import Stage
from iree_spv.flow.unfuse import Scratch, take_apart
from iree_spv.index import Index, Quotient, Remainder
from iree_spv.ir import expr
from iree_spv.ir.graph import Loop
from iree_spv.sizes import at_most, smallest, typical


def share_reduction(dispatch: Dispatch, parts: int, steps: Index) -> tuple[Dispatch, Dispatch]:
    """A dispatch whose workgroups each reduce one `PART`, and one that combines the parts.

    `steps` is how many points of the reduction a `PART` has.
    """
    stages, root = (*dispatch.earlier, dispatch.root), dispatch.root
    centred = match_centred(*stages) if len(stages) == 2 else None
    if dispatch.earlier and not centred:
        raise ConfigError("it runs several reductions in turn, so none has a workgroup factor")
    scratch = Scratch(dispatch, parts)
    saved = {e: scratch.add(e.dtype, stage) for stage in stages for e in stage.running}
    maps = [it.root for it in dispatch.regions[0].passes[len(stages) :]]
    partial, final = [], []
    for number, stage in enumerate(stages):
        assert stage.reductions is not None
        loops = _loops_over_parts(dispatch, parts, maps, "_first" * (stage is not root))
        part = {PART: max(loops, key=lambda loop: loop.extent).index}
        operands = [saved[e].operand(part) for it in stages[: number + 1] for e in it.running]
        args = {e: expr.arg(k, e.dtype) for k, e in enumerate(saved)}
        starts, sums = [], []
        for form, own in zip(stage.reductions, stage.accumulators, strict=True):
            start, term = replace(own, initial=form.identity), args[own.running]
            if centred and stage is root:
                start = replace(start, update=centred.about_part(own.update, steps))
                term = centred.about_whole(term, args[centred.first], steps.substitute(part))
            starts.append(start)
            sums.append(replace(own, update=expr.apply(form.combiner, own.running, term)))
        saves = tuple(saved[e].write(e) for e in saved if stage is root)
        partial.append(replace(stage, accumulators=tuple(starts), writes=saves))
        combining = replace(stage, operands=tuple(operands), accumulators=tuple(sums))
        final.append(replace(combining, loops=(*stage.parallel_loops, *loops)))
    # A map is now most of the work, and each of its workgroups may combine the parts for itself.
    final += [replace(it, is_root=True) if it in maps[:1] else it for it in dispatch.later]
    return scratch.piece(partial), scratch.piece(final, "_combine")


def _loops_over_parts(
    dispatch: Dispatch, parts: int, maps: Sequence[Stage], suffix: str
) -> list[Loop]:
    """One loop. Beside a map it stands for the longest of the map's, and the others run once."""
    own = [x.extent for it in maps[:1] for x in it.loops if x not in dispatch.shared_loops] or [1]
    names = [_fresh(f"part{k or ''}{suffix}", dispatch) for k in range(len(own))]
    longest = own.index(max(own, key=typical))
    return [Loop(name, parts if k == longest else 1, True) for k, name in enumerate(names)]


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
    return take_apart(both)


def without_epilogue(dispatch: Dispatch) -> list[Dispatch]:
    """A reduction that only stores its accumulators, and a dispatch that makes the results."""
    root = dispatch.root
    stages = (replace(root, writes=()), root.storing(root.writes), *dispatch.later)
    return take_apart(replace(dispatch, stages=stages), [stages[:1], stages[1:]])


def halvable_loops(dispatch: Dispatch) -> list[Loop]:
    """Where the order of a reduction matters, only its outermost loop can be cut."""
    reductions = [loop for loop in dispatch.reduction_loops if loop.iterates]
    parallel = [
        x
        for x in dispatch.shared_loops
        if smallest(x.extent) >= 2 * dispatch.pool_sizes.get(x.name, 1)
    ]
    if len(dispatch.passes) > 1:  # The parts of a sum are better apart: each binds less.
        return [] if dispatch.is_one_sum else parallel
    reductions = reductions if dispatch.reductions else reductions[:1]
    return parallel + [loop for loop in reductions if smallest(loop.extent) > 1]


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


def divided_loop(indices: Iterable[Index], loops: Sequence[Loop]) -> tuple[Loop, int] | None:
    """A loop that an index divides, and the size at which strip-mining it ends that."""
    for atom in (atom for index in indices for atom, _ in index.terms):
        if isinstance(atom, Quotient | Remainder):
            for loop in sorted(
                (x for x in loops if x.name in atom.variables), key=lambda x: x.name
            ):
                size, step = atom.divisor, atom.operand.coefficient(loop.name)
                size = size // step if at_most(1, step) and size % step == 0 else size
                if (
                    size not in (1, loop.extent)
                    and at_most(size, loop.extent)
                    and loop.extent % size == 0
                ):
                    return loop, size
    return None


def _fresh(name: str, dispatch: Dispatch) -> str:
    while any(loop.name == name for stage in dispatch.stages for loop in stage.loops):
        name += "_"
    return name
