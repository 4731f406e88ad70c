"""Fold batch normalisation and the like into the sum of products before it.

`(start + sum(x * w)) * scale + shift`, with constants per output channel, becomes
`(start * scale + shift) + sum(x * (w * scale))`. Reshapes and transposes may lie between the two.
"""

from __future__ import annotations

from collections import Counter
from collections.abc import Container, Mapping, Sequence
from dataclasses import replace

import numpy as np

from iree_spv.dtypes import Array, DType
from iree_spv.index import Index, delinearize, linearize
from iree_spv.ir import build, expr
from iree_spv.ir.expr import Expr
from iree_spv.ir.graph import (
    AMPLIFIED,
    Access,
    Constant,
    Empty,
    Graph,
    Result,
    StructuredOp,
    Tensor,
    data_shape,
)
from iree_spv.reference.domain import compact
from iree_spv.rewrites.amplification import has_few_digits
from iree_spv.rewrites.common import (
    Replacement,
    arguments,
    contraction,
    is_elementwise,
    is_permutation,
    with_loops,
)
from iree_spv.rewrites.constants import evaluate_evenly, is_even, known_compact, known_value

# An op and the copies between it and a sum, each with the number of the operand that leads on.
Chain = list[tuple[StructuredOp, int]]

_MAX_SPELLED_OUT = 1 << 27  # Elements; a splat takes a few bytes, whatever its shape.
_MAX_VIEWS = 4  # Reshapes and transposes that may lie between the sum and the scale.


def fold_scales(graph: Graph, spared: Container[str] = ()) -> Graph:
    """Fold where that is possible, but for the ops whose label is in `spared`.

    Scaled weights are rounded, so no op that is marked `AMPLIFIED` is folded: with whole numbers,
    `floor(sum(x * w) / 41)` is exact, and `floor(sum(x * (w / 41)))` can be 1 less.
    """
    users = Counter(tensor for op in graph.ops for tensor in set(op.tensors))
    users.update(port.tensor for port in graph.results)
    shared = {tensor for tensor, count in users.items() if count > 1}
    originals = iter(graph.ops)

    def rule(op: StructuredOp) -> Sequence[Tensor]:
        original = next(originals)
        is_spared = op.label in spared or AMPLIFIED in op.attributes
        found = "it is spared" if is_spared else fold_scales_op(op, shared)
        results = op.results if isinstance(found, str) else found
        pairs = zip(original.results, results, strict=True)
        shared.update([new for old, new in pairs if old in shared])
        return results

    return graph.rewrite(rule)


def fold_scales_op(op: StructuredOp, shared: Container[Tensor]) -> Replacement:
    """Fold an elementwise op into a sum that it reads; `shared` tensors have other users too."""
    if len(op.outputs) != 1 or op.tables or not op.result.size or not is_elementwise(op):
        return "it is not elementwise"
    chains = (_chain_to_sum(op, number, shared) for number in sorted(op.used_arguments))
    if (chain := next(filter(None, chains), None)) is None:
        return "it is not the only user of an f32 or f64 sum of products"
    number, source = chain[0][1], _source(chain)
    known = {k: known_compact(op.operands[k].tensor) for k in op.used_arguments - {number}}
    constants = {k: value for k, value in known.items() if value is not None}
    if (form := _affine_part(op, number, constants)) is None:
        return "it does not scale and shift the sum by constants"
    part, scale, shift = form
    if (coefficients := _over_the_sum(chain, (scale, shift), constants)) is None:
        return "the sum is not read once for each element"
    if isinstance(folded := _scale_sum(source.op, *coefficients), str):
        return folded
    for view, read in reversed(chain[1:]):
        folded = view.with_tensors({view.operands[read].tensor: folded}).result
    access = op.operands[number]
    is_in_place = access.indices == op.outputs[0].indices and folded.shape == op.result.shape
    if part is op.body[0] and is_in_place:
        return [folded]
    body = expr.substitute(op.body, values={part: arguments(op)[number]})
    rest = replace(op, name="linalg.generic", body=body)
    return rest.with_tensors({access.tensor: folded}).results


def _source(chain: Chain) -> Result:
    last, number = chain[-1]
    source = last.operands[number].tensor
    assert isinstance(source, Result)
    return source


def _over_the_sum(
    chain: Chain, roots: tuple[Expr, ...], constants: Mapping[int, Array]
) -> list[Array] | None:
    """Expressions of the chain's first op, as float64 arrays that broadcast to the sum."""
    op, source = chain[0][0], _source(chain)
    here, loops = build.point(source.shape), {}
    for step, read in reversed(chain):
        if (found := _loops_reading(step, step.operands[read], here)) is None:
            return None
        here, loops = tuple(index.substitute(found) for index in step.outputs[0].indices), found
    moved = with_loops(replace(op, body=roots), build.parallel_loops(source.shape), loops)
    output = Access(Empty(source.shape, source.dtype), build.point(source.shape))
    moved = replace(moved, inputs=moved.operands, outputs=(output,) * len(roots))
    known = {op.operands[k].tensor: value for k, value in constants.items()}
    values = {
        t: np.broadcast_to(known.get(t, np.zeros((), t.dtype.numpy)), data_shape(t.shape))
        for t in op.tensors
    }
    return list(map(compact, evaluate_evenly(moved, values, True))) if is_even(moved) else None


