"""Multiply running values by their accumulators' `rescale`, in registers or in matrices."""

from __future__ import annotations

from iree_spv.ir import expr
from iree_spv.ir.expr import Expr
from iree_spv.kernel import ir
from iree_spv.kernel.ir import MatrixUse
from iree_spv.lower.accumulate import RegisterTile
from iree_spv.lower.fragments import locate
from iree_spv.lower.matrix import FragmentTile
from iree_spv.lower.memory import gather
from iree_spv.lower.scope import Scope
from iree_spv.lower.template import points


def rescaled(scope: Scope, tile: RegisterTile | FragmentTile, values: list[Expr]) -> list[Expr]:
    (accumulator,) = scope.dispatch.accumulators
    if accumulator.rescale is None:
        return values
    factor = scope.tiled(accumulator.rescale)
    if isinstance(tile, RegisterTile):
        source = scope.template(factor)
        factors = [gather([source(point) for point in group]) for group in tile.groups]
        return [expr.apply("mulf", *pair) for pair in zip(values, factors, strict=True)]
    # Which lane holds which row is the driver's secret. So the factors are loaded as a matrix too,
    # whose lines lie on top of each other.
    rows, columns = (axis.subloops[-1] for axis in scope.matrix_axes[:2])
    fragments = locate(scope, scope.bound(factor), rows, columns, MatrixUse.ACCUMULATOR)
    body = expr.apply("mulf", expr.arg(0, factor.dtype), expr.arg(1, factor.dtype))
    pairs = zip(values, points(tile.subloops), strict=True)
    return [ir.matrix_map(body, [value, fragments.load(point)]) for value, point in pairs]
