"""Configuration files: reading, precedence, refusals, and that released ones keep applying."""

import copy
import json
import random
import warnings
from dataclasses import replace
from pathlib import Path

import jsonschema
import numpy as np
import pytest

import iree_spv
from iree_spv import api, compiler, ops
from iree_spv.choose import entries
from iree_spv.choose.entries import Entry, format_file, read_file
from iree_spv.errors import CompileWarning, ConfigError
from iree_spv.schedule.model import Schedule, axis
from iree_spv.target import load_target
from tests.support.kernels import Fixed
from tests.support.programs import MATMULS, elementwise
from tools.bench.layers import Layer

RELEASED = Path(__file__).parent.parent / "fixtures" / "configs-v1.json"
SCHEMA = jsonschema.Draft202012Validator(
    json.loads(Path(entries.__file__).with_name("entries.schema.json").read_bytes())
)
TARGET = replace(load_target("swiftshader"), device="this one")
LAYER = Layer("a", (8, 8), 4, 8, (3, 3), (1, 1))
# Each is served by RELEASED. Add to both, but never change what is there: users have such files.
PINNED = {
    "convolution": (LAYER.mlir(), "off"),
    "winograd": (LAYER.mlir(), "auto"),
    "channels first": (replace(LAYER, channels_last=False, stride=2).mlir(), "off"),
    "depthwise f16": (replace(LAYER, cout=4, groups=4, dtype="f16").mlir(), "off"),
    "matmul": (MATMULS, "off"),
    "elementwise": (elementwise("3x5", "i32", "arith.muli"), "off"),
}


def steps(source=MATMULS, target=TARGET, **options):
    model = api.read(source)
    graph = model.specialize([parameter.shape for parameter in model.parameters], {})
    return compiler.plan(graph, target, compiler.Options(**options)).launches


def entry(size=2, **fields):
    signature = steps(configs=False)[0].chosen_for.signature
    loops = (("rows", 4), ("columns", 4), ("depth", 4))
    schedule = Schedule((axis("columns", invocation=size),))
    return replace(Entry(signature, "swiftshader", loops=loops, schedule=schedule), **fields)


def chosen(**options):
    step = steps(**options)[0]
    return step.source, step.kernel.workgroup_size


@pytest.fixture
def write(tmp_path):
    def write_file(*listed):
        path = tmp_path / f"{len(list(tmp_path.iterdir()))}.json"
        path.write_text(format_file(listed))
        return path

    return write_file


@pytest.mark.filterwarnings("ignore:.* no longer apply")  # Each program uses a part of the file.
@pytest.mark.parametrize("name", PINNED)
def test_a_released_file_still_applies(name):
    source, winograd = PINNED[name]
    found = steps(source, configs=RELEASED, winograd=winograd)
    assert {step.source for step in found} == {"configs"}
    assert any("winograd" in step.dispatch.name for step in found) == (winograd == "auto")


def test_a_released_file_keeps_the_schema_and_is_written_back_alike():
    SCHEMA.validate(json.loads(RELEASED.read_bytes()))
    assert format_file(read_file(RELEASED).entries) == RELEASED.read_text()


def test_the_schema_knows_every_field_of_a_schedule():
    assert SCHEMA.schema["$defs"]["schedule"]["properties"].keys() == vars(Schedule()).keys()


def test_loops_map_by_position(write):
    step = steps(configs=write(entry()))[0]
    assert step.schedule == Schedule((axis(step.dispatch.loops[1].name, invocation=2),))


def test_precedence(write):
    class Strategy:
        def rewrite(self, graph):
            return graph

        def schedule(self, dispatch, target):
            return Schedule()

    assert chosen(configs=write(entry(2)), strategy=Strategy()) == ("strategy", 1)
    assert chosen(configs=write(entry(2))) == ("configs", 2)
    assert chosen()[0] in ("rule", "default")


def test_duplicates_resolve_by_device_and_then_by_order(write):
    own, unnamed, other = entry(2, device="this one"), entry(3), entry(4, device="another")
    assert chosen(configs=[write(own), write(unnamed, other)])[1] == 2
    assert chosen(configs=[write(unnamed), write(other)])[1] == 3
    assert chosen(configs=write(other))[1] == 4
    assert chosen(configs=[write(entry(2)), write(entry(3), entry(5))])[1] == 5


def test_an_illegal_entry_is_refused_with_its_place_and_the_limit(write):
    path = write(entry(2, target="lavapipe"), entry(512))
    with pytest.raises(ConfigError, match=rf"{path.name}', entries\[1\].*invocation.*512.*256"):
        steps(configs=path)


@pytest.mark.parametrize("target", [TARGET, load_target("swiftshader")], ids=["live", "profile"])
def test_an_entry_made_for_other_limits_yields_with_a_warning(write, target):
    large = entry(512, device="another")
    with pytest.warns(CompileWarning, match=r"leave out 1 of .*entries\[0\], from another"):
        assert chosen(target=target, configs=write(large))[0] in ("rule", "default")
    with warnings.catch_warnings(action="error"):
        assert chosen(target=target, configs=write(entry(2, device="a third"), large))[1] == 2


@pytest.mark.parametrize(
    ("change", "reason"), [({"target": "lavapipe"}, "for lavapipe"), ({"signature": "a"}, "shapes")]
)
def test_a_file_that_serves_nothing_is_pointed_out(write, change, reason):
    with pytest.warns(CompileWarning, match=reason) as caught:
        steps(configs=[write(entry(**change)), write(entry()), write(entry()), write()])
    assert len(caught) == 1


