"""Evaluate a whole graph, holding each tensor only until its last use."""

from __future__ import annotations

from collections.abc import Callable, Iterator, Sequence

import numpy as np

from iree_spv.counts import trimmed
from iree_spv.dtypes import Array, DType
from iree_spv.errors import InputError
from iree_spv.ir.graph import Graph, Port, Tensor
from iree_spv.reference.domain import contents, held_as
from iree_spv.reference.ops import evaluate_op


def evaluate(graph: Graph, arrays: Sequence[Array], *, precise: bool = False) -> list[Array]:
    """The graph's results, as new arrays. With `precise`, f32 is float64 throughout."""
    graph = graph.at_shapes([np.shape(array) for array in arrays])
    wanted = {port.tensor for port in graph.results}
    values = {t: a for t, a in evaluate_all(graph, arrays, precise=precise) if t in wanted}
    results = []
    for port in graph.results:
        dtype = port.tensor.dtype
        array = np.array(contents(port.tensor, values), held_as(dtype, precise).numpy, order="C")
        is_unsigned = port.unsigned and array.dtype.kind == "i"
        results.append(array.view(dtype.unsigned_numpy) if is_unsigned else array)
    return trimmed(results, graph.counts)


def evaluate_all(
    graph: Graph,
    arrays: Sequence[Array],
    *,
    precise: bool = False,
    alter: Callable[[Tensor, Array], Array] = lambda _, array: array,
) -> Iterator[tuple[Tensor, Array]]:
    """Each input, then each result of each op. Integers are signed; arrays may be shared views.

    Each passes through `alter` before anything sees it.
    """
    if len(arrays) != len(graph.inputs):
        raise InputError(f"{graph.name!r} takes {len(graph.inputs)} inputs, not {len(arrays)}")
    given = zip(graph.inputs, arrays, strict=True)
    values = {port.tensor: alter(port.tensor, _accept(port, array)) for port, array in given}
    yield from values.items()
    last_user = {tensor: op for op in graph.ops for tensor in op.tensors}
    for op in graph.ops:
        results = map(alter, op.results, evaluate_op(op, values, precise=precise))
        made = dict(zip(op.results, results, strict=True))
        yield from made.items()
        values.update(made.items())
        for tensor in (*op.tensors, *op.results):
            if last_user.get(tensor, op) is op:
                values.pop(tensor, None)


def _accept(port: Port, given: Array) -> Array:
    array, dtype = np.asarray(given), port.tensor.dtype
    held = DType.of(array.dtype)
    if array.shape != port.tensor.shape or held is None or held.numpy != dtype.numpy:
        raise InputError(
            f"input {port.name!r} must be {port.tensor}, not {array.dtype} of shape {array.shape}"
        )
    return array.astype(array.dtype.newbyteorder("="), copy=False).view(dtype.numpy)
