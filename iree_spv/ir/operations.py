"""Every operation that an `Expr` can have: its stages, operands and attribute.

A new operation gets a row here; `verify` refuses any other. `semantics` gives the meaning of the
scalar ones, and the module that builds each of the others says more of it.
"""

from __future__ import annotations

import enum
from dataclasses import dataclass
from types import NoneType
from typing import Protocol, runtime_checkable

from iree_spv.dtypes import DType
from iree_spv.index import Index
from iree_spv.ir import semantics
from iree_spv.ir.expr import Expr
from iree_spv.ir.graph import Tensor


class Stage(enum.Flag):
    """The forms that a program goes through."""

    GRAPH = enum.auto()  # The body of a `StructuredOp`.
    GROUP = enum.auto()  # Fused ops, before tensors have storage.
    DISPATCH = enum.auto()
    TEMPLATE = enum.auto()  # Within the lowering, before unrolling.
    KERNEL = enum.auto()
    MACHINE = enum.auto()  # A legalised kernel.


@runtime_checkable
class Memory(Protocol):
    """What this package knows of `kernel.ir.FlatArray`."""

    name: str
    dtype: DType
    size: int


@dataclass(frozen=True)
class Operation:
    stages: Stage
    operands: int | None  # None for any number.
    attribute: type | tuple[type, ...] = NoneType  # Of `attr`, or of each of its items.


_FUSED = Stage.GROUP | Stage.DISPATCH | Stage.TEMPLATE
_LOWERED = Stage.TEMPLATE | Stage.KERNEL | Stage.MACHINE
_ANY = Stage.GRAPH | _FUSED | _LOWERED

OPERATIONS: dict[str, Operation] = {
    # Scalar operations, with the names and meanings of MLIR's arith and math.
    **{name: Operation(_ANY, count) for name, (count, _) in semantics.ARITHMETIC.items()},
    **{name: Operation(_ANY, 1) for name in semantics.CASTS},
    "cmpf": Operation(_ANY, 2, str),  # By this predicate.
    "cmpi": Operation(_ANY, 2, str),
    "select": Operation(_ANY, 3),
    # Leaves and reads, built by ir/expr.py.
    "const": Operation(_ANY, 0, int),  # The literal with these bits.
    "position": Operation(~Stage.MACHINE, 0, Index),  # The index, as i32.
    "within": Operation(~Stage.MACHINE, 0, (Index, int)),  # Whether 0 <= index < extent.
    "arg": Operation(Stage.GRAPH | _FUSED, 0, int),  # An operand's element: inputs, then outputs.
    "extract": Operation(Stage.GRAPH, None, int),  # A table's element at indices, clamped.
    # Built by flow/.
    "element_of": Operation(Stage.GROUP, None, Tensor),  # The tensor's element at indices.
    "accumulator": Operation(_FUSED, 0, int),  # The running or final value of that reduction.
    "read": Operation(Stage.DISPATCH | Stage.TEMPLATE, 1, int),  # A slot's element at an offset.
    # Built by lower/memory.py.
    "fetch": Operation(Stage.TEMPLATE, 1, (Memory, int)),  # A `load`, perhaps out of range.
    "pick": Operation(Stage.TEMPLATE, 2),  # An `element` whose number unrolling will fix.
    # Built by kernel/ir.py.
    "variable": Operation(_LOWERED, 0, str),  # The value of that name that a loop carries.
    "load": Operation(_LOWERED, 1, (Memory, int)),  # From a buffer and its version, at an offset.
    "vector": Operation(_LOWERED, None),
    "element": Operation(_LOWERED, 1, int),  # That component of a vector.
    "multiply_add": Operation(_LOWERED, 3),
    "relaxed": Operation(_LOWERED, 2, str),  # That operation, which a driver may fuse or reorder.
    "narrow": Operation(_LOWERED, 1),
    "quick_exp": Operation(_LOWERED, 1),
    "packed_dot": Operation(_LOWERED, 2),
    "subgroup_broadcast": Operation(_LOWERED, 1, int),  # From that lane.
    "subgroup_shuffle_xor": Operation(_LOWERED, 1, int),  # From the lane at that mask.
    "matrix_splat": Operation(_LOWERED, 1),
    # From a buffer and its version, with a stride, and whether it is column-major.
    "matrix_load": Operation(_LOWERED, 1, (Memory, int, int, bool)),
    "matrix_multiply_add": Operation(_LOWERED, 3),
    "matrix_convert": Operation(_LOWERED, 1),
    "matrix_map": Operation(_LOWERED, None, Expr),  # This body at each element of the matrices.
    # Built by spirv/legalise.
    "held": Operation(Stage(0), None),  # A value as its 32-bit words; legalising removes it.
    "builtin": Operation(Stage.MACHINE, 0, str),  # An id of the invocation, subgroup or workgroup.
    "push_constant": Operation(Stage.MACHINE, 0, int),  # That run-time size, modulo 2**32.
    "glsl": Operation(Stage.MACHINE, None, str),  # An instruction of GLSL.std.450.
    "resize": Operation(Stage.MACHINE, 1),  # Integers, cut or extended with zeros.
    "reinterpret": Operation(Stage.MACHINE, 1),  # The same bits as another type and shape.
    "high_product": Operation(Stage.MACHINE, 2),  # The upper 32 bits of an unsigned product.
    "pack_halves": Operation(Stage.MACHINE, 2),  # Two f32 as a word, as the device rounds to f16.
    "component": Operation(Stage.MACHINE, 2),  # As an offset: (cell, lane) of an array of vectors.
    "bit_field": Operation(Stage.MACHINE, 2),  # As a stored value: (bits to keep, bits to set).
}
