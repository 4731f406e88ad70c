"""Runs a kernel without a device, and traps what a driver might forgive.

It works at any subgroup size, and is as strict as Vulkan: only a barrier orders one invocation's
use of shared memory after another's, even within a subgroup, and a division is two units in the
last place off.
"""

from __future__ import annotations

import itertools
from collections.abc import Callable, Sequence
from dataclasses import replace
from typing import Any

import numpy as np

from iree_spv.dtypes import Array
from iree_spv.ir.expr import Expr
from iree_spv.kernel import ir, lockstep
from iree_spv.kernel.ir import Barrier, FlatArray, For, If, Kernel, Let, MatrixStore, Space, Store
from iree_spv.kernel.placement import place
from iree_spv.kernel.rounding import settle_rounding

_NOBODY, _SEVERAL = -1, -2  # Lower numbers stand for subgroups, and the others for invocations.


class Trap(AssertionError):
    """A kernel broke a rule of the kernel IR: a fault of the compiler, not of its user."""


def interpret(kernel: Kernel, arrays: Sequence[Array], *, complete: bool = True) -> list[Array]:
    """The flat outputs, given the inputs; each in the order of their bindings.

    If `complete`, an output element that is never written traps too; otherwise it is zero.
    """
    outputs = _run(kernel, arrays)
    for memory in outputs if complete else ():
        memory.check(~memory.written, np.arange(memory.buffer.size), "is never written")
    return [memory.data for memory in outputs]


def interpret_partly(kernel: Kernel, arrays: Sequence[Array]) -> list[tuple[Array, Array]]:
    """Each flat output, with a mask of the elements that the kernel wrote."""
    return [(memory.data, memory.written) for memory in _run(kernel, arrays)]


def _run(kernel: Kernel, arrays: Sequence[Array]) -> list[_Memory]:
    storage = {buffer: _Memory(buffer) for buffer in kernel.buffers}
    inputs = [memory for buffer, memory in storage.items() if buffer.space is Space.INPUT]
    outputs = [memory for buffer, memory in storage.items() if buffer.space is Space.OUTPUT]
    for memory, array in zip(inputs, arrays, strict=True):
        memory.data[: array.size] = array.ravel().view(memory.data.dtype)
    body = place(settle_rounding(kernel)).body
    with np.errstate(all="ignore"):
        for number, workgroup in enumerate(itertools.product(*map(range, kernel.workgroup_count))):
            _Workgroup(kernel, storage, workgroup, number).run(body)
    return outputs


