"""Rewrites an op in the terms that `linalg.generic` has, which are those that the reader gives.

Afterwards each access is an affine map that stays in range, each loop indexes some axis alone,
and the body has no guards: it computes on `linalg.index` and extracts at clamped indices. The
rewrite leaves such an op as it is, so printing what was read from printed text changes nothing.
"""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import replace
from functools import reduce

from iree_spv.dtypes import DType
from iree_spv.errors import SourceError
from iree_spv.frontend.mlir.affine import DIVISIONS
from iree_spv.frontend.mlir.body import Body
from iree_spv.index import Atom, Index, Minimum, Pick, Quotient, Remainder, Variable
from iree_spv.ir import expr, named, semantics
from iree_spv.ir.expr import Expr, apply
from iree_spv.ir.graph import Access, Empty, Loop, StructuredOp, Tensor


def to_generic(op: StructuredOp) -> StructuredOp:
    mapped = [k for k, access in enumerate(op.inputs) if _is_mappable(access, op.loops)]
    if not all(_is_mappable(access, op.loops) for access in op.outputs):
        raise SourceError(f"{op} writes at indices that MLIR's affine maps cannot express")
    inputs = [op.inputs[k] for k in mapped]
    sized = {
        index.name
        for access in (*inputs, *op.outputs)
        for index, extent in zip(access.indices, access.tensor.shape, strict=True)
        if gives_extent(index, extent)
    }
    pins = [
        Access(Empty((x.extent,), DType.f32), (x.index,)) for x in op.loops if x.name not in sized
    ]
    body = Body(op.loops, inputs + pins, op.outputs)
    arguments = dict(zip(mapped, body.arguments, strict=False))
    arguments |= enumerate(body.arguments[len(body.inputs) :], len(op.inputs))
    # Tables get their numbers afterwards, in order of use, as parts of the body may fold away.
    sources = [*op.tables, *[access.tensor for access in op.inputs]]

    def lower(node: Expr, operands: tuple[Expr, ...]) -> Expr:
        match node.op:
            case "arg" if node.attr in arguments:
                return arguments[node.attr]
            case "arg":
                indices = [_value(index, body) for index in op.inputs[node.attr].indices]
                return _extract(len(op.tables) + node.attr, sources, indices)
            case "extract":
                return _extract(node.attr, sources, operands)
            case "position":
                return expr.convert(_value(node.attr, body), DType.i32)
            case "within":
                return expr.compare("ult", _value(node.attr[0], body), _number(node.attr[1]))
            case "extsi" if node.args[0].op == "position":
                return expr.convert(_value(node.args[0].attr, body), node.dtype)
            case cast if cast in semantics.CASTS:
                return _cast(cast, operands[0], node.dtype)
        return expr.rebuild(node, operands)

    done: dict[Expr, Expr] = {}
    for node in expr.walk(op.body):
        done[node] = lower(node, tuple(done[operand] for operand in node.args))
    results = expr.transform(
        [done[root] for root in op.body],
        lambda e: body.extract(sources[e.attr], e.args) if e.op == "extract" else None,
    )
    generic = body.finish("linalg.generic", results)
    return replace(generic, attributes=op.attributes, label=op.label, location=op.location)


def gives_extent(index: Index, extent: int) -> bool:
    """Whether an axis is a loop, whole."""
    return index.name is not None and any(
        isinstance(atom, Variable) and atom.extent == extent for atom, _ in index.terms
    )


def dimension_names(loops: Sequence[Loop]) -> list[str]:
    """The loops' names, unless one is a keyword of affine maps."""
    clash = any(loop.name in DIVISIONS for loop in loops)
    return [f"d{k}" if clash else loop.name for k, loop in enumerate(loops)]


def _is_mappable(access: Access, loops: Sequence[Loop]) -> bool:
    try:
        named.check_ranges(loops, [access])
    except SourceError:
        return False
    return all(map(_is_affine, access.indices))


def _is_affine(index: Index) -> bool:
    return all(
        _is_affine(atom.operand)
        if isinstance(atom, Quotient | Remainder)
        else isinstance(atom, Variable)
        for atom, _ in index.terms
    )


def _number(value: int) -> Expr:
    return expr.const(value, DType.index)


def _value(index: Index, body: Body) -> Expr:
    """An index as arithmetic on `linalg.index`."""
    terms = [apply("muli", _atom(atom, body), _number(factor)) for atom, factor in index.terms]
    return reduce(lambda left, right: apply("addi", left, right), [*terms, _number(index.constant)])


def _atom(atom: Atom, body: Body) -> Expr:
    match atom:
        case Variable():
            return body.index([loop.name for loop in body.loops].index(atom.name))
        case Quotient() | Remainder():
            op = "divui" if isinstance(atom, Quotient) else "remui"
            return apply(op, _value(atom.operand, body), _number(atom.divisor))
        case Minimum():
            return apply("minsi", _value(atom.left, body), _value(atom.right, body))
    assert isinstance(atom, Pick)
    selector, value = _value(atom.selector, body), _number(atom.values[0])
    for number, choice in enumerate(atom.values[1:], 1):
        value = expr.select(expr.compare("eq", selector, _number(number)), _number(choice), value)
    return value


def _extract(number: int, sources: Sequence[Tensor], indices: Sequence[Expr]) -> Expr:
    table = sources[number]
    if table.size == 0:
        return expr.const(0, table.dtype)
    clamped = []
    for index, extent in zip(indices, table.shape, strict=True):
        last = _number(extent - 1)
        match index.op, index.args:
            case "minsi", (low, high) if (
                high is last and low.op == "maxsi" and low.args[1] is _number(0)
            ):
                clamped.append(index)
            case _:
                wide = expr.convert(index, DType.index)
                clamped.append(apply("minsi", apply("maxsi", wide, _number(0)), last))
    return expr.extract(number, table.dtype, clamped)


def _cast(op: str, value: Expr, dtype: DType) -> Expr:
    """The cast that arith has for this: between index and floats it goes by way of i64."""
    source = value.dtype
    if dtype is DType.index and source.is_float:
        return expr.convert(expr.cast(op, value, DType.i64), dtype)
    if source is DType.index and dtype.is_float:
        return expr.cast(op, expr.convert(value, DType.i64), dtype)
    if source.is_float == dtype.is_float and not (op == "bitcast" and dtype.is_float):
        return expr.convert(value, dtype, unsigned=op == "extui")
    return expr.cast(op, value, dtype)
