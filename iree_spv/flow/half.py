"""Choose the f32 tensors that are stored in f16, should they get a buffer.

These are the activations of ops that are marked as half precision: what comes from a product with
f16 operands, and what such a product is going to round anyway. What may be far larger than an
activation stays in f32: squares and exponentials, and sums that are not layers' results, such as a
variance or a part of a convolution. So does whatever an f32 op makes or reads, and what a result
is picked from, so that a maximum among the results equals its source.
"""

from __future__ import annotations

from collections.abc import Mapping

from iree_spv.dtypes import DType
from iree_spv.flow.concat import ConcatPart
from iree_spv.flow.group import has_reduction
from iree_spv.ir import expr
from iree_spv.ir.graph import PARTIAL, Graph, StructuredOp, Tensor
from iree_spv.ir.narrowing import only_selects, outgrows_inputs
from iree_spv.ir.product import product_of


def half_tensors(graph: Graph, parts: Mapping[Tensor, ConcatPart]) -> frozenset[Tensor]:
    half = [op for op in graph.ops if op.precision != "f32"]
    if not half:
        return frozenset()
    found: set[Tensor] = set()
    for op in half:
        passes_on = only_selects(op) or not (has_reduction(op) or outgrows_inputs(op))
        if is_half_product(op) or (passes_on and not found.isdisjoint(_sources(op))):
            found.update(op.results)
    rounded: set[Tensor] = set()
    shown = {port.tensor for port in graph.results}
    exact: set[Tensor] = set()
    for op in reversed(graph.ops):
        if only_selects(op) and not shown.isdisjoint(op.results):
            shown.update(_sources(op))
        if is_rounding(op) or (only_selects(op) and not rounded.isdisjoint(op.results)):
            rounded.update(_sources(op))
        if op.precision == "f32":
            exact.update(op.tensors, op.results)
        elif PARTIAL in op.attributes:
            exact.update(op.results)
    found = {t for op in half for t in op.results if t in found or t in rounded}
    found = {t for t in found - exact - shown if t.dtype is DType.f32}
    # The parts of a concat share one buffer, and so one type.
    mixed = {part.whole for t, part in parts.items() if t not in found or part.whole not in found}
    return frozenset(t for t in found - mixed if t not in parts or parts[t].whole not in mixed)


def is_rounding(op: StructuredOp) -> bool:
    """Whether the op does nothing but round its input from f32 to f16."""
    return bool(op.inputs) and op.body == (expr.convert(expr.arg(0, DType.f32), DType.f16),)


def is_half_product(op: StructuredOp) -> bool:
    product = product_of(op) if op.precision != "f32" and has_reduction(op) else None
    operands = [side.operand for side in product.sides] if product else [None]
    return all(operand and operand.dtype is DType.f16 for operand in operands)


def _sources(op: StructuredOp) -> list[Tensor]:
    return [op.operands[k].tensor for k in op.used_arguments]
