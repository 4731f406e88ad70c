"""Compute a statistic once where the source asks for it twice.

A normalisation written as `(x - x.mean()) / x.std()` takes the mean again inside the deviation.
"""

from __future__ import annotations

from collections.abc import Sequence

from iree_spv.ir.graph import STRATEGY, Constant, Empty, Graph, StructuredOp, Tensor
from iree_spv.ir.product import product_of


def share_statistics(graph: Graph) -> Graph:
    """Merge equal reductions other than products, and equal ops on what was merged."""
    first: dict[object, StructuredOp] = {}
    shared: set[Tensor] = set()

    def rule(op: StructuredOp) -> Sequence[Tensor] | None:
        if STRATEGY in op.attributes or product_of(op):
            return None
        operands = tuple((_contents(access.tensor), access.indices) for access in op.operands)
        key = (op.loops, operands, len(op.inputs), op.body, op.tables, op.precision)
        earlier = first.setdefault(key, op)
        is_statistic = any(loop.is_reduction for loop in op.loops)
        if earlier is op or (not is_statistic and shared.isdisjoint(op.tensors)):
            return None
        shared.update(earlier.results)
        return earlier.results

    return graph.rewrite(rule)


def _contents(tensor: Tensor) -> object:
    """Equal for tensors that are known to have the same elements."""
    if isinstance(tensor, Empty):
        return tensor.shape, tensor.dtype
    if isinstance(tensor, Constant) and tensor.is_splat:
        return tensor.shape, tensor.dtype, tensor.data.flat[:1].tobytes()
    return tensor
