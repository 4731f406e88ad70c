"""Rewrite annotated 3x3 convolutions with Winograd's F(m, 3), into ordinary structured ops.

Afterwards each one that qualifies is "winograd.input", "winograd.multiply" and "winograd.output",
then a view that crops the tiles into the original layout and adds the initial value. A filter that
is not constant takes "winograd.filter" as well. No annotation remains.
"""

from __future__ import annotations

import math
import warnings
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from functools import partial

import numpy as np

from iree_spv.dtypes import DType
from iree_spv.errors import CompileWarning
from iree_spv.index import Index, ceil_div, delinearize, linearize
from iree_spv.ir import build, expr
from iree_spv.ir.classify import ConvolutionLoops, classify_loops
from iree_spv.ir.expr import Expr
from iree_spv.ir.graph import MAX_ELEMENTS, Access, Empty, Graph, Loop, StructuredOp, Tensor
from iree_spv.rewrites.common import (
    Replacement,
    contraction,
    is_permutation,
    labelled,
    substitute_access,
)
from iree_spv.rewrites.constants import known_value
from iree_spv.rewrites.winograd_matrices import POINTS, Matrix, transforms
from iree_spv.sizes import largest, maximum, typical

ANNOTATION = "__winograd_conv"  # True, or the tile size.


@dataclass(frozen=True)
class ConvolutionShape:
    """A convolution that Winograd can compute. `height` and `width` are the output's.

    Of run-time sizes it has the typical ones.
    """

    batch: int
    height: int
    width: int
    input_channels: int
    output_channels: int


def apply_winograd(graph: Graph) -> Graph:
    def rule(op: StructuredOp) -> Sequence[Tensor] | None:
        if ANNOTATION not in op.attributes:
            return None
        if (tile := op.attributes[ANNOTATION]) is not False:
            found = winograd_op(op, None if tile is True else tile)
            if not isinstance(found, str):
                return found
            message = f"{op} runs directly, though it is marked {ANNOTATION}: {found}"
            warnings.warn(message, CompileWarning, stacklevel=2)
        return annotate(op, None).results

    return graph.rewrite(rule)


def annotate(op: StructuredOp, tile: int | None) -> StructuredOp:
    attributes = {key: value for key, value in op.attributes.items() if key != ANNOTATION}
    return replace(op, attributes=attributes | ({ANNOTATION: tile} if tile else {}))


def default_tile(shape: ConvolutionShape) -> int:
    """The one of the two accurate variants that multiplies less."""
    return min(
        (2, 4), key=lambda m: ceil_div(shape.height, m) * ceil_div(shape.width, m) * (m + 2) ** 2
    )


def convolution_shape(op: StructuredOp) -> ConvolutionShape | str:
    """The op's shape, or the reason why Winograd cannot compute it."""
    parts = classify_loops(op)
    if isinstance(parts, str):
        return f"it is no convolution: {parts}"
    product = contraction(op)
    operands = product.plain_operands if product and product.guard is expr.TRUE else ()
    if {operand.number for operand in operands} != {0, 1} or not op.result.dtype.is_float:
        return "it is no floating-point sum of products of the image and the filter"
    if (window := _extents(op, parts.filter)) != [3, 3]:
        return f"its window is {'x'.join(map(str, window))}, not 3x3"
    if (parts.strides, parts.dilations) != ((1, 1), (1, 1)):
        return (
            f"its strides {list(parts.strides)} and dilations {list(parts.dilations)} are not all 1"
        )
    if math.prod(_extents(op, parts.depth)) != 1:
        return "it is depthwise or grouped"
    if any(loop.extent == 0 for loop in op.loops):
        return "it has no elements"
    in_range = all(build.in_range(access) is expr.TRUE for access in op.inputs[:2])
    if not in_range or not is_permutation(op.outputs[0], op.loops):
        return "it reads outside its operands, or writes only a part of its output"
    batch, inputs, outputs = (
        math.prod(_extents(op, names))
        for names in (parts.batch, parts.input_channel, parts.output_channel)
    )
    height, width = _extents(op, parts.output_image)
    return ConvolutionShape(*map(typical, (batch, height, width, inputs, outputs)))


