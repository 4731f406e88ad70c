/* Ties a model to the application's buffers: a descriptor set per dispatch, and the run's steps. */
#include <stdlib.h>

#include "NAME_internal.h"

#define OFFSET_ALIGNMENT 256
#define WORK_PER_BYTE 4

/* Checks the buffers, and keeps of each the range that the model touches. */
static iree_spv_status take_buffers(NAME_binding *binding, const iree_spv_buffer *buffers,
                                    const VkFormat *formats, const uint32_t *sizes,
                                    iree_spv_error *error) {
  const struct NAME_tables *tables = binding->model->tables;
  const iree_spv_info *info = &tables->info;
  for (uint32_t i = 0; i < tables->port_count; i++) {
    iree_spv_buffer *own = &binding->buffers[i];
    iree_spv_tensor tensor;
    TRY(NAME_describe(tables, i, sizes, binding->values, &tensor, error));
    if (formats && formats[i] != VK_FORMAT_UNDEFINED) {
      TRY(NAME_take_image(binding, i, &tensor, formats[i], error));
      continue;
    }
    if (buffers) *own = buffers[i];
    if (!own->buffer || own->size == VK_WHOLE_SIZE || own->size < tensor.buffer_bytes)
      return NAME_fail(error, IREE_SPV_BAD_ARGUMENT,
                       "tensor %u (%s) needs a buffer with a stated size of at least %llu bytes",
                       (unsigned)i, tensor.name, (unsigned long long)tensor.buffer_bytes);
    VkDeviceSize alignment = binding->model->traits.offset_alignment;
    if (alignment < tables->ports[i].alignment) alignment = tables->ports[i].alignment;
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
  const struct NAME_tables *tables = binding->model->tables;
  uint32_t whole = tables->dispatches[dispatch].whole;
  return whole == NONE ? 1 : (uint32_t)((binding->buffers[whole].size - 1) / tables->section_bytes + 1);
}

iree_spv_status NAME_create_pool(const NAME_model *model, uint32_t sets, uint32_t descriptors,
                                 VkDescriptorPool *pool, iree_spv_error *error) {
  VkDescriptorPoolSize size = {VK_DESCRIPTOR_TYPE_STORAGE_BUFFER, descriptors};
  STRUCTURE(VkDescriptorPoolCreateInfo, info, DESCRIPTOR_POOL_CREATE_INFO);
  info.maxSets = sets;
  info.poolSizeCount = 1;
  info.pPoolSizes = &size;
  VkResult result = model->vk.CreateDescriptorPool(model->device.device, &info, model->device.allocator, pool);
  if (result < 0) *pool = VK_NULL_HANDLE;
  return NAME_status_of(result, "vkCreateDescriptorPool", error);
}

iree_spv_status NAME_allocate_set(const NAME_model *model, VkDescriptorPool pool, uint32_t shader,
                                  VkDescriptorSet *set, iree_spv_error *error) {
  STRUCTURE(VkDescriptorSetAllocateInfo, info, DESCRIPTOR_SET_ALLOCATE_INFO);
  info.descriptorPool = pool;
  info.descriptorSetCount = 1;
  info.pSetLayouts = &model->pipelines[shader].set;
  return NAME_status_of(model->vk.AllocateDescriptorSets(model->device.device, &info, set),
                        "vkAllocateDescriptorSets", error);
}

void NAME_write_descriptor(const NAME_model *model, VkDescriptorSet set, uint32_t number,
                           const VkDescriptorBufferInfo *place) {
  STRUCTURE(VkWriteDescriptorSet, descriptor, WRITE_DESCRIPTOR_SET);
  descriptor.dstSet = set;
  descriptor.dstBinding = number;
  descriptor.descriptorCount = 1;
  descriptor.descriptorType = VK_DESCRIPTOR_TYPE_STORAGE_BUFFER;
  descriptor.pBufferInfo = place;
  model->vk.UpdateDescriptorSets(model->device.device, 1, &descriptor, 0, NULL);
}

static void write_descriptors(const NAME_binding *binding, uint32_t dispatch, uint32_t section,
                              VkDescriptorSet set) {
  const struct NAME_tables *tables = binding->model->tables;
  const struct NAME_dispatch_row *row = &tables->dispatches[dispatch];
  const NAME_model *model = binding->model;
  for (uint32_t i = 0; i < tables->shaders[row->shader].binding_count; i++) {
    const struct NAME_range_row *range = &tables->ranges[row->first_range + i];
    uint32_t port = tables->buffers[range->buffer].port;
    const struct NAME_allocation *own = tables->buffers[range->buffer].bytes < 0 ? binding->temporaries : model->buffers;
    VkDescriptorBufferInfo place = {own[range->buffer].buffer, (VkDeviceSize)NUMBER(binding->values, range->offset),
                                    (VkDeviceSize)NUMBER(binding->values, range->bytes)};
    if (port != NONE && port == row->whole) {
      place.offset = (VkDeviceSize)section * tables->section_bytes;
      place.range = binding->buffers[port].size - place.offset;
      if (place.range > tables->section_bytes) place.range = tables->section_bytes;
    }
    if (port != NONE) {
      place.buffer = binding->buffers[port].buffer;
      place.offset += binding->buffers[port].offset;
    }
    NAME_write_descriptor(model, set, i, &place);
  }
}

/* Loading a bundle checks its numbers at one size only. */
static int fits(const struct NAME_tables *tables, const int64_t *values) {
  for (uint32_t i = 0; i < tables->range_count; i++) {
    const struct NAME_range_row *it = &tables->ranges[i];
    int64_t offset = NUMBER(values, it->offset), bytes = NUMBER(values, it->bytes);
    int64_t room = NUMBER(values, tables->buffers[it->buffer].bytes);
    if (room && (offset < 0 || offset % OFFSET_ALIGNMENT || bytes < 1 || bytes > room - offset)) return 0;
  }
  return 1;
}

/* Cuts a long dispatch along its longest side, and counts the steps or with `steps` writes them. */
static uint32_t cut(const NAME_binding *binding, uint32_t dispatch, struct NAME_step *steps) {
  const struct NAME_tables *tables = binding->model->tables;
  const struct NAME_dispatch_row *row = &tables->dispatches[dispatch];
  const struct NAME_shader_row *shader = &tables->shaders[row->shader];
  struct NAME_step step = {dispatch, row->barrier, {0, 0, 0}, {0, 0, 0}, 0};
  double flops = (double)NUMBER(binding->values, row->flops), work = flops, workgroups = 1;
  const double cores = tables->step_cores, budget = (double)tables->step_work;
  uint32_t side = 0, count = 0;
  for (uint32_t i = 0; i < shader->binding_count; i++)
    work += WORK_PER_BYTE * (double)NUMBER(binding->values, tables->ranges[row->first_range + i].bytes);
  for (uint32_t k = 0; k < 3; k++) {
    workgroups *= step.workgroups[k] = (uint32_t)NUMBER(binding->values, row->workgroups[k]);
    if (step.workgroups[k] > step.workgroups[side]) side = k;
  }
  if (workgroups < cores) work *= cores / (workgroups ? workgroups : 1); /* Idle cores do not help. */
  uint64_t length = step.workgroups[side], thickness = length;
  if (shader->has_base && flops > 0 && workgroups > cores && work > budget) {
    thickness = (uint64_t)((double)length * budget / work);
    while ((double)thickness * workgroups < (double)length * cores) thickness++;
  }
  for (uint64_t base = 0; base < length || !count; base += thickness, count++) {
    step.base[side] = (uint32_t)base;
    step.workgroups[side] = (uint32_t)(length - base < thickness ? length - base : thickness);
    step.work = (uint64_t)(length ? work * step.workgroups[side] / (double)length : work);
    if (steps) steps[count] = step;
    step.barrier = 0;
  }
  return count;
}

/* After a failure, the caller destroys what was made. */
static iree_spv_status build(NAME_binding *binding, const iree_spv_buffer *buffers,
                             const VkFormat *formats, const uint32_t *sizes, iree_spv_error *error) {
  const struct NAME_tables *tables = binding->model->tables;
  const NAME_model *model = binding->model;
  binding->buffers = (iree_spv_buffer *)calloc(tables->port_count + 1, sizeof *binding->buffers);
  if (!binding->buffers) return NAME_out_of_host_memory(error);
  TRY(NAME_evaluate(tables, sizes, &binding->values, error));
  TRY(take_buffers(binding, buffers, formats, sizes, error));
  if (binding->values && !fits(tables, binding->values))
    return NAME_fail(error, IREE_SPV_BAD_ARGUMENT, "NAME's table of sizes is damaged: compile it again");
  if (binding->values) TRY(NAME_allocate(model, binding->values, &binding->temporaries, error));
  for (uint32_t axis = 0; axis < tables->info.patch_rank; axis++)
    binding->image_size[axis] = (sizes ? sizes : tables->info.patch)[axis];

  uint32_t sets = 1, descriptors = 1;
  for (uint32_t i = 0; i < tables->dispatch_count; i++) {
    uint32_t sections = sections_of(binding, i);
    if (sections > binding->sections) binding->sections = sections;
    binding->step_count += cut(binding, i, NULL);
    if (i < tables->once) binding->once_count = binding->step_count;
    sets += sections;
    descriptors += sections * tables->shaders[tables->dispatches[i].shader].binding_count;
  }
  binding->sets = (VkDescriptorSet *)calloc((size_t)tables->dispatch_count * binding->sections + 1,
                                            sizeof *binding->sets);
  binding->steps = binding->all_steps =
    (struct NAME_step *)calloc((size_t)binding->step_count + 1, sizeof *binding->steps);
  if (!binding->sets || !binding->steps) return NAME_out_of_host_memory(error);
  for (uint32_t i = 0, first = 0; i < tables->dispatch_count; i++)
    first += cut(binding, i, &binding->all_steps[first]);
  TRY(NAME_create_pool(model, sets, descriptors, &binding->pool, error));
  for (uint32_t i = 0; i < tables->dispatch_count; i++) {
    for (uint32_t section = 0; section < sections_of(binding, i); section++) {
      VkDescriptorSet *set = &binding->sets[(size_t)i * binding->sections + section];
      TRY(NAME_allocate_set(model, binding->pool, tables->dispatches[i].shader, set, error));
      write_descriptors(binding, i, section, *set);
    }
  }
  return IREE_SPV_OK;
}

iree_spv_status NAME_bind(const NAME_model *model, const iree_spv_buffer *buffers, uint32_t count,
                          const uint32_t *sizes, NAME_binding **result, iree_spv_error *error) {
  return NAME_bind_images(model, buffers, NULL, count, sizes, result, error);
}

iree_spv_status NAME_bind_images(const NAME_model *model, const iree_spv_buffer *buffers,
                                 const VkFormat *formats, uint32_t count, const uint32_t *sizes,
                                 NAME_binding **result, iree_spv_error *error) {
  if (result) *result = NULL;
  if (!model) return NAME_fail(error, IREE_SPV_BAD_ARGUMENT, "give a model");
  const iree_spv_info *info = &model->tables->info;
  if (!(buffers || formats) || !result || count != model->tables->port_count)
    return NAME_fail(error, IREE_SPV_BAD_ARGUMENT,
                     "give buffers for %u input(s) and %u output(s), and a place for the binding",
                     (unsigned)info->input_count, (unsigned)info->output_count);
  NAME_binding *binding = (NAME_binding *)calloc(1, sizeof *binding);
  if (!binding) return NAME_out_of_host_memory(error);
  binding->model = model;
  iree_spv_status status = build(binding, buffers, formats, sizes, error);
  if (status == IREE_SPV_OK) *result = binding;
  else NAME_unbind(binding);
  return status;
}

void NAME_unbind(NAME_binding *binding) {
  if (!binding) return;
  const NAME_model *model = binding->model;
  model->vk.DestroyDescriptorPool(model->device.device, binding->pool, model->device.allocator);
  free(binding->buffers);
  NAME_release_images(binding);
  NAME_release(model, &binding->temporaries);
  free(binding->values);
  free(binding->all_steps);
  free(binding->sets);
  free(binding);
}
