import numpy as np
import pytest

from iree_spv import reference
from iree_spv.dtypes import DType
from iree_spv.ir import build, expr
from tests.support.graphs import graph_of


def check(tensor, expected):
    np.testing.assert_array_equal(
        reference.evaluate(graph_of(tensor), [])[0], expected, strict=True
    )


@pytest.mark.parametrize("seed", range(40))
def test_data_movement_matches_numpy(seed):
    rng = np.random.default_rng(seed)
    shape = rng.integers(1, 6, rng.integers(1, 5)).tolist()
    array, rank = rng.integers(-99, 99, shape), len(shape)
    source, seven = build.constant(array), build.splat(expr.const(7, DType.i64))
    order, axis = rng.permutation(rank).tolist(), int(rng.integers(rank))

    check(build.fill(seven, shape), np.full(shape, 7))
    check(build.transpose(source, order), array.transpose(order))
    check(
        build.reshape(build.transpose(source, order), shape), array.transpose(order).reshape(shape)
    )
    check(
        build.reduce(source, [axis], build.constant(np.array(array.max(axis))), "addi"),
        array.sum(axis) + array.max(axis),
    )

    low, high = rng.integers(0, 3, (2, rank)).tolist()
    padded = build.pad(source, low, high, seven)
    check(padded, np.pad(array, list(zip(low, high, strict=True)), constant_values=7))
    check(build.pad(padded, [-n for n in low], [-n for n in high], seven), array)

    parts = [rng.integers(-99, 99, (*shape[:axis], n, *shape[axis + 1 :])) for n in (2, 0, 1, 3)]
    check(build.concat([build.constant(p) for p in parts], axis), np.concatenate(parts, axis))

    offsets, steps = rng.integers(0, shape).tolist(), rng.integers(1, 4, rank).tolist()
    for signed in ([-step for step in steps], steps):
        window = tuple(slice(o, None, s) for o, s in zip(offsets, signed, strict=True))
        check(build.extract_slice(source, offsets, array[window].shape, signed), array[window])
    expected = array.copy()
    expected[window] += 1000
    check(build.insert_slice(build.constant(expected[window]), source, offsets, steps), expected)


def test_elementwise_broadcasts_and_constants_keep_their_bits():
    a, b = np.array([[1], [65535]], ">u2"), np.array([1, 2, 3], np.int16)
    total = build.elementwise(lambda x, y: expr.apply("addi", x, y), *map(build.constant, (a, b)))
    check(total, np.array([[2, 3, 4], [0, 1, 2]], np.int16))
