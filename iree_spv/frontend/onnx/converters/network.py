"""Convolutions, pools, matrix products and normalisations."""

from __future__ import annotations

import math
from collections.abc import Sequence
from dataclasses import dataclass, field, replace

from iree_spv.dtypes import DType
from iree_spv.errors import SourceError
from iree_spv.frontend.layers import algebra, convolution, lookup, movement, pooling, scattering
from iree_spv.frontend.layers.scalar import Scalar
from iree_spv.frontend.layers.value import Value, apply, cast, require, widened
from iree_spv.frontend.layers.window import Window
from iree_spv.frontend.onnx import protos
from iree_spv.frontend.onnx.node import Call, converts
from iree_spv.index import ceil_div, linearize
from iree_spv.ir import build, expr
from iree_spv.ir.graph import Access
from iree_spv.sizes import maximum, minimum, same, same_shape

_AUTO_PADS = ("NOTSET", "", "VALID", "SAME_UPPER", "SAME_LOWER")


@dataclass(frozen=True, eq=False, repr=False)
class _Peaks(Value):
    """The indices of a MaxPool whose windows lie apart, each within its stride."""

    source: Sequence[int] = field(kw_only=True)  # The shape that was pooled.
    strides: Sequence[int] = field(kw_only=True)


def stated_windows(call: Call, x: Value, sizes: Sequence[int] = ()) -> list[Window]:
    """The windows, with the padding that `pads` states."""
    rank = x.rank - 2
    require(rank > 0, f"the input must have batch, channels and more axes: {x}")
    sizes = call.integers("kernel_shape", sizes, rank)
    strides, dilations = (call.integers(x, [1] * rank, rank) for x in ("strides", "dilations"))
    pads = call.integers("pads", [0] * 2 * rank, 2 * rank)
    is_automatic = call.choice("auto_pad", _AUTO_PADS, "") not in ("NOTSET", "")
    require(not (is_automatic and any(pads)), "pads and auto_pad cannot both be given")
    require(min(pads) >= 0, f"pads must not be negative: {pads}")
    return list(map(Window, sizes, strides, dilations, pads[:rank], pads[rank:]))


