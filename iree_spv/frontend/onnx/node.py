"""A node checked against its op's schema, and the table of the functions that convert nodes."""

from __future__ import annotations

import math
from collections.abc import Callable, Collection, Mapping, Sequence
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any, TypeAlias, TypeVar

import numpy as np
import onnx
from onnx.defs import OpSchema

from iree_spv.dtypes import Array, DType
from iree_spv.errors import SourceError
from iree_spv.frontend.layers.value import Value, check_table, decided
from iree_spv.frontend.onnx import protos
from iree_spv.ir.graph import producers
from iree_spv.sizes import integer

OLDEST_OPSET = 7
NEWEST_OPSET = 29  # A later version of an op may mean something else, so it is refused.


@dataclass(frozen=True)
class TensorSequence:
    """ONNX's sequence. Its length is known while compiling, so the graph holds only its items."""

    items: tuple[Value, ...]
    dtype: DType
    unsigned: bool


Datum: TypeAlias = Value | TensorSequence
Convert: TypeAlias = Callable[..., Datum | Sequence[Datum]]
Function = TypeVar("Function", bound=Convert)


@dataclass(frozen=True)
class Converter:
    """`convert(call, *inputs)` gives a node's results. An input that is left out is None."""

    convert: Convert
    static: tuple[str, ...]  # The inputs, by the schema's names, whose contents it needs.


CONVERTERS: dict[str, Converter] = {}  # By `op_name`.
_DECLARED: dict[str, OpSchema] = {}


def converts(*ops: str, static: Sequence[str] = ()) -> Callable[[Function], Function]:
    def register(function: Function) -> Function:
        CONVERTERS.update(dict.fromkeys(ops, Converter(function, tuple(static))))
        return function

    return register


def declare(
    op: str,
    inputs: Mapping[str, str],
    types: Mapping[str, Sequence[str]],
    attributes: Mapping[str, Any],
) -> str:
    """Give a schema to an op of another domain, such as "com.microsoft.Gelu"; returns `op`.

    `inputs` maps each name to a key of `types`, whose lists hold names such as "float". A name
    that ends in "?" is optional, and one that ends in "*" repeats. An attribute is given by its
    default, or by its `OpSchema.AttrType` if it has none. The op has one output.
    """
    domain, _, name = op.rpartition(".")
    option, formal = OpSchema.FormalParameterOption, OpSchema.FormalParameter
    options = {"?": option.Optional, "*": option.Variadic}
    _DECLARED[op] = OpSchema(
        name,
        domain,
        1,
        inputs=[
            formal(
                x.rstrip("?*"),
                kind,
                param_option=options.get(x[-1], option.Single),
                is_homogeneous=False,
            )
            for x, kind in inputs.items()
        ],
        outputs=[formal("Y", next(iter(types)))],
        type_constraints=[(k, [f"tensor({t})" for t in own], "") for k, own in types.items()],
        attributes=[
            OpSchema.Attribute(key, given, required=False)
            if isinstance(given, OpSchema.AttrType)
            else OpSchema.Attribute(key, onnx.helper.make_attribute(key, given))
            for key, given in attributes.items()
        ],
    )
    return op


def op_name(domain: str, op: str) -> str:
    return op if domain in ("", "ai.onnx") else f"{domain}.{op}"


@dataclass(frozen=True)
class Node:
    """A node of a supported op, with the inputs and attributes that its schema allows."""

    label: str
    schema: OpSchema
    inputs: tuple[str, ...]  # An empty name stands for one that is left out.
    outputs: tuple[str, ...]
    attributes: Mapping[str, Any]
    captured: Sequence[str] = ()

    @property
    def converter(self) -> Converter:
        return CONVERTERS[op_name(self.schema.domain, self.schema.name)]

    @property
    def formals(self) -> list[OpSchema.FormalParameter]:
        """The schema's entry for each input; its last one may stand for many."""
        declared = list(self.schema.inputs)
        return (declared + declared[-1:] * len(self.inputs))[: len(self.inputs)]

    @property
    def uses(self) -> list[str]:
        """Its inputs, and the tensors that its subgraphs take from outside."""
        return [*filter(None, self.inputs), *self.captured]

    @property
    def static_inputs(self) -> dict[str, str]:
        """The tensors whose contents the converter needs, by the schema's names for them."""
        pairs = zip(self.formals, self.inputs, strict=True)
        return {at.name: name for at, name in pairs if name and at.name in self.converter.static}


def label(proto: onnx.NodeProto) -> str:
    return protos.text(proto.name or next(filter(None, proto.output), proto.op_type))


def find_schema(proto: onnx.NodeProto, opset: int) -> OpSchema | str:
    """The schema of a supported op, else the name under which to refuse it."""
    op = op_name(protos.text(proto.domain), protos.text(proto.op_type))
    if op not in CONVERTERS:
        return op
    if op in _DECLARED:
        return _DECLARED[op]
    if onnx.defs.has(op, opset):
        schema = onnx.defs.get_schema(op, opset)
        is_superseded = (
            onnx.defs.get_schema(op, max(opset, OLDEST_OPSET)).since_version > schema.since_version
        )
        if not is_superseded and schema.since_version <= NEWEST_OPSET:
            return schema
    return f"{op} of opset {opset}"


