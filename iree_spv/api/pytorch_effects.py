"""What a graph from Dynamo does besides computing values, found by running it once in PyTorch.

A program takes values and gives new, contiguous arrays. An eager graph may also write to its
arguments, and its results have strides, share memory with each other or with arguments, and may
require gradients. So the program computes only the tensors that own memory, and the results are
made as views of those.
"""

from __future__ import annotations

from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import torch

_READS_MEMORY = {"as_strided", "as_strided_copy", "as_strided_scatter", "stride", "storage_offset"}
_READS_MEMORY |= {"set", "resize", "resize_as", "data_ptr", "untyped_storage"}


class LeftToPyTorch(Exception):
    """A program cannot do what the graph does. The message continues "the graph"."""


@dataclass(frozen=True)
class View:
    """A result, as a view of `[*arguments, *owners][base]`."""

    base: int
    geometry: tuple[Sequence[int], Sequence[int], int] | None  # None is the base itself.
    requires_grad: bool
    has_history: bool

    def of(self, bases: Sequence[Any]) -> Any:
        base = bases[self.base]
        if self.geometry is None:
            return base
        shape, strides, offset = self.geometry
        with torch.set_grad_enabled(self.has_history):
            view = base.as_strided(shape, strides, base.storage_offset() + offset)
        return view if self.requires_grad else view.detach()


@dataclass(frozen=True)
class Effects:
    graph: Any  # From the arguments to the owners; the first of those are the `written` arguments.
    owners: Sequence[Any]  # Tensors without contents, which show their types and strides.
    written: Sequence[int]
    results: Sequence[Any]  # Each a `View`, or a number.
    grad_enabled: bool  # Afterwards.
    has_integers: bool  # They may be indices or divisors, whose contents PyTorch checks.

    def compute(self, *arguments: Any) -> Any:
        """The owners, by PyTorch, with no effect on anything else."""
        with torch.set_grad_enabled(torch.is_grad_enabled()):
            return self.graph(
                *(x.clone() if k in self.written else x for k, x in enumerate(arguments))
            )


def _check_operations(graph: Any, fixed: Collection[int]) -> None:
    placeholders = graph.graph.find_nodes(op="placeholder")
    constants = [placeholders[k] for k in fixed]
    for node in (it for it in graph.graph.nodes if it.op.startswith("call")):
        name = getattr(node.target, "__name__", str(node.target)).partition(".")[0].strip("_")
        if name in _READS_MEMORY:
            raise LeftToPyTorch(f"depends on how tensors lie in memory ({name})")
        if name == "enter_autocast":
            raise LeftToPyTorch("uses autocast; the option precision='f16' takes its place")
        if name == "assert_async" or (name == "item" and node.args[0] not in constants):
            raise LeftToPyTorch(f"hands a tensor's contents to Python ({name})")


def observe(graph: Any, arguments: Sequence[Any], fixed: Collection[int]) -> Effects:
    """`fixed` has the positions of the arguments that are compiled in."""
    _check_operations(graph, fixed)
    if torch.is_autocast_enabled("cpu") or torch.is_autocast_enabled("cuda"):
        raise LeftToPyTorch("runs under autocast; the option precision='f16' takes its place")
    copies = [_copy(it) if torch.is_tensor(it) else it for it in arguments]
    tensors = {k: it for k, it in enumerate(copies) if torch.is_tensor(it)}
    before = {k: (it._version, _geometry(it), it.grad_fn) for k, it in tensors.items()}
    run, state = torch.fx.Interpreter(graph, garbage_collect_values=False), torch.get_rng_state()
    run.extra_traceback = False
    with torch.random.fork_rng(devices=[]), torch.set_grad_enabled(torch.is_grad_enabled()):
        results, grad_enabled = run.run(*copies), torch.is_grad_enabled()
        if not torch.equal(state, torch.get_rng_state()):
            raise LeftToPyTorch("draws random numbers; if that is dropout, call eval()")
    written = [k for k, it in tensors.items() if it._version != before[k][0]]
    for k, tensor in tensors.items():
        if k in fixed and k in written:
            raise LeftToPyTorch("changes a weight or a buffer; if that is batch norm, call eval()")
        if _geometry(tensor) != before[k][1] or (k in written and not _is_dense(tensor)):
            raise LeftToPyTorch("changes an input's shape, or writes to one that has gaps")

    first: dict[int, Any] = {}  # The first node that gave a tensor in each storage.
    for node, value in run.env.items():
        if torch.is_tensor(value):
            first.setdefault(_memory(_plain(value)), node)
    placeholders = graph.graph.find_nodes(op="placeholder")
    owners = [placeholders[k] for k in written]

    def view(result: Any) -> View:
        node = first[_memory(result)]
        base = run.env[node]
        if node not in placeholders and node not in owners:
            owners.append(node)
        is_new = node not in placeholders
        if (
            result.dtype != base.dtype
            or (is_new and not _is_dense(base))
            or (is_new and result.requires_grad and not (base.grad_fn and torch.is_grad_enabled()))
            or (is_new and result.is_inference() != torch.is_inference_mode_enabled())
        ):
            raise LeftToPyTorch("returns a tensor of a kind that only PyTorch can make")
        position = len(copies) + owners.index(node) if is_new else placeholders.index(node)
        geometry = None if result is base else _geometry(result, base.storage_offset())
        return View(position, geometry, result.requires_grad, result.grad_fn is not None)

    views = [view(it) if torch.is_tensor(it) else it for it in results]
    if not all(isinstance(it, View | int | float | None) for it in views):
        raise LeftToPyTorch("returns something that is neither a tensor nor a number")
    histories = {placeholders[k]: before[k][2] for k in written}
    models = [
        torch.empty_like(run.env[node], device="meta").requires_grad_(
            run.env[node].grad_fn is not histories.get(node)
        )
        for node in owners
    ]
    computing = _returning(graph, owners, run.env)
    has_integers = any(map(is_integer, run.env.values()))
    return Effects(computing, models, written, views, grad_enabled, has_integers)


