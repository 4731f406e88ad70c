"""The Python builder, against formulas written out in NumPy."""

import itertools
import math
from pathlib import Path

import numpy as np
import pytest

import iree_spv
from iree_spv import ops, reference
from iree_spv.errors import InputError
from iree_spv.frontend.builder import read_symbols
from iree_spv.ir import named


def integers(rng, *shape):
    return rng.integers(-4, 5, shape).astype(np.float32)


def graph_of(symbols):
    return read_symbols(symbols).specialize([], {})


def evaluate(function, x, *arguments, **options):
    symbol = function(ops.input(x.shape, x.dtype), *arguments, **options)
    (result,) = reference.evaluate(graph_of(symbol), [x])
    assert result.shape == symbol.shape
    return result


def at_taps(sizes, counts, stride, dilation):
    """For each tap, the positions that it meets as a window takes `counts` places."""
    for tap in itertools.product(*map(range, sizes)):
        spans = zip(tap, counts, stride, dilation, strict=True)
        yield tap, (..., *[slice(k * d, k * d + (n - 1) * s + 1, s) for k, n, s, d in spans])


def dense(weight, groups):
    """The weight of a grouped convolution, as the block-diagonal weight of a plain one."""
    rows, columns = len(weight) // groups, weight.shape[1]
    full = np.zeros((len(weight), columns * groups, *weight.shape[2:]))
    for g in range(groups):
        part = slice(g * rows, (g + 1) * rows)
        full[part, g * columns : (g + 1) * columns] = weight[part]
    return full


def convolve(x, weight, bias, stride, padding, dilation, groups):
    x = np.pad(x, [(0, 0), (0, 0), *[(p, p) for p in padding]])
    counts = (x.shape[2:] - (np.array(weight.shape[2:]) - 1) * dilation - 1) // stride + 1
    y, weight = bias.reshape(-1, *[1] * len(counts)), dense(weight, groups)
    for tap, positions in at_taps(weight.shape[2:], counts, stride, dilation):
        y = y + np.einsum("nc...,fc->nf...", x[positions], weight[:, :, *tap])
    return y


def scatter(x, weight, bias, stride, padding, extra, groups, dilation):
    """A transposed convolution by its definition: each input adds the weights to the output."""
    weight, inputs = dense(weight, groups), np.array(x.shape[2:])
    full = (inputs - 1) * stride + (np.array(weight.shape[2:]) - 1) * dilation + 1 + extra
    y = np.zeros((len(x), len(bias), *full)) + bias.reshape(-1, *[1] * len(full))
    for tap, positions in at_taps(weight.shape[2:], inputs, stride, dilation):
        y[positions] += np.einsum("nc...,cf->nf...", x, weight[:, :, *tap])
    return y[..., *[slice(p, n - p) for p, n in zip(padding, full, strict=True)]]


def random_convolution(seed):
    rng, rank = np.random.default_rng(seed), seed % 3 + 1
    groups, inputs, outputs = rng.integers(1, 3, 3)
    stride, dilation, padding, sizes = (rng.integers(1, 5, rank) for _ in range(4))
    x = integers(rng, 2, groups * inputs, *((sizes - 1) * dilation + rng.integers(1, 6, rank)))
    weight, bias = integers(rng, groups * outputs, inputs, *sizes), integers(rng, groups * outputs)
    return getattr(ops, f"conv{rank}d"), x, (weight, bias, stride, padding - 1, dilation, groups)


def random_transposed_convolution(seed):
    rng, rank = np.random.default_rng(seed), seed % 3 + 1
    groups, inputs, outputs = rng.integers(1, 3, 3)
    stride, dilation, sizes = (rng.integers(1, 5, rank) for _ in range(3))
    extra, padding = rng.integers(np.maximum(stride, dilation)), rng.integers(0, 2, rank)
    x = integers(rng, 2, groups * inputs, *rng.integers(3, 5, rank))
    weight, bias = integers(rng, groups * inputs, outputs, *sizes), integers(rng, groups * outputs)
    function = getattr(ops, f"conv_transpose{rank}d")
    return function, x, (weight, bias, stride, padding, extra, groups, dilation)


