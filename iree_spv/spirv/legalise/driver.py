"""Applies the rules until none applies.

A rule sees one operation whose operands are legal and gives what replaces it, which may need rules
in turn, or None. Afterwards values are i1, i32 and f32, or i64 and f64 where the target has them,
indices are plain arithmetic, and memory is reached through a `View`.
"""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from dataclasses import replace
from itertools import filterfalse
from typing import Any

from iree_spv.dtypes import DType
from iree_spv.errors import LimitError
from iree_spv.ir import semantics, verify
from iree_spv.ir.expr import Expr, apply, node, position
from iree_spv.ir.operations import Stage
from iree_spv.kernel import ir
from iree_spv.kernel.ir import Carried, For, If, Kernel, Let, MatrixStore, Statement, Store
from iree_spv.kernel.rounding import settle_rounding
from iree_spv.kernel.verify import verify_kernel
from iree_spv.spirv.legalise import casts, exponentials, floats, integers, registers
from iree_spv.spirv.legalise.indices import Indices, counter_variable
from iree_spv.spirv.legalise.memory import MemoryLegaliser
from iree_spv.spirv.machine import View
from iree_spv.target import Target

_LOADS = ("load", "matrix_load")
_ALWAYS_LEGAL = {"const", "held", "vector", "glsl", "reinterpret", *_LOADS}  # But for their type.
_ON_WORDS = {"addi", "subi", "muli", "andi", "ori", "xori", "shli", "shrui", "shrsi"}
_MOVES = ("select", "variable", "subgroup_broadcast", "subgroup_shuffle_xor")
_VECTOR_ARITHMETIC = ("addf", "mulf", "addi", "muli", "multiply_add")


def legalise(kernel: Kernel, target: Target) -> Kernel:
    kernel = settle_rounding(kernel)
    try:
        legal = replace(kernel, body=_Legaliser(kernel, target).block(kernel.body))
    except LimitError as error:
        raise LimitError(f"kernel {kernel.name}: {error}") from None
    if verify.is_enabled():
        verify_kernel(legal, Stage.MACHINE)
    return legal


class _Legaliser:
    def __init__(self, kernel: Kernel, target: Target) -> None:
        self.target = target
        self.native64 = "int64" in target.features
        self.indices = Indices(kernel)
        self.memory = MemoryLegaliser(kernel, target)
        self.done: dict[Expr, Expr] = {}

    def block(self, body: Sequence[Statement]) -> tuple[Statement, ...]:
        return tuple([legal for statement in body for legal in self.statement(statement)])

    def statement(self, statement: Statement) -> Iterator[Statement]:
        legal = self.legal
        match statement:
            case Let(value):
                yield from map(Let, registers.parts(legal(value)))
            case Store(buffer, offset, value, guard):
                for view, cell, part in self.memory.store(buffer, offset, legal(value)):
                    yield Store(view, legal(cell), legal(part), legal(guard))
            case MatrixStore(buffer, offset, value, stride, column_major, guard):
                length = value.shape[not column_major]
                view, cell, stride = self.memory.matrix(buffer, offset, stride, length)
                yield MatrixStore(
                    view, legal(cell), legal(value), stride, column_major, legal(guard)
                )
            case If(condition, then, otherwise):
                yield If(legal(condition), self.block(then), self.block(otherwise))
            case For():
                yield self.loop(statement)
            case _:
                yield statement

    def loop(self, loop: For) -> For:
        counter = counter_variable(loop.counter, loop.step)
        step = apply("addi", counter, self.legal(position(loop.step)))
        carried = [Carried(counter, self.legal(position(loop.start)), step)]
        body = self.block(loop.body)
        for value in loop.carried:
            whole = (value.variable, value.initial, value.update)
            parts = [registers.carried_parts(self.legal(each), self.native64) for each in whole]
            carried += [Carried(*map(self.legal, part)) for part in zip(*parts, strict=True)]
        stop = self.legal(position(loop.counter.extent))
        end = loop.end and self.legal(loop.end)
        return replace(loop, body=body, carried=tuple(carried), stop=stop, end=end)

    def legal(self, root: Expr) -> Expr:
        """Recurses only into replacements, which are shallow; long chains use the stack."""
        done = self.done
        if root in done:
            return done[root]
        stack = [root]
        while stack:
            old = stack.pop()
            if old in done:
                continue
            if old.op in _LOADS and not isinstance(old.attr[0], View):
                # Before its operand, while the index algebra can still divide the offset.
                done[old] = self.legal(self.memory.load(old))
                continue
            args: tuple[Any, ...] = tuple(map(done.get, old.args))
            if None in args:
                stack += (old, *filterfalse(done.__contains__, old.args))
                continue
            new = old if args == old.args else node(old.op, old.dtype, args, old.attr, old.shape)
            is_legal = new.op in _ALWAYS_LEGAL and new.dtype is not DType.f64
            if not is_legal and (replacement := self.rule(new)) is not None:
                new = self.legal(replacement)
            done[old] = done[new] = new
        return done[root]

    def rule(self, value: Expr) -> Expr | None:
        op = value.op
        if value.dtype is DType.f64 and "float64" not in self.target.features:
            raise LimitError(
                f"it computes in f64, which target {self.target.name} lacks: "
                "use f32 in the program, or a device with 64-bit floats"
            )
        if op == "matrix_map" and (body := self.legal(value.attr)) is not value.attr:
            return ir.matrix_map(body, value.args)
        if op == "multiply_add" and value.dtype is DType.f16:
            return registers.half_multiply_add(value)
        if op == "multiply_add" or len(value.shape) == 3:
            return None
        if op in _ON_WORDS and value.dtype is DType.i32:
            return None
        if op in ("position", "within"):
            return self.indices.rule(value)
        if op == "element":
            source = value.args[0]
            return ir.element(source, value.attr) if source.op == "vector" else None
        if op == "narrow":
            return registers.narrow(value.args[0])
        if op == "quick_exp":
            return exponentials.quick_exp(value.args[0])
        if op == "packed_dot":
            return registers.packed_dot(value, "integer_dot_product" in self.target.features)
        if value.shape and value.args and op in _MOVES:
            return registers.lane_by_lane(value)
        if op in _MOVES:
            return registers.move(value, self.native64)
        if value.shape and op in _VECTOR_ARITHMETIC:
            return None
        if op == "relaxed":
            return floats.rule(value) if value.dtype.bits == 16 and not value.shape else None
        if op in semantics.FLOAT_OPS or op == "cmpf":
            return floats.rule(value)
        if op in semantics.ARITHMETIC or op == "cmpi":
            return integers.rule(value, self.native64)
        if op in semantics.CASTS:
            return casts.rule(value, self.target)
        return None
