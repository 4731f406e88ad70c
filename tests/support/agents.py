"""spv-agent as a child process of the tests, and shell scripts that stand in for ssh."""

import shlex

from click.testing import CliRunner

from iree_spv.cli import run
from tests.support import c_programs, needs
from tools import drivers


def write(folder):
    done = CliRunner().invoke(run.main, ["--write-agent", str(folder)])
    assert done.exit_code == 0, done.output
    return folder


def build(folder):
    source = write(folder / "source")
    flags = ["-DCMAKE_BUILD_TYPE=Debug", f"-DCMAKE_C_FLAGS={' '.join(c_programs.STRICT)}"]
    c_programs.build("cmake", "-S", source, "-B", folder / "build", *flags)
    c_programs.build("cmake", "--build", folder / "build")
    return folder / "build" / "spv-agent"


def command(program, driver="swiftshader", validate=False):
    """For an agent that sees just this driver, whatever the host does."""
    settings = dict.fromkeys(("VK_DRIVER_FILES", "VK_ICD_FILENAMES"), needs.driver(driver))
    settings |= drivers.validation_settings(driver) if validate else {}
    return shlex.join(["env", *(f"{key}={it}" for key, it in settings.items()), str(program)])


def script(path, text):
    path.write_text(text)
    return shlex.join(["sh", str(path)])
