"""Builders for structured ops, data movement included: a pad or a reshape is an op like any other.

Callers have checked their arguments. A data-movement op keeps them in `attributes`, for printing.
"""

from __future__ import annotations

import itertools
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from iree_spv.dtypes import Array, DType
from iree_spv.index import Index, delinearize, linearize, variable
from iree_spv.ir import expr
from iree_spv.ir.expr import Expr
from iree_spv.ir.graph import Access, Constant, Empty, Loop, StructuredOp, Tensor, data_shape

Point = tuple[Index, ...]


def constant(data: Array, name: str = "") -> Constant:
    """A constant of the array's own type; unsigned integers keep their bits."""
    dtype = DType.of(data.dtype)
    assert dtype is not None, data.dtype
    native = data.astype(data.dtype.newbyteorder("="), copy=False)
    return Constant(data.shape, dtype, native.view(dtype.numpy), name)


def splat(value: Expr, shape: Sequence[int] = ()) -> Constant:
    """A constant tensor that repeats one `const`."""
    return Constant(tuple(shape), value.dtype, np.broadcast_to(value.array, data_shape(shape)))


def parallel_loops(shape: Sequence[int]) -> tuple[Loop, ...]:
    return tuple(Loop(f"d{axis}", extent) for axis, extent in enumerate(shape))


def point(shape: Sequence[int]) -> Point:
    """The indices of the loops that `parallel_loops` and `compute` make for a shape."""
    return tuple([variable(f"d{axis}", extent) for axis, extent in enumerate(shape)])


def compute(
    name: str,
    shape: Sequence[int],
    inputs: Sequence[Access],
    body: Callable[..., Expr],
    tables: Sequence[Tensor] = (),
    **attributes: Any,
) -> Tensor:
    """A tensor whose element at `point(shape)` is `body` of the accessed elements."""
    value = body(*[expr.arg(k, access.tensor.dtype) for k, access in enumerate(inputs)])
    output = Access(Empty(tuple(shape), value.dtype), point(shape))
    loops = parallel_loops(shape)
    op = StructuredOp(name, loops, tuple(inputs), (output,), (value,), tuple(tables), attributes)
    return op.result


def broadcast_access(tensor: Tensor, shape: Sequence[int]) -> Access:
    """Access a tensor from `point(shape)` by NumPy's broadcasting rule."""
    aligned = point(shape)[len(shape) - len(tensor.shape) :]
    sizes = zip(aligned, tensor.shape, shape[len(shape) - len(tensor.shape) :], strict=True)
    return Access(tensor, tuple(index if own == full else Index() for index, own, full in sizes))


def broadcast_shapes(*shapes: Sequence[int]) -> tuple[int, ...]:
    """As NumPy's, ValueError included. A run-time size goes only with itself and with 1."""
    columns = itertools.zip_longest(*map(reversed, shapes), fillvalue=1)
    extents = [set(column) - {1} or {1} for column in columns]
    if any(len(found) > 1 for found in extents):
        raise ValueError(f"the shapes {', '.join(map(str, shapes))} do not broadcast together")
    return tuple(found.pop() for found in reversed(extents))


def elementwise(body: Callable[..., Expr], *operands: Tensor) -> Tensor:
    shape = broadcast_shapes(*[operand.shape for operand in operands])
    return compute("linalg.generic", shape, [broadcast_access(t, shape) for t in operands], body)


def reduce(source: Tensor, axes: Sequence[int], start: Tensor, combiner: str) -> Tensor:
    """Fold `axes` of `source` into `start`, which lacks them, with an op such as "addf"."""
    loops = tuple(Loop(f"d{k}", extent, k in axes) for k, extent in enumerate(source.shape))
    kept = tuple(loop.index for loop in loops if not loop.is_reduction)
    body = expr.apply(combiner, expr.arg(1, start.dtype), expr.arg(0, source.dtype))
    inputs = (Access(source, point(source.shape)),)
    return StructuredOp("linalg.generic", loops, inputs, (Access(start, kept),), (body,)).result


