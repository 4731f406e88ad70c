"""Runs the programs of spirv-tools. They talk through pipes, so any thread may call at any time."""

from __future__ import annotations

import contextlib
import hashlib
import os
import re
import shutil
import subprocess
import sys
from functools import cache
from pathlib import Path
from subprocess import PIPE

from iree_spv.errors import ToolError

_ENVIRONMENT = ("--target-env", "vulkan1.1")
INSTALL_TOOLS = (
    "install spirv-tools 2023.4 or later: on Debian with iree_spv's tools/install-spirv-tools, "
    "elsewhere with `sudo apt-get install spirv-tools`, `brew install spirv-tools` "
    "or `conda install -c conda-forge spirv-tools`"
)
_MATRIX_PROBE = """
OpCapability Shader
OpCapability VulkanMemoryModel
OpCapability CooperativeMatrixKHR
OpExtension "SPV_KHR_vulkan_memory_model"
OpExtension "SPV_KHR_cooperative_matrix"
OpMemoryModel Logical Vulkan
OpEntryPoint GLCompute %main "main"
OpExecutionMode %main LocalSize 32 1 1
%void = OpTypeVoid
%signature = OpTypeFunction %void
%main = OpFunction %void None %signature
%entry = OpLabel
OpReturn
OpFunctionEnd
"""


def assemble(text: str) -> bytes:
    """The binary module for this assembly, validated for Vulkan 1.1."""
    binary = _run("spirv-as", *_ENVIRONMENT, "-o", "-", "-", data=text.encode(errors="replace"))
    validate(binary)
    return binary


def validate(binary: bytes) -> None:
    """Raise a ToolError unless the module is valid for Vulkan 1.1."""
    _run("spirv-val", *_ENVIRONMENT, "-", data=binary)


def tool_versions() -> dict[str, str | None]:
    """The version of each program that compiling needs; None for one that does not run."""
    return {name: _version(name) for name in ("spirv-as", "spirv-val")}


def tool_digests() -> list[str]:
    """What tells one build of the programs from another."""
    return [_digest(name, _find(name)) for name in ("spirv-as", "spirv-val")]


@cache
def _digest(name: str, path: str | None) -> str:
    """The version counts too: the program may be a script, or keep its code in a library."""
    try:
        return hashlib.sha256(_run(name, "--version") + Path(path or "").read_bytes()).hexdigest()
    except (ToolError, OSError):
        return "unusable"


def supports_cooperative_matrix() -> bool:
    """Whether the installed tools know SPV_KHR_cooperative_matrix."""
    return _accepts_matrices(_find("spirv-as"), _find("spirv-val"))


@cache
def _accepts_matrices(*paths: str | None) -> bool:
    """The paths only key the cache: another PATH may hold other versions."""
    try:
        assemble(_MATRIX_PROBE)
    except ToolError:
        return False
    return True


def _version(name: str) -> str | None:
    try:
        banner = _run(name, "--version").decode(errors="replace")
    except ToolError:
        return None
    found = re.search(r"SPIRV-Tools v?(\d[\w.-]*)", banner)
    return found[1] if found else "unknown"


def _find(name: str) -> str | None:
    """On PATH, or in this Python's environment. A virtual one comes first, as if activated."""
    own = [str(Path(sys.executable).parent), str(Path(sys.prefix, "bin"))]
    folders = (
        own + os.get_exec_path() if sys.prefix != sys.base_prefix else os.get_exec_path() + own
    )
    return shutil.which(name, path=os.pathsep.join(folders))


def _run(name: str, *arguments: str, data: bytes = b"") -> bytes:
    path = _find(name)
    if path is None:
        raise ToolError(f"{name} was not found; {INSTALL_TOOLS}")
    try:
        done = _piped([path, *arguments], data)
    except OSError as error:
        raise ToolError(f"{path} does not start ({error.strerror}); {INSTALL_TOOLS}") from error
    if done.returncode:
        reason = (done.stderr or done.stdout).decode(errors="replace").strip()[:2000]
        raise ToolError(f"{name} rejected the shader: {reason or f'status {done.returncode}'}")
    return done.stdout


def _piped(command: list[str], data: bytes) -> subprocess.CompletedProcess[bytes]:
    """As `subprocess.run`, which would wait its turn in Python again after every 4 kB of input.

    The tools read all of their input before they write anything.
    """
    with subprocess.Popen(command, stdin=PIPE, stdout=PIPE, stderr=PIPE) as process:
        assert process.stdin
        with contextlib.suppress(BrokenPipeError):
            process.stdin.write(data)
        output, errors = process.communicate(b"")
    return subprocess.CompletedProcess(command, process.returncode, output, errors)
