"""The kinds of op that random programs are made of. Each gives the tensors that it made."""

from __future__ import annotations

import math
from collections.abc import Callable, Sequence

import numpy as np

from iree_spv.dtypes import DType
from iree_spv.errors import SourceError
from iree_spv.index import ceil_div
from iree_spv.ir import build, expr, named, semantics
from iree_spv.ir.expr import Expr
from iree_spv.ir.graph import Access, Empty, Loop, StructuredOp, Tensor
from iree_spv.rewrites.normal_form import normalize_op
from iree_spv.sizes import smallest, typical
from tools.fuzz.builder import Builder
from tools.fuzz.generic import random_op

Made = Sequence[Tensor]
Maker = Callable[[Builder], Made]

_FLOAT_COMBINERS = ("addf", "addf", "maximumf", "minimumf", "maxnumf", "minnumf")
_EXTREMES = ("maxsi", "minsi", "maxui", "minui")
_INTEGER_COMBINERS = ("addi", "addi", "muli", "andi", "ori", "xori", *_EXTREMES)
WIDER = {DType.f16: DType.f32, DType.bf16: DType.f32, DType.i8: DType.i32, DType.i16: DType.i32}
_ROWS = list(named.ROWS.values())
_WINOGRAD_ROWS = [r for r in _ROWS if r.name.startswith("linalg.conv_2d_n") and r.name[-1] != "q"]


def convolution(b: Builder) -> Made:
    return _named(b, b.random.choice([r for r in _ROWS if r.spatial and not r.pooling]))


def winograd_convolution(b: Builder) -> Made:
    return _named(b, b.random.choice(_WINOGRAD_ROWS), plain=True)


def pooling(b: Builder) -> Made:
    return _named(b, b.random.choice([row for row in _ROWS if row.pooling]))


def product(b: Builder) -> Made:
    return _named(b, b.random.choice([row for row in _ROWS if not row.spatial]))


def _named(b: Builder, row: named.NamedOp, plain: bool = False) -> Made:
    """With `plain`, the window is 3 wide and has no stride or dilation."""
    image = b.pick(len(row.operands[0]))
    if (row.unsigned or len(row.operands) > 3) and image.dtype.is_float:
        return []
    if plain or (row.spatial and b.chance(0.5)):
        low, high = (
            [b.random.randint(plain, 2) * (axis in row.spatial) for axis in row.operands[0]]
            for _ in range(2)
        )
        image = build.pad(image, low, high, b.scalar(image.dtype))
    extents = {loop: b.extent() for loop in row.loops}
    extents |= zip(row.operands[0], image.shape, strict=True)
    strides, dilations = (
        [b.random.choice((1, 1, 2, 3)) if row.takes_strides and not plain else 1 for _ in steps]
        for steps in [row.spatial] * 2
    )
    for axis, stride, dilation in zip(row.spatial, strides, dilations, strict=True):
        fitting = [
            k for k in (1, 2, 3, 3, 5) if (k - 1) * dilation < max(smallest(extents[axis]), 1)
        ]
        extents[f"k{axis}"] = taps = 3 if plain else b.random.choice(fitting)
        extents[f"o{axis}"] = (extents[axis] - (taps - 1) * dilation - 1) // stride + 1
    _, weights, *zero_points, result = ([extents[x] for x in axes] for axes in row.operands)
    most = max(typical(math.prod(it)) for it in (weights, result))
    if min(map(smallest, result), default=0) < 0 or most > 4 * b.size:
        return []
    dtype = WIDER.get(image.dtype, image.dtype) if b.chance(0.7) else image.dtype
    second = Empty(tuple(weights), dtype) if row.pooling else b.operand(weights, image.dtype)
    inputs = [image, second, *(b.operand((), DType.i32) for _ in zero_points)]
    return row.build(inputs, b.start(result, dtype), strides, dilations).results


