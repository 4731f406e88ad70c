"""Link launches into a bundle: one shader per distinct kernel, packed weights, few buffers."""

from __future__ import annotations

from collections.abc import Callable, Mapping, MutableMapping, Sequence
from dataclasses import replace

import numpy as np

from iree_spv import sizes
from iree_spv.assembler import Assembler
from iree_spv.bundle import model
from iree_spv.bundle.model import (
    OFFSET_ALIGNMENT,
    Binding,
    Buffer,
    Bundle,
    Ranges,
    Shader,
    padded_bytes,
)
from iree_spv.bundle.table import Table, dims_of, evaluate
from iree_spv.dtypes import DType
from iree_spv.errors import LimitError
from iree_spv.flow import memory
from iree_spv.flow.dispatch import Slot, Storage
from iree_spv.flow.memory import ArenaOffset, Touch
from iree_spv.index import round_up
from iree_spv.kernel.ir import Space
from iree_spv.lower import Packing
from iree_spv.planner import Launch
from iree_spv.target import Target

_PORTABLE_ALLOCATION = 2**30  # Every Vulkan device allows an allocation of this many bytes.


def link(
    function: str,
    ports: Sequence[Storage],
    launches: Sequence[Launch],
    target: Target,
    progress: Callable[[int, int], None] | None = None,
    known: MutableMapping[object, Shader] | None = None,
    assembler: Assembler | None = None,
    once: int = 0,
) -> Bundle:
    """`ports` are the arguments and results, in order. The first `once` launches read only sizes.

    `known` keeps shaders for later links on this target. They keep their first names and comments.
    An `assembler` may have begun with the launches already.
    """
    with assembler or Assembler(target, known) as assembler:
        shaders = assembler.finish(launches, progress)
    packed: dict[tuple[Slot, Packing], Slot] = {}
    slots = [
        [_slot(launch, source, packed) for source in launch.sources]
        + _arguments(launch, shaders[launch.lowered].arguments)
        for launch in launches
    ]
    lives = memory.lifetimes([slot.storage for slot in own] for own in slots)
    is_fixed = all(sizes.is_fixed(*it.shape) for it in ports)
    buffers, places = _allocate(ports, lives, target, is_fixed, once)
    dispatches = []
    for number, (launch, own) in enumerate(zip(launches, slots, strict=True)):
        shader, push_constants, _ = shaders[launch.lowered]
        kernel = launch.lowered.kernel
        written = [k for k, it in enumerate(kernel.buffers) if it.space is not Space.INPUT]
        x, y, z = map(launch.size, kernel.workgroup_count)
        dispatches.append(
            model.DispatchCommand(
                f"{launch.dispatch.name}_{number}",
                shader,
                tuple(_binding(it, places[it.storage], k in written) for k, it in enumerate(own)),
                (x, y, z),
                True,
                launch.dispatch.layers,
                launch.schedule.to_json(),
                launch.source,
                launch.chosen_for.signature,
                launch.dispatch.flops,
                push_constants,
            )
        )
    bundle = Bundle(function, target.name, tuple(buffers), tuple(dispatches))
    if not is_fixed:
        return _with_ranges(bundle, slots, places, lives, once)
    touches = [
        [Touch(it.buffer, it.offset, it.offset + it.size, it.writes) for it in each.bindings]
        for each in dispatches
    ]
    return _with_barriers(bundle, touches)


def _with_barriers(bundle: Bundle, touches: Sequence[Sequence[Touch]]) -> Bundle:
    pairs = zip(bundle.dispatches, memory.find_barriers(touches), strict=True)
    return replace(bundle, dispatches=tuple(replace(it, barrier=waits) for it, waits in pairs))


def _with_ranges(
    bundle: Bundle,
    slots: Sequence[Sequence[Slot]],
    places: Mapping[Storage, ArenaOffset],
    lives: Mapping[Storage, memory.Lifetime],
    once: int,
) -> Bundle:
    """Puts the bundle's sizes in a table, where its temporaries also get their offsets."""
    dims, symbols = dims_of([it.shape for it in bundle.inputs])
    table = Table(dims, (), symbols)
    direct, beneath = memory.stack(
        {k: v for k, v in places.items() if k.kind == "temporary"}, lives
    )
    starts, zero = {}, table.const(0)
    tops: dict[Storage, int] = {}
    members: dict[int, list[Storage]] = {}
    for it, under in direct.items():
        starts[it] = table.apply("max", zero, *(tops[other] for other in under))
        tops[it] = table.apply("add", starts[it], table.size(_room(it)))
        members.setdefault(places[it].arena, []).append(it)
    shapes = [
        tuple(map(table.size, it.shape)) if len(members.get(k, ())) < 2 else ()
        for k, it in enumerate(bundle.buffers)
    ]
    covered = {other for under in direct.values() for other in under}
    for k, own in members.items():
        if len(own) > 1:
            top = table.apply("max", *(tops[it] for it in own if it not in covered))
            shapes[k] = (table.apply("div", top, table.const(bundle.buffers[k].dtype.itemsize)),)
    launches, touches = [], []
    for dispatch, bound in zip(bundle.dispatches, slots, strict=True):
        offsets, touched = [], []
        for binding, storage in zip(dispatch.bindings, (it.storage for it in bound), strict=True):
            start = binding.offset - places[storage].offset * (storage in starts)
            offsets.append(table.apply("add", starts.get(storage, zero), table.size(start)))
            span = sizes.smallest(start), sizes.largest(start + binding.size)
            lower = beneath.get(storage, set())
            touched.append(
                memory.MovingTouch(binding.buffer, *span, binding.writes, storage, lower)
            )
        launches.append(model.DispatchRows.of(dispatch, table, offsets))
        touches.append(touched)
    ranges = Ranges(tuple(dims), tuple(table.rows), tuple(shapes), tuple(launches), once)
    typical = evaluate(ranges.rows, [it.typical for it in symbols])
    return _with_barriers(replace(bundle, ranges=ranges).filled(typical), touches)


