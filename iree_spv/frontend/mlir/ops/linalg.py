"""The structured ops of linalg. Afterwards every access is known to lie inside its tensor."""

from __future__ import annotations

import math
import re
from collections.abc import Callable, Sequence
from dataclasses import replace
from functools import partial

from iree_spv.dtypes import DType
from iree_spv.errors import SourceError
from iree_spv.frontend.mlir import affine
from iree_spv.frontend.mlir.body import Body
from iree_spv.frontend.mlir.ops import scalar
from iree_spv.frontend.mlir.ops.tensor import checked_axes, checked_axis
from iree_spv.frontend.mlir.site import Datum, Site, Table, alike, as_word, require
from iree_spv.frontend.mlir.syntax import AffineMap
from iree_spv.index import variable
from iree_spv.ir import build, expr, named
from iree_spv.ir.expr import Expr
from iree_spv.ir.graph import MAX_ELEMENTS, Access, Loop, Result, StructuredOp, Tensor

OPS = Table()

OPERANDS = "?( ins ( %* : T* ) )? outs ( %* : T* ) LIKE"
_MAPS = "?( indexing_maps = $indexing_maps )?"
_NAMED = f"{_MAPS} {{}} {OPERANDS} {{}} ?( -> R* )? {_MAPS}"
_PAYLOAD = f"?( {{ PAYLOAD }} )? {OPERANDS}"

_UNARY = "exp log abs ceil floor negf reciprocal round sqrt rsqrt square tanh erf"
_MORE_UNARY = "sin cos tan acos acosh asin asinh atan atanh log10 log1p log2"
_BINARY = "add sub mul div div_unsigned max min"
_MORE_BINARY = "max_signed min_signed max_unsigned min_unsigned"
_FUNCTIONS: dict[str, tuple[int, Callable[..., Expr]]] = {
    **{name: (1, partial(expr.apply, name)) for name in f"{_UNARY} {_MORE_UNARY}".split()},
    **{
        name: (2, partial(named.arithmetic, name[:3], unsigned="unsigned" in name))
        for name in f"{_BINARY} {_MORE_BINARY}".split()
    },
    "abs": (1, partial(expr.apply, "absf")),
    "reciprocal": (1, lambda x: expr.apply("divf", expr.const(1, x.dtype), x)),
    "square": (1, lambda x: named.arithmetic("mul", x, x)),
    "powf": (2, partial(expr.apply, "powf")),
    "select": (3, expr.select),
    "copy": (1, lambda x: x),
}
_OWN_OPS = f"{_UNARY} {_BINARY} powf select copy"


@OPS.reads("linalg.generic", f"{{}} {OPERANDS} ?( attrs = {{}} )? REGION ?( -> R* )?")
def _generic(site: Site) -> Sequence[Datum]:
    tensors, kinds = site.tensors(), site.attribute("iterator_types")
    require(isinstance(kinds, tuple), "expected iterator_types to be a list")
    kinds = [as_word(kind, "an iterator type") for kind in kinds]
    fits = set(kinds) <= {"parallel", "reduction", "window"}
    require(fits, 'expected each of iterator_types to be "parallel" or "reduction"')
    body = mapped_body(
        site, tensors, site.maps(len(tensors)), [kind != "parallel" for kind in kinds]
    )
    return site.annotated(body.finish("linalg.generic", site.evaluate(body, body.arguments)))


@OPS.reads("linalg.index", "DIM {} : R")
def _index(site: Site) -> Datum:
    number, body = site.integer("dim"), site.body
    if body is None or not 0 <= number < len(body.loops):
        raise SourceError(f"expected it inside a structured op that has a loop number {number}")
    return body.index(number)