def reduction(b: Builder) -> Made:
    """One or two results, each with a combiner of its own."""
    source, loops, kept = _reduction_loops(b)
    shape, count = [loop.extent for loop in kept], b.random.choice((1, 1, 2))
    value = expr.arg(0, source.dtype)
    body = []
    for k in range(count):
        dtype = b.random.choice((source.dtype, WIDER.get(source.dtype, source.dtype)))
        term = expr.convert(value, dtype)
        if b.chance(0.2):
            term = named.arithmetic("mul", term, term)
        combiner = b.random.choice(_FLOAT_COMBINERS if dtype.is_float else _INTEGER_COMBINERS)
        own = expr.arg(1 + k, dtype)
        update = expr.apply(combiner, *b.random.sample([own, term], 2))
        body.append(expr.select(_test(b, value, value), update, own) if b.chance(0.1) else update)
    outputs = [Access(b.start(shape, e.dtype), tuple(x.index for x in kept)) for e in body]
    inputs = (Access(source, build.point(source.shape)),)
    return StructuredOp("linalg.generic", loops, inputs, tuple(outputs), tuple(body)).results


def argmax(b: Builder) -> Made:
    source, loops, kept = _reduction_loops(b)
    dtype, places = source.dtype, b.random.choice((DType.i32, DType.i64))
    value, best = expr.arg(0, dtype), expr.arg(1, dtype)
    relation = ("o" if dtype.is_float else "s") + b.random.choice(("gt", "ge", "lt"))
    is_better = expr.compare(relation, value, best)
    here = [loop.index for loop in loops if loop.is_reduction]
    place = expr.convert(expr.position(here[-1] if here else 0), places)
    body = expr.select(is_better, value, best), expr.select(is_better, place, expr.arg(2, places))
    shape = [loop.extent for loop in kept]
    outputs = tuple(Access(b.start(shape, e.dtype), tuple(x.index for x in kept)) for e in body)
    inputs = (Access(source, build.point(source.shape)),)
    return StructuredOp("linalg.generic", loops, inputs, outputs, body).results


def _reduction_loops(b: Builder) -> tuple[Tensor, tuple[Loop, ...], list[Loop]]:
    source = b.pick()
    loops = tuple(Loop(f"d{k}", extent, b.chance(0.5)) for k, extent in enumerate(source.shape))
    kept = [loop for loop in loops if not loop.is_reduction]
    return source, loops, b.random.sample(kept, len(kept)) if b.chance(0.2) else kept


def generic(b: Builder) -> Made:
    """An op with arbitrary maps, whose results may depend on the order of its loops."""
    if b.special:  # It turns floats into indices.
        return []
    op = random_op(np.random.default_rng(b.random.getrandbits(32)), overrun=False)
    try:
        normalize_op(op)
    except SourceError:  # It has no parallel form, and is rightly refused.
        return []
    return op.with_tensors({t: b.operand(t.shape, t.dtype) for t in op.tensors}).results


def gather(b: Builder) -> Made:
    """Indices beyond the table are clamped."""
    table = b.pick(b.random.randint(1, 3))
    axis, places = b.random.randrange(len(table.shape)), b.shape(b.random.randint(0, 2))
    shape = (*table.shape[:axis], *places, *table.shape[axis + 1 :])
    here, end = build.point(shape), axis + len(places)
    indices = b.operand(places, b.random.choice((DType.i8, DType.i32, DType.i64)))

    def body(index: Expr) -> Expr:
        before, after = (map(expr.position, part) for part in (here[:axis], here[end:]))
        return expr.extract(0, table.dtype, [*before, index, *after])

    access = Access(indices, here[axis:end])
    return [build.compute("linalg.generic", shape, [access], body, [table])] if table.size else []


