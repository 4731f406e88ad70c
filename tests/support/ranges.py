"""Graphs with run-time sizes, checked by the reference against those of fixed sizes."""

import numpy as np

from iree_spv import reference, sizes
from iree_spv.frontend.fitting import fit
from iree_spv.ir.verify import verify_graph
from iree_spv.sizes import Dim


def fitted(model, *shapes, contents=None, lenient=False):
    """The graph for shapes whose extents may be `Dim`s."""
    symbolic = [
        tuple(
            sizes.symbol(f"{it.name}.shape[{axis}]", n) if isinstance(n, Dim) else n
            for axis, n in enumerate(shape)
        )
        for it, shape in zip(model.parameters, shapes, strict=True)
    ]
    graph = fit(model, symbolic, contents or {}, lenient)
    verify_graph(graph)
    return graph


def symbols_of(graph):
    return sizes.symbols(*(n for port in graph.inputs for n in port.tensor.shape))


def ranges_of(graph):
    return {it.name: it.dim.values for it in symbols_of(graph)}


def samples(graph, count=4):
    """The graph at both ends of its ranges, then at sizes drawn from them."""
    random, ranges = np.random.default_rng(0), ranges_of(graph)
    for end in (0, -1):
        yield graph.at({name: values[end] for name, values in ranges.items()})
    for _ in range(count - 2):
        yield graph.at({name: int(random.choice(values)) for name, values in ranges.items()})


def noise(graph):
    random = np.random.default_rng(0)
    tensors = [port.tensor for port in graph.inputs]
    return [random.standard_normal(it.shape).astype(it.dtype.numpy) for it in tensors]


def assert_agrees(graph, oracle, inputs=noise, count=4):
    """`oracle` gives the right results for a list of arrays."""
    for sample in samples(graph, count):
        arrays = inputs(sample)
        for got, wanted in zip(reference.evaluate(sample, arrays), oracle(arrays), strict=True):
            assert got.shape == wanted.shape
            assert reference.compare(got, wanted) is None, [it.shape for it in arrays]


def at_fixed_sizes(model, contents=None):
    def oracle(arrays):
        graph = model.specialize([it.shape for it in arrays], contents or {})
        return reference.evaluate(graph, arrays)

    return oracle
