"""iree_spv behind ONNX's standard interface, `onnx.backend.base.Backend`.

The module itself may stand for the backend, as in `onnx.backend.test.BackendTest(onnx_backend)`.
"""

from __future__ import annotations

from collections.abc import Collection, Mapping, Sequence
from typing import Any

import numpy as np
import onnx
from onnx.backend import base

from iree_spv import api
from iree_spv.errors import InputError, SourceError
from iree_spv.frontend.onnx import read_onnx

__all__ = [
    *("Backend", "PreparedModel"),
    *("is_compatible", "prepare", "run_model", "run_node", "supports_device"),
]


class PreparedModel(base.BackendRep):
    """A compiled model. `program` is what `iree_spv.compile` gave."""

    def __init__(
        self, program: api.Program, graph: onnx.GraphProto, fixed: Collection[str] = ()
    ) -> None:
        self.program = program
        stored = {*fixed, *(tensor.name for tensor in graph.initializer)}
        self._input_names = [info.name for info in graph.input if info.name not in stored]
        self._outputs = base.namedtupledict("Outputs", [info.name for info in graph.output])

    def run(self, inputs: Any, **kwargs: Any) -> tuple[Any, ...]:
        """Run on one array, a list or a dict by name. Results are found by position or name."""
        if isinstance(inputs, Mapping):
            if set(inputs) != set(self._input_names):
                raise InputError(f"the inputs are {self._input_names}, not {list(inputs)}")
            inputs = [inputs[name] for name in self._input_names]
        results = self.program(*(inputs if isinstance(inputs, list | tuple) else [inputs]))
        return self._outputs(*(results if isinstance(results, tuple) else [results]))


class Backend(base.Backend):
    """`device` is ONNX's word for where arrays live, so "CPU". `vulkan_device` picks who works."""

    @classmethod
    def supports_device(cls, device: str) -> bool:
        return device.partition(":")[0] == "CPU"

    @classmethod
    def is_compatible(cls, model: onnx.ModelProto, device: str = "CPU", **kwargs: Any) -> bool:
        """Whether the ops are supported; with fixed shapes, also their types and settings."""
        try:
            read = read_onnx(model)
            if read.is_static:
                read.specialize(api.arguments.fixed_shapes(read.parameters), {})
        except SourceError:
            return False
        return cls.supports_device(device)

    @classmethod
    def prepare(cls, model: onnx.ModelProto, device: str = "CPU", **kwargs: Any) -> PreparedModel:
        """Compile. `vulkan_device` is `iree_spv.compile`'s `device`; its other options pass."""
        if not cls.supports_device(device):
            raise InputError(f"device must be 'CPU', not {device!r}; vulkan_device= picks the GPU")
        options = {name: kwargs[name] for name in _OPTIONS if name in kwargs}
        program = api.compile(model, device=kwargs.get("vulkan_device"), **options)
        return PreparedModel(program, model.graph, options.get("constants") or ())

    @classmethod
    def run_model(
        cls, model: onnx.ModelProto, inputs: Any, device: str = "CPU", **kwargs: Any
    ) -> tuple[Any, ...]:
        prepared = cls.prepare(model, device, **kwargs)
        with prepared.program:
            return prepared.run(inputs)

    @classmethod
    def run_node(
        cls,
        node: onnx.NodeProto,
        inputs: Any,
        device: str = "CPU",
        outputs_info: Sequence[tuple[np.dtype[Any], tuple[int, ...]]] | None = None,
        **kwargs: Any,
    ) -> tuple[Any, ...]:
        """Run one node, of the opset `opset_version` or else the newest."""
        names = [name for name in node.input if name]
        if not isinstance(inputs, Mapping):
            if len(inputs) != len(names):
                raise InputError(f"the node takes {len(names)} inputs, not {len(inputs)}")
            inputs = dict(zip(names, inputs, strict=True))
        arrays = {name: np.asarray(value) for name, value in inputs.items()}
        graph = onnx.helper.make_graph(
            [node],
            "main",
            [_describe(name, array) for name, array in arrays.items()],
            [onnx.ValueInfoProto(name=name) for name in node.output if name],
        )
        opset = kwargs.get("opset_version", onnx.defs.onnx_opset_version())
        model = onnx.helper.make_model(graph, opset_imports=[onnx.helper.make_opsetid("", opset)])
        return cls.run_model(model, arrays, device, **kwargs)


def _describe(name: str, array: np.ndarray[Any, Any]) -> onnx.ValueInfoProto:
    try:
        code = onnx.helper.np_dtype_to_tensor_dtype(array.dtype.newbyteorder("="))
    except (KeyError, ValueError):
        raise InputError(f"input {name!r} holds {array.dtype}, which ONNX does not have") from None
    return onnx.helper.make_tensor_value_info(name, code, array.shape)


_OPTIONS = (
    "target",
    "configs",
    "strategy",
    "winograd",
    "precision",
    "keep_f32",
    "shapes",
    "constants",
    "images",
    "tuned",
)

is_compatible = Backend.is_compatible
prepare = Backend.prepare
run_model = Backend.run_model
run_node = Backend.run_node
supports_device = Backend.supports_device
