/* What the library's files share: a model's tables, and the functions taken from Vulkan. The tables
 * are plain data, which only NAME_package.c takes from NAME_tables.c. */
#ifndef NAME_INTERNAL_H_INCLUDED
#define NAME_INTERNAL_H_INCLUDED

#include <string.h>

#include "NAME.h"

#define COUNT(array) (sizeof(array) / sizeof *(array))
#define NONE UINT32_MAX
/* Declares a zeroed Vulkan structure. C++17 has no designated initializers. */
#define STRUCTURE(type, variable, tag)   \
  type variable;                         \
  memset(&variable, 0, sizeof variable); \
  variable.sType = VK_STRUCTURE_TYPE_##tag
#define TRY(call)                               \
  do {                                          \
    iree_spv_status outcome = (call);           \
    if (outcome != IREE_SPV_OK) return outcome; \
  } while (0)

enum feature {
  /* The first eight are the bits of VkSubgroupFeatureFlagBits. */
  USES_SUBGROUP_BASIC = 1 << 0,
  USES_SUBGROUP_VOTE = 1 << 1,
  USES_SUBGROUP_ARITHMETIC = 1 << 2,
  USES_SUBGROUP_BALLOT = 1 << 3,
  USES_SUBGROUP_SHUFFLE = 1 << 4,
  USES_SUBGROUP_SHUFFLE_RELATIVE = 1 << 5,
  USES_SUBGROUP_CLUSTERED = 1 << 6,
  USES_SUBGROUP_QUAD = 1 << 7,
  USES_STORAGE8 = 1 << 8,
  USES_STORAGE16 = 1 << 9,
  USES_INT8 = 1 << 10,
  USES_INT16 = 1 << 11,
  USES_INT64 = 1 << 12,
  USES_FLOAT16 = 1 << 13,
  USES_FLOAT64 = 1 << 14,
  USES_FLOAT_CONTROLS = 1 << 15,
  USES_FLOAT_CONTROLS64 = 1 << 16,
  USES_ROUND_TO_EVEN16 = 1 << 17,
  USES_DENORMALS16 = 1 << 18,
  USES_MEMORY_MODEL = 1 << 19,
  USES_INTEGER_DOT_PRODUCT = 1 << 20,
  USES_COOPERATIVE_MATRIX = 1 << 21,
  USES_SUBGROUP_SIZE = 1 << 22
};

/* A number of the tables: itself, or if negative the complement of a row of the table of sizes. */
typedef int64_t NAME_number;
#define NUMBER(values, number) ((number) < 0 ? (values)[~(number)] : (number))

/* `left` is a constant, a place among the axes with ranges, or like `right` an earlier row. */
enum size_operation { ROW_CONST, ROW_DIM, ROW_ADD, ROW_MUL, ROW_DIV, ROW_MIN, ROW_MAX };
struct NAME_size_row { uint32_t operation; int64_t left, right; };

/* The types are values of VkComponentTypeKHR. */
struct NAME_matrix_row { uint32_t m, n, k, operand, accumulator; const char *description; };

/* An axis of a tensor that runs along the image. It grows by `growth` elements per stride. */
struct NAME_cut { uint32_t axis, growth; };

enum texel { TEXEL_RGBA8, TEXEL_BGRA8, TEXEL_RGBA16, TEXEL_KINDS };

/* With `is_cut`, `tensor` describes one patch. Its offset must be a multiple of `alignment`. */
struct NAME_port_row {
  iree_spv_tensor tensor;
  uint32_t first_extent; /* Its shape, among the tables' numbers. */
  uint32_t first_size;   /* And among the sizes that the application gives, or NONE. */
  uint32_t alignment, is_cut;
  struct NAME_cut cuts[IREE_SPV_MAX_PATCH_RANK];
  uint32_t count_port, counted_axis; /* The port is NONE unless the data decides the size. */
  uint32_t is_image;                 /* Whether a VkImage may stand for it. */
  uint32_t conversions[TEXEL_KINDS]; /* The shader for such texels, or NONE if they are its pixels. */
};

/* The application's buffer for `port`, or with NONE one that the model allocates, or each binding
 * if `bytes` names a row. The weights file holds the first `weights_bytes` of each buffer in turn. Or
 * the set-up fills it, as its port `setup_port`. */
