"""Imports run one way, and nothing heavy is imported before it is needed."""

import ast
import subprocess
import sys
from pathlib import Path

import pytest

import iree_spv
from tests.support.programs import elementwise

PACKAGE = Path(iree_spv.__file__).parent
TIERS = [
    *("errors", "cache", "counts", "dtypes", "sizes", "index", "locks", "forks", "schemas"),
    "target",
    *("ir", "reference", "frontend", "ops", "rewrites"),
    *("flow", "kernel", "schedule", "lower", "spirv", "choose", "planner", "strategy"),
    *(
        "bundle",
        "assembler",
        "link",
        "patching",
        "texels",
        "compiler",
        "variants",
        "runtime",
        "api",
        "tuning",
        "onnx_backend",
        "torch_backend",
        "cli",
    ),
]
TIER = {name: number for number, name in enumerate(TIERS)}
# These need no compiler: beyond `target` and what precedes it, they import only what is listed.
STANDALONE = {"bundle": {"bundle"}, "runtime": {"bundle", "runtime"}}


def imported_parts(path):
    """The parts of the package that a file imports anywhere; a public name counts as `api`."""
    for node in ast.walk(ast.parse(path.read_bytes())):
        names = []
        if isinstance(node, ast.Import):
            names = [alias.name for alias in node.names]
        elif isinstance(node, ast.ImportFrom):
            assert not node.level, f"{path} has a relative import"
            names = [f"{node.module}.{alias.name}" for alias in node.names]
        for top, part, *_ in (f"{name}.".split(".") for name in names):
            assert top not in ("tests", "tools", "iree", "ncnn", "onnxruntime"), path
            if top == "iree_spv":
                yield part if part in TIER else "api"


def test_imports_run_one_way():
    wrong = []
    for path in sorted(set(PACKAGE.rglob("*.py")) - {PACKAGE / "__init__.py"}):
        home = path.relative_to(PACKAGE).parts[0].removesuffix(".py")
        assert home in TIER, f"give {home} a place in TIERS"
        for part in imported_parts(path):
            allowed = TIER[part] <= TIER[home]
            is_basic = TIER[part] <= TIER["target"]
            if not allowed or not (is_basic or part in STANDALONE.get(home, TIER)):
                wrong.append(f"{path.relative_to(PACKAGE)} imports {part}")
    assert wrong == []


def modules_after(code):
    script = f"import sys, iree_spv\n{code}\nprint(*sys.modules)"
    done = subprocess.run([sys.executable, "-c", script], capture_output=True, text=True)
    assert done.returncode == 0, done.stderr
    return set(done.stdout.split())


def test_importing_the_package_imports_nothing_else():
    modules = modules_after("")
    assert {name for name in modules if name.startswith(("iree_spv.", "numpy"))} == {
        "iree_spv.errors"
    }


def test_compiling_for_a_target_needs_no_heavy_package(tmp_path):
    (tmp_path / "a.mlir").write_text(elementwise())
    words = [str(tmp_path / "a.mlir"), "--target=swiftshader", "-o", str(tmp_path / "out")]
    modules = modules_after(
        f"from iree_spv.cli.compile import main\nmain({words}, standalone_mode=False)"
    )
    assert (tmp_path / "out" / "manifest.json").exists()
    assert modules.isdisjoint({"vulkan", "onnx", "rich", "jsonschema", "ml_dtypes"})
    assert modules.isdisjoint({"iree_spv.runtime", "iree_spv.strategy"})


def test_running_a_bundle_needs_no_compiler(tmp_path, swiftshader):
    iree_spv.compile(elementwise(), device=swiftshader).save(tmp_path / "out")
    words = [str(tmp_path / "out"), "--input=2x2xf32=1", "--input=2x2xf32=2", "--device=swift"]
    modules = modules_after(
        "import subprocess; subprocess.run = None\n"
        f"from iree_spv.cli.run import main\nmain({words}, standalone_mode=False)"
    )
    assert "2x2xf32=[3" in modules
    parts = {name.split(".")[1] for name in modules if name.startswith("iree_spv.")}
    assert {part for part in parts if TIER["rewrites"] < TIER[part] < TIER["runtime"]} == {"bundle"}
    assert "iree_spv.frontend.mlir" not in modules


def test_every_public_name_exists():
    assert all(getattr(iree_spv, name) for name in iree_spv.__all__)
    with pytest.raises(AttributeError):
        _ = iree_spv.compyle
