"""Turns accesses to elements into accesses to the cells of a `View`.

Narrow elements that fill whole words go as words. Less than a word uses the target's 8- and 16-bit
storage; without it a load cuts its word, and a store changes its own bits of the word atomically,
since neighbours may write the others at the same time. An i1 is a byte that holds 0 or 1.
"""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from dataclasses import replace

from iree_spv.dtypes import DType
from iree_spv.index import ceil_div
from iree_spv.ir.expr import Expr, apply, const, index_of, node, position, select, walk
from iree_spv.kernel import ir
from iree_spv.kernel.ir import FlatArray, For, If, Kernel, Let, MatrixStore, Space, Store
from iree_spv.sizes import maximum
from iree_spv.spirv.legalise import registers
from iree_spv.spirv.legalise.indices import divide_unsigned, remainder_unsigned
from iree_spv.spirv.legalise.notation import Term, integer
from iree_spv.spirv.legalise.registers import held, join, lanes, pack, words
from iree_spv.spirv.machine import View
from iree_spv.target import Target

_NARROW = {1: DType.i8, 2: DType.i16}


class MemoryLegaliser:
    def __init__(self, kernel: Kernel, target: Target) -> None:
        self.features = target.features
        self.native64 = "int64" in target.features
        self.in_pairs = target.has_quirk("scalar_moves") and self.native64
        self.shared: dict[str, View] = {}
        # Some devices multiply halves in registers of their own, which words would not reach.
        self.in_halves = any(
            isinstance(it, Let) and (it.value.op, it.value.dtype) == ("multiply_add", DType.f16)
            for it in ir.statements(kernel.body)
        )
        if kernel.shared:
            accesses = list(_accesses(kernel))
            for buffer in kernel.shared:
                own = [(width, writes) for used, width, writes in accesses if used == buffer]
                is_host = any(it.overlays == buffer.name for it in kernel.shared)
                self.shared[buffer.name] = self._shared_view(buffer, own, is_host)
            for buffer in (it for it in kernel.shared if it.overlays):
                host = self.shared[buffer.overlays or ""]
                size = max(host.size, buffer.size_bytes // (host.width * host.dtype.itemsize))
                self.shared[buffer.name] = self.shared[host.name] = replace(host, size=size)

    def _shared_view(
        self, buffer: FlatArray, accesses: Sequence[tuple[int, bool]], is_host: bool
    ) -> View:
        """Shared memory cannot be aliased, so one view serves: that of the widest access."""
        size = buffer.dtype.itemsize
        partial = any(writes and width * size < 4 for width, writes in accesses)
        partial |= self.in_halves and buffer.dtype is DType.f16
        partial &= not is_host  # What lies over it is read in words.
        unit = self._unit(buffer, partial and f"int{size * 8}" in self.features)
        widest = max((width for width, _ in accesses), default=1)
        width = 2 if size > unit.itemsize else min(max(widest * size // unit.itemsize, 1), 4)
        # Drivers lay the arrays end to end, and matrices must start at multiples of 16 bytes.
        padded = replace(buffer, size=buffer.size + -buffer.size % (16 // size))
        return _view(padded, unit, width)

    def _unit(self, buffer: FlatArray, narrow: bool) -> DType:
        """The scalar type of the cells."""
        dtype = buffer.dtype
        if dtype.bits < 32:
            return _NARROW[dtype.itemsize] if narrow else DType.i32
        if dtype in (DType.i64, DType.index):
            return DType.i64 if self.native64 else DType.i32
        return dtype

    def _unit_of_access(self, buffer: FlatArray, width: int) -> DType:
        if buffer.space is Space.SHARED:
            return self.shared[buffer.name].dtype
        size = buffer.dtype.itemsize
        narrow = width * size < 4 or (self.in_halves and buffer.dtype is DType.f16 and width <= 4)
        return self._unit(buffer, narrow and f"storage{size * 8}" in self.features)

    def _cells(self, buffer: FlatArray, offset: Expr, width: int) -> tuple[View, list[Expr], int]:
        """The view, the places that hold the elements, and how many scalars each place has."""
        unit, size = self._unit_of_access(buffer, width), buffer.dtype.itemsize
        if size > unit.itemsize:
            return _view(buffer, unit, 2), [_plus(offset, lane) for lane in range(width)], 2
        count, per_unit = max(width * size // unit.itemsize, 1), unit.itemsize // size
        view = self.shared.get(buffer.name) or _view(buffer, unit, count)
        cell = _divide(offset, view.width * per_unit)
        if count >= view.width:
            return view, [_plus(cell, n) for n in range(count // view.width)], view.width
        first = _remainder(_divide(offset, per_unit), view.width)
        return (
            view,
            [node("component", DType.i32, (cell, _plus(first, n))) for n in range(count)],
            1,
        )

    def _pairs(self, buffer: FlatArray, width: int) -> View | None:
        """lavapipe moves a vector one scalar of one lane at a time, so wider scalars are faster."""
        if self.in_pairs and buffer.dtype is DType.f32 and buffer.space is not Space.SHARED:
            return _view(buffer, DType.i64, width // 2) if width > 1 else None
        return None

    def matrix(
        self, buffer: FlatArray, offset: Expr, stride: int, length: int
    ) -> tuple[View, Expr, int]:
        """The view, with the offset and the stride in its cells, for lines of this length."""
        words = min(length * buffer.dtype.itemsize, ir.VECTOR_BYTES) // 4
        view = self.shared.get(buffer.name) or _view(buffer, DType.i32, words)
        per_cell = view.width * view.dtype.itemsize // buffer.dtype.itemsize
        assert stride % per_cell == 0, f"rows of {buffer} are {stride} apart, which is not aligned"
        return view, _divide(offset, per_cell), stride // per_cell

    def load(self, value: Expr) -> Expr:
        (offset,), (buffer, version, *layout), dtype = value.args, value.attr, value.dtype
        if value.op == "matrix_load":
            view, cell, stride = self.matrix(buffer, offset, layout[0], value.shape[not layout[1]])
            return node(value.op, dtype, (cell,), (view, version, stride, layout[1]), value.shape)
        width = _width(value)
        if pairs := self._pairs(buffer, width):
            cell = ir.load(pairs, _divide(offset, width), pairs.width)
            return node("reinterpret", dtype, (cell,), None, value.shape)
        view, places, count = self._cells(buffer, offset, width)
        loaded = [ir.load(view, place, count, version) for place in places]
        if view.dtype is dtype and dtype.bits >= 32 and len(loaded) == 1:
            return loaded[0]
        if view.dtype.bits < 32:
            loaded = [node("resize", DType.i32, (each,), None, each.shape) for each in loaded]
        units = [Term(lane) for each in loaded for lane in lanes(each)]
        if dtype is DType.f32 and view.dtype is DType.i32:  # It overlays an array of words.
            return join([unit.cast("bitcast", dtype).expr for unit in units])
        size = dtype.itemsize
        if size > view.dtype.itemsize:
            return join([held(dtype, *units[2 * n : 2 * n + 2]) for n in range(width)])
        if size < view.dtype.itemsize:
            if width * size < 4:
                units = [units[0] >> _bit_offset(offset, size)]
            units = [unit >> shift for unit in units for shift in range(0, 32, size * 8)][:width]
        if dtype is DType.i1:
            return join([(unit & 0xFF).compare("ne", 0).expr for unit in units])
        wrap = registers.is_held(dtype, self.native64)
        return join([held(dtype, unit) if wrap else unit.expr for unit in units])

    def store(
        self, buffer: FlatArray, offset: Expr, value: Expr
    ) -> Iterator[tuple[View, Expr, Expr]]:
        """The stores, as (view, place, value), that write a legal value."""
        width, size = _width(value), buffer.dtype.itemsize
        if pairs := self._pairs(buffer, width):
            shape = (pairs.width,) if pairs.width > 1 else ()
            yield (
                pairs,
                _divide(offset, width),
                node("reinterpret", DType.i64, (value,), None, shape),
            )
            return
        view, places, count = self._cells(buffer, offset, width)
        units = [word for lane in lanes(value) for word in words(lane, self.native64)]
        if buffer.dtype is DType.i1:
            units = [unit.pick(integer(1), 0) for unit in units]
        if size < view.dtype.itemsize:
            step = 4 // size
            units = [pack(units[n : n + step], size * 8) for n in range(0, width, step)]
            if width < step:
                shift = _bit_offset(offset, size)
                keep = ~(integer(2 ** (width * size * 8) - 1) << shift)
                units = [Term(node("bit_field", DType.i32, (keep.expr, (units[0] << shift).expr)))]
        for n, place in enumerate(places):
            part = join([unit.expr for unit in units[n * count : (n + 1) * count]])
            if view.dtype.bits < 32:
                part = node("resize", view.dtype, (part,), None, part.shape)
            yield view, place, part


def _accesses(kernel: Kernel) -> Iterator[tuple[FlatArray, int, bool]]:
    """(buffer, width, whether it writes) for every load and store."""
    roots: list[Expr] = []
    for statement in ir.statements(kernel.body):
        match statement:
            case Store(buffer, offset, value, guard):
                roots += (offset, value, guard)
                yield buffer, _width(value), True
            case MatrixStore(_, offset, value):
                roots += (offset, value)
            case Let(value) | If(value):
                roots.append(value)
            case For(carried=carried):
                roots += [each for value in carried for each in (value.initial, value.update)]
    yield from (
        (value.attr[0], _width(value), False) for value in walk(roots) if value.op == "load"
    )


def _width(value: Expr) -> int:
    return value.shape[0] if value.shape else 1


def _view(buffer: FlatArray, unit: DType, width: int) -> View:
    cells = ceil_div(buffer.size * buffer.dtype.itemsize, width * unit.itemsize)
    return View(buffer.name, unit, maximum(cells, 1), buffer.space, width)


def _bit_offset(offset: Expr, size: int) -> Term:
    return Term(_remainder(offset, 4 // size)) * (size * 8)


def _divide(offset: Expr, divisor: int) -> Expr:
    """Division keeps order, so it passes through a clamp to where the algebra makes it free."""
    if divisor == 1:
        return offset
    if (index := index_of(offset)) is not None:
        return position(index // divisor)
    if offset.op == "minui":
        return apply("minui", *[_divide(side, divisor) for side in offset.args])
    if offset.op == "select":
        return select(offset.args[0], *[_divide(side, divisor) for side in offset.args[1:]])
    return divide_unsigned(offset, divisor)


def _remainder(offset: Expr, divisor: int) -> Expr:
    index = index_of(offset)
    return remainder_unsigned(offset, divisor) if index is None else position(index % divisor)


def _plus(offset: Expr, amount: int) -> Expr:
    index = index_of(offset)
    if index is None:
        return apply("addi", offset, const(amount, DType.i32))
    return position(index + amount)
