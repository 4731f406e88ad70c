"""What "f16-fast" changes in a kernel: short runs of products, and the rounding of its results.

In "f16" too, attention's exponentials are the device's own.
"""

from __future__ import annotations

from collections.abc import Sequence

from iree_spv.dtypes import DType
from iree_spv.flow.dispatch import Dispatch
from iree_spv.index import ceil_div
from iree_spv.ir import expr
from iree_spv.ir.expr import Expr
from iree_spv.ir.product import MAX_HALF_RUN
from iree_spv.kernel import ir
from iree_spv.lower.memory import gather
from iree_spv.lower.template import Point, Source
from iree_spv.target import Target


def has_half_runs(dispatch: Dispatch, target: Target) -> bool:
    return bool(dispatch.product and dispatch.product.half_runs and "float16" in target.features)


def add_runs(
    factors: Sequence[Source],
    groups: Sequence[Sequence[Point]],
    steps: Sequence[Point],
    totals: list[Expr],
) -> list[Expr]:
    """Sum the steps in f16, in runs of about equal length, and add each run to the f32 `totals`.

    Each group of points is one vector. Returns the values made, in the order of the code.
    """
    length = ceil_div(len(steps), ceil_div(len(steps), MAX_HALF_RUN))
    made = []
    for first in range(0, len(steps), length):
        runs = [gather([expr.const(0, DType.f16)] * len(group)) for group in groups]
        for step in steps[first : first + length]:
            for number, group in enumerate(groups):
                left, right = (gather([factor({**p, **step}) for p in group]) for factor in factors)
                runs[number] = ir.multiply_add(left, right, runs[number])
            made += runs
        for number, run in enumerate(runs):
            wide = [expr.convert(ir.element(run, k), DType.f32) for k in range(run.shape[0])]
            totals[number] = expr.apply("addf", totals[number], gather(wide))
        made += totals
    return made


def with_quick_rounding(dispatch: Dispatch, target: Target) -> Dispatch:
    """Round results to f16 by the device's conversion, which may flush denormals.

    Where it may also round towards zero, adding half of f16's last place and cutting the bits
    below it leaves it nothing to round, and ties go away from zero. That takes four instructions,
    and rounding to even on the bits fourteen.
    """
    if not has_half_runs(dispatch, target) or target.features >= {"round_to_even16", "denormals16"}:
        return dispatch

    def masked(value: Expr, mask: int) -> Expr:
        bits = expr.apply(
            "andi", expr.cast("bitcast", value, DType.i32), expr.const(mask, DType.i32)
        )
        return expr.cast("bitcast", bits, DType.f32)

    def quick(e: Expr) -> Expr | None:
        if (e.op, e.dtype) != ("truncf", DType.f16) or e.args[0].dtype is not DType.f32:
            return None
        if "round_to_even16" in target.features:
            return ir.narrow(e.args[0])
        power_of_two = masked(e.args[0], 0xFF800000)
        raised = ir.multiply_add(power_of_two, expr.const(2.0**-11, DType.f32), e.args[0])
        return ir.narrow(masked(raised, 0xFFFFE000))

    return dispatch.map_expressions(lambda e: expr.transform([e], quick)[0])


def with_quick_exponentials(view: Dispatch, whole: Dispatch) -> Dispatch:
    """For a pass of attention, whose weights are rounded to f16 at once.

    An exact exponential takes 25 instructions, which is more than all else that a score needs.
    """
    is_half = whole.block_loops and whole.product and whole.product.stored is DType.f16
    if not is_half or whole.is_amplified:
        return view

    def quick(e: Expr) -> Expr | None:
        is_weight = (
            e.op == "exp" and e.args[0].op == "subf" and e.args[0].args[1].op == "accumulator"
        )
        return ir.quick_exp(e.args[0]) if is_weight else None

    return view.map_expressions(lambda e: expr.transform([e], quick)[0])