def _windows(call: Call, x: Value, sizes: Sequence[int] = ()) -> list[Window]:
    """Where a stride exceeds its window, SAME asks for a negative padding, which crops."""
    windows, mode = stated_windows(call, x, sizes), call.get("auto_pad")
    if not mode.startswith("SAME"):
        return windows

    def padded(window: Window, extent: int) -> Window:
        total = window.span - 1 - (extent - 1) % window.stride
        if total >= 0:
            return window.same(extent, mode == "SAME_UPPER")
        return replace(window, low=-((-total - (mode == "SAME_LOWER")) // 2))

    return list(map(padded, windows, x.shape[2:]))


@converts("Conv")
def conv(call: Call, x: Value, weight: Value, bias: Value | None = None) -> Value:
    windows = _windows(call, x, weight.shape[2:])
    require(
        all(window.low >= 0 for window in windows),
        f"auto_pad={call.get('auto_pad')!r} needs a negative padding, as the stride exceeds the "
        "kernel. ONNX defines none, and its reference and onnxruntime disagree; state pads instead",
    )
    return convolution.convolution(x, weight, bias, windows, call.get("group"))


@converts("ConvTranspose")
def conv_transpose(call: Call, x: Value, weight: Value, bias: Value | None = None) -> Value:
    stated, mode = stated_windows(call, x, weight.shape[2:]), call.get("auto_pad")
    rank, windows = len(stated), []
    extras = call.integers("output_padding", [0] * rank, rank)
    wanted = call.integers("output_shape")
    require(len(wanted) in (0, rank, x.rank), f"output_shape must hold {rank} numbers")
    for axis, (window, extra) in enumerate(zip(stated, extras, strict=True), -rank):
        full = (x.shape[axis] - 1) * window.stride + window.span + extra
        if wanted or mode.startswith("SAME"):
            excess = full - (wanted[axis] if wanted else x.shape[axis] * window.stride)
            require(
                wanted or excess >= 0,
                f"auto_pad={mode!r} needs a padding of {excess}, as the stride exceeds the kernel. "
                "ONNX defines no negative padding, and its reference and onnxruntime disagree; "
                "state pads and output_padding instead",
            )
            window = window.padded_by(maximum(excess, 0), mode == "SAME_UPPER")
            extra -= minimum(excess, 0)
        windows.append(replace(window, high=window.high - extra))
    return convolution.transposed_convolution(x, weight, bias, windows, call.get("group"))


def _pool_windows(call: Call, x: Value) -> list[Window]:
    """onnxruntime counts places by a division that truncates, so a window may exceed the input."""
    return [replace(window, may_overhang=True) for window in _windows(call, x)]


@converts("MaxPool")
def max_pool(call: Call, x: Value) -> list[Value]:
    windows, column_major = _pool_windows(call, x), call.choice("storage_order", (0, 1), 0)
    maxima = pooling.pool(x, windows, "max", bool(call.get("ceil_mode")))
    if not call.wants(1):
        return [maxima]
    positions = cast(pooling.positions_of_maxima(x, maxima, windows, column_major), DType.i64)
    is_tiled = not column_major and all(w.span <= w.stride and not w.low for w in windows)
    strides = [window.stride for window in windows]
    return [
        maxima,
        _Peaks(positions.tensor, source=x.shape, strides=strides) if is_tiled else positions,
    ]


@converts("AveragePool")
def average_pool(call: Call, x: Value) -> Value:
    ceil_mode, counts_padding = bool(call.get("ceil_mode")), bool(call.get("count_include_pad"))
    windows = _pool_windows(call, x)
    if call.version < 19 and not ceil_mode:  # Then onnxruntime counts an overhang as padding.
        extents = zip(windows, x.shape[2:], strict=True)
        windows = [replace(w, high=maximum(w.high, w.reach(n))) for w, n in extents]
    overhangs = (w.reach(n, ceil_mode) > w.high for w, n in zip(windows, x.shape[2:], strict=True))
    if counts_padding and any(w.dilation > 1 for w in windows) and any(overhangs):
        # Without dilations, models come from frameworks that leave the overhang out. So do we.
        raise SourceError(
            "dilations with ceil_mode and count_include_pad are not supported: ONNX's tests count "
            "the taps beyond the padding and onnxruntime does not; state that padding in pads"
        )
    return pooling.average_pool(x, windows, ceil_mode, counts_padding)


@converts("GlobalAveragePool")
def global_average_pool(call: Call, x: Value) -> Value:
    return cast(algebra.mean(x, range(2, x.rank)), x.dtype)


@converts("GlobalMaxPool")
def global_max_pool(call: Call, x: Value) -> Value:
    return cast(algebra.reduce(x, range(2, x.rank), "max"), x.dtype)


@converts("LpPool", "GlobalLpPool")
def lp_pool(call: Call, x: Value) -> Value:
    power = call.get("p")
    require(power > 0, f"p must be positive, not {power}")
    terms = apply(lambda element: abs(element).call("pow", power), widened(x))
    if call.op == "LpPool":
        total = pooling.pool(terms, _pool_windows(call, x), "add", bool(call.get("ceil_mode")))
    else:
        total = algebra.reduce(terms, range(2, x.rank), "add")
    return apply(lambda element: element.call("pow", 1 / power), total, dtype=x.dtype)


@converts("MaxUnpool", static=["output_shape"])
def max_unpool(call: Call, x: Value, positions: Value, *_: Value | None) -> Value:
    require(
        same_shape(positions.shape, x.shape), f"the indices {positions} must have the shape of {x}"
    )
    pairs = zip(stated_windows(call, x), x.shape[2:], strict=True)
    extents = [
        (n - 1) * window.stride + window.span - window.low - window.high for window, n in pairs
    ]
    shape = call.integers("output_shape", [*x.shape[:2], *extents], x.rank)
    zeros = movement.reshape(x.filled(0, shape), [-1])
    if isinstance(positions, _Peaks) and list(positions.source) == shape and x.tensor.size:
        here = build.point(shape)  # Only the window that a pixel lies in can name it.
        steps = zip(here, [1, 1, *positions.strides], x.shape, strict=True)
        window = [movement.clamp(index // stride, extent) for index, stride, extent in steps]
        own = lookup.at(linearize(here, shape))
        spread = [movement.view(value, shape, window) for value in (x, positions)]
        return apply(lambda peak, at: peak.where(at.to(DType.i32).compare("eq", own), 0), *spread)
    movement.check_positions(zeros, 0, positions)
    return movement.reshape(scattering.scatter(zeros, [positions], x), shape)


@converts("Col2Im", static=["image_shape", "block_shape"])
def columns_to_image(call: Call, x: Value, *_: Value) -> Value:
    extents = call.integers("image_shape")
    sizes = call.integers("block_shape", count=len(extents))
    windows = stated_windows(call, x.filled(0, [1, 1, *extents]), sizes)
    counts = [window.count(n) for window, n in zip(windows, extents, strict=True)]
    fits = (
        x.rank == 3 and x.shape[1] % math.prod(sizes) == 0 and same(x.shape[2], math.prod(counts))
    )
    require(fits, f"{x} does not hold {counts} blocks of {sizes}")
    blocks = movement.reshape(
        widened(x), [x.shape[0], x.shape[1] // math.prod(sizes), *sizes, *counts]
    )
    # Each pixel sums the blocks that overlap it, from the last that starts at or before it.
    shape, overlaps = [*blocks.shape[:2], *extents], [ceil_div(w.span, w.stride) for w in windows]
    here = build.point([*shape, *overlaps])
    taps, places, guards = [], [], []
    for w, pixel, back in zip(windows, here[2 : len(shape)], here[len(shape) :], strict=True):
        offset = (pixel + w.low) % w.stride + back * w.stride
        taps.append(offset // w.dilation)
        places.append((pixel + w.low) // w.stride - back)
        guards.append(expr.within(offset % w.dilation, 1))
    access = Access(blocks.tensor, (*here[:2], *taps, *places))
    is_there = Scalar(expr.all_of([build.in_range(access), *guards]))
    total = lookup.fold(shape, overlaps, "add", lambda _, term: (is_there, term), [], [access])
    return cast(total, x.dtype, x.unsigned)


@converts("MatMul")
def matmul(call: Call, a: Value, b: Value) -> Value:
    return algebra.matmul(a, b)


@converts("Gemm")
def gemm(call: Call, a: Value, b: Value, c: Value | None = None) -> Value:
    require(b.rank == 2, f"{b} must be a matrix")
    require(a.rank == 2 or call.version >= 29, f"before opset 29, {a} must be a matrix")
    if call.get("transA") and a.rank > 1:
        a = movement.transpose(a, [*range(a.rank - 2), -1, -2])
    b = movement.transpose(b, (1, 0)) if call.get("transB") else b
    alpha, beta = call.get("alpha"), call.get("beta")
    c = c if beta else None
    if alpha == 1 and (beta == 1 or c is None):
        return algebra.matmul(a, b, c)
    product = algebra.matmul(widened(a), widened(b))
    if c is None:
        return apply(lambda element: element * alpha, product, dtype=a.dtype)
    c = movement.broadcast(c, product.shape)
    return apply(lambda p, q: p * alpha + q * beta, product, c, dtype=a.dtype)


@converts("BatchNormalization")
def batch_norm(
    call: Call, x: Value, scale: Value, bias: Value, mean: Value, variance: Value
) -> Value:
    call.skip("momentum")  # It concerns training alone.
    call.choice("training_mode", [0], 0)
    call.choice("spatial", [1], 1)
    return algebra.batch_norm(x, mean, variance, scale, bias, call.get("epsilon"))


@converts("InstanceNormalization")
def instance_norm(call: Call, x: Value, scale: Value, bias: Value) -> Value:
    standard, _, _ = algebra.standardize(x, range(2, x.rank), call.get("epsilon"))
    scale, bias = algebra.per_channel(x, scale), algebra.per_channel(x, bias)
    return algebra.scale_and_shift(standard, scale, bias, x.dtype)


@converts("GroupNormalization")
def group_norm(call: Call, x: Value, scale: Value, bias: Value) -> Value:
    groups = call.get("num_groups")
    fits = x.rank > 1 and groups > 0 and same(x.shape[1] % groups, 0)
    require(fits, f"the channels of {x} cannot be divided into {groups} groups")
    grouped = movement.reshape(x, [x.shape[0], groups, x.shape[1] // groups, *x.shape[2:]])
    axes = range(2, grouped.rank)
    standard, _, _ = algebra.standardize(_stashed(call, grouped), axes, call.get("epsilon"))
    if call.version >= 21:  # Before, the scale and the bias were per group.
        standard = movement.reshape(standard, x.shape)
    scale, bias = algebra.per_channel(standard, scale), algebra.per_channel(standard, bias)
    return movement.reshape(algebra.scale_and_shift(standard, scale, bias, x.dtype), x.shape)


@converts("LayerNormalization")
def layer_norm(call: Call, x: Value, scale: Value, bias: Value | None = None) -> list[Value]:
    axes, stashed = range(x.axis(call.get("axis")), x.rank), _stashed(call, x)
    standard, *statistics = algebra.standardize(stashed, axes, call.get("epsilon"))
    result = algebra.scale_and_shift(standard, scale, bias or x.filled(-0.0), x.dtype)
    require(result.shape == x.shape, f"the scale and the bias must broadcast to {x}")
    dtype, _ = protos.element_type(call.get("stash_type"))
    return [result, *[cast(statistic, dtype) for statistic in statistics]]


@converts("MeanVarianceNormalization")
def mean_variance_norm(call: Call, x: Value) -> Value:
    axes, epsilon = call.integers("axes") or range(x.rank), call.get("epsilon", 1e-9)
    centred = apply(Scalar.__sub__, widened(x), algebra.mean(x, axes))
    variance = algebra.mean(apply(lambda element: element * element, centred), axes)
    return apply(lambda a, b: a / (b.call("sqrt") + epsilon), centred, variance, dtype=x.dtype)


@converts("LpNormalization")
def lp_norm(call: Call, x: Value) -> Value:
    is_euclidean = call.choice("p", (1, 2)) == 2
    terms = apply(lambda a: a * a if is_euclidean else abs(a), widened(x))
    total = algebra.reduce(terms, [call.get("axis")], "add")
    norm = apply(lambda element: element.call("sqrt"), total) if is_euclidean else total
    return apply(lambda a, b: (a / b).where(b.compare("ne", 0), 0), x, norm)


@converts("LRN")
def local_response_norm(call: Call, x: Value) -> Value:
    size, alpha, beta, bias = map(call.get, ("size", "alpha", "beta", "bias"))
    require(x.rank > 1, f"{x} has no channels")
    squares = apply(lambda element: element * element, widened(x))
    # The channels take the place of an image's rows, so that a pool sums their neighbours.
    rows = movement.reshape(squares, [x.shape[0], 1, x.shape[1], math.prod(x.shape[2:])])
    total = pooling.pool(rows, [Window(size).padded_by(size - 1), Window(1)], "add")

    def normalized(element: Scalar, energy: Scalar) -> Scalar:
        base: Scalar = energy * (alpha / size) + bias
        return element / base.call("pow", beta)

    return apply(normalized, x, movement.reshape(total, x.shape))


def _stashed(call: Call, x: Value) -> Value:
    """`x` in a type at least as wide as the one that the node keeps its statistics in."""
    dtype, _ = protos.element_type(call.get("stash_type", 1))
    require(dtype.is_float, f"stash_type must be a float type, not {dtype}")
    return cast(x, dtype) if dtype.bits > x.dtype.bits else x
