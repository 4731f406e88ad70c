"""Inputs that are fixed while compiling, and so are no arguments any more."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from dataclasses import replace
from typing import Any

from iree_spv.api import arguments
from iree_spv.api.cached import KnownSource
from iree_spv.api.digest import digest
from iree_spv.dtypes import Array
from iree_spv.errors import InputError
from iree_spv.ir import build
from iree_spv.ir.graph import Graph, Tensor
from iree_spv.ir.model import Model, Shape


def with_constants(model: Model, constants: Mapping[str, Any], signless: bool) -> Model:
    """A value is what a call would take, or a function that makes it from the `Parameter`."""
    if not isinstance(constants, Mapping):
        raise InputError("constants must be a dict from the names of inputs to their values")
    names, fixed = [parameter.name for parameter in model.parameters], {}
    for name, value in constants.items():
        if names.count(name) != 1:
            raise InputError(f"a constant is given for {name!r}, but the inputs are {names}")
        position = names.index(name)
        parameter = model.parameters[position]
        value = value(parameter) if callable(value) else value
        fixed[position] = arguments.to_array(position, parameter, value, signless).copy()
    kept = [position for position in range(len(names)) if position not in fixed]

    def specialize(shapes: Sequence[Shape], contents: Mapping[int, Array]) -> Graph:
        every = dict(zip(kept, shapes, strict=True)) | {k: x.shape for k, x in fixed.items()}
        given = {kept[position]: array for position, array in contents.items()} | fixed
        graph = model.specialize([every[position] for position in sorted(every)], given)
        new: dict[Tensor, Tensor] = {
            graph.inputs[k].tensor: build.constant(array, names[k]) for k, array in fixed.items()
        }
        return replace(graph.with_tensors(new), inputs=tuple(graph.inputs[k] for k in kept))

    made = replace(
        model, parameters=tuple(model.parameters[k] for k in kept), specialize=specialize
    )
    if isinstance(model.specialize, KnownSource):
        return replace(
            made, specialize=KnownSource(digest((model.specialize.key, fixed)), lambda: made)
        )
    return made
