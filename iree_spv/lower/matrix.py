"""Cooperative matrices: the innermost multiply-add works on fragments of the staged tiles."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import replace

from iree_spv.errors import ConfigError
from iree_spv.index import as_index
from iree_spv.ir import expr
from iree_spv.ir.expr import Expr
from iree_spv.kernel import ir
from iree_spv.kernel.ir import Barrier, Let, MatrixStore, MatrixUse, Statement
from iree_spv.lower.operands import Supply
from iree_spv.lower.results import write_results
from iree_spv.lower.scope import Scope
from iree_spv.lower.template import Point, points
from iree_spv.schedule.model import Role
from iree_spv.schedule.nest import Digit, TiledAxis, count, split
from iree_spv.schedule.verify import matrix_axes


class FragmentTile:
    """One accumulator matrix per unrolled point, held by the subgroup as a whole."""

    def __init__(self, scope: Scope, supplies: Sequence[Supply]) -> None:
        self.scope = scope
        nest = scope.nest
        tiled = {tuple(loop.name for loop in axis.loops): axis for axis in nest.axes}
        axes = matrix_axes(scope.dispatch, scope.schedule, scope.target)
        self.m, self.n, self.k = (tiled[axis.loops] for axis in axes)
        assert scope.dispatch.product
        self.left, self.right = (supplies[e.attr] for e in scope.dispatch.product.plain_operands)
        zeroed = self.left.zeroed & self.right.zeroed
        for axis in nest.reduction:
            if axis.guard is not expr.TRUE and axis.name not in zeroed:
                raise ConfigError(f"{axis.name} overhangs, so both operands must depend on it")
        self.digits = [d for axis in nest.parallel for d in axis.with_role(Role.REGISTER)]
        self.steps = [d for axis in nest.reduction for d in axis.with_role(Role.REGISTER)]

    def start(self) -> list[Expr]:
        zero = expr.const(0, self.scope.dispatch.running[0].dtype)
        shape = (self.m.digits[-1].size, self.n.digits[-1].size, MatrixUse.ACCUMULATOR)
        return [ir.matrix_splat(zero, shape) for _ in points(self.digits)]

    def step(self, values: list[Expr]) -> tuple[list[Statement], list[Expr]]:
        values = list(values)
        statements: list[Statement] = []
        for step in points(self.steps):
            for number, point in enumerate(points(self.digits)):
                left = self._load(self.left, self.m, self.k, MatrixUse.A, point | step)
                right = self._load(self.right, self.k, self.n, MatrixUse.B, point | step)
                values[number] = ir.matrix_multiply_add(left, right, values[number])
                statements.append(Let(values[number]))
        return statements, values

    def finish(self, values: list[Expr]) -> list[Statement]:
        """A lane's share of a matrix is opaque, so each goes through shared memory."""
        scope, nest = self.scope, self.scope.nest
        sides = [self.m.digits[-1], self.n.digits[-1]]
        area, lanes = sides[0].size * sides[1].size, nest.subgroup_size or 1
        if area % lanes:
            raise ConfigError(f"a fragment of {area} elements does not divide among {lanes} lanes")
        buffer = scope.shared("fragments", values[0].dtype, nest.workgroup_size // lanes * area)
        start = nest.subgroup * area
        step = Digit("fragment.step", Role.REGISTER, area // lanes)
        in_axis_order = [digit for digit in nest.with_role(Role.FRAGMENT) if digit in sides]
        share = split(step.index * lanes + nest.lane, in_axis_order)
        each_lane = replace(scope, ids={**scope.ids, **share})
        offset = start + count(sides).substitute(share)
        statements: list[Statement] = []
        for point, value in zip(points(self.digits), values, strict=True):
            version = scope.fresh()
            places = [point | own for own in points([step])]
            offsets = [offset.substitute({step.name: as_index(p[step.name])}) for p in places]
            sums = [ir.load(buffer, expr.position(o), 1, version) for o in offsets]
            statements += [
                MatrixStore(buffer, expr.position(start), value, sides[1].size),
                Barrier(),
            ]
            statements += write_results(each_lane, places, [sums], True, [*self.digits, step])
            statements.append(Barrier())
        return statements

    def _load(
        self, supply: Supply, rows: TiledAxis, columns: TiledAxis, use: MatrixUse, point: Point
    ) -> Expr:
        stage = supply.stage
        assert stage is not None
        by_row, by_column = stage.stride(rows.local), stage.stride(columns.local)
        if 1 not in (by_row, by_column):
            raise ConfigError("a staged tile must lie along a fragment's rows or columns")
        corner = {rows.digits[-1].name: 0, columns.digits[-1].name: 0, **point}
        offset = self.scope.place(stage.offset).substitute(
            {n: as_index(v) for n, v in corner.items()}
        )
        shape = (rows.digits[-1].size, columns.digits[-1].size, use)
        stride = max(by_row, by_column)
        return ir.matrix_load(
            stage.buffer, expr.position(offset), shape, stride, by_row == 1, stage.version
        )
