"""Generalize named ops and reorder their loops. A loop keeps its name through both."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import replace

from iree_spv.errors import ConfigError
from iree_spv.ir.graph import Graph, StructuredOp
from iree_spv.rewrites.common import Replacement, is_order_free, rewrite_where_possible

# Attributes that only spell out a named op's maps or body.
_IMPLIED = ("strides", "dilations", "permutation", "dimensions", "indexing_maps", "cast", "kind")


def generalize(graph: Graph) -> Graph:
    return rewrite_where_possible(graph, generalize_op)


def interchange(graph: Graph, permutation: Sequence[int]) -> Graph:
    return rewrite_where_possible(graph, lambda op: interchange_op(op, permutation))


def as_generic(op: StructuredOp) -> StructuredOp:
    attributes = {key: value for key, value in op.attributes.items() if key not in _IMPLIED}
    return replace(op, name="linalg.generic", attributes=attributes)


def generalize_op(op: StructuredOp) -> Replacement:
    if op.name == "linalg.generic":
        return "it is a linalg.generic already"
    if op.name.startswith("tensor."):
        return "it only moves data"
    return as_generic(op).results


def interchange_op(op: StructuredOp, permutation: Sequence[int]) -> Replacement:
    """Loop `k` of the result is loop `permutation[k]` of the op, as in MLIR. It is a generic."""
    if sorted(permutation) != list(range(len(permutation))):
        raise ConfigError(
            f"the interchange {list(permutation)} must name each of the loops 0 to "
            f"{len(permutation) - 1} once"
        )
    if op.name.startswith("tensor."):
        return "it only moves data"
    if len(permutation) != len(op.loops):
        return f"it has {len(op.loops)} loops, not {len(permutation)}"
    loops = tuple(op.loops[k] for k in permutation)
    owned = set.intersection(*({index.name for index in a.indices} for a in op.outputs))
    before, after = (
        [x for x in y if x.extent > 1 and x.name not in owned] for y in (op.loops, loops)
    )
    if before != after and not is_order_free(op):
        return f"its result depends on the order of the loops {', '.join(x.name for x in before)}"
    return replace(as_generic(op), loops=loops).results
