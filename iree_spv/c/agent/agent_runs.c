/* Gives a model memory for its inputs and outputs, fills and reads that, and runs and times it. */
#include "agent.h"

#define POISON 0x7FF77FF7u /* Not a number, in every floating-point type. */

enum timing { UNTIMED, WHOLE, BY_DISPATCH };

void unbind_model(struct agent *agent, struct object *object) {
  NAME_unbind(object->binding);
  for (uint32_t i = 0; object->ports && i < object->tables.port_count; i++)
    NAME_free(agent->allocator, &object->ports[i]);
  free(object->ports);
  free(object->tensors);
  object->binding = NULL;
  object->ports = NULL;
  object->tensors = NULL;
}

/* Ends the commands that have begun with those that depend only on the sizes, and runs them. */
static iree_spv_status prepare(struct agent *agent, NAME_binding *binding, iree_spv_error *error) {
  TRY(NAME_record_prepare(binding, agent->commands, error));
  return submit_and_wait(agent, error);
}

static iree_spv_status bind(struct agent *agent, struct object *object, const uint32_t *sizes,
                            const int64_t *values, iree_spv_buffer *buffers, iree_spv_error *error) {
  const struct NAME_tables *tables = &object->tables;
  object->ports = (struct NAME_allocation *)calloc(tables->port_count + 1, sizeof *object->ports);
  object->tensors = (iree_spv_tensor *)calloc(tables->port_count + 1, sizeof *object->tensors);
  if (!object->ports || !object->tensors) return NAME_out_of_host_memory(error);
  for (uint32_t i = 0; i < tables->port_count; i++)
    TRY(NAME_describe(tables, i, sizes, values, &object->tensors[i], error));
  TRY(check_launches(agent, tables, values, object->tensors, error));
  for (uint32_t i = 0; i < tables->port_count; i++) {
    buffers[i].size = object->tensors[i].buffer_bytes;
    TRY(NAME_allocate_local(agent->allocator, buffers[i].size, &object->ports[i], error));
    buffers[i].buffer = object->ports[i].buffer;
  }
  TRY(NAME_bind(object->model, buffers, tables->port_count, sizes, &object->binding, error));
  if (!tables->once) return IREE_SPV_OK;
  TRY(begin_commands(agent, error));
  return prepare(agent, object->binding, error);
}

/* Takes the sizes, as NAME_bind does; or none. */
iree_spv_status bind_model(struct agent *agent, struct request *request, struct reply *reply,
                           iree_spv_error *error) {
  struct object *object = take_object(agent, request, MODEL);
  (void)reply;
  REQUIRE(object);
  const struct NAME_tables *tables = &object->tables;
  const size_t room = IREE_SPV_MAX_RANK * ((size_t)tables->info.input_count + 1);
  uint32_t count = take_count(request);
  REQUIRE(count <= room);
  struct arena *arena = NULL;
  uint32_t *given = (uint32_t *)allocate_in(&arena, room, sizeof *given), *sizes = count ? given : NULL;
  iree_spv_buffer *buffers = (iree_spv_buffer *)allocate_in(&arena, tables->port_count, sizeof *buffers);
  int64_t *values = NULL;
  for (uint32_t i = 0; given && i < count; i++) given[i] = take32(request);
  unbind_model(agent, object);
  iree_spv_status status = !given || !buffers ? NAME_out_of_host_memory(error)
                           : !is_whole(request) ? NAME_fail(error, IREE_SPV_BAD_ARGUMENT, "give the sizes")
                                                : NAME_evaluate(tables, sizes, &values, error);
  if (status == IREE_SPV_OK) status = bind(agent, object, sizes, values, buffers, error);
  if (status != IREE_SPV_OK) unbind_model(agent, object);
  free(values);
  free_arena(arena);
  return status;
}

static iree_spv_status copy(struct agent *agent, VkBuffer from, VkBuffer to, VkBufferCopy region,
                            iree_spv_error *error) {
  TRY(begin_commands(agent, error));
  agent->allocator->vk.CmdCopyBuffer(agent->commands, from, to, 1, &region);
  return submit_and_wait(agent, error);
}

/* How much of `size` bytes the staging buffer takes from `done` on. */
static size_t chunk_of(uint64_t size, uint64_t done) {
  return done >= size ? 0 : size - done < STAGING_BYTES ? (size_t)(size - done) : STAGING_BYTES;
}

iree_spv_status write_input(struct agent *agent, struct request *request, struct reply *reply,
                            iree_spv_error *error) {
  const struct object *object = take_object(agent, request, MODEL);
  uint32_t port = take32(request);
  const struct object *blob = take_object(agent, request, BLOB);
  (void)reply;
  REQUIRE(is_whole(request) && object && object->binding && blob);
  REQUIRE(port < object->tables.info.input_count && blob->size == object->tensors[port].bytes);
  for (uint64_t done = 0, size = object->tensors[port].buffer_bytes; done < size; done += STAGING_BYTES) {
    VkBufferCopy region = {0, done, chunk_of(size, done)};
    size_t given = chunk_of(blob->size, done);
    if (given) memcpy(agent->staged, blob->data + done, given);
    memset((char *)agent->staged + given, 0, (size_t)region.size - given);
    TRY(copy(agent, agent->staging.buffer, object->ports[port].buffer, region, error));
  }
  return IREE_SPV_OK;
}

