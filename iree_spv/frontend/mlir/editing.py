"""Rewrites the linalg ops of a file where they stand, so that dynamic shapes and memrefs stay.

The graph's rewrites run on stand-ins, and the ops that they change are spliced into the text.
"""

from __future__ import annotations

import itertools
import math
import re
from collections.abc import Iterator, Sequence
from dataclasses import replace

from iree_spv.frontend.mlir import forms, plain
from iree_spv.frontend.mlir.printer import Printer
from iree_spv.frontend.mlir.program import EntryPoint
from iree_spv.frontend.mlir.site import as_integers
from iree_spv.frontend.mlir.stand_ins import OWN_BODIES, stand_ins
from iree_spv.frontend.mlir.syntax import Operation, Type, Value
from iree_spv.ir.classify import ConvolutionLoops, classify_loops
from iree_spv.ir.graph import Access, Graph, Port, Result, StructuredOp

Edit = tuple[int, int, str]  # Text to replace the bytes from one offset to another.

_STRIDED = re.compile(r"\s*,\s*strided<\[([-?\d\s,]*)\](?:\s*,\s*offset\s*:\s*([-?\d]+))?\s*>")
_AFFINE_LAYOUT = re.compile(r"affine_map|strided|#\w+\s*(,|$)")


class Editor:
    """`graph` has a result for each op that can be rewritten."""

    def __init__(self, program: EntryPoint, data: bytes) -> None:
        self._data, self._ops = data, stand_ins(program)
        self.graph = Graph("", (), tuple(Port("", x.results[0]) for x in self._ops.values()))

    def edited(self, rewritten: Graph) -> str:
        """The text, with each op as it is in a rewrite of `graph`."""
        prefix = next(
            p for k in itertools.count() if f"%{(p := f'r{k}_')}".encode() not in self._data
        )
        names = (f"{prefix}{number}" for number in itertools.count())
        edits: list[Edit] = []
        for (op, old), new in zip(self._ops.items(), final_ops(rewritten), strict=True):
            if (new.name, new.loops) != (old.name, old.loops):
                edits += _Splicer(op, self._data, names).edits(old, new)
        pieces, done = [], 0
        for start, end, text in sorted(edits):
            pieces += [self._data[done:start], text.encode()]
            done = end
        return b"".join([*pieces, self._data[done:]]).decode("utf-8-sig", errors="replace")


def final_ops(graph: Graph) -> list[StructuredOp]:
    """The op behind each result, less the reshape that ends a decomposition."""
    found = []
    for port in graph.results:
        tensor = port.tensor
        while isinstance(tensor, Result) and tensor.op.name == "tensor.reshape":
            tensor = tensor.op.inputs[0].tensor
        assert isinstance(tensor, Result)
        found.append(tensor.op)
    return found


