/* Runs a bundle with nothing but Vulkan and the header that `spv-compile --c-header` writes.
 *
 *   cc -I BUNDLE tools/run_bundle.c -lvulkan -o run_bundle
 *   ./run_bundle BUNDLE INPUT.bin... OUTPUT.bin...
 *
 * The files hold raw elements, row-major. All data passes through one staging buffer, which is
 * right on every kind of device. */

#include <stdarg.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <vulkan/vulkan.h>

#include "bundle.h"

#if BUNDLE_NEEDS_COOPERATIVE_MATRIX && !defined(VK_KHR_cooperative_matrix)
#error "This bundle uses VK_KHR_cooperative_matrix: build with newer Vulkan headers."
#endif

#define TYPE(name) .sType = VK_STRUCTURE_TYPE_##name
#define CHECK(call) check(call, #call)
#define MEMORY_MODEL (BUNDLE_NEEDS_MEMORY_MODEL || BUNDLE_NEEDS_COOPERATIVE_MATRIX)
#define FLOAT_CONTROLS (BUNDLE_NEEDS_FLOAT_CONTROLS | BUNDLE_NEEDS_FLOAT_CONTROLS64)
#define EACH(i, count) for (int i = 0; i < (int)(count); i++)

struct memory { VkBuffer buffer; VkDeviceMemory memory; };
struct pipeline { VkDescriptorSetLayout set; VkPipelineLayout layout; VkPipeline pipeline; };

static VkInstance instance;
static VkPhysicalDevice physical;
static VkDevice device;
static uint32_t family;
static int full_subgroups, choose_subgroup_size;
static struct memory memories[BUNDLE_ALLOCATION_COUNT + 1];
static struct pipeline pipelines[BUNDLE_SHADER_COUNT + 1];

static void require(int holds, const char *format, ...) {
  va_list arguments;
  if (holds) return;
  va_start(arguments, format);
  fputs("run_bundle: ", stderr);
  vfprintf(stderr, format, arguments);
  fputc('\n', stderr);
  va_end(arguments);
  exit(1);
}

static void check(VkResult result, const char *call) {
  const char *remedy = result == VK_ERROR_OUT_OF_HOST_MEMORY ||
    result == VK_ERROR_OUT_OF_DEVICE_MEMORY || result == VK_ERROR_DEVICE_LOST ?
    "compile for a smaller batch" : "check the driver with vulkaninfo";
  require(result >= 0, "%s failed with VkResult %d: %s", call, result, remedy);
}

static void read_file(const char *path, void *to, uint64_t size) {
  FILE *file = fopen(path, "rb");
  require(file != NULL, "cannot open %s", path);
  int exact = fread(to, 1, size, file) == size && fgetc(file) == EOF;
  require(exact, "%s must hold %llu bytes", path, (unsigned long long)size);
  fclose(file);
}

static void *read_bundle_file(const char *folder, const struct bundle_file *file) {
  char path[4096];
  uint32_t table[256], crc = 0xFFFFFFFF;
  unsigned char *data = malloc(file->size + 1);
  require(data != NULL, "out of memory");
  int length = snprintf(path, sizeof path, "%s/%s", folder, file->name);
  require(length < (int)sizeof path, "the bundle's path is too long");
  read_file(path, data, file->size);
  EACH(i, 256) {
    table[i] = i;
    EACH(bit, 8) table[i] = table[i] >> 1 ^ (table[i] & 1 ? 0xEDB88320 : 0);
  }
  for (uint64_t i = 0; i < file->size; i++) crc = crc >> 8 ^ table[(crc ^ data[i]) & 255];
  require(~crc == file->crc32, "%s is altered, or is not from the bundle of this build", path);
  return data;
}

/* With no device, asks the instance. */
static int has_extension(VkPhysicalDevice of, const char *name) {
  static VkExtensionProperties all[2048];
  uint32_t count = 2048;
  CHECK(of ? vkEnumerateDeviceExtensionProperties(of, NULL, &count, all)
           : vkEnumerateInstanceExtensionProperties(NULL, &count, all));
  EACH(i, count) if (!strcmp(all[i].extensionName, name)) return 1;
  return 0;
}

