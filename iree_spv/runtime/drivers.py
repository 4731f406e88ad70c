"""Finds the drivers and their devices, and picks the device that a user names."""

from __future__ import annotations

import contextlib
import ctypes
import json
import os
import re
import threading
from collections.abc import Iterable, Iterator, Sequence
from pathlib import Path

from iree_spv.errors import DeviceError
from iree_spv.runtime import vk
from iree_spv.runtime.physical import KINDS, DeviceInfo, PhysicalDevice, Queries

_DRIVER_VARIABLES = ("VK_DRIVER_FILES", "VK_ICD_FILENAMES")  # Older loaders know only the second.
_API_VERSION = 1 << 22 | 3 << 12
_NO_DRIVER = (-3, -9)  # What the loader returns when no driver starts, or none has a device.
_SYSTEM_FOLDERS = ("/etc/vulkan/icd.d", "/usr/share/vulkan/icd.d")
# Some container runtimes mount NVIDIA's driver here, where neither the loader nor EGL looks.
_NVIDIA_DRIVER = Path("/usr/local/nvidia/share/vulkan/icd.d/nvidia_icd.json")
_NVIDIA_EGL = Path("/usr/local/nvidia/share/glvnd/egl_vendor.d/10_nvidia.json")

_lock = threading.Lock()
_devices: dict[str, list[PhysicalDevice]] = {}  # By driver files; "" for the system's drivers.


def list_devices(*, remote: str | Sequence[str] | None = None) -> list[DeviceInfo]:
    """Every usable device, the best first. A device's position is its index.

    With `remote`, they are those of the agent that this command starts.
    """
    if remote is not None:
        from iree_spv.runtime.remote.device import list_remote

        return list_remote(remote)
    return [device.info for device in _visible_devices()]


def select(selector: int | str | os.PathLike[str] | None) -> PhysicalDevice:
    """The best device, or one by index, by part of its name, or by its driver's ICD file."""
    wanted = "0" if selector is None else str(selector)
    if wanted.endswith(".json"):
        if not os.path.isfile(wanted):
            raise DeviceError(f"no driver file {wanted!r}: give the path of an ICD's JSON file")
        return _named_devices(os.path.abspath(wanted), "")[0]
    return pick(_visible_devices(), selector)


def pick(
    devices: list[PhysicalDevice], selector: int | str | os.PathLike[str] | None
) -> PhysicalDevice:
    wanted = "0" if selector is None else str(selector)
    for index, device in enumerate(devices):
        name = device.info.name.lower().replace("llvmpipe", "llvmpipe lavapipe")
        named = wanted.lower() in name or wanted.lower() in device.info.name.lower()
        # A number beyond any index may well be part of a name, such as 4090.
        if wanted == str(index) or (named and not (wanted.isdigit() and len(wanted) < 3)):
            return device
    choices = "; ".join(f"{index}: {device.info.name}" for index, device in enumerate(devices))
    raise DeviceError(f"no device matches {wanted!r}: give an index or part of a name ({choices})")


def origin(device: PhysicalDevice) -> tuple[str, str]:
    """The driver files (none for the system's) and the selector that find it in another process."""
    files = next(files for files, devices in _devices.items() if device in devices)
    return files, str((_devices[files] if files else _system_devices()).index(device))


def environment(files: str) -> dict[str, str]:
    """The variables under which any Vulkan program finds these driver files."""
    settings = dict.fromkeys(_DRIVER_VARIABLES, files) if files else {}
    if files == str(_NVIDIA_DRIVER) and _NVIDIA_EGL.is_file():
        settings["__EGL_VENDOR_LIBRARY_FILENAMES"] = str(_NVIDIA_EGL)
    return settings


def _visible_devices() -> list[PhysicalDevice]:
    for variable in _DRIVER_VARIABLES:
        if files := os.environ.get(variable):
            return _named_devices(files, f"{variable}=")
    return _system_devices()


