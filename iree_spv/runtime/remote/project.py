"""The agent's CMake project: its own sources, and the core of the C library."""

from __future__ import annotations

import functools
import hashlib
import re

from iree_spv.bundle.c_package import SOURCES, named

VERSION_FILE = "agent_version.h"


@functools.cache
def _sources() -> dict[str, str]:
    own = sorted((SOURCES / "agent").iterdir())
    listed = re.findall(r"NAME\w+\.c", (SOURCES / "agent/CMakeLists.txt").read_text("utf-8"))
    paths = [*own, *sorted(SOURCES.glob("*.h")), *(SOURCES / name for name in listed)]
    return {named(it.name, "spv"): named(it.read_text("utf-8"), "spv") for it in paths}


@functools.cache
def version() -> str:
    """It changes with any of the sources, since the tables cross in the library's own layout."""
    return hashlib.sha256(repr(_sources()).encode()).hexdigest()[:12]


def files() -> dict[str, str]:
    return _sources() | {VERSION_FILE: f'#define AGENT_VERSION "{version()}"\n'}
