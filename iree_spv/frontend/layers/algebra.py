"""Matrix products, reductions, softmax and normalisation."""

from __future__ import annotations

import math
from collections.abc import Callable, Sequence
from dataclasses import replace

from iree_spv.dtypes import DType
from iree_spv.frontend.layers import movement
from iree_spv.frontend.layers.scalar import Scalar, computing_type, spell
from iree_spv.frontend.layers.value import (
    Value,
    apply,
    broadcast_shapes,
    cast,
    check_shape,
    require,
    same_type,
    widened,
)
from iree_spv.ir import build, expr, reduction
from iree_spv.ir.expr import Expr
from iree_spv.ir.graph import SMOOTH, Result, Tensor
from iree_spv.ir.named import ROWS, NamedOp
from iree_spv.sizes import same, same_shape


def initial_sum(x: Value, bias: Value | None, shape: Sequence[int]) -> Tensor:
    """What a sum of products of `x` starts from: the broadcast bias, or zero."""
    check_shape(shape)
    if bias is None:
        return build.splat(expr.const(0, computing_type(x.dtype)), shape)
    return movement.broadcast(widened(bias), shape).tensor


def linalg_op(
    operands: Sequence[Sequence[str]], pooling: str = "", unsigned: bool = False
) -> NamedOp:
    """The named op whose operands have these axes, else a generic op that works like one."""
    axes = tuple(map(tuple, operands))
    for row in ROWS.values():
        if (row.operands, row.pooling, row.unsigned) == (axes, pooling, unsigned):
            return row
    return NamedOp(
        "linalg.generic", tuple(dict.fromkeys(axes[2] + axes[1])), axes, pooling, unsigned
    )


def matmul(a: Value, b: Value, bias: Value | None = None) -> Value:
    """NumPy's `matmul`, plus a bias that broadcasts to the result."""
    same_type(a, b, bias)
    fits = a.rank and b.rank and same(a.shape[-1], b.shape[-min(b.rank, 2)])
    require(fits, f"{a} cannot be multiplied by {b}: the inner extents must be equal")
    batch = broadcast_shapes(a.shape[:-2], b.shape[:-2])
    names = [f"b{axis}" for axis in range(len(batch))] if len(batch) != 1 else ["b"]
    extents = dict(zip(names, batch, strict=True))
    rows = {"m": a.shape[-2]} if a.rank > 1 else {}
    columns = {"n": b.shape[-1]} if b.rank > 1 else {}

    def operand(x: Value, matrix: dict[str, int]) -> tuple[list[str], Tensor]:
        """The axes and the tensor, less the batch axes along which it is broadcast."""
        own = list(zip(names[::-1], x.shape[:-2][::-1], strict=False))[::-1]
        axes = {name: extent for name, extent in own if extent == extents[name]} | matrix
        return list(axes), build.reshape(x.tensor, list(axes.values()))

    inner, kept = {"k": a.shape[-1]}, extents | rows | columns
    (a_axes, left), (b_axes, right) = operand(a, rows | inner), operand(b, inner | columns)
    start = initial_sum(a, bias, list(kept.values()))
    op = linalg_op([a_axes, b_axes, list(kept)]).build([left, right], start)
    return cast(a.holding(op.result), a.dtype, a.unsigned)


def identity(x: Value, op: str) -> Expr:
    """What a reduction of `x` by "add", "mul", "max" or "min" gives for no elements."""
    if op == "add":
        return expr.const(0, x.dtype)  # A sum of nothing is 0.0, where the identity is -0.0.
    return reduction.identity(spell(op, x.dtype, x.unsigned), x.dtype)


def reduce(x: Value, axes: Sequence[int], op: str) -> Value:
    """Fold axes by "add", "mul", "max" or "min". They stay, with extent 1; f16 becomes f32."""
    axes, x = x.axes(axes), widened(x)
    start = build.splat(identity(x, op), [n for k, n in enumerate(x.shape) if k not in axes])
    total = build.reduce(x.tensor, axes, start, spell(op, x.dtype, x.unsigned))
    return x.holding(build.reshape(total, [1 if k in axes else n for k, n in enumerate(x.shape)]))


