"""Turn a sum of products of encoded values into one of plain signed bytes.

With K steps, and zero points and scales that are the same for all of them,

    sum((a - za) * (b - zb)) = sum(a * b) - zb * sum(a) - za * (sum(b) - K * zb)

exactly, even where i32 wraps. For constant weights `b` the last term is a constant, which joins the
bias. Weights are usually symmetric, and then the second term is gone too. A float sum is that
integer times both scales.
"""

from __future__ import annotations

import math
from dataclasses import replace

import numpy as np

from iree_spv.dtypes import DType
from iree_spv.index import Index
from iree_spv.ir import build, expr
from iree_spv.ir.expr import TRUE, Expr
from iree_spv.ir.formula import Formula
from iree_spv.ir.graph import Access, Constant, Empty, Graph, Loop, StructuredOp, Tensor
from iree_spv.rewrites.common import (
    Replacement,
    contraction,
    is_permutation,
    rewrite_where_possible,
)
from iree_spv.rewrites.constants import known_compact, known_value, literal
from iree_spv.rewrites.quantized.encoding import (
    Encoding,
    encoding_of,
    loops_used,
    made_over,
    pointwise,
    scalar,
)
from iree_spv.sizes import is_fixed, largest, typical

_I32_LIMIT = 2**31 - 1
# A product with fewer results per window than this gains nothing by summing the window apart.
_MIN_REUSE = 4


def multiply_bytes(graph: Graph) -> Graph:
    return rewrite_where_possible(graph, multiply_bytes_op)


def multiply_bytes_op(op: StructuredOp) -> Replacement:
    product = contraction(op)
    if product is None or product.dtype not in (DType.i32, DType.f32, DType.f16, DType.bf16):
        return "it is no sum of products in i32 or in a float of up to 32 bits"
    if product.plain_operands and product.stored is DType.i8:
        return "it multiplies signed bytes already"
    written = {index.name for index in op.outputs[0].indices}
    is_gather = all((loop.name in written) != loop.is_reduction for loop in op.loops)
    if not (
        is_gather and is_permutation(op.outputs[0], op.loops) and all(x.extent for x in op.loops)
    ):
        return "it scatters its result, or has no elements"
    values = [expr.substitute([s.value], values={s.guard: TRUE})[0] for s in product.sides]
    left = encoding_of(op, values[0])
    right = left and encoding_of(op, values[1])
    if not (left and right):
        return "its operands are not both bytes"
    units = {loop.name: Index() for loop in op.loops if loop.extent == 1}
    left, right = (replace(side.at(units), data=side.data) for side in (left, right))
    for side in (left, right):
        parameters = [access for access in (side.zero, side.scale) if access]
        if any(loop.is_reduction for loop in loops_used(op, parameters)):
            return "a zero point or a scale varies along the sum"
        if any(build.in_range(access) is not TRUE for access in (side.data, *parameters)):
            return "it reads outside an operand"
    is_swapped = (
        known_value(right.data.tensor) is None and known_value(left.data.tensor) is not None
    )
    image, weights = (right, left) if is_swapped else (left, right)
    guard = expr.all_of([product.guard, product.left.guard, product.right.guard])
    if guard is not TRUE:
        if (masked := _masked(op, weights, guard)) is None:
            return "its guard cannot be moved into the weights"
        weights = masked
    weights = _centred(op, image, weights)

    start = op.outputs[0]
    if not product.dtype.is_float:
        return [_integer_sum(op, image, weights, _compacted(start), is_swapped)]
    reach = (
        largest(_steps(op)) * 255 * (128 if _is_zero(weights.zero) and _is_bytes(weights) else 255)
    )
    if not (image.is_narrow and weights.is_narrow) or reach > _I32_LIMIT:
        return "its sum might not fit i32"
    one = Access(build.splat(expr.const(1, DType.f32)), ())
    scale = pointwise(op, Formula.__mul__, image.scale or one, weights.scale or one)
    bias = _integer_bias(op, scale, _I32_LIMIT - reach)
    total = Access(_integer_sum(op, image, weights, bias or scalar(0), is_swapped), start.indices)
    rescaled = _to(expr.arg(0, DType.i32), DType.f32) * Formula(expr.arg(1, DType.f32))
    if bias is None:
        rescaled += _to(expr.arg(2, product.dtype), DType.f32)
    inputs = [total, scale] if bias else [total, scale, start]
    return [_like_result(op, _to(rescaled.expr, product.dtype).expr, inputs)]


