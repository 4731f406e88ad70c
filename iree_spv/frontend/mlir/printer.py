"""Prints a graph as MLIR that this package and MLIR itself read back with the same meaning."""

from __future__ import annotations

import itertools
import re
from collections.abc import Iterable, Iterator, Sequence

import numpy as np

from iree_spv.dtypes import DType
from iree_spv.errors import SourceError
from iree_spv.frontend.mlir import forms, plain
from iree_spv.frontend.mlir.body import element
from iree_spv.frontend.mlir.ops.scalar import dialect_name
from iree_spv.index import variable
from iree_spv.ir import build, expr, semantics
from iree_spv.ir.expr import Expr
from iree_spv.ir.graph import Access, Constant, Empty, Graph, Port, Selection, StructuredOp, Tensor
from iree_spv.ir.named import ROWS, NamedOp

_IDENTIFIER = re.compile(r"[A-Za-z_][A-Za-z0-9_]{0,200}")
_LONGEST_LIST = 100  # Larger constants are written in hex.


def print_graph(graph: Graph) -> str:
    def printable(op: StructuredOp) -> Sequence[Tensor] | None:
        if isinstance(op, Selection):
            raise SourceError(f"MLIR has no op for {op}: print the part before it, with --last")
        if any(loop.extent == 0 for loop in op.loops):  # MLIR would check its maps at index -1.
            return [access.tensor for access in op.outputs]
        has_form = forms.named_form(op) or forms.is_movement(op)
        return None if has_form else plain.to_generic(op).results

    return Printer(itertools.count()).function(graph.rewrite(printable))


