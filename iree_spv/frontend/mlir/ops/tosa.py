"""The one scalar op that TOSA's lowering to linalg leaves behind, in quantized networks."""

from __future__ import annotations

from collections.abc import Sequence

from iree_spv.dtypes import DType
from iree_spv.frontend.mlir.ops.scalar import elementwise
from iree_spv.frontend.mlir.site import Datum, Site, Table, require
from iree_spv.ir import expr
from iree_spv.ir.expr import Expr, apply

OPS = Table()


@OPS.reads("tosa.apply_scale", "%* ?( rounding_mode < &rounding_mode > )? {} : F", folds=True)
def _apply_scale(site: Site) -> Sequence[Datum]:
    """`value * multiplier >> shift` in 64 bits, rounded."""
    older = site.op.attributes.get("double_round")
    rounds_twice = older.value if isinstance(older, Expr) else older
    mode = site.word("rounding_mode", "DOUBLE_ROUND" if rounds_twice else "SINGLE_ROUND")
    require(mode in ("SINGLE_ROUND", "DOUBLE_ROUND"), "expected SINGLE_ROUND or DOUBLE_ROUND")
    operands, dtype = site.take_all(), site.type.dtype
    fits = len(operands) == 3 and not any(x.dtype.is_float for x in operands)
    require(fits and not dtype.is_float, "expected an integer value, multiplier, shift and result")

    def number(value: int) -> Expr:
        return expr.const(value, DType.i64)

    def compute(*given: Expr) -> Expr:
        value, multiplier, shift = (expr.convert(x, DType.i64) for x in given)
        half = apply("shrui", apply("shli", number(1), shift), number(1))
        total = apply("addi", apply("muli", value, multiplier), half)
        if mode == "DOUBLE_ROUND":
            away = expr.select(
                expr.compare("sge", value, number(0)), number(2**30), number(-(2**30))
            )
            is_long = expr.compare("sgt", shift, number(31))
            total = apply("addi", total, expr.select(is_long, away, number(0)))
        return expr.convert(apply("shrsi", total, shift), dtype)

    return elementwise(site, operands, [site.type], compute)
