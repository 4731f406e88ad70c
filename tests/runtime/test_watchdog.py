"""Long work is cut into submissions that a GPU's watchdog lets finish."""

import math
from dataclasses import replace
from random import Random

import numpy as np
import pytest
from numpy.testing import assert_array_equal

from iree_spv.bundle.slabs import WORK_PER_CORE, slabs
from iree_spv.compiler import compile_graph
from iree_spv.reference import evaluate
from iree_spv.runtime import DeviceArray, Executable, vk
from tests.support import kernels
from tests.support.handmade import chain, chain_case


@pytest.mark.parametrize("count", [(1000, 1, 1), (7, 61, 3), (2, 3, 97)])
def test_slabs_keep_the_budget_and_have_each_workgroup_once(count):
    dispatch = replace(chain().dispatches[0], workgroup_count=count, flops=10**13)
    parts, launched = slabs(dispatch, 10, 10**12), np.zeros(count, int)
    for part in parts:
        launched[tuple(map(slice, part.base, np.add(part.base, part.count)))] += 1
    assert (launched == 1).all() and 10 < len(parts) < 14
    assert max(part.work for part in parts) <= 10**12


def test_what_cutting_would_not_speed_up_or_might_break_stays_whole():
    dispatch = replace(chain().dispatches[0], workgroup_count=(8, 1, 1), flops=10**13)
    assert len(slabs(dispatch, 10, WORK_PER_CORE)) == 1
    assert len(slabs(replace(dispatch, workgroup_count=(999, 1, 1), flops=0), 10, 1)) == 1


def test_a_huge_dispatch_runs_in_several_submissions(device, monkeypatch, calls):
    graph = kernels.layer((24, 24), batch=2)
    inputs = kernels.inputs_for(graph)
    bundle = compile_graph(graph, replace(device.target, rules="gpu", cores=40))
    monkeypatch.setattr(device, "budget", sum(it.flops for it in bundle.dispatches) / 2)
    with Executable(device, bundle) as executable:
        executable.poison()
        calls.clear()
        assert_array_equal(executable.run(inputs), evaluate(graph, inputs))
    assert calls.count("vkQueueSubmit") > 2 and "vkCmdDispatchBase" in calls


@pytest.mark.parametrize(("budget", "submissions"), [(math.inf, 1), (1, 6)])
def test_many_dispatches_are_cut_between_them(swiftshader, monkeypatch, calls, budget, submissions):
    monkeypatch.setattr(swiftshader, "budget", budget)
    inputs, expected = chain_case()
    with Executable(swiftshader, chain()) as executable:
        for given in (inputs, inputs, [DeviceArray.from_numpy(swiftshader, it) for it in inputs]):
            executable.poison()
            calls.clear()
            assert_array_equal(executable.run(given), expected)
            assert calls.count("vkQueueSubmit") == submissions
        assert min(executable.profile(inputs)) > 0 < executable.device_seconds(inputs, 2)


@pytest.mark.parametrize("share", [math.inf, 0.4, 0.1])
def test_timestamps_are_compared_only_within_a_submission(swiftshader, monkeypatch, share):
    """This clock ticks once per dispatch command, and starts anywhere in each command buffer."""

    def with_that_clock(name, *arguments):
        result = call(name, *arguments)
        if name == "vkBeginCommandBuffer":
            clocks[arguments[0]] = random.getrandbits(30)
        elif name.startswith("vkCmdDispatch"):
            clocks[arguments[0]] += 1
        elif name == "vkCmdWriteTimestamp":
            stamps[arguments[2:]] = clocks[arguments[0]]
        elif name == "vkGetQueryPoolResults":
            _, pool, first, count, _, ticks, *_ = arguments
            ticks[0:count] = [stamps[pool, first + k] for k in range(count)]
        return result

    call, clocks, stamps, random = vk.call, {}, {}, Random(0)
    monkeypatch.setattr(vk, "call", with_that_clock)
    monkeypatch.setattr(swiftshader, "budget", share * 10**9)
    long = tuple(replace(it, flops=10**9 * (k % 2)) for k, it in enumerate(chain().dispatches))
    counts = [len(slabs(it, swiftshader.target.cores, swiftshader.budget)) for it in long]
    tick, inputs = swiftshader.physical.limits.timestampPeriod * 1e-9, chain_case()[0]
    with Executable(swiftshader, replace(chain(), dispatches=long)) as executable:
        assert np.divide(executable.profile(inputs), tick) == pytest.approx(counts)
        assert executable.device_seconds(inputs, 3) / tick == pytest.approx(sum(counts))
