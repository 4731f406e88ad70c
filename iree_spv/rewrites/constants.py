"""Evaluate at compile time what depends on constants alone.

Afterwards such an op remains only where it spreads what it reads over a much larger result, as a
broadcast does, or where it is so large or so much work that the device should do it.
"""

from __future__ import annotations

import math
from collections.abc import Mapping, Sequence
from dataclasses import replace

from iree_spv.dtypes import Array
from iree_spv.index import Index
from iree_spv.ir import build, expr
from iree_spv.ir.expr import Expr
from iree_spv.ir.graph import (
    BARRIER,
    Access,
    Constant,
    Empty,
    Graph,
    Input,
    Result,
    StructuredOp,
    Tensor,
    data_shape,
    producers,
)
from iree_spv.reference import evaluate_op
from iree_spv.reference.domain import compact, contents
from iree_spv.rewrites.common import (
    Replacement,
    is_elementwise,
    is_order_free,
    labelled,
    rewrite_where_possible,
)
from iree_spv.sizes import is_fixed, largest, typical

_MAX_GROWTH = 4  # Elements of a result per element read,
_MAX_GROWN = 1 << 22  # or in all, if the op computes them.
_MAX_POINTS = 1 << 24  # Points of an op's loops, beyond one for each element read.
_MAX_STEPS = 1 << 12  # Points of an op that the reference must take one by one.
_MAX_SEARCH = 64  # Tensors that `known_value` looks at; a weight is a few ops from its data.


def fold_constants(graph: Graph) -> Graph:
    return rewrite_where_possible(graph, fold_constants_op)


def fold_constants_op(op: StructuredOp) -> Replacement:
    if op.name == BARRIER:
        return "the program asks that it be left alone"
    if not is_even(op):
        return "its result depends on a run-time size"
    read = _tensors_read(op)
    spreads = _spreads_before(read) if _computes(op) else ()
    if not spreads and not all(isinstance(tensor, Constant | Empty) for tensor in read):
        return "it reads a tensor that is not constant"
    values = _evaluate_all(spreads)
    sizes = [compact(contents(tensor, values)).size for tensor in read]
    is_uniform = max(sizes, default=1) == 1 and not expr.index_variables(op.body)
    size = max(typical(result.size) for result in op.results)
    grows = size > _MAX_GROWTH * sum(sizes) and not (is_uniform and is_elementwise(op))
    if grows and not (_computes(op) and size <= _MAX_GROWN):
        return "its result is much larger than what it reads"
    if not (is_uniform and is_elementwise(op)):
        most = _MAX_POINTS + sum(sizes) if is_elementwise(op) or is_order_free(op) else _MAX_STEPS
        if math.prod(data_shape([loop.extent for loop in op.loops])) > most:
            return "it is too much work for the compiler"
    name = next((t.name for t in read if isinstance(t, Constant) and t.name), op.label)
    made: list[Tensor] = []
    for result, array in zip(op.results, _evaluate(op, values), strict=True):
        own, shape = compact(array), result.shape
        if own.size > 1 and (array.shape != shape or (grows and own.size < array.size)):
            # What repeats is stored once.
            access = build.broadcast_access(Constant(own.shape, result.dtype, own, name), shape)
            spread = build.compute("linalg.generic", shape, [access], lambda element: element)
            made.append(labelled(spread, op))
        else:
            made.append(Constant(result.shape, result.dtype, array, name))
    return made


def known_value(tensor: Tensor) -> Array | None:
    """The contents of a constant, or of a few elementwise ops on constants, as a view."""
    return _known(tensor) if is_fixed(*tensor.shape) else None


def known_compact(tensor: Tensor) -> Array | None:
    """Those with extent 1 wherever they repeat. So a run-time size in the shape is no obstacle."""
    return None if (value := _known(tensor)) is None else compact(value)


def _known(tensor: Tensor) -> Array | None:
    ops = _ops_on_constants([tensor])
    return None if ops is None else contents(tensor, _evaluate_all(ops))