/* Gives each output's shape and bytes. */
iree_spv_status read_outputs(struct agent *agent, struct request *request, struct reply *reply,
                             iree_spv_error *error) {
  const struct object *object = take_object(agent, request, MODEL);
  REQUIRE(is_whole(request) && object && object->binding);
  for (uint32_t port = object->tables.info.input_count; port < object->tables.port_count; port++) {
    const iree_spv_tensor *tensor = &object->tensors[port];
    for (uint32_t axis = 0; axis < tensor->rank; axis++) put(reply, (int64_t)tensor->shape[axis]);
    put(reply, (int64_t)tensor->bytes);
    for (uint64_t done = 0; done < tensor->bytes && !reply->is_bad; done += STAGING_BYTES) {
      VkBufferCopy region = {done, 0, chunk_of(tensor->bytes, done)};
      TRY(copy(agent, object->ports[port].buffer, agent->staging.buffer, region, error));
      put_raw(reply, agent->staged, (size_t)region.size);
    }
  }
  return IREE_SPV_OK;
}

/* Fills outputs and temporaries, so that the next run shows what it skips. */
iree_spv_status poison_model(struct agent *agent, struct request *request, struct reply *reply,
                             iree_spv_error *error) {
  const struct object *object = take_object(agent, request, MODEL);
  (void)reply;
  REQUIRE(is_whole(request) && object && object->binding);
  const struct NAME_tables *tables = &object->tables;
  TRY(begin_commands(agent, error));
  for (uint32_t i = 0; i < tables->buffer_count; i++) {
    const struct NAME_buffer_row *row = &tables->buffers[i];
    if (row->weights_bytes || row->setup_port != NONE || row->port < tables->info.input_count) continue;
    VkBuffer buffer = row->port != NONE ? object->ports[row->port].buffer
                      : row->bytes < 0  ? object->binding->temporaries[i].buffer
                                        : object->model->buffers[i].buffer;
    if (buffer) agent->vk.CmdFillBuffer(agent->commands, buffer, 0, VK_WHOLE_SIZE, POISON);
  }
  return prepare(agent, object->binding, error);
}

static void stamp(struct agent *agent, uint32_t number) {
  agent->vk.CmdWriteTimestamp(agent->commands, VK_PIPELINE_STAGE_BOTTOM_OF_PIPE_BIT, agent->stamps, number);
}

/* Submits as many steps from `*next` on as are safe together. Vulkan compares timestamps only within
 * a submission, so each has its own, and adds to the `laps`. */
static iree_spv_status submit_steps(struct agent *agent, const NAME_binding *binding, uint64_t *next,
                                    uint64_t end, enum timing timing, uint64_t *laps,
                                    iree_spv_error *error) {
  const uint64_t steps = NAME_step_count(binding);
  uint64_t ticks[MOST_STAMPS], work = 0;
  uint32_t owners[MOST_STAMPS], count = 1;
  TRY(begin_commands(agent, error));
  if (timing) agent->vk.CmdResetQueryPool(agent->commands, agent->stamps, 0, MOST_STAMPS);
  if (timing) stamp(agent, 0);
  for (int is_first = 1; *next < end && count < MOST_STAMPS; is_first = 0) {
    uint64_t first = *next % steps;
    uint64_t taken = timing == BY_DISPATCH ? 1 : NAME_steps_within(binding, first, IREE_SPV_SAFE_WORK);
    for (uint64_t i = first; i < first + taken; i++) work += binding->steps[i % binding->step_count].work;
    if (work > IREE_SPV_SAFE_WORK && !is_first) break;
    TRY(NAME_record_range(binding, agent->commands, first, taken, error));
    *next += taken;
    if (timing == BY_DISPATCH) {
      owners[count] = binding->steps[first % binding->step_count].dispatch;
      stamp(agent, count++);
    }
  }
  if (timing == WHOLE) owners[count] = 0, stamp(agent, count++);
  TRY(submit_and_wait(agent, error));
  if (!timing) return IREE_SPV_OK;
  VULKAN(GetQueryPoolResults, agent->gpu.device, agent->stamps, 0, count, sizeof ticks, ticks,
         sizeof *ticks, VK_QUERY_RESULT_64_BIT | VK_QUERY_RESULT_WAIT_BIT);
  for (uint32_t i = 1; i < count; i++)
    laps[owners[i]] += (ticks[i] - ticks[i - 1]) & UINT64_MAX >> (64 - agent->timestamp_bits);
  return IREE_SPV_OK;
}

/* Takes the number of runs, and a `timing`. Gives the ticks of all, or of each dispatch. */
iree_spv_status run_model(struct agent *agent, struct request *request, struct reply *reply,
                          iree_spv_error *error) {
  const struct object *object = take_object(agent, request, MODEL);
  uint32_t repeats = take32(request), timing = take32(request);
  REQUIRE(is_whole(request) && object && object->binding && repeats <= MOST_STAMPS);
  REQUIRE(timing <= BY_DISPATCH && (!timing || agent->timestamp_bits));
  uint32_t count = timing == BY_DISPATCH ? object->tables.dispatch_count : timing;
  uint64_t *laps = (uint64_t *)calloc((size_t)count + 1, sizeof *laps);
  iree_spv_status status = laps ? IREE_SPV_OK : NAME_out_of_host_memory(error);
  for (uint64_t next = 0, end = repeats * NAME_step_count(object->binding);
       status == IREE_SPV_OK && next < end;)
    status = submit_steps(agent, object->binding, &next, end, (enum timing)timing, laps, error);
  if (laps) put_raw(reply, laps, count * sizeof *laps);
  free(laps);
  return status;
}
