"""One program for a range of sizes: asked for with `Dim`, or made when a second size comes."""

import copy
import pickle
import warnings
from dataclasses import replace

import numpy as np
import pytest
from numpy.testing import assert_allclose

import iree_spv
from iree_spv import CompileWarning, Dim
from iree_spv.bundle import storage
from iree_spv.errors import BundleError, InputError, RangeError
from iree_spv.runtime import Executable, executable
from tests.support.fully_convolutional import Net, denoiser, image
from tests.support.onnx_models import run_onnxruntime

SIDES = Dim(4, 64, step=4, typical=24)


@pytest.fixture(scope="module")
def folder(tmp_path_factory, swiftshader):
    path = tmp_path_factory.mktemp("bundle")
    iree_spv.compile(denoiser(), device=swiftshader, shapes={"x": (1, 3, SIDES, SIDES)}).save(path)
    return path


def assert_right(program, source, *shapes):
    inputs = [image(*shape) for shape in shapes]
    assert_allclose(program(*inputs), run_onnxruntime(source, inputs)[0], 1e-4, 1e-4)


def two_images():
    """The second has half the size of the first."""
    n = Net()
    y = n.op("Concat", n.conv("x", 2, 2), n.resize("small"), axis=1)
    return n.model(y, inputs={"x": (1, 2, "h", "w"), "small": (1, 2, "a", "b")})


def test_a_new_size_makes_no_pipeline_and_reads_nothing_unwritten(folder, swiftshader, calls):
    with Executable(swiftshader, storage.load(folder)) as loaded:
        loaded.poison()
        calls.clear()
        for size in [(24, 24), (4, 4), (64, 64), (4, 64), (60, 8), (24, 24)]:
            assert_right(lambda x: loaded.run([x])[0], denoiser(), (1, 3, *size))
    assert "vkCreateComputePipelines" not in calls and calls.count("vkCreateDescriptorPool") == 5


@pytest.mark.parametrize("side", [12, 24, 48])
def test_temporaries_follow_the_size(folder, swiftshader, side, tmp_path):
    shape = (1, 3, side, side)
    iree_spv.compile(denoiser(), device=swiftshader, shapes=[shape]).save(tmp_path)
    ours, fixed = (
        sum(
            it.size_bytes for it in storage.load(path).at([shape]).buffers if it.kind == "temporary"
        )
        for path in (folder, tmp_path)
    )
    assert 0 < ours <= 1.3 * fixed


def test_earlier_sizes_are_released(folder, swiftshader, monkeypatch):
    monkeypatch.setattr(executable, "_BYTES_KEPT", 10_000)
    before = len(swiftshader.lifetimes)
    with iree_spv.load(folder, swiftshader) as program:
        for side in SIDES.values[8:]:
            program(image(1, 3, side, side))
        assert len(swiftshader.lifetimes) <= before + 2
    assert len(swiftshader.lifetimes) <= before


def test_it_is_profiled_copied_and_fed_from_the_device(folder, swiftshader):
    program, x = iree_spv.load(folder, swiftshader), image(1, 3, 8, 12)
    typical = sum(it.flops for it in program.dispatches)
    assert len(program.profile(x)) == len(program.dispatches)
    assert sum(it.flops for it in program.dispatches) * 24 * 24 == typical * 8 * 12
    assert_allclose(program(program(x, on_device=True)), program(program(x)))
    for other in (copy.copy(program), pickle.loads(pickle.dumps(program))):
        assert_right(other, denoiser(), (1, 3, 16, 4))


def test_it_is_cached(swiftshader, compiled):
    n = Net()
    source = n.model(n.conv("x", 2, 2))
    for most in (9, 9, 10):
        program = iree_spv.compile(source, device=swiftshader, shapes=[(1, 2, 3, Dim(1, most))])
        assert_right(program, source, (1, 2, 3, most))
    assert len(compiled) == 2


