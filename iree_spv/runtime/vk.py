"""Vulkan's C interface, loaded at first use. `vk.NAME` is the constant `VK_NAME`.

Only the declarations of the `vulkan` package are used. Its own wrappers let memory that a
structure points to be freed, raise for results that are not errors, and find neither Homebrew's
loader nor Android's.
"""

from __future__ import annotations

import ctypes
import functools
import importlib.machinery
import importlib.util
import os
import sys
from pathlib import Path
from typing import Any, TypeAlias

from iree_spv.errors import DeviceError

Handle: TypeAlias = Any  # A Vulkan object, or a pointer to a structure.

INSTALL_DRIVER = (
    "install your GPU's Vulkan driver, or a software one: on Debian `apt-get install "
    "chromium-common` (SwiftShader), elsewhere Mesa's (`apt-get install mesa-vulkan-drivers`)"
)
_FREE_MEMORY = "close other programs or use a smaller batch"
_FAILURES = {
    -1: f"out of host memory: {_FREE_MEMORY}",
    -2: f"out of device memory: {_FREE_MEMORY}",
    -3: "the driver could not start: check its installation with `vulkaninfo`",
    -4: "the device was lost, because its driver crashed or a dispatch outlasted the system's "
    "watchdog: load the program again, with a smaller batch if it happens again",
    -5: f"out of address space: {_FREE_MEMORY}",
    -6: "a layer that the environment names is missing: install it or unset VK_INSTANCE_LAYERS",
    -9: f"no Vulkan driver was found: {INSTALL_DRIVER}",
    -10: "the driver holds too many objects: close the programs that you no longer need",
}


class VulkanError(DeviceError):
    """A call that returned a negative VkResult."""

    result = 0


def _declarations() -> Any:
    """The package's cffi module alone: importing the package would fail without a loader."""
    package = importlib.util.find_spec("vulkan")
    folders = package.submodule_search_locations if package else None
    spec = importlib.machinery.PathFinder.find_spec("_vulkancache", folders or [])
    if not (spec and spec.loader):
        raise ModuleNotFoundError("iree_spv needs the package vulkan 1.3: `pip install vulkan`")
    module = importlib.util.module_from_spec(spec)
    spec.loader.exec_module(module)
    return module.ffi


ffi = _declarations()


def chromium_directories() -> list[Path]:
    """Where Debian's chromium-common keeps SwiftShader and a loader, installed or unpacked."""
    roots = [Path("/"), Path(sys.prefix, "chromium-common"), Path(sys.prefix, "vulkan")]
    return [root / "usr/lib/chromium" for root in roots]


def _loader_candidates() -> list[str]:
    names = ["libvulkan.so.1", "libvulkan.so", "vulkan-1.dll", "libvulkan.1.dylib"]
    macos = [Path(prefix, "lib/libvulkan.1.dylib") for prefix in ("/opt/homebrew", "/usr/local")]
    unpacked = sorted(Path(sys.prefix, "vulkan").glob("usr/lib/*-linux-*/libvulkan.so.1"))
    copies = [directory / "libvulkan.so.1" for directory in chromium_directories()]
    return [*names, *map(str, macos + unpacked + copies)]


@functools.cache
def _loader() -> tuple[str, Any, int]:
    """Its path, its functions, and the process that loaded it."""
    for candidate in _loader_candidates():
        try:
            ctypes.CDLL(candidate)  # Never unloaded, though work may be running at the exit.
            return candidate, ffi.dlopen(candidate), os.getpid()
        except OSError:
            continue
    raise DeviceError(
        "no Vulkan loader was found: install one (`apt-get install libvulkan1`, or the Vulkan SDK "
        "on macOS), or name a target to compile without a device"
    )


def loader_path() -> str:
    """Loads the Vulkan loader, the system's if there is one, and tells which it was."""
    return _loader()[0]


def forked() -> bool:
    """Whether the drivers' state is a parent process's. Their threads did not come along."""
    return _loader()[2] != os.getpid()


def check_process() -> None:
    if forked():
        raise DeviceError(
            "Vulkan was in use before this process forked, which no driver survives: "
            'start worker processes with the "spawn" method'
        )


def __getattr__(name: str) -> Any:
    globals()[name] = ffi.integer_const(f"VK_{name}")
    return globals()[name]


def check(result: int | None, function: str) -> int:
    if result is None or result >= 0:
        return result or 0
    cause = _FAILURES.get(result, f"error {result}: update the driver or choose another device")
    error = VulkanError(f"{function}: {cause}")
    error.result = result
    raise error


def call(function: str, *arguments: Any) -> int:
    """Calls `function`, with None for a null pointer, and gives its result unless it failed."""
    given = [ffi.NULL if argument is None else argument for argument in arguments]
    return check(getattr(_loader()[1], function)(*given), function)


def call_extension(instance: Handle, function: str, *arguments: Any) -> int:
    """Like `call`, for a function that the loader does not export."""
    address = _loader()[1].vkGetInstanceProcAddr(instance, function.encode())
    return check(ffi.cast(f"PFN_{function}", address)(*arguments), function)


def get(type_name: str, function: str, *arguments: Any) -> Any:
    """The value that `function` writes through its last argument."""
    result = ffi.new(f"{type_name} *")
    call(function, *arguments, result)
    return result[0]


def get_all(type_name: str, function: str, *arguments: Any) -> Any:
    """The array that `function` fills. Its elements are valid for as long as it is held."""
    count = ffi.new("uint32_t *")
    call(function, *arguments, count, None)
    results = ffi.new(f"{type_name}[]", count[0])
    call(function, *arguments, count, results)
    return results


def get_all_extension(type_name: str, instance: Handle, function: str, *arguments: Any) -> Any:
    """Like `get_all`, for an extension's function that fills structures which have an sType."""
    count = ffi.new("uint32_t *")
    call_extension(instance, function, *arguments, count, ffi.NULL)
    results = ffi.new(f"{type_name}[]", [_layout(type_name)[1]] * count[0])
    call_extension(instance, function, *arguments, count, results)
    return results


def text(characters: Any) -> str:
    return str(ffi.string(characters).decode(errors="replace"))


@functools.cache
def _structure_types() -> dict[str, int]:
    """Each sType by its structure's name, in upper case."""
    values = ffi.typeof("VkStructureType").relements
    return {name.replace("_STRUCTURE_TYPE", "").replace("_", ""): values[name] for name in values}


@functools.cache
def _layout(type_name: str) -> tuple[dict[str, Any], dict[str, int]]:
    types = {name: field.type for name, field in ffi.typeof(type_name).fields}
    return types, {"sType": _structure_types()[type_name.upper()]} if "sType" in types else {}


def struct(type_name: str, **fields: Any) -> Handle:
    """A pointer to a new structure, with its sType set, that keeps alive all it points to.

    A field takes a number, a handle, a string, another structure, or a list of those.
    """
    types, initial = _layout(type_name)
    kept: list[Any] = []

    def convert(value: Any, to: Any) -> Any:
        if isinstance(value, str):
            value = ffi.new("char[]", value.encode())
        elif isinstance(value, list):
            items = [convert(item, to.item) for item in value]
            value = ffi.new(ffi.getctype(to.item, "[]"), items)
        kept.append(value)
        return value[0] if to.kind == "struct" else value

    given = {name: convert(item, types[name]) for name, item in fields.items() if item is not None}
    return ffi.gc(ffi.new(f"{type_name} *", initial | given), lambda _: kept.clear())
