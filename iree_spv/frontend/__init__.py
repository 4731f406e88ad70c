"""Front ends. `read` picks the one that a source needs, and imports no other."""

from __future__ import annotations

import os
from collections.abc import Sequence
from pathlib import Path
from typing import TYPE_CHECKING, Any, TypeAlias

from iree_spv.errors import InputError, SourceError
from iree_spv.ir.model import Model

if TYPE_CHECKING:
    from onnx import ModelProto

    from iree_spv.frontend.builder import Symbol
    from iree_spv.frontend.mlir import Text

Source: TypeAlias = "str | os.PathLike[str] | Text | ModelProto | Symbol | Sequence[Symbol]"
Files: TypeAlias = str | os.PathLike[str] | Sequence[str | os.PathLike[str]]


def read(
    source: Source,
    function: str | None = None,
    first: str | Sequence[str] = (),
    last: str | Sequence[str] = (),
    parameters: Files = (),
) -> Model:
    """The function in a file, in MLIR text, in an ONNX model or behind symbols from `ops`."""
    kind, contents = _identify(source)
    if not isinstance(function, str | None):
        raise InputError(f"function is {function!r}, but a name was expected")
    if (first or last) and kind != "onnx":
        raise InputError("first and last name the tensors of an ONNX model, and this is none")
    if parameters and kind != "mlir":
        raise InputError("parameters are files of weights for an MLIR program, and this is none")
    if kind == "mlir":
        from iree_spv.frontend.mlir import read_mlir

        return read_mlir(contents, function, parameters or ())
    if kind == "onnx":
        from iree_spv.frontend.onnx import read_onnx

        first, last = ([names] if isinstance(names, str) else names for names in (first, last))
        model = read_onnx(contents, tuple(first), tuple(last))
    else:
        from iree_spv.frontend.builder import read_symbols

        model = read_symbols(contents)
    if function not in (None, "main", model.name):
        raise SourceError(f"there is no function {function!r}: the only one is {model.name!r}")
    return model


def is_mlir(source: Source) -> bool:
    return _identify(source)[0] == "mlir"


def _identify(source: Source) -> tuple[str, Any]:
    if (isinstance(source, str) and _is_text(source)) or type(source).__name__ == "Text":
        return "mlir", source
    if isinstance(source, str | os.PathLike):
        path = Path(source)
        if not os.path.exists(path):
            raise SourceError(f"{path}: no such file")
        if path.is_dir():
            raise SourceError(f"{path} is a directory: give a source, or `load` or run a bundle")
        if path.name == "manifest.json":
            raise SourceError(f"{path} is part of a bundle: `load` or run its directory")
        if path.suffix.lower() in (".pt", ".pt2", ".pth"):
            raise SourceError(
                f"{path} is PyTorch's: load it in Python and pass the module or exported program "
                "to iree_spv.compile, or export it to ONNX"
            )
        return "onnx" if path.suffix.lower() == ".onnx" else "mlir", path
    if type(source).__name__ == "ModelProto":  # By name, as onnx is optional and slow to import.
        return "onnx", source
    if type(source).__name__ == "Symbol" or isinstance(source, list | tuple):
        return "symbols", source
    raise SourceError(
        f"cannot compile a {type(source).__name__}: give a path, MLIR text, an onnx.ModelProto "
        "or a result of iree_spv.ops"
    )


def _is_text(source: str) -> bool:
    if "\n" in source or not source.strip():
        return True
    return "{" in source and not source.endswith((".mlir", ".onnx")) and not os.path.exists(source)
