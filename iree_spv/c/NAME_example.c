/* Runs the model once, on files of raw elements. Written by iree_spv.
 *
 *   NAME_example [--shape 1x3x96x64]... [--size HxW] [--target NAME] [--weights FILE] INPUT... OUTPUT...
 *
 * Each input that has a range takes a --shape, in order. With patches, --size is the image's.
 * Of several variants it prints the one that runs, which --target may name.
 * For brevity its buffers are visible to the host. An application keeps them in device memory. */
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <vulkan/vulkan.h>

#include "NAME.h"

#ifndef WEIGHTS_PATH
#define WEIGHTS_PATH "weights.bin"
#endif
#define STRUCTURE(type, variable, tag)   \
  type variable;                         \
  memset(&variable, 0, sizeof variable); \
  variable.sType = VK_STRUCTURE_TYPE_##tag
#define CHECK(call) require((call) >= 0, #call " failed")

struct tensor {
  iree_spv_tensor type;
  VkDeviceMemory memory;
  void *contents;
};

static void require(int holds, const char *message) {
  if (holds) return;
  fprintf(stderr, "NAME_example: %s\n", message);
  exit(1);
}

static void check(iree_spv_status status, const iree_spv_error *error) {
  require(status == IREE_SPV_OK, error->message);
}

/* Whether it is one of the inputs that take a --shape. */
static int has_range(uint32_t input) {
  const iree_spv_range *ranges;
  for (uint32_t i = NAME_info()->patch_rank ? 0 : NAME_ranges(&ranges); i-- > 0;)
    if (ranges[i].input == input) return 1;
  return 0;
}

static int usage(void) {
  const iree_spv_info *info = NAME_info();
  iree_spv_tensor tensor;
  fprintf(stderr, "usage: NAME_example %s", info->patch_rank ? "[--size HxW] " : "");
  for (uint32_t i = 0; NAME_tensor(i, NULL, &tensor, NULL) == IREE_SPV_OK; i++)
    for (uint32_t axis = 0; has_range(i) && axis < tensor.rank; axis++)
      fprintf(stderr, "%s%llu%s", axis ? "x" : "[--shape ", (unsigned long long)tensor.shape[axis],
              axis + 1 < tensor.rank ? "" : "] ");
  fputs(NAME_target(1) ? "[--target NAME] [--weights FILE]" : "[--weights FILE]", stderr);
  for (uint32_t i = 0; NAME_tensor(i, NULL, &tensor, NULL) == IREE_SPV_OK; i++) {
    fputs(i < info->input_count ? " INPUT_" : " OUTPUT_", stderr);
    for (uint32_t axis = 0; axis < tensor.rank; axis++)
      fprintf(stderr, "%llux", (unsigned long long)tensor.shape[axis]);
    fprintf(stderr, "%s.bin", tensor.type);
  }
  fputc('\n', stderr);
  return 2;
}

/* Whether `text` has `rank` extents, as in 1080x1920. */
static int parse_extents(const char *text, uint32_t rank, uint32_t *extents) {
  for (uint32_t axis = 0; axis < rank; axis++) {
    char *end;
    unsigned long long extent = strtoull(text, &end, 10);
    if (end == text || extent > UINT32_MAX || *end != (axis + 1 < rank ? 'x' : '\0')) return 0;
    extents[axis] = (uint32_t)extent;
    text = end + 1;
  }
  return rank > 0;
}

/* The rank of the first input from `*input` on that takes a --shape, or 0. It moves past that one. */
static uint32_t next_rank(uint32_t *input) {
  iree_spv_tensor tensor;
  while (NAME_tensor(*input, NULL, &tensor, NULL) == IREE_SPV_OK)
    if (has_range((*input)++)) return tensor.rank;
  return 0;
}

