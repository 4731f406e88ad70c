import sys

import pytest

from iree_spv import spirv


def fake_tools(folder, banner):
    folder.mkdir(parents=True)
    for name in ("spirv-as", "spirv-val"):
        (folder / name).write_text(f"#!/bin/sh\necho '{banner}'\necho 'Target: SPIR-V 1.6'\n")
        (folder / name).chmod(0o755)


@pytest.mark.parametrize(
    ("banner", "version"),
    [
        ("SPIRV-Tools v2025.1 unknown hash, 2025-03-24T10:21:06", "2025.1"),
        ("SPIRV-Tools 2026.4 2026.4, 0", "2026.4"),
    ],
)
def test_the_tools_of_a_virtual_environment_come_first(tmp_path, monkeypatch, banner, version):
    fake_tools(tmp_path / "system", "SPIRV-Tools v2023.1 unknown hash")
    fake_tools(tmp_path / "venv/bin", banner)
    monkeypatch.setenv("PATH", str(tmp_path / "system"))
    monkeypatch.setattr(sys, "prefix", str(tmp_path / "venv"))
    monkeypatch.setattr(sys, "executable", str(tmp_path / "venv/bin/python"))
    assert spirv.tool_versions() == {"spirv-as": version, "spirv-val": version}
    monkeypatch.setattr(sys, "base_prefix", sys.prefix)
    assert spirv.tool_versions()["spirv-as"] == "2023.1"
