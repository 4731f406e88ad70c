"""The compile cache: a bundle and its warnings, keyed by all that the compiler is given.

The key is made from the graph, so it covers weights in other files and every option of the front
ends. An ONNX file that refers to no other stands for its graph: importing onnx and reading the file
would take most of the time of a hit. Every key covers this package's own files.
"""

from __future__ import annotations

import functools
import hashlib
import importlib.metadata
import json
import os
import sys
import warnings
from collections.abc import Callable, Mapping, Sequence
from dataclasses import asdict, replace
from pathlib import Path
from typing import Any, TypeVar

import numpy as np

import iree_spv
from iree_spv import cache, frontend, spirv
from iree_spv.api.digest import Opaque, digest
from iree_spv.bundle import manifest
from iree_spv.bundle.model import Bundle
from iree_spv.dtypes import Array, DType
from iree_spv.errors import CompileWarning
from iree_spv.ir.graph import Graph
from iree_spv.ir.model import Model, Parameter, Shape
from iree_spv.target import launch_configs_directory

T = TypeVar("T")

_WARNINGS = "warnings.json"
_SIGNATURE = "signature.json"


class KnownSource:
    """A model's `specialize`, which the digest of its source identifies."""

    def __init__(self, key: str, read: Callable[[], Model]) -> None:
        self.key = key
        self._read = functools.cache(read)

    def __call__(self, shapes: Sequence[Shape], contents: Mapping[int, Array]) -> Graph:
        return self._read().specialize(shapes, contents)


def read(source: frontend.Source, *request: Any) -> Model:
    """As `frontend.read`. An ONNX file that was seen before is parsed only if a graph is needed."""
    data = _self_contained_onnx(source)
    try:
        key = (
            digest((hashlib.sha256(data).digest(), request, importlib.metadata.version("onnx")))
            if data
            else None
        )
    except (Opaque, importlib.metadata.PackageNotFoundError):
        key = None
    if key is None:
        return frontend.read(source, *request)

    def parse() -> Model:
        import onnx

        return frontend.read(onnx.load_model_from_string(data), *request)

    def encode(model: Model) -> dict[str, manifest.Chunks] | None:
        if not isinstance(model.specialize, KnownSource):  # The file changed while it was read.
            return None
        parameters = [asdict(it) | {"dtype": it.dtype.value} for it in model.parameters]
        return {
            _SIGNATURE: [json.dumps([model.name, parameters, model.results, model.layers]).encode()]
        }

    def decode(parts: Mapping[str, bytes]) -> Model:
        name, entries, results, layers = json.loads(parts[_SIGNATURE])
        typed = [it | {"dtype": DType(it["dtype"]), "shape": tuple(it["shape"])} for it in entries]
        parameters = tuple(Parameter(**it) for it in typed)
        return Model(name, parameters, KnownSource(key, parse), tuple(results), tuple(layers))

    def read_now() -> Model:
        model = frontend.read(source, *request)
        is_unchanged = _self_contained_onnx(source) == data
        return replace(model, specialize=KnownSource(key, lambda: model)) if is_unchanged else model

    return _remembered(key, read_now, encode, decode)


def bundle(request: object, build: Callable[[], Bundle]) -> Bundle:
    """What `build` gives, which must depend only on `request`.

    A request that holds a function bypasses the cache.
    """
    try:
        key = digest((request, spirv.tool_digests()))
    except Opaque:
        return build()
    return _remembered(key, build, manifest.to_parts, manifest.from_parts)


def _self_contained_onnx(source: frontend.Source) -> bytes:
    """The file's contents; or none, if it is no ONNX file or may have external data."""
    if not isinstance(source, str | os.PathLike) or frontend.is_mlir(source):
        return b""
    try:
        data = Path(source).read_bytes() if os.path.isfile(source) else b""
    except OSError:
        return b""
    return b"" if b"location" in data else data  # The key under which a tensor names its file.


def _remembered(
    request: str,
    make: Callable[[], T],
    encode: Callable[[T], dict[str, manifest.Chunks] | None],
    decode: Callable[[Mapping[str, bytes]], T],
) -> T:
    """What `make` gives, with its warnings, from the cache if it is there."""
    key = digest((request, compiler_digest()))
    if known := cache.get(key):
        for message in json.loads(known[_WARNINGS]):
            warnings.warn(message, CompileWarning, stacklevel=1)
        return decode(known)
    try:
        with warnings.catch_warnings(record=True) as raised:
            warnings.simplefilter("always", CompileWarning)
            made = make()
    finally:
        for warning in raised:
            warnings.warn(warning.message, stacklevel=1)
    messages = [str(it.message) for it in raised if issubclass(it.category, CompileWarning)]
    if parts := encode(made):
        cache.put(key, parts | {_WARNINGS: [json.dumps(messages).encode()]})
    return made


@functools.cache
def compiler_digest() -> str:
    state = hashlib.sha256(f"{sys.version} {np.__version__}".encode())
    package = Path(iree_spv.__file__).parent
    for root, pattern in ((package, "*.py"), (launch_configs_directory(), "*.json")):
        for path in sorted(root.rglob(pattern)):
            state.update(bytes(path.relative_to(root)))
            state.update(hashlib.sha256(path.read_bytes()).digest())
    return state.hexdigest()
