/* From the sizes of a call to the values of the table's rows, and so to the tensors' shapes. */
#include <stdio.h>
#include <stdlib.h>

#include "NAME_internal.h"

#define VECTOR_BYTES 16
#define MOST_ELEMENTS INT32_MAX

static iree_spv_status check_image_size(const struct NAME_tables *tables, const uint32_t *size,
                                        iree_spv_error *error) {
  const iree_spv_info *info = &tables->info;
  for (uint32_t axis = 0; axis < info->patch_rank; axis++) {
    unsigned long long extent = size[axis], patch = info->patch[axis], stride = info->stride[axis];
    if (extent < patch && !tables->axis_count)
      return NAME_fail(error, IREE_SPV_BAD_ARGUMENT,
                       "the image's extent %llu is less than the patch's; the nearest that works "
                       "is %llu", extent, patch);
    unsigned long long below = extent < patch ? extent : extent - (extent - patch) % stride;
    if (below != extent)
      return NAME_fail(error, IREE_SPV_BAD_ARGUMENT,
                       "the image's extent %llu is off the network's stride of %llu; the nearest "
                       "that work are %llu and %llu", extent, stride, below, below + stride);
  }
  return IREE_SPV_OK;
}

/* The extent that `sizes` gives an axis of an input, or of its patch. */
static uint64_t given_extent(const struct NAME_tables *tables, const uint32_t *sizes,
                             uint32_t input, uint32_t axis) {
  const struct NAME_port_row *port = &tables->ports[input];
  const iree_spv_info *info = &tables->info;
  for (uint32_t k = 0; sizes && port->is_cut && k < info->patch_rank; k++)
    if (port->cuts[k].axis == axis) return sizes[k] < info->patch[k] ? sizes[k] : info->patch[k];
  return sizes && port->first_size != NONE ? sizes[port->first_size + axis] : port->tensor.shape[axis];
}

static iree_spv_status check_extent(const struct NAME_tables *tables, const iree_spv_range *range,
                                    unsigned long long extent, iree_spv_error *error) {
  unsigned long long min = range->min, max = range->max, step = range->step;
  unsigned long long below = extent < min ? min : extent > max ? max : extent - (extent - min) % step;
  char steps[40] = "", nearest[80];
  if (below == extent) return IREE_SPV_OK;
  if (step > 1) snprintf(steps, sizeof steps, " in steps of %llu", step);
  if (extent < min || extent > max) snprintf(nearest, sizeof nearest, "size that works is %llu", below);
  else snprintf(nearest, sizeof nearest, "sizes that work are %llu and %llu", below, below + step);
  return NAME_fail(error, IREE_SPV_BAD_ARGUMENT,
                   "axis %u of input %u (%s) is %llu, but it takes %llu to %llu%s; the nearest %s",
                   (unsigned)range->axis, (unsigned)range->input,
                   tables->ports[range->input].tensor.name, extent, min, max, steps, nearest);
}

int64_t NAME_apply(uint32_t operation, int64_t a, int64_t b) {
  switch (operation) {
    case ROW_ADD: return a + b;
    case ROW_MUL: return a * b;
    case ROW_DIV: return a / b - (a % b < 0);
    case ROW_MIN: return a < b ? a : b;
    default: return a < b ? b : a;
  }
}

