"""A dispatch: a root op's loops and reductions, with its producers and consumers fused in.

Its expressions reach memory through `read`, by flat offset, and name the running value of a
reduction with `accumulator`. A read out of range gives an arbitrary value that a guard discards.
"""

from __future__ import annotations

import hashlib
import json
import math
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from functools import cached_property
from typing import Literal

from iree_spv.dtypes import Array, DType
from iree_spv.index import Index, variable
from iree_spv.ir import expr
from iree_spv.ir.expr import TRUE, Expr
from iree_spv.ir.graph import AMPLIFIED, Loop, StructuredOp
from iree_spv.ir.product import Product, match_product
from iree_spv.ir.reduction import Reduction, match_reduction
from iree_spv.ir.semantics import ARITHMETIC

PART = "reduction.part"  # In a partial reduction's writes: which share this workgroup summed.


@dataclass(frozen=True, eq=False)
class Storage:
    """A tensor that exists in memory, row-major in `shape`."""

    name: str
    kind: Literal["input", "output", "constant", "temporary"]
    dtype: DType
    shape: tuple[int, ...]
    data: Array | None = None
    layout: str = "row-major"
    unsigned: bool = False

    @property
    def size(self) -> int:
        return math.prod(self.shape)


@dataclass(frozen=True)
class Slot:
    """The elements of a storage that a dispatch binds. Offsets count from `start`."""

    storage: Storage
    start: int
    size: int

    @staticmethod
    def whole(storage: Storage) -> Slot:
        return Slot(storage, 0, storage.size)


@dataclass(frozen=True)
class Operand:
    """An input of the root op: `value`, a function of `coordinate`s, taken at `indices`."""

    indices: tuple[Index, ...]
    value: Expr

    def at(self, indices: Sequence[Index]) -> Expr:
        places = {coordinate(axis, 1).name or "": index for axis, index in enumerate(indices)}
        return expr.substitute([self.value], places)[0]

    @cached_property
    def element(self) -> Expr:
        """The value as a function of the dispatch's loops."""
        return self.at(self.indices)


@dataclass(frozen=True)
class Accumulator:
    """A reduction's value before the first step, and after a step; `arg(i)` is operand `i`."""

    initial: Expr
    update: Expr

    def mapped(self, change: Callable[[Expr], Expr]) -> Accumulator:
        return Accumulator(change(self.initial), change(self.update))


@dataclass(frozen=True)
class Sweep:
    """A reduction that runs before a dispatch's own, at each point of the same parallel loops.

    What follows it names its results with `total`, numbered through all sweeps.
    """

    loops: tuple[Loop, ...]  # One for each reduction loop of the dispatch, under another name.
    operands: tuple[Operand, ...]
    accumulators: tuple[Accumulator, ...]

    @property
    def expressions(self) -> list[Expr]:
        found = [operand.element for operand in self.operands]
        return found + [e for a in self.accumulators for e in (a.initial, a.update)]

    def mapped(self, change: Callable[[Expr], Expr]) -> Sweep:
        return replace(
            self,
            operands=tuple(replace(o, value=change(o.value)) for o in self.operands),
            accumulators=tuple(accumulator.mapped(change) for accumulator in self.accumulators),
        )


@dataclass(frozen=True)
class Pool:
    """`term`, combined over a window of the parallel loops.

    The window gives some loops a size each. Windows start at the multiples of those sizes.
    """

    window: tuple[tuple[str, int], ...]
    combiner: str
    term: Expr


@dataclass(frozen=True)
class Write:
    """What each point of the parallel loops stores once the reductions are done.

    With a pool, only the first point of each window stores, and `value` is made from `pooled`.
    """

    slot: int
    offset: Index
    value: Expr
    guard: Expr = TRUE
    pool: Pool | None = None

    @property
    def expressions(self) -> list[Expr]:
        return [self.value, self.guard, *([self.pool.term] if self.pool else [])]

    def stride(self, loop: str) -> int:
        """How far apart the stores of a loop's first point and of its next one lie."""
        size = dict(self.pool.window).get(loop, 1) if self.pool else 1
        offset = self.offset.substitute({loop: variable(loop, 2) * size}) if size > 1 else None
        return (offset or self.offset).stride(loop)


