"""A tensor with the sign of its integers, and elementwise work on such values."""

from __future__ import annotations

import itertools
import math
import weakref
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from iree_spv import reference
from iree_spv.dtypes import Array, DType
from iree_spv.errors import InputError, RangeError
from iree_spv.frontend import extents
from iree_spv.frontend.layers.scalar import Scalar, computing_type, numpy_type, type_name
from iree_spv.ir import build, expr
from iree_spv.ir.expr import Expr
from iree_spv.ir.graph import (
    BARRIER,
    MAX_ELEMENTS,
    MAX_RANK,
    Constant,
    Graph,
    Input,
    Port,
    Result,
    Tensor,
)
from iree_spv.sizes import is_fixed, same, typical

MAX_TABLE = 1 << 22
_MAX_KNOWN = 1 << 25  # Points of one op that `known` evaluates.
# Or each trip of a loop would search all earlier ones for an argument.
_UNKNOWN: weakref.WeakSet[Tensor] = weakref.WeakSet()


@dataclass(frozen=True, eq=False)
class Value:
    """A tensor within the limits on rank and size. MLIR's integers have no sign; a user's do."""

    tensor: Tensor
    unsigned: bool = False

    def __post_init__(self) -> None:
        check_shape(self.shape)

    @property
    def shape(self) -> tuple[int, ...]:
        return self.tensor.shape

    @property
    def rank(self) -> int:
        return len(self.shape)

    @property
    def dtype(self) -> DType:
        return self.tensor.dtype

    @property
    def numpy(self) -> np.dtype[Any]:
        return numpy_type(self.dtype, self.unsigned)

    @property
    def type(self) -> str:
        return type_name(self.dtype, self.unsigned)

    def holding(self, tensor: Tensor) -> Value:
        """Another tensor with this value's sign."""
        return Value(tensor, self.unsigned)

    def filled(self, number: float, shape: Sequence[int] = ()) -> Value:
        """A constant of this value's type."""
        check_shape(shape)
        return self.holding(build.splat(expr.const(number, self.dtype), shape))

    def axis(self, axis: int) -> int:
        """The axis counted from the front; a negative one counts from the back."""
        require(-self.rank <= axis < self.rank, f"{self} has no axis {axis}")
        return axis % self.rank

    def axes(self, axes: Sequence[int]) -> list[int]:
        counted = [self.axis(axis) for axis in axes]
        require(len(set(counted)) == len(counted), f"the axes {list(axes)} name one axis twice")
        return counted

    def __repr__(self) -> str:
        return "x".join(map(str, (*self.shape, self.type)))


def require(condition: object, message: str) -> None:
    if not condition:
        raise InputError(message)


def check_shape(shape: Sequence[int]) -> None:
    require(len(shape) <= MAX_RANK, f"rank {len(shape)} exceeds the limit of {MAX_RANK}")
    size = 1
    for extent in shape:
        require(extent >= 0, f"the shape {list(shape)} has a negative extent")
        # A range must not reach 0. It is held to the limit once its ends are settled.
        size *= typical(extent) if extent else 1
    require(size <= MAX_ELEMENTS, f"the shape {list(shape)} exceeds {MAX_ELEMENTS} elements")


def check_table(size: int, what: str) -> None:
    """Call before an array that grows with a shape is worked out on the host."""
    if not is_fixed(size):
        raise RangeError(f"it works out {what} while compiling")
    limit = f"more than the limit of {MAX_TABLE:,}"
    require(size <= MAX_TABLE, f"{what} would take {size:,} numbers while compiling, {limit}")


def same_type(*values: Value | None) -> None:
    types = dict.fromkeys(value.type for value in values if value)
    require(len(types) <= 1, f"operands must have one type, not {' and '.join(types)}")


def constant(data: Array, name: str = "") -> Value:
    require(DType.of(data.dtype), f"arrays of {data.dtype} are not supported")
    return Value(build.constant(data, name), data.dtype.kind == "u")


