"""What a test needs from the machine. A lack skips the test, except in CI, where it fails it."""

import importlib
import importlib.util
import os
import shutil

import pytest

from tools import drivers


def require(found, what):
    """Return `found` if it is true."""
    if found:
        return found
    message = f"{what} is missing; tools/test installs it, and PyTorch only with CI=true"
    if os.environ.get("CI"):
        pytest.fail(message, pytrace=False)
    pytest.skip(message, allow_module_level=True)


def module(name):
    """An oracle or a peer, such as `iree.compiler.ir` or `onnxruntime`."""
    require(importlib.util.find_spec(name.partition(".")[0]), f"the Python package {name}")
    return importlib.import_module(name)


def program(name):
    """The path of a program, such as `iree-run-module` or `cc`."""
    return require(shutil.which(name), f"the program {name}")


def driver(name):
    """The path of the ICD file of a driver in `tools.drivers.NAMES`."""
    return str(require(drivers.find(name), f"the driver {name}"))
