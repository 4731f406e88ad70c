"""Half precision: mark the ops that may use it, and give their sums of products f16 operands.

Accumulators and the signature stay f32. Each operand is rounded by an op of its own, beneath any
padding, so that the rounding can fuse with the producer and the padding with the sum. Weights
that would leave f16's range are first scaled by powers of two, and the sum is scaled back.

Two kinds of tensor stay in f32. One is what can leave f16's range. The other is what lies between
the last trained layer and an amplifier: a maximum must equal its source, and a coordinate in an
image of 2,000 pixels would be off by half a pixel.
"""

from __future__ import annotations

import difflib
from collections.abc import Collection, Iterable, Sequence
from dataclasses import replace

import numpy as np

from iree_spv.dtypes import Array, DType
from iree_spv.errors import InputError
from iree_spv.index import Index
from iree_spv.ir import build, expr
from iree_spv.ir.expr import Expr
from iree_spv.ir.graph import PARTIAL, Access, Constant, Empty, Graph, Result, StructuredOp, Tensor
from iree_spv.ir.product import MAX_HALF_RUN
from iree_spv.rewrites.amplification import amplified_tensors, is_designed_filter
from iree_spv.rewrites.common import arguments, channel_axes, contraction, is_elementwise
from iree_spv.rewrites.constants import known_compact
from iree_spv.rewrites.half_range import CEILING, LARGEST_HALF, LEAST_NORMAL_HALF, weight_exponents
from iree_spv.rewrites.magnitudes import magnitudes

PRECISIONS = ("f32", "f16", "f16-fast")

_MAX_VIEWS = 4  # Reshapes and transposes that may lie between a pad and the sum.
_LEAST_FAST = 2.0**-7  # Below this, products with the weights lose digits in f16.
_WINOGRAD_GROWTH = 2  # The transforms of F(2,3) give at most 2**2 times their largest input.


def check_precision(labels: Iterable[str], precision: str, keep_f32: Collection[str]) -> None:
    """Refuse an unknown precision, and a name that is no layer's."""
    if precision not in PRECISIONS:
        raise InputError(f"precision must be f32, f16 or f16-fast, not {precision!r}")
    layers = list(dict.fromkeys(filter(None, labels)))
    for name in keep_f32:
        if name not in layers:
            close = difflib.get_close_matches(str(name), layers)
            hint = f"similar are {close}" if close else f"the first are {layers[:5]}"
            raise InputError(
                f"keep_f32: there is no layer {name!r}; {hint if layers else 'none has a name'}"
            )


def lower_precision(graph: Graph, precision: str = "f16", keep_f32: Collection[str] = ()) -> Graph:
    """Set `precision` on each op of a normalized graph that may use it, and narrow the products."""
    narrowed: dict[Tensor, Tensor] = {}
    peaks = magnitudes(graph)
    unfit = {t for t, peak in peaks.items() if peak > LARGEST_HALF or 0 < peak < LEAST_NORMAL_HALF}
    wide = unfit | amplified_tensors(graph, lambda op: not _is_trained_layer(op))
    # Such as the sums over the first part of a concat, from which those over the next start.
    starts = {op.outputs[0].tensor for op in graph.ops if contraction(op)}
    originals = iter(graph.ops)  # `rule` sees the ops in this order.

    def narrow(tensor: Tensor, exponents: Array) -> Tensor:
        if exponents.any():
            return _marked(build.elementwise(_scaled_half, tensor, _powers(exponents)), precision)
        if tensor not in narrowed:
            narrowed[tensor] = _narrow(tensor, precision)
        return narrowed[tensor]

    def rule(op: StructuredOp) -> Sequence[Tensor] | None:
        original = next(originals)
        is_wide = not wide.isdisjoint(original.results)
        if op.label in keep_f32 or _needs_f32(op) or (is_wide and not _is_trained_layer(op)):
            return None
        read = [a.tensor for a in original.inputs if a.tensor in peaks] if contraction(op) else []
        if any(t in unfit and t.dtype is DType.f32 for t in read):
            return None
        is_risky = not unfit.isdisjoint(original.results) or any(
            0 < peaks[tensor] < _LEAST_FAST for tensor in read
        )
        op = replace(op, precision="f16" if is_risky else precision)
        if (exponents := _operand_exponents(op)) is None:
            op = replace(op, precision="f16")  # Sums in f32 allow far larger weights.
            exponents = _operand_exponents(op)
        if not exponents:
            return (_partial(op) if is_wide else op).results
        inputs = tuple(
            Access(narrow(access.tensor, exponents[k]), access.indices)
            if k in exponents
            else access
            for k, access in enumerate(op.inputs)
        )
        widened = {
            expr.arg(k, DType.f32): expr.convert(expr.arg(k, DType.f16), DType.f32)
            for k in exponents
        }
        op = replace(op, inputs=inputs, body=expr.substitute(op.body, values=widened))
        last = _scaled_back(op, exponents)
        return (_partial(last) if is_wide or original.result in starts else last).results

    return graph.rewrite(rule)


