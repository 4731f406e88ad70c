"""The table of sizes gives what the compiler meant, and a damaged one is refused."""

import itertools
import json
import random

import pytest

import iree_spv
from iree_spv import Dim, sizes
from iree_spv.bundle import manifest, storage
from iree_spv.bundle.table import Table, bounds, dims_of, evaluate
from iree_spv.bundle.verify import verify_memory
from iree_spv.errors import BundleError
from tests.support.fully_convolutional import denoiser


def test_rows_agree_with_sizes_and_keep_their_bounds():
    a, b = sizes.symbol("a", Dim(3, 33, step=5)), sizes.symbol("b", Dim(1, 9))
    wanted = [
        a * b + 7,
        (b - a) // 4,
        a % b,
        2**40 // (a - a // 2 * 2 + 1),
        sizes.maximum(a, 3 * b),
    ]
    dims, symbols = dims_of([(2, a), (b, a)])
    table = Table(dims, (), symbols)
    rows, limits = list(map(table.size, wanted)), bounds(table.rows, dims)
    for x, y in itertools.product(*(it.dim.values for it in symbols)):
        values = evaluate(table.rows, [x, y])
        assert [values[row] for row in rows] == [
            sizes.evaluate(it, {"a": x, "b": y}) for it in wanted
        ]
        assert all(low <= it <= high for it, (low, high) in zip(values, limits, strict=True))


@pytest.fixture(scope="module")
def saved(tmp_path_factory):
    folder, side = tmp_path_factory.mktemp("bundle"), Dim(4, 64, step=4)
    iree_spv.compile(denoiser(), target="swiftshader", shapes=[(1, 3, side, side)]).save(folder)
    return folder, (folder / "manifest.json").read_text()


def load_changed(saved, change):
    folder, text = saved
    document = json.loads(text)
    assert document["format_version"] == 3
    change(document["ranges"])
    (folder / "manifest.json").write_bytes(manifest.seal(document))
    return storage.load(folder)


def appending(*rows):
    """Negative operands count from the row itself."""

    def change(ranges):
        for name, *operands in rows:
            here = len(ranges["rows"]) * (name != "const")
            ranges["rows"].append([name, *(it + here * (it < 0) for it in operands)])

    return change


@pytest.mark.parametrize(
    ("change", "words"),
    [
        (appending(("const", -4), ("add", 0, -1), ("div", 1, -1)), "may divide by less than 1"),
        (appending(("const", 2**58), ("mul", 0, -1)), "may overflow"),
        (appending(("const", -(2**63))), "may overflow"),
        (appending(("add", 0, 10**6)), "no operation on"),
        (appending(("add", 0)), "no operation on"),
        (appending(("dim", 2)), "no operation on"),
        (appending(("pow", 0, 0)), "rows"),
        (lambda it: it["dims"][0].update(axis=7), "does not fit"),
        (lambda it: it["dims"][0].update(step=7), "min to its max"),
        (lambda it: it["dims"][0].update(max=2**28), "too large|contradict"),
        (lambda it: it["launches"].pop(), "does not fit"),
        (lambda it: it["launches"][0]["push_constants"].append(0), "contradicts"),
        (lambda it: it["launches"][0].update(flops=10**6), "does not fit"),
    ],
)
def test_a_damaged_table_is_refused_despite_a_right_checksum(saved, change, words):
    with pytest.raises(BundleError, match=words):
        load_changed(saved, change)


def test_any_damage_is_a_bundle_error_or_harmless(saved):
    def change(ranges):
        launch = rng.choice(ranges["launches"])
        rows = rng.choice([*rng.sample(ranges["rows"], 3), launch["offsets"], launch["sizes"]])
        rows[rng.randrange(-1, 1) % len(rows) or -1] = rng.choice([-1, 0, 1, 5, 40, 2**62])

    rng, refused = random.Random(0), 0
    for _ in range(20):
        try:
            verify_memory(load_changed(saved, change).at([(1, 3, 64, 4)]))
        except BundleError:
            refused += 1
    assert refused > 10
