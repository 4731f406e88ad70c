/* Reads a model's tables from a request, field by field in the order of NAME_internal.h, and checks
 * them. The library trusts its tables, since in a package they are compiled in. */
#include "agent.h"

#define MOST_PUSH_CONSTANTS 32
#define MOST_NUMBER (INT64_C(1) << 56)
#define OFFSET_ALIGNMENT 256
#define SPIRV_MAGIC 0x07230203

/* Takes a list into `tables->field`, with a statement for each `row`. */
#define TAKE_ROWS(type, count, field, statement)                           \
  do {                                                                     \
    tables->count = take_count(request);                                   \
    type *rows = (type *)allocate_in(arena, tables->count, sizeof(type));  \
    if (!(tables->field = rows)) return NAME_out_of_host_memory(error);    \
    for (type *row = rows; row < rows + tables->count; row++) statement;   \
  } while (0)
/* Takes a list into an array, whose rest stays zero. */
#define TAKE_ARRAY(array, taker)                                     \
  do {                                                               \
    uint32_t length = take_count(request);                           \
    request->is_bad |= length > COUNT(array);                        \
    for (uint32_t k = 0; k < length && k < COUNT(array); k++) (array)[k] = taker(request); \
  } while (0)

void clear_tables(struct NAME_tables *tables) {
  memset(tables, 0, sizeof *tables);
  tables->target = tables->info.target = tables->info.function = "the agent";
}

static uint64_t take_size(struct request *request) {
  int64_t size = take(request);
  request->is_bad |= size < 0;
  return (uint64_t)size;
}

/* Aligned, and ended by a zero. NULL if it is empty. */
static const void *take_copy(struct request *request, struct arena **arena, size_t *size) {
  const unsigned char *bytes = take_bytes(request, size);
  void *copy = *size ? allocate_in(arena, *size + 1, 1) : NULL;
  request->is_bad |= *size && !copy;
  return copy ? memcpy(copy, bytes, *size) : NULL;
}

static const char *take_text(struct request *request, struct arena **arena) {
  size_t size;
  const char *text = (const char *)take_copy(request, arena, &size);
  return text ? text : "";
}

iree_spv_status take_shader(struct request *request, struct arena **arena,
                            struct NAME_shader_row *row, iree_spv_error *error) {
  size_t size;
  row->code = (const uint32_t *)take_copy(request, arena, &size);
  row->code_bytes = take32(request);
  row->entry_point = take_text(request, arena);
  row->binding_count = take32(request);
  row->push_count = take32(request);
  row->subgroup_size = take32(request);
  row->has_base = take32(request);
  REQUIRE(row->push_count <= MOST_PUSH_CONSTANTS);
  REQUIRE(!row->code || (size == row->code_bytes && size % 4 == 0 && *row->code == SPIRV_MAGIC));
  return IREE_SPV_OK;
}

static void take_info(struct request *request, struct arena **arena, iree_spv_info *info) {
  info->function = take_text(request, arena);
  info->target = take_text(request, arena);
  info->input_count = take32(request);
  info->output_count = take32(request);
  info->weights_bytes = take_size(request);
  info->patch_rank = take32(request);
  TAKE_ARRAY(info->patch, take32);
  TAKE_ARRAY(info->stride, take32);
}

static void take_needs(struct request *request, struct NAME_needs *needs) {
  needs->features = take32(request);
  needs->subgroup_size = take32(request);
  TAKE_ARRAY(needs->workgroups, take32);
  needs->invocations = take_size(request);
  needs->shared_bytes = take_size(request);
  needs->bindings = take_size(request);
  needs->buffer_range = take_size(request);
  needs->allocation = take_size(request);
  needs->loop_trips = take_size(request);
}

static void take_matrix(struct request *request, struct arena **arena, struct NAME_matrix_row *row) {
  row->m = take32(request);
  row->n = take32(request);
  row->k = take32(request);
  row->operand = take32(request);
  row->accumulator = take32(request);
  row->description = take_text(request, arena);
}

static void take_buffer(struct request *request, struct NAME_buffer_row *row) {
  row->bytes = take(request);
  row->weights_bytes = take_size(request);
  row->port = take32(request);
  row->setup_port = take32(request);
}

static void take_range(struct request *request, struct NAME_range_row *row) {
  row->buffer = take32(request);
  row->offset = take(request);
  row->bytes = take(request);
}

