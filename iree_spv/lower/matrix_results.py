"""The epilogue of a matrix kernel.

Which elements of a matrix a lane holds is the driver's secret. So the epilogue either needs no
element's position and stays in the matrices, or the sums pass through shared memory, from which
each lane takes whole vectors of the result.
"""

from __future__ import annotations

import math
from collections.abc import Sequence
from dataclasses import replace
from functools import reduce

from iree_spv.dtypes import DType
from iree_spv.errors import ConfigError
from iree_spv.flow.stage import Write, reads
from iree_spv.index import Index, as_index, ceil_div
from iree_spv.ir import expr
from iree_spv.ir.expr import Expr
from iree_spv.kernel import ir
from iree_spv.kernel.ir import VECTOR_BYTES, Barrier, MatrixUse, Statement
from iree_spv.lower.combine import spread_subloops
from iree_spv.lower.fragments import Fragments, locate
from iree_spv.lower.memory import fetch, vector_width
from iree_spv.lower.results import result_value, write_results
from iree_spv.lower.scope import Scope
from iree_spv.lower.template import points
from iree_spv.schedule.model import Role
from iree_spv.schedule.nest import Subloop, count, split
from iree_spv.schedule.resources import SCRATCH


def in_matrices(
    scope: Scope, subloops: Sequence[Subloop], sums: Sequence[Expr], add_initial: bool
) -> list[Statement]:
    """Load the bias and any residual as matrices too, and compute element by element.

    `sums` holds a matrix for each point of `subloops`.
    """
    nest, (running,) = scope.nest, scope.dispatch.running
    rows, columns = (axis.subloops[-1] for axis in scope.matrix_axes[:2])
    if spread_subloops(nest):
        raise ConfigError("in_matrix: subgroups that share a reduction add up in shared memory")

    def fragments(slot: int, offset: Expr) -> Fragments:
        buffer = scope.buffer(slot)
        _check_accumulator_type(scope, buffer.dtype, rows, columns)
        return locate(scope, fetch(buffer, offset), rows, columns, MatrixUse.ACCUMULATOR)

    statements: list[Statement] = []
    for write in scope.dispatch.writes:
        value = result_value(scope, write.value, add_initial)
        loaded = reads([value])
        sources = [fragments(e.attr, e.args[0]) for e in loaded]
        body = _per_element(scope, value, [running, *loaded])
        result = fragments(write.slot, expr.position(write.offset.substitute(scope.point)))
        guard = scope.template(_fragment_guard(scope, write, rows, columns), None, subloops)
        for point, total in zip(points(subloops), sums, strict=True):
            others = [ir.matrix_convert(it.load(point), total.dtype) for it in sources]
            matrix = ir.matrix_convert(ir.matrix_map(body, [total, *others]), value.dtype)
            statements.append(result.store(point, matrix, guard(point)))
    return statements


def _check_accumulator_type(scope: Scope, dtype: DType, rows: Subloop, columns: Subloop) -> None:
    offered = {(it.m, it.n, it.accumulator) for it in scope.target.matrix_shapes}
    is_like_sums = dtype.is_float == scope.dispatch.running[0].dtype.is_float
    if (rows.size, columns.size, dtype) not in offered or not is_like_sums:
        raise ConfigError(f"in_matrix: {scope.target.name} cannot hold {dtype} like these sums")


def _per_element(scope: Scope, value: Expr, leaves: Sequence[Expr]) -> Expr:
    """The value before its last rounding, with `arg(k)` for leaf `k` in the type of the sums."""
    dtype = leaves[0].dtype
    if value.dtype is not dtype:
        if not scope.target.features >= {"round_to_even16", "denormals16"}:
            raise ConfigError(f"in_matrix: {scope.target.name} may not round to the nearest f16")
        value = value.args[0] if value.op == "truncf" else expr.convert(value, dtype)
    arguments = {e: expr.convert(expr.arg(k, dtype), e.dtype) for k, e in enumerate(leaves)}
    arguments |= {expr.convert(e, dtype): expr.arg(k, dtype) for k, e in enumerate(leaves)}
    (body,) = expr.substitute([value], values=arguments)
    if body.dtype is not dtype or expr.indices_in([body]):
        raise ConfigError("in_matrix: the epilogue depends on where an element lies")
    return body


def _fragment_guard(scope: Scope, write: Write, rows: Subloop, columns: Subloop) -> Expr:
    guards = [*(axis.guard for axis in scope.nest.parallel), scope.tiled(write.guard)]
    (guard,) = expr.substitute([expr.all_of(guards)], scope.nest.locals)
    if reads([guard]) or not expr.index_variables([guard]).isdisjoint((rows.name, columns.name)):
        raise ConfigError("in_matrix: a fragment would lie partly outside the result")
    return guard