class Printer:
    """Names its values by `numbers`."""

    def __init__(self, numbers: Iterator[object]) -> None:
        self.lines: list[str] = []
        self.names: dict[Tensor, str] = {}
        self.arguments: set[str] = set()
        self.numbers = numbers

    def function(self, graph: Graph) -> str:
        arguments = [self._argument(k, port) for k, port in enumerate(graph.inputs)]
        for op in graph.ops:
            self._op(op)
        values, types = [], []
        for number, port in enumerate(graph.results):
            value = self.tensor(port.tensor)
            if _port_type(port) != str(port.tensor):
                value = self.emit(f"tensor.bitcast {value} : {port.tensor} to {_port_type(port)}")
            values.append(value)
            types.append(_port_type(port) + _name_attribute(port.name, f"result{number}"))
        returned = f"{_join(values)} : {_join(map(_port_type, graph.results))}"
        head = f"func.func @{_symbol(graph.name)}({_join(arguments)}) -> ({_join(types)}) {{"
        return "\n".join([head, *self.lines, f"  return {returned}", "}", ""])

    def emit(self, text: str, indent: str = "  ") -> str:
        name = f"%{next(self.numbers)}"
        self.lines.append(f"{indent}{name} = {text}")
        return name

    def tensor(self, tensor: Tensor) -> str:
        """A tensor's name. Empties and splats are written anew for each use."""
        if isinstance(tensor, Empty):
            return self.emit(f"tensor.empty() : {tensor}")
        if isinstance(tensor, Constant) and tensor not in self.names:
            name = self.emit(f"arith.constant dense<{_elements(tensor)}> : {tensor}")
            if tensor.is_splat or not tensor.size:
                return name
            self.names[tensor] = name
        return self.names[tensor]

    def scalar(self, tensor: Tensor) -> str:
        if isinstance(tensor, Constant):
            return self.emit(_constant(element(tensor, ())))
        return self.emit(f"tensor.extract {self.tensor(tensor)}[] : {tensor}")

    def _argument(self, number: int, port: Port) -> str:
        name = f"%{port.name}"
        if not _IDENTIFIER.fullmatch(port.name) or name in self.arguments:
            name = f"%arg.{number}"
        self.arguments.add(name)
        self.names[port.tensor] = name
        if _port_type(port) != str(port.tensor):
            cast = f"tensor.bitcast {name} : {_port_type(port)} to {port.tensor}"
            self.names[port.tensor] = self.emit(cast)
        return f"{name}: {_port_type(port)}{_name_attribute(port.name, name[1:])}"

    def _op(self, op: StructuredOp) -> None:
        if row := forms.named_form(op):
            text = self.named(op, row)
        else:
            text = self.generic(op) if op.name == "linalg.generic" else self._movement(op)
        if op.label and not op.label.startswith("%"):  # That is a name from before this print.
            text += f" loc({_quoted(op.label)})"
        name, count = f"%{next(self.numbers)}", len(op.results)
        self.lines.append(f"  {name}{f':{count}' * (count > 1)} = {text}")
        self.names |= {r: name + f"#{r.number}" * (count > 1) for r in op.results}

    def operands(self, op: StructuredOp, scalars: int = 0) -> str:
        """`ins` and `outs`; the last `scalars` inputs are passed as scalars."""
        groups = []
        for word, accesses, count in (("ins", op.inputs, scalars), ("outs", op.outputs, 0)):
            tensors = [access.tensor for access in accesses]
            whole, single = tensors[: len(tensors) - count], tensors[len(tensors) - count :]
            values = [*map(self.tensor, whole), *map(self.scalar, single)]
            if values:
                types = [*whole, *[tensor.dtype for tensor in single]]
                groups.append(f"{word}({_join(values)} : {_join(types)})")
        return " ".join(groups)

    def named(self, op: StructuredOp, row: NamedOp) -> str:
        usual, head, attributes = ROWS.get(row.name), row.name, _marks(op)
        if usual is None or usual.operands != row.operands:
            head += f" indexing_maps = {_maps(op)}"
        if row.unsigned and not row.pooling:
            attributes.append("cast = #linalg.type_fn<cast_unsigned>")
        for what in ("dilations", "strides") if row.takes_strides else ():
            steps = list(op.attributes.get(what) or [1] * len(row.spatial))
            attributes.append(f"{what} = dense<{steps}> : tensor<{len(steps)}xi64>")
        head += f" {{{_join(attributes)}}}" * bool(attributes)
        return f"{head} {self.operands(op, len(op.inputs) - 2)}{self.arrow(op)}"

    def result_types(self, op: StructuredOp) -> list[str]:
        return list(map(str, op.results))

    def arrow(self, op: StructuredOp) -> str:
        types = self.result_types(op)
        return f" -> ({_join(types)})" if len(types) > 1 else f" -> {_join(types)}" * bool(types)

    def _movement(self, op: StructuredOp) -> str:
        sources, given, result = [access.tensor for access in op.inputs], op.attributes, op.result
        source = sources[0]
        match op.name:
            case "linalg.fill":
                return f"{op.name} {self.operands(op, 1)} -> {result}"
            case "linalg.transpose":
                return (
                    f"{op.name} {self.operands(op)} permutation = [{_join(given['permutation'])}]"
                )
            case "linalg.broadcast":
                return f"{op.name} {self.operands(op)} dimensions = {forms.broadcast_axes(op)}"
            case "tensor.reshape":
                return self._reshape(source, result)
            case "tensor.concat":
                values = _join(map(self.tensor, sources))
                return f"{op.name} dim({given['axis']}) {values} : ({_join(sources)}) -> {result}"
            case "tensor.pad":
                amounts = f"low[{_join(given['low'])}] high[{_join(given['high'])}]"
                indices = _join(f"%i.{k}: index" for k in range(len(source.shape)))
                return (
                    f"{op.name} {self.tensor(source)} {amounts} {{\n  ^bb0({indices}):\n"
                    f"    tensor.yield {self.scalar(sources[1])} : {source.dtype}\n"
                    f"  }} : {source} to {result}"
                )
        extracts = op.name == "tensor.extract_slice"
        lists = (given["offsets"], (result if extracts else source).shape, given["steps"])
        place = " ".join(f"[{_join(numbers)}]" for numbers in lists)
        values = " into ".join(map(self.tensor, sources))
        return f"{op.name} {values}{place} : {source} {'to' if extracts else 'into'} {result}"

    def _reshape(self, source: Tensor, result: Tensor) -> str:
        value, types = self.tensor(source), f"{source} into {result}"
        if (groups := forms.reassociation(source.shape, result.shape)) is not None:
            return f"tensor.collapse_shape {value} {groups} : {types}"
        if (groups := forms.reassociation(result.shape, source.shape)) is not None:
            shape = f"output_shape [{_join(result.shape)}]"
            return f"tensor.expand_shape {value} {groups} {shape} : {types}"
        extents = build.constant(np.array(result.shape, np.int64))
        return f"tensor.reshape {value}({self.tensor(extents)}) : ({source}, {extents}) -> {result}"

    def generic_head(self, op: StructuredOp, arguments: Sequence[str]) -> str:
        """All of a generic before the first op of its body."""
        kinds = _join('"reduction"' if loop.is_reduction else '"parallel"' for loop in op.loops)
        typed = _join(f"{x}: {a.tensor.dtype}" for x, a in zip(arguments, op.operands, strict=True))
        marks = f" attrs = {{{_join(_marks(op))}}}" * bool(_marks(op))
        return (
            f"linalg.generic {{indexing_maps = {_maps(op)}, iterator_types = [{kinds}]}}\n"
            f"      {self.operands(op)}{marks} {{\n  ^bb0({typed}):"
        )

    def generic(self, op: StructuredOp) -> str:
        arguments = [f"%in.{k}" for k in range(len(op.inputs))]
        arguments += [f"%out.{k}" for k in range(len(op.outputs))]
        head, tables = self.generic_head(op, arguments), [self.tensor(x) for x in op.tables]
        outer, self.lines = self.lines, [head]
        names = {expr.arg(k, a.tensor.dtype): arguments[k] for k, a in enumerate(op.operands)}
        loops = [loop.name for loop in op.loops]

        def name(node: Expr) -> str:
            if node not in names:  # A position is an i32, which few bodies need.
                names[node] = self.emit(
                    f"arith.index_cast {name(_widened(node))} : index to i32", "    "
                )
            return names[node]

        for node in expr.walk(op.body):
            if node.op == "position":
                index = f"linalg.index {loops.index(node.attr.name)} : index"
                names[_widened(node)] = self.emit(index, "    ")
            elif node not in names:
                values = [name(operand) for operand in node.args]
                names[node] = self.emit(self._instruction(node, values, op, tables), "    ")
        yielded = f"{_join(map(name, op.body))} : {_join(node.dtype for node in op.body)}"
        lines, self.lines = self.lines, outer
        return "\n".join([*lines, f"    linalg.yield {yielded}", f"  }}{self.arrow(op)}"])

    def _instruction(
        self, node: Expr, values: list[str], op: StructuredOp, tables: Sequence[str]
    ) -> str:
        if node.op == "const":
            return _constant(node)
        if node.op == "extract":
            return f"tensor.extract {tables[node.attr]}[{_join(values)}] : {op.tables[node.attr]}"
        source = node.args[-1].dtype
        if node.op in semantics.ARITHMETIC:
            return f"{dialect_name(node.op)} {_join(values)} : {source}"
        if node.op not in semantics.CASTS:
            return f"arith.{node.op} {_join([node.attr] * bool(node.attr) + values)} : {source}"
        if source is DType.index and node.dtype.is_float:
            wide = self.emit(f"arith.index_cast {values[0]} : index to i64", "    ")
            return f"arith.{node.op} {wide} : i64 to {node.dtype}"
        cast = node.op
        if DType.index in (source, node.dtype):
            cast = "index_castui" if cast == "extui" else "index_cast"
        return f"arith.{cast} {values[0]} : {source} to {node.dtype}"


