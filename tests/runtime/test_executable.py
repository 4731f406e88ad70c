import gc
import re
import sys
import tracemalloc
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace

import numpy as np
import pytest
from numpy.testing import assert_array_equal

from iree_spv.dtypes import DType
from iree_spv.errors import DeviceError, InputError
from iree_spv.runtime import DeviceArray, Executable, lifetime, memory, open_device, vk
from iree_spv.target import MatrixShape
from tests.support import needs
from tests.support.handmade import add_shader, chain, chain_case


@pytest.fixture(params=[False, True], ids=["direct", "staged"])
def either(request, driver):
    return open_device(needs.driver(driver), staging=request.param)


def test_any_array_layout_and_arrays_on_the_device(either, monkeypatch):
    monkeypatch.setattr(lifetime, "_STAGING_BYTES", 96)  # Uploads then go in pieces.
    (x, y), expected = chain_case()
    shader = add_shader(subgroup_size=either.target.subgroup_size)
    with Executable(either, chain(shader=shader)) as executable:
        executable.poison()
        first = executable.run([np.asfortranarray(x), y.astype(">f4")])
        resident = executable.run([DeviceArray.from_numpy(either, x), y], on_device=True)
        assert_array_equal(executable.run(resident)[1], expected[0] + expected[1])
        seconds = executable.profile([y, x])
    assert_array_equal(first, expected)
    assert_array_equal([np.asarray(array) for array in resident], expected)
    assert len(seconds) == 6 and min(seconds) > 0


def test_a_loop_on_the_device_neither_allocates_nor_records(either, calls):
    inputs, _ = chain_case()
    arrays = [DeviceArray.from_numpy(either, it) for it in inputs]
    with Executable(either, chain()) as executable:
        kept, first = executable.run(arrays, on_device=True), executable.run(inputs)
        for turn in range(12):
            if turn == 6:
                calls.clear()
            arrays, inputs = executable.run(arrays, on_device=True), executable.run(inputs)
            executable.run([arrays[0], inputs[1]])
        assert [it for it in calls if re.match("vk(Create|Allocate|Begin)", it)] == []
        fresh = [DeviceArray.from_numpy(either, it) for it in inputs]
        calls.clear()
        executable.run(fresh)
        assert "vkCmdDispatch" not in calls
    assert_array_equal(arrays, inputs)
    assert_array_equal(kept, first)  # A buffer is reused only when its array is gone.


def test_staging_keeps_a_block_of_each_memory_type(monkeypatch, calls):
    def of_any_type(memory_type, size):
        block = new_block(0, size)
        block.memory_type = memory_type
        return block

    with open_device(needs.driver("swiftshader"), staging=True, robust=True) as device:
        new_block, uses = device.allocator._new_block, ["device", "upload", "download"]
        monkeypatch.setattr(memory, "memory_types", lambda *given: [uses.index(given[2])])
        monkeypatch.setattr(device.allocator, "_new_block", of_any_type)
        for k in range(5):
            assert DeviceArray.from_numpy(device, np.full(9, k)).numpy()[8] == k
    assert calls.count("vkAllocateMemory") == 3


def test_threads_share_programs_and_the_queue(either):
    executables = [Executable(either, chain()) for _ in range(2)]

    def call(seed):
        inputs, expected = chain_case(seed=seed)
        assert_array_equal(executables[seed % 2].run(inputs, on_device=seed % 3 == 0), expected)

    with ThreadPoolExecutor(4) as threads:
        list(threads.map(call, range(40)))


def test_poison_shows_what_is_not_written(swiftshader):
    executable = Executable(swiftshader, replace(chain(), dispatches=()))
    executable.poison()
    assert np.isnan(executable.run(chain_case()[0])).all()


def test_wrong_inputs_and_closed_programs(swiftshader):
    (x, y), _ = chain_case()
    with Executable(swiftshader, chain()) as executable:
        for inputs in ([x], [x, y.ravel()], [x, y.astype(np.int32)], [x, None]):
            with pytest.raises(InputError):
                executable.run(inputs)
    with pytest.raises(DeviceError, match="closed"):
        executable.run([x, y])


def test_every_lack_is_named(swiftshader):
    shader = add_shader(
        subgroup_size=8,
        shared_bytes=2**20,
        features=frozenset({"float16"}),
        matrix_shapes=(MatrixShape(8, 8, 8, DType.f16, DType.f32),),
    )
    with pytest.raises(DeviceError, match=r"float16.*8x8x8.*subgroups of 8.*shared memory"):
        Executable(swiftshader, chain(shader=shader))


def test_loops_are_capped_only_where_the_target_says(device):
    ones = np.ones((1, 8), np.float32)
    executable = Executable(device, chain(8, add_shader(trips=70000)))
    finished = executable.run([ones, ones])[1][0, 0] == 70001
    assert finished or device.target.max_loop_trips == 65535


