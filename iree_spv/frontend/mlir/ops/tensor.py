"""The ops that make, reshape, cut and join tensors, and pack and unpack."""

from __future__ import annotations

import math
from collections.abc import Sequence
from typing import Any

import numpy as np

from iree_spv.dtypes import DType
from iree_spv.errors import SourceError
from iree_spv.frontend import extents
from iree_spv.frontend.mlir.body import Body, element
from iree_spv.frontend.mlir.site import (
    Datum,
    Site,
    Table,
    alike,
    as_integers,
    as_tensor,
    known,
    measured,
    measures,
    require,
)
from iree_spv.frontend.mlir.syntax import DYNAMIC, Type, check_size
from iree_spv.index import ceil_div
from iree_spv.ir import build, expr
from iree_spv.ir.graph import Access, Constant, Empty, Tensor
from iree_spv.sizes import same

OPS = Table()

_SLICE = "[static_offsets] [static_sizes] [static_strides] {}"
_TILES = (
    "?( outer_dims_perm = [outer_dims_perm] )? inner_dims_pos = [inner_dims_pos] "
    "inner_tiles = [static_inner_tiles] into SECOND {} : T0 -> R"
)


@OPS.reads("tensor.empty bufferization.alloc_tensor", "( %* ) {} : R", sized=True)
@OPS.reads("linalg.init_tensor", "[static_sizes] {} : R", sized=True)
def _empty(site: Site) -> Datum:
    return Empty(site.shape(), site.type.dtype)


@OPS.reads("tensor.splat", "% ?( [ %* ] )? {} : R", sized=True)
def _splat(site: Site) -> Datum:
    return build.fill(as_tensor(site.scalar(site.type.dtype)), _checked(site.shape()))


@OPS.reads("tensor.generate", "%* REGION {} : R", sized=True)
def _generate(site: Site) -> Datum:
    body = Body.filling(_checked(site.shape()), [site.type.dtype])
    indices = [body.index(k) for k in range(len(body.loops))]
    return body.finish("tensor.generate", site.evaluate(body, indices)).result


@OPS.reads("tensor.from_elements", "%* {} : R", folds=True)
def _from_elements(site: Site) -> Datum:
    shape, dtype = site.shape(), site.type.dtype
    require(len(site.remaining) == math.prod(shape), f"expected {math.prod(shape)} operands")
    elements = [site.scalar(dtype) for _ in range(math.prod(shape))]
    values = [value for value in map(measured, elements) if value]
    if len(values) == len(elements):
        return extents.from_elements(values, shape, dtype)
    parts = [build.reshape(as_tensor(datum), (1,)) for datum in elements]
    return build.reshape(build.concat(parts, 0), shape)


@OPS.reads("tensor.dim", "{} % , % {} : T0 INDEX", sized=True)
@OPS.reads("hal.buffer_view.dim", "< % : T0 > [ $index ] {} : R")
def _dim(site: Site) -> Datum:
    source = site.tensor()
    axis = site.size() if site.op.name == "tensor.dim" else site.integer("index")
    return extents.as_expr(source.shape[checked_axis(axis, source)], DType.index)


@OPS.reads("tensor.rank", "% {} : T0 INDEX")
def _rank(site: Site) -> Datum:
    return expr.const(len(site.tensor().shape), DType.index)


@OPS.reads("tensor.extract", "% [ %* ] {} : T0 ELEMENT", folds=True)
def _extract(site: Site) -> Datum:
    source = site.tensor()
    indices = [site.scalar(DType.index) for _ in source.shape]
    if site.body:
        return site.body.extract(source, [site.body.scalar(index) for index in indices])
    position = _known_position(indices, source)
    if position is not None and isinstance(source, Constant):
        return element(source, [0] * len(position) if source.is_splat else position)
    if position is not None and (found := measures(source)):
        return found[np.ravel_multi_index(position, source.shape)]
    if not indices:
        return source
    body = Body.filling((), [source.dtype])
    value = body.extract(source, [body.scalar(index) for index in indices])
    return body.finish("tensor.extract", [value]).result


