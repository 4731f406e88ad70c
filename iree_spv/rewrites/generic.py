"""Generalize named ops and reorder their loops. A loop keeps its name through both."""

from __future__ import annotations

import warnings
from collections.abc import Sequence
from dataclasses import replace

from iree_spv.errors import CompileWarning, ConfigError
from iree_spv.ir.graph import Graph, StructuredOp
from iree_spv.rewrites.common import (
    Replacement,
    is_order_free,
    is_permutation,
    rewrite_where_possible,
)

# Attributes that only spell out a named op's maps or body.
_IMPLIED = ("strides", "dilations", "permutation", "dimensions", "indexing_maps", "cast", "kind")
_ORDER = "reduction_order"  # An op that has this attribute takes any interchange.


def generalize(graph: Graph) -> Graph:
    return rewrite_where_possible(graph, generalize_op)


def interchange(graph: Graph, permutation: Sequence[int]) -> Graph:
    return rewrite_where_possible(graph, lambda op: interchange_op(op, permutation))


def with_free_order(graph: Graph) -> Graph:
    """As in MLIR, let any reduction be reordered. Where that changes values there is a warning."""
    return graph.rewrite(
        lambda op: replace(op, attributes={**op.attributes, _ORDER: "free"}).results
    )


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
        [x for x in y if x.iterates and x.name not in owned] for y in (op.loops, loops)
    )
    if before != after and not (is_order_free(op) or _last_write_wins(op)):
        reason = f"its result depends on the order of the loops {', '.join(x.name for x in before)}"
        if _ORDER not in op.attributes:
            return reason
        message = f"the interchange changes what {op} computes: {reason}"
        warnings.warn(message, CompileWarning, stacklevel=2)
    return replace(as_generic(op), loops=loops).results


def _last_write_wins(op: StructuredOp) -> bool:
    """The last point to write an element has its other loops at their ends, in any order."""
    reads_outputs = any(number >= len(op.inputs) for number in op.used_arguments)
    return not reads_outputs and all(is_permutation(access, op.loops) for access in op.outputs)
