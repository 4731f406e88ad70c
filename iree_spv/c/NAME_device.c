/* Holds a physical device against each variant's needs, takes the best, and enables what it uses. */
#include <stdio.h>
#include <stdlib.h>

#include "NAME_internal.h"

#define SUBGROUP_OPERATIONS 0x7Fu
#define FLOAT_CONTROLS \
  (USES_FLOAT_CONTROLS | USES_FLOAT_CONTROLS64 | USES_ROUND_TO_EVEN16 | USES_DENORMALS16)
#define NEVER_CORE 99

/* VK_KHR_cooperative_matrix, which headers before 1.3.255 lack. */
#define VK_STRUCTURE_TYPE_PHYSICAL_DEVICE_MATRIX_FEATURES ((VkStructureType)1000506000)
#define VK_STRUCTURE_TYPE_MATRIX_OFFER ((VkStructureType)1000506001)
#define SUBGROUP_SCOPE 3
struct matrix_offer {
  VkStructureType sType;
  void *pNext;
  uint32_t m, n, k, a_type, b_type, c_type, result_type, saturates, scope;
};
typedef VkResult(VKAPI_PTR *PFN_vkGetMatrixOffers)(VkPhysicalDevice, uint32_t *,
                                                   struct matrix_offer *);

/* A feature has a structure of its own, and is mostly also in that of the Vulkan version which
 * took it in. A create info may hold only one of the two. */
struct feature_row {
  const char *name;
  uint32_t needed_by, helps; /* Of enum feature. What it only helps can do without it. */
  size_t storage;            /* Its own structure, within iree_spv_features. */
  VkStructureType own, versioned;
  size_t own_field, versioned_field;
  const char *extension;
  uint32_t core_minor;
};

#define TYPE(tag) VK_STRUCTURE_TYPE_PHYSICAL_DEVICE_##tag
#define FIELD(member, field) \
  (offsetof(iree_spv_features, member.field) - offsetof(iree_spv_features, member))
#define BASIC(field, needed_by)                                                                \
  {#field, needed_by, 0, offsetof(iree_spv_features, core), TYPE(FEATURES_2), TYPE(FEATURES_2), \
   FIELD(core, features.field), FIELD(core, features.field), NULL, 0}
