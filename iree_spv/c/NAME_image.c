/* Tensors that are VkImages. Copies, which unlike storage images serve sRGB formats, move the texels
 * through a buffer of the binding's. A dispatch converts them unless they are the tensor's pixels. */
#include <stdlib.h>

#include "NAME_internal.h"

/* As in the shaders: an invocation converts a pixel, and a dispatch one section. */
#define INVOCATIONS 128u
#define SECTION_PIXELS (INVOCATIONS << 15)

static uint32_t texel_of(VkFormat format) {
  if (format == VK_FORMAT_R8G8B8A8_UNORM || format == VK_FORMAT_A8B8G8R8_UNORM_PACK32 ||
      format == VK_FORMAT_R8G8B8A8_SRGB || format == VK_FORMAT_A8B8G8R8_SRGB_PACK32)
    return TEXEL_RGBA8;
  if (format == VK_FORMAT_B8G8R8A8_UNORM || format == VK_FORMAT_B8G8R8A8_SRGB) return TEXEL_BGRA8;
  if (format == VK_FORMAT_R16G16B16A16_SFLOAT) return TEXEL_RGBA16;
  return NONE;
}

/* Of one section: the last may be shorter. */
static uint32_t pixels_in(const struct NAME_image_port *port, uint32_t section) {
  uint64_t left = port->padded_pixels - (uint64_t)section * SECTION_PIXELS;
  return left < SECTION_PIXELS ? (uint32_t)left : SECTION_PIXELS;
}

/* `bytes` are those of a pixel and of a texel. */
static iree_spv_status describe_sections(const NAME_model *model, struct NAME_image_port *port,
                                         const VkDeviceSize bytes[2], uint32_t is_input,
                                         iree_spv_error *error) {
  port->sections = (uint32_t)((port->padded_pixels - 1) / SECTION_PIXELS + 1);
  port->sets = (VkDescriptorSet *)calloc(port->sections, sizeof *port->sets);
  if (!port->sets) return NAME_out_of_host_memory(error);
  TRY(NAME_create_pool(model, port->sections, 2 * port->sections, &port->pool, error));
  for (uint32_t section = 0; section < port->sections; section++) {
    TRY(NAME_allocate_set(model, port->pool, port->conversion, &port->sets[section], error));
    for (uint32_t k = 0; k < 2; k++) { /* The shader reads binding 0, and writes binding 1. */
      VkDescriptorBufferInfo place = {port->buffers[k].buffer, bytes[k] * section * SECTION_PIXELS,
                                      bytes[k] * pixels_in(port, section)};
      NAME_write_descriptor(model, port->sets[section], k ^ is_input, &place);
    }
  }
  return IREE_SPV_OK;
}

iree_spv_status NAME_take_image(NAME_binding *binding, uint32_t index, const iree_spv_tensor *tensor,
                                VkFormat format, iree_spv_error *error) {
  const NAME_model *model = binding->model;
  const struct NAME_port_row *row = &model->tables->ports[index];
  const uint32_t texel = texel_of(format);
  if (!row->is_image)
    return NAME_fail(error, IREE_SPV_BAD_ARGUMENT,
                     "tensor %u (%s) is no image: give it a buffer and VK_FORMAT_UNDEFINED, or "
                     "compile with --image", (unsigned)index, tensor->name);
  if (texel == NONE)
    return NAME_fail(error, IREE_SPV_BAD_ARGUMENT,
                     "tensor %u (%s) cannot be an image of VkFormat %d: blit it to or from one of "
                     "R8G8B8A8, B8G8R8A8 or R16G16B16A16_SFLOAT", (unsigned)index, tensor->name, (int)format);
  if (!tensor->bytes)
    return NAME_fail(error, IREE_SPV_BAD_ARGUMENT, "tensor %u (%s) has no pixels at this size",
                     (unsigned)index, tensor->name);
  if (!binding->images)
    binding->images = (struct NAME_image_port *)calloc(model->tables->port_count, sizeof *binding->images);
  if (!binding->images) return NAME_out_of_host_memory(error);
  struct NAME_image_port *port = &binding->images[index];
  const VkDeviceSize bytes[2] = {4 * tensor->element_bytes, texel == TEXEL_RGBA16 ? 8u : 4u};
  port->extent.height = (uint32_t)tensor->shape[0];
  port->extent.width = (uint32_t)tensor->shape[1];
  port->padded_pixels = (tensor->bytes / bytes[0] + INVOCATIONS - 1) / INVOCATIONS * INVOCATIONS;
  port->conversion = row->conversions[texel];
  for (uint32_t k = 0; k < (port->conversion == NONE ? 1u : 2u); k++)
    TRY(NAME_allocate_local(model, port->padded_pixels * bytes[k], &port->buffers[k], error));
  iree_spv_buffer pixels = {port->buffers[0].buffer, 0, tensor->buffer_bytes};
  binding->buffers[index] = pixels;
  if (port->conversion == NONE) return IREE_SPV_OK;
  return describe_sections(model, port, bytes, index < model->tables->info.input_count, error);
}

