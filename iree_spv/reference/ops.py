"""Evaluate one op by the meaning of `StructuredOp`, whatever its maps and body.

Results that do not depend on the order of the loops are computed a box at a time. The others step
through the loops that revisit an element, in order.
"""

from __future__ import annotations

import itertools
from collections.abc import Mapping

import numpy as np

from iree_spv.dtypes import Array
from iree_spv.errors import SourceError
from iree_spv.index import Index
from iree_spv.ir import expr, semantics
from iree_spv.ir.graph import NO_KEY, Access, Selection, StructuredOp, Tensor
from iree_spv.ir.reduction import Reduction, match_reduction
from iree_spv.reference.domain import Axes, Box, Domain, compact, contents, held_as, part
from iree_spv.reference.reductions import reduce_terms, wide


def evaluate_op(
    op: StructuredOp, values: Mapping[Tensor, Array], *, precise: bool = False
) -> tuple[Array, ...]:
    """The op's results, as read-only views. `values` need not hold constants."""
    if any(loop.extent == 0 for loop in op.loops):
        arrays = [contents(access.tensor, values) for access in op.outputs]
    else:
        with np.errstate(all="ignore"):
            arrays = (_select if isinstance(op, Selection) else _evaluate)(
                _Outputs(op, values, precise)
            )
    types = [held_as(result.dtype, precise).numpy for result in op.results]
    return tuple(
        np.broadcast_to(compact(array).astype(dtype, copy=False), array.shape)
        for array, dtype in zip(arrays, types, strict=True)
    )


class _Outputs(Domain):
    """A domain, with what writing to its op's outputs needs."""

    def __init__(self, op: StructuredOp, values: Mapping[Tensor, Array], precise: bool) -> None:
        super().__init__(op, values, precise)
        self.starts = self.arrays[len(op.inputs) :]
        self.accumulators = tuple(
            expr.arg(k, access.tensor.dtype) for k, access in enumerate(op.outputs, len(op.inputs))
        )
        self.own = [self._own_axes(access) for access in op.outputs]

    def _own_axes(self, access: Access) -> Axes:
        """The loops that have an axis to themselves: their points never meet in one element."""
        alone = [i for i in access.indices if i.is_linear and len(i.terms) == 1]
        return self.axes_named([name for index in alone for name in index.variables])

    def fresh(self, k: int) -> Array:
        dtype = held_as(self.op.outputs[k].tensor.dtype, self.precise)
        return np.array(self.starts[k], dtype.numpy, order="C")

    def targets(self, k: int, box: Box) -> Array:
        """The flat position in result `k` that each point of a box writes."""
        access, counters = self.op.outputs[k], self.counters(box)
        flat = np.zeros(self.shape(self.axes, box), np.int64)
        for index, extent in zip(access.indices, access.tensor.shape, strict=True):
            position = np.asarray(index.evaluate(counters))
            if position.min() < 0 or position.max() >= extent:
                raise SourceError(f"{self.op} writes outside {access.tensor}, at {index}")
            flat = flat * extent + position
        return np.asarray(flat)


def _evaluate(domain: _Outputs) -> list[Array]:
    op, accumulators = domain.op, domain.accumulators
    revisited = {a for a, own in zip(accumulators, domain.own, strict=True) if own != domain.axes}
    results = []
    for k, (access, update) in enumerate(zip(op.outputs, op.body, strict=True)):
        in_range = all(map(Index.is_within, access.indices, access.tensor.shape))
        is_strided = in_range and all(i.is_linear and len(i.terms) <= 1 for i in access.indices)
        reduction = match_reduction(update, accumulators[k], accumulators)
        if (
            is_strided
            and domain.own[k] == domain.axes
            and revisited.isdisjoint(expr.walk([update]))
        ):
            results.append(_map(domain, k))
        elif reduction and is_strided:
            results.append(_reduce(domain, k, reduction))
        elif reduction and reduction.combiner == "addf":
            results.append(_scatter_add(domain, k, reduction))
        else:
            return _in_order(domain)
    return results


def _map(domain: _Outputs, k: int) -> Array:
    """A result of which each element is written at most once."""
    access, update = domain.op.outputs[k], domain.op.body[k]
    if update.op == "arg" and update.number in domain.views:
        value = domain.views[update.number]
    else:
        axes = domain.axes_of(update)
        value = np.empty(domain.shape(axes), held_as(update.dtype, domain.precise).numpy)
        for box in domain.boxes(axes):
            part(value, box)[...] = domain.evaluate([update], box)[0]
    value = np.broadcast_to(value, domain.extents)
    if value.size == access.tensor.size and all(i.name or i.high == 0 for i in access.indices):
        named = [axis for i in access.indices for axis in domain.axes_named(i.variables)]
        units = [axis for axis in range(value.ndim) if axis not in named]
        return value.transpose(named + units).reshape(access.tensor.shape)
    result = domain.fresh(k)
    _writable(domain, result, access)[...] = value
    return result


def _reduce(domain: _Outputs, k: int, reduction: Reduction) -> Array:
    result = domain.fresh(k)
    target = _writable(domain, result, domain.op.outputs[k])
    total = reduce_terms(domain, reduction, domain.own[k])
    target[...] = semantics.evaluate(
        reduction.combiner, wide(reduction.term.dtype), [target, total]
    )
    return result


def _writable(domain: Domain, result: Array, access: Access) -> Array:
    view = domain.view(result, access.indices)
    assert view is not None
    return view


def _scatter_add(domain: _Outputs, k: int, reduction: Reduction) -> Array:
    result = np.array(domain.starts[k], np.float64, order="C")
    for box in domain.boxes(domain.axes):
        (terms,) = domain.evaluate([reduction.term], box)
        np.add.at(result.reshape(-1), domain.targets(k, box), terms.astype(np.float64))
    return result


def _in_order(domain: _Outputs) -> list[Array]:
    """All results together: only the loops that every output owns run at once."""
    results = [domain.fresh(k) for k in range(len(domain.starts))]
    flats = [result.reshape(-1) for result in results]
    stepped = domain.axes - domain.axes.intersection(*domain.own)
    for box in domain.boxes(domain.axes - stepped):
        ranges = [
            [slice(i, i + 1) for i in range(span.stop)] if axis in stepped else [span]
            for axis, span in enumerate(box)
        ]
        for step in itertools.product(*ranges):
            places = [(flat, domain.targets(k, step)) for k, flat in enumerate(flats)]
            old = dict(
                zip(domain.accumulators, (np.asarray(f[at]) for f, at in places), strict=True)
            )
            new = domain.evaluate(domain.op.body, step, old)
            for (flat, at), value in zip(places, new, strict=True):
                flat[at] = value
    return results


def _select(domain: _Outputs) -> list[Array]:
    *rows, most, candidates = domain.extents
    picks = np.full((*rows, most), -1, np.int32)
    for row in np.ndindex(*rows):
        box = tuple(slice(k, k + 1) for k in (*row, 0, 0))

        def judged(number: int, own: Array, picked: Array, box: Box = box) -> Array:
            given = dict(zip(domain.accumulators, (own, picked), strict=True))
            (value,) = domain.evaluate([domain.op.body[number]], box, given)
            return np.broadcast_to(value.reshape(-1), own.shape)

        every = np.arange(candidates, dtype=np.int32)
        keys = judged(0, every, every)
        left = every[np.argsort(keys, kind="stable")][: np.count_nonzero(keys != NO_KEY)]
        for number in range(most):
            if not left.size:
                break
            picks[(*row, number)] = left[0]
            left = left[1:][judged(1, left, left[:1])[1:] == 0]
    return [picks, picks]
