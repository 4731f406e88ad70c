"""The ops of IREE's iree_linalg_ext that its importers write for convolutional networks."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from contextlib import contextmanager

import numpy as np

from iree_spv.dtypes import DType
from iree_spv.errors import InputError, SourceError
from iree_spv.frontend.extents import as_expr
from iree_spv.frontend.layers import movement, scanning, scattering
from iree_spv.frontend.layers.value import Value
from iree_spv.frontend.mlir.body import Body
from iree_spv.frontend.mlir.ops.linalg import OPERANDS, mapped_body, projection
from iree_spv.frontend.mlir.ops.tensor import checked_axis
from iree_spv.frontend.mlir.site import Datum, Site, Table, alike, require
from iree_spv.ir import build, expr
from iree_spv.ir.expr import Expr, apply, const, convert
from iree_spv.ir.graph import Empty, Tensor

OPS = Table()

_RESULTS = "?( -> R* )?"
_QUANTIZATION = f"PROPERTIES {{}} {OPERANDS} {{}} {_RESULTS}"


@OPS.reads(
    "iree_linalg_ext.arg_compare",
    f"{{}} dimension ( $dimension ) {OPERANDS} ?( index_base ( % : TYPE ) )? REGION {_RESULTS}",
)
def _arg_compare(site: Site) -> Sequence[Datum]:
    """In order, an element and its index replace the best so far if the region prefers it."""
    tensors = [site.tensor() for value in site.op.operands if value.type.shape is not None]
    require(len(tensors) in (3, 4), "expected values, perhaps their indices, and two outputs")
    has_indices, rank = len(tensors) == 4, len(tensors[0].shape)
    base = site.scalar(DType.index) if site.remaining and not has_indices else const(0, DType.index)
    axis = checked_axis(site.integer("dimension"), tensors[0])
    kept = projection(rank, [k for k in range(rank) if k != axis])
    maps = [projection(rank, range(rank))] * (len(tensors) - 2) + [kept, kept]
    body = mapped_body(site, tensors, maps, [k == axis for k in range(rank)])
    value, *given, best, best_index = body.arguments
    fits = value.dtype is best.dtype and not best_index.dtype.is_float
    require(fits, f"expected outputs of {value.dtype} and of integers")
    index = given[0] if has_indices else apply("addi", body.scalar(base), body.index(axis))
    (wins,) = site.evaluate(body, [value, best], [DType.i1])
    pairs = ((value, best), (convert(index, best_index.dtype), best_index))
    updates = [expr.select(wins, new, old) for new, old in pairs]
    return site.annotated(body.finish("linalg.generic", updates))


@OPS.reads("iree_linalg_ext.quantize_affine", _QUANTIZATION)
def _quantize(site: Site) -> Sequence[Datum]:
    """`clamp(roundeven(x / scale) + zero_point)`, computed in the type of the scale."""
    body = _quantization_body(site)
    x, scale, *zero, output = body.arguments
    require(x.dtype.is_float and not output.dtype.is_float, "expected floats in and integers out")
    value = apply("roundeven", apply("divf", convert(x, scale.dtype), scale))
    for point in zero:
        value = apply("addf", value, convert(point, scale.dtype, unsigned=site.flag("zp_unsigned")))
    for name, combiner in (("quant_min", "maxnumf"), ("quant_max", "minnumf")):
        value = apply(combiner, value, _inward(site.integer(name), scale.dtype))
    stored = expr.cast("fptoui" if site.flag("storage_unsigned") else "fptosi", value, output.dtype)
    return site.annotated(body.finish("linalg.generic", [stored]))


@OPS.reads("iree_linalg_ext.dequantize_affine", _QUANTIZATION)
def _dequantize(site: Site) -> Sequence[Datum]:
    """`(x - zero_point) * scale`: an exact difference, then a product in the type of the scale."""
    body = _quantization_body(site)
    x, scale, *zero, output = body.arguments
    require(output.dtype.is_float and not x.dtype.is_float, "expected integers in and floats out")
    wide = DType.i32 if x.dtype.bits < 32 else DType.i64
    unsigned = site.flag("input_unsigned")
    for point in zero:
        centre = convert(point, wide, unsigned=site.flag("zp_unsigned"))
        x, unsigned = apply("subi", convert(x, wide, unsigned=unsigned), centre), False
    value = apply("mulf", convert(x, scale.dtype, unsigned=unsigned), scale)
    return site.annotated(body.finish("linalg.generic", [convert(value, output.dtype)]))


@OPS.reads(
    "iree_linalg_ext.scan",
    f"{{}} dimension ( $dimension ) inclusive ( $inclusive ) {OPERANDS} REGION {_RESULTS}",
)
def _scan(site: Site) -> Sequence[Datum]:
    """The second result is the scan's last element. Only an exclusive scan starts from its outs."""
    source, output, start = site.tensor(), site.tensor(), site.tensor()
    axis = checked_axis(site.integer("dimension"), source)
    extent, before, after = source.shape[axis], source.shape[:axis], source.shape[axis + 1 :]
    fits = alike(output, source) and alike(start, Empty(before + after, source.dtype))
    require(fits, f"expected outputs like {source}, the second without axis {axis}")
    combine, x = _combiner(site, source.dtype), Value(source)
    if not extent:
        return [output, start]
    with _as_source_errors():
        if not site.flag("inclusive"):
            first = Value(build.reshape(start, (*before, 1, *after)))
            x = movement.concat(
                [first, movement.take(x, {axis: movement.Span(0, extent - 1)})], axis
            )
        scanned = scanning.scan(x, axis, combine)
    last = movement.take(scanned, {axis: movement.Span(extent - 1, 1)}).tensor
    return [scanned.tensor, build.reshape(last, start.shape) if extent > 1 else start]


