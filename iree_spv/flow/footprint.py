"""A dispatch's memory accesses and work in summary: which loops move each access, and how far.

Rules and the cost models see a dispatch's accesses only through this.
"""

from __future__ import annotations

import math
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from functools import cached_property
from weakref import WeakKeyDictionary

from iree_spv.dtypes import DType
from iree_spv.flow.dispatch import Dispatch
from iree_spv.flow.stage import read_offsets, reads
from iree_spv.index import Index
from iree_spv.ir import expr
from iree_spv.ir.classify import classify_indices
from iree_spv.ir.expr import Expr
from iree_spv.ir.semantics import CASTS

# Loops that index a table of literals are unrolled whole ("pinned") up to these sizes.
_MAX_PINNED_EXTENT = 8
_MAX_PINNED_POINTS = 4096
# Operations that cost about one instruction.
CHEAP_OPS = {
    *("addf", "subf", "mulf", "divf", "negf", "absf", "addi", "subi", "muli", "cmpf", "cmpi"),
    *("maximumf", "minimumf", "maxnumf", "minnumf", "maxsi", "minsi", "maxui", "minui"),
    *("andi", "ori", "xori", "select", "roundeven", "floor", "ceil", "trunc", *CASTS),
}
_OTHER_OP = 20  # About how many simple instructions a math function becomes.


@dataclass(frozen=True)
class SlidingAxis:
    """An axis that is read at `output * stride + tap * dilation`."""

    output: str
    tap: str
    stride: int
    dilation: int


@dataclass(frozen=True)
class AccessPattern:
    """One operand, or one read or write outside the reduction."""

    loops: frozenset[str]
    loads: int
    offset: Index
    itemsize: int  # Of what lies in memory.
    staged_itemsize: int  # Of the value that is made from it.
    guarded: frozenset[str] = frozenset()  # The loops that its guards depend on.
    windows: tuple[SlidingAxis, ...] = ()
    can_pack: bool = False
    work: int = 1  # Instructions per element.

    @cached_property
    def strides(self) -> dict[str, int]:
        return {name: self.offset.stride(name) for name in self.loops}


@dataclass(frozen=True)
class Footprint:
    extents: dict[str, int]
    parallel: tuple[str, ...]  # The loops that iterate, in the result's storage order.
    reductions: tuple[str, ...]  # Likewise, in the order of the first operand's storage.
    operands: tuple[AccessPattern, ...]
    others: tuple[AccessPattern, ...]  # Reads outside the reduction.
    writes: tuple[AccessPattern, ...]
    pinned: frozenset[str]  # Short loops that select coefficients, which fold once unrolled.
    pooled: dict[str, int]  # Loops whose unroll factor must be a multiple of a pool's window.
    accumulators: int
    step_work: int  # Instructions per point of the reduction.
    result_work: int  # Instructions per point of the parallel loops.
    is_f32_product: bool  # Whether it multiplies and adds in f32.
    factors: frozenset[int]  # The operands that such a product multiplies as they are.

    @property
    def windows(self) -> list[SlidingAxis]:
        return [window for operand in self.operands for window in operand.windows]

    def extent(self, loops: Iterable[str]) -> int:
        return math.prod(self.extents[name] for name in loops)

    def runs(self, loops: Sequence[str]) -> list[tuple[str, ...]]:
        """The loops, with neighbours fused where that costs no division and loses no reuse."""
        accesses = [a for a in self.operands + self.others + self.writes if not a.can_pack]
        apart = self.pinned.union(
            self.pooled,
            *(access.guarded for access in accesses),
            *({window.output, window.tap} for window in self.windows),
        )
        runs: list[tuple[str, ...]] = []
        for inner in loops:
            outer = runs[-1][-1] if runs else ""
            if (
                runs
                and apart.isdisjoint((outer, inner))
                and all((outer in o.loops) == (inner in o.loops) for o in self.operands)
                and all(
                    (outer in a.loops) == (inner in a.loops) == bool(a.offset.coefficient(inner))
                    and a.offset.coefficient(outer)
                    == a.offset.coefficient(inner) * self.extents[inner]
                    for a in accesses
                )
            ):
                runs[-1] += (inner,)
            else:
                runs.append((inner,))
        return runs


_known: WeakKeyDictionary[Dispatch, Footprint] = WeakKeyDictionary()


def footprint_of(dispatch: Dispatch) -> Footprint:
    """At the typical size."""
    if dispatch not in _known:
        _known[dispatch] = _measure(dispatch.typical)
    return _known[dispatch]


def in_storage_order(dispatch: Dispatch) -> tuple[str, ...]:
    """The parallel loops that iterate, from the slowest in the first result to the fastest."""
    names = [loop.name for loop in dispatch.parallel_loops if loop.iterates]
    return tuple(sorted(names, key=lambda name: -dispatch.stride(name)))