def in_range(access: Access) -> Expr:
    """Whether an access lies inside its tensor."""
    return expr.all_of(map(expr.within, access.indices, access.tensor.shape))


def fill(value: Tensor, shape: Sequence[int]) -> Tensor:
    """Repeat a tensor of rank 0."""
    return compute("linalg.fill", shape, [Access(value, ())], _same)


def reshape(source: Tensor, shape: Sequence[int]) -> Tensor:
    if tuple(shape) == source.shape:
        return source
    indices = delinearize(linearize(point(shape), shape), source.shape)
    return compute("tensor.reshape", shape, [Access(source, indices)], _same)


def transpose(source: Tensor, permutation: Sequence[int]) -> Tensor:
    """Axis `k` of the result is axis `permutation[k]` of the source."""
    shape = [source.shape[axis] for axis in permutation]
    indices = tuple(point(shape)[permutation.index(axis)] for axis in range(len(shape)))
    access = Access(source, indices)
    return compute("linalg.transpose", shape, [access], _same, permutation=tuple(permutation))


def pad(source: Tensor, low: Sequence[int], high: Sequence[int], value: Tensor) -> Tensor:
    """Surround the source with `value`, a tensor of rank 0. A negative amount crops."""
    shape = [a + extent + b for a, extent, b in zip(low, source.shape, high, strict=True)]
    access = Access(source, tuple(i - a for i, a in zip(point(shape), low, strict=True)))
    return compute(
        "tensor.pad",
        shape,
        [access, Access(value, ())],
        lambda inside, outside: expr.select(in_range(access), inside, outside),
        low=tuple(low),
        high=tuple(high),
    )


def extract_slice(
    source: Tensor, offsets: Sequence[int], sizes: Sequence[int], steps: Sequence[int]
) -> Tensor:
    """Take `sizes` elements from `offsets` on; a step may be negative."""
    indices = tuple(i * s + o for i, s, o in zip(point(sizes), steps, offsets, strict=True))
    attributes = {"offsets": tuple(offsets), "steps": tuple(steps)}
    return compute(
        "tensor.extract_slice", sizes, [Access(source, indices)], _same, (), **attributes
    )


def insert_slice(
    source: Tensor, destination: Tensor, offsets: Sequence[int], steps: Sequence[int]
) -> Tensor:
    """The destination with the source, of the same rank, written into it; steps are positive."""
    here = point(destination.shape)
    shifted = [i - offset for i, offset in zip(here, offsets, strict=True)]
    access = Access(source, tuple(i // step for i, step in zip(shifted, steps, strict=True)))
    on_step = [expr.within(i % step, 1) for i, step in zip(shifted, steps, strict=True)]
    return compute(
        "tensor.insert_slice",
        destination.shape,
        [access, Access(destination, here)],
        lambda new, old: expr.select(expr.all_of([in_range(access), *on_step]), new, old),
        offsets=tuple(offsets),
        steps=tuple(steps),
    )


def concat(sources: Sequence[Tensor], axis: int) -> Tensor:
    shape = list(sources[0].shape)
    shape[axis] = sum(source.shape[axis] for source in sources)
    here = point(shape)
    accesses, ends = [], [0]
    for source in sources:
        accesses.append(Access(source, (*here[:axis], here[axis] - ends[-1], *here[axis + 1 :])))
        ends.append(ends[-1] + source.shape[axis])

    def body(*parts: Expr) -> Expr:
        value = parts[-1]
        for part, end in zip(parts[-2::-1], ends[-2:0:-1], strict=True):
            value = expr.select(expr.within(here[axis], end), part, value)
        return value

    return compute("tensor.concat", shape, accesses, body, axis=axis)


def _same(value: Expr) -> Expr:
    return value
