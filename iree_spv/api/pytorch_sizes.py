"""The sizes for which an export with dynamic dimensions is right.

PyTorch traces one path through a module, and notes what it assumed about the sizes on the way: the
branch that it took, or the window that it gave an adaptive pool. Its ONNX exporter drops those
assumptions, so at any other size the graph would compute something else.
"""

from __future__ import annotations

import operator
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from functools import cached_property, reduce
from typing import Any

from iree_spv import sizes
from iree_spv.bundle.patches import spell
from iree_spv.dtypes import Array, DType
from iree_spv.errors import InputError, RangeError
from iree_spv.ir.graph import Graph
from iree_spv.ir.model import Model, Shape

Places = Mapping[Any, tuple[int, int]]  # For each of PyTorch's symbols, an input and its axis.


@dataclass(frozen=True)
class Assumptions:
    lowered: Any  # The exported program that the ONNX graph was made from.
    given: Any  # The user's own exported program, if that was the source.

    def guard(self, model: Model, for_patches: bool) -> Model:
        """The model, which now refuses other sizes."""

        def specialize(shapes: Sequence[Shape], contents: Mapping[int, Array]) -> Graph:
            broken = self._broken_at(shapes, [it.name for it in model.parameters])
            if broken and for_patches:
                from iree_spv.patching.dependence import Uncuttable

                raise Uncuttable("PyTorch's export", f"holds only where {broken}")
            if broken:
                raise InputError(
                    f"PyTorch's export assumes that {broken}, so it is wrong for inputs of "
                    f"{', '.join(map(spell, shapes))}: export the module for that size"
                )
            return model.specialize(shapes, contents)

        return replace(model, specialize=specialize)

    def _broken_at(self, shapes: Sequence[Shape], names: Sequence[str]) -> str | None:
        import sympy

        places, conditions = self._lowered_conditions
        is_fixed = all(sizes.is_fixed(*shape) for shape in shapes)
        groups = [(places, conditions)] + ([] if is_fixed else [self._given_conditions])
        for own, condition in ((own, it) for own, listed in groups for it in listed):
            if not condition.free_symbols <= own.keys() or _excludes_one(condition):
                continue
            values = {symbol: shapes[k][axis] for symbol, (k, axis) in own.items()}
            spelt = {s: sympy.Symbol(f"{names[k]}.shape[{axis}]") for s, (k, axis) in own.items()}
            with sizes.blaming(
                f"PyTorch's export, which holds only where {condition.xreplace(spelt)},"
            ):
                if is_fixed:
                    holds = condition.xreplace({s: sympy.Integer(n) for s, n in values.items()})
                else:
                    holds = _value(condition, values)
            if not holds:
                return str(condition.xreplace(spelt))
        return self._run_guards(shapes) if is_fixed and places else None

    @cached_property
    def _lowered_conditions(self) -> tuple[Places, list[Any]]:
        nodes = self.lowered.graph.find_nodes(op="placeholder")
        inputs = [
            it.meta["val"] for it in nodes if it.name in self.lowered.graph_signature.user_inputs
        ]
        places, conditions = {}, []
        for size, place in _symbolic_extents(inputs):
            places[size.expr] = place
            asserts = size.shape_env.deferred_runtime_asserts
            conditions = [it.expr for own in asserts.values() for it in own]
        for size, bounds in self.lowered.range_constraints.items():
            conditions += [size >= bounds.lower] if bounds.lower > 2 else []
            conditions += [size <= bounds.upper] if bounds.upper.is_Integer else []
        return places, conditions

    @cached_property
    def _given_conditions(self) -> tuple[Places, list[Any]]:
        """A user's program keeps its guards as code. What that asks of symbolic sizes is noted."""
        from torch._subclasses import FakeTensorMode
        from torch.fx.experimental import symbolic_shapes as symbolic
        from torch.utils._pytree import tree_leaves

        if self.given is None or self.given.example_inputs is None:
            return {}, []
        environment, module = symbolic.ShapeEnv(duck_shape=False), self.given.module()
        mode = FakeTensorMode(allow_non_fake_inputs=True, shape_env=environment)
        leaves = [
            mode.from_tensor(it, static_shapes=False) if hasattr(it, "shape") else it
            for it in tree_leaves(self.given.example_inputs)
        ]
        places = {size.expr: place for size, place in _symbolic_extents(leaves)}
        with mode:
            module._guards_fn(*leaves)
        return places, [it.expr for it in environment.guards]

    def _run_guards(self, shapes: Sequence[Shape]) -> str | None:
        """For fixed shapes that code runs as it is, on tensors without contents."""
        import torch
        from torch.utils._pytree import tree_leaves, tree_map_only

        if self.given is None or self.given.example_inputs is None:
            return None
        remaining = iter(shapes)
        inputs = tree_map_only(
            torch.Tensor,
            lambda it: torch.empty(next(remaining), dtype=it.dtype, device="meta"),
            self.given.example_inputs,
        )
        try:
            self.given.module()._guards_fn(*tree_leaves(inputs))
        except (AssertionError, RuntimeError) as error:
            return str(error).partition("\n")[0].removeprefix("Guard failed: ")
        return None


