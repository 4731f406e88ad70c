"""Find the ops whose operands have an arbitrary last digit anyway.

A quotient that is stored is rounded correctly, in about forty instructions: most of the work in a
hard-swish, `x * clip(x + 3, 0, 6) / 6`. That gains nothing after a sum over trained weights, whose
digits depend on the order of its terms.
"""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import replace

from iree_spv.ir.graph import INEXACT, Graph, StructuredOp, Tensor
from iree_spv.rewrites.amplification import is_designed_filter
from iree_spv.rewrites.common import contraction
from iree_spv.rewrites.constants import known_compact


def mark_inexact(graph: Graph) -> Graph:
    """Set `INEXACT` on the ops that divide, and read only such sums or what is made of them."""
    varying = {port.tensor for port in graph.inputs}
    inexact: set[Tensor] = set()
    marked: set[StructuredOp] = set()
    for op in graph.ops:
        if read := varying.intersection(op.tensors):
            varying.update(op.results)
            if read <= inexact and op.divides:
                marked.add(op)
            if read <= inexact or _has_trained_weights(op, read):
                inexact.update(it for it in op.results if it.dtype.is_float)
    originals = iter(graph.ops)

    def rule(op: StructuredOp) -> Sequence[Tensor] | None:
        is_marked = next(originals) in marked
        return (
            replace(op, attributes={**op.attributes, INEXACT: None}).results if is_marked else None
        )

    return graph.rewrite(rule)


def _has_trained_weights(op: StructuredOp, varying: set[Tensor]) -> bool:
    product = contraction(op)
    if not (product and product.dtype.is_float):
        return False
    weights = (known_compact(it.tensor) for it in op.inputs if it.tensor not in varying)
    return any(it is not None and not is_designed_filter(it) for it in weights)
