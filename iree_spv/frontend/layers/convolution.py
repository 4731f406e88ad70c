"""Convolution and transposed convolution in one to three dimensions: each is one sum of products
with linear accesses, between views."""

from __future__ import annotations

import math
from collections.abc import Sequence
from dataclasses import dataclass, replace

from iree_spv.frontend.layers import movement
from iree_spv.frontend.layers.algebra import initial_sum, linalg_op
from iree_spv.frontend.layers.value import Value, cast, check_shape, require, same_type
from iree_spv.frontend.layers.window import Window, axes, check_image, cover, steps
from iree_spv.index import Index, ceil_div, variable
from iree_spv.ir import build, expr
from iree_spv.ir.graph import Access
from iree_spv.sizes import same


def convolution(
    x: Value, weight: Value, bias: Value | None, windows: Sequence[Window], groups: int
) -> Value:
    """The weight's axes are output channels, input channels per group, then the taps."""
    _check_operands(x, weight, bias, windows, groups)
    (batch, channels), (features, per_group) = x.shape[:2], weight.shape[:2]
    require(
        same(channels, per_group * groups) and features % groups == 0,
        f"with {groups} group(s), the weight {weight} does not fit the {channels} channels of {x}",
    )
    _check_bias(bias, features)
    image, counts = cover(x, windows, x.filled(0))
    rank, made, summed = len(windows), {"oc": features // groups}, {"ic": per_group}
    shared = {"g": groups} if groups > 1 else {}
    if 1 < groups == channels == features:
        shared, made, summed = {"c": groups}, {}, {}

    def split(value: Value, leading: dict[str, int]) -> Value:
        return movement.reshape(value, [*leading.values(), *value.shape[2:]])

    reads, weighs, writes = shared | summed, shared | made | summed, shared | made
    row = linalg_op(
        [
            ["n", *reads, *axes("", rank)],
            [*weighs, *axes("k", rank)],
            ["n", *writes, *axes("o", rank)],
        ]
    )
    bias = bias and movement.reshape(bias, [*writes.values(), *[1] * rank])
    start = initial_sum(x, bias, [batch, *writes.values(), *counts])
    inputs = [split(image, {"n": batch} | reads).tensor, split(weight, weighs).tensor]
    total = row.build(inputs, start, *steps(windows)).result
    return cast(x.holding(build.reshape(total, (batch, features, *counts))), x.dtype, x.unsigned)


@dataclass(frozen=True)
class _Phases:
    """One axis of a transposed convolution, as `count` interleaved plain convolutions.

    Input `i` and tap `k` meet at position `i * stride + k * dilation`. Without the common factor
    `gap`, and with `k = j * count + phase`, that is `(i + j * step) * count + phase * step`: each
    phase convolves the input with every `count`-th tap, and fills every `count`-th position.
    """

    window: Window
    extent: int  # Of the input.

    @property
    def gap(self) -> int:
        return math.gcd(self.window.stride, self.window.dilation)

    @property
    def count(self) -> int:
        return self.window.stride // self.gap

    @property
    def step(self) -> int:
        return self.window.dilation // self.gap

    @property
    def taps(self) -> int:
        return ceil_div(self.window.size, self.count)

    @property
    def output_extent(self) -> int:
        window = self.window
        return (self.extent - 1) * window.stride + window.span - window.low - window.high

    def source(self, output: Index) -> tuple[Index, Index]:
        """The phase that fills an output position, and the place in that phase."""
        position = (output + self.window.low) // self.gap
        phase = position * pow(self.step, -1, self.count) % self.count
        return phase, position // self.count - phase * self.step // self.count

    @property
    def places(self) -> tuple[int, int]:
        """The first and the last of the places that the output takes from some phase."""
        _, place = self.source(variable("output", self.output_extent))
        return place.low, place.high

    @property
    def plain(self) -> Window:
        """The window of each phase's convolution, whose taps run backwards."""
        first, last = self.places
        low = (self.taps - 1) * self.step - first
        return Window(self.taps, 1, self.step, low, last + 1 - self.extent)

    def tap(self, phase: Index, backwards: Index) -> Index:
        return (self.taps - 1 - backwards) * self.count + phase


def transposed_convolution(
    x: Value, weight: Value, bias: Value | None, windows: Sequence[Window], groups: int
) -> Value:
    """The weight's axes are input channels, output channels per group, then the taps.

    A window's padding is cut from the result; a negative amount extends it.
    """
    _check_operands(x, weight, bias, windows, groups)
    (batch, channels), rank = x.shape[:2], len(windows)
    require(
        same(channels, weight.shape[0]) and channels % groups == 0,
        f"with {groups} group(s), the weight {weight} does not fit the {channels} channels of {x}",
    )
    _check_bias(bias, weight.shape[1] * groups)
    split = [_Phases(window, extent) for window, extent in zip(windows, x.shape[2:], strict=True)]
    require(all(axis.output_extent > 0 for axis in split), f"the padding leaves no output of {x}")
    check_shape([axis.output_extent for axis in split])
    plain = [axis.plain for axis in split]
    image, counts = cover(x, plain, x.filled(0))
    image = movement.reshape(image, [batch, groups, channels // groups, *image.shape[2:]])
    filters = _by_phase(weight, groups, split)
    phases, taps = axes("p", rank), axes("k", rank)
    row = linalg_op(
        [
            ["n", "g", "ic", *axes("", rank)],
            ["g", "oc", *phases, "ic", *taps],
            ["n", "g", "oc", *phases, *axes("o", rank)],
        ]
    )
    biases = bias and movement.reshape(bias, [groups, weight.shape[1], *[1] * 2 * rank])
    start = initial_sum(x, biases, [batch, *filters.shape[: 2 + rank], *counts])
    op = row.build([image.tensor, filters.tensor], start, *steps(plain))
    # Where the stride does not divide the window, some phases get a tap of zero. The input is
    # dropped there too, so that an infinity in it does not turn into NaN.
    index = {loop.name: loop.index for loop in op.loops}
    is_real_tap = expr.all_of(
        expr.within(axis.tap(index[phase], index[tap]), axis.window.size)
        for axis, phase, tap in zip(split, phases, taps, strict=True)
    )
    if x.dtype.is_float:
        element = expr.arg(0, x.dtype)
        guarded = expr.select(is_real_tap, element, expr.const(0, x.dtype))
        op = replace(op, body=expr.substitute(op.body, values={element: guarded}))
    return _interleave(cast(x.holding(op.result), x.dtype, x.unsigned), bias or x.filled(0), split)


def _by_phase(weight: Value, groups: int, split: Sequence[_Phases]) -> Value:
    """The weight with the axes: group, output channel, phases, input channel, taps."""
    missing = [axis.taps * axis.count - axis.window.size for axis in split]
    padded = movement.pad(weight, [0] * weight.rank, [0, 0, *missing], weight.filled(0))
    per_group = weight.shape[0] // groups
    counts, extents = [axis.count for axis in split], [axis.taps for axis in split]
    shape = [groups, weight.shape[1], *counts, per_group, *extents]
    g, oc, *rest = build.point(shape)
    phases, ic, taps = rest[: len(split)], rest[len(split)], rest[len(split) + 1 :]
    return movement.view(
        padded, shape, [g * per_group + ic, oc, *map(_Phases.tap, split, phases, taps)]
    )


def _interleave(by_phase: Value, bias: Value, split: Sequence[_Phases]) -> Value:
    """Weave the phases into one image. Positions that no tap reaches hold the bias."""
    batch, groups, per_group = by_phase.shape[:3]
    shape = [batch, groups * per_group, *[axis.output_extent for axis in split]]
    n, channel, *outputs = build.point(shape)
    phases, places, is_reached = [], [], []
    for axis, output in zip(split, outputs, strict=True):
        phase, place = axis.source(output)
        phases.append(phase)
        places.append(place - axis.places[0])
        is_reached.append(expr.within((output + axis.window.low) % axis.gap, 1))
    divisor = max(per_group, 1)
    woven = Access(by_phase.tensor, (n, channel // divisor, channel % divisor, *phases, *places))
    reached = expr.all_of(is_reached)
    if reached is expr.TRUE:
        return movement.view(by_phase, shape, woven.indices)
    inputs = [woven, Access(bias.tensor, (channel,) * bias.rank)]
    return by_phase.holding(
        build.compute("linalg.generic", shape, inputs, lambda a, b: expr.select(reached, a, b))
    )


def _check_operands(
    x: Value, weight: Value, bias: Value | None, windows: Sequence[Window], groups: int
) -> None:
    check_image(x, len(windows))
    same_type(x, weight, bias)
    sizes = tuple(window.size for window in windows)
    require(weight.shape[2:] == sizes, f"the weight {weight} does not fit a window of {sizes}")
    require(groups > 0, f"the number of groups must be positive, not {groups}")


def _check_bias(bias: Value | None, features: int) -> None:
    fits = bias is None or bias.shape == (features,)
    require(fits, f"the bias {bias} must hold one number for each of {features} output channels")
