"""A dispatch: the work of one kernel, as a list of stages.

A stage is a loop nest with a reduction, or stores, or both. A convolution with a ReLU and a pool:

    stage 0  (oc, oh, ow, reduce ic, reduce kh, reduce kw)   accumulator0 += arg0 * arg1
    stage 1  (oc, oh, ow) in windows of oh=2, ow=2           arg0 = max(accumulator0, 0)
                                                             accumulator1 = max(accumulator1, arg0)
                                                             write accumulator1

A stage gets the results of earlier ones in one of two ways. It names their accumulators, which are
in registers. Or, after a barrier, it reads what they stored in a local storage, in shared memory.
So the list has two coarser divisions, which `passes` and `regions` give as dispatches:

    layer norm          [ sum | sum of squares | map ]                 3 passes in 1 region
    squeeze-and-excite  [ mean ] barrier [ product ] barrier [ product ]         3 regions
"""

from __future__ import annotations

import math
import re
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from functools import cached_property
from typing import Any, Literal

from iree_spv import sizes
from iree_spv.dtypes import Array, DType
from iree_spv.flow.signature import signature_of
from iree_spv.flow.stage import Accumulator, Operand, Stage, Write, accumulator, reads
from iree_spv.index import Index, variable
from iree_spv.ir import expr
from iree_spv.ir.expr import Expr
from iree_spv.ir.graph import AMPLIFIED, INEXACT, STRATEGY, Loop, StructuredOp, Tensor
from iree_spv.ir.product import Product
from iree_spv.ir.reduction import Reduction

PART = "reduction.part"  # In a partial reduction's writes: which share this workgroup summed.


@dataclass(frozen=True, eq=False)
class Storage:
    """A tensor that exists in memory, row-major in `shape`.

    A local temporary has a row for each point of its dispatch's shared loops, and no other
    point uses that row. So a workgroup keeps the rows of its tile in shared memory.
    """

    name: str
    kind: Literal["input", "output", "constant", "temporary"]
    dtype: DType
    shape: tuple[int, ...]
    data: Array | None = None
    layout: str = "row-major"
    unsigned: bool = False
    is_local: bool = False
    head: int = 0  # The elements of other constants that come first, and that a packed copy keeps.
    parts: tuple[tuple[int, Array], ...] = ()  # The constants that it joins, by their first byte.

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
class Read:
    """A place where a dispatch reads a tensor that is not yet laid out."""

    read: Expr
    repeated: bool  # Inside a reduction, and not once per point of the parallel loops.

    @property
    def indices(self) -> tuple[Index, ...] | None:
        """None if they depend on data."""
        found = [expr.index_of(index) for index in self.read.args]
        return None if None in found else tuple(index for index in found if index)


