"""Trace a value back to the bytes that it stands for: `value = (data - zero) * scale`.

The data is always signed. An unsigned byte `u` is `(u ^ 0x80) + 128`, so it is flipped and its zero
point lowered by 128. Views and pads between the bytes and the value are redone on the bytes, and
padding with 0 becomes padding with the zero point.
"""

from __future__ import annotations

from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace

import numpy as np

from iree_spv.dtypes import DType
from iree_spv.index import Index
from iree_spv.ir import build, expr
from iree_spv.ir.expr import Expr
from iree_spv.ir.formula import Formula
from iree_spv.ir.graph import Access, Constant, Empty, Loop, Result, StructuredOp, Tensor
from iree_spv.rewrites.common import mapped, substitute_access
from iree_spv.rewrites.constants import fold_constants_op, known_value, literal
from iree_spv.rewrites.quantized import moves
from iree_spv.rewrites.quantized.signs import flipped

_MAX_DEPTH = 16  # Ops between the bytes and the product.
_SIGNED, _UNSIGNED = ("extsi", "sitofp"), ("extui", "uitofp")


@dataclass(frozen=True)
class Encoding:
    """Three accesses from the same loops."""

    data: Access  # i8.
    zero: Access  # i32.
    scale: Access | None = None  # f32.
    is_narrow: bool = True  # Whether the zero point is known to be a signed byte.
    is_centred: bool = False  # Whether a zero point has been subtracted.
    is_unsigned: bool = False  # Whether the data was unsigned.

    def at(self, point: dict[str, Index]) -> Encoding:
        data, zero = substitute_access(self.data, point), substitute_access(self.zero, point)
        scale = self.scale and substitute_access(self.scale, point)
        return replace(self, data=data, zero=zero, scale=scale)


def encoding_of(op: StructuredOp, value: Expr, depth: int = 0) -> Encoding | None:
    """A part of an op's body, in terms of the op's loops."""
    inner = value.args[0] if value.args else value
    if inner.op == "arg" and inner.dtype is DType.i8 and value.op in _SIGNED + _UNSIGNED:
        access = op.operands[inner.number]
        if value.op in _SIGNED:
            return Encoding(access, scalar(0))
        data = Access(flipped(access.tensor, op), access.indices)
        return Encoding(data, scalar(-128), is_unsigned=True)
    if value.op == "arg":
        access = op.operands[value.number]
        found = _of_tensor(access.tensor, depth + 1)
        names = [loop.name for loop in build.parallel_loops(access.tensor.shape)]
        return found and found.at(dict(zip(names, access.indices, strict=True)))
    if value.op in (*_SIGNED, "extf", "truncf"):
        return encoding_of(op, inner, depth)
    if value.op in ("subi", "subf") and value.dtype.bits >= 32:
        found = encoding_of(op, inner, depth)
        return found and _less_zero_point(op, found, value.args[1])
    if value.op == "mulf":
        for steps, factor in (value.args, value.args[::-1]):
            found = encoding_of(op, steps, depth)
            if found and not found.scale and (scale := _parameter(op, factor, DType.f32)):
                return replace(found, scale=scale)
    return None


def scalar(number: int) -> Access:
    return Access(build.splat(expr.const(number, DType.i32)), ())


def pointwise(op: StructuredOp, formula: Callable[..., Formula], *inputs: Access) -> Access:
    """A formula of accesses from the op's loops, as a tensor over just the loops that they use."""
    body = formula(*(Formula(expr.arg(k, a.tensor.dtype)) for k, a in enumerate(inputs))).expr
    loops = [replace(loop, is_reduction=False) for loop in loops_used(op, inputs)]
    return made_over(op, loops, inputs, body, Empty(tuple(x.extent for x in loops), body.dtype))


def loops_used(op: StructuredOp, accesses: Sequence[Access]) -> list[Loop]:
    names = frozenset().union(*(index.variables for a in accesses for index in a.indices))
    return [loop for loop in op.loops if loop.name in names]


