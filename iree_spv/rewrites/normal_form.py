"""Turn every op into a gather, so that each element of a result has one owner.

Afterwards each output access is a permutation of the op's parallel loops (or 0 on an axis of length
1), every other loop is a reduction, and no op has a loop of extent 0 or a tensor without elements.
"""

from __future__ import annotations

import math
from collections.abc import Sequence
from dataclasses import replace

from iree_spv.errors import SourceError
from iree_spv.index import Index, linearize
from iree_spv.ir import build, expr
from iree_spv.ir.graph import Access, Empty, Graph, Loop, Selection, StructuredOp, Tensor
from iree_spv.ir.named import check_ranges
from iree_spv.rewrites.common import (
    accumulators,
    arguments,
    is_order_free,
    is_permutation,
    with_loops,
    without_loops,
)
from iree_spv.sizes import at_most, largest, typical

_MAX_SEARCH = 1 << 28  # Points that a gather may spend on finding who writes each element.


def normalize(graph: Graph) -> Graph:
    return _without_idle_results(graph.rewrite(normalize_op))


def _without_idle_results(graph: Graph) -> Graph:
    """torch-mlir takes a maximum together with its position, which would fix the order of steps."""
    used = {t for op in graph.ops for t in op.tensors} | {port.tensor for port in graph.results}
    originals = iter(graph.ops)

    def rule(op: StructuredOp) -> Sequence[Tensor] | None:
        wanted = [result.number for result in next(originals).results if result in used]
        if len(wanted) == len(op.outputs) or isinstance(op, Selection):
            return None
        kept = sorted({k for number in wanted for k in _needed_outputs(op, number)})
        made = dict(zip(kept, _only_outputs(op, kept).results, strict=True))
        return [made.get(result.number, result) for result in op.results]

    return graph.rewrite(rule)


def normalize_op(op: StructuredOp) -> Sequence[Tensor]:
    """The op's results in normal form. What has none is a `SourceError`."""
    if any(loop.extent == 0 for loop in op.loops):
        return [t if t.size else Empty(t.shape, t.dtype) for t in (a.tensor for a in op.outputs)]
    try:
        check_ranges(op.loops, op.outputs)
    except SourceError as error:
        raise SourceError(f"{op} writes outside its outputs: {error}") from None
    op = _without_empty_operands(op)
    if _owners(op) != frozenset(loop.name for loop in op.loops if not loop.is_reduction):
        op = without_loops(op, [loop.name for loop in op.loops if loop.extent == 1])
    if (whole := _as_gather(op)) is not None:
        return whole.results
    results: dict[int, Tensor] = {}
    for number in range(len(op.outputs)):
        if number not in results:
            group = _needed_outputs(op, number)
            if (part := _as_gather(_only_outputs(op, group))) is None:
                raise SourceError(
                    f"{op}: result {number} reads the running value of a result with another "
                    "indexing map, so its points cannot run in parallel; use separate ops"
                )
            results = dict(zip(group, part.results, strict=True)) | results
    return [results[number] for number in range(len(op.outputs))]


def _without_empty_operands(op: StructuredOp) -> StructuredOp:
    """Any read of a tensor without elements is out of range, so a zero will do."""
    if all(tensor.size for tensor in op.tensors):
        return op

    def zero(tensor: Tensor, rank: int) -> Tensor:
        return build.splat(expr.const(0, tensor.dtype), (1,) * rank)

    inputs = tuple(a if a.tensor.size else Access(zero(a.tensor, 0), ()) for a in op.inputs)
    tables = tuple(t if t.size else zero(t, len(t.shape)) for t in op.tables)
    return replace(op, inputs=inputs, tables=tables)


def _owners(op: StructuredOp) -> frozenset[str] | None:
    """The loops of which every output is a permutation, if there are such."""
    names = {frozenset(i.name for i in access.indices if i.name) for access in op.outputs}
    is_plain = len(names) == 1 and all(is_permutation(a, op.loops) for a in op.outputs)
    return names.pop() if is_plain else None


def _needed_outputs(op: StructuredOp, number: int) -> list[int]:
    """This output, and those whose running values it depends on."""
    every, group = accumulators(op), [number]
    for member in group:
        used = set(expr.walk([op.body[member]]))
        for k, access in enumerate(op.outputs):
            if every[k] in used and k not in group:
                here = build.point(access.tensor.shape)
                # An element that is written once holds its initial value whenever it is read.
                if len(_solve(op.loops, access, here, False)) < len(op.loops):
                    group.append(k)
    return group


