"""A softmax between two products, computed a block of keys at a time.

    out[q, d] = sum over k of softmax(f(sum over e of a[q, e] * b[k, e]))[q, k] * v[k, d]

Fusion makes this three regions: the scores, the softmax and the second product. Their rows are too
long for shared memory, so `in_blocks` puts the first two inside the last one's reduction:

    for each block of keys:
        x       = f(scores of the block)
        new     = max(maximum, max(x))
        rescale = exp(maximum - new);  maximum = new
        total   = total * rescale + sum(exp(x - maximum))
        out     = out * rescale + exp(x - maximum) @ v
    out /= total

`f` may be anything that is computed per score, such as a scale, a bias or a mask.
"""

from __future__ import annotations

import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace

from iree_spv.dtypes import DType
from iree_spv.flow.centred import lowest, match_centred
from iree_spv.flow.dispatch import Dispatch, Slot, Storage
from iree_spv.flow.group import element
from iree_spv.flow.stage import (
    Accumulator,
    Operand,
    Stage,
    Write,
    accumulator,
    coordinate,
    read,
    reads,
)
from iree_spv.index import Index, ceil_div, linearize, round_up
from iree_spv.ir import expr
from iree_spv.ir.expr import Expr
from iree_spv.ir.graph import Loop, Tensor

_F32 = DType.f32
_ZERO = expr.const(0, _F32)


@dataclass(frozen=True)
class _Softmax:
    argument: Expr  # As a function of the loop `keys`.
    keys: Loop
    # Exporters make a wholly masked row zeros, and not NaN, and some any row with a NaN. A row is
    # kept where its sum compares so with 0.
    kept_where: str | None


def is_attention(dispatch: Dispatch) -> bool:
    """For a dispatch that fusion has made: no other names the last of several regions as root."""
    return dispatch.root.is_root and not dispatch.regions[0].has_root_of(dispatch)


def matches_attention(group: Dispatch) -> bool:
    """Whether a group of three regions, before layouts, has the form above."""
    scores, softmax, root = group.regions
    if len(scores.stages) + len(root.passes) > 2 or not (found := _match_softmax(group, softmax)):
        return False
    for it in (scores, root):
        if not (it.product and it.product.dtype is _F32) or it.pool_sizes:
            return False
    if len(scores.writes) != 1 or not (root.product and root.product.plain_operands):
        return False

    def stored_along(stage: Stage, keys: Loop) -> Expr | None:
        """What reads, at a key, the element that the stage stores for that key."""
        (write,), own = stage.writes, _own_loops(group, stage.parallel_loops)
        if write.guard is not expr.TRUE or [loop.extent for loop in own] != [keys.extent]:
            return None
        assert isinstance(write.destination, Tensor)
        indices = [index.substitute({own[0].name: keys.index}) for index in write.indices]
        return element(write.destination, indices)

    def local_reads(roots: Sequence[Expr]) -> set[Expr]:
        return {e for e in expr.walk(roots) if e.op == "element_of" and e.attr in group.stored}

    if len(keys := _own_loops(group, root.reduction_loops)) != 1:
        return False
    weights = stored_along(softmax.stages[-1], keys[0])
    uses = [e for e in root.loop_expressions if local_reads([e])]
    factors = [root.operands[e.number].element for e in root.product.plain_operands]
    return (
        local_reads([found.argument]) == {stored_along(scores.root, found.keys)}
        and [_without_casts(e) for e in uses] == [weights]
        and factors.count(uses[0]) == 1
    )


def in_blocks(dispatch: Dispatch, tiles: Mapping[tuple[str, ...], int]) -> Dispatch:
    """The same results by the loop above. `tiles` are those of the root's schedule."""
    return _Blocks(dispatch, tiles).dispatch()


def _own_loops(dispatch: Dispatch, loops: Sequence[Loop]) -> list[Loop]:
    return [loop for loop in loops if loop.iterates and loop not in dispatch.shared_loops]


def _without_casts(value: Expr) -> Expr:
    while value.op in ("extf", "truncf"):
        value = value.args[0]
    return value


