"""sizes.cpp runs bindings of several sizes in turn. Each keeps what its own sizes give."""

from pathlib import Path

import numpy as np
import pytest

import iree_spv
from iree_spv import Dim
from tests.support import c_programs
from tests.support.fully_convolutional import image
from tests.support.onnx_models import run_onnxruntime
from tests.support.positions import MODELS, with_positions
from tools import drivers

LENGTHS = (40, 300, 2, 41)


@pytest.fixture(scope="module")
def objects(tmp_path_factory):
    """Only the tables depend on the model, so the rest is compiled once."""
    return tmp_path_factory.mktemp("objects")


@pytest.mark.parametrize(
    ("name", "driver"), [("a scalar", "swiftshader"), ("read early and late", "lavapipe")]
)
def test_bindings_take_turns(name, driver, objects, tmp_path, monkeypatch):
    """The scalar has one size for every length, yet no two bindings may share it."""
    source, targets = with_positions(MODELS[name]), ["vulkan-baseline", "swiftshader"]
    program = iree_spv.compile(source, target=targets, shapes=[(Dim(2, 300),)])
    program.save(tmp_path, c_package="model")
    monkeypatch.chdir(tmp_path)
    if not any(objects.iterdir()):
        library = {*tmp_path.glob("*.c")} - {
            tmp_path / f"model_{it}.c" for it in ("tables", "example")
        }
        c_programs.build("cc", "-c", *library, folder=objects)
        folders = [f"-I{it}" for it in (tmp_path, drivers.ROOT / "docs")]
        main = Path(__file__).with_name("sizes.cpp")
        c_programs.build("c++", "-std=c++17", *folders, "-c", main, folder=objects)
    c_programs.build(
        "cc", "model_tables.c", *objects.iterdir(), "-lstdc++", "-lvulkan", "-o", "app"
    )
    for n in LENGTHS:
        image(n).tofile(f"{n}.in")
    done = c_programs.run(["./app", *map(str, LENGTHS)], c_programs.on_driver(driver))
    assert done.returncode == 0, done.stderr
    for n in LENGTHS:
        wanted = run_onnxruntime(source, [image(n)])[0]
        np.testing.assert_allclose(np.fromfile(f"{n}.out", np.float32), wanted, 1e-3, 1e-3)
    unprepared, *others = (tuple(map(int, it.split())) for it in done.stdout.splitlines())
    assert unprepared[0] == unprepared[1] and len(others) == 3
    assert all(0 < after < before for before, after in others)