static void take_dispatch(struct request *request, struct NAME_dispatch_row *row) {
  row->shader = take32(request);
  row->first_range = take32(request);
  row->first_push_constant = take32(request);
  row->whole = take32(request);
  row->barrier = take32(request);
  TAKE_ARRAY(row->workgroups, take);
  row->flops = take(request);
}

static void take_size_row(struct request *request, struct NAME_size_row *row) {
  request->is_bad |= take(request) != 3;
  row->operation = take32(request);
  row->left = take(request);
  row->right = take(request);
}

static void take_axis(struct request *request, iree_spv_range *row) {
  request->is_bad |= take(request) != 5;
  row->input = take32(request);
  row->axis = take32(request);
  row->min = take32(request);
  row->max = take32(request);
  row->step = take32(request);
}

static struct NAME_cut take_cut(struct request *request) {
  struct NAME_cut cut;
  request->is_bad |= take(request) != 2;
  cut.axis = take32(request);
  cut.growth = take32(request);
  return cut;
}

static void take_port(struct request *request, struct arena **arena, struct NAME_port_row *row) {
  row->tensor.name = take_text(request, arena);
  row->tensor.type = take_text(request, arena);
  row->tensor.element_bytes = take32(request);
  row->tensor.rank = take32(request);
  TAKE_ARRAY(row->tensor.shape, take32);
  row->tensor.bytes = take_size(request);
  row->tensor.buffer_bytes = take_size(request);
  row->first_extent = take32(request);
  row->first_size = take32(request);
  row->alignment = take32(request);
  row->is_cut = take32(request);
  TAKE_ARRAY(row->cuts, take_cut);
  row->count_port = take32(request);
  row->counted_axis = take32(request);
  row->is_image = take32(request);
  TAKE_ARRAY(row->conversions, take32);
}

static int is_number(const struct NAME_tables *tables, NAME_number number) {
  return number < 0 ? ~number < tables->size_count : number < MOST_NUMBER;
}

/* Bounds each row, as bundle/table.py does, so that evaluating it cannot overflow. */
static iree_spv_status check_sizes(const struct NAME_tables *tables, int64_t (*bounds)[2],
                                   iree_spv_error *error) {
  for (uint32_t i = 0; i < tables->size_count; i++) {
    const struct NAME_size_row *row = &tables->sizes[i];
    int64_t *own = bounds[i];
    REQUIRE(row->operation <= ROW_MAX);
    if (row->operation == ROW_CONST) {
      own[0] = own[1] = row->left;
    } else if (row->operation == ROW_DIM) {
      REQUIRE(row->left >= 0 && row->left < tables->axis_count && tables->axes[row->left].step);
      own[0] = tables->axes[row->left].min, own[1] = tables->axes[row->left].max;
    } else {
      REQUIRE(row->left >= 0 && row->left < i && row->right >= 0 && row->right < i);
      REQUIRE(row->operation != ROW_DIV || bounds[row->right][0] > 0);
      for (int corner = 0; corner < 4; corner++) {
        int64_t a = bounds[row->left][corner / 2], b = bounds[row->right][corner % 2];
        REQUIRE(row->operation != ROW_MUL || !b || llabs(a) <= INT64_MAX / llabs(b));
        int64_t value = NAME_apply(row->operation, a, b);
        if (!corner || value < own[0]) own[0] = value;
        if (!corner || value > own[1]) own[1] = value;
      }
    }
    REQUIRE(-INT64_MAX / 2 < own[0] && own[0] <= own[1] && own[1] < INT64_MAX / 2);
  }
  return IREE_SPV_OK;
}

static iree_spv_status check_ports(const struct NAME_tables *tables, iree_spv_error *error) {
  const iree_spv_info *info = &tables->info;
  REQUIRE((uint64_t)info->input_count + info->output_count == tables->port_count);
  for (const struct NAME_port_row *it = tables->ports; it < tables->ports + tables->port_count; it++) {
    const iree_spv_tensor *tensor = &it->tensor;
    REQUIRE(tensor->rank <= IREE_SPV_MAX_RANK && tensor->element_bytes <= 8);
    REQUIRE((uint64_t)it->first_extent + tensor->rank <= tables->number_count);
    REQUIRE(it->first_size == NONE || it->first_size <= (uint64_t)IREE_SPV_MAX_RANK * info->input_count);
    for (uint32_t k = 0; it->is_cut && k < info->patch_rank; k++) REQUIRE(it->cuts[k].axis < tensor->rank);
  }
  for (const iree_spv_range *it = tables->axes; it < tables->axes + tables->axis_count; it++)
    REQUIRE(it->input < info->input_count && it->axis < tables->ports[it->input].tensor.rank);
  return IREE_SPV_OK;
}

