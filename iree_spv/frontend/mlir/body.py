"""Builds a structured op whose body reaches for values and tables outside its own operands."""

from __future__ import annotations

from collections.abc import Sequence

from iree_spv.dtypes import DType
from iree_spv.frontend import extents, integers
from iree_spv.index import maximum, minimum
from iree_spv.ir import build, expr
from iree_spv.ir.expr import Expr
from iree_spv.ir.graph import Access, Constant, Empty, Loop, StructuredOp, Tensor
from iree_spv.sizes import is_fixed


class Body:
    """An op under construction. What the body captures is added to its inputs and tables."""

    def __init__(
        self, loops: Sequence[Loop], inputs: Sequence[Access], outputs: Sequence[Access]
    ) -> None:
        self.loops, self.inputs, self.outputs = tuple(loops), tuple(inputs), tuple(outputs)
        operands = self.inputs + self.outputs
        self.arguments = [expr.arg(k, access.tensor.dtype) for k, access in enumerate(operands)]
        self.captured: dict[Access, Expr] = {}
        self.tables: dict[Tensor, int] = {}

    @staticmethod
    def filling(shape: Sequence[int], dtypes: Sequence[DType], *inputs: Access) -> Body:
        """The body of an op that makes new tensors of one shape, element by element."""
        outputs = [Access(Empty(tuple(shape), dtype), build.point(shape)) for dtype in dtypes]
        return Body(build.parallel_loops(shape), inputs, outputs)

    def index(self, number: int) -> Expr:
        """The value of `linalg.index`."""
        return expr.cast("extsi", expr.position(self.loops[number].index), DType.index)

    def scalar(self, value: Tensor | Expr) -> Expr:
        """A value of the body, or one of rank 0 from outside it."""
        if isinstance(value, Expr):
            return value
        if isinstance(value, Constant):
            return element(value, ())
        if extents.holds_sizes(value) and (found := extents.elements(value)):
            return found[0]
        return self._capture(Access(value, ()))

    def _capture(self, access: Access) -> Expr:
        number = len(self.arguments) + len(self.captured)
        return self.captured.setdefault(access, expr.arg(number, access.tensor.dtype))

    def extract(self, table: Tensor, indices: Sequence[Expr]) -> Expr:
        """Positions that follow from the loops alone make a plain access, which can be fused."""
        if not indices:
            return self.scalar(table)
        if table.size == 0:
            return expr.const(0, table.dtype)
        # Printed MLIR clamps every index of a gather, and must read back as it was printed.
        is_printed = {index.op for index in indices} - {"const"} == {"minsi"}
        is_printed = is_printed and is_fixed(*table.shape)
        found = [] if is_printed else [integers.as_position(x, self.loops) for x in indices]
        positions = [position for position in found if position is not None]
        if len(positions) == len(indices):
            pairs = zip(positions, table.shape, strict=True)
            clamped = tuple(minimum(maximum(index, 0), extent - 1) for index, extent in pairs)
            return self._capture(Access(table, clamped))
        return expr.extract(self.tables.setdefault(table, len(self.tables)), table.dtype, indices)

    def always(self, condition: Expr) -> bool | None:
        """Whether the condition holds at every point; None if the data decides."""
        if integers.is_proven(condition):
            return True
        # An output changes as the op runs, so it counts as data.
        outputs = [Access(Empty((), access.tensor.dtype), ()) for access in self.outputs]
        operands = (*self.inputs, *outputs, *self.captured)
        values = integers.tabulate(condition, self.loops, operands, tuple(self.tables))
        return None if values is None else bool(values.all())

    def finish(self, name: str, results: Sequence[Expr]) -> StructuredOp:
        inputs = self.inputs + tuple(self.captured)
        if self.captured:
            count = len(self.inputs)
            order = [*self.arguments[:count], *self.captured.values(), *self.arguments[count:]]
            renumbered = {old: expr.arg(k, old.dtype) for k, old in enumerate(order)}
            results = expr.substitute(results, values=renumbered)
        body, tables = tuple(results), tuple(self.tables)
        return StructuredOp(name, self.loops, inputs, self.outputs, body, tables)


def element(constant: Constant, position: Sequence[int]) -> Expr:
    bits = constant.data.view(constant.dtype.unsigned_numpy)[tuple(position)]
    return expr.from_bits(int(bits), constant.dtype)
