"""Race direct convolution against the Winograd variants whose error is within a limit.

A variant's dispatches are those by which the whole program differs when only that choice does, so
they have the fused neighbours and the layouts that they will have in use.
"""

from __future__ import annotations

import contextlib
from collections import Counter
from collections.abc import Callable
from dataclasses import replace
from functools import cached_property, partial, reduce
from types import SimpleNamespace

import numpy as np

from iree_spv import compiler
from iree_spv.choose.default import default_schedule
from iree_spv.choose.entries import DIRECT, VARIANTS, Entry
from iree_spv.choose.tuned import convolution_signature
from iree_spv.errors import LimitError
from iree_spv.ir.classify import classify_loops
from iree_spv.ir.graph import AMPLIFIED, Access, Empty, Graph, Input, Port, StructuredOp, Tensor
from iree_spv.reference import evaluate, relative_error
from iree_spv.rewrites import lower_quantized, mark_amplified
from iree_spv.rewrites.common import with_loops
from iree_spv.rewrites.constants import known_value
from iree_spv.rewrites.winograd import ANNOTATION, annotate, convolution_shape, default_tile
from iree_spv.tuning.bench import Bench, Subject
from iree_spv.tuning.comparison import compare
from iree_spv.tuning.results import WinogradResult
from iree_spv.tuning.search import Context, Search, rounded

Variant = int | str
# The added error that is allowed by default: a fifth of the tolerance of `spv-run --check`.
_MAX_ERROR, _MAX_HALF_ERROR = 2e-5, 4e-4
_SAMPLE = 12  # Rows, columns and output channels on which the error is measured.
_REACH = 1.5  # About the most that tuning gained on a layer. A variant further behind is dropped.
_PLAIN = SimpleNamespace(rewrite=lambda it: it, schedule=default_schedule)  # Quickest to compile.


class Choice:
    """The convolutions of one signature, and the dispatches that each variant needs for them."""

    def __init__(self, op: StructuredOp, signature: str, first: Variant, context: Context) -> None:
        self.op, self.signature, self.context = op, signature, context
        self.name, options = op.label or signature, context.builder.options
        # In force before tuning, the fastest so far, and the one in the file.
        self.first = self.current = self.installed = first
        self.launches: dict[Variant, Counter[Search]] = {}  # Of those allowed.
        self._ratios: dict[Variant, float] = {}  # Their times, as last raced against the leader.
        self._raced: dict[Variant, list[float]] = {}  # The ratios of their winners at that time.
        self._precision = "f32" if op.label in options.keep_f32 else options.precision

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
        return self._entry(safest)

    def prepare(self, count: Callable[[list[Entry]], Counter[Search]], limit: float | None) -> None:
        """`count` counts the program's dispatches, given more entries."""
        if limit is None:
            limit = _MAX_ERROR if self._precision == "f32" else _MAX_HALF_ERROR
        flows = {self.first: count([])}
        for variant, error in self.errors.items():
            if error <= limit and variant != self.first:
                with contextlib.suppress(LimitError):
                    flows[variant] = count([self._entry(variant)])
        common = reduce(Counter.__and__, flows.values())
        self.launches = {variant: flow - common for variant, flow in flows.items()}
        self._ratios = {self.first: 1.0}

    def hopefuls(self) -> list[Variant]:
        return [v for v, it in self._ratios.items() if it < _REACH * self._ratios[self.current]]

    def settle(self, bench: Bench) -> None:
        """Compares each variant that is new, or has a new winner, with the one that leads."""

        def seconds(launches: Counter[Search]) -> float:
            return sum(search.time_fastest(bench) * count for search, count in launches.items())

        for variant, own in self.launches.items():
            leader, state = self.launches[self.current], [it.ratio for it in own]
            is_new = variant != self.current and self._raced.get(variant) != state
            if is_new and own and leader and all(it.open(bench) for it in own + leader):
                timing = compare(partial(seconds, own), partial(seconds, leader))
                self._ratios[variant] = timing.ratio * self._ratios[self.current]
                self._raced[variant] = state
                self.current = variant if timing.is_clear else self.current

    def entry(self) -> Entry | None:
        if self.current == self.first:
            return None
        gain = self._ratios[self.first] / self._ratios[self.current]
        return replace(self._entry(self.current), speedup=rounded(gain))

    def result(self, scale: float) -> WinogradResult:
        names = {it: it if isinstance(it, str) else f"f{it}" for it in VARIANTS}
        scale *= sum(it.seconds * n for it, n in self.launches[self.first].items())
        seconds = {names[variant]: it * scale for variant, it in self._ratios.items()}
        errors = {names[variant]: it for variant, it in self.errors.items()}
        return WinogradResult(self.name, names[self.first], names[self.installed], seconds, errors)

    def _entry(self, variant: Variant) -> Entry:
        target, layers = self.context.builder.target, (self.op.label,) if self.op.label else ()
        key = (self.signature, target.name, target.device)
        error = rounded(self.errors[variant])
        return Entry(*key, self.op.name, layers, winograd=variant, error=error)


def find_choices(context: Context) -> list[Choice]:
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
                tile = builder.linker.tuned.winograd_tile(op, shape)
                variant = tile or (default_tile(shape) if marked else DIRECT)
                choices[signature] = Choice(op, signature, variant, context)
            work[signature] += op.result.size * shape.input_channels
    return [choices[signature] for signature, _ in work.most_common()]


def _errors(op: StructuredOp, context: Context, precision: str) -> dict[Variant, float]:
    """How much further from float64 each variant is than direct convolution, on the device."""
    target, random = context.builder.target, np.random.default_rng(0)
    graph = context.budget.compile(lambda: _sample(op))
    tensors = [port.tensor for port in graph.inputs]
    arrays = [random.standard_normal(t.shape).astype(t.dtype.numpy) for t in tensors]
    (expected,), errors = evaluate(graph, arrays, precise=True), {}
    for variant in VARIANTS:
        mode = "off" if variant == DIRECT else f"f{variant}"
        options = compiler.Options(None, _PLAIN, mode, precision)
        bundle = context.budget.compile(partial(compiler.compile_graph, graph, target, options))
        (result,) = context.pool.run(Bench.ask, Subject(bundle, arrays), "results")
        errors[variant] = relative_error(result, expected)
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
