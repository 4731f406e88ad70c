import tracemalloc

import numpy as np
import pytest

from iree_spv import reference
from iree_spv.dtypes import DType
from iree_spv.errors import InputError
from iree_spv.ir import build, expr
from iree_spv.ir.graph import Empty, Graph, Input, Port
from tests.support.graphs import convolution, f32, graph_of, zero_pad


def test_a_padded_strided_convolution_matches_numpy():
    rng = np.random.default_rng(0)
    x, w = rng.integers(-9, 9, (2, 9, 8, 3)), rng.integers(-9, 9, (3, 2, 3, 4))
    padded = np.pad(x, [(0, 0), (1, 1), (1, 1), (0, 0)])
    windows = np.lib.stride_tricks.sliding_window_view(padded, (3, 2), (1, 2))[:, ::2, ::2]
    expected = np.einsum("nhwcij,ijcf->nhwf", windows, w)
    for dtype in (f32, DType.f16, DType.bf16, DType.i8, DType.i64):
        image = zero_pad(Input(x.shape, dtype), [0, 1, 1, 0])
        graph = graph_of(convolution(image, Input(w.shape, dtype), stride=2))
        (actual,) = reference.evaluate(graph, [x.astype(dtype.numpy), w.astype(dtype.numpy)])
        np.testing.assert_array_equal(actual, expected.astype(dtype.numpy), strict=True)


def test_integer_products_too_large_for_float64_are_exact():
    graph = graph_of(convolution(*(Input(s, DType.i64) for s in [(1, 1, 1, 2), (1, 1, 2, 1)])))
    x, w = np.array([2**40 + 1, 3]).reshape(1, 1, 1, 2), np.full((1, 1, 2, 1), 2**30 + 1)
    assert reference.evaluate(graph, [x, w])[0].item() == (2**40 + 4) * (2**30 + 1) % 2**64


def test_a_long_sum_rounds_once():
    graph = graph_of(build.reduce(Input((700_001,), f32), [0], Empty((), f32), "addf"))
    (total,) = reference.evaluate(graph, [np.full(700_001, 0.1, np.float32)])
    assert total == np.float32(float(np.float32(0.1)) * 700_001)


def test_precise_keeps_what_f32_would_round_away():
    big = expr.const(2**30, f32)

    def there_and_back(x):
        return expr.apply("subf", expr.apply("addf", x, big), big)

    x = Input((), f32)
    bits = build.elementwise(lambda v: expr.cast("bitcast", there_and_back(v), DType.i32), x)
    graph, one = graph_of(build.elementwise(there_and_back, x), bits), [np.float32(1)]
    assert reference.evaluate(graph, one) == [0, 0]
    assert reference.evaluate(graph, one, precise=True) == [1, 0x3F800000]


def test_unsigned_ports_and_foreign_byte_order():
    x = Input((2,), DType.i16)
    y = build.elementwise(lambda v: expr.apply("addi", v, expr.const(1, DType.i16)), x)
    graph = Graph("f", (Port("x", x, True),), (Port("y", y, True), Port("x", x)))
    unsigned, signed = reference.evaluate(graph, [np.array([65534, 7], ">u2")])
    np.testing.assert_array_equal(unsigned, np.array([65535, 8], np.uint16), strict=True)
    np.testing.assert_array_equal(signed, np.array([-2, 7], np.int16), strict=True)


def test_every_tensor_is_yielded_and_results_are_copies():
    x = Input((2, 3), f32)
    turned = build.transpose(x, [1, 0])
    graph, array = graph_of(build.reshape(turned, (6,)), x), np.ones((2, 3), np.float32)
    seen = [tensor for tensor, _ in reference.evaluate_all(graph, [array])]
    assert seen == [x, turned, graph.results[0].tensor]
    assert not any(np.shares_memory(r, array) for r in reference.evaluate(graph, [array]))


@pytest.mark.parametrize("arrays", [[], [np.zeros(3, np.float32)], [np.zeros(2, np.int32)]])
def test_wrong_inputs_are_refused(arrays):
    with pytest.raises(InputError):
        reference.evaluate(graph_of(Input((2,), f32)), arrays)


def test_the_windows_of_a_convolution_are_never_all_in_memory():
    graph = graph_of(convolution(Input((1, 200, 200, 16), f32), Input((9, 9, 16, 2), f32)))
    arrays = [np.ones(port.tensor.shape, np.float32) for port in graph.inputs]
    tracemalloc.start()
    (result,) = reference.evaluate(graph, arrays)
    _, peak = tracemalloc.get_traced_memory()
    tracemalloc.stop()
    assert (result == 9 * 9 * 16).all()
    assert peak < 192 * 192 * 9 * 9 * 16 * 8 / 6
