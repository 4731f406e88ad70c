"""Runs a parsed program on tensors of known shapes, which leaves a graph.

Calls are inlined, and arithmetic on shapes, assertions and branches on known values are folded.
"""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from dataclasses import replace
from functools import partial
from typing import Any

import numpy as np

from iree_spv.dtypes import Array, DType
from iree_spv.errors import InputError, SourceError
from iree_spv.frontend.mlir import literals
from iree_spv.frontend.mlir.body import Body
from iree_spv.frontend.mlir.cursor import MAX_NESTING, PlacedError
from iree_spv.frontend.mlir.module import Function
from iree_spv.frontend.mlir.ops import OPS
from iree_spv.frontend.mlir.program import Program
from iree_spv.frontend.mlir.site import Datum, Site, as_tensor, require
from iree_spv.frontend.mlir.syntax import (
    BUFFER_VIEW,
    FENCE,
    Operation,
    Region,
    Resource,
    Type,
    Value,
    check_size,
)
from iree_spv.ir import expr
from iree_spv.ir.expr import Expr
from iree_spv.ir.graph import Constant, Graph, Input, Port, Result, Tensor
from iree_spv.ir.model import Model, Parameter, Shape

_NAME_ATTRIBUTES = ("iree.abi.name", "ml_program.identifier", "onnx.name")


def make_model(program: Program) -> Model:
    entry = program.entry
    body, deciding = program.bodies[entry], program.deciding(entry)
    if not body.yielded:
        raise body.end.error(f"{entry.name!r} returns nothing; expected at least one result")
    parameters = []
    for number, value in enumerate(body.arguments):
        if value.type.element != FENCE:
            declared = _tensor_type(value, program)
            name = _port_name(entry.argument_attributes, number, value.name[1:])
            decides = number in deciding and not declared.dtype.is_float
            shape = declared.shape or ()
            parameters.append(Parameter(name, declared.dtype, shape, declared.unsigned, decides))
    return Model(
        entry.name.removesuffix("$async"),
        tuple(parameters),
        partial(_specialize, program, parameters),
    )


def _specialize(
    program: Program,
    parameters: Sequence[Parameter],
    shapes: Sequence[Shape],
    contents: Mapping[int, Array],
) -> Graph:
    entry, body = program.entry, program.bodies[program.entry]
    if len(shapes) != len(parameters):
        raise InputError(f"{entry.name!r} takes {len(parameters)} inputs, not {len(shapes)}")
    inputs, data = [], list[Datum]()
    for number, (parameter, shape) in enumerate(zip(parameters, shapes, strict=True)):
        tensor = _input(parameter, tuple(map(int, shape)))
        inputs.append(Port(parameter.name, tensor, parameter.unsigned))
        if parameter.decides_shapes and number not in contents:
            raise InputError(f"input {parameter.name!r} decides shapes; its value is needed")
        if parameter.decides_shapes:
            values = np.array(contents[number]).astype(tensor.dtype.numpy).reshape(tensor.shape)
            data.append(Constant(tensor.shape, tensor.dtype, values))
        else:
            data.append(tensor)
    given = iter(data)
    arguments = [expr.TRUE if v.type.element == FENCE else next(given) for v in body.arguments]
    returned = _Frame(program, entry, 0).run(body, arguments, None)
    results = tuple(
        Port(
            _port_name(entry.result_attributes, number, f"result{number}"),
            as_tensor(datum),
            _tensor_type(value, program).unsigned,
        )
        for number, (value, datum) in enumerate(zip(body.yielded, returned, strict=True))
    )
    return Graph(entry.name.removesuffix("$async"), tuple(inputs), results)


def _input(parameter: Parameter, shape: Shape) -> Input:
    declared = Type(str(parameter.dtype), parameter.shape)
    try:
        require(declared.admits(shape), f"expected {declared}, found shape {list(shape)}")
        check_size(shape)
    except SourceError as error:
        raise InputError(f"input {parameter.name!r}: {error}") from None
    return Input(shape, parameter.dtype, parameter.name)


