"""Values with an extent that depends on the data.

Such a value has its largest size, and a count on the device says how much of it is meant. Ops run
over the whole, and what they make of the rest is arbitrary. `carry` finds from their accesses
where the count goes. The largest size may itself be a run-time size.
"""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from functools import reduce

from iree_spv.dtypes import DType
from iree_spv.errors import InputError
from iree_spv.frontend.layers import lookup, movement
from iree_spv.frontend.layers.scalar import Scalar
from iree_spv.frontend.layers.value import Value, apply, of_sizes, require
from iree_spv.index import Index
from iree_spv.ir import expr
from iree_spv.ir.graph import Loop, Result, StructuredOp, Tensor, producers
from iree_spv.sizes import at_most, gcd, maximum

_UNSUPPORTED = "it cannot work so along an axis whose size depends on the data"


@dataclass(frozen=True, eq=False, repr=False)
class Counted(Value):
    """Along the axis `along`, only the first `count` elements are meant."""

    along: int = field(kw_only=True)
    count: Value = field(kw_only=True)  # One i32.

    @property
    def most(self) -> int:
        return self.shape[self.along]


def counted(x: Value, axis: int, count: Value) -> Value:
    if not x.shape[axis]:
        return x
    if x.shape[axis] == 1:  # It would broadcast.
        x = extended(x, axis, 2)
    return Counted(x.tensor, x.unsigned, along=axis, count=count)


def count_along(x: Value, axis: int) -> Value:
    if isinstance(x, Counted) and x.along == axis:
        return x.count
    return of_sizes([x.shape[axis]], (), DType.i32)


def capped(count: Value, most: int, cap: int) -> Value:
    """The lesser of `cap` and a count of at most `most`."""
    return count if at_most(most, cap) else apply(lambda n: n.call("min", cap), count)


def is_same(a: Tensor, b: Tensor) -> bool:
    """Whether two counts are one, or are made by the same formulas from one."""
    if a is b or not (isinstance(a, Result) and isinstance(b, Result)):
        return a is b
    is_alike = a.op.body == b.op.body and not (a.op.loops or b.op.loops or a.op.tables)
    return is_alike and all(
        is_same(p.tensor, q.tensor) for p, q in zip(a.op.inputs, b.op.inputs, strict=False)
    )


def whole(x: Value) -> Value:
    return Value(x.tensor, x.unsigned) if isinstance(x, Counted) else x


def extended(x: Value, axis: int, extent: int) -> Value:
    high = [(extent - x.shape[axis]) * (k == axis) for k in range(x.rank)]
    return movement.pad(whole(x), [0] * x.rank, high, x.filled(0))


def filled_up(x: Value, filler: Value) -> Value:
    """The whole value, with one number wherever it is not meant."""
    if not isinstance(x, Counted):
        return x
    places = lookup.iota(x.shape, x.along)
    return apply(lambda a, b, k, n: a.where(k < n, b), x, filler, places, x.count)


def either(condition: Value, a: Value, b: Value) -> Value:
    """`a` if one boolean holds, else `b`. They differ at most along an axis that has a count."""
    axes = {x.along for x in (a, b) if isinstance(x, Counted)}
    shapes = {(x.type, *(n * (k not in axes) for k, n in enumerate(x.shape))) for x in (a, b)}
    require(
        len(shapes) == 1 >= len(axes),
        "data decides its condition, so the branches must give tensors of one shape and "
        f"type, not {a} and {b}; export the model with one branch",
    )
    if not axes:
        return a.holding(apply(Scalar.where, a, condition, b).tensor)
    (axis,) = axes
    padded = [extended(x, axis, maximum(a.shape[axis], b.shape[axis])) for x in (a, b)]
    count = either(condition, count_along(a, axis), count_along(b, axis))
    return counted(either(condition, *padded), axis, count)


def carry(
    results: Sequence[Value], inputs: Sequence[Value | None], may_reduce: bool
) -> list[Value]:
    """The results of ops that have no label yet, with the counts that the inputs give them.

    A reduction leaves out what is not meant, if it may; a mean, for one, would still be wrong.
    """
    found = {x.tensor: x for x in inputs if isinstance(x, Counted)}
    new: dict[Tensor, Tensor] = {}
    for old in producers([x.tensor for x in results]):
        if not old.label:
            op = _follow(old.with_tensors(new), found, may_reduce)
            new.update(zip(old.results, op.results, strict=True))
    tensors = [new.get(x.tensor, x.tensor) for x in results]
    return [
        replace(found[tensor], unsigned=x.unsigned)
        if tensor in found
        else replace(x, tensor=tensor)
        for x, tensor in zip(results, tensors, strict=True)
    ]


def _follow(op: StructuredOp, found: dict[Tensor, Counted], may_reduce: bool) -> StructuredOp:
    """The op as it must be on counted operands. Adds its results to those, if they have a count."""
    reads: list[tuple[Tensor, Sequence[Index | None]]] = [
        (a.tensor, a.indices) for a in op.operands
    ]
    lookups = (e for e in expr.walk(op.body) if e.op == "extract")
    reads += [(op.tables[e.number], list(map(expr.index_of, e.args))) for e in lookups]
    loops: dict[Loop, dict[Counted, Value]] = {}
    for tensor, indices in reads:
        if (x := found.get(tensor)) and (index := indices[x.along]) is not None:
            loop, count = _loop_along(op, index, x)
            loops.setdefault(loop, {})[x] = count
    if not loops:
        return op
    require(len(loops) == 1, "it joins two axes whose sizes depend on the data")
    ((loop, operands),) = loops.items()
    counts = list({count.tensor: count for count in operands.values()}.values())
    if len(counts) > 1:  # Either they are equal, or an operand of one element broadcasts.
        op = op.with_tensors({x.tensor: repeating(x, x.most).tensor for x in operands})
    count = reduce(lambda a, b: apply(lambda p, q: q.where(p.compare("eq", 1), p), a, b), counts)
    if loop.is_reduction:
        require(may_reduce, _UNSUPPORTED)
        is_meant = lookup.at(loop.index) < lookup.Table(len(op.tables), count)[()]
        kept = [expr.arg(k, e.dtype) for k, e in enumerate(op.body, len(op.inputs))]
        body = tuple(map(expr.select, [is_meant.expr] * len(kept), op.body, kept))
        return replace(op, body=body, tables=(*op.tables, count.tensor))
    for result, access in zip(op.results, op.outputs, strict=True):
        require(loop.index in access.indices, _UNSUPPORTED)
        found[result] = Counted(result, along=access.indices.index(loop.index), count=count)
    return op


def _loop_along(op: StructuredOp, index: Index, x: Counted) -> tuple[Loop, Value]:
    """The loop whose first trips read just what is meant, and how many those are.

    In a reshape, several trips may share a place along the axis, or one trip may take several.
    """
    index = index.substitute({loop.name: Index() for loop in op.loops if loop.extent == 1})
    for loop in op.loops:
        common = gcd(loop.extent, x.most)
        trips, places = loop.extent // common, x.most // common
        may_differ = op.name == "tensor.reshape" and common != 1
        if (trips == places or may_differ) and index // places == loop.index // trips:
            break
    else:
        raise InputError(_UNSUPPORTED)
    return loop, x.count if trips == places else apply(lambda n: n * trips / places, x.count)


def repeating(x: Counted, extent: int) -> Value:
    """What is meant, and then its last element again up to a fixed size."""
    places = apply(lambda k, n: k.call("min", n - 1), lookup.iota([extent], 0), x.count)
    return movement.gather(x, places, x.along)
