"""Quantize before data is moved or pooled, where it was dequantized just for that.

    quantize(concat(dequantize(a), dequantize(b)))  ->  concat(requantize(a), requantize(b))

A requantization that changes no byte is dropped. So a pool, a resize or a concatenation between
quantized layers works on bytes.
"""

from __future__ import annotations

from collections.abc import Sequence
from functools import cache

import numpy as np

from iree_spv.dtypes import DType
from iree_spv.ir import build
from iree_spv.ir.expr import Expr
from iree_spv.ir.graph import Access, Graph, Result, StructuredOp, Tensor
from iree_spv.rewrites.common import labelled, mapped
from iree_spv.rewrites.constants import known_value, literal
from iree_spv.rewrites.quantized import moves
from iree_spv.rewrites.quantized.functions import as_function, call

_MAX_DEPTH = 16  # Ops between a quantizer and the dequantizers that it meets.
_EVERY_BYTE = build.constant(np.arange(-128, 128, dtype=np.int8))
_INCREASING = ("roundeven", "round", "floor", "extf", "truncf")
_INCREASING_BY_A_LITERAL = ("addf", "subf", "maximumf", "minimumf", "maxnumf", "minnumf")


def hoist_quantizers(graph: Graph) -> Graph:
    def rule(op: StructuredOp) -> Sequence[Tensor] | None:
        found = as_function(op) if op.results[0].dtype is DType.i8 else None
        if found is None or not found[0].dtype.is_float:
            return None

        @cache
        def quantized(tensor: Tensor, function: Expr, depth: int = 0) -> Tensor | None:
            """`function` of each element, if all come from bytes or are literals."""
            if known := literal(tensor):
                return build.splat(call(function, known), tensor.shape)
            if tensor.dtype is DType.i8:
                is_same = _changes_no_byte(function)
                return tensor if is_same else labelled(mapped(function, tensor), op)
            if not isinstance(tensor, Result) or depth > _MAX_DEPTH:
                return None
            source = tensor.op
            if inner := as_function(source):
                return quantized(inner[0], call(function, inner[1]), depth + 1)
            if values := moves.moved_arguments(source):
                new: dict[Expr, Access | Expr] = {}
                for value in values:
                    if value.op == "const":
                        new[value] = call(function, value)
                        continue
                    access = source.operands[value.number]
                    if (part := quantized(access.tensor, function, depth + 1)) is None:
                        return None
                    new[value] = Access(part, access.indices)
                return moves.moving(source, new)
            if moves.pools_by(source) == "maximumf" and (combiner := _maximum_after(function)):
                parts = (source.inputs[0].tensor, source.outputs[0].tensor)
                image, start = (quantized(part, function, depth + 1) for part in parts)
                return moves.pooling(source, combiner, image, start) if image and start else None
            return None

        hoisted = quantized(*found)
        return [hoisted] if hoisted else None

    return graph.rewrite(rule)


def _changes_no_byte(function: Expr) -> bool:
    results = known_value(mapped(function, _EVERY_BYTE))
    return results is not None and np.array_equal(results, _EVERY_BYTE.data)


def _maximum_after(function: Expr) -> str | None:
    """The maximum of bytes that commutes with a quantizer, if that is seen to keep the order."""
    combiner = {"fptosi": "maxsi", "fptoui": "maxui"}.get(function.op)
    value, is_saturated = function.args[0] if combiner else function, False
    while value.args:
        by = value.args[-1].value if len(value.args) == 2 and value.args[1].op == "const" else None
        if by is None:
            keeps_order = value.op in _INCREASING
        else:
            is_scaling = value.op in ("mulf", "divf") and by > 0
            keeps_order = is_scaling or value.op in _INCREASING_BY_A_LITERAL
        if not keeps_order:
            return None
        is_saturated |= value.op in ("maximumf", "maxnumf")  # A pool starts from -inf.
        value = value.args[0]
    return combiner if is_saturated else None