def known(x: Value) -> Array | None:
    """The contents, if they depend on no argument of the program and are cheap to work out."""
    if isinstance(x.tensor, Constant) and is_fixed(*x.shape):
        return x.tensor.data.view(x.numpy)
    if not is_known(x):
        return None
    return reference.evaluate(Graph("", (), (Port("", x.tensor, x.unsigned),)), [])[0]


def decided(x: Value) -> Array | None:
    """As `known`, for numbers that decide a shape. If some are sizes, the array holds objects."""
    if not extents.holds_sizes(x.tensor):
        return known(x)
    measures = extents.elements(x.tensor)
    assert measures is not None
    numbers = (
        it.array.view(x.numpy).item() if it.op == "const" else extents.as_size(it)
        for it in measures
    )
    return np.fromiter(numbers, object).reshape(x.shape)


def of_sizes(numbers: Sequence[int], shape: Sequence[int], dtype: DType = DType.i64) -> Value:
    """A tensor of integers that may be run-time sizes."""
    measures = [extents.as_expr(number, dtype) for number in numbers]
    return Value(extents.from_elements(measures, shape, dtype))


def with_sizes_folded(x: Value) -> Value:
    """If small ops compute it from constants and sizes, the value as `decided` can read it."""
    found = extents.elements(x.tensor)
    return x.holding(extents.from_elements(found, x.shape, x.dtype)) if found else x


def is_known(x: Value) -> bool:
    found, seen = [x.tensor], set()
    for tensor in found:
        op = tensor.op if isinstance(tensor, Result) else None
        if (
            isinstance(tensor, Input)
            or tensor in _UNKNOWN
            or not is_fixed(*tensor.shape)
            or (op and (op.has_sizes or op.name == BARRIER))
            or (op and math.prod(loop.extent for loop in op.loops) > _MAX_KNOWN)
        ):
            _UNKNOWN.add(x.tensor)
            return False
        if op and op not in seen:
            seen.add(op)
            found += op.tensors
    return True


def broadcast_shapes(*shapes: Sequence[int]) -> tuple[int, ...]:
    """An axis with a range is not stretched where it is 1: it is 1 always, or equals the others."""
    try:
        return build.broadcast_shapes(*shapes)
    except ValueError:
        pass
    for column in itertools.zip_longest(*map(reversed, shapes), fillvalue=1):
        for a, b in itertools.combinations(sorted(set(column) - {1}, key=typical), 2):
            same(a, 1 if typical(a) == 1 != typical(b) else b)
    listed = " and ".join(str(list(shape)) for shape in shapes)
    raise InputError(f"the shapes {listed} do not broadcast together")


def apply(formula: Callable[..., Scalar], *values: Value, dtype: DType | None = None) -> Value:
    """One op that applies a formula to each element, broadcasting as NumPy does.

    The formula sees f16 and bf16 as f32. A float result is rounded to `dtype`, which by default is
    the type of the first float operand.
    """
    broadcast_shapes(*[value.shape for value in values])
    pairs = enumerate(values)
    result = formula(*[Scalar(expr.arg(k, v.dtype), v.unsigned).widened() for k, v in pairs])
    if result.dtype.is_float:
        floats = [value.dtype for value in values if value.dtype.is_float]
        result = result.to(dtype or next(iter(floats), result.dtype))

    def body(*_: Expr) -> Expr:
        return result.expr

    return Value(build.elementwise(body, *[value.tensor for value in values]), result.unsigned)


def cast(x: Value, dtype: DType, unsigned: bool = False) -> Value:
    if x.dtype is dtype:
        return Value(x.tensor, unsigned)
    return apply(lambda element: element.to(dtype, unsigned), x, dtype=dtype)


def widened(x: Value) -> Value:
    """The value in the type that sums of it are kept in."""
    return cast(x, computing_type(x.dtype), x.unsigned)