static void create_instance(iree_spv_device *gpu) {
  const char *portability = "VK_KHR_portability_enumeration";
  STRUCTURE(VkApplicationInfo, application, APPLICATION_INFO);
  application.apiVersion = gpu->api_version = VK_API_VERSION_1_3;
  STRUCTURE(VkInstanceCreateInfo, info, INSTANCE_CREATE_INFO);
  info.pApplicationInfo = &application;
  gpu->get_instance_proc_addr = vkGetInstanceProcAddr;
  VkResult result = vkCreateInstance(&info, NULL, &gpu->instance);
  if (result == VK_ERROR_INCOMPATIBLE_DRIVER) { /* The loader shows MoltenVK only on request. */
    info.flags = 1;                             /* ENUMERATE_PORTABILITY */
    info.enabledExtensionCount = 1;
    info.ppEnabledExtensionNames = &portability;
    result = vkCreateInstance(&info, NULL, &gpu->instance);
  }
  require(result == VK_SUCCESS, "Vulkan does not start: install a driver");
}

/* Takes the best device that can run the model, and returns a queue family that computes. */
static uint32_t choose_device(const char *target, iree_spv_device *gpu) {
  static const int worth[] = {1, 4, 5, 3, 2}; /* By VkPhysicalDeviceType. */
  iree_spv_error error = {"no device can compute: install a driver"};
  iree_spv_device candidate = *gpu;
  VkPhysicalDevice all[64];
  uint32_t count = 64, chosen = 0;
  int best = 0;
  CHECK(vkEnumeratePhysicalDevices(gpu->instance, &count, all));
  for (uint32_t i = 0; i < count; i++) {
    VkPhysicalDeviceProperties properties;
    VkQueueFamilyProperties families[64];
    uint32_t family_count = 64;
    candidate.physical_device = all[i];
    if (NAME_check_for(target, &candidate, &error) != IREE_SPV_OK) continue;
    vkGetPhysicalDeviceProperties(all[i], &properties);
    vkGetPhysicalDeviceQueueFamilyProperties(all[i], &family_count, families);
    int own = worth[properties.deviceType < 5 ? properties.deviceType : 0];
    for (uint32_t family = 0; family < family_count; family++)
      if (families[family].queueFlags & VK_QUEUE_COMPUTE_BIT && own > best)
        best = own, chosen = family, gpu->physical_device = all[i];
  }
  require(best, error.message);
  return chosen;
}

static void create_device(const char *target, iree_spv_device *gpu, uint32_t family) {
  float priority = 1;
  iree_spv_error error;
  iree_spv_features features;
  memset(&features, 0, sizeof features);
  STRUCTURE(VkDeviceQueueCreateInfo, queue, DEVICE_QUEUE_CREATE_INFO);
  queue.queueFamilyIndex = family;
  queue.queueCount = 1;
  queue.pQueuePriorities = &priority;
  STRUCTURE(VkDeviceCreateInfo, info, DEVICE_CREATE_INFO);
  info.queueCreateInfoCount = 1;
  info.pQueueCreateInfos = &queue;
  check(NAME_enable_for(target, gpu, &features, &info, &error), &error);
  CHECK(vkCreateDevice(gpu->physical_device, &info, NULL, &gpu->device));
}

