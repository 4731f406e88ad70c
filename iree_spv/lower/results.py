"""The epilogue: apply the fused consumers to the finished reductions, and store what is inside."""

from __future__ import annotations

import itertools
from collections.abc import Mapping, Sequence
from functools import partial, reduce

from iree_spv.errors import ConfigError
from iree_spv.index import Index, as_index
from iree_spv.ir import expr
from iree_spv.ir.expr import Expr
from iree_spv.kernel.ir import Statement, Store
from iree_spv.lower.combine import spread_subloops
from iree_spv.lower.memory import in_words, stores
from iree_spv.lower.scope import Scope
from iree_spv.lower.template import Point, Source
from iree_spv.schedule.model import Role
from iree_spv.schedule.nest import Subloop


def write_results(
    scope: Scope,
    places: Sequence[Point],
    totals: Sequence[Sequence[Expr]],
    add_initial: bool,
    subloops: Sequence[Subloop] | None = None,
    writer: Expr | None = None,
) -> list[Statement]:
    """`totals[k]` holds accumulator `k` at each of `places`, which are points of `subloops`.

    Only invocations for which `writer` holds store; by default, the first of each that share a sum.
    """
    dispatch, nest = scope.dispatch, scope.nest
    names = list(places[0])
    sources = {
        own: by_place(places, row) for own, row in zip(dispatch.running, totals, strict=True)
    }
    if subloops is None:
        subloops = [
            subloop for axis in nest.parallel for subloop in axis.subloops if subloop.name in names
        ]
    vectors = [subloop for subloop in subloops if subloop.role is Role.VECTOR]
    inside = [axis.guard for axis in nest.parallel]
    inside += [writer] if writer else [expr.within(d.index, 1) for d in spread_subloops(nest)]
    statements: list[Statement] = []

    def template(value: Expr) -> Source:
        return scope.template(
            result_value(scope, value, add_initial), dict(sources), subloops, vectors
        )

    for stage in dispatch.stages:
        storing = places
        if stage.window and stage.reductions:
            windows = _windows(scope, dict(stage.window), places)
            term = template(stage.operands[0].value)
            combine = partial(expr.apply, stage.reductions[0].combiner)
            storing = [window[0] for window in windows]
            combined = [reduce(combine, map(term, window)) for window in windows]
            sources[stage.running[0]] = by_place(storing, combined)
        separate: list[Store] = []
        for write in stage.writes:
            separate += stores(
                scope.buffer(write.slot),
                scope.place(write.offset.substitute(scope.point)),
                template(write.value),
                scope.template(expr.all_of([*inside, scope.tiled(write.guard)]), None, subloops),
                storing,
                vectors,
            )
        statements += in_words(separate)
    return statements


def by_place(places: Sequence[Point], values: Sequence[Expr]) -> Source:
    """The value at whichever of the places a point lies; it may have further subloops."""
    names = list(places[0])
    table = {tuple(p[name] for name in names): v for p, v in zip(places, values, strict=True)}
    return lambda point: table[tuple([point[name] for name in names])]


def result_value(scope: Scope, value: Expr, add_initial: bool) -> Expr:
    """A value of the epilogue in terms of the nest's variables and the accumulators."""
    dispatch = scope.dispatch
    joined = {
        own: expr.apply(form.combiner, accumulator.initial, own)
        for own, form, accumulator in zip(
            dispatch.running, dispatch.reductions or (), dispatch.accumulators, strict=False
        )
        if add_initial
    }
    return scope.tiled(expr.substitute([value], values=joined)[0])


def _windows(scope: Scope, sizes: Mapping[str, int], places: Sequence[Point]) -> list[list[Point]]:
    """The places grouped into the pool's windows, each with its first point first."""
    axes = scope.nest.parallel
    spans = [max(sizes.get(loop.name, 1) for loop in axis.loops) for axis in axes]
    coordinates = [scope.place(axis.coordinate) for axis in axes]
    held = {}
    for place in places:
        values = {name: as_index(value) for name, value in place.items()}
        held[tuple(index.substitute(values) for index in coordinates)] = place
    steps = list(itertools.product(*map(range, spans)))
    windows = [
        [held.get(tuple(map(Index.__add__, first, step))) for step in steps]
        for first in held
        if all(index % span == Index() for index, span in zip(first, spans, strict=True))
    ]
    if len(windows) * len(steps) != len(held) or any(None in window for window in windows):
        raise ConfigError("an invocation's results do not make up whole windows of the pool")
    return [[place for place in window if place is not None] for window in windows]