def test_a_pool_that_an_entry_takes_out_of_its_convolution_keeps_its_own_entry(write):
    convolved = ops.conv2d(ops.input((1, 4, 8, 8)), np.ones((8, 4, 3, 3), "f4"), padding=1)
    source = ops.max_pool2d(convolved, 2)
    apart = [it.dispatch for it in steps(source, configs=False, strategy=Fixed(Schedule()))]
    old = [
        Entry(
            f"old-{number}",
            "swiftshader",
            op=it.ops[0].name,
            loops=tuple(it.extents.items()),
            schedule=Schedule(),
        )
        for number, it in enumerate(apart)
    ]
    assert [it.source for it in steps(source, configs=write(*old))] == ["configs"] * 2


def test_an_orphan_serves_its_op_and_extents_but_yields_to_an_exact_entry(write):
    orphan = entry(3, signature="4x4x4-0", op="linalg.matmul")
    with warnings.catch_warnings(action="error"):
        assert chosen(configs=write(orphan)) == ("configs", 3)
    with pytest.warns(CompileWarning, match="1 of the 2 entries"):
        assert chosen(configs=write(entry(2), orphan)) == ("configs", 2)


@pytest.mark.parametrize(
    "change",
    [
        {"op": "linalg.generic"},
        {"loops": (("rows", 4), ("columns", 4), ("depth", 5))},
        {"schedule": Schedule((axis("columns", invocation=512),))},
    ],
)
def test_an_orphan_that_does_not_fit_is_left_and_counted(write, change):
    with pytest.warns(CompileWarning, match="its 1 for this target"):
        found = chosen(configs=write(entry(signature="a", **{"op": "linalg.matmul"} | change)))
    assert found[0] in ("rule", "default")


@pytest.mark.filterwarnings("ignore::iree_spv.CompileWarning")
@pytest.mark.parametrize(
    ("mode", "variant", "tile"),
    [
        ("annotated", 6, None),
        ("off", 6, None),
        ("input_channels>100", 6, None),
        ("auto", 6, 6),
        ("auto", "direct", None),
        ("all", 6, 6),
        ("all", "direct", 4),
        ("f2", 6, 2),
    ],
)
def test_an_entry_never_turns_winograd_on_or_overrules_the_user(write, mode, variant, tile):
    path = write(Entry("conv-1x8x8x4x8-f32-constant", "swiftshader", winograd=variant))
    first = steps(LAYER.mlir(), configs=path, winograd=mode)[0].dispatch
    assert (first.extents["a"] - 2 if "winograd" in first.name else None) == tile


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("", "not JSON"),
        ("[" * 100_000, "not JSON"),
        ("[]", "format_version"),
        ('{"format_version": 2, "novel": 1}', "format_version is 2.*upgrade"),
        ('{"format_version": 1, "entries": [], "entries": []}', "twice"),
        ('{"format_version": 1, "entires": []}', "unknown field 'entires'"),
        ('{"format_version": 1, "entries": [{"signature": "a", "target": "b"}]}', r"\[0\].*either"),
        (
            '{"format_version": 1, "entries": [{"signature": "a", "target": "b", "winograd": 3}]}',
            r"entries\[0\]\.winograd: 3 is not one of",
        ),
    ],
    ids=lambda text: text[:20],
)
def test_malformed_files(tmp_path, text, message):
    (tmp_path / "bad.json").write_text(text)
    with pytest.raises(ConfigError, match=f"bad.json.*{message}"):
        read_file(tmp_path / "bad.json")


@pytest.mark.parametrize("configs", ["missing.json", ".", 3, [{"entries": []}]])
def test_what_is_no_file_is_refused(configs):
    with pytest.raises(ConfigError, match="config"):
        iree_spv.compile(MATMULS, target="swiftshader", configs=configs)


@pytest.mark.parametrize("encoding", ["utf-8-sig", "utf-16"])
def test_files_saved_on_windows(tmp_path, encoding):
    (tmp_path / "c.json").write_text(RELEASED.read_text(), encoding, newline="\r\n")
    assert read_file(tmp_path / "c.json").entries == read_file(RELEASED).entries


def test_a_mutated_file_is_refused_or_keeps_the_schema_and_compiles(tmp_path):
    junk = [None, True, -1, 0, 1, 3, 2**70, 10**400, 1.5, float("nan"), "", "rows", "vector"]
    junk += [[], [0], [[]], ["depth"], {}, {"loops": []}]
    schedule = Schedule((axis(("rows", "columns"), invocation=2, vector=2),), stage=(1,), peel=True)
    whole = entry(schedule=schedule, milliseconds=1.5, layers=("a",), device="this one")
    original, path, refusals = json.loads(format_file([whole])), tmp_path / "c.json", 0

    def places(node):
        for key in list(node) if isinstance(node, dict) else range(len(node)):
            yield node, key
            if isinstance(node[key], dict | list):
                yield from places(node[key])

    for seed in range(500):
        rng, data = random.Random(seed), copy.deepcopy(original)
        node, key = rng.choice(list(places(data)))
        if rng.random() < 0.2:
            del node[key]
        else:
            node[key] = rng.choice(junk)
        text = bytearray(json.dumps(data).encode())
        if seed % 5 == 0:
            text[rng.randrange(len(text))] = rng.randrange(256)
        path.write_bytes(text)
        try:
            with warnings.catch_warnings(action="ignore", category=CompileWarning):
                steps(configs=read_file(path))
        except ConfigError as error:
            assert "c.json" in str(error)
            refusals += 1
        else:
            SCHEMA.validate(json.loads(text))
    assert 250 < refusals < 490
