"""The named ops of linalg, as rows of a table that make a `StructuredOp`.

A row lists its loops in MLIR's order, and the axes of each operand. An axis is a loop, or one of
the spatial letters d, h and w: `h` stands for `oh * stride + kh * dilation`.
"""

from __future__ import annotations

import math
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any

import numpy as np

from iree_spv.dtypes import DType
from iree_spv.errors import SourceError
from iree_spv.index import Index
from iree_spv.ir import expr
from iree_spv.ir.expr import Expr
from iree_spv.ir.graph import Access, Loop, StructuredOp, Tensor
from iree_spv.sizes import same

Axes = tuple[str, ...]
_SPATIAL = ("d", "h", "w")


@dataclass(frozen=True)
class NamedOp:
    """One row. A loop that the output lacks is a reduction."""

    name: str
    loops: Axes
    operands: tuple[Axes, ...]  # Inputs, then the output. Zero points have no axes.
    pooling: str = ""  # "sum", "max" or "min"; empty for a sum of products.
    unsigned: bool = False  # How integers widen and compare.

    @property
    def spatial(self) -> Axes:
        """The letters of the axes that a window slides along, in the order of `strides`."""
        return tuple(axis for axis in self.operands[0] if axis not in self.loops)

    @property
    def takes_strides(self) -> bool:
        return bool(self.spatial) and "n" in self.loops

    def build(
        self,
        inputs: Sequence[Tensor],
        output: Tensor,
        strides: Sequence[int] | None = None,
        dilations: Sequence[int] | None = None,
        attributes: Mapping[str, Any] | None = None,
    ) -> StructuredOp:
        """The op that accumulates into `output`. What does not fit is a `SourceError`."""
        if len(inputs) != len(self.operands) - 1:
            raise SourceError(f"expected {len(self.operands) - 1} inputs, found {len(inputs)}")
        steps = {
            "strides": self._steps("strides", strides),
            "dilations": self._steps("dilations", dilations),
        }
        tensors = [*inputs, output]
        extents = infer_extents(self.loops, self.operands, tensors)
        loops = tuple(Loop(x, extents[x], x not in self.operands[-1]) for x in self.loops)
        index = {loop.name: loop.index for loop in loops}
        for axis, stride, dilation in zip(self.spatial, *steps.values(), strict=True):
            index[axis] = index[f"o{axis}"] * stride + index[f"k{axis}"] * dilation
        accesses = [
            Access(tensor, tuple(index[axis] for axis in axes))
            for tensor, axes in zip(tensors, self.operands, strict=True)
        ]
        check_ranges(loops, accesses)
        kept = {**(attributes or {}), **(steps if self.takes_strides else {})}
        body = self._body([tensor.dtype for tensor in tensors])
        return StructuredOp(
            self.name, loops, tuple(accesses[:-1]), (accesses[-1],), (body,), (), kept
        )

    def positions(self, axis: int) -> tuple[int | None, ...]:
        """Where each operand has spatial axis number `axis`; None for a zero point."""
        names = {prefix + self.spatial[axis] for prefix in ("", "o", "k")}
        return tuple(
            next((k for k, name in enumerate(axes) if name in names), None)
            for axes in self.operands
        )

    def without(self, axis: int) -> NamedOp | None:
        """The row for the same operands less their `positions(axis)`, if linalg has one."""
        kept = self.spatial[:axis] + self.spatial[axis + 1 :]
        pairs = zip(kept, _SPATIAL[len(_SPATIAL) - len(kept) :], strict=True)
        renamed = {prefix + old: prefix + new for old, new in pairs for prefix in ("", "o", "k")}
        operands = tuple(
            tuple(renamed.get(name, name) for k, name in enumerate(axes) if k != dropped)
            for axes, dropped in zip(self.operands, self.positions(axis), strict=True)
        )
        wanted = (operands, self.pooling, self.unsigned)
        return next(
            (r for r in ROWS.values() if (r.operands, r.pooling, r.unsigned) == wanted), None
        )

    def _steps(self, what: str, given: Sequence[int] | None) -> tuple[int, ...]:
        ones = (1,) * len(self.spatial)
        steps = ones if given is None else tuple(map(int, given))
        if steps != ones and not self.takes_strides:
            raise SourceError(f"this op has no {what}; use a convolution with a layout in its name")
        if len(steps) != len(ones) or min(steps, default=1) < 1:
            raise SourceError(f"expected {len(ones)} {what} of at least 1, found {list(steps)}")
        return steps

    def _body(self, dtypes: Sequence[DType]) -> Expr:
        dtype = dtypes[-1]
        *values, accumulator = (
            expr.convert(expr.arg(k, own), dtype, unsigned=self.unsigned)
            for k, own in enumerate(dtypes)
        )
        if self.pooling:
            combiner = "add" if self.pooling == "sum" else self.pooling
            return arithmetic(combiner, accumulator, values[0], unsigned=self.unsigned)
        if zero_points := values[2:]:
            values = [arithmetic("sub", *pair) for pair in zip(values, zero_points, strict=False)]
        return arithmetic("add", accumulator, arithmetic("mul", *values))


