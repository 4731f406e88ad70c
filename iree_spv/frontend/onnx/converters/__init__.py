"""One function for each ONNX op, in all its versions. Importing this package registers them."""

from iree_spv.frontend.onnx.converters import (
    comparisons,
    control,
    einsum,
    elementwise,
    indexing,
    microsoft,
    network,
    qlinear,
    quantized,
    recurrent,
    reductions,
    resize,
    sampling,
    shapes,
)
from iree_spv.frontend.onnx.node import CONVERTERS

__all__ = [
    "CONVERTERS",
    "comparisons",
    "control",
    "einsum",
    "elementwise",
    "indexing",
    "microsoft",
    "network",
    "qlinear",
    "quantized",
    "recurrent",
    "reductions",
    "resize",
    "sampling",
    "shapes",
]
