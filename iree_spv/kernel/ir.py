"""The kernel IR: what one invocation does, as six kinds of statement over interned expressions.

Expressions have no effects. Each is evaluated once, before the first statement that needs it, and
as far outside the loops as its operands allow; a `Let` fixes an order. The exception is a read of
memory that the kernel writes, which is evaluated where it is first needed and never moved.

Offsets count elements. Every access that is evaluated must be in range: the lowering clamps what
it cannot prove. The index variables are those of enclosing loops and the built-ins below.

Indices, loops, storage buffers and the workgroup count may have run-time sizes.
"""

from __future__ import annotations

import enum
from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import TypeAlias

from iree_spv.dtypes import DType
from iree_spv.index import Index, Variable, round_up
from iree_spv.ir.expr import TRUE, Expr, node

WORKGROUP_IDS = ("workgroup.x", "workgroup.y", "workgroup.z")
INVOCATION_ID = "invocation.id"  # Within the workgroup.
SUBGROUP_ID = "subgroup.id"  # Only in kernels with a `subgroup_size`, like the next.
LANE_ID = "lane.id"
VECTOR_BYTES = 16  # The widest access that a GPU does in one instruction.


class Space(enum.Enum):
    INPUT = "input"  # A storage buffer that is only read.
    OUTPUT = "output"  # A storage buffer that is only written.
    SCRATCH = "scratch"  # A storage buffer in which an invocation reads only what it wrote itself.
    SHARED = "shared"
    PRIVATE = "private"  # Each invocation has its own, and reads and writes it as scalars of f32.

    __hash__ = object.__hash__  # Enum's own is written in Python, and every load hashes one.


class MatrixUse(enum.IntEnum):
    """The part that a cooperative matrix plays, numbered as in SPIR-V."""

    A = 0
    B = 1
    ACCUMULATOR = 2


@dataclass(frozen=True)
class FlatArray:
    """A flat array. A storage buffer's binding is padded to a multiple of 16 bytes."""

    name: str  # An ASCII identifier, unique within the kernel.
    dtype: DType
    size: int
    space: Space
    # A shared array whose memory this one reuses. A write to either spoils all of the other.
    overlays: str | None = field(default=None, kw_only=True)
    # Whether masked points may read elements that nobody has written, and discard them.
    may_be_unset: bool = field(default=False, kw_only=True)

    @property
    def size_bytes(self) -> int:
        return round_up(self.size * self.dtype.itemsize, VECTOR_BYTES)

    def __str__(self) -> str:
        return self.name


@dataclass(frozen=True)
class Let:
    """Evaluate the expression now, unless that has happened."""

    value: Expr


@dataclass(frozen=True)
class Store:
    """Write a scalar, or a vector at a multiple of its length, where `guard` holds.

    The value is evaluated by every invocation; only the write is conditional.
    """

    buffer: FlatArray
    offset: Expr
    value: Expr
    guard: Expr = TRUE


@dataclass(frozen=True)
class MatrixStore:
    """The subgroup writes a matrix, its rows or columns `stride` apart, if `guard` holds in it."""

    buffer: FlatArray
    offset: Expr
    value: Expr
    stride: int
    column_major: bool = False
    guard: Expr = TRUE


@dataclass(frozen=True)
class Carried:
    """A `variable` that starts as `initial` and becomes `update` after each trip, all at once.

    After the loop it holds its last value.
    """

    variable: Expr
    initial: Expr
    update: Expr


@dataclass(frozen=True)
class For:
    """`for counter in range(start, counter.extent, step)`, the same for the whole workgroup."""

    counter: Variable
    start: Index
    step: int
    body: tuple[Statement, ...]
    carried: tuple[Carried, ...] = ()
    stop: Expr | None = None  # Once it is legalised: the counter's extent.
    end: Expr | None = None  # An index or a carried i32. The loop also ends once it is reached.


@dataclass(frozen=True)
class If:
    """A choice that is the same for the whole workgroup. No value leaves it."""

    condition: Expr
    then: tuple[Statement, ...]
    otherwise: tuple[Statement, ...] = ()


@dataclass(frozen=True)
class Barrier:
    """Wait for the workgroup, or just the subgroup, and see its writes to shared memory."""

    in_subgroup: bool = False


Statement: TypeAlias = Let | Store | MatrixStore | For | If | Barrier
RELAXABLE = ("addf", "subf", "mulf")


@dataclass(frozen=True)
class Kernel:
    """A compute shader. Binding `k` of descriptor set 0 is `buffers[k]`."""

    name: str  # An ASCII identifier.
    comment: tuple[str, ...]  # Lines for the header: any text.
    buffers: tuple[FlatArray, ...]
    shared: tuple[FlatArray, ...]
    workgroup_size: int
    workgroup_count: tuple[int, int, int]
    subgroup_size: int | None  # Set if the kernel needs full subgroups of just this size.
    body: tuple[Statement, ...]
    is_amplified: bool = False  # Whether the last digit of what it stores matters.
    is_inexact: bool = False  # Whether that of all its dividends is arbitrary.
    is_family: bool = False  # Its sizes come in one more binding, and not as push constants.
    private: tuple[FlatArray, ...] = ()

    @property
    def arrays(self) -> tuple[FlatArray, ...]:
        return self.buffers + self.shared + self.private


