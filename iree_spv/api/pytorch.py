"""PyTorch modules and exported programs, by way of PyTorch's own ONNX exporter."""

from __future__ import annotations

import contextlib
import importlib.util
import inspect
import sys
import warnings
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import TYPE_CHECKING, Any, TypeAlias

import numpy as np

from iree_spv.api.arguments import Shapes, with_shapes
from iree_spv.api.pytorch_sizes import Assumptions
from iree_spv.bundle.patches import Images
from iree_spv.dtypes import is_tensor
from iree_spv.errors import CompileWarning, InputError, SourceError
from iree_spv.ir.model import Model
from iree_spv.sizes import Size

if TYPE_CHECKING:
    import torch
    from onnx import ModelProto

Source: TypeAlias = "torch.nn.Module | torch.export.ExportedProgram"
FindAxes: TypeAlias = Callable[["ModelProto"], Images]


@dataclass(frozen=True)
class AsModuleResults:
    """Results in the module's own tuples and dicts; tensors, if the inputs were."""

    structure: Any

    def __call__(self, inputs: Sequence[Any], results: Sequence[Any]) -> Any:
        like = next(filter(is_tensor, inputs), None)
        if like is not None:
            results = [
                as_tensor(it).to(like.device) if isinstance(it, np.ndarray) else it
                for it in results
            ]
        return self.structure.unflatten(results)


def is_source(source: object) -> bool:
    torch = sys.modules.get("torch")  # Whoever has a module has imported it.
    return bool(torch and isinstance(source, torch.nn.Module | torch.export.ExportedProgram))


def ranged_axes(model: Model, shapes: Shapes, constants: object) -> Images:
    """Those to which `shapes`, which leaves out the constants, gives a range."""
    fixed = constants if isinstance(constants, Mapping) else {}
    kept = {k: it for k, it in enumerate(model.parameters) if it.name not in fixed}
    given = with_shapes(
        [replace(it, shape=(None,) * len(it.shape)) for it in kept.values()], shapes
    )
    axes = [tuple(k for k, n in enumerate(it.shape) if isinstance(n, Size)) for it in given]
    return {position: own for position, own in zip(kept, axes, strict=True) if own}


def export(
    source: Any, example_inputs: Any, find_axes: FindAxes
) -> tuple[ModelProto, Assumptions, AsModuleResults]:
    """`find_axes` tells which axes will have a range, or be cut into patches."""
    import torch

    if not all(map(importlib.util.find_spec, ("onnx", "onnxscript"))):
        raise SourceError(
            'PyTorch\'s exporter needs onnx and onnxscript: run pip install ".[torch]" in the '
            "iree_spv checkout"
        )
    is_module = isinstance(source, torch.nn.Module)
    if is_module and example_inputs is None:
        raise InputError("a module needs example_inputs: a tuple of tensors, or a dict by name")
    if not is_module and example_inputs is not None:
        raise InputError("an exported program has its shapes already: drop example_inputs")
    positional, named = _examples(source, example_inputs) if is_module else ((), {})
    with _for_inference(source) if is_module else contextlib.nullcontext():
        done = _run_exporter(source, positional, named, {})
        images = find_axes(done.model_proto)
        if is_module and images:
            # At one size, an adaptive pool would look like a plain one, and pass for a local layer.
            done = _run_exporter(source, positional, named, images)
    signature = done.exported_program.graph_signature
    if changed := [
        *signature.buffers_to_mutate.values(),
        *signature.user_inputs_to_mutate.values(),
    ]:
        raise SourceError(
            f"the module changes {changed[0]!r} in place, which a program cannot do to its caller: "
            "work on a copy, return the new value, or call eval() if it is a running statistic"
        )
    _restore_input_names(done)
    proto, structure = done.model_proto, done.exported_program.call_spec.out_spec
    if structure.num_leaves != len(proto.graph.output):
        raise SourceError("the module returns something that is no tensor: return only tensors")
    for position, axes in images.items():
        extents = proto.graph.input[position].type.tensor_type.shape.dim
        if any(extents[axis].dim_value for axis in axes):
            raise SourceError(
                "PyTorch's export holds only at the example's size, but other sizes are needed: "
                "give a module, or dynamic dimensions, with a large enough example and no layer "
                "that fixes the size"
            )
    assumptions = Assumptions(done.exported_program, None if is_module else source)
    return proto, assumptions, AsModuleResults(structure)