def mean(x: Value, axes: Sequence[int]) -> Value:
    """The mean, in the shape and type that `reduce` gives."""
    total = reduce(x, axes, "add")
    return apply(lambda element: element / math.prod(x.shape[axis] for axis in axes), total)


def is_extreme(element: Scalar, extreme: Scalar) -> Scalar:
    return element.compare("eq", extreme).call("ori", element.compare("ne", element))


def position_of_extreme(x: Value, axis: int, op: str, last: bool = False) -> Value:
    """Where along an axis the "max" or "min" first (or last) lies, as i32. A NaN is the extreme."""
    axis = x.axis(axis)
    require(x.shape[axis], f"axis {axis} of {x} is empty")
    position = Scalar(expr.position(build.point(x.shape)[axis]))

    def candidate(element: Scalar, extreme: Scalar) -> Scalar:
        return position.where(is_extreme(element, extreme), -1 if last else x.shape[axis])

    return reduce(apply(candidate, x, reduce(x, [axis], op)), [axis], "max" if last else "min")


def softmax(x: Value, axes: Sequence[int]) -> Value:
    powers = apply(lambda a, top: (a - top).call("exp"), widened(x), reduce(x, axes, "max"))
    return apply(Scalar.__truediv__, powers, reduce(powers, axes, "add"), dtype=x.dtype)


def log_softmax(x: Value, axes: Sequence[int]) -> Value:
    shifted = apply(Scalar.__sub__, widened(x), reduce(x, axes, "max"))
    # The maxima, each worth 1, are summed apart: beside them the small terms would round away.
    maxima = _smooth(apply(lambda a: a.like(1).where(a.compare("eq", 0), 0), shifted))
    others = _smooth(apply(lambda a: a.call("exp").where(a.compare("ne", 0), 0), shifted))
    sums = reduce(maxima, axes, "add"), reduce(others, axes, "add")
    logarithm = _smooth(apply(lambda ones, rest: (ones - 1 + rest).call("log1p"), *sums))
    return apply(Scalar.__sub__, shifted, logarithm, dtype=x.dtype)


def _smooth(x: Value) -> Value:
    assert isinstance(x.tensor, Result)
    return x.holding(replace(x.tensor.op, attributes={SMOOTH: None}).result)


def standardize(x: Value, axes: Sequence[int], epsilon: float) -> tuple[Value, Value, Value]:
    """`x` with mean 0 and variance 1 over the axes, then the mean, then 1 / deviation."""
    average = mean(x, axes)
    centred = apply(Scalar.__sub__, widened(x), average)
    variance = mean(apply(lambda element: element * element, centred), axes)
    inverse = apply(lambda element: (element + epsilon).call("rsqrt"), variance)
    return apply(Scalar.__mul__, centred, inverse), average, inverse


def scale_and_shift(x: Value, scale: Value, shift: Value, dtype: DType) -> Value:
    return apply(lambda a, b, c: a * b.to(a.dtype) + c.to(a.dtype), x, scale, shift, dtype=dtype)


def per_channel(x: Value, vector: Value) -> Value:
    """A number for each channel of `x`, shaped to broadcast against it."""
    fits = x.rank > 1 and same_shape(vector.shape, x.shape[1:2])
    require(fits, f"{vector} must hold one number for each channel (axis 1) of {x}")
    return movement.along(vector, 1, x.rank)


def batch_norm(
    x: Value, average: Value, variance: Value, weight: Value, bias: Value, epsilon: float
) -> Value:
    """One op `x * scale + shift`, the form that folds into the convolution before it."""
    require(x.dtype.is_float, f"batch normalisation needs a float type, not {x.type}")
    dtype = computing_type(x.dtype)
    average, variance, weight, bias = (
        cast(per_channel(x, vector), dtype) for vector in (average, variance, weight, bias)
    )
    scale = apply(lambda w, v: w / (v + epsilon).call("sqrt"), weight, variance)
    shift = apply(lambda b, m, s: b - m * s, bias, average, scale)
    return scale_and_shift(x, scale, shift, x.dtype)


def arithmetic(formula: Callable[..., Scalar], *values: Value) -> Value:
    """`apply`, for operands that must have one type."""
    same_type(*values)
    return apply(formula, *values)
