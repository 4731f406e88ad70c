// An application that owns its device, and runs two packages in one command buffer: `denoiser`,
// which has patches, feeds `upscaler`, which has none. Three frames are in flight.
//
//   application FOLDER MINOR_VERSION HEIGHT WIDTH [faults | full | shifted]
//
// It reads FOLDER/frames.bin and writes FOLDER/results.bin. With `faults` it first misuses the
// library and lets Vulkan fail, and prints each message. With `full` the device's local heaps have
// no room. With `shifted` the result lies four bytes further on.
#include <vulkan/vulkan.h>

#include <cstdio>
#include <cstdlib>
#include <cstring>
#include <fstream>
#include <iterator>
#include <string>
#include <vector>

#include "denoiser.h"
#include "upscaler.h"

namespace {

constexpr int frame_count = 3;
iree_spv_error error;

#define REQUIRE(condition)                                                              \
  if (!(condition)) {                                                                   \
    std::fprintf(stderr, "line %d: %s: %s\n", __LINE__, #condition, error.message);     \
    std::_Exit(1);                                                                      \
  }
#define OK(call) REQUIRE((call) == 0)
#define REFUSED(status, call) \
  REQUIRE((call) == (status)) std::puts(error.message)

// The library's calls that create something pass through here, and one of them may be made to fail.
int calls_until_failure = 0, allocation_count = 0;
VkDeviceSize allocated_bytes = 0;
uint32_t full_types = 0;

template <auto function, typename... Arguments>
VkResult fallible(Arguments... arguments) {
  return --calls_until_failure ? function(arguments...) : VK_ERROR_OUT_OF_DEVICE_MEMORY;
}

VkResult allocate_memory(VkDevice device, const VkMemoryAllocateInfo *info,
                         const VkAllocationCallbacks *allocator, VkDeviceMemory *memory) {
  if (full_types >> info->memoryTypeIndex & 1) return VK_ERROR_OUT_OF_DEVICE_MEMORY;
  allocation_count++;
  allocated_bytes += info->allocationSize;
  return vkAllocateMemory(device, info, allocator, memory);
}

PFN_vkVoidFunction get_device_function(VkDevice device, const char *name) {
#define FALLIBLE_AS(function, real) \
  if (!std::strcmp(name, #function)) return PFN_vkVoidFunction(PFN_##function(fallible<real>))
#define FALLIBLE(function) FALLIBLE_AS(function, function)
  FALLIBLE_AS(vkAllocateMemory, allocate_memory);
  FALLIBLE(vkCreateBuffer);
  FALLIBLE(vkBindBufferMemory);
  FALLIBLE(vkMapMemory);
  FALLIBLE(vkCreateShaderModule);
  FALLIBLE(vkCreateDescriptorSetLayout);
  FALLIBLE(vkCreatePipelineLayout);
  FALLIBLE(vkCreateComputePipelines);
  FALLIBLE(vkCreateDescriptorPool);
  FALLIBLE(vkAllocateDescriptorSets);
  REQUIRE(!std::strstr(name, "Queue") && !std::strstr(name, "Wait"));
  return vkGetDeviceProcAddr(device, name);
}

PFN_vkVoidFunction get_instance_function(VkInstance instance, const char *name) {
  if (!std::strcmp(name, "vkGetDeviceProcAddr")) return PFN_vkVoidFunction(get_device_function);
  return vkGetInstanceProcAddr(instance, name);
}

std::vector<char> read(const std::string &path) {
  std::ifstream file(path, std::ios::binary);
  return {std::istreambuf_iterator<char>(file), {}};
}

iree_spv_device open_device(uint32_t minor_version) {
  iree_spv_device gpu{};
  gpu.get_instance_proc_addr = get_instance_function;
  VkApplicationInfo application{VK_STRUCTURE_TYPE_APPLICATION_INFO};
  application.apiVersion = gpu.api_version = VK_MAKE_API_VERSION(0, 1, minor_version, 0);
  VkInstanceCreateInfo instance{VK_STRUCTURE_TYPE_INSTANCE_CREATE_INFO, nullptr, 0, &application};
  OK(vkCreateInstance(&instance, nullptr, &gpu.instance));
  uint32_t count = 1;
  REQUIRE(vkEnumeratePhysicalDevices(gpu.instance, &count, &gpu.physical_device) >= 0);

  // The application has features of its own, in structures that exclude the library's.
  float priority = 1;
  VkDeviceQueueCreateInfo queue{VK_STRUCTURE_TYPE_DEVICE_QUEUE_CREATE_INFO, nullptr, 0, 0, 1, &priority};
  VkPhysicalDeviceVulkan12Features own{VK_STRUCTURE_TYPE_PHYSICAL_DEVICE_VULKAN_1_2_FEATURES};
  own.hostQueryReset = VK_TRUE;
  VkPhysicalDeviceFeatures basic{};
  basic.fullDrawIndexUint32 = VK_TRUE;
  const char *extension = "VK_KHR_maintenance1";
  VkDeviceCreateInfo info{VK_STRUCTURE_TYPE_DEVICE_CREATE_INFO, minor_version > 1 ? &own : nullptr,
                          0, 1, &queue, 0, nullptr, 1, &extension, &basic};
  iree_spv_features features{};
  OK(denoiser_enable(&gpu, &features, &info, &error));
  OK(upscaler_enable(&gpu, &features, &info, &error));
  REQUIRE(!std::strcmp(info.ppEnabledExtensionNames[0], extension));
  REQUIRE((info.pEnabledFeatures ? *info.pEnabledFeatures : features.core.features).fullDrawIndexUint32);
  for (uint32_t i = 0; i < features.feature_count; i++) std::puts(features.feature_names[i]);
  OK(vkCreateDevice(gpu.physical_device, &info, nullptr, &gpu.device));
  VkPipelineCacheCreateInfo cache{VK_STRUCTURE_TYPE_PIPELINE_CACHE_CREATE_INFO};
  OK(vkCreatePipelineCache(gpu.device, &cache, nullptr, &gpu.pipeline_cache));
  return gpu;
}

// One mapped buffer, which holds every tensor of every frame.
struct Heap {
  VkBuffer buffer;
  VkDeviceMemory memory;
  char *contents;
  VkDeviceSize used = 256;

  Heap(const iree_spv_device &gpu, VkDeviceSize size) {
    VkBufferCreateInfo info{VK_STRUCTURE_TYPE_BUFFER_CREATE_INFO, nullptr, 0, size,
                            VK_BUFFER_USAGE_STORAGE_BUFFER_BIT};
    OK(vkCreateBuffer(gpu.device, &info, nullptr, &buffer));
    VkMemoryRequirements needs;
    VkPhysicalDeviceMemoryProperties offered;
    vkGetBufferMemoryRequirements(gpu.device, buffer, &needs);
    vkGetPhysicalDeviceMemoryProperties(gpu.physical_device, &offered);
    VkMemoryAllocateInfo allocation{VK_STRUCTURE_TYPE_MEMORY_ALLOCATE_INFO, nullptr, needs.size};
    while (!(offered.memoryTypes[allocation.memoryTypeIndex].propertyFlags & VK_MEMORY_PROPERTY_HOST_COHERENT_BIT))
      allocation.memoryTypeIndex++;
    OK(vkAllocateMemory(gpu.device, &allocation, nullptr, &memory));
    OK(vkBindBufferMemory(gpu.device, buffer, memory, 0));
    OK(vkMapMemory(gpu.device, memory, 0, size, 0, reinterpret_cast<void **>(&contents)));
    std::memset(contents, 0xFF, size);
  }

  iree_spv_buffer take(const iree_spv_tensor &tensor) {
    iree_spv_buffer range{buffer, used, tensor.buffer_bytes};
    used += tensor.buffer_bytes / 256 * 256 + 256;
    return range;
  }
};

void provoke_faults(const iree_spv_device &gpu, const std::string &folder,
                    const iree_spv_buffer *buffers, VkCommandBuffer commands) {
  upscaler_model *model;
  upscaler_binding *binding;
  auto weights = read(folder + "/upscaler/weights.bin"), changed = weights;
  changed[changed.size() / 2] ^= 1;
  auto path = folder + "/denoiser/weights.bin";
  REFUSED(IREE_SPV_BAD_WEIGHTS, upscaler_create_from_file(&gpu, path.c_str(), &model, &error));
  REFUSED(IREE_SPV_BAD_WEIGHTS, upscaler_create_from_file(&gpu, "no such file", &model, &error));
  REFUSED(IREE_SPV_BAD_WEIGHTS, upscaler_create_from_memory(&gpu, weights.data(), weights.size() - 1, &model, &error));
  REFUSED(IREE_SPV_BAD_WEIGHTS, upscaler_create_from_memory(&gpu, changed.data(), changed.size(), &model, &error));
  REQUIRE(upscaler_create_from_memory(nullptr, nullptr, 0, &model, nullptr) == IREE_SPV_BAD_ARGUMENT && !model);

  int failures = 0;
  for (;; failures++) {
    calls_until_failure = failures + 1;
    iree_spv_status status = upscaler_create_from_memory(&gpu, weights.data(), weights.size(), &model, &error);
    if (!status) status = upscaler_bind(model, buffers, 2, nullptr, &binding, &error);
    if (!status) break;
    REQUIRE(status == IREE_SPV_OUT_OF_MEMORY);
    upscaler_destroy(model);
  }
  calls_until_failure = 0;
  REQUIRE(failures > 20);

  REFUSED(IREE_SPV_BAD_ARGUMENT, upscaler_record(binding, commands, &error));
  REFUSED(IREE_SPV_BAD_ARGUMENT, upscaler_record_range(binding, commands, 1, UINT64_MAX, &error));
  upscaler_unbind(binding);
  iree_spv_buffer small = buffers[1], shifted = buffers[1], overlapping = buffers[1];
  small.size--;
  shifted.offset++;
  overlapping.offset = buffers[0].offset;
  for (auto output : {small, shifted, overlapping}) {
    iree_spv_buffer pair[] = {buffers[0], output};
    REFUSED(IREE_SPV_BAD_ARGUMENT, upscaler_bind(model, pair, 2, nullptr, &binding, &error));
  }
  REFUSED(IREE_SPV_BAD_ARGUMENT, upscaler_bind(model, buffers, 1, nullptr, &binding, &error));
  upscaler_destroy(model);
  iree_spv_tensor tensor;
  const uint32_t narrow[] = {100, 8};  // The patch shrinks to it, though not below the stride.
  REQUIRE(!denoiser_tensor(1, narrow, &tensor, &error) && tensor.shape[2] == 100 && tensor.shape[3] == 8);
  const uint32_t sizes[][2] = {{101, 100}, {100, 2}, {UINT32_MAX - 3, UINT32_MAX - 3}};
  for (auto size : sizes) {
    REFUSED(IREE_SPV_BAD_ARGUMENT, denoiser_tensor(0, size, &tensor, &error));
  }
  REFUSED(IREE_SPV_BAD_ARGUMENT, upscaler_tensor(0, sizes[0], &tensor, &error));
}

}  // namespace

// Drivers stay loaded, or the sanitizer would take what their globals hold for leaks. LLVM, which
// lavapipe compiles with, loses a few bytes per pipeline.
extern "C" int dlclose(void *) noexcept { return 0; }
extern "C" const char *__lsan_default_suppressions() { return "leak:libLLVM"; }

int main(int argc, char **argv) {
  const std::string folder = argv[1];
  const uint32_t size[] = {uint32_t(std::atoi(argv[3])), uint32_t(std::atoi(argv[4]))};
  const iree_spv_device gpu = open_device(std::atoi(argv[2]));

  VkCommandPool pool;
  VkCommandBuffer commands[frame_count];
  VkCommandPoolCreateInfo pool_info{VK_STRUCTURE_TYPE_COMMAND_POOL_CREATE_INFO};
  OK(vkCreateCommandPool(gpu.device, &pool_info, nullptr, &pool));
  VkCommandBufferAllocateInfo commands_info{VK_STRUCTURE_TYPE_COMMAND_BUFFER_ALLOCATE_INFO, nullptr,
                                            pool, VK_COMMAND_BUFFER_LEVEL_PRIMARY, frame_count};
  OK(vkAllocateCommandBuffers(gpu.device, &commands_info, commands));

  iree_spv_tensor noisy, clean, large;
  OK(denoiser_tensor(0, size, &noisy, &error));
  OK(denoiser_tensor(1, size, &clean, &error));
  OK(upscaler_tensor(1, nullptr, &large, &error));
  Heap heap(gpu, frame_count * (noisy.bytes + clean.bytes + large.bytes + 4096));
  iree_spv_buffer buffers[frame_count][3];
  for (auto &own : buffers) own[0] = heap.take(noisy), own[1] = heap.take(clean), own[2] = heap.take(large);
  const std::string mode = argc > 5 ? argv[5] : "";
  if (mode == "faults") provoke_faults(gpu, folder, buffers[0] + 1, commands[0]);
  if (mode == "shifted") buffers[0][2].offset += 4;
  VkPhysicalDeviceMemoryProperties offered;
  vkGetPhysicalDeviceMemoryProperties(gpu.physical_device, &offered);
  for (uint32_t i = 0; mode == "full" && i < offered.memoryTypeCount; i++)
    if (offered.memoryTypes[i].propertyFlags & VK_MEMORY_PROPERTY_DEVICE_LOCAL_BIT) full_types |= 1u << i;

  denoiser_model *denoiser;
  upscaler_model *upscaler;
  iree_spv_memory memory;
  OK(denoiser_memory(&gpu, &memory, &error));
  allocated_bytes = allocation_count = 0;
  OK(denoiser_create_from_file(&gpu, (folder + "/denoiser/weights.bin").c_str(), &denoiser, &error));
  REQUIRE(allocated_bytes == memory.device_bytes + memory.upload_bytes);
  REQUIRE(allocation_count == int(memory.device_allocations + memory.upload_allocations) && allocation_count < 8);
  {
    auto weights = read(folder + "/upscaler/weights.bin");
    OK(upscaler_create_from_memory(&gpu, weights.data(), weights.size(), &upscaler, &error));
  }

  VkQueue queue;
  vkGetDeviceQueue(gpu.device, 0, 0, &queue);
  denoiser_binding *first[frame_count];
  upscaler_binding *second[frame_count];
  const auto frames = read(folder + "/frames.bin");
  REQUIRE(frames.size() == frame_count * noisy.bytes);
  for (int frame = 0; frame < frame_count; frame++) {
    std::memcpy(heap.contents + buffers[frame][0].offset, &frames[frame * noisy.bytes], noisy.bytes);
    OK(denoiser_bind(denoiser, buffers[frame], 2, size, &first[frame], &error));
    OK(upscaler_binding_memory(&gpu, nullptr, &memory, &error));
    allocated_bytes = 0;
    OK(upscaler_bind(upscaler, buffers[frame] + 1, 2, nullptr, &second[frame], &error));
    REQUIRE(allocated_bytes == memory.device_bytes);
    std::printf("bytes per binding: %u\n", unsigned(memory.device_bytes));
    VkCommandBufferBeginInfo begin{VK_STRUCTURE_TYPE_COMMAND_BUFFER_BEGIN_INFO};
    OK(vkBeginCommandBuffer(commands[frame], &begin));
    if (frame == 0) {
      OK(denoiser_record_upload(denoiser, commands[frame], &error));
      OK(upscaler_record_upload(upscaler, commands[frame], &error));
    }
    const uint64_t steps = denoiser_step_count(first[frame]), split = frame * (steps / 3 + 1);
    REQUIRE(denoiser_steps_within(first[frame], split, 0) == 1);
    REQUIRE(denoiser_steps_within(first[frame], split, IREE_SPV_SAFE_WORK) == steps - split);
    REQUIRE(denoiser_steps_within(first[frame], steps, IREE_SPV_SAFE_WORK) == 0);
    OK(denoiser_record_range(first[frame], commands[frame], 0, split, &error));
    OK(denoiser_record_range(first[frame], commands[frame], split, steps - split, &error));
    OK(upscaler_record(second[frame], commands[frame], &error));
    OK(vkEndCommandBuffer(commands[frame]));
    VkSubmitInfo submit{VK_STRUCTURE_TYPE_SUBMIT_INFO, nullptr, 0, nullptr, nullptr, 1, &commands[frame]};
    OK(vkQueueSubmit(queue, 1, &submit, VK_NULL_HANDLE));
  }
  OK(vkQueueWaitIdle(queue));
  denoiser_release_upload(denoiser);
  std::printf("steps: %u\n", unsigned(upscaler_step_count(second[0])));

  std::ofstream results(folder + "/results.bin", std::ios::binary);
  for (int frame = 0; frame < frame_count; frame++) {
    results.write(heap.contents + buffers[frame][2].offset, large.bytes);
    denoiser_unbind(first[frame]);
    upscaler_unbind(second[frame]);
  }
  denoiser_destroy(denoiser);
  upscaler_destroy(upscaler);
  vkDestroyCommandPool(gpu.device, pool, nullptr);
  vkDestroyBuffer(gpu.device, heap.buffer, nullptr);
  vkFreeMemory(gpu.device, heap.memory, nullptr);
  vkDestroyPipelineCache(gpu.device, gpu.pipeline_cache, nullptr);
  vkDestroyDevice(gpu.device, nullptr);
  vkDestroyInstance(gpu.instance, nullptr);
}