static void create_buffer(const iree_spv_device *gpu, struct tensor *tensor, iree_spv_buffer *range) {
  VkMemoryPropertyFlags flags = VK_MEMORY_PROPERTY_HOST_VISIBLE_BIT | VK_MEMORY_PROPERTY_HOST_COHERENT_BIT;
  VkPhysicalDeviceMemoryProperties offered;
  VkMemoryRequirements needs;
  STRUCTURE(VkBufferCreateInfo, info, BUFFER_CREATE_INFO);
  info.size = range->size = tensor->type.buffer_bytes;
  info.usage = VK_BUFFER_USAGE_STORAGE_BUFFER_BIT;
  CHECK(vkCreateBuffer(gpu->device, &info, NULL, &range->buffer));
  vkGetBufferMemoryRequirements(gpu->device, range->buffer, &needs);
  vkGetPhysicalDeviceMemoryProperties(gpu->physical_device, &offered);
  STRUCTURE(VkMemoryAllocateInfo, memory, MEMORY_ALLOCATE_INFO);
  memory.allocationSize = needs.size;
  while (!(needs.memoryTypeBits >> memory.memoryTypeIndex & 1) ||
         (offered.memoryTypes[memory.memoryTypeIndex].propertyFlags & flags) != flags)
    memory.memoryTypeIndex++; /* Vulkan promises buffers such a type. */
  CHECK(vkAllocateMemory(gpu->device, &memory, NULL, &tensor->memory));
  CHECK(vkBindBufferMemory(gpu->device, range->buffer, tensor->memory, 0));
  CHECK(vkMapMemory(gpu->device, tensor->memory, 0, VK_WHOLE_SIZE, 0, &tensor->contents));
}

static void transfer(const char *path, const struct tensor *tensor, int is_input) {
  size_t bytes = (size_t)tensor->type.bytes;
  FILE *file = fopen(path, is_input ? "rb" : "wb");
  int is_done = file && (is_input ? fread(tensor->contents, 1, bytes, file) == bytes && fgetc(file) == EOF
                                  : fwrite(tensor->contents, 1, bytes, file) == bytes);
  if (file && fclose(file) == 0 && is_done) return;
  fprintf(stderr, "NAME_example: cannot %s %s as exactly %llu bytes%s\n", is_input ? "read" : "write",
          path, (unsigned long long)bytes,
          !is_input ? "" : NAME_info()->patch_rank ? ": is --size the image's?"
                         : NAME_ranges(NULL) ? ": is --shape the input's?" : "");
  exit(1);
}

/* Moves the elements that are meant to the front, and makes the size theirs. */
static void trim(struct tensor *tensor, uint32_t axis, const struct tensor *count) {
  uint64_t kept = *(const uint32_t *)count->contents, most = tensor->type.shape[axis], runs = 1;
  for (uint32_t outer = 0; outer < axis; outer++) runs *= tensor->type.shape[outer];
  uint64_t step = runs ? tensor->type.bytes / runs / most : 0;
  char *start = (char *)tensor->contents;
  for (uint64_t run = 1; run < runs; run++)
    memmove(start + run * kept * step, start + run * most * step, (size_t)(kept * step));
  tensor->type.bytes = runs * kept * step;
}

/* Submits a few steps at a time, as a GPU's watchdog ends a submission that takes seconds. */
static void run(const iree_spv_device *gpu, uint32_t family, NAME_model *model,
                const NAME_binding *binding) {
  const uint64_t steps = NAME_step_count(binding);
  iree_spv_error error;
  VkQueue queue;
  VkCommandPool pool;
  VkCommandBuffer commands;
  vkGetDeviceQueue(gpu->device, family, 0, &queue);
  STRUCTURE(VkCommandPoolCreateInfo, pool_info, COMMAND_POOL_CREATE_INFO);
  pool_info.flags = VK_COMMAND_POOL_CREATE_RESET_COMMAND_BUFFER_BIT;
  pool_info.queueFamilyIndex = family;
  CHECK(vkCreateCommandPool(gpu->device, &pool_info, NULL, &pool));
  STRUCTURE(VkCommandBufferAllocateInfo, one, COMMAND_BUFFER_ALLOCATE_INFO);
  one.commandPool = pool;
  one.commandBufferCount = 1;
  CHECK(vkAllocateCommandBuffers(gpu->device, &one, &commands));
  STRUCTURE(VkCommandBufferBeginInfo, begin, COMMAND_BUFFER_BEGIN_INFO);
  STRUCTURE(VkSubmitInfo, submit, SUBMIT_INFO);
  submit.commandBufferCount = 1;
  submit.pCommandBuffers = &commands;
  for (uint64_t first = 0, count; first < steps; first += count) {
    count = NAME_steps_within(binding, first, IREE_SPV_SAFE_WORK);
    CHECK(vkBeginCommandBuffer(commands, &begin));
    if (first == 0) check(NAME_record_upload(model, commands, &error), &error);
    check(NAME_record_range(binding, commands, first, count, &error), &error);
    CHECK(vkEndCommandBuffer(commands));
    CHECK(vkQueueSubmit(queue, 1, &submit, VK_NULL_HANDLE));
    CHECK(vkQueueWaitIdle(queue));
    NAME_release_upload(model);
  }
  vkDestroyCommandPool(gpu->device, pool, NULL);
}