static void choose_device(void) {
  static const int rank[] = {0, 3, 4, 2, 1}; /* By VkPhysicalDeviceType. */
  const char *portability = "VK_KHR_portability_enumeration";
  uint32_t portable = has_extension(NULL, portability), count = 64;
  VkApplicationInfo application = {TYPE(APPLICATION_INFO), .apiVersion = VK_API_VERSION_1_3};
  VkInstanceCreateInfo info = {TYPE(INSTANCE_CREATE_INFO), .pApplicationInfo = &application,
    .flags = portable, .enabledExtensionCount = portable, .ppEnabledExtensionNames = &portability};
  VkPhysicalDevice all[64];
  int best = -1;
  CHECK(vkCreateInstance(&info, NULL, &instance));
  CHECK(vkEnumeratePhysicalDevices(instance, &count, all));
  EACH(i, count) {
    VkPhysicalDeviceProperties properties;
    VkQueueFamilyProperties families[64];
    uint32_t family_count = 64;
    vkGetPhysicalDeviceProperties(all[i], &properties);
    vkGetPhysicalDeviceQueueFamilyProperties(all[i], &family_count, families);
    int worth = properties.deviceType < 5 ? rank[properties.deviceType] : 0;
    EACH(f, family_count) {
      int computes = families[f].queueFlags & VK_QUEUE_COMPUTE_BIT;
      if (computes && properties.apiVersion >= VK_API_VERSION_1_1 && worth > best)
        best = worth, physical = all[i], family = f;
    }
  }
  require(best >= 0, "no device has Vulkan 1.1: install a driver");
}

static void need(int holds, const char *what) {
  require(holds, "the device lacks the bundle's %s: compile it for this device", what);
}

static void check_limits(int size_control) {
  VkPhysicalDeviceSubgroupSizeControlProperties sizes = {
    TYPE(PHYSICAL_DEVICE_SUBGROUP_SIZE_CONTROL_PROPERTIES)};
  VkPhysicalDeviceSubgroupProperties subgroup = {TYPE(PHYSICAL_DEVICE_SUBGROUP_PROPERTIES),
    .pNext = size_control ? &sizes : NULL};
  VkPhysicalDeviceMaintenance3Properties memory = {TYPE(PHYSICAL_DEVICE_MAINTENANCE_3_PROPERTIES),
    .pNext = &subgroup};
  VkPhysicalDeviceFloatControlsProperties floats = {TYPE(PHYSICAL_DEVICE_FLOAT_CONTROLS_PROPERTIES),
    .pNext = &memory};
  VkPhysicalDeviceProperties2 all = {TYPE(PHYSICAL_DEVICE_PROPERTIES_2),
    .pNext = FLOAT_CONTROLS ? (void *)&floats : &memory};
  const VkPhysicalDeviceLimits *limits = &all.properties.limits;
  vkGetPhysicalDeviceProperties2(physical, &all);
  const struct { uint64_t needed, most; const char *what; } table[] = {
    {BUNDLE_NEEDS_INVOCATIONS, limits->maxComputeWorkGroupInvocations, "workgroup size"},
    {BUNDLE_NEEDS_INVOCATIONS, limits->maxComputeWorkGroupSize[0], "workgroup size"},
    {BUNDLE_NEEDS_SHARED_BYTES, limits->maxComputeSharedMemorySize, "shared memory"},
    {BUNDLE_NEEDS_BINDINGS, limits->maxPerStageDescriptorStorageBuffers, "number of bindings"},
    {BUNDLE_NEEDS_BUFFER_RANGE, limits->maxStorageBufferRange, "buffer range"},
    {BUNDLE_NEEDS_ALLOCATION, memory.maxMemoryAllocationSize, "allocation size"},
    {BUNDLE_ALLOCATION_COUNT + 1, limits->maxMemoryAllocationCount, "number of allocations"},
    {BUNDLE_NEEDS_FLOAT_CONTROLS, floats.shaderSignedZeroInfNanPreserveFloat32, "float controls"},
    {BUNDLE_NEEDS_FLOAT_CONTROLS64, floats.shaderSignedZeroInfNanPreserveFloat64, "float controls"},
  };
  EACH(i, sizeof table / sizeof *table) need(table[i].needed <= table[i].most, table[i].what);
  EACH(i, BUNDLE_DISPATCH_COUNT) EACH(axis, 3)
    need(bundle_dispatches[i].workgroup_count[axis] <= limits->maxComputeWorkGroupCount[axis],
         "workgroup count");
  uint32_t operations = BUNDLE_NEEDS_SUBGROUP_BASIC | BUNDLE_NEEDS_SUBGROUP_VOTE << 1 |
    BUNDLE_NEEDS_SUBGROUP_ARITHMETIC << 2 | BUNDLE_NEEDS_SUBGROUP_BALLOT << 3 |
    BUNDLE_NEEDS_SUBGROUP_SHUFFLE << 4 | BUNDLE_NEEDS_SUBGROUP_SHUFFLE_RELATIVE << 5 |
    BUNDLE_NEEDS_SUBGROUP_CLUSTERED << 6;
  need((subgroup.supportedOperations & operations) == operations, "subgroup operations");
  uint32_t size = BUNDLE_NEEDS_SUBGROUP_SIZE, invocations = BUNDLE_NEEDS_INVOCATIONS;
  /* Others than NVIDIA, Apple and software may run narrower subgroups than they state. */
  int fixed = all.properties.vendorID == 0x10DE || all.properties.vendorID == 0x106B ||
              all.properties.deviceType == VK_PHYSICAL_DEVICE_TYPE_CPU ||
              (size_control && sizes.minSubgroupSize == sizes.maxSubgroupSize);
  full_subgroups = size_control;
  choose_subgroup_size = sizes.minSubgroupSize < sizes.maxSubgroupSize &&
                         sizes.requiredSubgroupSizeStages & VK_SHADER_STAGE_COMPUTE_BIT;
  int in_range = sizes.minSubgroupSize <= size && size <= sizes.maxSubgroupSize &&
                 invocations <= (uint64_t)size * sizes.maxComputeWorkgroupSubgroups;
  int is_default = size == subgroup.subgroupSize && fixed;
  need(!size || (choose_subgroup_size ? in_range : is_default), "subgroup size");
  /* Older releases of lavapipe end loops early and say nothing. */
  int capped = strstr(all.properties.deviceName, "llvmpipe") &&
               all.properties.driverVersion < VK_MAKE_API_VERSION(0, 26, 2, 0);
  need(!capped || BUNDLE_NEEDS_LOOP_TRIPS <= 65535, "loop length");
}

