"""A parsed program as a model: its arguments, its results, and the graph for known shapes."""

from __future__ import annotations

from collections.abc import Iterator, Mapping, Sequence
from functools import partial
from typing import Any

import numpy as np

from iree_spv.dtypes import Array
from iree_spv.errors import InputError, RangeError, SourceError
from iree_spv.frontend.mlir.archives import Archives
from iree_spv.frontend.mlir.frame import Frame, State
from iree_spv.frontend.mlir.memory import Allocation, MemRef
from iree_spv.frontend.mlir.program import EntryPoint
from iree_spv.frontend.mlir.site import Binding, as_tensor, contents, require
from iree_spv.frontend.mlir.syntax import BUFFER_VIEW, FENCE, Type, Value, check_size
from iree_spv.ir import expr
from iree_spv.ir.graph import Constant, Graph, Input, Port, Tensor
from iree_spv.ir.model import Model, Parameter, Shape
from iree_spv.sizes import integer

_NAME_ATTRIBUTES = ("iree.abi.name", "ml_program.identifier", "onnx.name")


def make_model(program: EntryPoint, archives: Archives) -> Model:
    entry = program.entry
    body, deciding = program.bodies[entry], program.deciding(entry)
    if not body.yielded and not any(value.type.is_memref for value in body.arguments):
        raise body.end.error(f"{entry.name!r} returns nothing; expected at least one result")
    parameters = []
    for number, value in enumerate(body.arguments):
        if value.type.element != FENCE:
            declared = _tensor_type(value, program)
            name = _port_name(entry.argument_attributes, number, value.name[1:])
            decides = number in deciding and not declared.dtype.is_float
            shape = declared.shape or ()
            parameters.append(Parameter(name, declared.dtype, shape, declared.unsigned, decides))
    has_memrefs = any(value.type.is_memref for value in body.arguments)  # Written ones are results.
    labels = (op.label for own in program.bodies.values() for op in own.walk())
    return Model(
        entry.name.removesuffix("$async"),
        tuple(parameters),
        partial(_specialize, program, archives, parameters),
        () if has_memrefs else tuple(_result_name(program, k) for k in range(len(body.yielded))),
        tuple(dict.fromkeys(filter(None, labels))),
    )


def _specialize(
    program: EntryPoint,
    archives: Archives,
    parameters: Sequence[Parameter],
    shapes: Sequence[Shape],
    values: Mapping[int, Array],
) -> Graph:
    entry, body = program.entry, program.bodies[program.entry]
    if len(shapes) != len(parameters):
        raise InputError(f"{entry.name!r} takes {len(parameters)} inputs, not {len(shapes)}")
    inputs, data = [], list[Tensor]()
    for number, (parameter, shape) in enumerate(zip(parameters, shapes, strict=True)):
        tensor = _input(parameter, tuple(map(integer, shape)))
        inputs.append(Port(parameter.name, tensor, parameter.unsigned))
        if parameter.decides_shapes and number not in values:
            raise InputError(f"input {parameter.name!r} decides shapes; its value is needed")
        if parameter.decides_shapes:
            array = np.array(values[number]).astype(tensor.dtype.numpy).reshape(tensor.shape)
            data.append(Constant(tensor.shape, tensor.dtype, array))
        else:
            data.append(tensor)
    given = iter(data)
    arguments = [_argument(value, given) for value in body.arguments]
    state = State(program, archives)
    for initializer in program.initializers:
        Frame(state, initializer).run(program.bodies[initializer], (), None)
    state.is_initializing = False
    returned = list(zip(body.yielded, Frame(state, entry).run(body, arguments, None), strict=True))
    returned += [
        (value, x)
        for value, x in zip(body.arguments, arguments, strict=True)
        if isinstance(x, MemRef) and x.buffer.is_written and all(x != y for _, y in returned)
    ]
    if not returned:
        raise body.end.error(f"{entry.name!r} returns nothing and writes to none of its memrefs")
    results = tuple(
        Port(
            _result_name(program, number),
            as_tensor(contents(binding)),
            _tensor_type(value, program).unsigned,
        )
        for number, (value, binding) in enumerate(returned)
    )
    return Graph(entry.name.removesuffix("$async"), tuple(inputs), results)


def _argument(value: Value, tensors: Iterator[Tensor]) -> Binding:
    if value.type.element == FENCE:
        return expr.TRUE
    return MemRef(Allocation(next(tensors))) if value.type.is_memref else next(tensors)


def _input(parameter: Parameter, shape: Shape) -> Input:
    declared = Type(str(parameter.dtype), parameter.shape)
    try:
        require(declared.admits(shape), f"expected {declared}, found shape {list(shape)}")
        check_size(shape)
    except RangeError as error:
        error.op = f"input {parameter.name!r}"
        raise
    except SourceError as error:
        raise InputError(f"input {parameter.name!r}: {error}") from None
    return Input(shape, parameter.dtype, parameter.name)


def _tensor_type(value: Value, program: EntryPoint) -> Type:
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


def _result_name(program: EntryPoint, number: int) -> str:
    return _port_name(program.entry.result_attributes, number, f"result{number}")


def _port_name(attributes: Any, number: int, default: str) -> str:
    own = attributes[number] if isinstance(attributes, tuple) and number < len(attributes) else {}
    names = [own.get(key) for key in _NAME_ATTRIBUTES] if isinstance(own, dict) else []
    return next((name for name in names if isinstance(name, str)), default)
