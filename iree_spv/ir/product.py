"""Sums of products: the one matcher, and what it tells rewrites, rules and the lowering.

    total += guard ? left * right : 0
    left   = left.guard ? widen(operand) - zero_point : 0        # and right likewise

Convolutions and matrix products of every type have this form. The loops are not looked at; see
`classify` for those.
"""

from __future__ import annotations

from dataclasses import dataclass, replace

from iree_spv.dtypes import DType
from iree_spv.ir import expr
from iree_spv.ir.expr import TRUE, Expr
from iree_spv.ir.graph import StructuredOp
from iree_spv.ir.reduction import Reduction, match_reduction

MAX_HALF_RUN = 32  # The most products that `Product.half_runs` lets a kernel add up in f16.

_MULTIPLY = {"addf": "mulf", "addi": "muli"}
_WIDENINGS = ("extf", "extsi", "extui")


@dataclass(frozen=True)
class Multiplicand:
    """One side of the multiplication. If it is no operand's element, only `value` says anything."""

    value: Expr  # What is multiplied, in the type of the sum.
    operand: Expr | None = None  # The `arg` that it is made from, in its stored type.
    unsigned: bool = False  # Whether the operand is widened by zero extension.
    zero_point: Expr | None = None  # What is subtracted from it, in the type of the sum.
    guard: Expr = TRUE  # Where this fails, the value is zero. It depends on the loops alone.

    @property
    def plain(self) -> Expr | None:
        """The operand, if the value is just that: a float or a signed integer, perhaps widened."""
        is_plain = not self.unsigned and self.zero_point is None and self.guard is TRUE
        return self.operand if is_plain else None


@dataclass(frozen=True)
class Product:
    """A sum of products."""

    left: Multiplicand
    right: Multiplicand
    guard: Expr = TRUE  # Where this fails, the step adds nothing.
    # Whether short runs of steps may be multiplied and added in f16, each run then joining the f32
    # total. Both multiplicands are then f16 operands.
    half_runs: bool = False

    @property
    def dtype(self) -> DType:
        """The type of the sum."""
        return self.left.value.dtype

    @property
    def sides(self) -> tuple[Multiplicand, Multiplicand]:
        return self.left, self.right

    @property
    def plain_operands(self) -> tuple[Expr, ...]:
        """Both `arg`s if both sides are plain, as matrix units and packed dot products need."""
        left, right = self.left.plain, self.right.plain
        return (left, right) if left and right else ()

    @property
    def stored(self) -> DType | None:
        """The type in which both plain operands are stored, if there is one."""
        types = {operand.dtype for operand in self.plain_operands}
        return types.pop() if len(types) == 1 else None


def match_product(reduction: Reduction, op: StructuredOp | None = None) -> Product | None:
    """The reduction as a sum of products. `op`, which it comes from, gives the precision."""
    term, guard = reduction.term, TRUE
    while term.op == "select" and reduction.identity in term.args[1:]:
        condition, term, otherwise = term.args
        if term is reduction.identity:
            condition, term = expr.apply("xori", condition, TRUE), otherwise
        guard = expr.all_of([guard, condition])
    if term.op != _MULTIPLY.get(reduction.combiner):
        return None
    product = Product(_multiplicand(term.args[0]), _multiplicand(term.args[1]), guard)
    if op and op.precision == "f16-fast" and product.dtype is DType.f32:
        return replace(product, half_runs=product.stored is DType.f16)
    return product


def product_of(op: StructuredOp) -> Product | None:
    """The op's one result as a sum of products, if it is one and only the loops decide its guard.

    A guard on data would see what a rewrite does to the operands.
    """
    if len(op.outputs) != 1:
        return None
    total = expr.arg(len(op.inputs), op.result.dtype)
    reduction = match_reduction(op.body[0], total, (total,))
    product = match_product(reduction, op) if reduction else None
    return product if product and not reads_data(product.guard) else None


def _multiplicand(value: Expr) -> Multiplicand:
    inner, guard, zero_point = value, TRUE, None
    widenings: list[str] = []
    while inner.op != "arg":
        if inner.op in _WIDENINGS and (not widenings or inner.op == widenings[-1]):
            widenings.append(inner.op)
            inner = inner.args[0]
        elif inner.op == "subi" and zero_point is None and not widenings:
            inner, zero_point = inner.args
        elif zero_point is None and _is_zeroed_by_position(inner):
            inner, guard = inner.args[1], expr.all_of([guard, inner.args[0]])
        else:
            return Multiplicand(value)
    return Multiplicand(value, inner, "extui" in widenings, zero_point, guard)


def _is_zeroed_by_position(value: Expr) -> bool:
    is_zeroed = value.op == "select" and value.args[2] is expr.const(0, value.dtype)
    return is_zeroed and not reads_data(value.args[0])


def reads_data(value: Expr) -> bool:
    """Whether the value depends on more than the loops."""
    return any(e.op in ("arg", "extract", "read", "element_of") for e in expr.walk([value]))
