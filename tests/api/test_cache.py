"""The cache on disk hits only for the same request, and a fault in it only costs a compile."""

import dataclasses
import json
import os
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import numpy as np
import onnx
import pytest

import iree_spv
from iree_spv import cache, compiler, spirv
from iree_spv.api import cached
from iree_spv.api.digest import Opaque, digest
from iree_spv.runtime import vk
from tests.support.onnx_models import model, node
from tests.support.programs import elementwise

CONFIGS = Path(__file__).parent.parent / "fixtures/configs-v1.json"
X = np.ones((1, 2, 6, 6), np.float32)


def layer(weight=1.0, **attributes):
    weights = np.ones((3, 2, 3, 3), np.float32)
    weights[2, 1, 2, 2] = weight
    return model([node("Conv", "x,w", **attributes)], {"x": X}, {"w": weights})


@pytest.fixture
def misses(monkeypatch):
    """Compiles, and tells whether that reached the compiler."""
    calls, compile_graph = [], compiler.compile_graph
    monkeypatch.setattr(
        compiler, "compile_graph", lambda *it: calls.append(1) or compile_graph(*it)
    )

    def compile_once(source, **options):
        calls.clear()
        iree_spv.compile(source, **{"target": "swiftshader", **options})
        return bool(calls)

    return compile_once


def test_another_process_gets_the_same_bundle_without_compiling(tmp_path, cache_home):
    onnx.save(layer(), tmp_path / "m.onnx")
    iree_spv.compile(tmp_path / "m.onnx", target="swiftshader").save(tmp_path / "first")
    script = """
import sys
from iree_spv import compiler
from iree_spv.cli.compile import main
compiler.compile_graph = sys.modules["onnx"] = None
main(["m.onnx", "--target=swiftshader", "-o", "second"])
"""
    subprocess.run([sys.executable, "-c", script], cwd=tmp_path, check=True)
    first, second = ((tmp_path / it / "manifest.json").read_text() for it in ("first", "second"))
    assert first == second
    assert cache.folder().is_relative_to(cache_home)


def test_any_change_misses(misses, monkeypatch):
    tiled = iree_spv.CodegenStrategy().tile("workgroup", oh=2)
    requests = [
        (layer(), {}),
        (layer(weight=1.0000001), {}),
        (layer(pads=[0, 0, 0, 1]), {}),
        (layer(), {"target": "lavapipe"}),
        (layer(), {"precision": "f16"}),
        (layer(), {"tuned": False}),
        (layer(), {"strategy": tiled}),
        (layer(), {"strategy": tiled.tile("invocation", oh=1)}),
    ]
    assert all(misses(source, **options) for source, options in requests)
    assert not any(misses(source, **options) for source, options in requests)
    monkeypatch.setattr(spirv, "tool_digests", lambda: ["newer"])
    assert misses(layer())
    monkeypatch.setattr(cached, "compiler_digest", lambda: "newer")
    assert misses(layer())


def test_a_file_counts_by_its_contents_and_what_is_asked_of_it(misses, tmp_path, swiftshader):
    def save(weight):
        nodes = [node("Mul", "x,w", "m"), node("Neg", "m")]
        onnx.save(model(nodes, {"x": ("n",)}, {"w": np.float32(weight)}), path)

    path, x = tmp_path / "m.onnx", np.ones(5, np.float32)
    requests = [
        {"shapes": [(2,)]},
        {"shapes": [(3,)]},
        {"shapes": [(2,)], "last": "m"},
        {"patch": 2},
    ]
    for weight, expected in ((2, True), (3, True), (2, False)):
        save(weight)
        assert [misses(path, **it) for it in requests] == [expected] * len(requests)
    program = iree_spv.compile(path, device=swiftshader)
    save(7)  # Too late, although the program has yet to parse its file.
    assert program(x).tolist() == [-2] * 5


def test_every_option_is_in_the_key():
    options = compiler.Options()
    changed = [
        dataclasses.replace(options, **{it.name: "other"}) for it in dataclasses.fields(options)
    ]
    assert len({digest(it) for it in [options, *changed]}) == len(changed) + 1
    with pytest.raises(Opaque):
        digest(dataclasses.replace(options, configs=CONFIGS))