def read_node(
    proto: onnx.NodeProto,
    schema: OpSchema,
    folder: Path | None,
    read_graph: Callable[[onnx.GraphProto], object],
) -> Node:
    attributes = {}
    for given in proto.attribute:
        declared = schema.attributes.get(given.name)
        if declared is None:
            version = schema.since_version
            raise SourceError(f"version {version} of the op has no attribute {given.name!r}")
        kind: Any = declared.type
        if int(kind) != given.type:
            raise SourceError(f"the attribute {given.name!r} must be of type {kind.name.lower()}")
        is_graph = given.type == onnx.AttributeProto.GRAPH
        attributes[given.name] = (
            read_graph(given.g) if is_graph else protos.attribute(given, folder)
        )
    for name, declared in schema.attributes.items():
        if declared.required and name not in attributes:
            raise SourceError(f"the attribute {name!r} is missing")
    inputs, outputs = tuple(map(protos.text, proto.input)), tuple(map(protos.text, proto.output))
    for what, count, least, most in (
        ("inputs", len(inputs), schema.min_input, schema.max_input),
        ("outputs", len(outputs), schema.min_output, schema.max_output),
    ):
        if not least <= count <= most:
            bound = f"at least {least}" if count < least else f"at most {most}"
            raise SourceError(f"it has {count} {what}, but the op has {bound}")
    node = Node(label(proto), schema, inputs, outputs, attributes)
    for formal, name in zip(node.formals, inputs, strict=True):
        if not name and formal.option != OpSchema.FormalParameterOption.Optional:
            raise SourceError(f"the input {formal.name!r} is missing")
    return node


@dataclass(frozen=True)
class Call:
    """A node while it is converted.

    Many settings were attributes in early opsets and are inputs in later ones, under the same
    name: `get` finds either. An attribute that the converter never asks for is refused.
    """

    node: Node
    values: Mapping[str, Datum]
    trips: int = 1  # Of the loops around it, together.
    varying: Collection[str] = ()  # The tensors that change between those trips.
    asked: set[str] = field(default_factory=set)

    @property
    def op(self) -> str:
        return self.node.schema.name

    @property
    def version(self) -> int:
        return self.node.schema.since_version

    def get(self, name: str, default: Any = None) -> Any:
        """An attribute or a static input; else the schema's default; else `default`."""
        self.asked.add(name)
        if name in self.node.attributes:
            return self.node.attributes[name]
        if name in self.node.static_inputs:
            value = self.values[self.node.static_inputs[name]]
            assert isinstance(value, Value)
            sizes = [math.prod(x.extent for x in op.loops) for op in producers([value.tensor])]
            for size in (value.tensor.size, *sizes):
                check_table(size, f"the input {name!r}")
            if (contents := decided(value)) is None:
                raise SourceError(
                    f"its input {name!r} decides a shape, but depends on the data: "
                    "export the model with a constant there"
                )
            return contents
        declared = self.node.schema.attributes.get(name)
        if declared is not None and declared.default_value.type:
            return protos.attribute(declared.default_value, None)
        return default

    def array(self, name: str, default: Any = ()) -> Array:
        return np.asarray(self.get(name, default)).ravel()

    def integers(self, name: str, default: Any = (), count: int | None = None) -> list[int]:
        given = self.get(name, default)
        numbers = list(map(integer, given if isinstance(given, list) else np.ravel(given)))
        if count not in (None, len(numbers)):
            raise SourceError(f"{name} must hold {count} numbers, not {numbers}")
        return numbers

    def choice(self, name: str, supported: Collection[Any], default: Any = None) -> Any:
        chosen = self.get(name, default)
        if chosen not in supported:
            raise SourceError(f"{name}={chosen!r} is not supported, only {list(supported)}")
        return chosen

    def skip(self, *names: str) -> None:
        """Accept attributes that cannot change the result."""
        self.asked.update(names)

    def wants(self, output: int) -> bool:
        return any(self.node.outputs[output:])

    @property
    def inputs(self) -> list[Datum | None]:
        return [self.values[name] if name else None for name in self.node.inputs]

    def on(self, inputs: Sequence[Datum | None]) -> Call:
        """The same node on other inputs."""
        names = tuple(f"input {k}" if x else "" for k, x in enumerate(inputs))
        given = {name: x for name, x in zip(names, inputs, strict=True) if x}
        node = replace(self.node, inputs=names)
        return replace(self, node=node, values={**self.values, **given})

    def results(self) -> Sequence[Datum]:
        self._check_types(self.inputs)
        made = self.node.converter.convert(self, *self.inputs)
        if unread := sorted(self.node.attributes.keys() - self.asked):
            raise SourceError(f"the attribute {unread[0]!r} is not supported")
        return [made] if isinstance(made, Value | TensorSequence) else made

    def named(self, results: Sequence[Datum]) -> dict[str, Datum]:
        if extra := [name for name in self.node.outputs[len(results) :] if name]:
            raise SourceError(f"the output {extra[0]!r} is not supported")
        pairs = zip(self.node.outputs, results, strict=False)
        return {name: value for name, value in pairs if name}

    def _check_types(self, inputs: Sequence[Datum | None]) -> None:
        bound: dict[str, str] = {}
        for formal, value in zip(self.node.formals, inputs, strict=True):
            if value is None:
                continue
            given = protos.schema_type(value.dtype, value.unsigned)
            given = given.replace("8", "4") if isinstance(value, protos.Nibbles) else given
            given = given if isinstance(value, Value) else f"seq({given})"
            if given not in formal.types:
                allowed = ", ".join(sorted(formal.types))
                raise SourceError(f"the input {formal.name!r} is a {given}, not one of {allowed}")
            is_mixed = (
                formal.option == OpSchema.FormalParameterOption.Variadic
                and not formal.is_homogeneous
            )
            if not is_mixed and bound.setdefault(formal.type_str, given) != given:
                first = bound[formal.type_str]
                raise SourceError(f"the input {formal.name!r} is a {given}, but others are {first}")
