"""Runs of ops as networks have them, which `flow` fuses in ways that single ops seldom reach."""

from __future__ import annotations

from collections.abc import Sequence

from iree_spv.dtypes import DType
from iree_spv.index import maximum, minimum
from iree_spv.ir import build, expr, named
from iree_spv.ir.graph import Access, Empty, Loop, StructuredOp, Tensor
from iree_spv.sizes import smallest
from tools.fuzz.builder import Builder
from tools.fuzz.makers import WIDER, Made, Maker

_CHANNELS = (1, 2, 3, 4, 5, 8, 9)


def pooled_convolution(b: Builder) -> Made:
    source = _activated(b, _convolution(b, _image(b)))
    return [source, _activated(b, _pool(b, source))]


def consumed_concat(b: Builder) -> Made:
    """Convolutions side by side along any axis, and then a pool, a shuffle or an activation."""
    image, axis = _image(b, 6), b.random.choice((1, 1, 1, 2, 3))
    features = 0 if axis == 1 else b.random.choice(_CHANNELS)
    parts = [
        b.cast(_convolution(b, image, same=True, features=features), image.dtype)
        for _ in range(b.random.randint(2, 3))
    ]
    whole = made = build.concat(parts, axis)
    if whole.shape[1] % 2 == 0 and b.chance(0.4):
        batch, channels, *sides = whole.shape
        halves = build.reshape(whole, (batch, 2, channels // 2, *sides))
        made = build.reshape(build.transpose(halves, (0, 2, 1, 3, 4)), whole.shape)
    made = _activated(b, made)
    made = _pool(b, made) if b.chance(0.5) else made
    return [parts[0], whole, made, *[_convolution(b, made)] * b.chance(0.5)]


def upsampled_convolution(b: Builder) -> Made:
    """Of an image with repeats or inserted zeros, alone or beside others in a concat."""
    source = _image(b, 4)
    if b.chance(0.4):
        source = _activated(b, _convolution(b, source))
    periods = [1, 1, *(b.random.choice((1, 2, 2, 2, 3)) for _ in range(2))]
    shape = [extent * period for extent, period in zip(source.shape, periods, strict=True)]
    if b.chance(0.35):
        zeros = build.splat(expr.const(0, source.dtype), shape)
        offsets = [b.random.randrange(period) for period in periods]
        spread = build.insert_slice(source, zeros, offsets, periods)
    else:
        spread = _repeated(b, source, periods)
    parts = [spread]
    for _ in range(b.random.choice((0, 1, 1, 2))):
        own = [
            1,
            1,
            *(b.random.choice([k for k in (1, 1, 1, 2, 3) if n % k == 0]) for n in shape[2:]),
        ]
        sides = [n // k for n, k in zip(shape[2:], own[2:], strict=True)]
        other = b.operand((shape[0], b.random.randint(1, 3), *sides), source.dtype)
        parts.append(_repeated(b, other, own) if max(own) > 1 else other)
    image = _concat(b.random.sample(parts, len(parts)))
    if b.chance(0.2):
        image = _activated(b, image)
    if b.chance(0.2):  # Padded with its own edge, which is also what reflecting it by one gives.
        shape = [n + 2 * (k > 1) for k, n in enumerate(image.shape)]
        pairs = enumerate(zip(build.point(shape), image.shape, strict=True))
        indices = tuple(minimum(maximum(i - (k > 1), 0), n - 1) for k, (i, n) in pairs)
        edged = build.compute("linalg.generic", shape, [Access(image, indices)], lambda x: x)
        return [_convolution(b, edged, size=3, pads=False)]
    return [_convolution(b, image)]


def scattered_gradient(b: Builder) -> Made:
    """The input gradient of a strided convolution, as a scatter, and then cropped."""
    if b.special:  # By phases, an infinite weight meets padding.
        return []
    source = _image(b, 4)
    batch, features, height, width = source.shape
    channels, taps, stride = (b.random.randint(least, least + 2) for least in (1, 2, 1))
    extents = {"n": batch, "c": channels, "h": height, "w": width, "f": features}
    extents |= {"kh": taps, "kw": taps}
    loops = tuple(Loop(name, extent, name not in "nc") for name, extent in extents.items())
    n, c, h, w, f, kh, kw = (loop.index for loop in loops)
    written = (n, c, h * stride + kh, w * stride + kw)
    weights = b.leaf((features, channels, taps, taps), source.dtype)
    x, y, total = (expr.arg(k, source.dtype) for k in range(3))
    full = StructuredOp(
        "linalg.generic",
        loops,
        (Access(source, (n, f, h, w)), Access(weights, (f, c, kh, kw))),
        (Access(b.start([index.high + 1 for index in written], source.dtype), written),),
        (named.arithmetic("add", total, named.arithmetic("mul", x, y)),),
    ).result
    offsets = [0, 0, b.random.randint(0, 1), b.random.randint(0, 1)]
    sizes = [extent - offset for extent, offset in zip(full.shape, offsets, strict=True)]
    return [build.extract_slice(full, offsets, sizes, [1] * 4)]


def concatenated_convolutions(b: Builder) -> Made:
    """A dense block or a split block: each convolution reads a part or a concat of earlier ones."""
    first = _activated(b, _convolution(b, _image(b, 5), same=True))
    parts, channels = [first], first.shape[1]
    if channels > 1 and b.chance(0.5):
        cut = b.random.randrange(1, channels)
        halves = [_channels(first, 0, cut), _channels(first, cut, channels)]
        parts = halves[b.chance(0.3) :]
    for _ in range(b.random.randint(1, 2)):
        source = _concat(parts) if b.chance(0.5) else parts[-1]
        made = b.cast(_activated(b, _convolution(b, source, same=True, size=1)), first.dtype)
        parts.insert(0 if b.chance(0.2) else len(parts), made)
    whole = _concat(parts + [b.random.choice(parts)] * b.chance(0.2))
    return [*parts, whole, *[_convolution(b, whole, size=1)] * b.chance(0.7)]


def two_passes(b: Builder) -> Made:
    """A statistic and one that depends on it, as in a softmax or a normalisation."""
    source = b.pick(b.random.randint(1, 4))
    dtype, rank = source.dtype, len(source.shape)
    axes = b.random.sample(range(rank), b.random.randint(1, rank))
    kept = [1 if k in axes else extent for k, extent in enumerate(source.shape)]

    starts = [b.start([n for k, n in enumerate(kept) if k not in axes], dtype) for _ in range(2)]

    def statistic(tensor: Tensor, combiner: str) -> Tensor:
        start = b.random.choice(starts)
        return build.reshape(build.reduce(tensor, axes, start, combiner), kept)

    add, largest = ("addf", "maximumf") if dtype.is_float else ("addi", "maxsi")
    first = statistic(source, b.random.choice((add, largest)))
    centred = build.elementwise(lambda x, y: named.arithmetic("sub", x, y), source, first)
    term = build.elementwise(lambda x: named.arithmetic("mul", x, x), centred)
    second = statistic(b.random.choice((centred, term)), add)
    if b.chance(0.3):  # Perhaps the very same statistic again.
        again = statistic(source, add)
        centred = build.elementwise(lambda x, y: named.arithmetic("sub", x, y), source, again)
    return [first, build.elementwise(lambda x, y: named.arithmetic("add", x, y), centred, second)]


def _image(b: Builder, most: int = 9) -> Tensor:
    """A new tensor with channels first, or the latest if it can pass for one."""
    if b.tensors and len(b.tensors[-1].shape) == 4 and b.tensors[-1].size:
        return b.tensors[-1]
    sides = [b.sometimes_open(b.random.randint(1, most)) for _ in range(2)]
    shape = (b.random.choice((1, 1, 2)), b.stretched(b.random.choice(_CHANNELS)), *sides)
    return b.leaf(shape, b.random.choice(b.dtypes), constants=0)


def _repeated(b: Builder, source: Tensor, periods: Sequence[int]) -> Tensor:
    """Nearest upsampling, by a division or by a broadcast along new axes."""
    shape = [extent * period for extent, period in zip(source.shape, periods, strict=True)]
    if b.chance(0.3):
        wide = [n for pair in zip(source.shape, periods, strict=True) for n in pair]
        read = Access(source, build.point(wide)[::2])
        return build.reshape(build.compute("linalg.generic", wide, [read], lambda x: x), shape)
    indices = tuple(i // period for i, period in zip(build.point(shape), periods, strict=True))
    return build.compute("linalg.generic", shape, [Access(source, indices)], lambda x: x)


def _pool(b: Builder, source: Tensor) -> Tensor:
    """The windows do not overlap. They may leave a row or a column over, or overhang."""
    window = [b.random.randint(1, min(smallest(extent), 3)) for extent in source.shape[2:]]
    if b.chance(0.3):
        high = [0, 0, *(-n % k for n, k in zip(source.shape[2:], window, strict=True))]
        source = build.pad(source, [0] * 4, high, build.splat(expr.const(1, source.dtype)))
    shape = (*source.shape[:2], *(n // k for n, k in zip(source.shape[2:], window, strict=True)))
    row = named.ROWS[f"linalg.pooling_nchw_{b.random.choice(('max', 'max', 'sum'))}"]
    taps = Empty(tuple(window), source.dtype)
    return row.build([source, taps], b.start(shape, source.dtype), window, [1, 1]).result


def _convolution(
    b: Builder,
    image: Tensor,
    same: bool = False,
    size: int = 0,
    pads: bool = True,
    features: int = 0,
) -> Tensor:
    taps = [size or b.random.choice((1, 3, 3) if same else (1, 2, 3, 3, 4)) for _ in range(2)]
    low, high = (
        [k // 2 if same else b.random.randint(0, 2 * pads) for k in taps] for _ in range(2)
    )
    high = [
        max(h, k - smallest(n) - a)
        for h, k, n, a in zip(high, taps, image.shape[2:], low, strict=True)
    ]
    padded = build.pad(image, [0, 0, *low], [0, 0, *high], build.splat(expr.const(0, image.dtype)))
    features = features or b.stretched(b.random.choice(_CHANNELS))
    weights = b.leaf((features, image.shape[1], *taps), image.dtype, constants=0.8)
    sides = [n - k + 1 for n, k in zip(padded.shape[2:], taps, strict=True)]
    start = b.start((image.shape[0], features, *sides), WIDER.get(image.dtype, image.dtype))
    total = named.ROWS["linalg.conv_2d_nchw_fchw"].build([padded, weights], start, [1, 1], [1, 1])
    return b.cast(total.result, image.dtype) if b.chance(0.7) else total.result


def _activated(b: Builder, source: Tensor) -> Tensor:
    """Mostly clipped, which also keeps the values small enough for a further convolution."""
    if b.chance(0.2) or source.dtype is DType.i1:
        return source
    low, high = (expr.const(bound, source.dtype) for bound in (b.random.choice((-2, 0)), 3))
    return build.elementwise(
        lambda x: named.arithmetic("min", named.arithmetic("max", x, low), high), source
    )


def _channels(source: Tensor, start: int, stop: int) -> Tensor:
    shape = (source.shape[0], stop - start, *source.shape[2:])
    return build.extract_slice(source, (0, start, 0, 0), shape, [1] * 4)


def _concat(parts: Sequence[Tensor]) -> Tensor:
    return build.concat(parts, 1) if len(parts) > 1 else parts[0]


ALL: tuple[Maker, ...] = (
    *(pooled_convolution, upsampled_convolution, concatenated_convolutions) * 2,
    *(scattered_gradient, two_passes, consumed_concat),
)
