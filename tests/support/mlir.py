"""Short ways from MLIR text to a graph and to its values."""

import numpy as np

from iree_spv.frontend.mlir import read_mlir
from iree_spv.reference import evaluate


def graph_of(source, function=None):
    """The graph of a function whose shapes are static."""
    model = read_mlir(source, function)
    return model.specialize([parameter.shape for parameter in model.parameters], {})


def run(source, *arrays, function=None):
    """The reference's results."""
    arrays = [np.asarray(array) for array in arrays]
    model = read_mlir(source, function)
    return evaluate(model.specialize([x.shape for x in arrays], dict(enumerate(arrays))), arrays)


def arrays_for(graph, seed=1):
    """Small random integers, on which float arithmetic is exact."""
    random = np.random.default_rng(seed)
    tensors = [port.tensor for port in graph.inputs]
    return [np.array(random.integers(-9, 10, t.shape)).astype(t.dtype.numpy) for t in tensors]
