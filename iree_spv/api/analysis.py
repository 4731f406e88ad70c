"""`classify_loops`: what a source's ops are made of, with no device and nothing compiled."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import dataclass

from iree_spv import api, frontend
from iree_spv.api import arguments
from iree_spv.ir import classify
from iree_spv.ir.graph import StructuredOp


@dataclass(frozen=True)
class ClassifiedOp:
    """An op, with either the parts that its loops play or the reason why it is no convolution."""

    name: str
    label: str
    loops: Mapping[str, int]
    convolution: classify.ConvolutionLoops | None
    reason: str | None


def classify_loops(
    source: frontend.Source,
    function: str | None = None,
    *,
    shapes: arguments.Shapes | None = None,
    parameters: frontend.Files = (),
) -> list[ClassifiedOp]:
    """Each op that the results need, in order. The arguments are those of `compile`.

    A range of sizes stands for its typical size.
    """
    model = api.read(source, function, shapes, parameters=parameters)
    with api.COMPILER_LOCK:
        graph = api.graph_of(model).at()
        return [_classified(op) for op in graph.ops]


def _classified(op: StructuredOp) -> ClassifiedOp:
    loops, found = {loop.name: loop.extent for loop in op.loops}, classify.classify_loops(op)
    if isinstance(found, str):
        return ClassifiedOp(op.name, op.label, loops, None, found)
    return ClassifiedOp(op.name, op.label, loops, found, None)
