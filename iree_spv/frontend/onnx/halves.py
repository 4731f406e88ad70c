"""In a model of f16, keep in f32 the values that only pass from one formula to the next.

onnxruntime does so, and models count on it: a layer norm that is spelled out squares its input, and
the square of 256 is infinite in f16. What a convolution, a pool, a concat or the caller reads is
rounded as the model says, unless it is such a power; so is the result of a cast.
"""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from dataclasses import replace

from iree_spv.dtypes import DType
from iree_spv.ir import build, expr
from iree_spv.ir.expr import Expr
from iree_spv.ir.graph import Access, Empty, Graph, StructuredOp, Tensor
from iree_spv.ir.model import SOURCE_NAMES
from iree_spv.ir.narrowing import only_selects, outgrows_inputs

_F16, _F32 = DType.f16, DType.f32
_CONVERSIONS = {"Cast", "CastLike", "DequantizeLinear"}


def widen_intermediates(graph: Graph) -> Graph:
    rounded = _rounded_tensors(graph)
    new: dict[Tensor, Tensor] = {}
    for old in graph.ops:
        op = old.with_tensors(new)
        if _takes_f32(old):
            has_wide = any(new.get(t, t).dtype is not t.dtype for t in old.tensors)
            is_cut = old.body[0].op == "truncf" and old.result.dtype is _F16
            if has_wide or (is_cut and old.result not in rounded):
                op = _retyped(op, stays=old.result in rounded or old.result.dtype is not _F16)
        new.update(pair for pair in zip(old.results, op.results, strict=True) if op is not old)
    ports = [replace(port, tensor=new.get(port.tensor, port.tensor)) for port in graph.results]
    return replace(graph, results=tuple(ports))


def _takes_f32(op: StructuredOp) -> bool:
    """Whether `_retyped` can give it f32 inputs."""
    if len(op.outputs) > 1 or op.tables:
        return False
    return _is_formula(op) or only_selects(op) or op.result.dtype is not _F16


def _is_formula(op: StructuredOp) -> bool:
    """Whether it computes each element of one result from elements of its inputs."""
    is_plain = len(op.outputs) == 1 and not op.tables and op.name != "tensor.concat"
    reduces = any(loop.is_reduction for loop in op.loops)
    return is_plain and not reduces and isinstance(op.outputs[0].tensor, Empty)


def _rounded_tensors(graph: Graph) -> set[Tensor]:
    """Also what they are picked from, so that a maximum still equals its source."""
    grown: set[Tensor] = set()
    for op in graph.ops:
        if (_is_formula(op) or only_selects(op)) and outgrows_inputs(op, grown):
            grown.update(op.results)
    found = {port.tensor for port in graph.results if port.tensor.dtype is _F16}
    for op in reversed(graph.ops):
        if only_selects(op) and not found.isdisjoint(op.results):
            found.update(op.tensors)
        elif not _is_formula(op):
            spared = grown if _takes_f32(op) else ()
            found.update(t for t in op.tensors if t.dtype is _F16 and t not in spared)
        if not _CONVERSIONS.isdisjoint(op.attributes.get(SOURCE_NAMES, ())):
            found.update(op.results)
    return found


def _retyped(op: StructuredOp, stays: bool) -> StructuredOp:
    """The op on inputs of which some are f32 now. Unless its type `stays`, so is its result."""
    (output,) = op.outputs
    start, dtype = output.tensor, op.result.dtype if stays else _F32
    if start.dtype is not dtype:
        is_empty = isinstance(start, Empty)
        start = Empty(start.shape, dtype) if is_empty else build.elementwise(_widened, start)
    op = replace(op, outputs=(Access(start, output.indices),))
    wide: dict[Expr, Expr] = {}
    for e in expr.walk(op.body):
        wide[e] = _in_f32(e, op.operands, wide)
    value = expr.convert(wide[op.body[0]], dtype)
    name = op.name if value.op == "arg" else "linalg.generic"
    return replace(op, name=name, body=(value,))


def _widened(value: Expr) -> Expr:
    return expr.convert(value, _F32)


def _in_f32(e: Expr, accesses: Sequence[Access], wide: Mapping[Expr, Expr]) -> Expr:
    """A node with f32 in place of f16. `wide` has its operands."""
    dtype, operands = _F32 if e.dtype is _F16 else e.dtype, tuple(wide[it] for it in e.args)
    if e.op == "arg":
        return expr.convert(expr.arg(e.number, accesses[e.number].tensor.dtype), dtype)
    if e.op in ("extf", "truncf", "sitofp", "uitofp"):
        return expr.convert(operands[0], dtype, unsigned=e.op == "uitofp")
    if e.op == "bitcast":
        bits = expr.cast("bitcast", expr.convert(operands[0], e.args[0].dtype), e.dtype)
        return expr.convert(bits, dtype)
    return expr.rebuild(e, operands) if operands else expr.convert(e, dtype)
