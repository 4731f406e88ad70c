"""The output file under kills, damage and several writers."""

from concurrent.futures import ThreadPoolExecutor

import pytest

from iree_spv.choose.entries import Entry, read_file
from iree_spv.errors import ConfigError
from iree_spv.tuning.store import EntryStore


def entry(signature="a", speedup=2.0, device=""):
    return Entry(signature, "swiftshader", device, winograd=4, speedup=speedup)


def test_several_writers_lose_nothing(tmp_path):
    def write(name):
        store = EntryStore(tmp_path / "c.json")
        for number in range(8):
            store.install([entry(f"{name}-{k}") for k in range(number + 1)])
            store.record(entry(f"{name}-{number}"), "installed")

    with ThreadPoolExecutor(4) as pool:
        list(pool.map(write, "abcd"))
    assert len(read_file(tmp_path / "c.json").entries) == 32
    assert len(list(EntryStore(tmp_path / "c.json").history())) == 32


def test_of_two_tuners_the_greater_speedup_stays(tmp_path):
    one, other = EntryStore(tmp_path / "c.json"), EntryStore(tmp_path / "c.json")
    one.install([entry(speedup=3)])
    other.install([entry(speedup=2), entry(speedup=2, device="another")])
    assert [e.speedup for e in read_file(one.path).entries] == [3, 2]
    other.install([entry(speedup=4), entry(speedup=2, device="another")])
    assert [e.speedup for e in read_file(one.path).entries] == [4, 2]


def test_an_entry_that_is_withdrawn_gives_its_place_back(tmp_path):
    EntryStore(tmp_path / "c.json").install([entry("a", 3), entry("b", 3)])
    store = EntryStore(tmp_path / "c.json")
    for speedup in (4, 5):
        store.install([entry("a", speedup), entry("c")])
    assert [e.speedup for e in read_file(store.path).entries] == [5, 3, 2]
    store.install([])
    assert read_file(store.path).entries == store.found.entries


def test_a_line_cut_short_costs_only_itself(tmp_path):
    store = EntryStore(tmp_path / "c.json")
    store.record(entry("a"), "timed")
    store.record(entry("b"), "timed")
    store.journal.write_bytes(store.journal.read_bytes()[:-9])
    store.record(entry("c"), "crashed")
    assert [(e.signature, verdict) for e, verdict in store.history()] == [
        ("a", "timed"),
        ("c", "crashed"),
    ]


def test_another_kind_of_file_is_not_overwritten(tmp_path):
    (tmp_path / "layer.mlir").write_text("func.func @main() {}")
    with pytest.raises(ConfigError, match="no configuration file"):
        EntryStore(tmp_path / "layer.mlir")
    assert (tmp_path / "layer.mlir").read_text() == "func.func @main() {}"
    assert [it.name for it in tmp_path.iterdir()] == ["layer.mlir"]


@pytest.mark.parametrize("name", [".", "missing/c.json"])
def test_an_impossible_output_is_refused_at_once(tmp_path, name):
    with pytest.raises(ConfigError, match="cannot write"):
        EntryStore(tmp_path / name)
