"""Forks that help to choose schedules and to make shaders change nothing but the time."""

import os
import threading

import numpy as np
import pytest

import iree_spv
from iree_spv import assembler, forks, ops, planner, spirv
from iree_spv.errors import LimitError

pytestmark = pytest.mark.skipif(not forks.can_fork(), reason="this system does not fork")


def shaders():
    x = ops.input((1, 4, 8, 8))
    for channels in (8, 12, 16, 20):
        x = ops.relu(ops.conv2d(x, np.ones((channels, x.shape[1], 1, 1), np.float32)))
    program = iree_spv.compile(x, target="vulkan-baseline", cache=False)
    return [(it.name, it.assembly, it.spirv) for it in program._bundle.shaders]


@pytest.fixture
def helped(monkeypatch):
    """Lets each dispatch and each kernel go to a fork, and gives the forks."""
    made = []

    class Awaited(forks.Fork):
        def __init__(self, *arguments):
            super().__init__(*arguments)
            made.append(self)
            assert self.pipe.poll(60)

    def start():
        monkeypatch.setattr(forks, "Fork", Awaited)
        for module in (assembler, planner):
            monkeypatch.setattr(module, "idle_cores", lambda: 2)
            monkeypatch.setattr(module, "_WORTH_A_FORK", 1)
        return made

    return start


def with_emit(monkeypatch, before):
    emit = spirv.emit
    monkeypatch.setattr(
        spirv, "emit", lambda kernel, target: before(kernel) or emit(kernel, target)
    )


def test_forks_make_the_same_shaders_and_none_outlives_the_compilation(helped, monkeypatch):
    alone, made, own = shaders(), helped(), []
    with_emit(monkeypatch, own.append)
    ruled, rules = [], planner.rule_schedules

    def counted(*arguments):
        ruled.append(arguments)
        yield from rules(*arguments)

    monkeypatch.setattr(planner, "rule_schedules", counted)
    assert shaders() == alone
    assert len(own) < len(alone) == 4 > len(ruled)
    assert made and not any(it._process.is_alive() for it in made)


def test_the_work_of_a_fork_that_dies_or_cannot_start_is_still_done(helped, monkeypatch):
    alone, made, parent = shaders(), helped(), os.getpid()
    with_emit(monkeypatch, lambda _: os.getpid() != parent and os._exit(1))
    assert shaders() == alone and made

    def refuse():
        raise BlockingIOError

    monkeypatch.setattr(os, "fork", refuse)
    assert shaders() == alone


def test_the_first_kernel_s_fault_is_reported_whichever_process_meets_it(helped, monkeypatch):
    def refuse(kernel):
        raise LimitError(f"no {kernel.name}")

    first, made = shaders()[0][0], helped()
    with_emit(monkeypatch, refuse)
    with pytest.raises(LimitError, match=f"no {first}$"):
        shaders()
    assert made and not any(it._process.is_alive() for it in made)


def test_no_core_is_spare_beside_another_thread(monkeypatch):
    monkeypatch.setattr(os, "sched_getaffinity", lambda _: {0, 1})
    for threads, spare in ((1, 1), (2, 0)):
        monkeypatch.setattr(threading, "active_count", lambda n=threads: n)
        assert forks.spare_cores() == spare