static void open_device(void) {
  const char *extensions[16];
  uint32_t count = 0;
  VkPhysicalDeviceProperties properties;
  vkGetPhysicalDeviceProperties(physical, &properties);
  /* vkCreateDevice refuses a feature that the device lacks. */
  VkPhysicalDeviceFeatures2 features = {TYPE(PHYSICAL_DEVICE_FEATURES_2), .features = {
    .shaderInt16 = BUNDLE_NEEDS_INT16, .shaderInt64 = BUNDLE_NEEDS_INT64,
    .shaderFloat64 = BUNDLE_NEEDS_FLOAT64}};
#define EXTENSION(needed, name, core) \
  if ((needed) && VK_API_VERSION_MINOR(properties.apiVersion) < core) \
    need(has_extension(physical, name), name), extensions[count++] = name
#define FEATURE(needed, extension, core, type, tag, ...) \
  VkPhysicalDevice##type type = {TYPE(PHYSICAL_DEVICE_##tag), .pNext = features.pNext, __VA_ARGS__}; \
  if (needed) features.pNext = &type; \
  EXTENSION(needed, extension, core)
  VkPhysicalDevice16BitStorageFeatures storage16 = {TYPE(PHYSICAL_DEVICE_16BIT_STORAGE_FEATURES),
    .storageBuffer16BitAccess = BUNDLE_NEEDS_STORAGE16};
  VkPhysicalDevice8BitStorageFeatures storage8 = {TYPE(PHYSICAL_DEVICE_8BIT_STORAGE_FEATURES),
    .pNext = &storage16, .storageBuffer8BitAccess = 1};
  features.pNext = BUNDLE_NEEDS_STORAGE8 ? (void *)&storage8 : &storage16;
  EXTENSION(BUNDLE_NEEDS_STORAGE8, "VK_KHR_8bit_storage", 2);
  EXTENSION(FLOAT_CONTROLS, "VK_KHR_shader_float_controls", 2);
  EXTENSION(has_extension(physical, "VK_KHR_portability_subset"), "VK_KHR_portability_subset", 999);
  int size_control = BUNDLE_NEEDS_SUBGROUP_SIZE && (properties.apiVersion >= VK_API_VERSION_1_3 ||
    has_extension(physical, "VK_EXT_subgroup_size_control"));
  FEATURE(size_control, "VK_EXT_subgroup_size_control", 3, SubgroupSizeControlFeatures,
          SUBGROUP_SIZE_CONTROL_FEATURES, .subgroupSizeControl = 1, .computeFullSubgroups = 1);
  FEATURE(BUNDLE_NEEDS_FLOAT16 | BUNDLE_NEEDS_INT8, "VK_KHR_shader_float16_int8", 2,
          ShaderFloat16Int8Features, SHADER_FLOAT16_INT8_FEATURES,
          .shaderFloat16 = BUNDLE_NEEDS_FLOAT16, .shaderInt8 = BUNDLE_NEEDS_INT8);
  FEATURE(BUNDLE_NEEDS_SUBGROUP_BASIC && properties.apiVersion >= VK_API_VERSION_1_2,
          "VK_KHR_shader_subgroup_extended_types", 2, ShaderSubgroupExtendedTypesFeatures,
          SHADER_SUBGROUP_EXTENDED_TYPES_FEATURES, .shaderSubgroupExtendedTypes = 1);
  FEATURE(BUNDLE_NEEDS_INTEGER_DOT_PRODUCT, "VK_KHR_shader_integer_dot_product", 3,
          ShaderIntegerDotProductFeatures, SHADER_INTEGER_DOT_PRODUCT_FEATURES,
          .shaderIntegerDotProduct = 1);
  FEATURE(MEMORY_MODEL, "VK_KHR_vulkan_memory_model", 2, VulkanMemoryModelFeatures,
          VULKAN_MEMORY_MODEL_FEATURES, .vulkanMemoryModel = 1, .vulkanMemoryModelDeviceScope = 1);
#if BUNDLE_NEEDS_COOPERATIVE_MATRIX
  FEATURE(1, "VK_KHR_cooperative_matrix", 999, CooperativeMatrixFeaturesKHR,
          COOPERATIVE_MATRIX_FEATURES_KHR, .cooperativeMatrix = 1);
  static VkCooperativeMatrixPropertiesKHR offers[256];
  uint32_t offer_count = 256;
  EACH(i, offer_count) offers[i].sType = VK_STRUCTURE_TYPE_COOPERATIVE_MATRIX_PROPERTIES_KHR;
  CHECK(((PFN_vkGetPhysicalDeviceCooperativeMatrixPropertiesKHR)vkGetInstanceProcAddr(instance,
    "vkGetPhysicalDeviceCooperativeMatrixPropertiesKHR"))(physical, &offer_count, offers));
  EACH(i, BUNDLE_MATRIX_COUNT) {
    const struct bundle_matrix_shape *it = &bundle_matrices[i];
    int found = 0;
    for (VkCooperativeMatrixPropertiesKHR *o = offers; o < offers + offer_count; o++)
      found |= o->MSize == it->m && o->NSize == it->n && o->KSize == it->k &&
               o->AType == it->operand && o->BType == it->operand && o->CType == it->accumulator &&
               o->ResultType == it->accumulator && o->scope == VK_SCOPE_SUBGROUP_KHR &&
               !o->saturatingAccumulation;
    need(found, "matrix shapes");
  }
#endif
  need(size_control || !BUNDLE_NEEDS_COOPERATIVE_MATRIX, "full subgroups");
  check_limits(size_control);
  float priority = 1;
  VkDeviceQueueCreateInfo queue = {TYPE(DEVICE_QUEUE_CREATE_INFO), .queueFamilyIndex = family,
    .queueCount = 1, .pQueuePriorities = &priority};
  VkDeviceCreateInfo info = {TYPE(DEVICE_CREATE_INFO), .pNext = &features,
    .queueCreateInfoCount = 1, .pQueueCreateInfos = &queue,
    .enabledExtensionCount = count, .ppEnabledExtensionNames = extensions};
  VkResult result = vkCreateDevice(physical, &info, NULL, &device);
  need(result != VK_ERROR_FEATURE_NOT_PRESENT, "features");
  check(result, "vkCreateDevice");
}

