"""How GPUs map to targets. A stand-in for the driver answers with invented, plausible values."""

import pytest

from iree_spv.bundle.model import Shader
from iree_spv.dtypes import DType
from iree_spv.runtime import physical, vk
from iree_spv.runtime.statistics import summarize
from iree_spv.target import MatrixShape

COMPUTE = 0x20
COMMON = {
    "apiVersion": 1 << 22 | 3 << 12,
    "deviceType": 2,
    "maxComputeWorkGroupInvocations": 1024,
    "maxComputeWorkGroupSize": [1024, 1024, 64],
    "maxStorageBufferRange": 2**32 - 1,
    "maxMemoryAllocationSize": 2**31,
    "supportedStages": COMPUTE,
    "supportedOperations": 0x7F,
    "subgroupSizeControl": 1,
    "computeFullSubgroups": 1,
    "requiredSubgroupSizeStages": COMPUTE,
    "maxComputeWorkgroupSubgroups": 32,
    "vulkanMemoryModel": 1,
    "vulkanMemoryModelDeviceScope": 1,
    "cooperativeMatrix": 1,
    "cooperativeMatrixSupportedStages": COMPUTE,
    "shaderSMCount": 132,
    "activeComputeUnitCount": 96,
    "shaderCoreCount": 12,
}
# Queue flags and timestamp bits. They only copy; lack timestamps; also draw; only compute.
FAMILIES = [(4, 64), (6, 0), (7, 64), (6, 36)]
# M, N, K, the types of A, B, C and the result, and whether sums saturate.
MATRICES = [
    (16, 16, 16, 0, 0, 1, 1, 0),
    (16, 16, 32, 3, 3, 5, 5, 0),
    (16, 8, 32, 3, 3, 5, 5, 1),
    (8, 8, 32, 7, 7, 9, 9, 0),
    (8, 8, 16, 3, 7, 5, 5, 0),
]
CHAINED = ["Features2", "Properties2", *physical._FEATURE_STRUCTS, *physical._PROPERTY_STRUCTS]


@pytest.fixture
def gpu(monkeypatch):
    types = {vk.struct(f"VkPhysicalDevice{name}").sType: name for name in CHAINED}

    def make(vendor, name, sizes, extensions=(), **changes):
        values = COMMON | {"vendorID": vendor, "deviceName": name.encode()} | changes
        values |= zip(("minSubgroupSize", "subgroupSize", "maxSubgroupSize"), sizes, strict=True)

        def fill(struct):
            for field in dir(struct):
                if field in values:
                    setattr(struct, field, values[field])
                elif field in ("limits", "features", "properties"):
                    fill(getattr(struct, field))

        def give(rows, count, array):
            count[0] = len(rows)
            for number, row in enumerate(rows if array else ()):
                array[number] = row

        def call(function, *arguments):
            pointer = arguments[-1]
            if function.endswith("ExtensionProperties"):
                give([(it.encode(), 1) for it in extensions], *arguments[-2:])
            elif function.endswith("QueueFamilyProperties"):
                give([(flags, 1, bits) for flags, bits in FAMILIES], *arguments[-2:])
            elif function.endswith("MatrixPropertiesKHR"):
                give([(0, vk.ffi.NULL, *row, 3) for row in MATRICES], *arguments[-2:])
            elif function.endswith("2"):
                while pointer:
                    kind = types[vk.ffi.cast("VkBaseOutStructure *", pointer).sType]
                    struct = vk.ffi.cast(f"VkPhysicalDevice{kind} *", pointer)
                    fill(struct)
                    pointer = struct.pNext
            else:
                fill(pointer)

        monkeypatch.setattr(vk, "call", call)
        monkeypatch.setattr(vk, "call_extension", lambda _, *rest: call(*rest))
        return physical.PhysicalDevice(None, None)

    return make