def test_weights_in_another_file_count(misses, tmp_path):
    onnx.save(
        layer(), tmp_path / "m.onnx", save_as_external_data=True, location="w", size_threshold=0
    )
    assert misses(tmp_path / "m.onnx") and not misses(tmp_path / "m.onnx")
    (tmp_path / "w").write_bytes(np.float32(2).tobytes() + (tmp_path / "w").read_bytes()[4:])
    assert misses(tmp_path / "m.onnx")


def test_configurations_count_by_content_and_a_hit_still_warns(misses, tmp_path):
    contents, path = json.loads(CONFIGS.read_text()), tmp_path / "tuned.json"
    for signature, expected in (("a", True), ("a", False), ("b", True)):
        contents["entries"] = [contents["entries"][0] | {"signature": signature}]
        path.write_text(json.dumps(contents))
        with pytest.warns(iree_spv.CompileWarning, match="tuned.json"):
            assert misses(layer(), configs=path) == expected


@pytest.mark.parametrize("options", [{"cache": False}, {"winograd": lambda shape: None}])
def test_the_cache_is_bypassed(misses, options):
    assert misses(layer(), **options) and misses(layer(), **options)
    assert not cache.folder().exists()


def test_a_damaged_entry_is_a_miss_or_unharmed():
    parts = {"a": b"first part", "b": b"second"}
    cache.put("key", {name: [data] for name, data in parts.items()})
    path = cache.folder() / "key"
    whole = path.read_bytes()
    for k in range(len(whole)):
        for damaged in (whole[:k], whole[:k] + bytes([whole[k] ^ 65]) + whole[k + 1 :]):
            path.write_bytes(damaged)
            assert cache.get("key") in (None, parts)
    (cache.folder() / "other").write_bytes(whole)
    assert cache.get("other") is None


def test_a_damaged_entry_is_replaced_and_an_unusable_folder_is_done_without(misses, monkeypatch):
    misses(layer())
    (entry,) = cache.folder().iterdir()
    entry.write_bytes(entry.read_bytes()[:-100])
    assert misses(layer()) and not misses(layer())
    monkeypatch.setenv("XDG_CACHE_HOME", str(entry))  # A file, which not even root can write into.
    assert misses(layer()) and misses(layer())


def test_the_least_recently_used_entries_go(monkeypatch):
    monkeypatch.setattr(cache, "MAX_BYTES", 35_000)
    for age, key in enumerate("abc"):
        cache.put(key, {"part": [bytes(10_000)]})
        os.utime(cache.folder() / key, (age, age))
    assert cache.get("a")
    cache.put("d", {"part": [bytes(10_000)]})
    cache.put("too large", {"part": [bytes(40_000)]})
    assert sorted(path.name for path in cache.folder().iterdir()) == ["a", "c", "d"]


def test_writers_that_race_leave_whole_entries():
    def use(number):
        cache.put("key", {"part": [bytes([number]) * 1000] * 100})
        return len(set(cache.get("key")["part"]))

    with ThreadPoolExecutor(4) as pool:
        assert set(pool.map(use, range(40))) == {1}


@pytest.mark.parametrize("enabled", [True, False])
def test_the_drivers_pipeline_cache_is_passed_and_kept(swiftshader, monkeypatch, enabled):
    """Software drivers add nothing to it, so this one pretends to have added a byte."""
    from iree_spv.runtime import pipeline_cache

    used, sizes, call, contents = [], [], vk.call, pipeline_cache._contents

    def spy(function, *arguments):
        if function == "vkCreatePipelineCache":
            sizes.append(arguments[1].initialDataSize)
        if function == "vkCreateComputePipelines":
            used.append(arguments[1])
        return call(function, *arguments)

    monkeypatch.setattr(vk, "call", spy)
    monkeypatch.setattr(pipeline_cache, "_contents", lambda *it: contents(*it) + bytes(len(used)))
    for _ in range(2):
        used.clear()
        # With a named target, as for a GPU, no pipeline is made before the program is loaded.
        settings = {"target": swiftshader.target, "device": swiftshader, "cache": enabled}
        iree_spv.compile(elementwise("2"), **settings)(*np.ones((2, 2), "f4"))
        assert [it is not None for it in used] == [enabled]
    assert [size > 0 for size in sizes] == [False, False, False, True] * enabled
