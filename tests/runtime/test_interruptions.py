"""Ctrl-C and forks, at the worst moments."""

import itertools
import os
import signal
import subprocess
import sys
import threading

import pytest
from numpy.testing import assert_array_equal

import iree_spv
from iree_spv.runtime import Executable, lifetime, open_device, vk
from tests.support import needs
from tests.support.handmade import chain, chain_case
from tests.support.programs import elementwise
from tools.drivers import ROOT


def open_private():
    return open_device(needs.driver("swiftshader"), robust=True)


def interrupt_at(number, work):
    """Whether `work` met Ctrl-C, at that line of those it runs in a Lifetime's constructor."""
    lines = itertools.count()

    def on_line(frame, event, _):
        if event == "line" and next(lines) == number:
            raise KeyboardInterrupt
        return on_line

    before = sys.gettrace()
    sys.settrace(
        lambda at, *_: on_line if at.f_code is lifetime.Lifetime.__init__.__code__ else None
    )
    try:
        work()
    except KeyboardInterrupt:
        return True
    finally:
        sys.settrace(before)
    return False


def test_ctrl_c_at_any_line_of_a_constructor_lets_the_device_close():
    inputs, _ = chain_case()
    for number in itertools.count():
        with open_private() as device:
            was_interrupted = interrupt_at(
                number, lambda: Executable(device, chain()).run(inputs, on_device=True)
            )
        assert device.handle is None and not device.lifetimes
        if not was_interrupted:
            break
    assert number > 10


def test_a_device_closes_only_after_interrupted_work_has_ended(monkeypatch):
    def interrupted(name, *arguments):
        if name == "vkWaitForFences" and is_running:
            if arguments[-1] == 0:
                return vk.TIMEOUT
            if is_running.pop() == "interrupt":
                raise KeyboardInterrupt
        assert not (is_running and name.startswith("vkDestroy")), name
        return call(name, *arguments)

    call, is_running = vk.call, ["wait", "interrupt"]
    with open_device(needs.driver("swiftshader"), staging=True, robust=True) as device:
        executable = Executable(device, chain())
        monkeypatch.setattr(vk, "call", interrupted)
        with pytest.raises(KeyboardInterrupt):
            executable.run(chain_case()[0], on_device=True)
    assert not is_running and not device.lifetimes


def test_ctrl_c_does_not_wait_for_the_drivers_compiler(monkeypatch):
    def compile_slowly(name, *arguments):
        if name == "vkCreateComputePipelines":
            if not next(calls):
                signal.pthread_kill(threading.main_thread().ident, signal.SIGINT)
            outcomes.append(may_end.wait(60))
        return call(name, *arguments)

    call, calls, may_end, outcomes = vk.call, itertools.count(), threading.Event(), []
    with monkeypatch.context() as patch, pytest.raises(KeyboardInterrupt), open_private() as device:
        patch.setattr(vk, "call", compile_slowly)
        Executable(device, chain())
    assert not outcomes and device.is_busy() and device.abandoned  # Nothing is destroyed under it.
    may_end.set()
    device.close()
    assert all(outcomes) and not device.lifetimes
    inputs, expected = chain_case()
    assert_array_equal(Executable(open_private(), chain()).run(inputs), expected)


STUCK_COMPILER = """
import os, signal, sys, threading
from iree_spv.cli.run import main
from iree_spv.runtime import vk
def stuck(name, *arguments, call=vk.call):
    if name == "vkCreateComputePipelines":
        signal.pthread_kill(threading.main_thread().ident, signal.SIGINT)
        threading.Event().wait()
    return call(name, *arguments)
vk.call = stuck
signal.signal(signal.SIGINT, signal.default_int_handler)
main(sys.argv[1:])
"""


def run_script(script, *words):
    command = [sys.executable, "-c", script, *words]
    return subprocess.run(command, cwd=ROOT, capture_output=True, text=True, timeout=120)


def test_a_command_ends_although_the_drivers_compiler_has_not(tmp_path):
    iree_spv.compile(elementwise(), target="swiftshader").save(tmp_path / "it")
    words = [tmp_path / "it", f"--device={needs.driver('swiftshader')}", *["--input=2x2xf32=1"] * 2]
    done = run_script(STUCK_COMPILER, *map(str, words))
    assert (done.returncode, done.stderr) == (130, "interrupted\n")


FORK = """
import os, signal, sys, threading
import numpy as np
import iree_spv
import iree_spv.api  # First, as when `compile` is first called.
import logging
from iree_spv import compiler, ops
from iree_spv.dtypes import DType
from iree_spv.ir import expr
from iree_spv.runtime import Executable

def compile():
    graph = ops.input((4,)) * float(np.random.rand())  # Never one that is cached.
    return iree_spv.compile(graph, device=sys.argv[2], target="swiftshader")

expr._recent = type("Table", (dict,), {})(expr._recent)  # Whose methods can be replaced.
program = compile()
work, owner, name = {
    "compile": (compile, compiler, "plan"),
    "build": (lambda: expr.const(np.random.rand(), DType.f32).dtype, expr._recent, "setdefault"),
    "call": (lambda: program(np.ones(4, "f")), Executable, "run"),
}[sys.argv[1]]
inside, forking, step = threading.Event(), threading.Event(), getattr(owner, name)

def pause(*arguments, **keywords):
    setattr(owner, name, step)
    inside.set()
    forking.wait()
    logging.getLogger("a user's")
    return step(*arguments, **keywords)

setattr(owner, name, pause)
threading.Thread(target=work).start()
assert inside.wait(60)
os.register_at_fork(before=threading.Timer(0.2, forking.set).start)  # Once the fork waits.
signal.alarm(60)
if not os.fork():
    signal.alarm(60)
    try:
        print(work(), flush=True)
    except iree_spv.Error as error:
        print(error, flush=True)
    program.close()
    os._exit(0)
sys.exit(os.wait()[1])
"""


@pytest.mark.skipif(not hasattr(os, "fork"), reason="this system does not fork")
@pytest.mark.parametrize(
    ("work", "outcome"), [("compile", "<Program"), ("build", "f32"), ("call", '"spawn"')]
)
def test_a_child_forked_beside_a_busy_thread_does_not_hang(work, outcome):
    done = run_script(FORK, work, needs.driver("swiftshader"))
    assert done.returncode == 0 and outcome in done.stdout, done.stderr
