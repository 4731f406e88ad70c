"""The accumulators of an invocation's register tile, and one unrolled step of the reduction."""

from __future__ import annotations

from collections.abc import Sequence
from functools import partial
from typing import Protocol

from iree_spv.dtypes import DType
from iree_spv.ir import expr
from iree_spv.ir.expr import Expr
from iree_spv.ir.product import Multiplicand, Product
from iree_spv.kernel import ir
from iree_spv.kernel.ir import Let, Statement
from iree_spv.lower import float_runs, halves, rolled, separable, stationary, swaps
from iree_spv.lower.combine import combine_across_invocations, is_spread
from iree_spv.lower.memory import gather
from iree_spv.lower.operands import OperandReader
from iree_spv.lower.results import by_place, result_value, write_results
from iree_spv.lower.scope import Scope
from iree_spv.lower.template import Point, Source, points
from iree_spv.schedule.model import Role
from iree_spv.schedule.nest import UNROLLED, Subloop
from iree_spv.schedule.tiling import QUAD


class Accumulation(Protocol):
    """The innermost work of a kernel, on a flat list of running values."""

    def start(self) -> list[Expr]: ...

    def step(self, values: list[Expr]) -> tuple[list[Statement], list[Expr]]: ...

    def finish(self, values: list[Expr]) -> list[Statement]: ...