@OPS.reads("tensor.insert", "% into % [ %* ] {} : T1 R1")
def _insert(site: Site) -> Datum:
    return inserted(site, as_tensor(site.scalar(site.type.dtype)), site.tensor())


def inserted(site: Site, value: Tensor, destination: Tensor) -> Tensor:
    """The destination with a scalar at the position that the remaining operands give."""
    fits = destination.dtype is value.dtype and not value.shape
    require(fits, f"expected a scalar and a tensor of {value.dtype}")
    indices = [as_tensor(site.scalar(DType.index)) for _ in destination.shape]
    _known_position(indices, destination)
    shape = destination.shape
    body = Body.filling(shape, [value.dtype], Access(destination, build.point(shape)))
    hits = [expr.compare("eq", body.index(k), body.scalar(i)) for k, i in enumerate(indices)]
    chosen = expr.select(expr.all_of(hits), body.scalar(value), body.arguments[0])
    return body.finish("tensor.insert", [chosen]).result


@OPS.reads("tensor.cast", "% {} : T0 to R", folds=True)
def _cast(site: Site) -> Datum:
    return site.take()


@OPS.reads("tensor.bitcast builtin.unrealized_conversion_cast", "% {} : T0 to R {}")
def _bitcast(site: Site) -> Datum:
    """Between signed, unsigned and signless integers this changes nothing."""
    source, dtype = site.take(), site.type.dtype
    if source.dtype is dtype:
        return source
    fits = site.op.name == "tensor.bitcast" and source.dtype.bits == dtype.bits
    require(fits, f"cannot turn {source.dtype} into {dtype}; expected a cast of arith")
    return build.elementwise(lambda x: expr.cast("bitcast", x, dtype), as_tensor(source))


@OPS.reads("tensor.collapse_shape", "% $reassociation {} : T0 into R")
def _collapse(site: Site) -> Datum:
    source = site.tensor()
    groups = _groups(site.attribute("reassociation"), len(source.shape))
    return _reshape(source, [math.prod(source.shape[axis] for axis in group) for group in groups])


