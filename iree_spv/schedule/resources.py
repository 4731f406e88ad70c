"""What a kernel takes under a schedule: shared memory, registers and code.

`Resources` is the one count of them. The rules price by it, the verifier refuses by it, and the
lowering lays shared memory out as it says.
"""

from __future__ import annotations

import math
from collections.abc import Hashable, Mapping, Sequence
from dataclasses import dataclass
from functools import cached_property

import numpy as np

from iree_spv.dtypes import DType
from iree_spv.errors import ConfigError
from iree_spv.flow.dispatch import Storage
from iree_spv.index import round_up
from iree_spv.kernel.ir import VECTOR_BYTES
from iree_spv.schedule.model import Role
from iree_spv.schedule.tiling import Cut, Number, Tiling, greatest
from iree_spv.target import Target

MAX_OPERATIONS = 40_000  # About a megabyte of SPIR-V. Drivers take minutes on more, or crash.
SCRATCH = "sums"
_ROW_PADDING = 16  # Bytes: moves each row on by four banks, and keeps vectors aligned.
_BANK_PERIOD = 32  # Bytes: rows that are a multiple of this long keep hitting the same banks.


@dataclass(frozen=True)
class SharedTile:
    """A staged operand's tile: dense, but for the padding of its rows.

    Its dimensions are the schedule's axes, by their loops, or for a halo the operand's, by number.
    """

    sizes: Mapping[Hashable, Number]
    ranks: Mapping[Hashable, Number]  # The higher, the further inside.
    row: Number  # The elements of the innermost dimensions, which are not padded,
    pitch: Number  # and how far apart such rows lie.

    @property
    def elements(self) -> Number:
        return math.prod(self.sizes.values()) // self.row * self.pitch


@dataclass(frozen=True)
class Strip:
    """The fragments of sums that each subgroup passes through shared memory at one time."""

    along: tuple[str, ...]  # The result's fastest axis among the fragments' two.
    wide: Number  # So many fragments lie side by side along it,
    pitch: Number  # in rows this far apart.


