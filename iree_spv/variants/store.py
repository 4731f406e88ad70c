"""The weights that variants share, and the dispatches with which each makes its constants.

One kernel runs every gather, for every type and on every device. It reads two tables of words:

    jobs     for each workgroup, where its job is; then the jobs, as `_Job` has them
    views    for each gather: log2 of the elements in a word, the count of digits, and the digits
"""

from __future__ import annotations

import hashlib
from collections.abc import Iterator, Sequence
from dataclasses import replace
from typing import NamedTuple

import numpy as np

from iree_spv import spirv
from iree_spv.bundle.model import (
    OFFSET_ALIGNMENT,
    SIZE_ALIGNMENT,
    Binding,
    Buffer,
    Bundle,
    DispatchCommand,
    Shader,
    padded_bytes,
)
from iree_spv.dtypes import Array, DType
from iree_spv.index import Index, Variable, ceil_div, round_up, variable
from iree_spv.ir import expr
from iree_spv.ir.formula import Formula
from iree_spv.kernel import ir
from iree_spv.kernel.ir import Carried, FlatArray, For, Kernel, Space, Statement
from iree_spv.target import Target
from iree_spv.variants.gathers import PORTABLE_RANGE, Digit, Gather

_ANY_DEVICE = Target("vulkan-baseline")
_INVOCATIONS, _TRIPS = 128, 8
_WORDS = _INVOCATIONS * _TRIPS  # That a workgroup writes.
_MOST_DIGITS = 64  # Each has an extent of 2 or more, and each of two views counts below 2**31.
_ENDS_VIEW = 2**31  # Added to the limit of a view's last digit.
_WORK_PER_DIGIT = 32  # Arithmetic operations: GPUs have no instruction that divides integers.
_JOBS, _VIEWS, _SOURCE, _PACKED = (
    FlatArray(name, DType.i32, 2**28, Space.OUTPUT if name == "packed" else Space.INPUT)
    for name in ("jobs", "views", "source", "packed")
)


class _Job(NamedTuple):
    """Words are counted through the dispatch, `_WORDS` for each workgroup."""

    first_word: int  # Where the gather's would be; it may have begun in an earlier dispatch.
    word_count: int
    packed: int  # The place of its first word in the binding.
    source: int  # Likewise, of the element at offset 0.
    views: int


class _Piece(NamedTuple):
    """The bytes of a gather from `skipped` on, as far as one dispatch takes them."""

    gather: Gather
    skipped: int
    origin: int  # The first byte of the gather's source, in the buffer of `reads`.
    reads: Binding
    writes: Binding


