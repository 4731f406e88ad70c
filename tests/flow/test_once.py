"""What follows from the sizes alone runs once for each size, and is never stale."""

from dataclasses import replace

import numpy as np
import pytest
from click.testing import CliRunner
from numpy.testing import assert_allclose

import iree_spv
from iree_spv import Dim
from iree_spv.bundle import storage
from iree_spv.bundle.verify import verify
from iree_spv.cli import compile as spv_compile
from iree_spv.errors import BundleError
from iree_spv.runtime import Executable, executable
from tests.support import agents
from tests.support.fully_convolutional import Net, image
from tests.support.onnx_models import onnx, run_onnxruntime
from tests.support.positions import MODELS, with_positions

RANGE = [(Dim(2, 300, typical=40),)]
LENGTHS = (40, 40, 300, 2, 40, 300, 300)
SCAN = with_positions(MODELS["a scan"])


def assert_right(run, source, lengths=LENGTHS):
    for number, length in enumerate(lengths):
        x = image(length) + number
        assert_allclose(run(x), run_onnxruntime(source, [x])[0], 1e-3, 1e-3)


@pytest.fixture(scope="module")
def bundle(tmp_path_factory):
    folder = tmp_path_factory.mktemp("scan")
    iree_spv.compile(SCAN, target=["swiftshader", "vulkan-baseline"], shapes=RANGE).save(folder)
    return storage.load(folder)


@pytest.mark.parametrize("name", MODELS)
def test_a_call_has_none_of_it(swiftshader, name):
    source = with_positions(MODELS[name])
    program = iree_spv.compile(source, device=swiftshader, shapes=RANGE)
    assert_right(program, source)
    fixed = iree_spv.compile(source, device=swiftshader, shapes=[(40,)])
    assert len(program.profile(image(9))) == len(program.dispatches) <= len(fixed.dispatches)
    assert not any("Sin" in it.layers for it in program.dispatches)
    assert program._bundle.once > 0 == fixed._bundle.once


def test_cheap_arithmetic_stays_in_its_reader():
    source = with_positions("h = Add (r, unit)  q = Div (h, e)  y = Mul (x, q)")
    bundle = iree_spv.compile(source, target="swiftshader", shapes=RANGE)._bundle
    assert (len(bundle.dispatches), bundle.once) == (1, 0)


def test_what_is_too_large_to_keep_is_not():
    source = with_positions(MODELS["a matrix"])
    shapes = [(Dim(2, 4096, typical=4096),)]
    bundle = iree_spv.compile(source, target="swiftshader", shapes=shapes)._bundle
    assert 0 < sum(bundle.buffers[k].size_bytes for k in bundle.kept) < 2**20


@pytest.mark.parametrize("sizes_kept", [1, 16])
def test_it_runs_when_a_size_is_new_or_poisoned(
    bundle, swiftshader, calls, monkeypatch, sizes_kept
):
    monkeypatch.setattr(executable, "_SIZES_KEPT", sizes_kept)
    with Executable(swiftshader, bundle) as loaded:
        own = loaded.bundle

        def dispatches_recorded(length):
            calls.clear()
            assert_right(lambda x: loaded.run([x])[0], SCAN, [length])
            return calls.count("vkCmdDispatch")

        whole, again = len(own.dispatches), len(own.dispatches) * (sizes_kept == 1)
        assert [dispatches_recorded(n) for n in (40, 40, 7, 40)] == [whole, 0, whole, again]
        assert calls.clear() or dispatches_recorded(40) == 0 < calls.count("vkQueueSubmit") == 1
        loaded.poison()
        assert dispatches_recorded(40) == own.once == whole - 1


def test_an_interrupted_preparation_is_repeated(bundle, swiftshader, monkeypatch):
    def interrupted(*_, **__):
        raise KeyboardInterrupt

    with Executable(swiftshader, bundle) as loaded:
        loaded.poison()
        loaded._select(((40,),))
        with monkeypatch.context() as patch, pytest.raises(KeyboardInterrupt):
            patch.setattr(loaded._lifetime, "submit", interrupted)
            loaded.run([image(40)])
        assert_right(lambda x: loaded.run([x])[0], SCAN)


def test_every_variant_has_it_and_no_other_count_loads(bundle):
    assert all(it.once == len(it.dispatches) - 1 for it in bundle.variants)
    for once in (bundle.once - 1, bundle.once + 1, 99):
        with pytest.raises(BundleError, match="cannot run once"):
            verify(replace(bundle, ranges=replace(bundle.ranges, once=once)))


def test_an_agent_prepares_each_size(agent):
    with iree_spv.open_device(remote=agents.command(agent)) as device:
        program = iree_spv.compile(SCAN, device=device, shapes=RANGE)
        assert_right(program, SCAN)
        (seconds,) = program.profile(image(300))
        key = program._latest.executable._key
        with device.agent() as remote:
            assert seconds > 0 == sum(remote.profile(key)[:-1])
            assert_right(lambda _: remote.results(key, poisons=True)[0], SCAN, [300])


@pytest.mark.parametrize("is_remote", [False, True])
def test_patches_with_a_mask_of_ones(swiftshader, agent, is_remote):
    n = Net()
    ones = n.op("Expand", 1.0, n.op("Shape", "x"))
    weights = n.op("Conv", ones, np.ones((2, 2, 3, 3)), pads=[1] * 4)
    source = n.model(n.op("Div", n.conv("x", 2, 2), weights))
    place = {"remote": agents.command(agent)} if is_remote else {"device": swiftshader}
    program = iree_spv.compile(source, patch=(8, 8), **place)
    assert program._bundle.once
    for size in [(20, 13), (5, 6), (20, 13), (7, 30)]:
        x = image(1, 2, *size)
        assert_allclose(program(x), run_onnxruntime(source, [x])[0], 1e-4, 1e-4)


def test_the_report_tells_them_apart(tmp_path):
    onnx.save(with_positions(MODELS["a function"]), tmp_path / "model.onnx")
    flags = ["--shape", "x=2..300", "--target", "nvidia-ampere", "--report"]
    text = CliRunner().invoke(spv_compile.main, [str(tmp_path / "model.onnx"), *flags]).output
    assert text.count("(once)") == 1 and "dispatches 1 (and 1 once for each size)" in text