@OPS.reads(" ".join({*named.ROWS, *named.TAKES_MAPS}), _NAMED)
def _named(site: Site) -> Sequence[Datum]:
    name, tensors = site.op.name, site.tensors()
    require(tensors, "expected operands")
    _refuse_unsigned_types(site)
    row = named.ROWS.get(name)
    if name in named.TAKES_MAPS and (row is None or "indexing_maps" in site.op.attributes):
        row = _with_maps(name, row, site.maps(3))
    elif "indexing_maps" in site.op.attributes:
        raise SourceError("this op takes no indexing_maps; write it as linalg.generic")
    assert row is not None
    row = replace(row, unsigned=row.unsigned or _casts_unsigned(site))
    given = [x for x in ("strides", "dilations") if x in site.op.attributes]
    steps = {what: site.integers(what) for what in given}
    op = row.build(tensors[:-1], tensors[-1], steps.get("strides"), steps.get("dilations"))
    return site.annotated(_as_written(site, op))


@OPS.reads(
    "linalg.fill",
    "{} ?( ( %* ) {} : T* )? ?( ins ( %* : T* ) outs ( %* : T* ) LIKE {} )? ?( -> R* )?",
)
def _fill(site: Site) -> Sequence[Datum]:
    value, destination = site.tensor(), site.tensor()
    if site.op.operands[1].type.shape is None:  # The oldest spelling has the value last.
        value, destination = destination, value
    require(not value.shape, f"expected a scalar to fill with, found {value}")
    if value.dtype is not destination.dtype:
        _refuse_unsigned_types(site)
        value = build.elementwise(lambda x: expr.convert(x, destination.dtype), value)
    return _as_written(site, _op_of(build.fill(value, destination.shape)), destination).results


@OPS.reads(" ".join(f"linalg.{name}" for name in _OWN_OPS.split()), _NAMED)
@OPS.reads("linalg.elemwise_unary linalg.elemwise_binary", _NAMED)
@OPS.reads("linalg.elementwise", f"?( < &kind > )? ?( kind = $kind )? {_NAMED}")
def _elementwise(site: Site) -> Sequence[Datum]:
    kind = site.op.name.removeprefix("linalg.")
    if kind == "elementwise":
        kind = site.word("kind")
    elif kind.startswith("elemwise"):
        kind = site.word("fun", "exp" if kind.endswith("unary") else "add")
    require(kind in _FUNCTIONS, f"the kind {kind!r} is unknown; expected one such as add or exp")
    (count, compute), tensors = _FUNCTIONS[kind], site.tensors()
    require(len(tensors) == count + 1, f"expected {count} inputs and one output")
    if kind != "copy" or tensors[0].dtype is not tensors[1].dtype:
        _refuse_unsigned_types(site)
    rank, dtype = len(tensors[-1].shape), tensors[-1].dtype
    if "indexing_maps" in site.op.attributes:
        maps: Sequence[AffineMap] = site.maps(len(tensors))
    else:
        maps = [projection(rank, range(rank) if tensor.shape else ()) for tensor in tensors]
    body = mapped_body(site, tensors, maps, [False] * rank)
    operands = [
        x if kind == "select" and k == 0 else expr.convert(x, dtype, unsigned=_casts_unsigned(site))
        for k, x in enumerate(body.arguments[:-1])
    ]
    try:
        op = body.finish(site.op.name, [compute(*operands)])
    except TypeError:
        found = ", ".join(str(operand.dtype) for operand in operands)
        raise SourceError(f"{kind} does not take ({found})") from None
    return site.annotated(_as_written(site, op))


@OPS.reads("linalg.map", f"{_PAYLOAD} {{}} OPEN_REGION")
def _map(site: Site) -> Sequence[Datum]:
    tensors = [site.tensor(), *site.tensors()]
    rank = len(tensors[-1].shape)
    body = mapped_body(
        site, tensors, [projection(rank, range(rank))] * len(tensors), [False] * rank
    )
    # Whether the region has an argument for the output depends on the version of MLIR.
    sees_output = any(len(region.arguments) == len(tensors) for region in site.op.regions)
    arguments = body.arguments if sees_output else body.arguments[:-1]
    return site.annotated(body.finish("linalg.map", _payload_or_region(site, body, arguments)))


