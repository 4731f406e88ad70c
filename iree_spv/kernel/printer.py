"""Prints a kernel as a loop nest, in the order in which it is evaluated."""

from __future__ import annotations

from collections.abc import Iterator, Sequence

from iree_spv.ir.expr import Expr
from iree_spv.kernel.ir import Barrier, For, If, Kernel, Let, MatrixStore, Statement, Store
from iree_spv.kernel.placement import place


def format_kernel(kernel: Kernel) -> str:
    subgroups = f" in subgroups of {kernel.subgroup_size}" if kernel.subgroup_size else ""
    grid = " x ".join(map(str, kernel.workgroup_count))
    lines = [f"// {line}" for text in kernel.comment for line in text.splitlines()]
    lines.append(f"kernel {kernel.name}: {grid} workgroups of {kernel.workgroup_size}{subgroups}")
    lines += [f"  {b.space.value} {b}: {b.size} x {b.dtype}" for b in kernel.arrays]
    return "\n".join([*lines, *_Printer().block(place(kernel).body)]) + "\n"


class _Printer:
    def __init__(self) -> None:
        self.names: dict[Expr, str] = {}

    def name(self, value: Expr) -> str:
        match value.op:
            case "const":
                return str(value.array)
            case "position" | "variable":
                return str(value.attr)
            case "within":
                return f"0 <= {value.attr[0]} < {value.attr[1]}"
        return self.names.setdefault(value, f"%{len(self.names)}")

    def block(self, body: Sequence[Statement]) -> Iterator[str]:
        return (f"  {line}" for statement in body for line in self.statement(statement))

    def statement(self, statement: Statement) -> Iterator[str]:
        name = self.name
        match statement:
            case Let(value) if value.args:
                kind = "x".join(map(str, (*value.shape[:2], value.dtype)))
                yield f"{name(value)} = {self.operation(value)} : {kind}"
            case Store(buffer, offset, value):
                yield f"{buffer}[{name(offset)}] = {name(value)}"
            case MatrixStore(buffer, offset, value, stride, column_major):
                layout = f"{'column ' * column_major}stride {stride}"
                yield f"{buffer}[{name(offset)}, {layout}] = {name(value)}"
            case Barrier(in_subgroup):
                yield "subgroup " * in_subgroup + "barrier"
            case If(condition, then, otherwise):
                yield f"if {name(condition)}:"
                yield from self.block(then)
                yield from ["else:", *self.block(otherwise)] if otherwise else []
            case For(counter, start, step, body, carried, end=end):
                yield from (f"{name(each.variable)} = {name(each.initial)}" for each in carried)
                early = f" while {counter} < {name(end)}" if end else ""
                yield f"for {counter} in range({start}, {counter.extent}, {step}){early}:"
                yield from self.block(body)
                yield from (f"  next {name(c.variable)} = {name(c.update)}" for c in carried)

    def operation(self, value: Expr) -> str:
        operands = ", ".join(map(self.name, value.args))
        if value.op == "load":
            return f"{value.attr[0]}[{operands}]"
        if value.op == "matrix_load":
            buffer, _, stride, column_major = value.attr
            return f"{buffer}[{operands}, {'column ' * column_major}stride {stride}]"
        return f"{value.op}{'' if value.attr is None else f'<{value.attr}>'}({operands})"
