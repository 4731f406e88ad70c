"""A group of ops on its way to becoming a dispatch, and the two ways in which it grows.

A group's expressions read tensors with `element`. Taking in a producer replaces those reads.
"""

from __future__ import annotations

import re
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from typing import TypeVar

from iree_spv.dtypes import DType
from iree_spv.flow.dispatch import Accumulator, Operand, Pool, Sweep, accumulator, coordinate
from iree_spv.flow.invert import invert
from iree_spv.index import Index, variable
from iree_spv.ir import build, expr
from iree_spv.ir.expr import TRUE, Expr
from iree_spv.ir.graph import STRATEGY, Constant, Empty, Loop, Result, StructuredOp, Tensor
from iree_spv.ir.product import match_product
from iree_spv.ir.reduction import match_reduction

_Reducing = TypeVar("_Reducing", "Group", Sweep)


@dataclass(frozen=True)
class Output:
    """What a group stores: the graph's result of that number, or a tensor that others read."""

    destination: int | Tensor
    indices: tuple[Index, ...]
    value: Expr
    guard: Expr = TRUE
    pool: Pool | None = None

    @property
    def expressions(self) -> list[Expr]:
        return [self.value, self.guard, *([self.pool.term] if self.pool else [])]

    def mapped(self, change: Callable[[Expr], Expr]) -> Output:
        pool = self.pool and replace(self.pool, term=change(self.pool.term))
        return replace(self, value=change(self.value), guard=change(self.guard), pool=pool)


@dataclass(frozen=True)
class Read:
    """A place where a group reads a tensor."""

    read: Expr
    repeated: bool  # Inside the reduction, and not once per point of the parallel loops.

    @property
    def indices(self) -> tuple[Index, ...] | None:
        """None if they depend on data."""
        found = [expr.index_of(index) for index in self.read.args]
        return None if None in found else tuple(index for index in found if index)