@pytest.mark.parametrize(
    ("function", "result", "message"),
    [
        ("vkAllocateMemory", -2, "smaller batch"),
        ("vkCreateComputePipelines", -1, "out of host memory"),
        ("vkQueueSubmit", -4, "was lost"),
    ],
)
def test_failures_leak_nothing_and_allow_a_new_start(monkeypatch, function, result, message):
    def open_private():
        return open_device(needs.driver("swiftshader"), robust=True)

    def failing(name, *arguments):
        return vk.check(result, name) if name == function else call(name, *arguments)

    call, (inputs, expected) = vk.call, chain_case()
    open_private().close()
    with open_private() as device:
        with monkeypatch.context() as patch, pytest.raises(DeviceError, match=message):
            patch.setattr(vk, "call", failing)
            with Executable(device, chain()) as executable:
                executable.run(inputs)
        assert not device.lifetimes
        assert_array_equal(Executable(open_private(), chain()).run(inputs), expected)


@pytest.mark.parametrize("function", ["vkQueueSubmit", "vkWaitForFences"])
def test_ctrl_c_leaves_the_program_usable(swiftshader, monkeypatch, function):
    def interrupted(name, *arguments):
        if name == function:
            patch.undo()
            raise KeyboardInterrupt
        return call(name, *arguments)

    call, ones = vk.call, np.ones((1, 8), np.float32)
    executable = Executable(swiftshader, chain(8, add_shader(trips=10**6)))
    with monkeypatch.context() as patch, pytest.raises(KeyboardInterrupt):
        patch.setattr(vk, "call", interrupted)
        executable.run([ones, 0 * ones])
    assert_array_equal(executable.run([ones, ones])[1], ones + 10**6)


def test_nothing_is_destroyed_under_work_whose_wait_failed(swiftshader, monkeypatch):
    def failing(name, *arguments):
        return vk.check(-1, name) if name == "vkWaitForFences" else call(name, *arguments)

    call, executable = vk.call, Executable(swiftshader, chain())
    with monkeypatch.context() as patch:
        patch.setattr(vk, "call", failing)
        with pytest.raises(DeviceError, match="out of host memory"):
            executable.run(chain_case()[0])
        executable.close()
    assert executable._lifetime in swiftshader.abandoned
    executable._lifetime.release(wait=True)
    assert executable._lifetime not in swiftshader.lifetimes


def test_calls_and_cycles_leave_memory_flat():
    inputs, _ = chain_case()
    with open_device(needs.driver("swiftshader"), robust=True) as device:
        held = []
        tracemalloc.start()
        for _ in range(3):
            for _ in range(10):
                Executable(device, chain()).run(inputs, on_device=True)
            # Two caches of bounded size, which fill more or less by what ran before.
            sys._clear_type_cache()
            lifetime._submission.cache_clear()
            gc.collect()
            held.append(tracemalloc.get_traced_memory()[0])
        tracemalloc.stop()
        assert held[2] - held[1] < 20_000
        assert not device.lifetimes
        assert [block.gaps for block in device.allocator.blocks] == [[(0, 2**20)]]


def test_many_arrays_share_few_allocations(swiftshader):
    arrays = [DeviceArray.from_numpy(swiftshader, np.full(999, k, np.int16)) for k in range(600)]
    del arrays[::2]
    fillers = [DeviceArray.from_numpy(swiftshader, np.zeros(k, np.int8)) for k in range(300)]
    assert len({array.buffer.block for array in arrays + fillers}) < 10
    assert all((array.numpy() == 2 * k + 1).all() for k, array in enumerate(arrays))


def test_memory_types_of_a_discrete_gpu():
    flags = [0, 1 | 0x20, 1 | 2 | 4, 1, 2 | 4, 2 | 4 | 8]
    uses = ("device", "upload", "download")
    chosen = [memory.memory_types(flags, 63, use, discrete=True) for use in uses]
    assert chosen == [[3, 2], [4, 5, 2], [5, 4, 2]]


def test_an_integrated_gpu_goes_on_when_its_local_heap_is_full(monkeypatch):
    def only_the_second_type(memory_type, size):
        vk.check(0 if memory_type else vk.ERROR_OUT_OF_DEVICE_MEMORY, "vkAllocateMemory")
        block = new_block(0, size)
        block.memory_type = memory_type
        return block

    assert memory.memory_types([1, 2 | 4], 3, "device", discrete=False) == [0, 1]
    inputs, expected = chain_case()
    open_device(needs.driver("swiftshader"), robust=True).close()
    with open_device(needs.driver("swiftshader"), robust=True) as device:
        new_block = device.allocator._new_block
        monkeypatch.setattr(memory, "memory_types", lambda *_: [0, 1])
        monkeypatch.setattr(device.allocator, "_new_block", only_the_second_type)
        assert_array_equal(Executable(device, chain()).run(inputs), expected)
        assert [block.memory_type for block in device.allocator.blocks] == [1]


def test_repeated_runs_are_timed_and_leave_the_program_usable(either):
    inputs, expected = chain_case()
    with Executable(either, chain()) as executable:
        assert executable.device_seconds(inputs, repeats=3) > 0
        assert_array_equal(executable.run(inputs)[0], expected[0])
