"""Divisions are right, and arithmetic is marked, just where the last digit matters."""

from dataclasses import replace

import numpy as np
import pytest
from numpy.testing import assert_array_equal

import iree_spv
from iree_spv import ops
from iree_spv.dtypes import DType
from iree_spv.frontend.layers import activations
from iree_spv.frontend.layers.scalar import Scalar
from iree_spv.ir.expr import position
from iree_spv.kernel import ir, rounding
from iree_spv.kernel.interpreter import interpret
from iree_spv.runtime import Executable
from iree_spv.spirv import assemble, emit
from iree_spv.target import load_target
from tests.kernel import examples as k
from tests.support import needs

WHOLE = np.arange(1, 257, dtype=np.float32)


def elementwise(formula, count=1, dtype=DType.f32):
    arrays = [k.source(name, count, dtype) for name in "ab"]
    at = position(k.invocation(count))
    value = formula(*(Scalar(ir.load(array, at)) for array in arrays)).expr
    result = k.result("y", count, value.dtype)
    return k.kernel([*arrays, result], [ir.Store(result, at, value)], count)


def interpreted(formula, a, b):
    return interpret(elementwise(formula, a.size, DType.of(a.dtype)), [a, b])[0]


def test_the_interpreter_divides_badly_and_the_correction_mends_it(monkeypatch):
    def floored(a, b):
        return (a / b).call("floor")

    assert (interpreted(floored, WHOLE, WHOLE) == 1).all()
    monkeypatch.setattr(rounding, "rounded_quotient", lambda a, b: (Scalar(a) / Scalar(b)).expr)
    assert (interpreted(floored, WHOLE, WHOLE) == 0).sum() > 100


