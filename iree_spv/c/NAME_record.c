/* Records a run: the steps, and with patches all of them for each patch. */
#include "NAME_internal.h"

#define MOST_PUSH_CONSTANTS 32

static void barrier(const NAME_model *model, VkCommandBuffer commands, int is_between_dispatches) {
  VkPipelineStageFlags before = VK_PIPELINE_STAGE_COMPUTE_SHADER_BIT, after = before;
  STRUCTURE(VkMemoryBarrier, memory, MEMORY_BARRIER);
  memory.srcAccessMask = VK_ACCESS_SHADER_WRITE_BIT;
  memory.dstAccessMask = VK_ACCESS_SHADER_WRITE_BIT | VK_ACCESS_SHADER_READ_BIT;
  if (!is_between_dispatches) {
    before |= VK_PIPELINE_STAGE_TRANSFER_BIT;
    after = before | VK_PIPELINE_STAGE_HOST_BIT;
    memory.srcAccessMask |= VK_ACCESS_TRANSFER_WRITE_BIT;
    memory.dstAccessMask |=
      VK_ACCESS_TRANSFER_WRITE_BIT | VK_ACCESS_TRANSFER_READ_BIT | VK_ACCESS_HOST_READ_BIT;
  }
  model->vk.CmdPipelineBarrier(commands, before, after, 0, 1, &memory, 0, NULL, 0, NULL);
}

void NAME_record_barrier(const NAME_model *model, VkCommandBuffer commands) {
  barrier(model, commands, 0);
}

static uint64_t patches_along(const NAME_binding *binding, uint32_t axis) {
  const struct NAME_tables *tables = binding->model->tables;
  if (binding->image_size[axis] < tables->info.patch[axis]) return 1;
  uint64_t beyond = binding->image_size[axis] - tables->info.patch[axis];
  return (beyond + tables->pitch[axis] - 1) / tables->pitch[axis] + 1;
}

/* Tells the dispatches that cut and paste the patch its number and the image's extent, by axis. */
static void record_position(const NAME_binding *binding, VkCommandBuffer commands, uint64_t patch) {
  const struct NAME_tables *tables = binding->model->tables;
  const NAME_model *model = binding->model;
  uint32_t position[IREE_SPV_MAX_PATCH_RANK][2] = {{0}};
  for (uint32_t axis = tables->info.patch_rank; axis-- > 0; patch /= patches_along(binding, axis)) {
    position[axis][0] = (uint32_t)(patch % patches_along(binding, axis));
    position[axis][1] = binding->image_size[axis];
  }
  NAME_record_barrier(model, commands);
  model->vk.CmdUpdateBuffer(commands, model->buffers[tables->position.buffer].buffer,
                            (VkDeviceSize)tables->position.offset, sizeof position, position);
  NAME_record_barrier(model, commands);
}

static void launch(const NAME_binding *binding, VkCommandBuffer commands,
                   const struct NAME_step *step) {
  const struct NAME_tables *tables = binding->model->tables;
  const struct NAME_dispatch_row *row = &tables->dispatches[step->dispatch];
  const NAME_model *model = binding->model;
  const struct NAME_pipeline *pipeline = &model->pipelines[row->shader];
  const VkDescriptorSet *sets = &binding->sets[(size_t)step->dispatch * binding->sections];
  VkPipelineBindPoint point = VK_PIPELINE_BIND_POINT_COMPUTE;
  model->vk.CmdBindPipeline(commands, point, pipeline->pipeline);
  uint32_t words[MOST_PUSH_CONSTANTS], count = tables->shaders[row->shader].push_count;
  for (uint32_t i = 0; i < count; i++)
    words[i] = (uint32_t)NUMBER(binding->values, tables->numbers[row->first_push_constant + i]);
  if (count)
    model->vk.CmdPushConstants(commands, pipeline->layout, VK_SHADER_STAGE_COMPUTE_BIT, 0, 4 * count, words);
  for (uint32_t section = 0; section < binding->sections && sets[section]; section++) {
    if (section) barrier(model, commands, 1);
    model->vk.CmdBindDescriptorSets(commands, point, pipeline->layout, 0, 1, &sets[section], 0, NULL);
    model->vk.CmdDispatchBase(commands, step->base[0], step->base[1] + section, step->base[2],
                              step->workgroups[0], step->workgroups[1], step->workgroups[2]);
  }
}

