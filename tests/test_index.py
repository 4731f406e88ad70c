import itertools
import math
import random

import numpy as np
import pytest

from iree_spv import index
from iree_spv.index import Minimum, Quotient, Remainder, as_index, variable
from iree_spv.ir import expr
from iree_spv.sizes import Dim, at, evaluate, symbol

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


@pytest.mark.parametrize("seed", range(80))
def test_indices_over_run_time_sizes_are_right_at_every_size(seed):
    rng = random.Random(seed)
    dims = {"h": Dim(1, 5), "w": rng.choice((Dim(2, 6), Dim(4, 12, step=4), Dim(3, 7, step=2)))}

    def shape(h, w):
        return {"x": h, "y": w, "z": 4, "u": (w + 1) // 2}

    symbols = {name: symbol(name, dim) for name, dim in dims.items()}
    every = [
        (h, w, *point)
        for h, w in itertools.product(*[dim.values for dim in dims.values()])
        for point in np.ndindex(*shape(h, w).values())
    ]
    grid = dict(zip("hwxyzu", np.array(every).T, strict=True))
    pool = [(variable(name, n), grid[name]) for name, n in shape(**symbols).items()]
    h, w = symbols.values()
    for _ in range(25):
        (a, p), (b, q) = rng.choices(pool, k=2)
        n = rng.choice((2, 3, 4, h, w, w, w * 4, h * w, (w + 1) // 2))
        form = rng.choice(
            [
                *(lambda x, y, n: x * n + y, lambda x, y, n: n - x, lambda x, y, n: x + n - 2),
                *(lambda x, y, n: x // n, lambda x, y, n: x % n, lambda x, y, n: x * n - y),
                lambda x, y, n: x // n * n + x % n + y,
            ]
        )
        found, expected = form(a, b, n), form(p, q, evaluate(n, grid))
        assert (evaluate(found.low, grid) <= expected).all()
        assert (expected <= evaluate(found.high, grid)).all()
        guard = expr.within(found, n)
        for values in ({"h": 1, "w": dims["w"].min}, {"h": 5, "w": dims["w"].values[1]}):
            here = (grid["h"] == values["h"]) & (grid["w"] == values["w"])
            point = {name: axis[here] for name, axis in grid.items()}
            assert (found.resized(at(values)).evaluate(point) == expected[here]).all()
            (fixed,) = expr.resized([guard], at(values))
            holds = fixed is expr.TRUE
            if fixed.op == "within":
                holds = np.isin(fixed.index.evaluate(point), np.arange(fixed.attr[1]))
            assert (holds == np.isin(expected[here], np.arange(evaluate(n, values)))).all()
        if abs(expected).max() < 500:
            pool.append((found, expected))


def test_reshapes_of_run_time_sizes_undo_each_other():
    shape = [symbol("n", Dim(1, 8)), 3, symbol("h", Dim(5, 99)) - 2, symbol("w", Dim(2, 64)) // 2]
    point = tuple(variable(f"d{k}", n) for k, n in enumerate(shape))
    assert index.delinearize(index.linearize(point, shape), shape) == point
    flat = variable("flat", math.prod(shape))
    assert index.linearize(index.delinearize(flat, shape), shape) == flat
