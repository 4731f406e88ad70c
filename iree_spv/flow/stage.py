"""A stage of a dispatch: one loop nest, with its operands, accumulators and writes.

Until `flow.form` has laid the tensors out, expressions read them with `element_of`. Afterwards they
`read` slots by flat offset. A read out of range gives an arbitrary value that a guard discards.
"""

from __future__ import annotations

from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from functools import cached_property
from typing import Any

from iree_spv.dtypes import DType
from iree_spv.index import Index, variable
from iree_spv.ir import expr
from iree_spv.ir.expr import TRUE, Expr
from iree_spv.ir.graph import Loop, StructuredOp, Tensor
from iree_spv.ir.product import Product, match_product
from iree_spv.ir.reduction import Reduction, match_reduction


@dataclass(frozen=True)
class Operand:
    """An input of a reduction: `value`, a function of `coordinate`s, taken at `indices`."""

    indices: tuple[Index, ...]
    value: Expr

    def at(self, indices: Sequence[Index]) -> Expr:
        places = {coordinate(axis, 1).name or "": index for axis, index in enumerate(indices)}
        return expr.substitute([self.value], places)[0]

    @cached_property
    def element(self) -> Expr:
        """The value as a function of the stage's loops."""
        return self.at(self.indices)

    @cached_property
    def loops(self) -> frozenset[str]:
        return expr.index_variables([self.element])

    @cached_property
    def strides(self) -> list[int]:
        """How far each axis moves the first read."""
        offset = next(iter(read_offsets(self.value)), Index())
        return [offset.stride(coordinate(axis, 1).name or "") for axis in range(len(self.indices))]


@dataclass(frozen=True)
class Accumulator:
    """A reduction's value before the first step, and after a step; `arg(i)` is operand `i`.

    `running` names the value so far in the updates of its own stage, and the final one elsewhere.
    """

    running: Expr
    initial: Expr
    update: Expr
    # Where earlier stages run once per block of the reduction: what the value so far is multiplied
    # by when they have.
    rescale: Expr | None = None


@dataclass(frozen=True)
class Write:
    """What each point of a stage's parallel loops stores once the reduction is done.

    It goes to a tensor, or to the graph's result of that number, with an index per axis. Once
    tensors are laid out, it goes to the slot of that number, and its one index is the offset.
    """

    destination: int | Tensor
    indices: tuple[Index, ...]
    value: Expr
    guard: Expr = TRUE

    @property
    def slot(self) -> int:
        assert isinstance(self.destination, int)
        return self.destination

    @property
    def offset(self) -> Index:
        (offset,) = self.indices
        return offset


@dataclass(frozen=True)
class Stage:
    """One loop nest. The parallel loops that it shares with other stages have their names."""

    loops: tuple[Loop, ...]
    operands: tuple[Operand, ...] = ()
    accumulators: tuple[Accumulator, ...] = ()
    writes: tuple[Write, ...] = ()
    # A pool has no reduction loops. It reduces its one operand over aligned runs of these sizes
    # along parallel loops, and the first point of each run stores.
    window: tuple[tuple[str, int], ...] = ()
    after_barrier: bool = False  # If so, no stage from here on names an earlier accumulator.
    is_root: bool = False  # Needed only where the root is not the last reduction.
    op: StructuredOp | None = field(default=None, compare=False)  # The reduction that it is from.

    @cached_property
    def parallel_loops(self) -> tuple[Loop, ...]:
        return tuple(loop for loop in self.loops if not loop.is_reduction)

    @cached_property
    def reduction_loops(self) -> tuple[Loop, ...]:
        return tuple(loop for loop in self.loops if loop.is_reduction)

    @property
    def running(self) -> tuple[Expr, ...]:
        return tuple(it.running for it in self.accumulators)

    @cached_property
    def reductions(self) -> tuple[Reduction, ...] | None:
        """The accumulators' forms, or None if the order of the steps matters."""
        found = [match_reduction(a.update, a.running, self.running) for a in self.accumulators]
        return None if None in found else tuple(form for form in found if form)

    @cached_property
    def product(self) -> Product | None:
        """The stage as one sum of products, of which every step counts (its guard is TRUE)."""
        if not self.reductions or len(self.reductions) > 1:
            return None
        found = match_product(self.reductions[0], self.op)
        return found if found and found.guard is TRUE else None

    @property
    def expressions(self) -> list[Expr]:
        """Every expression that is a function of the loops, operands included."""
        found = [operand.element for operand in self.operands]
        found += [e for a in self.accumulators for e in (a.initial, a.update, a.rescale) if e]
        return found + [e for write in self.writes for e in (write.value, write.guard)]

    def with_operands(self, value: Expr) -> Expr:
        """An expression of the `arg`s, as a function of the loops."""
        elements = {expr.arg(k, o.value.dtype): o.element for k, o in enumerate(self.operands)}
        return expr.substitute([value], values=elements)[0]

    def storing(self, writes: Iterable[Write]) -> Stage:
        """A stage without a reduction that stores these at each point of the parallel loops."""
        return Stage(self.parallel_loops, writes=tuple(writes), op=self.op)

    def mapped(self, change: Callable[[Expr], Expr]) -> Stage:
        return replace(
            self,
            operands=tuple(replace(o, value=change(o.value)) for o in self.operands),
            accumulators=tuple(
                Accumulator(
                    a.running, change(a.initial), change(a.update), a.rescale and change(a.rescale)
                )
                for a in self.accumulators
            ),
            writes=tuple(
                replace(w, value=change(w.value), guard=change(w.guard)) for w in self.writes
            ),
        )

    def resized(self, size: Callable[[int], int]) -> Stage:
        def moved(accesses: Sequence[Any]) -> tuple[Any, ...]:
            return tuple(
                replace(it, indices=tuple(i.resized(size) for i in it.indices)) for it in accesses
            )

        new = self.mapped(lambda e: expr.resized([e], size)[0])
        loops = tuple(replace(loop, extent=size(loop.extent)) for loop in self.loops)
        return replace(new, loops=loops, operands=moved(new.operands), writes=moved(new.writes))

    def with_loops(self, loops: Iterable[Loop], old: Mapping[str, Index]) -> Stage:
        """The stage over other loops; `old` gives each replaced loop in terms of them."""

        def moved(accesses: Sequence[Any]) -> tuple[Any, ...]:
            return tuple(
                replace(it, indices=tuple(i.substitute(old) for i in it.indices)) for it in accesses
            )

        new = self.mapped(lambda e: expr.substitute([e], old)[0])
        return replace(
            new, loops=tuple(loops), operands=moved(new.operands), writes=moved(new.writes)
        )


def coordinate(axis: int, extent: int) -> Index:
    """The variable for one axis of an operand's tensor."""
    return variable(f"axis.{axis}", extent)


def accumulator(number: int, dtype: DType) -> Expr:
    return expr.node("accumulator", dtype, (), number)


def read(slot: int, dtype: DType, offset: Expr) -> Expr:
    return expr.node("read", dtype, (offset,), slot)


def reads(roots: Sequence[Expr]) -> list[Expr]:
    return [e for e in expr.walk(roots) if e.op == "read"]


def read_offsets(root: Expr) -> list[Index]:
    """The offsets of the reads that do not depend on data."""
    offsets = [expr.index_of(e.args[0]) for e in reads([root])]
    return [offset for offset in offsets if offset is not None]
