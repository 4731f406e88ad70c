/* spv-agent: the C library behind standard input and output. Written by iree_spv.
 *
 * The agent greets, and then answers one request at a time. A message's body is a sequence of
 * little-endian 64-bit numbers; bytes and lists have their length before them. The host numbers the
 * objects that it has the agent keep. runtime/remote/agent.py is the other end. */
#ifndef AGENT_H_INCLUDED
#define AGENT_H_INCLUDED

#include <stdlib.h>

#include "NAME_internal.h"

#define MOST_BYTES INT32_MAX /* Of a message. */
#define STAGING_BYTES (1 << 22)
#define MOST_STAMPS 1024 /* In one submission. */
#define REQUIRE(holds) \
  if (!(holds)) return NAME_fail(error, IREE_SPV_BAD_ARGUMENT, "a request breaks the rule %s", #holds)

/* Taking more than there is, or a number out of range, gives zeros and sets `is_bad`. */
struct request { const unsigned char *at, *end; int is_bad; };
/* `is_bad` if memory ran out. */
struct reply { unsigned char *data; size_t size, capacity; int is_bad; };
/* Zeroed allocations that are freed together. */
struct arena { struct arena *next; int64_t data[]; };

int64_t take(struct request *request);
uint32_t take32(struct request *request);
uint32_t take_count(struct request *request); /* Of a list, which what is left could hold. */
const unsigned char *take_bytes(struct request *request, size_t *size);
int is_whole(const struct request *request); /* Whether just what it held has been taken. */
void put(struct reply *reply, int64_t number);
void put_raw(struct reply *reply, const void *data, size_t size);
void put_bytes(struct reply *reply, const void *data, size_t size);
void *allocate_in(struct arena **arena, size_t count, size_t size);
void free_arena(struct arena *arena);

enum object_kind { BLOB, SHADER, MODEL };
struct object {
  struct object *next;
  int64_t id;
  enum object_kind kind;
  struct arena *arena;
  const unsigned char *data; /* A blob's. */
  size_t size;
  struct NAME_tables tables; /* A shader is a model too: one with a pipeline and nothing else. */
  NAME_model *model;
  uint32_t borrowers;      /* Of a shader's pipeline. */
  struct object **lenders; /* A model's, by row of its shaders. */
  NAME_binding *binding;
  struct NAME_allocation *ports;
  iree_spv_tensor *tensors; /* By port, at the sizes of the binding. */
};

#define AGENT_FUNCTIONS(F)                                                                      \
  F(DestroyInstance) F(EnumeratePhysicalDevices) F(EnumerateDeviceExtensionProperties)          \
  F(GetPhysicalDeviceProperties) F(GetPhysicalDeviceProperties2) F(GetPhysicalDeviceFeatures2)  \
  F(GetPhysicalDeviceQueueFamilyProperties) F(CreateDevice) F(DestroyDevice) F(GetDeviceQueue)  \
  F(CreateCommandPool) F(DestroyCommandPool) F(AllocateCommandBuffers) F(ResetCommandPool)      \
  F(BeginCommandBuffer) F(EndCommandBuffer) F(QueueSubmit) F(QueueWaitIdle) F(CreateQueryPool)  \
  F(DestroyQueryPool) F(CmdResetQueryPool) F(CmdWriteTimestamp) F(GetQueryPoolResults)          \
  F(CmdFillBuffer)
#define VULKAN(function, ...) \
  TRY(NAME_status_of(agent->vk.function(__VA_ARGS__), "vk" #function, error))

struct agent {
  struct { AGENT_FUNCTIONS(DECLARE_FUNCTION) } vk;
  iree_spv_device gpu;
  uint32_t device_count;
  VkPhysicalDevice devices[64];
  /* The rest is of the open device. */
  VkPhysicalDeviceLimits limits;
  uint32_t timestamp_bits;
  VkQueue queue;
  VkCommandPool pool;
  VkCommandBuffer commands;
  VkQueryPool stamps;
  struct NAME_tables nothing;
  NAME_model *allocator; /* A model of `nothing`, through which the agent makes its own buffers. */
  struct NAME_allocation staging;
  void *staged;
  struct object *objects;
  int is_open, is_lost;
};

typedef iree_spv_status handler(struct agent *agent, struct request *request, struct reply *reply,
                                iree_spv_error *error);
handler list_devices, query_device, list_matrices, open_device; /* agent_device.c */
handler store_blob, compile_shader, load_model, forget_object;  /* agent_models.c */
handler bind_model, write_input, poison_model, run_model, read_outputs; /* agent_runs.c */

void close_device(struct agent *agent);
iree_spv_status begin_commands(struct agent *agent, iree_spv_error *error);
iree_spv_status submit_and_wait(struct agent *agent, iree_spv_error *error);

/* Tables that describe no work, and need nothing. */
void clear_tables(struct NAME_tables *tables);
/* These leave nothing that would lead the library outside its arrays, or the device outside a
 * buffer's bounds. What a shader does within its bindings is the host's affair. */
iree_spv_status take_shader(struct request *request, struct arena **arena,
                            struct NAME_shader_row *row, iree_spv_error *error);
iree_spv_status take_tables(struct request *request, struct arena **arena,
                            struct NAME_tables *tables, int is_setup, iree_spv_error *error);
iree_spv_status check_launches(const struct agent *agent, const struct NAME_tables *tables,
                               const int64_t *values, const iree_spv_tensor *tensors,
                               iree_spv_error *error);

/* Takes an id. NULL unless it names an object of that kind. */
struct object *take_object(struct agent *agent, struct request *request, enum object_kind kind);
void unbind_model(struct agent *agent, struct object *object);
void destroy_object(struct agent *agent, struct object *object);

#endif
