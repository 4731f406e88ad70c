"""Plan memory: temporaries whose lifetimes do not meet share a pool, and hazards get barriers."""

from __future__ import annotations

from collections.abc import Sequence

from iree_spv.flow.dispatch import Storage

Touch = tuple[Storage, bool]  # A storage that a dispatch binds, and whether it writes it.


def assign_pools(dispatches: Sequence[Sequence[Touch]]) -> dict[Storage, int]:
    last_use = {storage: step for step, touches in enumerate(dispatches) for storage, _ in touches}
    pools: dict[Storage, int] = {}
    sizes: list[int] = []
    busy_until: list[int] = []
    for step, touches in enumerate(dispatches):
        for storage, _ in touches:
            if storage.kind != "temporary" or storage in pools:
                continue
            size = storage.size * storage.dtype.itemsize
            free = [pool for pool, end in enumerate(busy_until) if end < step]
            if not free:
                free = [len(sizes)]
                sizes.append(0)
                busy_until.append(0)
            # Grow a pool as little as possible, then waste as little as possible.
            pool = min(free, key=lambda p: (max(size - sizes[p], 0), sizes[p]))
            pools[storage] = pool
            sizes[pool] = max(sizes[pool], size)
            busy_until[pool] = last_use[storage]
    return pools


def find_barriers(dispatches: Sequence[Sequence[Touch]], pools: dict[Storage, int]) -> list[bool]:
    """For each dispatch, whether it must wait for those before it."""
    barriers = []
    in_flight: dict[Storage | int, bool] = {}
    for touches in dispatches:
        memory = [(pools.get(storage, storage), writes) for storage, writes in touches]
        barriers.append(any(m in in_flight and (writes or in_flight[m]) for m, writes in memory))
        if barriers[-1]:
            in_flight = {}
        in_flight |= memory
    return barriers
