"""Vulkan's C interface, loaded at first use. `vk.NAME` is the constant `VK_NAME`.

Only the declarations of the `vulkan` package are used. Its own wrappers let memory that a
structure points to be freed, and raise for results that are not errors.
"""

from __future__ import annotations

import ctypes
import functools
import importlib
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


def chromium_directories() -> list[Path]:
    """Where Debian's chromium-common keeps SwiftShader and a loader, installed or unpacked."""
    roots = [Path("/"), Path(sys.prefix, "chromium-common"), Path(sys.prefix, "vulkan")]
    return [root / "usr/lib/chromium" for root in roots]


def _loader_candidates() -> list[str]:
    unpacked = sorted(Path(sys.prefix, "vulkan").glob("usr/lib/*-linux-*/libvulkan.so.1"))
    copies = [directory / "libvulkan.so.1" for directory in chromium_directories()]
    return ["libvulkan.so.1", "vulkan-1.dll", "libvulkan.dylib", *map(str, unpacked + copies)]


@functools.cache
def loader_path() -> str:
    """Loads the Vulkan loader, the system's if there is one, and tells which it was."""
    for candidate in _loader_candidates():
        try:
            ctypes.CDLL(candidate)  # The binding then finds it, loaded, under its short name.
        except OSError:
            continue
        return candidate
    raise DeviceError(
        "no Vulkan loader was found: install one (`apt-get install libvulkan1`, or the Vulkan SDK "
        "on macOS), or name a target to compile without a device"
    )


@functools.cache
def _binding() -> Any:
    loader_path()
    return importlib.import_module("vulkan")


def __getattr__(name: str) -> Any:
    if name.startswith("__"):  # Tools that inspect modules must not load Vulkan.
        raise AttributeError(name)
    globals()[name] = getattr(_binding(), name if name == "ffi" else f"VK_{name}")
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
    binding = _binding()
    given = [binding.ffi.NULL if argument is None else argument for argument in arguments]
    return check(getattr(binding.lib, function)(*given), function)


def get(type_name: str, function: str, *arguments: Any) -> Any:
    """The value that `function` writes through its last argument."""
    result = _binding().ffi.new(f"{type_name} *")
    call(function, *arguments, result)
    return result[0]


def get_all(type_name: str, function: str, *arguments: Any) -> Any:
    """The array that `function` fills. Its elements are valid for as long as it is held."""
    ffi = _binding().ffi
    count = ffi.new("uint32_t *")
    call(function, *arguments, count, None)
    results = ffi.new(f"{type_name}[]", count[0])
    call(function, *arguments, count, results)
    return results


def extension_function(instance: Handle, function: str) -> Any:
    binding = _binding()
    address = binding.lib.vkGetInstanceProcAddr(instance, function.encode())
    return binding.ffi.cast(f"PFN_{function}", address)


def text(characters: Any) -> str:
    return str(_binding().ffi.string(characters).decode(errors="replace"))


@functools.cache
def _layout(type_name: str) -> tuple[dict[str, Any], dict[str, int]]:
    binding = _binding()
    types = {name: field.type for name, field in binding.ffi.typeof(type_name).fields}
    return types, {"sType": getattr(binding, type_name)().sType} if "sType" in types else {}


def struct(type_name: str, **fields: Any) -> Handle:
    """A pointer to a new structure, with its sType set, that keeps alive all it points to.

    A field takes a number, a handle, a string, another structure, or a list of those.
    """
    ffi = _binding().ffi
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
