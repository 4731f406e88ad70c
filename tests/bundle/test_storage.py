import errno
import json
import os
import random
import shutil
from dataclasses import replace
from pathlib import Path

import numpy as np
import pytest

import iree_spv
from iree_spv.bundle import manifest, storage
from iree_spv.bundle.c_package import c_package
from iree_spv.bundle.reflect import reflect
from iree_spv.errors import BundleError
from tests.support.handmade import add_shader, chain


@pytest.fixture
def folder(tmp_path):
    storage.save(chain(), tmp_path / "bundle")
    return tmp_path / "bundle"


def contents(folder):
    return {path.name: path.read_bytes() for path in folder.iterdir()}


def test_a_loaded_bundle_saves_to_the_same_bytes(folder, tmp_path):
    bundle = storage.load(folder)
    np.testing.assert_array_equal(bundle.buffers[2].data, chain().buffers[2].data)
    storage.save(bundle, tmp_path / "again")
    assert contents(tmp_path / "again") == contents(folder)


def test_a_bundle_of_version_1_always_runs(device):
    """Never write the fixture anew: it stands for the bundles that users hold."""
    fixture = Path(__file__).parents[1] / "fixtures" / "bundle-v1"
    assert {"constant", "temporary"} < {buffer.kind for buffer in storage.load(fixture).buffers}
    with np.load(fixture / "case.npz") as case, iree_spv.load(fixture, device) as program:
        np.testing.assert_array_equal(program(case["input"]), case["result"])


def test_saving_replaces_only_the_earlier_bundle(folder, monkeypatch):
    (folder / "mine.spv").write_text("mine")
    monkeypatch.chdir(folder)
    storage.save(chain(shader=add_shader("other")), ".")
    before = contents(folder)
    assert before.keys() == {
        "manifest.json",
        "weights.bin",
        "other.spv",
        "other.spvasm",
        "mine.spv",
    }
    with pytest.raises(BundleError, match="belongs to no bundle"):
        storage.save(chain(shader=add_shader("mine")), ".")
    assert contents(folder) == before


def edit(path):
    path.write_bytes(path.read_bytes().replace(b'"target"', b'"my note": 1, "target"') + b" ")
    return path.read_bytes()


@pytest.mark.parametrize("name", ["net_example.c", "CMakeLists.txt", "net_device.c", "notes.txt"])
def test_edits_of_a_c_package_survive_new_models(tmp_path, name):
    storage.save(chain(), tmp_path, c_package(chain(), "net"))
    (tmp_path / name).touch()
    edited = edit(tmp_path / name)
    for size in (128, 256):
        storage.save(chain(size), tmp_path, files := c_package(chain(size), "net"))
        assert (tmp_path / "net_tables.c").read_text() == files["net_tables.c"]
        assert (tmp_path / name).read_bytes() == edited
    storage.save(chain(), tmp_path)
    assert (tmp_path / name).read_bytes() == edited and len(contents(tmp_path)) == 5


@pytest.mark.parametrize("name", ["manifest.json", "weights.bin", "add.spvasm", "net_tables.c"])
def test_an_edited_file_that_must_be_written_stops_the_save(tmp_path, name):
    storage.save(chain(), tmp_path, c_package(chain(), "net"))
    edit(tmp_path / name)
    before = contents(tmp_path)
    with pytest.raises(BundleError, match=f"edited.*{name}|{name} was edited"):
        storage.save(chain(128), tmp_path, c_package(chain(128), "net"))
    assert contents(tmp_path) == before


def test_finishing_a_killed_save_overwrites_no_edit(folder, tmp_path):
    storage.save(chain(128), tmp_path / "new")
    (tmp_path / "new").rename(folder / ".iree_spv.pending")
    edited = edit(folder / "add.spvasm")
    with pytest.raises(BundleError, match=r"edited.*add\.spvasm"):
        storage.save(chain(), folder)
    assert (folder / "add.spvasm").read_bytes() == edited


def test_a_foreign_manifest_is_kept(tmp_path):
    (tmp_path / "manifest.json").write_text("{}")
    with pytest.raises(BundleError, match="belongs to no bundle"):
        storage.save(chain(), tmp_path)
    assert contents(tmp_path) == {"manifest.json": b"{}"}


def test_a_full_disk_damages_nothing(folder, monkeypatch):
    def full(_):
        raise OSError(errno.ENOSPC, os.strerror(errno.ENOSPC))

    before = contents(folder)
    monkeypatch.setattr(os, "fsync", full)
    for path in (folder, folder / "new" / "deeper"):
        with pytest.raises(BundleError, match="make room"):
            storage.save(chain(128), path)
    assert contents(folder) == before


