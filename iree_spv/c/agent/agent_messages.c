/* The bodies of requests and replies. */
#include "agent.h"

static const unsigned char *take_raw(struct request *request, uint64_t size) {
  request->is_bad |= size > (uint64_t)(request->end - request->at);
  if (request->is_bad) return NULL;
  request->at += size;
  return request->at - size;
}

int64_t take(struct request *request) {
  int64_t number = 0;
  const unsigned char *bytes = take_raw(request, sizeof number);
  if (bytes) memcpy(&number, bytes, sizeof number);
  return number;
}

static uint32_t take_up_to(struct request *request, int64_t most) {
  int64_t number = take(request);
  request->is_bad |= number < 0 || number > most;
  return request->is_bad ? 0 : (uint32_t)number;
}

uint32_t take32(struct request *request) { return take_up_to(request, UINT32_MAX); }

uint32_t take_count(struct request *request) {
  return take_up_to(request, (request->end - request->at) / (int64_t)sizeof(int64_t));
}

const unsigned char *take_bytes(struct request *request, size_t *size) {
  *size = take32(request);
  const unsigned char *bytes = take_raw(request, *size);
  if (!bytes) *size = 0;
  return bytes ? bytes : request->at;
}

int is_whole(const struct request *request) {
  return !request->is_bad && request->at == request->end;
}

void put_raw(struct reply *reply, const void *data, size_t size) {
  reply->is_bad |= size > MOST_BYTES - reply->size;
  if (!reply->is_bad && reply->size + size > reply->capacity) {
    size_t capacity = reply->size + size + reply->size / 2;
    unsigned char *grown = (unsigned char *)realloc(reply->data, capacity);
    if (grown) reply->data = grown, reply->capacity = capacity;
    else reply->is_bad = 1;
  }
  if (reply->is_bad || !size) return;
  memcpy(reply->data + reply->size, data, size);
  reply->size += size;
}

void put(struct reply *reply, int64_t number) { put_raw(reply, &number, sizeof number); }

void put_bytes(struct reply *reply, const void *data, size_t size) {
  put(reply, (int64_t)size);
  put_raw(reply, data, size);
}

void *allocate_in(struct arena **arena, size_t count, size_t size) {
  struct arena *block =
    count > MOST_BYTES / size ? NULL : (struct arena *)calloc(1, sizeof *block + count * size);
  if (!block) return NULL;
  block->next = *arena;
  *arena = block;
  return block->data;
}

void free_arena(struct arena *arena) {
  for (struct arena *next; arena; arena = next) {
    next = arena->next;
    free(arena);
  }
}