struct NAME_buffer_row { NAME_number bytes; uint64_t weights_bytes; uint32_t port, setup_port; };

/* A subgroup size other than 0 asks for full subgroups of just that size. */
struct NAME_shader_row {
  const uint32_t *code; /* With NULL, whoever creates the model lends it the pipeline. */
  size_t code_bytes;
  const char *entry_point;
  uint32_t binding_count, push_count, subgroup_size;
  uint32_t has_base; /* Whether a step may launch it from another workgroup than the first. */
};
struct NAME_range_row { uint32_t buffer; NAME_number offset, bytes; };

/* One that cuts or pastes a patch names the port of its `whole` tensor, and others have NONE. It is
 * launched for each section of that tensor, from the workgroup whose y is the section's number. */
struct NAME_dispatch_row {
  uint32_t shader, first_range, first_push_constant, whole, barrier;
  NAME_number workgroups[3], flops;
};

/* A box of a dispatch's workgroups: all of them, unless it is long. */
struct NAME_step { uint32_t dispatch, barrier, base[3], workgroups[3]; uint64_t work; };

struct NAME_needs {
  uint32_t features, subgroup_size, workgroups[3];
  uint64_t invocations, shared_bytes, bindings, buffer_range, allocation, loop_trips;
};

/* One variant. Its set-up, if it has one, is a model too: one that takes the weights file, runs once
 * at upload, and has this one's constants as its outputs. `needs` covers both. */
struct NAME_tables {
  iree_spv_info info;
  const char *target;
  uint32_t vendor;         /* It is meant for the devices of this vendor, unless that is 0, */
  const char *device_mark; /* and for those with this in their name, unless it is NULL. */
  uint32_t pitch[IREE_SPV_MAX_PATCH_RANK]; /* From one patch to the next. */
  struct NAME_range_row position;          /* Where the copies learn which patch it is. */
  uint32_t section_bytes, weights_crc32;
  uint32_t step_cores; /* A step has at most `step_work` for a device with so few. */
  uint64_t step_work;
  uint32_t once; /* So many dispatches, the first, depend only on a binding's sizes. */
  struct NAME_needs needs;
  uint32_t matrix_count;   const struct NAME_matrix_row *matrices;
  uint32_t buffer_count;   const struct NAME_buffer_row *buffers;
  uint32_t shader_count;   const struct NAME_shader_row *shaders;
  uint32_t range_count;    const struct NAME_range_row *ranges;
  uint32_t dispatch_count; const struct NAME_dispatch_row *dispatches;
  uint32_t size_count;     const struct NAME_size_row *sizes;
  uint32_t number_count;   const NAME_number *numbers;
  uint32_t axis_count;     const iree_spv_range *axes;
  uint32_t port_count;     const struct NAME_port_row *ports;
  uint32_t setup_count;    const struct NAME_tables *setups; /* One at most. */
};

/* The most demanding variant comes first. */
struct NAME_package { uint32_t variant_count; const struct NAME_tables *variants; };

#define DEVICE_FUNCTIONS(F)                                                                      \
  F(CreateBuffer) F(DestroyBuffer) F(GetBufferMemoryRequirements) F(AllocateMemory)              \
  F(FreeMemory) F(BindBufferMemory) F(MapMemory) F(UnmapMemory) F(CreateShaderModule)            \
  F(DestroyShaderModule) F(CreateDescriptorSetLayout) F(DestroyDescriptorSetLayout)              \
  F(CreatePipelineLayout) F(DestroyPipelineLayout) F(CreateComputePipelines) F(DestroyPipeline)  \
  F(CreateDescriptorPool) F(DestroyDescriptorPool) F(AllocateDescriptorSets)                     \
  F(UpdateDescriptorSets) F(CmdPipelineBarrier) F(CmdCopyBuffer) F(CmdBindPipeline)              \
  F(CmdBindDescriptorSets) F(CmdDispatchBase) F(CmdUpdateBuffer) F(CmdPushConstants)             \
  F(CmdCopyImageToBuffer) F(CmdCopyBufferToImage)
#define DECLARE_FUNCTION(name) PFN_vk##name name;
struct NAME_functions { DEVICE_FUNCTIONS(DECLARE_FUNCTION) };