@OPS.reads(
    "tensor.expand_shape",
    "% $reassociation ?( output_shape [static_output_shape] )? {} : T0 into R",
    sized=True,
)
def _expand(site: Site) -> Datum:
    source, shape = site.tensor(), list(site.type.shape or ())
    groups = _groups(site.attribute("reassociation"), len(shape))
    require(len(groups) == len(source.shape), f"expected a group for each axis of {source}")
    if "static_output_shape" in site.op.attributes:
        shape = list(site.sizes("static_output_shape", len(shape)))
    full: list[int] = []
    for group, whole in zip(groups, source.shape, strict=True):
        parts = [shape[axis] for axis in group]
        require(parts.count(None) <= 1, "expected an output_shape, or one ? in each group")
        rest = math.prod(part for part in parts if part is not None)
        split = [whole // (rest or 1) if part is None else part for part in parts]
        require(same(math.prod(split), whole), f"cannot split an extent of {whole} into {split}")
        full += split
    return _reshape(source, full if groups else [1] * len(shape))


@OPS.reads("tensor.reshape", "% ( % ) {} : F")
def _reshape_by_tensor(site: Site) -> Datum:
    source, shape = site.tensor(), site.tensor()
    if found := measures(shape):
        return _reshape(source, [extents.as_size(it) for it in found])
    require(isinstance(shape, Constant), "the new shape depends on the data; expected a known one")
    return _reshape(source, as_integers(shape, "the shape"))


@OPS.reads("tensor.concat", "dim ( $dim ) %* {} : F")
def _concat(site: Site) -> Datum:
    sources = [site.tensor(), *site.tensors()]
    first, axis = sources[0], checked_axis(site.integer("dim"), sources[0])
    others = Type(str(first.dtype), (*first.shape[:axis], None, *first.shape[axis + 1 :]))
    for source in sources:
        fits = source.dtype is first.dtype and others.admits(source.shape)
        require(fits, f"expected operands of type {others}, found {source}")
    return build.concat(sources, axis)


@OPS.reads(
    "tensor.pad",
    "% ?( nofold )? low [static_low] high [static_high] REGION {} : T0 to R",
    sized=True,
)
def _pad(site: Site) -> Datum:
    source = site.tensor()
    low, high = (site.sizes(name, len(source.shape)) for name in ("static_low", "static_high"))
    shape = _checked([sum(parts) for parts in zip(low, source.shape, high, strict=True)])
    inside = Access(source, tuple(i - n for i, n in zip(build.point(shape), low, strict=True)))
    body = Body.filling(shape, [source.dtype], inside)
    (value,) = site.evaluate(body, [body.index(k) for k in range(len(shape))])
    if value.op == "const":
        return build.pad(source, low, high, build.splat(value))
    for access, argument in body.captured.items():
        if argument is value and not access.indices:
            return build.pad(source, low, high, access.tensor)
    chosen = expr.select(build.in_range(inside), body.arguments[0], value)
    return body.finish("tensor.pad", [chosen]).result


@OPS.reads("tensor.extract_slice", f"% {_SLICE} : T0 to R", sized=True)
def _extract_slice(site: Site) -> Datum:
    source = site.tensor()
    offsets, sizes, steps = slice_of(site, source)
    shape = reduced_shape(site, sizes, site.type)
    return build.reshape(build.extract_slice(source, offsets, sizes, steps), shape)


@OPS.reads("tensor.insert_slice", f"% into % {_SLICE} : T0 into T1 R1", sized=True)
def _insert_slice(site: Site) -> Datum:
    source, destination = site.tensor(), site.tensor()
    offsets, sizes, steps = slice_of(site, destination)
    shape = reduced_shape(site, sizes, site.op.operands[0].type)
    expected = Empty(shape, destination.dtype)
    require(alike(source, expected), f"expected to insert a {expected}, found {source}")
    source = build.reshape(source, sizes)
    if min(steps, default=1) < 0:  # Reverse the source, and write it from the other end.
        lasts = [(size - 1) * (step < 0) for size, step in zip(sizes, steps, strict=True)]
        source = build.extract_slice(source, lasts, sizes, [step // abs(step) for step in steps])
        offsets = [o + last * step for o, last, step in zip(offsets, lasts, steps, strict=True)]
    return build.insert_slice(source, destination, offsets, [abs(step) for step in steps])


@OPS.reads("linalg.pack", f"% ?( padding_value ( % : T1 ) )? {_TILES}", sized=True)
def _pack(site: Site) -> Datum:
    source, packed = site.tensor(), site.tensor()
    is_padded = len(site.remaining) > site.integers("static_inner_tiles").count(DYNAMIC)
    padding = [Access(as_tensor(site.scalar(source.dtype)), ())] if is_padded else []
    order, tiles = _tiling(site, source, packed)
    here = build.point(packed.shape)
    indices = [here[order.index(axis)] for axis in range(len(order))]
    for inner, (axis, tile) in zip(here[len(order) :], tiles.items(), strict=True):
        indices[axis] = indices[axis] * tile + inner
    access = Access(source, tuple(indices))
    inside = build.in_range(access)
    fits = is_padded or inside is expr.TRUE or not packed.size
    fits = fits or all(
        same(packed.shape[order.index(k)] * n, source.shape[k]) for k, n in tiles.items()
    )
    require(fits, f"the tiles overhang {source}; expected a padding_value")
    return build.compute(
        "linalg.pack",
        packed.shape,
        [access, *padding],
        lambda *values: expr.select(inside, values[0], values[-1]),
    )


@OPS.reads("linalg.unpack", f"% {_TILES}", sized=True)
def _unpack(site: Site) -> Datum:
    packed, destination = site.tensor(), site.tensor()
    order, tiles = _tiling(site, destination, packed)
    here = build.point(destination.shape)
    outer = [here[axis] // tiles[axis] if axis in tiles else here[axis] for axis in order]
    access = Access(packed, (*outer, *[here[axis] % tile for axis, tile in tiles.items()]))
    return build.compute("linalg.unpack", destination.shape, [access], lambda value: value)


def checked_axis(axis: int, tensor: Tensor) -> int:
    require(0 <= axis < len(tensor.shape), f"expected an axis of {tensor}, found {axis}")
    return axis


def checked_axes(axes: Sequence[int], tensor: Tensor) -> list[int]:
    require(len(set(axes)) == len(axes), f"expected distinct axes, found {list(axes)}")
    return [checked_axis(axis, tensor) for axis in axes]


def _checked(shape: Sequence[int]) -> tuple[int, ...]:
    check_size(shape)
    return tuple(shape)


def _known_position(indices: Sequence[Datum], tensor: Tensor) -> list[int] | None:
    position = [value.value for value in map(known, indices) if value]
    if len(position) < len(indices):
        return None
    inside = all(0 <= i < extent for i, extent in zip(position, tensor.shape, strict=True))
    require(inside, f"expected a position inside {tensor}, found {position}")
    return position


def _reshape(source: Tensor, shape: Sequence[int]) -> Tensor:
    fits = same(math.prod(_checked(shape)), source.size)
    require(fits, f"cannot reshape {source} to {list(shape)}; expected {source.size} elements")
    return build.reshape(source, shape)


def _groups(attribute: Any, rank: int) -> list[tuple[int, ...]]:
    require(isinstance(attribute, tuple) and len(attribute) <= rank, "expected groups of axes")
    groups = [as_integers(group, "a group of axes") for group in attribute]
    fits = not groups or [axis for group in groups for axis in group] == list(range(rank))
    require(fits and all(groups), f"expected groups that list the axes 0 to {rank - 1} in order")
    return groups


def slice_of(site: Site, whole: Tensor) -> tuple[Sequence[int], Sequence[int], Sequence[int]]:
    names = ("static_offsets", "static_sizes", "static_strides")
    offsets, sizes, steps = (site.sizes(name, len(whole.shape)) for name in names)
    check_size(sizes)
    for axis, (first, size, step) in enumerate(zip(offsets, sizes, steps, strict=True)):
        require(step != 0, f"the stride along axis {axis} is 0; expected any other")
        last = first + (size - 1) * step
        if size and not all(0 <= end < whole.shape[axis] for end in (first, last)):
            raise SourceError(
                f"the slice runs from {first} to {last} along axis {axis}; "
                f"expected it to lie inside {whole}"
            )
    return offsets, sizes, steps


def reduced_shape(site: Site, sizes: Sequence[int], declared: Type) -> tuple[int, ...]:
    """A slice's sizes, less the axes of extent 1 that its type leaves out."""
    wanted, kept = declared.shape or (), list[int]()
    for position, (size, static) in enumerate(
        zip(sizes, site.integers("static_sizes"), strict=True)
    ):
        can_drop = static == 1 and len(sizes) - position > len(wanted) - len(kept)
        if not can_drop or wanted[len(kept) :][:1] == (1,):
            kept.append(size)
    return tuple(kept)


def _tiling(site: Site, plain: Tensor, packed: Tensor) -> tuple[list[int], dict[int, int]]:
    """The order of the outer axes, and the tile of each axis that has one."""
    rank = len(plain.shape)
    given = site.integers("outer_dims_perm") if "outer_dims_perm" in site.op.attributes else ()
    order = checked_axes(given or range(rank), plain)
    require(len(order) == rank, f"expected {rank} entries in outer_dims_perm")
    axes = checked_axes(site.integers("inner_dims_pos"), plain)
    tiles = dict(zip(axes, site.sizes("static_inner_tiles", len(axes)), strict=True))
    require(min(tiles.values(), default=1) > 0, "expected tiles of at least 1")
    outer = [ceil_div(plain.shape[axis], tiles.get(axis, 1)) for axis in order]
    expected = Empty((*outer, *tiles.values()), plain.dtype)
    # Whole tiles of padding beyond the last element are allowed, as they were in older MLIR.
    loose = [None if axis in tiles else extent for axis, extent in zip(order, outer, strict=True)]
    fits = Type("", (*loose, *tiles.values())).admits(packed.shape) and packed.dtype is plain.dtype
    fits = fits and all(have >= need for have, need in zip(packed.shape, outer, strict=False))
    require(fits, f"expected the packed tensor to be {expected}, found {packed}")
    return order, tiles
