"""Finds the drivers and their devices, and picks the device that a user names."""

from __future__ import annotations

import contextlib
import os
import threading
from collections.abc import Iterator
from pathlib import Path

from iree_spv.errors import DeviceError
from iree_spv.runtime import vk
from iree_spv.runtime.physical import KINDS, DeviceInfo, PhysicalDevice

_DRIVER_VARIABLES = ("VK_DRIVER_FILES", "VK_ICD_FILENAMES")  # Older loaders know only the second.
_API_VERSION = 1 << 22 | 3 << 12
_NO_DRIVER = (-3, -9)  # What the loader returns when no driver starts, or none has a device.

_lock = threading.Lock()
_devices: dict[str, list[PhysicalDevice]] = {}  # By driver files; "" for the system's drivers.


def list_devices() -> list[DeviceInfo]:
    """Every usable device, the best first. A device's position is its index."""
    return [device.info for device in _visible_devices()]


def select(selector: int | str | os.PathLike[str] | None) -> PhysicalDevice:
    """The best device, or one by index, by part of its name, or by its driver's ICD file."""
    wanted = "0" if selector is None else str(selector)
    if wanted.endswith(".json"):
        if not os.path.isfile(wanted):
            raise DeviceError(f"no driver file {wanted!r}: give the path of an ICD's JSON file")
        return _ranked(_devices_of(os.path.abspath(wanted)), f" in {wanted!r}")[0]
    devices = _visible_devices()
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
    if not files and device.info.kind == "software":  # SwiftShader may come before it.
        return files, device.info.name
    return files, str(_ranked(_devices[files], "").index(device))


def _visible_devices() -> list[PhysicalDevice]:
    for variable in _DRIVER_VARIABLES:
        if files := os.environ.get(variable):
            return _ranked(_devices_of(files), f" in {variable}={files!r}")
    devices = _devices_of("")
    # SwiftShader's file lies outside the loader's search path, so it gets an instance of its own.
    manifests = [directory / "vk_swiftshader_icd.json" for directory in vk.chromium_directories()]
    for manifest in filter(Path.is_file, manifests):
        if not any(device.info.target.name == "swiftshader" for device in devices):
            devices = devices + _devices_of(str(manifest))
    return _ranked(devices, "")


def _ranked(devices: list[PhysicalDevice], where: str) -> list[PhysicalDevice]:
    if not devices:
        remedy = "name a working driver's ICD file, or none" if where else vk.INSTALL_DRIVER
        raise DeviceError(f"no driver{where} has a device for Vulkan 1.1 or later: {remedy}")
    return sorted(
        devices, key=lambda it: (KINDS.index(it.info.kind), it.info.target.name != "swiftshader")
    )


def _devices_of(files: str) -> list[PhysicalDevice]:
    """Instances last as long as the process: not every driver survives being unloaded."""
    settings = dict.fromkeys(_DRIVER_VARIABLES, files) if files else {}
    if not os.environ.keys() & {"MESA_VK_DEVICE_SELECT", "DRI_PRIME"}:
        settings["NODEVICE_SELECT"] = "1"  # Mesa's layer complains on machines with no display.
    with _lock:
        if files not in _devices:
            try:
                with _environment(settings):
                    instance = _create_instance()
                    handles = vk.get_all("VkPhysicalDevice", "vkEnumeratePhysicalDevices", instance)
            except vk.VulkanError as error:
                if error.result not in _NO_DRIVER:
                    raise
                return []
            usable = filter(PhysicalDevice.is_usable, handles)
            _devices[files] = [PhysicalDevice(instance, handle) for handle in usable]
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
