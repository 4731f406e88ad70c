"""The manual's examples run, its links lead somewhere, and it names every flag."""

import importlib
import re
import tomllib
from pathlib import Path

import numpy as np
import pytest

from tests.support import c_programs, needs

ROOT = Path(__file__).parent.parent
PAGES = sorted([*ROOT.glob("*.md"), *ROOT.glob("docs/*.md")])
BLOCK = re.compile(r"^```python\n(.*?)^```$", re.MULTILINE | re.DOTALL)
COMMANDS = tomllib.loads((ROOT / "pyproject.toml").read_text())["project"]["scripts"]


@pytest.mark.parametrize(
    "page", [page for page in PAGES if BLOCK.search(page.read_text())], ids=lambda page: page.name
)
def test_python_examples_run(page, tmp_path, monkeypatch):
    """A page's blocks run in order, in one namespace, in a scratch folder."""
    if "import torch" in page.read_text():
        needs.module("torch")
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("VK_DRIVER_FILES", needs.driver("swiftshader"))
    text, namespace = page.read_text(), {"__name__": "__main__"}
    for block in BLOCK.finditer(text):
        blank_lines = "\n" * text.count("\n", 0, block.start(1))  # So tracebacks show the page.
        exec(compile(blank_lines + block[1], page, "exec"), namespace)
    if "```cpp" in text:
        run_the_cpp_program(text, namespace)


def run_the_cpp_program(text, namespace):
    """The page's files and commands, on the `frame` that its Python has run `module` on."""
    blocks = dict(re.findall(r"^```(\w+)\n(.*?)^```$", text, re.MULTILINE | re.DOTALL))
    Path("main.cpp").write_text(blocks["cpp"])
    Path("CMakeLists.txt").write_text(blocks["cmake"])
    needs.program("cmake")
    done = c_programs.run(["bash", "-ec", blocks["sh"]], c_programs.on_driver("swiftshader"))
    assert done.returncode == 0, done.stdout + done.stderr
    expected = namespace["module"](namespace["frame"]).numpy().ravel()
    assert np.abs(np.fromfile("out.rgba", np.uint8).astype(int) - expected).max() <= 1


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_links_lead_to_files(page):
    prose = re.sub(r"```.*?```|`[^`\n]*`", "", page.read_text(), flags=re.DOTALL)
    links = re.findall(r"\]\(([^):#]+)(?:#[^)]*)?\)", prose)
    assert [link for link in links if not (page.parent / link).exists()] == []


@pytest.mark.parametrize("name", COMMANDS)
def test_every_flag_is_in_the_manual(name):
    manual = "".join(page.read_text() for page in PAGES)
    command = importlib.import_module(COMMANDS[name].partition(":")[0]).main
    flags = [option.opts for option in command.params if option.opts[0].startswith("-")]
    assert [opts for opts in flags if not any(flag in manual for flag in opts)] == []
