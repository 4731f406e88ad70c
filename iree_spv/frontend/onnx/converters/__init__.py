"""One function for each ONNX op, in all its versions. Importing this package registers them."""

from iree_spv.frontend.onnx.converters import (
    elementwise,
    network,
    quantized,
    reductions,
    resize,
    shapes,
)
from iree_spv.frontend.onnx.node import CONVERTERS

__all__ = ["CONVERTERS", "elementwise", "network", "quantized", "reductions", "resize", "shapes"]