uint64_t NAME_step_count(const NAME_binding *binding) {
  uint64_t count = binding ? binding->step_count : 0;
  for (uint32_t axis = 0; count && axis < binding->model->tables->info.patch_rank; axis++)
    count *= patches_along(binding, axis);
  return count;
}

uint64_t NAME_steps_within(const NAME_binding *binding, uint64_t first, uint64_t work) {
  uint64_t end = first, total = 0;
  for (uint64_t steps = NAME_step_count(binding); end < steps; end++) {
    total += binding->steps[end % binding->step_count].work;
    if (total > work && end > first) break;
  }
  return end - first;
}

static iree_spv_status check_upload(const NAME_model *model, iree_spv_error *error) {
  if (model->is_uploaded) return IREE_SPV_OK;
  return NAME_fail(error, IREE_SPV_BAD_ARGUMENT,
                   "the weights are not on the device: call NAME_record_upload first");
}

iree_spv_status NAME_record_prepare(NAME_binding *binding, VkCommandBuffer commands,
                                    iree_spv_error *error) {
  if (!binding || !commands) return NAME_fail(error, IREE_SPV_BAD_ARGUMENT, "give a binding and a command buffer");
  TRY(check_upload(binding->model, error));
  for (uint32_t i = 0; i < binding->once_count; i++) {
    if (!i) NAME_record_barrier(binding->model, commands);
    else if (binding->all_steps[i].barrier) barrier(binding->model, commands, 1);
    launch(binding, commands, &binding->all_steps[i]);
  }
  if (binding->steps == binding->all_steps) binding->step_count -= binding->once_count;
  binding->steps = binding->all_steps + binding->once_count;
  return IREE_SPV_OK;
}

iree_spv_status NAME_record_images_range(const NAME_binding *binding, VkCommandBuffer commands,
                                         const iree_spv_image *images, uint64_t first,
                                         uint64_t count, iree_spv_error *error) {
  uint64_t steps = NAME_step_count(binding);
  if (!binding || !commands || first > steps || count > steps - first)
    return NAME_fail(error, IREE_SPV_BAD_ARGUMENT,
                     "give a binding, a command buffer, and a range within its %llu steps",
                     (unsigned long long)steps);
  const NAME_model *model = binding->model;
  TRY(check_upload(model, error));
  TRY(NAME_check_images(binding, images, error));
  if (count && first == 0) NAME_record_copies(binding, commands, images, 1);
  NAME_record_barrier(model, commands);
  for (uint64_t step = first; step < first + count; step++) {
    uint32_t index = (uint32_t)(step % binding->step_count);
    if (model->tables->info.patch_rank && index == 0)
      record_position(binding, commands, step / binding->step_count);
    else if (step > first && binding->steps[index].barrier) barrier(model, commands, 1);
    launch(binding, commands, &binding->steps[index]);
  }
  if (count && first + count == steps) NAME_record_copies(binding, commands, images, 0);
  NAME_record_barrier(model, commands);
  return IREE_SPV_OK;
}

iree_spv_status NAME_record_images(const NAME_binding *binding, VkCommandBuffer commands,
                                   const iree_spv_image *images, iree_spv_error *error) {
  return NAME_record_images_range(binding, commands, images, 0, NAME_step_count(binding), error);
}

iree_spv_status NAME_record_range(const NAME_binding *binding, VkCommandBuffer commands,
                                  uint64_t first, uint64_t count, iree_spv_error *error) {
  return NAME_record_images_range(binding, commands, NULL, first, count, error);
}

iree_spv_status NAME_record(const NAME_binding *binding, VkCommandBuffer commands,
                            iree_spv_error *error) {
  return NAME_record_range(binding, commands, 0, NAME_step_count(binding), error);
}
