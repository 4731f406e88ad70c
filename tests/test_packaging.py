"""The wheel holds all that the commands need, far from the checkout."""

import os
import subprocess
import sys
import zipfile
from pathlib import Path

import numpy as np

from tests.support import c_programs, needs
from tests.support.programs import elementwise

ROOT = Path(__file__).parent.parent


def test_the_wheel_works_outside_the_checkout(tmp_path, monkeypatch):
    monkeypatch.chdir(ROOT)
    name = needs.module("hatchling.build").build_wheel(str(tmp_path))
    with zipfile.ZipFile(tmp_path / name) as wheel:
        wheel.extractall(tmp_path / "site")
        shipped = set(wheel.namelist())
    data = [
        *ROOT.glob("iree_spv/**/*.json"),
        *ROOT.glob("iree_spv/c/**/*.*"),
        ROOT / "iree_spv/py.typed",
    ]
    assert {str(path.relative_to(ROOT)) for path in data} <= shipped
    configs = ROOT.glob("launch_configs/**/*.json")
    assert {f"iree_spv/{path.relative_to(ROOT)}" for path in configs} <= shipped

    (tmp_path / "a.mlir").write_text(elementwise())
    script = """
from importlib import metadata
from iree_spv.target import launch_configs_directory
print(launch_configs_directory())
(package,) = metadata.distributions(path=["site"])
package.entry_points["spv-run"].load()(["a.mlir", "--check"])
"""
    settings = {"PYTHONPATH": "site", "VK_DRIVER_FILES": needs.driver("swiftshader")}
    done = subprocess.run(
        [sys.executable, "-c", script],
        cwd=tmp_path,
        env=os.environ | settings,
        capture_output=True,
        text=True,
    )
    assert done.returncode == 0, done.stderr
    assert done.stdout.startswith(f"{tmp_path}/site/iree_spv/launch_configs\n[SUCCESS]")

    script = script.replace('"spv-run"', '"spv-compile"')
    script = script.replace('"--check"', '"-o", "package", "--c-package", "add"')
    subprocess.run(
        [sys.executable, "-c", script], cwd=tmp_path, env=os.environ | settings, check=True
    )
    c_programs.build("cmake", "-S", "package", "-B", "build", folder=tmp_path)
    c_programs.build("cmake", "--build", "build", folder=tmp_path)
    x, y = tmp_path / "x.bin", tmp_path / "y.bin"
    np.float32([1, 2, 3, 4]).tofile(x)
    c_programs.run([tmp_path / "build/add_example", x, x, y], c_programs.on_driver("swiftshader"))
    assert np.fromfile(y, np.float32).tolist() == [2, 4, 6, 8]
