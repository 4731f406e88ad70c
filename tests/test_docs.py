"""The manual's examples run, its links lead somewhere, and it names every flag.

A page's blocks run in a scratch folder that holds the reader's files, from `write_readers_files`:

    ```cpp main.cpp    is written to that file
    ```python          all run in order, in one namespace
    ```sh              then all run in order, in one shell, except those in CANNOT_RUN
    ```console         is a command after `$ `, and what it prints
"""

import importlib
import re
import shutil
import tomllib
from pathlib import Path

import numpy as np
import onnx.parser
import pytest

from tests.support import c_programs, needs

ROOT = Path(__file__).parent.parent
PAGES = sorted([*ROOT.glob("*.md"), *ROOT.glob("docs/*.md")])
BLOCK = re.compile(
    r"^```(?P<language>\w*) ?(?P<file>\S*)\n(?P<code>.*?)^```$", re.MULTILINE | re.DOTALL
)
COMMANDS = tomllib.loads((ROOT / "pyproject.toml").read_text())["project"]["scripts"]
RUNNABLE = ("python", "sh", "console")
# Shell blocks that begin so change the machine and need a network. So does the set-up with which
# every script of tools/ begins; tests/tools runs their programs.
CANNOT_RUN = ("sudo ", "pip install ", "tools/")

MODEL = """<ir_version: 10, opset_import: ["" : 21]>
    model (float[1, 1, 8, 8] x) => (float[1, 1, 7, 7] y) <float[1, 1, 2, 2] w = {1, 2, 3, 4}> {
        y = Conv(x, w)
    }"""
ADD = """func.func @add(%a: tensor<2x2xf32>, %b: tensor<2x2xf32>) -> tensor<2x2xf32> {
  %y = arith.addf %a, %b : tensor<2x2xf32>
  return %y : tensor<2x2xf32>
}"""
CONV = """func.func @conv(%x: tensor<1x15x15x32xf32>, %w: tensor<3x3x32x48xf32>,
    %start: tensor<1x13x13x48xf32>) -> tensor<1x13x13x48xf32> {
  %y = linalg.conv_2d_nhwc_hwcf ins(%x, %w : tensor<1x15x15x32xf32>, tensor<3x3x32x48xf32>)
      outs(%start : tensor<1x13x13x48xf32>) -> tensor<1x13x13x48xf32>
  return %y : tensor<1x13x13x48xf32>
}"""


def write_readers_files():
    onnx.save(onnx.parser.parse_model(MODEL), "model.onnx")
    np.ones(64, np.float32).tofile("x.bin")
    Path("add.mlir").write_text(ADD)
    Path("conv.mlir").write_text(CONV)
    shutil.copy(ROOT / "docs/vulkan_app.h", ".")
    for name in ("shaders", "tools"):
        Path(name).symlink_to(ROOT / name)


def examples(page, *languages):
    found = BLOCK.finditer(page.read_text())
    return [
        it for it in found if it["language"] in languages and not it["code"].startswith(CANNOT_RUN)
    ]


def shell(script):
    for program in re.findall(r"^(cmake|cc) ", script, re.MULTILINE):
        c_programs.build(program, "--version")  # Skips the test without it or Vulkan's headers.
    script = re.sub(r"--budget \d+", "--budget 2", script)
    # `set -e` would pass over a failure on the left of `&&`.
    command = ["bash", "-exc", script.replace(" && ", "\n")]
    done = c_programs.run(command, c_programs.on_driver("swiftshader"))
    assert done.returncode == 0, done.stdout + done.stderr
    return done.stdout


@pytest.mark.parametrize(
    "page", [page for page in PAGES if examples(page, *RUNNABLE)], ids=lambda page: page.name
)
def test_examples_run(page, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("VK_DRIVER_FILES", needs.driver("swiftshader"))
    write_readers_files()
    text, namespace = page.read_text(), {"__name__": "__main__"}
    for block in BLOCK.finditer(text):
        if block["file"]:
            Path(block["file"]).write_text(block["code"])
    for block in examples(page, "python"):
        if "import torch" in block["code"]:
            needs.module("torch").manual_seed(0)
        # So that tracebacks show the page's lines.
        blank_lines = "\n" * text.count("\n", 0, block.start("code"))
        exec(compile(blank_lines + block["code"], page, "exec"), namespace)
    shell("".join(block["code"] for block in examples(page, "sh")))
    for block in examples(page, "console"):
        command, printed = block["code"].removeprefix("$ ").split("\n", 1)
        assert shell(command) == printed
    if page.name == "guide.md":
        check_the_guides_pictures(namespace["net"], namespace["photo"])


def check_the_guides_pictures(net, photo):
    """What the command and the application wrote is what PyTorch makes of the photo."""
    import PIL.Image
    import torch

    image = torch.tensor(np.array(photo)[..., :3] / 255, dtype=torch.float32).permute(2, 0, 1)
    expected = (net(image).permute(1, 2, 0).detach().numpy() * 255).clip(0, 255)
    assert np.ptp(expected, axis=(0, 1)).max() > 20
    from_c = np.fromfile("filtered.rgba", np.uint8).reshape(*expected.shape[:2], 4)
    for pixels in (from_c, np.array(PIL.Image.open("filtered.png"))):
        assert np.abs(pixels[..., :3] - expected).max() <= 1


def prose(page):
    return BLOCK.sub("", page.read_text())


def anchors(page):
    titles = re.findall(r"^#+ (.*)", prose(page), re.MULTILINE)
    return {re.sub(r"[^\w -]", "", title.lower()).replace(" ", "-") for title in titles}


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_links_lead_to_files_and_headings(page):
    links = re.findall(r"\]\(([^):#]*)(?:#([^)]*))?\)", re.sub(r"`[^`\n]*`", "", prose(page)))
    for file, anchor in links:
        target = page.parent / (file or page.name)
        assert target.exists(), file
        assert not anchor or anchor in anchors(target), f"{file}#{anchor}"


@pytest.mark.parametrize("name", COMMANDS)
def test_every_flag_is_in_the_manual(name):
    manual = "".join(page.read_text() for page in PAGES)
    command = importlib.import_module(COMMANDS[name].partition(":")[0]).main
    flags = [option.opts for option in command.params if option.opts[0].startswith("-")]
    assert [opts for opts in flags if not any(flag in manual for flag in opts)] == []