@pytest.mark.parametrize("is_intel", [False, True])
def test_swiftshader_fetches_slowly_on_intel_processors(gpu, monkeypatch, is_intel):
    monkeypatch.setattr(physical, "_has_intel_processor", lambda: is_intel)
    target = gpu(0x1AE0, "SwiftShader Device", (4, 4, 4), deviceType=4).info.target
    assert target.instruction_cache == (32768 if is_intel else None)
    assert gpu(0x8086, "Arc", (8, 32, 32)).info.target.instruction_cache is None


@pytest.mark.parametrize(
    ("vendor", "name", "sizes", "extension", "expected"),
    [
        (0x10DE, "H100", (32, 32, 32), "NV_shader_sm_builtins", ("nvidia-ampere", 132, 32, 1024)),
        (0x1002, "RX", (32, 64, 64), "AMD_shader_core_properties2", ("amd-rdna3", 96, 32, 1024)),
        (0x1002, "Vega", (64, 64, 64), "", ("amd-rdna3", 60, 64, 1024)),
        (0x8086, "Arc", (8, 32, 32), "", ("intel-arc", 32, 16, 512)),
        (0x13B5, "Mali", (16, 16, 16), "ARM_shader_core_builtins", ("arm-valhall", 12, 16, 1024)),
        (0x5143, "Adreno", (64, 128, 128), "", ("qualcomm-adreno", 6, 128, 1024)),
        (0x10005, "Apple M1", (32, 32, 32), "", ("apple-m", 10, 32, 1024)),
        (0x14E4, "V3D", (16, 16, 16), "", ("vulkan-baseline", 8, 16, 1024)),
    ],
)
def test_profile_cores_and_subgroups(gpu, vendor, name, sizes, extension, expected):
    device = gpu(vendor, name, sizes, [f"VK_{extension}"])
    it = device.info.target
    assert (it.name, it.cores, it.subgroup_size, it.max_invocations) == expected
    assert (device.queue_family, device.timestamp_bits, it.max_buffer_range) == (3, 36, 2**31)
    assert not (it.measured or it.matrix_shapes or device.extensions)


@pytest.mark.parametrize(("vendor", "size"), [(0x106B, 32), (0x8086, None), (0x1002, None)])
def test_a_size_that_cannot_be_required_is_trusted_only_where_it_is_fixed(gpu, vendor, size):
    portability = ["VK_KHR_portability_subset"]
    device = gpu(vendor, "GPU", (4, 32, 32), portability, requiredSubgroupSizeStages=0)
    assert device.info.target.subgroup_size == size and device.extensions == portability


def test_matrices_are_the_signed_ones_that_wrap_and_need_full_subgroups(gpu):
    nvidia = (0x10DE, "RTX", (32, 32, 32), ["VK_KHR_cooperative_matrix"])
    assert gpu(*nvidia).info.target.matrix_shapes == (
        MatrixShape(16, 16, 16, DType.f16, DType.f32),
        MatrixShape(16, 16, 32, DType.i8, DType.i32),
    )
    target = gpu(*nvidia, computeFullSubgroups=0).info.target
    assert target.subgroup_size == 32 and "cooperative_matrix" not in target.features


@pytest.mark.parametrize(
    ("vendor", "sizes", "driver", "is_rdna3", "is_used"),
    [
        (0x1002, (32, 64, 64), "AMD_PROPRIETARY", 0, False),
        (0x1002, (32, 64, 64), "AMD_OPEN_SOURCE", 0, False),
        (0x1002, (32, 64, 64), "AMD_PROPRIETARY", 1, True),
        (0x1002, (32, 64, 64), "MESA_RADV", 0, True),
        (0x8086, (8, 32, 32), "INTEL_PROPRIETARY_WINDOWS", 1, False),
        (0x8086, (16, 32, 32), "INTEL_OPEN_SOURCE_MESA", 1, True),
        (0x5143, (64, 64, 128), "QUALCOMM_PROPRIETARY", 1, False),
    ],
)
def test_slow_or_broken_matrix_units_are_not_compiled_for(
    gpu, vendor, sizes, driver, is_rdna3, is_used
):
    fields = {"driverID": getattr(vk, f"DRIVER_ID_{driver}")}
    fields["integerDotProduct4x8BitPackedMixedSignednessAccelerated"] = is_rdna3
    device = gpu(vendor, "GPU", sizes, ["VK_KHR_cooperative_matrix"], **fields)
    target = device.info.target
    assert bool(target.matrix_shapes) == ("cooperative_matrix" in target.features) == is_used
    assert device.offered.matrix_shapes  # A bundle that has them still loads.


