"""Einsum, as a chain of sums of products of two operands each."""

from __future__ import annotations

import itertools
import math
import re
from collections.abc import Collection, Sequence
from dataclasses import dataclass

from iree_spv.frontend.layers import algebra, movement
from iree_spv.frontend.layers.value import Value, cast, require
from iree_spv.frontend.onnx.node import Call, converts
from iree_spv.index import Index
from iree_spv.ir import build
from iree_spv.sizes import same, typical

_TERM = re.compile(r"([a-zA-Z]*)(\.\.\.)?([a-zA-Z]*)")


@dataclass(frozen=True)
class _Factor:
    """A value with a distinct subscript for each axis."""

    value: Value
    axes: tuple[str, ...]

    def summed(self, kept: Collection[str]) -> _Factor:
        numbers = [k for k, axis in enumerate(self.axes) if axis not in kept]
        if not numbers:
            return self
        total = movement.squeeze(algebra.reduce(self.value, numbers, "add"), numbers)
        return _Factor(total, tuple(axis for axis in self.axes if axis in kept))


@converts("Einsum")
def einsum(call: Call, *inputs: Value) -> Value:
    equation = call.get("equation")
    left, arrow, right = equation.replace(" ", "").partition("->")
    terms = left.split(",")
    require(len(terms) == len(inputs), f"{equation!r} does not have {len(inputs)} operands")
    subscripts = [_subscripts(term, x.rank) for term, x in zip(terms, inputs, strict=True)]
    extents: dict[str, int] = {}
    for own, x in zip(subscripts, inputs, strict=True):
        for axis, extent in zip(own, x.shape, strict=True):
            known = extents.get(axis, 1)
            require(1 in (known, extent) or same(known, extent), f"{x} does not fit {equation!r}")
            extents[axis] = known if extent == 1 else extent
    if not arrow:
        right = "..." + "".join(sorted(x for x in left if x.isalpha() and left.count(x) == 1))
    spread = sum(axis.startswith("b_") for axis in extents) * ("..." in right)
    result = _subscripts(right, len(right.replace("...", "")) + spread)
    fits = len(set(result)) == len(result) and extents.keys() >= set(result)
    require(fits, f"the result of {equation!r} needs distinct subscripts of its operands")

    factors = [_factor(x, own, extents) for x, own in zip(inputs, subscripts, strict=True)]
    while len(factors) > 1:
        # The pair with the fewest products goes first.
        a, b = min(
            itertools.combinations(factors, 2),
            key=lambda pair: math.prod(typical(extents[x]) for x in {*pair[0].axes, *pair[1].axes}),
        )
        factors = [factor for factor in factors if factor is not a and factor is not b]
        kept = list(dict.fromkeys([*result, *(x for factor in factors for x in factor.axes)]))
        a, b = a.summed([*kept, *b.axes]), b.summed([*kept, *a.axes])
        axes = tuple(axis for axis in kept if axis in a.axes + b.axes)
        start = algebra.initial_sum(a.value, None, [extents[axis] for axis in axes])
        operands = [a.value.tensor, b.value.tensor]
        op = algebra.linalg_op([a.axes, b.axes, axes]).build(operands, start)
        factors.append(_Factor(a.value.holding(op.result), axes))
    total = factors[0].summed(result)
    ordered = movement.transpose(
        total.value, [total.axes.index(x) for x in result if x in total.axes]
    )
    shaped = movement.reshape(ordered, [extents[axis] for axis in result])
    return cast(shaped, inputs[0].dtype, inputs[0].unsigned)


def _subscripts(term: str, rank: int) -> list[str]:
    """A name for each axis. Those of an ellipsis are numbered from the last."""
    match = _TERM.fullmatch(term)
    require(match, f"the term {term!r} may hold only letters and one ellipsis")
    assert match
    before, ellipsis, after = match.groups()
    spread = rank - len(before + after)
    require(spread >= 0 if ellipsis else not spread, f"the term {term!r} does not have {rank} axes")
    middle = [f"b_{k}" for k in reversed(range(spread))]
    return [*(f"s_{x}" for x in before), *middle, *(f"s_{x}" for x in after)]


def _factor(x: Value, subscripts: Sequence[str], extents: dict[str, int]) -> _Factor:
    """The diagonal where a subscript repeats, and without the axes of extent 1."""
    pairs = list(zip(subscripts, x.shape, strict=True))
    axes = tuple(dict.fromkeys(axis for axis, extent in pairs if extent != 1))
    shape = [extents[axis] for axis in axes]
    here = dict(zip(axes, build.point(shape), strict=True))
    indices = [Index() if extent == 1 else here[axis] for axis, extent in pairs]
    return _Factor(x if len(axes) == x.rank else movement.view(x, shape, indices), axes)
