import json

import numpy as np
import pytest

import iree_spv
from iree_spv import ops, target
from iree_spv.errors import ConfigError
from iree_spv.target import load_target, target_names
from tools.drivers import ROOT


@pytest.mark.parametrize("name", target_names())
def test_each_profile_loads_and_has_its_row_in_the_manual(name):
    it = load_target(name)
    row = [it.subgroup_size or "any", it.max_invocations, it.max_shared_bytes // 1024]
    assert (
        f"| `{it.name}` | {' | '.join(map(str, row))} |" in (ROOT / "docs/targets.md").read_text()
    )
    assert it.name == name


@pytest.mark.parametrize(
    ("field", "value"),
    [
        ("format_version", 2),
        ("cores", True),
        ("subgroup_size", 24),
        ("rules", []),
        ("features", ["float17"]),
        ("max_workgroup_count", [1, 2]),
        ("matrix_shapes", [{"m": 8, "n": 8, "k": 8, "operand": "f16", "accumulator": "f32"}]),
        ("matrix_shapes", [{"m": 8, "n": 8, "k": 8, "operand": "i8", "accumulator": "f32"}]),
        ("max_invocation", 64),
        ("max_bindings", 1),
        ("cores", 2.0),
        ("name", "two\nlines"),
        ("quirks", ["slow"]),
    ],
)
def test_a_bad_field_is_named(tmp_path, field, value):
    path = tmp_path / "mine.json"
    path.write_text(json.dumps({"format_version": 1, "name": "mine", field: value}))
    with pytest.raises(ConfigError, match=f"': .*{field}"):
        load_target(path)


@pytest.mark.parametrize("name", target_names())
def test_each_profile_keeps_the_schema(name):
    assert load_target(ROOT / f"launch_configs/targets/{name}.json") == load_target(name)


def test_the_schema_lists_every_feature_and_quirk():
    fields = json.loads(target.SCHEMA_PATH.read_bytes())["properties"]
    assert set(fields["features"]["items"]["enum"]) == target.FEATURES
    assert set(fields["quirks"]["items"]["enum"]) == target.QUIRKS


def convolution(profile):
    weights = np.ones((16, 16, 3, 3), np.float32)
    image = ops.permute(ops.input((1, 12, 12, 16)), (0, 3, 1, 2))
    return iree_spv.compile(ops.permute(ops.conv2d(image, weights), (0, 2, 3, 1)), target=profile)


def test_quirks_follow_the_rules_unless_a_file_lists_them(tmp_path):
    def moves_pairs(**fields):
        profile = {"format_version": 1, "name": "mine", "subgroup_size": 8} | fields
        profile["features"] = ["int64", "subgroup_basic", "subgroup_ballot", "subgroup_shuffle"]
        (tmp_path / "mine.json").write_text(json.dumps(profile))
        return any(
            "_as_i64" in it.assembly for it in convolution(tmp_path / "mine.json").dispatches
        )

    assert moves_pairs(rules="lavapipe") and not moves_pairs(rules="lavapipe", quirks=[])
    assert moves_pairs(quirks=["scalar_moves"]) and not moves_pairs()


@pytest.mark.parametrize("name", ["apple-m", "arm-valhall", "qualcomm-adreno"])
def test_float_bundles_demand_nothing_that_some_drivers_lack(name):
    shaders = [it.shader for it in convolution(name).dispatches]
    assert not any("float_controls" in shader.features for shader in shaders)
    assert name == "apple-m" or not any(shader.subgroup_size for shader in shaders)


def test_a_binding_on_arc_stays_within_the_range_of_its_windows_driver():
    program = iree_spv.compile(ops.relu(ops.input((2**28,))), target="intel-arc")
    sizes = [binding.size for it in program.dispatches for binding in it.bindings]
    assert max(sizes) <= 1073741820 < sum(sizes)
