"""Maximum, average and adaptive average pooling in one to three dimensions."""

from __future__ import annotations

import math
from collections.abc import Sequence
from dataclasses import replace
from typing import Any

import numpy as np

from iree_spv import sizes
from iree_spv.dtypes import Array, DType
from iree_spv.frontend.layers import algebra, movement
from iree_spv.frontend.layers.scalar import Scalar
from iree_spv.frontend.layers.value import (
    Value,
    apply,
    cast,
    check_table,
    constant,
    require,
    widened,
)
from iree_spv.frontend.layers.window import Window, axes, check_image, cover, steps
from iree_spv.index import Index, linearize, maximum, minimum
from iree_spv.ir import build, expr
from iree_spv.ir.expr import Expr
from iree_spv.ir.graph import Access, Empty, Result
from iree_spv.ir.model import FIXED_SIZE


def pool(x: Value, windows: Sequence[Window], op: str, ceil_mode: bool = False) -> Value:
    """Fold each window by "add" or "max". Padding does not count."""
    neutral, rank = algebra.identity(x, op), len(windows)
    require(x.dtype is not DType.i1, "booleans cannot be pooled")
    image, counts = cover(x, windows, x.holding(build.splat(neutral)), ceil_mode)
    operands = [["n", "c", *axes("", rank)], axes("k", rank), ["n", "c", *axes("o", rank)]]
    row = algebra.linalg_op(operands, "sum" if op == "add" else op, x.unsigned)
    taps = Empty(tuple(window.size for window in windows), x.dtype)
    start = build.splat(neutral, (*x.shape[:2], *counts))
    return x.holding(row.build([image.tensor, taps], start, *steps(windows)).result)


def positions_of_maxima(
    x: Value, maxima: Value, windows: Sequence[Window], column_major: bool
) -> Value:
    """For each window of a maximum pool, the least flat position in `x` of its maximum, as i32."""
    spread = [*maxima.shape, *[window.size for window in windows]]
    here = build.point(spread)
    inside = [
        place * window.stride + tap * window.dilation - window.low
        for window, place, tap in zip(windows, here[2 : x.rank], here[x.rank :], strict=True)
    ]
    source = Access(x.tensor, (*here[:2], *inside))
    order = -1 if column_major else 1
    flat = linearize([*here[:2], *inside[::order]], [*x.shape[:2], *x.shape[2:][::order]])

    def body(element: Expr, maximum: Expr) -> Expr:
        found = algebra.is_extreme(Scalar(element), Scalar(maximum)).expr
        position = expr.select(found, expr.position(flat), expr.position(x.tensor.size))
        return expr.select(build.in_range(source), position, expr.position(x.tensor.size))

    inputs = [source, Access(maxima.tensor, here[: x.rank])]
    candidates = Value(build.compute("linalg.generic", spread, inputs, body))
    least = algebra.reduce(candidates, range(x.rank, len(spread)), "min")
    return movement.reshape(least, maxima.shape)


def average_pool(
    x: Value, windows: Sequence[Window], ceil_mode: bool, count_include_pad: bool
) -> Value:
    """What `ceil_mode` adds beyond the padding never counts."""
    require(x.dtype.is_float, f"an average needs a float type, not {x.type}")
    total = pool(widened(x), windows, "add", ceil_mode)
    counts: list[Array | Index] = []
    for window, extent, places in zip(windows, x.shape[2:], total.shape[2:], strict=True):
        low, high = (-window.low, extent + window.high) if count_include_pad else (0, extent)
        if not sizes.is_fixed(extent):
            start = build.point(total.shape)[2 + len(counts)] * window.stride - window.low
            edges = [-((start - edge) // window.dilation) for edge in (low, high)]
            counts.append(minimum(edges[1], window.size) - maximum(edges[0], 0))
            continue
        check_table(places, "the sizes of the windows along one axis")
        starts = np.arange(places) * window.stride - window.low
        taps_before = [-((starts - edge) // window.dilation) for edge in (low, high)]
        first, end = np.clip(taps_before, 0, window.size)
        counts.append(end - first)
    return cast(_divide(total, counts), x.dtype)


def adaptive_average_pool(x: Value, shape: Sequence[int]) -> Value:
    """Output `o` of `m` averages the inputs from `floor(o * n / m)` to `ceil((o + 1) * n / m)`."""
    result = _adaptive_average_pool(x, shape).tensor
    assert isinstance(result, Result)
    return x.holding(replace(result.op, attributes={FIXED_SIZE: True}).result)


def _adaptive_average_pool(x: Value, shape: Sequence[int]) -> Value:
    check_image(x, len(shape))
    require(x.dtype.is_float, f"an average needs a float type, not {x.type}")
    require(all((*shape, *x.shape[2:])), f"{x} cannot be pooled to {list(shape)}")
    pairs = list(zip(x.shape[2:], shape, strict=True))
    if math.prod(shape) == 1:
        return cast(algebra.mean(x, range(2, x.rank)), x.dtype)
    is_fixed = sizes.is_fixed(*x.shape[2:], *shape)
    if is_fixed and all(n % m == 0 for n, m in pairs):
        return average_pool(x, [Window(n // m, n // m) for n, m in pairs], False, True)
    require(all(n * (m + 1) < 2**31 for n, m in pairs), f"{x} is too long to pool to {list(shape)}")
    places: Sequence[Any]
    counts: list[Any]
    places = [np.arange(m) for m in shape] if is_fixed else build.point([1, 1, *shape])[2:]
    counts = [
        (o * n + n - 1) // m + 1 - o * n // m for o, (n, m) in zip(places, pairs, strict=True)
    ]
    most = [int(np.max(it)) for it in counts] if is_fixed else [(n - 1) // m + 2 for n, m in pairs]
    spread = [*x.shape[:2], *shape, *most]
    here = build.point(spread)
    sources, is_inside = [], []
    for (n, m), place, tap in zip(pairs, here[2 : x.rank], here[x.rank :], strict=True):
        sources.append(place * n // m + tap)
        is_inside.append(expr.within((place * n + n - 1) // m - sources[-1], n))

    def body(element: Expr) -> Expr:
        return expr.select(expr.all_of(is_inside), element, expr.const(0, x.dtype))

    access = Access(x.tensor, (*here[:2], *sources))
    taps = Value(build.compute("linalg.generic", spread, [access], body))
    total = algebra.reduce(taps, range(x.rank, taps.rank), "add")
    return cast(_divide(movement.reshape(total, spread[: x.rank]), counts), x.dtype)


def _divide(total: Value, counts: Sequence[Array | Index]) -> Value:
    """Divide by the number of elements in each window, given along each spatial axis."""
    uniform, varying, computed = 1, [], []
    for axis, count in enumerate(counts, 2):
        if isinstance(count, Index):
            computed.append(Scalar(expr.position(count)).to(total.dtype))
        elif len(np.unique(count)) == 1:
            uniform *= int(count[0])
        else:
            varying.append(movement.along(constant(count.astype(total.numpy)), axis, total.rank))
    return apply(
        lambda a, *b: a / math.prod([*b, *computed], start=a.like(uniform)), total, *varying
    )
