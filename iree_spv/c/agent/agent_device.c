/* Tells the host what the driver says of its devices, and opens one. The host draws the conclusions,
 * as it does for its own devices, so structures cross as a 64-bit machine lays them out. */
#define _DEFAULT_SOURCE
#include <dlfcn.h>
#include <unistd.h>

#include "agent.h"

#define MOST_FAMILIES 64
#define MOST_MATRICES 256
#define MATRIX_OFFER ((VkStructureType)1000506001) /* Headers before 1.3.255 lack it. */

struct aligned_pair { uint32_t low; uint64_t high; };
typedef char needs_aligned_64_bit_fields[sizeof(struct aligned_pair) == 16 ? 1 : -1];

/* Room for any structure of a pNext chain. */
struct chained { VkStructureType sType; void *pNext; uint64_t fields[1024]; };
struct matrix_offer { VkStructureType sType; void *pNext; uint32_t fields[9]; };
typedef VkResult(VKAPI_PTR *PFN_vkGetMatrixOffers)(VkPhysicalDevice, uint32_t *, struct matrix_offer *);

static iree_spv_status start_vulkan(struct agent *agent, iree_spv_error *error) {
  static const char *const loaders[] = {"libvulkan.so.1", "libvulkan.so", "libvulkan.1.dylib"};
  const char *portability = "VK_KHR_portability_enumeration";
  iree_spv_device *gpu = &agent->gpu;
  void *loader = NULL;
  for (size_t i = 0; !loader && i < COUNT(loaders); i++) loader = dlopen(loaders[i], RTLD_NOW);
  void *entry = loader ? dlsym(loader, "vkGetInstanceProcAddr") : NULL;
  if (!entry)
    return NAME_fail(error, IREE_SPV_UNSUPPORTED, "no Vulkan loader was found there: install one");
  memcpy(&gpu->get_instance_proc_addr, &entry, sizeof entry);
  PFN_vkCreateInstance create = (PFN_vkCreateInstance)gpu->get_instance_proc_addr(NULL, "vkCreateInstance");
  STRUCTURE(VkApplicationInfo, application, APPLICATION_INFO);
  application.apiVersion = gpu->api_version = VK_API_VERSION_1_3;
  STRUCTURE(VkInstanceCreateInfo, info, INSTANCE_CREATE_INFO);
  info.pApplicationInfo = &application;
  VkResult result = create(&info, NULL, &gpu->instance);
  if (result == VK_ERROR_INCOMPATIBLE_DRIVER) { /* The loader shows MoltenVK only on request. */
    info.flags = 1;                             /* ENUMERATE_PORTABILITY */
    info.enabledExtensionCount = 1;
    info.ppEnabledExtensionNames = &portability;
    result = create(&info, NULL, &gpu->instance);
  }
#define LOAD(name)                                                                         \
  if (result >= 0 &&                                                                       \
      !(agent->vk.name = (PFN_vk##name)gpu->get_instance_proc_addr(gpu->instance, "vk" #name))) \
    result = VK_ERROR_INCOMPATIBLE_DRIVER;
  AGENT_FUNCTIONS(LOAD)
  uint32_t count = COUNT(agent->devices);
  if (result < 0 || agent->vk.EnumeratePhysicalDevices(gpu->instance, &count, agent->devices) < 0 || !count)
    return NAME_fail(error, IREE_SPV_UNSUPPORTED,
                     "no driver there has a device for Vulkan 1.1 or later: install one");
  agent->device_count = count;
  return IREE_SPV_OK;
}

static int has_intel_processor(void) {
#if defined __x86_64__ && defined __GNUC__
  return __builtin_cpu_is("intel");
#else
  return 0;
#endif
}

/* One of the limits is a size_t. */
static void put_properties(struct reply *reply, const VkPhysicalDeviceProperties *properties) {
  const size_t head = offsetof(VkPhysicalDeviceProperties, limits.viewportSubPixelBits) + 4;
  const size_t tail = offsetof(VkPhysicalDeviceProperties, limits.minTexelBufferOffsetAlignment);
  const size_t padding = (8 - head % 8) % 8, rest = sizeof *properties - tail;
  put(reply, (int64_t)(head + padding + 8 + rest));
  put_raw(reply, properties, head);
  put_raw(reply, "\0\0\0\0", padding);
  put(reply, (int64_t)properties->limits.minMemoryMapAlignment);
  put_raw(reply, (const char *)properties + tail, rest);
}

iree_spv_status list_devices(struct agent *agent, struct request *request, struct reply *reply,
                             iree_spv_error *error) {
  REQUIRE(is_whole(request));
  if (!agent->device_count) TRY(start_vulkan(agent, error));
  put(reply, sysconf(_SC_NPROCESSORS_ONLN));
  put(reply, has_intel_processor());
  put(reply, agent->device_count);
  for (VkPhysicalDevice *it = agent->devices; it < agent->devices + agent->device_count; it++) {
    VkPhysicalDeviceProperties properties;
    VkQueueFamilyProperties families[MOST_FAMILIES];
    uint32_t count = MOST_FAMILIES;
    memset(&properties, 0, sizeof properties);
    agent->vk.GetPhysicalDeviceProperties(*it, &properties);
    put_properties(reply, &properties);
    agent->vk.GetPhysicalDeviceQueueFamilyProperties(*it, &count, families);
    put_bytes(reply, families, count * sizeof *families);
    VULKAN(EnumerateDeviceExtensionProperties, *it, NULL, &count, NULL);
    VkExtensionProperties *extensions = (VkExtensionProperties *)calloc(count + 1, sizeof *extensions);
    if (!extensions) return NAME_out_of_host_memory(error);
    VkResult result = agent->vk.EnumerateDeviceExtensionProperties(*it, NULL, &count, extensions);
    put_bytes(reply, extensions, count * sizeof *extensions);
    free(extensions);
    TRY(NAME_status_of(result, "vkEnumerateDeviceExtensionProperties", error));
  }
  return IREE_SPV_OK;
}

/* Fills one structure of features or of properties, and gives its fields. */
iree_spv_status query_device(struct agent *agent, struct request *request, struct reply *reply,
                             iree_spv_error *error) {
  static struct chained asked;
  uint32_t device = take32(request), is_of_features = take32(request), type = take32(request);
  uint32_t size = take32(request);
  REQUIRE(is_whole(request) && device < agent->device_count);
  REQUIRE(type <= INT32_MAX && size <= sizeof asked.fields);
  STRUCTURE(VkPhysicalDeviceFeatures2, features, PHYSICAL_DEVICE_FEATURES_2);
  STRUCTURE(VkPhysicalDeviceProperties2, properties, PHYSICAL_DEVICE_PROPERTIES_2);
  memset(&asked, 0, sizeof asked);
  asked.sType = (VkStructureType)type;
  if (asked.sType != features.sType && asked.sType != properties.sType)
    features.pNext = properties.pNext = &asked;
  if (is_of_features) agent->vk.GetPhysicalDeviceFeatures2(agent->devices[device], &features);
  else agent->vk.GetPhysicalDeviceProperties2(agent->devices[device], &properties);
  if (asked.sType == features.sType) memcpy(asked.fields, &features.features, sizeof features.features);
  put_bytes(reply, asked.fields, size);
  return IREE_SPV_OK;
}

static iree_spv_status take_features(struct agent *agent, uint32_t device, uint32_t uses,
                                     iree_spv_features *features, VkDeviceCreateInfo *info,
                                     iree_spv_error *error) {
  struct NAME_tables needy;
  const struct NAME_package package = {1, &needy};
  iree_spv_device gpu = agent->gpu;
  clear_tables(&needy);
  needy.needs.features = uses;
  gpu.physical_device = agent->devices[device];
  memset(features, 0, sizeof *features);
  return NAME_add_features(&package, NULL, &gpu, features, info, error);
}

iree_spv_status list_matrices(struct agent *agent, struct request *request, struct reply *reply,
                              iree_spv_error *error) {
  static struct matrix_offer offers[MOST_MATRICES];
  uint32_t device = take32(request), count = MOST_MATRICES;
  REQUIRE(is_whole(request) && device < agent->device_count);
  iree_spv_features features; /* The loader may offer the function for a device that lacks it. */
  STRUCTURE(VkDeviceCreateInfo, unused, DEVICE_CREATE_INFO);
  TRY(take_features(agent, device, USES_COOPERATIVE_MATRIX, &features, &unused, error));
  PFN_vkGetMatrixOffers ask = (PFN_vkGetMatrixOffers)agent->gpu.get_instance_proc_addr(
    agent->gpu.instance, "vkGetPhysicalDeviceCooperativeMatrixPropertiesKHR");
  for (uint32_t i = 0; i < count; i++) offers[i].sType = MATRIX_OFFER;
  TRY(NAME_status_of(ask(agent->devices[device], &count, offers), "listing matrices", error));
  put(reply, count);
  for (uint32_t i = 0; i < count; i++) put_bytes(reply, offers[i].fields, sizeof offers[i].fields);
  return IREE_SPV_OK;
}

static iree_spv_status equip(struct agent *agent, uint32_t family, iree_spv_error *error) {
  const struct NAME_package package = {1, &agent->nothing};
  VkDevice device = agent->gpu.device;
  clear_tables(&agent->nothing);
  TRY(NAME_create(&package, NULL, &agent->gpu, NULL, NULL, 0, &agent->allocator, error));
  TRY(NAME_allocate_buffer(agent->allocator, STAGING_BYTES,
                           VK_MEMORY_PROPERTY_HOST_VISIBLE_BIT | VK_MEMORY_PROPERTY_HOST_COHERENT_BIT,
                           VK_MEMORY_PROPERTY_HOST_CACHED_BIT, &agent->staging, error));
  TRY(NAME_status_of(agent->allocator->vk.MapMemory(device, agent->staging.memory, 0, VK_WHOLE_SIZE,
                                                    0, &agent->staged), "vkMapMemory", error));
  agent->vk.GetDeviceQueue(device, family, 0, &agent->queue);
  STRUCTURE(VkCommandPoolCreateInfo, pool, COMMAND_POOL_CREATE_INFO);
  pool.queueFamilyIndex = family;
  VULKAN(CreateCommandPool, device, &pool, NULL, &agent->pool);
  STRUCTURE(VkCommandBufferAllocateInfo, one, COMMAND_BUFFER_ALLOCATE_INFO);
  one.commandPool = agent->pool;
  one.commandBufferCount = 1;
  VULKAN(AllocateCommandBuffers, device, &one, &agent->commands);
  STRUCTURE(VkQueryPoolCreateInfo, stamps, QUERY_POOL_CREATE_INFO);
  stamps.queryType = VK_QUERY_TYPE_TIMESTAMP;
  stamps.queryCount = MOST_STAMPS;
  VULKAN(CreateQueryPool, device, &stamps, NULL, &agent->stamps);
  return IREE_SPV_OK;
}

iree_spv_status open_device(struct agent *agent, struct request *request, struct reply *reply,
                            iree_spv_error *error) {
  uint32_t device = take32(request), family = take32(request), uses = take32(request);
  uint32_t is_robust = take32(request), count = MOST_FAMILIES;
  VkQueueFamilyProperties families[MOST_FAMILIES];
  VkPhysicalDeviceProperties properties;
  (void)reply;
  REQUIRE(is_whole(request) && device < agent->device_count && !agent->gpu.device);
  VkPhysicalDevice physical = agent->gpu.physical_device = agent->devices[device];
  agent->vk.GetPhysicalDeviceQueueFamilyProperties(physical, &count, families);
  REQUIRE(family < count && families[family].queueFlags & VK_QUEUE_COMPUTE_BIT);
  agent->vk.GetPhysicalDeviceProperties(physical, &properties);
  agent->limits = properties.limits;
  agent->timestamp_bits = families[family].timestampValidBits;

  float priority = 1;
  iree_spv_features features;
  VkPhysicalDeviceFeatures core;
  memset(&core, 0, sizeof core);
  core.robustBufferAccess = is_robust != 0;
  STRUCTURE(VkDeviceQueueCreateInfo, queue, DEVICE_QUEUE_CREATE_INFO);
  queue.queueFamilyIndex = family;
  queue.queueCount = 1;
  queue.pQueuePriorities = &priority;
  STRUCTURE(VkDeviceCreateInfo, info, DEVICE_CREATE_INFO);
  info.queueCreateInfoCount = 1;
  info.pQueueCreateInfos = &queue;
  info.pEnabledFeatures = &core;
  TRY(take_features(agent, device, uses, &features, &info, error));
  VkDevice made;
  VULKAN(CreateDevice, physical, &info, NULL, &made);
  agent->gpu.device = made;
  agent->is_lost = 1; /* Half a device serves nothing. */
  TRY(equip(agent, family, error));
  agent->is_lost = 0;
  agent->is_open = 1;
  return IREE_SPV_OK;
}

void close_device(struct agent *agent) {
  if (!agent->is_open) return;
  /* The newest come first, so each model goes before the shaders that it borrows. */
  while (agent->objects) destroy_object(agent, agent->objects);
  NAME_free(agent->allocator, &agent->staging);
  NAME_destroy(agent->allocator);
  agent->vk.DestroyQueryPool(agent->gpu.device, agent->stamps, NULL);
  agent->vk.DestroyCommandPool(agent->gpu.device, agent->pool, NULL);
  agent->vk.DestroyDevice(agent->gpu.device, NULL);
}

iree_spv_status begin_commands(struct agent *agent, iree_spv_error *error) {
  STRUCTURE(VkCommandBufferBeginInfo, begin, COMMAND_BUFFER_BEGIN_INFO);
  VULKAN(ResetCommandPool, agent->gpu.device, agent->pool, 0);
  VULKAN(BeginCommandBuffer, agent->commands, &begin);
  return IREE_SPV_OK;
}

iree_spv_status submit_and_wait(struct agent *agent, iree_spv_error *error) {
  STRUCTURE(VkSubmitInfo, submit, SUBMIT_INFO);
  submit.commandBufferCount = 1;
  submit.pCommandBuffers = &agent->commands;
  NAME_record_barrier(agent->allocator, agent->commands);
  VULKAN(EndCommandBuffer, agent->commands);
  VkResult result = agent->vk.QueueSubmit(agent->queue, 1, &submit, VK_NULL_HANDLE);
  if (result >= 0) result = agent->vk.QueueWaitIdle(agent->queue);
  agent->is_lost = result < 0;
  if (result != VK_ERROR_DEVICE_LOST) return NAME_status_of(result, "vkQueueSubmit", error);
  return NAME_fail(error, IREE_SPV_VULKAN_FAILED, "the device was lost, because its driver crashed "
                   "or a dispatch outlasted the system's watchdog");
}
