"""Run-time sizes compute as ints do, and never turn into one unnoticed."""

import itertools
import math
import operator
import pickle
import random

import numpy as np
import pytest

from iree_spv import sizes
from iree_spv.errors import InputError, RangeError
from iree_spv.sizes import Dim, Size, symbol

W = symbol("w", Dim(32, 1280, step=32, typical=640))
H = symbol("h", Dim(3, 100))
N = symbol("n", Dim(1, 8))
STEPS = {"add": operator.add, "mul": operator.mul, "div": operator.floordiv, "min": min}


def by_rows(size, values):
    if not isinstance(size, Size):
        return size
    match sizes.split(size):
        case op, left, right:
            return STEPS[op](by_rows(left, values), by_rows(right, values))
        case found:
            return values[found.name]


@pytest.mark.parametrize("seed", range(60))
def test_random_expressions_agree_with_ints(seed):
    rng = random.Random(seed)
    dims = {}
    for name in "abc":
        low, step = rng.randint(1, 9), rng.choice((1, 1, 2, 4, 6))
        dims[name] = Dim(low, low + step * rng.randint(1, 5), step=step)
    points = list(itertools.product(*[dim.values for dim in dims.values()]))
    grid = dict(zip(dims, np.array(points).T, strict=True))
    pool = [(symbol(name, dim), grid[name]) for name, dim in dims.items()]
    pool += [(n, np.full(len(points), n)) for n in (-3, 1, 2, 3, 4, 8)]
    both = [(it, it) for it in (operator.add, operator.sub, operator.mul)]
    both += [(sizes.minimum, np.minimum), (sizes.maximum, np.maximum)]
    for _ in range(40):
        (a, x), (b, y) = rng.choices(pool, k=2)
        dividing = [(it, it) for it in (operator.floordiv, operator.mod)] * 2
        ours, theirs = rng.choice(both + dividing * sizes.at_most(1, b))
        size, expected = ours(a, b), theirs(x, y)
        assert (sizes.evaluate(size, grid) == expected).all(), (a, b, ours)
        assert sizes.smallest(size) <= expected.min() and expected.max() <= sizes.largest(size)
        assert not (expected % (sizes.divisor(size) or 1)).any()
        assert by_rows(size, dict(zip(dims, points[-1], strict=True))) == expected[-1]
        if sizes.at_most(1, b):
            common = sizes.evaluate(sizes.gcd(b, a), grid)
            assert not (x % common).any() and not (y % common).any()
        if abs(expected).max() < 3000:
            pool.append((size, expected))


def test_what_shapes_need_is_proved():
    assert W % 8 == 0 and W // 32 * 32 == W
    assert ((H + 1) // 2 + 1) // 2 == (H + 3) // 4 == -(-H // 4)
    assert sizes.bounds(N * H - N * H // 8 * 8) == (0, 7)
    assert sizes.largest(sizes.minimum(N * H, W) - W) == 0
    assert (N * (H - 2) * W - 1) // (H - 2) == N * W - 1
    assert sizes.bounds(H - H // 2 * 2) == (0, 1)
    assert sizes.smallest((H // 2 - H // 4 * 2) * W * 16 + (N - 1) * (H - 3)) == 0
    assert sizes.bounds(N * H * W) == (96, 8 * 100 * 1280)
    assert sizes.typical(W // 2 + N) == 324
    assert W >= 32 and not W > 1280 and symbol("one", Dim(5, 6, step=2)) == 5
    assert str(W * H * 3 - W // 2 + 1) == "h * w * 3 - (w // 32) * 16 + 1"
    assert pickle.loads(pickle.dumps((H + 1) // 2 * W)) == (H + 1) // 2 * W


def test_ranges_tell_symbols_of_one_name_apart():
    assert symbol("h", Dim(3, 101)) != H == symbol("h", Dim(3, 100))


@pytest.mark.parametrize(
    "use",
    [
        *(int, float, range, np.zeros, np.asarray, math.isqrt),
        *(lambda w: w > 64, lambda w: min(w, 64), lambda w: bool(w - 64), lambda w: w / 2),
        *(lambda w: w * 0.5, lambda w: [0] * w, lambda w: np.arange(3) * w),
    ],
)
def test_a_size_is_never_taken_for_a_number(use):
    with pytest.raises(RangeError, match="pad 'a' cannot take a range"), sizes.blaming("pad 'a'"):
        use(W)


@pytest.mark.parametrize(
    "arguments", [{"min": 0}, {"max": 3}, {"step": 0}, {"typical": 5}, {"max": 9.0}, {"min": None}]
)
def test_a_bad_range_is_refused(arguments):
    with pytest.raises(InputError):
        Dim(**{"min": 4, "max": 8, "step": 2} | arguments)


@pytest.mark.parametrize("area", [H * (H + N), (H + 1) // 2 * ((H + N + 1) // 2 + 12)])
def test_whole_tiles_of_an_area_hold_few_more_than_it(area):
    covered = -(-32 * area // 128) * 128
    assert sizes.largest((covered - 1) // area) <= 32 + 128 // 12


@pytest.mark.parametrize("part", [lambda n: n * 7 // 10, lambda n: n * 3 // 4 - n // 4])
def test_a_product_of_extents_has_the_bounds_of_its_factors(part):
    """As after a resize by 0.7, or a crop to the middle."""
    height = H - sum((H + k) // 10 for k in (3, 6, 9))
    width = part(symbol("w", Dim(4, 50)))
    low, high = (
        math.prod(ends) for ends in zip(*map(sizes.bounds, (N, height, width)), strict=True)
    )
    assert sizes.bounds(N * height * width) == (low, high) and low > 0
