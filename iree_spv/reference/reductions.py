"""Reductions whose order is free. Floats are combined in float64; sums of products use `matmul`."""

from __future__ import annotations

import math

import numpy as np

from iree_spv.dtypes import Array, DType
from iree_spv.ir import expr, semantics
from iree_spv.ir.expr import Expr
from iree_spv.ir.product import match_product
from iree_spv.ir.reduction import Reduction
from iree_spv.reference.domain import CHUNK, Axes, Domain, part


def wide(dtype: DType) -> DType:
    """The type that a reduction accumulates in."""
    return DType.f64 if dtype.is_float else dtype


def reduce_terms(domain: Domain, reduction: Reduction, kept: Axes) -> Array:
    """Combine the term along every loop that is not kept."""
    products = _sum_products(domain, reduction, kept)
    if products is not None:
        return products
    dtype, folded = wide(reduction.term.dtype), domain.axes - kept
    total = np.full(domain.shape(kept), reduction.identity.array, dtype.numpy)
    for box in domain.boxes(domain.axes):
        (terms,) = domain.evaluate([reduction.term], box)
        target = part(total, box)
        terms = np.broadcast_to(terms, domain.shape(domain.axes, box))
        rows = np.concatenate([target.reshape(1, -1), _group(terms, folded, kept)])
        while len(rows) > 1:
            half = len(rows) // 2
            pairs = semantics.evaluate(reduction.combiner, dtype, [rows[:half], rows[-half:]])
            rows = np.concatenate([pairs, rows[half:-half]])
        target[...] = rows.reshape(target.shape)
    return total


def _sum_products(domain: Domain, reduction: Reduction, kept: Axes) -> Array | None:
    """The sum by matrix products; None where that would not give the same value."""
    product = match_product(reduction)
    if product is None or product.dtype is DType.i1:
        return None
    guard, dtype = product.guard, product.dtype

    def growth(factor: Expr) -> int:
        return math.prod(domain.shape(domain.axes_of(guard) - domain.axes_of(factor)))

    left, right = sorted((side.value for side in product.sides), key=growth)
    left = expr.select(guard, left, expr.const(0, dtype))
    folded = domain.axes - kept
    left_axes, right_axes = domain.axes_of(left) | folded, domain.axes_of(right) | folded
    batch, rows, columns = (
        left_axes & right_axes & kept,
        left_axes - right_axes,
        right_axes - left_axes,
    )
    order = [*sorted(batch), *sorted(rows), *sorted(columns)]
    order += sorted(set(range(len(domain.extents))) - set(order))
    varying = batch | rows | columns
    total = np.zeros(domain.shape(varying), np.float64 if dtype.is_float else np.int64)
    for box in domain.boxes(left_axes, right_axes, varying, limit=8 * CHUNK):
        a, b = domain.evaluate([left, right], box)
        if guard is not expr.TRUE and not np.isfinite(b).all():
            return None  # A zero in place of the guard would turn an infinity into NaN.
        a = _group(np.broadcast_to(a, domain.shape(left_axes, box)), batch, rows, folded)
        b = _group(np.broadcast_to(b, domain.shape(right_axes, box)), batch, folded, columns)
        target = part(total, box).transpose(order)
        target += _matmul(a, b).reshape(target.shape)
    return total.astype(wide(dtype).numpy, copy=False)


def _matmul(a: Array, b: Array) -> Array:
    """The product in float64, or in wrapping int64."""
    left, right = a.astype(np.float64), b.astype(np.float64)
    if a.dtype.kind != "i":
        return left @ right
    # NumPy multiplies integer matrices slowly, and float64 is exact for sums this small.
    if np.abs(left).max() * np.abs(right).max() * a.shape[-1] < 2**53:
        return (left @ right).astype(np.int64)
    return a.astype(np.int64) @ b.astype(np.int64)


def _group(array: Array, *groups: Axes) -> Array:
    """One axis per group of loops; the loops in no group have length 1."""
    order = [axis for group in groups for axis in sorted(group)]
    order += sorted(set(range(array.ndim)) - set(order))
    shape = [math.prod(array.shape[axis] for axis in group) for group in groups]
    return array.transpose(order).reshape(shape)