/* What creating and binding a model must know of a physical device that can run it. */
struct NAME_traits {
  VkPhysicalDeviceMemoryProperties memory;
  VkDeviceSize offset_alignment;
  int is_discrete, has_full_subgroups, chooses_subgroup_size;
};

struct NAME_allocation { VkBuffer buffer; VkDeviceMemory memory; };
struct NAME_pipeline { VkDescriptorSetLayout set; VkPipelineLayout layout; VkPipeline pipeline; };

struct NAME_model {
  const struct NAME_tables *tables;
  iree_spv_device device;
  struct NAME_functions vk;
  struct NAME_traits traits;
  struct NAME_allocation *buffers, *uploads; /* Each by row of the table of buffers. */
  struct NAME_pipeline *pipelines;           /* By shader. */
  NAME_model *setup;                         /* Until the upload is released, like the next. */
  NAME_binding *packing;                     /* Of the set-up to the constants. */
  int is_uploaded;
};

/* A tensor that is a VkImage. For any other it is zeroed. */
struct NAME_image_port {
  VkExtent2D extent;
  uint64_t padded_pixels;            /* To whole workgroups of the conversion. */
  struct NAME_allocation buffers[2]; /* The tensor, and with a conversion the image's texels. */
  uint32_t conversion, sections;     /* A shader, and how often it is launched. */
  VkDescriptorPool pool;
  VkDescriptorSet *sets; /* By section. */
};

struct NAME_binding {
  const NAME_model *model;
  iree_spv_buffer *buffers; /* By port. */
  int64_t *values;          /* By row of the table of sizes. */
  struct NAME_allocation *temporaries; /* By row of the table of buffers. */
  struct NAME_step *all_steps;         /* Of one patch. The first `once_count` prepare the binding. */
  const struct NAME_step *steps;       /* Those of a run: without the first, once it is prepared. */
  uint32_t once_count, step_count;
  VkDescriptorPool pool;
  uint32_t sections;     /* The most of any dispatch. */
  VkDescriptorSet *sets; /* By dispatch and section; null beyond the dispatch's own. */
  uint32_t image_size[IREE_SPV_MAX_PATCH_RANK];
  struct NAME_image_port *images; /* By port, or NULL if all are buffers. */
};