def _widened(position: Expr) -> Expr:
    return expr.cast("extsi", position, DType.index)


def _join(items: Iterable[object]) -> str:
    return ", ".join(map(str, items))


def _maps(op: StructuredOp) -> str:
    names = plain.dimension_names(op.loops)
    renamed = {x.name: variable(new, x.extent) for x, new in zip(op.loops, names, strict=True)}

    def results(access: Access) -> Iterable[str]:
        for old, extent in zip(access.indices, access.tensor.shape, strict=True):
            index = old.substitute(renamed)
            # MLIR takes an axis that is a bare loop to have the loop's extent.
            is_part = index.name and not plain.gives_extent(index, extent)
            yield f"{index} mod {max(extent, 2)}" if is_part else str(index)

    maps = [f"affine_map<({_join(names)}) -> ({_join(results(a))})>" for a in op.operands]
    return f"[{_join(maps)}]"


def _marks(op: StructuredOp) -> list[str]:
    """The attributes that the reader keeps."""
    return [
        _symbol(name) + f" = {str(value).lower()}" * (value is not True)
        for name, value in sorted(op.attributes.items())
        if value is True or (name.startswith("__") and isinstance(value, int))
    ]


def _port_type(port: Port) -> str:
    dtype = port.tensor.dtype
    has_sign = port.unsigned and not dtype.is_float and dtype not in (DType.i1, DType.index)
    return str(port.tensor).replace(f"{dtype}>", f"{'u' * has_sign}{dtype}>")


def _name_attribute(name: str, implied: str) -> str:
    return f" {{iree.abi.name = {_quoted(name)}}}" * (name != implied)


def _symbol(name: str) -> str:
    return name if _IDENTIFIER.fullmatch(name) else _quoted(name)


def _quoted(text: str) -> str:
    plain_bytes = set(range(32, 127)) - set(b'"\\')
    data = text.encode(errors="replace")
    return '"' + "".join(chr(b) if b in plain_bytes else f"\\{b:02X}" for b in data) + '"'


def _constant(value: Expr) -> str:
    return f"arith.constant {_literal(value)}" + f" : {value.dtype}" * (value.dtype is not DType.i1)


def _literal(value: Expr) -> str:
    """Text that gives the same bits again."""
    if not value.dtype.is_float:
        return str(value.value).lower()
    if np.isfinite(value.value):
        for digits in (1, 6, 8, 16):
            text = f"{value.value:.{digits}e}"
            if expr.const(float(text), value.dtype) is value:
                return text
    return f"0x{value.attr:0{value.dtype.bits // 4}X}"


def _elements(constant: Constant) -> str:
    def nested(position: tuple[int, ...]) -> str:
        if len(position) == len(constant.shape):
            return _literal(element(constant, position))
        return f"[{_join(nested((*position, k)) for k in range(constant.shape[len(position)]))}]"

    if constant.size == 0:
        return ""
    if constant.is_splat:
        return _literal(element(constant, (0,) * len(constant.shape)))
    if constant.size <= _LONGEST_LIST or constant.dtype is DType.i1:  # Hex i1 differs by version.
        return nested(())
    bits = constant.data.view(constant.dtype.unsigned_numpy)
    return f'"0x{bits.astype(bits.dtype.newbyteorder("<"), copy=False).tobytes().hex().upper()}"'