def _match_softmax(dispatch: Dispatch, region: Dispatch) -> _Softmax | None:
    if len(region.stages) != 3 or len(region.writes) != 1 or not region.stages[2].writes:
        return None
    peak, total, weights = region.stages
    centred = match_centred(peak, total)
    if not (centred and centred.is_exponential and centred.centre.dtype is _F32):
        return None
    keys, stored = (_own_loops(dispatch, it.loops) for it in (total, weights))
    starts = [it.accumulators[0].initial for it in (peak, total)]
    if (
        not len(keys) == len(stored) == 1
        or any(it.op != "const" for it in starts)
        or starts[1].value
        or starts[0].value > lowest(_F32).value
    ):
        return None
    (value,) = expr.substitute([weights.writes[0].value], {stored[0].name: keys[0].index})
    value, kept_where = _without_casts(value), None
    if value.op == "select":
        test, chosen, otherwise = value.args
        nothing = expr.const(0, value.dtype)
        is_seen = expr.compare("une", centred.centre, expr.const(-math.inf, _F32))
        if chosen is nothing and test in [
            expr.compare(p, otherwise, otherwise) for p in ("uno", "une")
        ]:
            value, kept_where = _without_casts(otherwise), "ogt"
        elif otherwise is nothing and test is is_seen:
            value, kept_where = _without_casts(chosen), "une"
    power, (sum_,) = (
        expr.apply("exp", expr.apply("subf", centred.data, centred.centre)),
        total.running,
    )
    inverse = expr.apply("divf", expr.const(1, _F32), sum_)
    forms = [expr.apply("divf", power, sum_), expr.apply("mulf", power, inverse)]
    forms.append(expr.apply("mulf", inverse, power))
    return _Softmax(centred.data, keys[0], kept_where) if value in forms else None