def arithmetic(function: str, left: Expr, right: Expr, *, unsigned: bool = False) -> Expr:
    """linalg's add, sub, mul, div, max or min, which choose their operation by the type."""
    if left.dtype.is_float:
        op = function + ("imumf" if function in ("max", "min") else "f")
    elif function in ("div", "max", "min"):
        op = function + ("ui" if unsigned else "si")
    elif left.dtype is DType.i1:
        op = {"add": "ori", "mul": "andi", "sub": "xori"}[function]
    else:
        op = function + "i"
    return expr.apply(op, left, right)


def infer_extents(
    loops: Sequence[str], operands: Sequence[Sequence[str | None]], tensors: Sequence[Tensor]
) -> dict[str, int]:
    """The extent of each loop, from the axes that it indexes alone. These must agree."""
    found: dict[str, tuple[int, str]] = {}
    for number, (axes, tensor) in enumerate(zip(operands, tensors, strict=True)):
        if len(axes) != len(tensor.shape):
            raise SourceError(f"expected operand {number} to have rank {len(axes)}, found {tensor}")
        for axis, (name, extent) in enumerate(zip(axes, tensor.shape, strict=True)):
            if name in loops:
                assert name is not None
                place = f"axis {axis} of operand {number} ({tensor})"
                first, first_place = found.setdefault(name, (extent, place))
                if not same(first, extent):
                    raise SourceError(
                        f"loop {name} has extent {first} by {first_place} but {extent} by {place}; "
                        "expected them to be equal"
                    )
    if missing := [name for name in loops if name not in found]:
        raise SourceError(
            f"the extent of loop {missing[0]} is unknown; expected an axis that it indexes alone"
        )
    return {name: found[name][0] for name in loops}


def check_ranges(loops: Sequence[Loop], accesses: Sequence[Access]) -> None:
    """Refuse an access that leaves its tensor."""
    if any(loop.extent == 0 for loop in loops):
        return
    for number, access in enumerate(accesses):
        for axis, (index, extent) in enumerate(
            zip(access.indices, access.tensor.shape, strict=True)
        ):
            if index.is_within(extent):
                continue
            low, high = _exact_bounds(index, loops)
            if low < 0 or high >= extent:
                expected = "no index below 0" if low < 0 else f"an extent of at least {high + 1}"
                raise SourceError(
                    f"axis {axis} of operand {number} ({access.tensor}) is indexed by {index}, "
                    f"which runs from {low} to {high}; expected {expected}"
                )


def _exact_bounds(index: Index, loops: Sequence[Loop]) -> tuple[int, int]:
    """Intervals are exact for linear indices only; others are tried out while that is cheap."""
    used = [loop for loop in loops if loop.name in index.variables]
    if index.is_linear or not index.is_fixed or math.prod(x.extent for x in used) > 1 << 22:
        return index.low, index.high
    grid = np.ix_(*[np.arange(loop.extent) for loop in used])
    values = index.evaluate({loop.name: axis for loop, axis in zip(used, grid, strict=True)})
    return int(values.min()), int(values.max())


def match(op: StructuredOp) -> NamedOp | None:
    """The row that builds exactly this op from its tensors, strides and dilations, if any.

    For an op that takes indexing maps, the row that is returned has the op's own axes.
    """
    row = ROWS.get(op.name)
    if op.name in TAKES_MAPS:
        loops = tuple(loop.name for loop in op.loops)
        operands = tuple(tuple(index.name or "" for index in a.indices) for a in op.operands)
        if len(operands) != 3 or (row and row.loops != loops):
            return None
        row = NamedOp(op.name, loops, operands)
        if any("" in axes or len(set(axes)) < len(axes) for axes in operands):
            return None
    if row is None or op.tables or len(op.outputs) != 1:
        return None
    *inputs, output = op.tensors
    steps = op.attributes.get("strides"), op.attributes.get("dilations")
    for candidate in (row, replace(row, unsigned=True))[: 2 if op.name in TAKES_MAPS else 1]:
        try:
            built = candidate.build(inputs, output, *steps)
        except SourceError:
            return None
        if (built.loops, built.operands, built.body) == (op.loops, op.operands, op.body):
            return candidate
    return None


