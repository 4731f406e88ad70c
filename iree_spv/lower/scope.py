"""What the parts of the lowering share while they build one kernel."""

from __future__ import annotations

import itertools
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace
from functools import cached_property

from iree_spv.dtypes import DType
from iree_spv.flow.dispatch import PART, Dispatch
from iree_spv.index import Index
from iree_spv.ir import expr
from iree_spv.ir.expr import Expr
from iree_spv.kernel.ir import FlatArray, Space
from iree_spv.lower.memory import fetch, reader
from iree_spv.lower.packing import Packing
from iree_spv.lower.template import Source, Template
from iree_spv.schedule.model import Role, Schedule
from iree_spv.schedule.nest import UNROLLED, Nest, Subloop, TiledAxis
from iree_spv.schedule.resources import Resources, SharedTile
from iree_spv.schedule.verify import matrix_axes
from iree_spv.target import Target


@dataclass
class Arrays:
    """The buffers that the kernel has asked for so far, and a counter for fresh names."""

    bound: dict[int | Packing, FlatArray] = field(default_factory=dict)
    shared: dict[str, FlatArray] = field(default_factory=dict)
    private: list[FlatArray] = field(default_factory=list)
    numbers: itertools.count[int] = field(default_factory=itertools.count)


@dataclass(frozen=True)
class Scope:
    """One copy of the kernel's body. `ids` gives the variables that no loop counts."""

    dispatch: Dispatch
    schedule: Schedule
    target: Target
    nest: Nest
    ids: Mapping[str, Index]
    arrays: Arrays
    resources: Resources
    tiles: Mapping[int, SharedTile]  # Of the staged operands.
    continues: bool = False  # Whether the reduction goes on from the previous pass's values.
    totals: Mapping[Expr, Source] = field(default_factory=dict)  # Those of earlier passes.
    version: int = 0  # Of the local storages: each barrier between regions begins another.

    def fresh(self) -> int:
        return next(self.arrays.numbers)

    def buffer(self, source: int | Packing) -> FlatArray:
        """The storage buffer for a slot of the dispatch, or for a packed copy of one."""
        number = source if isinstance(source, int) else source.slot
        slot = self.dispatch.slots[number]
        if local := self.resources.locals.get(slot.storage):
            return self.shared(local, slot.storage.dtype)
        if isinstance(source, int) and slot.storage.head:  # A packed copy has these elements too.
            copies = (it for it in self.arrays.bound if isinstance(it, Packing) and it.head)
            source = next((it for it in copies if it.slot == number), source)
        is_written = any(write.slot == number for write in self.dispatch.writes)
        kind = "out" if is_written else "weights" if slot.storage.kind == "constant" else "in"
        size = slot.size if isinstance(source, int) else source.size
        name = f"{kind}{sum(b.name.startswith(kind) for b in self.arrays.bound.values())}"
        new = FlatArray(name, slot.storage.dtype, size, Space.OUTPUT if is_written else Space.INPUT)
        return self.arrays.bound.setdefault(source, new)

    def shared(self, name: str, dtype: DType, overlays: str | None = None) -> FlatArray:
        """One of the arrays in shared memory that `resources` has."""
        types = [
            own for (other, own), size in self.resources.arrays.items() if other == name and size
        ]
        size = int(self.resources.arrays[name, dtype])
        new = FlatArray(name + "_" * types.index(dtype), dtype, size, Space.SHARED)
        new = replace(new, overlays=overlays, may_be_unset=name in self.resources.locals.values())
        return self.arrays.shared.setdefault(new.name, new)

    @cached_property
    def matrix_axes(self) -> tuple[TiledAxis, ...]:
        """The axes m, n and k, whose last subloops count through a fragment; none without one."""
        if not self.schedule.has(Role.FRAGMENT):
            return ()
        tiled = {axis.loop_names: axis for axis in self.nest.axes}
        return tuple(tiled[a.loops] for a in matrix_axes(self.dispatch, self.schedule, self.target))

    def tiled(self, value: Expr) -> Expr:
        """An expression of the dispatch's loops, in terms of the nest's variables."""
        return expr.substitute([value], self.point)[0]

    @cached_property
    def point(self) -> dict[str, Index]:
        part = next((axis.first for axis in self.nest.reduction if axis.step > 1), Index())
        return self.nest.point | {PART: part}

    def bound(self, value: Expr) -> Expr:
        """The value with each read of a slot as a fetch from its array."""

        def bind(e: Expr) -> Expr | None:
            if e.op != "read":
                return None
            return fetch(
                self.buffer(e.attr), e.args[0], self.version * self.dispatch.is_local(e.attr)
            )

        return expr.transform([value], bind)[0]

    def place(self, index: Index) -> Index:
        """An index of the nest's variables, with only loop counters, ids and subloops left."""
        return index.substitute(self.nest.locals).substitute(self.ids)

    def template(
        self,
        value: Expr,
        sources: Mapping[Expr, Source] | None = None,
        subloops: Sequence[Subloop] | None = None,
        vectors: Sequence[Subloop] | None = None,
    ) -> Template:
        """An expression of the nest's variables, ready to be taken at each unrolled point."""
        (placed,) = expr.substitute(expr.substitute([value], self.nest.locals), self.ids)
        return reader(
            self.bound(placed),
            self.nest.with_role(*UNROLLED) if subloops is None else subloops,
            self.nest.with_role(Role.VECTOR) if vectors is None else vectors,
            {**self.totals, **(sources or {})},
        )
