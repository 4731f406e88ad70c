/* The objects that the agent keeps. Models are made of blobs and shaders, which they share, so that
 * no bytes cross twice and the driver compiles each kernel once. */
#include <time.h>

#include "agent.h"

static struct object *find(struct agent *agent, int64_t id) {
  struct object *it = agent->objects;
  while (it && it->id != id) it = it->next;
  return it;
}

struct object *take_object(struct agent *agent, struct request *request, enum object_kind kind) {
  struct object *found = find(agent, take(request));
  return found && found->kind == kind ? found : NULL;
}

void destroy_object(struct agent *agent, struct object *object) {
  struct object **link = &agent->objects;
  while (*link != object) link = &(*link)->next;
  *link = object->next;
  unbind_model(agent, object);
  for (uint32_t i = 0; object->kind == MODEL && object->model && i < object->tables.shader_count; i++) {
    object->lenders[i]->borrowers--;
    memset(&object->model->pipelines[i], 0, sizeof(struct NAME_pipeline));
  }
  NAME_destroy(object->model);
  free_arena(object->arena);
  free(object);
}

typedef iree_spv_status filler(struct agent *, struct request *, struct object *, iree_spv_error *);

/* Takes a new id, and keeps the object unless `fill` fails. */
static iree_spv_status create(struct agent *agent, struct request *request, enum object_kind kind,
                              filler *fill, iree_spv_error *error) {
  int64_t id = take(request);
  REQUIRE(!find(agent, id));
  struct object *object = (struct object *)calloc(1, sizeof *object);
  if (!object) return NAME_out_of_host_memory(error);
  object->id = id;
  object->kind = kind;
  object->next = agent->objects;
  agent->objects = object;
  iree_spv_status status = fill(agent, request, object, error);
  if (status != IREE_SPV_OK) destroy_object(agent, object);
  return status;
}

static iree_spv_status fill_blob(struct agent *agent, struct request *request,
                                 struct object *object, iree_spv_error *error) {
  const unsigned char *data = take_bytes(request, &object->size);
  (void)agent;
  REQUIRE(is_whole(request));
  void *copy = allocate_in(&object->arena, object->size, 1);
  if (!copy) return NAME_out_of_host_memory(error);
  object->data = (const unsigned char *)memcpy(copy, data, object->size);
  return IREE_SPV_OK;
}

static iree_spv_status fill_shader(struct agent *agent, struct request *request,
                                   struct object *object, iree_spv_error *error) {
  const struct NAME_package package = {1, &object->tables};
  struct NAME_shader_row *row = (struct NAME_shader_row *)allocate_in(&object->arena, 1, sizeof *row);
  if (!row) return NAME_out_of_host_memory(error);
  TRY(take_shader(request, &object->arena, row, error));
  REQUIRE(is_whole(request) && row->code);
  clear_tables(&object->tables);
  object->tables.shader_count = 1;
  object->tables.shaders = row;
  object->tables.needs.bindings = row->binding_count;
  object->tables.needs.subgroup_size = row->subgroup_size;
  return NAME_create(&package, NULL, &agent->gpu, NULL, NULL, 0, &object->model, error);
}

static iree_spv_status take_lenders(struct agent *agent, struct request *request,
                                    struct object *object, iree_spv_error *error) {
  const struct NAME_tables *tables = &object->tables;
  REQUIRE(take_count(request) == tables->shader_count);
  object->lenders = (struct object **)allocate_in(&object->arena, tables->shader_count, sizeof object);
  if (!object->lenders) return NAME_out_of_host_memory(error);
  for (uint32_t i = 0; i < tables->shader_count; i++) {
    REQUIRE((object->lenders[i] = take_object(agent, request, SHADER)) != NULL);
    const struct NAME_shader_row *row = &tables->shaders[i], *lent = object->lenders[i]->tables.shaders;
    REQUIRE(!row->code && row->has_base == lent->has_base);
    REQUIRE(row->binding_count == lent->binding_count && row->push_count == lent->push_count);
  }
  return IREE_SPV_OK;
}

/* The blobs, one after the other, are the weights file. */
static iree_spv_status take_weights(struct agent *agent, struct request *request,
                                    const struct NAME_tables *tables, struct reply *weights,
                                    iree_spv_error *error) {
  for (uint32_t left = take_count(request); left; left--) {
    const struct object *blob = take_object(agent, request, BLOB);
    REQUIRE(blob);
    put_raw(weights, blob->data, blob->size);
  }
  if (weights->is_bad) return NAME_out_of_host_memory(error);
  REQUIRE(is_whole(request) && weights->size == tables->info.weights_bytes);
  return IREE_SPV_OK;
}

static iree_spv_status fill_model(struct agent *agent, struct request *request,
                                  struct object *object, iree_spv_error *error) {
  const struct NAME_tables *tables = &object->tables;
  const struct NAME_package package = {1, tables};
  struct reply weights = {NULL, 0, 0, 0};
  TRY(take_tables(request, &object->arena, &object->tables, 0, error));
  TRY(take_lenders(agent, request, object, error));
  if (tables->setup_count) TRY(check_launches(agent, tables->setups, NULL, NULL, error));
  iree_spv_status status = take_weights(agent, request, tables, &weights, error);
  if (status == IREE_SPV_OK)
    status = NAME_create(&package, NULL, &agent->gpu, NULL, weights.data, weights.size, &object->model, error);
  free(weights.data);
  TRY(status);
  for (uint32_t i = 0; i < tables->shader_count; i++) {
    object->lenders[i]->borrowers++;
    object->model->pipelines[i] = object->lenders[i]->model->pipelines[0];
  }
  TRY(begin_commands(agent, error));
  TRY(NAME_record_upload(object->model, agent->commands, error));
  TRY(submit_and_wait(agent, error));
  NAME_release_upload(object->model);
  return IREE_SPV_OK;
}

iree_spv_status store_blob(struct agent *agent, struct request *request, struct reply *reply,
                           iree_spv_error *error) {
  (void)reply;
  return create(agent, request, BLOB, fill_blob, error);
}

/* Gives the microseconds of processor time that it took. */
iree_spv_status compile_shader(struct agent *agent, struct request *request, struct reply *reply,
                               iree_spv_error *error) {
  clock_t start = clock();
  TRY(create(agent, request, SHADER, fill_shader, error));
  put(reply, (int64_t)(((double)clock() - (double)start) * 1e6 / CLOCKS_PER_SEC));
  return IREE_SPV_OK;
}

iree_spv_status load_model(struct agent *agent, struct request *request, struct reply *reply,
                           iree_spv_error *error) {
  (void)reply;
  return create(agent, request, MODEL, fill_model, error);
}

iree_spv_status forget_object(struct agent *agent, struct request *request, struct reply *reply,
                              iree_spv_error *error) {
  struct object *object = find(agent, take(request));
  (void)reply;
  REQUIRE(is_whole(request) && object && !object->borrowers);
  destroy_object(agent, object);
  return IREE_SPV_OK;
}
