"""Finds the op of linalg or tensor that a structured op equals, judging by its contents.

An op's name only says what to try: a rewrite may have changed the op and left the name.
"""

from __future__ import annotations

import itertools
import re
from collections.abc import Sequence
from dataclasses import replace

from iree_spv.dtypes import DType
from iree_spv.ir import build, named
from iree_spv.ir.graph import Access, Empty, Result, StructuredOp, Tensor

_RETIRED = re.compile(r"matmul_(transpose_[ab]|unsigned)$")  # Today these are attributes.


def named_form(op: StructuredOp) -> named.NamedOp | None:
    """The op's row under the name that MLIR has for it today, if its verifier takes the op."""
    row = named.match(replace(op, name=_RETIRED.sub("matmul", op.name)))
    if row is None:
        return None
    dtypes = {tensor.dtype for tensor in op.tensors}
    if dtypes & {DType.i1, DType.index} or dtypes >= {DType.f16, DType.bf16}:
        return None
    if row.unsigned and row.pooling and any(dtype.is_float for dtype in dtypes):
        return None
    if row.name == "linalg.contract":
        shared = all(sum(loop in axes for axes in row.operands) > 1 for loop in row.loops)
        return row if shared and len(row.operands[-1]) < len(row.loops) else None
    usual = named.ROWS[row.name].operands
    transposed = all(
        axes[:-2] == own[:-2] and set(axes) == set(own)
        for axes, own in zip(usual, row.operands, strict=True)
    )
    return row if transposed and row.operands[-1] == usual[-1] else None


def is_movement(op: StructuredOp) -> bool:
    """Whether the op is exactly what its builder in `ir.build` makes, and MLIR can say that."""
    if len(op.outputs) != 1 or not op.inputs or not isinstance(op.outputs[0].tensor, Empty):
        return False
    try:
        built = _rebuild(op)
    except (KeyError, ValueError, IndexError, TypeError):  # Attributes that no longer fit the op.
        return False
    if not isinstance(built, Result):
        return False
    own, other = (
        (x.loops, x.inputs, x.outputs[0].indices, x.body, x.tables) for x in (op, built.op)
    )
    return own == other and str(built) == str(op.result)


def broadcast_axes(op: StructuredOp) -> list[int]:
    return [k for k, loop in enumerate(op.loops) if loop.index not in op.inputs[0].indices]


def reassociation(fine: Sequence[int], coarse: Sequence[int]) -> list[list[int]] | None:
    """Groups of neighbouring axes of `fine` that make up those of `coarse`, if there are any."""
    if len(fine) <= len(coarse) or 0 in fine:
        return None
    totals = list(itertools.accumulate(fine, int.__mul__))
    ends = [0]
    for total in itertools.accumulate(coarse, int.__mul__):
        if total not in totals[ends[-1] :]:
            return None
        ends.append(totals.index(total, ends[-1]) + 1)
    ends[-1] = len(fine)  # Axes of extent 1 may be left over.
    return [list(range(*pair)) for pair in itertools.pairwise(ends)]


def _rebuild(op: StructuredOp) -> Tensor | None:
    sources, given = [access.tensor for access in op.inputs], op.attributes
    source, shape = sources[0], op.result.shape
    match op.name:
        case "linalg.fill" if not source.shape:
            return build.fill(source, shape)
        case "linalg.transpose" if shape:
            return build.transpose(source, given["permutation"])
        case "linalg.broadcast":
            kept = [x for k, x in enumerate(op.loops) if k not in broadcast_axes(op)]
            access = Access(source, tuple(loop.index for loop in kept))
            fits = source.shape == tuple(loop.extent for loop in kept)
            return build.compute(op.name, shape, [access], lambda x: x) if fits else None
        case "tensor.reshape" if source.size == op.result.size and source.shape != shape:
            return build.reshape(source, shape)
        case "tensor.pad" if min(given["low"] + given["high"]) >= 0:
            return build.pad(source, given["low"], given["high"], sources[1])
        case "tensor.concat":
            return build.concat(sources, given["axis"])
        case "tensor.extract_slice" if _inside(op, shape, source):
            return build.extract_slice(source, given["offsets"], shape, given["steps"])
        case "tensor.insert_slice" if _inside(op, source.shape, sources[1]):
            return build.insert_slice(source, sources[1], given["offsets"], given["steps"])
    return None


def _inside(op: StructuredOp, sizes: Sequence[int], whole: Tensor) -> bool:
    axes = zip(op.attributes["offsets"], op.attributes["steps"], sizes, whole.shape, strict=True)
    return all(
        step > 0 and size > 0 and 0 <= first < extent - (size - 1) * step
        for first, step, size, extent in axes
    )
