"""Every type and width through storage and shared memory; dot products, matrices and indices."""

import itertools
from dataclasses import replace

import numpy as np
import pytest

from iree_spv.bundle.reflect import reflect
from iree_spv.dtypes import DType
from iree_spv.errors import LimitError, ToolError
from iree_spv.index import minimum, pick, variable
from iree_spv.ir.expr import apply, const, position, select, within
from iree_spv.kernel import ir
from iree_spv.kernel.interpreter import interpret
from iree_spv.spirv import assemble, emit, tool_versions, validate
from iree_spv.target import load_target
from tests.kernel import examples as k

random = np.random.default_rng(0)


@pytest.mark.parametrize("name", ["i1", "i8", "f16", "f32", "i64", "index"])
def test_copies_through_shared_memory_in_every_pair_of_widths(device, name):
    dtype, me, widths = DType(name), k.invocation(16), list(itertools.product((1, 2, 4), repeat=2))
    x, y = k.source("x", 64, dtype), k.result("y", 64 * len(widths), dtype)
    tiles, body = [k.shared(f"tile{n}", 64, dtype) for n in range(len(widths))], []
    for n, (tile, (first, second)) in enumerate(zip(tiles, widths, strict=True)):
        for start in range(0, 64, 16 * first):
            at = position(me * first + start)
            clamped = apply("minui", at, const(64 - first, k.I32))
            body.append(ir.Store(tile, at, ir.load(x, clamped, first)))
        body.append(ir.Barrier())
        for start in range(0, 64, 16 * second):
            at = (15 - me) * second + start
            body.append(ir.Store(y, position(at + 64 * n), ir.load(tile, position(at), second)))
    data = random.integers(-100, 100, 64)
    data = (data > 0 if dtype is DType.i1 else data).astype(dtype.numpy)
    assert np.array_equal(
        k.run(device, k.kernel([x, y, *tiles], body, 16), [data])[0], np.tile(data, 9)
    )


@pytest.mark.parametrize("name", ["i1", "i8", "bf16", "i64", "index"])
def test_loops_carry_emulated_types(device, name):
    dtype = DType(name)
    x, y, total = k.source("x", 5, dtype), k.result("y", 1, dtype), ir.variable("total", dtype)
    update = apply(
        "addf" if dtype.is_float else "addi", total, ir.load(x, position(variable("n", 5)))
    )
    body = [k.loop("n", 5, [], [ir.Carried(total, const(1, dtype), update)])]
    kernel = k.kernel([x, y], [*body, ir.Store(y, position(0), total)])
    data = np.array([100, -3, 0, 77, 2**33 if dtype.bits == 64 else 99]).astype(dtype.numpy)
    assert k.run(device, kernel, [data])[0] == interpret(kernel, [data])[0]


def test_packed_dot_takes_loaded_words_as_they_are(device):
    x, y, me = k.source("x", 32, DType.i8), k.result("y", 4, k.I32), k.invocation(4)
    left, right = (ir.load(x, position(me * 4 + start), 4) for start in (0, 16))
    lanes = [select(within(me, 3), ir.element(left, n), const(-2, DType.i8)) for n in range(4)]
    kernel = k.kernel(
        [x, y], [ir.Store(y, position(me), ir.packed_dot(ir.vector(lanes), right))], 4
    )
    data = random.integers(-128, 128, (2, 4, 4)).astype("i1")
    expected = (np.where(np.arange(4)[:, None] < 3, data[0], -2).astype("i4") * data[1]).sum(1)
    assert np.array_equal(interpret(kernel, [data])[0], expected)
    for target in (device.target, replace(device.target, features=frozenset())):
        assert np.array_equal(k.run(device, kernel, [data], target)[0], expected)
    assert "OpShift" not in emit(kernel, load_target("swiftshader")).assembly


@pytest.mark.parametrize("width", [1, 4])
@pytest.mark.parametrize(("narrow", "wide"), [(DType.f16, k.F32), (DType.i8, k.I32)])
def test_cooperative_matrices(lavapipe, narrow, wide, width):
    x, y, me = k.source("x", 256, narrow), k.result("y", 64, wide), k.invocation(8)
    tile, staged = k.shared("tile", 256, narrow), k.shared("staged", 64, wide)
    places = [position(me * width + start) for start in range(0, 256, 8 * width)]
    body = [ir.Store(tile, at, ir.load(x, at, width)) for at in places]
    shape, half = (8, 8, ir.MatrixUse.ACCUMULATOR), variable("half", 2) * 8
    left = ir.matrix_load(tile, position(half), (8, 8, ir.MatrixUse.A), 16, False, 0)
    right = ir.matrix_load(tile, position(half + 128), (8, 8, ir.MatrixUse.B), 16, True, 0)
    total = ir.variable("total", wide, shape)
    sums = ir.Carried(
        total, ir.matrix_splat(const(-1, wide), shape), ir.matrix_multiply_add(left, right, total)
    )
    body += [
        ir.Barrier(),
        k.loop("half", 2, [], [sums]),
        ir.MatrixStore(staged, position(0), total, 8),
    ]
    body += [
        ir.Barrier(),
        *[ir.Store(y, at, ir.load(staged, at, width)) for at in places[: 8 // width]],
    ]
    kernel = k.kernel([x, y, tile, staged], body, 8, subgroup_size=8)
    data = random.integers(-9, 9, (2, 8, 16))
    expected, inputs = (data[0] @ data[1].T - 1).ravel(), [data.astype(narrow.numpy)]
    assert np.array_equal(interpret(kernel, inputs)[0], expected)
    assert np.array_equal(k.run(lavapipe, kernel, inputs)[0], expected)


def test_index_arithmetic(device):
    y, me = k.result("y", 64, k.I32), k.invocation(64)
    index = (me - 20) // 7 * 3 - me % 8 + minimum(me - 9, 5) + pick(me % 3, (4, -1, 9)) - me // 16
    value = select(within(me * 3 - 11, 100), position(index), const(-99, k.I32))
    kernel = k.kernel([y], [ir.Store(y, position(me), value)], 64)
    assert np.array_equal(k.run(device, kernel, [])[0], interpret(kernel, [])[0])


def test_indices_beyond_32_bits_are_refused():
    y, huge = k.result("y", 1, k.I32), k.workgroup(65535) * 100_003 + k.invocation(4)
    for value, guard in ((huge // 7 % 5, huge % 2), (huge % 2, huge)):
        store = ir.Store(y, position(0), position(value), within(guard, 1))
        with pytest.raises(LimitError, match="beyond 32 bits"):
            emit(k.kernel([y], [store]), load_target("swiftshader"))


def test_tools_validate_and_name_their_install_command(monkeypatch, tmp_path):
    text = emit(k.branching()[0], load_target("vulkan-baseline")).assembly
    assert reflect(assemble(text), "branching").bindings == (0, 1)
    with pytest.raises(ToolError, match="spirv-val rejected"):
        assemble(text.replace("OpLoopMerge", "; "))
    monkeypatch.setenv("PATH", str(tmp_path))
    monkeypatch.setattr("sys.executable", str(tmp_path / "python"))
    monkeypatch.setattr("sys.prefix", str(tmp_path))
    assert tool_versions() == {"spirv-as": None, "spirv-val": None}
    with pytest.raises(ToolError, match="apt-get install spirv-tools"):
        validate(b"")