@dataclass(frozen=True, eq=False)
class Group:
    loops: tuple[Loop, ...]
    outputs: tuple[Output, ...]
    ops: tuple[StructuredOp, ...] = ()  # In the order in which they were taken in.
    root: StructuredOp | None = None
    operands: tuple[Operand, ...] = ()
    accumulators: tuple[Accumulator, ...] = ()
    earlier: tuple[Sweep, ...] = ()

    @staticmethod
    def storing(tensors: Mapping[int | Tensor, Tensor]) -> Group:
        """A group that copies tensors of one shape to their destinations."""
        shape = next(iter(tensors.values())).shape
        here = _without_unit_loops(build.point(shape), build.parallel_loops(shape))
        outputs = [Output(key, here, element(tensor, here)) for key, tensor in tensors.items()]
        return Group(build.parallel_loops(shape), tuple(outputs))

    @property
    def name(self) -> str:
        """An ASCII identifier, after the root or else the first op."""
        op = self.root or (self.ops[-1] if self.ops else None)
        return re.sub(r"\W", "_", op.name.removeprefix("linalg.") if op else "copy", flags=re.ASCII)

    @property
    def is_selected(self) -> bool:
        """Whether a strategy may have asked for something of the op whose loops these are."""
        return any(STRATEGY in op.attributes for op in ([self.root] if self.root else self.ops[:1]))

    @cached_property
    def extents(self) -> dict[str, int]:
        """Of its own loops and those of its sweeps."""
        return {loop.name: loop.extent for it in self.with_sweeps for loop in it.loops}

    @property
    def with_sweeps(self) -> list[Group | Sweep]:
        return [self, *self.earlier]

    @property
    def running(self) -> tuple[Expr, ...]:
        return tuple(accumulator(k, a.initial.dtype) for k, a in enumerate(self.accumulators))

    @property
    def stored(self) -> list[Tensor]:
        """The tensors that the group stores for other groups to read."""
        return [o.destination for o in self.outputs if isinstance(o.destination, Tensor)]

    @property
    def loop_expressions(self) -> list[Expr]:
        """Every expression that is a function of the loops, operands included."""
        found = [operand.element for operand in self.operands]
        found += [e for a in self.accumulators for e in (a.initial, a.update)]
        found += [e for sweep in self.earlier for e in sweep.expressions]
        return found + [e for output in self.outputs for e in output.expressions]

    @cached_property
    def sites(self) -> dict[Tensor, list[Read]]:
        found: dict[Tensor, list[Read]] = {}
        for roots, repeated in self._parts():
            for e in expr.walk(roots):
                if e.op == "element_of":
                    found.setdefault(e.attr, []).append(Read(e, repeated))
        return found

    @cached_property
    def complexity(self) -> int:
        """About how much code one point takes: a unit per operation and per term of an index."""
        nodes = [e for roots, _ in self._parts() for e in expr.walk(roots)]
        return len(nodes) + sum(e.attr.key.count("*") for e in nodes if e.op == "position")

    def _parts(self) -> Iterator[tuple[list[Expr], bool]]:
        once = [e for output in self.outputs for e in output.expressions]
        yield once + [a.initial for a in self.accumulators], False
        yield [a.update for a in self.accumulators], True
        for operand in self.operands:
            yield [operand.value], True
        for sweep in self.earlier:
            yield sweep.expressions, True

    def inline(self, op: StructuredOp) -> Group:
        """Compute an op without reductions at each place where the group reads it."""
        values = {
            site.read: _body_at(op, _point_of(op, result, site.indices or ()))[result.number]
            for result in op.results
            for site in self.sites.get(result, ())
        }
        inlined = self.map_expressions(lambda e: expr.substitute([e], values=values)[0])
        return replace(inlined, ops=(*self.ops, op))

    def map_expressions(self, change: Callable[[Expr], Expr]) -> Group:
        return replace(
            self,
            outputs=tuple(output.mapped(change) for output in self.outputs),
            operands=tuple(replace(o, value=change(o.value)) for o in self.operands),
            accumulators=tuple(accumulator.mapped(change) for accumulator in self.accumulators),
            earlier=tuple(sweep.mapped(change) for sweep in self.earlier),
        )

    def with_extents(self, extents: Mapping[str, int], old: Mapping[str, Index]) -> Group:
        """The group with other extents for some loops; `old` gives these in terms of the new."""

        def moved(indices: Sequence[Index]) -> tuple[Index, ...]:
            return tuple(index.substitute(old) for index in indices)

        def refitted(it: _Reducing) -> _Reducing:
            loops = tuple(replace(x, extent=extents.get(x.name, x.extent)) for x in it.loops)
            operands = tuple(replace(o, indices=moved(o.indices)) for o in it.operands)
            return replace(it, loops=loops, operands=operands)

        mapped = self.map_expressions(lambda e: expr.substitute([e], old)[0])
        return replace(
            refitted(mapped),
            outputs=tuple(replace(o, indices=moved(o.indices)) for o in mapped.outputs),
            earlier=tuple(map(refitted, mapped.earlier)),
        )

    def extended(self, extents: Mapping[str, int]) -> Group:
        """The group with longer loops. The added points of parallel loops store nothing."""
        longer = {name: variable(name, n) for name, n in extents.items() if n > self.extents[name]}
        if not longer:
            return self
        parallel = [x for x in self.loops if x.name in longer and not x.is_reduction]
        inside = [expr.within(longer[loop.name], loop.extent) for loop in parallel]
        group = self.with_extents(extents, longer)
        outputs = [replace(o, guard=expr.all_of([o.guard, *inside])) for o in group.outputs]
        return replace(group, outputs=tuple(outputs))

    def can_extend(self, output: Output, axis: int) -> bool:
        """Whether one loop runs along all of an output's axis, and has no other part in where and
        whether it is stored."""
        name, tensor = output.indices[axis].name, output.destination
        others = [index for k, index in enumerate(output.indices) if k != axis]
        used = expr.index_variables([output.guard]).union(*(i.variables for i in others))
        windows = {loop for o in self.outputs if o.pool for loop, _ in o.pool.window}
        is_whole = isinstance(tensor, Tensor) and self.extents.get(name or "") == tensor.shape[axis]
        return is_whole and name not in used | windows

    def with_root(self, op: StructuredOp) -> Group | None:
        """Move the group into the loops of a reduction that it reads, if it reads it one to one."""
        sites = [(r, site) for r in op.results for site in self.sites.get(r, ())]
        if self.root or any(site.indices is None for _, site in sites):
            return None
        inverses = [
            invert(self.loops, site.indices or (), result.shape, _own_indices(op, result))
            for result, site in sites
        ]
        inverse = inverses[0]
        if inverse is None or any(other != inverse for other in inverses):
            return None
        accumulators, finals = _accumulators(op)
        values = {site.read: finals[result.number] for result, site in sites}
        outputs = [
            Output(
                output.destination,
                tuple(index.substitute(inverse.point) for index in output.indices),
                expr.substitute([output.value], inverse.point, values)[0],
                inverse.guard,
            )
            for output in self.outputs
        ]
        return Group(op.loops, tuple(outputs), (*self.ops, op), op, _operands(op), accumulators)

    @staticmethod
    def computing(op: StructuredOp, results: Sequence[Result]) -> Group:
        """A group that runs one op and stores some of its results."""
        if has_reduction(op):
            accumulators, values = _accumulators(op)
            group = Group(op.loops, (), (op,), op, _operands(op), accumulators)
        else:
            values = _body_at(op, _unit_loops(op.loops))
            group = Group(op.loops, (), (op,))
        outputs = [Output(r, _own_indices(op, r), values[r.number]) for r in results]
        return replace(group, outputs=tuple(outputs))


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
        index = expr.apply("minsi", index, expr.const(extent - 1, index.dtype))
    return expr.convert(index, DType.i32)


def _operands(op: StructuredOp) -> tuple[Operand, ...]:
    operands = []
    for k, access in enumerate(op.inputs):
        tensor = access.tensor
        used = tensor if k in op.used_arguments else Empty(tensor.shape, tensor.dtype)
        axes = [coordinate(a, n) if n > 1 else Index() for a, n in enumerate(tensor.shape)]
        operands.append(Operand(access.indices, element(used, axes)))
    return tuple(operands)


def _accumulators(op: StructuredOp) -> tuple[tuple[Accumulator, ...], tuple[Expr, ...]]:
    """The op's accumulators, and its results in terms of them."""
    running = tuple(accumulator(r.number, r.dtype) for r in op.results)
    values = {expr.arg(len(op.inputs) + k, own.dtype): own for k, own in enumerate(running)}
    updates = _with_tables(op, expr.substitute(op.body, _unit_loops(op.loops), values))
    accumulators = tuple(
        Accumulator(element(access.tensor, _own_indices(op, result)), update)
        for access, result, update in zip(op.outputs, op.results, updates, strict=True)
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
            widened = Accumulator(initial, expr.apply("addf", wide, term))
            return (widened,), (expr.convert(wide, running[0].dtype),)
    return accumulators, running