@pytest.mark.parametrize(
    ("shape", "words"),
    [
        ((1, 3, 24, 30), r"axis 3 of input 0 \('x'\) is 30.* 4 to 64 in steps of 4.* 28 and 32"),
        ((1, 3, 68, 24), "axis 2 .* is 68.* works is 64"),
        ((1, 3, 0, 24), "axis 2 .* is 0.* works is 4"),
        ((2, 3, 24, 24), "has shape 2x3x24x24, but 1x3x4..64x4..64xf32"),
    ],
)
def test_a_size_that_does_not_work_is_refused(folder, swiftshader, shape, words):
    with pytest.raises(InputError, match=words):
        iree_spv.load(folder, swiftshader)(np.zeros(shape, np.float32))


def test_sizes_at_odds_are_refused(swiftshader):
    shapes = [(1, 2, Dim(2, 40), Dim(2, 40)), (1, 2, Dim(1, 20), Dim(1, 20))]
    program = iree_spv.compile(two_images(), device=swiftshader, shapes=shapes)
    assert_right(program, two_images(), (1, 2, 6, 40), (1, 2, 3, 20))
    with pytest.raises(InputError, match=r"axis 3 of input [01] .* only (4|10) works"):
        program(image(1, 2, 6, 8), image(1, 2, 3, 5))


def test_what_a_range_cannot_go_with(folder, tmp_path):
    with pytest.raises(BundleError, match="--c-package"):
        iree_spv.load(folder).save(tmp_path, c_header=True)
    with pytest.raises(InputError, match="not both"):
        iree_spv.compile(denoiser(), shapes=[(1, 3, SIDES, SIDES)], patch=(48, 48))
    with pytest.raises(InputError, match=r"has shape 1x1\.\.3x8x8"):
        iree_spv.compile(denoiser(), shapes=[(1, Dim(1, 3), 8, 8)])


def test_a_second_size_is_the_last_to_be_compiled(swiftshader, compiled, tmp_path):
    source = denoiser()
    source.graph.input[0].type.tensor_type.shape.dim[0].dim_param = "n"
    program = iree_spv.compile(source, device=swiftshader)
    for batch, *size in [(1, 16, 16), (1, 16, 24), (1, 4, 4), (3, 8, 40), (1, 300, 4), (1, 8, 12)]:
        assert_right(program, source, (batch, 3, *size))
    with pytest.raises(InputError, match="Concat"):
        program(image(1, 3, 16, 18))
    assert len(compiled) == 2
    program.save(tmp_path / "any")
    assert storage.load(tmp_path / "any").inputs[0].shape == (1, 3, 8, 12)
    assert_right(iree_spv.load(tmp_path / "any", swiftshader), source, (2, 3, 20, 8))
    program.save(tmp_path / "one", c_header=True)
    assert "1x3x8x12xf32" in (tmp_path / "one/bundle.h").read_text()


def test_a_size_beyond_the_automatic_range_widens_it(swiftshader, compiled):
    n = Net(1)
    source = n.model(n.op("Relu", "x"), inputs={"x": ("n",)})
    program = iree_spv.compile(source, device=swiftshader)
    for length in (2, 3, 10**4, 10**5, 10**6, 1):
        assert_right(program, source, (length,))
    assert len(compiled) == 3


def test_a_size_too_large_for_a_range_is_compiled_alone(swiftshader):
    n, target = Net(1), replace(swiftshader.target, max_buffer_range=1024)
    source = n.model(n.op("Relu", "x"), inputs={"x": ("n",)})
    program = iree_spv.compile(source, device=swiftshader, target=target)
    assert_right(program, source, (8,))
    with pytest.warns(CompileWarning, match="a range around this one fails"):
        assert_right(program, source, (1000,))


def test_an_op_that_takes_no_range_is_named(swiftshader):
    n = Net(1)
    source = n.model(
        n.op("LSTM", "x", np.ones((1, 8, 3)), np.ones((1, 8, 2)), hidden_size=2),
        inputs={"x": ("t", 1, 3)},
    )
    with pytest.raises(RangeError, match="lstm0"):
        iree_spv.compile(source, device=swiftshader, shapes=[(Dim(1, 4), 1, 3)])
    program = iree_spv.compile(source, device=swiftshader)
    with warnings.catch_warnings(record=True) as said:
        warnings.simplefilter("always", CompileWarning)
        for steps in (1, 2, 3):
            assert_right(program, source, (steps, 1, 3))
    assert ["lstm0" in str(it.message) for it in said] == [True]