@pytest.mark.parametrize("is_fast", [0, 1])
def test_packed_dot_products_are_compiled_for_only_where_they_are_accelerated(gpu, is_fast):
    fields = {"integerDotProduct4x8BitPackedSignedAccelerated": is_fast}
    device = gpu(0x10DE, "GPU", (32, 32, 32), shaderIntegerDotProduct=1, **fields)
    assert ("integer_dot_product" in device.info.target.features) == is_fast
    assert "integer_dot_product" in device.offered.features


@pytest.mark.parametrize(("independence", "is_offered"), [(0, True), (1, True), (2, False)])
def test_controls_of_f16_count_only_if_they_leave_f32_alone(gpu, independence, is_offered):
    controls = ("round_to_even16", "denormals16")
    fields = {field: 1 for name in controls for field in physical._FEATURE_FIELDS[name]}
    fields |= {"roundingModeIndependence": independence, "denormBehaviorIndependence": independence}
    features = gpu(0x8086, "GPU", (16, 16, 16), **fields).info.target.features
    assert [name in features for name in controls] == [is_offered] * 2


@pytest.mark.parametrize("scope", [0, 1])
def test_the_memory_model_stays_off_without_its_device_scope(gpu, scope):
    device = gpu(0x13B5, "Mali", (16, 16, 16), vulkanMemoryModelDeviceScope=scope)
    features = device.features_to_enable(robust=False)
    link = vk.ffi.cast("VkBaseOutStructure *", features)
    while link.sType != vk.STRUCTURE_TYPE_PHYSICAL_DEVICE_VULKAN_MEMORY_MODEL_FEATURES:
        link = link.pNext
    model = vk.ffi.cast("VkPhysicalDeviceVulkanMemoryModelFeatures *", link)
    assert model.vulkanMemoryModel == scope


def test_vulkan_1_1_gets_just_the_extensions_that_it_lists(gpu):
    listed = ["VK_KHR_16bit_storage", "VK_KHR_shader_float16_int8", "VK_KHR_swapchain"]
    offers = {"apiVersion": 1 << 22 | 1 << 12, "shaderFloat16": 1, "storageBuffer8BitAccess": 1}
    device = gpu(0x5143, "Adreno", (64, 64, 64), listed, **offers)
    target = device.info.target
    assert device.extensions == ["VK_KHR_shader_float16_int8"] and target.subgroup_size is None
    assert "float16" in target.features and "storage8" not in target.features


@pytest.mark.parametrize(
    ("registers", "local", "expected"), [(32, 2**36, (0, 1.0)), (168, 2**36 + 24, (24, 0.125))]
)
def test_the_statistics_of_nvidias_own_driver(gpu, registers, local, expected):
    device = gpu(0x10DE, "H100", (32, 32, 32), ["VK_NV_shader_sm_builtins"], shaderWarpsPerSM=64)
    given = {"Register Count": registers, "Local Memory Size": local, "Binary Size": 4096}
    found = summarize(given, device, Shader("it", "", b"", (256, 1, 1)), {})
    assert (found.registers, found.spills, found.occupancy) == (registers, *expected)
    unknown = summarize({"Binary Size": 4096}, device, Shader("it", "", b"", (256, 1, 1)), {})
    assert unknown.registers is unknown.spills is unknown.occupancy is None
