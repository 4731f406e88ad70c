"""One function for each ONNX op, in all its versions. Importing this package registers them."""

from iree_spv.frontend.onnx.converters import (
    elementwise,
    network,
    quantized,
    reductions,
    resize,
    shapes,
)

__all__ = ["elementwise", "network", "quantized", "reductions", "resize", "shapes"]
