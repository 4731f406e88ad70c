"""What several rewrites ask of an op, or do to one."""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence
from dataclasses import replace
from functools import wraps
from typing import TypeAlias, TypeVar
from weakref import WeakKeyDictionary

from iree_spv.index import Index
from iree_spv.ir import build, expr
from iree_spv.ir.expr import Expr
from iree_spv.ir.graph import Access, Graph, Loop, Result, StructuredOp, Tensor
from iree_spv.ir.product import Product, product_of
from iree_spv.ir.reduction import match_reduction

Replacement: TypeAlias = Sequence[Tensor] | str  # An op's new results, or why there are none.

_Fact = TypeVar("_Fact")


def _once_per_op(function: Callable[[StructuredOp], _Fact]) -> Callable[[StructuredOp], _Fact]:
    """For what every pass asks. The answer must not hold the op, or neither is ever freed."""
    known: WeakKeyDictionary[StructuredOp, _Fact] = WeakKeyDictionary()

    @wraps(function)
    def remembered(op: StructuredOp) -> _Fact:
        return known[op] if op in known else known.setdefault(op, function(op))

    return remembered


def rewrite_where_possible(graph: Graph, rule: Callable[[StructuredOp], Replacement]) -> Graph:
    return graph.rewrite(lambda op: None if isinstance(found := rule(op), str) else found)


def labelled(tensor: Tensor, origin: StructuredOp) -> Tensor:
    """A new op's result, with that op counted as a part of the layer that `origin` belongs to."""
    assert isinstance(tensor, Result)
    return replace(tensor.op, label=origin.label, location=origin.location).result


def mapped(function: Expr, tensor: Tensor) -> Tensor:
    """A function of `arg(0)`, applied to each element."""
    return tensor if function.op == "arg" else build.elementwise(lambda _: function, tensor)


def arguments(op: StructuredOp) -> tuple[Expr, ...]:
    return tuple(expr.arg(k, access.tensor.dtype) for k, access in enumerate(op.operands))


def accumulators(op: StructuredOp) -> tuple[Expr, ...]:
    return arguments(op)[len(op.inputs) :]


def tensor_read(op: StructuredOp, node: Expr) -> Tensor | None:
    """The tensor whose element a node of the body is, if it is one."""
    if node.op == "extract":
        return op.tables[node.number]
    return op.operands[node.number].tensor if node.op == "arg" else None


def is_order_free(op: StructuredOp) -> bool:
    """Whether every result is a reduction that may run in any order."""
    every = accumulators(op)
    return all(match_reduction(u, own, every) for u, own in zip(op.body, every, strict=True))


def is_permutation(access: Access, loops: Sequence[Loop]) -> bool:
    """Whether the loops that an access names touch each element of its tensor exactly once."""
    extents = {loop.name: loop.extent for loop in loops}
    names = [index.name for index in access.indices if index.name]
    return len(set(names)) == len(names) and all(
        extents[index.name] == extent if index.name else index == Index() and extent == 1
        for index, extent in zip(access.indices, access.tensor.shape, strict=True)
    )


@_once_per_op
def is_elementwise(op: StructuredOp) -> bool:
    """Whether each element of each result is written exactly once."""
    points = [loop.name for loop in op.loops if loop.extent != 1]
    return all(
        is_permutation(access, op.loops) and {i.name for i in access.indices}.issuperset(points)
        for access in op.outputs
    )


@_once_per_op
def contraction(op: StructuredOp) -> Product | None:
    """The op's sum of products, if it has several steps: a convolution or a matrix product."""
    return None if is_elementwise(op) else product_of(op)


def channel_axes(op: StructuredOp, access: Access) -> list[int]:
    """The axes of an operand along which each position feeds results of its own."""
    parallel = {loop.name for loop in op.loops if not loop.is_reduction}
    pairs = enumerate(zip(access.indices, access.tensor.shape, strict=True))
    return [axis for axis, (index, n) in pairs if index.name in parallel and index.is_within(n)]


def substitute_access(access: Access, values: Mapping[str, Index]) -> Access:
    return Access(access.tensor, tuple(index.substitute(values) for index in access.indices))


def with_loops(
    op: StructuredOp, loops: Sequence[Loop], values: Mapping[str, Index]
) -> StructuredOp:
    """The op over other loops; `values` gives the old ones in terms of the new."""
    return replace(
        op,
        loops=tuple(loops),
        inputs=tuple(substitute_access(access, values) for access in op.inputs),
        outputs=tuple(substitute_access(access, values) for access in op.outputs),
        body=expr.substitute(op.body, values),
    )


def without_loops(op: StructuredOp, names: Sequence[str]) -> StructuredOp:
    """The op less some loops of extent 1."""
    kept = [loop for loop in op.loops if loop.name not in names]
    return with_loops(op, kept, dict.fromkeys(names, Index()))
