"""Race direct convolution against the Winograd variants whose error is within a limit.

A variant's dispatches are those by which the whole program differs when only that choice does, so
they have the fused neighbours and the layouts that they will have in use.
"""

from __future__ import annotations

from collections import Counter
from collections.abc import Callable, Mapping
from concurrent.futures import wait
from dataclasses import dataclass, field, replace
from functools import partial, reduce

import numpy as np

from iree_spv import compiler
from iree_spv.choose.default import default_schedule
from iree_spv.choose.entries import DIRECT, VARIANTS, Entry
from iree_spv.choose.tuned import convolution_signature
from iree_spv.flow.dispatch import Dispatch
from iree_spv.ir.classify import classify_loops
from iree_spv.ir.graph import Access, Empty, Graph, Input, Port, StructuredOp, Tensor
from iree_spv.reference import evaluate, relative_error
from iree_spv.rewrites import lower_quantized
from iree_spv.rewrites.common import with_loops
from iree_spv.rewrites.constants import known_value
from iree_spv.rewrites.winograd import ANNOTATION, annotate, convolution_shape, default_tile
from iree_spv.schedule.model import Schedule
from iree_spv.target import Target
from iree_spv.tuning.bench import Subject
from iree_spv.tuning.duel import duel
from iree_spv.tuning.results import WinogradResult
from iree_spv.tuning.search import Context, Search, rounded

Variant = int | str
_SAMPLE = 12  # Rows, columns and output channels on which the error is measured.
_DRIFT = 1.3  # A variant that seems this much slower, by older times, is not worth a duel.


@dataclass
class Choice:
    """The convolutions of one signature, and the dispatches that each variant needs for them."""

    op: StructuredOp
    signature: str
    context: Context
    first: Variant
    current: Variant
    launches: dict[Variant, Counter[str]] = field(default_factory=dict)
    errors: dict[Variant, float] = field(default_factory=dict)
    allowed: list[Variant] = field(default_factory=list)
    speedup: float = 1.0
    _raced: set[frozenset[tuple[str, float]]] = field(default_factory=set)

    def entry(self, variant: Variant) -> Entry:
        context, layers = self.context, (self.op.label,) if self.op.label else ()
        key = (self.signature, context.target.name, context.target.device)
        return Entry(*key, self.op.name, layers, winograd=variant)

    def prepare(
        self, launches_with: Callable[[Entry | None], Counter[str]], precision: str, limit: float
    ) -> None:
        """`launches_with` counts the program's dispatches, given one more entry."""
        is_marked = bool(self.op.attributes.get(ANNOTATION))  # Then it is never direct.
        errors = _errors(self.op, self.context, precision)
        self.errors = {v: errors[v] for v in VARIANTS if v != DIRECT or not is_marked}
        allowed = [variant for variant, error in self.errors.items() if error <= limit]
        self.allowed = allowed or [min(self.errors, key=self.errors.__getitem__)]
        flows = {v: launches_with(self.entry(v)) for v in self.allowed if v != self.first}
        flows[self.first] = launches_with(None)
        common = reduce(Counter.__and__, flows.values())
        self.launches = {variant: flow - common for variant, flow in flows.items()}
        if self.current not in self.allowed:
            self.current = min(self.allowed, key=self.errors.__getitem__)
            entry = replace(self.entry(self.current), error=rounded(self.errors[self.current]))
            self.context.store.install(entry, insist=True)

    def seconds(self, searches: Mapping[str, Search]) -> dict[Variant, float]:
        """Of each variant whose dispatches have all been measured."""
        return {
            variant: sum((searches[s].before or 0) * searches[s].ratio * n for s, n in own.items())
            for variant, own in self.launches.items()
            if own and all(searches[s].before and not searches[s].note for s in own)
        }

    def settle(self, searches: Mapping[str, Search]) -> None:
        """Let each variant that may now be the faster duel the one in force."""

        def run(variant: Variant) -> float:
            return sum(searches[s].time_installed() * n for s, n in self.launches[variant].items())

        seconds = self.seconds(searches)
        for variant in sorted(seconds.keys() & self.allowed, key=seconds.__getitem__):
            both = self.launches[variant] + self.launches[self.current]
            state = frozenset((s, searches[s].ratio) for s in both)
            is_near = seconds[variant] < _DRIFT * seconds.get(self.current, 0)
            if variant == self.current or not is_near or state in self._raced:
                continue
            self._raced.add(state)
            outcome = duel(partial(run, variant), partial(run, self.current))
            # Bring its older times into line, so that reports compare like with like.
            drift = outcome.ratio * seconds[self.current] / seconds[variant]
            for search in (searches[s] for s in self.launches[variant] if variant != self.first):
                search.timings = [timing * drift for timing in search.timings]
            seconds[variant] *= drift
            if outcome.is_clear:
                self.current, self.speedup = variant, self.speedup / outcome.ratio
                entry = replace(
                    self.entry(variant),
                    milliseconds=rounded(1e3 * outcome.ratio * outcome.seconds),
                    speedup=rounded(self.speedup),
                    error=rounded(self.errors[variant]),
                )
                self.context.store.install(entry)

    def result(self, searches: Mapping[str, Search]) -> WinogradResult:
        def name(variant: Variant) -> str:
            return variant if isinstance(variant, str) else f"f{variant}"

        return WinogradResult(
            self.op.label or self.signature,
            name(self.first),
            name(self.current),
            {name(variant): seconds for variant, seconds in self.seconds(searches).items()},
            {name(variant): error for variant, error in self.errors.items()},
        )