def _slot(launch: Launch, source: int | Packing, packed: dict[tuple[Slot, Packing], Slot]) -> Slot:
    if isinstance(source, int):
        return launch.dispatch.slots[source]
    slot = launch.dispatch.slots[source.slot]
    if (slot, source) not in packed:
        assert slot.storage.data is not None
        data = source.apply(slot.storage.data.reshape(-1)[slot.start : slot.start + slot.size])
        storage = replace(slot.storage, shape=data.shape, data=data, layout=source.layout)
        packed[slot, source] = Slot.whole(storage)
    return packed[slot, source]


def _arguments(launch: Launch, words: Sequence[int]) -> list[Slot]:
    """The constant from which a family's kernel reads this launch's numbers, if it reads any."""
    data = np.array([launch.size(it) % 2**32 for it in words], np.uint32).view(np.int32)
    storage = Storage("kernel arguments", "constant", DType.i32, data.shape, data)
    return [Slot.whole(storage)] if words else []


def _binding(slot: Slot, place: ArenaOffset, writes: bool) -> Binding:
    itemsize = slot.storage.dtype.itemsize
    start = place.offset + slot.start * itemsize
    return Binding(place.arena, start, padded_bytes(slot.size * itemsize), writes)


def _allocate(
    ports: Sequence[Storage],
    lives: Mapping[Storage, memory.Lifetime],
    target: Target,
    is_fixed: bool,
    once: int,
) -> tuple[list[Buffer], dict[Storage, ArenaOffset]]:
    """The bundle's buffers, and each storage's place in them.

    Each port is a buffer. The constants of one type share an arena, and so do the temporaries.
    Those of the first `once` launches have another, so that no call overwrites them.
    """
    rooms = {storage: _largest_room(storage, target) for storage in (*ports, *lives)}
    buffers = [Buffer(it.name, it.kind, it.dtype, it.shape, it.unsigned, it.layout) for it in ports]
    places = {storage: ArenaOffset(number, 0) for number, storage in enumerate(ports)}
    groups: dict[DType | bool, dict[Storage, int]] = {}
    for storage in lives:
        if storage not in places:
            key = storage.dtype if storage.kind == "constant" else lives[storage].start < once
            groups.setdefault(key, {})[storage] = rooms[storage]
    capacity = min(target.max_allocation, _PORTABLE_ALLOCATION)
    for key, group in groups.items():
        if isinstance(key, bool):
            placed = {} if is_fixed else _placed_for_typical(group, lives, capacity)
            placed = placed or memory.place_by_lifetime(group, lives, capacity)
        else:
            placed = memory.place_in_sequence(group, capacity)
        for arena in range(len(memory.arena_sizes(placed, group))):
            offsets = {it: place.offset for it, place in placed.items() if place.arena == arena}
            places |= {it: ArenaOffset(len(buffers), offset) for it, offset in offsets.items()}
            buffers.append(_arena(offsets))
    return buffers, places


def _placed_for_typical(
    largest: Mapping[Storage, int], lives: Mapping[Storage, memory.Lifetime], capacity: int
) -> dict[Storage, ArenaOffset]:
    """The best places at the typical size; none if their order outgrows an arena at the largest."""
    placed = memory.place_by_lifetime(
        {it: sizes.typical(_room(it)) for it in largest}, lives, capacity
    )
    tops: dict[Storage, int] = {}
    for it, under in memory.stack(placed, lives)[0].items():
        tops[it] = max((tops[other] for other in under), default=0) + largest[it]
    return placed if max(tops.values()) <= capacity else {}


def _room(storage: Storage) -> int:
    return round_up(_bytes(storage), OFFSET_ALIGNMENT)


def _largest_room(storage: Storage, target: Target) -> int:
    size = sizes.largest(_bytes(storage))
    if size > target.max_allocation:
        raise LimitError(
            f"the {storage.kind} {storage.name!r} takes {size:,} bytes, but {target.name} "
            f"allocates at most {target.max_allocation:,} at once; use a smaller batch or image"
        )
    return round_up(size, OFFSET_ALIGNMENT)


def _bytes(storage: Storage) -> int:
    return padded_bytes(storage.size * storage.dtype.itemsize)


def _arena(offsets: Mapping[Storage, int]) -> Buffer:
    """The buffer that holds these constants or temporaries, each at its offset in bytes."""
    first, *others = offsets
    if not others:
        return Buffer(
            first.name, first.kind, first.dtype, first.shape, False, first.layout, first.data
        )
    dtype = first.dtype if all(it.dtype is first.dtype for it in others) else DType.i8
    length = max(at + sizes.typical(_bytes(it)) for it, at in offsets.items()) // dtype.itemsize
    data = np.zeros(length, dtype.numpy) if first.kind == "constant" else None
    for storage, offset in offsets.items():
        if data is not None and storage.data is not None:
            start = offset // dtype.itemsize
            data[start : start + storage.size].reshape(storage.data.shape)[...] = storage.data
    name = "temporaries" if data is None else f"{dtype} constants"
    layout = f"{len(offsets)} tensors, at the offsets of their bindings"
    return Buffer(name, first.kind, dtype, (length,), False, layout, data)
