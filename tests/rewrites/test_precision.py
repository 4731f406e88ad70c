import numpy as np
import pytest

from iree_spv import reference
from iree_spv.dtypes import DType
from iree_spv.ir import build
from iree_spv.ir.graph import Input
from iree_spv.rewrites import apply_winograd, lower_precision, select_winograd
from tests.support.graphs import convolution, f32, graph_of, i32, names, zero_pad


@pytest.mark.parametrize("viewed", [False, True])
def test_operands_are_rounded_beneath_the_pad_and_summed_in_f32(viewed):
    padded = zero_pad(Input((1, 5, 5, 8), f32), [0, 1, 1, 0])
    image = build.transpose(padded, [0, 2, 1, 3]) if viewed else padded
    graph = graph_of(convolution(image, Input((3, 3, 8, 4), f32)))
    lowered = lower_precision(graph)
    assert [t.dtype for t in lowered.ops[-1].tensors] == [DType.f16, DType.f16, f32]
    (pad,) = (op for op in lowered.ops if op.name == "tensor.pad")
    assert pad.inputs[0].tensor.op.body[0].op == "truncf"

    rng = np.random.default_rng(0)
    arrays = [rng.standard_normal(port.tensor.shape, np.float32) for port in graph.inputs]
    rounded = [array.astype(np.float16).astype(np.float32) for array in arrays]
    (actual,) = reference.evaluate(lowered, arrays)
    np.testing.assert_array_equal(actual, reference.evaluate(graph, rounded)[0], strict=True)
    assert not np.array_equal(actual, reference.evaluate(graph, arrays)[0])


def test_an_operand_of_two_sums_is_rounded_once():
    image, weights = Input((1, 5, 5, 2), f32), Input((3, 3, 2, 4), f32)
    graph = graph_of(convolution(image, weights), convolution(image, weights, stride=2))
    assert len(names(lower_precision(graph))) == 4


def test_other_ops_are_left():
    integers = convolution(Input((1, 5, 5, 2), i32), Input((3, 3, 2, 4), i32))
    graph = graph_of(integers, build.reduce(Input((4, 4), f32), [0], Input((4,), f32), "addf"))
    assert [op.body for op in lower_precision(graph).ops] == [op.body for op in graph.ops]


@pytest.mark.parametrize(("mode", "dtype"), [("f2", DType.f16), ("f4", f32), ("f6", f32)])
def test_only_the_smallest_winograd_tile_multiplies_in_f16(mode, dtype):
    graph = graph_of(convolution(Input((1, 8, 8, 2), f32), Input((3, 3, 2, 4), f32)))
    lowered = lower_precision(apply_winograd(select_winograd(graph, mode)))
    types = {op.name: op.inputs[0].tensor.dtype for op in lowered.ops}
    assert types["winograd.multiply"] is dtype
    assert types["winograd.input"] is types["winograd.output"] is f32
