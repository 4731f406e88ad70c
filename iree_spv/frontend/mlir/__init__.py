"""Reads and prints MLIR: linalg on tensors and memrefs. docs/mlir.md lists what is supported."""

from __future__ import annotations

import warnings
from pathlib import Path
from typing import NamedTuple

from iree_spv.errors import CompileWarning, SourceError
from iree_spv.frontend import Files
from iree_spv.frontend.mlir.archives import Archives
from iree_spv.frontend.mlir.cursor import Cursor
from iree_spv.frontend.mlir.elaborate import make_model
from iree_spv.frontend.mlir.module import SEPARATOR
from iree_spv.frontend.mlir.program import parse_program
from iree_spv.ir.graph import Graph
from iree_spv.ir.model import Model

__all__ = ["Text", "load_text", "print_mlir", "read_mlir"]


class Text(NamedTuple):
    """A source, and the name that messages give it."""

    name: str
    data: bytes

    @property
    def is_blank(self) -> bool:
        return not Cursor(self.data, self.name).token

    def chunks(self) -> list[Text]:
        """The parts between `// -----` lines. Blank lines in front keep the lines' numbers."""
        marks = list(SEPARATOR.finditer(self.data))
        starts, ends = [0, *(x.end() for x in marks)], [*(x.start() for x in marks), len(self.data)]
        return [
            Text(self.name, b"\n" * self.data.count(b"\n", 0, start) + self.data[start:end])
            for start, end in zip(starts, ends, strict=True)
        ]


def read_mlir(
    source: str | Path | Text, function: str | None = None, parameters: Files = ()
) -> Model:
    """Parse MLIR text, or the file at a `Path`. Shapes are checked by `Model.specialize`."""
    name, data = source if isinstance(source, Text) else load_text(source)
    program, archives = parse_program(data, name, function), Archives(parameters)
    if parameters and b".parameter.named" not in data:
        message = f"{name} names no external parameter, so the parameter files are not used"
        warnings.warn(message, CompileWarning, stacklevel=2)
    return make_model(program, archives)


def load_text(source: str | Path) -> Text:
    if isinstance(source, str):
        name, data = "<text>", source.encode(errors="replace")
    else:
        name = str(source) if str(source).isprintable() else repr(str(source))
        try:
            data = source.read_bytes()
        except OSError as error:
            raise SourceError(f"cannot read {name}: {error.strerror}") from None
    if data.startswith(b"ML\xefR"):
        raise SourceError(f"{name} is MLIR bytecode; expected text, which mlir-opt prints for it")
    if b"\0" in data[:4]:
        raise SourceError(f"{name} is not UTF-8 text; save it as UTF-8")
    return Text(name, data)


def print_mlir(graph: Graph) -> str:
    """The graph as one function of MLIR. Reading that and printing again gives the same text."""
    from iree_spv.frontend.mlir.printer import print_graph  # Compiling does not need it.

    return print_graph(graph)
