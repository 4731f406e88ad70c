"""Images as inputs and outputs: the ops between RGBA pixels and a network's tensors.

    tensor[0, c, y, x] = pixels[y, x, order[c]] * scale[c] + bias[c]

They are ops like any others, so they fuse into the first and the last layer.
"""

from __future__ import annotations

import numbers
from collections.abc import Iterable, Sequence
from dataclasses import KW_ONLY, dataclass, replace
from functools import reduce
from typing import TypeVar, cast

import numpy as np
from numpy.typing import ArrayLike

from iree_spv.dtypes import COMPONENTS, WHITE, DType
from iree_spv.errors import InputError
from iree_spv.index import Index, as_index, minimum
from iree_spv.ir import build, expr
from iree_spv.ir.expr import Expr
from iree_spv.ir.graph import INLINE, SMOOTH, Access, Result, Tensor

_Axis = TypeVar("_Axis")

CHANNELS = {"rgb": 3, "bgr": 3, "rgba": 4, "grey": 1}
LAYOUTS = {"nchw": (1, 2, 3), "nhwc": (3, 1, 2)}  # The axes of the channels, rows and columns.
_LARGEST = float(np.finfo(np.float32).max)
_LUMA = (19595, 38470, 7471)  # ITU-R BT.601, in units of 2**-16. They add up to 1.


@dataclass(frozen=True)
class Image:
    """An input or an output that is an image: its tensor is `pixel * scale + bias`.

    order: the tensor's channels: "rgb", "bgr", "rgba" or "grey".
    scale, bias: numbers, or lists with one for each of those channels. White is 255.
    layout: "nchw" or "nhwc", where the tensor's shape does not tell.
    half: the pixels are half floats, whose white is 1.0, and are neither rounded nor clamped.
    """

    order: str = "rgb"
    scale: float | Sequence[float] = 1 / WHITE
    bias: float | Sequence[float] = 0
    _: KW_ONLY
    layout: str | None = None
    half: bool = False

    def __post_init__(self) -> None:
        if not isinstance(self.order, str) or self.order not in CHANNELS:
            raise InputError(f"an image's order is {_either(CHANNELS)}, not {self.order!r}")
        if self.layout not in (None, *LAYOUTS):
            raise InputError(f"an image's layout is {_either(LAYOUTS)}, not {self.layout!r}")
        for name in ("scale", "bias"):
            given = getattr(self, name)
            values = np.asarray(given, object).ravel()
            if len(values) not in (1, self.channels) or not all(map(_is_f32, values)):
                raise InputError(
                    f"the {name} of an image in {self.order} is a finite number, or a list of "
                    f"{self.channels}, not {given!r}"
                )
            if name == "scale" and any(abs(it) < np.finfo(np.float32).tiny for it in values):
                raise InputError("an image's scale cannot be 0")
            own = tuple(map(float, values))
            object.__setattr__(self, name, own if len(own) > 1 else own[0])

    @property
    def channels(self) -> int:
        return CHANNELS[self.order]

    @property
    def dtype(self) -> DType:
        """Of a pixel's components."""
        return DType.f16 if self.half else DType.i8

    def layouts_of(self, shape: Sequence[int | None]) -> list[str]:
        """Those that a tensor may have. 1x6x?x? is no NHWC image with six rows."""
        if len(shape) != 4 or shape[0] not in (1, None):
            return []
        named = [self.layout] if self.layout else list(LAYOUTS)
        stated, open_ = (
            [it for it in named if shape[LAYOUTS[it][0]] == n] for n in (self.channels, None)
        )
        return stated or (open_ if open_ == named else [])

    def extents(self, shape: Sequence[_Axis]) -> tuple[_Axis, _Axis]:
        """The height and the width in a tensor's shape."""
        _, rows, columns = LAYOUTS[self.layout or ""]
        return shape[rows], shape[columns]

    def axes(self, batch: _Axis, channel: _Axis, row: _Axis, column: _Axis) -> tuple[_Axis, ...]:
        """These four in the tensor's order."""
        return (
            batch,
            *((row, column, channel) if self.layout == "nhwc" else (channel, row, column)),
        )


