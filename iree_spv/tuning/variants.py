"""Race direct convolution against the Winograd variants whose error is within a limit.

A variant's dispatches are those by which the whole program differs when only that choice does, so
they have the fused neighbours and the layouts that they will have in use.
"""

from __future__ import annotations

import contextlib
import statistics
from collections import Counter
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from functools import cached_property, partial, reduce

import numpy as np

from iree_spv import compiler
from iree_spv.api import COMPILER_LOCK
from iree_spv.choose.default import default_schedule
from iree_spv.choose.entries import DIRECT, VARIANTS, Entry
from iree_spv.choose.tuned import convolution_signature
from iree_spv.errors import LimitError
from iree_spv.flow.dispatch import Dispatch
from iree_spv.ir.classify import classify_loops
from iree_spv.ir.graph import AMPLIFIED, Access, Empty, Graph, Input, Port, StructuredOp, Tensor
from iree_spv.reference import evaluate, relative_error
from iree_spv.rewrites import lower_quantized, mark_amplified
from iree_spv.rewrites.common import with_loops
from iree_spv.rewrites.constants import known_value
from iree_spv.rewrites.winograd import ANNOTATION, annotate, convolution_shape, default_tile
from iree_spv.schedule.model import Schedule
from iree_spv.target import Target
from iree_spv.tuning.bench import Subject
from iree_spv.tuning.comparison import compare
from iree_spv.tuning.protocol import Request
from iree_spv.tuning.results import WinogradResult
from iree_spv.tuning.search import Context, Search, rounded

Variant = int | str
RIVALS = len(VARIANTS) - 1
# The added error that is allowed by default: a fifth of the tolerance of `spv-run --check`.
_MAX_ERROR, _MAX_HALF_ERROR = 2e-5, 4e-4
_SAMPLE = 12  # Rows, columns and output channels on which the error is measured.
_DRIFT = 1.3  # A variant that seems this much slower, by older times, is not compared.


