/* Records a run: the dispatches, and with patches the copies that cut and join the image.
 *
 * Patches start a pitch apart, and the last is moved inward until its edge is the image's. Each
 * keeps its results from where the one before it stopped. */
#include "NAME_internal.h"

#define REGIONS_PER_COPY 256

/* The same elements in a whole tensor and in a patch's buffer. */
struct window {
  iree_spv_tensor whole;
  uint64_t in_whole[IREE_SPV_MAX_RANK], in_patch[IREE_SPV_MAX_RANK], extents[IREE_SPV_MAX_RANK];
};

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
  const struct NAME_tables *tables = NAME_get_tables();
  uint64_t beyond = binding->image_size[axis] - tables->info.patch[axis];
  return (beyond + tables->pitch[axis] - 1) / tables->pitch[axis] + 1;
}

/* Where patch `number` along an axis starts, in strides. */
static uint64_t start_of(const NAME_binding *binding, uint32_t axis, uint64_t number) {
  const struct NAME_tables *tables = NAME_get_tables();
  uint64_t last = binding->image_size[axis] - tables->info.patch[axis];
  uint64_t start = number * tables->pitch[axis];
  return (start < last ? start : last) / tables->info.stride[axis];
}

static void find_window(const NAME_binding *binding, uint32_t index, uint64_t patch,
                        struct window *window) {
  const struct NAME_tables *tables = NAME_get_tables();
  const struct NAME_port_row *port = &tables->ports[index];
  int is_output = index >= tables->info.input_count;
  memset(window, 0, sizeof *window);
  NAME_tensor(index, binding->image_size, &window->whole, NULL);
  memcpy(window->extents, port->tensor.shape, sizeof window->extents);
  for (uint32_t axis = tables->info.patch_rank; axis-- > 0;) {
    const struct NAME_cut *cut = &port->cuts[axis];
    uint64_t count = patches_along(binding, axis), number = patch % count;
    uint64_t origin = start_of(binding, axis, number) * cut->growth;
    uint64_t first = 0, end = port->tensor.shape[cut->axis];
    if (is_output && number > 0)
      first = start_of(binding, axis, number - 1) * cut->growth + end - cut->margin - origin;
    if (is_output && number < count - 1) end -= cut->margin;
    window->in_patch[cut->axis] = first;
    window->in_whole[cut->axis] = origin + first;
    window->extents[cut->axis] = end - first;
    patch /= count;
  }
}

/* Copies a patch of an input to the model's buffer, or what is kept of an output from it. */
static void copy_patch(const NAME_binding *binding, VkCommandBuffer commands, uint32_t index,
                       uint64_t patch) {
  const struct NAME_port_row *port = &NAME_get_tables()->ports[index];
  const iree_spv_tensor *part = &port->tensor;
  const NAME_model *model = binding->model;
  int is_output = index >= NAME_info()->input_count;
  VkBuffer theirs = binding->buffers[index].buffer, ours = model->buffers[port->buffer].buffer;
  struct window window;
  if (!port->is_cut || !part->bytes) return;
  find_window(binding, index, patch, &window);

  /* A row is contiguous in both buffers: it spans the last axis that is cut, and all after it. */
  uint32_t inner = part->rank - 1;
  while (inner > 0 && window.whole.shape[inner] == part->shape[inner]) inner--;
  uint64_t rows = 1, row_bytes = part->element_bytes;
  for (uint32_t axis = 0; axis < part->rank; axis++)
    *(axis < inner ? &rows : &row_bytes) *= window.extents[axis];

  VkBufferCopy regions[REGIONS_PER_COPY];
  uint32_t count = 0;
  for (uint64_t row = 0; row < rows; row++) {
    uint64_t in_whole = binding->buffers[index].offset, in_patch = 0, rest = row;
    uint64_t whole_stride = part->element_bytes, patch_stride = part->element_bytes;
    for (uint32_t axis = part->rank; axis-- > 0;) {
      uint64_t position = 0;
      if (axis < inner) position = rest % window.extents[axis], rest /= window.extents[axis];
      in_whole += (window.in_whole[axis] + position) * whole_stride;
      in_patch += (window.in_patch[axis] + position) * patch_stride;
      whole_stride *= window.whole.shape[axis];
      patch_stride *= part->shape[axis];
    }
    VkBufferCopy region = {is_output ? in_patch : in_whole, is_output ? in_whole : in_patch, row_bytes};
    regions[count++] = region;
    if (count == REGIONS_PER_COPY || row == rows - 1) {
      model->vk.CmdCopyBuffer(commands, is_output ? ours : theirs, is_output ? theirs : ours, count, regions);
      count = 0;
    }
  }
}

