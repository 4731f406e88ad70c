"""The sizes for which an export with dynamic dimensions is right.

PyTorch traces one path through a module, and notes what it assumed about the sizes on the way: the
branch that it took, or the window that it gave an adaptive pool. Its ONNX exporter drops those
assumptions, so at any other size the graph would compute something else.
"""

from __future__ import annotations

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any

from iree_spv.bundle.patches import Images, spell
from iree_spv.dtypes import Array
from iree_spv.errors import InputError
from iree_spv.ir.graph import Graph
from iree_spv.ir.model import Model, Shape

_VAST = 2**8 * 9 * 5 * 7  # More than an image's side, and a multiple of any likely stride.


@dataclass(frozen=True)
class Assumptions:
    lowered: Any  # The exported program that the ONNX graph was made from.
    given: Any  # The user's own exported program, if that was the source.
    images: Images

    def guard(self, model: Model) -> Model:
        """The model, which now refuses other sizes. With patches, vast images must pass too."""
        from iree_spv.patching.dependence import Uncuttable

        def specialize(shapes: Sequence[Shape], contents: Mapping[int, Array]) -> Graph:
            vast = [
                tuple(n + _VAST * (axis in self.images.get(k, ())) for axis, n in enumerate(shape))
                for k, shape in enumerate(shapes)
            ]
            broken = self._broken_at(shapes)
            if self.images and (broken := broken or self._broken_at(vast)):
                raise Uncuttable("PyTorch's export", f"holds only where {broken}")
            if broken:
                raise InputError(
                    f"PyTorch's export assumes that {broken}, so it is wrong for inputs of "
                    f"{', '.join(map(spell, shapes))}: export the module for that size"
                )
            return model.specialize(shapes, contents)

        return replace(model, specialize=specialize)

    def _broken_at(self, shapes: Sequence[Shape]) -> str | None:
        import sympy
        import torch

        inputs = [
            node
            for node in self.lowered.graph.find_nodes(op="placeholder")
            if node.name in self.lowered.graph_signature.user_inputs
        ]
        sizes, names, environment = {}, {}, None
        for node, shape in zip(inputs, shapes, strict=True):
            for axis, extent in enumerate(getattr(node.meta["val"], "shape", ())):
                if isinstance(extent, torch.SymInt) and extent.node.expr.is_Symbol:
                    sizes[extent.node.expr] = sympy.Integer(shape[axis])
                    names[extent.node.expr] = sympy.Symbol(f"{node.name}.shape[{axis}]")
                    environment = extent.node.shape_env
        if environment is None:
            return None
        for condition in self._conditions(environment):
            if condition.xreplace(sizes) is sympy.false:
                return str(condition.xreplace(names))
        return self._broken_guard(shapes)

    def _conditions(self, environment: Any) -> Iterator[Any]:
        """PyTorch takes every size to be 2 or more, which ONNX's operators do not rely on."""
        for size, bounds in self.lowered.range_constraints.items():
            if bounds.lower > 2:
                yield size >= bounds.lower
            if bounds.upper.is_Integer:
                yield size <= bounds.upper
        for assertions in environment.deferred_runtime_asserts.values():
            yield from (it.expr for it in assertions if not _excludes_one(it.expr))

    def _broken_guard(self, shapes: Sequence[Shape]) -> str | None:
        """A user's program keeps its guards as code, which runs on tensors without contents."""
        import torch
        from torch._subclasses import FakeTensorMode
        from torch.utils._pytree import tree_map_only

        if self.given is None or self.given.example_inputs is None:
            return None
        module, remaining = self.given.module(), iter(shapes)
        with FakeTensorMode(allow_non_fake_inputs=True):
            positional, named = tree_map_only(
                torch.Tensor,
                lambda it: torch.empty(next(remaining), dtype=it.dtype, device=it.device),
                self.given.example_inputs,
            )
            try:
                module(*positional, **named)
            except (AssertionError, RuntimeError) as error:
                return str(error).partition("\n")[0].removeprefix("Guard failed: ")
        return None


def _excludes_one(condition: Any) -> bool:
    return bool(condition.is_Relational and condition.rel_op == "!=" and condition.rhs == 1)