static iree_spv_status check_buffers(const struct NAME_tables *tables, iree_spv_error *error) {
  for (const struct NAME_buffer_row *it = tables->buffers; it < tables->buffers + tables->buffer_count; it++) {
    int is_models = it->port == NONE && it->bytes > 0;
    REQUIRE(is_number(tables, it->bytes) && (it->port == NONE || it->port < tables->port_count));
    REQUIRE(!is_models || (uint64_t)it->bytes <= tables->needs.allocation + OFFSET_ALIGNMENT * 2);
    REQUIRE(it->weights_bytes <= tables->info.weights_bytes && it->weights_bytes % 4 == 0);
    REQUIRE(!it->weights_bytes ||
            (is_models && !tables->setup_count && it->weights_bytes >= (uint64_t)it->bytes));
    REQUIRE(it->setup_port == NONE ||
            (is_models && tables->setup_count && it->setup_port < tables->setups->port_count));
  }
  for (const struct NAME_range_row *it = tables->ranges; it < tables->ranges + tables->range_count; it++)
    REQUIRE(it->buffer < tables->buffer_count && is_number(tables, it->offset) && is_number(tables, it->bytes));
  return IREE_SPV_OK;
}

static iree_spv_status check_patches(const struct NAME_tables *tables, iree_spv_error *error) {
  const struct NAME_range_row *position = &tables->position;
  for (uint32_t axis = 0; axis < tables->info.patch_rank; axis++)
    REQUIRE(tables->info.stride[axis] && tables->pitch[axis]);
  REQUIRE(tables->section_bytes && tables->section_bytes % OFFSET_ALIGNMENT == 0);
  REQUIRE(position->buffer < tables->buffer_count && tables->buffers[position->buffer].port == NONE);
  REQUIRE(position->offset >= 0 && position->offset < MOST_NUMBER && position->offset % 4 == 0);
  REQUIRE(position->offset + 8 * IREE_SPV_MAX_PATCH_RANK <= tables->buffers[position->buffer].bytes);
  return IREE_SPV_OK;
}

static iree_spv_status check_dispatches(const struct NAME_tables *tables, iree_spv_error *error) {
  REQUIRE(tables->step_cores && tables->step_cores <= 1024 && tables->step_work >= 1 << 20);
  REQUIRE(!tables->once || (tables->once < tables->dispatch_count && !tables->info.patch_rank));
  for (uint32_t i = 0; i < tables->number_count; i++) REQUIRE(is_number(tables, tables->numbers[i]));
  for (uint32_t i = 0; i < tables->shader_count; i++)
    REQUIRE(tables->shaders[i].binding_count <= tables->needs.bindings);
  for (uint32_t i = 0; i < tables->dispatch_count; i++) {
    const struct NAME_dispatch_row *it = &tables->dispatches[i];
    REQUIRE(it->shader < tables->shader_count && is_number(tables, it->flops));
    const struct NAME_shader_row *shader = &tables->shaders[it->shader];
    REQUIRE((uint64_t)it->first_range + shader->binding_count <= tables->range_count);
    REQUIRE((uint64_t)it->first_push_constant + shader->push_count <= tables->number_count);
    REQUIRE(it->whole == NONE || (tables->info.patch_rank && it->whole < tables->port_count));
    for (uint32_t k = 0; k < 3; k++) REQUIRE(is_number(tables, it->workgroups[k]));
  }
  return IREE_SPV_OK;
}

