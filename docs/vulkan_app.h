// The least Vulkan that the application of guide.md needs: the first device and its first queue,
// buffers that the host can see, and a command buffer. It checks only the library's calls.
#pragma once

#include <vulkan/vulkan.h>

#include <cstdio>
#include <cstdlib>
#include <fstream>
#include <map>

#include "iree_spv.h"

class App {
 public:
  iree_spv_device gpu{vkGetInstanceProcAddr};
  VkDeviceCreateInfo device_info{VK_STRUCTURE_TYPE_DEVICE_CREATE_INFO, nullptr, 0, 1, &queue_info_};
  iree_spv_error error{};

  App() {
    VkApplicationInfo application{VK_STRUCTURE_TYPE_APPLICATION_INFO};
    application.apiVersion = gpu.api_version = VK_API_VERSION_1_3;
    VkInstanceCreateInfo info{VK_STRUCTURE_TYPE_INSTANCE_CREATE_INFO, nullptr, 0, &application};
    uint32_t count = 1;
    if (vkCreateInstance(&info, nullptr, &gpu.instance) != VK_SUCCESS ||
        vkEnumeratePhysicalDevices(gpu.instance, &count, &gpu.physical_device) < 0 || count == 0)
      fail("no Vulkan device: set VK_DRIVER_FILES to a driver's ICD file");
  }

  ~App() {
    vkDestroyCommandPool(gpu.device, pool_, nullptr);
    for (const auto &[buffer, memory] : memories_) {
      vkDestroyBuffer(gpu.device, buffer, nullptr);
      vkFreeMemory(gpu.device, memory.handle, nullptr);
    }
    vkDestroyDevice(gpu.device, nullptr);
    vkDestroyInstance(gpu.instance, nullptr);
  }

  void check(iree_spv_status status) const {
    if (status != IREE_SPV_OK) fail(error.message);
  }

  void create_device() {
    vkCreateDevice(gpu.physical_device, &device_info, nullptr, &gpu.device);
    VkCommandPoolCreateInfo info{VK_STRUCTURE_TYPE_COMMAND_POOL_CREATE_INFO};
    vkCreateCommandPool(gpu.device, &info, nullptr, &pool_);
  }

  iree_spv_buffer buffer(VkDeviceSize size) {
    VkBufferCreateInfo info{VK_STRUCTURE_TYPE_BUFFER_CREATE_INFO, nullptr, 0, size,
                            VK_BUFFER_USAGE_STORAGE_BUFFER_BIT};
    VkBuffer buffer;
    vkCreateBuffer(gpu.device, &info, nullptr, &buffer);
    VkMemoryRequirements needs;
    vkGetBufferMemoryRequirements(gpu.device, buffer, &needs);
    VkPhysicalDeviceMemoryProperties offered;
    vkGetPhysicalDeviceMemoryProperties(gpu.physical_device, &offered);
    uint32_t type = 0;
    while (!(needs.memoryTypeBits >> type & 1) ||
           !(offered.memoryTypes[type].propertyFlags & VK_MEMORY_PROPERTY_HOST_COHERENT_BIT))
      type++;
    VkMemoryAllocateInfo allocation{VK_STRUCTURE_TYPE_MEMORY_ALLOCATE_INFO, nullptr, needs.size, type};
    Memory &memory = memories_[buffer];
    vkAllocateMemory(gpu.device, &allocation, nullptr, &memory.handle);
    vkBindBufferMemory(gpu.device, buffer, memory.handle, 0);
    vkMapMemory(gpu.device, memory.handle, 0, VK_WHOLE_SIZE, 0, &memory.mapped);
    return {buffer, 0, size};
  }

  void read_file(const char *path, const iree_spv_buffer &into, uint64_t bytes) {
    if (!std::ifstream(path, std::ios::binary).read(contents(into), bytes))
      fail("the input file is missing or too short");
  }

  void write_file(const char *path, const iree_spv_buffer &from, uint64_t bytes) {
    if (!std::ofstream(path, std::ios::binary).write(contents(from), bytes).flush())
      fail("cannot write the output file");
  }

  VkCommandBuffer begin() {
    VkCommandBufferAllocateInfo info{VK_STRUCTURE_TYPE_COMMAND_BUFFER_ALLOCATE_INFO, nullptr, pool_,
                                     VK_COMMAND_BUFFER_LEVEL_PRIMARY, 1};
    VkCommandBuffer commands;
    vkAllocateCommandBuffers(gpu.device, &info, &commands);
    VkCommandBufferBeginInfo begin{VK_STRUCTURE_TYPE_COMMAND_BUFFER_BEGIN_INFO};
    vkBeginCommandBuffer(commands, &begin);
    return commands;
  }

  void submit_and_wait(VkCommandBuffer commands) {
    vkEndCommandBuffer(commands);
    VkQueue queue;
    vkGetDeviceQueue(gpu.device, 0, 0, &queue);
    VkSubmitInfo submit{VK_STRUCTURE_TYPE_SUBMIT_INFO, nullptr, 0, nullptr, nullptr, 1, &commands};
    vkQueueSubmit(queue, 1, &submit, VK_NULL_HANDLE);
    vkQueueWaitIdle(queue);
  }

 private:
  struct Memory {
    VkDeviceMemory handle;
    void *mapped;
  };

  static void fail(const char *message) {
    std::fprintf(stderr, "%s\n", message);
    std::exit(1);
  }

  char *contents(const iree_spv_buffer &range) {
    return static_cast<char *>(memories_.at(range.buffer).mapped);
  }

  const float priority_ = 1;
  VkDeviceQueueCreateInfo queue_info_{VK_STRUCTURE_TYPE_DEVICE_QUEUE_CREATE_INFO, nullptr, 0, 0, 1,
                                      &priority_};
  VkCommandPool pool_ = VK_NULL_HANDLE;
  std::map<VkBuffer, Memory> memories_;
};