def winograd_op(op: StructuredOp, tile: int | None = None) -> Replacement:
    """The op by F(tile, 3), in f32 at the least."""
    shape, parts = convolution_shape(op), classify_loops(op)
    if isinstance(shape, str):
        return shape
    assert not isinstance(parts, str)
    m = default_tile(shape) if tile is None else tile
    if not isinstance(m, int) or m not in POINTS:
        return f"the tile size {m!r} is none of {list(POINTS)}"
    matrices, make = transforms(m), partial(_sum, op)
    a, b, u, v = Loop("a", m + 2), Loop("b", m + 2), Loop("u", m), Loop("v", m)
    fused = {"n": parts.batch, "ic": parts.input_channel, "oc": parts.output_channel}
    n, ic, oc = (Loop(name, math.prod(_extents(op, names))) for name, names in fused.items())
    height, width = _extents(op, parts.output_image)
    th, tw = Loop("th", ceil_div(height, m)), Loop("tw", ceil_div(width, m))
    tiles = (a, b, n, th, tw)
    if largest(math.prod(x.extent for x in tiles) * maximum(ic.extent, oc.extent)) > MAX_ELEMENTS:
        return f"its transformed image would have more than {MAX_ELEMENTS} elements"

    channels = _unfuse(op, parts.input_channel, ic) | dict.fromkeys(parts.depth, Index())
    weights = _transform_filter(op, parts, matrices.filter, channels, (a, b, ic, oc))
    if isinstance(weights, str):
        return weights

    i, j = Loop("i", m + 2), Loop("j", m + 2)
    corners = dict(zip(parts.output_image, (th.index * m, tw.index * m), strict=True))
    taps = dict(zip(parts.filter, (i.index, j.index), strict=True))
    image = _whole_tiles(op, parts, channels | _unfuse(op, parts.batch, n) | corners | taps)
    by = _coefficient(op, matrices.input, (a, i), (b, j))
    transformed = make("winograd.input", (*tiles, ic), (i, j), [image], by)

    operands = [_at(transformed, *tiles, ic), _at(weights, a, b, ic, oc)]
    products = make("winograd.multiply", (*tiles, oc), (ic,), operands)

    by = _coefficient(op, matrices.output, (u, a), (v, b))
    tiled = make("winograd.output", (n, th, u, tw, v, oc), (a, b), [_at(products, *tiles, oc)], by)
    return [_crop(op, parts, tiled, m)]


def _transform_filter(
    op: StructuredOp,
    parts: ConvolutionLoops,
    matrix: Matrix,
    channels: Mapping[str, Index],
    loops: tuple[Loop, Loop, Loop, Loop],
) -> Tensor | str:
    a, b, ic, oc = loops
    i, j = Loop("i", 3), Loop("j", 3)
    taps = dict(zip(parts.filter, (i.index, j.index), strict=True))
    values = {**channels, **_unfuse(op, parts.output_channel, oc), **taps}
    access = substitute_access(op.inputs[1 - parts.image_operand], values)
    output = _at(Empty((3, 3, ic.extent, oc.extent), access.tensor.dtype), i, j, ic, oc)
    body = (expr.arg(0, access.tensor.dtype),)
    copy = StructuredOp("linalg.generic", (i, j, ic, oc), (access,), (output,), body)
    if (weights := known_value(copy.result)) is None:
        by = _coefficient(op, matrix, (a, i), (b, j))
        return _sum(op, "winograd.filter", loops, (i, j), [access], by)
    exact, rows = np.array(weights, np.float64, order="C"), np.array(matrix, np.float64)
    data = np.empty([loop.extent for loop in loops], _working_type(op).numpy)
    with np.errstate(all="ignore"):
        for number, row in enumerate(rows):
            data[number] = np.tensordot(rows, np.tensordot(row, exact, 1), 1)
    if not np.isfinite(data).all():
        return "its transformed filter is not finite"
    return build.constant(data)


