"""Cooperative matrices: the innermost multiply-add works on fragments of the operands' tiles."""

from __future__ import annotations

from collections.abc import Sequence

from iree_spv.errors import ConfigError
from iree_spv.ir import expr
from iree_spv.ir.expr import Expr
from iree_spv.kernel import ir
from iree_spv.kernel.ir import Let, MatrixUse, Statement
from iree_spv.lower import matrix_results
from iree_spv.lower.combine import is_spread
from iree_spv.lower.fragments import locate
from iree_spv.lower.operands import OperandReader
from iree_spv.lower.scope import Scope
from iree_spv.lower.template import points
from iree_spv.schedule.model import Role


class FragmentTile:
    """One accumulator matrix per unrolled point, held by the subgroup as a whole."""

    def __init__(self, scope: Scope, readers: Sequence[OperandReader]) -> None:
        self.scope = scope
        nest, product = scope.nest, scope.dispatch.product
        assert product
        m, n, k = (axis.subloops[-1] for axis in scope.matrix_axes)
        left, right = (readers[operand.attr] for operand in product.plain_operands)
        for axis in nest.reduction:
            if axis.guard is not expr.TRUE and axis.name not in left.zeroed & right.zeroed:
                raise ConfigError(
                    f"{axis.name} overhangs, so both operands must be zero there: stage or pack "
                    "them, and let the tiles of a halo's taps divide"
                )
        self.left = locate(scope, left.fetched, m, k, MatrixUse.A)
        self.right = locate(scope, right.fetched, k, n, MatrixUse.B)
        self.shape = (m.size, n.size, MatrixUse.ACCUMULATOR)
        self.subloops = [d for axis in nest.parallel for d in axis.with_role(Role.REGISTER)]
        self.steps = [d for axis in nest.reduction for d in axis.with_role(Role.REGISTER)]
        initial = scope.dispatch.accumulators[0].initial
        self.starts_at_initial = initial.op == "const" and not is_spread(nest)
        self.first = initial if self.starts_at_initial else expr.const(0, initial.dtype)

    def start(self) -> list[Expr]:
        return [ir.matrix_splat(self.first, self.shape) for _ in points(self.subloops)]

    def step(self, values: list[Expr]) -> tuple[list[Statement], list[Expr]]:
        """Equal loads merge, so a halo's fragment serves every output row and tap that meets it."""
        values = list(values)
        statements: list[Statement] = []
        for step in points(self.steps):
            for number, point in enumerate(points(self.subloops)):
                left, right = self.left.load(point | step), self.right.load(point | step)
                values[number] = ir.matrix_multiply_add(left, right, values[number])
                statements.append(Let(values[number]))
        return statements, values

    def finish(self, values: list[Expr]) -> list[Statement]:
        in_matrix = self.scope.schedule.in_matrix
        write = matrix_results.in_matrices if in_matrix else matrix_results.through_shared_memory
        return write(self.scope, self.subloops, values, not self.starts_at_initial)
