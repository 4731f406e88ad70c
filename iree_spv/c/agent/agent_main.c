/* Frames on standard input and output. The agent ends with its input, at a damaged frame, when the
 * device is lost, or when a request outlasts the seconds that the host gave it. */
#define _POSIX_C_SOURCE 200809L
#include <stdio.h>
#include <unistd.h>

#include "agent.h"
#include "agent_version.h"

/* In a reply, `kind` is an `outcome`, and after a failure the body is a message. */
struct header { uint32_t kind, seconds, size, body_crc, crc; };
enum outcome { DONE, REFUSED, ENDED };

/* By a request's kind. Those from `FIRST_ON_A_DEVICE` on need an open device. */
static handler *const handlers[] = {
  list_devices, query_device,  list_matrices, open_device, store_blob,   compile_shader, load_model,
  forget_object, bind_model,   write_input,   poison_model, run_model,   read_outputs};
#define FIRST_ON_A_DEVICE 4

static uint32_t crc32_of(const void *data, size_t size) {
  static uint32_t table[256];
  for (uint32_t byte = table[255] ? 256 : 0; byte < 256; byte++) {
    uint32_t crc = byte;
    for (int bit = 0; bit < 8; bit++) crc = crc >> 1 ^ (crc & 1 ? 0xEDB88320 : 0);
    table[byte] = crc;
  }
  uint32_t crc = 0xFFFFFFFF;
  for (size_t i = 0; i < size; i++) crc = crc >> 8 ^ table[(crc ^ ((const uint8_t *)data)[i]) & 255];
  return ~crc;
}

static void answer(FILE *replies, enum outcome outcome, const void *body, size_t size) {
  struct header header = {outcome, 0, (uint32_t)size, crc32_of(body, size), 0};
  header.crc = crc32_of(&header, offsetof(struct header, crc));
  fwrite(&header, sizeof header, 1, replies);
  if (size) fwrite(body, 1, size, replies);
  fflush(replies);
}

static iree_spv_status serve(struct agent *agent, uint32_t kind, struct request *request,
                             struct reply *reply, iree_spv_error *error) {
  REQUIRE(kind < COUNT(handlers));
  REQUIRE(kind < FIRST_ON_A_DEVICE || agent->is_open);
  TRY(handlers[kind](agent, request, reply, error));
  return reply->is_bad ? NAME_out_of_host_memory(error) : IREE_SPV_OK;
}

/* The body, if the whole frame is sound. */
static unsigned char *receive(const struct header *header, iree_spv_error *error) {
  unsigned char *body = NULL;
  NAME_fail(error, IREE_SPV_BAD_ARGUMENT,
            "a request arrived damaged or cut short: the command must pass bytes unchanged, with no terminal");
  if (header->crc != crc32_of(header, offsetof(struct header, crc)) || header->size > MOST_BYTES)
    return NULL;
  if (!(body = (unsigned char *)malloc((size_t)header->size + 1))) NAME_out_of_host_memory(error);
  else if (fread(body, 1, header->size, stdin) == header->size &&
           crc32_of(body, header->size) == header->body_crc)
    return body;
  free(body);
  return NULL;
}

int main(int argc, char **argv) {
  static const char greeting[] = "\0spv-agent " AGENT_VERSION "\n";
  static struct agent agent;
  struct header header;
  enum outcome outcome = DONE;
  if (argc > 1 || isatty(STDIN_FILENO)) {
    fprintf(stderr, "%s is started by --remote, with no arguments and no terminal: try "
                    "`adb shell -T` or `ssh -T`\n", argv[0]);
    return 2;
  }
  /* Drivers print warnings, which must not pass for replies. */
  FILE *replies = fdopen(dup(STDOUT_FILENO), "wb");
  if (!replies || dup2(STDERR_FILENO, STDOUT_FILENO) < 0) return 1;
  fwrite(greeting, sizeof greeting - 1, 1, replies);
  fflush(replies);
  while (outcome != ENDED && fread(&header, sizeof header, 1, stdin) == 1) {
    iree_spv_error error;
    struct reply reply = {NULL, 0, 0, 0};
    unsigned char *body = receive(&header, &error);
    outcome = ENDED;
    if (body) {
      struct request request = {body, body + header.size, 0};
      alarm(header.seconds); /* A host that has gone cannot end a driver that hangs. */
      iree_spv_status status = serve(&agent, header.kind, &request, &reply, &error);
      outcome = status == IREE_SPV_OK ? DONE : agent.is_lost ? ENDED : REFUSED;
      alarm(0);
    }
    if (outcome == DONE) answer(replies, DONE, reply.data, reply.size);
    else answer(replies, outcome, error.message, strlen(error.message));
    free(reply.data);
    free(body);
  }
  if (!agent.is_lost) close_device(&agent);
  if (!agent.is_lost && agent.device_count) agent.vk.DestroyInstance(agent.gpu.instance, NULL);
  fclose(replies);
  return outcome == ENDED;
}
