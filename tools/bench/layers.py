"""Convolution layers from JSON: their seeded data, their MLIR, and their answer in float64.

Nothing here uses the compiler. Arrays are channels-first, as in PyTorch, unless a name says not.
"""

from __future__ import annotations

import json
import math
import sys
import zlib
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path
from typing import Any, TypeAlias

import numpy as np
from numpy.typing import NDArray

Array: TypeAlias = NDArray[Any]

MAIN = Path(__file__).parent.parent / "layers.json"
OTHER_FORMS = MAIN.with_name("layers_other_forms.json")


@dataclass(frozen=True)
class Layer:
    """Zero padding, a convolution with constant weights, bias and ReLU. Sums are in f32."""

    name: str
    size: tuple[int, ...]
    cin: int
    cout: int
    kernel: tuple[int, ...]
    pad: tuple[int, ...]
    stride: int = 1
    dilation: int = 1
    groups: int = 1
    channels_last: bool = True  # The layout of the MLIR function's argument and result.
    batch: int = 1
    dtype: str = "f32"  # Or "f16".

    @property
    def padded_size(self) -> tuple[int, ...]:
        return tuple(n + 2 * p for n, p in zip(self.size, self.pad, strict=True))

    @property
    def output_size(self) -> tuple[int, ...]:
        pairs = zip(self.padded_size, self.kernel, strict=True)
        return tuple((n - self.dilation * (k - 1) - 1) // self.stride + 1 for n, k in pairs)

    @property
    def flops(self) -> int:
        return 2 * self.batch * math.prod(self.output_size) * self.weights.size

    @cached_property
    def image(self) -> Array:
        return self._random("image", self.batch, self.cin, *self.size)

    @cached_property
    def weights(self) -> Array:
        shape = (self.cout, self.cin // self.groups, *self.kernel)
        return self._random("weights", *shape, scale=math.prod(shape[1:]) ** -0.5)

    @cached_property
    def bias(self) -> Array:
        return self._random("bias", self.cout)

    def _random(self, role: str, *shape: int, scale: float = 1.0) -> Array:
        generator = np.random.default_rng(zlib.crc32(f"{self.name} {role}".encode()))
        values = generator.standard_normal(shape, np.float32) * scale
        return values.astype(f"float{self.dtype[1:]}")

    def in_layout(self, array: Array) -> Array:
        """An image or an answer as the MLIR function has it."""
        return np.ascontiguousarray(np.moveaxis(array, 1, -1) if self.channels_last else array)

    def checked_part(self, batch: Array) -> Array:
        """The first image and the last: answers for a whole batch would take minutes."""
        return batch[:: max(len(batch) - 1, 1)]

    def answer(self) -> Array:
        """`checked_part` of the result in float64, as one matrix product per tap of the window."""
        image = self.checked_part(self.image).astype(float)
        image = np.pad(image, [(0, 0), (0, 0), *((p, p) for p in self.pad)])
        weights = self.weights.astype(float).reshape(self.groups, -1, *self.weights.shape[1:])
        total = self.bias.astype(float).reshape(self.groups, -1, 1)
        for tap in np.ndindex(self.kernel):
            window = [
                slice(k * self.dilation, k * self.dilation + n * self.stride, self.stride)
                for k, n in zip(tap, self.output_size, strict=True)
            ]
            seen = image[:, :, *window].reshape(len(image), self.groups, weights.shape[2], -1)
            total = total + weights[..., *tap] @ seen
        result: Array = np.maximum(total, 0).reshape(len(image), self.cout, *self.output_size)
        return result

    def mlir(self) -> str:
        """The layer as a function of its image, in named linalg ops."""
        element, rank = self.dtype, len(self.size) + 2
        channel_axis = rank - 1 if self.channels_last else 1

        def arranged(batch: int, channels: list[int], size: tuple[int, ...]) -> list[int]:
            return [batch, *size, *channels] if self.channels_last else [batch, *channels, *size]

        op, weights = self._convolution()
        grouped = weights.ndim > rank

        def tensor(channels: int, size: tuple[int, ...], of: str, grouped: bool = False) -> str:
            parts = [self.groups, channels // self.groups] if grouped else [channels]
            return _tensor(arranged(self.batch, parts, size), of)

        image = tensor(self.cin, self.size, element)
        padded = tensor(self.cin, self.padded_size, element)
        operand = tensor(self.cin, self.padded_size, element, grouped)
        sums = tensor(self.cout, self.output_size, "f32", grouped)
        merged = tensor(self.cout, self.output_size, "f32")
        result = tensor(self.cout, self.output_size, element)
        filters, bias = _tensor(list(weights.shape), element), _tensor([self.cout], "f32")
        lines = [
            f"%weights = arith.constant {_dense(weights)} : {filters}",
            f"%bias = arith.constant {_dense(self.bias.astype(np.float32))} : {bias}",
            "%zero = arith.constant 0.0 : f32",
        ]
        value = "%image"
        if any(self.pad):
            widths = arranged(0, [0], self.pad)
            lines += [
                f"%nothing = arith.constant 0.0 : {element}",
                f"%padded = tensor.pad %image low{widths} high{widths} {{",
                f"^bb0({', '.join(f'%i{k}: index' for k in range(rank))}):",
                f"  tensor.yield %nothing : {element}",
                f"}} : {image} to {padded}",
            ]
            value = "%padded"
        axes = [[k + (k > channel_axis)] + [k + 1] * (k == channel_axis) for k in range(rank)]
        if grouped:
            shape = arranged(self.batch, [self.groups, self.cin // self.groups], self.padded_size)
            lines.append(
                f"%grouped = tensor.expand_shape {value} {axes} output_shape {shape}"
                f" : {padded} into {operand}"
            )
            value = "%grouped"
        steps = _tensor([len(self.size)], "i64")
        lines += [
            f"%empty = tensor.empty() : {sums}",
            f"%start = linalg.fill ins(%zero : f32) outs(%empty : {sums}) -> {sums}",
            f"%sums = linalg.{op} {{dilations = dense<{self.dilation}> : {steps},"
            f" strides = dense<{self.stride}> : {steps}}}",
            f"  ins({value}, %weights : {operand}, {filters}) outs(%start : {sums}) -> {sums}",
        ]
        if grouped:
            lines.append(f"%merged = tensor.collapse_shape %sums {axes} : {sums} into {merged}")
        loops = ", ".join(f"d{k}" for k in range(rank))
        maps = [f"affine_map<({loops}) -> ({x})>" for x in (loops, f"d{channel_axis}", loops)]
        narrows = element != "f32"
        lines += [
            f"%unset = tensor.empty() : {result}",
            f"%result = linalg.generic {{indexing_maps = [{', '.join(maps)}],",
            f"    iterator_types = {json.dumps(['parallel'] * rank)}}}",
            f"    ins({'%merged' if grouped else '%sums'}, %bias : {merged}, {bias})"
            f" outs(%unset : {result}) {{",
            f"^bb0(%sum: f32, %offset: f32, %unused: {element}):",
            "  %shifted = arith.addf %sum, %offset : f32",
            "  %active = arith.maximumf %shifted, %zero : f32",
            *[f"  %narrow = arith.truncf %active : f32 to {element}"] * narrows,
            f"  linalg.yield {'%narrow' if narrows else '%active'} : {element}",
            f"}} -> {result}",
            f"return %result : {result}",
        ]
        body = "".join(f"  {line}\n" for line in lines)
        return f"func.func @main(%image: {image}) -> {result} {{\n{body}}}\n"

    def _convolution(self) -> tuple[str, Array]:
        """The linalg op for this kind of layer, and the weights in that op's layout."""
        rank, weights = len(self.size), self.weights
        axes = "dhw"[-rank:]
        image = f"n{axes}c" if self.channels_last else f"nc{axes}"
        if self.groups == 1 and self.channels_last:
            return f"conv_{rank}d_{image}_{axes}cf", np.moveaxis(weights, (1, 0), (-2, -1))
        if self.groups == 1:
            return f"conv_{rank}d_{image}_fc{axes}", weights
        if self.groups == self.cin == self.cout and self.channels_last:
            return f"depthwise_conv_{rank}d_{image}_{axes}c", np.moveaxis(weights[:, 0], 0, -1)
        if self.groups == self.cin == self.cout:
            return f"depthwise_conv_{rank}d_{image}_c{axes}", weights[:, 0]
        if rank != 2:
            raise ValueError(f"{self.name}: linalg has grouped convolutions in 2-D only")
        weights = weights.reshape(self.groups, -1, *weights.shape[1:])
        if self.channels_last:
            return "conv_2d_nhwgc_gfhwc", np.moveaxis(weights, 2, -1)
        return "conv_2d_ngchw_gfchw", weights


def _tensor(shape: list[int], element: str) -> str:
    return f"tensor<{'x'.join(map(str, shape))}x{element}>"


def _dense(array: Array) -> str:
    return f'dense<"0x{array.tobytes().hex().upper()}">'


def load(path: Path = MAIN) -> list[Layer]:
    return [
        Layer(**{**entry, **{key: tuple(entry[key]) for key in ("size", "kernel", "pad")}})
        for entry in json.loads(path.read_bytes())["layers"]
    ]


def relative_error(actual: Array, expected: Array) -> float:
    """The largest error over the largest right value; infinite for a NaN or a wrong shape."""
    if actual.shape != expected.shape or not np.isfinite(actual).all():
        return math.inf
    return float(np.abs(actual.astype(float) - expected).max() / np.abs(expected).max())


if __name__ == "__main__":  # Print the MLIR of the layer named.
    print({layer.name: layer for layer in load() + load(OTHER_FORMS)}[sys.argv[1]].mlir(), end="")
