"""Builds a structured op whose body reaches for values and tables outside its own operands."""

from __future__ import annotations

import itertools
from collections.abc import Sequence

from iree_spv.dtypes import DType
from iree_spv.frontend import sizes
from iree_spv.frontend.mlir import integers
from iree_spv.index import maximum, minimum
from iree_spv.ir import build, expr
from iree_spv.ir.expr import Expr
from iree_spv.ir.graph import Access, Constant, Empty, Loop, StructuredOp, Tensor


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
        if isinstance(value, Constant) and not sizes.varies(value):
            return element(value, ())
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
        if tracer := sizes.TRACER.get(None):
            indices = [self._at_this_size(index, tracer) for index in indices]
        # Printed MLIR clamps every index of a gather, and must read back as it was printed.
        is_printed = {index.op for index in indices} - {"const"} == {"minsi"}
        found = [] if is_printed else [integers.as_position(x, self.loops) for x in indices]
        positions = [position for position in found if position is not None]
        if len(positions) == len(indices):
            pairs = zip(positions, table.shape, strict=True)
            clamped = tuple(minimum(maximum(index, 0), extent - 1) for index, extent in pairs)
            return self._capture(Access(table, clamped))
        return expr.extract(self.tables.setdefault(table, len(self.tables)), table.dtype, indices)

    def growing_loops(self, tracer: sizes.Tracer) -> dict[str, sizes.Size]:
        """The extents of the loops that grow with the image."""
        return {
            index.name: extent
            for access in self.inputs + self.outputs
            for index, extent in zip(access.indices, tracer.extents(access.tensor), strict=True)
            if index.name and extent.varies
        }

    def _at_this_size(self, index: Expr, tracer: sizes.Tracer) -> Expr:
        """The index with numbers for the sizes in it, so that it can fold.

        That would hide what `min(i, 1079)` does to larger images. So it is first computed at the
        ends of its loops, where each clamp must fall alike at every size.
        """
        given = {x: it[0] for at, x in self.captured.items() if (it := tracer.contents(at.tensor))}
        if any(x.op in ("arg", "extract") and x not in given for x in expr.walk([index])):
            return index  # A gather, of which nothing folds.
        extents = {x.name: sizes.Size.of(x.extent) for x in self.loops} | self.growing_loops(tracer)
        counters = [x for x in expr.walk([index]) if x.op == "position"]
        ends = [(sizes.Size.of(0), extents[str(x.index)] - 1) for x in counters]
        for corner in itertools.product(*ends):
            tracer.check(index, given | dict(zip(counters, corner, strict=True)))
        numbers = {x: expr.const(float(size.value), x.dtype) for x, size in given.items()}
        return expr.substitute([index], values=numbers)[0]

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
    sizes.check_read(constant)
    bits = constant.data.view(constant.dtype.unsigned_numpy)[tuple(position)]
    return expr.from_bits(int(bits), constant.dtype)
