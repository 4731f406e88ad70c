"""Requantize by a multiplication, as integer runtimes do.

A quantizer divides by its scale, and a division that is rounded to an integer must be exact, which
takes a dozen instructions. After an integer product the last bit has no agreed value anyway. So the
reciprocal is used there, and joins the product's own scale where nothing lies between them.
A scale such as 6 or 9 is no calibrator's, and makes exact ties common: that one is divided by.
"""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import replace

from iree_spv.dtypes import DType
from iree_spv.ir import expr
from iree_spv.ir.expr import Expr
from iree_spv.ir.graph import Access, Graph, Result, StructuredOp, Tensor
from iree_spv.rewrites.amplification import has_few_digits
from iree_spv.rewrites.common import contraction, labelled, mapped
from iree_spv.rewrites.quantized.functions import as_function, call

_X = expr.arg(0, DType.f32)
_RESCALE = expr.apply(
    "mulf", expr.convert(expr.arg(0, DType.i32), DType.f32), expr.arg(1, DType.f32)
)
_MAX_SCALE = 2.0**100  # Within this and its inverse, a scale's reciprocal is a normal number.


def multiply_by_reciprocals(graph: Graph) -> Graph:
    after_product: set[Tensor] = set()

    def rule(op: StructuredOp) -> Sequence[Tensor]:
        product = contraction(op)
        if not (product and product.dtype is DType.i32) and after_product.isdisjoint(op.tensors):
            return op.results
        results = _requantized(op) or op.results
        after_product.update(results)
        return results

    return graph.rewrite(rule)


def _requantized(op: StructuredOp) -> list[Tensor] | None:
    if op.results[0].dtype is not DType.i8 or (found := as_function(op)) is None:
        return None
    source, function = found
    inner = as_function(source.op) if isinstance(source, Result) else None
    if inner and _divides_by_literal(inner[1]):  # ONNX's quantizer is two ops.
        source, function = inner[0], call(function, inner[1])
    rounded = [e.args[0] for e in expr.walk([function]) if e.op == "roundeven"]
    if len(rounded) != 1 or not _divides_by_literal(quotient := rounded[0]):
        return None
    dividend, scale = quotient.args
    if has_few_digits(scale.array) and not has_few_digits(1 / scale.array):
        return None
    value = expr.apply("mulf", dividend, expr.const(1 / scale.value, DType.f32))
    is_only_use = dividend is _X and _X not in expr.walk([function], {quotient})
    rescale = source.op if is_only_use and isinstance(source, Result) else None
    if rescale and rescale.body == (_RESCALE,) and len(rescale.inputs) == 2:
        total, unit = rescale.inputs
        joined = Access(mapped(expr.apply("divf", _X, scale), unit.tensor), unit.indices)
        source, value = replace(rescale, inputs=(total, joined)).result, _X
    (function,) = expr.substitute([function], values={quotient: value})
    return [labelled(mapped(function, source), op)]


def _divides_by_literal(value: Expr) -> bool:
    if value.op != "divf" or value.dtype is not DType.f32 or value.args[1].op != "const":
        return False
    return bool(1 / _MAX_SCALE < value.args[1].value < _MAX_SCALE)
