// Many live streams share one compiled GRU step. Each has a binding that holds its own state, so a step
// allocates nothing and the streams may advance in any order, on any threads.
#include <cstdio>
#include <plait/plait.hpp>
#include <thread>

using namespace plait;

int main(int argc, char** argv) try {
  constexpr int streams = 8;
  constexpr int steps = 20;
  constexpr int features = 16;
  constexpr int units = 32;
  const Device device = argc > 1 ? argv[1] : "cpu";

  const Graph graph;
  const nn::Gru gru(units);
  const Tensor sample = graph.input("sample", f32, {1, 1, features});
  const Tensor state = graph.variable("state", Array::zeros({f32, {1, units}}), {.trainable = false});
  const Tensor next_state = gru(sample, {.init_state = state}).last_state;
  const Executable step =
      compile({}, {.updates = {assign(state, next_state)}, .device = device, .threads = 1});

  const Array signals = nn::normal()({f32, {steps, streams, features}}, /*seed=*/1);
  const Array states = Array::zeros({f32, {streams, units}}, device);
  {
    std::vector<std::jthread> listeners;
    for (int stream = 0; stream < streams; ++stream) {
      const Array latest = Array::empty({f32, {1, 1, features}}, device);
      Binding binding = step.bind(
          {.inputs = {{"sample", latest}}, .variables = {{"state", states.slice(0, {stream, stream + 1})}}});
      listeners.emplace_back([=, signal = signals.slice(1, {stream, stream + 1})]() mutable {
        for (int time = 0; time < steps; ++time) {
          reshape_into(signal.slice(0, {time, time + 1}), latest.shape(), latest);
          binding.run();
        }
      });
    }
  }

  // The same layer over all the signals at once must end in the same states.
  const Tensor whole = gru(graph.constant(signals)).last_state;
  const Tensor difference = (whole - graph.constant(states)).abs().max();
  const auto largest = compile({difference}, {.device = device}).run()[0].item<double>();
  std::printf("%d streams of %d single steps differ from one run by at most %.1e\n", streams, steps, largest);
  return largest < 1e-5 ? 0 : 1;
} catch (const std::exception& error) {
  std::fprintf(stderr, "%s\n", error.what());
  return 1;
}