def statements(body: Sequence[Statement]) -> list[Statement]:
    """Every statement, nested ones included."""
    found: list[Statement] = []
    for statement in body:
        found.append(statement)
        if type(statement) is For:
            found += statements(statement.body)
        elif type(statement) is If:
            found += statements(statement.then + statement.otherwise)
    return found


def shared_bytes(arrays: Sequence[FlatArray]) -> int:
    hosts = [array.name for array in arrays if not array.overlays]
    return sum(max(a.size_bytes for a in arrays if host in (a.name, a.overlays)) for host in hosts)


def variable(name: str, dtype: DType, shape: tuple[int, ...] = ()) -> Expr:
    """A value that a loop carries; the name is an identifier, and one loop alone carries it."""
    return node("variable", dtype, (), name, shape)


def load(buffer: FlatArray, offset: Expr, width: int = 1, version: int = 0) -> Expr:
    """Read a scalar, or a vector at a multiple of its length.

    Reads of shared memory on two sides of a barrier differ in `version`, so they never merge.
    """
    return node("load", buffer.dtype, (offset,), (buffer, version), (width,) if width > 1 else ())


def vector(elements: Sequence[Expr]) -> Expr:
    """A vector of 2 or 4 scalars of any type, or of as many narrow ones as fill 8 or 16 bytes.

    Only f32 and i32 vectors are carried by loops or computed with, and only by `addf`, `mulf`,
    `addi`, `muli` and `multiply_add`. That last also takes f16 vectors.
    """
    return node("vector", elements[0].dtype, tuple(elements), None, (len(elements),))


def element(source: Expr, number: int) -> Expr:
    if source.op == "vector":
        return source.args[number]
    return node("element", source.dtype, (source,), number)


def multiply_add(left: Expr, right: Expr, addend: Expr) -> Expr:
    """`left * right + addend` in f32 or on f16 vectors, fused or not, whichever is faster."""
    return node("multiply_add", addend.dtype, (left, right, addend), None, addend.shape)


def relaxed(value: Expr) -> Expr:
    """An operation of `RELAXABLE` that the driver may fuse with another, or reorder."""
    return node("relaxed", value.dtype, value.args, value.op, value.shape)


def narrow(value: Expr) -> Expr:
    """An f32 as f16, rounded as the device likes. Denormals may become zero."""
    return node("narrow", DType.f16, (value,))


def quick_exp(value: Expr) -> Expr:
    """The device's own exponential of an f32 up to 0, good to about 2**-16 of the result."""
    return node("quick_exp", DType.f32, (value,))


def packed_dot(left: Expr, right: Expr) -> Expr:
    """The i32 dot product of two vectors of four signed i8."""
    return node("packed_dot", DType.i32, (left, right))


def subgroup_broadcast(value: Expr, lane: int) -> Expr:
    """The scalar that one lane of the subgroup has."""
    return node("subgroup_broadcast", value.dtype, (value,), lane)


def subgroup_shuffle_xor(value: Expr, mask: int) -> Expr:
    """The scalar of the lane whose number is this lane's, exclusive-or `mask`."""
    return node("subgroup_shuffle_xor", value.dtype, (value,), mask)


def matrix_splat(value: Expr, shape: tuple[int, int, MatrixUse]) -> Expr:
    """A cooperative matrix of (rows, columns, use), full of one `const`."""
    return node("matrix_splat", value.dtype, (value,), None, shape)


def matrix_load(
    buffer: FlatArray,
    offset: Expr,
    shape: tuple[int, int, MatrixUse],
    stride: int,
    column_major: bool,
    version: int,
) -> Expr:
    """The subgroup reads a matrix; rows, or columns, lie `stride` apart."""
    attr = (buffer, version, stride, column_major)
    return node("matrix_load", buffer.dtype, (offset,), attr, shape)


def matrix_convert(matrix: Expr, dtype: DType) -> Expr:
    """Floats widened, or rounded to nearest even on a target with `round_to_even16`."""
    return (
        matrix
        if matrix.dtype is dtype
        else node("matrix_convert", dtype, (matrix,), None, matrix.shape)
    )


def matrix_map(body: Expr, matrices: Sequence[Expr]) -> Expr:
    """A scalar `body` at each element, with `arg(k)` from `matrices[k]`; all have one type."""
    if body.op == "arg":
        return matrices[int(body.attr)]
    return node("matrix_map", body.dtype, tuple(matrices), body, matrices[0].shape)


def matrix_multiply_add(left: Expr, right: Expr, addend: Expr) -> Expr:
    """`left @ right + addend`, in the addend's type; integers are signed."""
    return node("matrix_multiply_add", addend.dtype, (left, right, addend), None, addend.shape)
