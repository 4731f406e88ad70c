"""Every kind of statement runs right on every driver, and the assembly is what it claims."""

import re
from dataclasses import replace

import numpy as np
import pytest

from iree_spv.bundle.reflect import reflect
from iree_spv.dtypes import DType
from iree_spv.errors import LimitError
from iree_spv.index import variable
from iree_spv.ir.expr import apply, const, from_bits, position
from iree_spv.kernel import ir
from iree_spv.spirv import assemble, emit
from iree_spv.target import load_target
from tests.kernel import examples as k

BASELINE = load_target("vulkan-baseline")
random = np.random.default_rng(0)


def test_loops_barriers_vectors_and_guards(device):
    kernel, answer = k.staged_product()
    a, b = (random.integers(-4, 5, shape).astype("f4") for shape in ((10, 24), (24, 4)))
    assert np.array_equal(k.run(device, kernel, [a, b])[0], answer(a, b))


def test_branches_and_values_that_swap(device):
    kernel, answer = k.branching()
    x = np.array([1, 9, -3, 7], "i4")
    assert np.array_equal(k.run(device, kernel, [x])[0], answer(x))


def subgroup_kernel(size, dtype):
    x, y = k.source("x", 2 * size, dtype), k.result("y", 4 * size, dtype)
    me = variable(ir.SUBGROUP_ID, 2) * size + variable(ir.LANE_ID, size)
    value = ir.load(x, position(me))
    body = [
        ir.Store(y, position(me), ir.subgroup_broadcast(value, 2)),
        ir.Store(y, position(me + 2 * size), ir.subgroup_shuffle_xor(value, 1)),
    ]
    return k.kernel([x, y], body, size=2 * size, subgroup_size=size)


@pytest.mark.parametrize("name", ["f32", "i1", "i8", "f16", "i64", "index"])
def test_subgroup_operations(device, name):
    size, dtype = device.target.subgroup_size, DType(name)
    x = random.integers(-3, 3, 2 * size).astype(dtype.numpy)
    expected = [np.repeat(x[2::size], size), x[np.arange(2 * size) ^ 1]]
    assert np.array_equal(k.run(device, subgroup_kernel(size, dtype), [x])[0], np.ravel(expected))


def test_features_are_just_those_used_and_missing_ones_are_refused():
    rich, kernel = load_target("nvidia-ampere"), subgroup_kernel(32, DType.f32)
    assert emit(k.staged_product()[0], rich).features <= {"float_controls"}
    used = emit(kernel, rich).features - {"float_controls"}
    assert used == {"subgroup_basic", "subgroup_ballot", "subgroup_shuffle"}
    with pytest.raises(LimitError, match=r"needs subgroup_ballot.*vulkan-baseline"):
        emit(kernel, BASELINE)


def test_each_float_type_asks_to_keep_nan_and_infinity():
    def preserved(dtype, target):
        x, y = k.source("x", 1, dtype), k.result("y", 1, dtype)
        value = ir.load(x, position(0))
        kernel = k.kernel([x, y], [ir.Store(y, position(0), apply("maximumf", value, value))])
        module = emit(kernel, target)
        assert reflect(assemble(module.assembly), "x").features == module.features
        return re.findall(r"SignedZeroInfNanPreserve (\d+)", module.assembly)

    target = load_target("nvidia-ampere")
    assert preserved(DType.f32, target) == ["32"] and preserved(DType.f64, target) == ["64"]
    assert preserved(DType.f64, replace(target, features=frozenset({"float64"}))) == []


def test_a_shared_array_leaves_the_next_one_aligned_for_matrices():
    tile, y = k.shared("tile", 4, DType.f16), k.result("y", 1, DType.f16)
    body = [
        ir.Store(tile, position(0), const(1, DType.f16)),
        ir.Store(y, position(0), ir.load(tile, position(0))),
    ]
    module = emit(k.kernel([tile, y], body), load_target("nvidia-ampere"))
    assert reflect(assemble(module.assembly), "x").shared_bytes == 16


def test_float_literals_keep_their_bits(device):
    patterns = [0x7F800000, 0xFF800000, 0x7FC00000, 0xFFC00123, 1, 0x807FFFFF, 0x80000000]
    patterns += [0x7F7FFFFF, 0x00800000, *random.integers(0, 0x7F800000, 100).tolist()]
    y = k.result("y", len(patterns))
    body = [ir.Store(y, position(n), from_bits(b, DType.f32)) for n, b in enumerate(patterns)]
    assert k.run(device, k.kernel([y], body), [])[0].view("u4").tolist() == patterns


def test_users_text_stays_in_comments_and_buffer_names_clash_with_nothing():
    x, y = k.source("main", 1), k.result("f32", 1)
    body = [ir.Store(y, position(0), ir.load(x, position(0)))]
    plain = k.kernel([x, y], body, comment=("plain",))
    hostile = replace(plain, comment=('a\nOpNop\r"\0\u2028\udc80 é\\',))
    first, second = emit(plain, BASELINE).assembly, emit(hostile, BASELINE).assembly
    assert first.splitlines()[1:] == second.splitlines()[1:]
    assert assemble(first) == assemble(second)


def test_views_share_a_binding_and_written_ones_are_aliased():
    x, y = k.source("x", 8), k.result("y", 8)
    body = [
        ir.Store(y, position(0), ir.load(x, position(4), 4)),
        ir.Store(y, position(4), ir.load(x, position(1))),
    ]
    text = emit(k.kernel([x, y], body), BASELINE).assembly
    assert re.findall(r"%(\w+) Binding 1", text) == re.findall(r"%(\w+) Aliased", text) != []
    assert re.findall(r"%(\w+) Binding 0", text) == re.findall(r"%(\w+) NonWritable", text)
    assert text.count("NonReadable") == text.count("NonWritable") == 2


def test_long_chains_need_no_recursion_and_give_the_same_text():
    x, y = k.source("x", 5000), k.result("y", 1)

    def chain():
        total = const(0, DType.f32)
        for n in range(5000):
            total = apply("addf", total, ir.load(x, position(n)))
        return emit(k.kernel([x, y], [ir.Store(y, position(0), total)]), BASELINE).assembly

    text = chain()
    assert text.count("OpFAdd") == 5000
    assert text == chain()
