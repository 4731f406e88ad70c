"""Build a program in Python, with the names, defaults and layouts of `torch.nn.functional`.

Start from `input`, and give the last result to `iree_spv.compile`. An operand may be a `Symbol`,
a NumPy array or a number. What does not fit raises `InputError` at once.
"""

from __future__ import annotations

import math
import numbers
import operator
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from typing import Any, TypeAlias

import numpy as np

from iree_spv.dtypes import DType
from iree_spv.errors import InputError
from iree_spv.frontend.builder import Operand, Symbol, argument, as_values, recorded
from iree_spv.frontend.layers import activations, algebra, convolution, movement, pooling, value
from iree_spv.frontend.layers.scalar import Scalar
from iree_spv.frontend.layers.value import Value, require
from iree_spv.frontend.layers.window import Window, check_image
from iree_spv.sizes import Dim, Size

__all__ = [
    *("Symbol", "input", "cast"),
    *("conv1d", "conv2d", "conv3d", "conv_transpose1d", "conv_transpose2d", "conv_transpose3d"),
    *("max_pool1d", "max_pool2d", "max_pool3d", "avg_pool1d", "avg_pool2d", "avg_pool3d"),
    *("adaptive_avg_pool1d", "adaptive_avg_pool2d", "adaptive_avg_pool3d", "mean"),
    *("matmul", "linear", "add", "mul", "batch_norm", "softmax", "log_softmax"),
    *("relu", "relu6", "leaky_relu", "elu", "gelu", "silu", "mish", "softplus", "sigmoid", "tanh"),
    *("hardsigmoid", "hardswish", "hardtanh", "pad", "reshape", "flatten", "permute", "cat"),
]

Sizes: TypeAlias = int | Sequence[int]

_TYPES = {name: (dtype, False) for name, dtype in DType.__members__.items() if name != "index"}
_TYPES |= {f"u{bits}": (DType(f"i{bits}"), True) for bits in (8, 16, 32, 64)}
_PAD_MODES = {"constant": "", "reflect": "reflect", "replicate": "edge", "circular": "wrap"}


def input(
    shape: int | Dim | Sequence[int | Dim], dtype: Any = "f32", name: str | None = None
) -> Symbol:
    """An argument of the program. `dtype` is a name such as "f16" or "u8", or a NumPy type.

    An extent may be a `Dim`. Other ops then take the sizes in `Symbol.shape` as they take numbers.
    """
    element, unsigned = _element_type(dtype)
    require(name is None or isinstance(name, str), f"a name must be a string, not {name!r}")
    extents = [it if isinstance(it, Dim) else _integer("shape", it) for it in _listed(shape)]
    require(not any(isinstance(it, Size) for it in extents), "give an input's range as a Dim")
    return argument(extents, element, name or "", unsigned)


@recorded
def cast(input: Operand, dtype: Any) -> Symbol:
    """Convert to a type, named as for `input`."""
    return Symbol(value.cast(as_values(input)[0], *_element_type(dtype)))