def _tensor_type(value: Value, program: Program) -> Type:
    """The type of an argument or result. That of a buffer view is where it meets a tensor."""
    if value.type.element not in (BUFFER_VIEW, FENCE):
        return value.type
    for op in program.bodies[program.entry].operations:
        ends = (*op.operands[:1], *op.results)
        if op.name in ("hal.tensor.import", "hal.tensor.export") and value in ends:
            for end in ends:
                if end.type.shape is not None and end.type.element not in (BUFFER_VIEW, FENCE):
                    return end.type
    raise program.entry.place.error(f"expected a hal.tensor.import or export of {value.name!r}")


def _port_name(attributes: Any, number: int, default: str) -> str:
    own = attributes[number] if isinstance(attributes, tuple) and number < len(attributes) else {}
    names = [own.get(key) for key in _NAME_ATTRIBUTES] if isinstance(own, dict) else []
    return next((name for name in names if isinstance(name, str)), default)


class _Frame:
    """One call of a function."""

    def __init__(self, program: Program, function: Function, depth: int) -> None:
        self.program, self.function, self.depth = program, function, depth
        self.data: dict[Value, Datum] = {}

    def run(self, region: Region, arguments: Sequence[Datum], body: Body | None) -> list[Datum]:
        require(self.depth < MAX_NESTING, f"calls and regions nest deeper than {MAX_NESTING}")
        self.depth += 1
        self.data.update(zip(region.arguments, arguments, strict=True))
        for op in region.operations:
            try:
                self.data.update(zip(op.results, self._results(op, body), strict=True))
            except PlacedError:
                raise
            except SourceError as error:
                raise op.place.error(f"{op.name}: {error}") from None
        self.depth -= 1
        return [self.data[value] for value in region.yielded]

    def call(self, name: str, arguments: Sequence[Datum], body: Body | None) -> list[Datum]:
        callee = self.program.module.functions.find(name, self.function.scope)
        assert callee is not None
        frame = _Frame(self.program, callee, self.depth)
        return frame.run(self.program.bodies[callee], arguments, body)

    def constant(self, attribute: Any) -> Datum:
        if type(attribute) is int:
            return expr.const(attribute, DType.i64)
        if isinstance(attribute, Expr | Constant):
            return attribute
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
        value = self.program.module.globals.find(name, self.function.scope)
        require(value is not None, f"expected the file to give the global {name[:80]!r} a value")
        return self.constant(value)

    def _results(self, op: Operation, body: Body | None) -> list[Datum]:
        operands = [self.data[value] for value in op.operands]
        site = Site(op, operands, self, body)
        made = OPS[op.name].read(site)
        results = [made] if isinstance(made, Tensor | Expr) else list(made)
        taken = len(operands) - len(site.remaining)
        require(not site.remaining, f"expected {taken} operands, found {len(operands)}")
        require(len(results) == len(op.results), f"expected {len(results)} results")
        for value, datum in zip(op.results, results, strict=True):
            check_size(datum.shape)
            declared = value.type
            if declared.element != BUFFER_VIEW:
                found = datum.dtype if isinstance(datum, Expr) else datum
                fits = declared.dtype is datum.dtype and declared.admits(datum.shape)
                require(fits, f"the result is {found}, but is declared as {declared}")
            if isinstance(datum, Expr) and declared.shape is not None:
                as_tensor(datum)
        placed: dict[Tensor, Tensor] = {}
        return [
            _placed(datum, op, placed) if isinstance(datum, Tensor) else datum for datum in results
        ]


def _placed(tensor: Tensor, source: Operation, done: dict[Tensor, Tensor]) -> Tensor:
    """The tensor, once the new ops that lead to it have the source op's location and label."""
    if not isinstance(tensor, Result) or tensor.op.location:
        return tensor
    if tensor not in done:
        op = tensor.op.with_tensors({t: _placed(t, source, done) for t in tensor.op.tensors})
        op = replace(op, location=source.place.location, label=source.label)
        done.update(zip(tensor.op.results, op.results, strict=True))
    return done[tensor]