#ifdef __cplusplus
extern "C" {
#endif

/* The linker sees what the library's files share. These names keep clear of an application's. */
#define NAME_add_features NAME_internal_add_features
#define NAME_allocate NAME_internal_allocate
#define NAME_allocate_buffer NAME_internal_allocate_buffer
#define NAME_allocate_local NAME_internal_allocate_local
#define NAME_allocate_set NAME_internal_allocate_set
#define NAME_apply NAME_internal_apply
#define NAME_check_images NAME_internal_check_images
#define NAME_create NAME_internal_create
#define NAME_create_pool NAME_internal_create_pool
#define NAME_describe NAME_internal_describe
#define NAME_evaluate NAME_internal_evaluate
#define NAME_fail NAME_internal_fail
#define NAME_free NAME_internal_free
#define NAME_get_package NAME_internal_get_package
#define NAME_measure NAME_internal_measure
#define NAME_out_of_host_memory NAME_internal_out_of_host_memory
#define NAME_record_barrier NAME_internal_record_barrier
#define NAME_record_copies NAME_internal_record_copies
#define NAME_release NAME_internal_release
#define NAME_release_images NAME_internal_release_images
#define NAME_select NAME_internal_select
#define NAME_status_of NAME_internal_status_of
#define NAME_take_image NAME_internal_take_image
#define NAME_tensor_of NAME_internal_tensor_of
#define NAME_write_descriptor NAME_internal_write_descriptor

const struct NAME_package *NAME_get_package(void);

/* Writes the message, and returns `status`. */
#ifdef __GNUC__
__attribute__((format(printf, 3, 4)))
#endif
iree_spv_status NAME_fail(iree_spv_error *error, iree_spv_status status, const char *format, ...);
iree_spv_status NAME_status_of(VkResult result, const char *function, iree_spv_error *error);
iree_spv_status NAME_out_of_host_memory(iree_spv_error *error);

/* The public calls, for any package. `target` names a variant, or is NULL for the best. */
iree_spv_status NAME_select(const struct NAME_package *package, const char *target,
                            const iree_spv_device *device, const struct NAME_tables **tables,
                            struct NAME_traits *traits, iree_spv_error *error);
iree_spv_status NAME_add_features(const struct NAME_package *package, const char *target,
                                  const iree_spv_device *device, iree_spv_features *features,
                                  VkDeviceCreateInfo *info, iree_spv_error *error);
/* What the model would allocate, or else a binding for `sizes`. */
iree_spv_status NAME_measure(const struct NAME_package *package, const char *target,
                             const iree_spv_device *device, int is_model, const uint32_t *sizes,
                             iree_spv_memory *memory, iree_spv_error *error);
/* The weights are in the file `path`, or if that is NULL in memory. The tables outlive the model. */
iree_spv_status NAME_create(const struct NAME_package *package, const char *target,
                            const iree_spv_device *device, const char *path, const void *weights,
                            size_t size, NAME_model **model, iree_spv_error *error);
iree_spv_status NAME_tensor_of(const struct NAME_tables *tables, uint32_t index,
                               const uint32_t *sizes, iree_spv_tensor *tensor, iree_spv_error *error);

/* An operation of the table that takes two operands. */
int64_t NAME_apply(uint32_t operation, int64_t a, int64_t b);
/* Checks `sizes`. The caller frees `values`, even after a failure. */
iree_spv_status NAME_evaluate(const struct NAME_tables *tables, const uint32_t *sizes,
                              int64_t **values, iree_spv_error *error);
/* As NAME_tensor, once `sizes` have given `values`. */
iree_spv_status NAME_describe(const struct NAME_tables *tables, uint32_t index,
                              const uint32_t *sizes, const int64_t *values, iree_spv_tensor *tensor,
                              iree_spv_error *error);

/* Makes the model's buffers, or with `values` a binding's. After a failure, too, release them. */
iree_spv_status NAME_allocate(const NAME_model *model, const int64_t *values,
                              struct NAME_allocation **allocations, iree_spv_error *error);
void NAME_release(const NAME_model *model, struct NAME_allocation **allocations);
/* The same for one buffer in the device's memory. */
iree_spv_status NAME_allocate_local(const NAME_model *model, uint64_t bytes,
                                    struct NAME_allocation *allocation, iree_spv_error *error);
/* And for one in any memory with the flags `needed`. */
iree_spv_status NAME_allocate_buffer(const NAME_model *model, uint64_t bytes,
                                     VkMemoryPropertyFlags needed, VkMemoryPropertyFlags preferred,
                                     struct NAME_allocation *allocation, iree_spv_error *error);
void NAME_free(const NAME_model *model, const struct NAME_allocation *allocation);

/* Descriptors of storage buffers. */
iree_spv_status NAME_create_pool(const NAME_model *model, uint32_t sets, uint32_t descriptors,
                                 VkDescriptorPool *pool, iree_spv_error *error);
iree_spv_status NAME_allocate_set(const NAME_model *model, VkDescriptorPool pool, uint32_t shader,
                                  VkDescriptorSet *set, iree_spv_error *error);
void NAME_write_descriptor(const NAME_model *model, VkDescriptorSet set, uint32_t number,
                           const VkDescriptorBufferInfo *place);

/* Gives a port a buffer of the binding's own, for images of this format to be copied through. */
iree_spv_status NAME_take_image(NAME_binding *binding, uint32_t index, const iree_spv_tensor *tensor,
                                VkFormat format, iree_spv_error *error);
void NAME_release_images(NAME_binding *binding);
iree_spv_status NAME_check_images(const NAME_binding *binding, const iree_spv_image *images,
                                  iree_spv_error *error);
/* From the inputs' images, or else to the outputs'. No barrier follows the last command. */
void NAME_record_copies(const NAME_binding *binding, VkCommandBuffer commands,
                        const iree_spv_image *images, int of_inputs);

/* Orders compute and transfer commands, and the host's reads after them. */
void NAME_record_barrier(const NAME_model *model, VkCommandBuffer commands);

#ifdef __cplusplus
}
#endif
#endif
