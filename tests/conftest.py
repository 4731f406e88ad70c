"""Devices as fixtures, the programs that tests find on PATH, and the `exhaustive` marker."""

import functools
import os
import signal
import sys
import tempfile
from pathlib import Path

import pytest
from hypothesis import settings

from iree_spv.errors import ToolError
from iree_spv.ir import verify
from tests.support import needs
from tools import drivers

settings.register_profile("seeded", derandomize=True, deadline=None, database=None)
settings.load_profile("seeded")


def pytest_addoption(parser):
    parser.addoption("--exhaustive", action="store_true", help="also run the long sweeps")


def pytest_configure(config):
    config.addinivalue_line("markers", "exhaustive: a long sweep, run only with --exhaustive")
    # conda-forge's spirv-tools come first: Debian's do not know cooperative matrices.
    folders = [Path(sys.executable).parent, drivers.MESA / "bin", os.environ["PATH"]]
    os.environ["PATH"] = os.pathsep.join(map(str, folders))
    os.environ[verify.VARIABLE] = "1"
    # Fixtures that outlive a test must not reach the user's cache either.
    cache = tempfile.TemporaryDirectory(prefix="cache-")
    config.add_cleanup(cache.cleanup)
    os.environ["XDG_CACHE_HOME"] = cache.name
    # A shell starts its background jobs with Ctrl-C ignored, and some tests send one.
    signal.signal(signal.SIGINT, signal.default_int_handler)
    drivers.preload()


def pytest_collection_modifyitems(config, items):
    if not config.getoption("--exhaustive"):
        config.hook.pytest_deselected(items=[t for t in items if "exhaustive" in t.keywords])
        items[:] = [test for test in items if "exhaustive" not in test.keywords]


@pytest.hookimpl(wrapper=True)
def pytest_runtest_call():
    """Any test that compiles for matrix units needs spirv-tools that know them."""
    try:
        return (yield)
    except ToolError as error:
        needs.require("matrix units" not in str(error), "spirv-tools with cooperative matrices")
        raise


@pytest.fixture(autouse=True)
def cache_home(monkeypatch):
    """Each test begins with an empty cache of its own."""
    with tempfile.TemporaryDirectory(prefix="cache-", ignore_cleanup_errors=True) as folder:
        monkeypatch.setenv("XDG_CACHE_HOME", folder)
        yield Path(folder)


@pytest.fixture(scope="session")
def open_driver():
    """A function from a driver's name to its device, which the whole run shares."""

    @functools.cache
    def open_once(name):
        from iree_spv.runtime import open_device

        return open_device(needs.driver(name))

    return open_once


@pytest.fixture(scope="session", params=drivers.NAMES)
def driver(request):
    """The name of each driver in turn."""
    return request.param


@pytest.fixture(scope="session")
def device(open_driver, driver):
    """Each driver's device in turn."""
    return open_driver(driver)


@pytest.fixture(scope="session")
def swiftshader(open_driver):
    return open_driver("swiftshader")


@pytest.fixture(scope="session")
def lavapipe(open_driver):
    """conda-forge's lavapipe: the driver with cooperative matrices."""
    return open_driver("lavapipe")


@pytest.fixture(scope="session")
def agent(tmp_path_factory):
    """The path of spv-agent, built as the manual says."""
    from tests.support import agents

    return agents.build(tmp_path_factory.mktemp("an agent é"))


@pytest.fixture
def calls(monkeypatch):
    """The names of the Vulkan functions that are called, in order."""
    from iree_spv.runtime import vk

    def noting(name, *arguments):
        names.append(name)
        return call(name, *arguments)

    call, names = vk.call, []
    monkeypatch.setattr(vk, "call", noting)
    return names
