"""Add a large bias after the sum of products, which would otherwise be rounded at every step."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import replace
from functools import partial

from iree_spv.dtypes import DType
from iree_spv.ir import build, expr
from iree_spv.ir.graph import Access, Graph, StructuredOp, Tensor
from iree_spv.rewrites.amplification import is_coarse
from iree_spv.rewrites.common import contraction, labelled
from iree_spv.rewrites.constants import known_compact


def defer_large_starts(graph: Graph) -> Graph:
    def rule(op: StructuredOp) -> Sequence[Tensor] | None:
        if not contraction(op) or op.result.dtype is not DType.f32:
            return None
        (start,) = op.outputs
        if (value := known_compact(start.tensor)) is None or not is_coarse(value):
            return None
        zero = build.splat(expr.const(0, DType.f32), op.result.shape)
        total = replace(op, outputs=(Access(zero, start.indices),)).result
        return [labelled(build.elementwise(partial(expr.apply, "addf"), total, start.tensor), op)]

    return graph.rewrite(rule)
