/* Runs a compiled model on the application's Vulkan device. Written by iree_spv.
 *
 *   NAME_enable             before vkCreateDevice
 *   NAME_create_from_file   once, then NAME_record_upload
 *   NAME_bind               once for each size and set of buffers, such as each frame in flight
 *   NAME_record_prepare     once for each binding, to make its runs shorter
 *   NAME_record             into any command buffer, as often as needed
 *
 * Nothing here submits or waits. The queue must support compute, and all of a model's commands go
 * to one queue, as they share its temporaries. A call that fails leaves nothing behind. Calls that
 * take a const model or binding may run on several threads at once. */
#ifndef NAME_H_INCLUDED
#define NAME_H_INCLUDED

#include "iree_spv.h"

#ifdef __cplusplus
extern "C" {
#endif

typedef struct NAME_model NAME_model;
typedef struct NAME_binding NAME_binding;

const iree_spv_info *NAME_info(void);

/* Gives the axes whose extents a binding chooses, in order, and returns their number. */
uint32_t NAME_ranges(const iree_spv_range **ranges);

/* Describes an input, or an output from `input_count` on. `sizes` is
 *   with ranges    the whole shape of each input that has one, one after the other;
 *   with patches   the image's extent along each axis of the patch;
 *   NULL           for fixed sizes, for the typical ones, or for one patch. */
iree_spv_status NAME_tensor(uint32_t index, const uint32_t *sizes, iree_spv_tensor *tensor,
                            iree_spv_error *error);

/* Whether the data decides an output's size, as it does for a detector's boxes. NAME_tensor then
 * gives the largest, and only the first elements along `axis` are meant. The output `count_index`,
 * one i32, says how many. Such counts are the last outputs. Either pointer may be NULL. */
int NAME_is_counted(uint32_t index, uint32_t *axis, uint32_t *count_index);

/* Whether the physical device can run the model. The message names all that it lacks, with several
 * variants for the nearest. */
iree_spv_status NAME_check(const iree_spv_device *device, iree_spv_error *error);

/* Checks the device, then adds the model's features and extensions to `info`. A feature is set in
 * the application's own structure if the pNext chain has one for it, so those must be writable.
 * For several models, pass the same `features` and `info` to each. */
iree_spv_status NAME_enable(const iree_spv_device *device, iree_spv_features *features,
                            VkDeviceCreateInfo *info, iree_spv_error *error);

/* What creating the model would allocate. */
iree_spv_status NAME_memory(const iree_spv_device *device, iree_spv_memory *memory,
                            iree_spv_error *error);

/* What a binding would allocate: with ranges and no patches, the temporaries for its sizes. */
iree_spv_status NAME_binding_memory(const iree_spv_device *device, const uint32_t *sizes,
                                    iree_spv_memory *memory, iree_spv_error *error);

/* The weights are the package's weights.bin. They are checked and copied. */
iree_spv_status NAME_create_from_file(const iree_spv_device *device, const char *weights_path,
                                      NAME_model **model, iree_spv_error *error);
iree_spv_status NAME_create_from_memory(const iree_spv_device *device, const void *weights,
                                        size_t size, NAME_model **model, iree_spv_error *error);

/* Records the copy of the weights to the device, and with several variants the dispatches that pack
 * them, which change the bound pipeline as a run does. It must execute before the first run. */
iree_spv_status NAME_record_upload(NAME_model *model, VkCommandBuffer commands,
                                   iree_spv_error *error);

/* Frees every copy of the weights but the one that runs use, once the upload has finished. */
void NAME_release_upload(NAME_model *model);

/* Ties the model to a buffer for each input and then each output. Their offsets are multiples of
 * minStorageBufferOffsetAlignment, and of 16 for a tensor that matrix units use, whose buffer is
 * bound to its memory at a multiple of 16 too. They need the usage STORAGE_BUFFER. `sizes` is as
 * for NAME_tensor. */
iree_spv_status NAME_bind(const NAME_model *model, const iree_spv_buffer *buffers, uint32_t count,
                          const uint32_t *sizes, NAME_binding **binding, iree_spv_error *error);

/* Records what depends only on the binding's sizes, such as a detector's grid of anchors. Its results
 * stay in the binding's own memory. Runs that are recorded afterwards have fewer steps, and must
 * execute after it. Without this call, each run does that work itself. With fixed sizes or patches
 * it records nothing. It changes the bound pipeline as a run does. */
iree_spv_status NAME_record_prepare(NAME_binding *binding, VkCommandBuffer commands,
                                    iree_spv_error *error);

/* Records a run, outside a render pass. Barriers order it after earlier compute and transfer
 * commands, and before later ones and the host's reads; other stages need your own. It changes the
 * bound compute pipeline, descriptor set and push constants. */
iree_spv_status NAME_record(const NAME_binding *binding, VkCommandBuffer commands,
                            iree_spv_error *error);

/* A run has a step for each dispatch of each patch, and several for a long dispatch. Ranges let it
 * spread over several submissions. They must execute in order, with no other run of the same model
 * between them. NAME_steps_within counts the steps from `first` on that together take at most `work`
 * arithmetic operations, such as IREE_SPV_SAFE_WORK. It gives at least 1 until the run ends. */
uint64_t NAME_step_count(const NAME_binding *binding);
uint64_t NAME_steps_within(const NAME_binding *binding, uint64_t first, uint64_t work);
iree_spv_status NAME_record_range(const NAME_binding *binding, VkCommandBuffer commands,
                                  uint64_t first, uint64_t count, iree_spv_error *error);

/* A tensor that was compiled with --image may be a VkImage. NAME_bind_images is NAME_bind with a
 * format for each tensor: VK_FORMAT_UNDEFINED for a buffer, or
 *   R8G8B8A8, B8G8R8A8 or A8B8G8R8_PACK32, each as UNORM or SRGB; or R16G16B16A16_SFLOAT.
 * The model gets and gives the values as they are stored: sRGB is neither decoded nor encoded. Half
 * floats have white at 1.0, and are clamped and rounded to bytes unless the tensor is of half floats.
 * Only the other tensors need an entry in `buffers`, which may be NULL if there are none. Beyond what
 * NAME_binding_memory tells, the binding allocates each such tensor, and a copy of its image if the
 * formats differ. */
iree_spv_status NAME_bind_images(const NAME_model *model, const iree_spv_buffer *buffers,
                                 const VkFormat *formats, uint32_t count, const uint32_t *sizes,
                                 NAME_binding **binding, iree_spv_error *error);

/* NAME_record and NAME_record_range for such a binding. `images` has an entry for each tensor, zeroed
 * for a buffer. Each call may name other images, so one binding serves a whole swapchain. The first
 * step copies from the inputs, and the last to the outputs. These are the caller's:
 *                      an input                          an output
 *   image              2D, one sample, of the format that was bound, owned by this queue's family
 *   usage              TRANSFER_SRC                      TRANSFER_DST
 *   layout             TRANSFER_SRC_OPTIMAL or GENERAL   TRANSFER_DST_OPTIMAL or GENERAL
 *   barrier before     to TRANSFER, TRANSFER_READ        to TRANSFER, TRANSFER_WRITE
 *   barrier after      from TRANSFER                     from TRANSFER, TRANSFER_WRITE
 * A run changes no layout. A barrier is needed only for a change of layout, or for a stage other than
 * compute and transfer. Wait for a swapchain's image at the stage from which its barrier starts. */
iree_spv_status NAME_record_images(const NAME_binding *binding, VkCommandBuffer commands,
                                   const iree_spv_image *images, iree_spv_error *error);
iree_spv_status NAME_record_images_range(const NAME_binding *binding, VkCommandBuffer commands,
                                         const iree_spv_image *images, uint64_t first,
                                         uint64_t count, iree_spv_error *error);

/* Call these when the recorded commands have finished, the bindings first. Both take NULL. */
void NAME_unbind(NAME_binding *binding);
void NAME_destroy(NAME_model *model);

/* A package has a variant for each target that it was compiled for. Every call that takes a device
 * chooses the same one: that of the device's vendor if it fits, else the first that does.
 * NAME_target names them in order, and gives NULL after the last. */
const char *NAME_target(uint32_t index);
iree_spv_status NAME_choose(const iree_spv_device *device, const char **target,
                            iree_spv_error *error);
const char *NAME_model_target(const NAME_model *model);

/* The same calls for the variant that you name, or with NULL for the best. Enable the features of
 * the one that you create. */
iree_spv_status NAME_check_for(const char *target, const iree_spv_device *device,
                               iree_spv_error *error);
iree_spv_status NAME_enable_for(const char *target, const iree_spv_device *device,
                                iree_spv_features *features, VkDeviceCreateInfo *info,
                                iree_spv_error *error);
iree_spv_status NAME_memory_for(const char *target, const iree_spv_device *device,
                                iree_spv_memory *memory, iree_spv_error *error);
iree_spv_status NAME_binding_memory_for(const char *target, const iree_spv_device *device,
                                        const uint32_t *sizes, iree_spv_memory *memory,
                                        iree_spv_error *error);
iree_spv_status NAME_create_from_file_for(const char *target, const iree_spv_device *device,
                                          const char *weights_path, NAME_model **model,
                                          iree_spv_error *error);
iree_spv_status NAME_create_from_memory_for(const char *target, const iree_spv_device *device,
                                            const void *weights, size_t size, NAME_model **model,
                                            iree_spv_error *error);

#ifdef __cplusplus
}
#endif
#endif
