"""Give f32 sums of products f16 operands; the accumulator and the signature stay f32.

Each operand is rounded by an op of its own, beneath any padding, so that the rounding can fuse
with the producer and the padding with the sum.
"""

from __future__ import annotations

import warnings
from collections.abc import Sequence
from dataclasses import replace

import numpy as np

from iree_spv.dtypes import DType
from iree_spv.errors import CompileWarning
from iree_spv.ir import build, expr
from iree_spv.ir.graph import Access, Empty, Graph, Result, StructuredOp, Tensor
from iree_spv.reference.domain import compact
from iree_spv.rewrites.common import arguments, contraction, is_elementwise
from iree_spv.rewrites.constants import known_value

_MAX_VIEWS = 4  # Reshapes and transposes that may lie between a pad and the sum.


def lower_precision(graph: Graph) -> Graph:
    narrowed: dict[Tensor, Tensor] = {}

    def narrow(tensor: Tensor) -> Tensor:
        if tensor not in narrowed:
            narrowed[tensor] = _narrow(tensor)
        return narrowed[tensor]

    def rule(op: StructuredOp) -> Sequence[Tensor] | None:
        product = contraction(op)
        factors = product.plain_operands if product and product.stored is DType.f32 else ()
        numbers = {f.attr for f in factors if op.result.dtype is DType.f32}
        # Winograd's larger tiles would multiply f16's rounding error many times over.
        if len(numbers) != 2 or (op.name == "winograd.multiply" and op.loops[0].extent > 4):
            return None
        if any(_overflows(op.inputs[k].tensor) for k in numbers):
            message = f"{op} stays in f32: a constant operand exceeds the range of f16"
            warnings.warn(message, CompileWarning, stacklevel=2)
            return None
        inputs = tuple(
            Access(narrow(access.tensor), access.indices) if k in numbers else access
            for k, access in enumerate(op.inputs)
        )
        widened = {f: expr.convert(expr.arg(f.attr, DType.f16), DType.f32) for f in factors}
        return replace(op, inputs=inputs, body=expr.substitute(op.body, values=widened)).results

    return graph.rewrite(rule)


def _overflows(tensor: Tensor) -> bool:
    if (value := known_value(tensor)) is None:
        return False
    sizes = np.abs(compact(value))
    return bool(((sizes > np.finfo(np.float16).max) & np.isfinite(sizes)).any())


def _narrow(tensor: Tensor) -> Tensor:
    if not (isinstance(tensor, Result) and _is_padded(tensor)):
        return build.elementwise(lambda value: expr.convert(value, DType.f16), tensor)
    op = tensor.op
    inputs = tuple(Access(_narrow(access.tensor), access.indices) for access in op.inputs)
    output = Access(Empty(tensor.shape, DType.f16), op.outputs[0].indices)
    halves = {old: expr.arg(old.attr, DType.f16) for old in arguments(op)}
    body = expr.substitute(op.body, values=halves)
    return replace(op, inputs=inputs, outputs=(output,), body=body).result


def _is_padded(tensor: Tensor) -> bool:
    """Whether the tensor is a pad with an operand for its value, or a view of one."""
    for _ in range(_MAX_VIEWS + 1):
        if not (isinstance(tensor, Result) and len(tensor.op.outputs) == 1):
            break
        op = tensor.op
        sources = arguments(op)[: len(op.inputs)]
        if op.body[0].op == "select" and op.body[0].args[1:] == sources:
            reads_data = any(e.op in ("arg", "extract") for e in expr.walk(op.body[0].args[:1]))
            return is_elementwise(op) and not reads_data
        if op.body != sources or not is_elementwise(op):
            break
        tensor = op.inputs[0].tensor
    return False