CONVOLUTIONS = [(random_convolution, convolve), (random_transposed_convolution, scatter)]


@pytest.mark.parametrize(("draw", "formula"), CONVOLUTIONS)
def test_random_convolutions(draw, formula):
    for seed in range(60):
        function, x, arguments = draw(seed)
        np.testing.assert_array_equal(evaluate(function, x, *arguments), formula(x, *arguments))


@pytest.mark.parametrize(("draw", "formula"), CONVOLUTIONS)
def test_random_convolutions_on_the_device(draw, formula, swiftshader):
    for seed in range(6):
        function, x, arguments = draw(seed)
        with iree_spv.compile(function(ops.input(x.shape), *arguments), device=swiftshader) as run:
            np.testing.assert_array_equal(run(x), formula(x, *arguments))


@pytest.mark.parametrize(
    ("weight", "groups", "name"),
    [
        ((6, 4, 3), 1, "conv_1d_ncw_fcw"),
        ((6, 4, 3, 3), 1, "conv_2d_nchw_fchw"),
        ((6, 2, 3, 3), 2, "conv_2d_ngchw_gfchw"),
        ((4, 1, 3, 3), 4, "depthwise_conv_2d_nchw_chw"),
        ((6, 4, 3, 3, 3), 1, "conv_3d_ncdhw_fcdhw"),
    ],
)
def test_a_convolution_is_the_named_op(weight, groups, name):
    rank = len(weight) - 2
    y = getattr(ops, f"conv{rank}d")(ops.input((1, 4, *[5] * rank)), np.ones(weight), groups=groups)
    assert [row.name for row in map(named.match, graph_of(y).ops) if row] == [f"linalg.{name}"]


def test_a_transposed_convolution_multiplies_no_inserted_zeros():
    y = ops.conv_transpose2d(ops.input((1, 3, 32, 32)), np.ones((3, 5, 4, 4)), stride=2)
    work = max(math.prod(loop.extent for loop in op.loops) for op in graph_of(y).ops)
    assert work == 3 * 5 * 4 * 4 * 33 * 33


def test_an_infinity_reaches_only_its_own_outputs_of_a_transposed_convolution():
    x = np.array([[[1, np.inf, 2]]], np.float32)
    y = evaluate(ops.conv_transpose1d, x, np.ones((1, 1, 3)), stride=2)
    np.testing.assert_array_equal(y, [[[1, 1, np.inf, np.inf, np.inf, 2, 2]]])


def test_named_padding_and_an_input_without_a_batch():
    x, weight = np.arange(5, dtype=np.float32)[None], np.ones((1, 1, 2))
    assert evaluate(ops.conv1d, x, weight, padding="same").tolist() == [[1, 3, 5, 7, 4]]
    assert evaluate(ops.conv1d, x, weight, stride=2, padding="same").tolist() == [[1, 5, 4]]
    assert evaluate(ops.conv1d, x, weight, padding="valid").tolist() == [[1, 3, 5, 7]]


def test_f16_is_summed_in_f32():
    x = np.ones((1, 4096, 1), np.float16)  # A sum kept in f16 would stop at 2048.
    assert evaluate(ops.conv1d, x, np.ones((1, 4096, 1))).item() == 4096
    assert evaluate(ops.mean, x).item() == 1


def test_pools():
    x = np.array([[[-1, -5, -2, -8, -3, -4]]], np.float32)
    assert evaluate(ops.max_pool1d, x, 2).tolist() == [[[-1, -2, -3]]]
    assert evaluate(ops.max_pool1d, x, 3, 2, 1, ceil_mode=True).tolist() == [[[-1, -2, -3, -4]]]
    assert evaluate(ops.max_pool1d, x.astype(np.int8), 2, 4, 1).tolist() == [[[-1, -3]]]
    assert evaluate(ops.max_pool1d, np.array([[[1, 200]]], np.uint8), 2).item() == 200
    assert evaluate(ops.avg_pool1d, x, 3, 2, 1, True).tolist() == [[[-2, -5, -5, -2]]]
    assert evaluate(ops.avg_pool1d, x, 3, 2, 1, True, False).tolist() == [[[-3, -5, -5, -4]]]


