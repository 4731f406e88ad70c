/* Ties a model to the application's buffers: their sizes, and a descriptor set per dispatch. */
#include <stdlib.h>

#include "NAME_internal.h"

#define VECTOR_BYTES 16
#define MOST_ELEMENTS INT32_MAX

static iree_spv_status check_image_size(const uint32_t *size, iree_spv_error *error) {
  const iree_spv_info *info = NAME_info();
  if (size && !info->patch_rank)
    return NAME_fail(error, IREE_SPV_BAD_ARGUMENT,
                     "NAME has fixed sizes: give no image size, or compile it with --patch");
  for (uint32_t axis = 0; size && axis < info->patch_rank; axis++) {
    unsigned long long extent = size[axis], patch = info->patch[axis], stride = info->stride[axis];
    if (extent < patch)
      return NAME_fail(error, IREE_SPV_BAD_ARGUMENT,
                       "the image's extent %llu is less than the patch's; the nearest that works "
                       "is %llu", extent, patch);
    unsigned long long below = extent - (extent - patch) % stride;
    if (below != extent)
      return NAME_fail(error, IREE_SPV_BAD_ARGUMENT,
                       "the image's extent %llu is off the network's stride of %llu; the nearest "
                       "that work are %llu and %llu", extent, stride, below, below + stride);
  }
  return IREE_SPV_OK;
}

int NAME_is_counted(uint32_t index, uint32_t *axis, uint32_t *count_index) {
  if (index >= NAME_info()->input_count + NAME_info()->output_count) return 0;
  const struct NAME_port_row *port = &NAME_get_tables()->ports[index];
  if (port->count_port == NONE) return 0;
  if (axis) *axis = port->counted_axis;
  if (count_index) *count_index = port->count_port;
  return 1;
}

iree_spv_status NAME_tensor(uint32_t index, const uint32_t *image_size, iree_spv_tensor *tensor,
                            iree_spv_error *error) {
  const iree_spv_info *info = NAME_info();
  if (!tensor || index >= info->input_count + info->output_count)
    return NAME_fail(error, IREE_SPV_BAD_ARGUMENT, "give a place for a tensor, and an index below %u",
                     (unsigned)(info->input_count + info->output_count));
  TRY(check_image_size(image_size, error));
  const struct NAME_port_row *port = &NAME_get_tables()->ports[index];
  *tensor = port->tensor;
  if (!image_size || !port->is_cut) return IREE_SPV_OK;
  for (uint32_t axis = 0; axis < info->patch_rank; axis++) {
    uint64_t strides = (image_size[axis] - info->patch[axis]) / info->stride[axis];
    tensor->shape[port->cuts[axis].axis] += strides * port->cuts[axis].growth;
  }
  uint64_t elements = 1;
  for (uint32_t axis = 0; axis < tensor->rank; axis++) {
    if (tensor->shape[axis] && elements > MOST_ELEMENTS / tensor->shape[axis])
      return NAME_fail(error, IREE_SPV_BAD_ARGUMENT,
                       "tensor %u (%s) would have more than 2^31 - 1 elements: cut the image in parts",
                       (unsigned)index, tensor->name);
    elements *= tensor->shape[axis];
  }
  tensor->bytes = elements * tensor->element_bytes;
  if (tensor->bytes > tensor->buffer_bytes)
    tensor->buffer_bytes = (tensor->bytes + VECTOR_BYTES - 1) / VECTOR_BYTES * VECTOR_BYTES;
  return IREE_SPV_OK;
}

/* Checks the buffers, and keeps of each the range that the model touches. */
static iree_spv_status take_buffers(NAME_binding *binding, const iree_spv_buffer *buffers,
                                    const uint32_t *image_size, iree_spv_error *error) {
  const iree_spv_info *info = NAME_info();
  for (uint32_t i = 0; i < info->input_count + info->output_count; i++) {
    iree_spv_buffer *own = &binding->buffers[i];
    iree_spv_tensor tensor;
    TRY(NAME_tensor(i, image_size, &tensor, error));
    *own = buffers[i];
    if (!own->buffer || own->size == VK_WHOLE_SIZE || own->size < tensor.buffer_bytes)
      return NAME_fail(error, IREE_SPV_BAD_ARGUMENT,
                       "tensor %u (%s) needs a buffer with a stated size of at least %llu bytes",
                       (unsigned)i, tensor.name, (unsigned long long)tensor.buffer_bytes);
    VkDeviceSize alignment = binding->model->traits.offset_alignment;
    if (alignment < NAME_get_tables()->ports[i].alignment) alignment = NAME_get_tables()->ports[i].alignment;
    if (own->offset % alignment)
      return NAME_fail(error, IREE_SPV_BAD_ARGUMENT,
                       "the offset of tensor %u (%s) must be a multiple of %llu", (unsigned)i,
                       tensor.name, (unsigned long long)alignment);
    own->size = tensor.buffer_bytes;
    for (const iree_spv_buffer *other = binding->buffers; i >= info->input_count && other < own; other++)
      if (other->buffer == own->buffer && other->offset < own->offset + own->size &&
          own->offset < other->offset + other->size)
        return NAME_fail(error, IREE_SPV_BAD_ARGUMENT,
                         "tensor %u (%s) overlaps tensor %u: give each output its own range",
                         (unsigned)i, tensor.name, (unsigned)(other - binding->buffers));
  }
  return IREE_SPV_OK;
}

static uint32_t sections_of(const NAME_binding *binding, uint32_t dispatch) {
  const struct NAME_tables *tables = NAME_get_tables();
  uint32_t whole = tables->dispatches[dispatch].whole;
  return whole == NONE ? 1 : (uint32_t)((binding->buffers[whole].size - 1) / tables->section_bytes + 1);
}

