"""Convolve an upsampled or zero-stuffed image as one small convolution per output phase.

Along an axis that was spread by 2, three taps meet only two elements of the source:

    y[2q]     = w0 * x[q - 1] + (w1 + w2) * x[q]        after nearest upsampling
    y[2q + 1] = (w0 + w1) * x[q] + w2 * x[q + 1]

So the output's loop splits into a position `q` and a phase, and the filter gets a phase axis and
fewer taps. The input gradient of a strided convolution has the same form, whether it inserts zeros
or scatters. If the image is a concat, each part gets a convolution that starts from the sums of
the one before, and `flow` runs them in one dispatch.
"""

from __future__ import annotations

import itertools
import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from functools import reduce

import numpy as np

from iree_spv import sizes
from iree_spv.dtypes import DType
from iree_spv.index import (
    Index,
    Quotient,
    Remainder,
    as_index,
    ceil_div,
    maximum,
    minimum,
    pick,
    variable,
)
from iree_spv.ir import build, expr
from iree_spv.ir.expr import FALSE, Expr
from iree_spv.ir.graph import AMPLIFIED, STRATEGY, Access, Empty, Graph, Loop, StructuredOp, Tensor
from iree_spv.ir.product import Product
from iree_spv.rewrites.amplification import has_few_digits
from iree_spv.rewrites.common import (
    Replacement,
    contraction,
    rewrite_where_possible,
    substitute_access,
)
from iree_spv.rewrites.constants import known_value
from iree_spv.rewrites.spread import ZERO, Lookup, Piece, conjuncts, holds, pieces_of
from iree_spv.sizes import typical

_MAX_PERIOD = 8
_MAX_PIECES = 4
_MAX_TABLE = 2**22  # Entries of a table of positions.
_MAX_SHARE = 0.8  # Of the multiplications, for the rewrite to pay.
_MAX_MERGED = 64  # Taps that are added into one weight.


@dataclass(frozen=True)
class _Slide:
    """An axis of the image that an output loop and a tap loop index."""

    axis: int
    output: Loop
    tap: Loop


