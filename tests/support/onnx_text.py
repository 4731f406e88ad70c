"""ONNX models from their nodes in ONNX's text syntax."""

import numpy as np

from tests.support.onnx_models import assert_matches_onnxruntime, model, onnx


def parsed(nodes, inputs, constants=None, outputs="y"):
    """Python's floats among the constants are f32."""
    graph = onnx.parser.parse_graph(f"g () => () {{ {nodes} }}")
    used = {name for node in graph.node for name in node.input}
    stored = {
        name: np.float32(value) if isinstance(value, float) else value
        for name, value in (constants or {}).items()
        if name in used
    }
    return model(graph.node, inputs, stored, outputs)


def assert_right(device, nodes, inputs, constants=None, outputs="y", **options):
    source = parsed(nodes, inputs, constants, outputs)
    assert_matches_onnxruntime(source, list(inputs.values()), device, **options)
