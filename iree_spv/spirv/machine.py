"""What a legal kernel is made of, beyond the kernel IR; `ir/operations.py` lists its operations.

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


def push_constant(size: int) -> Expr:
    return node("push_constant", DType.i32, (), size)
