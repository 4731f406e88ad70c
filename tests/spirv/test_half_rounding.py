"""f32 becomes the nearest f16, with or without the device's own instruction."""

from dataclasses import replace

import numpy as np
import pytest

import iree_spv
from iree_spv import ops
from iree_spv.bundle.reflect import reflect
from iree_spv.dtypes import DType
from iree_spv.ir.expr import cast, position
from iree_spv.kernel import ir
from iree_spv.spirv import assemble, emit
from iree_spv.spirv.legalise import casts
from iree_spv.spirv.legalise.notation import Term
from iree_spv.target import load_target
from tests.kernel import examples as k

CONTROLS = {"round_to_even16", "denormals16"}


def hard_values():
    """Every f16, every midpoint between two of them, and the f32 on either side of each."""
    halves = np.arange(0x7C01, dtype=np.uint16).view(np.float16).astype(np.float32)
    centres = np.concatenate([halves, (halves[:-1] + halves[1:]) / 2, [65520, np.nan, 1e-30]])
    values = [np.nextafter(centres.astype("f4"), np.float32(side)) for side in (0, np.inf)]
    return np.resize(np.outer([1, -1], [centres, *values]).astype("f4"), 2**19)


def narrowing(count, source=DType.f32):
    x, y = k.source("x", count, source), k.result("y", count, DType.f16)
    at = position((k.workgroup(count // 256) * 64 + k.invocation(64)) * 4)
    lanes = [cast("truncf", ir.element(ir.load(x, at, 4), n), DType.f16) for n in range(4)]
    return k.kernel([x, y], [ir.Store(y, at, ir.vector(lanes))], 64, count // 256)


def assert_nearest(device, target):
    values = hard_values()
    (actual,) = k.run(device, narrowing(values.size), [values], target)
    with np.errstate(over="ignore"):
        expected = values.astype(np.float16)
    np.testing.assert_array_equal(actual, expected)
    assert (np.signbit(actual) == np.signbit(expected))[~np.isnan(values)].all()


@pytest.mark.parametrize("without", [set(), CONTROLS], ids=["live", "on the bits"])
def test_ties_denormals_and_special_values(device, without):
    assert_nearest(device, replace(device.target, features=device.target.features - without))


def test_denormals_survive_a_device_that_flushes_them(lavapipe, monkeypatch):
    def flushing(low, high):
        x = Term(low)
        return pack_halves((abs(x) < 2.0**-14).pick(x * 0.0, x).expr, high)

    pack_halves = casts.pack_halves
    monkeypatch.setattr(casts, "pack_halves", flushing)
    assert lavapipe.target.features & CONTROLS == {"round_to_even16"}
    assert_nearest(lavapipe, lavapipe.target)


def test_one_instruction_converts_a_pair_and_the_bundle_demands_its_guarantees():
    module = emit(narrowing(256), load_target("nvidia-ampere"))
    assert module.assembly.count("OpFConvert") == 2 and "OpBitwiseOr" not in module.assembly
    assert "OpExecutionMode %main RoundingModeRTE 16" in module.assembly
    assert reflect(assemble(module.assembly), "it").features == module.features >= CONTROLS


@pytest.mark.parametrize(("name", "source"), [("apple-m", DType.f32), ("amd-rdna3", DType.f64)])
def test_without_the_guarantee_or_beside_f64_the_instruction_is_not_used(name, source):
    module = emit(narrowing(256, source), load_target(name))
    assert "%f16" not in module.assembly and not module.features & CONTROLS


def test_f16_fast_rounds_in_one_instruction_where_that_rounds_to_even(lavapipe):
    x = ops.conv2d(ops.input((1, 8, 6, 6)), np.eye(8, dtype="f4").reshape(8, 8, 1, 1))
    target = replace(lavapipe.target.without_matrices(), rules="gpu")
    program = iree_spv.compile(x, device=lavapipe, target=target, precision="f16-fast")
    ties = 1 + np.arange(288, dtype="f4").reshape(1, 8, 6, 6) * 2.0**-11
    ties[..., 0, 0] = np.nan
    np.testing.assert_array_equal(program(ties), ties.astype(np.float16))
    (dispatch,) = program.dispatches
    assert "RoundingModeRTE" in dispatch.assembly and "FAbs" not in dispatch.assembly
