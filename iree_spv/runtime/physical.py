"""Asks a physical device what it can do, and states that as a Target."""

from __future__ import annotations

import dataclasses
import os
import platform
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from iree_spv.bundle.requirements import DEVICES, is_meant_for
from iree_spv.runtime import vk
from iree_spv.target import COMPONENT_TYPES, MatrixShape, Target, load_target

KINDS = ("discrete", "integrated", "virtual", "software", "other")  # Best first.
_KIND_OF_TYPE = {1: "integrated", 2: "discrete", 3: "virtual", 4: "software"}
_NEWEST_VERSION = (1, 3)  # What the instance asks for.
_NVIDIA, _INTEL, _QUALCOMM, _APPLE = 0x10DE, 0x8086, 0x5143, 0x106B
# SwiftShader's code is bulky. AMD's processors run its large loops well, and Intel's do not.
_INTEL_INSTRUCTION_CACHE = 32768

# Each extension that is enabled where present, and the version that took it into the core.
_EXTENSIONS = {
    "VK_KHR_16bit_storage": (1, 1),
    "VK_KHR_8bit_storage": (1, 2),
    "VK_KHR_driver_properties": (1, 2),
    "VK_KHR_shader_float16_int8": (1, 2),
    "VK_KHR_shader_float_controls": (1, 2),
    "VK_KHR_shader_subgroup_extended_types": (1, 2),
    "VK_KHR_vulkan_memory_model": (1, 2),
    "VK_EXT_subgroup_size_control": (1, 3),
    "VK_KHR_maintenance4": (1, 3),
    "VK_KHR_shader_integer_dot_product": (1, 3),
    "VK_KHR_cooperative_matrix": None,
    "VK_KHR_pipeline_executable_properties": None,
    "VK_KHR_portability_subset": None,  # A device that has it demands that it be enabled.
}
_FEATURE_STRUCTS = {
    "16BitStorageFeatures": "VK_KHR_16bit_storage",
    "8BitStorageFeatures": "VK_KHR_8bit_storage",
    "ShaderFloat16Int8Features": "VK_KHR_shader_float16_int8",
    "ShaderSubgroupExtendedTypesFeatures": "VK_KHR_shader_subgroup_extended_types",
    "VulkanMemoryModelFeatures": "VK_KHR_vulkan_memory_model",
    "SubgroupSizeControlFeatures": "VK_EXT_subgroup_size_control",
    "ShaderIntegerDotProductFeatures": "VK_KHR_shader_integer_dot_product",
    "Maintenance4Features": "VK_KHR_maintenance4",
    "CooperativeMatrixFeaturesKHR": "VK_KHR_cooperative_matrix",
    "PipelineExecutablePropertiesFeaturesKHR": "VK_KHR_pipeline_executable_properties",
}
_PROPERTY_STRUCTS = {
    "SubgroupProperties": None,
    "Maintenance3Properties": None,
    "DriverProperties": "VK_KHR_driver_properties",
    "FloatControlsProperties": "VK_KHR_shader_float_controls",
    "SubgroupSizeControlProperties": "VK_EXT_subgroup_size_control",
    "ShaderIntegerDotProductProperties": "VK_KHR_shader_integer_dot_product",
    "Maintenance4Properties": "VK_KHR_maintenance4",
    "CooperativeMatrixPropertiesKHR": "VK_KHR_cooperative_matrix",
    "ShaderSMBuiltinsPropertiesNV": "VK_NV_shader_sm_builtins",
    "ShaderCorePropertiesAMD": "VK_AMD_shader_core_properties",
    "ShaderCoreProperties2AMD": "VK_AMD_shader_core_properties2",
    "ShaderCoreBuiltinsPropertiesARM": "VK_ARM_shader_core_builtins",
}
# The fields that must all be set for each feature of a Target.
_FEATURE_FIELDS = {
    "storage8": ("storageBuffer8BitAccess",),
    "storage16": ("storageBuffer16BitAccess",),
    "int8": ("shaderInt8",),
    "int16": ("shaderInt16",),
    "int64": ("shaderInt64",),
    "float16": ("shaderFloat16",),
    "float64": ("shaderFloat64",),
    "float_controls": ("shaderSignedZeroInfNanPreserveFloat32",),
    "float_controls64": ("shaderSignedZeroInfNanPreserveFloat64",),
    "round_to_even16": (
        "shaderFloat16",
        "shaderRoundingModeRTEFloat16",
        "shaderSignedZeroInfNanPreserveFloat16",
    ),
    "denormals16": ("shaderFloat16", "shaderDenormPreserveFloat16"),
    "integer_dot_product": ("shaderIntegerDotProduct",),
    "memory_model": ("vulkanMemoryModel", "vulkanMemoryModelDeviceScope"),
    "cooperative_matrix": (
        "cooperativeMatrix",
        "computeFullSubgroups",
        "vulkanMemoryModel",
        "vulkanMemoryModelDeviceScope",
    ),
}
# Shaders set these for f16 alone, so the device must not tie them to the setting for f32.
_INDEPENDENCE_FIELDS = {
    "round_to_even16": "roundingModeIndependence",
    "denormals16": "denormBehaviorIndependence",
}
_SUBGROUP_BITS = {
    "subgroup_basic": 0x1,
    "subgroup_vote": 0x2,
    "subgroup_arithmetic": 0x4,
    "subgroup_ballot": 0x8,
    "subgroup_shuffle": 0x10,
    "subgroup_shuffle_relative": 0x20,
    "subgroup_clustered": 0x40,
    "subgroup_quad": 0x80,
}


