"""Find the values whose last digit can be amplified, however many layers later.

There are four kinds of amplifier:

    a step           floor(v), v < u, a cast to an integer
    a singularity    sqrt(v), log(v), u / v, where v may be what a cancellation left
    a cancellation   (v + c) - c, or v + c for a constant so large that it rounds v
    a gain           v * c for a large constant, where v may be what a cancellation left

Whatever reaches one is computed as the source spells it. A layer norm is none, since its variance
is a sum of squares plus a constant, and nor is a softmax, which divides by exponentials.
"""

from __future__ import annotations

import enum
import math
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass, replace

import numpy as np

from iree_spv.dtypes import Array
from iree_spv.ir import expr
from iree_spv.ir.expr import Expr
from iree_spv.ir.graph import AMPLIFIED, SMOOTH, Graph, StructuredOp, Tensor
from iree_spv.ir.steps import steps_among
from iree_spv.reference.domain import compact
from iree_spv.rewrites.common import arguments, contraction, tensor_read
from iree_spv.rewrites.constants import known_compact
from iree_spv.sizes import at_most

_LEAST_GUARD = 1e-7  # A smaller constant does not keep a value away from zero.
_COARSE = 2.0**10  # As a term or a factor, this makes the last digit of 1 more than 1e-4.
_SWALLOWING = 2.0**26
_CANCELLED = 2.0**-16  # What is left of an offset that was taken away again, at most.
_FEW_DIGITS = 10  # Bits. They hold the binomial filters up to 7x7.


class _Sign(enum.IntEnum):
    """What a value is by construction. The result of `max(u - v, 0)` counts as `ANY`."""

    ANY = 0
    NONNEGATIVE = 1
    POSITIVE = 2


# The operand in which each is steep somewhere, and the sign that keeps it away from there.
_SINGULAR: dict[str, tuple[int, _Sign | None]] = {
    **dict.fromkeys(("log", "log2", "log10", "rsqrt", "powf"), (0, _Sign.POSITIVE)),
    **dict.fromkeys(("sqrt", "cbrt", "log1p"), (0, _Sign.NONNEGATIVE)),
    **dict.fromkeys(("divf", "atan2", "copysign"), (1, _Sign.POSITIVE)),
    **dict.fromkeys(("asin", "acos", "acosh", "atanh", "tan"), (0, None)),
}
_KEEPS_SIGN = {"mulf", "divf", "sqrt", "rsqrt", "cbrt", "log1p", "absf"}
_KEEPS_SIGN |= {"minimumf", "minnumf", "select"}


@dataclass(frozen=True)
class _Facts:
    sign: _Sign = _Sign.ANY
    offset: float = 0.0  # The mean of the constants that were added to it.
    constant: Array | None = None


def mark_amplified(graph: Graph) -> Graph:
    """Set `AMPLIFIED` on the ops that hold an amplifier, or whose results reach one."""
    tensors, holders = _analyse(graph, lambda _: True)
    originals = iter(graph.ops)

    def rule(op: StructuredOp) -> Sequence[Tensor] | None:
        original = next(originals)
        if original not in holders and tensors.isdisjoint(original.results):
            return None
        return replace(op, attributes={**op.attributes, AMPLIFIED: None}).results

    return graph.rewrite(rule)


def amplified_tensors(graph: Graph, crosses: Callable[[StructuredOp], bool]) -> set[Tensor]:
    """The float tensors that reach an amplifier, only through ops for which `crosses` holds."""
    return _analyse(graph, crosses)[0]


def has_few_digits(values: Array) -> bool:
    """Whether all are small whole numbers, times one power of two. Bytes times those are exact."""
    values = np.atleast_1d(compact(values))
    for part in (values.flat[:16], values):  # Trained weights fail at once.
        exponent = np.frexp(float(np.abs(part).max(initial=0)))[1]
        whole = np.ldexp(part.astype(np.float64), _FEW_DIGITS - exponent)
        if not (whole == np.rint(whole)).all():
            return False
    return True


def is_coarse(terms: Array) -> bool:
    """Whether adding one of them rounds an ordinary number, and does not swallow it as a mask."""
    sizes = np.abs(compact(terms))
    return bool(((sizes >= _COARSE) & (sizes < _SWALLOWING)).any())


def is_designed_filter(weights: Array) -> bool:
    """Whether it is like a blur or a Sobel filter, and unlike what training gives."""
    return has_few_digits(weights) or bool(compact(weights).min() >= 0)


def _analyse(
    graph: Graph, crosses: Callable[[StructuredOp], bool]
) -> tuple[set[Tensor], set[StructuredOp]]:
    facts = {port.tensor: _Facts() for port in graph.inputs}  # Of all that varies.
    amplified: dict[StructuredOp, list[Expr]] = {}
    for op in graph.ops:
        if any(tensor in facts for tensor in op.tensors) or expr.indices_in(op.body):
            own = _facts_in(op, facts)
            facts.update(zip(op.results, (own[root] for root in op.body), strict=True))
            if SMOOTH not in op.attributes and (found := list(_amplified_in(op, own))):
                amplified[op] = found
    tensors: set[Tensor] = set()
    for op in reversed(graph.ops):
        passes_on = not tensors.isdisjoint(op.results) and crosses(op)
        for e in expr.walk([*amplified.get(op, ()), *(op.body if passes_on else ())]):
            if e.dtype.is_float and (tensor := tensor_read(op, e)):
                tensors.add(tensor)
    return tensors, set(amplified)


