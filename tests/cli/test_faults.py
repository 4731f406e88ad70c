"""Faults of the machine, met by real processes: one message with the remedy, and no damage."""

import os
import shutil
import signal
import subprocess
import sys
from pathlib import Path

import pytest

from iree_spv.bundle import storage
from tests.support import needs
from tests.support.handmade import add_shader, chain
from tools.drivers import ROOT

RUN = ["run", "bundle", "--input=8x8xf32=1", "--input=8x8xf32=2", "--output=@y.npy", "--output="]
COMPILE = ["compile", ROOT / "tests/cases/exported_cnn.mlir", "-o", "bundle"]
COMPILE += ["--target=vulkan-baseline"]
FAIL = """
call = vk.call
def failing(name, *arguments):
    if name != "{0}":
        return call(name, *arguments)
    call("vkDeviceWaitIdle", arguments[0])  # A device that is really lost does no more work.
    vk.check({1}, name)
vk.call = failing
"""
# Only from the first write on: drivers keep their own memory in files too.
SMALL_DISK = """
from resource import RLIMIT_FSIZE, setrlimit
def shrink(event, details):
    if event == "open" and details[1] in ("w", "x"):
        setrlimit(RLIMIT_FSIZE, (200, 200))
sys.addaudithook(shrink)
"""
NO_TOOLS = "os.environ['PATH'] = sys.prefix = sys.executable = '/absent/bin'"
BROKEN_DRIVER = "os.environ['VK_DRIVER_FILES'] = os.path.abspath('driver.json')"
ANNOUNCE_WAIT = """
import signal
signal.signal(signal.SIGINT, signal.default_int_handler)
call = vk.call
vk.call = lambda name, *rest: (name == "vkWaitForFences" and print(flush=True)) or call(name, *rest)
"""


@pytest.fixture(autouse=True)
def folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("VK_DRIVER_FILES", needs.driver("swiftshader"))
    storage.save(chain(), "bundle")
    Path("y.npy").write_text("an earlier result")
    shutil.copy("y.npy", "broken.so")
    icd = '"ICD": {"library_path": "./broken.so", "api_version": "1.3.0"}'
    Path("driver.json").write_text(f'{{"file_format_version": "1.0.0", {icd}}}')


def files():
    return {path: path.is_file() and path.read_bytes() for path in Path().rglob("*")}


def python(script, *arguments):
    command = [sys.executable, "-B", "-c", script, *arguments]
    return subprocess.Popen(command, text=True, stdout=subprocess.PIPE, stderr=subprocess.PIPE)


def start(fault, command, *arguments):
    imports = f"import os, sys; from iree_spv.runtime import vk; from iree_spv.cli import {command}"
    return python(f"{imports}\n{fault}\n{command}.main()", *arguments)


def outcome(process):
    try:
        complaint = process.communicate(timeout=60)[1]
    finally:
        process.kill()
    return process.returncode, complaint


@pytest.mark.parametrize(
    ("fault", "line", "cause", "remedy"),
    [
        ("vk._loader_candidates = list", RUN, "no Vulkan loader", "install libvulkan1"),
        (BROKEN_DRIVER, RUN, "broken.so: file too short", "name a working driver"),
        (NO_TOOLS, COMPILE, "spirv-as was not found", "install spirv-tools"),
        (FAIL.format("vkAllocateMemory", -2), RUN, "out of device memory", "smaller batch"),
        (FAIL.format("vkWaitForFences", -4), RUN, "device was lost", "load the program again"),
        (SMALL_DISK, RUN, "cannot write y.npy", "make room"),
        (SMALL_DISK, COMPILE, "cannot write a bundle", "make room"),
    ],
    ids=["loader", "driver", "tools", "memory", "lost", "disk-run", "disk-compile"],
)
def test_one_message_and_no_damage(fault, line, cause, remedy):
    before = files()
    status, complaint = outcome(start(fault, *line))
    assert status == 1 and complaint.count("\n") == 1, complaint
    assert cause in complaint and remedy in complaint
    assert files() == before


def test_a_cut_off_bundle():
    os.truncate("bundle/weights.bin", 100)
    status, complaint = outcome(start("", *RUN))
    assert status == 1 and complaint.endswith(
        "altered. Copy it again, or compile to a new folder\n"
    )
    assert Path("y.npy").read_text() == "an earlier result"


@pytest.mark.parametrize("name", ["swiftshader", "lavapipe"])
def test_ctrl_c_does_not_wait_for_a_long_dispatch(name, monkeypatch):
    monkeypatch.setenv("VK_DRIVER_FILES", needs.driver(name))
    storage.save(chain(shader=add_shader(trips=2**32 - 1)), "bundle")
    before, process = files(), start(ANNOUNCE_WAIT, *RUN)
    for _ in range(3):
        process.stdout.readline()
    process.send_signal(signal.SIGINT)
    assert outcome(process) == (130, "interrupted\n")
    assert files() == before


def test_a_forked_child_is_refused_and_the_parent_goes_on(driver, monkeypatch):
    monkeypatch.setenv("VK_DRIVER_FILES", needs.driver(driver))
    script = """
import os, signal, sys, numpy, iree_spv
from iree_spv.runtime import open_device
program, ones = iree_spv.load("bundle"), numpy.ones((8, 8), "f4")
program(ones, ones)
if os.fork() == 0:
    signal.alarm(30)
    for attempt in (lambda: program(ones, ones), lambda: open_device(robust=True)):
        try:
            attempt()
        except iree_spv.Error as error:
            print(error, file=sys.stderr, flush=True)
    program.close()
    os._exit(0)
assert os.wait()[1] == 0 and (program(ones, ones)[1] == 2).all()
"""
    status, complaint = outcome(python(script))
    assert status == 0 and complaint.count('with the "spawn" method\n') == 2, complaint
