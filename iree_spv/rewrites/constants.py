"""Evaluate at compile time what depends on constants alone.

Afterwards such an op remains only where its result would be much larger than what it reads, such
as a broadcast, or where it is so much work that the device should do it.
"""

from __future__ import annotations

import math

from iree_spv.dtypes import Array
from iree_spv.ir import expr
from iree_spv.ir.expr import Expr
from iree_spv.ir.graph import Constant, Empty, Graph, Input, Result, StructuredOp, Tensor, producers
from iree_spv.reference import evaluate_op
from iree_spv.reference.domain import compact, contents
from iree_spv.rewrites.common import (
    Replacement,
    is_elementwise,
    is_order_free,
    rewrite_where_possible,
)

_MAX_GROWTH = 4  # Elements of a result per element read.
_MAX_POINTS = 1 << 24  # Points of an op's loops, beyond one for each element read.
_MAX_STEPS = 1 << 12  # Points of an op that the reference must take one by one.
_MAX_SEARCH = 64  # Tensors that `known_value` looks at; a weight is a few ops from its data.


def fold_constants(graph: Graph) -> Graph:
    return rewrite_where_possible(graph, fold_constants_op)


def fold_constants_op(op: StructuredOp) -> Replacement:
    if op.name == "util.optimization_barrier":
        return "the program asks that it be left alone"
    read = _tensors_read(op)
    if not all(isinstance(tensor, Constant | Empty) for tensor in read):
        return "it reads a tensor that is not constant"
    sizes = [compact(contents(tensor, {})).size for tensor in read]
    is_uniform = max(sizes, default=1) == 1 and not expr.index_variables(op.body)
    if not (is_uniform and is_elementwise(op)):
        if max(result.size for result in op.results) > _MAX_GROWTH * sum(sizes):
            return "its result is much larger than what it reads"
        most = _MAX_POINTS + sum(sizes) if is_elementwise(op) or is_order_free(op) else _MAX_STEPS
        if math.prod(loop.extent for loop in op.loops) > most:
            return "it is too much work for the compiler"
    name = next((t.name for t in read if isinstance(t, Constant) and t.name), op.label)
    arrays = zip(op.results, _evaluate(op, {}), strict=True)
    return [Constant(result.shape, result.dtype, array, name) for result, array in arrays]


def known_value(tensor: Tensor) -> Array | None:
    """The contents of a constant, or of a few elementwise ops on constants, as a view."""
    found = [tensor]
    for current in found:
        if isinstance(current, Input) or len(found) > _MAX_SEARCH:
            return None
        if isinstance(current, Result):
            if not is_elementwise(current.op):
                return None
            found += [t for t in dict.fromkeys(current.op.tensors) if t not in found]
    values: dict[Tensor, Array] = {}
    for op in producers([tensor]):
        values.update(zip(op.results, _evaluate(op, values), strict=True))
    return contents(tensor, values)


def literal(tensor: Tensor) -> Expr | None:
    """The `const` that every element of a known tensor is, if they are all the same."""
    if not tensor.size or (value := known_value(tensor)) is None:
        return None
    bits = compact(value).view(tensor.dtype.unsigned_numpy)
    return expr.from_bits(int(bits.flat[0]), tensor.dtype) if (bits == bits.flat[0]).all() else None


def _tensors_read(op: StructuredOp) -> list[Tensor]:
    used = [op.operands[k].tensor for k in sorted(op.used_arguments)]
    starts = [] if is_elementwise(op) else [access.tensor for access in op.outputs]
    return list(dict.fromkeys([*used, *starts, *op.tables]))


def _evaluate(op: StructuredOp, values: dict[Tensor, Array]) -> tuple[Array, ...]:
    unread = set(op.tensors).difference(_tensors_read(op))
    return evaluate_op(op.with_tensors({t: Empty(t.shape, t.dtype) for t in unread}), values)