def through_shared_memory(
    scope: Scope, subloops: Sequence[Subloop], sums: Sequence[Expr], add_initial: bool
) -> list[Statement]:
    """In rounds, each subgroup lays a strip of fragments in its own part of a scratch array.

    Subgroups that shared the reduction form a team. Each lane of the team takes vectors of the
    strip and adds up the team's parts, in a fixed order. A team of one needs no workgroup barrier.
    """
    strip = _Strip(scope, subloops, sums[0].dtype)
    team, lanes = spread_subloops(scope.nest), scope.nest.subgroup_size or 1
    workers = lanes * math.prod(subloop.size for subloop in team)
    vector = Subloop("strip.element", Role.VECTOR, strip.vector_width(workers))
    vectors = strip.windows // vector.size
    step = Subloop("strip.step", Role.REGISTER, ceil_div(vectors, workers))
    taken = step.index * workers + scope.place(count(team)) * lanes + scope.nest.lane
    each_lane = replace(
        scope, ids={**scope.ids, **strip.at(taken % vectors * vector.size + vector.index)}
    )
    own = [step, *strip.window_subloops, vector]
    unrolled = [*strip.rounds, *own]

    matrices = {tuple(p.values()): value for p, value in zip(points(subloops), sums, strict=True)}
    barrier = Barrier(in_subgroup=not team)
    statements: list[Statement] = []
    for point in points(strip.rounds):
        statements += [barrier] if statements else []
        for fragment in points(strip.fragment_subloops):
            key = tuple(
                strip.subloops[subloop.name].evaluate(point | fragment) for subloop in subloops
            )
            statements.append(strip.fragments.store(fragment, matrices[key]))
        statements.append(barrier)
        version = scope.fresh()
        parts = [strip.offset.substitute(_indices(member)) for member in points(team)]
        terms = [fetch(strip.scratch, expr.position(part), version) for part in parts]
        total = each_lane.template(reduce(_add, terms), None, unrolled, [vector])
        places = [point | place for place in points(own)]
        totals, is_taken = [list(map(total, places))], expr.within(taken, vectors)
        statements += write_results(each_lane, places, totals, add_initial, unrolled, is_taken)
    is_repeated = any(axis.is_loop or axis.outer_subloops for axis in scope.nest.parallel)
    return statements + [Barrier()] * is_repeated


class _Strip:
    """The fragments that a subgroup has in the scratch array at one time.

    They lie side by side along the result's fastest axis, and on top of each other along any other
    axis as far as a pool's window reaches. So each register subloop is cut in two: `rounds` count
    the strips, and `fragment_subloops` the fragments of one.
    """

    def __init__(self, scope: Scope, subloops: Sequence[Subloop], dtype: DType) -> None:
        nest, write, strip = scope.nest, scope.dispatch.writes[0], scope.resources.strip
        assert strip
        self.result = write.offset.substitute(scope.point).substitute(nest.locals)
        self.itemsize = scope.dispatch.slots[write.slot].storage.dtype.itemsize
        pooled = {
            axis.subloops[-1]: size
            for axis in nest.parallel
            if (size := max(scope.dispatch.pool_sizes.get(loop.name, 1) for loop in axis.loops)) > 1
        }
        sides = [axis.subloops[-1] for axis in scope.matrix_axes[:2]]
        fast = next(it for it in scope.matrix_axes[:2] if it.loop_names == strip.along)
        self.length = fast.subloops[-1]
        (self.lines,) = (side for side in sides if side is not self.length)
        along = [subloop for subloop in fast.inner_subloops[-2:-1] if subloop in subloops]
        stacked = {subloop: pooled[subloop] for subloop in subloops if subloop in pooled}
        tiles = [
            it for it in scope.arrays.shared.values() if not (it.name == SCRATCH or it.may_be_unset)
        ]
        host = max(tiles, key=lambda it: it.size_bytes, default=None)
        self.scratch, wide = (
            scope.shared(SCRATCH, dtype, host.name if host else None),
            int(strip.wide),
        )

        held = stacked | dict.fromkeys(along, wide)
        inner = {d: Subloop(f"{d.name}.held", d.role, held.get(d, 1)) for d in subloops}
        self.rounds = [
            Subloop(f"{d.name}.round", d.role, d.size // inner[d].size) for d in subloops
        ]
        self.subloops = {
            d.name: count((r, inner[d])) for d, r in zip(subloops, self.rounds, strict=True)
        }
        self.fragment_subloops = [inner[subloop] for subloop in held]
        self.columns = [*(inner[subloop] for subloop in along), self.length]
        self.line_window = Subloop("strip.window", Role.REGISTER, pooled.get(self.lines, 1))
        self.window_subloops = [*(inner[subloop] for subloop in stacked), self.line_window]
        self.windows = self.lines.size // self.line_window.size * wide * self.length.size

        row = count((*nest.with_role(Role.SUBGROUP), *self.window_subloops[:-1], self.lines))
        self.offset = row * strip.pitch + count(self.columns)
        stored = fetch(self.scratch, expr.position(self.offset))
        self.fragments = locate(scope, stored, sides[0], sides[1], MatrixUse.ACCUMULATOR)

    def at(self, window: Index) -> dict[str, Index]:
        """The subloops at one of the strip's `windows`; without a pool each is one element."""
        line = Subloop(self.lines.name, Role.FRAGMENT, self.lines.size // self.line_window.size)
        found = split(window, (line, *self.columns))
        found[line.name] = found[line.name] * self.line_window.size + count([self.line_window])
        return found | {name: index.substitute(found) for name, index in self.subloops.items()}

    def vector_width(self, workers: int) -> int:
        """As wide as the result's alignment allows, but narrow enough to give each worker one."""
        column = Subloop("strip.column", Role.VECTOR, math.prod(it.size for it in self.columns))
        offset = self.result.substitute(self.subloops).substitute(split(column.index, self.columns))
        most = min(max(VECTOR_BYTES // self.itemsize, 4), max(self.windows // workers, 1))
        return math.gcd(vector_width(offset, column), 1 << most.bit_length() - 1)


def _indices(point: dict[str, int]) -> dict[str, Index]:
    return {name: as_index(value) for name, value in point.items()}


def _add(left: Expr, right: Expr) -> Expr:
    return expr.apply("addf" if left.dtype.is_float else "addi", left, right)
