"""`spv-run --check`: compare with the reference, and find the layer at which they part."""

from __future__ import annotations

import bisect
from collections.abc import Callable, Sequence
from dataclasses import replace

import click

from iree_spv.api import Program
from iree_spv.dtypes import Array
from iree_spv.errors import Error
from iree_spv.ir.graph import Graph, Port
from iree_spv.ir.model import Model
from iree_spv.reference.verdict import judge


def least_tolerance(program: Program, precision: str) -> float:
    """What the user gave up for speed. F(6,3) alone comes close to f32's own tolerance."""
    if precision == "f16":
        return 1e-2
    return 5e-4 if any(x.name.startswith("winograd_") for x in program.dispatches) else 0.0


def check_results(
    model: Model,
    arrays: Sequence[Array],
    results: Sequence[Array],
    tolerance: float | None,
    least: float,
    compile_part: Callable[[Model], Program],
) -> list[str]:
    """The faults found, if any."""
    contents = {k: arrays[k] for k, p in enumerate(model.parameters) if p.decides_shapes}
    graph = model.specialize([array.shape for array in arrays], contents)
    faults, error = judge(graph, arrays, results, tolerance, least)
    if not faults:
        click.echo(f"[SUCCESS] all results match the reference (relative error {error:.1e})")
        return []

    def departs(count: int) -> bool:
        part = _beginning(graph, count)
        with compile_part(replace(model, specialize=lambda *_: part)) as program:
            got = program(*arrays)
        got = got if isinstance(got, tuple) else (got,)
        return bool(judge(part, arrays, got, tolerance, least)[0])

    # Bisecting keeps the fusions before the cut, where showing every tensor would undo them all.
    try:
        first = bisect.bisect_left(range(1, len(graph.ops)), True, key=departs)
    except Error as error:
        return [*faults, f"the layer at fault cannot be found: {error}"]
    return faults + [f"the first layer that departs is {op}" for op in graph.ops[first : first + 1]]


def _beginning(graph: Graph, count: int) -> Graph:
    """The first ops, whose results are all that the rest of the graph needs of them."""
    needed = {tensor for op in graph.ops[count:] for tensor in op.tensors}
    needed |= {port.tensor for port in graph.results}
    live = [tensor for op in graph.ops[:count] for tensor in op.results if tensor in needed]
    return replace(graph, results=tuple(Port(f"cut{k}", tensor) for k, tensor in enumerate(live)))