class RegisterTile:
    """One value per accumulator and unrolled point; sums of products hold them as vectors."""

    def __init__(self, scope: Scope, readers: Sequence[OperandReader]) -> None:
        self.scope, self.readers = scope, readers
        dispatch, nest = scope.dispatch, scope.nest
        product = dispatch.product
        self.product = product if product and product.dtype in _PRODUCT_TYPES else None
        self.held = subloops = [d for axis in nest.parallel for d in axis.with_role(*UNROLLED)]
        in_vectors = self.product and not scope.schedule.chain
        vectors = [subloop for subloop in subloops if subloop.role is Role.VECTOR and in_vectors]
        lanes = list(points(vectors[-1:]))
        others = [subloop for subloop in subloops if subloop not in vectors[-1:]]
        self.groups = [
            [point | lane for lane in lanes[first : first + _SUM_WIDTH]]
            for point in points(others)
            for first in range(0, len(lanes), _SUM_WIDTH)
        ]
        self.steps = [subloop for axis in nest.reduction for subloop in axis.with_role(*UNROLLED)]
        self.operands: dict[Expr, Source] = {
            expr.arg(k, operand.value.dtype): reader.element
            for k, (operand, reader) in enumerate(zip(dispatch.operands, readers, strict=True))
        }
        kept = stationary.operands_of(scope)
        self.stationary = {
            side: stationary.keep(scope, side.plain.attr, self._factor(side, narrow=False))
            for side in (self.product.sides if self.product else ())
            if side.plain and side.plain.attr in kept
        }

    def start(self) -> list[Expr]:
        dispatch = self.scope.dispatch
        initial = [accumulator.initial for accumulator in dispatch.accumulators]
        if is_spread(self.scope.nest):  # The initial value must count once: it joins at the end.
            initial = [form.identity for form in dispatch.reductions or ()]
        sources = [self.scope.template(self.scope.tiled(it), None, self.held) for it in initial]
        return [gather([source(p) for p in group]) for group in self.groups for source in sources]

    def step(self, values: list[Expr]) -> tuple[list[Statement], list[Expr]]:
        values = list(values)
        made = self._add_products(self.product, values) if self.product else self._update(values)
        return [Let(value) for value in made], values

    def finish(self, values: list[Expr]) -> list[Statement]:
        statements, totals = self._combined(values)
        is_pending = is_spread(self.scope.nest)
        return statements + rolled.write_in_trips(self.scope, self._places, totals, is_pending)

    def totals(self, values: list[Expr]) -> tuple[list[Statement], dict[Expr, Source]]:
        """Each accumulator's final value at each unrolled point, for a later pass to use.

        The statements include the pass's own stores.
        """
        scope, (statements, rows) = self.scope, self._combined(values)
        running = scope.dispatch.running
        sources = {own: by_place(self._places, row) for own, row in zip(running, rows, strict=True)}
        finals = []
        for own in running:
            final = scope.template(
                result_value(scope, own, is_spread(scope.nest)), sources, self.held
            )
            row = [final(place) for place in self._places]
            statements += map(Let, row)
            finals.append(row)
        statements += write_results(scope, self._places, finals, False)
        return statements, {
            e: by_place(self._places, it) for e, it in zip(running, finals, strict=True)
        }

    @property
    def _places(self) -> list[dict[str, int]]:
        return [point for group in self.groups for point in group]

    def _combined(self, values: list[Expr]) -> tuple[list[Statement], list[list[Expr]]]:
        """Each accumulator at each place, over all the invocations that shared the reduction."""
        count = len(self.scope.dispatch.accumulators)
        if len(self.groups[0]) > 1:
            values = [ir.element(value, k) for value in values for k in range(value.shape[0])]
        totals = [values[k::count] for k in range(count)]
        is_shared = is_spread(self.scope.nest)
        return combine_across_invocations(self.scope, totals) if is_shared else ([], totals)

    def _update(self, values: list[Expr]) -> list[Expr]:
        """Any body. In a tile's overhang the accumulators are left alone."""
        scope, dispatch = self.scope, self.scope.dispatch
        if found := separable.separate(scope, self.operands, self._places, self.steps):
            values[:] = [expr.apply("addf", *pair) for pair in zip(values, found[1], strict=True)]
            return found[0] + values
        count, current = len(dispatch.accumulators), list(dispatch.running)
        sources = self.operands | {
            own: partial(lambda k, _: current[k], k) for k, own in enumerate(dispatch.running)
        }
        inside = expr.all_of(axis.guard for axis in scope.nest.reduction)
        updates = [
            scope.template(expr.select(inside, scope.tiled(a.update), own), sources)
            for a, own in zip(dispatch.accumulators, dispatch.running, strict=True)
        ]
        made = []
        for number, step in self._order(self.steps):
            place = slice(number * count, (number + 1) * count)
            current[:] = values[place]
            values[place] = [update({**self.groups[number][0], **step}) for update in updates]
            made += values[place]
        return made

    def _add_products(self, product: Product, values: list[Expr]) -> list[Expr]:
        has_pairs = len(self.groups[0]) > 1 and bool(self.steps)
        if has_pairs and halves.has_half_runs(self.scope.dispatch, self.scope.target):
            factors = [self._factor(side, narrow=True) for side in product.sides]
            return halves.add_runs(factors, self.groups, list(points(self.steps)), values)
        if float_runs.has_float_runs(product, self.scope.target):
            factors = [self._factor(side, narrow=True) for side in product.sides]
            return float_runs.add_float_runs(factors, self.groups, list(points(self.steps)), values)
        dotted = self._dotted_subloop(product)
        kept = [it.element for it in self.stationary.values()]  # First: a product overwrites it.
        moving = [side for side in product.sides if side not in self.stationary]
        factors = kept + [self._factor(side, narrow=dotted is not None) for side in moving]
        left, right = factors[0], factors[-1]
        quad = list(points([dotted] if dotted else []))
        made = []
        for number, step in self._order(
            [subloop for subloop in self.steps if subloop is not dotted]
        ):
            places = [{**point, **step} for point in self.groups[number]]
            if dotted:
                quads = [[gather([f(p | q) for q in quad]) for f in (left, right)] for p in places]
                term = gather([ir.packed_dot(*pair) for pair in quads])
                values[number] = expr.apply("addi", values[number], term)
            else:
                a, b = (gather([source(p) for p in places]) for source in (left, right))
                values[number] = _multiply_add(a, b, values[number])
            made.append(values[number])
        return made

    def _order(self, subloops: Sequence[Subloop]) -> list[tuple[int, Point]]:
        """Each group with each unrolled step of the reduction, in the order of the code."""
        numbers, steps = range(len(self.groups)), list[Point](points(subloops))
        if swapped := swaps.swapped_subloop(self.scope):
            steps = swaps.by_load(swapped, steps) if self.stationary else steps
            steps = [swaps.in_lane_order(self.scope, swapped, step) for step in steps]
        # Beside a stationary factor, short chains leave all that they need in registers.
        length = 1 if not self.scope.schedule.chain else QUAD if self.stationary else len(steps)
        chains = [steps[first : first + length] for first in range(0, len(steps), length)]
        return [(number, step) for chain in chains for number in numbers for step in chain]

    def _factor(self, factor: Multiplicand, narrow: bool) -> Source:
        """A factor that is zero in the overhang. Both must be, since 0 * inf is not 0."""
        operand = factor.plain
        zeroed = self.readers[operand.attr].zeroed if operand else frozenset()
        inside = expr.all_of(a.guard for a in self.scope.nest.reduction if a.name not in zeroed)
        value = operand if operand and narrow else self.scope.tiled(factor.value)
        if value is operand and inside is expr.TRUE:
            return self.operands[value]
        masked = expr.select(inside, value, expr.const(0, value.dtype))
        return self.scope.template(masked, self.operands)

    def _dotted_subloop(self, product: Product) -> Subloop | None:
        """A vector of four along the reduction, if one packed dot product can take it."""
        if "integer_dot_product" in self.scope.target.features and product.stored is DType.i8:
            return next((d for d in self.steps if d.role is Role.VECTOR and d.size == 4), None)
        return None


_SUM_WIDTH = 4  # The longest vector of SPIR-V.
_PRODUCT_TYPES = (DType.f32, DType.i32)


def _multiply_add(left: Expr, right: Expr, addend: Expr) -> Expr:
    if addend.dtype.is_float:
        return ir.multiply_add(left, right, addend)
    return expr.apply("addi", addend, expr.apply("muli", left, right))