@OPS.reads("linalg.reduce", f"{_PAYLOAD} dimensions = [dimensions] {{}} OPEN_REGION")
def _reduce(site: Site) -> Sequence[Datum]:
    tensors, count = [site.tensor(), *site.tensors()], len(site.op.results)
    require(len(tensors) == 2 * count, "expected as many outputs as inputs")
    rank, axes = len(tensors[0].shape), checked_axes(site.integers("dimensions"), tensors[0])
    kept = [axis for axis in range(rank) if axis not in axes]
    maps = [projection(rank, range(rank))] * count + [projection(rank, kept)] * count
    body = mapped_body(site, tensors, maps, [axis in axes for axis in range(rank)])
    arguments = body.arguments if site.op.regions else body.arguments[::-1]
    return site.annotated(body.finish("linalg.reduce", _payload_or_region(site, body, arguments)))


@OPS.reads("linalg.broadcast", f"{OPERANDS} dimensions = [dimensions] {{}}")
def _broadcast(site: Site) -> Sequence[Datum]:
    source, destination = site.tensor(), site.tensor()
    rank, added = len(destination.shape), checked_axes(site.integers("dimensions"), destination)
    kept = [axis for axis in range(rank) if axis not in added]
    maps = [projection(rank, kept), projection(rank, range(rank))]
    inputs = mapped_body(site, [source, destination], maps, [False] * rank).inputs
    result = build.compute("linalg.broadcast", destination.shape, inputs, lambda value: value)
    return _as_written(site, _op_of(result), destination).results


@OPS.reads("linalg.transpose", f"{OPERANDS} permutation = [permutation] {{}}")
def _transpose(site: Site) -> Sequence[Datum]:
    source, destination = site.tensor(), site.tensor()
    permutation = checked_axes(site.integers("permutation", len(source.shape)), source)
    result = build.transpose(source, permutation)
    require(alike(result, destination), f"expected outs of {result}, found {destination}")
    return _as_written(site, _op_of(result), destination).results


@OPS.reads("linalg.softmax", f"{{}} dimension ( $dimension ) {OPERANDS} ?( -> R* )?")
def _softmax(site: Site) -> Datum:
    """Three ops: the maximum, the sum of exponentials (in at least f32), and the quotient."""
    source, destination = site.tensor(), site.tensor()
    fits = source.dtype.is_float and alike(source, destination)
    require(fits, f"expected float tensors of one type, found {source} and {destination}")
    axis = checked_axis(site.integer("dimension"), source)
    wide = DType.f64 if source.dtype is DType.f64 else DType.f32
    here = build.point(source.shape)
    row, row_shape = here[:axis] + here[axis + 1 :], source.shape[:axis] + source.shape[axis + 1 :]

    def start(value: float, dtype: DType) -> Tensor:
        return build.fill(build.splat(expr.const(value, dtype)), row_shape)

    def exponential(value: Expr, peak: Expr) -> Expr:
        return expr.apply(
            "exp", expr.apply("subf", *[expr.convert(x, wide) for x in (value, peak)])
        )

    def quotient(value: Expr, peak: Expr, total: Expr) -> Expr:
        return expr.convert(expr.apply("divf", exponential(value, peak), total), source.dtype)

    peaks = build.reduce(source, [axis], start(-math.inf, source.dtype), "maxnumf")
    inputs = [Access(source, here), Access(peaks, row)]
    body = Body(_op_of(peaks).loops, inputs, [Access(start(0, wide), row)])
    update = expr.apply("addf", body.arguments[2], exponential(*body.arguments[:2]))
    totals = body.finish("linalg.generic", [update]).result
    return build.compute("linalg.softmax", source.shape, [*inputs, Access(totals, row)], quotient)