def find_choices(graph: Graph, context: Context) -> list[Choice]:
    """One for each signature of convolution that `winograd="auto"` decides, the most work first."""
    choices: dict[str, Choice] = {}
    work: Counter[str] = Counter()
    for op in lower_quantized(graph).ops:  # What runs on bytes takes no Winograd.
        marked = op.attributes.get(ANNOTATION, False)
        if isinstance(marked, bool) and not isinstance(shape := convolution_shape(op), str):
            signature = convolution_signature(op, shape)
            tile = context.tuned.winograd_tile(op, shape)
            variant = tile or (default_tile(shape) if marked else DIRECT)
            choices.setdefault(signature, Choice(op, signature, context, variant, variant))
            work[signature] += op.result.size * shape.input_channels
    return [choices[signature] for signature, _ in work.most_common()]


class _Plain:
    """The strategy whose kernels a driver compiles fastest."""

    def rewrite(self, graph: Graph) -> Graph:
        return graph

    def schedule(self, dispatch: Dispatch, target: Target) -> Schedule:
        return default_schedule(dispatch, target)


def _errors(op: StructuredOp, context: Context, precision: str) -> dict[Variant, float]:
    """How much further from float64 each variant is than direct convolution, on the device."""
    graph, random = _sample(op), np.random.default_rng(0)
    tensors = [port.tensor for port in graph.inputs]
    arrays = [random.standard_normal(t.shape).astype(t.dtype.numpy) for t in tensors]
    subjects = {}
    for variant in VARIANTS:
        mode = "off" if variant == DIRECT else f"f{variant}"
        options = compiler.Options(False, _Plain(), mode, precision)
        bundle = compiler.compile_graph(graph, context.target, options)
        subjects[variant] = Subject(bundle, arrays, patience=60)
    loads = {variant: context.bench.load(subject) for variant, subject in subjects.items()}
    (expected,) = evaluate(graph, arrays, precise=True)
    wait(loads.values())
    errors = {v: relative_error(load.result()[0][0], expected) for v, load in loads.items()}
    for subject in subjects.values():
        context.bench.drop(subject)
    return {variant: max(0.0, error - errors[DIRECT]) for variant, error in errors.items()}


def _sample(op: StructuredOp) -> Graph:
    """A corner of the convolution, with all its input channels and, if known, its real filter."""
    parts = classify_loops(op)
    assert not isinstance(parts, str)
    most = dict.fromkeys(parts.output_image + parts.output_channel, _SAMPLE)
    most |= dict.fromkeys(parts.batch, 1)
    loops = [replace(x, extent=min(x.extent, most.get(x.name, x.extent))) for x in op.loops]
    op = with_loops(annotate(op, None), loops, {loop.name: loop.index for loop in loops})

    def fresh(access: Access, kind: type[Tensor]) -> Access:
        shape = tuple(index.high + 1 for index in access.indices)
        return Access(kind(shape, access.tensor.dtype), access.indices)

    inputs = [
        a if k != parts.image_operand and known_value(a.tensor) is not None else fresh(a, Input)
        for k, a in enumerate(op.inputs)
    ]
    ports = [Port("input", a.tensor) for a in inputs if isinstance(a.tensor, Input)]
    op = replace(op, inputs=tuple(inputs), outputs=(fresh(op.outputs[0], Empty),))
    return Graph("sample", tuple(ports), (Port("result", op.result),))