class _Splicer(Printer):
    """Prints one op on the values, and with the types, that the file has for it."""

    def __init__(self, op: Operation, data: bytes, names: Iterator[str]) -> None:
        super().__init__(names)
        self.op, self.data, self.values = op, data, list(op.operands)

    def edits(self, old: StructuredOp, new: StructuredOp) -> list[Edit]:
        op, dropped = self.op, _dropped_loops(old, new)
        start, name, end = op.span
        places = [self._narrow(k, access, dropped) for k, access in enumerate(old.operands)]
        opening, closing = self.data[start:name].decode(errors="replace"), ""
        if places[-1] and not op.written:
            whole, part, result = op.operands[-1], self.values[-1], f"%{next(self.numbers)}"
            closing = (
                f"\n  {opening}tensor.insert_slice {result} into {whole.name}{places[-1]} : "
                f"{part.type} into {whole.type}"
            )
            opening = f"{result} = "
        opening = "".join(f"{line.lstrip()}\n  " for line in self.lines) + opening
        if op.name in OWN_BODIES and op.regions:
            (region,) = op.regions
            unused = [Value(f"%{next(self.numbers)}", Type(op.operands[-1].type.element))]
            arguments = [*region.arguments, *unused][: len(op.operands)]
            head = self.generic_head(new, [value.name for value in arguments])
            parts = [
                (start, region.span[0], f"{opening}{head}\n    "),
                (region.span[1], end, f"}}{self.arrow(new)}{closing}"),
                *self._renumbered(region.operations, old, new),
            ]
        else:
            row = forms.named_form(new)
            text = self.named(new, row) if row else self.generic(plain.to_generic(new))
            parts = [(start, end, opening + text + closing)]
        line = self.data[self.data.rfind(b"\n", 0, start) + 1 : start]
        indent = " " * (len(line) - len(line.lstrip()))
        return [(first, last, text.replace("\n  ", f"\n{indent}")) for first, last, text in parts]

    def operands(self, op: StructuredOp, scalars: int = 0) -> str:
        count = len(op.inputs)
        groups = {"ins": self.values[:count], "outs": self.values[count:]}
        return " ".join(
            f"{word}({', '.join(x.name for x in group)} : {', '.join(str(x.type) for x in group)})"
            for word, group in groups.items()
            if group
        )

    def result_types(self, op: StructuredOp) -> list[str]:
        return [] if self.op.written else [str(x.type) for x in self.values[len(op.inputs) :]]

    def _narrow(self, number: int, access: Access, dropped: set[str]) -> str:
        """Slice away an operand's axes that only dropped loops index; return the slice, if any."""
        value, indices = self.values[number], access.indices
        gone = [bool(index.terms) and index.variables <= dropped for index in indices]
        if not any(gone):
            return ""
        shape = value.type.shape or ()
        offsets = [index.constant * is_gone for index, is_gone in zip(indices, gone, strict=True)]
        sizes = [
            "1" if gone[axis] else self._extent(value, axis) if n is None else str(n)
            for axis, n in enumerate(shape)
        ]
        place = f"{offsets} [{', '.join(sizes)}] {[1] * len(shape)}"
        narrow = replace(value.type, shape=tuple(n for k, n in enumerate(shape) if not gone[k]))
        if value.type.is_memref:
            narrow = replace(narrow, layout=self._layout(value.type, offsets, gone))
        slicing = "memref.subview" if value.type.is_memref else "tensor.extract_slice"
        name = self.emit(f"{slicing} {value.name}{place} : {value.type} to {narrow}")
        self.values[number] = Value(name, narrow)
        return place

    def _extent(self, value: Value, axis: int) -> str:
        number = self.emit(f"arith.constant {axis} : index")
        return self.emit(f"{value.type.container}.dim {value.name}, {number} : {value.type}")

    def _layout(self, whole: Type, offsets: Sequence[int], gone: Sequence[bool]) -> str:
        """The strided layout of a subview, which MLIR's verifier wants exactly."""
        shape, space = whole.shape or (), _STRIDED.sub("", whole.layout)
        if _AFFINE_LAYOUT.search(space):
            raise self.op.place.error(
                f"cannot take a subview of {whole}; write it with strided<...>"
            )
        if found := _STRIDED.match(whole.layout):
            texts = [*found[1].split(","), found[2] or "0"]
            *strides, offset = (None if "?" in text else int(text) for text in texts)
        else:
            inner = [shape[axis + 1 :] for axis in range(len(shape))]
            strides = [None if None in x else math.prod(n or 0 for n in x) for x in inner]
            offset = 0
        for first, stride in zip(offsets, strides, strict=False):
            if first:
                offset = None if offset is None or stride is None else offset + first * stride
        kept = ", ".join(
            "?" if n is None else str(n) for n, x in zip(strides, gone, strict=False) if not x
        )
        return f", strided<[{kept}], offset: {'?' if offset is None else offset}>{space}"

    def _renumbered(
        self, body: Sequence[Operation], old: StructuredOp, new: StructuredOp
    ) -> Iterator[Edit]:
        """Each `linalg.index` follows its loop to the new position. A dropped loop is at 0."""
        positions = {loop.name: number for number, loop in enumerate(new.loops)}
        for op in body:
            for region in op.regions:
                yield from self._renumbered(region.operations, old, new)
            if op.name == "linalg.index":
                (number,) = as_integers((op.attributes.get("dim"),), "dim")
                if not 0 <= number < len(old.loops):
                    raise op.place.error(
                        f"expected the op around it to have a loop number {number}"
                    )
                position = positions.get(old.loops[number].name)
                text = "arith.constant 0" if position is None else f"linalg.index {position}"
                yield *op.span[1:], f"{text} : index"


def _dropped_loops(old: StructuredOp, new: StructuredOp) -> set[str]:
    """Decomposition drops the first windows in which both loops have extent 1."""
    if not (count := len(old.loops) - len(new.loops)):
        return set()
    parts, units = classify_loops(old), {loop.name for loop in old.loops if loop.extent == 1}
    assert isinstance(parts, ConvolutionLoops)
    windows = [x for x in zip(parts.output_image, parts.filter, strict=True) if units.issuperset(x)]
    return {name for window in windows[: count // 2] for name in window}