@dataclass(frozen=True)
class DeviceInfo:
    """A device that can be opened."""

    name: str
    kind: str  # One of KINDS.
    driver: str
    api_version: str
    target: Target


class Queries:
    """What the driver and its machine say of a device. An agent can answer in their place."""

    def __init__(self, instance: vk.Handle, handle: vk.Handle) -> None:
        self.instance, self.handle = instance, handle

    def is_usable(self) -> bool:
        is_new = _version(self.properties().apiVersion) >= (1, 1)
        return is_new and _queue_family(self.families())[0] >= 0

    def machine(self) -> tuple[int, bool]:
        """How many processors it has, and whether they are Intel's."""
        return _processors(), _has_intel_processor()

    def properties(self) -> Any:
        return vk.get("VkPhysicalDeviceProperties", "vkGetPhysicalDeviceProperties", self.handle)

    def families(self) -> Any:
        function = "vkGetPhysicalDeviceQueueFamilyProperties"
        return vk.get_all("VkQueueFamilyProperties", function, self.handle)

    def extensions(self) -> Any:
        function = "vkEnumerateDeviceExtensionProperties"
        return vk.get_all("VkExtensionProperties", function, self.handle, None)

    def fill(self, root: str, chain: list[vk.Handle]) -> None:
        vk.call(f"vkGetPhysicalDevice{root}", self.handle, chain[0])

    def matrices(self) -> Any:
        function = "vkGetPhysicalDeviceCooperativeMatrixPropertiesKHR"
        kind = "VkCooperativeMatrixPropertiesKHR"
        return vk.get_all_extension(kind, self.instance, function, self.handle)


