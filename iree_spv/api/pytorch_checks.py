"""The errors that eager PyTorch raises for a tensor's contents, which a shader cannot raise.

A graph that may meet one gets a further result, which says whether it did.
"""

from __future__ import annotations

import math
from collections.abc import Iterator, Mapping, Sequence
from typing import Any

import torch

from iree_spv.api.pytorch_effects import LeftToPyTorch, is_integer

_POSITIONS = {"index", "indices", "offsets", "target", "sorter"}  # As ATen names its arguments.
_DIVISIONS = {"floor_divide", "remainder", "fmod"}
_COUNT_FROM_THE_END = {"index_fill", "take_along_dim"}


class Checked(torch.nn.Module):  # type: ignore[misc]
    """Gives a module's results, and then whether PyTorch would have raised an error instead."""

    def __init__(self, module: Any, inputs: Sequence[Any]) -> None:
        super().__init__()
        try:
            program = torch.export.export(module, tuple(inputs)).run_decompositions({})
        except Exception as error:
            raise LeftToPyTorch(f"cannot be exported: {error}".partition("\n")[0]) from None
        self.body = program.module(check_guards=False)
        if list(program.graph_module.children()):
            raise LeftToPyTorch("has integers, and branches or loops in which they may be indices")

    def forward(self, *inputs: Any) -> Any:
        run = _Watching(self.body)
        return *run.run(*inputs), torch.stack(run.faults).any()


class _Watching(torch.fx.Interpreter):  # type: ignore[misc]
    def __init__(self, graph: Any) -> None:
        super().__init__(graph)
        self.faults = [torch.zeros((), dtype=torch.bool)]

    def call_function(self, target: Any, args: Sequence[Any], kwargs: Mapping[str, Any]) -> Any:
        if schema := getattr(target, "_schema", None):
            given = dict(zip((it.name for it in schema.arguments), args, strict=False), **kwargs)
            self.faults += [it.any() for it in _faults(target.overloadpacket.__name__, given)]
        return super().call_function(target, args, kwargs)


def _faults(name: str, given: Mapping[str, Any]) -> Iterator[Any]:
    """Masks of the elements for which the op raises an error."""
    x: Any = given.get("self")
    position = next((it for key, it in given.items() if key in _POSITIONS), None)
    if name in _DIVISIONS or given.get("rounding_mode"):
        if is_integer(given["other"]) and (is_integer(x) or isinstance(x, int)):
            yield given["other"] == 0
    elif name == "one_hot":
        yield _outside(x, given.get("num_classes", -1))
    elif isinstance(position, list | tuple) and any(map(is_integer, position)):
        axis = 0
        for index in position:
            if is_integer(index):
                yield _outside(index, x.shape[axis], from_the_end=True)
            axis += 1 if index is None or is_integer(index) else index.ndim
    elif not is_integer(position):
        return
    elif name == "embedding":
        yield _outside(position, len(given["weight"]))
    elif name.startswith("max_unpool"):
        yield _outside(position, math.prod(given["output_size"]))
    elif name in ("take", "put"):
        yield _outside(position, x.numel(), from_the_end=True)
    elif given.get("dim") is not None:
        extent = x.shape[given["dim"]] if x.ndim else 1
        yield _outside(position, extent, name in _COUNT_FROM_THE_END)
    else:
        raise LeftToPyTorch(f"has indices that only PyTorch can check ({name})")


def _outside(index: Any, extent: int, from_the_end: bool = False) -> Any:
    return (index < -extent * from_the_end) | (index >= extent)
