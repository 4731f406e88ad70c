"""What a legal kernel is made of, beyond the kernel IR: the words between legaliser and emitter.

| op            | attr      | value                                                          |
|---------------|-----------|----------------------------------------------------------------|
| `builtin`     | its name  | an id of the invocation, subgroup or workgroup                 |
| `glsl`        | its name  | an instruction of GLSL.std.450, as the driver computes it      |
| `resize`      |           | an integer or a vector of them, cut or extended with zeros     |
| `reinterpret` |           | a 64-bit scalar as a vector of two words, or the reverse       |
| `high_product`|           | the upper 32 bits of an unsigned product                       |
| `pack_halves` |           | two f32 as the two f16 of a word, as the device rounds them    |
| `component`   |           | no value: the offset of (cell, lane) in an array of vectors    |
| `bit_field`   |           | no value: a store that keeps (these bits) and sets (those)     |

The first value that a legal loop carries is its counter.
"""

from __future__ import annotations

from dataclasses import dataclass

from iree_spv.dtypes import DType
from iree_spv.ir.expr import Expr, node
from iree_spv.kernel.ir import FlatArray


@dataclass(frozen=True)
class View(FlatArray):
    """The buffer of this name as `size` cells, each `width` scalars. Offsets count cells."""

    width: int


def glsl(name: str, *args: Expr) -> Expr:
    return node("glsl", args[0].dtype, args, name)


def pack_halves(low: Expr, high: Expr) -> Expr:
    return node("pack_halves", DType.i32, (low, high))


def builtin(name: str) -> Expr:
    return node("builtin", DType.i32, (), name)
