"""Link launches into a bundle: one shader per distinct kernel, packed weights, few buffers."""

from __future__ import annotations

from collections.abc import Callable, Mapping, MutableMapping, Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from dataclasses import replace

import numpy as np

from iree_spv import spirv
from iree_spv.bundle import model
from iree_spv.bundle.model import OFFSET_ALIGNMENT, Binding, Buffer, Bundle, Shader, padded_bytes
from iree_spv.dtypes import DType
from iree_spv.errors import LimitError, ToolError
from iree_spv.flow import memory
from iree_spv.flow.dispatch import Slot, Storage
from iree_spv.flow.memory import ArenaOffset, Touch, find_barriers
from iree_spv.index import round_up
from iree_spv.kernel.ir import Space
from iree_spv.lower import Lowered, Packing
from iree_spv.planner import Launch
from iree_spv.schedule.model import Role
from iree_spv.target import Target

_PORTABLE_ALLOCATION = 2**30  # Every Vulkan device allows an allocation of this many bytes.


def link(
    function: str,
    ports: Sequence[Storage],
    launches: Sequence[Launch],
    target: Target,
    progress: Callable[[int, int], None] | None = None,
    known: MutableMapping[object, Shader] | None = None,
) -> Bundle:
    """`ports` are the arguments and results, in order.

    `known` keeps shaders for later links on this target. They keep their first names and comments.
    """
    _check_tools(launches, target)
    packed: dict[tuple[Slot, Packing], Slot] = {}
    slots = [
        [_slot(launch, source, packed) for source in launch.lowered.sources] for launch in launches
    ]
    buffers, places = _allocate(ports, slots, target)
    touches = [
        [
            _touch(slot, places[slot.storage], buffer.space is not Space.INPUT)
            for slot, buffer in zip(own, launch.kernel.buffers, strict=True)
        ]
        for launch, own in zip(launches, slots, strict=True)
    ]
    barriers = find_barriers(touches)
    shaders = _shaders(launches, target, progress, {} if known is None else known)
    dispatches = []
    for number, launch in enumerate(launches):
        bindings = [
            Binding(it.buffer, it.start, it.end - it.start, it.writes) for it in touches[number]
        ]
        dispatches.append(
            model.DispatchCommand(
                f"{launch.dispatch.name}_{number}",
                shaders[id(launch.lowered)],
                tuple(bindings),
                launch.kernel.workgroup_count,
                barriers[number],
                launch.dispatch.layers,
                launch.schedule.to_json(),
                launch.source,
                launch.chosen_for.signature,
                launch.dispatch.flops,
            )
        )
    return Bundle(function, target.name, tuple(buffers), tuple(dispatches))


def _check_tools(launches: Sequence[Launch], target: Target) -> None:
    """Refuse kernels that use matrix units, if spirv-tools are too old for them."""
    users = [launch for launch in launches if launch.schedule.has(Role.FRAGMENT)]
    if users and not spirv.supports_cooperative_matrix():
        raise ToolError(
            f"{users[0].dispatch.title} uses the matrix units of {target.name}, which the "
            f"installed spirv-tools cannot validate; {spirv.INSTALL_TOOLS}. Or do without them, "
            "with the target vulkan-baseline"
        )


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


def _touch(slot: Slot, place: ArenaOffset, writes: bool) -> Touch:
    itemsize = slot.storage.dtype.itemsize
    start = place.offset + slot.start * itemsize
    return Touch(place.arena, start, start + padded_bytes(slot.size * itemsize), writes)


def _allocate(
    ports: Sequence[Storage], slots: Sequence[Sequence[Slot]], target: Target
) -> tuple[list[Buffer], dict[Storage, ArenaOffset]]:
    """The bundle's buffers, and each storage's place in them.

    Each port is a buffer. The constants of one type share an arena, and so do all temporaries.
    """
    lives = memory.lifetimes([slot.storage for slot in own] for own in slots)
    sizes = {storage: _aligned_size(storage, target) for storage in (*ports, *lives)}
    buffers = [Buffer(it.name, it.kind, it.dtype, it.shape, it.unsigned) for it in ports]
    places = {storage: ArenaOffset(number, 0) for number, storage in enumerate(ports)}
    groups: dict[DType | None, dict[Storage, int]] = {}
    for storage in lives:
        if storage not in places:
            key = storage.dtype if storage.kind == "constant" else None
            groups.setdefault(key, {})[storage] = sizes[storage]
    capacity = min(target.max_allocation, _PORTABLE_ALLOCATION)
    for key, group in groups.items():
        if key is None:
            placed = memory.place_by_lifetime(group, lives, capacity)
        else:
            placed = memory.place_in_sequence(group, capacity)
        for arena in range(len(memory.arena_sizes(placed, group))):
            offsets = {it: place.offset for it, place in placed.items() if place.arena == arena}
            places |= {it: ArenaOffset(len(buffers), offset) for it, offset in offsets.items()}
            buffers.append(_arena(offsets))
    return buffers, places


def _aligned_size(storage: Storage, target: Target) -> int:
    size = _bytes(storage)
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
    length = max(offset + _bytes(it) for it, offset in offsets.items()) // dtype.itemsize
    data = np.zeros(length, dtype.numpy) if first.kind == "constant" else None
    for storage, offset in offsets.items():
        if data is not None and storage.data is not None:
            start = offset // dtype.itemsize
            data[start : start + storage.size].reshape(storage.data.shape)[...] = storage.data
    name = "temporaries" if data is None else f"{dtype} constants"
    layout = f"{len(offsets)} tensors, at the offsets of their bindings"
    return Buffer(name, first.kind, dtype, (length,), False, layout, data)


def _shaders(
    launches: Sequence[Launch],
    target: Target,
    progress: Callable[[int, int], None] | None,
    known: MutableMapping[object, Shader],
) -> dict[int, Shader]:
    """A shader per distinct kernel. spirv-tools check one while the next is emitted."""
    users: dict[int, list[tuple[int, Launch]]] = {}
    for number, launch in enumerate(launches):
        users.setdefault(id(launch.lowered), []).append((number, launch))
    kernels = {key: (it.dispatch.code, it.schedule) for key, ((_, it), *_) in users.items()}
    shaders = {key: shader for key in users if (shader := known.get(kernels[key]))}
    users = {key: own for key, own in users.items() if key not in shaders}
    pending: dict[int, Future[Shader]] = {}
    with ThreadPoolExecutor(2) as pool:
        for key, own in users.items():
            number, launch = own[0]
            layers = dict.fromkeys(layer for _, user in own for layer in user.dispatch.layers)
            comment = ([f"layers: {', '.join(layers)}"] if layers else []) + [
                *launch.kernel.comment
            ]
            name = f"{launch.dispatch.name}_{number}"
            try:
                module = spirv.emit(
                    replace(launch.kernel, name=name, comment=tuple(comment)), target
                )
            except LimitError as error:
                raise LimitError(f"{launch.dispatch.title}: {error}") from None
            pending[key] = pool.submit(_shader, name, module, launch.lowered)
            if progress:
                progress(len(pending), len(users))
        for key, made in pending.items():
            shaders[key] = known[kernels[key]] = made.result()
    return shaders


def _shader(name: str, module: spirv.Module, lowered: Lowered) -> Shader:
    return Shader(
        name,
        module.assembly,
        spirv.assemble(module.assembly),
        (lowered.kernel.workgroup_size, 1, 1),
        lowered.kernel.subgroup_size,
        lowered.shared_bytes,
        lowered.loop_trips,
        module.features,
        module.matrix_shapes,
    )