class Resources:
    """Of one kernel, from a tiling for each of its passes.

    Where they hand results on in local storages, it holds `rows` of each: the shared loops' tile.
    """

    def __init__(self, stages: Sequence[Tiling], rows: int = 0) -> None:
        self.stages, self.target = stages, stages[-1].target
        # The elements of each array. Stages take turns with those of one name and type.
        self.arrays: dict[tuple[str, DType], Number] = {}
        self.tiles: list[dict[int, SharedTile]] = []
        self.strip: Strip | None = None
        hosts: list[tuple[str, DType]] = []  # What the scratch array may lie over.
        finishing = None
        for tiling in stages:
            staged = tiling.schedule.stage + tiling.schedule.halo
            self.tiles.append({number: _shared_tile(tiling, number) for number in staged})
            for number, tile in self.tiles[-1].items():
                dtype = tiling.dispatch.operands[number].value.dtype
                self._reserve(f"tile{number}", dtype, tile.elements)
            for number, running in enumerate(tiling.dispatch.running):
                self._reserve(f"partial{number}", running.dtype, _partial_results(tiling))
            if tiling.is_matrix and tiling.dispatch.writes and not tiling.schedule.in_matrix:
                finishing, hosts = tiling, list(self.arrays)
        written = (it.dispatch.slots[w.slot].storage for it in stages for w in it.dispatch.writes)
        local = dict.fromkeys(it for it in written if rows and it.is_local)
        self.locals = {storage: f"local{number}" for number, storage in enumerate(local)}
        for storage, name in self.locals.items():
            self._reserve(name, storage.dtype, rows * local_pitch(storage))
        sizes = {key: size * key[1].itemsize for key, size in self.arrays.items()}
        self.shared_bytes: Number = sum(sizes.values())
        if finishing:
            self._add_scratch(finishing, greatest((sizes[key] for key in hosts), 0))

    def _reserve(self, name: str, dtype: DType, elements: Number) -> None:
        whole = round_up(elements, VECTOR_BYTES // dtype.itemsize)
        self.arrays[name, dtype] = np.maximum(self.arrays.get((name, dtype), 0), whole)

    def _add_scratch(self, tiling: Tiling, largest: Number) -> None:
        """The strips of all subgroups lie over the `largest` array, whose work is done by then."""
        dispatch, dtype = tiling.dispatch, tiling.dispatch.running[0].dtype
        windows = {
            cut: max(dispatch.pool_sizes.get(name, 1) for name in cut.loops)
            for cut in tiling.parallel
        }
        lines, along = sorted(
            (cut for cut in tiling.parallel if cut.fragment > 1),
            key=lambda it: (windows[it] == 1, -(dispatch.stride(_moving(tiling, it)) or math.inf)),
        )
        stacked = math.prod(size for cut, size in windows.items() if cut.fragment == 1)
        rows = tiling.subgroups * lines.fragment * np.where(tiling.is_finished_apart, 1, stacked)

        def pitch(wide: Number) -> Number:
            return wide * along.fragment + _ROW_PADDING // 4

        # Two fragments make rows long enough to store well, so they may take more than is there.
        spare = self.target.max_shared_bytes - self.shared_bytes + largest
        room = np.maximum(largest, np.minimum(rows * pitch(2) * dtype.itemsize, spare))
        most = room // (rows * dtype.itemsize)
        wide: Number = 1
        adjacent: Number = 1  # A subgroup's fragments lie side by side if no factor parts them.
        for it in next(a for a in tiling.schedule.axes if a.loops == along.loops).factors[:-1]:
            adjacent = np.where(it.size > 1, it.size if it.role is Role.REGISTER else 1, adjacent)
        for count in range(2, int(np.max(adjacent)) + 1):
            wide = np.where((adjacent % count == 0) & (pitch(count) <= most), count, wide)
        self.strip = Strip(along.loops, wide, pitch(wide))
        self._reserve(SCRATCH, dtype, rows * pitch(wide))
        self.shared_bytes += np.maximum(self.arrays[SCRATCH, dtype] * dtype.itemsize - largest, 0)

    @cached_property
    def registers(self) -> Number:
        """An invocation's 32-bit words, about."""
        return greatest(map(_registers, self.stages))

    @cached_property
    def operations(self) -> Number:
        """The size of the code, in simple scalar instructions, about."""
        return sum(_loop_operations(it) + _result_operations(it) for it in self.stages)

    @property
    def is_bloated(self) -> Number:
        """Whether unrolling has made the code too large. A single point cannot be made smaller."""
        is_unrolled = greatest(tiling.unrolled for tiling in self.stages) > 1
        return is_unrolled & (self.operations > MAX_OPERATIONS)

    def check(self) -> None:
        """Raise a ConfigError with the limit, unless the kernel keeps them all."""
        if self.shared_bytes > self.target.max_shared_bytes:
            raise ConfigError(
                f"it needs {self.shared_bytes:,} bytes of shared memory, but {self.target.name} "
                f"allows {self.target.max_shared_bytes:,}"
            )
        if self.is_bloated:
            raise ConfigError(
                f"the register and vector factors unroll it to about {self.operations:,.0f} "
                f"operations; the limit is {MAX_OPERATIONS:,}"
            )


def local_pitch(storage: Storage) -> int:
    """An odd number of vectors, so that neighbouring rows start in different banks."""
    length, vector = int(storage.shape[-1]), VECTOR_BYTES // storage.dtype.itemsize
    return (round_up(length, vector) // vector | 1) * vector if length >= vector else length


def load_registers(target: Target) -> int:
    """How many times its own size a load from a buffer takes in registers while in flight."""
    return 8 if target.has_quirk("costly_loads") else 1


def _shared_tile(tiling: Tiling, number: int) -> SharedTile:
    layout = _box if number in tiling.schedule.halo else _gathered
    sizes, ranks, rows = layout(tiling, number)
    itemsize = tiling.dispatch.operands[number].value.dtype.itemsize
    row: Number = 1
    if tiling.is_matrix:  # A fragment's rows hold all that lies inside the dimension `rows`.
        row = math.prod(size for key, size in sizes.items() if ranks[key] > ranks.get(rows, 0))
    else:
        inner: Number = -1
        for key, size in sizes.items():
            is_inner = (size > 1) & (ranks[key] > inner)
            row, inner = np.where(is_inner, size, row), np.where(is_inner, ranks[key], inner)
    padding = _ROW_PADDING // itemsize
    pitch = round_up(row, padding) if tiling.is_matrix else row
    pitch = pitch + padding * (pitch * itemsize % _BANK_PERIOD == 0)
    is_padded = (row > 1) & (row < math.prod(sizes.values()))
    return SharedTile(sizes, ranks, row, np.where(is_padded, pitch, row))


_Layout = tuple[dict[Hashable, Number], dict[Hashable, Number], Hashable]


def _gathered(tiling: Tiling, number: int) -> _Layout:
    """An element per point of the tile. Innermost is what its readers take vectors along."""
    access, is_packed = tiling.footprint.operands[number], number in tiling.schedule.pack
    used = tiling.dispatch.operands[number].loops
    axes = [cut for cut in tiling.axes if not used.isdisjoint(cut.loops)]
    sizes: dict[Hashable, Number] = {cut.loops: _staged_span(tiling, cut) for cut in axes}
    sides = [cut for cut in axes if cut.fragment > 1]
    if len(sides) != 2:

        def place(cut: Cut) -> tuple[float, bool]:
            stride = 0 if is_packed else access.strides.get(_moving(tiling, cut)) or math.inf
            return -stride, cut in tiling.parallel

        ranks: dict[Hashable, Number] = {
            cut.loops: k + len(axes) * (cut.vector > 1) * (1 + (cut in tiling.parallel))
            for k, cut in enumerate(sorted(axes, key=place))
        }
        return sizes, ranks, None
    # Matrix units take both operands with the reduction innermost, and transpose them otherwise.
    # That is worth it only for an operand whose own vectors lie along the other side.
    side, depth = sorted(sides, key=lambda cut: cut in tiling.reduction)
    whole = math.gcd(side.fragment, VECTOR_BYTES // access.staged_itemsize)
    widths = [tiling.contiguous(access, [cut], [cut.fragment], False)[1] for cut in (side, depth)]
    others = [cut for cut in axes if cut not in sides]
    taps = [cut for cut in others if cut in tiling.reduction]
    is_transposed = not is_packed and widths[0] >= whole > widths[1]
    order = [cut for cut in others if cut not in taps]
    order += [*taps, depth, side] if is_transposed else [side, *taps, depth]
    ranks = {cut.loops: k for k, cut in enumerate(order)}
    return sizes, ranks, (depth if is_transposed else side).loops


def _box(tiling: Tiling, number: int) -> _Layout:
    """The bounding box of what the tile reads, in the order of the operand's memory.

    For fragments, the reduction goes innermost, and their other side next to it.
    """
    operand = tiling.dispatch.operands[number]
    sizes: dict[Hashable, Number] = {}
    kinds: dict[int, int] = {}
    for axis, index in enumerate(operand.indices):
        steps = {cut: int(abs(index.coefficient(_moving(tiling, cut)))) for cut in tiling.axes}
        moving = [cut for cut in tiling.axes if steps[cut]]
        sizes[axis] = 1 + sum(steps[cut] * (_staged_span(tiling, cut) - 1) for cut in moving)
        sides = [1 + (cut in tiling.reduction) for cut in moving if cut.fragment > 1]
        kinds[axis] = max(sides, default=0)
    order = sorted(kinds, key=lambda axis: (kinds[axis], -(operand.strides[axis] or math.inf)))
    rows = next((axis for axis in reversed(order) if kinds[axis] == 1), order[-1] if order else 0)
    return sizes, {axis: k for k, axis in enumerate(order)}, rows


def _staged_span(tiling: Tiling, cut: Cut) -> Number:
    """A parallel axis's serial loop lies around the staging, and a reduction's inside it."""
    return cut.span if cut in tiling.reduction else cut.width


def _moving(tiling: Tiling, cut: Cut) -> str:
    """The loop that moves first as a tile is counted through."""
    wide = [name for name in cut.loops if tiling.dispatch.extents[name] != 1]
    return wide[-1] if wide else cut.loops[0]


def _partial_results(tiling: Tiling) -> Number:
    """What invocations that share a reduction exchange, unless shuffles do it all."""
    if tiling.is_matrix:
        return 0
    can_shuffle = tiling.schedule.uses_subgroups and "subgroup_shuffle" in tiling.target.features
    team = math.prod(c.subgroups * (1 if can_shuffle else c.lanes) for c in tiling.reduction)
    return (team > 1) * tiling.results * tiling.invocations


def _registers(tiling: Tiling) -> Number:
    """Weighted so that few kernels within a target's budget spill on NVK, RADV or Turnip."""
    total = 20 + tiling.results * (tiling.footprint.accumulators + tiling.has_halves / 2)
    depth = math.prod(cut.fragment for cut in tiling.reduction)
    for use in tiling.operands:
        size = use.access.itemsize
        side = math.prod(c.unrolled * c.fragment for c in use.axes if c in tiling.parallel)
        if tiling.is_matrix:
            total = total + 0.5 * side * depth * size / 4 / tiling.lanes
        else:
            # Beside one step's operands, a driver may load those of later steps early, and those
            # that serve several taps live longer.
            early = 0.15 * (1 if use.is_staged else load_registers(tiling.target))
            early += 0.8 * bool(use.access.windows and not use.is_gathered)
            total = total + (0.5 * side + early * use.used) * use.words
        if use.is_staged:  # Each copy keeps addresses and a guard, and if prefetched its vector.
            ahead = 0.75 * np.maximum(use.width * size / 4, 1) if tiling.schedule.prefetch else 0
            total = total + use.copies * (1.5 + ahead)
    return total


def _loop_operations(tiling: Tiling) -> Number:
    total = tiling.unrolled * tiling.footprint.step_work
    for use in tiling.operands:
        copied = use.copies * use.width * (1 + tiling.schedule.prefetch)
        reads = math.prod(cut.unrolled for cut in use.axes) if tiling.is_matrix else use.used
        total = total + reads + (copied if use.is_staged else reads) * use.access.work
    return total * (1 + tiling.schedule.peel)


def _result_operations(tiling: Tiling) -> Number:
    results = tiling.results
    if tiling.schedule.in_matrix:  # Its epilogue is a loop over the elements of each matrix.
        results = math.prod(cut.unrolled for cut in tiling.parallel)
    return results * tiling.footprint.result_work