@dataclass(frozen=True, eq=False)
class Dispatch:
    """One kernel's work before tiling; the planner may make several launches of it.

    Without reductions it has only `writes`.
    """

    name: str  # An ASCII identifier.
    ops: tuple[StructuredOp, ...]  # What was fused, the root first; none for a plain copy.
    loops: tuple[Loop, ...]
    slots: tuple[Slot, ...]
    operands: tuple[Operand, ...]
    accumulators: tuple[Accumulator, ...]
    writes: tuple[Write, ...]
    # For the loops that go on over the padding of a layout, their extents without it.
    real_extents: Mapping[str, int] = field(default_factory=dict)
    earlier: tuple[Sweep, ...] = ()

    @property
    def title(self) -> str:
        """The dispatch as messages name it."""
        return str(self.ops[0]) if self.ops else f"the copy to {self.written_storage.name!r}"

    @property
    def written_storage(self) -> Storage:
        return self.slots[self.writes[0].slot].storage

    @property
    def layers(self) -> tuple[str, ...]:
        return tuple(dict.fromkeys(op.label for op in self.ops if op.label))

    @cached_property
    def extents(self) -> dict[str, int]:
        return {loop.name: loop.extent for loop in self.loops}

    @cached_property
    def pool_sizes(self) -> dict[str, int]:
        """For each loop that a write pools along, the aligned run that holds whole windows."""
        found: dict[str, int] = {}
        for name, size in (pair for w in self.writes if w.pool for pair in w.pool.window):
            found[name] = math.lcm(size, found.get(name, 1))
        return found

    @property
    def parallel_loops(self) -> tuple[Loop, ...]:
        return tuple(loop for loop in self.loops if not loop.is_reduction)

    @property
    def reduction_loops(self) -> tuple[Loop, ...]:
        return tuple(loop for loop in self.loops if loop.is_reduction)

    @property
    def parallel_size(self) -> int:
        return math.prod(loop.extent for loop in self.parallel_loops)

    @property
    def reduction_size(self) -> int:
        return math.prod(loop.extent for loop in self.reduction_loops)

    @cached_property
    def running(self) -> tuple[Expr, ...]:
        """The `accumulator` expression of each accumulator."""
        return tuple(accumulator(k, a.initial.dtype) for k, a in enumerate(self.accumulators))

    @cached_property
    def reductions(self) -> tuple[Reduction, ...] | None:
        """The accumulators' forms, or None if the order of the steps matters."""
        pairs = zip(self.accumulators, self.running, strict=True)
        found = [match_reduction(a.update, own, self.running) for a, own in pairs]
        return None if None in found else tuple(form for form in found if form)

    @cached_property
    def product(self) -> Product | None:
        """The dispatch as one sum of products, of which every step counts (its guard is TRUE)."""
        if not self.reductions or len(self.reductions) > 1:
            return None
        found = match_product(self.reductions[0], self.ops[0] if self.ops else None)
        return found if found and found.guard is TRUE else None

    @property
    def flops(self) -> int:
        """Operations of the reduction, or one per element where there is none; none for padding."""
        extents = [min(n, self.real_extents.get(name, n)) for name, n in self.extents.items()]
        earlier = sum(self.sweep(number).flops for number in range(len(self.earlier)))
        return math.prod(extents) * (2 if self.product else 1) + earlier

    def sweep(self, number: int) -> Dispatch:
        """An earlier sweep in the place of the dispatch's own reduction; the writes stay."""
        it = self.earlier[number]
        loops = (*self.parallel_loops, *it.loops)
        return replace(
            self, loops=loops, operands=it.operands, accumulators=it.accumulators, earlier=()
        )

    @property
    def loop_expressions(self) -> list[Expr]:
        """Every expression that is a function of the loops, operands included."""
        found = [operand.element for operand in self.operands]
        found += [e for a in self.accumulators for e in (a.initial, a.update)]
        found += [e for sweep in self.earlier for e in sweep.expressions]
        return found + [e for write in self.writes for e in write.expressions]

    def map_expressions(self, change: Callable[[Expr], Expr]) -> Dispatch:
        return replace(
            self,
            operands=tuple(replace(o, value=change(o.value)) for o in self.operands),
            accumulators=tuple(accumulator.mapped(change) for accumulator in self.accumulators),
            earlier=tuple(sweep.mapped(change) for sweep in self.earlier),
            writes=tuple(
                replace(
                    w,
                    value=change(w.value),
                    guard=change(w.guard),
                    pool=w.pool and replace(w.pool, term=change(w.pool.term)),
                )
                for w in self.writes
            ),
        )

    def with_loops(self, loops: Sequence[Loop], old: Mapping[str, Index]) -> Dispatch:
        """The dispatch over other loops; `old` gives each replaced loop in terms of them."""
        assert not self.earlier, "see flow.unfuse"
        mapped = self.map_expressions(lambda e: expr.substitute([e], old)[0])
        operands = [
            replace(o, indices=tuple(index.substitute(old) for index in o.indices))
            for o in self.operands
        ]
        writes = [replace(w, offset=w.offset.substitute(old)) for w in mapped.writes]
        return replace(mapped, loops=tuple(loops), operands=tuple(operands), writes=tuple(writes))

    @cached_property
    def signature(self) -> str:
        """The key of configuration files: equal for dispatches that one schedule suits.

        Files outlive releases, so this takes only facts of the computation (extents, types,
        strides, kinds of arithmetic), and nothing of how they are named, printed or simplified.
        """

        def access(slot: int, offset: Index | None) -> list[object]:
            storage = self.slots[slot].storage
            steps = [offset.stride(x.name) if offset and x.extent > 1 else 0 for x in self.loops]
            return [storage.dtype.value, storage.kind == "constant", steps]

        def accesses(roots: Sequence[Expr]) -> list[str]:
            return sorted(
                json.dumps(access(e.attr, expr.index_of(e.args[0]))) for e in reads(roots)
            )

        body = [e for a in self.accumulators for e in (a.initial, a.update)]
        body += [write.value for write in self.writes]
        body += [write.pool.term for write in self.writes if write.pool]
        facts = [
            [[loop.extent, loop.is_reduction] for loop in self.loops],
            [accesses([operand.element]) for operand in self.operands],
            accesses(body),
            [access(write.slot, write.offset) for write in self.writes],
            [e.dtype.value for e in self.running],
            sorted({e.op for e in expr.walk(body) if e.op in ARITHMETIC and e.dtype.bits > 1}),
            *(self.sweep(number).signature for number in range(len(self.earlier))),
        ]
        shape = "x".join(str(loop.extent) for loop in self.loops) or "scalar"
        return f"{shape}-{hashlib.sha256(json.dumps(facts).encode()).hexdigest()[:16]}"

    @cached_property
    def code(self) -> tuple[object, ...]:
        """Equal for dispatches that one kernel computes, on different buffers."""
        slots = [(s.size, s.storage.dtype, s.storage.kind == "constant") for s in self.slots]
        body = (self.operands, self.accumulators, self.product, self.writes, self.earlier)
        return (self.loops, tuple(slots), self.is_amplified, *body)

    @property
    def is_amplified(self) -> bool:
        """Whether the last digit of what it computes matters, here or in a later dispatch."""
        return any(AMPLIFIED in op.attributes for op in self.ops)

    def __str__(self) -> str:
        loops = [f"{'reduce ' * x.is_reduction}{x.name}<{x.extent}" for x in self.loops]
        lines = [f"dispatch {self.name}: {self.title}", f"loops ({', '.join(loops)})"]
        for k, slot in enumerate(self.slots):
            kind = "constant " * (slot.storage.kind == "constant")
            lines.append(f"slot {k}: {kind}{slot.size}x{slot.storage.dtype}")
        parts = []
        reductions: list[Sweep | Dispatch] = [*self.earlier, self]
        for it in reductions:
            over = ", ".join(f"{loop.name}<{loop.extent}" for loop in it.loops)
            when = "" if it is self else f"first, over {over}: "
            for k, o in enumerate(it.operands):
                parts.append((f"{when}arg{k} at {list(o.indices)}", [o.value]))
            for k, a in enumerate(it.accumulators):
                parts.append((f"{when}accumulator{k} (initial, update)", [a.initial, a.update]))
        for w in self.writes:
            if w.pool:
                window = ", ".join(f"{name}={size}" for name, size in w.pool.window)
                parts.append((f"pool by {w.pool.combiner} over {window}", [w.pool.term]))
            parts.append((f"write {w.slot}[{w.offset}] (value, guard)", [w.value, w.guard]))
        for heading, roots in parts:
            lines += [heading + ":", *(f"  {line}" for line in expr.describe(roots))]
        return "\n  ".join(lines)


def coordinate(axis: int, extent: int) -> Index:
    """The variable for one axis of an operand's tensor."""
    return variable(f"axis.{axis}", extent)


def accumulator(number: int, dtype: DType) -> Expr:
    return expr.node("accumulator", dtype, (), number)


def total(number: int, dtype: DType) -> Expr:
    """The final value of an accumulator of an earlier sweep."""
    return expr.node("total", dtype, (), number)


def pooled(dtype: DType) -> Expr:
    """In a write with a pool: the terms of the window, combined."""
    return expr.node("pooled", dtype)


def read(slot: int, dtype: DType, offset: Expr) -> Expr:
    return expr.node("read", dtype, (offset,), slot)


def reads(roots: Sequence[Expr]) -> list[Expr]:
    return [e for e in expr.walk(roots) if e.op == "read"]


def read_offsets(root: Expr) -> list[Index]:
    """The offsets of the reads that do not depend on data."""
    offsets = [expr.index_of(e.args[0]) for e in reads([root])]
    return [offset for offset in offsets if offset is not None]
