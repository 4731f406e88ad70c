"""The Vulkan drivers of this machine: the system's, and those that set-up put in .deps."""

from __future__ import annotations

import ctypes
import os
import re
import sys
from dataclasses import dataclass, field
from pathlib import Path

ROOT = Path(__file__).resolve().parent.parent
DEBIAN = ROOT / ".deps" / "debian"  # Debian packages, unpacked where there is no root.
MESA = ROOT / ".deps" / "mesa"  # conda-forge's lavapipe, spirv-tools and validation layer.
GPU_DRIVERS = ROOT / ".deps" / "gpu-drivers"  # Mesa's, with the libraries of their Debian.

_LAVAPIPE = "share/vulkan/icd.d/lvp_icd*.json"
_SWIFTSHADER = "lib/chromium/vk_swiftshader_icd.json"
_PLACES = {
    "swiftshader": ((Path("/usr"), DEBIAN / "usr"), _SWIFTSHADER),
    "lavapipe-system": ((Path("/usr"), DEBIAN / "usr"), _LAVAPIPE),
    "lavapipe": ((MESA,), _LAVAPIPE),
}
NAMES = tuple(_PLACES)  # The software drivers.
_VALIDATION = {
    "VK_INSTANCE_LAYERS": "VK_LAYER_KHRONOS_validation",
    "VK_LAYER_VALIDATE_SYNC": "1",
    "VK_LAYER_SYNCVAL_SHADER_ACCESSES_HEURISTIC": "1",
}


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
    if name != "lavapipe":
        return {
            "VK_INSTANCE_LAYERS": _VALIDATION["VK_INSTANCE_LAYERS"],
            "VK_LAYER_ENABLES": "VK_VALIDATION_FEATURE_ENABLE_SYNCHRONIZATION_VALIDATION_EXT",
        }
    return _VALIDATION | {  # Debian's layer does not know cooperative matrices.
        "VK_LAYER_PATH": str(MESA / "share/vulkan/explicit_layer.d"),
        "LD_LIBRARY_PATH": str(MESA / "lib"),
    }


@dataclass(frozen=True)
class Chip:
    """A GPU that a shim feigns, by answering the calls that Mesa's driver makes to the kernel.

    The driver opens it, compiles shaders for it and accepts submissions. Nothing executes.
    """

    target: str  # Its profile.
    shim: str
    driver: str
    settings: dict[str, str] = field(default_factory=dict)  # They tell the shim which chip.

    def python(self, validate: bool = False) -> tuple[list[str], dict[str, str]]:
        return self.program(sys.executable, validate)

    def program(self, path: str, validate: bool = False) -> tuple[list[str], dict[str, str]]:
        """The command and the environment that start a program with the chip as its device."""
        libraries, share = GPU_DRIVERS / "usr/lib/x86_64-linux-gnu", GPU_DRIVERS / "usr/share"
        # The drivers need their own C library, so its dynamic linker starts the program.
        command = [str(libraries / "ld-linux-x86-64.so.2"), "--library-path", str(libraries)]
        command += ["--preload", f"lib{self.shim}_noop_drm_shim.so", path]
        environment = os.environ | self.settings
        environment["VK_DRIVER_FILES"] = str(share / f"vulkan/icd.d/{self.driver}_icd.json")
        environment["MESA_SHADER_CACHE_DISABLE"] = "true"  # A cached shader has no listings.
        if validate:
            environment["VK_LAYER_PATH"] = str(share / "vulkan/explicit_layer.d")
            environment |= _VALIDATION
        return command, environment


CHIPS = {
    "turing": Chip("nvidia-ampere", "nouveau", "nouveau", {"NOUVEAU_CHIPSET": "162"}),
    "ampere": Chip("nvidia-ampere", "nouveau", "nouveau", {"NOUVEAU_CHIPSET": "172"}),
    **{
        name: Chip("amd-rdna3", "amdgpu", "radeon", {"AMDGPU_GPU_ID": name})
        for name in ("polaris10", "vangogh", "navi21", "navi31", "gfx1201")
    },
    **{
        f"adreno{model}": Chip("qualcomm-adreno", "freedreno", "freedreno", {"FD_GPU_ID": model})
        for model in ("630", "660", "740")
    },
    "m1": Chip("apple-m", "asahi", "asahi"),
}
ONE_PER_DRIVER = ("ampere", "navi31", "adreno740", "m1")
# This release of the layer overlooks that a pipeline requires subgroups of 32, and not AMD's 64.
FALSE_ALARM = re.compile(r".*-module-08987 .*\n.*not a multiple of subgroupSize \(64\).*\n.*")
