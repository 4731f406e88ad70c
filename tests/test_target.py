import json

import pytest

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
        ("max_invocation", 64),
    ],
)
def test_a_bad_field_is_named(tmp_path, field, value):
    path = tmp_path / "mine.json"
    path.write_text(json.dumps({"format_version": 1, "name": "mine", field: value}))
    with pytest.raises(ConfigError, match=f"': .*{field}"):
        load_target(path)
