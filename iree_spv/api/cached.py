"""The compile cache: a bundle and its warnings, keyed by all that the compiler is given.

The key is made from the graph, not the source file, so it covers weights in other files and every
option of the front ends. It also covers this package's own files and the tools.
"""

from __future__ import annotations

import functools
import hashlib
import json
import sys
import warnings
from dataclasses import replace
from pathlib import Path

import numpy as np

import iree_spv
from iree_spv import cache, compiler, spirv
from iree_spv.api.digest import Opaque, digest
from iree_spv.bundle import manifest
from iree_spv.bundle.model import Bundle
from iree_spv.choose.tuned import user_files
from iree_spv.errors import CompileWarning
from iree_spv.ir.graph import Graph
from iree_spv.target import Target, launch_configs_directory

_WARNINGS = "warnings.json"


def compile_graph(graph: Graph, target: Target, options: compiler.Options) -> Bundle:
    """As `compiler.compile_graph`. Options that hold a function bypass the cache."""
    if options.configs:  # Read once, so that the key and the compiler see the same entries.
        options = replace(options, configs=user_files(options.configs))
    try:
        given = (graph, target, replace(options, progress=None))
        key = digest((*given, _compiler_digest(), spirv.tool_digests()))
    except Opaque:
        return compiler.compile_graph(graph, target, options)
    if parts := cache.get(key):
        for message in json.loads(parts[_WARNINGS]):
            warnings.warn(message, CompileWarning, stacklevel=1)
        return manifest.from_parts(parts)
    try:
        with warnings.catch_warnings(record=True) as raised:
            warnings.simplefilter("always", CompileWarning)
            bundle = compiler.compile_graph(graph, target, options)
    finally:
        for warning in raised:
            warnings.warn(warning.message, stacklevel=1)
    messages = [str(it.message) for it in raised if issubclass(it.category, CompileWarning)]
    cache.put(key, manifest.to_parts(bundle) | {_WARNINGS: [json.dumps(messages).encode()]})
    return bundle


@functools.cache
def _compiler_digest() -> str:
    state = hashlib.sha256(f"{sys.version} {np.__version__}".encode())
    package = Path(iree_spv.__file__).parent
    for root, pattern in ((package, "*.py"), (launch_configs_directory(), "*.json")):
        for path in sorted(root.rglob(pattern)):
            state.update(bytes(path.relative_to(root)))
            state.update(hashlib.sha256(path.read_bytes()).digest())
    return state.hexdigest()
