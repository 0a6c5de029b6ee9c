// Fine-tunes an ONNX classifier from C++ alone. The first call imports the model; each later one resumes from
// the checkpoint, exactly as if training had never stopped.
#include <cstdio>
#include <plait/plait.hpp>

using namespace plait;

namespace {

/// The model's first output must be logits, `[batch, classes]`.
EntryPoints prepare(const std::filesystem::path& path, const Device& device) {
  const onnx::Model model = onnx::load(path, {.trainable = true});
  const Tensor logits = model.outputs.at(0);
  const Tensor labels = model.graph.input("labels", i64, {logits.dim(0)});
  const Tensor loss = softmax_cross_entropy(logits, labels).mean();

  std::vector<Tensor> updates = optim::Adam({.learning_rate = 1e-3}).minimize(loss);
  // Whatever must survive a restart is a variable: here, the place in the data.
  const Tensor steps = model.graph.variable("steps_taken", Array::scalar(std::int64_t{0}));
  updates.push_back(assign(steps, steps + 1));
  return {{"train", compile({loss}, {.updates = updates, .device = device})},
          {"predict", compile({logits}, {.device = device})}};
}

}  // namespace

int main(int argc, char** argv) try {
  if (argc != 6 && argc != 7) {
    std::fprintf(stderr,
                 "usage: fine_tune MODEL.onnx INPUTS.npy LABELS.npy CHECKPOINT.plait STEPS [DEVICE]\n");
    return 2;
  }
  const Array inputs = load_npy(argv[2]);
  const Array labels = load_npy(argv[3]).to(i64);
  const std::filesystem::path checkpoint = argv[4];
  const Device device = argc > 6 ? argv[6] : "cpu";
  const EntryPoints model =
      exists(checkpoint) ? load_all(checkpoint, {.device = device}) : prepare(argv[1], device);

  const Executable& train = model.at("train");
  const Tensor input = model.at("predict").inputs().at(0);
  const std::int64_t batch_size = input.dim(0).is_known() ? input.dim(0).size() : 16;
  if (batch_size == 0 || labels.size() < batch_size) throw Error("there are too few examples for one batch");
  const auto first_step = train.graph().tensor("steps_taken").value().item<std::int64_t>();
  const std::int64_t last_step = first_step + std::stoi(argv[5]);
  for (std::int64_t step = first_step + 1; step <= last_step; ++step) {
    const std::int64_t start = (step - 1) % (labels.size() / batch_size) * batch_size;
    const Slice batch = {start, start + batch_size};
    const Outputs outputs =
        train.run({{input.name(), inputs.slice(0, batch)}, {"labels", labels.slice(0, batch)}});
    std::printf("step %lld: loss %.4f\n", static_cast<long long>(step), outputs[0].item<double>());
    if (step % 100 == 0 || step == last_step) save(checkpoint, model);
  }
  return 0;
} catch (const std::exception& error) {
  std::fprintf(stderr, "%s\n", error.what());
  return 1;
}