class Store:
    """Lays each distinct tensor and table down once."""

    def __init__(self) -> None:
        self._arenas: list[bytearray] = []
        self._places: dict[bytes, Binding] = {}
        self._views: dict[tuple[int, ...], int] = {}  # Their words, and where those start.
        self._view_words = 0
        self._shader = _shader()

    def with_packing(self, bundle: Bundle, gathers: Sequence[Gather]) -> Bundle:
        """Its dispatches need `complete`."""
        pieces = [it for gather in gathers for it in self._pieces(gather)]
        pieces.sort(key=lambda it: (it.reads.buffer, it.writes.buffer, it.writes.offset))
        packing = (self._dispatch(k, *batch) for k, batch in enumerate(_batches(pieces)))
        return replace(bundle, packing=tuple(packing))

    def complete(self, variants: Sequence[Bundle]) -> Iterator[Bundle]:
        """With the weights, and so with the numbers of their buffers."""
        if not self._views:
            yield from variants
            return
        views = self._table([word for words in self._views for word in words])
        arrays = [np.frombuffer(it, np.int32) for it in self._arenas]
        weights = tuple(
            Buffer("weights", "constant", DType.i32, it.shape, layout="unpacked", data=it)
            for it in arrays
        )
        for variant in variants:
            constants = [k for k, it in enumerate(variant.buffers) if it.kind == "constant"]
            packing = []
            for it in variant.packing:
                jobs, source, packed = it.bindings
                packed = replace(packed, buffer=len(weights) + constants.index(packed.buffer))
                packing.append(replace(it, bindings=(jobs, views, source, packed)))
            yield replace(variant, weights=weights, packing=tuple(packing))

    def _place(self, array: Array, alignment: int) -> Binding:
        data = array.view(np.uint8).data
        key, size = hashlib.sha256(data).digest() + bytes(alignment), padded_bytes(len(data))
        if key not in self._places:
            room = _ANY_DEVICE.max_allocation - size - alignment
            if not self._arenas or len(self._arenas[-1]) > room:
                self._arenas.append(bytearray())
            arena = self._arenas[-1]
            arena += bytes(-len(arena) % alignment)
            self._places[key] = Binding(len(self._arenas) - 1, len(arena), size, False)
            arena += data
            arena += bytes(size - len(data))
        return self._places[key]

    def _table(self, words: Sequence[int]) -> Binding:
        return self._place(np.array(words, np.int64).astype(np.uint32), OFFSET_ALIGNMENT)

    def _pieces(self, gather: Gather) -> Iterator[_Piece]:
        place = self._place(gather.source, SIZE_ALIGNMENT)
        low, high = (place.offset + it * gather.source.itemsize for it in gather.window)
        reads = _range(place.buffer, low, high, False)
        for skipped in range(0, gather.size, PORTABLE_RANGE // 2):
            end = gather.start + min(skipped + PORTABLE_RANGE // 2, gather.size)
            writes = _range(gather.buffer, gather.start + skipped, end, True)
            yield _Piece(gather, skipped, place.offset, reads, writes)

    def _dispatch(
        self, number: int, pieces: Sequence[_Piece], reads: Binding, writes: Binding
    ) -> DispatchCommand:
        workgroups = sum(map(_workgroups, pieces))
        owners: list[int] = []
        jobs: list[int] = []
        work = 0
        for piece in pieces:
            gather, itemsize = piece.gather, piece.gather.source.itemsize
            unit, words = _view_words(gather)
            if words not in self._views:
                self._views[words] = self._view_words
                self._view_words += len(words)
            job = _Job(
                len(owners) * _WORDS - piece.skipped // 4,
                gather.size // 4,
                (gather.start - writes.offset) // 4,
                (piece.origin + gather.first * itemsize - reads.offset) // unit,
                self._views[words],
            )
            owners += [workgroups + len(jobs)] * _workgroups(piece)
            jobs += job
            work += piece.writes.size // unit * words[1] * _WORK_PER_DIGIT
        bindings = (self._table(owners + jobs), reads, writes)
        name = f"{self._shader.name}_{number}"
        return DispatchCommand(name, self._shader, bindings, (workgroups, 1, 1), flops=work)


def _range(buffer: int, low: int, high: int, writes: bool) -> Binding:
    start = low // OFFSET_ALIGNMENT * OFFSET_ALIGNMENT
    return Binding(buffer, start, round_up(high, SIZE_ALIGNMENT) - start, writes)


def _joined(a: Binding, b: Binding) -> Binding | None:
    """The range that holds both, if any device can bind it."""
    low, high = min(a.offset, b.offset), max(a.offset + a.size, b.offset + b.size)
    fits = a.buffer == b.buffer and high - low <= PORTABLE_RANGE
    return _range(a.buffer, low, high, a.writes) if fits else None


def _workgroups(piece: _Piece) -> int:
    return ceil_div(min(piece.gather.size - piece.skipped, PORTABLE_RANGE // 2), 4 * _WORDS)


def _batches(pieces: Sequence[_Piece]) -> list[tuple[list[_Piece], Binding, Binding]]:
    """The pieces of each dispatch, and the ranges that it reads and writes."""
    batches: list[tuple[list[_Piece], Binding, Binding]] = []
    workgroups = 0
    for it in pieces:
        workgroups += _workgroups(it)
        if batches and workgroups <= _ANY_DEVICE.max_workgroup_count[0]:
            own, *ranges = batches[-1]
            reads, writes = map(_joined, ranges, (it.reads, it.writes))
            if reads and writes:
                own.append(it)
                batches[-1] = own, reads, writes
                continue
        batches.append(([it], it.reads, it.writes))
        workgroups = _workgroups(it)
    return batches


def _view_words(gather: Gather) -> tuple[int, tuple[int, ...]]:
    """The bytes that the kernel moves as one element, and the gather's part of `views`."""
    views, unit = list(gather.views), gather.source.itemsize
    if unit == 8:  # The lowest digit of each view is then that of the word within an element.
        doubled = ([Digit(n, limit, 2 * stride) for n, limit, stride in it] for it in views)
        views, unit = [(Digit(2, 2, 1), *it) for it in doubled], 4
    words = [(4 // unit).bit_length() - 1, sum(map(len, views))]
    for *lower, last in views:
        # The last digit takes all that is left, so that its limit also ends the gather.
        words += [*(word for it in lower for word in it), -1, last.limit + _ENDS_VIEW, last.stride]
    return unit, tuple(words)


def _shader() -> Shader:
    kernel = _kernel()
    module = spirv.emit(kernel, _ANY_DEVICE)
    trips = (_TRIPS + 1) * 5 * (_MOST_DIGITS + 2)
    binary, size = spirv.assemble(module.assembly), (_INVOCATIONS, 1, 1)
    return Shader(
        kernel.name, module.assembly, binary, size, loop_trips=trips, features=module.features
    )


def _kernel() -> Kernel:
    """An invocation writes whole words, so it needs no 8- or 16-bit storage."""

    def counted(name: str, extent: int) -> Formula:
        return Formula(expr.position(variable(name, extent)), unsigned=True)

    def load(array: FlatArray, offset: Formula) -> Formula:
        return Formula(ir.load(array, offset.expr), unsigned=True)

    def loop(
        name: str, most: int, end: Formula, body: Sequence[Statement], *carried: Sequence[Formula]
    ) -> For:
        """Each of `carried` is a variable, its first value and its next."""
        stop = Formula(ir.variable(f"{name}_end", DType.i32))
        values = (Carried(*(it.expr for it in each)) for each in (*carried, (stop, end, stop)))
        return For(Variable(name, most), Index(), 1, tuple(body), tuple(values), end=stop.expr)

    rest, total, beyond, bits = (
        Formula(ir.variable(name, DType.i32), unsigned=True)
        for name in ("rest", "total", "beyond", "bits")
    )
    zero, one, most = rest.like(0), rest.like(1), _ANY_DEVICE.max_workgroup_count[0]
    workgroup, part = counted(ir.WORKGROUP_IDS[0], most), counted("part", 4)
    job = load(_JOBS, workgroup)
    first_word, word_count, packed, source, views = (load(_JOBS, job + k) for k in range(5))
    shift, digit_count = load(_VIEWS, views), load(_VIEWS, views + 1)
    word = workgroup * _WORDS + counted("trip", _TRIPS) * _INVOCATIONS - first_word
    word += counted(ir.INVOCATION_ID, _INVOCATIONS)

    row = views + 2 + counted("digit", _MOST_DIGITS) * 3
    extent, limit, stride = (load(_VIEWS, row + k) for k in range(3))
    higher = rest / extent
    digit, goes_on = rest - higher * extent, limit < _ENDS_VIEW
    summed = total + digit * stride
    digits = loop(
        "digit",
        _MOST_DIGITS,
        digit_count,
        (),
        (rest, (word << shift) + part, higher.where(goes_on, summed)),
        (total, zero, summed.where(goes_on, 0)),
        (beyond, zero, beyond.where(digit < (limit & (_ENDS_VIEW - 1)), 1)),
    )

    is_read, width, in_word = beyond < 1, zero.like(32) >> shift, one << shift
    place = (source + rest).where(is_read, 0)
    moved = load(_SOURCE, place >> shift) >> (place & (in_word - 1)) * width
    element = (moved & (~zero >> (32 - width))).where(is_read, 0)
    parts = loop("part", 4, in_word, [digits], (bits, zero, bits | element << part * width))
    store = ir.Store(_PACKED, (packed + word).expr, bits.expr, (word < word_count).expr)
    body = (For(Variable("trip", _TRIPS), Index(), 1, (parts, store)),)
    comment = ("lay the weights out for a variant's kernels",)
    buffers = (_JOBS, _VIEWS, _SOURCE, _PACKED)
    return Kernel("pack_weights", comment, buffers, (), _INVOCATIONS, (most, 1, 1), None, body)