@dataclass(frozen=True)
class _Spread:
    """How a window meets a piece: with `i = output + tap - low`, at the source's `i // period`.

    Unless it `repeats`, only where `i % period == 0`. If it is `flipped`, taps count backwards.
    If it `clamps`, the source's edges go on outwards, as where an upsampled image was reflected.
    """

    window: _Slide
    period: int
    low: int
    repeats: bool
    flipped: bool
    clamps: bool

    def sources(self, phase: int) -> range:
        """The source's positions, relative to `q`, that the output `q * period + phase` meets.

        The phase may exceed the period, where another part of the image has a longer one.
        """
        first, last = phase - self.low, phase - self.low + self.window.tap.extent - 1
        start = first // self.period if self.repeats else ceil_div(first, self.period)
        return range(start, last // self.period + 1)

    @property
    def taps(self) -> int:
        return max(len(self.sources(phase)) for phase in range(self.period))


@dataclass(frozen=True)
class _Part:
    """A piece of the image, as the convolution meets it."""

    source: Tensor
    spreads: tuple[_Spread, ...]
    channels: Mapping[str, range]  # For reduction loops that it covers in part, which part.

    def steps(self, op: StructuredOp) -> int:
        """Multiplications per output."""
        extents = {loop.name: loop.extent for loop in op.loops if loop.is_reduction}
        extents |= {name: len(run) for name, run in self.channels.items()}
        extents |= {s.window.tap.name: s.taps for s in self.spreads}
        return typical(math.prod(extents.values()))


def split_phases(graph: Graph) -> Graph:
    """The graph must be normalized."""
    return rewrite_where_possible(graph, split_phases_op)


def remaining_work(op: StructuredOp) -> float:
    """The share of the op's multiplications that `split_phases` would leave."""
    found = _analyse(op)
    return 1.0 if isinstance(found, str) else _share(op, found[1])


def split_phases_op(op: StructuredOp) -> Replacement:
    if isinstance(found := _analyse(op), str):
        return found
    image, parts = found
    periods = _periods(parts)
    start, shape = op.outputs[0], op.result.shape
    counts = [periods.get(index.name or "", 1) for index in start.indices]
    whole = [ceil_div(n, count) * count for n, count in zip(shape, counts, strict=True)]
    split = [
        m for n, c in zip(whole, counts, strict=True) for m in ((n // c, c) if c > 1 else (n,))
    ]
    total = build.reshape(_padded(start.tensor, [0] * len(shape), whole), split)
    # The last convolution gets the schedule for all. One for a spread part suits a plain part too.
    for part in sorted(parts, key=lambda it: (any(s.period > 1 for s in it.spreads), it.steps(op))):
        if isinstance(made := _convolve(op, image, part, periods, total), str):
            return made
        total = made
    total = build.reshape(total, whole)
    if tuple(whole) != shape:
        total = build.extract_slice(total, [0] * len(shape), shape, [1] * len(shape))
    return [total]


def _periods(parts: Sequence[_Part]) -> dict[str, int]:
    """Into how many phases each output loop is split, if into more than one."""
    found: dict[str, int] = {}
    for spread in (spread for part in parts for spread in part.spreads if spread.period > 1):
        name = spread.window.output.name
        found[name] = math.lcm(spread.period, found.get(name, 1))
    return found


def _share(op: StructuredOp, parts: Sequence[_Part]) -> float:
    steps = math.prod(loop.extent for loop in op.loops if loop.is_reduction)
    return sum(part.steps(op) for part in parts) / typical(steps)


def _analyse(op: StructuredOp) -> tuple[int, list[_Part]] | str:
    """The number of the image among the inputs, and its parts."""
    product = contraction(op)
    if not product or {e.number for e in product.plain_operands} != {0, 1} or len(op.inputs) > 2:
        return "it is no sum of products of two inputs"
    if STRATEGY in op.attributes:
        return "a strategy has selected it, with the loops that it has"
    for image in (0, 1):
        parts = _parts(op, product, image)
        if not parts or len(parts) > _MAX_PIECES or _share(op, parts) > _MAX_SHARE:
            continue
        if 1 < max(_periods(parts).values(), default=1) <= _MAX_PERIOD:
            if AMPLIFIED in op.attributes and _rounds_weights(op.inputs[1 - image].tensor, parts):
                return "sums of its weights would be rounded, and their last digit matters"
            return image, parts
    return "its image is not spread out, or too little work would be saved"


def _rounds_weights(weights: Tensor, parts: Sequence[_Part]) -> bool:
    if not any(s.repeats and s.period > 1 for part in parts for s in part.spreads):
        return False
    value = known_value(weights)
    return value is None or weights.dtype.bits < 32 or not has_few_digits(value)


def _parts(op: StructuredOp, product: Product, image: int) -> list[_Part] | None:
    access, tests = op.inputs[image], conjuncts(product.guard)
    windows = _windows(op, access, op.inputs[1 - image])
    if not windows or tests is None or max(map(typical, access.tensor.shape)) > _MAX_TABLE:
        return None
    pieces = pieces_of(access.tensor)
    divides = any(isinstance(a, Quotient | Remainder) for i in access.indices for a, _ in i.terms)
    if not (divides or any(piece.is_spread for piece in pieces)):
        return None
    pairs = [{window.output.name, window.tap.name} for window in windows]
    if not all(any(test.index.variables <= pair for pair in pairs) for test in tests):
        return None
    parts = []
    for piece in pieces:
        spreads = [_fit(window, access.indices[window.axis], tests, piece) for window in windows]
        channels = _channels(op, access, windows, piece)
        if None in spreads or channels is None:
            return None
        parts.append(_Part(piece.source, tuple(filter(None, spreads)), channels))
    return parts


def _windows(op: StructuredOp, image: Access, weights: Access) -> list[_Slide]:
    loops = {loop.name: loop for loop in op.loops}
    in_weights = frozenset().union(*(index.variables for index in weights.indices))
    found = []
    for axis, index in enumerate(image.indices):
        used = sorted((loops[name] for name in index.variables), key=lambda x: x.is_reduction)
        if [loop.is_reduction for loop in used] == [False, True] and used[0].name not in in_weights:
            elsewhere = sum(not index.variables.isdisjoint(i.variables) for i in image.indices) > 1
            is_short = typical(used[0].extent * used[1].extent) <= _MAX_TABLE
            if is_short and not elsewhere and sizes.is_fixed(used[1].extent):
                found.append(_Slide(axis, *used))
    return found


def _channels(
    op: StructuredOp, image: Access, windows: Sequence[_Slide], piece: Piece
) -> dict[str, range] | None:
    """The runs of reduction loops that a piece covers; None unless it covers all else as it is."""
    reductions = {loop.name: loop.extent for loop in op.loops if loop.is_reduction}
    found = {}
    for axis, (index, lookup) in enumerate(zip(image.indices, piece.lookups, strict=True)):
        extent = piece.source.shape[axis]
        if any(w.axis == axis for w in windows) or lookup == Lookup.identity(extent):
            continue
        if not (lookup.is_fixed and sizes.is_fixed(extent)):
            return None
        if np.array_equal(table := lookup.table, np.arange(extent)):
            continue
        start = int(np.argmax(table != ZERO))
        expected = np.full(len(table), ZERO)
        expected[start : start + extent] = np.arange(extent)[: len(table) - start]
        is_run = start + extent <= len(table) and np.array_equal(table, expected)
        is_alone = sum(index.variables <= other.variables for other in image.indices) == 1
        if not (index.name and reductions.get(index.name) == len(table) and is_run and is_alone):
            return None
        found[index.name] = range(start, start + extent)
    return found


def _fit(window: _Slide, index: Index, tests: Sequence[Expr], piece: Piece) -> _Spread | None:
    """The spread that gives the same source position as the op, at every output and tap."""
    outputs, taps = np.ogrid[: typical(window.output.extent), : window.tap.extent]
    values = {window.output.name: outputs, window.tap.name: taps}
    position, guard = piece.lookups[window.axis].at(index)
    guard = expr.all_of([guard, *(it for it in tests if it.index.variables <= values.keys())])
    positions = position.resized(typical).evaluate(values) + 0 * (outputs + taps)
    met, whole = np.where(holds(guard, values), positions, ZERO), piece.source.shape[window.axis]
    extent = typical(whole)
    is_fixed = sizes.is_fixed(whole, window.output.extent) and position.is_fixed
    is_fixed = is_fixed and not expr.has_sizes([guard])
    if (met == ZERO).all():
        return None
    first = np.unravel_index(np.argmax(met != ZERO), met.shape)
    for period, flipped in itertools.product(range(1, _MAX_PERIOD + 1), (False, True)):
        places = outputs + (taps[:, ::-1] if flipped else taps)
        for repeats, rest in [(False, 0), *((True, rest) for rest in range(-period, period))]:
            low = int(places[first] - met[first] * period - rest)
            sources, rests = np.divmod(places - low, period)
            is_real = (sources >= 0) & (sources < extent) & (repeats | (rests == 0))
            if np.array_equal(np.where(is_real, sources, ZERO), met):
                spread = _Spread(window, period, low, repeats, flipped, clamps=False)
                if is_fixed or _fits_every_size(spread, position, guard, whole):
                    return spread
            if is_fixed and repeats and np.array_equal(sources.clip(0, extent - 1), met):
                return _Spread(window, period, low, repeats, flipped, clamps=True)
    return None


def _fits_every_size(spread: _Spread, position: Index, guard: Expr, extent: int) -> bool:
    """Whether the algebra proves that a spread meets what `position` does where `guard` holds.

    For one phase and one tap, both must meet `q` plus one constant, for one run of `q`.
    """
    output, tap, period = spread.window.output, spread.window.tap, spread.period
    q = variable(output.name, ceil_div(output.extent, period))

    def run(tests: Sequence[Expr], count: int) -> tuple[int, int] | None:
        start, stop = 0, count
        for test in tests:
            if test.index.terms != q.terms:
                return None
            start = sizes.maximum(start, -test.index.constant)
            stop = sizes.minimum(stop, test.attr[1] - test.index.constant)
        return start, stop

    for phase, number in itertools.product(range(period), range(tap.extent)):
        point = {output.name: q * period + phase, tap.name: as_index(number)}
        place = phase + (tap.extent - 1 - number if spread.flipped else number) - spread.low
        source, (actual,) = q + place // period, expr.substitute([guard], point)
        expected = expr.within(source, extent) if spread.repeats or place % period == 0 else FALSE
        if actual is expected is FALSE:
            continue
        sides, count = (
            [conjuncts(actual), conjuncts(expected)],
            ceil_div(output.extent - phase, period),
        )
        ours, theirs = (None if tests is None else run(tests, count) for tests in sides)
        if not (ours and theirs) or position.substitute(point) != source:
            return False
        if any(sizes.bounds(a - b) != (0, 0) for a, b in zip(ours, theirs, strict=True)):
            return False
    return True


def _convolve(
    op: StructuredOp, image: int, part: _Part, periods: Mapping[str, int], start: Tensor
) -> Tensor | str:
    """`start` plus the convolution of one part, with an axis more for each phase."""
    loops = {loop.name: loop for loop in op.loops}
    phases = {name: Loop(_fresh(f"{name}_phase", loops), n) for name, n in periods.items()}
    loops |= {name: Loop(name, ceil_div(loops[name].extent, n)) for name, n in periods.items()}
    loops |= {name: Loop(name, len(run), True) for name, run in part.channels.items()}
    loops |= {s.window.tap.name: Loop(s.window.tap.name, s.taps, True) for s in part.spreads}
    here = {name: loop.index for name, loop in loops.items()}
    indices = list(substitute_access(op.inputs[image], here).indices)
    taps = {name: [here[name] + run.start] for name, run in part.channels.items()}
    is_met = []
    for spread in part.spreads:
        output, tap = here[spread.window.output.name], here[spread.window.tap.name]
        own = phases.get(spread.window.output.name)
        phase = own.index if own else Index()
        count = own.extent if own else 1
        runs = [spread.sources(number) for number in range(count)]
        source = pick(phase, [run.start for run in runs]) + tap
        indices[spread.window.axis] = output * (count // spread.period) + source
        if spread.period == 1:
            old = [tap]
        else:
            is_met.append(
                expr.within(pick(phase, [len(run) - 1 for run in runs]) - tap, spread.taps)
            )
            first = source * spread.period + spread.low - phase
            old = [first + k for k in range(spread.period if spread.repeats else 1)]
        last = spread.window.tap.extent - 1
        taps[spread.window.tap.name] = [last - k if spread.flipped else k for k in old]
    order = [*phases.values(), *loops.values()]
    if isinstance(weights := _weights(op, op.inputs[1 - image], order, taps), str):
        return weights

    lows = [max(-index.low, 0) for index in indices]
    pairs = zip(indices, lows, part.source.shape, strict=True)
    shape = [low + sizes.maximum(i.high + 1, n) for i, low, n in pairs]
    padded = _padded(part.source, lows, shape, [s.window.axis for s in part.spreads if s.clamps])
    inputs = [Access(padded, tuple(map(Index.__add__, indices, lows))), weights]
    written = []
    for index in op.outputs[0].indices:
        written.append(index.substitute(here))
        written += [phases[index.name].index] if index.name in phases else []
    dtype = op.result.dtype
    x, w = (expr.convert(expr.arg(k, a.tensor.dtype), dtype) for k, a in enumerate(inputs))
    # A phase with fewer taps than another gets weights of zero, which must not meet an infinity.
    x = expr.select(expr.all_of(is_met), x, expr.const(0, dtype)) if dtype.is_float else x
    add, multiply = ("addf", "mulf") if dtype.is_float else ("addi", "muli")
    body = expr.apply(add, expr.arg(2, dtype), expr.apply(multiply, x, w))
    return replace(
        op,
        name="linalg.generic",
        loops=tuple(sorted(order, key=lambda loop: loop.is_reduction)),
        inputs=tuple(inputs),
        outputs=(Access(start, tuple(written)),),
        body=(body,),
        attributes={AMPLIFIED: None} if AMPLIFIED in op.attributes else {},
    ).result


def _weights(
    op: StructuredOp, old: Access, loops: Sequence[Loop], taps: Mapping[str, Sequence[Index]]
) -> Access | str:
    """The filter by phases. `taps` gives the values of old loops whose weights add up to one."""
    extents, dtype = {loop.name: loop.extent for loop in op.loops}, old.tensor.dtype
    choices = [dict(zip(taps, values, strict=True)) for values in itertools.product(*taps.values())]
    if len(choices) > 1 and (not dtype.is_float or dtype is DType.bf16):
        return f"sums of its weights do not fit {dtype}"
    if len(choices) > _MAX_MERGED:
        return "too many weights would be added into one"
    reads = [substitute_access(old, choice) for choice in choices]
    guards = [expr.all_of(expr.within(i, extents[x]) for x, i in c.items()) for c in choices]
    indices = [*expr.indices_in(guards), *(index for read in reads for index in read.indices)]
    used = frozenset().union(*(index.variables for index in indices))
    own = tuple(loop for loop in loops if loop.name in used)
    wide = DType.f32 if dtype is DType.f16 else dtype
    terms = [
        expr.select(guard, expr.convert(expr.arg(k, dtype), wide), expr.const(0, wide))
        for k, guard in enumerate(guards)
    ]
    total = expr.convert(reduce(lambda left, right: expr.apply("addf", left, right), terms), dtype)
    point = tuple(loop.index for loop in own)
    output = Access(Empty(tuple(loop.extent for loop in own), dtype), point)
    parallel = tuple(replace(loop, is_reduction=False) for loop in own)
    made = StructuredOp(
        "linalg.generic", parallel, tuple(reads), (output,), (total,), label=op.label
    )
    data = known_value(made.result)
    if data is not None and not np.isfinite(data).all():
        return "its weights are not finite, so the zeros that they meet matter"
    return Access(made.result if data is None else build.constant(data), point)


def _padded(
    tensor: Tensor, lows: Sequence[int], shape: Sequence[int], clamped: Sequence[int] = ()
) -> Tensor:
    """With zeros, or along the `clamped` axes with copies of the edge."""
    if clamped:
        longer = [shape[k] if k in clamped else n for k, n in enumerate(tensor.shape)]
        indices = tuple(
            minimum(maximum(index - lows[k], 0), tensor.shape[k] - 1) if k in clamped else index
            for k, index in enumerate(build.point(longer))
        )
        tensor = build.compute("linalg.generic", longer, [Access(tensor, indices)], lambda x: x)
        lows = [low * (k not in clamped) for k, low in enumerate(lows)]
    if tuple(shape) == tensor.shape:
        return tensor
    highs = [n - low - own for n, low, own in zip(shape, lows, tensor.shape, strict=True)]
    return build.pad(tensor, lows, highs, build.splat(expr.const(0, tensor.dtype)))


def _fresh(name: str, taken: Mapping[str, Loop]) -> str:
    while name in taken:
        name += "_"
    return name
