"""Makes the order of evaluation explicit.

Afterwards every expression but a constant or a carried variable has a `Let`, after those of its
operands and before its first use, as far outside the loops as it can go without leaving an arm of
an `If`. A loop's updates are evaluated by the end of its body. No `Store` has a guard: guarded
stores stand alone in an `If`, which is then the one kind that may differ between invocations.
"""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass, field, replace

from iree_spv.ir.expr import FALSE, TRUE, Expr
from iree_spv.kernel.ir import (
    Barrier,
    For,
    If,
    Kernel,
    Let,
    MatrixStore,
    Space,
    Statement,
    Store,
)


def place(kernel: Kernel) -> Kernel:
    return replace(kernel, body=_Placer().block(kernel.body, _Level(floor=0)))


def reads_written(value: Expr) -> bool:
    return value.op in ("load", "matrix_load") and value.attr[0].space is not Space.INPUT


@dataclass
class _Level:
    floor: int  # The outermost depth that work may move to from here.
    statements: list[Statement] = field(default_factory=list)
    values: list[Expr] = field(default_factory=list)
    open_branch: int | None = None  # Where the guarded stores are that the next one may join.


class _Placer:
    def __init__(self) -> None:
        self.levels: list[_Level] = []
        self.depths: dict[Expr, int] = {}  # Of the values that are available now.
        self.counter_depths: dict[str, int] = {}

    def block(
        self, body: Sequence[Statement], level: _Level, results: Sequence[Expr] = ()
    ) -> tuple[Statement, ...]:
        self.levels.append(level)
        for statement in body:
            self.statement(statement, level)
        self.evaluate(*results)
        for value in self.levels.pop().values:
            self.depths.pop(value, None)  # Loops that follow each other may share a counter.
        return tuple(level.statements)

    def statement(self, statement: Statement, level: _Level) -> None:
        depth = len(self.levels)
        match statement:
            case Let(value):
                return self.evaluate(value)
            case Store() | MatrixStore() if statement.guard is not TRUE:
                return self.guarded_store(statement, level)
            case Store() | MatrixStore():
                self.evaluate(statement.value, statement.offset)
            case If(condition, then, otherwise):
                self.evaluate(condition)
                arms = [self.block(arm, _Level(floor=depth)) for arm in (then, otherwise)]
                statement = If(condition, *arms)
            case For(counter=counter, carried=carried, stop=stop, end=end):
                variables = [value.variable for value in carried]
                bounds = [it for it in (stop, end) if it and it not in variables]
                self.evaluate(*[value.initial for value in carried], *bounds)
                self.depths.update(dict.fromkeys(variables, depth))
                self.counter_depths[counter.name] = depth
                inner = _Level(level.floor, values=variables.copy())
                body = self.block(statement.body, inner, [value.update for value in carried])
                statement = replace(statement, body=body)
                self.depths.update(dict.fromkeys(variables, depth - 1))
                level.values += variables
            case Barrier():
                pass
        level.statements.append(statement)
        level.open_branch = None

    def guarded_store(self, store: Store | MatrixStore, level: _Level) -> None:
        if store.guard is FALSE:
            return
        self.evaluate(store.value, store.offset, store.guard)
        stores: tuple[Statement, ...] = (replace(store, guard=TRUE),)
        if level.open_branch is not None:
            branch, *since = level.statements[level.open_branch :]
            assert isinstance(branch, If)
            # Joining delays the earlier stores, which a read of shared memory might notice.
            noticed = any(
                isinstance(s, Store) and s.buffer.space is not Space.OUTPUT for s in branch.then
            )
            noticed = noticed and any(isinstance(s, Let) and reads_written(s.value) for s in since)
            if branch.condition is store.guard and not noticed:
                del level.statements[level.open_branch]
                stores = branch.then + stores
        level.open_branch = len(level.statements)
        level.statements.append(If(store.guard, stores))

    def evaluate(self, *roots: Expr) -> None:
        depths, scopes = self.depths, self.levels
        floor = scopes[-1].floor
        stack = list(roots[::-1])
        while stack:
            value = stack.pop()
            if value in depths:
                continue
            depth, waiting = floor, False
            for operand in value.args[::-1]:
                known = depths.get(operand)
                if known is None:
                    stack += (operand,) if waiting else (value, operand)
                    waiting = True
                elif known > depth:
                    depth = known
            if waiting:
                continue
            if value.op == "const":
                depths[value] = 0
                continue
            if not value.args:
                depth = max(depth, self.leaf_depth(value))
            elif reads_written(value):
                depth = len(scopes) - 1
            depths[value] = depth
            scopes[depth].values.append(value)
            scopes[depth].statements.append(Let(value))

    def leaf_depth(self, leaf: Expr) -> int:
        assert leaf.op != "variable", f"{leaf.attr} is used where no loop has set it"
        if leaf.op not in ("position", "within"):
            return 0
        index = leaf.attr if leaf.op == "position" else leaf.attr[0]
        return max((self.counter_depths.get(name, 0) for name in index.variables), default=0)
