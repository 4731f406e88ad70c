import itertools
import math
import random

import numpy as np
import pytest

from iree_spv import index
from iree_spv.index import Minimum, Quotient, Remainder, as_index, variable
from iree_spv.ir import expr

EXTENTS = {"x": 12, "y": 4, "z": 3, "u": 1}
GRID = dict(zip(EXTENTS, np.indices(tuple(EXTENTS.values())), strict=True))


def random_index(rng, depth):
    """An index, and its values at every point computed without the algebra."""
    if depth == 0:
        name = rng.choice(list(EXTENTS))
        return variable(name, EXTENTS[name]), GRID[name]
    a, p = random_index(rng, depth - 1)
    b, q = random_index(rng, rng.randrange(depth))
    n, m, offset = rng.choice([1, 2, 3, 4, 6, 12]), rng.choice([2, 3, 4]), rng.randint(-7, 7)
    table = [rng.randint(-3, 3) * n for _ in range(m)]
    forms = [
        lambda x, y: x * n + y,
        lambda x, y: x - y * n,
        lambda x, y: x * offset,
        lambda x, y: x + offset,
        lambda x, y: x // n,
        lambda x, y: x % n,
        lambda x, y: x // n * n + x % n + y,
        lambda x, y: x // n % m * n + x % n,
    ]
    match rng.randrange(10):
        case 0:
            return index.minimum(a, b + offset), np.minimum(p, q + offset)
        case 1 if rng.random() < 0.5:
            return index.maximum(a, offset), np.maximum(p, offset)
        case 1:
            return index.pick(a % m, table), np.array(table)[p % m]
    form = rng.choice(forms)
    return form(a, b), form(p, q)


def samples(count):
    for seed in range(count):
        rng = random.Random(seed)
        yield rng, *random_index(rng, rng.randint(1, 5))


def divided(found):
    for atom, _ in found.terms:
        if isinstance(atom, Quotient | Remainder):
            yield atom.operand
            yield from divided(atom.operand)
        elif isinstance(atom, Minimum):
            yield from (*divided(atom.left), *divided(atom.right))


def test_random_indices_have_the_right_values_bounds_and_divisor():
    for _, found, values in samples(3000):
        assert (found.evaluate(GRID) == values).all(), found
        assert found.low <= values.min(), found
        assert found.high >= values.max(), found
        assert not ((values - found.constant) % (found.divisor or 1 << 40)).any(), found
        assert all(np.min(operand.evaluate(GRID)) >= 0 for operand in divided(found)), found


def test_substitution_is_composition_even_beyond_a_variables_range():
    for rng, found, _ in samples(1500):
        inner, values = random_index(rng, 2)
        composed = found.substitute({"x": inner, "y": variable("z", 3)})
        inside = (values >= 0) & (values < EXTENTS["x"])
        expected = found.evaluate(GRID | {"x": values * inside, "y": GRID["z"]})
        assert ((composed.evaluate(GRID) == expected) | ~inside).all(), (found, inner)
        assert all(np.min(operand.evaluate(GRID)) >= 0 for operand in divided(composed))


def test_random_guards_hold_exactly_where_the_index_is_in_range():
    for rng, found, values in samples(3000):
        extent = rng.randint(0, max(1, int(values.max()) + 2))
        guard = expr.within(found, extent)
        if guard.op == "const":
            holds = guard.value
        else:
            simpler = guard.attr[0].evaluate(GRID)
            holds = (simpler >= 0) & (simpler < guard.attr[1])
        assert (holds == ((values >= 0) & (values < extent))).all(), (found, extent)


SHAPES = [
    s
    for rank in (1, 2, 3, 4)
    for s in itertools.product([1, 2, 3, 4, 6, 12, 24], repeat=rank)
    if math.prod(s) == 24
]


def test_a_reshape_and_its_inverse_cancel():
    rng = random.Random(0)
    for _ in range(400):
        outer, inner = rng.sample(SHAPES, 2)
        point = [variable(f"d{k}", n) if n > 1 else as_index(0) for k, n in enumerate(outer)]
        flat = index.linearize(point, outer)
        back = index.linearize(index.delinearize(flat, inner), inner)
        assert back == flat, (outer, inner)
        assert list(index.delinearize(back, outer)) == point, (outer, inner)


def test_tiles_come_apart():
    tile, lane = variable("tile", 7), variable("lane", 4)
    position = tile * 4 + lane
    assert (position // 4, position % 4) == (tile, lane)
    assert position // 8 == tile // 2
    assert index.minimum(4, 28 - tile * 4) == as_index(4)
    assert index.minimum(4, 27 - tile * 4).terms
    assert index.pick(lane, [5, 8, 11, 14]) == lane * 3 + 5
    assert expr.within(position, 24) is expr.within(tile, 6)


def test_printing_and_division_by_zero():
    x, y = variable("x", 9), variable("y", 9)
    assert str(x * 2 - y - 1) == "x * 2 - y - 1"
    assert str((x + y) // 3) == "((x + y) floordiv 3)"
    with pytest.raises(ValueError, match="divided by 0"):
        x // 0
