/* An application that renders frames, and runs the package `model` from each into another VkImage.
 * The model takes an image and a gain, and gives an image.
 *
 *   frames FOLDER MODE [SOURCE_FORMAT SINK_FORMAT HEIGHT WIDTH]...
 *
 * For the Nth of these it writes the texels of both images to FOLDER/N.bin. Each has a margin around
 * the area that the model uses. The MODE `faults` also misuses the library and lets Vulkan fail, and
 * `unordered` lets the barrier after rendering name the wrong stage. */
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <vulkan/vulkan.h>

#include "model.h"

#define MARGIN 2
#define REQUIRE(condition)                                                     \
  do {                                                                         \
    if (condition) break;                                                      \
    fprintf(stderr, "line %d: %s: %s\n", __LINE__, #condition, error.message); \
    _Exit(1);                                                                  \
  } while (0)
#define OK(call) REQUIRE((call) == 0)
#define REFUSED(call)                         \
  do {                                        \
    REQUIRE((call) == IREE_SPV_BAD_ARGUMENT); \
    puts(error.message);                      \
  } while (0)
#define INFO(type, tag, ...) &(type){.sType = VK_STRUCTURE_TYPE_##tag, __VA_ARGS__}

static iree_spv_error error;
static iree_spv_device gpu;
static VkCommandBuffer commands;
static const char *mode;
static int calls_until_failure;

/* Drivers stay loaded, or the sanitizer would take what their globals hold for leaks. */
int dlclose(void *library) { return !library; }

static VkResult allocate_memory(VkDevice device, const VkMemoryAllocateInfo *info,
                                const VkAllocationCallbacks *allocator, VkDeviceMemory *memory) {
  if (!--calls_until_failure) return VK_ERROR_OUT_OF_DEVICE_MEMORY;
  return vkAllocateMemory(device, info, allocator, memory);
}

static VkResult allocate_sets(VkDevice device, const VkDescriptorSetAllocateInfo *info, VkDescriptorSet *sets) {
  return --calls_until_failure ? vkAllocateDescriptorSets(device, info, sets) : VK_ERROR_OUT_OF_DEVICE_MEMORY;
}

static PFN_vkVoidFunction get_device_function(VkDevice device, const char *name) {
  if (!strcmp(name, "vkAllocateMemory")) return (PFN_vkVoidFunction)allocate_memory;
  if (!strcmp(name, "vkAllocateDescriptorSets")) return (PFN_vkVoidFunction)allocate_sets;
  return vkGetDeviceProcAddr(device, name);
}

static PFN_vkVoidFunction get_instance_function(VkInstance instance, const char *name) {
  if (!strcmp(name, "vkGetDeviceProcAddr")) return (PFN_vkVoidFunction)get_device_function;
  return vkGetInstanceProcAddr(instance, name);
}

static void open_device(void) {
  gpu.get_instance_proc_addr = get_instance_function;
  gpu.api_version = VK_API_VERSION_1_3;
  VkApplicationInfo *application = INFO(VkApplicationInfo, APPLICATION_INFO, .apiVersion = gpu.api_version);
  OK(vkCreateInstance(INFO(VkInstanceCreateInfo, INSTANCE_CREATE_INFO, .pApplicationInfo = application),
                      NULL, &gpu.instance));
  REQUIRE(vkEnumeratePhysicalDevices(gpu.instance, &(uint32_t){1}, &gpu.physical_device) >= 0);
  VkDeviceQueueCreateInfo *queue =
    INFO(VkDeviceQueueCreateInfo, DEVICE_QUEUE_CREATE_INFO, .queueCount = 1, .pQueuePriorities = &(float){1});
  VkDeviceCreateInfo *info =
    INFO(VkDeviceCreateInfo, DEVICE_CREATE_INFO, .queueCreateInfoCount = 1, .pQueueCreateInfos = queue);
  iree_spv_features features = {0};
  OK(model_enable(&gpu, &features, info, &error));
  OK(vkCreateDevice(gpu.physical_device, info, NULL, &gpu.device));
}

static VkDeviceMemory memory_for(VkMemoryRequirements needs, VkMemoryPropertyFlags flags) {
  VkPhysicalDeviceMemoryProperties offered;
  vkGetPhysicalDeviceMemoryProperties(gpu.physical_device, &offered);
  VkMemoryAllocateInfo *info = INFO(VkMemoryAllocateInfo, MEMORY_ALLOCATE_INFO, .allocationSize = needs.size);
  while (!(needs.memoryTypeBits >> info->memoryTypeIndex & 1) ||
         flags & ~offered.memoryTypes[info->memoryTypeIndex].propertyFlags)
    info->memoryTypeIndex++;
  VkDeviceMemory memory;
  OK(vkAllocateMemory(gpu.device, info, NULL, &memory));
  return memory;
}

struct mapped { VkBuffer buffer; VkDeviceMemory memory; void *contents; };

static struct mapped create_mapped(VkDeviceSize size) {
  struct mapped it;
  VkMemoryRequirements needs;
  VkBufferUsageFlags usage = VK_BUFFER_USAGE_STORAGE_BUFFER_BIT | VK_BUFFER_USAGE_TRANSFER_DST_BIT;
  OK(vkCreateBuffer(gpu.device, INFO(VkBufferCreateInfo, BUFFER_CREATE_INFO, .size = size, .usage = usage),
                    NULL, &it.buffer));
  vkGetBufferMemoryRequirements(gpu.device, it.buffer, &needs);
  it.memory = memory_for(needs, VK_MEMORY_PROPERTY_HOST_COHERENT_BIT);
  OK(vkBindBufferMemory(gpu.device, it.buffer, it.memory, 0));
  OK(vkMapMemory(gpu.device, it.memory, 0, size, 0, &it.contents));
  return it;
}

/* One mip level and layer of an image, which a render pass can draw into. */
struct target {
  iree_spv_image part;
  VkExtent2D size;
  VkDeviceSize bytes;
  VkDeviceMemory memory;
  VkImageView view;
  VkRenderPass pass;
  VkFramebuffer framebuffer;
};

static VkImageSubresourceRange range_of(const iree_spv_image *it) {
  return (VkImageSubresourceRange){VK_IMAGE_ASPECT_COLOR_BIT, it->mip_level, 1, it->array_layer, 1};
}

static struct target create_target(VkFormat format, const uint64_t *shape, uint32_t level, uint32_t layer) {
  struct target it = {
    .part = {.area = {{MARGIN, MARGIN - 1}, {(uint32_t)shape[1], (uint32_t)shape[0]}},
             .mip_level = level, .array_layer = layer},
    .size = {(uint32_t)shape[1] + 2 * MARGIN, (uint32_t)shape[0] + 2 * MARGIN}};
  it.bytes = (VkDeviceSize)it.size.width * it.size.height * (format == VK_FORMAT_R16G16B16A16_SFLOAT ? 8 : 4);
  VkImageCreateInfo *image = INFO(
    VkImageCreateInfo, IMAGE_CREATE_INFO, .imageType = VK_IMAGE_TYPE_2D, .format = format,
    .extent = {it.size.width << level, it.size.height << level, 1}, .mipLevels = level + 1,
    .arrayLayers = layer + 1, .samples = VK_SAMPLE_COUNT_1_BIT,
    .usage = VK_IMAGE_USAGE_COLOR_ATTACHMENT_BIT | VK_IMAGE_USAGE_TRANSFER_SRC_BIT | VK_IMAGE_USAGE_TRANSFER_DST_BIT);
  OK(vkCreateImage(gpu.device, image, NULL, &it.part.image));
  VkMemoryRequirements needs;
  vkGetImageMemoryRequirements(gpu.device, it.part.image, &needs);
  OK(vkBindImageMemory(gpu.device, it.part.image, it.memory = memory_for(needs, 0), 0));
  VkImageViewCreateInfo *view =
    INFO(VkImageViewCreateInfo, IMAGE_VIEW_CREATE_INFO, .image = it.part.image,
         .viewType = VK_IMAGE_VIEW_TYPE_2D, .format = format, .subresourceRange = range_of(&it.part));
  OK(vkCreateImageView(gpu.device, view, NULL, &it.view));
  const VkImageLayout layout = VK_IMAGE_LAYOUT_COLOR_ATTACHMENT_OPTIMAL;
  VkAttachmentDescription colour = {.format = format, .samples = VK_SAMPLE_COUNT_1_BIT,
                                    .loadOp = VK_ATTACHMENT_LOAD_OP_CLEAR,
                                    .initialLayout = layout, .finalLayout = layout};
  VkSubpassDescription subpass = {.colorAttachmentCount = 1,
                                  .pColorAttachments = &(VkAttachmentReference){0, layout}};
  VkRenderPassCreateInfo *pass = INFO(VkRenderPassCreateInfo, RENDER_PASS_CREATE_INFO, .attachmentCount = 1,
                                      .pAttachments = &colour, .subpassCount = 1, .pSubpasses = &subpass);
  OK(vkCreateRenderPass(gpu.device, pass, NULL, &it.pass));
  VkFramebufferCreateInfo *framebuffer =
    INFO(VkFramebufferCreateInfo, FRAMEBUFFER_CREATE_INFO, .renderPass = it.pass, .attachmentCount = 1,
         .pAttachments = &it.view, .width = it.size.width, .height = it.size.height, .layers = 1);
  OK(vkCreateFramebuffer(gpu.device, framebuffer, NULL, &it.framebuffer));
  return it;
}

static void destroy_target(struct target *it) {
  vkDestroyFramebuffer(gpu.device, it->framebuffer, NULL);
  vkDestroyRenderPass(gpu.device, it->pass, NULL);
  vkDestroyImageView(gpu.device, it->view, NULL);
  vkDestroyImage(gpu.device, it->part.image, NULL);
  vkFreeMemory(gpu.device, it->memory, NULL);
}

struct use { VkPipelineStageFlags stage; VkAccessFlags access; };
static const struct use drawing = {VK_PIPELINE_STAGE_COLOR_ATTACHMENT_OUTPUT_BIT, VK_ACCESS_COLOR_ATTACHMENT_WRITE_BIT},
                        reading = {VK_PIPELINE_STAGE_TRANSFER_BIT, VK_ACCESS_TRANSFER_READ_BIT},
                        writing = {VK_PIPELINE_STAGE_TRANSFER_BIT, VK_ACCESS_TRANSFER_WRITE_BIT},
                        computing = {VK_PIPELINE_STAGE_COMPUTE_SHADER_BIT, VK_ACCESS_SHADER_WRITE_BIT};

static void transition(iree_spv_image *it, struct use before, struct use after, VkImageLayout layout) {
  VkImageMemoryBarrier *barrier =
    INFO(VkImageMemoryBarrier, IMAGE_MEMORY_BARRIER, .srcAccessMask = before.access,
         .dstAccessMask = after.access, .oldLayout = it->layout, .newLayout = layout,
         .image = it->image, .subresourceRange = range_of(it));
  vkCmdPipelineBarrier(commands, before.stage, after.stage, 0, 0, NULL, 0, NULL, 1, barrier);
  it->layout = layout;
}

/* Squares of random colours, some beyond black and white. With a side of 0 it is all zeros. */
static void render(struct target *it, uint32_t side) {
  transition(&it->part, writing, drawing, VK_IMAGE_LAYOUT_COLOR_ATTACHMENT_OPTIMAL);
  VkClearAttachment paint = {.aspectMask = VK_IMAGE_ASPECT_COLOR_BIT};
  vkCmdBeginRenderPass(commands,
                       INFO(VkRenderPassBeginInfo, RENDER_PASS_BEGIN_INFO, .renderPass = it->pass,
                            .framebuffer = it->framebuffer, .renderArea = {{0, 0}, it->size},
                            .clearValueCount = 1, .pClearValues = &paint.clearValue),
                       VK_SUBPASS_CONTENTS_INLINE);
  for (uint32_t y = 0; side && y < it->size.height; y += side)
    for (uint32_t x = 0; x < it->size.width; x += side) {
      for (int k = 0; k < 4; k++) paint.clearValue.color.float32[k] = (float)(rand() % 1200 - 100) / 1000;
      uint32_t width = it->size.width - x, height = it->size.height - y;
      VkRect2D square = {{(int32_t)x, (int32_t)y}, {width < side ? width : side, height < side ? height : side}};
      vkCmdClearAttachments(commands, 1, &paint, 1, &(VkClearRect){square, 0, 1});
    }
  vkCmdEndRenderPass(commands);
}

static void read_back(const struct target *it, VkBuffer buffer, VkDeviceSize offset) {
  VkBufferImageCopy region = {
    .bufferOffset = offset, .imageExtent = {it->size.width, it->size.height, 1},
    .imageSubresource = {VK_IMAGE_ASPECT_COLOR_BIT, it->part.mip_level, it->part.array_layer, 1}};
  vkCmdCopyImageToBuffer(commands, it->part.image, it->part.layout, buffer, 1, &region);
}

static void provoke_faults(const model_model *model, const model_binding *bound, const iree_spv_buffer *buffers,
                           const VkFormat *formats, const uint32_t *sizes, const iree_spv_image *images) {
  model_binding *binding;
  REFUSED(model_bind_images(model, buffers, (VkFormat[]){formats[0], formats[0], formats[2]}, 3, sizes, &binding, &error));
  REFUSED(model_bind_images(model, buffers, (VkFormat[]){formats[0], 0, VK_FORMAT_R8_UNORM}, 3, sizes, &binding, &error));
  REFUSED(model_bind_images(model, NULL, formats, 3, sizes, &binding, &error));
  REFUSED(model_record(bound, commands, &error));
  iree_spv_image wrong[][3] = {{images[0], images[0], images[2]}, {images[2], images[1], images[2]},
                               {images[0], images[1], images[2]}};
  wrong[2][0].layout = VK_IMAGE_LAYOUT_SHADER_READ_ONLY_OPTIMAL;
  for (int k = 0; k < 3; k++) REFUSED(model_record_images(bound, commands, wrong[k], &error));
  int failures = 0;
  for (;; failures++) {
    calls_until_failure = failures + 1;
    iree_spv_status status = model_bind_images(model, buffers, formats, 3, sizes, &binding, &error);
    if (!status) break;
    REQUIRE(status == IREE_SPV_OUT_OF_MEMORY && !binding);
  }
  calls_until_failure = 0;
  REQUIRE(failures > 2);
  model_unbind(binding);
}

static void run(model_model *model, char **arguments, const char *path) {
  const VkFormat formats[] = {(VkFormat)atoi(arguments[0]), VK_FORMAT_UNDEFINED, (VkFormat)atoi(arguments[1])};
  const uint32_t sizes[] = {(uint32_t)atoi(arguments[2]), (uint32_t)atoi(arguments[3]), 4};
  iree_spv_tensor small, large;
  OK(model_tensor(0, sizes, &small, &error));
  OK(model_tensor(2, sizes, &large, &error));
  struct target source = create_target(formats[0], small.shape, 1, 0);
  struct target sink = create_target(formats[2], large.shape, 0, 1);
  const VkDeviceSize bytes = source.bytes + sink.bytes;
  struct mapped host = create_mapped(bytes + 2 * 256);
  const VkDeviceSize second = (256 + source.bytes + 7) / 8 * 8;
  *(float *)host.contents = 1;
  const iree_spv_buffer buffers[] = {{0}, {host.buffer, 0, 256}, {0}};
  model_binding *binding;
  OK(model_bind_images(model, buffers, formats, 3, sizes, &binding, &error));

  OK(vkBeginCommandBuffer(commands, INFO(VkCommandBufferBeginInfo, COMMAND_BUFFER_BEGIN_INFO, .flags = 0)));
  OK(model_record_upload(model, commands, &error));
  /* Two frames share the binding. The second has general layouts, and is recorded step by step. */
  for (int frame = 0; frame < 2; frame++) {
    render(&source, sizes[0] / 32 + 1);
    render(&sink, 0);
    transition(&source.part, strcmp(mode, "unordered") ? drawing : computing, reading,
               frame ? VK_IMAGE_LAYOUT_GENERAL : VK_IMAGE_LAYOUT_TRANSFER_SRC_OPTIMAL);
    transition(&sink.part, drawing, writing, frame ? VK_IMAGE_LAYOUT_GENERAL : VK_IMAGE_LAYOUT_TRANSFER_DST_OPTIMAL);
    const iree_spv_image images[] = {source.part, {0}, sink.part};
    if (!frame && !strcmp(mode, "faults")) provoke_faults(model, binding, buffers, formats, sizes, images);
    if (!frame) OK(model_record_images(binding, commands, images, &error));
    for (uint64_t step = 0; frame && step < model_step_count(binding); step++)
      OK(model_record_images_range(binding, commands, images, step, 1, &error));
  }
  read_back(&source, host.buffer, 256);
  read_back(&sink, host.buffer, second);
  vkCmdPipelineBarrier(commands, writing.stage, VK_PIPELINE_STAGE_HOST_BIT, 0, 1,
                       INFO(VkMemoryBarrier, MEMORY_BARRIER, .srcAccessMask = writing.access,
                            .dstAccessMask = VK_ACCESS_HOST_READ_BIT),
                       0, NULL, 0, NULL);
  OK(vkEndCommandBuffer(commands));
  VkQueue queue;
  vkGetDeviceQueue(gpu.device, 0, 0, &queue);
  OK(vkQueueSubmit(queue, 1, INFO(VkSubmitInfo, SUBMIT_INFO, .commandBufferCount = 1, .pCommandBuffers = &commands),
                   VK_NULL_HANDLE));
  OK(vkQueueWaitIdle(queue));

  FILE *file = fopen(path, "wb");
  REQUIRE(file && fwrite((char *)host.contents + 256, source.bytes, 1, file) &&
          fwrite((char *)host.contents + second, sink.bytes, 1, file) && !fclose(file));
  model_unbind(binding);
  vkDestroyBuffer(gpu.device, host.buffer, NULL);
  vkFreeMemory(gpu.device, host.memory, NULL);
  destroy_target(&source);
  destroy_target(&sink);
}

int main(int argc, char **argv) {
  char path[4096];
  mode = argv[2];
  open_device();
  VkCommandPool pool;
  OK(vkCreateCommandPool(gpu.device, INFO(VkCommandPoolCreateInfo, COMMAND_POOL_CREATE_INFO,
                                          .flags = VK_COMMAND_POOL_CREATE_RESET_COMMAND_BUFFER_BIT), NULL, &pool));
  OK(vkAllocateCommandBuffers(gpu.device, INFO(VkCommandBufferAllocateInfo, COMMAND_BUFFER_ALLOCATE_INFO,
                                               .commandPool = pool, .commandBufferCount = 1), &commands));
  model_model *model;
  snprintf(path, sizeof path, "%s/weights.bin", argv[1]);
  OK(model_create_from_file(&gpu, path, &model, &error));
  for (int n = 0; 3 + 4 * n < argc; n++) {
    snprintf(path, sizeof path, "%s/%d.bin", argv[1], n);
    run(model, argv + 3 + 4 * n, path);
  }
  model_destroy(model);
  vkDestroyCommandPool(gpu.device, pool, NULL);
  vkDestroyDevice(gpu.device, NULL);
  vkDestroyInstance(gpu.instance, NULL);
  return 0;
}