def _only_outputs(op: StructuredOp, group: Sequence[int]) -> StructuredOp:
    """The op with only these results; the initial values of the others become inputs."""
    old, body = arguments(op), [op.body[k] for k in group]
    written = [len(op.inputs) + k for k in group]
    used = set(expr.walk(body))
    read = [k for k, argument in enumerate(old) if argument in used and k not in written]
    renumbered = {old[k]: expr.arg(new, old[k].dtype) for new, k in enumerate(read + written)}
    return replace(
        op,
        inputs=tuple(op.operands[k] for k in read),
        outputs=tuple(op.operands[k] for k in written),
        body=expr.substitute(body, values=renumbered),
    )


def _as_gather(op: StructuredOp) -> StructuredOp | None:
    """The op over the elements of its results; None if they are not indexed alike."""
    if (owners := _owners(op)) is not None:
        loops = tuple(replace(loop, is_reduction=loop.name not in owners) for loop in op.loops)
        return op if loops == op.loops else replace(op, loops=loops)
    if len({(access.tensor.shape, access.indices) for access in op.outputs}) > 1:
        return None
    # Renamed, so that no old loop is taken for one of the new.
    old = [Loop(f"r{k}", loop.extent, True) for k, loop in enumerate(op.loops)]
    op = with_loops(op, old, {a.name: b.index for a, b in zip(op.loops, old, strict=True)})
    shape, in_order = op.results[0].shape, not is_order_free(op)
    here = build.point(shape)
    solved = _solve(old, op.outputs[0], here, in_order)
    remaining = [loop for loop in old if loop.name not in solved]
    gather = with_loops(op, [*build.parallel_loops(shape), *remaining], solved)

    points, before = (math.prod(loop.extent for loop in x.loops) for x in (gather, op))
    reorders = in_order and any(
        later.name in solved.get(loop.name, Index()).variables
        for k, loop in enumerate(old)
        for later in old[k + 1 :]
    )
    if reorders or largest(points - 64 * (before + math.prod(shape))) > _MAX_SEARCH:
        raise SourceError(
            f"{op}: the output's indexing map cannot be inverted; index the output by its "
            "loops alone and move the arithmetic to the inputs' maps"
        )
    exists = [expr.within(solved[x.name], x.extent) for x in old if x.name in solved]
    lands = [expr.within(a - b, 1) for a, b in zip(gather.outputs[0].indices, here, strict=True)]
    guard = expr.all_of(exists + lands)
    updates = zip(gather.body, accumulators(op), strict=True)
    return replace(
        gather,
        name="linalg.generic",
        outputs=tuple(Access(access.tensor, here) for access in op.outputs),
        body=tuple(expr.select(guard, update, kept) for update, kept in updates),
    )


def _solve(
    loops: Sequence[Loop], access: Access, here: Sequence[Index], in_order: bool
) -> dict[str, Index]:
    """The values that loops must have for the access to touch `here`, given the other loops.

    With `in_order`, a choice falls on the innermost loop, which keeps the order of the writes.
    """
    shape = access.tensor.shape
    equations = sorted(zip(access.indices, here, strict=True), key=lambda pair: len(pair[0].terms))
    equations.append((linearize(access.indices, shape), linearize(here, shape)))
    solved: dict[str, Index] = {}
    settled: set[str] = set()
    for index, target in equations:
        unknown = [loop for loop in loops if loop.name in index.variables - settled]
        if not index.is_linear or not unknown:
            continue
        settled.update(loop.name for loop in unknown)
        weights = {loop: index.coefficient(loop.name) for loop in unknown}
        digits = sorted(unknown, key=lambda loop: -abs(typical(weights[loop])))
        spans = [abs(weights[loop]) * (loop.extent - 1) for loop in digits]
        if not all(at_most(sum(spans[k + 1 :]) + 1, abs(weights[x])) for k, x in enumerate(digits)):
            digits = [
                unknown[-1] if in_order else max(unknown, key=lambda loop: typical(loop.extent))
            ]
        number = sum((loop.index * weights[loop] for loop in digits), Index())
        rest = target - (index - number).substitute(solved) - number.low
        for loop in digits:
            digit, rest = rest // abs(weights[loop]), rest % abs(weights[loop])
            solved[loop.name] = digit if weights[loop] > 0 else loop.extent - 1 - digit
    return solved
