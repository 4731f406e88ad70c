"""Reads and prints MLIR: linalg on tensors. docs/mlir.md lists what is supported."""

from __future__ import annotations

from pathlib import Path

from iree_spv.errors import SourceError
from iree_spv.frontend.mlir.elaborate import make_model
from iree_spv.frontend.mlir.program import parse_program
from iree_spv.ir.graph import Graph
from iree_spv.ir.model import Model

__all__ = ["print_mlir", "read_mlir"]


def read_mlir(source: str | Path, function: str | None = None) -> Model:
    """Parse MLIR text, or the file at a `Path`. Shapes are checked by `Model.specialize`."""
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
    return make_model(parse_program(data, name, function))


def print_mlir(graph: Graph) -> str:
    """The graph as one function of MLIR. Reading that and printing again gives the same text."""
    from iree_spv.frontend.mlir.printer import print_graph  # Compiling does not need it.

    return print_graph(graph)
