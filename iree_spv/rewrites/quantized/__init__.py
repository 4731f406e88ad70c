"""Run quantized models on bytes: every product becomes signed i8 x i8, summed in i32.

A model may dequantize, convolve in floats and quantize again (ONNX's QDQ form), or subtract zero
points and convolve integers (its QOperator form, and linalg's `_q` ops). These passes know both by
their arithmetic. They run before constants are folded, which would turn the weights into floats.
"""

from iree_spv.dtypes import DType
from iree_spv.ir.graph import Graph
from iree_spv.rewrites.quantized.hoisting import hoist_quantizers
from iree_spv.rewrites.quantized.products import multiply_bytes
from iree_spv.rewrites.quantized.rescaling import multiply_by_reciprocals
from iree_spv.rewrites.quantized.signs import store_signed


def lower_quantized(graph: Graph) -> Graph:
    if not any(tensor.dtype is DType.i8 for op in graph.ops for tensor in op.tensors):
        return graph
    return store_signed(multiply_by_reciprocals(multiply_bytes(hoist_quantizers(graph))))
