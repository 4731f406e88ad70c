"""The ways in which a group of ops grows: a dispatch whose tensors are not yet laid out.

Its expressions read tensors with `element`. Taking in a producer replaces those reads.
"""

from __future__ import annotations

from collections.abc import Container, Mapping, Sequence
from dataclasses import replace

from iree_spv.dtypes import DType
from iree_spv.flow.dispatch import Dispatch
from iree_spv.flow.invert import Inverse, invert
from iree_spv.flow.stage import Accumulator, Operand, Stage, Write, accumulator, coordinate
from iree_spv.index import Index
from iree_spv.ir import build, expr
from iree_spv.ir.expr import TRUE, Expr
from iree_spv.ir.graph import Constant, Empty, Loop, Result, StructuredOp, Tensor
from iree_spv.ir.product import match_product
from iree_spv.ir.reduction import match_reduction
from iree_spv.sizes import maximum, typical

_MAX_READS = 4  # The gates of an LSTM.


def storing(number: int, tensor: Tensor) -> Dispatch:
    """A group that copies a tensor to the graph's result of that number."""
    loops = build.parallel_loops(tensor.shape)
    here = _without_unit_loops(build.point(tensor.shape), loops)
    return Dispatch((Stage(loops, writes=(Write(number, here, element(tensor, here)),)),))


def computing(op: StructuredOp, results: Sequence[Result]) -> Dispatch:
    """A group that runs one op and stores some of its results."""
    if has_reduction(op):
        stage, values = _reduction(op)
    else:
        stage, values = Stage(op.loops), _body_at(op, _unit_loops(op.loops))
    writes = tuple(Write(r, _own_indices(op, r), values[r.number]) for r in results)
    return Dispatch((replace(stage, writes=writes),), (op,))


def inlined(group: Dispatch, op: StructuredOp) -> Dispatch:
    """Compute an op without reductions at each place where the group reads it."""
    values = {
        site.read: _body_at(op, _point_of(op, result, site.indices or ()))[result.number]
        for result in op.results
        for site in group.sites.get(result, ())
    }
    return replace(group.substitute(values), fused=(*group.fused, op))


def rooted(group: Dispatch, op: StructuredOp) -> Dispatch | None:
    """Move the group into the loops of a reduction that it reads, if it reads it one to one."""
    sites = [(r, site) for r in op.results for site in group.sites.get(r, ())]
    if group.root.op or any(site.indices is None for _, site in sites):
        return None
    inverses = [
        invert(group.loops, site.indices or (), result.shape, _own_indices(op, result))
        for result, site in sites
    ]
    inverse = inverses[0]
    if inverse is None or any(other != inverse for other in inverses):
        return None
    stage, finals = _reduction(op)
    values = {site.read: finals[result.number] for result, site in sites}
    writes = tuple(moved(write, inverse, values) for write in group.writes)
    return Dispatch((replace(stage, writes=writes),), (*group.fused, op))


def rooted_at_each_read(group: Dispatch, op: StructuredOp) -> Dispatch | None:
    """Run a reduction in the group's loops, with an accumulator for each element that is read.

    The gates of a recurrent cell are such slices of one product. None if work would be repeated.
    """
    sites = list({site.read: site for site in group.sites.get(op.results[0], ())}.values())
    if (
        group.root.op
        or group.is_selected
        or len(op.results) > 1
        or not 1 < len(sites) <= _MAX_READS
    ):
        return None
    stage, (final,) = _reduction(op)
    known = [
        it.indices
        for it in sites
        if it.indices and all(map(Index.is_within, it.indices, op.result.shape))
    ]
    if len(known) < len(sites) or typical(len(sites) * group.parallel_size - op.result.size) > 0:
        return None
    if not group.extents.keys().isdisjoint(loop.name for loop in stage.reduction_loops):
        return None
    operands: list[Operand] = []
    accumulators, values = [], {}
    for number, (site, indices) in enumerate(zip(sites, known, strict=True)):
        here = stage.with_loops((), _point_of(op, op.result, indices))
        (own,), running = here.accumulators, accumulator(number, here.running[0].dtype)
        operands += [it for it in dict.fromkeys(here.operands) if it not in operands]
        names = {
            expr.arg(k, it.value.dtype): expr.arg(operands.index(it), it.value.dtype)
            for k, it in enumerate(here.operands)
        }
        update, values[site.read] = expr.substitute(
            [own.update, final], values=names | {own.running: running}
        )
        accumulators.append(Accumulator(running, own.initial, update))
    loops, writes = (*group.loops, *stage.reduction_loops), group.substitute(values).writes
    return Dispatch(
        (Stage(loops, tuple(operands), tuple(accumulators), writes, op=op),), (*group.fused, op)
    )


def moved(write: Write, inverse: Inverse, values: Mapping[Expr, Expr]) -> Write:
    """A consumer's write in its producer's loops, where its reads have these values."""
    value, guard = expr.substitute([write.value, write.guard], inverse.point, values)
    indices = tuple(index.substitute(inverse.point) for index in write.indices)
    return Write(write.destination, indices, value, expr.all_of([inverse.guard, guard]))


def extended(group: Dispatch, extents: Mapping[str, int]) -> Dispatch:
    """The group with longer loops. The added points of parallel loops store nothing."""

    def longer(stage: Stage) -> Stage:
        loops = [replace(x, extent=maximum(x.extent, extents.get(x.name, 0))) for x in stage.loops]
        new = {loop.name: loop.index for loop in loops if loop not in stage.loops}
        inside = [expr.within(new[x.name], x.extent) for x in stage.parallel_loops if x.name in new]
        stage = stage.with_loops(loops, new)
        writes = [replace(w, guard=expr.all_of([w.guard, *inside])) for w in stage.writes]
        return replace(stage, writes=tuple(writes))

    return group.map_stages(longer)