@pytest.mark.parametrize("size", [(1, 1), (3, 7), (4, 3), (9, 2)])
def test_adaptive_average(size):
    x = integers(np.random.default_rng(0), 2, 3, 6, 7)
    rows, columns = (
        [slice(o * n // m, math.ceil((o + 1) * n / m)) for o in range(m)]
        for n, m in zip((6, 7), size, strict=True)
    )
    means = np.array([[x[..., r, c].mean((2, 3)) for c in columns] for r in rows])
    actual = evaluate(ops.adaptive_avg_pool2d, x, size)
    np.testing.assert_allclose(actual, means.transpose(2, 3, 0, 1), 1e-6)


@pytest.mark.parametrize(
    ("left", "right"),
    [
        ((3,), (3,)),
        ((3,), (2, 3, 4)),
        ((2, 4, 3), (3,)),
        ((2, 1, 4, 3), (5, 3, 2)),
        ((2, 0), (0, 3)),
    ],
)
def test_matmul_broadcasts(left, right):
    rng = np.random.default_rng(0)
    a, b = integers(rng, *left), integers(rng, *right)
    np.testing.assert_array_equal(evaluate(ops.matmul, a, b), a @ b)
    np.testing.assert_array_equal(evaluate(lambda x: a @ x, b), a @ b)


@pytest.mark.parametrize(
    ("mode", "numpy_mode"),
    [("constant",) * 2, ("reflect",) * 2, ("replicate", "edge"), ("circular", "wrap")],
)
def test_pad(mode, numpy_mode):
    for rows, before, after in itertools.product((1, 2, 4), (0, 1, 3, 9), (0, 2, 7)):
        x = np.arange(1, rows * 3 + 1, dtype=np.float32).reshape(rows, 3)
        expected = np.pad(x[:, 1:], [(before, after), (0, 1)], numpy_mode)
        np.testing.assert_array_equal(evaluate(ops.pad, x, (-1, 1, before, after), mode), expected)


def logistic(x):
    return 1 / (1 + np.exp(-x))


FORMULAS = {
    ops.relu: lambda x: np.maximum(x, 0),
    ops.relu6: lambda x: x.clip(0, 6),
    ops.hardtanh: lambda x: x.clip(-1, 1),
    ops.leaky_relu: lambda x: np.maximum(x, x / 100),
    ops.elu: lambda x: np.where(x > 0, x, np.exp(x) - 1),
    ops.gelu: lambda x: x * np.vectorize(math.erfc)(-x / 2**0.5) / 2,
    ops.silu: lambda x: x * logistic(x),
    ops.mish: lambda x: x * np.tanh(np.logaddexp(0, x)),
    ops.softplus: lambda x: np.logaddexp(0, x),
    ops.sigmoid: logistic,
    ops.tanh: np.tanh,
    ops.hardsigmoid: lambda x: (x + 3).clip(0, 6) / 6,
    ops.hardswish: lambda x: x * (x + 3).clip(0, 6) / 6,
    lambda x: ops.softmax(x, 0): lambda x: np.exp(x) / np.exp(x).sum(0),
    lambda x: ops.log_softmax(x, -1): lambda x: x - np.log(np.exp(x).sum(1, keepdims=True)),
    lambda x: ops.mean(x, 1, keepdim=True): lambda x: x.mean(1, keepdims=True),
    lambda x: (2 - x) * x / 3 + np.arange(3) + 1 / -x: lambda x: (
        (2 - x) * x / 3 + [0, 1, 2] - 1 / x
    ),
    lambda x: ops.add(ops.mul(x, 2), x): lambda x: 3 * x,
    lambda x: ops.linear(x, [[1, 0, 2]], [5]): lambda x: x[:, :1] + 2 * x[:, 2:] + 5,
    lambda x: ops.batch_norm(x, [1, 2, 3], [3] * 3, eps=1): lambda x: (x - [1, 2, 3]) / 2,
    lambda x: ops.flatten(ops.permute(x, (1, 0))): lambda x: x.T.ravel(),
    lambda x: ops.cat([x, ops.reshape(x, (-1, 3))], -1): lambda x: np.hstack([x, x]),
    lambda x: ops.cast(ops.cast(x, "i16"), np.float32): np.trunc,
}


@pytest.mark.parametrize(("function", "formula"), FORMULAS.items())
def test_formulas(function, formula):
    x = np.array([[-200, -2.5, -0.25], [0.5, 4, 200]])
    assert reference.compare(evaluate(function, x.astype(np.float32)), formula(x), 1e-6) is None


def test_arguments_are_the_inputs_used_in_order_of_creation(swiftshader):
    first, _, last = ops.input(2, name="a"), ops.input(3), ops.input(2, "u8")
    both = (ops.cast(last, "f32") - first, last)
    assert [given.name for given in read_symbols(both).parameters] == ["a", "input1"]
    with iree_spv.compile(both, device=swiftshader) as program:
        difference, same = program(np.array([1, 2], np.float32), np.array([200, 3], np.uint8))
    assert (difference.tolist(), same.tolist()) == ([199, 1], [200, 3])


def test_the_manual_names_everything():
    page = (Path(__file__).parents[1] / "docs" / "python.md").read_text()
    assert [name for name in ops.__all__ if f"`{name}" not in page] == []


def test_constants_are_copied():
    weight = np.ones(2, np.float32)
    y = ops.input(2) * weight
    weight[:] = 7
    assert reference.evaluate(graph_of(y), [np.ones(2, np.float32)])[0].tolist() == [1, 1]


X, W = ops.input((1, 4, 5, 5)), np.ones((6, 4, 3, 3))


@pytest.mark.parametrize(
    ("mistake", "message"),
    [
        (lambda: ops.input((2, -1)), "negative extent"),
        (lambda: ops.input((2, None)), "made of integers"),
        (lambda: ops.input((2**16, 2**16)), "exceeds"),
        (lambda: ops.input(2, "i4"), "dtype must be"),
        (lambda: ops.conv2d(X, W, groups=2), "does not fit the 4 channels"),
        (lambda: ops.conv2d(X, W, groups=0), "must be positive"),
        (lambda: ops.conv2d(X, W, stride=0), "stride must be positive"),
        (lambda: ops.conv2d(X, W, stride=(1, 1, 1)), "one number, or 2"),
        (lambda: ops.conv2d(X, W, padding="full"), "'same' or 'valid'"),
        (lambda: ops.conv2d(X, W, dilation=3), "spans 7"),
        (lambda: ops.conv2d(X, W, np.ones(5)), "each of 6 output channels"),
        (lambda: ops.conv2d(X, "weights"), "expected a Symbol"),
        (lambda: ops.conv1d(X, W), "must have 3 axes"),
        (lambda: ops.conv_transpose2d(X, W[:4], output_padding=1), "less than the stride"),
        (lambda: ops.conv_transpose2d(X, W[:4], padding=4), "no output"),
        (lambda: ops.max_pool2d(X, 2, padding=2), "at most half"),
        (lambda: X + ops.input(5, "f16"), "one type"),
        (lambda: X + np.ones(4), "do not broadcast"),
        (lambda: X @ np.ones((4, 4)), "inner extents"),
        (lambda: ops.input(2, "u8") + 300, "cannot hold"),
        (lambda: ops.input(2, "i32") / 2, "needs a float type"),
        (lambda: ops.sigmoid(ops.input(2, "i32")), "needs a float type"),
        (lambda: ops.softmax(X, 4), "no axis 4"),
        (lambda: ops.reshape(X, (-1, 3)), "cannot be reshaped"),
        (lambda: ops.permute(X, (0, 0, 1, 2)), "does not permute"),
        (lambda: ops.pad(X, (1, 1, 1)), "pair of amounts"),
        (lambda: ops.cat([X, W], 1), "may differ only along"),
        (lambda: ops.cat([]), "nothing to concatenate"),
        (lambda: read_symbols([X, W]), "expected a result"),
        (lambda: read_symbols(ops.input(1, name="a") + ops.input(1, name="a")), "different names"),
    ],
)
def test_mistakes(mistake, message):
    with pytest.raises(InputError, match=message):
        mistake()