class PhysicalDevice:
    """A device of Vulkan 1.1 or later that can compute."""

    def __init__(
        self, instance: vk.Handle, handle: vk.Handle, queries: Queries | None = None
    ) -> None:
        self.instance = instance
        self.handle = handle
        self._queries = queries = queries or Queries(instance, handle)
        self._properties = queries.properties()
        self.limits, self.vendor = self._properties.limits, self._properties.vendorID
        self.version = _version(self._properties.apiVersion)
        listed = queries.extensions()
        names = {vk.text(extension.extensionName) for extension in listed}
        usable = min(self.version[:2], _NEWEST_VERSION)
        core = {name for name, since in _EXTENSIONS.items() if since and since <= usable}
        self.extensions = sorted((names & _EXTENSIONS.keys()) - core)
        self._features = self._query("Features2", _FEATURE_STRUCTS, names | core)
        self._structs = [
            self._features[0].features,
            *self._features[1:],
            *self._query("Properties2", _PROPERTY_STRUCTS, names | core),
        ]
        self.queue_family, self.timestamp_bits = _queue_family(queries.families())
        self.subgroup_sizes = self._subgroup_sizes()
        name = vk.text(self._properties.deviceName)
        kind = _KIND_OF_TYPE.get(self._properties.deviceType, "other")
        labels = [self.field("driverName"), self.field("driverInfo")]
        driver = " ".join(vk.text(label) for label in labels if label).strip()
        release = _version(self._properties.driverVersion)
        profile = load_target(nearest_profile(self.vendor, name, release))
        self.offered = self._target(profile, kind)  # What bundles are checked against.
        target = self._worth_using(self.offered, kind)
        self.info = DeviceInfo(name, kind, driver, ".".join(map(str, self.version)), target)

    def field(self, name: str) -> Any:
        """A feature or property by its name in the specification; 0 if the device has none."""
        return next((getattr(found, name) for found in self._structs if hasattr(found, name)), 0)

    def features_to_enable(self, robust: bool) -> vk.Handle:
        """All that a shader may use. Bounds checks cost time, so they come only on request."""
        for struct in self._features:
            # With the memory model on, atomics of the device's scope need a feature of their own.
            if hasattr(struct, "vulkanMemoryModel"):
                struct.vulkanMemoryModel &= struct.vulkanMemoryModelDeviceScope
        names = ("shaderInt16", "shaderInt64", "shaderFloat64")
        wanted = {name: self.field(name) for name in names}
        core = vk.struct("VkPhysicalDeviceFeatures", robustBufferAccess=robust, **wanted)
        return vk.struct("VkPhysicalDeviceFeatures2", pNext=self._features[1], features=core)

    def _query(self, root: str, table: dict[str, Any], present: set[str]) -> list[vk.Handle]:
        chain: list[vk.Handle] = []
        for name in [*(name for name, needs in table.items() if needs in {None, *present}), root]:
            chain.insert(0, vk.struct(f"VkPhysicalDevice{name}", pNext=chain[0] if chain else None))
        self._queries.fill(root, chain)
        return chain

    def _subgroup_sizes(self) -> tuple[int, ...]:
        """The sizes at which a pipeline is sure to get full subgroups."""
        full, vendor = self.field("computeFullSubgroups"), self.vendor
        least, most = self.field("minSubgroupSize"), self.field("maxSubgroupSize")
        chosen = self.field("requiredSubgroupSizeStages") & vk.SHADER_STAGE_COMPUTE_BIT
        if full and (least == most or (chosen and self.field("subgroupSizeControl"))):
            return tuple(2**power for power in range(8) if least <= 2**power <= most)
        # Others may run narrower subgroups than they state, as MoltenVK does on Intel and AMD.
        software = self._properties.deviceType == vk.PHYSICAL_DEVICE_TYPE_CPU
        return (self.field("subgroupSize"),) if software or vendor in (_NVIDIA, _APPLE) else ()

    def max_invocations(self, subgroup_size: int | None) -> int:
        """Along x. Asking for one of several subgroup sizes lowers the limit."""
        bounds = [
            self.limits.maxComputeWorkGroupInvocations,
            self.limits.maxComputeWorkGroupSize[0],
        ]
        if subgroup_size and len(self.subgroup_sizes) > 1:
            bounds.append(subgroup_size * self.field("maxComputeWorkgroupSubgroups"))
        return int(min(bounds))

    def _target(self, profile: Target, kind: str) -> Target:
        limits, compute = self.limits, vk.SHADER_STAGE_COMPUTE_BIT
        features = {name for name, needs in _FEATURE_FIELDS.items() if all(map(self.field, needs))}
        tied = vk.SHADER_FLOAT_CONTROLS_INDEPENDENCE_NONE
        features -= {name for name, it in _INDEPENDENCE_FIELDS.items() if self.field(it) == tied}
        if self.field("supportedStages") & compute:
            operations = self.field("supportedOperations")
            features |= {name for name, bit in _SUBGROUP_BITS.items() if operations & bit}
        liked = (profile.subgroup_size, self.field("subgroupSize"), *self.subgroup_sizes)
        subgroup_size = next((size for size in liked if size in self.subgroup_sizes), None)
        if not (subgroup_size and self.field("cooperativeMatrixSupportedStages") & compute):
            features.discard("cooperative_matrix")
        counts = ("shaderSMCount", "activeComputeUnitCount", "shaderCoreCount")
        processors, is_intel = self._queries.machine() if kind == "software" else (0, False)
        cores = processors or max(map(self.field, counts))
        allocation = self.field("maxMemoryAllocationSize")
        allocation = min(allocation, self.field("maxBufferSize") or allocation)
        if profile.rules == "swiftshader" and is_intel:
            profile = dataclasses.replace(profile, instruction_cache=_INTEL_INSTRUCTION_CACHE)
        if profile.name == "qualcomm-adreno" and "storage16" not in features:  # As the 630.
            quirks = frozenset((*(profile.quirks or ()), "costly_loads"))
            profile = dataclasses.replace(profile, quirks=quirks)
        return dataclasses.replace(
            profile,
            device=vk.text(self._properties.deviceName),
            cores=cores or profile.cores,
            subgroup_size=subgroup_size,
            max_invocations=self.max_invocations(subgroup_size),
            max_workgroup_count=tuple(limits.maxComputeWorkGroupCount),
            max_shared_bytes=limits.maxComputeSharedMemorySize,
            max_bindings=min(
                limits.maxPerStageDescriptorStorageBuffers,
                limits.maxDescriptorSetStorageBuffers,
                limits.maxPerStageResources,
            ),
            max_buffer_range=min(limits.maxStorageBufferRange, allocation),
            max_allocation=allocation,
            features=frozenset(features),
            matrix_shapes=self._matrices() if "cooperative_matrix" in features else (),
        )

    def _worth_using(self, offered: Target, kind: str) -> Target:
        """The target to compile for: without what the device offers but does badly."""
        features, shapes = set(offered.features), offered.matrix_shapes
        # A GPU emulates them on packed bytes, at more cost than plain integer multiply-adds.
        if kind != "software" and not self.field("integerDotProduct4x8BitPackedSignedAccelerated"):
            features.discard("integer_dot_product")
        if not self._has_sound_matrix_units():
            features.discard("cooperative_matrix")
            shapes = ()
        return dataclasses.replace(offered, features=frozenset(features), matrix_shapes=shapes)

    def _has_sound_matrix_units(self) -> bool:
        """False where ggml or ncnn refuse them, having found them slow or broken."""
        if self.field("driverID") in (vk.DRIVER_ID_AMD_PROPRIETARY, vk.DRIVER_ID_AMD_OPEN_SOURCE):
            # AMD's own drivers offer them on every GPU. They came with this, in RDNA 3.
            return bool(self.field("integerDotProduct4x8BitPackedMixedSignednessAccelerated"))
        if self.vendor == _INTEL:
            return bool(self.field("minSubgroupSize") >= 16)  # Xe2 and later, not Arc A.
        return bool(self.vendor != _QUALCOMM)

    def _matrices(self) -> tuple[MatrixShape, ...]:
        offers = self._queries.matrices()
        types = {number: dtype for dtype, number in COMPONENT_TYPES.items()}
        shapes = (
            MatrixShape(it.MSize, it.NSize, it.KSize, types[it.AType], types[it.CType])
            for it in offers
            if it.AType == it.BType in types
            and it.CType == it.ResultType in types
            and it.scope == vk.SCOPE_SUBGROUP_KHR
            and not it.saturatingAccumulation
        )
        return tuple(dict.fromkeys(shapes))


def nearest_profile(vendor: int, name: str, release: tuple[int, ...]) -> str:
    profile = next((it for it in DEVICES if is_meant_for(it, vendor, name)), "vulkan-baseline")
    # The first release that was seen to run long loops to their end.
    return "lavapipe-26" if profile == "lavapipe" and release >= (26, 2) else profile


def _version(packed: int) -> tuple[int, int, int]:
    return packed >> 22 & 0x7F, packed >> 12 & 0x3FF, packed & 0xFFF


def _has_intel_processor() -> bool:
    facts = Path("/proc/cpuinfo")
    return "GenuineIntel" in (facts.read_text() if facts.exists() else platform.processor())


def _processors() -> int:
    return len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1


def _queue_family(families: Any) -> tuple[int, int]:
    """The best family that computes, and the bits of its timestamps.

    Work on a queue without graphics does not stall the desktop.
    """
    ranked = sorted(
        (not family.timestampValidBits, family.queueFlags & vk.QUEUE_GRAPHICS_BIT, index)
        for index, family in enumerate(families)
        if family.queueFlags & vk.QUEUE_COMPUTE_BIT
    )
    return next(((index, families[index].timestampValidBits) for *_, index in ranked), (-1, 0))
