"""Decides where the last digit of float arithmetic matters, before a kernel is emitted or run.

It matters where a step, such as a floor, a comparison or a cast to an integer, can magnify it, and
where a program counts on it, as in `(x + 2**23) - 2**23`. The graph tells whether that happens
in a later kernel. There a division, a square root or an fma is corrected, and a sum or product
stays as it is, which the emitter marks `NoContraction`. Elsewhere those become `relaxed`: the mark
costs fused multiply-adds, and through MoltenVK a call each.
"""

from __future__ import annotations

import math
from collections import defaultdict
from collections.abc import Container, Iterable, Sequence
from dataclasses import replace

from iree_spv.dtypes import DType
from iree_spv.ir import semantics
from iree_spv.ir.expr import Expr, node, walk
from iree_spv.ir.steps import APPROXIMATE, steps_among
from iree_spv.kernel import ir
from iree_spv.kernel.corrections import fused_multiply_add, rounded_quotient, rounded_root
from iree_spv.kernel.ir import For, Kernel, MatrixStore, Space, Store
from iree_spv.kernel.traversal import expressions, map_expressions

_SUMS = ("addf", "subf")
_CORRECTED = ("divf", "sqrt", "fma")
_SETTLED = {*ir.RELAXABLE, *_CORRECTED}


def settle_rounding(kernel: Kernel) -> Kernel:
    statements = ir.statements(kernel.body)
    roots = [root for statement in statements for root in expressions(statement)]
    nodes = list(walk(roots))
    mappings = [e for e in nodes if isinstance(e.attr, Expr)]  # A scalar body over matrices.
    if mappings:
        nodes = list(walk([*(e.attr for e in mappings), *roots]))
    ops = {e.op for e in nodes}
    if ops.isdisjoint(_SETTLED):
        return kernel
    sources = _Sources(statements, mappings)
    amplified = sources.results if kernel.is_amplified else []
    strict = sources.behind([*amplified, *steps_among(nodes, roots), *_cancelling(nodes)])
    # The caller may take a step on what is stored, unless that is approximate anyway.
    results = [] if ops.isdisjoint(_CORRECTED) else sources.results
    stored = sources.behind(results, stops=APPROXIMATE)
    stored_as_is = sources.behind(results, stops=semantics.FLOAT_OPS.keys() - {"sqrt"})
    approximate: set[Expr] = set()
    done: dict[Expr, Expr] = {}  # Only those that change.
    for old in nodes:
        if old.op in APPROXIMATE or not approximate.isdisjoint(old.args):
            approximate.add(old)
        is_mapping = isinstance(old.attr, Expr)
        if old.op not in _SETTLED and not is_mapping and done.keys().isdisjoint(old.args):
            continue
        args = tuple(map(done.get, old.args, old.args))
        attr = done.get(old.attr, old.attr) if is_mapping else old.attr
        is_same = args == old.args and attr is old.attr
        new = old if is_same else node(old.op, old.dtype, args, attr, old.shape)
        matters = old in strict or (old in stored and old not in approximate)
        if old.op == "divf" and matters and not any(map(_is_special, args)):
            if old in strict or not kernel.is_inexact:
                new = rounded_quotient(*args)
        elif old.op == "fma" and matters and old.dtype is DType.f32:
            new = fused_multiply_add(*args)
        elif old.op == "sqrt" and old.dtype is DType.f32:
            if old in strict or old in stored_as_is:
                new = rounded_root(*args)
        elif old.op in ir.RELAXABLE and old not in strict and not any(map(_is_special, args)):
            new = ir.relaxed(new)
        if new is not old:
            done[old] = new
    return replace(kernel, body=map_expressions(kernel.body, lambda e: done.get(e, e)))


class _Sources:
    """Where values come from: operands, a loop's earlier trips, and the kernel's own arrays."""

    def __init__(self, statements: Sequence[ir.Statement], mappings: Sequence[Expr]) -> None:
        self.results: list[Expr] = []
        self._given: defaultdict[object, list[Expr]] = defaultdict(list)
        for mapping in mappings:
            self._given[mapping].append(mapping.attr)
            for element in (e for e in walk([mapping.attr]) if e.op == "arg"):
                self._given[element].append(mapping.args[element.attr])
        for statement in statements:
            if isinstance(statement, Store | MatrixStore):
                is_read = statement.buffer.space in (Space.SHARED, Space.PRIVATE)
                values = self._given[statement.buffer] if is_read else self.results
                values.append(statement.value)
            elif isinstance(statement, For):
                for value in statement.carried:
                    self._given[value.variable] += (value.initial, value.update)

    def behind(self, values: Iterable[Expr], stops: Container[str] = ()) -> set[Expr]:
        """The values and all that they are computed from, but not through these operations."""
        found, stack = set(), list(values)
        while stack:
            value = stack.pop()
            if value not in found and value.op not in stops:
                found.add(value)
                key = value.attr[0] if value.op in ("load", "matrix_load") else value
                stack += (*value.args, *self._given.get(key, ()))
        return found


def _cancelling(nodes: Sequence[Expr]) -> list[Expr]:
    """Operations that algebra would simplify, and so change by much more than a last digit.

    They are `(x + y) - x`, `(x + c) - d` and `(x * c) * d` for constants, and `a*b - c*d`.
    """
    terms: dict[Expr, int] = {}  # Of each sum, as a set of bits. All constants share bit 0.
    found = []

    def terms_of(value: Expr) -> int:
        return 1 if value.op == "const" else terms.setdefault(value, 2 << len(terms))

    def has_constant(value: Expr) -> bool:
        return any(operand.op == "const" for operand in value.args)

    for e in nodes:
        if e.op not in _SETTLED and e.op != "negf":
            continue
        products = [operand for operand in e.args if operand.op == "mulf"]
        if e.op == "negf":
            terms[e] = terms_of(e.args[0])
        elif e.op in _SUMS:
            left, right = map(terms_of, e.args)
            terms[e] = left | right
            if left & right or (len(products) == 2 and not any(map(has_constant, products))):
                found.append(e)
        elif e.op == "mulf" and has_constant(e) and any(map(has_constant, products)):
            found.append(e)
    return found


def _is_special(value: Expr) -> bool:
    """A constant zero, infinity or NaN, with which an optimiser would drop the operation."""
    return value.op == "const" and not 0 < abs(value.value) < math.inf
