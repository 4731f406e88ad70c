"""`spv-run --check`: compare with the reference, and find the layer at which they part."""

from __future__ import annotations

import bisect
import shlex
from collections.abc import Callable, Sequence
from dataclasses import replace

import click
import numpy as np

from iree_spv.api import Program, graph_of
from iree_spv.dtypes import Array, DType
from iree_spv.errors import Error
from iree_spv.ir.graph import Graph, Port, StructuredOp, Tensor
from iree_spv.ir.model import Model
from iree_spv.reference import evaluate_all
from iree_spv.reference.rounding import quantized_tensors
from iree_spv.reference.verdict import judge

_MAX_CURES = 4  # Layers that are searched for one by one; each search compiles several times.


def least_tolerance(program: Program, precision: str) -> float:
    """What the user gave up for speed. F(6,3) alone comes close to f32's own tolerance."""
    if precision != "f32":
        return 1e-2
    return 5e-4 if any(x.name.startswith("winograd_") for x in program.dispatches) else 0.0


class Check:
    """One model and its inputs. `recompile` takes a model, and the layers to keep in f32."""

    def __init__(
        self,
        model: Model,
        arrays: Sequence[Array],
        tolerance: float | None,
        least: float,
        recompile: Callable[[Model, Sequence[str]], Program],
    ) -> None:
        contents = {k: arrays[k] for k, p in enumerate(model.parameters) if p.decides_shapes}
        self.graph = model.specialize([array.shape for array in arrays], contents)
        # The search for a fault compiles what the program did, with its ranges.
        self.compiled = graph_of(model) if model.has_ranges and model.is_static else self.graph
        self.model, self.arrays, self.recompile = model, arrays, recompile
        self.tolerance, self.least = tolerance, least

    def faults(self, results: Sequence[Array], precision: str, kept: Sequence[str]) -> list[str]:
        """What is wrong with the results, where it begins, and what cures it; empty if nothing."""
        faults, error = judge(self.graph, self.arrays, results, self.tolerance, self.least)
        if not faults:
            steps = " up to rounding steps" if error and quantized_tensors(self.graph) else ""
            click.echo(
                f"[SUCCESS] all results match the reference{steps} (relative error {error:.1e})"
            )
            return []
        try:
            if first := self._first_to_depart(kept):
                faults.append(f"the first layer that departs is {first}")
            if first and precision != "f32":
                faults += self._cure(first, kept)
        except Error as error:
            faults.append(f"the layer at fault cannot be found: {error}")
        return faults

    def _departs(self, graph: Graph, kept: Sequence[str]) -> bool:
        model = replace(self.model, specialize=lambda *_: graph)
        layers = {op.label for op in graph.ops}
        with self.recompile(model, [name for name in kept if name in layers]) as program:
            got = program(*self.arrays)
        got = got if isinstance(got, tuple) else (got,)
        return bool(
            judge(
                graph.at_shapes([it.shape for it in self.arrays]),
                self.arrays,
                got,
                self.tolerance,
                self.least,
            )[0]
        )

    def _first_to_depart(self, kept: Sequence[str]) -> StructuredOp | None:
        """Bisecting keeps the fusions before the cut; showing every tensor would undo them all."""
        graph = self.compiled
        first = bisect.bisect_left(
            range(1, len(graph.ops)), True, key=lambda n: self._departs(_beginning(graph, n), kept)
        )
        return graph.ops[first] if graph.ops else None

    def _cure(self, first: StructuredOp, kept: Sequence[str]) -> list[str]:
        """The --keep-f32 flags with which the check passes. They are tried first."""
        outside = _reading_outside_f16(self.graph, self.arrays)
        notes = [
            f"layer {name!r} reads values of up to {peak:.3g}, outside the range of f16"
            for name, peak in outside.items()
            if name not in kept
        ]
        names = list(dict.fromkeys([*kept, *outside, first.label]))
        for _ in range(_MAX_CURES):
            if not self._departs(self.compiled, names):
                flags = [f"--keep-f32 {shlex.quote(name)}" for name in names if name not in kept]
                return [*notes[:1], f"the check passes with {' '.join(flags)}"]
            if (culprit := self._first_to_depart(names)) is None or culprit.label in names:
                break
            names.append(culprit.label)
        return [*notes[:1], "no --keep-f32 was found that cures it; try --precision f32"]


def _reading_outside_f16(graph: Graph, arrays: Sequence[Array]) -> dict[str, float]:
    """The layers that read an f32 activation too large or too small for f16, with its peak."""
    limits = np.finfo(np.float16)
    activations: set[Tensor] = {port.tensor for port in graph.inputs}
    for op in graph.ops:
        activations.update(() if activations.isdisjoint(op.tensors) else op.results)
    peaks = {}
    for tensor, values in evaluate_all(graph, arrays):
        if tensor in activations and tensor.dtype is DType.f32:
            peak = float(np.abs(values).max(initial=0, where=np.isfinite(values)))
            if peak > float(limits.max) or 0 < peak < float(limits.smallest_normal):
                peaks[tensor] = peak
    return {op.label: peaks[t] for op in graph.ops for t in op.tensors if t in peaks and op.label}


def _beginning(graph: Graph, count: int) -> Graph:
    """The first ops, whose results are all that the rest of the graph needs of them."""
    needed = {tensor for op in graph.ops[count:] for tensor in op.tensors}
    needed |= {port.tensor for port in graph.results}
    live = [tensor for op in graph.ops[:count] for tensor in op.results if tensor in needed]
    ports = tuple(Port(f"cut{k}", tensor) for k, tensor in enumerate(live))
    return replace(graph, results=ports, counts=())
