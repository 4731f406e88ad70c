"""A backend for inference with `torch.compile(module, backend="iree_spv")`.

Dynamo hands over a graph whose arguments include the weights. They are compiled in as constants,
which lets the compiler fold and pack them, so each call checks that they are still the same.
"""

from __future__ import annotations

import inspect
import warnings
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import torch

from iree_spv import api
from iree_spv.api.program import MAX_SPECIALIZATIONS
from iree_spv.errors import CompileWarning, InputError, SourceError

_OPTIONS = sorted(inspect.signature(api.compile).parameters.keys() - {"source", "example_inputs"})


def backend(
    graph: Any,
    example_inputs: Sequence[Any],
    options: Mapping[str, Any] | None = None,
    mode: str | None = None,
) -> _Compiled:
    """`options` are keyword arguments of `iree_spv.compile`."""
    if mode:
        message = f"mode={mode!r} is for PyTorch's own backend, and is not followed: use options="
        warnings.warn(message, CompileWarning, stacklevel=2)
    is_weight = [
        isinstance(it, torch.nn.Parameter) or hasattr(it, "_dynamo_static_input_type")
        for it in example_inputs
    ]
    return _Compiled(graph, is_weight, options or {})


class _Closed(torch.nn.Module):  # type: ignore[misc]
    """The graph with some arguments fixed, by their positions, and only its tensors as results.

    `note` hears of each other result, such as a size, and of its position.
    """

    def __init__(
        self, graph: Any, fixed: Mapping[int, Any], note: Callable[[int, Any], None]
    ) -> None:
        super().__init__()
        self.graph_module, self.fixed, self.note = graph, dict(fixed), note
        for position, value in fixed.items():
            if torch.is_tensor(value):
                self.register_buffer(f"argument{position}", value)

    def forward(self, *inputs: Any) -> Any:
        arguments = list(inputs)
        for position, value in self.fixed.items():
            arguments.insert(position, getattr(self, f"argument{position}", value))
        results = self.graph_module(*arguments)
        for position, result in enumerate(results):
            if not torch.is_tensor(result):
                self.note(position, result)
        return [it for it in results if torch.is_tensor(it)]


class _WithoutGradient(torch.autograd.Function):  # type: ignore[misc]
    """Ties results to the arguments, so that `backward` fails instead of skipping the graph."""

    @staticmethod
    def forward(context: Any, run: Callable[[], Any], *arguments: Any) -> Any:
        return run()

    @staticmethod
    def backward(context: Any, *gradients: Any) -> Any:
        raise InputError("the iree_spv backend is for inference: train with another backend")


@dataclass(frozen=True)
class _Version:
    program: api.Program
    fixed: Mapping[int, Any]
    numbers: Mapping[int, Any]  # The results that are no tensors, by position.


class _Compiled:
    """Keeps a program for each set of shapes and weights that was used lately."""

    def __init__(self, graph: Any, is_weight: Sequence[bool], options: Mapping[str, Any]) -> None:
        self._graph, self._is_weight, self._options = graph, is_weight, options
        self._versions: list[tuple[object, _Version]] = []

    def __call__(self, *arguments: Any) -> Any:
        fixed = {
            position: it
            for position, it in enumerate(arguments)
            if self._is_weight[position] or _is_number(it)
        }
        inputs = [it for position, it in enumerate(arguments) if position not in fixed]
        types = [(it.shape, it.dtype) for it in inputs]
        for known, version in self._versions:
            if known == types and all(map(_same, version.fixed.values(), fixed.values())):
                break
        else:
            fixed = {
                k: it.detach().clone() if torch.is_tensor(it) else it for k, it in fixed.items()
            }
            version = self._compile(fixed, inputs)
            self._versions = [(types, version), *self._versions][:MAX_SPECIALIZATIONS]
        device = next((it.device for it in arguments if torch.is_tensor(it)), "cpu")

        def run() -> tuple[Any, ...]:
            return tuple(torch.as_tensor(it).to(device) for it in version.program(*inputs))

        results = list(_WithoutGradient.apply(run, *arguments))
        for position, number in version.numbers.items():
            results.insert(position, number)
        return results

    def _compile(self, fixed: Mapping[int, Any], inputs: Sequence[Any]) -> _Version:
        if unknown := [name for name in self._options if name not in _OPTIONS]:
            raise InputError(f"there is no option {unknown[0]!r}: the options are {_OPTIONS}")
        numbers: dict[int, Any] = {}
        closed = _Closed(self._graph, fixed, numbers.__setitem__)
        program = api.compile(closed, example_inputs=inputs, **self._options)
        if not all(isinstance(it, int | float | None) for it in numbers.values()):
            raise SourceError("a number is taken from a tensor's contents: return the tensor")
        return _Version(program, fixed, numbers)


def _is_number(argument: Any) -> bool:
    """Dynamo passes a Python float that has changed between calls as a tensor of one double."""
    return not torch.is_tensor(argument) or (argument.dtype, argument.ndim) == (torch.float64, 0)


def _same(left: Any, right: Any) -> bool:
    """By content: a tensor's version counter misses changes that are made through `.data`."""
    return bool(torch.equal(left, right) if torch.is_tensor(left) else left == right)