void NAME_release_images(NAME_binding *binding) {
  const NAME_model *model = binding->model;
  for (uint32_t i = 0; binding->images && i < model->tables->port_count; i++) {
    struct NAME_image_port *port = &binding->images[i];
    model->vk.DestroyDescriptorPool(model->device.device, port->pool, model->device.allocator);
    NAME_free(model, &port->buffers[0]);
    NAME_free(model, &port->buffers[1]);
    free(port->sets);
  }
  free(binding->images);
}

iree_spv_status NAME_check_images(const NAME_binding *binding, const iree_spv_image *images,
                                  iree_spv_error *error) {
  const struct NAME_tables *tables = binding->model->tables;
  for (uint32_t i = 0; i < tables->port_count; i++) {
    const char *name = tables->ports[i].tensor.name;
    const int is_bound = binding->images && binding->images[i].padded_pixels;
    const int is_input = i < tables->info.input_count;
    if (is_bound != (images && images[i].image))
      return NAME_fail(error, IREE_SPV_BAD_ARGUMENT, "tensor %u (%s) is bound %s", (unsigned)i, name,
                       is_bound ? "to a format: give its VkImage to NAME_record_images"
                                : "to a buffer: give it no VkImage, or a format in NAME_bind_images");
    if (!is_bound) continue;
    const VkExtent2D own = binding->images[i].extent, given = images[i].area.extent;
    if (given.width != own.width || given.height != own.height)
      return NAME_fail(error, IREE_SPV_BAD_ARGUMENT,
                       "tensor %u (%s) is %u pixels wide and %u high, but its image's area is %u by "
                       "%u: make a binding for each size", (unsigned)i, name, (unsigned)own.width,
                       (unsigned)own.height, (unsigned)given.width, (unsigned)given.height);
    const VkImageLayout layout = images[i].layout;
    if (layout != VK_IMAGE_LAYOUT_GENERAL &&
        layout != (is_input ? VK_IMAGE_LAYOUT_TRANSFER_SRC_OPTIMAL : VK_IMAGE_LAYOUT_TRANSFER_DST_OPTIMAL))
      return NAME_fail(error, IREE_SPV_BAD_ARGUMENT,
                       "the image of tensor %u (%s) has VkImageLayout %d: bring it into GENERAL or "
                       "TRANSFER_%s_OPTIMAL with a barrier", (unsigned)i, name, (int)layout,
                       is_input ? "SRC" : "DST");
  }
  return IREE_SPV_OK;
}

static void convert(const NAME_model *model, VkCommandBuffer commands, const struct NAME_image_port *port) {
  const VkPipelineBindPoint point = VK_PIPELINE_BIND_POINT_COMPUTE;
  for (uint32_t section = 0; section < port->sections; section++) {
    const struct NAME_pipeline *pipeline = &model->pipelines[port->conversion];
    NAME_record_barrier(model, commands);
    model->vk.CmdBindPipeline(commands, point, pipeline->pipeline);
    model->vk.CmdBindDescriptorSets(commands, point, pipeline->layout, 0, 1, &port->sets[section], 0, NULL);
    model->vk.CmdDispatchBase(commands, 0, 0, 0, pixels_in(port, section) / INVOCATIONS, 1, 1);
  }
}

void NAME_record_copies(const NAME_binding *binding, VkCommandBuffer commands,
                        const iree_spv_image *images, int of_inputs) {
  const NAME_model *model = binding->model;
  for (uint32_t i = 0; binding->images && i < model->tables->port_count; i++) {
    const struct NAME_image_port *port = &binding->images[i];
    const iree_spv_image *it = &images[i];
    if (!it->image || of_inputs != (i < model->tables->info.input_count)) continue;
    const VkBuffer texels = port->buffers[port->conversion != NONE].buffer;
    const VkBufferImageCopy region = {0, 0, 0, {VK_IMAGE_ASPECT_COLOR_BIT, it->mip_level, it->array_layer, 1},
                                      {it->area.offset.x, it->area.offset.y, 0},
                                      {port->extent.width, port->extent.height, 1}};
    if (!of_inputs) convert(model, commands, port);
    NAME_record_barrier(model, commands);
    if (of_inputs) model->vk.CmdCopyImageToBuffer(commands, it->image, it->layout, texels, 1, &region);
    else model->vk.CmdCopyBufferToImage(commands, texels, it->image, it->layout, 1, &region);
    if (of_inputs) convert(model, commands, port);
  }
}
