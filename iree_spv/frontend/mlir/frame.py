"""Runs the ops of a function in order, on tensors that stand for their values.

Calls are inlined, and arithmetic on shapes, assertions and branches on known values are folded.
"""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from typing import Any

from iree_spv.dtypes import DType
from iree_spv.errors import RangeError, SourceError
from iree_spv.frontend.mlir import literals
from iree_spv.frontend.mlir.archives import Archives
from iree_spv.frontend.mlir.body import Body
from iree_spv.frontend.mlir.cursor import MAX_NESTING, PlacedError
from iree_spv.frontend.mlir.memory import MemRef
from iree_spv.frontend.mlir.module import Function
from iree_spv.frontend.mlir.ops import OPS
from iree_spv.frontend.mlir.program import EntryPoint
from iree_spv.frontend.mlir.site import Binding, Datum, Site, as_tensor, contents, require
from iree_spv.frontend.mlir.syntax import (
    BUFFER_VIEW,
    NamedParameter,
    Operation,
    Region,
    Resource,
    Value,
    check_size,
)
from iree_spv.ir import expr
from iree_spv.ir.expr import Expr
from iree_spv.ir.graph import Constant, Result, Tensor
from iree_spv.ir.model import SOURCE_NAMES


@dataclass
class State:
    """What the frames of one run share."""

    program: EntryPoint
    archives: Archives
    stored: dict[str, Datum] = field(default_factory=dict)  # Globals, by initializers.
    is_initializing: bool = True
    speculations: int = 0  # How many branches are being run whether or not they are taken.