def _chain_to_sum(op: StructuredOp, number: int, shared: Container[Tensor]) -> Chain | None:
    chain = []
    for _ in range(_MAX_VIEWS + 1):
        chain.append((op, number))
        source = op.operands[number].tensor
        if not isinstance(source, Result) or source in shared or op.uses[source] > 1:
            break
        op = source.op
        if contraction(op):
            # Narrower weights would lose too much by being rounded again.
            return chain if source.dtype in (DType.f32, DType.f64) else None
        if len(op.body) > 1 or op.body[0].op != "arg" or not is_elementwise(op):
            break
        number = op.body[0].number
    return None


def _loops_reading(
    op: StructuredOp, access: Access, element: Sequence[Index]
) -> dict[str, Index] | None:
    """The one point of an elementwise op that reads this element, if it transposes or reshapes."""
    shape, written = access.tensor.shape, op.outputs[0].indices
    if access.tensor.size != op.result.size:
        return None
    units = {loop.name: Index() for loop in op.loops if loop.extent == 1}
    distance = linearize(access.indices, shape) - linearize(written, op.result.shape)
    if is_permutation(access, op.loops):
        pairs = zip(access.indices, element, strict=True)
    elif distance.substitute(units) == Index():
        pairs = zip(written, delinearize(linearize(element, shape), op.result.shape), strict=True)
    else:
        return None
    return {index.name: value for index, value in pairs if index.name} | units


def _affine_part(
    op: StructuredOp, number: int, constants: Container[int]
) -> tuple[Expr, Expr, Expr] | None:
    """The node through which alone the body uses an operand, with its scale and its shift."""
    x = arguments(op)[number]
    one, zero = expr.const(1, x.dtype), expr.const(0, x.dtype)
    fixed: set[Expr] = set()
    forms = {x: (one, zero)}
    for node in expr.walk(op.body):
        if node.number in constants if node.op == "arg" else fixed.issuperset(node.args):
            fixed.add(node)
        elif node.args and all(operand in forms or operand in fixed for operand in node.args):
            first, last = node.args[0], node.args[-1]
            if node.op == "mulf" and first in fixed:
                first, last = last, first
            if node.op in ("addf", "subf", "negf"):
                columns = list(zip(*(forms.get(a, (zero, a)) for a in node.args), strict=True))
            elif node.op in ("mulf", "divf") and last in fixed:
                columns = [(coefficient, last) for coefficient in forms[first]]
            else:
                continue
            forms[node] = expr.apply(node.op, *columns[0]), expr.apply(node.op, *columns[1])
    part, (scale, shift) = forms.popitem()
    saves_work = part is not x and (part is op.body[0] or scale is not one)
    return (part, scale, shift) if saves_work and x not in expr.walk(op.body, {part}) else None


def _scale_sum(op: StructuredOp, scale: Array, shift: Array) -> Tensor | str:
    """The sum with `scale` and `shift`, which broadcast to its result, folded in."""
    output, dtype = op.outputs[0], op.result.dtype
    if not is_permutation(output, op.loops):
        return "the sum scatters its result"
    varying = np.broadcast_shapes(scale.shape, shift.shape)
    channels = {output.indices[axis].name: axis for axis, n in enumerate(varying) if n > 1}
    product = contraction(op)
    assert product
    left, right = product.left.value, product.right.value
    for factor, other in ((right, left), (left, right)):
        if factor.op == "arg" and factor not in expr.walk([other]):
            access = op.inputs[factor.number]
            is_per_channel = {index.name for index in access.indices}.issuperset(channels)
            if is_per_channel and (weights := known_value(access.tensor)) is not None:
                break
    else:
        return "the sum has no constant operand with an axis for each channel"
    if weights.size > max(compact(weights).size, _MAX_SPELLED_OUT):
        return "the weights repeat, and scaling would spell them all out"
    grid = np.ix_(*(np.arange(extent) for extent in weights.shape))
    along = {index.name: axis for index, axis in zip(access.indices, grid, strict=True)}
    spots = tuple(
        np.minimum(along[index.name], n - 1) if n > 1 else 0
        for index, n in zip(output.indices, scale.shape, strict=True)
    )
    start = known_compact(output.tensor)
    with np.errstate(all="ignore"):
        scaled = np.empty(weights.shape, dtype.numpy)
        np.multiply(weights, scale[spots], out=scaled, casting="same_kind")
        parts = (scale, shift) if start is None else (start * scale + shift,)
        arrays = [np.asarray(part, dtype.numpy) for part in parts]
    if not all(np.isfinite(array).all() for array in (scaled, *arrays)):
        return "the folded constants would not be finite"
    if has_few_digits(weights) and not has_few_digits(scaled):
        return "the sum may be exact, and would no longer be"
    shape = op.result.shape
    reads = [build.broadcast_access(build.constant(array), shape) for array in arrays]
    if start is None:
        reads.append(Access(output.tensor, build.point(shape)))
        initial = build.compute("linalg.generic", shape, reads, _scale_and_shift)
    else:
        initial = build.compute("linalg.generic", shape, reads, lambda value: value)
    name = access.tensor.name if isinstance(access.tensor, Constant) else ""
    inputs = list(op.inputs)
    inputs[factor.number] = Access(build.constant(scaled, name), access.indices)
    return replace(op, inputs=tuple(inputs), outputs=(Access(initial, output.indices),)).result


def _scale_and_shift(scale: Expr, shift: Expr, value: Expr) -> Expr:
    return expr.apply("addf", expr.apply("mulf", value, scale), shift)
