/* The types that every model from `spv-compile --c-package` shares. This header declares no
 * symbol, so any number of packages may each bring a copy. It needs Vulkan 1.3's headers. */
#ifndef IREE_SPV_TYPES_VERSION
#define IREE_SPV_TYPES_VERSION 1

#include <stddef.h>
#include <stdint.h>
#include <vulkan/vulkan_core.h>

#define IREE_SPV_MAX_RANK 16
#define IREE_SPV_MAX_PATCH_RANK 3
/* Arithmetic operations that even a GPU of 10 GFLOP/s ends well before its watchdog fires. */
#define IREE_SPV_SAFE_WORK (UINT64_C(1) << 33)

typedef enum iree_spv_status {
  IREE_SPV_OK = 0,
  IREE_SPV_BAD_ARGUMENT,  /* A call that does not fit the model, or comes out of order. */
  IREE_SPV_UNSUPPORTED,   /* The device lacks something. */
  IREE_SPV_BAD_WEIGHTS,   /* They are missing, cut off, altered, or another model's. */
  IREE_SPV_OUT_OF_MEMORY, /* On the host or the device. */
  IREE_SPV_VULKAN_FAILED
} iree_spv_status;

/* Filled by a call that fails. Every function also takes NULL for it. */
typedef struct iree_spv_error {
  char message[1024];
} iree_spv_error;

/* The application's Vulkan objects. Zero what you do not set. */
typedef struct iree_spv_device {
  PFN_vkGetInstanceProcAddr get_instance_proc_addr;
  VkInstance instance;
  uint32_t api_version; /* The instance's VkApplicationInfo::apiVersion: 1.1 or later. */
  VkPhysicalDevice physical_device;
  VkDevice device;                        /* Not needed to check or to enable features. */
  VkPipelineCache pipeline_cache;         /* Optional. */
  const VkAllocationCallbacks *allocator; /* Optional; it must outlive the model. */
} iree_spv_device;

/* VkPhysicalDeviceCooperativeMatrixFeaturesKHR, which headers before 1.3.255 lack. */
typedef struct iree_spv_matrix_features {
  VkStructureType sType;
  void *pNext;
  VkBool32 cooperativeMatrix, cooperativeMatrixRobustBufferAccess;
} iree_spv_matrix_features;

/* What models have added to a VkDeviceCreateInfo. Zero it before the first model's call, and keep
 * it in place until the device is created. */
typedef struct iree_spv_features {
  /* What the models use, by the specification's names. */
  uint32_t feature_count, extension_count;
  const char *feature_names[32], *extension_names[32];

  /* The rest is storage for the create info to point to. */
  const char *all_extensions[256];
  VkPhysicalDeviceFeatures2 core;
  VkPhysicalDevice16BitStorageFeatures storage16;
  VkPhysicalDevice8BitStorageFeatures storage8;
  VkPhysicalDeviceShaderFloat16Int8Features narrow_types;
  VkPhysicalDeviceShaderSubgroupExtendedTypesFeatures subgroup_types;
  VkPhysicalDeviceVulkanMemoryModelFeatures memory_model;
  VkPhysicalDeviceSubgroupSizeControlFeatures subgroup_size;
  VkPhysicalDeviceShaderIntegerDotProductFeatures dot_product;
  iree_spv_matrix_features matrices;
} iree_spv_features;

/* An input or an output: dense, row-major, in the host's byte order. */
typedef struct iree_spv_tensor {
  const char *name;
  const char *type; /* Such as "f32" or "ui8". An "i1" takes a byte. */
  uint32_t element_bytes, rank;
  uint64_t shape[IREE_SPV_MAX_RANK];
  uint64_t bytes;        /* Of its elements. */
  uint64_t buffer_bytes; /* What a buffer must give it: shaders touch whole vectors. */
} iree_spv_tensor;

typedef struct iree_spv_info {
  const char *function, *target; /* Several targets are parted by commas. */
  uint32_t input_count, output_count; /* Tensors are numbered with the inputs first. */
  uint64_t weights_bytes;
  /* With patches, an image is as large as the patch plus any number of strides. */
  uint32_t patch_rank; /* 0 without patches. */
  uint32_t patch[IREE_SPV_MAX_PATCH_RANK], stride[IREE_SPV_MAX_PATCH_RANK];
} iree_spv_info;

/* What a model or a binding allocates. */
typedef struct iree_spv_memory {
  uint32_t device_allocations, upload_allocations;
  VkDeviceSize device_bytes; /* The weights and the temporaries: device-local on a discrete GPU. */
  VkDeviceSize upload_bytes; /* Until the upload is released: the weights as the file has them. */
} iree_spv_memory;

/* A range of one of the application's buffers. `size` is a number of bytes, not VK_WHOLE_SIZE. */
typedef struct iree_spv_buffer {
  VkBuffer buffer;
  VkDeviceSize offset, size;
} iree_spv_buffer;

#elif IREE_SPV_TYPES_VERSION != 1
#error "These models come from releases of iree_spv with different types: compile them with one."
#endif

/* Apart from the rest, since a package without it may have been included first. */
#ifndef IREE_SPV_RANGE_DEFINED
#define IREE_SPV_RANGE_DEFINED

/* An axis of an input that takes the extents min, min + step, ... up to max. With a step of 0, its
 * extent follows from those of other axes. */
typedef struct iree_spv_range {
  uint32_t input, axis, min, max, step;
} iree_spv_range;

#endif

#ifndef IREE_SPV_IMAGE_DEFINED
#define IREE_SPV_IMAGE_DEFINED

/* A rectangle of one of the application's images. Zero what you do not set. */
typedef struct iree_spv_image {
  VkImage image;
  VkImageLayout layout; /* The one that it has when the run executes. */
  VkRect2D area;        /* As large as the tensor, and inside the mip level. */
  uint32_t mip_level, array_layer;
} iree_spv_image;

#endif