#define PROMOTED(field, needed_by, helps, member, tag, extension, minor)                       \
  {#field, needed_by, helps, offsetof(iree_spv_features, member), TYPE(tag##_FEATURES),        \
   TYPE(VULKAN_1_##minor##_FEATURES), FIELD(member, field),                                    \
   offsetof(VkPhysicalDeviceVulkan1##minor##Features, field), extension, minor}

static const struct feature_row feature_rows[] = {
  BASIC(shaderInt16, USES_INT16),
  BASIC(shaderInt64, USES_INT64),
  BASIC(shaderFloat64, USES_FLOAT64),
  PROMOTED(storageBuffer16BitAccess, USES_STORAGE16, 0, storage16, 16BIT_STORAGE, NULL, 1),
  PROMOTED(storageBuffer8BitAccess, USES_STORAGE8, 0, storage8, 8BIT_STORAGE,
           "VK_KHR_8bit_storage", 2),
  PROMOTED(shaderFloat16, USES_FLOAT16, 0, narrow_types, SHADER_FLOAT16_INT8,
           "VK_KHR_shader_float16_int8", 2),
  PROMOTED(shaderInt8, USES_INT8, 0, narrow_types, SHADER_FLOAT16_INT8,
           "VK_KHR_shader_float16_int8", 2),
  PROMOTED(shaderSubgroupExtendedTypes, 0, SUBGROUP_OPERATIONS, subgroup_types,
           SHADER_SUBGROUP_EXTENDED_TYPES, "VK_KHR_shader_subgroup_extended_types", 2),
  PROMOTED(vulkanMemoryModel, USES_MEMORY_MODEL | USES_COOPERATIVE_MATRIX, 0, memory_model,
           VULKAN_MEMORY_MODEL, "VK_KHR_vulkan_memory_model", 2),
  PROMOTED(vulkanMemoryModelDeviceScope, USES_MEMORY_MODEL | USES_COOPERATIVE_MATRIX, 0,
           memory_model, VULKAN_MEMORY_MODEL, "VK_KHR_vulkan_memory_model", 2),
  PROMOTED(subgroupSizeControl, 0, USES_SUBGROUP_SIZE, subgroup_size, SUBGROUP_SIZE_CONTROL,
           "VK_EXT_subgroup_size_control", 3),
  PROMOTED(computeFullSubgroups, USES_COOPERATIVE_MATRIX, USES_SUBGROUP_SIZE, subgroup_size,
           SUBGROUP_SIZE_CONTROL, "VK_EXT_subgroup_size_control", 3),
  PROMOTED(shaderIntegerDotProduct, USES_INTEGER_DOT_PRODUCT, 0, dot_product,
           SHADER_INTEGER_DOT_PRODUCT, "VK_KHR_shader_integer_dot_product", 3),
  {"cooperativeMatrix", USES_COOPERATIVE_MATRIX, 0, offsetof(iree_spv_features, matrices),
   TYPE(MATRIX_FEATURES), TYPE(MATRIX_FEATURES), FIELD(matrices, cooperativeMatrix),
   FIELD(matrices, cooperativeMatrix), "VK_KHR_cooperative_matrix", NEVER_CORE},
};

/* All that a physical device offers, and in words what a variant misses. */
struct survey {
  uint32_t minor; /* Of the Vulkan version that the application may use on it. */
  uint32_t extension_count, offer_count;
  VkExtensionProperties *extensions;
  struct matrix_offer offers[256];
  iree_spv_features features;
  VkPhysicalDeviceProperties2 properties;
  VkPhysicalDeviceSubgroupProperties subgroups;
  VkPhysicalDeviceMaintenance3Properties allocations;
  VkPhysicalDeviceFloatControlsProperties floats;
  VkPhysicalDeviceSubgroupSizeControlProperties sizes;
  VkPhysicalDeviceDriverProperties driver;
  VkPhysicalDeviceShaderIntegerDotProductProperties dots;
  struct NAME_traits traits;
  const struct NAME_tables *chosen;
  uint32_t lack_count;
  char lacks[640];
};

static VkBool32 *field_at(void *structure, size_t offset) {
  return (VkBool32 *)((char *)structure + offset);
}

/* A chain holds structures of many types, so their common head is copied and not cast to. */
static VkBaseOutStructure head_of(const void *structure) {
  VkBaseOutStructure head;
  memcpy(&head, structure, sizeof head);
  return head;
}

static void *find_in_chain(const void *chain, VkStructureType type) {
  while (chain && head_of(chain).sType != type) chain = head_of(chain).pNext;
  return (void *)chain;
}

/* Returns the new head of the chain. */
static void *prepend(void *structure, VkStructureType type, const void *chain) {
  VkBaseOutStructure head = {type, (VkBaseOutStructure *)chain};
  return memcpy(structure, &head, sizeof head);
}

static int offers_extension(const struct survey *survey, const char *name, uint32_t core_minor) {
  for (uint32_t i = 0; name && i < survey->extension_count; i++)
    if (!strcmp(survey->extensions[i].extensionName, name)) return 1;
  return survey->minor >= core_minor;
}

static int offers_feature(struct survey *survey, const struct feature_row *row) {
  return *field_at(&survey->features, row->storage + row->own_field) != 0;
}

#define LOAD(type, name)                                                           \
  type name = (type)device->get_instance_proc_addr(device->instance, #name);       \
  if (!name)                                                                       \
  return NAME_fail(error, IREE_SPV_UNSUPPORTED, "the instance lacks " #name ": create it " \
                   "for Vulkan 1.1 or later")

static iree_spv_status ask_device(const iree_spv_device *device, struct survey *survey,
                                  iree_spv_error *error) {
  VkPhysicalDevice physical = device->physical_device;
  LOAD(PFN_vkEnumerateDeviceExtensionProperties, vkEnumerateDeviceExtensionProperties);
  LOAD(PFN_vkGetPhysicalDeviceProperties, vkGetPhysicalDeviceProperties);
  LOAD(PFN_vkGetPhysicalDeviceProperties2, vkGetPhysicalDeviceProperties2);
  LOAD(PFN_vkGetPhysicalDeviceFeatures2, vkGetPhysicalDeviceFeatures2);
  LOAD(PFN_vkGetPhysicalDeviceMemoryProperties, vkGetPhysicalDeviceMemoryProperties);

  vkGetPhysicalDeviceProperties(physical, &survey->properties.properties);
  uint32_t version = survey->properties.properties.apiVersion;
  survey->minor = VK_API_VERSION_MINOR(version < device->api_version ? version : device->api_version);
  if (survey->minor < 1)
    return NAME_fail(error, IREE_SPV_UNSUPPORTED, "%s lacks Vulkan 1.1: update its driver",
                     survey->properties.properties.deviceName);
  uint32_t *count = &survey->extension_count;
  TRY(NAME_status_of(vkEnumerateDeviceExtensionProperties(physical, NULL, count, NULL),
                     "vkEnumerateDeviceExtensionProperties", error));
  survey->extensions = (VkExtensionProperties *)calloc(*count + 1, sizeof *survey->extensions);
  if (!survey->extensions) return NAME_out_of_host_memory(error);
  TRY(NAME_status_of(vkEnumerateDeviceExtensionProperties(physical, NULL, count, survey->extensions),
                     "vkEnumerateDeviceExtensionProperties", error));

  VkPhysicalDeviceFeatures2 *features = &survey->features.core;
  features->sType = TYPE(FEATURES_2);
  for (const struct feature_row *row = feature_rows; row < feature_rows + COUNT(feature_rows); row++)
    if (offers_extension(survey, row->extension, row->core_minor) && !find_in_chain(features, row->own))
      features->pNext = prepend((char *)&survey->features + row->storage, row->own, features->pNext);
  vkGetPhysicalDeviceFeatures2(physical, features);

  void *chain = prepend(&survey->subgroups, TYPE(SUBGROUP_PROPERTIES), NULL);
  chain = prepend(&survey->allocations, TYPE(MAINTENANCE_3_PROPERTIES), chain);
  if (offers_extension(survey, "VK_KHR_shader_float_controls", 2))
    chain = prepend(&survey->floats, TYPE(FLOAT_CONTROLS_PROPERTIES), chain);
  if (offers_extension(survey, "VK_EXT_subgroup_size_control", 3))
    chain = prepend(&survey->sizes, TYPE(SUBGROUP_SIZE_CONTROL_PROPERTIES), chain);
  if (offers_extension(survey, "VK_KHR_driver_properties", 2))
    chain = prepend(&survey->driver, TYPE(DRIVER_PROPERTIES), chain);
  if (offers_extension(survey, "VK_KHR_shader_integer_dot_product", 3))
    chain = prepend(&survey->dots, TYPE(SHADER_INTEGER_DOT_PRODUCT_PROPERTIES), chain);
  prepend(&survey->properties, TYPE(PROPERTIES_2), chain);
  vkGetPhysicalDeviceProperties2(physical, &survey->properties);
  vkGetPhysicalDeviceMemoryProperties(physical, &survey->traits.memory);

  if (!survey->features.matrices.cooperativeMatrix) return IREE_SPV_OK;
  LOAD(PFN_vkGetMatrixOffers, vkGetPhysicalDeviceCooperativeMatrixPropertiesKHR);
  survey->offer_count = COUNT(survey->offers);
  for (uint32_t i = 0; i < survey->offer_count; i++)
    survey->offers[i].sType = VK_STRUCTURE_TYPE_MATRIX_OFFER;
  return NAME_status_of(
    vkGetPhysicalDeviceCooperativeMatrixPropertiesKHR(physical, &survey->offer_count, survey->offers),
    "vkGetPhysicalDeviceCooperativeMatrixPropertiesKHR", error);
}

static void need(struct survey *survey, int holds, const char *what) {
  size_t used = strlen(survey->lacks);
  survey->lack_count += !holds;
  if (!holds)
    snprintf(survey->lacks + used, sizeof survey->lacks - used, "%s%s", used ? "; " : "", what);
}

static void need_limit(struct survey *survey, uint64_t needed, uint64_t limit, const char *name) {
  char what[128];
  snprintf(what, sizeof what, "%s of %llu (it has %llu)", name, (unsigned long long)needed,
           (unsigned long long)limit);
  need(survey, needed <= limit, what);
}

static void compare_features(struct survey *survey, const struct NAME_tables *tables) {
  static const char *const operations[] = {
    "basic subgroup operations", "subgroup votes", "subgroup arithmetic", "subgroup ballots",
    "subgroup shuffles", "relative subgroup shuffles", "clustered subgroup operations",
    "quad subgroup operations"};
  const VkPhysicalDeviceFloatControlsProperties *floats = &survey->floats;
  uint32_t uses = tables->needs.features;
  for (const struct feature_row *row = feature_rows; row < feature_rows + COUNT(feature_rows); row++)
    need(survey, !(uses & row->needed_by) || offers_feature(survey, row), row->name);
  uint32_t offered = survey->subgroups.supportedStages & VK_SHADER_STAGE_COMPUTE_BIT
                       ? survey->subgroups.supportedOperations : 0;
  for (uint32_t bit = 0; bit < COUNT(operations); bit++)
    need(survey, !((uses & ~offered) >> bit & 1), operations[bit]);
#define NEED_PROPERTY(use, field) need(survey, !(uses & (use)) || floats->field, #field)
  NEED_PROPERTY(USES_FLOAT_CONTROLS, shaderSignedZeroInfNanPreserveFloat32);
  NEED_PROPERTY(USES_FLOAT_CONTROLS64, shaderSignedZeroInfNanPreserveFloat64);
  NEED_PROPERTY(USES_ROUND_TO_EVEN16, shaderSignedZeroInfNanPreserveFloat16);
  NEED_PROPERTY(USES_ROUND_TO_EVEN16, shaderRoundingModeRTEFloat16);
  NEED_PROPERTY(USES_DENORMALS16, shaderDenormPreserveFloat16);
  /* Shaders set these modes for f16 alone. */
  VkShaderFloatControlsIndependence tied = VK_SHADER_FLOAT_CONTROLS_INDEPENDENCE_NONE;
  need(survey, !(uses & USES_ROUND_TO_EVEN16) || floats->roundingModeIndependence != tied,
       "roundingModeIndependence");
  need(survey, !(uses & USES_DENORMALS16) || floats->denormBehaviorIndependence != tied,
       "denormBehaviorIndependence");
  for (uint32_t i = 0; i < tables->matrix_count; i++) {
    const struct NAME_matrix_row *shape = &tables->matrices[i];
    int found = 0;
    for (const struct matrix_offer *it = survey->offers; it < survey->offers + survey->offer_count; it++)
      found |= it->m == shape->m && it->n == shape->n && it->k == shape->k &&
               it->a_type == shape->operand && it->b_type == shape->operand &&
               it->c_type == shape->accumulator && it->result_type == shape->accumulator &&
               it->scope == SUBGROUP_SCOPE && !it->saturates;
    need(survey, found, shape->description);
  }
}

static void compare_subgroup_size(struct survey *survey, const struct NAME_needs *needs) {
  const VkPhysicalDeviceProperties *properties = &survey->properties.properties;
  const VkPhysicalDeviceSubgroupSizeControlProperties *sizes = &survey->sizes;
  struct NAME_traits *traits = &survey->traits;
  uint32_t size = needs->subgroup_size;
  traits->has_full_subgroups = survey->features.subgroup_size.computeFullSubgroups != 0;
  traits->chooses_subgroup_size =
    traits->has_full_subgroups && survey->features.subgroup_size.subgroupSizeControl &&
    sizes->minSubgroupSize < sizes->maxSubgroupSize &&
    sizes->requiredSubgroupSizeStages & VK_SHADER_STAGE_COMPUTE_BIT;
  if (!size) return;
  /* Others than NVIDIA, Apple and software drivers may run narrower subgroups than they state. */
  int is_fixed = properties->vendorID == 0x10DE || properties->vendorID == 0x106B ||
                 properties->deviceType == VK_PHYSICAL_DEVICE_TYPE_CPU ||
                 (traits->has_full_subgroups && sizes->minSubgroupSize == sizes->maxSubgroupSize);
  char what[64];
  snprintf(what, sizeof what, "subgroups of exactly %u invocations", (unsigned)size);
  if (traits->chooses_subgroup_size) {
    need(survey, sizes->minSubgroupSize <= size && size <= sizes->maxSubgroupSize, what);
    need_limit(survey, needs->invocations / size, sizes->maxComputeWorkgroupSubgroups,
               "maxComputeWorkgroupSubgroups");
  } else {
    need(survey, is_fixed && size == survey->subgroups.subgroupSize, what);
  }
}

static void compare_limits(struct survey *survey, const struct NAME_needs *needs) {
  const VkPhysicalDeviceProperties *properties = &survey->properties.properties;
#define NEED_LIMIT(needed, field) need_limit(survey, needed, properties->limits.field, #field)
  NEED_LIMIT(needs->invocations, maxComputeWorkGroupInvocations);
  NEED_LIMIT(needs->invocations, maxComputeWorkGroupSize[0]);
  NEED_LIMIT(needs->workgroups[0], maxComputeWorkGroupCount[0]);
  NEED_LIMIT(needs->workgroups[1], maxComputeWorkGroupCount[1]);
  NEED_LIMIT(needs->workgroups[2], maxComputeWorkGroupCount[2]);
  NEED_LIMIT(needs->shared_bytes, maxComputeSharedMemorySize);
  NEED_LIMIT(needs->bindings, maxPerStageDescriptorStorageBuffers);
  NEED_LIMIT(needs->bindings, maxDescriptorSetStorageBuffers);
  NEED_LIMIT(needs->buffer_range, maxStorageBufferRange);
  need_limit(survey, needs->allocation, survey->allocations.maxMemoryAllocationSize,
             "maxMemoryAllocationSize");
  /* Older releases of lavapipe end loops early, and say nothing. */
  if (strstr(properties->deviceName, "llvmpipe") &&
      properties->driverVersion < VK_MAKE_API_VERSION(0, 26, 2, 0))
    need_limit(survey, needs->loop_trips, 65535, "a loop length");
  survey->traits.is_discrete = properties->deviceType == VK_PHYSICAL_DEVICE_TYPE_DISCRETE_GPU;
  survey->traits.offset_alignment = properties->limits.minStorageBufferOffsetAlignment;
}

static void release(struct survey *survey) {
  if (survey) free(survey->extensions);
  free(survey);
}

/* Returns how many of the variant's needs the device does not meet. */
static uint32_t compare(struct survey *survey, const struct NAME_tables *tables) {
  survey->lacks[0] = '\0';
  survey->lack_count = 0;
  compare_features(survey, tables);
  compare_subgroup_size(survey, &tables->needs);
  compare_limits(survey, &tables->needs);
  return survey->lack_count;
}

/* Not on Adreno, on Intel before Xe2, or under AMD's own drivers before RDNA 3. */
static int has_sound_matrix_units(const struct survey *survey) {
  VkDriverId driver = survey->driver.driverID;
  uint32_t vendor = survey->properties.properties.vendorID;
  if (!survey->offer_count) return 0;
  if (driver == VK_DRIVER_ID_AMD_PROPRIETARY || driver == VK_DRIVER_ID_AMD_OPEN_SOURCE)
    return survey->dots.integerDotProduct4x8BitPackedMixedSignednessAccelerated != 0;
  return vendor == 0x8086 ? survey->sizes.minSubgroupSize >= 16 : vendor != 0x5143;
}

/* The lowest is best: first the variants that are meant for the device, and last those whose matrix
 * units would be slow or broken. */
static uint32_t rank_of(const struct survey *survey, const struct NAME_tables *tables) {
  const VkPhysicalDeviceProperties *properties = &survey->properties.properties;
  int is_own = (tables->vendor && tables->vendor == properties->vendorID) ||
               (tables->device_mark && strstr(properties->deviceName, tables->device_mark));
  return 2u * (tables->matrix_count && !has_sound_matrix_units(survey)) + !is_own;
}

/* The caller releases the survey, also after a failure. */
static iree_spv_status examine(const struct NAME_package *package, const char *target,
                               const iree_spv_device *device, struct survey **result,
                               iree_spv_error *error) {
  if (!device || !device->get_instance_proc_addr || !device->instance || !device->physical_device ||
      device->api_version < VK_API_VERSION_1_1)
    return NAME_fail(error, IREE_SPV_BAD_ARGUMENT, "set the device's get_instance_proc_addr, "
                     "instance and physical_device, and an api_version of 1.1 or later");
  struct survey *survey = *result = (struct survey *)calloc(1, sizeof *survey);
  if (!survey) return NAME_out_of_host_memory(error);
  TRY(ask_device(device, survey, error));
  uint32_t best = NONE;
  for (uint32_t i = 0; i < package->variant_count; i++) {
    const struct NAME_tables *it = &package->variants[i];
    uint32_t score = 4 * compare(survey, it) + rank_of(survey, it);
    if (score < best && (!target || !strcmp(target, it->target))) best = score, survey->chosen = it;
  }
  if (!survey->chosen)
    return NAME_fail(error, IREE_SPV_BAD_ARGUMENT, "NAME has no variant for %s: name one of %s",
                     target ? target : "any target", package->variants->info.target);
  if (!compare(survey, survey->chosen)) return IREE_SPV_OK;
  return NAME_fail(error, IREE_SPV_UNSUPPORTED,
                   "NAME, compiled for %s%s, needs what %s lacks: %s. Compile it for this device",
                   survey->chosen->target,
                   !target && package->variant_count > 1 ? " (the nearest of its variants)" : "",
                   survey->properties.properties.deviceName, survey->lacks);
}

iree_spv_status NAME_select(const struct NAME_package *package, const char *target,
                            const iree_spv_device *device, const struct NAME_tables **tables,
                            struct NAME_traits *traits, iree_spv_error *error) {
  struct survey *survey = NULL;
  iree_spv_status status = examine(package, target, device, &survey, error);
  if (status == IREE_SPV_OK) *tables = survey->chosen, *traits = survey->traits;
  release(survey);
  return status;
}

static void add_name(const char **names, uint32_t *count, const char *name) {
  for (uint32_t i = 0; i < *count; i++)
    if (!strcmp(names[i], name)) return;
  names[(*count)++] = name;
}

static void enable_feature(const struct feature_row *row, iree_spv_features *features,
                           VkDeviceCreateInfo *info) {
  void *versioned = find_in_chain(info->pNext, row->versioned);
  void *own = find_in_chain(info->pNext, row->own);
  if (!versioned && !own) {
    own = prepend((char *)features + row->storage, row->own, info->pNext);
    info->pNext = own;
    /* VkPhysicalDeviceFeatures2 takes the place of pEnabledFeatures. */
    if (own == &features->core && info->pEnabledFeatures) {
      features->core.features = *info->pEnabledFeatures;
      info->pEnabledFeatures = NULL;
    }
  }
  *(own ? field_at(own, row->own_field) : field_at(versioned, row->versioned_field)) = VK_TRUE;
  add_name(features->feature_names, &features->feature_count, row->name);
}

static void enable_all(struct survey *survey, iree_spv_features *features,
                       VkDeviceCreateInfo *info) {
  uint32_t uses = survey->chosen->needs.features, *count = &features->extension_count;
  for (const struct feature_row *row = feature_rows; row < feature_rows + COUNT(feature_rows); row++) {
    if (!(uses & (row->needed_by | row->helps)) || !offers_feature(survey, row)) continue;
    enable_feature(row, features, info);
    if (survey->minor < row->core_minor) add_name(features->extension_names, count, row->extension);
  }
  if (uses & FLOAT_CONTROLS && survey->minor < 2)
    add_name(features->extension_names, count, "VK_KHR_shader_float_controls");
  /* A device that has this extension demands that it be enabled. */
  if (offers_extension(survey, "VK_KHR_portability_subset", NEVER_CORE))
    add_name(features->extension_names, count, "VK_KHR_portability_subset");
  for (uint32_t i = 0; i < info->enabledExtensionCount; i++)
    features->all_extensions[i] = info->ppEnabledExtensionNames[i];
  for (uint32_t i = 0; i < *count; i++)
    add_name(features->all_extensions, &info->enabledExtensionCount, features->extension_names[i]);
  info->ppEnabledExtensionNames = features->all_extensions;
}

iree_spv_status NAME_add_features(const struct NAME_package *package, const char *target,
                                  const iree_spv_device *device, iree_spv_features *features,
                                  VkDeviceCreateInfo *info, iree_spv_error *error) {
  const unsigned most = COUNT(features->all_extensions) - COUNT(features->extension_names);
  if (!features || !info || info->enabledExtensionCount > most ||
      features->feature_count > COUNT(feature_rows) || features->extension_count > COUNT(feature_rows))
    return NAME_fail(error, IREE_SPV_BAD_ARGUMENT,
                     "give zeroed features, and a create info of at most %u extensions", most);
  struct survey *survey = NULL;
  iree_spv_status status = examine(package, target, device, &survey, error);
  if (status == IREE_SPV_OK) enable_all(survey, features, info);
  release(survey);
  return status;
}