static struct memory allocate(uint64_t size, VkMemoryPropertyFlags flags) {
  struct memory result;
  VkMemoryRequirements needs;
  VkPhysicalDeviceMemoryProperties offered;
  VkBufferCreateInfo buffer = {TYPE(BUFFER_CREATE_INFO), .size = size,
    .usage = VK_BUFFER_USAGE_STORAGE_BUFFER_BIT | VK_BUFFER_USAGE_TRANSFER_SRC_BIT |
             VK_BUFFER_USAGE_TRANSFER_DST_BIT};
  CHECK(vkCreateBuffer(device, &buffer, NULL, &result.buffer));
  vkGetBufferMemoryRequirements(device, result.buffer, &needs);
  vkGetPhysicalDeviceMemoryProperties(physical, &offered);
  uint32_t type = 0; /* Vulkan promises buffers a local type, and a visible coherent one. */
  while (!(needs.memoryTypeBits >> type & 1) ||
         (offered.memoryTypes[type].propertyFlags & flags) != flags)
    require(++type < offered.memoryTypeCount, "the device has no suitable memory");
  VkMemoryAllocateInfo memory = {TYPE(MEMORY_ALLOCATE_INFO), .allocationSize = needs.size,
    .memoryTypeIndex = type};
  CHECK(vkAllocateMemory(device, &memory, NULL, &result.memory));
  CHECK(vkBindBufferMemory(device, result.buffer, result.memory, 0));
  return result;
}

