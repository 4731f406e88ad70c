/* Errors: a status for the program, and a message for its user. */
#include <stdarg.h>
#include <stdio.h>

#include "NAME_internal.h"

iree_spv_status NAME_fail(iree_spv_error *error, iree_spv_status status, const char *format, ...) {
  if (error) {
    va_list arguments;
    va_start(arguments, format);
    vsnprintf(error->message, sizeof error->message, format, arguments);
    va_end(arguments);
  }
  return status;
}

iree_spv_status NAME_status_of(VkResult result, const char *function, iree_spv_error *error) {
  if (result >= 0) return IREE_SPV_OK;
  if (result == VK_ERROR_OUT_OF_HOST_MEMORY || result == VK_ERROR_OUT_OF_DEVICE_MEMORY)
    return NAME_fail(error, IREE_SPV_OUT_OF_MEMORY,
                     "%s ran out of memory: free some, or compile for a smaller size or patch",
                     function);
  return NAME_fail(error, IREE_SPV_VULKAN_FAILED,
                   "%s failed with VkResult %d: run with the validation layer to learn why",
                   function, (int)result);
}

iree_spv_status NAME_out_of_host_memory(iree_spv_error *error) {
  return NAME_status_of(VK_ERROR_OUT_OF_HOST_MEMORY, "calloc", error);
}
