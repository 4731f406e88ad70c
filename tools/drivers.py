"""The software Vulkan drivers of this machine: the system's, and those that set-up put in .deps."""

from __future__ import annotations

import ctypes
from pathlib import Path

ROOT = Path(__file__).resolve().parent.parent
DEBIAN = ROOT / ".deps" / "debian"  # Debian packages, unpacked where there is no root.
MESA = ROOT / ".deps" / "mesa"  # conda-forge's lavapipe, spirv-tools and validation layer.

_LAVAPIPE = "share/vulkan/icd.d/lvp_icd*.json"
_SWIFTSHADER = "lib/chromium/vk_swiftshader_icd.json"
_PLACES = {
    "swiftshader": ((Path("/usr"), DEBIAN / "usr"), _SWIFTSHADER),
    "lavapipe-system": ((Path("/usr"), DEBIAN / "usr"), _LAVAPIPE),
    "lavapipe": ((MESA,), _LAVAPIPE),
}
NAMES = tuple(_PLACES)


def find(name: str) -> Path | None:
    """The ICD file of a driver in `NAMES`, if it is installed."""
    prefixes, pattern = _PLACES[name]
    return next((path for prefix in prefixes for path in sorted(prefix.glob(pattern))), None)


def preload() -> None:
    """Let all drivers share a process: conda-forge's fails once Debian's older libxcb is loaded."""
    for library in MESA.glob("lib/libvulkan_lvp.so"):
        ctypes.CDLL(str(library))


def validation_settings(name: str) -> dict[str, str]:
    """The environment in which a process uses a driver under the layer's synchronization checks."""
    settings = {"VK_INSTANCE_LAYERS": "VK_LAYER_KHRONOS_validation"}
    if name != "lavapipe":
        feature = "VK_VALIDATION_FEATURE_ENABLE_SYNCHRONIZATION_VALIDATION_EXT"
        return settings | {"VK_LAYER_ENABLES": feature}
    return settings | {  # Debian's layer does not know cooperative matrices.
        "VK_LAYER_PATH": str(MESA / "share/vulkan/explicit_layer.d"),
        "LD_LIBRARY_PATH": str(MESA / "lib"),
        "VK_LAYER_VALIDATE_SYNC": "1",
        "VK_LAYER_SYNCVAL_SHADER_ACCESSES_HEURISTIC": "1",
    }