static void release(struct memory it) {
  vkDestroyBuffer(device, it.buffer, NULL);
  vkFreeMemory(device, it.memory, NULL);
}

static struct pipeline make_pipeline(const char *folder, const struct bundle_shader *shader) {
  struct pipeline result;
  VkDescriptorSetLayoutBinding bindings[BUNDLE_NEEDS_BINDINGS + 1];
  EACH(i, shader->binding_count) bindings[i] = (VkDescriptorSetLayoutBinding){
    i, VK_DESCRIPTOR_TYPE_STORAGE_BUFFER, 1, VK_SHADER_STAGE_COMPUTE_BIT, NULL};
  VkDescriptorSetLayoutCreateInfo set = {TYPE(DESCRIPTOR_SET_LAYOUT_CREATE_INFO),
    .bindingCount = shader->binding_count, .pBindings = bindings};
  CHECK(vkCreateDescriptorSetLayout(device, &set, NULL, &result.set));
  VkPipelineLayoutCreateInfo layout = {TYPE(PIPELINE_LAYOUT_CREATE_INFO), .setLayoutCount = 1,
    .pSetLayouts = &result.set};
  CHECK(vkCreatePipelineLayout(device, &layout, NULL, &result.layout));
  void *code = read_bundle_file(folder, &shader->file);
  VkShaderModuleCreateInfo module = {TYPE(SHADER_MODULE_CREATE_INFO),
    .codeSize = shader->file.size, .pCode = code};
  VkPipelineShaderStageRequiredSubgroupSizeCreateInfo size = {
    TYPE(PIPELINE_SHADER_STAGE_REQUIRED_SUBGROUP_SIZE_CREATE_INFO),
    .requiredSubgroupSize = shader->subgroup_size};
  VkComputePipelineCreateInfo info = {TYPE(COMPUTE_PIPELINE_CREATE_INFO), .layout = result.layout,
    .stage = {TYPE(PIPELINE_SHADER_STAGE_CREATE_INFO), .stage = VK_SHADER_STAGE_COMPUTE_BIT,
              .pName = shader->entry_point}};
  if (shader->subgroup_size && choose_subgroup_size) info.stage.pNext = &size;
  if (shader->subgroup_size && full_subgroups)
    info.stage.flags = VK_PIPELINE_SHADER_STAGE_CREATE_REQUIRE_FULL_SUBGROUPS_BIT;
  CHECK(vkCreateShaderModule(device, &module, NULL, &info.stage.module));
  CHECK(vkCreateComputePipelines(device, VK_NULL_HANDLE, 1, &info, NULL, &result.pipeline));
  vkDestroyShaderModule(device, info.stage.module, NULL);
  free(code);
  return result;
}