def _symbolic_extents(inputs: Sequence[Any]) -> Iterator[tuple[Any, tuple[int, int]]]:
    import torch

    for position, tensor in enumerate(it for it in inputs if isinstance(it, torch.Tensor)):
        for axis, extent in enumerate(tensor.shape):
            if isinstance(extent, torch.SymInt) and extent.node.expr.is_Symbol:
                yield extent.node, (position, axis)


def _value(term: Any, values: Mapping[Any, int]) -> Any:
    """That of a SymPy term: a truth, a size, or a `Scalar` of f64."""
    from iree_spv.frontend.extents import as_expr, as_size
    from iree_spv.frontend.layers.scalar import Scalar

    name = type(term).__name__
    if term.is_Atom:
        return values[term] if term.is_Symbol else int(term) if term.is_Integer else float(term)
    operands = (_value(it, values) for it in term.args)
    if name in ("And", "Or"):
        return (all if name == "And" else any)(operands)
    first, *others = operands
    if name in _ON_SIZES and not any(isinstance(it, Scalar | float) for it in (first, *others)):
        return reduce(_ON_SIZES[name], others, first)
    if name not in _ON_FLOATS:
        raise RangeError(f"the function {name} is not supported on sizes")
    real = Scalar(as_expr(0, DType.f64))
    first, op = real.like(first), _ON_FLOATS[name]
    if term.is_Relational:
        return bool(as_size(first.compare(op, *others).expr))
    result = (
        reduce(lambda a, b: a.call(op, b), others, first) if others or not op else first.call(op)
    )
    return as_size(result.to(DType.i64).expr) if name.endswith("ToInt") else result


def _excludes_one(condition: Any) -> bool:
    """PyTorch takes every size to be 2 or more, which ONNX's operators do not rely on."""
    return bool(condition.is_Relational and condition.rel_op == "!=" and condition.rhs == 1)


_ON_SIZES: dict[str, Callable[[int, int], int]] = {
    **dict.fromkeys(("FloorDiv", "CleanDiv"), operator.floordiv),
    **dict.fromkeys(("Mod", "PythonMod"), operator.mod),
    **dict.fromkeys(("Pow", "PowByNatural"), lambda a, b: reduce(operator.mul, [a] * b)),
    **{"Add": operator.add, "Mul": operator.mul, "Min": sizes.minimum, "Max": sizes.maximum},
    **{"Equality": sizes.same, "Unequality": lambda a, b: bool(a - b)},
    **{"LessThan": operator.le, "StrictLessThan": operator.lt},
    **{"GreaterThan": operator.ge, "StrictGreaterThan": operator.gt},
}
_ON_FLOATS = {
    **{"Add": "add", "Mul": "mul", "Min": "min", "Max": "max", "ToFloat": ""},
    **{"IntTrueDiv": "div", "FloatTrueDiv": "div", "RoundToInt": "roundeven"},
    **{"TruncToInt": "trunc", "FloorToInt": "floor", "CeilToInt": "ceil"},
    **{"Equality": "eq", "Unequality": "ne", "LessThan": "le", "StrictLessThan": "lt"},
    **{"GreaterThan": "ge", "StrictGreaterThan": "gt"},
}