def elementwise(b: Builder) -> Made:
    """A random expression of up to three operands, which broadcast; sometimes two results."""
    first = b.pick()
    dtype, shape = first.dtype, first.shape
    operands = [first, *(_broadcastable(b, first) for _ in range(b.random.randint(0, 2)))]
    values = [expr.arg(k, dtype) for k in range(len(operands))]
    if shape and b.chance(0.2):
        values.append(expr.convert(expr.position(b.random.choice(build.point(shape))), dtype))
    body = []
    for _ in range(b.random.choice((1, 1, 1, 2))):
        value = values[0]
        for other in values[1:] + [expr.const(b.random.randint(-2, 3), dtype)] * b.chance(0.6):
            value = _combine(b, *b.random.sample([value, other], 2))
        body.append(value)
    inputs = tuple(build.broadcast_access(operand, shape) for operand in operands)
    outputs = tuple(Access(Empty(shape, dtype), build.point(shape)) for _ in body)
    loops = build.parallel_loops(shape)
    return StructuredOp("linalg.generic", loops, inputs, outputs, tuple(body)).results


def _broadcastable(b: Builder, full: Tensor) -> Tensor:
    shape = full.shape
    if b.chance(0.5):
        shape = tuple(n if b.chance(0.6) else 1 for n in shape[b.random.randint(0, len(shape)) :])
    return b.operand(shape, full.dtype)


def _combine(b: Builder, left: Expr, right: Expr) -> Expr:
    dtype = left.dtype
    if b.chance(0.2):
        return expr.select(_test(b, left, right), left, right)
    if dtype.is_float:
        left = expr.apply(b.random.choice(("negf", "absf")), left) if b.chance(0.2) else left
        return expr.apply(b.random.choice((*_FLOAT_COMBINERS, "subf", "mulf", "mulf")), left, right)
    if dtype.bits > 1 and b.chance(0.3):  # By 1, 3, 5 or 7, which is always defined.
        odd = expr.apply(
            "ori", expr.apply("andi", right, expr.const(7, dtype)), expr.const(1, dtype)
        )
        ops = ("divsi", "divui", "remsi", "remui", "floordivsi", "shli", "shrsi", "shrui")
        return expr.apply(b.random.choice(ops), left, odd)
    return expr.apply(b.random.choice((*_INTEGER_COMBINERS, "subi")), left, right)


def _test(b: Builder, left: Expr, right: Expr) -> Expr:
    known = semantics.FLOAT_PREDICATES if left.dtype.is_float else semantics.INTEGER_PREDICATES
    other = expr.const(1, left.dtype) if left is right else right
    return expr.compare(b.random.choice(known), left, other)


def scale_and_shift(b: Builder) -> Made:
    """By constants along one axis, as a batch normalisation does; then often a ReLU."""
    source = b.pick()
    axis = b.random.randint(0, len(source.shape))
    shape = [extent if k == axis else 1 for k, extent in enumerate(source.shape)]
    for function in ("mul", "add"):

        def body(left: Expr, right: Expr, function: str = function) -> Expr:
            return named.arithmetic(function, left, right)

        source = build.elementwise(body, source, b.leaf(shape, source.dtype, constants=0.9))
    zero = expr.const(0, source.dtype)
    rectified = build.elementwise(lambda value: named.arithmetic("max", value, zero), source)
    return [b.random.choice((source, rectified))]


def cast(b: Builder) -> Made:
    return [b.cast(b.pick(), b.random.choice(b.dtypes))]


def broadcast(b: Builder) -> Made:
    source = b.pick()
    axis = b.random.randint(0, len(source.shape))
    shape = (*source.shape[:axis], b.random.randint(1, 5), *source.shape[axis:])
    here = build.point(shape)
    access = Access(source, here[:axis] + here[axis + 1 :])
    return [build.compute("linalg.broadcast", shape, [access], lambda value: value)]


def reshape(b: Builder) -> Made:
    source = b.pick()
    return [build.reshape(source, b.factors(source.size, b.random.randint(1, 4)))]


def transpose(b: Builder) -> Made:
    source = b.pick()
    return [build.transpose(source, b.random.sample(range(len(source.shape)), len(source.shape)))]


