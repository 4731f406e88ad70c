"""Store unsigned tensors signed, where a product reads them so.

Flipping a byte's top bit turns an unsigned `u` into the signed `u - 128`, and back. Each flip
that a product asks for moves up, through views, pads, concatenations and pools, into the op that
computes the bytes. Readers that want them unsigned flip them back as they load them.
"""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence
from dataclasses import replace

from iree_spv.dtypes import DType
from iree_spv.ir import expr
from iree_spv.ir.expr import Expr
from iree_spv.ir.graph import Access, Graph, Result, StructuredOp, Tensor
from iree_spv.rewrites.common import arguments, is_elementwise, labelled, mapped
from iree_spv.rewrites.quantized import moves

_NAME = "quantized.flip"
_OTHER_SIGN = {"maxui": "maxsi", "minui": "minsi", "maxsi": "maxui", "minsi": "minui"}


def flipped(tensor: Tensor, origin: StructuredOp) -> Tensor:
    """The bytes with their top bit flipped, by an op of the same layer as `origin`."""
    made = labelled(mapped(_flip(expr.arg(0, DType.i8)), tensor), origin)
    assert isinstance(made, Result)
    return replace(made.op, name=_NAME).result


def store_signed(graph: Graph) -> Graph:
    wanted: set[Tensor] = set()  # The tensors to store flipped.
    for op in reversed(graph.ops):
        if op.name == _NAME or (not wanted.isdisjoint(op.results) and _passes_on(op)):
            wanted.update(op.operands[k].tensor for k in op.used_arguments)
    originals = iter(graph.ops)
    stored: dict[Tensor, Tensor] = {}  # For what stands in for such a tensor, its flipped form.

    def rule(op: StructuredOp) -> Sequence[Tensor]:
        def flip(tensor: Tensor) -> Tensor:
            return stored.get(tensor) or flipped(tensor, op)

        is_wanted = not wanted.isdisjoint(next(originals).results)
        if op.name == _NAME:
            return [flip(op.inputs[0].tensor)]
        if (is_wanted or not stored.keys().isdisjoint(op.tensors)) and _passes_on(op):
            signed = _on_flipped(op, flip)
        else:
            op = _flipping_inputs(op, stored)
            if not (is_wanted and len(op.outputs) == 1 and is_elementwise(op)):
                return op.results
            signed = replace(op, body=(_flip(op.body[0]),)).result
        stored[restored := flipped(signed, op)] = signed
        return [restored]

    return graph.rewrite(rule) if wanted else graph


def _flip(value: Expr) -> Expr:
    return expr.apply("xori", value, expr.const(-128, DType.i8))


def _passes_on(op: StructuredOp) -> bool:
    """Whether the op's results are bytes that it has read."""
    is_bytes = op.results[0].dtype is DType.i8
    return is_bytes and bool(moves.moved_arguments(op) or moves.pools_by(op) in _OTHER_SIGN)


def _on_flipped(op: StructuredOp, flip: Callable[[Tensor], Tensor]) -> Tensor:
    """The flipped result of an op that passes bytes on, from its flipped operands."""
    if (values := moves.moved_arguments(op)) is None:
        image, start = (flip(a.tensor) for a in (op.inputs[0], op.outputs[0]))
        return moves.pooling(op, _OTHER_SIGN[op.body[0].op], image, start)

    def moved(value: Expr) -> Access | Expr:
        if value.op == "const":
            return _flip(value)
        access = op.operands[value.number]
        return Access(flip(access.tensor), access.indices)

    return moves.moving(op, {value: moved(value) for value in values})


def _flipping_inputs(op: StructuredOp, stored: Mapping[Tensor, Tensor]) -> StructuredOp:
    """The op with the flips of its inputs in its own body, so that they need no buffers."""
    inputs, values = list(op.inputs), {}
    for k, (access, argument) in enumerate(zip(op.inputs, arguments(op), strict=False)):
        if source := stored.get(access.tensor):
            inputs[k], values[argument] = Access(source, access.indices), _flip(argument)
    if not values:
        return op
    return replace(op, inputs=tuple(inputs), body=expr.substitute(op.body, values=values))