@OPS.reads(
    "iree_linalg_ext.scatter",
    "{} ?( dimension_map = $dimension_map )? ?( unique_indices ( $unique_indices ) )? "
    f"{OPERANDS} REGION {_RESULTS}",
)
def _scatter(site: Site) -> Datum:
    """The region takes the update first. Updates that are masked or out of range are dropped."""
    updates, indices, *others = site.tensor(), site.tensor(), site.tensor(), *site.tensors()
    *masks, original = others
    order = site.integers("dimension_map")
    depth = len(order)
    fits = sorted(order) == list(range(depth)) and 0 < depth <= len(original.shape)
    require(fits, f"expected dimension_map to permute some leading axes of {original}")
    batch = updates.shape[: max(len(updates.shape) - len(original.shape) + depth, 0)]
    fits = indices.shape == (*batch, depth) or (depth == 1 and indices.shape == batch)
    require(fits and not indices.dtype.is_float, f"expected integers of shape {[*batch, depth]}")
    fits = len(masks) <= 1 and all(m.shape == batch and not m.dtype.is_float for m in masks)
    require(fits, f"expected at most one mask, of shape {list(batch)}")
    with _as_source_errors():
        table = Value(build.reshape(indices, (*batch, depth)))
        coordinates = [
            _coordinate(table, order.index(axis), original.shape[axis], masks)
            for axis in range(depth)
        ]
        combine = _combiner(site, original.dtype)
        unique = "unique_indices" not in site.op.attributes or site.flag("unique_indices")
        return scattering.scatter(
            Value(original), coordinates, Value(updates), lambda old, new: combine(new, old), unique
        ).tensor


def _coordinate(table: Value, column: int, extent: int, masks: Sequence[Tensor]) -> Value:
    """A column of the indices, with `extent`, which is out of range, for each update to drop."""

    def kept(index: Expr, *mask: Expr) -> Expr:
        index = convert(index, DType.i32) if index.dtype.bits < 32 else index
        tests = [expr.compare("sge", index, const(0, index.dtype))]
        tests += [expr.compare("ne", bit, const(0, bit.dtype)) for bit in mask]
        return expr.select(expr.all_of(tests), index, as_expr(extent, index.dtype))

    taken = movement.take(table, {table.rank - 1: range(column, column + 1)})
    return Value(build.elementwise(kept, build.reshape(taken.tensor, table.shape[:-1]), *masks))


def _combiner(site: Site, dtype: DType) -> scanning.Combiner:
    """The op's region, as a function of its two arguments."""
    formal = [expr.arg(k, dtype) for k in range(2)]
    body = Body.filling((), [dtype, dtype])
    (result,) = site.evaluate(body, formal, [dtype])
    require(not body.captured and not body.tables, "expected a region of arguments and constants")

    def combine(first: Expr, second: Expr) -> Expr:
        return expr.substitute([result], values={formal[0]: first, formal[1]: second})[0]

    return combine


def _quantization_body(site: Site) -> Body:
    tensors = site.tensors()
    require(len(tensors) in (3, 4), "expected an input, a scale, perhaps a zero point, and outs")
    fits = tensors[1].dtype.is_float and not any(t.dtype.is_float for t in tensors[2:-1])
    require(fits, "expected a scale of floats and a zero point of integers")
    maps = site.maps(len(tensors))
    return mapped_body(site, tensors, maps, [False] * len(maps[0].dimensions))


def _inward(bound: int, dtype: DType) -> Expr:
    """A bound as a float. Rounded outward, as 2^31 - 1 is in f32, it lets the cast overflow."""
    with np.errstate(over="ignore"):
        value = np.array(float(bound)).astype(dtype.numpy)
    if abs(float(value)) > abs(bound):
        value = np.nextafter(value, np.zeros_like(value))
    return const(float(value), dtype)


@contextmanager
def _as_source_errors() -> Iterator[None]:
    """Layers blame their caller's input, which here is the file."""
    try:
        yield
    except InputError as error:
        raise SourceError(str(error)) from None
