"""Builds and runs C and C++ programs that use Vulkan."""

import os
import subprocess
from pathlib import Path

from tests.support import needs
from tools import drivers

STRICT = ["-Wall", "-Wextra", "-pedantic", "-Werror"]


def build(program, *arguments, folder=None):
    """Runs a compiler, or CMake."""
    headers = (root / "usr/include/vulkan/vulkan.h" for root in (Path("/"), drivers.DEBIAN))
    needs.require(any(map(Path.exists, headers)), "libvulkan-dev")
    command = [needs.program(program), *arguments]
    done = subprocess.run(command, cwd=folder, capture_output=True, text=True)
    assert done.returncode == 0, done.stdout + done.stderr


def on_driver(name):
    """The environment of a program that sees one software driver, under the validation layer."""
    files = dict.fromkeys(("VK_ICD_FILENAMES", "VK_DRIVER_FILES"), needs.driver(name))
    return os.environ | drivers.validation_settings(name) | files


def run(command, environment):
    done = subprocess.run(command, env=environment, capture_output=True, text=True)
    output = drivers.FALSE_ALARM.sub("", done.stdout + done.stderr)
    assert not any(mark in output for mark in ("VUID-", "SYNC-HAZARD", "Validation ")), output
    return done
