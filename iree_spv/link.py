"""Link launches into a bundle: one shader per distinct kernel, packed weights, pooled memory."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from dataclasses import replace

from iree_spv import spirv
from iree_spv.bundle import model
from iree_spv.bundle.model import Binding, Buffer, Bundle, Shader, padded_bytes
from iree_spv.errors import LimitError
from iree_spv.flow.dispatch import Slot, Storage
from iree_spv.flow.memory import Touch, assign_pools, find_barriers
from iree_spv.kernel.ir import Space
from iree_spv.lower import Lowered, Packing
from iree_spv.planner import Launch
from iree_spv.target import Target


def link(
    function: str,
    ports: Sequence[Storage],
    launches: Sequence[Launch],
    target: Target,
    progress: Callable[[int, int], None] | None = None,
) -> Bundle:
    """`ports` are the arguments and results, in order."""
    packed: dict[tuple[Slot, Packing], Slot] = {}
    slots = [
        [_slot(launch, source, packed) for source in launch.lowered.sources] for launch in launches
    ]
    touches = list(map(_touches, launches, slots))
    pools = assign_pools(touches)
    barriers = find_barriers(touches, pools)
    storages = dict.fromkeys([*ports, *(storage for own in touches for storage, _ in own)])
    numbers = {storage: number for number, storage in enumerate(storages)}
    buffers = tuple(_buffer(storage, pools.get(storage), target) for storage in storages)
    shaders = _shaders(launches, target, progress)
    dispatches = []
    for number, launch in enumerate(launches):
        bindings = [
            Binding(
                numbers[storage],
                slot.start * storage.dtype.itemsize,
                padded_bytes(slot.size * storage.dtype.itemsize),
                writes,
            )
            for slot, (storage, writes) in zip(slots[number], touches[number], strict=True)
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
    return Bundle(function, target.name, buffers, tuple(dispatches))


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


def _touches(launch: Launch, slots: Sequence[Slot]) -> list[Touch]:
    pairs = zip(slots, launch.kernel.buffers, strict=True)
    return [(slot.storage, buffer.space is Space.OUTPUT) for slot, buffer in pairs]


def _buffer(storage: Storage, pool: int | None, target: Target) -> Buffer:
    s = storage
    buffer = Buffer(s.name, s.kind, s.dtype, s.shape, s.unsigned, s.layout, s.data, pool)
    if buffer.size_bytes > target.max_allocation:
        raise LimitError(
            f"the {s.kind} {s.name!r} takes {buffer.size_bytes:,} bytes, but {target.name} "
            f"allocates at most {target.max_allocation:,} at once; use a smaller batch or image"
        )
    return buffer


def _shaders(
    launches: Sequence[Launch], target: Target, progress: Callable[[int, int], None] | None
) -> dict[int, Shader]:
    """A shader per distinct kernel. spirv-tools check one while the next is emitted."""
    users: dict[int, list[tuple[int, Launch]]] = {}
    for number, launch in enumerate(launches):
        users.setdefault(id(launch.lowered), []).append((number, launch))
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
        return {key: shader.result() for key, shader in pending.items()}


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
