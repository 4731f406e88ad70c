"""A backend for inference with `torch.compile(module, backend="iree_spv")`.

Dynamo hands over a graph whose arguments include the weights. They are compiled in as constants,
which lets the compiler fold and pack them, so each call checks that they are still the same.
"""

from __future__ import annotations

import inspect
import itertools
import warnings
from collections.abc import Callable, Collection, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import torch

from iree_spv import api
from iree_spv.api.program import MAX_SPECIALIZATIONS
from iree_spv.api.pytorch import as_tensor
from iree_spv.api.pytorch_checks import Checked
from iree_spv.api.pytorch_effects import Effects, LeftToPyTorch, View, observe, shares_memory
from iree_spv.errors import CompileWarning, InputError, LimitError, SourceError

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


class _Invalid(Exception):
    """The arguments are such that PyTorch raises an error."""


class _Closed(torch.nn.Module):  # type: ignore[misc]
    """A function with some arguments fixed, by their positions."""

    def __init__(self, function: Callable[..., Any], fixed: Mapping[int, Any]) -> None:
        super().__init__()
        self.function, self.fixed = function, dict(fixed)
        for position, value in fixed.items():
            if torch.is_tensor(value):
                self.register_buffer(f"argument{position}", value)

    def forward(self, *inputs: Any) -> Any:
        arguments = list(inputs)
        for position, value in self.fixed.items():
            arguments.insert(position, getattr(self, f"argument{position}", value))
        return self.function(*arguments)


@dataclass(frozen=True)
class _Version:
    """The graph for one set of shapes and weights."""

    effects: Effects
    program: api.Program | None  # None if every result is a view of an argument.
    fixed: Collection[int]

    def __call__(self, *arguments: Any) -> list[Any]:
        effects = self.effects
        # Copies, since `backward` needs the values that are about to be overwritten.
        kept = [it.clone() if k in effects.written else it for k, it in enumerate(arguments)]
        owners = _OnDevice.apply(self, *kept) if self.program else ()
        for position, value in zip(effects.written, owners, strict=False):
            with torch.set_grad_enabled(value.requires_grad):
                arguments[position].copy_(value)
        torch.set_grad_enabled(effects.grad_enabled)
        return [
            it.of([*arguments, *owners]) if isinstance(it, View) else it for it in effects.results
        ]


class _OnDevice(torch.autograd.Function):  # type: ignore[misc]
    """Runs the program. For gradients PyTorch runs the graph again, as at a checkpoint."""

    @staticmethod
    def forward(context: Any, version: _Version, *arguments: Any) -> Any:
        assert version.program
        context.effects = version.effects
        context.numbers = {k: it for k, it in enumerate(arguments) if not torch.is_tensor(it)}
        context.save_for_backward(*(it if torch.is_tensor(it) else None for it in arguments))
        context.set_materialize_grads(False)
        device = next((it.device for it in arguments if torch.is_tensor(it)), "cpu")
        values = version.program(*(it for k, it in enumerate(arguments) if k not in version.fixed))
        if version.effects.has_integers:
            *values, is_invalid = values
            if is_invalid:
                raise _Invalid
        pairs = list(zip(version.effects.owners, values, strict=True))
        owners = [torch.empty_like(like, device=device).copy_(as_tensor(it)) for like, it in pairs]
        context.mark_non_differentiable(
            *(it for it, (like, _) in zip(owners, pairs, strict=True) if not like.requires_grad)
        )
        return tuple(owners)

    @staticmethod
    def backward(context: Any, *gradients: Any) -> Any:
        is_nested, needed = torch.is_grad_enabled(), context.needs_input_grad[1:]
        with torch.enable_grad():
            arguments = [
                context.numbers[k] if it is None else it.view_as(it)
                for k, it in enumerate(context.saved_tensors)
            ]
            pairs = zip(context.effects.compute(*arguments), gradients, strict=True)
            results, seeds = zip(*(pair for pair in pairs if pair[1] is not None), strict=True)
        wanted = list(itertools.compress(arguments, needed))
        found = iter(
            torch.autograd.grad(results, wanted, seeds, create_graph=is_nested, allow_unused=True)
        )
        return None, *(next(found) if is_needed else None for is_needed in needed)


class _Compiled:
    """Keeps a program for each set of shapes and weights that was used lately."""

    def __init__(self, graph: Any, is_weight: Sequence[bool], options: Mapping[str, Any]) -> None:
        self._graph, self._is_weight, self._options = graph, is_weight, options
        self._versions: list[tuple[object, Mapping[int, Any], _Version]] = []
        self._is_left = False  # To PyTorch, for good: its weights may change at every call.

    def __call__(self, *arguments: Any) -> Any:
        if not self._is_left:
            try:
                version = self._version(arguments)
                if version.effects.written and shares_memory(arguments, version.effects.written):
                    raise LeftToPyTorch("writes to an input that shares memory with another")
                return version(*arguments)
            except _Invalid:
                pass  # PyTorch raises its own error below.
            except LeftToPyTorch as reason:
                self._is_left = True
                message = f"PyTorch runs a graph in place of the Vulkan device, since it {reason}"
                warnings.warn(message, CompileWarning, stacklevel=2)
        with torch.set_grad_enabled(torch.is_grad_enabled()):  # An error may end a `no_grad`.
            results, grad_enabled = self._graph(*arguments), torch.is_grad_enabled()
        torch.set_grad_enabled(grad_enabled)
        return results

    def _version(self, arguments: Sequence[Any]) -> _Version:
        fixed = {k: it for k, it in enumerate(arguments) if self._is_weight[k] or _is_number(it)}
        inputs = [it for k, it in enumerate(arguments) if k not in fixed]
        types = [(it.shape, it.dtype, it.layout == torch.strided and it.stride()) for it in inputs]
        for known, weights, version in self._versions:
            if known == types and all(map(_same, weights.values(), fixed.values())):
                return version
        if unknown := [name for name in self._options if name not in _OPTIONS]:
            raise InputError(f"there is no option {unknown[0]!r}: the options are {_OPTIONS}")
        effects, program = observe(self._graph, arguments, fixed), None
        fixed = {k: it.detach().clone() if torch.is_tensor(it) else it for k, it in fixed.items()}
        if effects.owners:
            try:
                closed = _Closed(effects.compute, fixed)
                module = Checked(closed, inputs) if effects.has_integers else closed
                program = api.compile(module, example_inputs=inputs, **self._options)
            except (SourceError, LimitError) as error:
                raise LeftToPyTorch(f"cannot be compiled: {error}") from None
        version = _Version(effects, program, fixed.keys())
        self._versions = [(types, fixed, version), *self._versions][:MAX_SPECIALIZATIONS]
        return version


def _is_number(argument: Any) -> bool:
    """Dynamo passes a Python float that has changed between calls as a tensor of one double."""
    return not torch.is_tensor(argument) or (argument.dtype, argument.ndim) == (torch.float64, 0)


def _same(left: Any, right: Any) -> bool:
    """By bits, so NaN is itself and -0.0 is not 0.0. Version counters miss writes to `.data`."""
    if not torch.is_tensor(left):
        return repr(left) == repr(right)
    bits = getattr(torch, f"int{8 * left.element_size()}")
    return bool(torch.equal(left.view(bits), right.detach().view(bits)))
