"""See through the ops that spread an image out: nearest upsampling and inserted zeros.

However such an image was spelled, with pads, slices and concats around it, it is a sum of pieces,
each of which takes a source's elements by one table of positions per axis.
"""

from __future__ import annotations

from dataclasses import dataclass, replace

import numpy as np

from iree_spv.dtypes import Array
from iree_spv.index import Index
from iree_spv.ir import build, expr
from iree_spv.ir.expr import Expr
from iree_spv.ir.graph import Access, Result, StructuredOp, Tensor
from iree_spv.reference.domain import compact
from iree_spv.rewrites.common import is_elementwise, labelled, mapped, substitute_access
from iree_spv.rewrites.constants import known_value

ZERO = -1  # In a table: the piece is zero here.
_MAX_DEPTH = 10  # Ops between an image and its source.


@dataclass(frozen=True, eq=False)
class Piece:
    """The tensor whose element `[i, j]` is `source[tables[0][i], tables[1][j]]`, or zero."""

    source: Tensor
    tables: tuple[Array, ...]

    @property
    def is_spread(self) -> bool:
        """Whether some axis repeats positions, or has zeros between them."""
        for table in self.tables:
            (taken,) = np.nonzero(table != ZERO)
            if (np.diff(taken) > 1).any() or (np.diff(table[taken]) == 0).any():
                return True
        return False


def pieces_of(tensor: Tensor, depth: int = _MAX_DEPTH) -> list[Piece]:
    """Pieces that add up to the tensor: just itself, unless one of them would be spread."""
    if isinstance(tensor, Result) and depth and _is_gather(tensor.op):
        everywhere = [np.ones(extent, bool) for extent in tensor.shape]
        found = _of_value(tensor.op, tensor.op.body[0], everywhere, depth - 1)
        if found and any(piece.is_spread for piece in found):
            return found
    return [Piece(tensor, tuple(map(np.arange, tensor.shape)))]


def conjuncts(condition: Expr) -> list[Expr] | None:
    """The `within`s of which a condition is the conjunction, if it is one."""
    nodes = [e for e in expr.walk([condition]) if e.op != "andi" and e is not expr.TRUE]
    return nodes if all(e.op == "within" for e in nodes) else None


def holds(within: Expr, values: dict[str, Array]) -> Array:
    index = np.asarray(within.index.evaluate(values))
    return np.asarray((index >= 0) & (index < within.attr[1]))


def _is_gather(op: StructuredOp) -> bool:
    is_plain = len(op.outputs) == 1 and not op.tables and is_elementwise(op)
    return is_plain and len(op.inputs) not in op.used_arguments


def _of_value(op: StructuredOp, value: Expr, masks: list[Array], depth: int) -> list[Piece] | None:
    """The pieces of a part of the op's body, which counts where all the masks are set."""
    if _is_zero(op, value):
        return []
    if value.op == "arg":
        return _of_operand(op, value.number, masks, depth)
    if value.op == "select" and (tests := conjuncts(value.args[0])) is not None:
        inside = _masks(op, tests)
        varying = [k for k, mask in enumerate(inside or ()) if not mask.all()]
        if inside is None or (len(varying) != 1 and not _is_zero(op, value.args[2])):
            return None  # Outside a box along several axes lies no box.
        outside = [~mask if k in varying else mask for k, mask in enumerate(inside)]
        sides = [
            _of_value(op, side, list(map(np.logical_and, masks, own)), depth)
            for side, own in zip(value.args[1:], (inside, outside), strict=True)
        ]
        return None if sides[0] is None or sides[1] is None else sides[0] + sides[1]
    # A function that keeps zeros, such as a cast or ReLU, commutes with spreading.
    inner = value.args[0] if value.op in ("extf", "truncf") else _only_argument(value)
    if inner is None:
        return None
    (function,) = expr.substitute([value], values={inner: expr.arg(0, inner.dtype)})
    found = _of_value(op, inner, masks, depth)
    if not (found and any(piece.is_spread for piece in found) and _keeps_zero(function)):
        return None
    return [replace(it, source=labelled(mapped(function, it.source), op)) for it in found]


def _only_argument(value: Expr) -> Expr | None:
    found = [e for e in expr.walk([value]) if e.op == "arg"]
    return found[0] if len(found) == 1 and not expr.index_variables([value]) else None


def _keeps_zero(function: Expr) -> bool:
    (argument,) = (e for e in expr.walk([function]) if e.op == "arg")
    data = known_value(mapped(function, build.splat(expr.const(0, argument.dtype), (1,))))
    return data is not None and not data.any()


def _is_zero(op: StructuredOp, value: Expr) -> bool:
    if value.op != "arg":
        return value.op == "const" and value.value == 0
    data = known_value(op.operands[value.number].tensor)
    return data is not None and not compact(data).any()


def _positions(op: StructuredOp) -> list[dict[str, Array]]:
    """For each axis of the result, its loop's values."""
    pairs = zip(op.outputs[0].indices, op.result.shape, strict=True)
    return [{index.name: np.arange(n)} if index.name else {} for index, n in pairs]


def _masks(op: StructuredOp, tests: list[Expr]) -> list[Array] | None:
    """Where the tests hold along each axis; None if one involves several."""
    positions = _positions(op)
    masks = [np.ones(extent, bool) for extent in op.result.shape]
    for test in tests:
        axis = next((k for k, own in enumerate(positions) if test.index.variables <= {*own}), None)
        if axis is None:
            return None
        masks[axis] &= holds(test, positions[axis])
    return masks


def _of_operand(
    op: StructuredOp, number: int, masks: list[Array], depth: int
) -> list[Piece] | None:
    access, positions = op.operands[number], _positions(op)
    units = {loop.name: Index() for loop in op.loops if loop.extent == 1}

    def is_by_axis(indices: tuple[Index, ...]) -> bool:
        pairs = zip(indices, positions, strict=False)
        return len(indices) == len(positions) and all(i.variables <= {*own} for i, own in pairs)

    # Upsampling is often spelled as a broadcast along new axes, between two reshapes.
    while not is_by_axis((access := substitute_access(access, units)).indices):
        if (source := _through_copy(access)) is None:
            return None
        access = source
    read = [
        np.broadcast_to(index.evaluate(own), mask.shape)
        for index, own, mask in zip(access.indices, positions, masks, strict=True)
    ]
    return [
        Piece(piece.source, tuple(map(looked_up, piece.tables, read, masks)))
        for piece in pieces_of(access.tensor, depth)
    ]


def _through_copy(access: Access) -> Access | None:
    """The same elements where they came from, if their tensor only moves another's."""
    op = access.tensor.op if isinstance(access.tensor, Result) else None
    if not (op and _is_gather(op) and op.body[0].op == "arg"):
        return None
    pairs = zip(op.outputs[0].indices, access.indices, strict=True)
    point = {loop.name: Index() for loop in op.loops} | {o.name: i for o, i in pairs if o.name}
    return substitute_access(op.operands[op.body[0].number], point)


def looked_up(table: Array, positions: Array, mask: Array) -> Array:
    return np.where(mask, table.take(positions, mode="clip"), ZERO)