def test_the_folder_holds_a_whole_bundle_at_every_step(folder, tmp_path, monkeypatch):
    snapshots, move = [], Path.replace

    def snapshot_and_move(source, destination):
        snapshots.append(shutil.copytree(folder, tmp_path / str(len(snapshots))))
        return move(source, destination)

    with monkeypatch.context() as patch:
        patch.setattr(Path, "replace", snapshot_and_move)
        storage.save(chain(128, add_shader(trips=2)), folder)
    assert len(snapshots) == 4
    for snapshot in snapshots:
        assert storage.load(snapshot).buffers[0].shape == (16, 8)
        storage.save(chain(), snapshot)
        assert len(contents(snapshot)) == 4


@pytest.mark.parametrize("name", ["manifest.json", "weights.bin", "add.spv", "add.spvasm"])
def test_damaged_files_are_refused(folder, tmp_path, name):
    data = (folder / name).read_bytes()
    for damaged in (data[: len(data) // 2], data.replace(b"@", b"A").replace(b"a", b"b", 9)):
        (folder / name).write_bytes(damaged)
        with pytest.raises(BundleError):
            storage.load(folder)
    (tmp_path / name).write_bytes(data)
    (folder / name).unlink()
    (folder / name).symlink_to(tmp_path / name)
    with pytest.raises(BundleError, match="outside"):
        storage.load(folder)


def put(document, path, value):
    for key in path[:-1]:
        document = document[key]
    document[path[-1]] = value


@pytest.mark.parametrize(
    ("path", "value", "message"),
    [
        (["format_version"], 2, "format version 2"),
        (["format_version"], 4, "format_version is 4.*upgrade"),
        (["dispatches", 0, "bindings", 0, "size"], 512, "outside buffer"),
        (["dispatches", 0, "bindings", 0, "buffer"], 99, "names no buffer"),
        (["dispatches", 0, "bindings", 2, "writes"], False, "is written"),
        (["dispatches", 0, "bindings", 1, "writes"], True, "writes a constant"),
        (["dispatches", 0, "bindings"], [], "0 bindings"),
        (["dispatches", 2, "barrier"], False, "needs a barrier"),
        (["dispatches", 0, "shader"], 0.0, "integer"),
        (["shaders", 0, "workgroup_size", 0], 16, "workgroup_size"),
        (["shaders", 0, "spirv"], "../add.spv", "does not match"),
        (["buffers", 0, "pool"], 0, "cannot share"),
        (["requirements", "bindings"], 1, "contradict"),
    ],
)
def test_contradictions_are_refused_despite_a_right_checksum(folder, path, value, message):
    document = json.loads((folder / "manifest.json").read_text())
    put(document, path, value)
    (folder / "manifest.json").write_bytes(manifest.seal(document))
    with pytest.raises(BundleError, match=message):
        storage.load(folder)


def test_an_edited_manifest_is_detected(folder):
    path = folder / "manifest.json"
    path.write_text(path.read_text().replace("[8, 1, 1]", "[7, 1, 1]"))
    with pytest.raises(BundleError, match="was altered"):
        storage.load(folder)


def test_a_shader_name_cannot_be_a_path(tmp_path):
    with pytest.raises(BundleError, match="misnamed"):
        storage.save(chain(shader=replace(add_shader(), name="../x")), tmp_path)


def paths(value, path=()):
    keys = value if isinstance(value, dict) else range(len(value)) if type(value) is list else ()
    return [found for key in keys for found in [(*path, key), *paths(value[key], (*path, key))]]


@pytest.mark.parametrize(
    ("seed", "count"),
    [(0, 300), *(pytest.param(seed, 4000, marks=pytest.mark.exhaustive) for seed in range(1, 6))],
)
def test_mutations_load_or_are_refused(folder, seed, count):
    rng, text = random.Random(seed), (folder / "manifest.json").read_text()
    values = [0, 1, 3, 256, -1, 2**31, 2**48, 1.5, None, True, "", "add\n", "bf16", "constant"]
    values += ["input", "\ud800", [], {}, [0, 2**48, 2**48], [2**48] * 32]
    places, refused = paths(json.loads(text)), 0
    for _ in range(count):
        document = json.loads(text)
        put(document, rng.choice(places), rng.choice(values))
        (folder / "manifest.json").write_bytes(manifest.seal(document))
        words = np.frombuffer(add_shader().spirv, np.uint32).copy()
        words[rng.randrange(len(words))] = rng.choice([0, rng.randrange(64), rng.randrange(2**19)])
        for attempt in (lambda: storage.load(folder), lambda w=words: reflect(w.tobytes(), "x")):
            try:
                attempt()
            except BundleError:
                refused += 1
    assert count / 2 < refused < 2 * count