int main(int argc, char **argv) {
  const uint32_t inputs = NAME_info()->input_count, count = inputs + NAME_info()->output_count;
  const char *weights = WEIGHTS_PATH, *target = NULL;
  uint32_t *extents = (uint32_t *)calloc(inputs + 1, IREE_SPV_MAX_RANK * sizeof *extents);
  uint32_t *size = NULL, path_count = 0, shaped = 0, extent_count = 0;
  struct tensor *tensors = (struct tensor *)calloc(count + 1, sizeof *tensors);
  iree_spv_buffer *buffers = (iree_spv_buffer *)calloc(count + 1, sizeof *buffers);
  require(extents && tensors && buffers, "out of memory");
  char **paths = argv + 1;
  for (int i = 1; i < argc; i++) {
    if (strncmp(argv[i], "--", 2)) paths[path_count++] = argv[i];
    else if (++i == argc) return usage();
    else if (!strcmp(argv[i - 1], "--weights")) weights = argv[i];
    else if (!strcmp(argv[i - 1], "--target")) target = argv[i];
    else {
      uint32_t rank = !strcmp(argv[i - 1], "--shape") ? next_rank(&shaped)
                      : !strcmp(argv[i - 1], "--size") && !size ? NAME_info()->patch_rank : 0;
      if (!parse_extents(argv[i], rank, extents + extent_count)) return usage();
      size = extents, extent_count += rank;
    }
  }
  uint32_t axis, source, least_paths = count; /* The counts need no files. */
  for (uint32_t i = 0; i < count; i++)
    if (NAME_is_counted(i, NULL, &source) && source < least_paths) least_paths = source;
  if ((path_count != count && path_count != least_paths) || (size && next_rank(&shaped))) return usage();

  iree_spv_error error;
  for (uint32_t i = 0; i < count; i++) check(NAME_tensor(i, size, &tensors[i].type, &error), &error);

  iree_spv_device gpu;
  memset(&gpu, 0, sizeof gpu);
  create_instance(&gpu);
  uint32_t family = choose_device(target, &gpu);
  create_device(target, &gpu, family);

  for (uint32_t i = 0; i < count; i++) {
    create_buffer(&gpu, &tensors[i], &buffers[i]);
    if (i < inputs) transfer(paths[i], &tensors[i], 1);
  }

  NAME_model *model;
  NAME_binding *binding;
  check(NAME_create_from_file_for(target, &gpu, weights, &model, &error), &error);
  if (NAME_target(1)) printf("target: %s\n", NAME_model_target(model));
  check(NAME_bind(model, buffers, count, size, &binding, &error), &error);
  run(&gpu, family, model, binding);
  NAME_unbind(binding);
  NAME_destroy(model);

  for (uint32_t i = 0; i < count; i++) {
    if (NAME_is_counted(i, &axis, &source)) trim(&tensors[i], axis, &tensors[source]);
    if (i >= inputs && i < path_count) transfer(paths[i], &tensors[i], 0);
    vkDestroyBuffer(gpu.device, buffers[i].buffer, NULL);
    vkFreeMemory(gpu.device, tensors[i].memory, NULL);
  }
  free(extents);
  free(tensors);
  free(buffers);
  vkDestroyDevice(gpu.device, NULL);
  vkDestroyInstance(gpu.instance, NULL);
  return 0;
}
