"""The benchmark networks in int8, as onnxruntime's quantizer writes them.

`python -m tools.bench.quantized DIR [NAME[=HxW]...]` writes NAME_qdq.onnx and NAME_qoperator.onnx.
"""

from __future__ import annotations

import logging
import sys
import tempfile
from pathlib import Path
from types import SimpleNamespace
from typing import Any

import numpy as np
import onnx
from onnxruntime import quantization

from tools.bench.networks import NETWORKS

# The types that the quantizer recommends for each format. Weights are signed in both.
FORMATS = {
    "qdq": {"quant_format": quantization.QuantFormat.QDQ},
    "qoperator": {
        "quant_format": quantization.QuantFormat.QOperator,
        "activation_type": quantization.QuantType.QUInt8,
    },
}
_CALIBRATION_SIDE = 64  # For a height or a width that the model leaves open.


def quantize(model: onnx.ModelProto, form: str, **options: Any) -> onnx.ModelProto:
    """Calibrated on seeded normal inputs, per channel. `options` are for `quantize_static`."""
    random = np.random.default_rng(0)
    shapes = {
        x.name: [dim.dim_value or _CALIBRATION_SIDE for dim in x.type.tensor_type.shape.dim]
        for x in model.graph.input
    }
    samples = (
        {name: random.standard_normal(shape, np.float32) for name, shape in shapes.items()}
        for _ in range(2)
    )
    reader = SimpleNamespace(get_next=lambda: next(samples, None))
    logging.disable(logging.WARNING)  # It advises a preprocessing that these models do not need.
    try:
        with tempfile.TemporaryDirectory() as folder:
            source, result = Path(folder, "f32.onnx"), Path(folder, "int8.onnx")
            onnx.save(model, source)
            settings = {"per_channel": True, **FORMATS[form], **options}
            quantization.quantize_static(source, result, reader, **settings)
            return onnx.load(result)
    finally:
        logging.disable(logging.NOTSET)


if __name__ == "__main__":
    for request in sys.argv[2:] or NETWORKS:
        name, _, asked = request.partition("=")
        network = NETWORKS[name].build([int(side) for side in asked.split("x") if side])
        for form in FORMATS:
            onnx.save(quantize(network, form), Path(sys.argv[1], f"{name}_{form}.onnx"))