static void barrier(VkCommandBuffer commands) {
  VkPipelineStageFlags work = VK_PIPELINE_STAGE_COMPUTE_SHADER_BIT | VK_PIPELINE_STAGE_TRANSFER_BIT;
  VkAccessFlags writes = VK_ACCESS_SHADER_WRITE_BIT | VK_ACCESS_TRANSFER_WRITE_BIT;
  VkMemoryBarrier memory = {TYPE(MEMORY_BARRIER), .srcAccessMask = writes, .dstAccessMask =
    writes | VK_ACCESS_SHADER_READ_BIT | VK_ACCESS_TRANSFER_READ_BIT | VK_ACCESS_HOST_READ_BIT};
  vkCmdPipelineBarrier(commands, work, work | VK_PIPELINE_STAGE_HOST_BIT, 0, 1, &memory, 0, 0, 0, 0);
}

static void dispatch(VkCommandBuffer commands, VkDescriptorPool pool,
                     const struct bundle_dispatch *step) {
  const struct pipeline *it = &pipelines[step->shader];
  VkDescriptorSet set;
  VkDescriptorSetAllocateInfo info = {TYPE(DESCRIPTOR_SET_ALLOCATE_INFO), .descriptorPool = pool,
    .descriptorSetCount = 1, .pSetLayouts = &it->set};
  CHECK(vkAllocateDescriptorSets(device, &info, &set));
  EACH(i, bundle_shaders[step->shader].binding_count) {
    const struct bundle_binding *binding = &bundle_bindings[step->first_binding + i];
    VkDescriptorBufferInfo range = {memories[bundle_buffers[binding->buffer].allocation].buffer,
                                    binding->offset, binding->size};
    VkWriteDescriptorSet write = {TYPE(WRITE_DESCRIPTOR_SET), .dstSet = set, .dstBinding = i,
      .descriptorCount = 1, .descriptorType = VK_DESCRIPTOR_TYPE_STORAGE_BUFFER,
      .pBufferInfo = &range};
    vkUpdateDescriptorSets(device, 1, &write, 0, NULL);
  }
  if (step->barrier) barrier(commands);
  vkCmdBindPipeline(commands, VK_PIPELINE_BIND_POINT_COMPUTE, it->pipeline);
  vkCmdBindDescriptorSets(commands, VK_PIPELINE_BIND_POINT_COMPUTE, it->layout, 0, 1, &set, 0, 0);
  const uint32_t *count = step->workgroup_count;
  vkCmdDispatch(commands, count[0], count[1], count[2]);
}