static void launch(const NAME_binding *binding, VkCommandBuffer commands,
                   const struct NAME_step_row *step) {
  const struct NAME_dispatch_row *row = &NAME_get_tables()->dispatches[step->dispatch];
  const NAME_model *model = binding->model;
  const struct NAME_pipeline *pipeline = &model->pipelines[row->shader];
  VkPipelineBindPoint point = VK_PIPELINE_BIND_POINT_COMPUTE;
  model->vk.CmdBindPipeline(commands, point, pipeline->pipeline);
  model->vk.CmdBindDescriptorSets(commands, point, pipeline->layout, 0, 1, &binding->sets[step->dispatch], 0, NULL);
  model->vk.CmdDispatchBase(commands, step->base[0], step->base[1], step->base[2],
                            step->workgroups[0], step->workgroups[1], step->workgroups[2]);
}

uint64_t NAME_step_count(const NAME_binding *binding) {
  uint64_t count = binding ? NAME_get_tables()->step_count : 0;
  for (uint32_t axis = 0; count && axis < NAME_info()->patch_rank; axis++)
    count *= patches_along(binding, axis);
  return count;
}

uint64_t NAME_steps_within(const NAME_binding *binding, uint64_t first, uint64_t work) {
  const struct NAME_tables *tables = NAME_get_tables();
  uint64_t end = first, total = 0;
  for (uint64_t steps = NAME_step_count(binding); end < steps; end++) {
    total += tables->steps[end % tables->step_count].work;
    if (total > work && end > first) break;
  }
  return end - first;
}

iree_spv_status NAME_record_range(const NAME_binding *binding, VkCommandBuffer commands,
                                  uint64_t first, uint64_t count, iree_spv_error *error) {
  const struct NAME_tables *tables = NAME_get_tables();
  uint32_t inputs = tables->info.input_count, ports = inputs + tables->info.output_count;
  uint64_t steps = NAME_step_count(binding);
  if (!binding || !commands || first > steps || count > steps - first)
    return NAME_fail(error, IREE_SPV_BAD_ARGUMENT,
                     "give a binding, a command buffer, and a range within its %llu steps",
                     (unsigned long long)steps);
  const NAME_model *model = binding->model;
  if (!model->is_uploaded)
    return NAME_fail(error, IREE_SPV_BAD_ARGUMENT,
                     "the weights are not on the device: call NAME_record_upload first");
  NAME_record_barrier(model, commands);
  for (uint64_t step = first; step < first + count; step++) {
    uint64_t patch = step / tables->step_count;
    uint32_t index = (uint32_t)(step % tables->step_count);
    if (tables->info.patch_rank && index == 0) {
      for (uint32_t port = 0; port < inputs; port++) copy_patch(binding, commands, port, patch);
      NAME_record_barrier(model, commands);
    } else if (step > first && tables->steps[index].barrier) {
      barrier(model, commands, 1);
    }
    launch(binding, commands, &tables->steps[index]);
    if (tables->info.patch_rank && index == tables->step_count - 1) {
      NAME_record_barrier(model, commands);
      for (uint32_t port = inputs; port < ports; port++) copy_patch(binding, commands, port, patch);
    }
  }
  NAME_record_barrier(model, commands);
  return IREE_SPV_OK;
}

iree_spv_status NAME_record(const NAME_binding *binding, VkCommandBuffer commands,
                            iree_spv_error *error) {
  return NAME_record_range(binding, commands, 0, NAME_step_count(binding), error);
}