def is_integer(value: Any) -> bool:
    return torch.is_tensor(value) and not (value.is_floating_point() or value.dtype is torch.bool)


def _returning(graph: Any, nodes: Sequence[Any], values: Mapping[Any, Any]) -> Any:
    """The graph with these results, in which each tensor goes by the first node that gave it.

    The exporter copies where eager dropout returns its argument, which would lose later writes.
    """
    made, first, copies = torch.fx.Graph(), dict[int, Any](), dict[Any, Any]()
    for node in list(graph.graph.nodes)[:-1]:  # The last is the output.
        copies[node] = made.node_copy(node, copies.__getitem__)
        if torch.is_tensor(values[node]):
            copies[node] = first.setdefault(id(values[node]), copies[node])
    made.output(tuple(copies[node] for node in nodes))
    return torch.fx.GraphModule(graph, made)


def _plain(tensor: Any) -> Any:
    is_special = tensor.is_meta or tensor.is_nested or tensor.is_quantized or tensor.is_complex()
    is_subclass = type(tensor) not in (torch.Tensor, torch.nn.Parameter)
    if is_special or is_subclass or tensor.layout != torch.strided or tensor.is_neg():
        raise LeftToPyTorch("has a tensor that is no plain array of real numbers")
    return tensor


def _copy(tensor: Any) -> Any:
    """With the same strides, and a version counter even in inference mode."""
    shape, strides, _ = _geometry(_plain(tensor))
    span = 1 + sum((n - 1) * stride for n, stride in zip(shape, strides, strict=True))
    with torch.inference_mode(False):
        memory = tensor.detach().as_strided([span if tensor.numel() else 0], [1]).clone()
        return memory.requires_grad_(tensor.requires_grad).clone().as_strided(shape, strides)


def _geometry(tensor: Any, origin: int = 0) -> tuple[Sequence[int], Sequence[int], int]:
    return tensor.shape, tensor.stride(), tensor.storage_offset() - origin


def _is_dense(tensor: Any) -> bool:
    """Whether its elements fill its storage, each in a place of its own."""
    order = sorted(range(tensor.ndim), key=tensor.stride, reverse=True)
    fills = tensor.nbytes == tensor.untyped_storage().nbytes()
    return bool(fills and tensor.detach().permute(order).is_contiguous())


def _memory(tensor: Any) -> int:
    return int(tensor.untyped_storage()._cdata)


def shares_memory(arguments: Sequence[Any], positions: Sequence[int]) -> bool:
    """Whether the storage of any of these arguments overlaps another's."""
    storages = {k: it.untyped_storage() for k, it in enumerate(arguments) if torch.is_tensor(it)}
    spans = {k: (it.data_ptr(), it.data_ptr() + it.nbytes()) for k, it in storages.items()}
    return any(
        other != k and start < spans[k][1] and spans[k][0] < end
        for k in positions
        for other, (start, end) in spans.items()
    )