int main(int argc, char **argv) {
  static uint64_t staged_at[BUNDLE_BUFFER_COUNT + 1];
  uint64_t staged = 16;
  int counts[4] = {0}, argument = 2;
  EACH(i, BUNDLE_BUFFER_COUNT) {
    counts[bundle_buffers[i].kind]++;
    staged_at[i] = staged;
    if (bundle_buffers[i].kind != BUNDLE_TEMPORARY) staged += bundle_allocations[bundle_buffers[i].allocation];
  }
  if (argc != 2 + counts[BUNDLE_INPUT] + counts[BUNDLE_OUTPUT]) {
    fputs("usage: run_bundle BUNDLE", stderr);
    EACH(kind, 2) EACH(i, BUNDLE_BUFFER_COUNT) if ((int)bundle_buffers[i].kind == kind)
      fprintf(stderr, " %s_%s.bin", kind ? "OUTPUT" : "INPUT", bundle_buffers[i].type);
    fputc('\n', stderr);
    return 2;
  }
  choose_device();
  open_device();
  EACH(i, BUNDLE_SHADER_COUNT) pipelines[i] = make_pipeline(argv[1], &bundle_shaders[i]);
  EACH(i, BUNDLE_ALLOCATION_COUNT)
    memories[i] = allocate(bundle_allocations[i], VK_MEMORY_PROPERTY_DEVICE_LOCAL_BIT);
  struct memory stage =
    allocate(staged, VK_MEMORY_PROPERTY_HOST_VISIBLE_BIT | VK_MEMORY_PROPERTY_HOST_COHERENT_BIT);
  void *mapping;
  CHECK(vkMapMemory(device, stage.memory, 0, staged, 0, &mapping));
  char *host = memset(mapping, 0, staged);

  VkDescriptorPool descriptors;
  VkDescriptorPoolSize size = {VK_DESCRIPTOR_TYPE_STORAGE_BUFFER, BUNDLE_BINDING_COUNT + 1};
  CHECK(vkCreateDescriptorPool(device, &(VkDescriptorPoolCreateInfo){
    TYPE(DESCRIPTOR_POOL_CREATE_INFO), .maxSets = BUNDLE_DISPATCH_COUNT + 1, .poolSizeCount = 1,
    .pPoolSizes = &size}, NULL, &descriptors));
  VkCommandPool pool;
  VkCommandPoolCreateInfo pool_info = {TYPE(COMMAND_POOL_CREATE_INFO), .queueFamilyIndex = family};
  CHECK(vkCreateCommandPool(device, &pool_info, NULL, &pool));
  VkCommandBuffer commands;
  VkCommandBufferAllocateInfo one = {TYPE(COMMAND_BUFFER_ALLOCATE_INFO), .commandPool = pool,
    .commandBufferCount = 1};
  CHECK(vkAllocateCommandBuffers(device, &one, &commands));
  VkCommandBufferBeginInfo begin = {TYPE(COMMAND_BUFFER_BEGIN_INFO)};
  CHECK(vkBeginCommandBuffer(commands, &begin));

  char *weights = bundle_weights.size ? read_bundle_file(argv[1], &bundle_weights) : NULL;
  EACH(i, BUNDLE_BUFFER_COUNT) {
    const struct bundle_buffer *it = &bundle_buffers[i];
    if (it->kind == BUNDLE_INPUT) read_file(argv[argument++], host + staged_at[i], it->bytes);
    else if (it->kind == BUNDLE_CONSTANT && weights)
      memcpy(host + staged_at[i], weights + it->weights_offset, it->bytes);
    else continue;
    VkBufferCopy region = {staged_at[i], 0, bundle_allocations[it->allocation]};
    vkCmdCopyBuffer(commands, stage.buffer, memories[it->allocation].buffer, 1, &region);
  }
  free(weights);
  barrier(commands);
  EACH(i, BUNDLE_DISPATCH_COUNT) dispatch(commands, descriptors, &bundle_dispatches[i]);
  barrier(commands);
  EACH(i, BUNDLE_BUFFER_COUNT) if (bundle_buffers[i].kind == BUNDLE_OUTPUT) {
    uint32_t from = bundle_buffers[i].allocation;
    VkBufferCopy region = {0, staged_at[i], bundle_allocations[from]};
    vkCmdCopyBuffer(commands, memories[from].buffer, stage.buffer, 1, &region);
  }
  barrier(commands);
  CHECK(vkEndCommandBuffer(commands));

  VkQueue queue;
  VkSubmitInfo submit = {TYPE(SUBMIT_INFO), .commandBufferCount = 1, .pCommandBuffers = &commands};
  vkGetDeviceQueue(device, family, 0, &queue);
  CHECK(vkQueueSubmit(queue, 1, &submit, VK_NULL_HANDLE));
  CHECK(vkQueueWaitIdle(queue));
  EACH(i, BUNDLE_BUFFER_COUNT) if (bundle_buffers[i].kind == BUNDLE_OUTPUT) {
    const char *path = argv[argument++];
    uint64_t bytes = bundle_buffers[i].bytes;
    FILE *file = fopen(path, "wb");
    require(file && fwrite(host + staged_at[i], 1, bytes, file) == bytes && !fclose(file),
            "cannot write %s", path);
  }

  vkDestroyCommandPool(device, pool, NULL);
  vkDestroyDescriptorPool(device, descriptors, NULL);
  EACH(i, BUNDLE_SHADER_COUNT) {
    vkDestroyPipeline(device, pipelines[i].pipeline, NULL);
    vkDestroyPipelineLayout(device, pipelines[i].layout, NULL);
    vkDestroyDescriptorSetLayout(device, pipelines[i].set, NULL);
  }
  EACH(i, BUNDLE_ALLOCATION_COUNT) release(memories[i]);
  release(stage);
  vkDestroyDevice(device, NULL);
  vkDestroyInstance(instance, NULL);
  return 0;
}