def _amplified_in(op: StructuredOp, facts: Mapping[Expr, _Facts]) -> Iterator[Expr]:
    """The values that the op's own amplifiers take."""
    nodes = [e for e in facts if e.args and facts[e].constant is None]
    for step in steps_among(nodes, op.body):
        if step.op == "powf":
            yield from (e for e in step.args[1:] if facts[e].constant is None)
        elif step in facts and step.args[0].dtype.is_float and not _tests_kind(op, step, facts):
            yield step
    for e in nodes:
        operands = [facts[operand] for operand in e.args]
        constants = [it.constant for it in operands if it.constant is not None]
        if e.op in _SINGULAR:
            number, safe = _SINGULAR[e.op]
            if e.op == "powf" and _all(operands[1], lambda power: (power >= 0) & (power % 1 == 0)):
                continue
            if operands[number].constant is None and not (safe and operands[number].sign >= safe):
                yield e.args[number]
        elif e.op in ("addf", "subf") and constants:
            cancels = abs(facts[e].offset) < _CANCELLED * min(abs(it.offset) for it in operands)
            if cancels or any(map(is_coarse, constants)):
                yield e
        if e.op in ("mulf", "divf") and _is_large_gain(e.op, *operands):
            yield e


def _is_large_gain(op: str, left: _Facts, right: _Facts) -> bool:
    if op == "divf":
        return not left.sign and _all(right, lambda c: np.abs(c) <= 1 / _COARSE)
    pairs = ((left, right), (right, left))
    return any(not v.sign and _all(gain, lambda c: np.abs(c) >= _COARSE) for v, gain in pairs)


def _tests_kind(op: StructuredOp, step: Expr, facts: Mapping[Expr, _Facts]) -> bool:
    """Whether it only looks for NaN or an infinity."""
    return step.op == "cmpf" and (
        step.attr in ("ord", "uno")
        or are_same(op, *step.args)
        or any(_all(facts[operand], np.isinf) for operand in step.args)
    )


def _facts_in(op: StructuredOp, varying: Mapping[Tensor, _Facts]) -> dict[Expr, _Facts]:
    """For each node of the body, operands first."""
    found: dict[Expr, _Facts] = {}
    is_product, running = bool(contraction(op)), arguments(op)[len(op.inputs) :]
    for e in expr.walk(op.body):
        tensor = tensor_read(op, e)
        if e.op == "const":
            found[e] = _of_constant(e.array)
        elif tensor is None:
            found[e] = _derived(op, e, [found[operand] for operand in e.args])
        elif tensor in varying or is_product or (value := known_compact(tensor)) is None:
            found[e] = varying.get(tensor, _Facts())
        else:
            own = _of_constant(value)
            found[e] = _Facts(own.sign) if e in running or e.args else own
    return found


def _of_constant(value: Array) -> _Facts:
    with np.errstate(all="ignore"):
        value = value.astype(np.float64)
        least, mean = value.min(initial=math.inf), value.sum() / max(value.size, 1)
    return _Facts(_Sign(int(least >= 0) + int(least >= _LEAST_GUARD)), float(mean), value)


def _derived(op: StructuredOp, e: Expr, operands: Sequence[_Facts]) -> _Facts:
    if e.op == "position" and not e.index.terms:  # A run-time size, such as a mean divides by.
        return _Facts(_Sign.POSITIVE if at_most(1, e.index.low) else _Sign.ANY)
    if e.op in ("extsi", "sitofp") and operands[0].constant is None:
        return _Facts(operands[0].sign)
    if not (e.dtype.is_float and operands):
        return _Facts()
    first, last = operands[0], operands[-1]
    if e.op in ("extf", "truncf"):
        return first
    signs = [it.sign for it in operands[e.op == "select" :]]
    is_square = e.op == "mulf" and are_same(op, *e.args)
    if is_square or (e.op == "powf" and _all(last, lambda power: power % 2 == 0)):
        sign = max(first.sign, _Sign.NONNEGATIVE)
    elif e.op in ("exp", "exp2", "cosh"):
        sign = _Sign.POSITIVE
    elif e.op in ("addf", "maximumf", "maxnumf"):
        sign = min(signs) and max(signs)
    else:
        sign = first.sign if e.op == "powf" else min(signs) if e.op in _KEEPS_SIGN else _Sign.ANY
    offsets = {
        "addf": first.offset + last.offset,
        "subf": first.offset - last.offset,
        "negf": -first.offset,
        "mulf": first.offset * last.offset,
        "divf": first.offset / last.offset if last.offset else 0.0,
    }
    return _Facts(sign, offsets.get(e.op, 0.0))


def are_same(op: StructuredOp, left: Expr, right: Expr) -> bool:
    while left.op == right.op == "extf":
        left, right = left.args[0], right.args[0]
    if left.op == right.op == "arg":
        return op.operands[left.number] == op.operands[right.number]
    return left is right


def _all(facts: _Facts, holds: Callable[[Array], Array]) -> bool:
    """Whether the value is a constant, for each of whose elements a condition holds."""
    with np.errstate(all="ignore"):
        return facts.constant is not None and bool(holds(facts.constant).all())