def without_writes(group: Dispatch, tensors: Container[object]) -> Dispatch:
    """The group without its stores to these tensors, and without the stages that leaves idle."""
    stages = []
    for stage in group.stages:
        kept = tuple(write for write in stage.writes if write.destination not in tensors)
        if kept or stage is group.root or (stage.accumulators and not stage.window):
            stages.append(replace(stage, writes=kept))
    return replace(group, stages=tuple(stages))


def has_reduction(op: StructuredOp) -> bool:
    return any(loop.is_reduction for loop in op.loops)


def is_stored(tensor: Tensor) -> bool:
    """Whether reading the tensor takes a load, and so a binding."""
    return not (isinstance(tensor, Empty) or (isinstance(tensor, Constant) and tensor.is_splat))


def element(tensor: Tensor, indices: Sequence[Index | Expr]) -> Expr:
    if is_stored(tensor):
        args = tuple(expr.position(i) if isinstance(i, Index) else i for i in indices)
        return expr.node("element_of", tensor.dtype, args, tensor)
    if isinstance(tensor, Constant):
        bits = tensor.data[(0,) * len(tensor.shape) + (...,)].view(tensor.dtype.unsigned_numpy)
        return expr.from_bits(int(bits), tensor.dtype)
    return expr.const(0, tensor.dtype)


def _unit_loops(loops: Sequence[Loop]) -> dict[str, Index]:
    return {loop.name: Index() for loop in loops if loop.extent == 1}


def _without_unit_loops(indices: Sequence[Index], loops: Sequence[Loop]) -> tuple[Index, ...]:
    return tuple(index.substitute(_unit_loops(loops)) for index in indices)


def _own_indices(op: StructuredOp, result: Result) -> tuple[Index, ...]:
    return _without_unit_loops(op.outputs[result.number].indices, op.loops)


def _point_of(op: StructuredOp, result: Result, indices: Sequence[Index]) -> dict[str, Index]:
    """The point of an op's loops that makes an element of a result."""
    pairs = zip(op.outputs[result.number].indices, indices, strict=True)
    return {own.name: index for own, index in pairs if own.name} | _unit_loops(op.loops)


def _body_at(op: StructuredOp, point: Mapping[str, Index]) -> tuple[Expr, ...]:
    values = {
        expr.arg(k, access.tensor.dtype): element(
            access.tensor, [index.substitute(point) for index in access.indices]
        )
        for k, access in enumerate(op.operands)
        if k in op.used_arguments
    }
    return _with_tables(op, expr.substitute(op.body, point, values))


def _with_tables(op: StructuredOp, roots: Sequence[Expr]) -> tuple[Expr, ...]:
    def change(e: Expr) -> Expr | None:
        if e.op != "extract":
            return None
        table = op.tables[e.attr]
        return element(table, list(map(_clamped, e.args, table.shape)))

    return expr.transform(roots, change) if op.tables else tuple(roots)


def _clamped(index: Expr, extent: int) -> Expr:
    """A signed index of any width, as an i32 in `range(extent)`."""
    if index.op == "extsi" or index.dtype.bits < 32:
        narrow = index.args[0] if index.op == "extsi" else index
        index = expr.convert(narrow, DType.i32) if narrow.dtype.bits <= 32 else narrow
    known = expr.index_of(index)
    if known is None or not known.is_within(extent):
        index = expr.apply("maxsi", index, expr.const(0, index.dtype))
        index = expr.apply("minsi", index, expr.convert(expr.position(extent - 1), index.dtype))
    return expr.convert(index, DType.i32)


def _operands(op: StructuredOp) -> tuple[Operand, ...]:
    operands = []
    for k, access in enumerate(op.inputs):
        tensor = access.tensor
        used = tensor if k in op.used_arguments else Empty(tensor.shape, tensor.dtype)
        axes = [coordinate(a, n) if n != 1 else Index() for a, n in enumerate(tensor.shape)]
        operands.append(Operand(access.indices, element(used, axes)))
    return tuple(operands)


def _reduction(op: StructuredOp) -> tuple[Stage, tuple[Expr, ...]]:
    """The op as a stage that stores nothing, and its results in terms of the accumulators."""
    running = tuple(accumulator(r.number, r.dtype) for r in op.results)
    values = {expr.arg(len(op.inputs) + k, own.dtype): own for k, own in enumerate(running)}
    updates = _with_tables(op, expr.substitute(op.body, _unit_loops(op.loops), values))
    accumulators = tuple(
        Accumulator(own, element(access.tensor, _own_indices(op, result)), update)
        for own, access, result, update in zip(
            running, op.outputs, op.results, updates, strict=True
        )
    )
    if len(running) == 1 and running[0].dtype in (DType.f16, DType.bf16):
        # A sum's order is ours to choose. Were each step rounded to 16 bits, the choice would
        # show in the third digit; so the sum runs in f32 and is rounded once.
        form = match_reduction(updates[0], running[0], running)
        if form and form.combiner == "addf":
            wide = accumulator(0, DType.f32)
            term = expr.convert(form.term, DType.f32)
            if (product := match_product(form)) and product.guard is TRUE:
                term = expr.apply(
                    "mulf", *(expr.convert(s.value, DType.f32) for s in product.sides)
                )
            initial = expr.convert(accumulators[0].initial, DType.f32)
            accumulators = (Accumulator(wide, initial, expr.apply("addf", wide, term)),)
            running = (expr.convert(wide, running[0].dtype),)
    return Stage(op.loops, _operands(op), accumulators, op=op), running