def _run_exporter(
    source: Any, positional: Sequence[Any], named: Mapping[str, Any], open_axes: Images
) -> Any:
    import torch

    from iree_spv.api.pytorch_ops import TRANSLATIONS

    tensors, shapes = [*positional, *named.values()], torch.export.ShapesCollection()
    for position, axes in open_axes.items():
        # The exporter would take an extent of 1 for fixed.
        wide = [max(n, 2) if k in axes else n for k, n in enumerate(tensors[position].shape)]
        tensors[position] = tensors[position].expand(wide).contiguous()
        shapes[tensors[position]] = dict.fromkeys(axes, torch.export.Dim.DYNAMIC)
    count = len(positional)
    positional, named = tuple(tensors[:count]), dict(zip(named, tensors[count:], strict=True))
    try:
        dynamic = shapes.dynamic_shapes(source, positional, named) if open_axes else None
        return torch.onnx.export(
            source,
            positional,
            kwargs=named,
            dynamic_shapes=dynamic,
            dynamo=True,
            verbose=False,
            custom_translation_table=TRANSLATIONS,
        )
    except Exception as error:
        cause = str(_first_cause(error)).strip().partition("\n")[0]
        purpose = " for inputs of any size" * bool(open_axes)
        raise SourceError(f"PyTorch cannot export the module to ONNX{purpose}: {cause}") from error


def _first_cause(error: BaseException) -> BaseException:
    return _first_cause(error.__cause__) if error.__cause__ else error


def _restore_input_names(done: Any) -> None:
    """The exporter renames an argument that has capitals or a builtin's name, or is returned."""
    from onnxscript import ir
    from torch.export.graph_signature import ConstantArgument, InputKind

    program, inputs = done.exported_program, done.model.graph.inputs
    call = program.module_call_graph[0].signature
    positional, named = call.in_spec.unflatten(range(call.in_spec.num_leaves))
    arguments = zip(call.forward_arg_names or (), [*positional, *named.values()], strict=False)
    names = {leaf: name for name, leaf in arguments if isinstance(leaf, int)}
    leaves = [it for it in program.graph_signature.input_specs if it.kind is InputKind.USER_INPUT]
    kept = [k for k, it in enumerate(leaves) if not isinstance(it.arg, ConstantArgument)]
    for leaf, value in zip(kept, inputs, strict=True):
        value.name = names.get(leaf, value.name)
    ir.passes.common.NameFixPass()(done.model)  # Other tensors of those names give way.


def _examples(module: Any, given: Any) -> tuple[tuple[Any, ...], dict[str, Any]]:
    def checked(key: object, value: Any) -> Any:
        if not is_tensor(value) and not isinstance(value, np.ndarray):
            raise InputError(
                f"example input {key!r} is a {type(value).__name__}, but a tensor was expected: "
                "wrap the module in one that takes only tensors"
            )
        # A copy, as the exporter would take one tensor that is given twice for one input.
        return value.detach().clone() if is_tensor(value) else as_tensor(value.copy())

    if isinstance(given, Mapping):
        # The program's inputs follow this order, which must be that of `forward`'s arguments.
        declared = [name for name in inspect.signature(module.forward).parameters if name in given]
        return (), {name: checked(name, given[name]) for name in [*declared, *given]}
    values = given if isinstance(given, list | tuple) else [given]
    return tuple(checked(*pair) for pair in enumerate(values)), {}


@contextlib.contextmanager
def _for_inference(module: Any) -> Iterator[None]:
    """Puts the module in evaluation mode, and then back."""
    training = [part for part in module.modules() if part.training]
    kinds = {type(part).__name__ for part in training}
    if changed := sorted(it for it in kinds if "Dropout" in it or "BatchNorm" in it):
        message = f"{changed[0]} is in training mode, but is compiled for inference: call eval()"
        warnings.warn(message, CompileWarning, stacklevel=6)
    for part in training:
        part.training = False
    try:
        yield
    finally:
        for part in training:
            part.training = True


def as_tensor(array: Any) -> Any:
    import torch

    if (
        isinstance(array, np.ndarray) and array.dtype.name == "bfloat16"
    ):  # PyTorch does not know NumPy's.
        return torch.from_numpy(array.view(np.int16)).view(torch.bfloat16)
    return torch.as_tensor(array)
