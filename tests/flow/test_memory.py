"""Tensors that are alive together never overlap, and the arenas are few and small."""

import itertools

import pytest
from hypothesis import given
from hypothesis import strategies as st

from iree_spv import ops
from iree_spv.dtypes import DType
from iree_spv.flow import memory
from iree_spv.flow.dispatch import Storage
from tests.support.kernels import check, graph_of, integers

TENSORS = st.lists(st.tuples(st.integers(1, 40), st.integers(0, 12), st.integers(1, 5)))


def placed(tensors, capacity):
    storages = [Storage("", "temporary", DType.i8, (size,)) for size, _, _ in tensors]
    sizes = {it: it.size for it in storages}
    lives = {it: range(a, a + n) for it, (_, a, n) in zip(storages, tensors, strict=True)}
    return memory.place_by_lifetime(sizes, lives, capacity), sizes, lives


@given(TENSORS, st.integers(1, 200))
def test_live_tensors_are_disjoint_and_within_the_capacity(tensors, capacity):
    places, sizes, lives = placed(tensors, capacity)
    for a, b in itertools.combinations(sizes, 2):
        if set(lives[a]) & set(lives[b]) and places[a].arena == places[b].arena:
            low, high = sorted((a, b), key=places.get)
            assert places[low].offset + sizes[low] <= places[high].offset
    for size in memory.arena_sizes(places, sizes):
        assert size <= capacity or size in sizes.values()


def test_small_tensors_share_the_room_of_a_large_one():
    places, sizes, _ = placed([(100, 0, 2), (10, 1, 2), (30, 2, 3), (30, 3, 2), (40, 4, 1)], 1000)
    assert memory.arena_sizes(places, sizes) == [110]


@pytest.mark.parametrize(("limit", "arenas"), [(2**30, 1), (2048, 3)])
def test_arenas_keep_the_allocation_limit(swiftshader, limit, arenas):
    skip = y = ops.conv2d(ops.input((1, 8, 8, 8)), integers(8, 8, 1, 1))
    for k in range(3):
        y = ops.conv2d(y, integers(8, 8, 1, 1, seed=k), integers(8, seed=k))
    bundle = check(swiftshader, graph_of(y + skip), max_allocation=limit)
    kinds = [buffer.kind for buffer in bundle.buffers]
    assert (kinds.count("constant"), kinds.count("temporary")) == (1, arenas)
    assert max(buffer.size_bytes for buffer in bundle.buffers) <= limit