static void write_descriptors(const NAME_binding *binding, uint32_t dispatch, uint32_t section,
                              VkDescriptorSet set) {
  const struct NAME_tables *tables = NAME_get_tables();
  const struct NAME_dispatch_row *row = &tables->dispatches[dispatch];
  const NAME_model *model = binding->model;
  for (uint32_t i = 0; i < tables->shaders[row->shader].binding_count; i++) {
    const struct NAME_range_row *range = &tables->ranges[row->first_range + i];
    uint32_t port = tables->buffers[range->buffer].port;
    VkDescriptorBufferInfo place = {model->buffers[range->buffer].buffer, range->offset, range->bytes};
    if (port != NONE && port == row->whole) {
      place.offset = (VkDeviceSize)section * tables->section_bytes;
      place.range = binding->buffers[port].size - place.offset;
      if (place.range > tables->section_bytes) place.range = tables->section_bytes;
    }
    if (port != NONE) {
      place.buffer = binding->buffers[port].buffer;
      place.offset += binding->buffers[port].offset;
    }
    STRUCTURE(VkWriteDescriptorSet, descriptor, WRITE_DESCRIPTOR_SET);
    descriptor.dstSet = set;
    descriptor.dstBinding = i;
    descriptor.descriptorCount = 1;
    descriptor.descriptorType = VK_DESCRIPTOR_TYPE_STORAGE_BUFFER;
    descriptor.pBufferInfo = &place;
    model->vk.UpdateDescriptorSets(model->device.device, 1, &descriptor, 0, NULL);
  }
}

/* After a failure, the caller destroys what was made. */
static iree_spv_status build(NAME_binding *binding, const iree_spv_buffer *buffers, uint32_t count,
                             const uint32_t *image_size, iree_spv_error *error) {
  const struct NAME_tables *tables = NAME_get_tables();
  const NAME_model *model = binding->model;
  binding->buffers = (iree_spv_buffer *)calloc(count + 1, sizeof *binding->buffers);
  if (!binding->buffers) return NAME_out_of_host_memory(error);
  TRY(take_buffers(binding, buffers, image_size, error));
  for (uint32_t axis = 0; axis < tables->info.patch_rank; axis++)
    binding->image_size[axis] = (image_size ? image_size : tables->info.patch)[axis];

  VkDescriptorPoolSize size = {VK_DESCRIPTOR_TYPE_STORAGE_BUFFER, 1};
  STRUCTURE(VkDescriptorPoolCreateInfo, pool_info, DESCRIPTOR_POOL_CREATE_INFO);
  pool_info.maxSets = 1;
  for (uint32_t i = 0; i < tables->dispatch_count; i++) {
    uint32_t sections = sections_of(binding, i);
    if (sections > binding->sections) binding->sections = sections;
    pool_info.maxSets += sections;
    size.descriptorCount += sections * tables->shaders[tables->dispatches[i].shader].binding_count;
  }
  binding->sets = (VkDescriptorSet *)calloc((size_t)tables->dispatch_count * binding->sections + 1,
                                            sizeof *binding->sets);
  if (!binding->sets) return NAME_out_of_host_memory(error);
  pool_info.poolSizeCount = 1;
  pool_info.pPoolSizes = &size;
  VkDescriptorPool pool;
  VkDevice device = model->device.device;
  TRY(NAME_status_of(model->vk.CreateDescriptorPool(device, &pool_info, model->device.allocator, &pool),
                     "vkCreateDescriptorPool", error));
  binding->pool = pool;
  for (uint32_t i = 0; i < tables->dispatch_count; i++) {
    STRUCTURE(VkDescriptorSetAllocateInfo, info, DESCRIPTOR_SET_ALLOCATE_INFO);
    info.descriptorPool = pool;
    info.descriptorSetCount = 1;
    info.pSetLayouts = &model->pipelines[tables->dispatches[i].shader].set;
    for (uint32_t section = 0; section < sections_of(binding, i); section++) {
      VkDescriptorSet *set = &binding->sets[(size_t)i * binding->sections + section];
      TRY(NAME_status_of(model->vk.AllocateDescriptorSets(device, &info, set),
                         "vkAllocateDescriptorSets", error));
      write_descriptors(binding, i, section, *set);
    }
  }
  return IREE_SPV_OK;
}

iree_spv_status NAME_bind(const NAME_model *model, const iree_spv_buffer *buffers, uint32_t count,
                          const uint32_t *image_size, NAME_binding **result,
                          iree_spv_error *error) {
  const iree_spv_info *info = NAME_info();
  if (result) *result = NULL;
  if (!model || !buffers || !result || count != info->input_count + info->output_count)
    return NAME_fail(error, IREE_SPV_BAD_ARGUMENT,
                     "give a model, buffers for %u input(s) and %u output(s), and a place for the "
                     "binding", (unsigned)info->input_count, (unsigned)info->output_count);
  NAME_binding *binding = (NAME_binding *)calloc(1, sizeof *binding);
  if (!binding) return NAME_out_of_host_memory(error);
  binding->model = model;
  iree_spv_status status = build(binding, buffers, count, image_size, error);
  if (status == IREE_SPV_OK) *result = binding;
  else NAME_unbind(binding);
  return status;
}

void NAME_unbind(NAME_binding *binding) {
  if (!binding) return;
  const NAME_model *model = binding->model;
  model->vk.DestroyDescriptorPool(model->device.device, binding->pool, model->device.allocator);
  free(binding->buffers);
  free(binding->sets);
  free(binding);
}