def _needs_f32(op: StructuredOp) -> bool:
    """Winograd's products cancel in the output transform, so they can be far larger than the
    result, and must not be stored in f16. The larger tiles also magnify errors in the operands."""
    is_large_tile = op.name == "winograd.multiply" and op.loops[0].extent > 4
    return is_large_tile or op.name == "winograd.output"


def _is_trained_layer(op: StructuredOp) -> bool:
    """Whether it is a product, other than with a filter such as a blur."""
    filters = (a.tensor.data for a in op.inputs if isinstance(a.tensor, Constant))
    return bool(contraction(op)) and not any(map(is_designed_filter, filters))


def _operand_exponents(op: StructuredOp) -> dict[int, Array] | None:
    """For both operands of an f32 sum of products, the powers of two to scale their elements by.

    None if the weights span too wide a range for products in f16.
    """
    product = contraction(op)
    operands = [side.operand for side in product.sides if side.operand] if product else []
    numbers = {e.number for e in operands if e.dtype is op.result.dtype is DType.f32}
    if len(numbers) != 2:
        return {}
    values = {k: known_compact(op.inputs[k].tensor) for k in sorted(numbers)}
    is_winograd = op.name == "winograd.multiply"
    exponents = {
        k: np.array(-_WINOGRAD_GROWTH * is_winograd) for k, value in values.items() if value is None
    }
    compensation = -int(sum(exponents.values()))  # With this on the weights, the sum needs none.
    is_fast = op.precision == "f16-fast"
    # No run of products can overflow if its weights add up to less than 1.
    ceiling = 1 / MAX_HALF_RUN if is_fast else CEILING
    preferred = None if is_fast and is_winograd else compensation
    for k, value in values.items():
        if value is not None:
            axes = channel_axes(op, op.inputs[k])
            if (found := weight_exponents(value, axes, ceiling, preferred)) is None:
                return None
            exponents[k] = found
    return exponents


def _scaled_back(op: StructuredOp, exponents: dict[int, Array]) -> StructuredOp:
    """The sum of scaled operands, divided by their scales. Its initial value is added last."""
    uniform = sum(int(e.item()) for e in exponents.values() if e.size == 1)
    scales = [Access(_powers(np.array(-uniform)), ())] if uniform else []
    for k, own in exponents.items():
        if own.size > 1:
            pairs = zip(op.inputs[k].indices, own.shape, strict=True)
            scales.append(Access(_powers(-own), tuple(i if n > 1 else Index() for i, n in pairs)))
    if not scales:
        return op
    start, shape = op.outputs[0], op.result.shape
    zero = Access(build.splat(expr.const(0, DType.f32), shape), start.indices)
    scaled = _partial(replace(op, outputs=(zero,))).result
    inputs = (start, Access(scaled, start.indices), *scales)
    initial, total, *factors = (expr.arg(k, DType.f32) for k in range(len(inputs)))
    for factor in factors:
        total = expr.apply("mulf", total, factor)
    return replace(
        op,
        name="linalg.generic",
        loops=tuple(loop for loop in op.loops if not loop.is_reduction),
        inputs=inputs,
        outputs=(Access(Empty(shape, DType.f32), start.indices),),
        body=(expr.apply("addf", total, initial),),
        attributes={},
    )


def _partial(op: StructuredOp) -> StructuredOp:
    return replace(op, attributes={**op.attributes, PARTIAL: True})


def _powers(exponents: Array) -> Tensor:
    return build.constant(np.asarray(np.ldexp(np.float32(1), exponents), np.float32))


def _half(value: Expr) -> Expr:
    return expr.convert(value, DType.f16)


def _scaled_half(value: Expr, scale: Expr) -> Expr:
    return _half(expr.apply("mulf", value, scale))


def _marked(tensor: Tensor, precision: str) -> Tensor:
    assert isinstance(tensor, Result)
    return replace(tensor.op, precision=precision).result


def _narrow(tensor: Tensor, precision: str) -> Tensor:
    if not (isinstance(tensor, Result) and _is_padded(tensor)):
        return _marked(build.elementwise(_half, tensor), precision)
    op = tensor.op
    inputs = tuple(Access(_narrow(a.tensor, precision), a.indices) for a in op.inputs)
    output = Access(Empty(tensor.shape, DType.f16), op.outputs[0].indices)
    halves = {old: expr.arg(old.number, DType.f16) for old in arguments(op)}
    body = expr.substitute(op.body, values=halves)
    return replace(op, inputs=inputs, outputs=(output,), body=body).result


def _is_padded(tensor: Tensor) -> bool:
    """Whether the tensor is a pad with an operand for its value, or a view of one."""
    for _ in range(_MAX_VIEWS + 1):
        if not (isinstance(tensor, Result) and len(tensor.op.outputs) == 1):
            break
        op = tensor.op
        sources = arguments(op)[: len(op.inputs)]
        if op.body[0].op == "select" and op.body[0].args[1:] == sources:
            reads_data = any(e.op in ("arg", "extract") for e in expr.walk(op.body[0].args[:1]))
            return is_elementwise(op) and not reads_data and op.name != "tensor.concat"
        if op.body != sources or not is_elementwise(op):
            break
        tensor = op.inputs[0].tensor
    return False