class Frame:
    """One call of a function."""

    def __init__(self, state: State, function: Function, depth: int = 0) -> None:
        self.state, self.program, self.function, self.depth = state, state.program, function, depth
        self.data: dict[Value, Binding] = {}

    def run(self, region: Region, arguments: Sequence[Binding], body: Body | None) -> list[Binding]:
        require(self.depth < MAX_NESTING, f"calls and regions nest deeper than {MAX_NESTING}")
        self.depth += 1
        self.data.update(zip(region.arguments, arguments, strict=True))
        for op in region.operations:
            try:
                self.data.update(zip(op.results, self._results(op, body), strict=True))
            except PlacedError:
                raise
            except RangeError as error:
                error.op = error.op or f"{op.name} at {op.place.location}"
                raise
            except SourceError as error:
                raise op.place.error(f"{op.name}: {error}") from None
        self.depth -= 1
        return [self.data[value] for value in region.yielded]

    def call(self, name: str, arguments: Sequence[Binding], body: Body | None) -> list[Binding]:
        callee = self.program.module.functions.find(name, self.function.scope)
        assert callee is not None
        frame = Frame(self.state, callee, self.depth)
        return frame.run(self.program.bodies[callee], arguments, body)

    def speculate(self, region: Region, body: Body | None) -> list[Binding]:
        """Run a branch that the data may not take."""
        self.state.speculations += 1
        yielded = self.run(region, (), body)
        self.state.speculations -= 1
        return yielded

    def check_write(self) -> None:
        require(
            not self.state.speculations,
            "the data decides whether this write happens; yield the value, and write it afterwards",
        )

    def constant(self, attribute: Any) -> Datum:
        if type(attribute) is int:
            return expr.const(attribute, DType.i64)
        if isinstance(attribute, Expr | Constant):
            return attribute
        if isinstance(attribute, NamedParameter):
            return self.state.archives.load(attribute)
        if not isinstance(attribute, Resource):
            raise SourceError("expected a number, dense<...> or dense_resource<...> in this file")
        blob = self.program.module.resources.find(attribute.name, self.function.scope[0])
        if blob is None:
            raise SourceError(
                f"the resource {attribute.name[:80]!r} is not in the file; "
                "write the file again without eliding its constants"
            )
        shape, dtype = tuple(n or 0 for n in attribute.type.shape or ()), attribute.type.dtype
        return Constant(shape, dtype, literals.from_bytes(blob, shape, dtype), attribute.name)

    def global_value(self, name: str) -> Datum:
        if name in self.state.stored:
            return self.state.stored[name]
        value = self.program.module.globals.find(name, self.function.scope)
        require(value is not None, f"expected the file to give the global {name[:80]!r} a value")
        return self.constant(value)

    def set_global(self, name: str, value: Datum) -> None:
        require(
            self.state.is_initializing,
            "a program keeps no state between calls; store in a util.initializer, or pass the "
            "state as an argument and a result",
        )
        self.check_write()
        self.state.stored[name] = value

    def _results(self, op: Operation, body: Body | None) -> list[Binding]:
        operands = [self.data[value] for value in op.operands]
        site = Site(op, operands, self, body)
        made = OPS[op.name].read(site)
        results = list(made) if isinstance(made, Sequence) else [made]
        taken = len(operands) - len(site.remaining)
        require(not site.remaining, f"expected {taken} operands, found {len(operands)}")
        require(len(results) == len(op.results), f"expected {len(results)} results")
        for value, binding in zip(op.results, results, strict=True):
            _check_result(value, binding)
        placed: dict[Tensor, Tensor] = {}
        results = [_placed(x, op, placed) if isinstance(x, Tensor) else x for x in results]
        for value, binding in zip(op.written, results, strict=False):
            view, tensor = self.data[value], as_tensor(contents(binding))
            assert isinstance(view, MemRef)
            self._check_aliasing(op, view, tensor)
            site.write(view, tensor)
        for x in operands:
            if isinstance(x, MemRef):
                x.buffer.contents = _placed(x.buffer.contents, op, placed)
        return results

    def _check_aliasing(self, op: Operation, target: MemRef, result: Tensor) -> None:
        """An op on tensors reads no new value, so it may read only the element that it writes."""
        inner = [value for region in op.regions for x in region.walk() for value in x.operands]
        uses = [self.data.get(value) for value in (*op.operands, *inner)]
        aliases = [k for k, x in enumerate(uses) if isinstance(x, MemRef) and x.may_overlap(target)]
        if len(aliases) == 1:
            return
        is_elementwise = False
        if isinstance(result, Result) and result.op.location == op.place.location:
            made, written = result.op, result.op.outputs[result.number].indices
            is_elementwise = (
                op.name.startswith("linalg.")
                and {index.name for index in written} >= {x.name for x in made.loops if x.iterates}
                and all(
                    uses[k] == target
                    and (k >= len(made.inputs) or made.inputs[k].indices == written)
                    for k in aliases
                )
            )
        shared = sum(self.data[value] == target for value in op.written)
        require(
            is_elementwise and shared == 1 and aliases[-1] < len(op.operands),
            "it reads or writes a memref that it also writes elsewhere, so the result depends on "
            "the order of its loops; copy that operand first",
        )


def _check_result(value: Value, binding: Binding) -> None:
    check_size(binding.shape)
    declared = value.type
    if declared.element != BUFFER_VIEW:
        found = binding.dtype if isinstance(binding, Expr) else binding
        fits = declared.dtype is binding.dtype and declared.admits(binding.shape)
        fits &= declared.is_memref == isinstance(binding, MemRef)
        require(fits, f"the result is {found}, but is declared as {declared}")
    if isinstance(binding, Expr) and declared.shape is not None:
        as_tensor(binding)


def _placed(tensor: Tensor, source: Operation, done: dict[Tensor, Tensor]) -> Tensor:
    """The tensor, once the new ops that lead to it have the source op's place, label and names."""
    if not isinstance(tensor, Result) or tensor.op.location:
        return tensor
    if tensor not in done:
        op = tensor.op.with_tensors({t: _placed(t, source, done) for t in tensor.op.tensors})
        names = (source.spelling, source.name)
        attributes = (
            op.attributes if {*names} == {op.name} else {**op.attributes, SOURCE_NAMES: names}
        )
        op = replace(op, attributes=attributes, location=source.place.location, label=source.label)
        done.update(zip(tensor.op.results, op.results, strict=True))
    return done[tensor]