@dataclass(frozen=True)
class _Spatial:
    """The ops whose windows slide along `rank` axes. An input may lack the batch axis."""

    rank: int

    @recorded
    def conv(
        self,
        input: Operand,
        weight: Operand,
        bias: Operand | None = None,
        stride: Sizes = 1,
        padding: Sizes | str = 0,
        dilation: Sizes = 1,
        groups: int = 1,
    ) -> Symbol:
        """Convolve with a weight of shape (output channels, input channels / groups, *taps).

        `padding` is an amount, an amount per axis, "valid" or "same". "same" gives outputs of
        extent `ceil(extent / stride)`, and puts an odd element of padding at the end.
        """
        x, w, b = _with_bias(input, weight, bias)
        named = padding if isinstance(padding, str) else ""
        is_known = not isinstance(padding, str) or named in ("same", "valid")
        require(is_known, f"padding must be an amount, 'same' or 'valid', not {padding!r}")
        windows = self._windows(self._taps(w), stride, 0 if named else padding, dilation)

        def layer(image: Value) -> Value:
            same = map(Window.same, windows, image.shape[2:])
            chosen = list(same) if named == "same" else windows
            return convolution.convolution(image, w, b, chosen, _integer("groups", groups))

        return self._batched(layer, x)

    @recorded
    def conv_transpose(
        self,
        input: Operand,
        weight: Operand,
        bias: Operand | None = None,
        stride: Sizes = 1,
        padding: Sizes = 0,
        output_padding: Sizes = 0,
        groups: int = 1,
        dilation: Sizes = 1,
    ) -> Symbol:
        """The weight's shape is (input channels, output channels / groups, *taps)."""
        x, w, b = _with_bias(input, weight, bias)
        windows, count = [], _integer("groups", groups)
        extras = self._sizes("output_padding", output_padding)
        plain = self._windows(self._taps(w), stride, padding, dilation)
        for window, extra in zip(plain, extras, strict=True):
            fits = extra < max(window.stride, window.dilation)
            require(fits, "output_padding must be less than the stride or the dilation")
            windows.append(replace(window, high=window.high - extra))
        return self._batched(
            lambda v: convolution.transposed_convolution(v, w, b, windows, count), x
        )

    @recorded
    def max_pool(
        self,
        input: Operand,
        kernel_size: Sizes,
        stride: Sizes | None = None,
        padding: Sizes = 0,
        dilation: Sizes = 1,
        ceil_mode: bool = False,
    ) -> Symbol:
        """The maximum of each window. The stride defaults to the window's size."""
        windows = self._pool_windows(kernel_size, stride, padding, dilation)
        return self._batched(
            lambda x: pooling.pool(x, windows, "max", ceil_mode), *as_values(input)
        )

    @recorded
    def avg_pool(
        self,
        input: Operand,
        kernel_size: Sizes,
        stride: Sizes | None = None,
        padding: Sizes = 0,
        ceil_mode: bool = False,
        count_include_pad: bool = True,
    ) -> Symbol:
        """The mean of each window. The stride defaults to the window's size."""
        windows = self._pool_windows(kernel_size, stride, padding, 1)
        return self._batched(
            lambda x: pooling.average_pool(x, windows, ceil_mode, count_include_pad),
            *as_values(input),
        )

    @recorded
    def adaptive_avg_pool(self, input: Operand, output_size: Sizes) -> Symbol:
        """Means over windows chosen to give this size. A size of 1 is global average pooling."""
        shape = self._sizes("output_size", output_size)
        return self._batched(lambda x: pooling.adaptive_average_pool(x, shape), *as_values(input))

    def _batched(self, layer: Callable[[Value], Value], x: Value) -> Symbol:
        if x.rank == self.rank + 1:
            result = layer(movement.reshape(x, (1, *x.shape)))
            return Symbol(movement.reshape(result, result.shape[1:]))
        check_image(x, self.rank)
        return Symbol(layer(x))

    def _taps(self, weight: Value) -> tuple[int, ...]:
        require(weight.rank == self.rank + 2, f"the weight {weight} must have {self.rank + 2} axes")
        return weight.shape[2:]

    def _sizes(self, name: str, given: object) -> tuple[int, ...]:
        sizes = _integers(name, given)
        fits = len(sizes) in (1, self.rank) and all(size >= 0 for size in sizes)
        require(fits, f"{name} must be one number, or {self.rank}, none negative; not {given!r}")
        return sizes * (self.rank // len(sizes))

    def _windows(
        self, size: Sizes, stride: Sizes, padding: object, dilation: Sizes
    ) -> list[Window]:
        amounts = self._sizes("padding", padding)
        strides, dilations = self._sizes("stride", stride), self._sizes("dilation", dilation)
        sizes = self._sizes("kernel_size", size)
        return list(map(Window, sizes, strides, dilations, amounts, amounts))

    def _pool_windows(
        self, size: Sizes, stride: Sizes | None, padding: Sizes, dilation: Sizes
    ) -> list[Window]:
        windows = self._windows(size, size if stride is None else stride, padding, dilation)
        fits = all(window.low <= window.span // 2 for window in windows)
        require(fits, "a pool's padding must be at most half of its window")
        return windows


_RANKS = (_Spatial(1), _Spatial(2), _Spatial(3))
conv1d, conv2d, conv3d = (ops.conv for ops in _RANKS)
conv_transpose1d, conv_transpose2d, conv_transpose3d = (ops.conv_transpose for ops in _RANKS)
max_pool1d, max_pool2d, max_pool3d = (ops.max_pool for ops in _RANKS)
avg_pool1d, avg_pool2d, avg_pool3d = (ops.avg_pool for ops in _RANKS)
adaptive_avg_pool1d, adaptive_avg_pool2d, adaptive_avg_pool3d = (
    ops.adaptive_avg_pool for ops in _RANKS
)


@recorded
def mean(input: Operand, dim: Sizes | None = None, keepdim: bool = False) -> Symbol:
    """The mean over some axes, or over all."""
    (x,) = as_values(input)
    require(x.dtype.is_float, f"a mean needs a float type, not {x.type}")
    axes = range(x.rank) if dim is None else [x.axis(axis) for axis in _integers("dim", dim)]
    result = value.cast(algebra.mean(x, axes), x.dtype)
    return Symbol(result if keepdim else movement.squeeze(result, axes))


@recorded
def matmul(input: Operand, other: Operand) -> Symbol:
    """The matrix product, with NumPy's broadcasting. The same as `input @ other`."""
    return Symbol(algebra.matmul(*as_values(input, other)))


@recorded
def linear(input: Operand, weight: Operand, bias: Operand | None = None) -> Symbol:
    """`input @ weight.T + bias`."""
    x, w, b = _with_bias(input, weight, bias)
    require(w.rank in (1, 2), f"the weight {w} must have the shape (outputs, inputs)")
    return Symbol(algebra.matmul(x, movement.transpose(w, range(w.rank)[::-1]), b))


def add(input: Operand, other: Operand) -> Symbol:
    return _map(operator.add, input, other)


def mul(input: Operand, other: Operand) -> Symbol:
    return _map(operator.mul, input, other)


@recorded
def batch_norm(
    input: Operand,
    running_mean: Operand,
    running_var: Operand,
    weight: Operand | None = None,
    bias: Operand | None = None,
    *,
    eps: float = 1e-5,
) -> Symbol:
    """Batch normalisation for inference, over axis 1."""
    (x,) = as_values(input)
    weight = np.ones(x.shape[1:2]) if weight is None else weight
    bias = np.zeros(x.shape[1:2]) if bias is None else bias
    # Statistics are often f32 beside f16 activations, and would lose digits in f16.
    vectors = as_values(Symbol(value.widened(x)), running_mean, running_var, weight, bias)[1:]
    average, variance, scale, shift = vectors
    return Symbol(algebra.batch_norm(x, average, variance, scale, shift, _number("eps", eps)))


@recorded
def softmax(input: Operand, dim: int) -> Symbol:
    return Symbol(algebra.softmax(as_values(input)[0], [_integer("dim", dim)]))


@recorded
def log_softmax(input: Operand, dim: int) -> Symbol:
    return Symbol(algebra.log_softmax(as_values(input)[0], [_integer("dim", dim)]))


def relu(input: Operand) -> Symbol:
    return _map(activations.relu, input)


def relu6(input: Operand) -> Symbol:
    return hardtanh(input, 0, 6)


def hardtanh(input: Operand, min_val: float = -1.0, max_val: float = 1.0) -> Symbol:
    return _map(Scalar.clamp, input, min_val, max_val)


def leaky_relu(input: Operand, negative_slope: float = 0.01) -> Symbol:
    return _map(lambda x: activations.leaky_relu(x, _number("slope", negative_slope)), input)


def elu(input: Operand, alpha: float = 1.0) -> Symbol:
    return _map(lambda x: activations.elu(x, _number("alpha", alpha)), input)


def gelu(input: Operand, approximate: str = "none") -> Symbol:
    is_known = approximate in tuple(activations.GELU_FORMS)
    require(is_known, f"approximate must be 'none' or 'tanh', not {approximate!r}")
    return _map(activations.GELU_FORMS[approximate], input)


def silu(input: Operand) -> Symbol:
    return _map(activations.silu, input)


def mish(input: Operand) -> Symbol:
    return _map(activations.mish, input)


def softplus(input: Operand) -> Symbol:
    return _map(activations.softplus, input)


def sigmoid(input: Operand) -> Symbol:
    return _map(activations.sigmoid, input)


def tanh(input: Operand) -> Symbol:
    return _map(lambda x: x.call("tanh"), input)


def hardsigmoid(input: Operand) -> Symbol:
    return _map(activations.hardsigmoid, input)


def hardswish(input: Operand) -> Symbol:
    return _map(activations.hardswish, input)


@recorded
def pad(input: Operand, pad: Sizes, mode: str = "constant", value: float | None = None) -> Symbol:
    """`pad` holds (before, after) for the last axis, then for the one before it, and so on."""
    x, outside = as_values(input, 0 if value is None else value)
    amounts = _integers("pad", pad)
    fits = len(amounts) % 2 == 0 and len(amounts) <= 2 * x.rank
    require(fits, f"pad must hold a pair of amounts for each of the last axes of {x}: {pad!r}")
    require(mode in tuple(_PAD_MODES), f"mode must be one of {list(_PAD_MODES)}, not {mode!r}")
    amounts += (0,) * (2 * x.rank - len(amounts))
    low, high = amounts[0::2][::-1], amounts[1::2][::-1]
    if mode == "constant":
        return Symbol(movement.pad(x, low, high, outside))
    require(not value, f"mode {mode!r} takes no value")
    return Symbol(movement.pad_from_inside(x, low, high, _PAD_MODES[mode]))


@recorded
def reshape(input: Operand, shape: Sizes) -> Symbol:
    """One extent may be -1: it takes what the others leave."""
    return Symbol(movement.reshape(as_values(input)[0], _integers("shape", shape)))


@recorded
def flatten(input: Operand, start_dim: int = 0, end_dim: int = -1) -> Symbol:
    """Merge the axes from `start_dim` to `end_dim`, both included."""
    (x,) = as_values(input)
    x = x if x.rank else movement.reshape(x, [1])
    start, end = x.axis(_integer("start_dim", start_dim)), x.axis(_integer("end_dim", end_dim)) + 1
    require(start < end, "start_dim must not come after end_dim")
    shape = [*x.shape[:start], math.prod(x.shape[start:end]), *x.shape[end:]]
    return Symbol(movement.reshape(x, shape))


@recorded
def permute(input: Operand, dims: Sizes) -> Symbol:
    return Symbol(movement.transpose(as_values(input)[0], _integers("dims", dims)))


@recorded
def cat(tensors: Sequence[Operand], dim: int = 0) -> Symbol:
    require(isinstance(tensors, Sequence), f"expected a list of operands, not {tensors!r:.60}")
    return Symbol(movement.concat(as_values(*tensors), _integer("dim", dim)))


@recorded
def _map(formula: Callable[..., Scalar], *operands: Operand) -> Symbol:
    return Symbol(algebra.arithmetic(formula, *as_values(*operands)))


def _with_bias(x: Operand, w: Operand, bias: Operand | None) -> tuple[Value, Value, Value | None]:
    values = as_values(x, w) if bias is None else as_values(x, w, bias)
    return values[0], values[1], None if bias is None else values[2]


def _element_type(dtype: Any) -> tuple[DType, bool]:
    if isinstance(dtype, str) and dtype in _TYPES:
        return _TYPES[dtype]
    # Strings stop here: NumPy would read "f8" or "i4" as sizes in bytes.
    if isinstance(dtype, type | np.dtype) and (element := DType.of(np.dtype(dtype))):
        return element, np.dtype(dtype).kind == "u"
    raise InputError(f"dtype must be a NumPy type or one of {', '.join(_TYPES)}, not {dtype!r}")


def _integer(name: str, given: Any) -> int:
    try:
        return given if isinstance(given, Size) else operator.index(given)
    except TypeError:
        raise InputError(f"{name} must be made of integers, not {given!r:.60}") from None


def _integers(name: str, given: Any) -> tuple[int, ...]:
    return tuple(_integer(name, item) for item in _listed(given))


def _listed(given: Any) -> Any:
    is_many = isinstance(given, Sequence) or (isinstance(given, np.ndarray) and given.ndim)
    return given if is_many else [given]


def _number(name: str, given: Any) -> float:
    require(isinstance(given, numbers.Real), f"{name} must be a number, not {given!r:.60}")
    return float(given)