@dataclass
class Choice:
    """The convolutions of one signature, and the dispatches that each variant needs for them."""

    op: StructuredOp
    signature: str
    context: Context
    searches: Mapping[str, Search]
    first: Variant  # In force before tuning.
    launches: dict[Variant, Counter[str]] = field(default_factory=dict)  # Of those allowed.
    _ratios: dict[Variant, float] = field(default_factory=dict)  # Winners' times over the first's.
    _raced: set[frozenset[tuple[str, object]]] = field(default_factory=set)

    def __post_init__(self) -> None:
        self.current = self.installed = self.first  # The fastest so far, and the one in the file.

    @property
    def name(self) -> str:
        return self.op.label or self.signature

    @cached_property
    def errors(self) -> dict[Variant, float]:
        is_marked = bool(self.op.attributes.get(ANNOTATION))  # Then it is never direct.
        errors = _errors(self.op, self.context, self._precision)
        return {v: errors[v] for v in VARIANTS if v != DIRECT or not is_marked}

    def enforce(self, limit: float) -> Entry | None:
        """The entry for the most accurate variant, if the one in force exceeds the limit."""
        if self.first == DIRECT or self.errors[self.first] <= limit:
            return None
        if (safest := min(self.errors, key=self.errors.__getitem__)) == self.first:
            return None
        self.first = self.current = self.installed = safest
        return replace(self._entry(safest), error=rounded(self.errors[safest]))

    def prepare(self, count: Callable[[list[Entry]], Counter[str]], limit: float | None) -> None:
        """`count` counts the program's dispatches by signature, given more entries."""
        if limit is None:
            limit = _MAX_ERROR if self._precision == "f32" else _MAX_HALF_ERROR
        flows = {self.first: count([])}
        for variant, error in self.errors.items():
            if error <= limit and variant != self.first:
                with contextlib.suppress(LimitError):
                    flows[variant] = count([self._entry(variant)])
        common = reduce(Counter.__and__, flows.values())
        self.launches = {variant: flow - common for variant, flow in flows.items()}

    def settle(self) -> None:
        """Compare each variant that may now be the faster with the one that leads."""
        searches, seconds = self.searches, self._seconds()

        def run(variant: Variant) -> float:
            return sum(searches[s].time_winner() * n for s, n in self.launches[variant].items())

        for variant in sorted(seconds, key=seconds.__getitem__):
            both = self.launches[variant] + self.launches[self.current]
            state = frozenset((s, (it := searches[s].winner) and it.schedule) for s in both)
            is_near = seconds[variant] < _DRIFT * seconds.get(self.current, 0)
            if variant == self.current or not is_near or state in self._raced:
                continue
            self._raced.add(state)
            outcome = compare(partial(run, variant), partial(run, self.current))
            # Bring the newcomer's older times into line, so that they compare like with like.
            drift = outcome.ratio * seconds[self.current] / seconds[variant]
            newcomer, factor = (
                (self.current, 1 / drift) if variant == self.first else (variant, drift)
            )
            for key in self.launches[newcomer].keys() - self.launches[self.first].keys():
                searches[key].seconds = (searches[key].seconds or 0) * factor
            seconds = self._seconds()
            if outcome.is_clear:
                self._ratios[variant] = outcome.ratio * self._ratios.get(self.current, 1.0)
                self._ratios.pop(self.first, None)
                self.current = variant

    def entry(self) -> Entry | None:
        if self.current == self.first:
            return None
        return replace(
            self._entry(self.current),
            milliseconds=rounded(1e3 * self._seconds().get(self.current, 0)),
            speedup=rounded(1 / self._ratios[self.current]),
            error=rounded(self.errors[self.current]),
        )

    def judge(self, turns: Sequence[tuple[Mapping[str, float], Mapping[str, float]]]) -> None:
        """A neighbour's variant may have changed its dispatches; then whole programs decide."""
        own, first = self.launches[self.current], self.launches[self.first]
        ratios = [
            sum(new[s] * n for s, n in own.items()) / sum(old[s] * n for s, n in first.items())
            for new, old in turns
            if self.current != self.first and own.keys() <= new.keys()
        ]
        if ratios:
            self._ratios[self.current] = ratio = statistics.median(ratios)
            self.current = self.current if ratio < 1 else self.installed

    def result(self, scale: float) -> WinogradResult:
        def name(variant: Variant) -> str:
            return variant if isinstance(variant, str) else f"f{variant}"

        return WinogradResult(
            self.name,
            name(self.first),
            name(self.installed),
            {name(variant): seconds * scale for variant, seconds in self._seconds().items()},
            {name(variant): error for variant, error in self.errors.items()},
        )

    @property
    def _precision(self) -> str:
        options = self.context.builder.options
        return "f32" if self.op.label in options.keep_f32 else options.precision

    def _entry(self, variant: Variant) -> Entry:
        target, layers = self.context.builder.target, (self.op.label,) if self.op.label else ()
        key = (self.signature, target.name, target.device)
        return Entry(*key, self.op.name, layers, winograd=variant)

    def _seconds(self) -> dict[Variant, float]:
        """Of each variant whose dispatches have all been measured."""
        searches = self.searches
        return {
            variant: sum((searches[s].seconds or 0) * searches[s].ratio * n for s, n in own.items())
            for variant, own in self.launches.items()
            if own and all(searches[s].seconds and not searches[s].note for s in own)
        }


def find_choices(context: Context, searches: Mapping[str, Search]) -> list[Choice]:
    """One for each signature of convolution that `winograd="auto"` decides, the most work first."""
    builder, choices = context.builder, {}
    if builder.options.winograd != "auto":
        return []
    work: Counter[str] = Counter()
    for op in mark_amplified(lower_quantized(builder.graph)).ops:  # Bytes take no Winograd.
        marked = op.attributes.get(ANNOTATION, False)
        if AMPLIFIED in op.attributes and not marked:
            continue
        if isinstance(marked, bool) and not isinstance(shape := convolution_shape(op), str):
            signature = convolution_signature(op, shape)
            if signature not in choices:
                tile = builder.tuned.winograd_tile(op, shape)
                variant = tile or (default_tile(shape) if marked else DIRECT)
                choices[signature] = Choice(op, signature, context, searches, variant)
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
    bench, target, random = context.bench, context.builder.target, np.random.default_rng(0)
    with COMPILER_LOCK:
        graph = _sample(op)
    tensors = [port.tensor for port in graph.inputs]
    arrays = [random.standard_normal(t.shape).astype(t.dtype.numpy) for t in tensors]
    subjects = {}
    for variant in VARIANTS:
        mode = "off" if variant == DIRECT else f"f{variant}"
        options = compiler.Options(False, _Plain(), mode, precision)
        with COMPILER_LOCK:
            bundle = compiler.compile_graph(graph, target, options)
        subjects[variant] = Subject(Request(bundle, arrays), patience=60)
        bench.begin(subjects[variant])
    (expected,) = evaluate(graph, arrays, precise=True)
    errors = {v: relative_error(bench.results(it)[0], expected) for v, it in subjects.items()}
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