def pad(b: Builder) -> Made:
    source = b.pick(b.random.randint(1, 4))
    low, high = ([b.random.choice((0, 0, 1, 2, 4)) for _ in source.shape] for _ in range(2))
    return [build.pad(source, low, high, b.scalar(source.dtype))]


def pack(b: Builder) -> Made:
    """Cut an axis into tiles and move them innermost; then often go on and unpack the result."""
    source = b.pick(b.random.randint(1, 3))
    shape, rank = source.shape, len(source.shape)
    axis, tile = b.random.randrange(rank), b.random.choice((2, 3, 4, 8))
    high = [-n % tile * (k == axis) for k, n in enumerate(shape)]
    padded = build.pad(source, [0] * rank, high, b.scalar(source.dtype))
    tiled = (*shape[:axis], padded.shape[axis] // tile, tile, *shape[axis + 1 :])
    order = [*(k for k in range(rank + 1) if k != axis + 1), axis + 1]
    packed = build.transpose(build.reshape(padded, tiled), order)
    if b.chance(0.5):
        return [packed]
    other = _broadcastable(b, packed)
    total = build.elementwise(lambda x, y: named.arithmetic("add", x, y), packed, other)
    back = build.transpose(total, [order.index(k) for k in range(rank + 1)])
    return [build.extract_slice(build.reshape(back, padded.shape), [0] * rank, shape, [1] * rank)]


def extract_slice(b: Builder) -> Made:
    source = b.pick()
    offsets, sizes, steps = _slice(b, source.shape)
    if sizes and sizes[-1] and b.chance(0.2):
        offsets[-1] += (sizes[-1] - 1) * steps[-1]
        steps[-1] *= -1
    return [build.extract_slice(source, offsets, sizes, steps)]


def insert_slice(b: Builder) -> Made:
    tensor = b.pick(b.random.randint(1, 3))
    if b.chance(0.5):
        offsets, sizes, steps = _slice(b, tensor.shape)
        return [build.insert_slice(b.operand(sizes, tensor.dtype), tensor, offsets, steps)]
    offsets, steps = ([b.random.randint(least, 2) for _ in tensor.shape] for least in (0, 1))
    shape = [o + n * step for o, n, step in zip(offsets, tensor.shape, steps, strict=True)]
    return [build.insert_slice(tensor, b.start(shape, tensor.dtype), offsets, steps)]


def _slice(b: Builder, shape: Sequence[int]) -> tuple[list[int], list[int], list[int]]:
    offsets = [b.random.randint(0, smallest(n) // 2) * b.chance(0.5) for n in shape]
    steps = [b.random.choice((1, 1, 2, 3)) for _ in shape]
    most = [ceil_div(n - at, step) for at, n, step in zip(offsets, shape, steps, strict=True)]
    return offsets, [b.random.choice((n, n, (n + 1) // 2)) for n in most], steps


def concat(b: Builder) -> Made:
    first = b.pick(b.random.randint(1, 4))
    axis, parts = b.random.randrange(len(first.shape)), [first]
    for _ in range(b.random.choice((1, 1, 2, 5))):
        extent = b.random.choice((first.shape[axis], 0, 1, 2, 3, 4))
        parts.append(
            b.operand((*first.shape[:axis], extent, *first.shape[axis + 1 :]), first.dtype)
        )
    return [build.concat(b.random.sample(parts, len(parts)), axis)]


# A small error in an operand of these stays small, so they may follow an inexact op.
_MOVES = (broadcast, reshape, transpose, pad, pack, extract_slice, insert_slice, concat)
CONTINUOUS: tuple[Maker, ...] = (*_MOVES, *[winograd_convolution, scale_and_shift] * 3)
SUMS: tuple[Maker, ...] = (*[convolution] * 4, product, product, pooling, reduction, reduction)
ALL: tuple[Maker, ...] = (
    *(*_MOVES, *SUMS, argmax, generic, gather),
    *(*[elementwise] * 4, scale_and_shift, cast, cast),
)
