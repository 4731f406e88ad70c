/* A model on a device: its memory, its weights and its pipelines. */
#include <stdio.h>
#include <stdlib.h>

#include "NAME_internal.h"

#define CHUNK_BYTES 65536
#define PLAIN_MEMORY 0xFu /* Device-local, host-visible, coherent and cached. */
/* Calls a function of the model's device, and returns if it fails. */
#define CALL(function, ...) \
  TRY(NAME_status_of(model->vk.function(model->device.device, __VA_ARGS__), "vk" #function, error))
/* The same for one that creates `handle`, which a failure leaves undefined. */
#define CREATE(function, info, handle)                                                        \
  do {                                                                                        \
    VkResult result =                                                                         \
      model->vk.function(model->device.device, &info, model->device.allocator, &(handle));    \
    if (result < 0) handle = VK_NULL_HANDLE;                                                  \
    TRY(NAME_status_of(result, "vk" #function, error));                                       \
  } while (0)
#define DESTROY(function, handle) \
  model->vk.function(model->device.device, handle, model->device.allocator)

/* Reads the weights from a file or from memory, and keeps the CRC-32 of what it has read. */
struct reader {
  const char *origin;
  FILE *file;
  const unsigned char *data;
  uint64_t left; /* Of `data`. */
  uint32_t crc, table[4][256];
  unsigned char chunk[CHUNK_BYTES];
};

static void start_crc(struct reader *reader) {
  reader->crc = 0xFFFFFFFF;
  for (uint32_t byte = 0; byte < 256; byte++) {
    uint32_t crc = byte;
    for (int bit = 0; bit < 32; bit++) {
      crc = crc >> 1 ^ (crc & 1 ? 0xEDB88320 : 0);
      if (bit % 8 == 7) reader->table[bit / 8][byte] = crc;
    }
  }
}

/* Reads whole words, and takes each into the checksum at once. Returns whether all were there. */
static int read_chunk(struct reader *reader, void *to, size_t bytes) {
  const unsigned char *from = reader->file ? reader->chunk : reader->data;
  if (reader->file ? fread(reader->chunk, 1, bytes, reader->file) < bytes : reader->left < bytes)
    return 0;
  if (!reader->file) reader->data += bytes, reader->left -= bytes;
  uint32_t crc = reader->crc;
  for (const unsigned char *word = from; word < from + bytes; word += 4)
    crc = reader->table[3][(crc ^ word[0]) & 255] ^ reader->table[2][(crc >> 8 ^ word[1]) & 255] ^
          reader->table[1][(crc >> 16 ^ word[2]) & 255] ^ reader->table[0][crc >> 24 ^ word[3]];
  reader->crc = crc;
  memcpy(to, from, bytes);
  return 1;
}

static iree_spv_status attach(NAME_model *model, const struct NAME_package *package,
                              const char *target, const iree_spv_device *device,
                              iree_spv_error *error) {
  TRY(NAME_select(package, target, device, &model->tables, &model->traits, error));
  PFN_vkGetDeviceProcAddr find =
    (PFN_vkGetDeviceProcAddr)device->get_instance_proc_addr(device->instance, "vkGetDeviceProcAddr");
  if (!device->device || !find)
    return NAME_fail(error, IREE_SPV_BAD_ARGUMENT, "set the device's VkDevice");
  model->device = *device;
#define LOAD(name)                                                       \
  model->vk.name = (PFN_vk##name)find(device->device, "vk" #name);       \
  if (!model->vk.name)                                                   \
    return NAME_fail(error, IREE_SPV_VULKAN_FAILED, "the driver lacks vk" #name ": update it");
  DEVICE_FUNCTIONS(LOAD)
  return IREE_SPV_OK;
}

/* The size of a row's buffer if the model allocates it, or with `values` if a binding does; or 0. */
static uint64_t bytes_of(const struct NAME_buffer_row *row, const int64_t *values) {
  if (row->port != NONE || (row->bytes < 0) != (values != NULL)) return 0;
  return (uint64_t)NUMBER(values, row->bytes);
}

static iree_spv_status create_buffer(const NAME_model *model, uint64_t bytes, VkBuffer *buffer,
                                     VkMemoryRequirements *needs, iree_spv_error *error) {
  STRUCTURE(VkBufferCreateInfo, info, BUFFER_CREATE_INFO);
  info.size = bytes;
  info.usage = VK_BUFFER_USAGE_STORAGE_BUFFER_BIT | VK_BUFFER_USAGE_TRANSFER_SRC_BIT |
               VK_BUFFER_USAGE_TRANSFER_DST_BIT;
  CREATE(CreateBuffer, info, *buffer);
  model->vk.GetBufferMemoryRequirements(model->device.device, *buffer, needs);
  return IREE_SPV_OK;
}

/* Takes the first type with room that has the flags `needed`, those that are also `preferred`
 * first. Vulkan lists the plainest and fastest types first, and special ones never serve. */
iree_spv_status NAME_allocate_buffer(const NAME_model *model, uint64_t bytes,
                                     VkMemoryPropertyFlags needed, VkMemoryPropertyFlags preferred,
                                     struct NAME_allocation *allocation, iree_spv_error *error) {
  const VkPhysicalDeviceMemoryProperties *memory = &model->traits.memory;
  VkMemoryRequirements needs;
  TRY(create_buffer(model, bytes, &allocation->buffer, &needs, error));
  STRUCTURE(VkMemoryAllocateInfo, info, MEMORY_ALLOCATE_INFO);
  info.allocationSize = needs.size;
  VkResult result = VK_ERROR_OUT_OF_DEVICE_MEMORY;
  for (uint32_t turn = 0; result < 0 && turn < 2 * memory->memoryTypeCount; turn++) {
    uint32_t index = info.memoryTypeIndex = turn % memory->memoryTypeCount;
    VkMemoryPropertyFlags flags = memory->memoryTypes[index].propertyFlags;
    if (!(needs.memoryTypeBits >> index & 1) || (flags & needed) != needed || flags & ~PLAIN_MEMORY ||
        ((flags & preferred) == preferred) != (turn == index) ||
        memory->memoryHeaps[memory->memoryTypes[index].heapIndex].size < needs.size)
      continue;
    result = model->vk.AllocateMemory(model->device.device, &info, model->device.allocator,
                                      &allocation->memory);
  }
  if (result < 0) allocation->memory = VK_NULL_HANDLE;
  TRY(NAME_status_of(result, "vkAllocateMemory", error));
  CALL(BindBufferMemory, allocation->buffer, allocation->memory, 0);
  return IREE_SPV_OK;
}

/* An integrated GPU may call only a small part of the one memory local. A discrete one would crawl,
 * unannounced, on buffers that spilled to the host. */
iree_spv_status NAME_allocate_local(const NAME_model *model, uint64_t bytes,
                                    struct NAME_allocation *allocation, iree_spv_error *error) {
  VkMemoryPropertyFlags local = VK_MEMORY_PROPERTY_DEVICE_LOCAL_BIT;
  return NAME_allocate_buffer(model, bytes, model->traits.is_discrete ? local : 0, local, allocation, error);
}

void NAME_free(const NAME_model *model, const struct NAME_allocation *allocation) {
  DESTROY(DestroyBuffer, allocation->buffer);
  DESTROY(FreeMemory, allocation->memory);
}

iree_spv_status NAME_allocate(const NAME_model *model, const int64_t *values,
                              struct NAME_allocation **allocations, iree_spv_error *error) {
  const struct NAME_tables *tables = model->tables;
  *allocations = (struct NAME_allocation *)calloc(tables->buffer_count + 1, sizeof **allocations);
  if (!*allocations) return NAME_out_of_host_memory(error);
  for (uint32_t i = 0; i < tables->buffer_count; i++) {
    uint64_t bytes = bytes_of(&tables->buffers[i], values);
    if (bytes) TRY(NAME_allocate_local(model, bytes, &(*allocations)[i], error));
  }
  return IREE_SPV_OK;
}

void NAME_release(const NAME_model *model, struct NAME_allocation **allocations) {
  for (uint32_t i = 0; *allocations && i < model->tables->buffer_count; i++)
    NAME_free(model, &(*allocations)[i]);
  free(*allocations);
  *allocations = NULL;
}

static iree_spv_status load_weights(NAME_model *model, struct reader *reader,
                                    iree_spv_error *error) {
  const struct NAME_tables *tables = model->tables;
  int is_whole = 1;
  start_crc(reader);
  for (uint32_t i = 0; is_whole && i < tables->buffer_count; i++) {
    uint64_t bytes = tables->buffers[i].weights_bytes;
    void *mapped;
    if (!bytes) continue;
    TRY(NAME_allocate_buffer(model, bytes,
                             VK_MEMORY_PROPERTY_HOST_VISIBLE_BIT | VK_MEMORY_PROPERTY_HOST_COHERENT_BIT,
                             0, &model->uploads[i], error));
    CALL(MapMemory, model->uploads[i].memory, 0, VK_WHOLE_SIZE, 0, &mapped);
    for (uint64_t done = 0; is_whole && done < bytes; done += CHUNK_BYTES)
      is_whole = read_chunk(reader, (char *)mapped + done,
                            (size_t)(bytes - done < CHUNK_BYTES ? bytes - done : CHUNK_BYTES));
    model->vk.UnmapMemory(model->device.device, model->uploads[i].memory);
  }
  int has_more = reader->file ? fgetc(reader->file) != EOF : reader->left != 0;
  if (is_whole && !has_more && ~reader->crc == tables->weights_crc32) return IREE_SPV_OK;
  return NAME_fail(error, IREE_SPV_BAD_WEIGHTS,
                   "the weights in %s are %s, or another model's: NAME needs the weights.bin of "
                   "%llu bytes that was written with it",
                   reader->origin, is_whole ? "altered" : "cut off",
                   (unsigned long long)tables->info.weights_bytes);
}

static iree_spv_status create_layouts(const NAME_model *model, const struct NAME_shader_row *shader,
                                      struct NAME_pipeline *made, iree_spv_error *error) {
  const uint32_t count = shader->binding_count;
  VkDescriptorSetLayoutBinding *bindings =
    (VkDescriptorSetLayoutBinding *)calloc(count + 1, sizeof *bindings);
  if (!bindings) return NAME_out_of_host_memory(error);
  for (uint32_t i = 0; i < count; i++) {
    bindings[i].binding = i;
    bindings[i].descriptorType = VK_DESCRIPTOR_TYPE_STORAGE_BUFFER;
    bindings[i].descriptorCount = 1;
    bindings[i].stageFlags = VK_SHADER_STAGE_COMPUTE_BIT;
  }
  STRUCTURE(VkDescriptorSetLayoutCreateInfo, set, DESCRIPTOR_SET_LAYOUT_CREATE_INFO);
  set.bindingCount = count;
  set.pBindings = bindings;
  VkDescriptorSetLayout handle;
  VkResult made_set =
    model->vk.CreateDescriptorSetLayout(model->device.device, &set, model->device.allocator, &handle);
  free(bindings);
  TRY(NAME_status_of(made_set, "vkCreateDescriptorSetLayout", error));
  made->set = handle;
  STRUCTURE(VkPipelineLayoutCreateInfo, layout, PIPELINE_LAYOUT_CREATE_INFO);
  layout.setLayoutCount = 1;
  layout.pSetLayouts = &made->set;
  VkPushConstantRange pushed = {VK_SHADER_STAGE_COMPUTE_BIT, 0, 4 * shader->push_count};
  layout.pushConstantRangeCount = shader->push_count > 0;
  layout.pPushConstantRanges = &pushed;
  CREATE(CreatePipelineLayout, layout, made->layout);
  return IREE_SPV_OK;
}

static iree_spv_status create_pipeline(const NAME_model *model, const struct NAME_shader_row *shader,
                                       struct NAME_pipeline *made, iree_spv_error *error) {
  TRY(create_layouts(model, shader, made, error));
  STRUCTURE(VkShaderModuleCreateInfo, code, SHADER_MODULE_CREATE_INFO);
  code.codeSize = shader->code_bytes;
  code.pCode = shader->code;
  STRUCTURE(VkPipelineShaderStageRequiredSubgroupSizeCreateInfo, size,
            PIPELINE_SHADER_STAGE_REQUIRED_SUBGROUP_SIZE_CREATE_INFO);
  size.requiredSubgroupSize = shader->subgroup_size;
  STRUCTURE(VkComputePipelineCreateInfo, info, COMPUTE_PIPELINE_CREATE_INFO);
  if (shader->has_base) info.flags = VK_PIPELINE_CREATE_DISPATCH_BASE_BIT;
  info.layout = made->layout;
  info.stage.sType = VK_STRUCTURE_TYPE_PIPELINE_SHADER_STAGE_CREATE_INFO;
  info.stage.stage = VK_SHADER_STAGE_COMPUTE_BIT;
  info.stage.pName = shader->entry_point;
  if (shader->subgroup_size && model->traits.chooses_subgroup_size) info.stage.pNext = &size;
  if (shader->subgroup_size && model->traits.has_full_subgroups)
    info.stage.flags = VK_PIPELINE_SHADER_STAGE_CREATE_REQUIRE_FULL_SUBGROUPS_BIT;
  CREATE(CreateShaderModule, code, info.stage.module);
  VkResult compiled =
    model->vk.CreateComputePipelines(model->device.device, model->device.pipeline_cache, 1, &info,
                                     model->device.allocator, &made->pipeline);
  DESTROY(DestroyShaderModule, info.stage.module);
  return NAME_status_of(compiled, "vkCreateComputePipelines", error);
}

/* Of a model that is attached. After a failure, the caller destroys what was made. */
static iree_spv_status build(NAME_model *model, struct reader *reader, iree_spv_error *error) {
  const struct NAME_tables *tables = model->tables;
  if (tables->setup_count) {
    NAME_model *setup = (NAME_model *)malloc(sizeof *setup);
    if (!setup) return NAME_out_of_host_memory(error);
    *setup = *model;
    setup->tables = tables->setups;
    model->setup = setup;
  }
  model->uploads = (struct NAME_allocation *)calloc(tables->buffer_count + 1, sizeof *model->uploads);
  model->pipelines = (struct NAME_pipeline *)calloc(tables->shader_count + 1, sizeof *model->pipelines);
  if (!model->uploads || !model->pipelines) return NAME_out_of_host_memory(error);
  TRY(model->setup ? build(model->setup, reader, error) : load_weights(model, reader, error));
  TRY(NAME_allocate(model, NULL, &model->buffers, error));
  for (uint32_t i = 0; i < tables->shader_count; i++)
    if (tables->shaders[i].code) TRY(create_pipeline(model, &tables->shaders[i], &model->pipelines[i], error));
  if (!model->setup) return IREE_SPV_OK;

  uint32_t count = tables->setups->port_count;
  iree_spv_buffer *constants = (iree_spv_buffer *)calloc(count + 1, sizeof *constants);
  if (!constants) return NAME_out_of_host_memory(error);
  for (uint32_t i = 0; i < tables->buffer_count; i++) {
    iree_spv_buffer whole = {model->buffers[i].buffer, 0, (VkDeviceSize)tables->buffers[i].bytes};
    if (tables->buffers[i].setup_port != NONE) constants[tables->buffers[i].setup_port] = whole;
  }
  iree_spv_status status = NAME_bind(model->setup, constants, count, NULL, &model->packing, error);
  free(constants);
  return status;
}

iree_spv_status NAME_create(const struct NAME_package *package, const char *target,
                            const iree_spv_device *device, const char *path, const void *weights,
                            size_t size, NAME_model **result, iree_spv_error *error) {
  FILE *file = path ? fopen(path, "rb") : NULL;
  if (path && !file)
    return NAME_fail(error, IREE_SPV_BAD_WEIGHTS,
                     "cannot open %s: give the path of the package's weights.bin", path);
  NAME_model *model = (NAME_model *)calloc(1, sizeof *model);
  struct reader *reader = (struct reader *)calloc(1, sizeof *reader);
  iree_spv_status status;
  if (model && reader) {
    reader->origin = path ? path : "memory";
    reader->file = file;
    reader->data = (const unsigned char *)weights;
    reader->left = size;
    status = attach(model, package, target, device, error);
    if (status == IREE_SPV_OK) status = build(model, reader, error);
  } else {
    status = NAME_out_of_host_memory(error);
  }
  free(reader);
  if (file) fclose(file);
  if (status == IREE_SPV_OK) *result = model;
  else NAME_destroy(model);
  return status;
}

const char *NAME_model_target(const NAME_model *model) {
  return model ? model->tables->target : NULL;
}

/* Adds what a buffer of `bytes` would take, unless that is 0. */
static iree_spv_status tally(const NAME_model *model, uint64_t bytes, int is_upload,
                             iree_spv_memory *memory, iree_spv_error *error) {
  VkBuffer buffer;
  VkMemoryRequirements needs;
  if (!bytes) return IREE_SPV_OK;
  TRY(create_buffer(model, bytes, &buffer, &needs, error));
  DESTROY(DestroyBuffer, buffer);
  *(is_upload ? &memory->upload_bytes : &memory->device_bytes) += needs.size;
  *(is_upload ? &memory->upload_allocations : &memory->device_allocations) += 1;
  return IREE_SPV_OK;
}

iree_spv_status NAME_measure(const struct NAME_package *package, const char *target,
                             const iree_spv_device *device, int is_model, const uint32_t *sizes,
                             iree_spv_memory *memory, iree_spv_error *error) {
  NAME_model model;
  if (!memory) return NAME_fail(error, IREE_SPV_BAD_ARGUMENT, "give a place for the sizes");
  memset(memory, 0, sizeof *memory);
  TRY(attach(&model, package, target, device, error));
  for (const struct NAME_tables *it = model.tables; is_model && it; it = it->setups)
    for (uint32_t i = 0; i < it->buffer_count; i++) {
      TRY(tally(&model, bytes_of(&it->buffers[i], NULL), it != model.tables, memory, error));
      TRY(tally(&model, it->buffers[i].weights_bytes, 1, memory, error));
    }
  if (is_model) return IREE_SPV_OK;
  int64_t *values;
  iree_spv_status status = NAME_evaluate(model.tables, sizes, &values, error);
  for (uint32_t i = 0; status == IREE_SPV_OK && values && i < model.tables->buffer_count; i++)
    status = tally(&model, bytes_of(&model.tables->buffers[i], values), 0, memory, error);
  free(values);
  return status;
}

iree_spv_status NAME_record_upload(NAME_model *model, VkCommandBuffer commands,
                                   iree_spv_error *error) {
  if (!model || !commands || !model->uploads)
    return NAME_fail(error, IREE_SPV_BAD_ARGUMENT,
                     "give a command buffer, and a model whose upload has not been released");
  const struct NAME_tables *tables = model->tables;
  NAME_record_barrier(model, commands);
  for (uint32_t i = 0; i < tables->buffer_count; i++) {
    VkBufferCopy region = {0, 0, (VkDeviceSize)tables->buffers[i].bytes};
    if (tables->buffers[i].weights_bytes)
      model->vk.CmdCopyBuffer(commands, model->uploads[i].buffer, model->buffers[i].buffer, 1, &region);
  }
  if (model->setup) {
    TRY(NAME_record_upload(model->setup, commands, error));
    TRY(NAME_record(model->packing, commands, error));
  }
  model->is_uploaded = 1;
  return IREE_SPV_OK;
}

void NAME_release_upload(NAME_model *model) {
  if (!model) return;
  NAME_unbind(model->packing);
  NAME_destroy(model->setup);
  model->packing = NULL;
  model->setup = NULL;
  NAME_release(model, &model->uploads);
}

void NAME_destroy(NAME_model *model) {
  if (!model) return;
  for (uint32_t i = 0; model->pipelines && i < model->tables->shader_count; i++) {
    DESTROY(DestroyPipeline, model->pipelines[i].pipeline);
    DESTROY(DestroyPipelineLayout, model->pipelines[i].layout);
    DESTROY(DestroyDescriptorSetLayout, model->pipelines[i].set);
  }
  free(model->pipelines);
  NAME_release_upload(model);
  NAME_release(model, &model->buffers);
  free(model);
}
