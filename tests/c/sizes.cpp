// Runs bindings of several sizes in turn, on one model of a vector. For each LENGTH it reads
// LENGTH.in, writes LENGTH.out, and prints the steps of a run before and after NAME_record_prepare.
// The first binding is never prepared.
//
//   sizes LENGTH...
#include <string>
#include <vector>

#include "model.h"
#include "vulkan_app.h"

struct Bound {
  std::string name;
  uint64_t bytes;
  iree_spv_buffer buffers[2];
  model_binding *binding;
};

int main(int argc, char **argv) {
  App app;
  iree_spv_features features{};
  app.check(model_enable(&app.gpu, &features, &app.device_info, &app.error));
  app.create_device();
  model_model *model;
  app.check(model_create_from_file(&app.gpu, "weights.bin", &model, &app.error));
  std::vector<Bound> all;
  for (int k = 1; k < argc; k++) {
    const uint32_t length = std::atoi(argv[k]);
    iree_spv_tensor tensor;
    app.check(model_tensor(0, &length, &tensor, &app.error));
    Bound it{argv[k], tensor.bytes, {app.buffer(tensor.buffer_bytes), app.buffer(tensor.buffer_bytes)}, nullptr};
    app.check(model_bind(model, it.buffers, 2, &length, &it.binding, &app.error));
    all.push_back(it);
  }

  VkCommandBuffer setup = app.begin();
  if (model_record_prepare(all[0].binding, setup, &app.error) != IREE_SPV_BAD_ARGUMENT) return 1;
  app.check(model_record_upload(model, setup, &app.error));
  for (Bound &it : all) {
    std::printf("%d ", int(model_step_count(it.binding)));
    for (int times = 0; times < 2 && &it != &all[0]; times++)
      app.check(model_record_prepare(it.binding, setup, &app.error));
    std::printf("%d\n", int(model_step_count(it.binding)));
  }
  app.submit_and_wait(setup);

  for (Bound &it : all) app.read_file((it.name + ".in").c_str(), it.buffers[0], it.bytes);
  VkCommandBuffer frames = app.begin();
  for (int frame = 0; frame < 3; frame++)
    for (Bound &it : all) app.check(model_record(it.binding, frames, &app.error));
  app.submit_and_wait(frames);
  for (Bound &it : all) {
    app.write_file((it.name + ".out").c_str(), it.buffers[1], it.bytes);
    model_unbind(it.binding);
  }
  model_destroy(model);
}