def is_even(op: StructuredOp) -> bool:
    """Whether it would give the same all along each run-time size, if its operands were so."""
    if not op.has_sizes:
        return True
    used = [op.operands[k] for k in op.used_arguments]
    axes = [pair for it in used for pair in zip(it.indices, it.tensor.shape, strict=True)]
    is_plain = is_elementwise(op) and not op.tables and not expr.has_sizes(op.body)
    return is_plain and all(index.is_fixed or not is_fixed(n) for index, n in axes)


def _ops_on_constants(tensors: Sequence[Tensor]) -> Sequence[StructuredOp] | None:
    """The few elementwise ops that make these tensors from constants, if such do."""
    found = list(tensors)
    for current in found:
        if isinstance(current, Input) or len(found) > _MAX_SEARCH + len(tensors):
            return None
        if isinstance(current, Result):
            if not (is_elementwise(current.op) and is_even(current.op)):
                return None
            found += [t for t in dict.fromkeys(current.op.tensors) if t not in found]
    return producers(tensors)


def _spreads_before(tensors: Sequence[Tensor]) -> Sequence[StructuredOp]:
    """The ops that were left between constants and these tensors, if they are cheap to evaluate."""
    ops = _ops_on_constants(tensors) or ()
    return (
        ops
        if all(it.name != BARRIER and typical(it.results[0].size) <= _MAX_GROWN for it in ops)
        else ()
    )


def _computes(op: StructuredOp) -> bool:
    """Whether it does more than spread one tensor, pad it, or give positions."""
    joins = sum(largest(tensor.size) > 1 for tensor in _tensors_read(op)) > 1
    return joins or any(e.args and e.op not in ("select", "andi") for e in expr.walk(op.body))


def _evaluate_all(ops: Sequence[StructuredOp]) -> dict[Tensor, Array]:
    values: dict[Tensor, Array] = {}
    for op in ops:
        values.update(zip(op.results, _evaluate(op, values), strict=True))
    return values


def literal(tensor: Tensor) -> Expr | None:
    """The `const` that every element of a known tensor is, if they are all the same."""
    if not tensor.size or (value := known_compact(tensor)) is None:
        return None
    bits = value.view(tensor.dtype.unsigned_numpy)
    return expr.from_bits(int(bits.flat[0]), tensor.dtype) if (bits == bits.flat[0]).all() else None


def _tensors_read(op: StructuredOp) -> list[Tensor]:
    used = [op.operands[k].tensor for k in sorted(op.used_arguments)]
    starts = [] if is_elementwise(op) else [access.tensor for access in op.outputs]
    return list(dict.fromkeys([*used, *starts, *op.tables]))


def _evaluate(op: StructuredOp, values: dict[Tensor, Array]) -> tuple[Array, ...]:
    unread = set(op.tensors).difference(_tensors_read(op))
    return evaluate_evenly(op.with_tensors({t: Empty(t.shape, t.dtype) for t in unread}), values)


def evaluate_evenly(
    op: StructuredOp, values: Mapping[Tensor, Array], precise: bool = False
) -> tuple[Array, ...]:
    """For an op that `is_even`. Arrays have an extent of 1 in the place of a run-time size."""
    if not op.has_sizes:
        return evaluate_op(op, values, precise=precise)
    new: dict[Tensor, Tensor] = {
        t: Constant(data_shape(t.shape), t.dtype, contents(t, values)) for t in op.tensors
    }

    def collapsed(access: Access) -> Access:
        axes = zip(access.indices, access.tensor.shape, strict=True)
        indices = (i if is_fixed(n) and i.is_fixed else Index() for i, n in axes)
        return Access(new[access.tensor], tuple(indices))

    loops = tuple(loop for loop in op.loops if is_fixed(loop.extent))
    inputs, outputs = (tuple(map(collapsed, own)) for own in (op.inputs, op.outputs))
    return evaluate_op(
        replace(op, loops=loops, inputs=inputs, outputs=outputs), {}, precise=precise
    )
