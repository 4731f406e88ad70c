"""Plan memory: tensors get offsets in a few arenas, and hazards between dispatches get barriers."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Mapping, Sequence, Set
from dataclasses import dataclass
from typing import NamedTuple

from iree_spv.flow.dispatch import Storage

Lifetime = range  # The dispatches from a tensor's first use to its last.


class ArenaOffset(NamedTuple):
    arena: int
    offset: int


@dataclass(frozen=True)
class Touch:
    """The bytes of a buffer that a dispatch binds."""

    buffer: int
    start: int
    end: int
    writes: bool

    def conflicts_with(self, other: Touch) -> bool:
        overlaps = self.buffer == other.buffer and self.start < other.end and other.start < self.end
        return overlaps and (self.writes or other.writes)


@dataclass(frozen=True)
class MovingTouch(Touch):
    """One whose place follows the sizes. It counts from its tensor's start, at the widest."""

    storage: Storage
    beneath: Set[Storage]  # The tensors that end before this one at every size.

    def conflicts_with(self, other: Touch) -> bool:
        if not isinstance(other, MovingTouch) or self.storage is other.storage:
            return super().conflicts_with(other)
        is_apart = other.storage in self.beneath or self.storage in other.beneath
        return self.buffer == other.buffer and not is_apart and (self.writes or other.writes)


def lifetimes(dispatches: Iterable[Iterable[Storage]]) -> dict[Storage, Lifetime]:
    """The lifetime of each storage that the dispatches bind, in the order of first use."""
    found: dict[Storage, Lifetime] = {}
    for step, storages in enumerate(dispatches):
        for storage in storages:
            found[storage] = range(found[storage].start if storage in found else step, step + 1)
    return found


def place_in_sequence(sizes: Mapping[Storage, int], capacity: int) -> dict[Storage, ArenaOffset]:
    """One tensor after the other. A tensor larger than `capacity` has an arena to itself."""
    places, arena, end = {}, 0, 0
    for storage, size in sizes.items():
        if end and end + size > capacity:
            arena, end = arena + 1, 0
        places[storage] = ArenaOffset(arena, end)
        end += size
    return places


def place_by_lifetime(
    sizes: Mapping[Storage, int], lives: Mapping[Storage, Lifetime], capacity: int
) -> dict[Storage, ArenaOffset]:
    """Tensors that are never alive together may overlap.

    The least total size is NP-hard to find, and the largest live set bounds it from below. Greedy
    placement is tried in a few orders, until one meets that bound.
    """
    neighbours: dict[Storage, list[Storage]] = {storage: [] for storage in sizes}
    live: list[Storage] = []
    pressure: dict[Storage, int] = {}  # The largest live set that the tensor belongs to.
    for storage in sorted(sizes, key=lambda storage: lives[storage].start):
        live = [other for other in live if lives[storage].start in lives[other]]
        for other in live:
            neighbours[other].append(storage)
            neighbours[storage].append(other)
        live.append(storage)
        total = sum(sizes[other] for other in live)
        pressure |= {other: max(pressure.get(other, 0), total) for other in live}
    orders: list[Callable[[Storage], tuple[int, ...]]] = [
        lambda it: (-sizes[it], lives[it].start),
        lambda it: (-pressure[it], -sizes[it]),
        lambda it: (-sizes[it] * len(lives[it]), lives[it].start),
        lambda it: (-len(lives[it]), -sizes[it]),
        lambda it: (-pressure[it], -len(lives[it]), -sizes[it]),
    ]
    attempts = []
    for order in orders:
        places = _place_greedily(sorted(sizes, key=order), sizes, neighbours, capacity)
        attempts.append((sum(arena_sizes(places, sizes)), places))
        if attempts[-1][0] == max(pressure.values(), default=0):
            break
    return min(attempts, key=lambda attempt: attempt[0])[1]


def stack(
    places: Mapping[Storage, ArenaOffset], lives: Mapping[Storage, Lifetime]
) -> tuple[dict[Storage, list[Storage]], dict[Storage, set[Storage]]]:
    """A placement as an order, which holds at any size: a tensor starts where those under it end.

    From the bottom up, the tensors that each lies directly on, and all that lie beneath it.
    """
    direct: dict[Storage, list[Storage]] = {}
    beneath: dict[Storage, set[Storage]] = {}
    for storage in sorted(places, key=places.__getitem__):
        own, arena = lives[storage], places[storage].arena
        under = [
            it
            for it in direct
            if places[it].arena == arena
            and lives[it].start < own.stop
            and own.start < lives[it].stop
        ]
        indirect = set[Storage]().union(*(beneath[it] for it in under))
        direct[storage] = [it for it in under if it not in indirect]
        beneath[storage] = indirect.union(under)
    return direct, beneath


def arena_sizes(places: Mapping[Storage, ArenaOffset], sizes: Mapping[Storage, int]) -> list[int]:
    ends: dict[int, int] = {}
    for storage, (arena, offset) in places.items():
        ends[arena] = max(ends.get(arena, 0), offset + sizes[storage])
    return [ends[arena] for arena in range(len(ends))]


def _place_greedily(
    order: Sequence[Storage],
    sizes: Mapping[Storage, int],
    neighbours: Mapping[Storage, Sequence[Storage]],
    capacity: int,
) -> dict[Storage, ArenaOffset]:
    """First fit: each tensor takes the lowest offset that its placed neighbours leave free."""
    places: dict[Storage, ArenaOffset] = {}
    capacities: list[int] = []
    for storage in order:
        size = sizes[storage]
        taken = sorted((places[it], sizes[it]) for it in neighbours[storage] if it in places)
        for arena, limit in enumerate(capacities):
            offset = 0
            for other, other_size in taken:
                if other.arena == arena and other.offset < offset + size:
                    offset = max(offset, other.offset + other_size)
            if offset + size <= limit:
                places[storage] = ArenaOffset(arena, offset)
                break
        else:
            places[storage] = ArenaOffset(len(capacities), 0)
            capacities.append(max(size, capacity))
    return places


def find_barriers(dispatches: Sequence[Sequence[Touch]]) -> list[bool]:
    """For each dispatch, whether it must wait for those before it."""
    barriers = []
    in_flight: list[Touch] = []
    for touches in dispatches:
        barriers.append(any(new.conflicts_with(old) for new in touches for old in in_flight))
        if barriers[-1]:
            in_flight = []
        in_flight += touches
    return barriers
