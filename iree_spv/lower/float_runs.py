"""Products of bytes in f32, for drivers whose integer vectors are slow. The sums stay exact."""

from __future__ import annotations

from collections.abc import Sequence

from iree_spv.dtypes import DType
from iree_spv.ir import expr
from iree_spv.ir.expr import Expr
from iree_spv.ir.product import Product
from iree_spv.kernel import ir
from iree_spv.lower.memory import gather
from iree_spv.lower.template import Point, Source
from iree_spv.target import Target

_RUN = 2**24 // 128**2  # f32 holds every integer up to 2**24, so this many products add up exactly.


def has_float_runs(product: Product, target: Target) -> bool:
    is_bytes = product.stored is DType.i8 and product.dtype is DType.i32
    return is_bytes and target.has_quirk("slow_integers")


def add_float_runs(
    factors: Sequence[Source],
    groups: Sequence[Sequence[Point]],
    steps: Sequence[Point],
    totals: list[Expr],
) -> list[Expr]:
    """Sum the steps in f32, a run at a time, and add each run to the i32 `totals`.

    Each group of points is one vector. Returns the values made, in the order of the code.
    """
    made = []
    for number, group in enumerate(groups):
        for first in range(0, len(steps), _RUN):
            sums = []
            for point in group:
                run = expr.const(0, DType.f32)
                for step in steps[first : first + _RUN]:
                    left, right = (expr.convert(f({**point, **step}), DType.f32) for f in factors)
                    made.append(run := ir.multiply_add(left, right, run))
                sums.append(expr.convert(run, DType.i32))
            totals[number] = expr.apply("addi", totals[number], gather(sums))
            made.append(totals[number])
    return made
