"""Lower the rank of convolutions and poolings: 3-D to 2-D to 1-D.

Afterwards no such op with two spatial axes or more has one along which both the window and the
output have extent 1. Where linalg has no named op for the layout that is left, it is a generic.
"""

from __future__ import annotations

from collections.abc import Set
from dataclasses import replace

from iree_spv.ir import build, named
from iree_spv.ir.classify import classify_loops
from iree_spv.ir.graph import Access, Empty, Graph, StructuredOp, Tensor
from iree_spv.rewrites.common import Replacement, rewrite_where_possible, without_loops
from iree_spv.rewrites.generic import as_generic


def decompose(graph: Graph) -> Graph:
    return rewrite_where_possible(graph, decompose_op)


def decompose_op(op: StructuredOp) -> Replacement:
    smaller = _drop_one_axis(op)
    if isinstance(smaller, str):
        return smaller
    while not isinstance(smallest := _drop_one_axis(smaller), str):
        smaller = smallest
    return [build.reshape(smaller.result, op.result.shape)]


def _drop_one_axis(op: StructuredOp) -> StructuredOp | str:
    parts = classify_loops(op)
    if isinstance(parts, str):
        return f"it is no convolution or pooling: {parts}"
    if len(parts.output_image) == 1:
        return "it has only one spatial axis"
    units = {loop.name for loop in op.loops if loop.extent == 1}
    windows = list(zip(parts.output_image, parts.filter, strict=True))
    axis = next((k for k, window in enumerate(windows) if units.issuperset(window)), None)
    if axis is None:
        return "along no axis do both the window and the output have extent 1"
    *inputs, output = (_squeeze(access, set(windows[axis])) for access in op.operands)
    if output.tensor.size != op.result.size:
        return "it writes only a part of its output"
    row = named.match(op)
    if row and (lower := row.without(axis)):
        strides, dilations = (x[:axis] + x[axis + 1 :] for x in (parts.strides, parts.dilations))
        tensors = [access.tensor for access in inputs]
        built = lower.build(tensors, output.tensor, strides, dilations, as_generic(op).attributes)
        return replace(built, label=op.label, location=op.location)
    squeezed = replace(as_generic(op), inputs=tuple(inputs), outputs=(output,))
    return without_loops(squeezed, windows[axis])


def _squeeze(access: Access, dropped: Set[str]) -> Access:
    """The same elements, from a tensor without the axes that only the dropped loops index."""
    source: Tensor = access.tensor
    offsets, sizes, kept = [0] * len(source.shape), list(source.shape), []
    for axis, index in enumerate(access.indices):
        if index.terms and index.variables <= dropped and index.is_within(sizes[axis]):
            offsets[axis], sizes[axis] = index.constant, 1
        else:
            kept.append(axis)
    shape, indices = tuple(sizes[k] for k in kept), tuple(access.indices[k] for k in kept)
    if isinstance(source, Empty):
        return Access(Empty(shape, source.dtype), indices)
    if tuple(sizes) != source.shape:
        source = build.extract_slice(source, offsets, sizes, [1] * len(sizes))
    return Access(build.reshape(source, shape), indices)