def mapped_body(
    site: Site, tensors: Sequence[Tensor], maps: Sequence[AffineMap], reduces: Sequence[bool]
) -> Body:
    """The loops and accesses of a generic op, checked as MLIR's verifier does, and exactly."""
    count = len(site.op.results)
    require(0 < count <= len(tensors), "expected a result for each of the outs, and at least one")
    names = loop_names(maps[0])
    require(len(names) == len(reduces), f"expected {len(reduces)} dimensions in each indexing map")
    extents = named.infer_extents(names, [loop_axes(m, names) for m in maps], tensors)
    loops = [Loop(x, extents[x], reduce) for x, reduce in zip(names, reduces, strict=True)]
    here = [loop.index for loop in loops]
    accesses = [Access(x, affine.indices(m, here)) for x, m in zip(tensors, maps, strict=True)]
    named.check_ranges(loops, accesses)
    return Body(loops, accesses[:-count], accesses[-count:])


def loop_names(affine_map: AffineMap) -> tuple[str, ...]:
    names: list[str] = []
    for dimension in affine_map.dimensions:
        name = re.sub(r"\W", "_", dimension)
        while name in names:
            name += "_"
        names.append(name)
    return tuple(names)


def loop_axes(affine_map: AffineMap, names: Sequence[str]) -> tuple[str | None, ...]:
    """For each result, the loop that it is, whatever the extents turn out to be."""
    unbounded = [variable(name, 2 * MAX_ELEMENTS) for name in names]
    return tuple(index.name for index in affine.indices(affine_map, unbounded))


def projection(rank: int, axes: Sequence[int]) -> AffineMap:
    return AffineMap(tuple(f"d{k}" for k in range(rank)), (), tuple((f"d{k}",) for k in axes))


def _with_maps(name: str, row: named.NamedOp | None, maps: Sequence[AffineMap]) -> named.NamedOp:
    loops = row.loops if row else loop_names(maps[0])
    operands = tuple(tuple(axis or "" for axis in loop_axes(m, loops)) for m in maps)
    fits = all("" not in axes and len(set(axes)) == len(axes) for axes in operands)
    require(fits, "expected indexing maps whose results are distinct dimensions")
    return named.NamedOp(name, loops, operands)


def _casts_unsigned(site: Site) -> bool:
    cast = site.word("cast", "cast_signed")
    require(cast in ("cast_signed", "cast_unsigned"), "expected cast_signed or cast_unsigned")
    return cast == "cast_unsigned"


def _refuse_unsigned_types(site: Site) -> None:
    if any(operand.type.unsigned for operand in site.op.operands):
        raise SourceError(
            "expected signless integers, such as i8: the op would read ui8 as signed. "
            "Use tensor.bitcast, then cast_unsigned or arith.extui"
        )


def _op_of(result: Tensor) -> StructuredOp:
    assert isinstance(result, Result)
    return result.op


def _as_written(site: Site, op: StructuredOp, output: Tensor | None = None) -> StructuredOp:
    """The generic syntax spells a named op's region out, and then the region is its meaning."""
    if not site.op.regions:
        return op
    outputs = [Access(output, op.outputs[0].indices)] if output else op.outputs
    body = Body(op.loops, op.inputs, outputs)
    written = body.finish("linalg.generic", site.evaluate(body, body.arguments))
    return op if (written.inputs, written.body) == (op.inputs, op.body) else written


def _payload_or_region(site: Site, body: Body, arguments: Sequence[Expr]) -> Sequence[Expr]:
    if site.op.regions or "payload" not in site.op.attributes:
        return site.evaluate(body, arguments)
    dtype = site.type.dtype
    result = scalar.function(site, site.word("payload"), dtype)(*arguments)
    if not isinstance(result, Expr) or not result.dtype is dtype is body.outputs[0].tensor.dtype:
        raise SourceError(f"expected an op that gives one {dtype}")
    return [result]
