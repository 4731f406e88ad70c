"""The ONNX front end. The optional onnx package is imported only when a model is read."""

from __future__ import annotations

import importlib.util
from collections.abc import Sequence
from pathlib import Path
from typing import TYPE_CHECKING

from iree_spv.errors import SourceError
from iree_spv.ir.model import Model

if TYPE_CHECKING:
    from onnx import ModelProto


def read_onnx(
    source: Path | ModelProto, first: Sequence[str] = (), last: Sequence[str] = ()
) -> Model:
    """The model, or the part of it that computes the tensors `last` from the tensors `first`."""
    if importlib.util.find_spec("onnx") is None:
        raise SourceError(
            'reading ONNX needs the onnx package: run pip install ".[onnx]" in the iree_spv '
            "checkout, or pip install onnx"
        )
    from iree_spv.frontend.onnx.reader import read

    return read(source, first, last)