def from_pixels(pixels: Tensor, image: Image, dtype: DType) -> Tensor:
    """The tensor that a network reads, of HxWx4 pixels."""
    shape = image.axes(1, image.channels, *pixels.shape[:2])
    here = build.point(shape)
    channel = here[LAYOUTS[image.layout or ""][0]] if image.channels > 1 else Index()
    parts = map(as_index, range(3)) if image.order == "grey" else [_reordered(image, channel)]

    def body(*components: Expr) -> Expr:
        value = _luma(components) if components[1:] else components[0]
        if not (dtype.is_float or any(np.ravel(image.scale) != 1) or np.any(image.bias)):
            return expr.convert(value, dtype, unsigned=True)
        value = expr.convert(value, DType.f32, unsigned=True)
        value = expr.apply("mulf", value, _by_channel(_scales(image), channel))
        if np.any(image.bias):
            value = expr.apply("addf", value, _by_channel(image.bias, channel))
        return expr.convert(value if dtype.is_float else expr.convert(value, DType.i32), dtype)

    reads = [Access(pixels, (*image.extents(here), part)) for part in parts]
    return _marked(build.compute("image.read", shape, reads, body), INLINE)


def to_pixels(tensor: Tensor, image: Image, unsigned: bool) -> Tensor:
    """The HxWx4 pixels that a network's result stands for."""
    size = image.extents(tensor.shape)
    row, column, channel = build.point((*size, image.channels))

    def component(value: Expr) -> Expr:
        value = expr.convert(value, DType.f32, unsigned=unsigned or value.dtype is DType.i1)
        if np.any(image.bias):
            value = expr.apply("subf", value, _by_channel(image.bias, channel))
        value = expr.apply("mulf", value, _by_channel([1 / it for it in _scales(image)], channel))
        return expr.convert(value, DType.f16) if image.half else nearest_byte(value)

    read = Access(tensor, image.axes(Index(), channel, row, column))
    # A pixel is promised only to within a step, so the layers before it may round as they like.
    own = _marked(build.compute("image.write", (*size, image.channels), [read], component), SMOOTH)
    if image.channels == COMPONENTS:
        return own
    # `flow.merge` lets the layer that makes the colours store the alpha with them.
    row, column, part = build.point((*size, COMPONENTS))
    read = Access(own, (row, column, _reordered(image, minimum(part, image.channels - 1))))
    opaque = expr.const(1 if image.half else WHITE, image.dtype)
    return build.compute(
        "image.fill",
        (*size, COMPONENTS),
        [read],
        lambda colour: expr.select(expr.within(part, COMPONENTS - 1), colour, opaque),
    )


def nearest_byte(value: Expr) -> Expr:
    """Of an f32. NaN fails the first comparison, and so gives 0."""
    for relation, end in (("ogt", 0), ("olt", WHITE)):
        bound = expr.const(end, DType.f32)
        value = expr.select(expr.compare(relation, value, bound), value, bound)
    return expr.convert(expr.apply("roundeven", value), DType.i8, unsigned=True)


def _either(names: Iterable[str]) -> str:
    *others, last = names
    return f"{', '.join(others)} or {last}"


def _is_f32(value: object) -> bool:
    return isinstance(value, numbers.Real) and -_LARGEST <= cast(float, value) <= _LARGEST


def _scales(image: Image) -> list[float]:
    return [float(it) * (WHITE if image.half else 1) for it in np.ravel(image.scale)]


def _reordered(image: Image, channel: Index) -> Index:
    return 2 - channel if image.order == "bgr" else channel


def _by_channel(given: ArrayLike, channel: Index) -> Expr:
    """As literals, which cost no load and no binding."""
    values = np.ravel(given).tolist()
    found = expr.const(values[-1], DType.f32)
    for number in reversed(range(len(values) - 1)):
        own = expr.const(values[number], DType.f32)
        found = expr.select(expr.within(channel, number + 1), own, found)
    return found


def _luma(colours: Sequence[Expr]) -> Expr:
    """Bytes give the nearest byte, as image libraries do."""
    if colours[0].dtype.is_float:
        wide, add, multiply, weights = DType.f32, "addf", "mulf", [n / 2**16 for n in _LUMA]
    else:
        wide, add, multiply, weights = DType.i32, "addi", "muli", list(_LUMA)
    terms = [
        expr.apply(multiply, expr.convert(it, wide, unsigned=True), expr.const(weight, wide))
        for it, weight in zip(colours, weights, strict=True)
    ]
    total = reduce(lambda left, right: expr.apply(add, left, right), terms)
    if wide.is_float:
        return total
    total = expr.apply("addi", total, expr.const(2**15, wide))
    return expr.convert(expr.apply("shrui", total, expr.const(16, wide)), DType.i8)


def _marked(tensor: Tensor, attribute: str) -> Tensor:
    assert isinstance(tensor, Result)
    return replace(tensor.op, attributes={attribute: None}).result
