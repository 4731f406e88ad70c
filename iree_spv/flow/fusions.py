"""Which consumers become later stages of their producers. A new kind of fusion goes here.

| Through       | Kind             | Such as                                                     |
|---------------|------------------|-------------------------------------------------------------|
| Registers     | Later reduction  | A variance after its mean, a sum that goes on from another  |
| Registers     | Map over rows    | The end of a layer norm or a softmax                        |
| Shared memory | Small chain      | Squeeze-and-excite after a pool of any size, a GRU's step   |
| Shared memory | Attention        | Product, softmax and product, without the scores in memory  |

Each kind is a function from groups to one group, or to None. `flow.merge` and `flow.chain` offer
the pairs, check the result against the target's limits, and put it in the groups' place.
"""

from __future__ import annotations

import math
from collections.abc import Mapping, Sequence

from iree_spv.flow.attention import is_attention, matches_attention
from iree_spv.flow.chain import Chains, Feeding, behind_barrier
from iree_spv.flow.dispatch import Dispatch
from iree_spv.flow.stage import Write
from iree_spv.flow.sweeps import chained, mapped_over_rows
from iree_spv.ir import expr
from iree_spv.ir.graph import Constant, Loop, Tensor
from iree_spv.sizes import typical

_MAX_PRODUCTS = 2**19  # Of a stage, for one slice; a quarter of it where no pool comes first.
_MAX_SLICES = 32  # With more, each weight is worth using for several of them at once.
_MAX_LOCAL = 2**12  # Elements that a stage hands on, for one slice.
_MAX_REGIONS = 4


def through_registers(
    group: Dispatch, producer: Dispatch, stores: Mapping[Tensor, Write], is_only_reader: bool
) -> Dispatch | None:
    """`stores` are the producer's that the group reads. Mere stores and pools are merged before."""
    if group.is_selected or not producer.root.op:
        return None
    if group.root.op:
        return chained(group, producer, stores, is_only_reader)
    return mapped_over_rows(group, producer, stores)


def through_shared_memory(group: Dispatch, feeding: Feeding) -> Chains:
    """Only GPUs are asked for these. The first that fits is taken."""
    if not group.product or len(group.passes) > 1 or group.is_selected or group.pool_sizes:
        return
    for producer in feeding(group):
        for scores in feeding(producer) if len(producer.passes) == 3 else ():
            yield [scores, producer], _attention(scores, producer, group)
        yield [producer], _small_chain(producer, group)


def _attention(scores: Dispatch, softmax: Dispatch, product: Dispatch) -> Dispatch | None:
    first = (
        behind_barrier(scores, softmax) if len(scores.passes) == len(softmax.regions) == 1 else None
    )
    whole = behind_barrier(first, product.with_root(is_root=True)) if first else None
    return whole if whole and matches_attention(whole) else None


def _small_chain(producer: Dispatch, consumer: Dispatch) -> Dispatch | None:
    """Both are so small that a launch takes longer than one workgroup does for a slice."""
    if len(producer.passes) != len(producer.regions) or len(producer.regions) == _MAX_REGIONS:
        return None
    is_large = typical(math.prod(consumer.extents.values())) > _MAX_PRODUCTS * _MAX_SLICES
    if is_large or not consumer.running[0].dtype.is_float or is_attention(producer):
        return None
    if not (whole := behind_barrier(producer.with_root(is_root=True), consumer)):
        return None
    slices = typical(math.prod(loop.extent for loop in whole.shared_loops))
    most = _MAX_PRODUCTS // 4 if whole.product else _MAX_PRODUCTS
    for it in whole.regions:
        results, steps = typical(it.parallel_size), typical(it.reduction_size)
        if it.reductions is None or results > _MAX_LOCAL * slices:
            return None
        if it.product and not (
            results * steps <= most * slices and _is_vector_product(it, whole.shared_loops)
        ):
            return None
    return whole if slices <= _MAX_SLICES else None


def _is_vector_product(region: Dispatch, shared: Sequence[Loop]) -> bool:
    """Whether a slice is a matrix times a vector of data. Any other has better tiles alone."""
    own = {loop.name for loop in region.loops if loop.iterates and loop not in shared}
    results = own.intersection(loop.name for loop in region.parallel_loops)
    has_windows = any(len(i.variables & own) > 1 for it in region.operands for i in it.indices)
    vectors = [it.element for it in region.operands if results.isdisjoint(it.loops)]
    sources = [e.attr for e in expr.walk(vectors) if e.op == "element_of"]
    return not has_windows and not all(isinstance(it, Constant) for it in sources)