def _named_devices(files: str, variable: str) -> list[PhysicalDevice]:
    if devices := _devices_of(files):
        return devices
    faults = _load_faults(map(Path, files.split(os.pathsep)))
    remedy = "name a working driver's ICD file, or none"
    # A process holds one library of each name, and the first driver to need it chose which.
    if any(_devices.values()) and re.search("undefined symbol|version `", faults):
        remedy = (
            "a driver that was opened earlier may have loaded older libraries than this one's own. "
            "Open this one first, or start the process with VK_DRIVER_FILES set to it"
        )
    raise DeviceError(
        f"no driver in {variable}{files!r} has a device for Vulkan 1.1 or later{faults}: {remedy}"
    )


def _system_devices() -> list[PhysicalDevice]:
    """A driver whose file lies outside the loader's search path gets an instance of its own."""
    devices = _devices_of("")
    hidden = {_NVIDIA_DRIVER: "nvidia-ampere"}
    hidden |= {it / "vk_swiftshader_icd.json": "swiftshader" for it in vk.chromium_directories()}
    for manifest, profile in hidden.items():
        if manifest.is_file() and all(device.info.target.name != profile for device in devices):
            devices = devices + _devices_of(str(manifest))
    if not devices:
        known = [file for folder in _SYSTEM_FOLDERS for file in sorted(Path(folder).glob("*.json"))]
        faults = _load_faults([*known, *filter(Path.is_file, hidden)])
        raise DeviceError(
            f"no driver has a device for Vulkan 1.1 or later{faults}: {vk.INSTALL_DRIVER}"
        )
    return sorted(devices, key=rank)


def rank(device: PhysicalDevice) -> tuple[int, bool]:
    return KINDS.index(device.info.kind), device.info.target.name != "swiftshader"


def _load_faults(manifests: Iterable[Path]) -> str:
    """Why these drivers do not load, in brackets. The loader keeps that to itself."""
    faults = []
    for manifest in manifests:
        try:
            library = json.loads(manifest.read_bytes())["ICD"]["library_path"]
            ctypes.CDLL(str(manifest.parent / library) if os.path.dirname(library) else library)
        except OSError as error:
            faults.append(f"{manifest.name}: {error.strerror or error}")
        except (ValueError, LookupError, TypeError, RecursionError):
            faults.append(f"{manifest.name} is not an ICD file")
    return f" ({'; '.join(faults)})" if faults else ""


def _devices_of(files: str) -> list[PhysicalDevice]:
    """Instances last as long as the process: not every driver survives being unloaded."""
    vk.check_process()
    settings = environment(files)
    if not os.environ.keys() & {"MESA_VK_DEVICE_SELECT", "DRI_PRIME"}:
        settings["NODEVICE_SELECT"] = "1"  # Mesa's layer complains on machines with no display.
    with _lock:
        if files not in _devices:
            instance, handles = None, []
            try:
                with _environment(settings):
                    instance = _create_instance()
                    handles = vk.get_all("VkPhysicalDevice", "vkEnumeratePhysicalDevices", instance)
            except vk.VulkanError as error:
                if error.result not in _NO_DRIVER:
                    raise
            if instance is None:
                return []
            usable = (it for it in handles if Queries(instance, it).is_usable())
            _devices[files] = sorted((PhysicalDevice(instance, it) for it in usable), key=rank)
        return _devices[files]


def _create_instance() -> vk.Handle:
    offered = vk.get_all("VkExtensionProperties", "vkEnumerateInstanceExtensionProperties", None)
    portability = "VK_KHR_portability_enumeration"  # Without it the loader hides MoltenVK.
    extensions = [portability] * any(vk.text(it.extensionName) == portability for it in offered)
    info = vk.struct(
        "VkInstanceCreateInfo",
        flags=vk.INSTANCE_CREATE_ENUMERATE_PORTABILITY_BIT_KHR if extensions else 0,
        pApplicationInfo=vk.struct(
            "VkApplicationInfo", pEngineName="iree_spv", apiVersion=_API_VERSION
        ),
        enabledExtensionCount=len(extensions),
        ppEnabledExtensionNames=extensions,
    )
    return vk.get("VkInstance", "vkCreateInstance", info, None)


@contextlib.contextmanager
def _environment(settings: dict[str, str]) -> Iterator[None]:
    """The environment is the one way to name a driver that every loader understands."""
    before = {name: os.environ[name] for name in settings if name in os.environ}
    os.environ.update(settings)
    try:
        yield
    finally:
        for name in settings:
            del os.environ[name]
        os.environ.update(before)