def can_pack(dispatch: Dispatch, operand: int) -> bool:
    """Whether an operand is one constant, read at known offsets."""
    element = dispatch.operands[operand].element
    found = reads([element])
    is_one = len(found) == len([it for it in read_offsets(element) if it.is_fixed]) == 1
    if not is_one or (storage := dispatch.slots[found[0].attr].storage).kind != "constant":
        return False
    # Of constants that share a storage, a packed copy can replace only a product's weights.
    return not storage.head or (dispatch.product is not None and len(dispatch.regions) == 1)


def _measure(dispatch: Dispatch) -> Footprint:
    wide = frozenset(loop.name for loop in dispatch.loops if loop.extent > 1)
    operands = [
        _pattern(operand.element, wide, _windows(dispatch, operand.indices), can_pack(dispatch, k))
        for k, operand in enumerate(dispatch.operands)
    ]
    updates = [accumulator.update for accumulator in dispatch.accumulators]
    own = [write for stage in (dispatch.root, *dispatch.epilogue) for write in stage.writes]
    results = [a.initial for a in dispatch.accumulators] + [write.value for write in own]
    results += [operand.value for stage in dispatch.epilogue for operand in stage.operands]
    reductions = [loop.name for loop in dispatch.reduction_loops if loop.name in wide]
    if dispatch.reductions and (free := [o for o in operands if o.loads and not o.can_pack]):
        reductions.sort(key=lambda name: -free[0].offset.stride(name))
    stored = [(write, write.value.dtype.itemsize) for write in own or dispatch.writes]
    pinned = _pinned(dispatch, _selectors(updates) & wide)
    product = dispatch.product
    is_f32 = bool(product and product.dtype is DType.f32 and not product.half_runs)
    return Footprint(
        dispatch.extents,
        in_storage_order(dispatch),
        tuple(reductions),
        tuple(operands),
        tuple(_pattern(e, wide) for e in reads(results)),
        tuple(
            AccessPattern(w.offset.variables & wide, 1, w.offset, size, size) for w, size in stored
        ),
        pinned,
        dispatch.pool_sizes,
        len(dispatch.accumulators),
        1 if product or pinned else _work(updates),
        _work(results),
        is_f32,
        frozenset(it.attr for it in product.plain_operands) if product and is_f32 else frozenset(),
    )


def _pattern(
    value: Expr, wide: frozenset[str], windows: tuple[SlidingAxis, ...] = (), can_pack: bool = False
) -> AccessPattern:
    guarded = expr.index_variables([e for e in expr.walk([value]) if e.op == "within"])
    offset = next(iter(read_offsets(value)), Index())
    loops = expr.index_variables([value]) & wide
    found = reads([value])
    sizes = (found or [value])[0].dtype.itemsize, value.dtype.itemsize
    work = len(found) + _work([value])
    return AccessPattern(loops, len(found), offset, *sizes, guarded, windows, can_pack, work)


def _windows(dispatch: Dispatch, indices: Sequence[Index]) -> tuple[SlidingAxis, ...]:
    """Where an operand is the image of a convolution, whatever op it came from."""
    taps = [loop.index for loop in dispatch.reduction_loops]
    indices = [_without_phases(dispatch, index) for index in indices]
    used = frozenset().union(*(index.variables for index in indices))
    loops = [loop for loop in dispatch.loops if loop.name in used]
    parts = classify_indices(loops, indices, taps, [x.index for x in dispatch.parallel_loops])
    if isinstance(parts, str):
        return ()
    found = map(SlidingAxis, parts.output_image, parts.filter, parts.strides, parts.dilations)
    return tuple(w for w in found if min(dispatch.extents[w.output], dispatch.extents[w.tap]) > 1)


def _without_phases(dispatch: Dispatch, index: Index) -> Index:
    """`2 * position + phase + tap` is a window for each phase; take that of the first."""
    parallel = [loop for loop in dispatch.parallel_loops if loop.name in index.variables]
    if len(parallel) != 2 or len(index.variables) != 3:
        return index
    phase = min(parallel, key=lambda loop: (abs(index.coefficient(loop.name)), loop.extent))
    return index.substitute({phase.name: Index()})


def _selectors(roots: Sequence[Expr]) -> frozenset[str]:
    """The loops that choose among literals."""
    tables: set[Expr] = set()
    for e in expr.walk(roots):
        is_choice = e.op == "select" and e.args[0].op == "within"
        if e.op == "const" or (is_choice and tables.issuperset(e.args[1:])):
            tables.add(e)
    return expr.index_variables(tables)


def _pinned(dispatch: Dispatch, named: frozenset[str]) -> frozenset[str]:
    extents = [dispatch.extents[name] for name in named]
    if max(extents, default=1) > _MAX_PINNED_EXTENT or math.prod(extents) > _MAX_PINNED_POINTS:
        return frozenset()
    return named if dispatch.reductions else frozenset()


def _work(roots: Sequence[Expr]) -> int:
    operations = [e for e in expr.walk(roots) if e.args and e.op != "read"]
    return sum(1 if e.op in CHEAP_OPS and e.dtype.bits <= 32 else _OTHER_OP for e in operations)