iree_spv_status take_tables(struct request *request, struct arena **arena,
                            struct NAME_tables *tables, int is_setup, iree_spv_error *error) {
  size_t size;
  take_info(request, arena, &tables->info);
  tables->target = take_text(request, arena);
  tables->vendor = take32(request);
  tables->device_mark = (const char *)take_copy(request, arena, &size);
  TAKE_ARRAY(tables->pitch, take32);
  take_range(request, &tables->position);
  tables->section_bytes = take32(request);
  tables->weights_crc32 = take32(request);
  tables->step_cores = take32(request);
  tables->step_work = take_size(request);
  tables->once = take32(request);
  take_needs(request, &tables->needs);
  TAKE_ROWS(struct NAME_matrix_row, matrix_count, matrices, take_matrix(request, arena, row));
  TAKE_ROWS(struct NAME_buffer_row, buffer_count, buffers, take_buffer(request, row));
  TAKE_ROWS(struct NAME_shader_row, shader_count, shaders, TRY(take_shader(request, arena, row, error)));
  TAKE_ROWS(struct NAME_range_row, range_count, ranges, take_range(request, row));
  TAKE_ROWS(struct NAME_dispatch_row, dispatch_count, dispatches, take_dispatch(request, row));
  TAKE_ROWS(struct NAME_size_row, size_count, sizes, take_size_row(request, row));
  TAKE_ROWS(NAME_number, number_count, numbers, *row = take(request));
  TAKE_ROWS(iree_spv_range, axis_count, axes, take_axis(request, row));
  TAKE_ROWS(struct NAME_port_row, port_count, ports, take_port(request, arena, row));
  TAKE_ROWS(struct NAME_tables, setup_count, setups, {
    REQUIRE(!is_setup && tables->setup_count == 1);
    TRY(take_tables(request, arena, row, 1, error));
    REQUIRE(!row->size_count && !row->info.patch_rank);
    REQUIRE(row->info.weights_bytes == tables->info.weights_bytes);
    REQUIRE(row->needs.bindings <= tables->needs.bindings);
    for (uint32_t i = 0; i < row->shader_count; i++) REQUIRE(row->shaders[i].code);
  });
  REQUIRE(!request->is_bad && tables->info.patch_rank <= IREE_SPV_MAX_PATCH_RANK);
  TRY(check_ports(tables, error));
  int64_t(*bounds)[2] = (int64_t(*)[2])allocate_in(arena, tables->size_count, sizeof *bounds);
  TRY(bounds ? check_sizes(tables, bounds, error) : NAME_out_of_host_memory(error));
  TRY(check_buffers(tables, error));
  if (tables->info.patch_rank) TRY(check_patches(tables, error));
  return check_dispatches(tables, error);
}

/* The rest depends on the sizes, which gave `values` and `tensors`; or with NULL on none. */
iree_spv_status check_launches(const struct agent *agent, const struct NAME_tables *tables,
                               const int64_t *values, const iree_spv_tensor *tensors,
                               iree_spv_error *error) {
  for (uint32_t i = 0; i < tables->port_count; i++) {
    const iree_spv_tensor *it = tensors ? &tensors[i] : &tables->ports[i].tensor;
    REQUIRE(it->buffer_bytes && it->bytes <= it->buffer_bytes && it->buffer_bytes < MOST_NUMBER);
  }
  for (uint32_t i = 0; i < tables->buffer_count; i++) REQUIRE(NUMBER(values, tables->buffers[i].bytes) >= 0);
  for (uint32_t i = 0; i < tables->dispatch_count; i++) {
    const struct NAME_dispatch_row *it = &tables->dispatches[i];
    REQUIRE((uint64_t)NUMBER(values, it->flops) < MOST_NUMBER / 1024);
    for (uint32_t k = 0; k < 3; k++)
      REQUIRE((uint64_t)NUMBER(values, it->workgroups[k]) <= agent->limits.maxComputeWorkGroupCount[k]);
    for (uint32_t k = 0; k < tables->shaders[it->shader].binding_count; k++) {
      const struct NAME_range_row *range = &tables->ranges[it->first_range + k];
      const struct NAME_buffer_row *buffer = &tables->buffers[range->buffer];
      int64_t offset = NUMBER(values, range->offset), bytes = NUMBER(values, range->bytes);
      int64_t room = buffer->port == NONE ? NUMBER(values, buffer->bytes)
                     : (int64_t)(tensors ? &tensors[buffer->port] : &tables->ports[buffer->port].tensor)->buffer_bytes;
      REQUIRE((uint64_t)bytes <= agent->limits.maxStorageBufferRange);
      if (buffer->port != NONE && buffer->port == it->whole) continue; /* The library gives its range. */
      REQUIRE(offset >= 0 && offset % OFFSET_ALIGNMENT == 0 && bytes > 0 && bytes <= room - offset);
    }
  }
  return IREE_SPV_OK;
}
