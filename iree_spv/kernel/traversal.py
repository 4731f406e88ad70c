"""The expressions of a kernel's statements: listed, or replaced."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from dataclasses import replace
from typing import Any, TypeVar

from iree_spv.index import Variable
from iree_spv.ir import expr
from iree_spv.ir.expr import Expr
from iree_spv.kernel.ir import (
    Carried,
    For,
    If,
    Kernel,
    Let,
    MatrixStore,
    Statement,
    Store,
    statements,
)

Part = TypeVar("Part", bound=Statement | Carried)


def expressions(statement: Statement) -> list[Expr]:
    """Those of the statement itself, and not of its body."""
    if isinstance(statement, Let):
        return [statement.value]
    carried = statement.carried if isinstance(statement, For) else ()
    parts = (statement, *carried)
    return [field for part in parts for field in vars(part).values() if isinstance(field, Expr)]


def resized(kernel: Kernel, size: Callable[[int], int]) -> Kernel:
    """The kernel with each run-time size replaced, as by `sizes.typical`."""
    arrays = {it: replace(it, size=size(it.size)) for it in kernel.buffers}

    def change(e: Expr) -> Expr | None:
        if e.op in ("load", "matrix_load"):
            buffer, *rest = e.attr
            return expr.node(e.op, e.dtype, e.args, (arrays.get(buffer, buffer), *rest), e.shape)
        return None if e.args else expr.resized([e], size)[0]

    roots = [e for statement in statements(kernel.body) for e in expressions(statement)]
    new = dict(zip(roots, expr.transform(roots, change), strict=True))

    def moved(statement: Statement) -> Statement:
        match statement:
            case Store(buffer) | MatrixStore(buffer):
                return replace(statement, buffer=arrays.get(buffer, buffer))
            case For(counter, start, step, body):
                return replace(
                    statement,
                    counter=Variable(counter.name, size(counter.extent)),
                    start=start.resized(size),
                    step=size(step),
                    body=tuple(map(moved, body)),
                )
            case If(condition, then, otherwise):
                return If(condition, tuple(map(moved, then)), tuple(map(moved, otherwise)))
        return statement

    x, y, z = map(size, kernel.workgroup_count)
    body = tuple(map(moved, map_expressions(kernel.body, new.__getitem__)))
    return replace(kernel, buffers=tuple(arrays.values()), workgroup_count=(x, y, z), body=body)


def map_expressions(body: Sequence[Part], change: Callable[[Expr], Expr]) -> tuple[Part, ...]:
    """The statements with each of their expressions changed, in nested ones too."""

    def changed(name: str, field: Any) -> Any:
        if name in ("body", "carried", "then", "otherwise"):
            return map_expressions(field, change)
        return change(field) if isinstance(field, Expr) else field

    def mapped(it: Any) -> Any:
        if isinstance(it, Let) and change(it.value) is it.value:
            return it
        return type(it)(**{k: changed(k, v) for k, v in vars(it).items()})

    return tuple(map(mapped, body))