class _Blocks:
    def __init__(self, whole: Dispatch, tiles: Mapping[tuple[str, ...], int]) -> None:
        self.whole, self.slots = whole, list(whole.slots)
        (self.all_keys,) = _own_loops(whole, whole.reduction_loops)
        name, size = self.all_keys.name, tiles[self.all_keys.name,]
        self.keys = Loop(f"{name}_score", size)
        self.block = Loop(f"{name}_block", ceil_div(self.all_keys.extent, size))
        self.key = self.block.index * size * self.block.iterates + self.keys.index
        # The earlier stages fill whole tiles, since matrices cannot be stored in part.
        self.rows = [
            replace(loop, extent=round_up(loop.extent, tiles.get((loop.name,), 1)))
            for loop in whole.shared_loops
        ]
        self.wider = {loop.name: loop.index for loop in self.rows}

    def dispatch(self) -> Dispatch:
        scores, softmax, root = self.whole.regions
        found = _match_softmax(self.whole, softmax)
        assert found
        # Each has a place for the previous block's value, and one for this block's.
        maximum, total = self._local(_F32, 2), self._local(_F32, 2)
        both = Loop("parity", 2)
        starts = [(maximum, lowest(_F32)), (total, _ZERO)]
        start = Stage(
            (*self.rows, both), writes=tuple(self._write(s, both.index, v) for s, v in starts)
        )
        copies, products, score = self._scores(scores.root)
        (argument,) = expr.substitute([found.argument], {found.keys.name: self.key, **self.wider})
        stored = [e for e in reads([argument]) if self.whole.is_local(e.number)]
        (argument,) = expr.substitute([argument], values=dict.fromkeys(stored, score))
        inside = expr.within(self.key, self.all_keys.extent)
        argument = expr.select(inside, argument, expr.const(-math.inf, _F32))

        now, before = self.block.index % 2, (self.block.index + 1) % 2
        count = sum(len(stage.accumulators) for stage in self.whole.stages)
        peak, sum_ = accumulator(count, _F32), accumulator(count + 1, _F32)
        old_peak = self._read(maximum, before)
        power, factor = (
            expr.apply("exp", expr.apply("subf", x, peak)) for x in (argument, old_peak)
        )
        old_sum = expr.apply("mulf", self._read(total, before), factor)
        number = next(k for k, it in enumerate(root.operands) if self.whole.reads_local(it.value))
        dtype = root.operands[number].value.dtype
        rescale, weights = self._local(_F32, 1), self._local(dtype, self.keys.extent)
        outer = (*self.rows, self.block)
        reducing = (*outer, replace(self.keys, is_reduction=True))
        saves = [(maximum, now, peak), (total, now, sum_), (rescale, Index(), factor)]
        running = [
            Stage(
                reducing,
                accumulators=(Accumulator(peak, old_peak, expr.apply("maxnumf", peak, argument)),),
                after_barrier=True,
            ),
            Stage(
                reducing,
                accumulators=(Accumulator(sum_, old_sum, expr.apply("addf", sum_, power)),),
                writes=tuple(self._write(*it) for it in saves),
            ),
            Stage(
                (*outer, self.keys),
                writes=(self._write(weights, self.keys.index, expr.convert(power, dtype)),),
            ),
        ]
        last = self._read(total, Index((), (self.block.extent - 1) % 2))
        ending = self._root(root, number, weights, self._read(rescale, Index()), last, found)
        stages = (start, *copies, products, *running, *ending)
        return replace(self.whole, stages=stages, slots=tuple(self.slots))

    def _scores(self, stage: Stage) -> tuple[list[Stage], Stage, Expr]:
        """Copies of the operands that all blocks use; a block's bare sums; a score from its sum."""
        (keys,) = _own_loops(self.whole, stage.parallel_loops)
        point = {x.name: Index() for x in stage.parallel_loops if x.extent == 1}
        point |= self.wider | {keys.name: self.key}
        stage = stage.with_loops((*self.rows, self.block, self.keys, *stage.reduction_loops), point)
        copies, operands, depth = [], list(stage.operands), stage.reduction_loops
        place = linearize([loop.index for loop in depth], [loop.extent for loop in depth])
        for number, operand in enumerate(operands):
            if self.keys.name not in expr.index_variables([operand.element]):
                slot = self._local(operand.value.dtype, place.high + 1)
                loops = (*self.rows, *(replace(loop, is_reduction=False) for loop in depth))
                write = self._write(slot, place, operand.element)
                copies.append(Stage(loops, writes=(write,), after_barrier=True))
                operands[number] = self._operand(slot, place)
        (own,), sums = stage.accumulators, self._local(_F32, self.keys.extent)
        saved = self._read(sums, self.keys.index)
        saved = saved if own.initial is _ZERO else expr.apply("addf", saved, own.initial)
        (score,) = expr.substitute([stage.writes[0].value], values={own.running: saved})
        bare = replace(
            stage,
            operands=tuple(operands),
            accumulators=(replace(own, initial=expr.const(-0.0, _F32)),),
            writes=(self._write(sums, self.keys.index, own.running),),
            after_barrier=True,
        )
        return copies, bare, score

    def _root(
        self, root: Dispatch, number: int, weights: int, rescale: Expr, total: Expr, found: _Softmax
    ) -> tuple[Stage, ...]:
        steps = replace(self.all_keys, extent=self.keys.extent)
        key, loops = (
            self.key - self.keys.index + steps.index,
            [replace(self.block, is_reduction=True), steps],
        )
        root = root.with_loops({steps.name: loops}, {steps.name: key})
        operands = [self._zero_beyond_keys(operand, key) for operand in root.operands]
        operands[number] = self._operand(weights, steps.index)
        (own,) = root.accumulators
        result = expr.apply("divf", own.running, total)
        if found.kept_where:
            result = expr.select(expr.compare(found.kept_where, total, _ZERO), result, _ZERO)
        root = root.substitute({own.running: expr.apply("addf", result, own.initial)})
        own = replace(own, initial=_ZERO, rescale=rescale)
        return root.with_root(operands=tuple(operands), accumulators=(own,)).stages

    def _zero_beyond_keys(self, operand: Operand, key: Index) -> Operand:
        """The weights are zero there, but 0 * inf is not."""
        if key.is_within(self.all_keys.extent):
            return operand
        inside = expr.within(coordinate(len(operand.indices), key.high + 1), self.all_keys.extent)
        value = expr.select(inside, operand.value, expr.const(0, operand.value.dtype))
        return Operand((*operand.indices, key), value)

    def _local(self, dtype: DType, length: int) -> int:
        shape = (math.prod(loop.extent for loop in self.rows), length)
        self.slots.append(
            Slot.whole(Storage("attention", "temporary", dtype, shape, is_local=True))
        )
        return len(self.slots) - 1

    def _offset(self, slot: int, place: Index) -> Index:
        row = linearize([loop.index for loop in self.rows], [loop.extent for loop in self.rows])
        return row * self.slots[slot].storage.shape[-1] + place

    def _read(self, slot: int, place: Index) -> Expr:
        return read(slot, self.slots[slot].storage.dtype, expr.position(self._offset(slot, place)))

    def _write(self, slot: int, place: Index, value: Expr) -> Write:
        return Write(slot, (self._offset(slot, place),), value)

    def _operand(self, slot: int, place: Index) -> Operand:
        storage = self.slots[slot].storage
        row, within = (coordinate(axis, extent) for axis, extent in enumerate(storage.shape))
        indices = (self._offset(slot, Index()) // storage.shape[1], place)
        offset = expr.position(row * storage.shape[1] + within)
        return Operand(indices, read(slot, storage.dtype, offset))