/* With each dim in its range, no row overflows or divides by less than 1: loading checked that. */
static iree_spv_status evaluate(const struct NAME_tables *tables, const uint32_t *sizes,
                                int64_t *values, iree_spv_error *error) {
  for (uint32_t i = 0; i < tables->size_count; i++) {
    const struct NAME_size_row *row = &tables->sizes[i];
    int64_t a = row->left, b = row->right;
    if (row->operation > ROW_DIM) a = values[a], b = values[b];
    switch (row->operation) {
      case ROW_CONST: values[i] = a; break;
      case ROW_DIM:
        values[i] = (int64_t)given_extent(tables, sizes, tables->axes[a].input, tables->axes[a].axis);
        TRY(check_extent(tables, &tables->axes[a], (uint64_t)values[i], error));
        break;
      default: values[i] = NAME_apply(row->operation, a, b);
    }
  }
  for (uint32_t input = 0; input < tables->info.input_count; input++) {
    const struct NAME_port_row *port = &tables->ports[input];
    for (uint32_t axis = 0; axis < port->tensor.rank; axis++) {
      unsigned long long given = given_extent(tables, sizes, input, axis);
      unsigned long long wanted = (uint64_t)NUMBER(values, tables->numbers[port->first_extent + axis]);
      if (given != wanted)
        return NAME_fail(error, IREE_SPV_BAD_ARGUMENT,
                         "axis %u of input %u (%s) is %llu, but with the other sizes only %llu works",
                         (unsigned)axis, (unsigned)input, port->tensor.name, given, wanted);
    }
  }
  return IREE_SPV_OK;
}

iree_spv_status NAME_evaluate(const struct NAME_tables *tables, const uint32_t *sizes,
                              int64_t **values, iree_spv_error *error) {
  *values = NULL;
  if (sizes && !tables->info.patch_rank && !tables->axis_count)
    return NAME_fail(error, IREE_SPV_BAD_ARGUMENT,
                     "NAME has fixed sizes: give no image size, or compile it with --patch or with "
                     "a range in --shape");
  if (sizes) TRY(check_image_size(tables, sizes, error));
  if (!tables->size_count) return IREE_SPV_OK;
  *values = (int64_t *)calloc(tables->size_count, sizeof **values);
  return *values ? evaluate(tables, sizes, *values, error) : NAME_out_of_host_memory(error);
}

iree_spv_status NAME_describe(const struct NAME_tables *tables, uint32_t index,
                              const uint32_t *sizes, const int64_t *values, iree_spv_tensor *tensor,
                              iree_spv_error *error) {
  const struct NAME_port_row *port = &tables->ports[index];
  const iree_spv_info *info = &tables->info;
  *tensor = port->tensor;
  if (!sizes) return IREE_SPV_OK;
  for (uint32_t axis = 0; axis < tensor->rank; axis++)
    tensor->shape[axis] = (uint64_t)NUMBER(values, tables->numbers[port->first_extent + axis]);
  for (uint32_t k = 0; port->is_cut && k < info->patch_rank; k++) {
    uint64_t strides = sizes[k] < info->patch[k] ? 0 : (sizes[k] - info->patch[k]) / info->stride[k];
    tensor->shape[port->cuts[k].axis] += strides * port->cuts[k].growth;
  }
  uint64_t elements = 1;
  for (uint32_t axis = 0; axis < tensor->rank; axis++) {
    if (tensor->shape[axis] && elements > MOST_ELEMENTS / tensor->shape[axis])
      return NAME_fail(error, IREE_SPV_BAD_ARGUMENT,
                       "tensor %u (%s) would have more than 2^31 - 1 elements: cut the image in parts",
                       (unsigned)index, tensor->name);
    elements *= tensor->shape[axis];
  }
  tensor->bytes = elements * tensor->element_bytes;
  tensor->buffer_bytes = (tensor->bytes + !elements + VECTOR_BYTES - 1) / VECTOR_BYTES * VECTOR_BYTES;
  return IREE_SPV_OK;
}

iree_spv_status NAME_tensor_of(const struct NAME_tables *tables, uint32_t index,
                               const uint32_t *sizes, iree_spv_tensor *tensor, iree_spv_error *error) {
  if (!tensor || index >= tables->port_count)
    return NAME_fail(error, IREE_SPV_BAD_ARGUMENT, "give a place for a tensor, and an index below %u",
                     (unsigned)tables->port_count);
  int64_t *values = NULL;
  iree_spv_status status = sizes ? NAME_evaluate(tables, sizes, &values, error) : IREE_SPV_OK;
  if (status == IREE_SPV_OK) status = NAME_describe(tables, index, sizes, values, tensor, error);
  free(values);
  return status;
}