class _Memory:
    """A buffer, and for each element who has used it since the last barrier."""

    def __init__(self, buffer: FlatArray) -> None:
        self.buffer = buffer
        self.data = np.zeros(buffer.size, buffer.dtype.numpy)
        if buffer.space is Space.INPUT:  # A last vector may reach into the binding's padding.
            padding = np.full(-self.data.nbytes % 16, 0xFF, np.uint8).view(self.data.dtype)
            self.data = np.concatenate([self.data, padding])
        if buffer.may_be_unset:  # NaN, or -1: whatever uses it comes out wrong.
            self.data.view(np.uint8)[:] = 1 if buffer.dtype.bits == 1 else 0xFF
        self.written = np.full(self.data.size, buffer.space is Space.INPUT or buffer.may_be_unset)
        self.writer = np.full(0 if buffer.space is Space.INPUT else buffer.size, _NOBODY)
        self.reader = self.writer.copy()
        self.overlaid: list[_Memory] = []
        # Who has passed a subgroup's barrier counts as "settled": only that subgroup may go on.
        self.settled: Callable[[Array], Array] = lambda who: who

    def check(self, wrong: Array, places: Array, fault: str) -> None:
        if wrong.any():
            raise Trap(f"{self.buffer}[{places[wrong][0]}] {fault}")

    def locate(
        self, offset: Array, pattern: Array, alignment: int, who: Array
    ) -> tuple[Array, Array]:
        """The elements of an access, and the invocation that touches each."""
        self.check(offset % alignment != 0, offset, f"is misaligned for {alignment} elements")
        places = np.add.outer(offset, pattern)
        self.check((offset < 0) | (offset >= self.buffer.size), offset, "is out of range")
        self.check(places >= self.data.size, places, "is out of range")
        return places, np.broadcast_to(who.reshape(-1, *[1] * pattern.ndim), places.shape)

    def exclude(self, users: Array, places: Array, who: Array, race: str) -> None:
        used = users[places]
        is_ordered = (used == _NOBODY) | (used == who) | (used == self.settled(who))
        self.check(~is_ordered, places, f"has a race: {race}")

    def read(self, places: Array, who: Array) -> Array:
        self.check(~self.written[places], places, "is read uninitialised")
        if self.buffer.space is not Space.INPUT:
            self.exclude(self.writer, places, who, "read after another's write")
            before = self.reader[places]
            self.reader[places] = who
            is_alone = (before == _NOBODY) | (before == who) | (before == self.settled(who))
            crowded = (self.reader[places] != who) | ~is_alone
            self.reader[places[crowded]] = _SEVERAL
        return np.asarray(self.data[places])

    def write(self, places: Array, who: Array, values: Array) -> None:
        for other in self.overlaid:
            in_use = (other.reader != _NOBODY) | (other.writer != _NOBODY)
            other.check(in_use, np.arange(in_use.size), f"has a race: {self.buffer} overlays it")
            other.written[:] = False
        self.exclude(self.reader, places, who, "written after another's read")
        self.exclude(self.writer, places, who, "written after another's write")
        self.writer[places] = who
        self.exclude(self.writer, places, who, "written by two at once")
        self.data[places] = values
        self.written[places] = True


