"""A software driver compiles shaders while the compiler makes later ones."""

import gc
import threading

import numpy as np
import pytest

import iree_spv
from iree_spv import Dim, compiler, ops
from iree_spv.errors import DeviceError, LimitError
from iree_spv.runtime import pipelines
from iree_spv.runtime.precompiler import Precompiler
from tests.support import needs

IMAGE = np.arange(24, dtype=np.float32).reshape(3, 8)


def doubled(rows=3):
    return ops.mul(ops.input((rows, 8), "f32"), 2.0)


@pytest.fixture
def then(monkeypatch):
    """Linking waits until the driver has had a shader, and first calls what the list holds."""
    has_compiled, actions = threading.Event(), []
    compile_one, link = Precompiler._compile, compiler.link

    def noting(*arguments):
        try:
            return compile_one(*arguments)
        finally:
            has_compiled.set()

    def waiting(*arguments, **options):
        assert has_compiled.wait(600)
        for action in actions:
            action()
        return link(*arguments, **options)

    monkeypatch.setattr(Precompiler, "_compile", noting)
    monkeypatch.setattr(compiler, "link", waiting)
    return actions


@pytest.mark.parametrize("rows", [3, Dim(1, 5)], ids=["fixed", "range"])
def test_the_first_call_takes_the_pipeline_that_is_there(device, then, calls, rows):
    threads = set(threading.enumerate())
    program = iree_spv.compile(doubled(rows), device=device)
    assert set(threading.enumerate()) <= threads
    assert calls.count("vkCreateComputePipelines") == 1
    assert calls.count("vkCmdDispatch") == (device.target.rules == "lavapipe")
    np.testing.assert_array_equal(program(IMAGE), 2 * IMAGE)
    program.close()
    assert calls.count("vkCreateComputePipelines") == 1 <= calls.count("vkDestroyPipeline")


def test_a_program_that_is_never_called_releases_its_pipelines(swiftshader, then):
    before = set(swiftshader.lifetimes)
    program = iree_spv.compile(doubled(), device=swiftshader)
    assert swiftshader.lifetimes - before
    del program
    gc.collect()
    assert not swiftshader.lifetimes - before


def test_another_device_compiles_its_own(lavapipe, then, calls):
    program = iree_spv.compile(doubled(), device=lavapipe)
    program._device = iree_spv.open_device(needs.driver("lavapipe"), robust=True)
    np.testing.assert_array_equal(program(IMAGE), 2 * IMAGE)
    assert calls.count("vkCreateComputePipelines") == 2


def test_a_named_target_touches_no_device(calls, tmp_path):
    iree_spv.compile(doubled(), target="swiftshader").save(tmp_path)
    assert not any(name.startswith("vkCreate") for name in calls)


@pytest.mark.parametrize("error", [KeyboardInterrupt, LimitError])
def test_a_compilation_that_ends_early_leaves_nothing(swiftshader, then, error):
    def fail():
        raise error

    then.append(fail)
    threads, before = set(threading.enumerate()), set(swiftshader.lifetimes)
    with pytest.raises(error):
        iree_spv.compile(doubled(), device=swiftshader)
    for thread in set(threading.enumerate()) - threads:
        assert error is KeyboardInterrupt
        thread.join()
    gc.collect()
    assert not swiftshader.lifetimes - before


def test_the_first_call_reports_what_the_driver_refuses(swiftshader, then, monkeypatch):
    def refuse(*_, **__):
        raise DeviceError("no memory")

    monkeypatch.setattr(pipelines, "create_pipeline", refuse)
    program = iree_spv.compile(doubled(), device=swiftshader)
    with pytest.raises(DeviceError, match="no memory"):
        program(IMAGE)