def _whole_tiles(op: StructuredOp, parts: ConvolutionLoops, values: Mapping[str, Index]) -> Access:
    """The tiles' access to the image, with zeros beyond what the convolution itself reads."""
    direct = op.inputs[parts.image_operand]
    image, indices = direct.tensor, substitute_access(direct, values).indices
    zero = build.splat(expr.const(0, image.dtype))
    for reach in (direct.indices, indices):
        high = [index.high + 1 - extent for index, extent in zip(reach, image.shape, strict=True)]
        if set(high) != {0}:
            image = labelled(build.pad(image, [0] * len(high), high, zero), op)
    return Access(image, indices)


def _crop(op: StructuredOp, parts: ConvolutionLoops, tiled: Tensor, m: int) -> Tensor:
    """The op's own result: the tiles in its layout, added to its initial value."""
    output, shape, dtype = op.outputs[0], op.result.shape, op.result.dtype
    here = {index.name: own for index, own in zip(output.indices, build.point(shape), strict=True)}
    n, oc = (
        linearize([here.get(name, Index()) for name in names], _extents(op, names))
        for names in (parts.batch, parts.output_channel)
    )
    oh, ow = (here.get(name, Index()) for name in parts.output_image)
    reads = [Access(tiled, (n, oh // m, oh % m, ow // m, ow % m, oc))]
    if not isinstance(output.tensor, Empty):
        reads.append(Access(output.tensor, build.point(shape)))

    def body(value: Expr, start: Expr | None = None) -> Expr:
        total = expr.apply("addf", value, expr.convert(start, value.dtype)) if start else value
        return expr.convert(total, dtype)

    return labelled(build.compute("linalg.generic", shape, reads, body), op)


def _sum(
    op: StructuredOp,
    name: str,
    parallel: Sequence[Loop],
    reductions: Sequence[Loop],
    inputs: Sequence[Access],
    coefficient: Expr | None = None,
) -> Tensor:
    """The sum of the products of two inputs, or of one input and a coefficient."""
    dtype = _working_type(op)
    factors = [expr.convert(expr.arg(k, a.tensor.dtype), dtype) for k, a in enumerate(inputs)]
    total = expr.arg(len(inputs), dtype)
    update = expr.apply("addf", total, expr.apply("mulf", coefficient or factors[0], factors[-1]))
    if coefficient:
        update = expr.select(expr.compare("oeq", coefficient, expr.const(0, dtype)), total, update)
    # Adding to -0.0 changes nothing, so the first addition of an unrolled transform folds away.
    zero = build.splat(expr.const(-0.0 if coefficient else 0.0, dtype))
    output = _at(build.fill(zero, [loop.extent for loop in parallel]), *parallel)
    loops = (*parallel, *(replace(loop, is_reduction=True) for loop in reductions))
    return labelled(StructuredOp(name, loops, tuple(inputs), (output,), (update,)).result, op)


def _coefficient(op: StructuredOp, matrix: Matrix, *positions: tuple[Loop, Loop]) -> Expr:
    """The product of the matrix's entries at two positions; a literal once the loops unroll."""
    dtype = _working_type(op)

    def choose(loop: Loop, values: Sequence[Expr]) -> Expr:
        chosen = values[-1]
        for k in reversed(range(len(values) - 1)):
            chosen = expr.select(expr.within(loop.index, k + 1), values[k], chosen)
        return chosen

    rows = [[expr.const(float(entry), dtype) for entry in row] for row in matrix]
    entries = [choose(row, [choose(column, r) for r in rows]) for row, column in positions]
    return expr.apply("mulf", *entries)


def _working_type(op: StructuredOp) -> DType:
    return DType.f64 if op.result.dtype is DType.f64 else DType.f32


def _extents(op: StructuredOp, names: Sequence[str]) -> list[int]:
    extents = {loop.name: loop.extent for loop in op.loops}
    return [extents[name] for name in names]


def _unfuse(op: StructuredOp, names: Sequence[str], fused: Loop) -> dict[str, Index]:
    """The op's loops of one kind, in terms of one loop that runs over them all."""
    return dict(zip(names, delinearize(fused.index, _extents(op, names)), strict=True))


def _at(tensor: Tensor, *loops: Loop) -> Access:
    return Access(tensor, tuple(loop.index for loop in loops))