def _integer_sum(
    op: StructuredOp, image: Encoding, weights: Encoding, start: Access, is_swapped: bool
) -> Tensor:
    """`start` plus the sum of the products of the centred data, laid out as the op's result."""
    if not _is_zero(image.zero):
        sums = pointwise(
            op,
            lambda b, zb: b - zb * Formula(expr.position(_steps(op))),
            _sum(op, weights.data),
            weights.zero,
        )
        start = pointwise(op, lambda bias, za, b: bias - za * b, start, image.zero, sums)
    inputs = (weights.data, image.data) if is_swapped else (image.data, weights.data)
    left, right = (_to(expr.arg(k, a.tensor.dtype), DType.i32) for k, a in enumerate(inputs))
    body = Formula(expr.arg(2, DType.i32)) + left * right
    output = Access(_like_result(op, expr.arg(0, DType.i32), [start]), op.outputs[0].indices)
    total = replace(op, inputs=inputs, outputs=(output,), body=(body.expr,), tables=()).result
    if _is_zero(weights.zero):
        return total
    uncorrected, zb, a = (Formula(expr.arg(k, DType.i32)) for k in range(3))
    terms = [Access(total, output.indices), weights.zero, _sum(op, image.data)]
    return _like_result(op, (uncorrected - zb * a).expr, terms)


def _sum(op: StructuredOp, data: Access) -> Access:
    """An operand's sum over the op's reductions: channels first, since windows share those sums."""
    extents = {loop.name: loop.extent for loop in op.loops if loop.is_reduction}
    names = [name for index in data.indices for name in index.variables]
    channels = {
        axis: index.name
        for axis, (index, extent) in enumerate(zip(data.indices, data.tensor.shape, strict=True))
        if index.name and names.count(index.name) == 1 and extents.get(index.name) == extent != 1
    }
    reductions = [x for x in op.loops if x.is_reduction and x.name not in channels.values()]
    if not channels or math.prod(x.extent for x in reductions) == 1:
        reductions = [loop for loop in op.loops if loop.is_reduction]
    else:
        shape = data.tensor.shape
        axes = [
            replace(x, is_reduction=k in channels)
            for k, x in enumerate(build.parallel_loops(shape))
        ]
        by_pixel = _summed(op, axes, Access(data.tensor, build.point(shape))).tensor
        data = Access(by_pixel, tuple(i for k, i in enumerate(data.indices) if k not in channels))
    return _summed(op, [x for x in loops_used(op, [data]) if not x.is_reduction] + reductions, data)


def _summed(op: StructuredOp, loops: list[Loop], data: Access) -> Access:
    body = Formula(expr.arg(1, DType.i32)) + _to(expr.arg(0, data.tensor.dtype), DType.i32)
    zero = build.splat(expr.const(0, DType.i32), [x.extent for x in loops if not x.is_reduction])
    return made_over(op, loops, [data], body.expr, zero)


def _masked(op: StructuredOp, weights: Encoding, guard: Expr) -> Encoding | None:
    """The weights with their zero point where a guard fails, as in a transposed convolution."""
    loops = [replace(x, is_reduction=False) for x in loops_used(op, [weights.data])]
    needed = expr.index_variables([guard]).union(x.name for x in loops_used(op, [weights.zero]))
    if not weights.is_narrow or not needed <= {loop.name for loop in loops}:
        return None
    if not is_permutation(weights.data, loops):
        return None
    body = expr.select(guard, expr.arg(0, DType.i8), _to(expr.arg(1, DType.i32), DType.i8).expr)
    return replace(weights, data=_like_operand(op, body, weights))


