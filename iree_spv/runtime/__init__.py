"""Runs bundles on Vulkan devices. Importing it needs no loader and no driver."""

from iree_spv.runtime.array import DeviceArray
from iree_spv.runtime.device import Device, open_device
from iree_spv.runtime.drivers import list_devices
from iree_spv.runtime.executable import Executable
from iree_spv.runtime.patched import PatchedExecutable
from iree_spv.runtime.physical import DeviceInfo
from iree_spv.runtime.variants import variant_for
from iree_spv.runtime.vk import loader_path

__all__ = [
    "Device",
    "DeviceArray",
    "DeviceInfo",
    "Executable",
    "PatchedExecutable",
    "list_devices",
    "loader_path",
    "open_device",
    "variant_for",
]
