"""Concatenate without copying: each part is stored straight into its place in the whole.

Such a concat is no dispatch. Its parts become tensors that have a buffer, and those buffers are
boxes inside the concat's own. A part that already lies elsewhere is copied by an op of its own,
which `flow.merge` usually turns into a second store of the part's producer.
"""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass, replace

from iree_spv.flow.group import has_reduction
from iree_spv.ir import build, expr
from iree_spv.ir.graph import KEEP, Access, Graph, Result, StructuredOp, Tensor

_IN_PLACE = "__in_place"  # The axis, on a concat whose parts are stored in place.
_MAX_SELECTED = 4  # Up to so many arguments or constants are concatenated by a select per element.


@dataclass(frozen=True)
class ConcatPart:
    """Where a tensor lies in the outermost concat that holds it."""

    whole: Tensor
    origin: tuple[int, ...]


def is_in_place(op: StructuredOp) -> bool:
    return _IN_PLACE in op.attributes


def mark_concats(graph: Graph) -> Graph:
    """Mark the concats to be stored in place. Each of their parts is a result in no other one."""
    computed: set[Tensor] = set()  # What depends on a reduction, and so has a dispatch to store it.
    leaves: dict[Tensor, int] = {}
    earlier: dict[tuple[int, tuple[Tensor, ...]], Tensor] = {}
    lengths: set[int] = set()
    claimed: set[Tensor] = set()

    def rule(op: StructuredOp) -> Sequence[Tensor] | None:
        is_computed = has_reduction(op) or not computed.isdisjoint(op.tensors)
        results: Sequence[Tensor] = op.results
        if (axis := _concat_axis(op)) is not None:
            given = [access.tensor for access in op.inputs]
            count = sum(leaves.get(part, 1) for part in given)
            if is_computed or count > _MAX_SELECTED:
                listed = tuple(_with_slices_joined(given, axis))
                parts = _with_earlier_concats(listed, axis, earlier, lengths)
                if len(parts) > 1:
                    parts = [_like(op, _in_place(op, parts, axis, claimed))]
                results = parts
                earlier[axis, listed] = parts[0]
                lengths.add(len(listed))
            leaves[results[0]] = count
        computed.update(results if is_computed else ())
        return results

    return graph.rewrite(rule)


def find_parts(ops: Sequence[StructuredOp]) -> dict[Tensor, ConcatPart]:
    """The place of each part of the marked concats among these ops, through any nesting."""
    found: dict[Tensor, ConcatPart] = {}
    for op in filter(is_in_place, reversed(ops)):
        outer = found.get(op.result) or ConcatPart(op.result, (0,) * len(op.result.shape))
        for access in op.inputs:
            found[access.tensor] = ConcatPart(outer.whole, _origin(access, outer.origin))
    return found


def stored_parts(tensor: Tensor, most: int) -> list[tuple[Tensor, tuple[int, ...]]] | None:
    """The stored tensors that make up this one, with their origins; None if there are too many."""
    found: list[tuple[Tensor, tuple[int, ...]]] = []
    waiting = [(tensor, (0,) * len(tensor.shape))]
    while waiting:
        if len(found) + len(waiting) > most:
            return None
        part, origin = waiting.pop()
        if isinstance(part, Result) and is_in_place(part.op):
            waiting += [(a.tensor, _origin(a, origin)) for a in reversed(part.op.inputs)]
        else:
            found.append((part, origin))
    return found


def _origin(part: Access, outer: Sequence[int]) -> tuple[int, ...]:
    return tuple(at - index.constant for at, index in zip(outer, part.indices, strict=True))


def _concat_axis(op: StructuredOp) -> int | None:
    """The axis, if the op is what `build.concat` makes of its inputs."""
    parts = [access.tensor for access in op.inputs]
    if len(parts) < 2 or len(op.outputs) != 1 or op.body[0].op != "select":
        return None
    shape = op.result.shape
    if any(len(part.shape) != len(shape) or part.dtype is not op.result.dtype for part in parts):
        return None
    axes = {k for part in parts for k, extent in enumerate(shape) if part.shape[k] != extent}
    if len(axes) != 1:
        return None
    same = _op_of(build.concat(parts, min(axes)))
    facts = [(it.loops, it.inputs, it.outputs[0].indices, it.body) for it in (op, same)]
    return min(axes) if facts[0] == facts[1] else None


def _with_slices_joined(parts: Sequence[Tensor], axis: int) -> list[Tensor]:
    """The parts, with each run of slices that make up a whole tensor replaced by that tensor."""
    joined: list[Tensor] = []
    first, reached = 0, None  # Where the current run begins, and its source and end.
    for part in parts:
        source, start = _as_slice(part, axis)
        if start == 0:
            first, reached = len(joined), (source, 0)
        joined.append(part)
        end = start + part.shape[axis]
        reached = (source, end) if reached == (source, start) else None
        if reached == (source, source.shape[axis]):
            joined[first:] = [source]
    return joined


def _as_slice(tensor: Tensor, axis: int) -> tuple[Tensor, int]:
    """The tensor of which this one is a run along `axis`, and where the run starts."""
    if isinstance(tensor, Result) and tensor.op.body == (expr.arg(0, tensor.dtype),):
        op, here = tensor.op, build.point(tensor.shape)
        source, indices = op.operands[0].tensor, op.operands[0].indices
        if op.inputs and not has_reduction(op) and op.outputs[0].indices == here:
            start = indices[axis].constant if len(indices) == len(here) else 0
            shifted = tuple(index + start * (k == axis) for k, index in enumerate(here))
            pairs = enumerate(zip(source.shape, tensor.shape, strict=False))
            is_kept = isinstance(source, Result) and KEEP in source.op.attributes
            if (
                indices == shifted
                and not is_kept
                and all(k == axis or n == m for k, (n, m) in pairs)
            ):
                return source, start
    return tensor, 0


def _with_earlier_concats(
    parts: tuple[Tensor, ...],
    axis: int,
    earlier: dict[tuple[int, tuple[Tensor, ...]], Tensor],
    lengths: set[int],
) -> list[Tensor]:
    """Nest as a dense block does: `concat(a, b, c)` after `concat(a, b)` extends the latter."""
    # Only the lengths that occur are tried, or a wide concat would take quadratic time.
    for count in sorted((n for n in lengths if 1 < n <= len(parts)), reverse=True):
        if head := earlier.get((axis, parts[:count])):
            return [head, *parts[count:]]
        if tail := earlier.get((axis, parts[-count:])):
            return [*parts[:-count], tail]
    return list(parts)


def _in_place(op: StructuredOp, parts: Sequence[Tensor], axis: int, claimed: set[Tensor]) -> Tensor:
    own = []
    for part in parts:
        if part in claimed or not isinstance(part, Result):
            part = _like(op, build.elementwise(lambda value: value, part))
        claimed.add(part)
        own.append(part)
    return replace(_op_of(build.concat(own, axis)), attributes={_IN_PLACE: axis}).result


def _like(op: StructuredOp, made: Tensor) -> Tensor:
    """A new op's result, with the op standing for the same layer as `op`."""
    kept = replace(_op_of(made), name=op.name, label=op.label, location=op.location)
    return replace(kept, precision=op.precision).result


def _op_of(made: Tensor) -> StructuredOp:
    assert isinstance(made, Result)
    return made.op