@pytest.mark.parametrize("dtype", [np.float16, np.float32, np.float64])
def test_quotients_are_correctly_rounded(dtype):
    random, info = np.random.default_rng(0), np.finfo(dtype)
    reach = min(info.maxexp // 2 - 1, 400)
    a, b = random.choice([-1, 1], (2, 2**15)) * 2 ** random.uniform(-reach, reach, (2, 2**15))
    whole = random.integers(1, 45, (2, 1000))
    a[:1000], b[:1000] = whole.prod(0), whole[0]
    if dtype != np.float64:  # The quotients that lie nearest to a tie, and to a power of two.
        near = np.concatenate([1 + info.eps * np.arange(20), 2 - info.eps * np.arange(20)])
        a[-1600:], b[-1600:] = np.reshape(np.meshgrid(near, near), (2, -1))
    a, b = a.astype(dtype), b.astype(dtype)
    assert_array_equal(interpreted(lambda a, b: a / b, a, b), a / b)


@pytest.mark.parametrize("divisor", [3, 0.1, -255, 4, 2.0**127, 2.0**-126])
def test_quotients_by_constants_are_correctly_rounded(divisor):
    a = WHOLE * np.float32(divisor / 256 if divisor > 1e9 else divisor)
    assert_array_equal(interpreted(lambda a, _: a / divisor, a, a), a / np.float32(divisor))


def test_square_roots_are_correctly_rounded():
    random = np.random.default_rng(0)
    ties = (np.float32(random.uniform(1, 2, 4096)).astype(float) + 2.0**-24) ** 2
    edges = np.outer([1, 2, 4], 1 + 2.0**-24 * np.arange(-20, 20)).ravel()
    spread = 2 ** random.uniform(-126, 127, 2**15)
    x = np.concatenate([WHOLE**2, ties, edges, spread, [0, np.inf, np.nan]]).astype(np.float32)
    assert_array_equal(interpreted(lambda a, _: a.call("sqrt"), x, x), np.sqrt(x))
    floors = interpreted(lambda a, _: (a.call("sqrt") * 2).call("floor"), WHOLE**2, WHOLE)
    assert_array_equal(floors, 2 * WHOLE)


def test_an_fma_rounds_once(device):
    source = """
    func.func @main(%a: tensor<4096xf32>, %b: tensor<4096xf32>, %c: tensor<4096xf32>)
        -> tensor<4096xf32> {
      %y = math.fma %a, %b, %c : tensor<4096xf32>
      return %y : tensor<4096xf32>
    }"""
    a, b, c = np.random.default_rng(0).standard_normal((3, 4096), np.float32)
    c[:2048] = -(a * b)[:2048]
    expected = (a.astype(float) * b + c).astype(np.float32)
    # Just past a tie, by less than f64 can tell.
    a[0], b[0], c[0], expected[0] = 1 + 2.0**-12, 1 + 2.0**-12, 2.0**-70, 1 + 2.0**-11 + 2.0**-23
    with iree_spv.compile(source, device=device) as program:
        assert_array_equal(program(a, b, c), expected)


def with_reciprocals(bundle):
    """As RADV has it: each division is a product with the rounded reciprocal."""

    def rewritten(shader):
        lines = []
        for line in shader.assembly.splitlines():
            if " = OpFDiv " in line:
                name, _, _, kind, a, b = line.split()
                lines.append(f"{name}_reciprocal = OpFDiv {kind} %unit {b}")
                line = f"{name} = OpFMul {kind} {a} {name}_reciprocal"
            lines += [line, *["%unit = OpConstant %f32 1"] * line.startswith("%f32 = ")]
        return replace(shader, spirv=assemble("\n".join(lines)))

    steps = tuple(replace(step, shader=rewritten(step.shader)) for step in bundle.dispatches)
    return replace(bundle, dispatches=steps)


def test_floor_and_quantisation_are_right_on_a_driver_with_reciprocals(swiftshader):
    needs.module("onnx")
    from tests.support.onnx_models import model, node

    nodes = [node("Div", "n,n2", "q"), node("Floor", "q", "floor")]
    nodes += [node("QuantizeLinear", "ties,n", "bytes", axis=0)]
    source = model(nodes, {"n": (256,), "n2": (256,), "ties": (256,)}, outputs="floor,bytes")
    bundle = iree_spv.compile(source, target="swiftshader")._bundle
    ties = np.arange(256, dtype=np.float32) % 50 + 0.5
    assert (np.floor(WHOLE * (1 / WHOLE)) == 0).any()
    with Executable(swiftshader, with_reciprocals(bundle)) as executable:
        floors, rounded = executable.run([WHOLE, WHOLE, ties * WHOLE])
    assert_array_equal(floors, 1)
    assert_array_equal(rounded, np.rint(ties))


def assembly(formula):
    return emit(elementwise(formula), load_target("apple-m")).assembly


@pytest.mark.parametrize("formula", [activations.sigmoid, lambda x: (x / 3).call("erf")])
def test_a_division_beside_an_approximate_function_is_not_corrected(formula):
    assert "OpConvertSToF" not in assembly(lambda a, _: formula(a))
    assert "OpConvertSToF" in assembly(lambda a, _: a / 3)


@pytest.mark.parametrize(
    ("formula", "marks"),
    [
        (lambda a, b: a * 3 + b, 0),
        (lambda a, b: activations.leaky_relu(a * 3 + b, 0.1), 0),
        (lambda a, b: activations.gelu(a + b), 4),
        (lambda a, b: activations.gelu_tanh(a + b), 4),
        (lambda a, b: (a * 3 + b).call("floor") * 5, 2),
        (lambda a, b: a.where(a * 3 + b < 0, b), 2),
        (lambda a, b: a + 2**23 - 2**23, 2),
        (lambda a, b: a + b - a, 2),
        (lambda a, b: a * a - b * b, 3),
        (lambda a, b: a + 0.0, 1),
    ],
)
def test_only_arithmetic_whose_last_digit_matters_is_marked(formula, marks):
    assert assembly(formula).count("NoContraction") == marks


def test_winograd_transforms_are_not_marked():
    weights = np.random.default_rng(0).standard_normal((16, 16, 3, 3), np.float32)
    layer = ops.relu(
        ops.conv2d(ops.input((1, 16, 16, 16)), weights, weights[:, 0, 0, 0], padding=1)
    )
    program = iree_spv.compile(layer, target="apple-m", winograd="f4")
    text = "".join(dispatch.assembly for dispatch in program.dispatches)
    assert text.count("OpFAdd") > 100 and "NoContraction" not in text


def test_a_step_sees_through_loops_and_shared_memory():
    a, y, tile = k.source("a", 8), k.result("y", 1), k.shared("tile", 1)
    total, zero = ir.variable("total", k.F32), position(0)
    term = Scalar(ir.load(a, position(k.variable("n", 8)))) * 3
    carried = ir.Carried(total, term.like(1).expr, (Scalar(total) + term).expr)
    floor = Scalar(ir.load(tile, zero)).call("floor").expr
    body = [k.loop("n", 8, [], [carried]), ir.Store(tile, zero, total), ir.Store(y, zero, floor)]
    module = emit(k.kernel([a, y, tile], body), load_target("apple-m"))
    assert module.assembly.count("NoContraction") == 2


def test_a_division_after_matrix_units_is_corrected():
    def conversions(divisor):
        layer = ops.conv2d(ops.input((1, 32, 16, 16)), np.ones((32, 32, 1, 1), np.float32))
        last = ops.conv2d(ops.relu(layer) / divisor, np.ones((32, 32, 1, 1), np.float32))
        program = iree_spv.compile(last, target="nvidia-ampere", precision="f16")
        texts = [it.assembly for it in program.dispatches if "MatrixMulAdd" in it.assembly]
        return texts[0].count("OpConvertSToF")

    assert conversions(3.0) > 0 == conversions(4.0)
