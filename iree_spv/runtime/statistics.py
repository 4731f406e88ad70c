"""What a driver's compiler makes of a shader, read through VK_KHR_pipeline_executable_properties.

Each driver names its statistics in its own way. The tables below map those names to registers,
spills and occupancy.
"""

from __future__ import annotations

import functools
import math
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

from iree_spv.bundle.model import DispatchCommand, Shader
from iree_spv.index import ceil_div, round_up
from iree_spv.runtime import vk
from iree_spv.runtime.device import Device
from iree_spv.runtime.lifetime import Lifetime
from iree_spv.runtime.physical import PhysicalDevice
from iree_spv.runtime.pipelines import create_layouts, create_pipeline, layout_counts

_REGISTERS = (
    "Register Count",  # NVIDIA
    "Number of GPRs",  # NVK
    "numUsedVgprs",  # AMD
    "VGPRs",  # RADV
    "Registers used",  # Turnip, which counts vectors of four
    "GPRs",  # Honeykrisp, which counts halves
)
_SPILLS = (
    "Local Memory Size",  # NVIDIA
    "Spills to memory",  # NVK
    "scratchMemUsageInBytes",  # AMD
    "Spilled VGPRs",  # RADV
    "Scratch size",  # RADV
    "STP Count",  # Turnip
    "Spills",  # Honeykrisp
    "Scratch Memory Size",  # Intel
)
# What stays resident on a core: the property that gives its limit, or else the usual limit.
_RESIDENT = {
    "Max warps/SM": ("shaderWarpsPerSM", 48),  # NVK
    "Subgroups per SIMD": ("wavefrontsPerSimd", 16),  # RADV
    "Max Waves Per Core": ("", 16),  # Turnip
    "Threads": ("", 1024),  # Honeykrisp
}
# An NVIDIA multiprocessor has four register files, from which each warp gets whole blocks.
_NVIDIA_FILES, _NVIDIA_FILE_REGISTERS, _NVIDIA_BLOCK, _WARP = 4, 16384, 256, 32


@dataclass(frozen=True)
class CompiledShader:
    """A figure is None where the driver does not give it."""

    registers: int | None  # Per invocation, in the driver's unit.
    spills: int | None  # Bytes or instructions, depending on the driver; 0 is none.
    occupancy: float | None  # The share of a core's subgroups that can be resident at once.
    statistics: Mapping[str, float]  # All of them, by the driver's names.
    listings: Mapping[str, str]  # Machine code and the driver's IRs, by name, if asked for.


def compile_shader(
    device: Device, dispatch: DispatchCommand, listings: bool = False
) -> CompiledShader | None:
    """Has the driver compile the dispatch's shader. None if it reports on no shader at all."""
    if not (flags := capture_flags(device, listings)):
        return None
    with Lifetime.temporary(device) as lifetime:
        _, layout = create_layouts(lifetime, *layout_counts(dispatch))
        job = functools.partial(create_pipeline, lifetime, dispatch.shader, layout, flags)
        (pipeline,) = lifetime.in_background([job], 1)
        return describe(device, pipeline, dispatch.shader, listings)


def capture_flags(device: Device, listings: bool = False) -> int:
    """The flags that make a pipeline fit for `describe`; 0 if the driver reports on none."""
    if device.is_remote or not device.physical.field("pipelineExecutableInfo"):
        return 0
    texts = vk.PIPELINE_CREATE_CAPTURE_INTERNAL_REPRESENTATIONS_BIT_KHR
    return int(vk.PIPELINE_CREATE_CAPTURE_STATISTICS_BIT_KHR | texts * listings)


def describe(
    device: Device, pipeline: vk.Handle, shader: Shader, listings: bool = False
) -> CompiledShader | None:
    whole = vk.struct("VkPipelineInfoKHR", pipeline=pipeline)
    if not _enumerate(device, "Properties", "Properties", whole):
        return None
    first = vk.struct("VkPipelineExecutableInfoKHR", pipeline=pipeline, executableIndex=0)
    found = _enumerate(device, "Statistics", "Statistic", first)
    statistics = {vk.text(it.name): _value(it) for it in found}
    texts = _listings(device, first) if listings else {}
    return summarize(statistics, device.physical, shader, texts)


def summarize(
    statistics: Mapping[str, float],
    physical: PhysicalDevice,
    shader: Shader,
    listings: Mapping[str, str],
) -> CompiledShader:
    registers = next((int(statistics[name]) for name in _REGISTERS if name in statistics), None)
    # NVIDIA's driver leaves stray bits in the upper half of its 64-bit local memory size.
    spills = [int(statistics[name]) % 2**32 for name in _SPILLS if name in statistics]
    occupancy = None
    for name, (limit, usual) in _RESIDENT.items():
        if name in statistics:
            occupancy = min(statistics[name] / (physical.field(limit) or usual), 1)
    if occupancy is None and registers and (warps := physical.field("shaderWarpsPerSM")):
        occupancy = _nvidia_resident_warps(registers, shader, warps) / warps
    return CompiledShader(
        registers, sum(spills) if spills else None, occupancy, statistics, listings
    )


def _nvidia_resident_warps(registers: int, shader: Shader, most: int) -> int:
    """The bound that registers set. Vulkan does not tell a multiprocessor's shared memory."""
    per_file = _NVIDIA_FILE_REGISTERS // round_up(registers * _WARP, _NVIDIA_BLOCK)
    per_workgroup = ceil_div(math.prod(shader.workgroup_size), _WARP)
    return min(per_file * _NVIDIA_FILES, most) // per_workgroup * per_workgroup


def _enumerate(device: Device, plural: str, singular: str, about: vk.Handle) -> Any:
    return vk.get_all_extension(
        f"VkPipelineExecutable{singular}KHR",
        device.physical.instance,
        f"vkGetPipelineExecutable{plural}KHR",
        device.handle,
        about,
    )


def _value(statistic: Any) -> float:
    member = ("b32", "i64", "u64", "f64")[statistic.format]  # By the order of the enum.
    value: float = getattr(statistic.value, member)
    return value


def _listings(device: Device, executable: vk.Handle) -> dict[str, str]:
    """The first enumeration gives each listing's size, and the second its text."""
    forms = _enumerate(device, "InternalRepresentations", "InternalRepresentation", executable)
    texts = [vk.ffi.new("char[]", form.dataSize + 1) for form in forms]
    for form, text in zip(forms, texts, strict=True):
        form.pData = text
    function = "vkGetPipelineExecutableInternalRepresentationsKHR"
    count = vk.ffi.new("uint32_t *", len(forms))
    vk.call_extension(device.physical.instance, function, device.handle, executable, count, forms)
    pairs = zip(forms, texts, strict=True)
    return {vk.text(form.name): vk.text(text) for form, text in pairs if form.isText}