class _Workgroup:
    def __init__(
        self, kernel: Kernel, storage: dict[FlatArray, _Memory], ids: tuple[int, ...], number: int
    ) -> None:
        self.kernel = kernel
        self.memory = storage | {buffer: _Memory(buffer) for buffer in kernel.shared}
        for it in kernel.private:  # The invocations' copies lie end to end.
            self.memory[it] = _Memory(replace(it, size=it.size * kernel.workgroup_size))
        self.indices: dict[str, Any] = lockstep.ids(kernel, ids)
        self.who = np.arange(kernel.workgroup_size) + number * kernel.workgroup_size
        self.values: dict[Expr, Array] = {}
        for buffer in kernel.shared:
            self.memory[buffer].settled = self.settled
            for host in (it for it in kernel.shared if it.name == buffer.overlays):
                self.memory[buffer].overlaid.append(self.memory[host])
                self.memory[host].overlaid.append(self.memory[buffer])

    def subgroup(self, who: Array) -> Array:
        """The number that stands for an invocation's subgroup while it moves a matrix."""
        return np.asarray(_SEVERAL - 1 - 2 * (who // (self.kernel.subgroup_size or 1)))

    def settled(self, who: Array) -> Array:
        """The even number below that of the subgroup. `_NOBODY` and `_SEVERAL` stay."""
        subgroup = np.where(who >= 0, self.subgroup(who), who)
        return np.where(subgroup < _SEVERAL, subgroup // 2 * 2, subgroup)

    def value(self, value: Expr) -> Array:
        if value not in self.values:
            self.values[value] = value.array.reshape(1)
        return self.values[value]

    def each(self, value: Expr) -> Array:
        """With a row for each invocation."""
        array = self.value(value)
        return np.broadcast_to(array, (len(self.who), *array.shape[1:]))

    def run(self, body: Sequence[ir.Statement]) -> None:
        for statement in body:
            match statement:
                case Let(value):
                    self.values[value] = self.evaluate(value)
                case Store() | MatrixStore():
                    self.store(statement, slice(None))
                case Barrier(in_subgroup):
                    for memory in map(self.memory.__getitem__, self.kernel.shared):
                        for users in (memory.reader, memory.writer):
                            users[:] = self.settled(users) if in_subgroup else _NOBODY
                case If():
                    self.branch(statement)
                case For():
                    self.loop(statement)

    def branch(self, choice: If) -> None:
        holds = self.each(choice.condition)
        if holds.all() or not holds.any():
            return self.run(choice.then if holds[0] else choice.otherwise)
        for statement in choice.then + choice.otherwise:
            if choice.otherwise or not isinstance(statement, Store | MatrixStore):
                raise Trap("the invocations of a workgroup take different arms of an If")
            self.store(statement, holds)

    def loop(self, loop: For) -> None:
        starts = np.unique(loop.start.evaluate(self.indices))
        if len(starts) > 1:
            raise Trap(f"the invocations of a workgroup start loop {loop.counter} differently")
        self.values |= {each.variable: self.value(each.initial) for each in loop.carried}
        for counter in range(starts[0], loop.counter.extent, loop.step):
            if loop.end and (ended := self.value(loop.end) <= counter).any():
                if not ended.all():
                    raise Trap(
                        f"the invocations of a workgroup end loop {loop.counter} differently"
                    )
                break
            self.indices[loop.counter.name] = counter
            self.run(loop.body)
            self.values |= {each.variable: self.value(each.update) for each in loop.carried}

    def evaluate(self, value: Expr) -> Array:
        if value.op == "load":
            buffer = value.attr[0]
            return self.memory[buffer].read(
                *self.elements(buffer, value.args[0], value, slice(None))
            )
        if value.op == "matrix_load":
            buffer, _, stride, column_major = value.attr
            access = self.matrix(
                buffer, value.args[0], value.shape, stride, column_major, slice(None)
            )
            return self.memory[buffer].read(*access)
        return lockstep.compute(value, [self.value(each) for each in value.args], self.indices)

    def store(self, store: Store | MatrixStore, active: Array | slice) -> None:
        if isinstance(store, MatrixStore):
            layout = (store.value.shape, store.stride, store.column_major)
            places, who = self.matrix(store.buffer, store.offset, *layout, active)
        else:
            places, who = self.elements(store.buffer, store.offset, store.value, active)
        self.memory[store.buffer].write(places, who, self.each(store.value)[active])

    def elements(
        self, buffer: FlatArray, offset: Expr, value: Expr, active: Array | slice
    ) -> tuple[Array, Array]:
        pattern = np.arange(value.shape[0]) if value.shape else np.array(0)
        offsets = self.each(offset)[active]
        if buffer.space is Space.PRIVATE:
            is_outside = (offsets < 0) | (offsets >= buffer.size)
            self.memory[buffer].check(is_outside, offsets, "is out of range")
            offsets = offsets + self.who[active] % len(self.who) * buffer.size
        return self.memory[buffer].locate(offsets, pattern, pattern.size, self.who[active])

    def matrix(
        self,
        buffer: FlatArray,
        offset: Expr,
        shape: tuple[int, ...],
        stride: int,
        column_major: bool,
        active: Array | slice,
    ) -> tuple[Array, Array]:
        """A subgroup acts as one, and as none of its lanes: any of them may do the work."""
        offsets, lane = self.each(offset), self.indices[ir.LANE_ID]
        memory, leader = self.memory[buffer], self.indices[ir.INVOCATION_ID] - lane
        memory.check(offsets != offsets[leader], offsets, "is not the offset of the whole subgroup")
        if isinstance(active, np.ndarray):
            memory.check(active != active[leader], offsets, "is stored by a part of a subgroup")
        alignment = min(
            ir.VECTOR_BYTES // buffer.dtype.itemsize, shape[0] if column_major else shape[1]
        )
        if stride % alignment:
            raise Trap(f"the matrix stride {stride} in {buffer} is misaligned for {alignment}")
        rows, columns = np.indices(shape[:2])
        pattern = rows + columns * stride if column_major else rows * stride + columns
        return memory.locate(offsets[active], pattern, alignment, self.subgroup(self.who)[active])
