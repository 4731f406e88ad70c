"""Spectra: DFT, STFT and the mel filter bank."""

from __future__ import annotations

import numpy as np

from iree_spv.frontend.layers import fourier, lookup, movement
from iree_spv.frontend.layers.scalar import Scalar
from iree_spv.frontend.layers.value import (
    Value,
    apply,
    cast,
    check_shape,
    check_table,
    constant,
    require,
    widened,
)
from iree_spv.frontend.layers.window import Window
from iree_spv.frontend.onnx import protos
from iree_spv.frontend.onnx.node import Call, converts
from iree_spv.index import minimum
from iree_spv.ir import build

_MEL_INPUTS = ["num_mel_bins", "dft_length", "sample_rate", "lower_edge_hertz", "upper_edge_hertz"]


@converts("DFT", static=["dft_length", "axis"])
def dft(call: Call, x: Value, *_: Value | None) -> Value:
    axis, is_onesided = x.axis(call.integers("axis", [-2], 1)[0]), call.get("onesided")
    require(axis < x.rank - 1, f"the last axis of {x} holds the parts of a number, not a signal")
    require(x.shape[-1] in (1, 2), f"the last axis of {x} must hold a real or a complex number")
    signal, is_inverse = movement.move_axis(widened(x), axis, -2), call.get("inverse")
    whole = 2 * (x.shape[axis] - 1) if is_inverse and is_onesided else x.shape[axis]
    (n,) = call.integers("dft_length", [whole], 1)
    require(n > 0, f"the transform's length must be positive, not {n}")
    if not is_inverse:
        result = _spectrum(fourier.fitted(signal, n), is_onesided)
    else:
        total = fourier.transform((_mirrored if is_onesided else fourier.fitted)(signal, n), 1)
        kept = movement.take(total, {x.rank - 1: range(1 if is_onesided else 2)})
        result = apply(lambda element: element / n, kept)
    return cast(movement.move_axis(result, -2, axis), x.dtype)


@converts("STFT", static=["frame_step", "frame_length"])
def stft(call: Call, x: Value, _: Value, window: Value | None = None, *rest: Value | None) -> Value:
    x = movement.stack([x], 2) if x.rank == 2 else x  # As PyTorch writes it, and onnxruntime reads.
    require(x.rank == 3 and x.shape[2] in (1, 2), f"{x} is no batch of real or complex signals")
    (n,) = call.integers("frame_length", [window.tensor.size if window else x.shape[1]], 1)
    require(not window or window.shape == (n,), f"the window {window} must hold {n} numbers")
    (step,) = call.integers("frame_step", count=1)
    shape = [x.shape[0], Window(n, step).count(x.shape[1]), n, x.shape[2]]
    check_shape(shape)
    batch, frame, sample, part = build.point(shape)
    frames = movement.view(widened(x), shape, [batch, frame * step + sample, part])
    frames = apply(Scalar.__mul__, frames, movement.along(window, 0, 2)) if window else frames
    return cast(_spectrum(frames, call.get("onesided")), x.dtype)


@converts("MelWeightMatrix", static=_MEL_INPUTS)
def mel_weights(call: Call, *inputs: Value) -> Value:
    require(all(x.tensor.size == 1 for x in inputs), "each input must hold one number")
    bands, length, rate, *hertz = (call.array(name).item() for name in _MEL_INPUTS)
    fits = min(bands, length, rate) > 0 and 0 <= hertz[0] <= hertz[1] < np.inf
    require(fits, "its sizes and rate must be positive, and its edges in order")
    check_table((length // 2 + 1) * bands, "the matrix")
    # Evenly spaced in mels. As ONNX defines them, the edges stop a step short of the upper one.
    first, last = np.log10(1 + np.array(hertz) / 700)
    mels = np.linspace(first, last, bands + 2, endpoint=False)
    edges = np.floor((length + 1) * 700 * (10**mels - 1) / rate)
    require(edges[-2] <= length // 2, "the upper edge lies beyond half of the sample rate")
    low, peak, high, bins = edges[:-2], edges[1:-1], edges[2:], np.arange(length // 2 + 1)[:, None]
    slopes = np.where(bins < peak, peak - low, high - peak)
    weights = np.maximum(1 - abs(bins - peak) / np.maximum(slopes, 1), 0)
    return constant(weights.astype(protos.zero(call.get("output_datatype")).numpy))


def _spectrum(x: Value, is_onesided: bool) -> Value:
    n = x.shape[-2]
    kept = range(n // 2 + 1 if is_onesided else n)
    return movement.take(fourier.transform(x, -1), {x.rank - 2: kept})


def _mirrored(half: Value, n: int) -> Value:
    """The whole spectrum of a real signal: its second half is the first one's conjugate."""
    shape = [*half.shape[:-2], n, half.shape[-1]]
    *batch, k, part = build.point(shape)
    folded = movement.clamp(minimum(k, n - k), n // 2 + 1)
    whole = movement.view(fourier.fitted(half, n // 2 + 1), shape, [*batch, folded, part])
    is_negated = (lookup.at(k) > n // 2) & (lookup.at(part) > 0)
    return apply(lambda element: (-element).where(is_negated, element), whole)
