"""The expressions of a kernel's statements: listed, or replaced."""

from __future__ import annotations

from collections.abc import Callable, Iterator, Sequence
from typing import Any, TypeVar

from iree_spv.ir.expr import Expr
from iree_spv.kernel.ir import Carried, For, Statement

Part = TypeVar("Part", bound=Statement | Carried)


def expressions(statement: Statement) -> Iterator[Expr]:
    """Those of the statement itself, and not of its body."""
    carried = statement.carried if isinstance(statement, For) else ()
    for part in (statement, *carried):
        yield from (field for field in vars(part).values() if isinstance(field, Expr))


def map_expressions(body: Sequence[Part], change: Callable[[Expr], Expr]) -> tuple[Part, ...]:
    """The statements with each of their expressions changed, in nested ones too."""

    def changed(name: str, field: Any) -> Any:
        if name in ("body", "carried", "then", "otherwise"):
            return map_expressions(field, change)
        return change(field) if isinstance(field, Expr) else field

    return tuple(type(it)(**{k: changed(k, v) for k, v in vars(it).items()}) for it in body)
