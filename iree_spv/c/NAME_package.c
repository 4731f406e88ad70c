/* The calls that need no model, for the tables that are compiled in. The library's other files
 * know only the tables that they are given. */
#include "NAME_internal.h"

/* Every variant has the same inputs and outputs. */
#define ANY_VARIANT (NAME_get_package()->variants)

const iree_spv_info *NAME_info(void) { return &ANY_VARIANT->info; }

const char *NAME_target(uint32_t index) {
  const struct NAME_package *package = NAME_get_package();
  return index < package->variant_count ? package->variants[index].target : NULL;
}

uint32_t NAME_ranges(const iree_spv_range **ranges) {
  if (ranges) *ranges = ANY_VARIANT->axes;
  return ANY_VARIANT->axis_count;
}

iree_spv_status NAME_tensor(uint32_t index, const uint32_t *sizes, iree_spv_tensor *tensor,
                            iree_spv_error *error) {
  return NAME_tensor_of(ANY_VARIANT, index, sizes, tensor, error);
}

int NAME_is_counted(uint32_t index, uint32_t *axis, uint32_t *count_index) {
  if (index >= ANY_VARIANT->port_count) return 0;
  const struct NAME_port_row *port = &ANY_VARIANT->ports[index];
  if (port->count_port == NONE) return 0;
  if (axis) *axis = port->counted_axis;
  if (count_index) *count_index = port->count_port;
  return 1;
}

iree_spv_status NAME_choose(const iree_spv_device *device, const char **target,
                            iree_spv_error *error) {
  const struct NAME_tables *tables;
  struct NAME_traits traits;
  if (target) *target = NULL;
  TRY(NAME_select(NAME_get_package(), NULL, device, &tables, &traits, error));
  if (target) *target = tables->target;
  return IREE_SPV_OK;
}

iree_spv_status NAME_check_for(const char *target, const iree_spv_device *device,
                               iree_spv_error *error) {
  const struct NAME_tables *tables;
  struct NAME_traits traits;
  return NAME_select(NAME_get_package(), target, device, &tables, &traits, error);
}

iree_spv_status NAME_enable_for(const char *target, const iree_spv_device *device,
                                iree_spv_features *features, VkDeviceCreateInfo *info,
                                iree_spv_error *error) {
  return NAME_add_features(NAME_get_package(), target, device, features, info, error);
}

iree_spv_status NAME_memory_for(const char *target, const iree_spv_device *device,
                                iree_spv_memory *memory, iree_spv_error *error) {
  return NAME_measure(NAME_get_package(), target, device, 1, NULL, memory, error);
}

iree_spv_status NAME_binding_memory_for(const char *target, const iree_spv_device *device,
                                        const uint32_t *sizes, iree_spv_memory *memory,
                                        iree_spv_error *error) {
  return NAME_measure(NAME_get_package(), target, device, 0, sizes, memory, error);
}

iree_spv_status NAME_create_from_file_for(const char *target, const iree_spv_device *device,
                                          const char *weights_path, NAME_model **model,
                                          iree_spv_error *error) {
  if (model) *model = NULL;
  if (!model || !weights_path)
    return NAME_fail(error, IREE_SPV_BAD_ARGUMENT, "give a path, and a place for the model");
  return NAME_create(NAME_get_package(), target, device, weights_path, NULL, 0, model, error);
}

iree_spv_status NAME_create_from_memory_for(const char *target, const iree_spv_device *device,
                                            const void *weights, size_t size, NAME_model **model,
                                            iree_spv_error *error) {
  if (model) *model = NULL;
  if (!model || (size && !weights))
    return NAME_fail(error, IREE_SPV_BAD_ARGUMENT, "give the weights, and a place for the model");
  return NAME_create(NAME_get_package(), target, device, NULL, weights, size, model, error);
}

iree_spv_status NAME_check(const iree_spv_device *device, iree_spv_error *error) {
  return NAME_check_for(NULL, device, error);
}

iree_spv_status NAME_enable(const iree_spv_device *device, iree_spv_features *features,
                            VkDeviceCreateInfo *info, iree_spv_error *error) {
  return NAME_enable_for(NULL, device, features, info, error);
}

iree_spv_status NAME_memory(const iree_spv_device *device, iree_spv_memory *memory,
                            iree_spv_error *error) {
  return NAME_memory_for(NULL, device, memory, error);
}

iree_spv_status NAME_binding_memory(const iree_spv_device *device, const uint32_t *sizes,
                                    iree_spv_memory *memory, iree_spv_error *error) {
  return NAME_binding_memory_for(NULL, device, sizes, memory, error);
}

iree_spv_status NAME_create_from_file(const iree_spv_device *device, const char *weights_path,
                                      NAME_model **model, iree_spv_error *error) {
  return NAME_create_from_file_for(NULL, device, weights_path, model, error);
}

iree_spv_status NAME_create_from_memory(const iree_spv_device *device, const void *weights,
                                        size_t size, NAME_model **model, iree_spv_error *error) {
  return NAME_create_from_memory_for(NULL, device, weights, size, model, error);
}