def _centred(op: StructuredOp, image: Encoding, weights: Encoding) -> Encoding:
    """Constant weights less their zero points, if they then fit bytes or i16 costs less."""
    data = weights.data
    if _is_zero(weights.zero) or not weights.is_narrow or not is_permutation(data, op.loops):
        return weights
    if not set(loops_used(op, [weights.zero])) <= set(loops_used(op, [data])):
        return weights
    body = _to(expr.arg(0, DType.i8), DType.i16) - _to(expr.arg(1, DType.i32), DType.i16)
    if (centred := known_value(_like_operand(op, body.expr, weights).tensor)) is None:
        return weights
    shared = loops_used(op, [image.data])
    reuse = math.prod(x.extent for x in op.loops if not x.is_reduction and x not in shared)
    if np.array_equal(narrow := centred.astype(np.int8), centred):
        centred = narrow
    elif typical(reuse) >= _MIN_REUSE:
        return weights
    return replace(weights, data=Access(build.constant(centred), data.indices), zero=scalar(0))


def _integer_bias(op: StructuredOp, scale: Access, limit: int) -> Access | None:
    """The op's initial value in units of the scale, if it is whole, as quantizers make it."""
    start = _compacted(op.outputs[0])
    if _is_zero(start):
        return scalar(0)
    ratio = pointwise(
        op, lambda a, b: _to(a.expr, DType.f64) / _to(b.expr, DType.f64), start, scale
    )
    if not isinstance(ratio.tensor, Constant) or not is_fixed(ratio.tensor.size):
        return None
    if not np.isfinite(ratio.tensor.data).all():
        return None
    whole = np.rint(ratio.tensor.data)
    # The bias and both scales were each rounded to f32.
    is_whole = np.allclose(ratio.tensor.data, whole, rtol=2.0**-22, atol=0)
    fits = is_whole and np.abs(whole).max() <= limit
    return Access(build.constant(np.asarray(whole, np.int32)), ratio.indices) if fits else None


def _compacted(access: Access) -> Access:
    """A known tensor without the axes along which it is broadcast."""
    if (small := known_compact(access.tensor)) is None:
        return access
    indices = (i if n > 1 else Index() for i, n in zip(access.indices, small.shape, strict=True))
    return Access(build.constant(small), tuple(indices))


def _like_result(op: StructuredOp, body: Expr, inputs: list[Access]) -> Tensor:
    return _elementwise(op, op.outputs[0], body, inputs)


def _like_operand(op: StructuredOp, body: Expr, side: Encoding) -> Access:
    """A function of the data and its zero point, in the layout of the data."""
    return Access(_elementwise(op, side.data, body, [side.data, side.zero]), side.data.indices)


def _elementwise(op: StructuredOp, like: Access, body: Expr, inputs: list[Access]) -> Tensor:
    loops = tuple(replace(loop, is_reduction=False) for loop in loops_used(op, [like]))
    output = Access(Empty(like.tensor.shape, body.dtype), like.indices)
    made = StructuredOp("linalg.generic", loops, tuple(inputs), (output,), (body,))
    return replace(made, label=op.label, location=op.location).result


def _steps(op: StructuredOp) -> int:
    return math.prod(loop.extent for loop in op.loops if loop.is_reduction)


def _is_zero(access: Access) -> bool:
    known = literal(access.tensor)
    return known is not None and known.value == 0


def _is_bytes(side: Encoding) -> bool:
    return side.data.tensor.dtype is DType.i8


def _to(value: Expr, dtype: DType) -> Formula:
    return Formula(expr.convert(value, dtype))