# Name (variants after a space), loops, then the axes of each operand.
_PRODUCTS = """
conv_1d                           | ow kw | w | kw | ow
conv_2d                           | oh ow kh kw | h w | kh kw | oh ow
conv_3d                           | od oh ow kd kh kw | d h w | kd kh kw | od oh ow
conv_1d_nwc_wcf                   | n ow oc kw ic | n w ic | kw ic oc | n ow oc
conv_1d_ncw_fcw                   | n oc ow ic kw | n ic w | oc ic kw | n oc ow
conv_2d_nhwc_hwcf _q              | n oh ow oc kh kw ic | n h w ic | kh kw ic oc | n oh ow oc
conv_2d_nhwc_fhwc _q              | n oh ow oc kh kw ic | n h w ic | oc kh kw ic | n oh ow oc
conv_2d_nchw_fchw _q              | n oc oh ow ic kh kw | n ic h w | oc ic kh kw | n oc oh ow
conv_2d_ngchw_fgchw     | n g oc oh ow ic kh kw | n g ic h w | oc g ic kh kw | n g oc oh ow
conv_2d_ngchw_gfchw _q  | n g oc oh ow ic kh kw | n g ic h w | g oc ic kh kw | n g oc oh ow
conv_2d_nhwgc_gfhwc _q  | n oh ow g oc kh kw ic | n h w g ic | g oc kh kw ic | n oh ow g oc
conv_3d_ndhwc_dhwcf _q  | n od oh ow oc kd kh kw ic | n d h w ic | kd kh kw ic oc | n od oh ow oc
conv_3d_ncdhw_fcdhw     | n oc od oh ow ic kd kh kw | n ic d h w | oc ic kd kh kw | n oc od oh ow
depthwise_conv_1d_nwc_wc          | n ow c kw | n w c | kw c | n ow c
depthwise_conv_1d_ncw_cw          | n ow c kw | n c w | c kw | n c ow
depthwise_conv_1d_nwc_wcm         | n ow c m kw | n w c | kw c m | n ow c m
depthwise_conv_2d_nhwc_hwc _q     | n oh ow c kh kw | n h w c | kh kw c | n oh ow c
depthwise_conv_2d_nchw_chw        | n oh ow c kh kw | n c h w | c kh kw | n c oh ow
depthwise_conv_2d_nhwc_hwcm _q    | n oh ow c m kh kw | n h w c | kh kw c m | n oh ow c m
depthwise_conv_3d_ndhwc_dhwc      | n od oh ow kd kh kw c | n d h w c | kd kh kw c | n od oh ow c
depthwise_conv_3d_ncdhw_cdhw      | n od oh ow kd kh kw c | n c d h w | c kd kh kw | n c od oh ow
depthwise_conv_3d_ndhwc_dhwcm | n od oh ow m kd kh kw c | n d h w c | kd kh kw c m | n od oh ow c m
matmul                            | m n k | m k | k n | m n
matmul_transpose_a                | m n k | k m | k n | m n
matmul_transpose_b                | m n k | m k | n k | m n
matmul_unsigned                   | m n k | m k | k n | m n
quantized_matmul                  | m n k | m k | k n | | | m n
batch_matmul                      | b m n k | b m k | b k n | b m n
batch_matmul_transpose_a          | b m n k | b k m | b k n | b m n
batch_matmul_transpose_b          | b m n k | b m k | b n k | b m n
quantized_batch_matmul            | b m n k | b m k | b k n | | | b m n
batch_reduce_matmul               | b m n k | b m k | b k n | m n
matvec                            | m k | m k | k | m
vecmat                            | n k | k | k n | n
batch_matvec                      | b m k | b m k | b k | b m
batch_vecmat                      | b n k | b k | b k n | b n
dot                               | k | k | k |
mmt4d                             | m n k m0 n0 k0 | m k m0 k0 | n k n0 k0 | m n m0 n0
batch_mmt4d                       | b m n k m0 n0 k0 | b m k m0 k0 | b n k n0 k0 | b m n m0 n0
"""
_POOLS = """
pooling_nwc sum max min max_unsigned min_unsigned  | n ow c kw | n w c | kw | n ow c
pooling_ncw sum max                                | n c ow kw | n c w | kw | n c ow
pooling_nhwc sum max min max_unsigned min_unsigned | n oh ow c kh kw | n h w c | kh kw | n oh ow c
pooling_nchw sum max                               | n c oh ow kh kw | n c h w | kh kw | n c oh ow
pooling_ndhwc sum max min             | n od oh ow c kd kh kw | n d h w c | kd kh kw | n od oh ow c
"""


def _rows() -> Iterator[NamedOp]:
    for line in filter(None, (_PRODUCTS + _POOLS).splitlines()):
        (stem, *variants), loops, *inputs, output = (tuple(x.split()) for x in line.split("|"))
        row = NamedOp(f"linalg.{stem}", loops, (*inputs, output), unsigned="unsigned" in stem)
        if stem.startswith("pooling"):
            for kind in variants:
                name = f"{row.name}_{kind}"
                yield replace(row, name=name, pooling=kind[:3], unsigned="unsigned" in kind)
        else:
            yield row
            if variants:
                yield replace(row, name=f"{row.name}_q", operands=(*inputs, (), (), output))


ROWS: Mapping[str, NamedOp] = {row.name: row for row in _rows()}

# Ops whose axes an `indexing_maps` attribute may replace. linalg.contract has none of its own.
TAKES_MAPS = frozenset(
    f"linalg.{name}" for name in ("matmul", "batch_matmul", "batch_reduce_matmul", "contract")
)
