"""Compiles convolution layers and CNNs to SPIR-V and runs them on Vulkan.

`__all__` is the public interface. Its names are imported on first use, so that each command pays
only for the parts that it needs.
"""

from importlib import import_module
from typing import TYPE_CHECKING

from iree_spv.errors import CompileWarning, Error

if TYPE_CHECKING:
    from iree_spv import ops
    from iree_spv.api import Program, compile, load
    from iree_spv.api.analysis import classify_loops
    from iree_spv.frontend.pixels import Image
    from iree_spv.rewrites import ConvolutionShape
    from iree_spv.runtime import Device, DeviceArray, list_devices, open_device
    from iree_spv.sizes import Dim
    from iree_spv.strategy import CodegenStrategy
    from iree_spv.tuning.session import tune

__all__ = [
    "CodegenStrategy",
    "CompileWarning",
    "ConvolutionShape",
    "Device",
    "DeviceArray",
    "Dim",
    "Error",
    "Image",
    "Program",
    "classify_loops",
    "compile",
    "list_devices",
    "load",
    "open_device",
    "ops",
    "tune",
]

_HOMES = {
    "CodegenStrategy": "strategy",
    "ConvolutionShape": "rewrites",
    "Device": "runtime",
    "DeviceArray": "runtime",
    "Dim": "sizes",
    "Image": "frontend.pixels",
    "Program": "api",
    "classify_loops": "api.analysis",
    "compile": "api",
    "list_devices": "runtime",
    "load": "api",
    "open_device": "runtime",
    "tune": "tuning.session",
}
_MODULES = ("onnx_backend", "ops")

if not TYPE_CHECKING:  # A type checker that saw this would accept any misspelt name.

    def __getattr__(name):
        if name in _MODULES:
            return import_module(f"{__name__}.{name}")
        if name in _HOMES:
            return getattr(import_module(f"{__name__}.{_HOMES[name]}"), name)
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")


def __dir__() -> list[str]:
    return sorted({*globals(), *__all__})
