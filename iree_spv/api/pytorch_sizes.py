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
from iree_spv.frontend.sizes import TRACER, Unproven
from iree_spv.ir.graph import Graph
from iree_spv.ir.model import Model, Shape


@dataclass(frozen=True)
class Assumptions:
    lowered: Any  # The exported program that the ONNX graph was made from.
    given: Any  # The user's own exported program, if that was the source.
    images: Images

    def guard(self, model: Model) -> Model:
        """The model, which now refuses other sizes. With patches, every larger image must pass."""

        def specialize(shapes: Sequence[Shape], contents: Mapping[int, Array]) -> Graph:
            tracer, broken = TRACER.get(None), self._broken_at(shapes)
            if broken and not self.images:
                raise InputError(
                    f"PyTorch's export assumes that {broken}, so it is wrong for inputs of "
                    f"{', '.join(map(spell, shapes))}: export the module for that size"
                )
            if not broken:
                graph = model.specialize(shapes, contents)
                if tracer:
                    tracer.finish(graph)
                    broken = self._broken_at(shapes, tracer.strides)
            if broken:
                raise Unproven("PyTorch's export", f"holds only where {broken}")
            return graph

        return replace(model, specialize=specialize)

    def _broken_at(self, given: Sequence[Shape], strides: Sequence[int] = ()) -> str | None:
        """A condition that PyTorch cannot prove for images larger by any number of strides."""
        import sympy
        import torch
        from torch.fx.experimental.symbolic_shapes import ShapeEnv

        prover = ShapeEnv()
        shapes: list[list[Any]] = [list(shape) for shape in given]
        for number, stride in enumerate(strides):
            count = prover.create_unbacked_symint()
            torch._check(count >= 0)
            for position, axes in self.images.items():
                shapes[position][axes[number]] += stride * count
        inputs = [
            node
            for node in self.lowered.graph.find_nodes(op="placeholder")
            if node.name in self.lowered.graph_signature.user_inputs
        ]
        here, larger, names, environment = {}, {}, {}, None
        for node, own, shape in zip(inputs, given, shapes, strict=True):
            for axis, extent in enumerate(getattr(node.meta["val"], "shape", ())):
                if isinstance(extent, torch.SymInt) and (symbol := extent.node.expr).is_Symbol:
                    here[symbol], larger[symbol] = map(sympy.sympify, (own[axis], shape[axis]))
                    names[symbol] = sympy.Symbol(f"{node.name}.shape[{axis}]")
                    environment = extent.node.shape_env
        if environment is None:
            return None
        for condition in self._conditions(environment):
            holds = condition.xreplace(here)
            if holds is sympy.true:
                holds = prover._maybe_evaluate_static(condition.xreplace(larger))
            elif holds is not sympy.false or _excludes_one(condition):
                continue
            if not holds:
                return str(condition.xreplace(names))
        return self._broken_guard(shapes, prover)

    def _conditions(self, environment: Any) -> Iterator[Any]:
        for size, bounds in self.lowered.range_constraints.items():
            if bounds.lower > 2:
                yield size >= bounds.lower
            if bounds.upper.is_Integer:
                yield size <= bounds.upper
        for assertions in environment.deferred_runtime_asserts.values():
            yield from (it.expr for it in assertions)

    def _broken_guard(self, shapes: Sequence[Sequence[Any]], prover: Any) -> str | None:
        """A user's program keeps its guards as code, which runs on tensors without contents."""
        import torch
        from torch._subclasses import FakeTensorMode
        from torch.fx.experimental.symbolic_shapes import GuardOnDataDependentSymNode
        from torch.utils._pytree import tree_leaves, tree_map_only

        if self.given is None or self.given.example_inputs is None:
            return None
        module, remaining = self.given.module(), iter(shapes)
        with FakeTensorMode(allow_non_fake_inputs=True, shape_env=prover):
            inputs = tree_map_only(
                torch.Tensor,
                lambda it: torch.empty(next(remaining), dtype=it.dtype, device=it.device),
                self.given.example_inputs,
            )
            try:
                module._guards_fn(*tree_leaves(inputs))
            except GuardOnDataDependentSymNode as error:
                return f"{error.cond}, where u0, u1, ... count the strides beyond the patch"
            except (AssertionError, RuntimeError) as error:
                return str(error).partition("\n")[0].removeprefix("Guard failed: ")
        return None


def _excludes_one(condition: Any) -> bool:
    """PyTorch takes every size to be 2 or more, which ONNX's operators do not rely on."""
    return bool(condition.is_Relational and condition.rel_op == "!=" and condition.rhs == 1)
