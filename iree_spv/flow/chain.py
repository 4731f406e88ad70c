"""Make a consumer a later region of its producer, which hands its results on in shared memory.

That works wherever both fall into the same independent slices, such as the images of a batch or the
queries of attention: those become the shared loops.
"""

from __future__ import annotations

from collections import Counter
from collections.abc import Callable, Container, Iterator, Sequence
from dataclasses import replace

from iree_spv.flow.dispatch import Dispatch, Read
from iree_spv.flow.invert import invert
from iree_spv.flow.stage import Stage, Write
from iree_spv.index import Index
from iree_spv.ir import expr
from iree_spv.ir.graph import Tensor

# Gives the groups with a reduction whose results only one group reads.
Feeding = Callable[[Dispatch], list[Dispatch]]
# Each way to chain a group: the earlier ones that it takes in, and the whole if it pays.
Chains = Iterator[tuple[list[Dispatch], Dispatch | None]]


def chain_groups(
    groups: Sequence[Dispatch],
    kept: Container[Tensor],
    chains: Callable[[Dispatch, Feeding], Chains],
    fits: Callable[[Dispatch], bool],
) -> list[Dispatch]:
    """`groups` are in running order, and `kept` must stay in memory.

    A chain runs where its last group did.
    """
    readers = Counter(tensor for group in groups for tensor in group.sites)
    stores = Counter(tensor for group in groups for tensor in group.stored)
    done: dict[Dispatch, None] = {}
    writers: dict[Tensor, Dispatch] = {}

    def feeding(group: Dispatch) -> list[Dispatch]:
        return [
            it
            for it in dict.fromkeys(writers[t] for t in group.sites if t in writers)
            if it in done
            and it.accumulators
            and not (it.is_selected or it.pool_sizes)
            and len(it.stored) == len(it.writes)
            and all(
                t in group.sites and t not in kept and readers[t] == stores[t] == 1
                for t in it.stored
                if t not in it.sites
            )
        ]

    for group in groups:
        found = ((a, b) for a, b in chains(group, feeding) if b and fits(b))
        taken, made = next(found, ([], group))
        for it in taken:
            del done[it]
        done[made] = None
        writers |= dict.fromkeys(made.stored, made)
    return list(done)


def behind_barrier(producer: Dispatch, consumer: Dispatch) -> Dispatch | None:
    """The producer's stages, a barrier, and the consumer's, with the loops of slices shared."""
    made = [w for w in producer.writes if w.destination in consumer.sites]
    # For each axis of what is handed on: its extent, and the indices of the store and of the reads,
    # and the store.
    axes: list[tuple[int, Index, set[Index], Write]] = []
    for write in made:
        assert isinstance(write.destination, Tensor)
        sites = [it.indices for it in _sites(consumer, write.destination)]
        if None in sites:
            return None
        for k, extent in enumerate(write.destination.shape):
            axes.append((extent, write.indices[k], {it[k] for it in sites if it}, write))
    theirs, ours = (
        {x.name: x for x in it.shared_loops if x.iterates} for it in (producer, consumer)
    )
    while True:  # Give up the loops that also move along an axis within a slice.
        outer = [
            it
            for it in axes
            if len(it[2]) == 1
            and it[1].variables <= theirs.keys()
            and min(it[2], key=str).variables <= ours.keys()
        ]
        inner = [it for it in axes if it not in outer]
        before = len(theirs), len(ours)
        theirs = {n: x for n, x in theirs.items() if not any(n in it[1].variables for it in inner)}
        ours = {
            n: x
            for n, x in ours.items()
            if not any(n in i.variables for it in inner for i in it[2])
        }
        if before == (len(theirs), len(ours)):
            break
    shape, stored = [it[0] for it in outer], [it[1] for it in outer]
    loaded = [index for it in outer for index in it[2]]
    shared = [x for x in theirs.values() if any(x.name in index.variables for index in stored)]
    slices = [x for x in ours.values() if any(x.name in index.variables for index in loaded)]
    there, back = invert(slices, loaded, shape, stored), invert(shared, stored, shape, loaded)
    if not (there and back and there.guard is back.guard is expr.TRUE):
        return None
    for write in made:  # Else one slice stores what others read too.
        own = [it for it in outer if it[3] is write]
        indices = [it[1] for it in own]
        if not invert(shared, indices, [it[0] for it in own], indices):
            return None
    taken = {loop.name for stage in producer.stages for loop in stage.loops}

    def moved(stage: Stage) -> Stage:
        own = [loop for loop in stage.loops if loop not in slices]
        new = [replace(x, name=_unused(x.name, taken, consumer)) for x in own]
        point = {a.name: b.index for a, b in zip(own, new, strict=True)}
        return stage.with_loops((*shared, *new), there.point | point)

    count = sum(len(stage.accumulators) for stage in producer.stages)
    first, *rest = map(moved, consumer.numbered_from(count).stages)
    stages = (*producer.stages, replace(first, after_barrier=True), *rest)
    return Dispatch(stages, (*consumer.fused, *producer.fused))


def _sites(group: Dispatch, tensor: Tensor) -> list[Read]:
    """With their indices in terms of the loops."""
    nodes = expr.walk(group.loop_expressions)
    return [Read(e, True) for e in nodes if e.op == "element_of" and e.attr is tensor]


def _unused(name: str, taken: Container[str], consumer: Dispatch) -> str:
    own = {loop.name for stage in consumer.stages for loop in stage.loops} - {name}
    while name in taken or name in own:
        name += "_"
    return name