def made_over(
    origin: StructuredOp, loops: Sequence[Loop], inputs: Sequence[Access], body: Expr, start: Tensor
) -> Access:
    """The result of a new op of the same layer, which has an axis for each parallel loop."""
    indices = tuple(loop.index for loop in loops if not loop.is_reduction)
    op = StructuredOp(
        "linalg.generic", tuple(loops), tuple(inputs), (Access(start, indices),), (body,)
    )
    op = replace(op, label=origin.label, location=origin.location)
    folded = fold_constants_op(op)
    return Access(op.result if isinstance(folded, str) else folded[0], indices)


def _less_zero_point(op: StructuredOp, found: Encoding, point: Expr) -> Encoding | None:
    if found.scale or found.is_centred:
        return None
    if point.dtype.is_float and not (point.op in ("sitofp", "uitofp") or _is_whole(point)):
        return None
    whole = point
    if point.op in ("sitofp", "uitofp"):
        whole = expr.convert(point.args[0], DType.i64, unsigned=point.op == "uitofp")
    if (given := _parameter(op, whole, DType.i32)) is None:
        return None
    offset = -128 * found.is_unsigned
    zero = Access(_map(Formula(expr.arg(0, DType.i32)) + offset, given.tensor), given.indices)
    if isinstance(zero.tensor, Constant):
        is_narrow = np.array_equal(zero.tensor.data, zero.tensor.data.astype(np.int8))
    else:
        widenings = _UNSIGNED if found.is_unsigned else _SIGNED
        is_narrow = point.op in widenings and point.args[0].dtype is DType.i8
    return replace(found, zero=zero, is_narrow=is_narrow, is_centred=True)


def _is_whole(value: Expr) -> bool:
    return value.op == "const" and abs(value.value) < 2**24 and value.value % 1 == 0


def _parameter(op: StructuredOp, value: Expr, dtype: DType) -> Access | None:
    """A function of at most one operand, as a tensor of that operand's shape."""
    used = [e for e in expr.walk([value]) if e.op == "arg"]
    if len(used) > 1 or op.tables or expr.index_variables([value]):
        return None
    if value.op == "const":
        return Access(build.splat(expr.convert(value, dtype)), ())
    if not used or used[0].number >= len(op.inputs):
        return None
    access = op.inputs[used[0].number]
    (function,) = expr.substitute([value], values={used[0]: expr.arg(0, used[0].dtype)})
    tensor = _map(Formula(expr.convert(function, dtype)), access.tensor)
    known = literal(tensor)
    return Access(build.splat(known), ()) if known else Access(tensor, access.indices)


def _map(function: Formula, tensor: Tensor) -> Tensor:
    result = mapped(function.expr, tensor)
    known = known_value(result)
    return result if known is None else build.constant(known)


def _of_tensor(tensor: Tensor, depth: int) -> Encoding | None:
    """In terms of `build.point(tensor.shape)`."""
    if not isinstance(tensor, Result) or depth > _MAX_DEPTH:
        return None
    op = tensor.op
    if (values := moves.moved_values(op)) is None:
        return None
    found: dict[Expr, Encoding] = {}
    for value in values:
        if not _is_zero(op, value):
            if (own := encoding_of(op, value, depth)) is None:
                return None
            found[value] = own
    first = next(iter(found.values()), None)
    if first is None or any(_key(own) != _key(first) for own in found.values()):
        return None
    new: dict[Expr, Access | Expr] = {value: own.data for value, own in found.items()}
    if len(values) > 1:
        parameters = filter(None, (first.zero, first.scale))
        if not first.is_narrow or any(build.in_range(a) is not expr.TRUE for a in parameters):
            return None
        narrow = _map(Formula(expr.convert(expr.arg(0, DType.i32), DType.i8)), first.zero.tensor)
        new = dict.fromkeys(values, Access(narrow, first.zero.indices)) | new
    here = build.point(tensor.shape)
    pairs = zip(op.outputs[0].indices, here, strict=True)
    point = {x.name: Index() for x in op.loops} | {own.name: at for own, at in pairs if own.name}
    return replace(first.at(point), data=Access(moves.moving(op, new), here))


def _is_zero(op: StructuredOp, value: Expr) -> bool:
    known = literal(op.operands[value.number].tensor) if value.op == "arg" else value
    return known is not None and known.op == "const" and known.value == 0


def _key(encoding: Encoding) -> list[object]:
    """Equal for encodings that give a byte the same value."""
    return [a and (literal(a.tensor) or a) for a in (encoding.zero, encoding.scale)]