@dataclass(frozen=True, eq=False)
class Dispatch:
    """One kernel's work before tiling; the planner may make several launches of it.

    A schedule names the loops and operands of one stage, the root, and the others follow it. So
    `loops`, `operands`, `accumulators` and the like are the root's.
    """

    stages: tuple[Stage, ...]
    fused: tuple[StructuredOp, ...] = ()  # In the order in which they were taken in.
    slots: tuple[Slot, ...] = ()
    # For the loops that go on over the padding of a layout, their extents without it.
    real_extents: Mapping[str, int] = field(default_factory=dict)
    suffix: str = ""  # Tells the name of a piece from that of the whole.
    is_family: bool = False  # Its sizes stand for the fixed numbers of several layers.

    @cached_property
    def earlier(self) -> tuple[Stage, ...]:
        """The stages before the root. By default that is the last with a reduction, but no pool."""
        ranks = [(it.is_root, bool(it.accumulators and not it.window)) for it in self.stages]
        best = [number for number, rank in enumerate(ranks) if rank == max(ranks) and any(rank)]
        return self.stages[: max(best, default=0)]

    @cached_property
    def root(self) -> Stage:
        return self.stages[len(self.earlier)]

    @property
    def later(self) -> tuple[Stage, ...]:
        return self.stages[len(self.earlier) + 1 :]

    @property
    def passes(self) -> tuple[Dispatch, ...]:
        """Each stage that has loops of its own, with those that only finish its results."""
        return self._passes or (self,)

    @property
    def regions(self) -> tuple[Dispatch, ...]:
        """The runs of stages between barriers."""
        return self._regions or (self,)

    @cached_property
    def _passes(self) -> tuple[Dispatch, ...]:
        return self._divided(lambda first, it: it.after_barrier or it.loops != first.parallel_loops)

    @cached_property
    def _regions(self) -> tuple[Dispatch, ...]:
        return self._divided(lambda _, stage: stage.after_barrier)

    def _divided(self, begins: Callable[[Stage, Stage], bool]) -> tuple[Dispatch, ...]:
        """None if it stays whole: a dispatch that held itself would be freed late."""
        runs = [[self.stages[0]]]
        for stage in self.stages[1:]:
            runs += [[]] if begins(runs[-1][0], stage) else []
            runs[-1].append(stage)
        return tuple(replace(self, stages=tuple(run)) for run in runs) if runs[1:] else ()

    @property
    def typical(self) -> Dispatch:
        """The dispatch with each run-time size at its typical value. Choices look only at this."""
        return self._typical or self

    @cached_property
    def _typical(self) -> Dispatch | None:
        numbers = [loop.extent for stage in self.stages for loop in stage.loops]
        numbers += [slot.storage.size for slot in self.slots]
        if sizes.is_fixed(*numbers) and not expr.has_sizes(self.loop_expressions):
            return None
        size = sizes.typical
        storages = {
            it: replace(it, shape=tuple(map(size, it.shape)))
            for it in (s.storage for s in self.slots)
        }
        return replace(
            self.map_stages(lambda stage: stage.resized(size)),
            slots=tuple(Slot(storages[s.storage], size(s.start), size(s.size)) for s in self.slots),
            real_extents={name: size(extent) for name, extent in self.real_extents.items()},
        )

    def has_root_of(self, whole: Dispatch) -> bool:
        return self.root is whole.root

    @cached_property
    def epilogue(self) -> tuple[Stage, ...]:
        """The rest of the root's pass."""
        return next(it for it in self.passes if it.has_root_of(self)).later

    @cached_property
    def shared_loops(self) -> tuple[Loop, ...]:
        """The parallel loops of all stages. A workgroup takes a tile of these through them all."""
        names = [{loop.name for loop in stage.parallel_loops} for stage in self.stages]
        return tuple(x for x in self.parallel_loops if all(x.name in own for own in names))

    @cached_property
    def block_loops(self) -> tuple[str, ...]:
        """The root's reduction loops that earlier regions have too, which run once per trip."""
        earlier = {loop.name for stage in self.earlier for loop in stage.parallel_loops}
        return tuple(loop.name for loop in self.reduction_loops if loop.name in earlier)

    @property
    def is_one_sum(self) -> bool:
        """Whether each pass after the first goes on from the sum of the one before."""
        starts = [a.initial.op for it in self.passes[1:] for a in it.accumulators]
        return starts == ["accumulator"] * (len(self.passes) - 1)

    @property
    def bindings(self) -> int:
        return sum(not slot.storage.is_local for slot in self.slots)

    def is_local(self, slot: int) -> bool:
        return self.slots[slot].storage.is_local

    def reads_local(self, value: Expr) -> bool:
        return any(self.is_local(e.number) for e in reads([value]))

    @property
    def loops(self) -> tuple[Loop, ...]:
        return self.root.loops

    @property
    def parallel_loops(self) -> tuple[Loop, ...]:
        return self.root.parallel_loops

    @property
    def reduction_loops(self) -> tuple[Loop, ...]:
        return self.root.reduction_loops

    @property
    def operands(self) -> tuple[Operand, ...]:
        return self.root.operands

    @property
    def accumulators(self) -> tuple[Accumulator, ...]:
        return self.root.accumulators

    @property
    def running(self) -> tuple[Expr, ...]:
        return self.root.running

    @property
    def reductions(self) -> tuple[Reduction, ...] | None:
        return self.root.reductions

    @property
    def product(self) -> Product | None:
        return self.root.product

    @cached_property
    def extents(self) -> dict[str, int]:
        return {loop.name: loop.extent for loop in self.loops}

    @property
    def parallel_size(self) -> int:
        return math.prod(loop.extent for loop in self.parallel_loops)

    @property
    def reduction_size(self) -> int:
        return math.prod(loop.extent for loop in self.reduction_loops)

    @cached_property
    def writes(self) -> tuple[Write, ...]:
        return tuple(write for stage in self.stages for write in stage.writes)

    @property
    def loop_expressions(self) -> list[Expr]:
        return [e for stage in self.stages for e in stage.expressions]

    @cached_property
    def pool_sizes(self) -> dict[str, int]:
        """For each loop that a stage pools along, the aligned run that holds whole windows."""
        found: dict[str, int] = {}
        for name, size in (pair for stage in self.stages for pair in stage.window):
            found[name] = math.lcm(size, found.get(name, 1))
        return found

    @cached_property
    def ops(self) -> tuple[StructuredOp, ...]:
        """What was fused, the root first; none for a plain copy."""
        return tuple(dict.fromkeys(filter(None, (self.root.op, *reversed(self.fused)))))

    @property
    def name(self) -> str:
        """An ASCII identifier."""
        name = self.ops[0].name.removeprefix("linalg.") if self.ops else "copy"
        return re.sub(r"\W", "_", name, flags=re.ASCII) + self.suffix

    @property
    def title(self) -> str:
        """The dispatch as messages name it."""
        return str(self.ops[0]) if self.ops else f"the copy to {self.written_storage.name!r}"

    @property
    def layers(self) -> tuple[str, ...]:
        return tuple(dict.fromkeys(op.label for op in self.ops if op.label))

    @property
    def is_selected(self) -> bool:
        """Whether a strategy may have asked for something of the op whose loops these are."""
        owner = self.root.op or next(iter(self.fused), None)
        return owner is not None and STRATEGY in owner.attributes

    @property
    def written_storage(self) -> Storage:
        return self.slots[self.writes[0].slot].storage

    def stride(self, loop: str) -> int:
        """How far apart the first result has the stores of a loop's first point and of its next."""
        stage = next((it for it in (self.root, *self.later, *self.earlier) if it.writes), None)
        if stage is None:  # A pass that only hands its totals on.
            return 0
        step = variable(loop, 2) * dict(stage.window).get(loop, 1)
        return stage.writes[0].offset.substitute({loop: step}).stride(loop)

    @property
    def stored(self) -> list[Tensor]:
        """The tensors that it stores for other dispatches to read, before they are laid out."""
        return [w.destination for w in self.writes if isinstance(w.destination, Tensor)]

    @cached_property
    def sites(self) -> dict[Tensor, list[Read]]:
        found: dict[Tensor, list[Read]] = {}
        for e, repeated in self._nodes:
            if e.op == "element_of":
                found.setdefault(e.attr, []).append(Read(e, repeated))
        return found

    @cached_property
    def complexity(self) -> int:
        """About how much code one point takes: a unit per operation and per term of an index."""
        return sum(1 + (e.attr.key.count("*") if e.op == "position" else 0) for e, _ in self._nodes)

    @cached_property
    def _nodes(self) -> list[tuple[Expr, bool]]:
        """Each with whether it is inside a reduction loop."""
        once = [e for stage in self.later for e in stage.expressions]
        once[:0] = [e for write in self.root.writes for e in (write.value, write.guard)]
        repeated = [[a.update for a in self.accumulators], *([o.value] for o in self.operands)]
        repeated += [stage.expressions for stage in self.earlier]
        found = [(e, False) for e in expr.walk(once + [a.initial for a in self.accumulators])]
        return found + [(e, True) for roots in repeated for e in expr.walk(roots)]

    @property
    def flops(self) -> int:
        """Operations of the reductions, or one per element without any; none for padding."""
        return sum(
            math.prod(
                sizes.minimum(x.extent, self.real_extents.get(x.name, x.extent))
                for x in stage.loops
            )
            * (2 if stage.product else 1)
            for stage in (it.root for it in self.passes)
        )

    def sweep(self, number: int) -> Dispatch:
        """The dispatch with that stage's reduction as its only one; the writes stay."""
        alone = replace(self.stages[number], writes=self.root.writes)
        return replace(self, stages=(alone, *self.epilogue))

    def with_root(self, **fields: Any) -> Dispatch:
        """The dispatch with these fields of its root changed."""
        return replace(self, stages=(*self.earlier, replace(self.root, **fields), *self.later))

    def map_stages(self, change: Callable[[Stage], Stage]) -> Dispatch:
        return replace(self, stages=tuple(map(change, self.stages)))

    def map_expressions(self, change: Callable[[Expr], Expr]) -> Dispatch:
        return self.map_stages(lambda stage: stage.mapped(change))

    def substitute(self, values: Mapping[Expr, Expr]) -> Dispatch:
        return self.map_expressions(lambda e: expr.substitute([e], values=values)[0])

    def with_loops(self, new: Mapping[str, Sequence[Loop]], old: Mapping[str, Index]) -> Dispatch:
        """Put `new` loops in the place of those named; `old` gives these in terms of the new."""
        return self.map_stages(
            lambda it: it.with_loops((y for x in it.loops for y in new.get(x.name, [x])), old)
        )

    def numbered_from(self, first: int) -> Dispatch:
        """The dispatch with its accumulators numbered in order."""
        every = [e for stage in self.stages for e in stage.running]
        names = {e: accumulator(number, e.dtype) for number, e in enumerate(every, first)}

        def renamed(stage: Stage) -> Stage:
            own = tuple(replace(a, running=names[a.running]) for a in stage.accumulators)
            return replace(stage, accumulators=own)

        return self.substitute(names).map_stages(renamed)

    @cached_property
    def signature(self) -> str:
        return self._typical.signature if self._typical else signature_of(self)

    @cached_property
    def code(self) -> tuple[object, ...]:
        """Equal for dispatches that one kernel computes, on different buffers."""
        slots = [
            (s.size, s.storage.dtype, s.storage.kind == "constant", s.storage.head)
            for s in self.slots
        ]
        rows = tuple(s.storage.is_local and s.storage.shape[-1] for s in self.slots)
        return (
            tuple(slots),
            rows,
            self.is_amplified,
            self.is_inexact,
            self.stages,
            tuple(it.product for it in self.stages),
        )

    @property
    def is_amplified(self) -> bool:
        """Whether the last digit of what it computes matters, here or in a later dispatch."""
        return any(AMPLIFIED in op.attributes for op in self.ops)

    @property
    def is_inexact(self) -> bool:
        """Whether it divides, and only values that have an arbitrary last digit."""
        return {INEXACT in op.attributes for op in self.ops if op.divides} == {True}

    def __str__(self) -> str:
        lines = [f"dispatch {self.name}: {self.title}"]
        for k, slot in enumerate(self.slots):
            kind = (
                "constant " * (slot.storage.kind == "constant") + "local " * slot.storage.is_local
            )
            lines.append(f"slot {k}: {kind}{slot.size}x{slot.storage.dtype}")
        for number, it in enumerate(self.stages):
            loops = ", ".join(f"{'reduce ' * x.is_reduction}{x.name}<{x.extent}" for x in it.loops)
            window = ", ".join(f"{name}={size}" for name, size in it.window)
            lines += ["barrier"] * it.after_barrier
            lines.append(f"stage {number}: loops ({loops}){window and ' in windows of '}{window}")
            parts = [(f"arg{k} at {list(o.indices)}", [o.value]) for k, o in enumerate(it.operands)]
            for a in it.accumulators:
                name = f"accumulator{a.running.number}"
                parts.append((f"{name} (initial, update)", [a.initial, a.update]))
            for w in it.writes:
                place = f"{w.destination}{list(w.indices)}"
                parts.append((f"write {place} (value, guard)", [w.value, w.guard]))
            for heading, roots in parts:
                lines += [f"  {heading}:", *(f"    {line}" for line in expr.describe(roots))]
        return "\n  ".join(lines)
